"""A subclass of `nn.Linear` computes as if its weight were W + sBA, whatever else it does."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import compat
from tests.lora.models import as_if_trained, lora_weights

X = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))


class Router(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits.softmax(-1), logits


class LogitsFirst(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits, logits.topk(2).values


class SoftCapped(nn.Linear):
    def forward(self, x):
        return 30 * torch.tanh(super().forward(x) / 30)


class LearnedScale(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale = nn.Parameter(torch.ones(self.out_features))

    def forward(self, x):
        return super().forward(x) * self.scale


class NormsItsInput(nn.Linear):
    def forward(self, x):
        return super().forward(F.normalize(x))


class Matmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Fp8Operands(nn.Linear):
    def forward(self, x):
        return F.linear(*(t.to(torch.float8_e4m3fn).to(x.dtype) for t in (x, self.weight)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "cls", [Router, LogitsFirst, SoftCapped, LearnedScale, NormsItsInput, Matmul]
)
def test_outputs_and_gradients_are_those_of_the_updated_weight(cls, device):
    with torch.device(device):
        layer = cls(32, 8)
    compat.apply_lora(layer, "all-linear", r=2, alpha=6)
    reference = cls(32, 8)
    nn.init.normal_(getattr(reference, "scale", reference.bias))
    layer.to_empty(device="cpu").load_state_dict(reference.state_dict(), strict=False)
    layer.lora_A["default"].reset_parameters()
    a, b = lora_weights(as_if_trained(layer))
    merged = {"weight": reference.weight + 3 * b @ a}
    expected, out = torch.func.functional_call(reference, merged, X), layer(X)
    assert_close(out, expected)
    losses = [sum(part.square().sum() for part in result) for result in (out, expected)]
    assert_close(*(torch.autograd.grad(loss, [a, b]) for loss in losses), atol=1e-4, rtol=1e-4)
    compat.merge_lora(layer)
    assert_close(layer(X), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("cls", "is_formed"), [(Router, True), (Matmul, False), (Fp8Operands, False)]
)
def test_only_a_layer_that_needs_it_forms_the_weight(cls, is_formed, dtype):
    layer = cls(4096, 16, dtype=dtype)
    state = torch.get_rng_state()
    assert ("W + sBA is formed" in str(compat.apply_lora(layer, "all-linear"))) == is_formed
    after = torch.get_rng_state()
    plain = nn.Linear(4096, 16)
    torch.set_rng_state(state)
    compat.apply_lora(plain, "all-linear")
    assert torch.equal(after, torch.get_rng_state())


def test_a_formed_weight_compiles_and_takes_dropout():
    torch.compiler.reset()
    layer = SoftCapped(32, 8).eval()
    compat.apply_lora(layer, "all-linear", dropout=0.5)
    expected = as_if_trained(layer)(X)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(X), expected)
    torch.manual_seed(0)
    draws = torch.stack([layer.train()(X) for _ in range(500)])
    assert not torch.allclose(draws[0], expected)
    assert_close(draws.mean(0), expected, atol=0.15, rtol=0)


def test_a_file_whose_update_was_added_to_the_output_loads_with_a_warning(tmp_path):
    """PEFT and the first release add it there, and neither ties its files together."""
    model = nn.ModuleDict({"router": Router(32, 8)})
    compat.apply_lora(model, "router")
    compat.save_adapter(model, tmp_path)
    config, tensors = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_mapping": None}))
    save_file({key: value.clone() for key, value in load_file(tensors).items()}, tensors)
    with pytest.warns(UserWarning, match="'router', which does more than its GEMM"):
        compat.load_adapter(model, tmp_path)
