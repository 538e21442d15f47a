"""`moe_mlp` and `grouped_mlp`, fused or unfused, against plain torch in float64."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import compat
from compat._backends.activations import Activation
from compat._backends.moe.block import run_block
from compat._backends.moe.operands import Experts, Projection
from compat._backends.problem import gpu_of
from compat._quant.formats import WEIGHT_FORMATS
from compat._selftest.cases import quantized
from compat._selftest.cases.expert_block import (
    ACTIVATIONS,
    LORA_SCALES,
    Case,
    Runner,
    Tensors,
    in_float64,
    with_gradients,
)
from compat._selftest.cases.grouped_gemm import PLACEMENTS
from compat._selftest.suite import (
    Suite,
    assert_same,
    assert_within,
    error,
    expect,
    skip_if,
)

EXPERTS, QUANTIZED_EXPERTS = Suite(), Suite()
WITH_LORA = Case(up_rank=16, down_rank=16)
EVERYTHING = replace(WITH_LORA, activation="gpt-oss", has_bias=True, is_transposed=True)
SMALL = Case(tokens=24, top_k=2, experts=3, hidden=48, inner=80, up_rank=8, down_rank=24)
_WIDE = replace(WITH_LORA, tokens=700, hidden=416, inner=1856)
SORTED = Case(tokens=210, counts=(13, 0, 140, 51))  # and six rows of padding
SORTED_WITH_ALL = replace(SORTED, up_rank=16, down_rank=16, has_bias=True)


@EXPERTS.case(gate=list(ACTIVATIONS))
def each_gate(run: Runner, gate: str) -> None:
    run.check(Case(gate))


@EXPERTS.case(gate=["swiglu", "gpt-oss", "relu2"], transposed=[False, True])
def lora_and_biases(run: Runner, gate: str, transposed: bool) -> None:
    run.check(replace(EVERYTHING, activation=gate, is_transposed=transposed))


@EXPERTS.case(
    case={
        "one token": replace(WITH_LORA, tokens=1),
        "no tokens": replace(WITH_LORA, tokens=0),
        "several tiles": replace(WITH_LORA, tokens=9, hidden=272, inner=272),
        "unaligned": replace(WITH_LORA, hidden=20, inner=13),
        "many tokens": Case(tokens=1400, hidden=16, inner=16),
        "many experts": Case(tokens=4, experts=130, hidden=16, inner=16),
        "wide": _WIDE,
    }
)
def sizes(run: Runner, case: Case) -> None:
    skip_if(run.device == "cpu" and case is _WIDE, "it takes minutes on a CPU")
    run.check(case)


@EXPERTS.case(expert={"one expert": 2, "a placeholder": 4})
def every_choice_the_same(run: Runner, expert: int) -> None:
    tensors, topk_ids = run.operands(EVERYTHING)
    run.check(EVERYTHING, tensors, torch.full_like(topk_ids, expert))


@EXPERTS.case()
def results_repeat_and_a_retained_graph_runs_again(run: Runner) -> None:
    tensors, topk_ids = run.operands(WITH_LORA)
    expected = with_gradients(WITH_LORA.block(tensors, topk_ids, run.backend), tensors)
    out = WITH_LORA.block(tensors, topk_ids, run.backend)
    out.backward(out.detach(), retain_graph=True)
    assert_same(with_gradients(out, tensors), expected)
    with torch.no_grad():
        assert_same(WITH_LORA.block(tensors, topk_ids, run.backend), expected["out"])


@EXPERTS.case()
def a_nan_stays_with_its_token(run: Runner) -> None:
    tensors, topk_ids = run.operands(EVERYTHING)
    with torch.no_grad():
        tensors["x"][7, 0] = torch.nan
    results = with_gradients(EVERYTHING.block(tensors, topk_ids, run.backend), tensors)
    out, grad = (results[name].isnan().any(1).nonzero().flatten().tolist() for name in ("out", "x"))
    expect(out == [7] and grad in ([], [7]), f"it is in the tokens {out} and the gradients {grad}")


@EXPERTS.case()
def as_transformers_modules_call_it(run: Runner) -> None:
    """They pass `[E,outputs,inputs]` weights as they are, where the public ops take an `.mT`."""

    def block(t: Tensors, topk_ids: Tensor) -> Tensor:
        up, down = (
            Projection(t[name], None, t[f"{name}_a"], t[f"{name}_b"], scale)
            for name, scale in LORA_SCALES.items()
        )
        experts = Experts(up, Activation("silu", "halves"), down)
        return run_block(t["x"], topk_ids, t["topk_weights"], experts, run.backend)

    run.check(WITH_LORA, block=block)


@EXPERTS.case(
    case={
        "padding": SORTED,
        "no padding": replace(SORTED, tokens=204),
        "tiles of padding": replace(SORTED_WITH_ALL, tokens=300, counts=(0, 5, 17, 0)),
        "only padding": replace(SORTED_WITH_ALL, tokens=9, counts=(0, 0, 0, 0)),
        "no rows": replace(SORTED_WITH_ALL, tokens=0, counts=(0, 0, 0, 0)),
        "one row": replace(SORTED, tokens=1, counts=(0, 0, 1, 0)),
        "no probs": replace(SORTED, probs_rank=0),
        "no probs, with lora and biases": replace(SORTED_WITH_ALL, probs_rank=0),
        "probs as a column": replace(SORTED, probs_rank=2),
        "lora and biases": SORTED_WITH_ALL,
        "gpt-oss": replace(SORTED_WITH_ALL, activation="gpt-oss", is_transposed=True),
        "unknown gate": replace(SORTED, activation="unknown"),
        "unaligned": replace(SORTED_WITH_ALL, hidden=20, inner=13),
    }
)
def sorted_rows(run: Runner, case: Case) -> None:
    run.check(case)


@EXPERTS.case(
    groups={
        "offs": lambda counts: {"offs": counts.cumsum(0)},
        "a list of offs": lambda counts: {"offs": counts.cumsum(0).tolist()},
        "counts on the host": lambda counts: {"counts": counts.cpu()},
        "a list of counts": lambda counts: {"counts": counts.tolist()},
    }
)
def groups_given_as(run: Runner, groups: Callable[[Tensor], dict[str, Any]]) -> None:
    def block(t: Tensors, counts: Tensor) -> Tensor:
        keywords = SORTED.parameters(t) | groups(counts)
        return compat.grouped_mlp(t["x"], probs=t["probs"], backend=run.backend, **keywords)

    run.check(SORTED, block=block)


_APART, _REVERSED = PLACEMENTS
WEIGHT_FORMS = {
    "a pair of [E,N,K]": replace(SORTED_WITH_ALL, is_pair=True),
    "a pair of [E,K,N], routed": Case(is_pair=True, is_transposed=True),
    "matrices of [N,K]": replace(SORTED, placement=_APART),
    "matrices of [K,N] in one buffer": replace(SORTED, placement=_REVERSED, is_transposed=True),
    "matrices in one buffer, routed": replace(WITH_LORA, placement=_REVERSED, has_bias=True),
    "two matrices": replace(SORTED, experts=2, counts=(153, 51), placement=_APART),
    "a pair of lists": replace(SORTED, is_pair=True, placement=_APART),
    "down the other way": replace(SORTED, flipped=("down",)),
    "gate the other way": replace(SORTED, is_pair=True, flipped=("gate",)),
    "lora the other way": replace(WITH_LORA, flipped=("up_a", "up_b", "down_a", "down_b")),
    "one factor the other way": replace(
        SORTED_WITH_ALL, is_transposed=True, flipped=("up_a", "down_b")
    ),
}


@EXPERTS.case(case=WEIGHT_FORMS)
def weights_as(run: Runner, case: Case) -> None:
    run.check(case)


@EXPERTS.case(
    frozen={
        "some matrices": (WEIGHT_FORMS["matrices of [N,K]"], ("up.0", "up.3", "down.2")),
        "the gate": (WEIGHT_FORMS["a pair of [E,N,K]"], ("gate",)),
        "up": (WEIGHT_FORMS["a pair of [E,N,K]"], ("up", "up_a")),
    }
)
def frozen_weights(run: Runner, frozen: tuple[Case, tuple[str, ...]]) -> None:
    case, names = frozen
    tensors, routing = run.operands(case)
    for name in names:
        tensors[name].requires_grad_(False)
    run.check(case, tensors, routing)


def with_quantized_weights(case: Case, device: str, dtype: torch.dtype, format: str) -> Tensors:
    tensors = case.tensors(device, dtype)
    for name in case.weight_names:
        made = compat.quantize(case.matrices(tensors, name), format)
        tensors[name] = made if case.is_inputs_first(name) else made.mT
    return tensors


@QUANTIZED_EXPERTS.case(
    case={
        "lora": SMALL,
        "gpt-oss": replace(
            SMALL, activation="gpt-oss", up_rank=16, down_rank=0, has_bias=True, is_transposed=True
        ),
        "ungated": replace(SMALL, activation="relu2", up_rank=0, down_rank=0),
        "sorted": replace(SMALL, tokens=48, counts=(13, 0, 30)),
        "a pair": replace(SMALL, is_pair=True),
        "wide": _WIDE,
    }
)
def the_block_of_the_weights_values(run: quantized.Runner, case: Case) -> None:
    skip_if(run.device == "cpu" and case is _WIDE, "it takes minutes on a CPU")
    tensors = with_quantized_weights(case, run.device, run.dtype, run.format)
    exact = in_float64({name: compat.dequantize(tensor) for name, tensor in tensors.items()})
    routing, used = case.routing(run.device), None if case.counts is None else sum(case.counts)
    if case.counts is None:
        routing[0, 0] = case.experts  # a placeholder
    actual = with_gradients(case.block(tensors, routing, run.backend), tensors, used)
    expected = with_gradients(case.reference(exact, routing), exact, used)
    has_units = WEIGHT_FORMATS[run.format].has_matrix_units(gpu_of(tensors["x"]))
    rounds_rows = has_units if run.backend == "triton" else run.backend != "torch"
    limit = (0.25 if run.format == "nvfp4" else 0.07) if rounds_rows else 0.012
    for name, wanted in expected.items():
        assert_within(
            {name: error(actual[name], wanted)}, limit + case.jumps(name) * (0.12 + limit)
        )
