"""The expert block, fused or unfused, against plain torch in float64."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import compat
from compat._backends.activations import Activation
from compat._backends.moe.block import run_block
from compat._backends.moe.operands import Experts, Projection
from compat._backends.problem import gpu_of
from compat._quant.formats import WEIGHT_FORMATS
from compat._selftest.cases import quantized
from compat._selftest.suite import Suite, assert_same, assert_within, error, expect, skip_if

Function = Callable[[Tensor], Tensor]
Tensors = dict[str, Tensor]


def halves(function: Function) -> Function:
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# What the block is given, and the same in plain torch.
ACTIVATIONS: dict[str, tuple[Any, Function]] = {
    "swiglu": (Activation("silu", "halves"), halves(F.silu)),
    "geglu": (Activation("gelu", "halves"), halves(F.gelu)),
    "geglu-tanh": (
        Activation("gelu_tanh", "halves"),
        halves(lambda x: F.gelu(x, approximate="tanh")),
    ),
    "reglu": (Activation("relu", "halves"), halves(F.relu)),
    "gpt-oss": (Activation("silu", "interleaved", 1.5, 1.702, 1.0), _gpt_oss),
    "relu2": (Activation("relu2", "none"), lambda x: F.relu(x) ** 2),
    "gelu": (Activation("gelu", "none"), F.gelu),
    "unknown": (halves(torch.tanh), halves(torch.tanh)),
}
_SCALES = {"up": 2.0, "down": 0.5}
_TOLERANCES = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}


@dataclass(frozen=True)
class Case:
    activation: str = "swiglu"
    tokens: int = 70
    top_k: int = 3
    experts: int = 4
    hidden: int = 80
    inner: int = 144
    up_rank: int = 0
    down_rank: int = 0
    has_bias: bool = False
    is_transposed: bool = False

    def tensors(self, device: str, dtype: torch.dtype) -> Tensors:
        """The block's inputs and parameters, by name."""
        torch.manual_seed(0)
        wide = self.inner * (1 if self.activation in ("relu2", "gelu") else 2)
        shapes: dict[str, tuple[int, ...]] = {"x": (self.tokens, self.hidden)}
        for name, outputs, inputs, rank in (
            ("up", wide, self.hidden, self.up_rank),
            ("down", self.hidden, self.inner, self.down_rank),
        ):
            shapes[name] = (self.experts, outputs, inputs)
            if self.has_bias:
                shapes[f"{name}_bias"] = (self.experts, outputs)
            if rank:
                shapes[f"{name}_a"] = (self.experts, rank, inputs)
                shapes[f"{name}_b"] = (self.experts, outputs, rank)
        tensors = {"topk_weights": torch.rand(self.tokens, self.top_k, device=device)}
        for name, shape in shapes.items():
            values = torch.randn(shape, device=device)
            if len(shape) == 3:
                values /= math.sqrt(shape[2]) * (3 if name.endswith("_b") else 1)
                values = values.mT.contiguous() if self.is_transposed else values
            tensors[name] = values
        return {name: tensor.to(dtype).requires_grad_() for name, tensor in tensors.items()}

    def topk_ids(self, device: str) -> Tensor:
        scores = torch.rand(self.tokens, self.experts, device=device)
        return (scores * torch.linspace(0.5, 1.5, self.experts, device=device)).topk(self.top_k)[1]

    def block(self, t: Tensors, topk_ids: Tensor, backend: str) -> Tensor:
        up, down = (
            Projection(t[name], t.get(f"{name}_bias"), t.get(f"{name}_a"), t.get(f"{name}_b"), s)
            for name, s in _SCALES.items()
        )
        experts = Experts(up, ACTIVATIONS[self.activation][0], down, self.is_transposed)
        return run_block(t["x"], topk_ids, t["topk_weights"], experts, backend)

    def reference(self, t: Tensors, topk_ids: Tensor) -> Tensor:
        def linear(rows: Tensor, name: str, expert: int) -> Tensor:
            def matrix(key: str) -> Tensor:
                return t[key][expert].T if self.is_transposed else t[key][expert]

            weight = matrix(name)
            if f"{name}_a" in t:
                weight = weight + _SCALES[name] * matrix(f"{name}_b") @ matrix(f"{name}_a")
            return F.linear(rows, weight, t[f"{name}_bias"][expert] if self.has_bias else None)

        out = torch.zeros_like(t["x"])
        for expert in range(self.experts):
            token, slot = torch.where(topk_ids == expert)
            hidden = ACTIVATIONS[self.activation][1](linear(t["x"][token], "up", expert))
            rows = linear(hidden, "down", expert) * t["topk_weights"][token, slot, None]
            out = out.index_add(0, token, rows)
        return out

    def jumps(self, name: str) -> bool:
        """Where rounding moves a value across a clamp or a kink, the gradients behind it jump."""
        return self.activation in ("gpt-oss", "reglu") and (name == "x" or "up" in name)


def with_gradients(out: Tensor, tensors: Tensors) -> Tensors:
    """The output and each gradient, by name."""
    trainable = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(trainable.values()), grad)
    return {"out": out.detach(), **dict(zip(trainable, grads, strict=True))}


def in_float64(tensors: Tensors) -> Tensors:
    return {n: t.detach().double().requires_grad_(t.requires_grad) for n, t in tensors.items()}


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def operands(self, case: Case) -> tuple[Tensors, Tensor]:
        return case.tensors(self.device, self.dtype), case.topk_ids(self.device)

    def check(
        self,
        case: Case,
        tensors: Tensors | None = None,
        topk_ids: Tensor | None = None,
        block: Callable[[Tensors, Tensor], Tensor] | None = None,
    ) -> Tensors:
        if tensors is None or topk_ids is None:
            tensors, topk_ids = self.operands(case)
        block = block or functools.partial(case.block, backend=self.backend)
        actual, exact = with_gradients(block(tensors, topk_ids), tensors), in_float64(tensors)
        expected = with_gradients(case.reference(exact, topk_ids), exact)
        expect(actual["out"].dtype == tensors["x"].dtype, "the result is not in x's dtype")
        for name, value in actual.items():
            limit = 0.12 if case.jumps(name) else _TOLERANCES[self.dtype]
            assert_within({name: error(value, expected[name])}, limit)
        return actual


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
