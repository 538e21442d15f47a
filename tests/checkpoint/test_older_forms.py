import enum
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import compat
from compat._selftest.suite import assert_same
from tests.checkpoint.older_forms import (
    STATES,
    Call,
    as_tensor,
    defined,
    delayed_fields,
    in_bytes_io,
    save_with_float8,
    write_linear,
)


@pytest.mark.parametrize("form", STATES)
def test_each_vendor_and_generation_is_read(form, path):
    written = write_linear(path, form)
    checkpoint = compat.read_checkpoint(path)
    state = checkpoint.fp8[""]
    assert_same(checkpoint.tensors["weight"], written.weight)
    assert_same(state.amax_history_fwd, written.history)
    assert_same(state.scale_bwd, 57344 / written.history[:, :2].amax(0))
    assert state.fnuz == form.startswith("mi300")
    assert (state.recipe["name"], state.recipe["fp8_format"]) == ("DelayedScaling", "HYBRID")
    compat.load_checkpoint(model := nn.Linear(32, 16), path)
    assert_same(model.weight.detach(), written.weight.float())


@pytest.mark.parametrize(
    "empty",
    [
        None,
        torch.empty(0, dtype=torch.uint8),
        torch.empty(0),
        as_tensor(pickle.dumps(None)),
        in_bytes_io(None),
    ],
    ids=["none", "empty", "empty-float", "pickled-none", "bytes-io"],
)
def test_every_form_of_no_state_is_read_as_none(empty, path):
    torch.save({"a._extra_state": empty}, path)
    checkpoint = compat.read_checkpoint(path)
    assert [*checkpoint.tensors, *checkpoint.fp8] == []
    assert dict(checkpoint.values) == ({"a._extra_state": None} if empty is None else {})


def test_the_first_fusible_operations_kept_a_state_for_each_tensor(path):
    histories = [torch.rand(4, 1) + 1 for _ in range(3)]
    modes = {}
    for mode, direction, history in zip(
        ("input", "param", "grad_output"), ("fwd", "fwd", "bwd"), histories, strict=True
    ):
        modes[mode] = {f"scale_{direction}": 1 / history[0], f"amax_history_{direction}": history}
    torch.save({"op._extra_state": as_tensor(pickle.dumps(modes))}, path)
    state = compat.read_checkpoint(path).fp8["op"]
    assert_same(state.amax_history_fwd, torch.cat(histories[:2], 1))
    assert_same(state.amax_history_bwd, histories[2])


@pytest.mark.filterwarnings("ignore:.*is read as OCP")
@pytest.mark.parametrize("is_first_generation", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_the_number_of_a_dtype_is_read_by_generation(kind, dtype, is_first_generation, path):
    values = torch.tensor([[1.0, -3.0, 0.25]])
    save_with_float8(
        path, {}, "w", values.to(dtype).view(torch.uint8), 2.0, is_first_generation, kind
    )
    assert_same(compat.read_checkpoint(path).tensors["w"], 2 * values.bfloat16())


def test_amd_s_mxfp4_has_unpadded_scales(path):
    class MXFP4Tensor:
        @classmethod
        def _make_in_reduce_ex(cls):
            raise AssertionError("never called")

    qdata = torch.full((2, 32), 0xF2, dtype=torch.uint8)  # 1, then -6
    scales = torch.tensor([[1.0, 2.0], [0.25, 8.0]])
    layouts = (qdata, scales.to(torch.float8_e8m0fnu).view(torch.uint8), None, None)
    fp4_dtype, shape, quantizer = None, torch.Size([2, 64]), None
    args = (*layouts, fp4_dtype, torch.bfloat16, shape, quantizer)
    with defined("transformer_engine.pytorch.tensor.mxfp4_tensor", MXFP4Tensor=MXFP4Tensor):
        torch.save({"w": Call(MXFP4Tensor._make_in_reduce_ex, *args)}, path)
    expected = torch.tensor([1.0, -6.0]).repeat(2, 32) * scales.repeat_interleave(32, 1)
    assert_same(compat.read_checkpoint(path).tensors["w"], expected.bfloat16())


def test_swizzled_scales_that_may_be_gfx1250_s_are_not_read_in_silence(path):
    class MXFP8Tensor:
        @classmethod
        def _make_in_reduce_ex(cls):
            raise AssertionError("never called")

    class DType(enum.IntEnum):
        kFloat8E4M3 = 7

    def read(rows, padded_rows):
        qdata, scales = (torch.zeros(shape).byte() for shape in ((rows, 512), (padded_rows, 16)))
        layouts, quantizer, is_swizzled = (qdata, scales, None, None), None, True
        args = (*layouts, DType.kFloat8E4M3, torch.bfloat16, qdata.shape, quantizer, is_swizzled)
        module = "transformer_engine.pytorch.tensor.mxfp8_tensor"
        with defined(module, MXFP8Tensor=MXFP8Tensor, DType=DType):
            torch.save({"w": Call(MXFP8Tensor._make_in_reduce_ex, *args)}, path)
        return compat.read_checkpoint(path)

    with pytest.raises(ValueError, match="another layout than cuBLAS's"):
        read(64, 64)
    with pytest.warns(RuntimeWarning, match="If gfx1250 did"):
        read(128, 128)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read(64, 128)  # only cuBLAS pads so


def test_fnuz_qdata_in_a_file_that_does_not_say_so_is_not_read_as_nan(path):
    values = torch.tensor([[240.0, -1.0]])
    save_with_float8(path, {}, "w", values.to(torch.float8_e4m3fnuz).view(torch.uint8), 1.0)
    with pytest.raises(ValueError, match="Pass fnuz=True"):
        compat.read_checkpoint(path).tensors["w"]
    assert_same(compat.read_checkpoint(path, fnuz=True).tensors["w"], values.bfloat16())


def test_a_variant_that_the_file_contradicts_is_refused(path):
    write_linear(path, "mi300-2.x")
    with pytest.raises(ValueError, match="says that its FP8 is FNUZ"):
        compat.read_checkpoint(path, fnuz=False)


def test_a_history_that_does_not_fit_its_scales_is_refused(path):
    fields = delayed_fields(torch.ones(4, 3), 448) | {"scale_fwd": torch.ones(5)}
    torch.save({"_extra_state": in_bytes_io(fields)}, path)
    with pytest.raises(ValueError, match="does not fit"):
        compat.read_checkpoint(path)


def test_megatron_s_numbered_states_are_read(path):
    fields = delayed_fields(torch.ones(4, 3), 448)
    torch.save({"layers.fc1._extra_state/shard_1_32": [as_tensor(pickle.dumps(fields))]}, path)
    state = compat.read_checkpoint(path).fp8["layers.fc1/shard_1_32"]
    assert_same(state.scale_fwd, fields["scale_fwd"])


@pytest.mark.parametrize(
    "data", [pickle.dumps({"recipe": "x"}), pickle.dumps({"input": 1}), b"\x80\x80"]
)
def test_bytes_that_only_resemble_te_s_state_stay_as_they_are(data, path):
    torch.save({"_extra_state": as_tensor(data)}, path)
    assert_same(compat.read_checkpoint(path).tensors["_extra_state"], as_tensor(data))


def test_another_library_s_extra_state_is_kept(path):
    torch.save({"a._extra_state": {"calls": 3}, "b._extra_state": io.BytesIO(b"own")}, path)
    values = compat.read_checkpoint(path).values
    assert dict(values) == {"a._extra_state": {"calls": 3}, "b._extra_state": b"own"}
