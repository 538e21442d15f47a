"""On each of TE's modules, an adapter is the weight update `W + scaling * B @ A`."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import compat
from compat._selftest.cases.lora import (
    ACTIVATIONS,
    BF16,
    IN_BF16,
    INNER,
    LEAVES,
    ON_TE,
    SPLITS,
    USUAL,
    Reference,
    adapter_parameters,
    build,
    call,
    errors_of,
    limit_for,
    results,
    sample,
    trained,
    truth,
    under,
)
from compat._selftest.cases.recipes import precision, weights_held_in
from compat._selftest.suite import error
from tests.lora.models import snapshot

pytestmark = [pytest.mark.gpu, pytest.mark.te]
NORMED = ["LayerNormLinear", "LayerNormMLP"]


@pytest.mark.parametrize("case", ON_TE)
@pytest.mark.parametrize("kind", USUAL)
def test_the_selftests_cases(kind, case):
    ON_TE[case](kind)


@pytest.mark.parametrize("recipe", [None, "Float8CurrentScaling"])
@pytest.mark.parametrize("kind", USUAL)
def test_their_limits_would_catch_any_one_adapter_being_dropped(kind, recipe):
    module, x = trained(build(kind)), sample(kind)
    run, expected = under(recipe), truth(module, x)
    for name, b in adapter_parameters(module).items():
        if "lora_B" in name:
            values, b.data = b.data, torch.zeros_like(b)
            assert errors_of(module, x, run, expected)["out"] > limit_for(kind, recipe), name
            b.data = values


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation):
    known = compat.resolve("_get_act_func_supported_list")(None)
    assert set(known) <= set(ACTIVATIONS)
    if activation not in known:
        pytest.skip("this release lacks it")
    clamps = {"activation_params": {"limit": 2.0, "alpha": 1.2}} if "clamp" in activation else {}
    module, x = trained(build("LayerNormMLP", activation=activation, **clamps)), sample()
    # A kink turns the rounding of a value near it into a whole step of the gradient.
    has_kink = activation in ("relu", "reglu", "clamped_swiglu")
    assert max(errors_of(module, x).values()) < (0.1 if has_kink else IN_BF16)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"normalization": "RMSNorm"}) for kind in NORMED),
        *((kind, {"zero_centered_gamma": True, "eps": 4.0}) for kind in NORMED),
        *((kind, {"bias": False}) for kind in LEAVES),
        ("LayerNormLinear", {"parameters_split": {"q": INNER - 64, "k": 64}}),
        ("TransformerLayer", {"fuse_qkv_params": False}),
        ("TransformerLayer", {"qkv_weight_interleaved": False}),
    ],
    ids=str,
)
def test_the_modules_options_are_kept(kind, options):
    assert max(errors_of(trained(build(kind, **options)), sample(kind)).values()) < IN_BF16


@pytest.mark.parametrize("part", ["fc1", "fc2"])
def test_one_half_of_an_mlp(part):
    module = build("LayerNormMLP")
    report = compat.apply_lora(copy.deepcopy(module), part)
    assert "runs as LayerNormLinear, activation and Linear" in str(report)
    assert list(adapter_parameters(trained(module, part))) == [
        f"lora_{matrix}.default.{part}" for matrix in "AB"
    ]
    assert max(errors_of(module, sample()).values()) < IN_BF16


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("returns_bias", [False, True])
@pytest.mark.parametrize("kind", NORMED)
def test_the_bias_and_the_normalized_input_are_still_returned(kind, returns_bias, bias):
    options = {"bias": bias, "return_bias": returns_bias, "return_layernorm_output": True}
    module, x = trained(build(kind, **options)), sample()
    with compat.disable_adapters(module):
        _, *expected = module(x)
    out, *others = module(inp=x)
    torch.testing.assert_close(others, expected)
    whole = out + others[0] if returns_bias and bias else out
    reference = Reference()
    both = (
        whole.sum() + others[-1].square().sum(),
        reference(module, x).sum() + reference.normed(module, x.double()).square().sum(),
    )
    assert error(whole, reference(module, x)) < 0.01
    assert error(*(torch.autograd.grad(loss, x)[0] for loss in both)) < IN_BF16


def test_a_grouped_linear_s_biases_empty_batch_and_buffers():
    module, x = trained(build("GroupedLinear", return_bias=True)), sample("GroupedLinear")
    out, biases = module(inp=x, m_splits=SPLITS)
    rows = torch.stack(biases).repeat_interleave(torch.tensor(SPLITS, device="cuda"), 0)
    assert error(out + rows, Reference()(module, x)) < 0.01
    module(x[:0], [0] * len(SPLITS))[0].sum().backward()
    assert not any(p.grad.any() for p in adapter_parameters(module).values())
    with pytest.raises(NotImplementedError, match="does not take `out`"):
        module(x, SPLITS, out=out)


@pytest.mark.parametrize("kind", LEAVES)
def test_cached_weights_are_shared_with_the_module_s_own_forward(kind):
    module, x = trained(build(kind)), sample(kind)
    with precision("Float8CurrentScaling"):
        expected = call(module, x, is_first_microbatch=True)
        with compat.disable_adapters(module):
            base = call(module, x)
        for parameter in module.parameters(recurse=False):
            parameter.mul_(parameter.ndim == 1)
        assert torch.equal(call(module, x, is_first_microbatch=False), expected)
        with compat.disable_adapters(module):
            assert torch.equal(call(module, x, is_first_microbatch=False), base)


def test_an_mlp_keeps_its_state_keys_and_its_scales():
    native, module, x = build("LayerNormMLP"), build("LayerNormMLP"), sample()
    compat.apply_lora(module, "all-linear")
    added = set(module.state_dict()) - set(native.state_dict())
    assert added == {f"lora_{f}.default.{part}" for f in "AB" for part in ("fc1", "fc2")}
    for mlp in (native.requires_grad_(False), module):
        run = under("DelayedScaling")
        for _ in range(3):
            run(mlp, x).backward(torch.ones_like(x))
    for direction, used in (("scaling_fwd", [0, 1, 3, 4]), ("scaling_bwd", [0, 2])):
        ours, theirs = (mlp.fp8_meta[direction].scale for mlp in (module, native))
        assert (theirs[used] != 1).all()
        torch.testing.assert_close(ours, theirs, rtol=0.1, atol=0)


@pytest.mark.parametrize("recipe", [None, "DelayedScaling"])
def test_recomputation_gives_the_same_gradients(recipe):
    def steps(run):
        module, chosen = trained(build("TransformerLayer")), recipe and compat.resolve(recipe)()

        def forward(module, x):
            with precision(chosen):
                return run(module, x)

        return [results(forward, module, sample()) for _ in range(3)]

    torch.testing.assert_close(steps(compat.recompute), steps(call), rtol=0.02, atol=0.5)


@pytest.mark.parametrize("kind", NORMED)
def test_recomputation_that_was_enabled_first_covers_the_adapter(kind):
    def step(is_recomputed):
        model, saved = torch.nn.Sequential(build(kind)), []
        if is_recomputed:
            compat.enable_recompute(model)
        trained(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(sample())
        return results(call, model, sample()), sum(tensor.numel() for tensor in saved)

    (found, kept), (expected, all_kept) = step(True), step(False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert kept < all_kept / 4


def test_te_s_own_initialization_from_the_meta_device_leaves_the_base_frozen():
    module = build("TransformerLayer", device="meta")
    compat.apply_lora(module, "all-linear")
    for child in module.to_empty(device="cuda").modules():
        if hasattr(child, "reset_parameters"):
            child.reset_parameters()
    training = {name for name, p in module.named_parameters() if p.requires_grad}
    assert training == set(adapter_parameters(module))
    compat.remove_lora(module)
    assert all(p.requires_grad for p in module.parameters())


@pytest.mark.parametrize("kind", NORMED)
def test_threads_can_share_a_model(kind):
    module, x = trained(build(kind)), sample()
    expected = module(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: torch.equal(module(x), expected), range(60)))


@pytest.mark.parametrize("kind", USUAL)
def test_fp32_adapters_over_a_bf16_base(kind):
    module, x = trained(build(kind), dtype=torch.float32), sample(kind)
    assert max(errors_of(module, x).values()) < IN_BF16
    with torch.autocast("cuda", torch.bfloat16):
        found = results(call, module, x)
    assert {grad.dtype for name, grad in found.items() if "lora" in name} == {torch.float32}
    assert error(found["out"], call(module, x)) < 0.02


@pytest.mark.parametrize("kind", LEAVES)
def test_a_subclass_s_own_steps_stay_outside_the_adapter(kind):
    class Subclass(compat.resolve(kind)):
        def forward(self, hidden, *splits):
            return {"out": super().forward(hidden.flip(-1), *splits).tanh(), "bias": None}

    module, x = trained(build(kind, cls=Subclass)), sample(kind)
    found = results(lambda *both: call(*both)["out"], module, x)
    expected = results(lambda module, x: Reference()(module, x.flip(-1)).tanh(), module, x)
    assert max(error(found[name], expected[name]) for name in expected) < 0.05
    assert type(module) is Subclass


@pytest.mark.parametrize("kind", LEAVES)
def test_a_subclass_that_runs_its_own_gemm_is_adapted(kind):
    """As Primus-Turbo's do."""

    class OwnGemm(compat.resolve(kind)):
        def forward(self, x, splits=None):
            if kind == "GroupedLinear":
                groups = enumerate(x.split(splits))
                return torch.cat(
                    [
                        F.linear(rows, *(getattr(self, f"{n}{e}") for n in ("weight", "bias")))
                        for e, rows in groups
                    ]
                )
            if kind == "LayerNormLinear":
                x = F.layer_norm(
                    x, x.shape[-1:], self.layer_norm_weight, self.layer_norm_bias, self.eps
                )
            return F.linear(x, self.weight, self.bias)

    if kind == "LayerNormMLP":
        pytest.skip("its first update goes inside it")
    module, x = trained(build(kind, cls=OwnGemm)), sample(kind)
    assert max(errors_of(module, x).values()) < IN_BF16


