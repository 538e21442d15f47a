"""One call of the expert block: its operands, its float64 reference, and their comparison."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import compat
from compat._selftest.cases.grouped_gemm import placed
from compat._selftest.suite import (
    assert_within,
    error,
    expect,
    skip_for,
)

Function = Callable[[Tensor], Tensor]
Tensors = dict[str, Tensor]


def halves(function: Function) -> Function:
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _relu2(x: Tensor) -> Tensor:
    return F.relu(x) ** 2


# Each in plain torch. Its name is the ops' `activation`, unless `_KEYWORDS` has others.
UNGATED: dict[str, Function] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
    "relu2": _relu2,
}
ACTIVATIONS: dict[str, Function] = {
    "swiglu": halves(F.silu),
    "geglu": halves(F.gelu),
    "geglu_tanh": halves(_gelu_tanh),
    "reglu": halves(F.relu),
    "reglu2": halves(_relu2),
    "gpt-oss": _gpt_oss,
    "unknown": halves(torch.tanh),
    **UNGATED,
}
_KEYWORDS: dict[str, dict[str, Any]] = {
    "gpt-oss": {
        "activation": "swiglu",
        "interleaved": True,
        "limit": 1.5,
        "alpha": 1.702,
        "offset": 1.0,
    },
    "unknown": {"activation": ACTIVATIONS["unknown"]},
}
LORA_SCALES = {"up": 2.0, "down": 0.5}
_TOLERANCES = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}


@dataclass(frozen=True)
class Case:
    """With `counts` it is a call of `grouped_mlp` on `tokens` rows, and otherwise of `moe_mlp`."""

    activation: str = "swiglu"
    tokens: int = 70
    top_k: int = 3
    experts: int = 4
    hidden: int = 80
    inner: int = 144
    up_rank: int = 0
    down_rank: int = 0
    has_bias: bool = False
    is_transposed: bool = False  # stored as [inputs, outputs]
    flipped: tuple[str, ...] = ()  # the tensors that are stored the other way round
    is_pair: bool = False
    placement: str | None = None  # of one tensor for each expert, named as "up.0"
    counts: tuple[int, ...] | None = None
    probs_rank: int = 1  # 0 for none

    def tensors(self, device: str, dtype: torch.dtype) -> Tensors:
        """The inputs and parameters, by name. Any padding is NaN."""
        torch.manual_seed(0)
        wide = self.inner * (1 if self.activation in UNGATED else 2)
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
        if self.is_pair:
            shapes["gate"] = shapes["up"] = (self.experts, self.inner, self.hidden)

        tensors = {}
        if self.counts is None:
            tensors["topk_weights"] = torch.rand(self.tokens, self.top_k, device=device)
        elif self.probs_rank:
            tensors["probs"] = torch.rand((self.tokens, 1)[: self.probs_rank], device=device)
        for name, shape in shapes.items():
            values = torch.randn(shape, device=device)
            if len(shape) == 3:
                values /= math.sqrt(shape[2]) * (3 if name.endswith("_b") else 1)
                values = values.mT.contiguous() if self.is_inputs_first(name) else values
            tensors[name] = values
        tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}

        if self.counts is not None:
            for name in tensors.keys() & {"x", "probs"}:
                tensors[name][sum(self.counts) :] = torch.nan
        if self.placement:
            for name in self.weight_names:
                matrices = placed(tensors.pop(name), self.placement)
                tensors |= {f"{name}.{expert}": matrix for expert, matrix in enumerate(matrices)}
        return {name: tensor.requires_grad_() for name, tensor in tensors.items()}

    @property
    def weight_names(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.is_pair else ("up", "down")

    def is_inputs_first(self, name: str) -> bool:
        return self.is_transposed != (name in self.flipped)

    def topk_ids(self, device: str) -> Tensor:
        scores = torch.rand(self.tokens, self.experts, device=device)
        return (scores * torch.linspace(0.5, 1.5, self.experts, device=device)).topk(self.top_k)[1]

    def routing(self, device: str) -> Tensor:
        """The counts, or the top-k ids."""
        if self.counts is None:
            return self.topk_ids(device)
        return torch.tensor(self.counts, device=device, dtype=torch.int32)

    def matrices(self, t: Tensors, name: str) -> Any:
        """As `[E,K,N]`, or as a list of `[K,N]`."""
        if name in t:
            return t[name] if self.is_inputs_first(name) else t[name].mT
        stored = [t[f"{name}.{expert}"] for expert in range(self.experts)]
        return stored if self.is_inputs_first(name) else [matrix.T for matrix in stored]

    def parameters(self, t: Tensors) -> dict[str, Any]:
        """The keywords that both ops share."""
        up = self.matrices(t, "up")
        keywords = {
            "gate_up": (self.matrices(t, "gate"), up) if self.is_pair else up,
            "down": self.matrices(t, "down"),
            **_KEYWORDS.get(self.activation, {"activation": self.activation}),
        }
        for name, public in (("up", "gate_up"), ("down", "down")):
            keywords[f"{public}_bias"] = t.get(f"{name}_bias")
            if f"{name}_a" in t:
                a, b = self.matrices(t, f"{name}_a"), self.matrices(t, f"{name}_b")
                keywords[f"{public}_lora"] = (a, b, LORA_SCALES[name])
        return keywords

    def block(self, t: Tensors, routing: Tensor, backend: str) -> Tensor:
        keywords = {"backend": backend, **self.parameters(t)}
        if self.counts is not None:
            return compat.grouped_mlp(t["x"], counts=routing, probs=t.get("probs"), **keywords)
        return compat.moe_mlp(t["x"], topk_ids=routing, topk_weights=t["topk_weights"], **keywords)

    def reference(self, t: Tensors, routing: Tensor) -> Tensor:
        def linear(rows: Tensor, name: str, expert: int) -> Tensor:
            def matrix(key: str) -> Tensor:
                values: Tensor = self.matrices(t, key)[expert]
                return values

            weight = matrix(name)
            if name == "up" and self.is_pair:
                weight = torch.cat([matrix("gate"), weight], 1)
            if f"{name}_a" in t:
                weight = weight + LORA_SCALES[name] * matrix(f"{name}_a") @ matrix(f"{name}_b")
            return rows @ weight + (t[f"{name}_bias"][expert] if self.has_bias else 0)

        out = torch.zeros_like(t["x"])
        for expert in range(self.experts):
            if self.counts is None:
                token, slot = torch.where(routing == expert)
                probs = t["topk_weights"][token, slot]
            else:
                start, count = int(routing[:expert].sum()), int(routing[expert])
                token = torch.arange(start, start + count, device=out.device)
                probs = t["probs"][token] if "probs" in t else out.new_ones(count)
            hidden = ACTIVATIONS[self.activation](linear(t["x"][token], "up", expert))
            out = out.index_add(0, token, linear(hidden, "down", expert) * probs.view(-1, 1))
        return out

    def jumps(self, name: str) -> bool:
        """Where rounding moves a value across a clamp or a kink, the gradients behind it jump."""
        is_behind = name == "x" or name.startswith(("gate", "up"))
        return self.activation in ("gpt-oss", "reglu", "relu") and is_behind


def with_gradients(out: Tensor, tensors: Tensors, used: int | None = None) -> Tensors:
    """The output and each gradient, by name. The output's own is NaN after the `used` rows."""
    trainable = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    if used is not None:
        grad[used:] = torch.nan
    grads = torch.autograd.grad(out, list(trainable.values()), grad)
    return {"out": out.detach(), **dict(zip(trainable, grads, strict=True))}


