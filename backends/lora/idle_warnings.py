"""Warns, in the first training steps, of active adapters that the model bypasses.

An adapter counts as used if its lora_b gets a gradient. That holds under `torch.compile`, FSDP2 and
recomputation, and in a loop that never calls the model as a whole. The watch ends with the second
backward pass, and removes its hooks.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from compat._backends.lora.factors import lacks_values
from compat._backends.lora.sites import ADAPTERS
from compat._utils.compiling import constant_when_compiled
from compat._utils.modules import base_modules, has_forward, unwrapped
from compat._utils.torch import active_ddp, call_after_backward, reduced_parameters
from compat._utils.wrapping import has_foreign_forward

if TYPE_CHECKING:
    from compat._backends.lora.adapter import Adapters

_HEADS = ("lm_head", "output_layer")
_EXPERT_NUMBER = re.compile(r"(?<=expert)s?[._]\d+")

# By model and by layer. Kept outside the model, so that copies and pickles have no watch.
_watches: "WeakKeyDictionary[nn.Module, _Watch]" = WeakKeyDictionary()


def watch(model: nn.Module) -> None:
    """Watch the model's adapters that are active and have not been watched before."""
    root = unwrapped(model)
    layers = {path: layer for path, layer in base_modules(root).items() if _is_watched(layer)}
    if not layers:
        stop_watching(root)
        return
    current = _watches.get(root)
    if current is None or current.model() is not root:
        current = _watches[root] = _Watch(root)
    current.layers.update(layers)
    _watches.update(dict.fromkeys(layers.values(), current))
    if _after_forward not in root._forward_hooks.values():
        root.register_forward_hook(_after_forward)


def stop_watching(model: nn.Module, *, keep_hook: bool = False) -> None:
    root = unwrapped(model)
    if current := _watches.get(root):
        for handle in current.hooks.values():
            handle.remove()
        for module in (root, *current.layers.values()):
            _watches.pop(module, None)
    for key, hook in list(root._forward_hooks.items()):
        if hook is _after_forward and not keep_hook:
            del root._forward_hooks[key]


def note_call(layer: nn.Module) -> None:
    if current := _watches.get(layer):
        current.note_call(layer)


@constant_when_compiled
def note_trace() -> None:
    """Record that a forward pass is being compiled, so that `note_call` will miss its calls."""
    for current in set(_watches.values()):
        if not current.is_traced:
            current.is_traced = True
            current.hook_gradients(current.layers.values())


