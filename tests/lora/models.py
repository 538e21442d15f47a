"""Small models and helpers for the LoRA tests."""

import torch
from torch import nn

import compat


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = (
            nn.Linear(32, 64),
            nn.LayerNorm(64),
            nn.Linear(64, 32, False),
        )

    def forward(self, x):
        return x + self.down(self.norm(self.up(x)))


def two_blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def as_if_trained(model):
    """With B still zero, a dropped adapter would pass every test."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
    return model


def adapted(targets=("up", "down"), **options):
    model = two_blocks()
    compat.apply_lora(model, targets, **options)
    return as_if_trained(model)


def lora_weights(layer):
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


def snapshot(model):
    """All that a failed call must leave as it was."""
    modules = [
        (name, type(module), sorted(vars(module)), len(module._forward_pre_hooks))
        for name, module in model.named_modules()
    ]
    values = [(name, p.requires_grad, repr(p.tolist())) for name, p in model.named_parameters()]
    return modules, values