def in_float64(tensors: Tensors) -> Tensors:
    return {n: t.detach().double().requires_grad_(t.requires_grad) for n, t in tensors.items()}


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def operands(self, case: Case) -> tuple[Tensors, Tensor]:
        """Skips the case if the backend cannot take its form of weight."""
        tensors, routing = case.tensors(self.device, self.dtype), case.routing(self.device)
        if case.placement:
            up, counts = case.matrices(tensors, "up"), [0] * case.experts
            why = compat.explain_grouped_mm(tensors["x"], up, counts=counts, backend=self.backend)
            skip_for(why.obstacles.get(self.backend, ()))
        return tensors, routing

    def check(
        self,
        case: Case,
        tensors: Tensors | None = None,
        routing: Tensor | None = None,
        block: Callable[[Tensors, Tensor], Tensor] | None = None,
    ) -> Tensors:
        if tensors is None or routing is None:
            tensors, routing = self.operands(case)
        block = block or functools.partial(case.block, backend=self.backend)
        used = None if case.counts is None else int(routing.sum())
        actual, exact = with_gradients(block(tensors, routing), tensors, used), in_float64(tensors)
        expected = with_gradients(case.reference(exact, routing), exact, used)
        expect(actual["out"].dtype == tensors["x"].dtype, "the result is not in x's dtype")
        for name, value in actual.items():
            expect(value.shape == expected[name].shape, f"{name} has the shape {value.shape}")
            limit = 0.12 if case.jumps(name) else _TOLERANCES[self.dtype]
            assert_within({name: error(value, expected[name])}, limit)
            if used is not None and name in ("out", "x", "probs"):
                expect(not value[used:].any(), f"{name} is not zero in the padding")
        return actual
