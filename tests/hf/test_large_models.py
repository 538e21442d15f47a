"""From a hub checkpoint to expert LoRA on a model that no one device holds."""

import os
import pickle

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import compat
from compat._backends.moe import block
from tests.hf.test_experts import assert_close, experts_in, moe, step
from tests.hf.test_experts_lora import base, logits, reads_the_present_layout
from tests.hf.test_peft_experts import folded_step, llama4, with_peft
from tests.lora.models import as_if_trained
from tests.ranks import on_ranks

pytestmark = reads_the_present_layout
load = transformers.AutoModelForCausalLM.from_pretrained
TARGETS = ["q_proj", "o_proj", "experts", "lm_head"]
DistributedConfig = compat.resolve("transformers.distributed.DistributedConfig", None)
CAN_DISTRIBUTE = all(hasattr(DistributedConfig, name) for name in ("dp_size", "ep_implementation"))
distributes = pytest.mark.skipif(not CAN_DISTRIBUTE, reason="needs a later transformers")
PLACES = [
    ("cpu", "disk"),
    pytest.param(0, "cpu", marks=pytest.mark.gpu),
    pytest.param(0, "disk", marks=pytest.mark.gpu),
]


def offloaded(folder, here, there):
    places = dict.fromkeys(("embed_tokens", "layers.0", "norm", "rotary_emb"), here)
    places = {f"model.{name}": place for name, place in (places | {"layers.1": there}).items()}
    return load(folder, device_map=places | {"lm_head": there}, offload_folder=folder / "offload")


@pytest.mark.parametrize(("here", "there"), PLACES)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4"])
def test_our_lora_under_a_device_map(model_type, here, there, tmp_path):
    (whole := llama4() if model_type == "llama4" else base()).save_pretrained(tmp_path)
    untrained, model = logits(whole), offloaded(tmp_path, here, there)
    assert model.lm_head.weight.is_meta
    assert not any("meta" in why for why in compat.use_experts(model).unfused.values())
    for net in (whole, model):
        compat.apply_lora(net, [*TARGETS, "router" if model_type == "llama4" else "gate"])
    compat.save_adapter(as_if_trained(whole), tmp_path / "start")
    compat.load_adapter(model, tmp_path / "start")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for net in (whole, model):
        step(net.train())
        torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.5).step()
    torch.testing.assert_close(step(model), step(whole), rtol=1e-3, atol=1e-4, check_device=False)

    compat.save_adapter(model, tmp_path / "trained")
    assert_close(
        logits(peft.PeftModel.from_pretrained(load(tmp_path), tmp_path / "trained")), logits(whole)
    )
    compat.remove_lora(model)
    assert_close(logits(model), untrained)
    compat.load_adapter(model, tmp_path / "trained")
    assert_close(logits(model), logits(whole))


