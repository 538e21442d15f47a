"""The layouts in which quantized weights are published, one row each, for reading and writing."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from compat._quant.formats import FORMATS, Format, block_fp8, stored_format
from compat._quant.reference import FP8_DTYPES, scale_dtype
from compat._quant.tensor import Layout
from compat._utils.errors import InvalidValue
from compat._utils.lazy import Lazy

ELEMENT_NAMES = {dtype: element for element, dtype in FP8_DTYPES.items()}
_FP8, _BYTES = tuple(ELEMENT_NAMES), (torch.uint8,)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_E8M0, _E4M3 = (torch.uint8, torch.float8_e8m0fnu), (torch.float8_e4m3fn,)
_FP8_SCALES = (*_FLOATS, torch.float64, *_E8M0)


class PublishedLayout(NamedTuple):
    """In the keys, `{weight}` is the unquantized weight's, and `{module}` is that less "weight"."""

    name: str
    scheme: str | None  # of its format. FP8's follows from the shape of the scales
    qdata: str
    qdata_dtypes: tuple[torch.dtype, ...]
    scales: str
    scale_dtypes: tuple[torch.dtype, ...]
    global_scale: str | None = None
    shape: str | None = None  # a tensor that holds the weight's shape
    is_swapped: bool = False  # the weight is [E,K,N], and its qdata [E,N,K/32,16]

    def keys(self, weight: str) -> dict[str, str]:
        """The key of each of its tensors, by the field's name."""
        names = {"weight": weight, "module": weight.removesuffix("weight")}
        fields = ("qdata", "scales", "global_scale", "shape")
        return {field: key.format(**names) for field in fields if (key := getattr(self, field))}

    def weight_key(self, qdata_key: str) -> str | None:
        ending = self.qdata.removeprefix("{weight}")
        return qdata_key.removesuffix(ending) if qdata_key.endswith(ending) else None


