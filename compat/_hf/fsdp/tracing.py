"""Runs one forward, and notes which modules are running whenever a parameter is used."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from compat._errors import InvalidType, InvalidValue

Running = tuple[nn.Module, ...]  # outermost first
# What a sharded parameter answers just as a whole one does.
_METADATA = {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
_DATA_ATTRIBUTES = {"data", "T", "mT", "H", "mH"}


class Trace(NamedTuple):
    uses: Mapping[Tensor, set[Running]]
    called: set[nn.Module]


def trace(model: nn.Module, sample: Any) -> Trace:
    """Buffers and random state are left as they were. Parameters on meta count as zeros."""
    args, kwargs = _as_call(sample)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    device = next((each.device for each in tensors if not each.is_meta), torch.device("cpu"))
    watcher = _Watcher(model, device)
    gpus = {each.device.index for each in (*tensors, *model.parameters()) if each.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices=gpus), ExitStack() as restore:
        for buffer in model.buffers():
            restore.callback(buffer.copy_, buffer.clone())
        for module in model.modules():
            if module._buffers:  # dynamic RoPE replaces its buffers, and notes that in attributes
                restore.callback(vars(module).update, dict(vars(module)))
                restore.callback(module._buffers.update, dict(module._buffers))
            restore.enter_context(module.register_forward_pre_hook(watcher.enter, prepend=True))
            restore.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        try:
            with watcher:
                model(*args, **kwargs)
        except Exception as error:
            raise InvalidValue(
                f"The model's forward fails on the sample, so it cannot be traced: {error!r}. "
                "Pass as `sample` the keyword arguments of a real training step."
            ) from error
    return Trace(watcher.uses, watcher.called)


def _as_call(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    if isinstance(sample, Tensor | tuple | list):
        return (sample,) if isinstance(sample, Tensor) else tuple(sample), {}
    raise InvalidType(
        f"`sample` is a {type(sample).__name__}. Pass the forward's keyword arguments as a dict, "
        "its positional ones as a tuple, or one tensor."
    )


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.uses: defaultdict[Tensor, set[Running]] = defaultdict(set)
        self.called: set[nn.Module] = set()
        self._parameters = {id(each) for each in model.parameters()}
        self._device = device
        self._running: list[nn.Module] = []
        self._set_aside: list[dict[str, Any]] = []

    def enter(self, module: nn.Module, _: Any) -> None:
        self.called.add(module)
        self._running.append(module)
        # A native kernel reads its module's parameters unseen, and needs them to be real.
        own = {name: each for name, each in module._parameters.items() if each is not None}
        self._set_aside.append({name: each for name, each in own.items() if each.is_meta})
        self._note(list(own.values()))
        for name, each in self._set_aside[-1].items():
            module._parameters[name] = nn.Parameter(self._zeros(each), requires_grad=False)

    def leave(self, module: nn.Module, *_: Any) -> None:
        self._running.pop()
        module._parameters.update(self._set_aside.pop())

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        if attribute == "device" and args[0].is_meta:
            return self._device
        if name in _METADATA or (attribute is not None and attribute not in _DATA_ATTRIBUTES):
            return func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        self._note(tensors)
        if any(each.is_meta for each in tensors):
            args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def _note(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            if id(tensor) in self._parameters:
                self.uses[tensor].add(tuple(self._running))

    def _real(self, tensor: Tensor) -> Tensor:
        return self._zeros(tensor) if tensor.is_meta else tensor

    def _zeros(self, like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._device)
