"""The models behind the recorded checkpoints."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import compat
from compat._selftest.cases.checkpoints import BF16, MODELS, ROWS, Case, te

DATA = Path(__file__).parents[1] / "data" / "checkpoints"


class Layer(nn.Module):
    width = 32

    def __init__(self):
        super().__init__()
        options = {"fuse_qkv_params": True, "attention_dropout": 0.0, "hidden_dropout": 0.1}
        self.layer = te("TransformerLayer", 32, 32, 2, **options, **BF16)
        self.norm = te("RMSNorm", 32, **BF16)

    def forward(self, x):
        return self.norm(self.layer(x.view(-1, 2, 32)))


def operations():
    bf16 = {"dtype": torch.bfloat16}
    first, second = te("ops.Linear", 32, 48, **bf16), te("ops.BasicLinear", 48, 32, **bf16)
    model = te("ops.Sequential", te("ops.LayerNorm", 32, **bf16), first, te("ops.GELU"), second)
    model.width = 32
    return model


class Grouped(nn.Module):
    """With all experts in one parameter, where TE can."""

    width = 32

    def __init__(self):
        super().__init__()
        single = {"single_grouped_weight": True} if has_grouped_weights() else {}
        self.experts = te("GroupedLinear", 2, 32, 48, bias=False, **single, **BF16)

    def forward(self, x):
        if hasattr(self.experts, "use_grouped_tensor"):  # its only GEMM needs cuBLAS 13.4
            members = self.experts.weight.split_into_quantized_tensors()
            return x @ sum(member.detach().dequantize() for member in members).T.to(x.dtype)
        return self.experts(x, [32, ROWS - 32])


def has_grouped_weights():
    return compat.accepts("transformer_engine.pytorch.GroupedLinear", "single_grouped_weight")


CASES = {
    **MODELS,
    "layer-unusual": Case(Layer, "unusual"),
    "ops-delayed": Case(operations, "delayed"),
    "ops-delayed-fp8weights": Case(operations, "delayed", True),
    "grouped-bf16": Case(Grouped),
    "grouped-current-fp8weights": Case(Grouped, "current", True),
}
RECORDED = sorted([*DATA.glob("te*.pt"), *DATA.glob("te*.portable")])
HOOKED = sorted(DATA.glob("hooked-*[0-9].safetensors"))


def case_of(path):
    return CASES[path.stem.partition("-")[2]]


def expected_for(path):
    return load_file(path.with_suffix(".expected.safetensors"))