_WEIGHT, _PACKED, _SCALE = "{weight}", "{weight}_packed", "{weight}_scale"
_SCALE_INV = "{weight}_scale_inv"
LAYOUTS = (
    PublishedLayout("block FP8", None, _WEIGHT, _FP8, _SCALE_INV, _FP8_SCALES),
    PublishedLayout("FP8", None, _WEIGHT, _FP8, _SCALE, _FP8_SCALES),
    PublishedLayout("DeepSeek V4's FP8", None, _WEIGHT, _FP8, "{module}scale", _FP8_SCALES),
    PublishedLayout("DeepSeek V4's FP4", "mxfp4", _WEIGHT, (torch.int8,), "{module}scale", _E8M0),
    PublishedLayout("transformers' FP4", "mxfp4", _WEIGHT, (torch.int8,), _SCALE_INV, _E8M0),
    PublishedLayout(
        "gpt-oss's MXFP4",
        "mxfp4",
        "{weight}_blocks",
        _BYTES,
        "{weight}_scales",
        _E8M0,
        is_swapped=True,
    ),
    PublishedLayout("ModelOpt's MXFP4", "mxfp4", _WEIGHT, _BYTES, _SCALE, _E8M0),
    PublishedLayout(
        "ModelOpt's NVFP4", "nvfp4_factor", _WEIGHT, _BYTES, _SCALE, _E4M3, "{weight}_scale_2"
    ),
    PublishedLayout(
        "compressed-tensors' INT4",
        "int4",
        _PACKED,
        (torch.int32,),
        _SCALE,
        _FLOATS,
        shape="{weight}_shape",
    ),
    PublishedLayout("compressed-tensors' MXFP4", "mxfp4", _PACKED, _BYTES, _SCALE, _E8M0),
    PublishedLayout(
        "compressed-tensors' NVFP4",
        "nvfp4_divisor",
        _PACKED,
        _BYTES,
        _SCALE,
        _E4M3,
        "{weight}_global_scale",
    ),
)


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Form(NamedTuple):
    """How one weight lies in a checkpoint. It holds no data, and refers to no file."""

    layout: PublishedLayout
    format: Format
    shape: tuple[int, ...]  # [..., N, K]
    block: tuple[int, int]  # that shares a scale in the file. The format's may be smaller
    specs: dict[str, Spec]  # by the layout's field

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of one matrix's scales in the file."""
        return -(-self.shape[-2] // self.block[0]), -(-self.shape[-1] // self.block[1])

    @property
    def matrix_count(self) -> int:
        return math.prod(self.shape[:-2])

    def parts(self, tensors: Mapping[str, Lazy], key: str) -> Layout:
        """The file's tensors, given by field, as the parts of a `Quantized` in its format."""
        format, (n, k) = self.format, self.shape[-2:]
        rows = self.matrix_count * n
        qdata = tensors["qdata"].reinterpreted((rows, k // format.elements_per_byte), torch.uint8)
        grid, dtype = format.grid(rows, k), scale_dtype(format)
        if dtype == torch.uint8:
            scales = tensors["scales"].reinterpreted(grid, dtype)
        else:
            scales = Lazy(grid, dtype, lambda: self._spread(tensors["scales"].read()).to(dtype))
        if shape := tensors.get("shape"):
            scales = scales.changed(lambda data: self._if_shaped(data, shape.read().tolist(), key))
        if not (single := tensors.get("global_scale")):
            return Layout(qdata, scales)
        return Layout(
            qdata, scales, Lazy((1, 1), torch.float32, lambda: single.read().float().view(1, 1))
        )

    def _spread(self, scales: Tensor) -> Tensor:
        """Repeat the scales for each of the format's blocks within the file's."""
        (n, k), block = self.shape[-2:], self.format.block or self.block
        scales = scale_values(scales).reshape(self.matrix_count, *self.grid)
        for axis, size in enumerate((n, k)):
            if (times := self.block[axis] // block[axis]) > 1:
                index = torch.arange(size // block[axis], device=scales.device) // times
                scales = scales.index_select(axis + 1, index)
        return scales.flatten(0, 1)

    def _if_shaped(self, data: Tensor, shape: list[int], key: str) -> Tensor:
        if tuple(shape) != self.shape:
            raise InvalidValue(
                f"{key!r} has the qdata of a weight of {list(self.shape)}, and its weight_shape "
                f"says {shape}. Dequantize it with compressed-tensors, or download it again."
            )
        return data


def scale_values(scales: Tensor) -> Tensor:
    """A file's scales in FP32. Those that it holds as bytes are E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def form_of(
    layout: PublishedLayout, tensors: Mapping[str, Lazy], blocks: list[tuple[int, int]] | None
) -> Form | None:
    """None unless the shapes fit each other. `blocks` are those that the config states."""
    qdata, scales = tensors["qdata"], tensors["scales"]
    shape = qdata.shape
    if layout.is_swapped:
        shape = (*shape[:2], shape[2] * 16) if shape[3:] == (16,) else ()
    if len(shape) < 2 or not qdata.nbytes:
        return None
    if "global_scale" in tensors and math.prod(tensors["global_scale"].shape) != 1:
        return None
    *batch, n, k = shape
    if layout.scheme:
        k *= qdata.dtype.itemsize * FORMATS[layout.scheme].elements_per_byte
    for block in _possible_blocks(layout, n, k, scales, blocks):
        grid = (-(-n // block[0]), -(-k // block[1]))
        # Some leave out the axes of size 1, and ModelOpt adds one after each.
        shapes = [grid, (grid[0], 1, grid[1], 1), *[(n,)] * (block == (1, k))]
        shapes += [(), *[(1,)] * (not batch)] if block == (n, k) else []
        if scales.shape in [(*batch, *possible) for possible in shapes]:
            specs = {field: Spec(part.shape, part.dtype) for field, part in tensors.items()}
            format = _format(layout, (*batch, n, k), block, specs)
            return Form(layout, format, (*batch, n, k), block, specs)
    return None


def _possible_blocks(
    layout: PublishedLayout, n: int, k: int, scales: Lazy, stated: list[tuple[int, int]] | None
) -> Iterator[tuple[int, int]]:
    if layout.scheme is None:
        # Without a config: DeepSeek's blocks, and for one-byte scales MXFP8's too.
        usual = [(128, 128), *[(1, 32)] * (scales.dtype in _E8M0)]
        yield from (block for block in (usual if stated is None else stated) if min(block) > 0)
        yield from ((n, k), (1, k))
        return
    size = FORMATS[layout.scheme].block_size or k
    groups = [size]
    if layout.scheme == "int4":
        groups = [k if group <= 0 else min(group, k) for _, group in stated or ()]
    yield from ((1, group) for group in groups if k % group == group % size == 0)


def _format(
    layout: PublishedLayout, shape: tuple[int, ...], block: tuple[int, int], specs: dict[str, Spec]
) -> Format:
    if layout.scheme == "int4":
        return stored_format("int4", "int4", str(specs["scales"].dtype).removeprefix("torch."))
    if layout.scheme:
        return FORMATS[layout.scheme]
    (*batch, n, k), element = shape, ELEMENT_NAMES[specs["qdata"].dtype]
    if block == (1, 32) and specs["scales"].dtype in _E8M0 and element == "e4m3":
        return FORMATS["mxfp8"]
    if block == (1, k):
        return stored_format("per_row", element)
    if block == (n, k) and not batch and len(specs["scales"].shape) < 2:
        return stored_format("per_tensor", element)
    # The matrices of a stack are joined by rows, so a ragged block needs a scale for each row.
    is_ragged = math.prod(batch) > 1 and n % block[0] > 0
    return block_fp8(1 if is_ragged else block[0], block[1], element)
