"""LoRA on a whole Megatron model: training, Megatron's checkpoints, and adapter files."""

import copy
import json
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import compat
from compat._backends.lora.io import shards
from compat._selftest.suite import error
from tests.frameworks.megatron import models
from tests.frameworks.megatron.machine import HAS_GPU
from tests.frameworks.megatron.models import EXPERTS, HIDDEN, INNER, VOCABULARY, values_of
from tests.ranks import on_ranks

# isort: split
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
)
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.transformer.module import Float16Module

peft = pytest.importorskip("peft")
TOLERANCE = 0.06 if HAS_GPU else 1e-4  # in BF16, a few tokens go to other experts
QWEN2_MOE = {
    "decoder": "model",
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj": "self_attn.o_proj",
    "experts.linear_fc1": "experts.gate_up_proj",
    "experts.linear_fc2": "experts.down_proj",
    "shared_experts.linear_fc1": ["shared_expert.gate_proj", "shared_expert.up_proj"],
    "shared_experts.linear_fc2": "shared_expert.down_proj",
}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
needs_expert_groups = pytest.mark.skipif(
    not compat.installed("megatron.core", ">=0.21"),
    reason="Megatron averages different shards of its own experts there",
)
LOCAL = {"te": False, "grouped": False}
DENSE = LOCAL | {
    "num_moe_experts": None,
    "moe_ffn_hidden_size": None,
    "moe_shared_expert_intermediate_size": None,
}


def adapted(targets="all-linear", r=4, **options):
    model = models.build(**options)
    torch.manual_seed(0)
    compat.apply_lora(model, targets, r=r, alpha=4)
    if options == LOCAL:  # each rank draws its own experts' layers
        models.fill(model, lambda key: "lora_A" in key)
    return model


def as_if_trained(model):
    models.fill(model, lambda key: "lora" in key)
    return model


