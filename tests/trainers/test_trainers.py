"""Trainer, SFTTrainer and DPOTrainer with `use_experts`, against the same run without it."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import compat

trl = pytest.importorskip("trl")
import datasets  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from accelerate.state import AcceleratorState, DistributedType, PartialState  # noqa: E402

from compat._backends import expert_modules  # noqa: E402
from tests.hf.test_experts import assert_close  # noqa: E402
from tests.hf.test_experts_lora import BOTH, base, logits  # noqa: E402
from tests.hf.test_large_models import CAN_DISTRIBUTE, distributed  # noqa: E402
from tests.ranks import on_two_ranks  # noqa: E402

KINDS = ("Trainer", "SFTTrainer", "DPOTrainer")
WORDS = [f"w{index}" for index in range(100)]
TENSORS = "adapter_model.safetensors"
HAS_GPU = torch.cuda.is_available()


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", *WORDS])}
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_word, eos_token="</s>", pad_token="<pad>"
    )


def dataset(kind):
    rows = torch.randint(100, (2, 3, 6), generator=torch.Generator().manual_seed(0)).repeat(4, 1, 1)
    if kind == "Trainer":
        ids = rows.flatten(1).tolist()
        return datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})
    columns = ("prompt", "completion") if kind == "SFTTrainer" else ("prompt", "chosen", "rejected")
    texts = [["".join(f" {WORDS[i]}" for i in ids) for ids in row] for row in rows.tolist()]
    return datasets.Dataset.from_list([dict(zip(columns, row, strict=False)) for row in texts])


def lora_config():
    return peft.LoraConfig(
        r=4, target_modules=["q_proj"], target_parameters=BOTH, task_type="CAUSAL_LM"
    )


def trainer_for(kind, model, folder, *, with_peft=True, **changes):
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01}
    options |= {
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "bf16": False,
        "adam_epsilon": 1e-4,
    }
    options |= {"gradient_checkpointing": True, "report_to": [], "disable_tqdm": True} | changes
    torch.manual_seed(1)
    if kind == "Trainer":
        model = peft.get_peft_model(model, lora_config()) if with_peft else model
        arguments = transformers.TrainingArguments(folder, **options)
        return transformers.Trainer(model, arguments, train_dataset=dataset(kind))
    arguments = getattr(trl, kind.replace("Trainer", "Config"))(str(folder), **options)
    data = {"train_dataset": dataset(kind), "processing_class": tokenizer()}
    return getattr(trl, kind)(model, args=arguments, peft_config=lora_config(), **data)


def logged(trainer, key="loss"):
    return torch.tensor([entry[key] for entry in trainer.state.log_history if key in entry])


@pytest.fixture
def block_calls(monkeypatch):
    """For each call of the block, whether it was given both adapters."""
    calls, run_block = [], expert_modules.run_block

    def noted(x, ids, weights, experts, backend):
        calls.append(experts.up.lora_a is not None and experts.down.lora_a is not None)
        return run_block(x, ids, weights, experts, backend)

    monkeypatch.setattr(expert_modules, "run_block", noted)
    return calls


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
@pytest.mark.parametrize("kind", KINDS)
def test_train_save_and_resume(kind, quantize, tmp_path, block_calls):
    def with_line():
        compat.use_experts(model := base(), quantize=quantize)
        return model

    plain = base()
    plain.load_state_dict({k: compat.dequantize(v) for k, v in with_line().state_dict().items()})
    (stock := trainer_for(kind, plain, tmp_path / "stock")).train()
    assert not block_calls
    (ours := trainer_for(kind, with_line(), tmp_path / "ours")).train()
    assert any(block_calls)
    assert all(block_calls) == (kind != "DPOTrainer")  # whose reference is the base model
    assert_close(logged(ours), logged(stock))
    assert logged(ours)[-1] < logged(ours)[0]
    if kind == "DPOTrainer":
        assert ours.ref_model is None
        assert logged(ours, "rewards/chosen")[0] == logged(ours, "rewards/rejected")[0] == 0

    saved, expected = (
        load_file(tmp_path / n / "checkpoint-4" / TENSORS) for n in ("ours", "stock")
    )
    assert_close(saved, expected)
    assert all("lora_" in key for key in saved)
    assert not list((tmp_path / "ours").rglob("model*.safetensors"))
    resumed = trainer_for(kind, with_line(), tmp_path / "resumed")
    resumed.train(str(tmp_path / "ours/checkpoint-2"))
    assert_close(load_file(tmp_path / "resumed/checkpoint-4" / TENSORS), saved)


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "liger"), [(None, False), (None, True), ("fp8", True)])
@pytest.mark.parametrize("kind", KINDS)
def test_on_the_kernels(kind, quantize, liger, tmp_path, block_calls, monkeypatch):
    if liger:
        pytest.importorskip("liger_kernel")
        module = transformers.models.qwen3_moe.modeling_qwen3_moe  # which Liger changes for good
        for name in ("apply_rotary_pos_emb", "Qwen3MoeRMSNorm", "Qwen3MoeExperts"):
            monkeypatch.setattr(module, name, getattr(module, name))
    options = {"use_cpu": False, "bf16": True, "learning_rate": 0.003}
    model, plain = base().to("cuda", torch.bfloat16), base().to("cuda", torch.bfloat16)
    handle = compat.use_experts(model, quantize=quantize)
    plain.load_state_dict({k: compat.dequantize(v) for k, v in model.state_dict().items()})
    (stock := trainer_for(kind, plain, tmp_path / "stock", **options)).train()
    ours = trainer_for(kind, model, tmp_path / "ours", use_liger_kernel=liger, **options)
    ours.train()
    assert any(block_calls)
    assert not handle.unfused
    assert logged(ours)[-1] < logged(ours)[0]
    torch.testing.assert_close(logged(ours), logged(stock), rtol=0.02, atol=0.03)


def run(model, folder, adapters, **options):
    if HAS_GPU and not isinstance(model, FSDPModule):
        model.cuda()  # A is drawn on its weight's device
    compat.use_experts(model, quantize="fp8" if adapters == "quantized" else None)
    if adapters == "ours":
        torch.manual_seed(1)
        compat.apply_lora(model, ["q_proj", "experts"], r=4)
    options |= {"train_sampling_strategy": "sequential", "save_strategy": "no"}
    options |= {"with_peft": adapters != "ours", "use_cpu": not HAS_GPU}
    (trainer := trainer_for("Trainer", model, folder, **options)).train()
    if adapters == "ours":
        compat.save_adapter(model, folder)
    else:
        trainer.save_model()
    return trainer


def take_the_cpu_for_a_gpu():
    """Accelerate drops FSDP on a CPU without a word, though torch's FSDP2 runs there."""
    initialize = AcceleratorState.__init__

    def as_on_a_gpu(self, *args, fsdp_plugin=None, **options):
        if fsdp_plugin is not None:
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **options)

    AcceleratorState.__init__ = as_on_a_gpu