@pytest.mark.parametrize("kind", LEAVES)
def test_a_subclass_that_goes_around_te_s_forward_is_caught(kind):
    class Bypass(compat.resolve(kind)):
        def forward(self, x, *_):
            return x

    with pytest.raises(NotImplementedError, match=r"Bypass\.forward does not reach"):
        call(trained(build(kind, cls=Bypass)), sample(kind))


@pytest.mark.parametrize("kind", LEAVES)
def test_a_model_can_be_compiled_copied_restored_and_freed(kind):
    module, x = build(kind), sample(kind)
    with torch.no_grad():
        base = call(module, x)
    keys, values = list(module.state_dict()), snapshot(module)[1]
    expected = call(trained(module), x).detach()
    assert error(call(torch.compile(module, backend="eager"), x), expected) < 0.005
    torch.compiler.reset()
    twin = copy.deepcopy(module)
    compat.remove_lora(module)
    assert (list(module.state_dict()), snapshot(module)[1]) == (keys, values)
    with torch.no_grad():
        assert torch.equal(call(module, x), base)
        assert torch.equal(call(twin, x), expected)
    twin = weakref.ref(twin)
    gc.collect()
    assert twin() is None


@pytest.mark.parametrize("recipe", [None, "Float8CurrentScaling"])
@pytest.mark.parametrize("kind", LEAVES)
def test_a_profile_shows_the_base_gemm_on_te(kind, recipe):
    def events_of(module):
        results(under(recipe), module, sample(kind))
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        with profile(activities=activities, record_shapes=True) as profiled:
            results(under(recipe), module, sample(kind))
            torch.cuda.synchronize()
        return profiled.events()

    def gemms(events):
        names = (event.name for event in events if event.device_type.name == "CUDA")
        return {name for name in names if any(sign in name for sign in ("gemm", "nvjet", "Cijk"))}

    own, adapted = (
        events_of(build(kind).requires_grad_(False)),
        events_of(trained(build(kind), r=3)),
    )
    assert set() < gemms(own) <= gemms(adapted)
    for event in adapted:
        if event.name in ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm"):
            assert any(3 in shape for shape in event.input_shapes), event.input_shapes


