"""What fails where. Each line that must have a finding ends in its kind and its releases."""

import pytest

CASES = {
    "imports": """
        import transformer_engine.pytorch.quantized_tensor  # import 2.8-2.9
        from transformer_engine.pytorch.tensor import QuantizedTensor
        from transformer_engine.pytorch.tensor.quantized_tensor import (
            Quantizer,  # import 2.10-2.21
        )
        from transformer_engine.pytorch import Linear, autocast  # import 2.8-2.8
        from transformer_engine.pytorch import no_such_name  # import 2.8-2.21
        from transformers.modeling_utils import no_init_weights  # import 5.0-5.27.1
        from transformers.modeling_attn_mask_utils import AttentionMaskConverter  # import 5.24-5.24
        from transformers.models.gemma4.modeling_gemma4 import Gemma4Model  # import 5.0-5.4
        from transformers import AdamW  # import 5.0-5.27.1
        from transformers import AutoModelForVision2Seq  # import 5.0-5.27.1
    """,
    "what cannot be known is no finding": """
        import transformer_engine_torch as tex
        from transformer_engine.pytorch.cpp_extensions import any_compiled_name
        from transformer_engine.jax.flax import DenseGeneral
        from transformer_engine.pytorch.module.base import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers import GPT2Model, LlamaForCausalLM, Speech2TextModel, __version__
        from transformers.models.gemma.modular_gemma import anything
        from transformers.tokenization_utils import PreTrainedTokenizer
        from transformers.pipelines import TextGenerationPipeline
        from .transformers import own_name
        tex.anything()
    """,
    "aliases": """
        import importlib
        import transformer_engine as te
        import transformer_engine.pytorch as tep
        from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as Manager
        base = te.pytorch.module.base
        base.get_workspace()  # attribute 2.10-2.21
        tep.autocast  # attribute 2.8-2.8
        Manager.FP8_ENABLED  # attribute 2.15-2.21
        getattr(base, "get_workspace")  # attribute 2.10-2.21
        importlib.import_module("transformer_engine.pytorch.quantization")  # import 2.8-2.8
        def shadowing(tep, *te):
            return tep.autocast, te.anything, [base.x for base in ()], lambda Manager: Manager.x
        def closure():
            return lambda: base.get_workspace  # attribute 2.10-2.21
        def rebound():
            base = object()
            return base.get_workspace
    """,
    "a use of a failed import is not reported again": """
        from transformer_engine.pytorch import quantization  # import 2.8-2.8
        quantization.autocast(recipe=None)
    """,
    "keywords": """
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling
        from transformers import PretrainedConfig
        from transformers.masking_utils import create_causal_mask
        te.GroupedLinear(1, 2, 3, single_grouped_weight=True)  # keyword 2.8-2.13
        te.checkpoint(print, anything=1)
        attention = te.DotProductAttention(8, 64)
        attention(1, 2, 3, num_splits=1)  # keyword 2.8-2.9
        create_causal_mask(
            config=1,
            input_embeds=2,  # keyword 5.9-5.27.1
            attention_mask=3,
            cache_position=4,  # keyword 5.9-5.27.1
            past_key_values=5,
        )
        DelayedScaling(backward_override=None, never_in_any_release=1)  # keyword 2.8-2.14.1
        class Config(PretrainedConfig):
            def __init__(self):
                super().__init__(pad_token_id=0)
    """,
    "keywords through dicts and base classes": """
        import transformer_engine.pytorch as te
        class Attention(te.DotProductAttention):
            def __init__(self, **options):
                options["return_max_logit"] = True  # keyword 2.8-2.8
                options.update(dropped=1)
                del options["dropped"]
                super().__init__(8, 64, **options)
                self.inner = te.DotProductAttention(8, 64)
            def forward(self, q):
                more = {"num_splits": 1}  # keyword 2.8-2.9
                self.inner(q, q, q, num_splits=1)  # keyword 2.8-2.9
                return super().forward(q, q, q, **more)
    """,
    "keywords through subclasses, helpers and partial": """
        import functools,transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling
        from transformers import Trainer
        class Ours(Trainer): ...
        Ours(model=1, tokenizer=2)  # keyword 5.0-5.27.1
        class Mixin: ...
        class Middle(te.DotProductAttention): ...
        class Attention(Mixin, Middle):
            def __init__(self):
                super().__init__(8, 64, return_max_logit=True)  # keyword 2.8-2.8
            def run(self, q):
                return self.forward(q, q, q, num_splits=1)  # keyword 2.8-2.9
        def extra():
            options = {}
            if is_te_min_version("2.8"):
                options["recipe"] = 1  # gate 2.8-2.8
            return options
        te.make_graphed_callables(1, 2, **extra())
        functools.partial(te.DotProductAttention, return_max_logit=True)  # keyword 2.8-2.8
        DelayedScaling().custom()  # attribute 2.8-2.8
    """,
    "positional arguments": """
        from transformer_engine.pytorch import get_cpu_offload_context
        from transformer_engine.pytorch.cpp_extensions import general_gemm
        general_gemm(1, 2)  # arguments 2.8-2.9
        general_gemm(1, 2, 3, out_dtype=4)  # arguments 2.10-2.21
        general_gemm(*(1, 2))
        get_cpu_offload_context(1, 2, 3, 4, 5, 6, 7)  # arguments 2.8-2.9
    """,
    "annotations count where they are evaluated": """
        from typing import TYPE_CHECKING
        import transformer_engine.pytorch as te
        if TYPE_CHECKING:
            from transformer_engine.pytorch import anything
        def f(x: te.QuantizedTensor):  # attribute 2.8-2.8
            y: te.QuantizedTensor = x
    """,
    "postponed annotations": """
        from __future__ import annotations
        import transformer_engine.pytorch as te
        def f(x: te.QuantizedTensor): ...
    """,
    "what the file adds itself": """
        import transformer_engine.pytorch as te
        te.ours = 1
        def f():
            return te.ours
    """,
    "AMD's names": """
        import torch
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe
        recipe.MXFP4BlockScaling  # attribute 2.8-2.21
        te.Linear(1, 2, keep_fp8_weight_transpose_cache=False)  # keyword 2.8-2.21
        if torch.version.hip:
            recipe.MXFP4BlockScaling, recipe.AnotherOfTheForks
            te.Linear(1, 2, keep_fp8_weight_transpose_cache=False)
            te.autocast  # attribute 2.8-2.8
        try:
            from transformer_engine.pytorch.tensor.mxfp4_tensor import MXFP4Tensor
        except ImportError:
            pass
    """,
    "our own calls": """
        import compat
        compat.resolve("QuantizedTensor"), compat.resolve("autocast", None)
        compat.resolve("autocast")  # import 2.8-2.8
        compat.resolve("GroupedLinear")(1, 2, 3, single_grouped_weight=1)  # keyword 2.8-2.13
    """,
    "one option chooses the callee and its arguments": """
        import transformer_engine.pytorch as te
        if grouped:
            layer = te.GroupedLinear
            options = {"num_gemms": 1}
        else:
            layer = te.Linear
            options = {"parameters_split": None}
            options["bais"] = 1  # keyword 2.8-2.21 # keyword 2.8-2.21
        layer(in_features=1, out_features=2, **options)
    """,
    "misspelled attributes of a class": """
        from transformers import AutoConfig, PreTrainedModel
        from transformers.utils import PaddingStrategy
        AutoConfig.from_pretraind  # attribute 5.0-5.27.1
        PaddingStrategy.LONGER  # attribute 5.0-5.27.1
        AutoConfig.mro, AutoConfig.__name__, PaddingStrategy.LONGEST, PaddingStrategy.upper
        PreTrainedModel.load_state_dict, AutoConfig().set_later
    """,
    "every place where an expression can stand": """
        import transformer_engine.pytorch as te
        class Ours(metaclass=te.autocast): ...  # attribute 2.8-2.8
        assert ready, te.autocast  # attribute 2.8-2.8
        assert hasattr(te, "Linear"), te.never_evaluated
        counts[te.autocast] += 1  # attribute 2.8-2.8
        del counts[te.autocast]  # attribute 2.8-2.8
        te.fp8.FP8GlobalStateManager.FP8_ENABLED |= True  # attribute 2.15-2.21
        lambda enter=te.autocast: enter  # attribute 2.8-2.8
        try:
            run()
        except te.NoSuchError:  # attribute 2.8-2.21
            pass
        match thing:
            case te.QuantizedTensor():  # attribute 2.8-2.8
                pass
            case [te.autocast, *te]:  # attribute 2.8-2.8
                te.anything
    """,
    "a broad handler does not hide a name that never existed": """
        import pytest, transformer_engine.pytorch as te
        def run():
            try:
                te.autocast
                te.Lineer  # attribute 2.9-2.21
            except Exception:
                pass
        def ask():
            try:
                te.next_years_name
            except AttributeError:
                pass
            with pytest.raises(Exception):
                te.Lineer
            hasattr(te, "Lineer"), getattr(te, "Lineer", None)
    """,
    "suppression": """
        from transformer_engine.pytorch import autocast  # compat: ignore
        from transformer_engine.pytorch import (  # compat: ignore
            quantized_model_init,
        )
        from transformer_engine.pytorch import (
            is_fp8_available,  # noqa: F401  # compat: ignore (we pin 2.9)
            is_nvfp4_available,  # import 2.8-2.8
        )
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_findings(checkout, case):
    checkout.assert_marked(CASES[case])


def test_for_rocm_alone_the_forks_names_are_no_finding(checkout):
    source = "from transformer_engine.common.recipe import MXFP4BlockScaling"
    checkout.assert_marked(source, "--te", ">=2.8", "--vendor", "rocm")


def test_a_function_that_a_class_imports_is_a_method(checkout):
    source = """
        from transformers import Trainer
        trainer = Trainer()
        trainer.save_metrics("train", {}), trainer.save_state()
        Trainer.save_metrics(trainer, "train", {})
        trainer.log_metrics("train")  # arguments 4.57.1-4.57.6
        class Ours(Trainer):
            def finish(self):
                self.save_metrics("train", {}), super().save_state()
    """
    checkout.assert_marked(source, "--transformers", "<5")


def test_peft(checkout):
    source = """
        from peft import LoraConfig
        LoraConfig(r=8, target_parameters=[], alora_invocation_tokens=[])  # keyword 0.17-0.17.1
    """
    checkout.assert_marked(source, "--peft", ">=0.17,<0.23")


@pytest.mark.parametrize(
    ("line", "replacement"),
    [
        ("from transformer_engine.pytorch.quantized_tensor import QuantizedTensor",
         "Use transformer_engine.pytorch.tensor.QuantizedTensor, or compat.resolve("),
        ("te.fp8.FP8GlobalStateManager.FP8_ENABLED",
         "Use compat.resolve('FP8GlobalStateManager.FP8_ENABLED')."),
        ("te.autocast", "compat.adapt('autocast')"),
        ("te.cpp_extensions.general_gemm(1, 2)", "compat.adapt('general_gemm')"),
        ("te.DotProductAttention(1, 2, return_max_logit=1)",
         "compat.accepts('DotProductAttention', 'return_max_logit')"),
        ("te.ops.GroupedLinear",
         "compat.resolve('transformer_engine.pytorch.ops.GroupedLinear', None)"),
        ("te.Linear(1, 2, bais=1)", "Did you mean 'bias'?"),
        ("te.Lineer", "Did you mean 'Linear'?"),
    ],
)  # fmt: skip
def test_the_replacement(checkout, line, replacement):
    checkout.write("code.py", f"import transformer_engine.pytorch as te\n{line}")
    (finding,) = checkout.findings("--te", ">=2.8")
    assert replacement in finding["replacement"]
