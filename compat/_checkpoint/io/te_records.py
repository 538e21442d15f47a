"""Turns the records of TE's pickled tensors into `Quantized` tensors."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compat._checkpoint.io.limits import shape_of, sizes, warn
from compat._checkpoint.io.pickles import TORCH_DTYPES, Named, Record
from compat._checkpoint.io.regions import StoredTensor
from compat._quant.formats import FORMATS
from compat._quant.scale_layouts import LAYOUTS, ScaleLayout
from compat._quant.tensor import Quantized, matrix_shape
from compat._te.tensors import SWIZZLED, from_fields
from compat._utils.errors import Refusal
from compat._utils.lazy import Lazy

Interpret = Callable[[Any], Any]

_LAYOUTS = "rowwise_data rowwise_scale_inv columnwise_data columnwise_scale_inv"
# The arguments of each class's `__reduce_ex__`. Later releases only add to the end.
_ARGUMENTS = {
    "Float8": "data fp8_dtype scale_inv dtype shape transpose",
    "Float8Blockwise": f"shape {_LAYOUTS} fp8_dtype dtype quantizer is_2D_scaled data_format",
    "MXFP8": f"{_LAYOUTS} fp8_dtype dtype shape quantizer {SWIZZLED}",
    "MXFP4": f"{_LAYOUTS} fp4_dtype dtype shape quantizer",
    "NVFP4": f"shape {_LAYOUTS} amax_rowwise amax_columnwise fp4_dtype dtype quantizer {SWIZZLED} "
    "row_scaled_nvfp4 nvfp4_use_4over6 nvfp4_e4m3_max scale_dtype",
    "Identity": "hp_data quantizer dtype shape",
    "Hybrid": "rowwise_storage columnwise_storage quantizer dtype shape",
}
_BUFFERS = ("data", "transpose", "scale_inv", "amax_rowwise", "amax_columnwise", *_LAYOUTS.split())
_ELEMENTS = {"kFloat8E4M3": "e4m3", "kFloat8E5M2": "e5m2", "kFloat8UE5M3": "ue5m3"}
_NUMBERS = {6: "e4m3", 7: "e4m3", 8: "e5m2", 11: "ue5m3"}
_OLD_NUMBERS = {6: "e4m3", 7: "e5m2"}  # before kInt16 took a number
_GFX1250 = ScaleLayout(4, 4)  # the padding of its scales, whose swizzle is not cuBLAS's


class Members(list[Lazy | Quantized]):
    """The members of a GroupedTensor, which are keyed `weight0`, `weight1` and so on."""


def is_te_tensor(record: Record) -> bool:
    return record.name.startswith("transformer_engine.") and record.name.endswith("in_reduce_ex")


def te_tensor(record: Record, interpret: Interpret) -> Lazy | Quantized:
    kind = _kind(record.name)
    fields = dict(zip(_ARGUMENTS[kind].split(), record.args, strict=False))
    if len(fields) < len(record.args):
        raise Refusal(f"holds a {kind} tensor from a newer TE. Upgrade te-compat.")
    is_old = kind == "Float8" and "shape" not in fields  # TE 1.x
    # Early releases pickle no shape, so it is that of the data.
    names = ("data", "hp_data", "rowwise_data", "columnwise_data")
    data_shapes = (interpret(fields[name]).shape for name in names if fields.get(name))
    shape = shape_of(fields.get("shape") or next(data_shapes, None))
    if kind == "Float8Blockwise" and not fields["rowwise_data"] and not _is_compact(fields):
        columns, *rows = interpret(fields["columnwise_data"]).shape
        shape = (*rows, columns)  # TE 2.14 pickles the transpose's shape for such a tensor
    return _tensor(kind, fields, shape, TORCH_DTYPES[fields["dtype"].name], interpret, is_old)


def grouped_members(fields: dict[str, Any], shape: Any, interpret: Interpret) -> Members:
    """Split a GroupedTensor. Its members have one shape, so they divide every buffer evenly."""
    (count,), (*_, columns) = sizes([fields["num_tensors"]]), shape_of(shape)
    data, quantizer = interpret(fields["rowwise_data"]), fields["quantizer"]
    shapes = {shape_of(saved) for saved in fields["tensor_shapes"]}
    if len(shapes) != 1 or count != len(fields["tensor_shapes"]):
        raise Refusal("holds a GroupedTensor of uneven members. Save it with save_checkpoint.")
    (member_shape,) = shapes

    def chunk(buffer: Any, index: int) -> Any:
        if isinstance(stored := interpret(buffer), StoredTensor):  # read only this member's part
            return stored.chunk(index, count)
        return stored and stored.viewed(lambda whole: whole.reshape(count, -1)[index])

    def member(index: int) -> Lazy | Quantized:
        qdata: Lazy = chunk(data, index)
        if quantizer is None:
            return qdata.viewed(lambda flat: flat.reshape(-1, columns).view(member_shape))
        scales = chunk(fields["scale_inv"], index)
        member_fields = {
            **dict.fromkeys(("data", "rowwise_data"), qdata),
            **dict.fromkeys(("scale_inv", "rowwise_scale_inv"), scales),
            "amax_rowwise": chunk(fields["amax"], index),
            "fp8_dtype": quantizer.fields["dtype"],
            "scale_dtype": quantizer.fields.get("scale_dtype"),
            "is_2D_scaled": quantizer.fields.get("block_scaling_dim") == 2,
            "nvfp4_e4m3_max": fields.get("_nvfp4_e4m3_max", fields.get("nvfp4_e4m3_max")),
            SWIZZLED: fields.get(f"_{SWIZZLED}"),
        }
        dtype = TORCH_DTYPES[fields["fake_dtype"].name]
        return _tensor(_kind(quantizer.name), member_fields, member_shape, dtype, interpret)

    return Members(map(member, range(count)))


def _kind(name: str) -> str:
    """The key of `_ARGUMENTS` for a tensor class, its quantizer, storage or rebuild function."""
    spelling = re.sub("_|make", "", name.removesuffix("._make_in_reduce_ex").split(".")[-1]).lower()
    if spelling.startswith("float8block"):
        return "Float8Blockwise"
    for kind in _ARGUMENTS:
        if spelling.startswith(kind.lower()):
            return kind
    raise Refusal(f"holds a tensor made by {name!r}. Save the model with save_checkpoint.")


def _tensor(
    kind: str, fields: Any, shape: Any, dtype: Any, interpret: Interpret, is_old: bool = False
) -> Lazy | Quantized:
    if kind == "Identity":
        values: Lazy = interpret(fields["hp_data"])
        return values.viewed(lambda data: data.reshape(shape))
    if kind == "Hybrid":
        storage = fields["rowwise_storage"] or fields["columnwise_storage"]
        if is_te_tensor(storage):
            return te_tensor(storage, interpret)
        inner = {name.removeprefix("_"): value for name, value in storage.fields.items()}
        return _tensor(_kind(storage.name), inner, shape, dtype, interpret)
    parsed = fields | {name: interpret(fields[name]) for name in _BUFFERS if name in fields}
    if not kind.endswith("FP4"):
        parsed["fp8_dtype"] = _element(fields["fp8_dtype"], _OLD_NUMBERS if is_old else _NUMBERS)
    if fields.get("scale_dtype"):
        parsed["scale_dtype"] = _element(fields["scale_dtype"], _NUMBERS)
    parsed["data_format"] = _is_compact(fields)
    if kind == "MXFP8" and fields.get(SWIZZLED):
        _check_swizzle(parsed, *matrix_shape(shape))
    tensor = from_fields(kind, parsed, shape, dtype).essential()
    return replace(tensor, is_variant_known=not tensor.format.could_be_fnuz)


def _check_swizzle(fields: dict[str, Any], rows: int, columns: int) -> None:
    """Refuse or warn of scales that gfx1250 may have swizzled. Only their padding can tell."""
    is_ambiguous = True
    for usage, lines, length in (("rowwise", rows, columns), ("columnwise", columns, rows)):
        if scales := fields.get(f"{usage}_scale_inv"):
            grid = FORMATS["mxfp8"].grid(lines, length)
            if scales.nbytes != math.prod(LAYOUTS["cublaslt"].padded(*grid)):
                raise Refusal(
                    "holds MXFP8 scales that are swizzled in another layout than cuBLAS's, as on "
                    "gfx1250. Save the weights in high precision."
                )
            is_ambiguous &= scales.nbytes == math.prod(_GFX1250.padded(*grid))
    if is_ambiguous:
        warn(
            "The checkpoint holds swizzled MXFP8 scales, which are read in cuBLAS's layout. That "
            "is right if an NVIDIA GPU wrote them. If gfx1250 did, the weights are wrong: save "
            "them in high precision there."
        )


def _is_compact(fields: dict[str, Any]) -> bool:
    data_format = fields.get("data_format")
    return bool(data_format) and _enum_value(data_format) not in (0, "GEMM_READY")


def _enum_value(member: Any) -> Any:
    """An enum's name or number: pybind11 pickles it as state, and Python as an argument."""
    if isinstance(member, Named):
        return member.name.rpartition(".")[2]
    return member.args[0] if member.args else member.state


def _element(member: Any, numbers: dict[int, str]) -> str:
    found = _enum_value(member)
    element = _ELEMENTS.get(found) if isinstance(found, str) else numbers.get(found)
    if element is None:
        raise ValueError("a quantized tensor has an unknown type of element")
    return element
