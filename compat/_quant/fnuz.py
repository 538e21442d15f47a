"""Moves FP8 between its two flavours: OCP, and the FNUZ of AMD's MI300."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from compat._quant.tensor import FP8_DTYPES, Layout, Quantized, has_nan
from compat._utils.errors import InvalidValue

_FNUZ_NAN = _OCP_MINUS_ZERO = 0x80


def is_fnuz(tensor: Quantized) -> bool:
    return tensor.encoding.element.endswith("fnuz")


def has_flavours(tensor: Quantized) -> bool:
    """MX formats exist in OCP alone, and NVFP4's encoding says what its scales are worth."""
    return tensor.encoding.scale == "float32"


def settled(tensor: Quantized, fnuz: bool | None, key: str) -> Quantized:
    """Says which flavour a pickled tensor's FP8 has. If that is unknown it counts as OCP."""
    if tensor.is_flavour_known:
        return tensor
    if fnuz is not None:
        encoding = tensor.encoding.as_fnuz() if fnuz else tensor.encoding
        return replace(tensor, encoding=encoding, is_flavour_known=True)

    def checked(codes: Tensor) -> Tensor:
        if has_nan(codes, fnuz=False):
            raise InvalidValue(
                f"{key!r} holds codes that are NaN in OCP FP8 and the largest values in FNUZ, and "
                "the checkpoint does not say which it uses. Pass fnuz=True if an MI300 wrote it, "
                "and fnuz=False otherwise."
            )
        return codes

    if tensor.encoding.scheme == "nvfp4":
        return _relaid(tensor, lambda each: each._replace(scales=each.scales.changed(checked)))
    return _relaid(tensor, lambda each: each._replace(codes=each.codes.changed(checked)))


def in_flavour(tensor: Quantized, fnuz: bool) -> Quantized:
    if not has_flavours(tensor) or is_fnuz(tensor) == fnuz:
        return tensor
    table, _ = _conversion(tensor.encoding.element)

    def converted(layout: Layout) -> Layout:
        codes = layout.codes.changed(lambda codes: _looked_up(table, codes))
        return Layout(codes, layout.scales.changed(lambda scales: scales * (2 if fnuz else 1)))

    element = tensor.encoding.element.removesuffix("fnuz") + "fnuz" * fnuz
    return replace(_relaid(tensor, converted), encoding=tensor.encoding._replace(element=element))


def count_rounded(tensor: Quantized) -> int:
    """How many elements have another value in the other flavour."""
    _, is_rounded = _conversion(tensor.encoding.element)
    if not is_rounded.any():
        return 0
    counts = torch.bincount(tensor.layout.codes.read().flatten(), minlength=256)
    return int(counts.cpu()[is_rounded].sum())


def _conversion(element: str) -> tuple[Tensor, Tensor]:
    """For each code, the other flavour's, and whether the value changes."""
    codes = torch.arange(256, device="cpu").byte()
    values = codes.view(FP8_DTYPES[element]).float()
    if element.endswith("fnuz"):
        cast = values.to(FP8_DTYPES[element.removesuffix("fnuz")])
        return cast.view(torch.uint8), (cast.float() != values) & ~values.isnan()
    # A byte is worth half as much in FNUZ, so with the scale doubled it can stay.
    codes[_OCP_MINUS_ZERO] = 0
    codes[~values.isfinite()] = _FNUZ_NAN
    return codes, values.isinf()


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """NumPy indexes by bytes, where torch would first make indices of four times the size."""
    return torch.from_numpy(table.numpy()[codes.cpu().numpy()])


def _relaid(tensor: Quantized, change: Callable[[Layout], Layout]) -> Quantized:
    rowwise, columnwise = (each and change(each) for each in (tensor.rowwise, tensor.columnwise))
    return replace(tensor, rowwise=rowwise, columnwise=columnwise)
