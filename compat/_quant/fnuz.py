"""Converts between the two FP8 variants: OCP, and the FNUZ of AMD's MI300."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from compat._quant.reference import FP8_DTYPES
from compat._quant.tensor import Layout, Quantized
from compat._utils.errors import InvalidValue

_FNUZ_NAN = _OCP_MINUS_ZERO = 0x80


def settled(tensor: Quantized, fnuz: bool | None, key: str) -> Quantized:
    """Settle a pickled tensor's FP8 variant. If `fnuz` is None, it is read as OCP and checked."""
    if tensor.is_variant_known:
        return tensor
    if fnuz is not None:
        format = tensor.format.as_fnuz() if fnuz else tensor.format
        return replace(tensor, format=format, is_variant_known=True)

    def checked(qdata: Tensor) -> Tensor:
        if has_nan(qdata, fnuz=False):
            raise InvalidValue(
                f"{key!r} holds bytes that are NaN in OCP FP8 and the largest values in FNUZ, and "
                "the checkpoint does not say which it uses. Pass fnuz=True if an MI300 wrote it, "
                "and fnuz=False otherwise."
            )
        return qdata

    def check_on_read(layout: Layout) -> Layout:
        if tensor.format.has_global_scale:  # its FP8 is in the scales
            return layout._replace(scales=layout.scales.changed(checked))
        return layout._replace(qdata=layout.qdata.changed(checked))

    return _map_layouts(tensor, check_on_read)


def in_variant(tensor: Quantized, fnuz: bool) -> Quantized:
    """The tensor in the given FP8 variant, converted when it is read."""
    if not tensor.format.has_fnuz_variant or tensor.format.is_fnuz == fnuz:
        return tensor
    table, _ = _conversion(tensor.format.element)

    def converted(layout: Layout) -> Layout:
        qdata = layout.qdata.changed(lambda qdata: _lookup(table, qdata))
        return Layout(qdata, layout.scales.changed(lambda scales: scales * (2 if fnuz else 1)))

    element = tensor.format.element.removesuffix("fnuz") + "fnuz" * fnuz
    return replace(_map_layouts(tensor, converted), format=tensor.format._replace(element=element))


def exactly_in_variant(tensor: Quantized, fnuz: bool) -> Quantized:
    """As `in_variant`, but E4M3 that came from OCP gets its bytes back. That reads the qdata."""
    if fnuz or not fits_ocp(tensor):
        return in_variant(tensor, fnuz)
    halved = Layout(tensor.layout.qdata, tensor.layout.scales.changed(lambda scales: scales / 2))
    return replace(tensor, rowwise=halved, format=tensor.format._replace(element="e4m3"))


def fits_ocp(tensor: Quantized) -> bool:
    """Whether it is E4M3 in FNUZ whose bytes are all numbers in OCP too."""
    if tensor.format.element != "e4m3fnuz" or tensor.columnwise:
        return False
    qdata = tensor.layout.qdata.read()
    return not (has_nan(qdata, fnuz=False) or has_nan(qdata, fnuz=True))


def count_rounded(tensor: Quantized) -> int:
    """How many elements have another value in the other variant."""
    _, is_rounded = _conversion(tensor.format.element)
    if not is_rounded.any():
        return 0
    counts = torch.bincount(tensor.layout.qdata.read().flatten(), minlength=256)
    return int(counts.cpu()[is_rounded].sum())


def has_nan(qdata: Tensor, fnuz: bool) -> bool:
    """Whether any of these bytes is NaN as E4M3 of that variant."""
    if not qdata.numel():
        return False
    signed = qdata.view(torch.int8)
    return bool(signed.min() == -0x80 if fnuz else qdata.max() == 0xFF or signed.max() == 0x7F)


def _conversion(element: str) -> tuple[Tensor, Tensor]:
    """For each byte, the other variant's, and whether the value changes."""
    qdata = torch.arange(256, device="cpu").byte()
    values = qdata.view(FP8_DTYPES[element]).float()
    if element.endswith("fnuz"):
        cast = values.to(FP8_DTYPES[element.removesuffix("fnuz")])
        return cast.view(torch.uint8), (cast.float() != values) & ~values.isnan()
    # A byte is worth half as much in FNUZ, so with the scale doubled it can stay.
    qdata[_OCP_MINUS_ZERO] = 0
    qdata[~values.isfinite()] = _FNUZ_NAN
    return qdata, values.isinf()


def _lookup(table: Tensor, qdata: Tensor) -> Tensor:
    """NumPy indexes by bytes, where torch would first make indices of four times the size."""
    return torch.from_numpy(table.numpy()[qdata.cpu().numpy()])


def _map_layouts(tensor: Quantized, change: Callable[[Layout], Layout]) -> Quantized:
    rowwise = tensor.rowwise and change(tensor.rowwise)
    columnwise = tensor.columnwise and change(tensor.columnwise)
    return replace(tensor, rowwise=rowwise, columnwise=columnwise)
