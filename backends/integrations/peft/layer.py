"""The layer that PEFT puts around a TE module once `register_peft_layers` has been called.

PEFT keeps the adapters' names, scaling and switches. The parameters, forward passes and merging are
those of `apply_lora`. This module is imported only where PEFT is installed.
"""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from compat._backends.lora.adapter import Settings
from compat._backends.lora.factors import Factors, new_holders
from compat._backends.lora.forwards import FORWARDS
from compat._backends.lora.io.loading import STOCK_MEANINGS, stock_adapter_error
from compat._backends.lora.io.peft_config import require_computable
from compat._backends.lora.merging import Backup, back_up, merge_site, require_mergeable
from compat._backends.lora.sites import PLAIN_KEY, Site, kind_of, parts_of, site_name
from compat._backends.lora.targets import obstacle
from compat._backends.lora.tensor_parallel import parallel_mode
from compat._backends.lora.update import Update
from compat._registry.symbols import resolve
from compat._utils.errors import InvalidValue, Unsupported
from compat._utils.wrapping import wrap_forward

_LoraLayer: Any = resolve("peft.tuners.lora.LoraLayer")
_Module: Any = nn.Module  # or mypy would take each of PEFT's attributes for a tensor


class TeLoraLayer(_Module, _LoraLayer):  # type: ignore[misc]
    def __init__(
        self, base_layer: nn.Module, adapter_name: str, *, registered: Any, **options: Any
    ) -> None:
        nn.Module.__init__(self)
        with warnings.catch_warnings():  # PEFT cannot size all of TE's modules, and need not
            warnings.filterwarnings("ignore", "Unsupported layer type")
            _LoraLayer.__init__(self, base_layer)
        self._path = options.get("target_name") or type(base_layer).__name__
        self._kind = kind_of(base_layer)
        self._keys = {part: Site(base_layer, part).key for part in parts_of(base_layer) or ("",)}
        self._originals: list[list[Backup]] = []
        for site in self._sites():
            if why := obstacle(site) or _parallel_obstacle(site):
                raise Unsupported(f"LoRA cannot adapt {self._path!r}: {why}.")
        self._refuse_patterns_for_parts(vars(registered))
        self._active_adapter = adapter_name
        self.update_layer(adapter_name, **options)

    def update_layer(
        self, adapter_name: str, r: int, lora_alpha: float, config: Any = None, **fields: Any
    ) -> None:
        """Add an adapter. Before 0.19, PEFT passes the config's fields one by one."""
        options = fields if config is None else vars(config)
        require_computable(options)
        settings = Settings(r, lora_alpha, options["lora_dropout"], options["use_rslora"])
        self._refuse_patterns_for_parts(options)
        if adapter_name in self._keys.values():  # PEFT would strip it from our keys too
            raise InvalidValue(
                f"{self._path!r} cannot have an adapter {adapter_name!r}. Rename it."
            )
        holders = Factors(), Factors()
        for site in self._sites():
            own = new_holders(site, r, init=options["init_lora_weights"])
            for holder, source in zip(holders, own, strict=True):
                holder._take(source, site.key)
        self.lora_A[adapter_name], self.lora_B[adapter_name] = holders
        self.lora_dropout[adapter_name] = nn.Dropout(settings.dropout).train(self.training)
        self.r[adapter_name], self.lora_alpha[adapter_name] = r, lora_alpha
        self.scaling[adapter_name] = settings.scaling
        self.use_dora[adapter_name] = self.lora_bias[adapter_name] = False
        getattr(self, "use_rslora", {})[adapter_name] = settings.rslora
        is_frozen = bool(options.get("inference_mode"))
        self.set_adapter(self.active_adapters, **({"inference_mode": True} if is_frozen else {}))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # as TE keeps its own modules out of the graph
            return torch.compiler.disable(TeLoraLayer.forward)(self, *args, **kwargs)
        if kwargs.pop("adapter_names", None) is not None:
            raise Unsupported("TE's modules take one set of adapters a batch. Use set_adapter.")
        if self.disable_adapters and self.merged:
            self.unmerge()
        names = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or not names:
            return self.base_layer(*args, **kwargs)
        updates = {part: self._updates(part, names) for part in self._keys}
        # Inside the base's own call, so that its hooks, such as FSDP2's, still run.
        run = partial(_with_updates, FORWARDS[self._kind], updates)
        undo = wrap_forward(self.base_layer, run, innermost=True)
        try:
            return self.base_layer(*args, **kwargs)
        finally:
            undo()

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Always a safe merge, and exactly reversible: the old bytes are kept on the CPU."""
        self._merge(adapter_names, reversible=True)

    def unmerge(self) -> None:
        with torch.no_grad():
            while self._originals:
                for backup in self._originals.pop():
                    backup.restore(self.base_layer)
        self.merged_adapters.clear()

    def get_delta_weight(self, adapter: str) -> Any:
        raise Unsupported(
            "Adapters on TE's modules cannot be combined into a new one. Make several active."
        )

    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> Any:
        if merge:
            self._merge(adapter_names, reversible=False)
        return self.base_layer

    def _merge(self, adapter_names: list[str] | None, reversible: bool) -> None:
        wanted = resolve("peft.tuners.tuners_utils.check_adapters_to_merge")(self, adapter_names)
        if not (names := [name for name in wanted if name in self.lora_A]):
            return
        updates = {site: self._updates(site.part, names) for site in self._sites()}
        for site in updates:
            require_mergeable(site_name(self._path, site.part), site, updates[site])
        backups = [backup for site in updates if reversible for backup in back_up(site)]
        for site in updates:
            merge_site(site, updates[site], requantize=False)
        for backup in backups:
            backup.release(self.base_layer)
        self._originals.append(backups)
        self.merged_adapters.extend(names)

    def _sites(self) -> list[Site]:
        return [Site(self.base_layer, part) for part in self._keys]

    def _updates(self, part: str, names: Sequence[str]) -> list[Update]:
        key, updates = self._keys[part], []
        for name in names:
            lora_a, lora_b = getattr(self.lora_A[name], key), getattr(self.lora_B[name], key)
            dropout = self.lora_dropout[name]
            p = dropout.p * dropout.training
            updates.append(Update(self, lora_a, lora_b, self.scaling[name], p))
        return updates

    def _refuse_patterns_for_parts(self, options: Mapping[str, Any]) -> None:
        patterns = (*(options.get("rank_pattern") or ()), *(options.get("alpha_pattern") or ()))
        for part in filter(None, self._keys):
            if any(pattern.rpartition(".")[2] == part for pattern in patterns):
                raise Unsupported(
                    f"The config gives {part} of {self._path!r} a rank or alpha of its own, and "
                    "PEFT has one for a module. Use compat.apply_lora or compat.load_adapter."
                )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own_keys = (key for key in state_dict if key.startswith(f"{prefix}lora_A."))
        if self._kind in STOCK_MEANINGS and any(key.endswith(f".{PLAIN_KEY}") for key in own_keys):
            raise stock_adapter_error("The adapter", prefix.rstrip("."), self._kind)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _parallel_obstacle(site: Site) -> str | None:
    why = "it is tensor-parallel, and PEFT would save one rank's shard. Use compat.apply_lora"
    return why if parallel_mode(site) else None


def _with_updates(
    run: Any, updates: Any, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return run(layer, forward, updates, *args, **kwargs)
