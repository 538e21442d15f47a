"""The quantization formats, one row each. All other code reads a format's facts from its row.

To add a format, add a row to `FORMATS`, and for the kernels a decode function under `decode` in
`backends/kernels/decoders.py`. A new element type also needs a row in `ELEMENTS`, and its
`cast` and `widen` in `reference.py`.
"""

import re
import sys
from typing import Any, Literal, NamedTuple

from compat._environment.report import Gpu
from compat._utils.errors import InvalidValue, did_you_mean


class Element(NamedTuple):
    bits: int
    max: float


ELEMENTS = {
    "e4m3": Element(8, 448.0),
    "e5m2": Element(8, 57344.0),
    "e4m3fnuz": Element(8, 240.0),
    "e5m2fnuz": Element(8, 57344.0),
    "e2m1": Element(4, 6.0),
    "int4": Element(4, 7.0),  # a nibble less 8
}
# The largest block scale of a format that also has a global scale.
SCALE_MAX = {"e4m3": 448, "ue5m3": 114688}
_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
_BLACKWELL = ("sm_100", "sm_103")
_FLOATS = ("bfloat16", "float16", "float32")


class Format(NamedTuple):
    """A value is its element times its block's scale, and times a global scale if there is one."""

    scheme: str  # its name in checkpoints
    block: tuple[int, int] | None  # the rows and columns that share a scale; None if all do
    element: str
    scale: str
    scale_max: float | None = None  # with a global scale: the block scale that stands for amax
    # What the global scale is. An amax stands for the factor `amax / scaled_max`.
    global_kind: Literal["amax", "factor", "divisor"] | None = None
    elements: tuple[str, ...] = ()  # what its variants may have in place of `element`
    scales: tuple[str, ...] = ()  # and of `scale`
    te_tensor: str | None = None  # the class that holds it in TE
    # The rest is for the formats that `quantize` makes.
    name: str | None = None
    k_multiple: int = 1  # K is padded to whole blocks, and to rows of 16 bytes or more
    tile_rows: int = 1  # that `quantize` gives the same scales
    fp8_dgrad: bool = False  # whether its dgrad may quantize the gradient
    te_quantizer: str = ""
    te_multiple: int = 1  # of both sizes of TE's tensor
    matrix_units: tuple[str, ...] = ()  # the GPUs on which Triton multiplies it without decoding
    x_format: str | None = None  # what x is quantized to there, if not to this format

    @property
    def elements_per_byte(self) -> int:
        return 8 // ELEMENTS[self.element].bits

    @property
    def block_size(self) -> int | None:
        """How many elements of a row share a scale. None if all do."""
        return self.block[1] if self.block and self.block[1] < sys.maxsize else None

    @property
    def has_fnuz_variant(self) -> bool:
        """Whether it is FP8 with FP32 scales, which can make up for FNUZ's other bias."""
        return self.element in _FP8 and self.scale == "float32"

    @property
    def scale_dtype(self) -> str:
        """Scales of one byte are held as bytes."""
        return self.scale if self.scale in _FLOATS else "uint8"

    @property
    def has_global_scale(self) -> bool:
        return self.scale_max is not None

    @property
    def scaled_max(self) -> float:
        """What amax becomes under the outermost scale."""
        return ELEMENTS[self.element].max * (self.scale_max or 1)

    @property
    def is_fnuz(self) -> bool:
        return self.element.endswith("fnuz")

    @property
    def could_be_fnuz(self) -> bool:
        """Whether TE on an MI300 gives other values this format's name."""
        return self.scale == "e4m3" or (self.has_fnuz_variant and not self.is_fnuz)

    @property
    def stored(self) -> dict[str, Any]:
        """What a file says of it. `stored_format` reads that."""
        return {field: getattr(self, field) for field in STORED_FIELDS}

    def as_fnuz(self) -> "Format":
        """What TE on an MI300 means by it."""
        if self.has_global_scale:  # scales go up to 240; as UE5M3 each is worth 128 times less
            return self._replace(scale="ue5m3", scale_max=240 / 128)
        return self._replace(element=f"{self.element}fnuz")

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        block = self.block
        return (-(-rows // block[0]), -(-columns // block[1])) if block else (1, 1)

    def has_matrix_units(self, gpu: Gpu | None) -> bool:
        return gpu is not None and gpu.arch.startswith(self.matrix_units)

    def __str__(self) -> str:
        return f"{self.scheme} {self.element}"


_NVFP4 = Format(
    "nvfp4",
    block=(1, 16),
    element="e2m1",
    scale="e4m3",
    scale_max=SCALE_MAX["e4m3"],
    global_kind="amax",
    scales=("ue5m3",),
    te_tensor="NVFP4Tensor",
    name="nvfp4",
    k_multiple=32,
    te_quantizer="NVFP4Quantizer",
    te_multiple=16,
    matrix_units=_BLACKWELL,
)
FORMATS = {
    format.scheme: format
    for format in (
        Format("per_tensor", None, "e4m3", "float32", elements=_FP8, te_tensor="Float8Tensor"),
        Format(
            "per_row",
            block=(1, sys.maxsize),
            element="e4m3",
            scale="float32",
            elements=_FP8,
            name="fp8",
            k_multiple=128,  # whole cache lines
            te_quantizer="Float8BlockQuantizer",
            matrix_units=("sm_89", "sm_90", *_BLACKWELL, "sm_12", "gfx94", "gfx95"),
        ),
        Format(
            "block_1d",
            block=(1, 128),
            element="e4m3",
            scale="float32",
            elements=_FP8,
            te_tensor="Float8BlockwiseQTensor",
            # Each row holds its block's scale, so gate and up can be joined at a ragged edge.
            name="fp8_block",
            k_multiple=128,
            tile_rows=128,
            te_quantizer="Float8BlockQuantizer",
        ),
        Format(
            "block_2d",
            block=(128, 128),
            element="e4m3",
            scale="float32",
            elements=_FP8,
            te_tensor="Float8BlockwiseQTensor",
        ),
        Format(
            "mxfp8",
            block=(1, 32),
            element="e4m3",
            scale="e8m0",
            elements=("e5m2",),
            te_tensor="MXFP8Tensor",
            name="mxfp8",
            k_multiple=32,
            te_quantizer="MXFP8Quantizer",
            te_multiple=32,
            matrix_units=(*_BLACKWELL, "gfx95"),
        ),
        _NVFP4,
        # ModelOpt's and compressed-tensors'. Each rounds the global scale in its own way.
        _NVFP4._replace(scheme="nvfp4_factor", global_kind="factor", scales=(), te_tensor=None),
        _NVFP4._replace(scheme="nvfp4_divisor", global_kind="divisor", scales=(), te_tensor=None),
        Format(
            "mxfp4",
            block=(1, 32),
            element="e2m1",
            scale="e8m0",
            te_tensor="MXFP4Tensor",
            name="mxfp4",
            k_multiple=32,
            matrix_units=(*_BLACKWELL, "gfx95"),
            x_format="mxfp8",
        ),
        Format("int4", (1, 32), "int4", "bfloat16", scales=_FLOATS, name="int4", k_multiple=32),
    )
}
WEIGHT_FORMATS = {f.name: f for f in FORMATS.values() if f.name and f.global_kind in (None, "amax")}
STORED_FIELDS = ("scheme", "element", "scale", "scale_max")
_ANY_BLOCK = re.compile(r"block_([1-9]\d{0,14})x([1-9]\d{0,14})", re.ASCII)


def weight_format(name: object, fp8_dgrad: bool = False) -> Format:
    """The format that a user names to `quantize`."""
    if not (isinstance(name, str) and name in WEIGHT_FORMATS):
        raise InvalidValue(
            f"Experts are quantized to {', '.join(map(repr, WEIGHT_FORMATS))}; got {name!r}."
            f"{did_you_mean(str(name), WEIGHT_FORMATS)}"
        )
    if fp8_dgrad and name != "fp8":
        raise InvalidValue(
            f"fp8_dgrad is for the format 'fp8', whose scales factor out of a dgrad; got {name!r}. "
            "Leave it out."
        )
    return WEIGHT_FORMATS[name]._replace(fp8_dgrad=bool(fp8_dgrad))


def weight_format_for(stored: Format) -> Format | None:
    """The format in which `Packed` keeps such qdata and scales unchanged, if there is one."""
    if stored.element.removesuffix("fnuz") not in ("e4m3", "e2m1", "int4"):
        return None
    if not stored.has_fnuz_variant:
        return stored if stored.name and stored.scale != "ue5m3" else None
    if stored.block_size is None:
        return WEIGHT_FORMATS["fp8"]
    blocked = WEIGHT_FORMATS["fp8_block"]
    return None if stored.block_size % blocked.k_multiple else blocked


def stored_format(
    scheme: str, element: str, scale: str = "float32", scale_max: float | None = None
) -> Format:
    """The variant that a file or one of TE's tensors describes. ValueError if there is none."""
    if sizes := _ANY_BLOCK.fullmatch(scheme):
        row = Format(scheme, (int(sizes[1]), int(sizes[2])), "e4m3", "float32", elements=_FP8)
    elif scheme in FORMATS:
        row = FORMATS[scheme]
    else:
        raise ValueError("a quantized tensor has an unknown format")
    has_max = isinstance(scale_max, int | float) and 0 < scale_max < 2**32
    if not (
        element in (row.element, *row.elements)
        and scale in (row.scale, *row.scales)
        and (has_max if row.has_global_scale else scale_max is None)
    ):
        raise ValueError("a quantized tensor has an unknown format")
    return row._replace(element=element, scale=scale, scale_max=scale_max)


def block_fp8(rows: int, columns: int, element: str) -> Format:
    """FP8 with an FP32 scale for each such block."""
    names = {FORMATS[scheme].block: scheme for scheme in ("block_1d", "block_2d")}
    return stored_format(names.get((rows, columns), f"block_{rows}x{columns}"), element)