def warn_if_ddp_misses_any(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    reduced = set(map(id, reduced_parameters(wrapper)))
    inside = set(wrapper.modules()).intersection(model.modules())
    if any(id(lora_b) not in reduced for layer in inside for lora_b in _trainable_bs(layer)):
        warnings.warn(
            "DDP averages the gradients only of what trained when it wrapped the model, so each "
            "rank would train this adapter apart. Make it active first, and wrap the model then.",
            stacklevel=5,
        )


class _Watch:
    def __init__(self, model: nn.Module) -> None:
        self.model = ref(model)
        self.layers: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()
        # By lora_b's id, since a weak reference would keep `Module.to` from swapping the tensor.
        self.hooks: dict[int, RemovableHandle] = {}
        self.is_traced = self._has_run = self._checked_ddp = False
        self._idle_passes = 0
        self._calls: Counter[int] = Counter()  # with gradients enabled, by the layer's id
        self._got_gradient: set[int] = set()
        self._first_gradient: int | None = None

    def note_call(self, layer: nn.Module) -> None:
        if not self._calls[id(layer)]:
            _warn_if_uninitialized(layer)
        self._has_run = True
        self._calls[id(layer)] += torch.is_grad_enabled()
        if not torch.is_grad_enabled():
            return
        # Rehook this layer on every call, since FSDP2 and `to_empty` replace parameters.
        self.hook_gradients([layer] if self.hooks else self.layers.values())
        wrapper, model = active_ddp(), self.model()
        if wrapper is not None and model is not None and not self._checked_ddp:
            self._checked_ddp = True
            warn_if_ddp_misses_any(wrapper, model)

    def note_model_call(self, is_training: bool) -> None:
        if not self.hooks:
            self.hook_gradients(self.layers.values())
        has_run, self._has_run = self._has_run or self.is_traced or bool(self._got_gradient), False
        if is_training and not has_run and self.expected():
            self._idle_passes += 1
            if self._idle_passes == 2:
                self.finish()

    def hook_gradients(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            for lora_b in _trainable_bs(layer):
                handle = self.hooks.get(id(lora_b))
                is_hooked = handle and handle.id in (lora_b._post_accumulate_grad_hooks or ())
                if lora_b.is_leaf and not is_hooked:
                    hook = partial(self._note_gradient, id(layer))
                    self.hooks[id(lora_b)] = lora_b.register_post_accumulate_grad_hook(hook)

    def _note_gradient(self, layer_id: int, lora_b: Tensor) -> None:
        self._got_gradient.add(layer_id)
        if self._first_gradient is None:
            self._first_gradient = id(lora_b)
        elif self._first_gradient == id(lora_b):  # the second backward pass
            call_after_backward(self.finish)

    def finish(self) -> None:
        model = self.model()
        if model is None or _watches.get(model) is not self:
            return
        expected = self.expected()
        # Removing a hook from a compiled module would recompile it.
        stop_watching(model, keep_hook=self.is_traced)
        for layer in expected.values():
            vars(layer)[ADAPTERS].mark_watched()
        # Experts count together, since a few batches need not reach them all. In a list of
        # pipeline stages, a layer's backward pass may be yet to come.
        has_stages = not has_forward(model)
        working = {
            _EXPERT_NUMBER.sub("", path)
            for path, layer in expected.items()
            if id(layer) in self._got_gradient or (has_stages and self._calls[id(layer)] > 1)
        }
        modules, by_cause = base_modules(model), defaultdict(list)
        for path, layer in expected.items():
            if _EXPERT_NUMBER.sub("", path) not in working:
                by_cause[_likely_cause(path, modules, id(layer) in self._calls)].append(path)
        if by_cause:
            findings = (
                f"{paths[0]!r}{f' and {len(paths) - 1} more' if paths[1:] else ''}: {cause}."
                for cause, paths in by_cause.items()
            )
            warnings.warn(
                "Some active LoRA adapters got no gradient in the first steps, and do not train. "
                + " ".join(findings),
                stacklevel=2,
            )

    def expected(self) -> dict[str, nn.Module]:
        """The layers whose adapters should be training now."""
        return {
            path: layer
            for path, layer in self.layers.items()
            if _is_watched(layer) and vars(layer)[ADAPTERS].is_on and list(_trainable_bs(layer))
        }


def _after_forward(model: nn.Module, *_: Any) -> None:
    """Catch a model that bypasses all its adapters, so that no gradient hook ever fires."""
    if torch.compiler.is_compiling():
        return
    if model not in _watches:
        watch(model)  # a copy has this hook, and no watch yet
    if (current := _watches.get(model)) and torch.is_grad_enabled():
        current.note_model_call(model.training)


def _warn_if_uninitialized(layer: nn.Module) -> None:
    for holder in filter(lacks_values, vars(layer)[ADAPTERS].holders()):
        factor = next(holder.parameters())  # a frozen one may be `apply_fsdp`'s stand-in
        if factor.requires_grad and not factor.is_meta:
            warnings.warn(
                "A LoRA adapter has left the meta device by another way than to_empty, and may "
                "hold uninitialized memory. Unless you have loaded it, call reset_parameters() on "
                "the modules in each layer's lora_A and lora_B.",
                stacklevel=1,
            )


def _is_watched(layer: nn.Module) -> bool:
    adapters: Adapters | None = vars(layer).get(ADAPTERS)
    return adapters is not None and adapters.is_watched


def _trainable_bs(layer: nn.Module) -> Iterator[Tensor]:
    adapters: Adapters | None = vars(layer).get(ADAPTERS)
    for adapter in adapters.active_adapters() if adapters else ():
        _, lora_b = adapter.parameters
        if lora_b.requires_grad:
            yield lora_b


def _likely_cause(path: str, modules: dict[str, nn.Module], was_called: bool) -> str:
    leave_out = "or leave it out of the targets"
    parts = path.split(".")
    for length in range(len(parts), 0, -1):
        owner = modules.get(".".join(parts[:length]))
        name = type(owner).__name__
        # A device map's forward (`_hf_hook`) still calls ours.
        if owner is not None and has_foreign_forward(owner) and not hasattr(owner, "_hf_hook"):
            return (
                f"something, such as Liger's kernels (use_liger_kernel), has replaced the forward "
                f"of its {name}. Turn that off for this module, {leave_out}"
            )
        if length < len(parts) and "Fused" in name:
            return f"{name} reads its weight and never calls it. Use an unfused one, {leave_out}"
    if parts[-1] in _HEADS:
        return f"a fused loss may read its weight and never call it. Turn that off, {leave_out}"
    if was_called:
        return "the loss does not depend on its output. Leave it out of the targets"
    return (
        "the model reads its weight and never calls it, or the first batches did not reach it. "
        "Unless later ones do, leave it out of the targets"
    )