def factors(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if "lora" in name}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def typical_error(logits, expected):
    """The median over tokens, which leaves out those that went to other experts."""
    return float(((logits.detach() - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def hugging_face_model():
    config = transformers.Qwen2MoeConfig(
        num_hidden_layers=2,
        hidden_size=HIDDEN,
        vocab_size=VOCABULARY,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        moe_intermediate_size=INNER,
        shared_expert_intermediate_size=2 * INNER,
        rms_norm_eps=1e-5,
    )
    state = {
        "model.embed_tokens.weight": values_of(
            "embedding.word_embeddings.weight", (VOCABULARY, HIDDEN)
        ),
        "model.norm.weight": values_of("decoder.final_layernorm.weight", (HIDDEN,)),
        "lm_head.weight": values_of("output_layer.weight", (VOCABULARY, HIDDEN)),
    }

    def stacked(key, *shape):
        return values_of(f"decoder.layers.{key}", (2, *shape))

    gate_up = stacked("mlp.shared_experts.linear_fc1.weight", 4 * INNER, HIDDEN)
    layers = {
        "input_layernorm.weight": stacked("self_attention.linear_qkv.layer_norm_weight", HIDDEN),
        "post_attention_layernorm.weight": stacked("pre_mlp_layernorm.weight", HIDDEN),
        "self_attn.o_proj.weight": stacked("self_attention.linear_proj.weight", HIDDEN, HIDDEN),
        "mlp.gate.weight": stacked("mlp.router.weight", EXPERTS, HIDDEN),
        "mlp.experts.gate_up_proj": stacked(
            "mlp.experts.experts.linear_fc1.weight", EXPERTS, 2 * INNER, HIDDEN
        ),
        "mlp.experts.down_proj": stacked(
            "mlp.experts.experts.linear_fc2.weight", EXPERTS, HIDDEN, INNER
        ),
        "mlp.shared_expert.gate_proj.weight": gate_up.chunk(2, 1)[0],
        "mlp.shared_expert.up_proj.weight": gate_up.chunk(2, 1)[1],
        "mlp.shared_expert.down_proj.weight": stacked(
            "mlp.shared_experts.linear_fc2.weight", HIDDEN, 2 * INNER
        ),
        "mlp.shared_expert_gate.weight": stacked("mlp.shared_experts.gate_weight", 1, HIDDEN),
    }
    for kind, shape in (("weight", (HIDDEN,)), ("bias", ())):
        groups = stacked(f"self_attention.linear_qkv.{kind}", 128, *shape).unflatten(1, (2, 64))
        for name, rows in zip("qkv", groups.split([32, 16, 16], 2), strict=True):
            layers[f"self_attn.{name}_proj.{kind}"] = rows.flatten(1, 2)
    state |= {f"model.layers.{n}.{key}": both[n] for key, both in layers.items() for n in range(2)}
    model = transformers.Qwen2MoeForCausalLM(config)
    model.load_state_dict(state)
    return model.eval()


def train_save_and_resume(folder, sizes, options):
    models.start(**sizes)
    trainer = models.Trainer(adapted(**options))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(LoRA|adapter)")
        history = [trainer.train(range(3))]
    for name, is_async in (("sync", False), ("async", True)):
        trainer.save(folder / name, is_async)
        resumed = models.Trainer(adapted(**options))
        resumed.load(folder / name)
        assert_equal(factors(resumed.model), factors(trainer.model))
    history.append(trainer.train(range(3, 6)))
    torch.testing.assert_close(resumed.train(range(3, 6)), history[1], rtol=1e-3, atol=0)
    compat.save_adapter(trainer.model, folder / "ours")  # while its gather is still to come
    if options.get("grouped", True):
        compat.save_adapter(trainer.model, folder / "export", unfused=QWEN2_MOE)
    logits = models.logits(trainer.model)
    if dist.get_rank() == 0:
        torch.save((torch.cat(history), logits), folder / "results")


def on_one_rank(folder, sizes, options):
    models.start()
    history, logits = torch.load(folder / "results")
    # The losses and the gradients' norms, which clip them, are those of one rank.
    torch.testing.assert_close(
        models.Trainer(adapted(**options)).train(range(3)), history[:3], rtol=TOLERANCE, atol=0
    )
    resumed = models.Trainer(adapted(**options))
    # Megatron has a second optimizer for experts with groups of their own, and cannot join them.
    has_one = sizes == {"tp": 2, "etp": 2}
    resumed.load(folder / "async", with_optimizer=has_one)
    found = resumed.train(range(3, 6) if has_one else [3])
    losses, norms = history[3 : 3 + len(found)].T
    torch.testing.assert_close(found[:, 0], losses, rtol=TOLERANCE / 10, atol=0)
    torch.testing.assert_close(found[:, 1], norms, rtol=TOLERANCE, atol=0)

    model = models.build(**options)
    compat.load_adapter(model, folder / "ours")
    assert (difference := typical_error(models.logits(model), logits)) < TOLERANCE
    with compat.disable_adapters(model):
        assert typical_error(models.logits(model), logits) > max(3 * difference, 0.03)
    if (folder / "export").exists():
        theirs = peft.PeftModel.from_pretrained(hugging_face_model(), folder / "export")
        assert typical_error(theirs(models.batch(0)[:, :-1].cpu()).logits, logits) < TOLERANCE


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param({"tp": 2, "etp": 2}, {}, id="tensor parallel", marks=pytest.mark.gpu),
        pytest.param({"tp": 2, "ep": 2}, {}, id="tensor and expert parallel"),
        pytest.param({"etp": 2}, {}, id="expert tensor parallel", marks=needs_expert_groups),
        pytest.param({"ep": 2}, RECOMPUTE, id="expert parallel and recomputed"),
        pytest.param({"tp": 2, "etp": 2}, {"te": False}, id="tensor parallel local layers"),
        pytest.param({"tp": 2, "etp": 2}, DENSE, id="dense, without sequence parallelism"),
        pytest.param({"ep": 2}, LOCAL, id="expert parallel local layers"),
    ],
)
def test_training_survives_megatron_s_checkpoints_and_other_parallel_sizes(
    tmp_path, sizes, options
):
    on_ranks(2, train_save_and_resume, tmp_path, sizes, options)
    on_ranks(1, on_one_rank, tmp_path, sizes, options)


def base_and_uneven(folder):
    models.start(tp=2, etp=2)
    models.save(models.build().sharded_state_dict(), folder / "base")
    model = as_if_trained(adapted())
    before, base = factors(model), [p for p in model.parameters() if not p.requires_grad]
    expected = [parameter.clone() for parameter in base]

    def by_megatron():
        state = dist_checkpointing.load(
            model.sharded_state_dict(), str(folder / "base"), strict="log_unexpected"
        )
        model.load_state_dict(state, strict=False)

    for load in (by_megatron, lambda: compat.load_checkpoint(model, folder / "base")):
        torch._foreach_zero_(base)
        load()
        assert_equal((base, factors(model)), (expected, before))

    uneven = {"targets": ["layers.1.*.linear_fc?", "linear_proj"], "r": {"layers.0.*": 2, "*": 4}}
    model = as_if_trained(adapted(**uneven))
    models.save(model.sharded_state_dict(), folder / "uneven")
    compat.save_adapter(model, folder / "expected")
    models.start(ep=2)
    resumed, reference = adapted(**uneven), adapted(**uneven)
    resumed.load_state_dict(
        dist_checkpointing.load(resumed.sharded_state_dict(), str(folder / "uneven"))
    )
    compat.load_adapter(reference, folder / "expected")
    assert_equal(factors(resumed), factors(reference))
    with pytest.raises(ValueError, match=r"no place in the model for .*lora"):
        compat.load_checkpoint(models.build(), folder / "uneven")


def test_a_base_checkpoint_loads_and_layers_may_have_different_adapters(tmp_path):
    on_ranks(2, base_and_uneven, tmp_path)


def fully_parallel(folder):
    models.start(tp=2, etp=2)
    trained, model = as_if_trained(adapted()), adapted()
    models.save(trained.sharded_state_dict(), folder)
    group = parallel_state.get_data_parallel_group()
    strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy(), group)
    model.load_state_dict(
        dist_checkpointing.load(model.sharded_state_dict(), str(folder), strategy)
    )
    assert_equal(factors(model), factors(trained))