@pytest.mark.parametrize("recipe", [None, "Float8CurrentScaling"])
@pytest.mark.parametrize("kind", LEAVES)
def test_training_never_forms_the_updated_weight(kind, recipe):
    """With wide weights and few tokens, one such matrix would outweigh all else in a step."""
    width = 8192
    sizes = (len(SPLITS), width, width) if kind == "GroupedLinear" else (width, width)
    with weights_held_in(recipe):
        module = trained(compat.resolve(kind)(*sizes, params_dtype=torch.bfloat16))
    x = torch.randn(sum(SPLITS), width, **BF16, requires_grad=True)
    results(under(recipe), module, x)  # workspaces are allocated once
    gc.collect()  # or earlier tests' tensors may be freed while this one measures
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(under(recipe), module, x)
    assert 0 < torch.cuda.max_memory_allocated() - before < width * width * x.element_size()


def with_overlap():
    module = build("Linear")
    module.ub_overlap_ag_fprop = True  # building it so would take userbuffers on several GPUs
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_overlap, r"userbuffer overlap \(ub_overlap_ag_fprop\)"),
        (lambda: build("Linear", tp_size=2, parallel_mode="row"), "group is not set"),
        (lambda: build("LayerNormMLP", tp_size=2), "without set_parallel_mode"),
        (lambda: build("GroupedLinear", tp_size=2, bias=False), "expert tensor parallelism"),
        (
            lambda: build(
                "LayerNormLinear",
                return_layernorm_output=True,
                return_layernorm_output_gathered=True,
            ),
            "drops the gradient",
        ),
    ],
)
def test_layouts_that_are_refused_by_name(make, message):
    with pytest.raises(NotImplementedError, match=message):
        compat.apply_lora(make(), "all-linear")
