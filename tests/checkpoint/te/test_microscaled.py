"""MXFP8 and NVFP4 in TE's own classes. No GEMM runs, since Hopper has none for them."""

import pytest
import torch
from torch import nn

import compat
from compat._selftest.cases.checkpoints import read_as_held
from compat._selftest.suite import assert_same
from tests.checkpoint import microscaled

pytestmark = [pytest.mark.gpu, pytest.mark.te]


def holding(tensor):
    module = nn.Module()
    module.register_buffer("weight", tensor)
    return module


def test_every_form_is_dequantized_pickled_and_saved(path):
    for name, (tensor, values) in microscaled.every_form().items():
        assert compat.is_quantized(tensor)
        if name.endswith(("columns", "hybrid", "identity")):  # the others take Blackwell's kernels
            assert_same(compat.dequantize(tensor).cpu(), values)
        torch.save({"weight": tensor}, path)
        assert_same(read_as_held(path), {"weight": values})
        compat.save_checkpoint(holding(tensor), path)
        assert_same(read_as_held(path), {"weight": values})


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("build", [microscaled.mxfp8, microscaled.nvfp4])
def test_both_layouts_are_restored_byte_for_byte(build, is_swizzled, path):
    (saved, *_), (target, *_) = build(0), build(1)
    compat.save_checkpoint(holding(saved), path)
    if is_swizzled:
        microscaled.swizzle(target)
    compat.load_checkpoint(holding(target), path)
    assert not getattr(target, "_with_gemm_swizzled_scales", False)
    for name, buffer in vars(saved).items():
        if isinstance(buffer, torch.Tensor):
            assert_same(getattr(target, name), buffer)
