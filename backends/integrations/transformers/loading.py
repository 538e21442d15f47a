"""The quantizer that loads one checkpoint, with its experts straight into packed weights.

The experts become quantized on the meta device, so transformers plans and shards them at their
packed size. It then loads all other tensors as ever, and the experts are filled one at a time.
"""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat._backends.expert_modules import NAME, expert_weight_names, is_experts, is_transposed
from compat._backends.integrations.transformers import saving
from compat._backends.integrations.transformers.converting import convert
from compat._backends.integrations.transformers.ddp import keep_from_ddp
from compat._backends.integrations.transformers.quantizing import has_halves, mark_frozen
from compat._backends.quantized.weight import QuantizedWeight
from compat._checkpoint.hub_layout import by_model_keys
from compat._checkpoint.io.entries import is_tensor
from compat._checkpoint.io.opening import open_checkpoint
from compat._checkpoint.io.published import scales_activations
from compat._checkpoint.io.quantization_config import unread_scheme
from compat._quant.formats import Format, weight_format
from compat._quant.packed import Packed
from compat._quant.stacks import Stack
from compat._quant.tensor import Quantized
from compat._registry.symbols import resolve
from compat._utils.distributed import is_sharded_by_rows, local_rows, local_shard, set_shard
from compat._utils.errors import InvalidValue, Unsupported, some
from compat._utils.lazy import Lazy

# transformers alone would ignore any other method's scales.
_READ_BY_TRANSFORMERS = (None, "mxfp4", "fp8", "mxfp8", "compressed-tensors")


class Options(NamedTuple):
    format: Format | None  # for plain experts
    fp8_dgrad: bool


class NotOurs(Exception):
    """The model is for transformers to load. The message is why, if that may surprise."""


