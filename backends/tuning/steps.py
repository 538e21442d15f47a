"""A workload's training step through the public ops, and the same step in plain FP32 torch."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat._backends.grouped_gemm.api import grouped_mm
from compat._backends.moe.api import grouped_mlp, moe_mlp
from compat._backends.quantized.weight import quantize
from compat._backends.tuning.workloads import Workload
from compat._quant.formats import WEIGHT_FORMATS
from compat._te.tensors import dequantize
from compat._utils.errors import InvalidValue

# Matrix units that take a quantized weight round the activations to its format too.
_TOLERANCES = {
    "float16": 5e-3,
    "bfloat16": 2e-2,
    **dict.fromkeys(WEIGHT_FORMATS, 0.1),
    "nvfp4": 0.3,
}
_RANK = 16


class Step:
    """Calling it gives the output, and the gradients of x, any `probs` and any trained weights."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        torch.manual_seed(0)
        self.workload, E, dtype = workload, workload.experts, getattr(torch, workload.dtype)
        random = functools.partial(torch.randn, device=device, dtype=dtype)

        # Uneven routing, as a trained router's is.
        logits = random(workload.tokens, E).float() + 0.35 * random(E).float()
        # A compile's stand-in has fewer experts than a token goes to.
        self.ids = logits.repeat(1, -(-workload.top_k // E)).topk(workload.top_k).indices % E
        if workload.op != "moe_mlp":
            self.ids = self.ids.flatten().sort().values[:, None]
        self.offs = torch.bincount(self.ids.flatten(), minlength=E).cumsum(0).int()
        self.x = random(len(self.ids), workload.k)
        self.grad = random(len(self.ids), workload.matrices[-1][1])
        self.probs = torch.rand(self.ids.shape, device=device, dtype=dtype) / 2 + 0.25

        self.weights: list[Tensor] = []
        self.options: dict[str, Any] = {}
        for name, (k, n) in zip(("gate_up", "down"), workload.matrices, strict=False):
            weight = (random(E, n, k).mT if workload.k_last else random(E, k, n)).mul_(k**-0.5)
            self.weights.append(quantize(weight, workload.format) if workload.format else weight)
            if workload.has_lora:
                self.options[f"{name}_lora"] = (random(E, _RANK, k).mT, random(E, n, _RANK).mT, 1.0)
                self.options[f"{name}_bias"] = random(E, n)
        self._trained = [] if workload.format or workload.has_lora else self.weights
        self._inputs = [self.x] if workload.op == "grouped_mm" else [self.x, self.probs]
        for leaf in (*self._inputs, *self._trained):
            leaf.requires_grad_()

    def __call__(self, backend: str = "triton") -> list[Tensor]:
        op, pairing = self.workload.op, self.workload.pairing
        up, down = self.weights[0], self.weights[-1]
        options: dict[str, Any] = self.options | {
            "activation": "relu2" if pairing == "none" else "swiglu",
            "interleaved": pairing == "interleaved",
            "backend": backend,
        }
        if op == "grouped_mm":
            out = grouped_mm(self.x, up, self.offs, backend=backend)
        elif op == "grouped_mlp":
            out = grouped_mlp(self.x, up, down, self.offs, probs=self.probs, **options)
        else:
            out = moe_mlp(self.x, up, down, self.ids, self.probs, **options)
        return [out.detach(), *torch.autograd.grad(out, self._inputs + self._trained, self.grad)]

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """Computed one expert at a time, to save memory. It leaves out LoRA and biases."""
        out, dx, dprobs = (torch.zeros_like(t).float() for t in (self.grad, self.x, self.probs))
        dweights = [torch.zeros_like(weight) for weight in self._trained]
        for expert in range(self.workload.experts):
            tokens, slots = (self.ids == expert).nonzero(as_tuple=True)
            matrices = [dequantize(w.detach()[expert : expert + 1])[0] for w in self.weights]
            leaves = [self.x[tokens], self.probs[tokens, slots], *matrices]
            x, probs, *matrices = leaves = [t.detach().float().requires_grad_() for t in leaves]
            y = x @ matrices[0]
            if self.workload.op != "grouped_mm":
                y = _activate(y, self.workload.pairing) @ matrices[1] * probs[:, None]
            grads = torch.autograd.grad(y, leaves, self.grad[tokens].float(), allow_unused=True)
            out[tokens] += y.detach()
            dx[tokens] += grads[0]
            if grads[1] is not None:
                dprobs[tokens, slots] = grads[1]
            for dweight, grad in zip(dweights, grads[2:], strict=False):
                dweight[expert] = grad
        return [out, *(dx, dprobs)[: len(self._inputs)], *dweights]

    def check(self, results: list[Tensor]) -> None:
        """Row by row, since one wrong tile would vanish in the norm of a whole tensor."""
        tolerance = _TOLERANCES[self.workload.format or self.workload.dtype]
        norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
        for index, (actual, expected) in enumerate(zip(results, self.expected, strict=True)):
            dim = None if index == 2 and len(self._inputs) == 2 else -1  # `probs` has short rows
            sizes = norm(expected, dim=dim)
            typical = sizes.sum() / sizes.count_nonzero()  # an idle expert's are zero
            error = float((norm(actual - expected, dim=dim) / (sizes + typical)).max())
            if not error <= tolerance:
                raise InvalidValue(f"wrong result: output {index} is off by {error:.2g}")


def _activate(preact: Tensor, pairing: str) -> Tensor:
    if pairing == "none":
        return F.relu(preact).square()
    gate, up = preact.chunk(2, 1) if pairing == "halves" else (preact[:, ::2], preact[:, 1::2])
    return F.silu(gate) * up
