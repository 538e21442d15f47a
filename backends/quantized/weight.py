"""`quantize`, and the tensor that it returns, which moves, copies and saves like any other."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.quantized import sharding
from compat._backends.quantized.handlers import HANDLERS
from compat._quant.formats import FORMATS, SCALE_MAX, Format, stored_format, weight_format
from compat._quant.packed import Packed
from compat._quant.tensor import PICKLE_VERSION, Layout, Quantized
from compat._te.export import to_te
from compat._te.tensors import as_quantized, dequantize, is_quantized
from compat._utils.distributed import is_sharded
from compat._utils.errors import InvalidType, InvalidValue, Unsupported
from compat._utils.lazy import Lazy
from compat._utils.torch import correct_aliasing, disabled_torch_function, make_wrapper_subclass

_FIELDS = ("_qdata", "_scales", "_global_scale", "_k", "_format", "_k_last")
# A traced graph names a weight's format by its index here.
VARIANTS = [
    row._replace(element=element, scale=scale, fp8_dgrad=fp8_dgrad)
    for row in FORMATS.values()
    if row.name
    for element in (row.element, *row.elements)
    for scale in (row.scale, *row.scales)
    for fp8_dgrad in (False, True)
]
_EXPECTED = "a tensor of [E, K, N], or a list with TE's quantized [N, K] tensor of each expert"
_GLOBAL_SCALES = (
    "This NVFP4 weight has one global scale where its source has several, so the values were "
    "quantized again, which rounds them. use_experts(quantize=...) gives gate and up one each."
)
# Advice for users whose framework called the operator.
_HINTS = sharding.HINTS | dict.fromkeys(
    ("aten::add.Tensor", "aten::baddbmm"),
    " For LoRA on it, use compat.apply_lora, or PEFT under use_experts.",
)


@torch.no_grad()
def quantize(
    weight: Tensor | Sequence[Tensor], format: str, *, fp8_dgrad: bool = False
) -> "QuantizedWeight":
    """Frozen `[E,K,N]` weights for `grouped_mm`, blocked along K.

    `format` is "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4" or "int4". With `fp8_dgrad`, the dgrad
    of an "fp8" weight may round the gradient to FP8, which is faster for large groups.

    It also takes a list of TE's quantized `[N,K]` tensors. Those in that format keep their bytes.
    """
    descriptor = weight_format(format, fp8_dgrad)
    if isinstance(weight, list | tuple):
        return _from_te_tensors(list(weight), descriptor)
    source = _checked(weight, 3)
    if isinstance(source, QuantizedWeight) and not source._k_last:
        return quantized_as(source, descriptor, source._packed.has_halves)
    return quantized_as(source, descriptor)


@torch.no_grad()
def quantized_as(source: Tensor, format: Format, halves: bool = False) -> "QuantizedWeight":
    """`halves` says that N is gate's and then up's, which get a global scale each."""
    groups, k, n = source.shape
    packed = Packed.zeros(format, groups, n, k, source.device, halves)
    result = QuantizedWeight(packed, source.dtype, False)
    if not isinstance(source, QuantizedWeight):
        result._packed.quantize_from(dequantize(source).mT)
        return result
    for expert in range(groups):
        result[expert : expert + 1].copy_(source[expert : expert + 1])
    return result


class QuantizedWeight(sharding.Shardable):
    """Frozen experts' matrices of `[E,K,N]`, or, as their `mT`, of `[E,N,K]`."""

    _qdata: Tensor
    _scales: Tensor
    _global_scale: Tensor | None
    _k: int
    _format: Format
    _k_last: bool

    __torch_function__ = disabled_torch_function

    def __new__(cls, packed: Packed, dtype: torch.dtype, k_last: bool) -> "QuantizedWeight":
        (groups, n, _), k = packed.qdata.shape, packed.k
        shape = (groups, n, k) if k_last else (groups, k, n)
        # It counts as contiguous either way, since FSDP2 takes nothing else.
        self: QuantizedWeight = make_wrapper_subclass(
            cls, shape, dtype=dtype, device=packed.qdata.device
        )
        vars(self).update(zip(_FIELDS, (*packed, k_last), strict=True))
        return self

    @property
    def format(self) -> str:
        return str(self._format.name)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of its qdata and scales."""
        return sum(part.nbytes for part in self._packed.tensors)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, QuantizedWeight):
            raise Unsupported(
                "A quantized weight's data cannot become plain. Call its copy_, which quantizes "
                "the values, or replace the parameter."
            )
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update({name: vars(other)[name] for name in _FIELDS})

    def share_memory_(self) -> "QuantizedWeight":
        for part in self._packed.tensors:
            part.share_memory_()
        return self

    def to_te(self) -> list[Tensor]:
        """One of TE's `[N,K]` tensors for each expert, with the same qdata and scales."""
        return to_te(self._packed, self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format}, {list(self.shape)}, {self.dtype}, {self.device})"

    @property
    def _packed(self) -> Packed:
        return Packed(self._qdata, self._scales, self._global_scale, self._k, self._format)

    def _as_quantized(self) -> Quantized:
        stored = self._packed.as_quantized(self.dtype)
        shape, is_swapped = tuple(self.shape), not self._k_last
        return replace(stored, shape=shape, is_swapped=is_swapped, identity=id(self))

    def _expert_values(self, expert: int, dtype: torch.dtype) -> Tensor:
        """As `dequantize(self)[expert]`, without dequantizing the other experts."""
        values = self._packed.experts(slice(expert, expert + 1)).as_quantized(dtype).read()[0]
        return values if self._k_last else values.T

    def _write(self, source: Lazy | Quantized) -> None:
        """Copy the source's qdata if it is blocked alike, and else quantize its values."""
        packed = self._packed
        with torch.inference_mode(packed.qdata.is_inference()), torch.no_grad():
            stored = source if isinstance(source, Quantized) else None
            stored = stored if stored and stored.is_swapped != self._k_last else None
            if stored and packed.copy_qdata(stored):
                return
            values = source.read() if self._k_last else source.read().mT
            # Another library's scales would not come out of quantizing their values again.
            if values.is_floating_point() and packed.holds(values):
                return
            if stored and self.format == "nvfp4" and stored.format.scale_max == SCALE_MAX["e4m3"]:
                warnings.warn(_GLOBAL_SCALES, stacklevel=1)
            packed.quantize_from(values)

    def _transposed(self) -> "QuantizedWeight":
        """As `mT`, without its trip through the dispatcher."""
        return QuantizedWeight(self._packed, self.dtype, not self._k_last)

    def _map_parts(
        self, change: Callable[[Tensor], Tensor], dtype: Any = None
    ) -> "QuantizedWeight":
        qdata, scales, global_scale, k, format = self._packed
        global_scale = None if global_scale is None else change(global_scale)
        packed = Packed(change(qdata), change(scales), global_scale, k, format)
        result = QuantizedWeight(packed, dtype or self.dtype, self._k_last)
        if self._padded_len:
            result._padded_len = self._padded_len
        return result

    def _is_packed_like(self, other: "QuantizedWeight") -> bool:
        """Whether an expert's bytes mean the same in both."""
        ours, theirs = (
            (weight.shape[1:], weight._format, weight._k_last, weight._packed.has_halves)
            for weight in (self, other)
        )
        return ours == theirs

    def _zeros(self, experts: int, dtype: torch.dtype, device: torch.device) -> "QuantizedWeight":
        n, halves = self._qdata.shape[1], self._packed.has_halves
        packed = Packed.zeros(self._format, experts, n, self._k, device, halves)
        return QuantizedWeight(packed, dtype, self._k_last)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = list(_FIELDS[: 2 if self._global_scale is None else 3])
        return names, (self._k, VARIANTS.index(self._format), self.dtype, self._k_last)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Any) -> "QuantizedWeight":
        k, variant, dtype, k_last = context
        parts = (inner["_qdata"], inner["_scales"], inner.get("_global_scale"))
        packed = Packed(*parts, k, VARIANTS[variant])
        return QuantizedWeight(packed, dtype, k_last)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        stored = self._as_quantized()
        format = tuple(stored.format.stored.values())
        described = (stored.shape, stored.dtype, format, stored.is_swapped)
        parts = [part.read() for part in stored.parts]
        flags = {"halves": self._packed.has_halves, "fp8_dgrad": self._format.fp8_dgrad}
        options = [name for name, is_set in flags.items() if is_set]
        is_parameter = isinstance(self, nn.Parameter)
        return unpickle, (PICKLE_VERSION, *described, parts, is_parameter, *options)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = HANDLERS.get(func.name())
        if handler is None:  # under inference mode, `to` and `mT` arrive as they are
            result = func.decompose(*args, **kwargs)
        elif func.is_view:
            with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
                result = handler(*args, **kwargs)
        else:
            result = handler(*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported(
                f"A quantized weight takes part in grouped_mm and use_experts, and not in {func}. "
                f"Call compat.dequantize for its values.{_HINTS.get(func.name(), '')}"
            )
        # Only a trace asks which storage a view has, and saying so is slow.
        if handler and func.is_view and type(args[0]._qdata) is not Tensor:
            return correct_aliasing(func, args, kwargs, result)
        return result


def unpickle(version: int, *fields: Any) -> Tensor:
    """Pickles name this function, so it stays here."""
    if version != PICKLE_VERSION:
        raise Unsupported("This quantized weight is from a newer te-compat. Upgrade it.")
    shape, dtype, format, is_swapped, parts, is_parameter, *options = fields
    layout = Layout(*map(Lazy.of, parts))
    source = Quantized(tuple(shape), dtype, stored_format(*format), layout, is_swapped=is_swapped)
    held = source.format._replace(fp8_dgrad="fp8_dgrad" in options)
    groups, n, k = source.stored_shape
    packed = Packed.zeros(held, groups, n, k, parts[0].device, "halves" in options)
    weight = QuantizedWeight(packed, dtype, not is_swapped)
    if not weight.is_meta:
        weight._write(source)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([unpickle])


def _from_te_tensors(members: list[Any], format: Format) -> QuantizedWeight:
    if not (members and all(map(is_quantized, members))):
        raise InvalidType(f"quantize takes {_EXPECTED}. Stack plain matrices into one tensor.")
    if len(shapes := {Tensor.size(_checked(member, 2)) for member in members}) != 1:
        raise InvalidValue(
            f"quantize takes experts of one shape, and got {sorted(map(list, shapes))}. "
            "Pad them to one, or quantize each shape on its own."
        )
    first, (n, k) = members[0], shapes.pop()
    packed = Packed.zeros(format, len(members), n, k, first.device)
    for expert, member in enumerate(members):
        target, source = packed.experts(slice(expert, expert + 1)), as_quantized(member)
        if not (source and target.copy_qdata(source)):
            target.quantize_from(dequantize(member)[None])
    return QuantizedWeight(packed, first.dtype, False)


def _checked(tensor: object, rank: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InvalidType(f"quantize takes {_EXPECTED}; got a {type(tensor).__name__}.")
    if tensor.ndim != rank:
        raise InvalidValue(f"quantize takes {_EXPECTED}; got a tensor of {list(tensor.shape)}.")
    if not is_quantized(tensor) and not (tensor.is_floating_point() and tensor.itemsize > 1):
        raise InvalidType(
            f"quantize got {tensor.dtype}. Give it the values, as floats of 16 bits or more."
        )
    if is_sharded(tensor):
        raise Unsupported("quantize got a sharded tensor. Quantize it before it is sharded.")
    return tensor