class Loader:
    """With `HfQuantizer` as its base, it serves one call of `from_pretrained`."""

    # Or transformers would keep the checkpoint's dtypes, and read ahead on several threads.
    pre_quantized = False
    is_trainable = True

    def __init__(
        self, options: Options, method: str | None, config: Any, ignores_sizes: bool
    ) -> None:
        self.quantization_config = SimpleNamespace(quant_method=NAME)
        self.is_done = False
        self._options, self._method, self._ignores_sizes = options, method, ignores_sizes
        self._implementation = config._experts_implementation  # the model will fill in a default
        self._stacks: dict[str, Stack] = {}  # by the model's keys
        self._otherwise = (
            "load it while no handle of install_quantizers holds"
            if method in _READ_BY_TRANSFORMERS
            else "load it with the library that wrote it"
        )

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16

    def param_element_size(self, model: nn.Module, name: str, param: Tensor) -> float:
        if isinstance(weight := local_shard(param), QuantizedWeight):
            return weight.nbytes / max(weight.numel(), 1)
        return param.element_size()

    def preprocess_model(self, model: nn.Module, checkpoint_files: Any, **_: Any) -> None:
        """Check the whole checkpoint by its headers, and make the experts quantized."""
        experts = _experts(model)
        self._require_ours(model, bool(experts), checkpoint_files)
        with torch.device("cpu"):  # in place of transformers' meta device
            self._opened = open_checkpoint(_main_file(checkpoint_files), None, ())
            if scheme := unread_scheme(self._opened.quantization):
                raise Unsupported(
                    f"{self._opened.files[0]} is quantized with {scheme}, a scheme that is not "
                    f"read. Choose another checkpoint, or {self._otherwise}."
                )
            entries = by_model_keys(model, self._opened.entries).entries
            if not self._ignores_sizes:
                _check_shapes(model, entries)
            for path, module in experts.items():
                for name in expert_weight_names(module):
                    self._plan(module, name, f"{path}.{name}", entries.get(f"{path}.{name}"))
        if self._stacks and (asked := self._implementation) not in (None, NAME):
            raise Unsupported(
                f"experts_implementation={asked!r} cannot run quantized experts. Leave it out, or "
                f"{self._otherwise}."
            )

    def load(self, model: Any, load_config: Any, load_plain: Callable[..., Any]) -> Any:
        """In place of `_load_pretrained_model`, which is `load_plain`."""
        self.is_done, state = True, model.state_dict(keep_vars=True)
        # A pipeline stage has only some layers.
        devices = {
            key: _device(load_config.device_map, key) for key in self._stacks if key in state
        }
        if split := [key for key in devices if not is_sharded_by_rows(state[key])]:
            raise Unsupported(
                f"{split[0]!r} is quantized, so it shards only by expert. Use ep_size for the "
                "experts, and no more ranks than there are experts."
            )
        plain = self._plain_state(model, state, load_config.weight_mapping or [])
        # Without the files, a layer that is offloaded to disk is read from a dequantized copy.
        info, offload_index = load_plain(model, plain, None, load_config)
        for key, device in resolve("transformers.utils.logging.tqdm")(
            devices.items(), desc="Loading experts"
        ):
            _fill(model, key, self._stacks[key], device)
            info.missing_keys.discard(key)
        return info, offload_index

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leave the model as `use_experts` does."""
        if not self.is_done:
            raise Unsupported(
                "The handle of install_quantizers was undone while a model was loading, so its "
                "weights are wrong. Load it again, and undo the handle after that."
            )
        del model.hf_quantizer  # Trainer refuses a model that transformers takes for quantized
        experts, for_good = _experts(model), ExitStack()
        if experts:
            convert(model, experts, "auto", None, for_good)
        for path, module in experts.items():
            if names := {n for n in expert_weight_names(module) if f"{path}.{n}" in self._stacks}:
                mark_frozen(module, names, for_good)
        if self._stacks:
            keep_from_ddp(model, for_good)
        saving.keep_source_layout(model, self._opened)

    def _require_ours(self, model: nn.Module, has_experts: bool, files: Any) -> None:
        if not files:
            raise NotOurs("its weights come from no file")
        if has_experts:
            return
        why = "it has no routed experts" if self._options.format else ""
        if any(path.endswith(".experts") for path, _ in model.named_modules()):
            why = "use_experts does not support its experts"
        if self._method != "modelopt":
            raise NotOurs(why)
        if why:
            warnings.warn(f"The whole model is dequantized, since {why}.", stacklevel=1)

    def _plan(self, module: nn.Module, name: str, key: str, stack: Any) -> None:
        """Give the module a quantized weight on the meta device, unless it is to stay plain."""
        if not isinstance(stack, Stack):
            raise InvalidValue(
                f"The checkpoint has nothing for the model's {key!r}. Load the folder with all "
                "the shards, and build the model as it was saved. If config.json names another "
                "family than the class's, pass the class's as `model_type`."
            )
        k_last, format = not is_transposed(module), self._options.format
        if stack.format and stack.k_last == k_last:
            format = stack.format
            if self._options.fp8_dgrad:
                format = weight_format(format.name, fp8_dgrad=True)
        elif stack.is_quantized and format is None:
            raise Unsupported(
                f"The checkpoint holds {key!r} in {stack.stored_format or 'several formats'}, "
                "which no quantized weight keeps as it is. Name a format to round it to, as in "
                f"install_quantizers(quantize='fp8'), or {self._otherwise}."
            )
        if format is None:
            return
        plain = module.get_parameter(name)
        groups, n, k = plain.shape if k_last else plain.mT.shape
        packed = Packed.zeros(format, groups, n, k, plain.device, has_halves(module, name))
        module._parameters[name] = nn.Parameter(QuantizedWeight(packed, plain.dtype, k_last), False)
        self._stacks[key] = stack

    def _plain_state(
        self, model: Any, state: Mapping[str, Tensor], transforms: Sequence[Any]
    ) -> dict[str, "_Slice"]:
        """All but the experts. Renaming marks the conversions that `save_pretrained` reverts."""
        rename = resolve("transformers.core_model_loading.rename_source_key")
        renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
        converters = [transform for transform in transforms if hasattr(transform, "operations")]
        experts, plain, expanded = _experts(model), {}, set()
        for key, entry in self._opened.entries.items():
            name, _ = rename(key, renamings, converters, model.base_model_prefix, state)
            name = key if name not in state and key in state else name
            if name in self._stacks or (name not in state and scales_activations(key)):
                continue
            if isinstance(entry, Quantized) and name.rpartition(".")[0] in experts:
                expanded.add(name)
            plain[key] = _Slice(entry)
        if expanded:
            warnings.warn(
                f"{some(sorted(expanded), 2)} are dequantized, and take their full size, since "
                "transformers rearranges them. To quantize them again, pass `quantize` to "
                "install_quantizers.",
                stacklevel=1,
            )
        return plain


@dataclass
class _Slice:
    """A tensor's values, unread, as safetensors' `get_slice` gives them."""

    entry: Lazy | Quantized

    def get_shape(self) -> list[int]:
        return list(self.entry.shape)

    def __getitem__(self, index: Any) -> Any:
        entry = self.entry
        if isinstance(entry, Quantized):  # so that the cast to the model's dtype is the only one
            entry = replace(entry, dtype=torch.float32)
        elif isinstance(index, tuple) and index and isinstance(index[0], slice):  # a rank's shard
            entry, index = entry.rows(index[0]), (slice(None), *index[1:])
        return entry.read().contiguous() if index is ... else entry.read()[index].clone()


def _experts(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if is_experts(module)}


def _main_file(files: Sequence[str]) -> Path:
    """The checkpoint's only file, or the index that names these shards."""
    first = Path(files[0])
    for index in sorted(first.parent.glob("*.index*.json")) if len(files) > 1 else ():
        if first.name in json.loads(index.read_bytes()).get("weight_map", {}).values():
            return index
    return first


def _check_shapes(model: nn.Module, entries: Mapping[str, Any]) -> None:
    """transformers does so only after it has read everything, and some releases not at all."""
    for key, target in model.state_dict().items():
        entry: Any = entries.get(key)
        if is_tensor(entry) and entry.shape != tuple(target.shape):
            raise InvalidValue(
                f"{key!r} is {entry.shape} in the checkpoint and {tuple(target.shape)} in the "
                "model. Build the model as it was saved, or pass ignore_mismatched_sizes=True."
            )


def _device(device_map: Mapping[str, Any] | None, key: str) -> torch.device:
    device = resolve("transformers.integrations.accelerate.get_device")(device_map, key)
    # Beside an accelerator, the CPU only stores weights.
    has_accelerator = any(str(d) not in ("cpu", "disk") for d in (device_map or {}).values())
    if device == "disk" or (device == "cpu" and has_accelerator):
        raise Unsupported(
            f"The device map offloads {key!r} to the {device}, and quantized experts cannot be "
            "offloaded. Give it more devices or more max_memory, offload other layers, or shard "
            "the model with distributed_config."
        )
    return torch.device(device)


@torch.no_grad()
def _fill(model: nn.Module, key: str, stack: Stack, device: torch.device) -> None:
    """Read this rank's experts into a new weight on the device."""
    path, _, name = key.rpartition(".")
    planned = model.get_parameter(key)
    local: Any = torch.empty_like(local_shard(planned), device=device)
    stack.fill(local._packed, local._k_last, local_rows(planned).start)
    weight: Any = set_shard(model, model.get_submodule(path), name, local)
    weight._is_hf_initialized = True
