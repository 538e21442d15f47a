"""Scale offsets and swizzles against torch's `to_blocked`."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compat
from compat._environment.report import Gpu
from compat._quant import scale_layouts
from tests.checkpoint.microscaled import to_blocked

BLOCKS = {"mxfp8": 32, "nvfp4": 16}
sizes = st.one_of(st.sampled_from([0, 128, 160, 416]), st.integers(1, 700))
shapes = st.lists(st.tuples(sizes, sizes), max_size=5)


def grids(shapes, format, columnwise):
    """No scale is zero, so that each can be told from padding."""
    torch.manual_seed(0)
    pairs = (shape[::-1] if columnwise else shape for shape in shapes)
    return [
        torch.randint(1, 256, (y, -(-x // BLOCKS[format])), dtype=torch.uint8) for y, x in pairs
    ]


def blocked(grid):
    return to_blocked(grid) if grid.numel() else grid.flatten()


@given(shapes, st.sampled_from(list(BLOCKS)), st.booleans())
def test_each_expert_is_found_at_its_offset(shapes, format, columnwise):
    experts = grids(shapes, format, columnwise)
    for layout, laid_out in (("cublaslt", blocked), ("hipblaslt", torch.flatten)):
        buffer = torch.cat([torch.empty(0, dtype=torch.uint8), *map(laid_out, experts)])
        offsets = compat.scale_offsets(shapes, format, columnwise=columnwise, layout=layout)
        assert offsets[-1] == len(buffer)
        for grid, (start, end) in zip(experts, pairwise(offsets), strict=True):
            assert torch.equal(buffer[start:end], laid_out(grid))


@given(shapes, st.sampled_from(list(BLOCKS)), st.booleans())
def test_swizzling_is_torchs_and_can_be_undone(shapes, format, columnwise):
    for grid in grids(shapes, format, columnwise):
        both = scale_layouts.swizzled(torch.stack([grid, ~grid]))
        assert torch.equal(both.flatten(), torch.cat([blocked(grid), blocked(~grid)]))
        if grid.numel():
            back = scale_layouts.unswizzled(both[0], len(grid))
            assert torch.equal(back, scale_layouts.padded(grid, *back.shape))


def test_gpt_oss_s_second_expert_is_not_at_its_data_offset_over_32():
    shapes = [(2880, 2880)] * 2
    first, second = map(blocked, grids(shapes, "mxfp8", False))
    buffer, offsets = torch.cat([first, second]), compat.scale_offsets(shapes, "mxfp8")
    assert offsets == [0, 270_848, 541_696]
    assert torch.equal(buffer[offsets[1] :], second)
    assert not torch.equal(buffer[2880 * 2880 // 32 :][: len(second)], second)


def test_nvfp4_differs_by_direction():
    by_rows, by_columns = (
        compat.scale_offsets([(160, 416)], "nvfp4", columnwise=way) for way in (False, True)
    )
    assert (by_rows, by_columns) == ([0, 7168], [0, 6144])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([(32, 32)], "fp8"), {}, "'mxfp8' or 'nvfp4'"),
        (([(32, 32)], "mxfp8"), {"layout": "cublas"}, "'cublaslt' or 'hipblaslt'"),
        *(
            ((bad, "mxfp8"), {}, "a pair")
            for bad in [(32, 32), [(2, 32, 32)], [(-1, 8)], [(1.5, 8)]]
        ),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        compat.scale_offsets(*arguments, **options)


def test_gfx950s_layout_is_not_given_on_gfx1250_in_silence(monkeypatch, recwarn):
    def offsets_on(arch):
        monkeypatch.setattr(scale_layouts, "current_gpu", lambda: Gpu("", arch, "rocm"))
        return compat.scale_offsets([(64, 64)], "mxfp8", layout="hipblaslt")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    expected = offsets_on("gfx950")
    assert not recwarn
    with pytest.warns(UserWarning, match="gfx950's layout"):
        assert offsets_on("gfx1250") == expected