def test_data_parallel_ranks_share_the_reading_of_an_adapter(tmp_path):
    on_ranks(4, fully_parallel, tmp_path)


def between_steps(folder):
    """Each rank updates a part of the adapters, and gets the rest only in the next forward pass."""
    models.start()
    model = adapted(moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid")
    compat.apply_lora(model, "all-linear", name="reference")
    compat.set_adapter(model, "default")
    trainer = models.Trainer(model)

    def assert_same_on_both_ranks(tensor):
        dist.broadcast(first := tensor.detach().clone(), 0)
        assert_equal(tensor.detach(), first)

    trainer.step(0)
    with pytest.warns(UserWarning, match="Megatron's DDP"):
        compat.set_adapter(model, "reference")
    assert_same_on_both_ranks(torch.cat([factor.flatten() for factor in factors(model).values()]))
    assert models.logits(trainer.model).isfinite().all()
    compat.set_adapter(model.train(), "default")
    trainer.step(1)
    with pytest.warns(UserWarning, match="disable_forward_pre_hook"):
        compat.save_checkpoint(trainer.model, folder / f"{dist.get_rank()}.safetensors")
    with pytest.warns(UserWarning, match="moe_router_bias_update_rate=0"):
        compat.save_adapter(model, folder)
    trainer.step(2)
    compat.merge_lora(model)
    assert_same_on_both_ranks(model.decoder.layers[1].self_attention.linear_proj.weight)


def test_nothing_reads_adapters_that_are_still_to_be_gathered(tmp_path):
    on_ranks(2, between_steps, tmp_path)


def tensors(folder):
    return load_file(folder / "adapter_model.safetensors")


def pipeline(folder):
    rank = dist.get_rank()
    models.start()
    whole = as_if_trained(adapted(num_layers=4))
    compat.save_adapter(whole, folder / f"whole{rank}")
    compat.save_adapter(whole, folder / f"export{rank}", unfused=QWEN2_MOE)

    for chunks in (None, 2):
        models.start(pp=2, vpp=chunks)

        def stages(chunks=chunks):
            stage_numbers = range(chunks) if chunks else [None]
            built = [models.build(num_layers=4, vp_stage=number) for number in stage_numbers]
            return nn.ModuleList(built) if chunks else built[0]

        for source, unfused in ((f"whole{rank}", None), (f"export{rank}", QWEN2_MOE)):
            model = stages()
            compat.load_adapter(model, folder / source, unfused=unfused)
            for destination in ("shared", f"own{rank}"):
                compat.save_adapter(model, folder / destination, unfused=unfused)
                assert_equal(tensors(folder / destination), tensors(folder / source))
                configs = [
                    (folder / n / "adapter_config.json").read_text() for n in (destination, source)
                ]
                assert json.loads(configs[0]) == json.loads(configs[1])
                dist.barrier()
        loaded = factors(model)
        for chunk in model if chunks else [model]:
            as_if_trained(chunk)
        assert_equal(loaded, factors(model))
    with pytest.warns(UserWarning, match="only some of this rank's virtual"):
        compat.save_adapter(model[0], folder / "chunk")

    # The first release wrote each stage's own layer numbers, and the names of any wrappers.
    models.start(pp=2)
    model = as_if_trained(adapted("linear_proj", num_layers=4))
    compat.save_adapter(model, old := folder / f"old{rank}")
    config = json.loads((old / "adapter_config.json").read_text())
    (old / "adapter_config.json").write_text(json.dumps(config | {"auto_mapping": None}))
    state = {
        f"base_model.model.module.{k.replace('.default', '')}": v for k, v in factors(model).items()
    }
    save_file(state, old / "adapter_model.safetensors", {"te_compat_adapter_version": "1"})
    config = copy.copy(model.config)
    config.bf16 = True
    wrapped = Float16Module(config, models.build(num_layers=4))
    compat.load_adapter(wrapped, old)
    assert_equal(factors(wrapped.module), {k: v.bfloat16() for k, v in factors(model).items()})

    with pytest.warns(UserWarning, match="hetereogenous_dist_checkpoint"):
        adapted("layers.1.*.linear_proj", num_layers=4)

    # One stage at a time, as a program for the first release may.
    shards.PATIENCE = 0.2
    fresh = models.build(num_layers=4)
    for turn in range(2):
        if turn == rank:
            with pytest.warns(UserWarning, match="only this stage's layers"):
                compat.save_adapter(model, folder / f"alone{rank}")
            with pytest.warns(UserWarning, match="only this stage's layers"):
                compat.load_adapter(fresh, folder / f"alone{rank}")
            assert_equal(factors(fresh), factors(model))
        dist.barrier()


def test_adapter_files_have_global_layer_numbers_under_pipeline_parallelism(tmp_path):
    on_ranks(2, pipeline, tmp_path)


def output_layer():
    models.start(tp=2, etp=2)
    model = models.build(**LOCAL)
    base = models.logits(model)
    report = compat.apply_lora(model, "all-linear")
    assert "output_layer" not in [layer.name for layer in report.layers]
    compat.remove_lora(model)
    assert not any(name.startswith("_compat") for m in model.modules() for name in vars(m))
    compat.apply_lora(model, "output_layer")
    found = models.logits(as_if_trained(model))
    compat.merge_lora(model)
    assert error(models.logits(model), found) < TOLERANCE < 0.3 < error(base, found)


def test_the_output_layer_is_adapted_only_by_name_and_gathers_its_update():
    on_ranks(2, output_layer)


def refusals(folder):
    from megatron.core.extensions import transformer_engine as extensions

    models.start()
    model = models.build()
    experts = model.decoder.layers[0].mlp.experts
    experts._with_fused_impl = True  # the op fuser itself needs a newer GPU
    with pytest.raises(NotImplementedError, match="op fuser"):
        compat.apply_lora(model, "all-linear")
    shared = model.decoder.layers[1].mlp.shared_experts
    shared.__class__ = extensions.TEFusedMLP
    with pytest.raises(NotImplementedError, match=r"TEFusedMLP.*op fuser"):
        compat.apply_lora(model, "layers.1.mlp.shared_experts.linear_fc2")
    model.output_layer.weight = None
    with pytest.raises(NotImplementedError, match="tied embeddings"):
        compat.apply_lora(model, "output_layer")

    trainer = models.Trainer(models.build())
    with pytest.warns(UserWarning, match="Megatron's DDP"):
        compat.apply_lora(trainer.model, "all-linear")
    trainer = models.Trainer(as_if_trained(adapted(params_dtype=torch.bfloat16, bf16=True)))
    compat.save_adapter(trainer.model, folder)
    with pytest.warns(UserWarning, match="reload_model_params"):
        compat.load_adapter(trainer.model, folder)


def test_what_would_not_train_is_refused_or_warned_of(tmp_path):
    on_ranks(1, refusals, tmp_path)
