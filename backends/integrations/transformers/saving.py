"""`save_pretrained` of a model with quantized experts, and `load_state_dict` of what it wrote."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compat._backends.integrations.transformers.saved_config import config_files
from compat._backends.quantized.weight import QuantizedWeight
from compat._checkpoint.hub_layout import by_model_keys
from compat._checkpoint.io.entries import under
from compat._checkpoint.io.joining import with_scales_applied
from compat._checkpoint.io.opening import Opened
from compat._checkpoint.io.shards import write_folder
from compat._checkpoint.keys import is_adapter, without_base_layer
from compat._checkpoint.source_layout import SourceLayout, State
from compat._registry.symbols import resolve
from compat._te.weights import dequantize_to_cpu, load_into
from compat._utils.distributed import is_sharded, reshard
from compat._utils.errors import Unsupported
from compat._utils.handle import set_attribute
from compat._utils.lazy import Lazy
from compat._utils.modules import is_quantized_weight, unwrapped, without_wrappers

_SOURCE = "_compat_source_layout"


def save_as_values(model: nn.Module, restore: ExitStack) -> None:
    for module in _savers(unwrapped(model)):
        if _SOURCE not in vars(module):
            save = partial(_save_values, module, module.save_pretrained)
            restore.callback(set_attribute(module, "save_pretrained", save))


def keep_source_layout(model: nn.Module, opened: Opened) -> None:
    """Make a model that has just been loaded from this checkpoint save in its layout."""
    for module in _savers(model):  # an inner model has other keys, and saves its values
        vars(module)[_SOURCE] = (
            SourceLayout.of(model, opened) if module is model else SourceLayout()
        )
        vars(module)["save_pretrained"] = partial(_save_pretrained, module)
    model.register_load_state_dict_pre_hook(_convert_saved)


def _savers(model: nn.Module) -> list[Any]:
    """transformers' models, and not PEFT's, which saves adapters."""
    return [module for module in model.modules() if hasattr(type(module), "base_model_prefix")]


def _save_values(
    model: Any, save: Any, /, *args: Any, state_dict: Any = None, **options: Any
) -> Any:
    """`save_pretrained` with the weights dequantized, since its files hold only plain tensors."""
    state = model.state_dict() if state_dict is None else state_dict
    return save(*args, state_dict=_values(state), **options)


def _values(state: State) -> State:
    return {key: dequantize_to_cpu(v) if is_quantized_weight(v) else v for key, v in state.items()}


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The class's method, with `_save` in place of transformers' own."""
    save, base = type(model).save_pretrained, resolve("transformers.PreTrainedModel")
    stock = base.save_pretrained
    if getattr(model, "_hf_peft_config_loaded", False):  # it saves only the adapter
        return save(model, *args, **kwargs)
    if save is stock:
        return _save(stock, model, *args, **kwargs)

    @wraps(stock)
    def of_base(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (partial(_save, stock) if self is model else stock)(self, *args, **kwargs)

    with ExitStack() as restore:  # a subclass's method reaches it through `super()`
        restore.callback(set_attribute(base, "save_pretrained", of_base))
        return save(model, *args, **kwargs)


def _save(stock: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
    """As `stock`, which needs all of the file's tensors in memory at once."""
    bound = inspect.signature(stock).bind(model, *args, **kwargs)
    bound.apply_defaults()
    options = bound.arguments
    if options["push_to_hub"]:
        raise Unsupported("This model cannot be saved with push_to_hub=True. Call its push_to_hub.")
    if options.get("distributed_checkpoint"):
        raise Unsupported(
            "A distributed checkpoint cannot hold the source's quantized layout. Leave "
            "distributed_checkpoint out, or call compat.save_checkpoint."
        )
    is_writer = options["is_main_process"]
    if hasattr(model, "should_save_on_this_rank"):
        is_writer = model.should_save_on_this_rank(is_writer)
    distributed = getattr(model.config, "distributed_config", None)
    state = _whole_state(model, options["state_dict"], distributed, is_writer)
    try:
        if is_writer:
            _write(model, state, options)
    finally:
        if distributed is not None:
            model.barrier_after_gathered_checkpoint_save(distributed)


def _whole_state(model: Any, state: State | None, distributed: Any, is_writer: bool) -> State:
    if state is None:
        reshard(model)
        state = model.state_dict()
    if distributed is not None:  # then every rank calls, as transformers asks
        gather = model.gather_sharded_state_dict_for_save
        state = gather(model, dict(state), distributed, save_on_this_rank=is_writer)
    if sharded := next((key for key, tensor in state.items() if is_sharded(tensor)), None):
        raise Unsupported(
            f"save_pretrained cannot write {sharded!r}, which is sharded. On every rank call "
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, "
            "cpu_offload=True)), and pass the result as state_dict. For adapters alone, call "
            "compat.save_adapter."
        )
    return state


def _write(model: Any, state: State, options: Mapping[str, Any]) -> None:
    folder, is_original = Path(options["save_directory"]), options["save_original_format"]
    source: SourceLayout = vars(model)[_SOURCE] if is_original else SourceLayout()

    def revert(tensors: State) -> State:
        own = {key: value for key, value in tensors.items() if is_adapter(key) or not is_original}
        others = _values({key: value for key, value in tensors.items() if key not in own})
        return own | dict(
            resolve("transformers.core_model_loading.revert_weight_conversion")(model, others)
        )

    with torch.no_grad():
        contents = source.contents(_to_save(model, state, source), revert)
        folder.mkdir(parents=True, exist_ok=True)
        if model._auto_class is not None:  # custom code, whose classes the config then names
            resolve("transformers.dynamic_module_utils.custom_object_save")(
                model, folder, model.config
            )
        documents = config_files(model, source.configs, contents)
        write_folder(
            folder, contents.groups, documents, options["max_shard_size"], options["variant"]
        )
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _to_save(model: Any, state: State, source: SourceLayout) -> State:
    """Without the wrappers' names and the second of two tied weights. Offloaded ones are read."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    skipped = {*(model._keys_to_ignore_on_save or ())} | {
        key
        for key, first in (getattr(model, "all_tied_weights_keys", None) or {}).items()
        if key not in source.weights and first in state
        if parameters.get(key) is parameters.get(first) or state[first].is_meta
    }
    load = resolve("transformers.integrations.accelerate.load_offloaded_parameter")
    result = {}
    for key, tensor in state.items():
        if key not in skipped:
            name = without_wrappers(without_base_layer(key))
            result[name] = load(model, key) if tensor.is_meta else tensor
    return result


def _convert_saved(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Trainer resumes by `load_state_dict`, which would take FP8 codes for values."""
    source: SourceLayout = vars(model)[_SOURCE]
    own, targets = under(state, prefix), model.state_dict(keep_vars=True)
    saved = {
        key: Lazy.of(tensor)
        for key, tensor in own.items()
        if isinstance(tensor, Tensor) and not (is_quantized_weight(tensor) or is_sharded(tensor))
        if key not in targets or tensor.itemsize < 2 or tensor.shape != targets[key].shape
    }
    entries = with_scales_applied(saved, "The state dict", lambda: source.configs)
    known = {key: entry for key, entry in entries.items() if key in source.tensors}
    unused = source.activation_scales.keys() | source.left_out.keys()
    for key in saved:
        if key in known or key in unused or key not in entries:
            del state[prefix + key]
    for key, entry in by_model_keys(model, known).entries.items() if known else ():
        state[prefix + key] = _tensor_for(targets.get(key), entry)


def _tensor_for(target: Any, entry: Any) -> Any:
    """The entry on the CPU. Experts stay packed, since a state dict holds all layers at once."""
    if isinstance(target, QuantizedWeight):
        load_into(weight := target.detach().to("cpu", copy=True), entry)
        return weight
    is_cast = not isinstance(entry, Lazy) and target is not None
    return entry.read(target.dtype) if is_cast else entry.read()
