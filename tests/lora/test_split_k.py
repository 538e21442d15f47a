"""An adapter's wgrads include every token, though cuBLAS can drop the tail of a long K."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import as_if_trained, lora_weights

COUNTS = [8193, 11528, 16385, *random.Random(0).sample(range(1025, 33000), 50)]
# Each takes another path to the gradients of A and B.
CASES = {
    "in place": {},
    "high rank": {"r": 128},
    "first layer": {"needs_dgrad": False},
    "dropout": {"dropout": 1e-9},
    "fp32": {"dtype": torch.float32},
    "autocast": {"dtype": torch.float32, "autocast": True},
    "compiled": {"compiled": True},
}


def lost_tokens(layer, counts, *, needs_dgrad=True, autocast=False, compiled=False, **options):
    """The token counts at which the last token's share of a wgrad is wrong, and by how much."""
    torch.compiler.reset()
    compat.apply_lora(layer, "all-linear", **{"r": 16} | options)
    a, b = lora_weights(as_if_trained(layer))
    run = (
        torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        if compiled
        else layer
    )
    like, errors = {"device": a.device, "dtype": layer.weight.dtype}, {}
    scaling = 16 / len(a)
    for count in counts:
        x = torch.randn(count, a.shape[1], **like, requires_grad=needs_dgrad)
        grad = torch.zeros(count, b.shape[0], **like)
        grad[-1] = 1
        with torch.autocast(a.device.type, torch.bfloat16, enabled=autocast):
            out = run(x)
        last_x, last_grad = x[-1:].detach().double(), grad[-1:].double()
        expected = (
            scaling * (last_grad @ b.double()).T @ last_x,
            scaling * last_grad.T @ (last_x @ a.double().T),
        )
        found = torch.autograd.grad(out, [a, b], grad)
        errors[count] = max(
            float((got - want).norm() / want.norm())
            for got, want in zip(found, map(torch.detach, expected), strict=True)
        )
    return {count: error for count, error in errors.items() if not error < 0.03}


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 1024, 4096])
@pytest.mark.parametrize("case", CASES)
def test_the_last_token_reaches_both_gradients(case, width):
    layer = nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
    assert lost_tokens(layer, COUNTS, **CASES[case]) == {}


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.parametrize("width", [256, 1024, 4096])
@pytest.mark.parametrize("adapters", ["auto", "te"])
def test_the_last_token_reaches_both_gradients_on_te(adapters, width):
    layer = compat.resolve("Linear")(width, width, params_dtype=torch.bfloat16)
    assert lost_tokens(layer, COUNTS, adapters=adapters) == {}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.slow) if case == "compiled" else case for case in CASES],
)
def test_split_k_gives_the_same_gradients(case, monkeypatch):
    monkeypatch.setattr("compat._backends.split_k._drops_tail", lambda _: True)
    layer = nn.Linear(16, 16, dtype=torch.bfloat16)
    assert lost_tokens(layer, [8193, 11528], **CASES[case]) == {}


def test_split_k_keeps_the_dgrad_and_second_derivatives(monkeypatch):
    layer, x = nn.Linear(4, 4), torch.randn(3, 2731, 4, requires_grad=True)
    compat.apply_lora(layer, "all-linear", dtype=torch.float64)
    inputs, results = [x, *lora_weights(as_if_trained(layer))], []
    for is_faulty in (False, True):
        monkeypatch.setattr("compat._backends.split_k._drops_tail", lambda _, is_=is_faulty: is_)
        first = torch.autograd.grad(layer(x).square().mean(), inputs, create_graph=True)
        results.append((first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)))
    assert_close(*results, atol=1e-5, rtol=1e-4)
