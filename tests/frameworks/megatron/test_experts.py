"""`use_experts` on `TEGroupedMLP`. With no GPU, the reference is Megatron's `SequentialMLP`."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import compat
from compat._selftest.suite import error
from tests.frameworks.megatron import machine, models
from tests.frameworks.megatron.machine import DEVICE, HAS_GPU
from tests.lora.models import as_if_trained
from tests.ranks import on_ranks

# isort: split
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection

# The kernels run on the CPU too, in Triton's interpreter, which has no BF16.
HALF = torch.bfloat16 if HAS_GPU else torch.float16


def flat(gradients):
    """In an order that does not depend on the class of the experts."""

    def position(name):
        return name.split(".")[:3], "fc2" in name

    experts = sorted((name for name in gradients if ".experts." in name), key=position)
    others = [name for name in gradients if ".experts." not in name]
    return [torch.cat([gradients[name].flatten() for name in names]) for names in (experts, others)]


def with_fixed_choices(model):
    """In BF16, a token near a tie changes experts, which would hide any smaller difference."""
    generator = torch.Generator().manual_seed(0)
    preferred = torch.rand(4 * models.LENGTH, models.EXPERTS, generator=generator).argsort() < 2
    for layer in model.decoder.layers:

        def gating(x, earlier=layer.mlp.router.gating):
            logits = earlier(x)
            return logits + 20 * preferred[: x[..., 0].numel()].to(x.device).view_as(logits)

        layer.mlp.router.gating = gating
    return model


def follows_megatron(sizes, options):
    models.start(**sizes)
    model, reference = (with_fixed_choices(models.build(g, **options)) for g in (True, HAS_GPU))
    keys = list(model.state_dict())
    handle = compat.use_experts(model)
    assert handle.converted == tuple(f"decoder.layers.{n}.mlp.experts" for n in range(2))
    assert list(model.state_dict()) == keys
    ours, stock = models.Trainer(model), models.Trainer(reference)
    losses, limit = [], 0.05 if HAS_GPU else 1e-4
    for step in range(20 if HAS_GPU else 6):
        (loss, norm), (expected_loss, expected_norm) = ours.step(step), stock.step(step)
        assert loss == pytest.approx(expected_loss, rel=limit / 10)
        assert norm == pytest.approx(expected_norm, rel=limit)
        errors = list(map(error, flat(ours.gradients), flat(stock.gradients)))
        assert max(errors) < limit, (step, errors)
        losses.append(loss)
        print(f"Step {step}: loss {loss:.4f} and {expected_loss:.4f}, errors {errors}")
    assert losses[-1] < losses[0] - 0.1
    assert not (HAS_GPU and handle.unfused)


PADDED = {"moe_expert_capacity_factor": 2.0, "moe_pad_expert_input_to_capacity": True}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


@pytest.mark.parametrize(
    ("ranks", "sizes", "options"),
    [
        pytest.param(1, {}, {}, id="one rank"),
        pytest.param(2, {"ep": 2}, {}, id="expert parallel"),
        pytest.param(2, {"ep": 2}, RECOMPUTE | PADDED, id="recomputed and padded"),
        pytest.param(2, {"tp": 2, "etp": 2}, {}, id="expert tensor parallel"),
    ],
)
def test_training_follows_stock_megatron(ranks, sizes, options):
    on_ranks(ranks, follows_megatron, sizes, options)


def experts(grouped=True, dtype=HALF, **options):
    options |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16}
    config = models.config(
        moe_grouped_gemm=grouped, moe_shared_expert_intermediate_size=None, **options
    )
    spec = get_moe_module_spec(use_te=grouped, num_experts=models.EXPERTS, moe_grouped_gemm=grouped)
    arguments = {"config": config, "pg_collection": ProcessGroupCollection.use_mpu_process_groups()}
    with machine.building():
        layer = (
            spec(**arguments)
            if hasattr(spec, "keywords")
            else spec.module(submodules=spec.submodules, **arguments)
        )
    models.fill(layer.to(DEVICE), lambda _: True)
    return layer.experts


def call(module, counts, dtype=HALF):
    """The output, and the gradients of the rows and their probs."""
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, sum(counts), models.HIDDEN, generator=generator).to(DEVICE, dtype)
    probs = torch.rand(sum(counts), generator=generator).to(DEVICE).requires_grad_()
    out, bias = module(x.requires_grad_(), torch.tensor(counts), probs)
    out.backward(grad)
    assert bias is None
    return out, x.grad, probs.grad


def wgrads(module, name="grad"):
    found = {n: getattr(p, name) for n, p in module.named_parameters() if p.requires_grad}
    order = sorted(found, key=lambda n: ("fc2" in n, "bias" in n))
    return torch.cat([found[n].flatten() for n in order])


def assert_close(found, expected, label=None):
    errors = list(map(error, found, expected))
    assert max(errors) < 0.02, (label, errors)


ACTIVATIONS = {
    "swiglu": {},
    "fused swiglu": {"bias_activation_fusion": True},
    "clamped": {"activation_func_clamp_value": 0.5},
    "geglu": {"activation_func": F.gelu},
    "gpt-oss": {
        "activation_func": quick_gelu,
        "activation_func_clamp_value": 1.0,
        "glu_linear_offset": 1.0,
        "add_bias_linear": HAS_GPU,  # `SequentialMLP` fails with biases
    },
    "squared relu": {"activation_func": squared_relu, "gated_linear_unit": False},
    "probs on the input": {
        "moe_apply_probs_on_input": True,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
    },
    "recomputed": {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]},
}


def each_activation():
    models.start()
    for name, options in ACTIVATIONS.items():
        module = experts(**options)
        if not HAS_GPU:  # `SequentialMLP` recomputes nothing
            options = {key: value for key, value in options.items() if "recompute" not in key}
        reference = experts(HAS_GPU, **options)
        assert not compat.use_experts(module, backend="triton").unfused, name
        found, expected = ([*call(m, [19, 3, 1, 25]), wgrads(m)] for m in (module, reference))
        assert_close(found, expected, name)


def test_each_of_megatron_s_activations_is_fused():
    on_ranks(1, each_activation)


def accumulation():
    models.start()
    module, reference = experts(), experts()
    compat.use_experts(module, backend="triton")
    compat.use_experts(reference, backend="torch")
    for dtype in (torch.float32, HALF):
        reference.zero_grad()
        module.linear_fc1.fuse_wgrad_accumulation = module.linear_fc2.fuse_wgrad_accumulation = True
        for weight in module.parameters():
            weight.main_grad = torch.ones_like(weight, dtype=dtype)
            weight.grad_added_to_main_grad = False
        for counts in ([19, 0, 1, 28], [0, 0, 0, 0], [0, 16, 0, 0]):  # a rank may get no tokens
            module.zero_grad()
            assert_close(call(module, counts), call(reference, counts))
            assert all(
                w.grad is not None and w.grad_added_to_main_grad for w in module.parameters()
            )
        with FlopCounterMode(display=False):  # which takes the operators
            call(module, [4, 4, 4, 4])
        call(reference, [4, 4, 4, 4])
        assert_close([wgrads(module, "main_grad")], [wgrads(reference) + 1], dtype)


def test_wgrads_are_added_to_main_grad():
    on_ranks(1, accumulation)


def folded():
    models.start()
    module, merged = experts(), experts()
    for each in (module, merged):
        torch.manual_seed(0)
        compat.apply_lora(each, "all-linear", r=4)
        as_if_trained(each)
    assert not compat.use_experts(module, backend="triton").unfused
    compat.use_experts(merged, backend="torch")
    counts = [19, 0, 1, 28]
    found = [*call(module, counts), wgrads(module)]
    assert_close(found, [*call(merged, counts), wgrads(merged)])
    compat.merge_lora(merged)
    assert_close(found, call(merged, counts))
    with compat.disable_adapters(module):
        assert error(call(module, counts)[0], found[0]) > 0.1


def test_adapters_fold_into_the_kernels():
    on_ranks(1, folded)


def left_to_megatron():
    models.start()
    offloads = {"fine_grained_activation_offloading": True, "offload_modules": ["moe_act"]}
    for options, why in [
        ({"fp8": "hybrid"}, "FP8 recipe"),
        (offloads, "offloads"),
        ({"activation_func": torch.tanh}, "activation"),
        ({"grouped": False}, "no TEGroupedMLP"),
    ]:
        assert why in compat.use_experts(experts(**options)).unfused[""]
    module = experts()
    module.config.delay_wgrad_compute = True
    assert "delays its wgrads" in compat.use_experts(module).unfused[""]
    with pytest.raises(NotImplementedError, match="`quantize` is for transformers"):
        compat.use_experts(module, quantize="fp8")

    module = experts()
    before = set(vars(module))
    with compat.use_experts(module, backend="triton") as handle:
        ours, seen = call(module, [16, 16, 16, 16]), []

        def stop(_layer, args):
            seen.append(args[0].shape)
            raise StopIteration

        with module.linear_fc1.register_forward_pre_hook(stop):
            with pytest.warns(UserWarning, match="has hooks"), pytest.raises(StopIteration):
                call(module, [16, 16, 16, 16])
            assert seen == [(64, models.HIDDEN)]
            assert "linear_fc1 has hooks" in handle.unfused[""]
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert torch.equal(call(module, [16, 16, 16, 16])[0], ours[0])
        assert not handle.unfused
        if HAS_GPU:
            with (
                pytest.warns(UserWarning, match="autocast"),
                compat.adapt("autocast")(enabled=True),
            ):
                out, _ = module(ours[1], torch.tensor([16] * 4), torch.ones(64, device=DEVICE))
            assert module.linear_fc1.fp8
            assert out.isfinite().all()
    assert set(vars(module)) == before


def test_what_the_block_cannot_do_stays_with_megatron_and_the_handle_says_why():
    on_ranks(1, left_to_megatron)


def by_size():
    models.start()
    module, reference = experts(), experts()
    handle = compat.use_experts(module)
    for each in (module, reference):
        each.linear_fc1.fuse_wgrad_accumulation = each.linear_fc2.fuse_wgrad_accumulation = True
        for weight in each.parameters():
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    with mock.patch("compat._backends.integrations.megatron.experts._MAX_FLOPS", 2**20):
        for rows, is_large in ((16, False), (256, True), (16, False)):
            assert_close(call(module, [rows] * 4), call(reference, [rows] * 4))
            assert ("GEMMs are faster" in handle.unfused.get("", "")) == is_large
    assert_close([wgrads(module, "main_grad")], [wgrads(reference, "main_grad")])


@pytest.mark.gpu
def test_large_groups_go_to_megatron_and_no_microbatch_is_lost_in_between():
    on_ranks(1, by_size)
