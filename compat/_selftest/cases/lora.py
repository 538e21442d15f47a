"""An adapter is the weight update `W + scale * B @ A`, on each of TE's modules and on torch's."""

import tempfile

import torch
from torch import nn

import compat
from compat._selftest.fixtures.recipes import RECIPES, is_fp4
from compat._selftest.fixtures.te_modules import (
    Forward,
    Reference,
    build,
    call,
    errors_of,
    results,
    sample,
    trained,
    truth,
    under,
)
from compat._selftest.suite import Suite, assert_same, assert_within, error, expect

ON_TE, ON_TORCH = Suite(), Suite()
IN_BF16 = 0.03
_RANKS = [1, 8, 64]
_PRECISIONS = {
    "BF16": (None, None),
    **{name: (name, None) for name in RECIPES},
    **{f"{name} with quantised weights": (name, name) for name in RECIPES},
}


def limit_for(kind: str, recipe: str | None) -> float:
    """Behind a second GEMM, an adapter's effect and gradients are rounded themselves."""
    if recipe is None or kind.endswith("Linear"):
        return IN_BF16
    return 0.45 if is_fp4(recipe) else 0.12


@ON_TE.case(precision=_PRECISIONS, r=_RANKS)
def contribution_and_gradients(kind: str, precision: tuple[str | None, str | None], r: int) -> None:
    recipe, weights_in = precision
    has_bias = r != 8 and recipe != "MXFP8BlockScaling"  # hipBLASLt's MXFP8 GEMM takes none
    run, x = under(recipe), sample(kind, times=4)
    module = trained(build(kind, weights_in, bias=has_bias), r=r)
    for _ in range(2):  # for delayed scaling to find its scales
        results(run, module, x)
    assert_within(errors_of(module, x, run), limit_for(kind, recipe))
    ran_in_recipe = {bool(child.fp8) for child in module.modules() if hasattr(child, "lora_A")}
    expect(ran_in_recipe == {bool(recipe)}, "a base GEMM did not follow the recipe")


@ON_TE.case()
def a_saved_adapter_loads_into_a_new_module(kind: str) -> None:
    saved, loaded, x = nn.Sequential(build(kind)), nn.Sequential(build(kind)), sample(kind)
    with tempfile.TemporaryDirectory() as folder:
        compat.save_adapter(trained(saved), folder)
        compat.load_adapter(loaded, folder)
    assert_same(call(loaded[0], x), call(saved[0], x))


@ON_TE.case()
def merging_keeps_the_output(kind: str) -> None:
    module, x = trained(build(kind)), sample(kind)
    expected = Reference()(module, x)
    compat.merge_lora(module)
    assert_within({"the output": error(call(module, x), expected)}, IN_BF16)


@ON_TORCH.case(r=_RANKS)
def contribution_and_gradients_on_torch(device: str, r: int) -> None:
    def reference(scale: float) -> Forward:
        return lambda layer, x: (
            x.double() @ (layer.weight.double() + Reference(scale).update(layer, "weight")).T
        )

    torch.manual_seed(0)
    module = trained(nn.Linear(256, 384, device=device, dtype=torch.bfloat16), r=r)
    x = torch.randn(700, 256).to(module.weight).requires_grad_()
    assert_within(errors_of(module, x, expected=truth(module, x, reference)), IN_BF16)
