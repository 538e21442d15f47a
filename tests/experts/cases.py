"""Operands for the expert block, and a reference that shares no code with it."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from compat._backends.experts.block import run_block
from compat._backends.experts.gates import Gate
from compat._backends.experts.operands import Experts, Projection


def halves(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def gpt_oss(x):
    gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# What the block is given, and the same in plain torch.
GATES = {
    "swiglu": (Gate("silu", "halves"), halves(F.silu)),
    "geglu": (Gate("gelu", "halves"), halves(F.gelu)),
    "geglu-tanh": (Gate("gelu_tanh", "halves"), halves(lambda x: F.gelu(x, approximate="tanh"))),
    "reglu": (Gate("relu", "halves"), halves(F.relu)),
    "gpt-oss": (Gate("silu", "interleaved", 1.5, 1.702, 1.0), gpt_oss),
    "relu2": (Gate("relu2", "none"), lambda x: F.relu(x) ** 2),
    "gelu": (Gate("gelu", "none"), F.gelu),
    "unknown": (halves(torch.tanh), halves(torch.tanh)),
}
SCALES = {"up": 2.0, "down": 0.5}


@dataclass(frozen=True)
class Case:
    gate: str = "swiglu"
    tokens: int = 70
    top_k: int = 3
    experts: int = 4
    hidden: int = 80
    inner: int = 144
    up_rank: int = 0
    down_rank: int = 0
    has_bias: bool = False
    is_transposed: bool = False

    def tensors(self, device, dtype):
        """By name, with each matrix as `[E, outputs, inputs]` until it is stored."""
        torch.manual_seed(0)
        wide = self.inner * (1 if self.gate in ("relu2", "gelu") else 2)
        shapes = {"x": (self.tokens, self.hidden)}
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
        tensors = {"weights": torch.rand(self.tokens, self.top_k, device=device)}
        for name, shape in shapes.items():
            values = torch.randn(shape, device=device)
            if len(shape) == 3:
                values /= math.sqrt(shape[2]) * (3 if name.endswith("_b") else 1)
                values = values.mT.contiguous() if self.is_transposed else values
            tensors[name] = values
        return {name: each.to(dtype).requires_grad_() for name, each in tensors.items()}

    def index(self, device):
        scores = torch.rand(self.tokens, self.experts, device=device)
        return (scores * torch.linspace(0.5, 1.5, self.experts, device=device)).topk(self.top_k)[1]

    def block(self, t, index, backend):
        up, down = (
            Projection(t[name], *(t.get(f"{name}_{end}") for end in ("bias", "a", "b")), scale)
            for name, scale in SCALES.items()
        )
        experts = Experts(up, GATES[self.gate][0], down, self.is_transposed)
        return run_block(t["x"], index, t["weights"], experts, backend)

    def reference(self, t, index):
        def linear(rows, name, expert):
            def matrix(key):
                return t[key][expert].T if self.is_transposed else t[key][expert]

            weight = matrix(name)
            if f"{name}_a" in t:
                weight = weight + SCALES[name] * matrix(f"{name}_b") @ matrix(f"{name}_a")
            return F.linear(rows, weight, t[f"{name}_bias"][expert] if self.has_bias else None)

        out = torch.zeros_like(t["x"])
        for expert in range(self.experts):
            token, choice = torch.where(index == expert)
            hidden = GATES[self.gate][1](linear(t["x"][token], "up", expert))
            rows = linear(hidden, "down", expert) * t["weights"][token, choice, None]
            out = out.index_add(0, token, rows)
        return out


def with_gradients(out, tensors):
    """The output and each gradient, by name."""
    trainable = {name: each for name, each in tensors.items() if each.requires_grad}
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(trainable.values()), grad)
    return {"out": out.detach(), **dict(zip(trainable, grads, strict=True))}


def in_float64(tensors):
    return {n: t.detach().double().requires_grad_(t.requires_grad) for n, t in tensors.items()}


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()


TOLERANCES = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3}


class Runner(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def operands(self, case):
        return case.tensors(self.device, self.dtype), case.index(self.device)

    def check(self, case, tensors=None, index=None, block=None):
        if tensors is None:
            tensors, index = self.operands(case)
        block = block or functools.partial(case.block, backend=self.backend)
        actual, exact = with_gradients(block(tensors, index), tensors), in_float64(tensors)
        expected = with_gradients(case.reference(exact, index), exact)
        # Where rounding moves a value across a clamp or a kink, its slope jumps.
        jumps = case.gate in ("gpt-oss", "reglu")
        for name, value in actual.items():
            assert value.dtype == tensors.get(name, tensors["x"]).dtype
            limit = 0.12 if jumps and (name == "x" or "up" in name) else TOLERANCES[self.dtype]
            assert error(value, expected[name]) < limit, name
        return actual
