"""Recomputation under real Transformer Engine, against the same steps without it."""

import contextlib
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import compat
from tests.lora.models import as_if_trained

pytestmark = [pytest.mark.gpu, pytest.mark.te]
RECIPES = {
    # A short history, so that the scales change from step to step.
    "delayed": ("DelayedScaling", {"amax_history_len": 4}),
    "current": ("Float8CurrentScaling", {}),
    "block": ("Float8BlockScaling", {}),
}


def precision(recipe):
    if recipe is None:
        return contextlib.nullcontext
    name, options = RECIPES[recipe]
    if recipe == "block" and not (answer := compat.supports("fp8_block_scaling")):
        pytest.skip(answer.reason)
    built = compat.resolve(name)(**options)
    return lambda: compat.adapt("autocast")(recipe=built)


@pytest.fixture(autouse=True)
def without_fused_gelu(monkeypatch):
    """TE turns this fusion off under its checkpoint, which changes the rounding in BF16."""
    monkeypatch.setenv("NVTE_BIAS_GELU_NVFUSION", "0")


def llama(is_adapted=False):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=6, attention_dropout=0.1, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    compat.use_te(model.to("cuda", torch.bfloat16), exclude="lm_head")
    if is_adapted:
        compat.apply_lora(model, "all-linear")
        as_if_trained(model)
    return model.train()


def llama_loss(model, _):
    input_ids = torch.randint(256, (4, 256), device="cuda")
    return model(input_ids, labels=input_ids, use_cache=False).loss


def te_stack():
    torch.manual_seed(0)
    options = {"params_dtype": torch.bfloat16}
    blocks = (
        nn.Sequential(compat.resolve("LayerNormMLP")(256, 1024, **options), nn.Dropout(0.1))
        for _ in range(4)
    )
    return nn.Sequential(*blocks)


def stack_input(step):
    """Loud, then quiet: the scales depend on how long the history remembers."""
    return torch.randn(8192, 256, device="cuda", dtype=torch.bfloat16) * 4.0 ** (2 - step)


def stack_loss(model, step):
    return model(stack_input(step)).float().square().sum() / 64


def train(model, loss_of, recipe, steps=5):
    """Each step's gradients, and the most memory that the last one added."""
    compat.resolve("FP8GlobalStateManager").reset()
    autocast, grads, peak = precision(recipe), [], 0
    torch.manual_seed(1)
    for step in range(steps):
        model.zero_grad()
        if step == steps - 1:
            gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with autocast():
            loss = loss_of(model, step)
        loss.backward()
        peak = torch.cuda.max_memory_allocated() - before
        grads.append([p.grad.cpu() for p in model.parameters() if p.requires_grad])
    return grads, peak


def scales(model):
    metas = (vars(module).get("fp8_meta", {}) for module in model.modules())
    states = [meta[key] for meta in metas for key in ("scaling_fwd", "scaling_bwd") if key in meta]
    return [(s.scale, s.amax_history) for s in states if hasattr(s, "amax_history")]


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize(
    ("build", "loss_of"),
    [(llama, llama_loss), (lambda: llama(True), llama_loss), (te_stack, stack_loss)],
    ids=["llama", "lora", "te-modules"],
)
def test_gradients_and_scales_are_the_same_and_memory_falls(build, loss_of, recipe):
    plain, recomputed = build(), build()
    compat.enable_recompute(recomputed)
    expected, plain_peak = train(plain, loss_of, recipe)
    grads, peak = train(recomputed, loss_of, recipe)
    assert all(grad.any() for grad in grads[-1])
    torch.testing.assert_close(grads, expected, rtol=0, atol=0)
    assert bool(scales(plain)) == (recipe == "delayed")
    torch.testing.assert_close(scales(recomputed), scales(plain), rtol=0, atol=0)
    assert peak < plain_peak


def through(call):
    def loss_of(model, step):
        x = stack_input(step)
        for block in model:
            x = call(block, x)
        return x.float().square().sum() / 64

    return loss_of


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x: compat.recompute(lambda: block(x)),
        lambda block, x: compat.recompute(block, input=x),
        lambda block, x: compat.recompute(compat.recompute, block, x),
    ],
    ids=["closure", "keyword", "nested"],
)
@pytest.mark.parametrize("recipe", [None, "delayed"])
def test_every_way_to_call_it(call, recipe):
    expected, _ = train(te_stack(), stack_loss, recipe)
    torch.testing.assert_close(
        train(te_stack(), through(call), recipe)[0], expected, rtol=0, atol=0
    )


