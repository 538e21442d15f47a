"""The expert block, fused or not, against float64."""

from dataclasses import replace

import torch

import compat
from compat._backends.problem import gpu_of
from compat._quant.formats import WEIGHT_FORMATS
from compat._selftest.fixtures import quantized
from compat._selftest.fixtures.experts import (
    ACTIVATIONS,
    Case,
    Runner,
    Tensors,
    in_float64,
    with_gradients,
)
from compat._selftest.suite import Suite, assert_same, assert_within, error, expect, skip_if

EXPERTS, QUANTIZED_EXPERTS = Suite(), Suite()
WITH_LORA = Case(up_rank=16, down_rank=16)
EVERYTHING = replace(WITH_LORA, activation="gpt-oss", has_bias=True, is_transposed=True)
SMALL = Case(tokens=24, top_k=2, experts=3, hidden=48, inner=80, up_rank=8, down_rank=24)
_WIDE = replace(WITH_LORA, tokens=700, hidden=416, inner=1856)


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


def with_quantized_weights(case: Case, device: str, dtype: torch.dtype, format: str) -> Tensors:
    tensors = case.tensors(device, dtype)
    for name in ("up", "down"):
        made = compat.quantize(tensors[name] if case.is_transposed else tensors[name].mT, format)
        tensors[name] = made if case.is_transposed else made.mT
    return tensors


@QUANTIZED_EXPERTS.case(
    case={
        "lora": SMALL,
        "gpt-oss": replace(
            SMALL, activation="gpt-oss", up_rank=16, down_rank=0, has_bias=True, is_transposed=True
        ),
        "ungated": replace(SMALL, activation="relu2", up_rank=0, down_rank=0),
        "wide": _WIDE,
    }
)
def the_block_of_the_weights_values(run: quantized.Runner, case: Case) -> None:
    skip_if(run.device == "cpu" and case is _WIDE, "it takes minutes on a CPU")
    tensors = with_quantized_weights(case, run.device, run.dtype, run.format)
    exact = in_float64({name: compat.dequantize(tensor) for name, tensor in tensors.items()})
    topk_ids = case.topk_ids(run.device)
    topk_ids[0, 0] = case.experts  # a placeholder
    actual = with_gradients(case.block(tensors, topk_ids, run.backend), tensors)
    expected = with_gradients(case.reference(exact, topk_ids), exact)
    has_units = WEIGHT_FORMATS[run.format].has_matrix_units(gpu_of(tensors["x"]))
    rounds_rows = has_units if run.backend == "triton" else run.backend != "torch"
    limit = (0.25 if run.format == "nvfp4" else 0.07) if rounds_rows else 0.012
    for name, wanted in expected.items():
        assert_within(
            {name: error(actual[name], wanted)}, limit + case.jumps(name) * (0.12 + limit)
        )
