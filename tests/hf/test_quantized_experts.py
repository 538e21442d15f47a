"""`use_experts(quantize=...)`: a model with frozen, quantized experts trains, saves and merges."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import compat
from compat._backends.integrations.transformers import quantizing
from compat._selftest.cases.quantized import FORMATS
from tests.hf import zoo
from tests.hf.test_experts import IDS, assert_close, experts_in, step
from tests.hf.test_experts_lora import base, logits
from tests.hf.test_fsdp_ranks import mesh
from tests.lora.models import as_if_trained
from tests.quantized.comparing import same_bytes
from tests.quantized.conftest import emulate_scaled_instructions
from tests.ranks import on_two_ranks

every_kind = pytest.mark.parametrize(
    ("model_type", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp8"), ("gpt_oss", "fp8")]
)


def quantized(model_type="qwen3_moe", format="nvfp4", *, lora=False):
    model = base(model_type)
    compat.use_experts(model, quantize=format)
    if lora:
        compat.apply_lora(model, ["experts"], r=4)
        as_if_trained(model)
    return model


def packed(model):
    return {name: param for name, param in model.named_parameters() if compat.is_quantized(param)}


def blank(model):
    model = copy.deepcopy(model)
    for weight in packed(model).values():
        weight.copy_(torch.zeros(weight.shape))
    return model


@every_kind
def test_it_is_the_model_of_its_values_and_learns_as_that_does(model_type, format):
    model, plain = quantized(model_type, format, lora=True), base(model_type)
    assert len(packed(model)) == 2 * len(experts_in(model))
    assert not any(weight.requires_grad for weight in packed(model).values())
    compat.apply_lora(plain, ["experts"], r=4)
    plain.load_state_dict(model.state_dict())
    assert_close(step(model), step(plain))
    assert (logits(model) - logits(base(model_type))).abs().max() > 1e-2


@every_kind
def test_every_way_to_save_and_load(model_type, format, tmp_path):
    model = quantized(model_type, format)
    compat.save_checkpoint(model, tmp_path / "portable")
    torch.save(model.state_dict(), tmp_path / "raw")
    for load in (
        lambda into: compat.load_checkpoint(into, tmp_path / "portable"),
        lambda into: compat.load_checkpoint(into, tmp_path / "raw"),
        lambda into: into.load_state_dict(torch.load(tmp_path / "raw")),
    ):
        load(same := blank(model))
        assert all(same_bytes(weight, packed(model)[name]) for name, weight in packed(same).items())
        load(plain := base(model_type))
        assert_close(logits(plain), logits(model))
    with compat.install_state_dict_hooks(model):
        assert not any(map(compat.is_quantized, model.state_dict().values()))
    model.save_pretrained(tmp_path / "values")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "values")
    assert_close(logits(reloaded), logits(model))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_what_quantize_does_and_is_undone(format):
    model = base()
    before = experts_in(model)[0].down_proj
    with compat.use_experts(model, quantize=format, fp8_dgrad=format == "fp8"):
        weight = experts_in(model)[0].down_proj
        assert same_bytes(weight, compat.quantize(before.mT, format).mT)
        assert weight._format.fp8_dgrad == (format == "fp8")
    assert experts_in(model)[0].down_proj is before


def test_nvfp4_scales_gate_and_up_apart():
    weight = experts_in(model := base())[0].gate_up_proj
    gate, up = weight.data.chunk(2, 1)
    gate.mul_(1e-5)
    compat.use_experts(model, quantize="nvfp4")
    apart = [compat.dequantize(compat.quantize(half.mT, "nvfp4")).mT for half in (gate, up)]
    assert torch.equal(compat.dequantize(experts_in(model)[0].gate_up_proj), torch.cat(apart, 1))


def test_another_library_s_save_pretrained_still_runs_and_gets_the_values(tmp_path):
    model = base()
    model.save_pretrained = lambda folder, state_dict: state_dict
    with compat.use_experts(model, quantize="fp8"):
        assert not any(map(compat.is_quantized, model.save_pretrained(tmp_path).values()))


def test_an_assigning_load_replaces_the_weights_with_what_it_is_given():
    model, plain, qdata = base(), base().state_dict(), quantized().state_dict()
    handle = compat.use_experts(model, quantize="nvfp4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.load_state_dict(plain)
        model.load_state_dict(qdata, assign=True)
    with pytest.warns(UserWarning, match="replaces quantized experts with plain weights"):
        model.load_state_dict(plain, assign=True)
    assert not packed(model)
    assert not any(experts.down_proj.requires_grad for experts in experts_in(model))
    assert_close(logits(model), logits(base()))
    with compat.use_experts(model, quantize="nvfp4"):
        assert packed(model)
    handle.undo()
    assert all(experts.down_proj.requires_grad for experts in experts_in(model))
    assert_close(logits(model), logits(base()))


def test_a_model_on_the_meta_device_loads_without_ever_holding_the_values(tmp_path):
    compat.save_checkpoint(source := base(), tmp_path / "plain")
    model = base().to("meta")
    compat.use_experts(model, quantize="nvfp4")
    compat.load_checkpoint(model.to_empty(device="cpu"), tmp_path / "plain")
    compat.use_experts(source, quantize="nvfp4")
    assert all(same_bytes(packed(model)[name], weight) for name, weight in packed(source).items())


@every_kind
def test_the_adapter_saves_loads_and_merges(model_type, format, tmp_path):
    model = quantized(model_type, format, lora=True)
    expected, before = logits(model), copy.deepcopy(packed(model))
    compat.save_adapter(model, tmp_path)
    compat.load_adapter(reloaded := quantized(model_type, format), tmp_path)
    assert torch.equal(logits(reloaded), expected)

    assert compat.merge_lora(model, reversible=True).lost < 1e-4
    assert not packed(model)
    assert_close(logits(model), expected)
    compat.unmerge_lora(model)
    assert all(same_bytes(packed(model)[name], weight) for name, weight in before.items())
    assert torch.equal(logits(model), expected)

    assert compat.merge_lora(model, requantize=True).lost > 1e-2
    compat.merge_lora(reloaded)
    compat.use_experts(reloaded, quantize=format)
    assert torch.equal(logits(model), logits(reloaded))


@pytest.mark.parametrize(
    ("steps", "trains"),
    [
        ("quantize apply undo", False),
        ("quantize apply undo remove", True),
        ("apply quantize remove", False),
        ("apply quantize remove undo", True),
        ("quantize apply merge", True),
        ("quantize apply keep undo unmerge", False),
        ("quantize apply keep unmerge remove undo", True),
    ],
)
def test_in_any_order_the_experts_train_once_nothing_freezes_them(steps, trains):
    model, handles = base(), []
    actions = {
        "quantize": lambda: handles.append(compat.use_experts(model, quantize="fp8")),
        "undo": lambda: handles.pop().undo(),
        "apply": lambda: compat.apply_lora(model, ["experts"], r=4),
        "remove": lambda: compat.remove_lora(model),
        "merge": lambda: compat.merge_lora(model),
        "keep": lambda: compat.merge_lora(model, reversible=True),
        "unmerge": lambda: compat.unmerge_lora(model),
    }
    for name in steps.split():
        actions[name]()
    assert {experts.down_proj.requires_grad for experts in experts_in(model)} == {trains}
    assert handles or not packed(model)
    assert (step(model)[0] - logits(base())).norm() < 0.2 * logits(base()).norm()


def test_under_inference_mode():
    model = quantized(lora=True)
    expected = logits(model)
    with torch.inference_mode():
        assert torch.equal(logits(model), expected)
        assert packed(quantized()).keys() <= quantized().state_dict().keys()
        compat.merge_lora(model)
        assert_close(logits(model), expected)


def test_undo_gives_back_the_same_parameters_unless_they_have_been_written():
    model = base()
    before, expected = list(model.parameters()), logits(model)
    compat.use_experts(model, quantize="mxfp8").undo()
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert torch.equal(logits(model), expected)
    with compat.use_experts(model, quantize="mxfp8"):
        model.load_state_dict(blank(model).state_dict())
    assert not any(experts.down_proj.any() for experts in experts_in(model))


def test_a_failure_halfway_leaves_the_model_as_it_was(monkeypatch):
    model, calls, real = base(), iter(range(9)), quantizing._quantized
    before, expected = list(model.parameters()), logits(model)

    def runs_out(*arguments):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(quantizing, "_quantized", runs_out)
    with pytest.raises(torch.OutOfMemoryError):
        compat.use_experts(model, quantize="fp8")
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert torch.equal(logits(model), expected)


def test_refusals():
    for call, message in [
        (lambda: compat.use_experts(base(), quantize="int3"), "got 'int3'"),
        (lambda: compat.use_experts(base(), fp8_dgrad=True), "option of quantize='fp8'"),
        (lambda: compat.use_experts(base(), quantize="int4", fp8_dgrad=True), "format 'fp8'"),
        (
            lambda: compat.use_experts(quantized(format="fp8"), quantize="fp8", fp8_dgrad=True),
            "fp8_dgrad=False already",
        ),
        (lambda: compat.use_experts(quantize="fp8"), "Pass the model"),
        (lambda: compat.use_experts(quantized(), quantize="fp8"), "quantized twice"),
        (lambda: step(quantized().requires_grad_()), "gets no gradient"),
    ]:
        with pytest.raises(compat.Error, match=message):
            call()


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    model = quantized(lora=True)
    expected = step(model)
    experts_in(model)[0].compile(backend="aot_eager", fullgraph=True)
    assert_close(step(model), expected)


def trains_on_ranks():
    expected = step(quantized(lora=True))
    sharded, replicated = quantized(lora=True), quantized(lora=True)
    compat.apply_fsdp(sharded, mesh=mesh())
    out, grads = step(sharded)
    assert_close((out, {name: grad.full_tensor() for name, grad in grads.items()}), expected)
    with pytest.raises(compat.Error, match="sharded"):
        compat.merge_lora(sharded)
    with compat.use_experts(undone := base(), quantize="nvfp4"):
        compat.apply_fsdp(undone, mesh=mesh())
        logits(undone)
    out, grads = step(undone)
    assert_close((out, {name: grad.full_tensor() for name, grad in grads.items()}), step(base()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "DDP's ranks")
        assert_close(step(replicated, DistributedDataParallel(replicated)), expected)
    differing = quantized(lora=True)
    if torch.distributed.get_rank():
        weight = experts_in(differing)[-1].down_proj
        weight.copy_(torch.randn(weight.shape))
    with pytest.warns(UserWarning, match="ranks hold different quantized experts"):
        step(differing, DistributedDataParallel(differing))
    with pytest.raises(compat.Error, match="init_sync=False"):
        DistributedDataParallel(nn.Sequential(replicated))
    compat.merge_lora(merged := quantized(lora=True))
    assert not DistributedDataParallel(merged).parameters_to_ignore


@pytest.mark.slow
def test_fsdp2_and_ddp():
    on_two_ranks(trains_on_ranks)


def losses(format):
    """Of LoRA on the experts alone, as it learns a table of which token follows which."""
    model = zoo.small_model(
        "qwen3_moe", attention="sdpa", num_hidden_layers=2, initializer_range=0.1
    )
    assert not compat.use_experts(model.to("cuda", torch.bfloat16), quantize=format).unfused
    torch.manual_seed(0)
    compat.apply_lora(model, ["experts"], r=16, dtype=torch.float32)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    following, curve = torch.randint(IDS.max() + 1, (IDS.max() + 1, 2)), []
    for _ in range(300):
        ids = [torch.randint(len(following), (32,))]
        while len(ids) < 32:
            ids.append(following[ids[-1], torch.randint(2, (32,))])
        ids = torch.stack(ids, 1).cuda()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.detach())
    return torch.stack(curve).view(-1, 20).mean(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "arch"), [*((format, None) for format in FORMATS), ("nvfp4", "sm_100")]
)
def test_lora_follows_the_bf16_loss_curve(format, arch, monkeypatch, pose_as):
    """On Blackwell, NVFP4 rounds the activations to four bits too."""
    expected = losses(None)
    assert expected[-1] < 0.5 * expected[0]
    if arch:
        emulate_scaled_instructions(monkeypatch)
        pose_as(arch)
    curve = losses(format)
    print(f"{format}, {arch}: at most {(curve / expected - 1).abs().max():.2%} from {expected}")
    torch.testing.assert_close(curve, expected, rtol=0.05 if arch else 0.02, atol=0)


@pytest.mark.gpu
def test_quantized_on_the_cpu_it_is_moved_sharded_and_fused(tmp_path):
    model, moved = quantized(lora=True), quantized(lora=True).to("cuda", torch.bfloat16)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/s", rank=0, world_size=1)
    try:
        compat.apply_fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        ours, theirs = (forward(IDS.cuda(), use_cache=False).logits for forward in (model, moved))
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
        ours.float().square().mean().backward()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, moved.state_dict(), options=options)
        gathered = {name: weight.full_tensor() for name, weight in packed(model).items()}
    finally:
        torch.distributed.destroy_process_group()
    compat.save_checkpoint(moved, tmp_path / "file")
    compat.load_checkpoint(same := blank(moved), tmp_path / "file")
    assert all(same_bytes(weight, gathered[name]) for name, weight in packed(same).items())
    compat.merge_lora(moved, reversible=True, requantize=True)
    compat.unmerge_lora(moved)
    assert torch.equal(moved(IDS.cuda(), use_cache=False).logits, theirs)