def test_a_forward_without_gradients_leaves_no_stale_scales():
    def loss_of(model, step):
        with torch.no_grad():
            stack_loss(model, 0)
        return stack_loss(model, step)

    model = te_stack()
    compat.enable_recompute(model)
    expected, _ = train(te_stack(), loss_of, "delayed")
    torch.testing.assert_close(train(model, loss_of, "delayed")[0], expected, rtol=0, atol=0)


def test_torch_s_checkpoint_alone_would_not_do():
    loss_of = through(lambda block, x: checkpoint(block, x, use_reentrant=False))
    with pytest.raises(torch.utils.checkpoint.CheckpointError):
        train(te_stack(), loss_of, "current", steps=1)


def test_amaxes_are_reduced_once_a_step_and_not_again_for_each_block(monkeypatch):
    manager, calls = compat.resolve("FP8GlobalStateManager"), []
    reduce = manager.reduce_and_update_fp8_tensors

    def counting(forward=True):
        calls.append(forward)
        reduce(forward=forward)

    monkeypatch.setattr(manager, "reduce_and_update_fp8_tensors", staticmethod(counting))
    te_checkpoint = compat.resolve("transformer_engine.pytorch.checkpoint")
    train(te_stack(), through(compat.recompute), "delayed", steps=1)
    ours = calls.count(True)
    train(te_stack(), through(partial(te_checkpoint, use_reentrant=False)), "delayed", steps=1)
    assert (ours, calls.count(True) - ours) == (1, 1 + 4)


@pytest.mark.parametrize("is_on_meta", [False, True], ids=["real", "meta"])
def test_under_fsdp(is_on_meta, tmp_path):
    expected, _ = train(llama(), llama_loss, "delayed")
    model, weights = llama(), llama()
    if is_on_meta:
        model.to("meta")
    compat.enable_recompute(model)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert len(compat.apply_fsdp(model)) == 6
        if is_on_meta:
            model.to_empty(device="cuda")
            for kind in ("parameters", "buffers"):
                for empty, full in zip(
                    getattr(model, kind)(), getattr(weights, kind)(), strict=True
                ):
                    getattr(empty.detach(), "to_local", empty.detach)().copy_(full.detach())
        grads, _ = train(model, llama_loss, "delayed")
        torch.testing.assert_close([g.to_local() for g in grads[-1]], expected[-1], rtol=0, atol=0)
    finally:
        torch.distributed.destroy_process_group()


def test_a_forward_that_gets_no_backward_leaves_no_stale_scales():
    def loss_of(model, step):
        if step == 1:
            stack_loss(model, step)
        return stack_loss(model, step)

    model = te_stack()
    compat.enable_recompute(model)
    expected, _ = train(te_stack(), loss_of, "delayed")
    torch.testing.assert_close(train(model, loss_of, "delayed")[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear"])
def test_a_trainable_layer_whose_input_needs_no_gradient(kind, recipe):
    experts, splits = ((2,), ([4096, 4096],)) if kind == "GroupedLinear" else ((), ())

    def build():
        torch.manual_seed(0)
        return compat.resolve(kind)(*experts, 256, 256, params_dtype=torch.bfloat16)

    def loss_of(layer, step):
        return layer(stack_input(step), *splits).float().square().sum() / 64

    expected, _ = train(build(), loss_of, recipe)
    grads, _ = train(build(), partial(compat.recompute, loss_of), recipe)
    torch.testing.assert_close(grads, expected, rtol=0, atol=0)


def test_each_backward_replays_the_scales_of_its_own_forward():
    compat.resolve("FP8GlobalStateManager").reset()
    layer = compat.resolve("Linear")(256, 256, params_dtype=torch.bfloat16)
    autocast, outputs, losses = precision("delayed"), [], []

    def run(x):
        outputs.append(y := layer(x))
        return y.float().square().sum()

    for step in range(3):
        with autocast():
            losses.append(compat.recompute(run, stack_input(step)))
    for loss in reversed(losses):
        loss.backward()
    torch.testing.assert_close(outputs[3:], outputs[:3][::-1], rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_an_autocast_inside_warns_if_its_scales_are_delayed(recipe, recwarn):
    compat.resolve("FP8GlobalStateManager").reset()
    block, autocast = te_stack()[0], precision(recipe)

    def run(x):
        with autocast():
            return block(x)

    compat.recompute(run, stack_input(0))
    is_warned = any("autocast itself" in str(warning.message) for warning in recwarn)
    assert is_warned == (recipe == "delayed")