@pytest.mark.parametrize(("here", "there"), PLACES)
def test_peft_under_a_device_map(here, there, tmp_path):
    """PEFT itself leaves an offloaded layer's adapter on the meta device, so it gets none."""
    base().save_pretrained(tmp_path)
    names = [f"layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    options = {"target_modules": ["layers.0.self_attn.q_proj"], "target_parameters": names}
    expected = step(with_peft(offloaded(tmp_path, here, there), **options))
    with compat.use_experts(model := offloaded(tmp_path, here, there)):
        assert_close(step(with_peft(model, **options)), expected)
    with compat.use_experts(model := offloaded(tmp_path, here, there)):
        model = with_peft(model, target_modules=[])
        with pytest.raises(compat.Error, match=r"offloaded layer.*apply_lora"):
            logits(model)


def test_peft_folds_inside_a_device_map_s_hooks():
    from accelerate import dispatch_model

    expected = step(with_peft(base()))
    model = dispatch_model(base(), {"": "cpu"}, force_hooks=True)
    assert hasattr(model.model.layers[0].mlp.experts, "_hf_hook")
    with compat.use_experts(model):
        assert_close(folded_step(with_peft(model)), expected)


@pytest.mark.filterwarnings("error:LoRA freezes")
def test_a_device_map_that_is_removed_leaves_nothing_behind(tmp_path):
    from accelerate.hooks import remove_hook_from_submodules

    base().save_pretrained(tmp_path)
    compat.use_experts(model := offloaded(tmp_path, "cpu", "disk"))
    compat.apply_lora(model, ["layers.0.mlp.experts", "layers.0.self_attn.q_proj"])
    layer, x = as_if_trained(model).model.layers[0].mlp, torch.randn(1, 5, 64)
    expected = layer(x)
    remove_hook_from_submodules(layer)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


def test_offloaded_experts_are_not_quantized(tmp_path):
    base().save_pretrained(tmp_path)
    with pytest.raises(compat.Error, match=r"offloaded 'model\.layers\.1\.mlp\.experts'"):
        compat.use_experts(offloaded(tmp_path, "cpu", "disk"), quantize="fp8")


def whole_values(named):
    return {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in named}


def trained(model):
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def distributed(folder, sizes, **options):
    os.environ.update(
        RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK="0"
    )
    return load(folder, distributed_config=DistributedConfig(**sizes), **options)


def as_liger_s(*_):
    raise AssertionError("the exchange of tokens was not put back")


as_liger_s.__module__ = "liger_kernel.transformers.swiglu"


def assert_steps_match(model, whole, batches, own, steps):
    """This rank trains on batch `own`, and `whole` on all of them."""
    ids = torch.randint(100, (batches, 1, 12), generator=torch.Generator().manual_seed(0))
    for _ in range(steps):  # B starts at zero, so A has a gradient from the second
        losses = [whole.train()(row, labels=row, use_cache=False).loss for row in ids]
        (sum(losses) / batches).backward()
        (loss := model.train()(ids[own], labels=ids[own], use_cache=False).loss).backward()
        assert_close(loss, losses[own])
        grads = whole_values((name, p.grad) for name, p in trained(model))
        expected = {name: p.grad for name, p in trained(whole)}
        torch.testing.assert_close(grads, expected, rtol=1e-3, atol=1e-6)
        for net in (model, whole):
            torch.optim.SGD([p for _, p in trained(net)], lr=0.3, foreach=False).step()
            net.zero_grad()


def matches_one_process(folder, layouts):
    for index, sizes in enumerate(layouts):
        model, whole = distributed(folder, sizes), load(folder)
        batches = model.config.distributed_config.dp_size
        own = dist.get_rank() // sizes.get("tp_size", 1)
        if index % 2:
            compat.use_experts(model)
            model.gradient_checkpointing_enable({"use_reentrant": False})
        targets = (
            ["experts"] if "tp_size" in sizes and "tp_plan" not in sizes else [*TARGETS, "gate"]
        )
        for net, seed in ((model, dist.get_rank()), (whole, 0)):
            torch.manual_seed(seed)
            compat.apply_lora(net, targets, r=3)
        assert_close(whole_values(trained(model)), dict(trained(whole)))
        held = sum(p.to_local().numel() for n, p in trained(model) if "experts" in n)
        assert held < sum(p.numel() for n, p in trained(whole) if "experts" in n)

        assert_steps_match(model, whole, batches, own, steps=3)

        compat.save_adapter(model, adapter := folder / f"adapter{index}")
        assert_close(logits(peft.PeftModel.from_pretrained(load(folder), adapter)), logits(whole))
        compat.load_adapter(resumed := distributed(folder, sizes), adapter)
        assert_close(logits(resumed), logits(whole))
        with pytest.raises(compat.Error, match="sharded"):
            compat.merge_lora(model)
        if targets == ["experts"]:
            with pytest.raises(compat.Error, match="tensor-parallel"):
                compat.apply_lora(model, "q_proj")
    sizes = {"fsdp_size": dist.get_world_size(), "ep_size": 2}
    compat.use_experts(model := distributed(folder, sizes))
    for experts in experts_in(model):
        experts.forward = as_liger_s
    assert_close(logits(model), logits(load(folder)))
    with pytest.raises(compat.Error, match=r"PEFT cannot adapt experts.*apply_lora"):
        logits(with_peft(model))


TWO = [
    {"fsdp_size": 2},
    {"fsdp_size": 2, "ep_size": 2},
    {"tp_size": 2, "ep_size": 2, "tp_plan": {}},
    {"tp_size": 2, "ep_size": 2, "ep_implementation": "all_reduce"},
]
FOUR = [
    {"fsdp_size": 4, "ep_size": 2},
    {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
    {"fsdp_size": 4},  # where a rank holds no row of A
]


@distributes
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would shard on the GPU")
@pytest.mark.parametrize(("ranks", "layouts"), [(2, TWO), (4, FOUR)], ids=["two", "four"])
def test_a_model_that_transformers_has_sharded(ranks, layouts, tmp_path):
    base().save_pretrained(tmp_path)
    on_ranks(ranks, matches_one_process, tmp_path, layouts)


def runs_fused(folder):
    calls, fused = [], block.fused
    block.fused = lambda *args: calls.append(len(args[3].up.weight)) or fused(*args)
    model = distributed(folder, {"fsdp_size": 2, "ep_size": 2}, dtype=torch.bfloat16)
    whole = load(folder, dtype=torch.bfloat16).cuda()
    torch.manual_seed(0)
    compat.apply_lora(whole, ["q_proj", "experts"], r=16, dtype=torch.float32)
    compat.save_adapter(as_if_trained(whole), start := folder / f"start{dist.get_rank()}")
    compat.load_adapter(model, start, dtype=torch.float32)
    ids = torch.randint(100, (2, 1, 256), generator=torch.Generator().manual_seed(0)).cuda()
    losses = [whole(row, labels=row).loss for row in ids]
    (sum(losses) / 2).backward()
    (loss := model(ids[dist.get_rank()], labels=ids[dist.get_rank()]).loss).backward()
    assert calls == [4, 4, 2]  # experts
    torch.testing.assert_close(loss, losses[dist.get_rank()], rtol=2e-3, atol=0)
    for name, shard in trained(model):
        own = whole.get_parameter(name).grad.chunk(2)[dist.get_rank()]
        assert (shard.grad.to_local() - own).norm() < 0.03 * own.norm(), name
    compat.save_adapter(model, folder / "two")
    saved = (load_file(path / "adapter_model.safetensors") for path in (folder / "two", start))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@distributes
@pytest.mark.gpu
def test_expert_parallelism_on_the_kernels(tmp_path):
    moe(num_hidden_layers=1).save_pretrained(tmp_path)
    on_ranks(2, runs_fused, tmp_path)
