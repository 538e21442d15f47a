"""Loads whose keys and shapes match, and that would still give a wrong model."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import compat
from compat._quant.formats import FORMATS
from compat._quant.tensor import Layout, Quantized
from compat._te import tensors, weights
from compat._utils.lazy import Lazy
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
SOUND = "Loaded as it was saved."


def holding(values):
    module = nn.Module()
    module.register_buffer("values", values)
    return module


@pytest.mark.parametrize(
    ("saved", "dtype", "fits", "overflows"),
    [
        (torch.float32, torch.float16, [65519, -65504, torch.inf, torch.nan], [65520, -1e5]),
        (torch.bfloat16, torch.float16, [65280], [65536, 1e30]),
        (torch.float64, torch.float32, [3e38], [1e39, -1e39]),
        (torch.float32, torch.bfloat16, [3.38e38], [3.4e38, -3.4e38]),
        (torch.float32, torch.float8_e4m3fn, [448, -463], [480, -1e3]),
        (torch.float8_e5m2, torch.float8_e4m3fn, [448], [512, -512]),
        (torch.int64, torch.int32, [2**31 - 1, -(2**31)], [2**31, -(2**31) - 1]),
        (torch.int16, torch.uint8, [0, 255], [-1, 256]),
        (torch.int64, torch.float16, [65504], [70000, -70000]),
        (torch.float32, torch.int8, [127.5, -128.5], [128, torch.nan]),
    ],
    ids=str,
)
def test_a_cast_that_overflows_is_reported(saved, dtype, fits, overflows, path):
    torch.save({"values": torch.tensor(fits, dtype=saved)}, path)
    report = compat.load_checkpoint(holding(torch.zeros(len(fits), dtype=dtype)), path)
    assert "overflow" not in str(report)
    torch.save({"values": (values := torch.tensor(fits + overflows, dtype=saved))}, path)
    with pytest.warns(UserWarning, match="'values'.*2 values overflow"):
        report = compat.load_checkpoint(holding(torch.zeros(len(values), dtype=dtype)), path)
    assert "2 values overflow" in report.converted["values"]


@pytest.mark.parametrize("scale", [1.0, 256.0])
def test_dequantized_values_that_overflow_are_reported(scale, path, recwarn):
    qdata = torch.tensor([[448.0, 1.0, -448.0]]).to(torch.float8_e4m3fn)
    torch.save({"weight": qdata, "weight_scale_inv": torch.tensor([[scale]])}, path)
    report = compat.load_checkpoint(model := nn.Linear(3, 1, bias=False).half(), path)
    assert ("2 values overflow" in str(report)) == bool(recwarn) == (scale > 1)
    assert model.weight.isinf().sum() == 2 * (scale > 1)


def test_as_an_error_the_warning_leaves_the_model_as_it_was(path):
    torch.save({"weight": torch.ones(2, 2), "bias": torch.full((2,), 1e6)}, path)
    before = copy.deepcopy(model := nn.Linear(2, 2).half())
    with pytest.raises(UserWarning, match="'bias'"):
        compat.load_checkpoint(model, path)
    assert torch.equal(model.weight, before.weight)


def test_optimizer_state_that_overflows_is_reported(path):
    saved = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.AdamW(saved.parameters())
    saved.weight.grad = torch.full((2, 2), 1e5)
    optimizer.step()
    optimizer.state[saved.weight]["step"].fill_(1e5)  # which torch does not cast
    torch.save({"model": saved.state_dict(), "adam": optimizer.state_dict()}, path)
    model = nn.Linear(2, 2, bias=False).half()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.warns(UserWarning, match=r"overflows 'adam\.state\.0\.exp_avg_sq':"):
        report = compat.low_memory_resume(model, optimizer, path)
    assert optimizer.state[model.weight]["exp_avg_sq"].isinf().all()
    assert "4 values overflow" in report.converted["adam.state.0.exp_avg_sq"]


def with_table(table=lambda: torch.arange(8.0)):
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].register_buffer("table", table(), persistent=False)
    return model


def emptied():
    model = with_table().to("meta").to_empty(device="cpu")
    model[0].weight.data.zero_()  # as fresh memory is
    model[0].table.data.normal_()
    return model


def test_a_buffer_that_to_empty_left_is_named_until_it_is_filled(path):
    compat.save_checkpoint(with_table(), path)
    with pytest.warns(UserWarning, match=r"non-persistent buffers '0\.table'"):
        assert "0.table" in compat.load_checkpoint(emptied(), path).converted
    (model := emptied())[0].table.copy_(torch.arange(8.0))
    assert str(compat.load_checkpoint(model, path)) == SOUND


@pytest.mark.parametrize(
    "build",
    [with_table, lambda: with_table(lambda: torch.zeros(8)), lambda: copy.deepcopy(with_table())],
    ids=["built", "constant", "copied"],
)
def test_a_sound_buffer_is_not(build, path):
    compat.save_checkpoint(with_table(), path)
    assert str(compat.load_checkpoint(build(), path)) == SOUND


class Converting(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, *args)


@pytest.mark.parametrize("kind", ["pre", "post", "method"])
def test_load_hooks_that_do_not_run_are_named(kind, path):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    model.append(Converting(2, 2) if kind == "method" else nn.Linear(2, 2))
    if kind != "method":
        getattr(model[2], f"register_load_state_dict_{kind}_hook")(lambda *_: None)
    compat.save_checkpoint(model, path)
    with (
        compat.install_state_dict_hooks(model),
        pytest.warns(UserWarning, match="hooks of '2' do not run"),
    ):
        compat.load_checkpoint(model, path)


def test_loading_over_a_reversible_merge_warns(path):
    compat.save_checkpoint(model := nn.Sequential(nn.Linear(4, 4)), path)
    compat.apply_lora(model, "all-linear")
    compat.merge_lora(model, reversible=True)
    with pytest.warns(UserWarning, match="unmerge_lora would replace the loaded weights"):
        compat.load_checkpoint(model, path)
    compat.remove_lora(model)
    assert str(compat.load_checkpoint(model, path)) == SOUND


class Norm(nn.Module):
    def __init__(self, zero_centered_gamma, spread=0.0):
        super().__init__()
        self.zero_centered_gamma = zero_centered_gamma
        drift = spread * torch.randn(64, generator=torch.Generator().manual_seed(0))
        self.weight = nn.Parameter(drift + (not zero_centered_gamma))


@pytest.mark.parametrize("spread", [0.0, 0.2], ids=["new", "trained"])
@pytest.mark.parametrize("is_centered", [False, True])
def test_gammas_of_the_other_convention_are_named(is_centered, spread, path):
    compat.save_checkpoint(Norm(is_centered, spread), path)
    assert str(compat.load_checkpoint(Norm(is_centered), path)) == SOUND
    with pytest.warns(UserWarning, match=f"saved with zero_centered_gamma={is_centered}"):
        compat.load_checkpoint(Norm(not is_centered), path)


def tensor_parallel(folder):
    layer = nn.Linear(2, 2)
    layer.tp_size, layer.tp_group, layer.weight.tensor_model_parallel = 2, dist.group.WORLD, True
    compat.save_checkpoint(layer, own := folder / f"rank{dist.get_rank()}")
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compat.load_checkpoint(layer, own)
        dist.barrier()
        assert not caught
        compat.load_checkpoint(layer, folder / "rank0")
    assert ["ranks 0 and 1 both load" in str(w.message) for w in caught] == [True] * dist.get_rank()


def test_a_tensor_parallel_rank_that_loads_another_s_file_is_warned(tmp_path):
    on_two_ranks(tensor_parallel, tmp_path)


@pytest.mark.parametrize(
    ("scale", "is_blackwell", "expected"),
    [(0.3, True, True), (0.25, True, False), (0.0, True, False), (0.3, False, False)],
)
def test_block_scales_with_a_mantissa_are_not_for_te_on_blackwell(
    scale, is_blackwell, expected, monkeypatch
):
    """`te/test_loading.py` writes such a weight into TE's own tensor."""
    monkeypatch.setattr(weights, "needs_power_of_two_scales", lambda device: is_blackwell)
    for module in (weights, tensors):
        monkeypatch.setattr(module, "is_quantized", lambda tensor: True)
    qdata, scales = torch.zeros(128, 256, dtype=torch.uint8), torch.tensor([[1.0, scale]])
    layout = Layout(Lazy.of(qdata), Lazy.of(scales))
    source = Quantized((128, 256), torch.float32, FORMATS["block_2d"], layout)
    target = torch.empty(128, 256).as_subclass(type("Float8BlockwiseQTensor", (torch.Tensor,), {}))
    vars(target).update(
        _rowwise_data=qdata, _rowwise_scale_inv=scales, _fp8_dtype="e4m3", _is_2D_scaled=True
    )
    assert ("powers of two" in str(weights.describe_conversion(source, target))) == expected