def on_this_rank(folder, expected):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="localhost", LOCAL_WORLD_SIZE="2")
    if not HAS_GPU:
        take_the_cpu_for_a_gpu()
    for (how, adapters), curves in expected.items():
        options = {"per_device_train_batch_size": 1, "ddp_backend": "gloo"}
        if how == "fsdp2":
            config = {"version": 2, "state_dict_type": "FULL_STATE_DICT"}
            options |= {"fsdp": True, "fsdp_config": config}
        sizes = {"ep": {"fsdp_size": 2, "ep_size": 2}, "sharded": {"fsdp_size": 2}}.get(how)
        model = distributed(folder, sizes) if sizes else base()
        trainer = run(model, folder / f"{how}-{adapters}", adapters, **options)
        assert any(isinstance(m, FSDPModule) for m in trainer.model.modules()) == (how != "ddp")
        assert isinstance(trainer.model_wrapped, DistributedDataParallel) == (how == "ddp")
        assert_close([logged(trainer), logged(trainer, "grad_norm")], curves)
        AcceleratorState._reset_state(reset_partial_state=True)


def test_two_ranks_match_one_process(tmp_path):
    routes = [("ddp", "quantized"), *[("ep", "ours"), ("sharded", "peft")] * CAN_DISTRIBUTE]
    # Last, since FSDP stays in the environment.
    routes += [("fsdp2", "peft"), ("fsdp2", "ours"), ("fsdp2", "quantized")]
    base().save_pretrained(tmp_path)
    trainers = {kind: run(base(), tmp_path / kind, kind) for kind in ("quantized", "peft", "ours")}
    curves = {kind: [logged(t), logged(t, "grad_norm")] for kind, t in trainers.items()}
    on_two_ranks(on_this_rank, tmp_path, {route: curves[route[1]] for route in routes})
    for route in routes:
        one, two = (
            logits(peft.PeftModel.from_pretrained(base(), tmp_path / name, torch_device="cpu"))
            for name in (route[1], "-".join(route))
        )
        assert_close(two, one)
        assert not torch.allclose(two, logits(base()), atol=0.01)
