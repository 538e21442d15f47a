"""`export_adapter`: rewrite an adapter's folder as an inference server reads it.

In between, each layer has one pair whose update is `lora_b @ lora_a`, under transformers' name.
Each expert's projection is such a layer: `EXPERTS.3.up_proj`.
"""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F

from compat._backends.lora.adapter import Settings
from compat._backends.lora.io import peft_config, peft_experts, storage
from compat._backends.lora.io.base_model import BaseModel, read_base_model
from compat._backends.lora.io.servers import ROUTER, SCALE_INPUTS, SERVERS, VLLM, Server
from compat._backends.lora.io.storage import TENSORS, Entry, Pair
from compat._backends.lora.sites import PLAIN_KEY
from compat._checkpoint.io.opening import as_path
from compat._registry.peft_layouts import DOWN, GATE, NUMBERED, UP
from compat._utils.errors import InvalidValue, Unsupported

Pairs = dict[str, Pair]
_ATTENTION_GATE = "self_attn.gate_proj"
_GATE_UP = "gate_up_proj"
_ONE_EXPERT = re.compile(r"(?P<path>.+)\.(?P<expert>\d+)\.(?P<projection>\w+)")
_EXPERTS = re.compile(r"\.experts(\.|$)")
_PROJECTIONS = {numbered: name for name, numbered in NUMBERED.items()}
_MERGE = "merge the adapter into its base model."


def export_adapter(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    server: Literal["vllm", "sglang"],
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Write the adapter that we or PEFT saved in `source` to `dest`, as `server` reads it.

    `base` is the base model's hub id or folder, by default the one that the adapter names. Only
    its config is read. What the server would skip or misread is refused, and no file changes.
    """
    if not isinstance(server, str) or server not in SERVERS:
        raise InvalidValue(f"server must be {' or '.join(map(repr, SERVERS))}, not {server!r}.")
    rules, source, dest = SERVERS[server], storage.locate(source), as_path(dest)
    config, pairs = _read(source)
    _require_own_folder(source, dest)
    revision = config.get("revision") if base is None else None
    if not (base := config.get("base_model_name_or_path") if base is None else base):
        raise InvalidValue(f"{source} names no base model. Pass its hub id or folder as `base`.")
    model = read_base_model(base, revision, pairs)
    pairs = _unique(_updates(pairs, config, model, rules))
    caveats = list(_caveats(pairs, model, rules))
    pairs, experts = _complete(pairs, model, rules)
    r = max(
        pair.lora_a.shape[-2] for group in (pairs, *experts.values()) for pair in group.values()
    )
    pairs = _for_vllm(pairs, experts, model) if server == "vllm" else _for_sglang(pairs, experts, r)
    del experts  # gigabytes for a large model, as is each earlier `pairs`
    for message in caveats:
        warnings.warn(message, stacklevel=2)
    exported: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": os.fspath(base),
        "target_modules": sorted(set(map(_target, pairs))),
        "r": r,
        "lora_alpha": r,  # a scale of 1, since B has each layer's own
        "use_rslora": False,
        "rank_pattern": {},
        "alpha_pattern": {},
        "bias": "none",
    }
    storage.write(dest, exported, {Entry(name, PLAIN_KEY): pair for name, pair in pairs.items()})


def _read(source: Path) -> tuple[dict[str, Any], Pairs]:
    config = storage.read_config(source)
    try:
        peft_config.require_supported(config)
        entries, _ = storage.read_pairs(source, config)
    except Unsupported as error:
        raise Unsupported(f"Cannot export {source}: {error} To serve it, {_MERGE}") from None
    if fused := [entry.layer for entry in entries if entry.key != PLAIN_KEY]:
        raise Unsupported(
            f"{source} adapts TE's fused modules, such as {fused[0]!r}, which no server has. Save "
            "it with save_adapter's `unfused`, and export that."
        )
    return config, {entry.layer: pair for entry, pair in entries.items()}


def _require_own_folder(source: Path, dest: Path) -> None:
    # By file, since a write follows a symbolic link.
    own = {path.resolve() for path in source.glob("adapter_*")}
    if any(path.resolve() in own for path in dest.glob("adapter_*")):
        raise InvalidValue(f"Exporting to {dest} would overwrite {source}. Choose another folder.")
    if others := sorted(path.name for path in dest.glob("*.safetensors") if path.name != TENSORS):
        raise InvalidValue(
            f"{dest} holds {others[0]}, which a server may read as part of the adapter. Choose "
            "another folder."
        )


def _updates(
    stored: Pairs, config: Mapping[str, Any], model: BaseModel, server: Server
) -> Iterator[tuple[str, Pair]]:
    """Each layer's pair, checked against the model, with its scale in B."""
    for name in stored:
        if why := why_not_served(name, model, server):
            raise Unsupported(
                f"Cannot export {name!r} for {server.name}: {why}. Train without that target, or "
                f"{_MERGE}"
            )
        if _EXPERTS.search(name) and not model.experts:
            raise Unsupported(
                f"The adapter has {name!r}, and the installed transformers stacks no experts in a "
                f"{model.family}. Check `base`, and export with the newest transformers."
            )
    reader = peft_config.SettingsReader(config)
    pairs = peft_experts.from_file(stored, config, model.weights)
    patterns = peft_experts.pattern_names(pairs, config)
    for name, pair in pairs.items():
        settings = reader.of(patterns[name])
        if name in model.weights:
            site, (path, _, projection) = model.weights[name], name.rpartition(".")
            pair = pair.oriented(site.is_transposed)
            for expert, own in enumerate(_unstack(_scaled(name, pair, site.shape, settings))):
                yield from _of_expert(model, path, expert, projection, own)
        elif (layer := model.own_name(name)) in model.linears:
            yield layer, _scaled(name, pair, model.linears[layer].shape, settings)
        elif found := _one_expert(name, model):
            path, expert, projection, shape = found
            own = _scaled(name, pair, shape, settings)
            yield from _of_expert(model, path, expert, projection, own)
        else:
            raise InvalidValue(
                f"The adapter has {name!r}, which is no linear layer or expert of its base model, "
                f"a {model.family}. Pass the model that it was trained on as `base`."
            )


def _unique(updates: Iterator[tuple[str, Pair]]) -> Pairs:
    pairs: Pairs = {}
    for name, pair in updates:
        if pairs.setdefault(name, pair) is not pair:
            raise InvalidValue(f"The adapter has {name!r} under two names. Save it again.")
    return pairs


def why_not_served(name: str, model: BaseModel, server: Server) -> str | None:
    layer = model.own_name(name)
    if re.search(ROUTER, name):
        return "it is a router"
    if _EXPERTS.search(name) and model.family in SCALE_INPUTS:
        return "it would apply the router's weight to that update twice"
    if layer not in model.linears:
        return None
    if layer not in model.text_layers:
        return "it is outside the language model"
    if layer not in model.hub_names:
        return "the base model's checkpoint holds that weight in another layout"
    if (faulty := server.families.get(model.family)) and re.search(faulty, layer):
        return f"it skips, misreads or rejects that layer of a {model.family}"
    if not re.search(server.layers, layer):
        return "it adapts no layer of that name"
    absent = [other for other in _packed_with(layer, server) if other not in model.linears]
    if absent and not layer.endswith(_ATTENTION_GATE):
        return f"it adapts that only together with {absent[0]!r}, which the model lacks"
    return None


def _packed_with(layer: str, server: Server) -> list[str]:
    parent, _, leaf = layer.rpartition(".")
    return [f"{parent}.{other}" for group in server.packed if leaf in group for other in group]


def _one_expert(name: str, model: BaseModel) -> tuple[str, int, str, tuple[int, int]] | None:
    """The module, expert, projection and [N, K] of a layer as transformers 4 had it."""
    found = _ONE_EXPERT.fullmatch(name)
    if not found or (path := model.own_name(found["path"])) not in model.experts:
        return None
    projection = _PROJECTIONS.get(found["projection"], found["projection"])
    site = model.weights.get(f"{path}.{projection}")
    E, N, K = site.shape if site else model.expert_shapes(path).get(projection, (0, 0, 0))
    return (path, int(found["expert"]), projection, (N, K)) if int(found["expert"]) < E else None


def _of_expert(
    model: BaseModel, path: str, expert: int, projection: str, pair: Pair
) -> Iterator[tuple[str, Pair]]:
    if projection != _GATE_UP:
        yield f"{path}.{expert}.{projection}", pair
        return
    lora_a, lora_b = pair
    halves = (lora_b[::2], lora_b[1::2]) if model.is_interleaved(path) else lora_b.chunk(2)
    for name, half in zip((GATE, UP), halves, strict=True):
        yield f"{path}.{expert}.{name}", Pair(lora_a, half)


def _scaled(name: str, pair: Pair, shape: tuple[int, ...], settings: Settings) -> Pair:
    *experts, N, K = shape
    needed = [[*experts, settings.r, K], [*experts, N, settings.r]]
    if (found := [list(matrix.shape) for matrix in pair]) != needed:
        raise InvalidValue(
            f"The adapter has an A and a B of {found} for {name!r}, and at rank {settings.r}, "
            f"which its config gives, the base model needs {needed}. Pass the model that it was "
            "trained on as `base`."
        )
    pair = Pair(pair.lora_a, pair.lora_b.contiguous() * settings.scaling)
    if not all(matrix.isfinite().all() for matrix in pair):
        raise InvalidValue(
            f"With its scale of {settings.scaling:g}, the adapter of {name!r} is not finite in "
            f"{pair.lora_b.dtype}. Check that its training converged, and save it in FP32."
        )
    return pair


def _complete(updates: Pairs, model: BaseModel, server: Server) -> tuple[Pairs, dict[str, Pairs]]:
    """Linear layers, and each module's stacked projections, with zeros where some are needed."""
    like = next(iter(updates.values())).lora_a

    def pair_of(name: str, N: int, K: int) -> Pair:
        return updates.get(name) or Pair(like.new_zeros(1, K), like.new_zeros(N, 1))

    names = [name for name in updates if name in model.linears]
    names += [other for name in names for other in _packed_with(name, server)]
    layers = {n: pair_of(n, *model.linears[n].shape) for n in names if n in model.linears}
    experts: dict[str, Pairs] = {}
    for path in {name.rsplit(".", 2)[0] for name in updates if name not in layers}:
        experts[path] = stacks = {
            projection: _stack([pair_of(f"{path}.{e}.{projection}", N, K) for e in range(E)])
            for projection, (E, N, K) in model.expert_shapes(path).items()
        }
        # Such experts have one GEMM for gate and up, and so one A.
        if model.family in server.stacked or model.is_interleaved(path):
            stacks[GATE], stacks[UP] = _with_one_a(stacks[GATE], stacks[UP])
    return layers, experts


def _for_vllm(layers: Pairs, experts: Mapping[str, Pairs], model: BaseModel) -> Pairs:
    """vLLM finds a layer by its whole name in the hub's checkpoint, and takes any mix of ranks."""
    pairs = {model.hub_names[name]: pair for name, pair in layers.items()}
    names = NUMBERED if model.has_numbered_experts else {}
    for path, stacks in experts.items():
        if model.family in VLLM.stacked:
            halves = (stacks[GATE].lora_b, stacks[UP].lora_b)
            lora_b = torch.stack(halves, 2 if model.is_interleaved(path) else 1).flatten(1, 2)
            fused = {".base_layer": Pair(stacks[GATE].lora_a, lora_b), "": stacks[DOWN]}
            site = model.weights[f"{path}.{DOWN}"]
            for suffix, stack in fused.items():
                pair = stack.oriented(site.is_transposed)
                pairs[model.hub_names[path] + suffix] = peft_experts.to_file(pair, site)
        else:
            pairs |= _by_expert(model.hub_names[path], stacks, names)
    return pairs


def _for_sglang(layers: Pairs, experts: Mapping[str, Pairs], r: int) -> Pairs:
    """SGLang finds a layer by its number and the end of its name, and takes one rank."""
    pairs = dict(layers)
    for path, stacks in experts.items():
        # It takes an ungated expert's first layer only under the gate's name.
        pairs |= _by_expert(path, stacks, {} if GATE in stacks else {UP: GATE})
    return {name: _padded(pair, r) for name, pair in pairs.items()}


def _target(name: str) -> str:
    if name.endswith(_ATTENTION_GATE):  # without its parent, SGLang takes it for an MLP's
        return _ATTENTION_GATE
    return name.removesuffix(".base_layer").rpartition(".")[2]


def _caveats(updates: Pairs, model: BaseModel, server: Server) -> Iterator[str]:
    for pattern, flag in server.flags.items():
        if layer := next((name for name in updates if re.search(pattern, name)), None):
            yield f"Start {server.name} with {flag}, or it can ignore the adapter of {layer!r}."
    if model.family not in server.families:
        yield (
            f"Exports of a {model.family} are not checked against {server.name}, which can skip "
            "layers that it names differently. Compare its logprobs with the adapted model's."
        )


def _by_expert(path: str, stacks: Pairs, names: Mapping[str, str]) -> Pairs:
    return {
        f"{path}.{expert}.{names.get(projection, projection)}": pair
        for projection, stack in stacks.items()
        for expert, pair in enumerate(_unstack(stack))
    }


def _padded(pair: Pair, r: int) -> Pair:
    if not (extra := r - len(pair.lora_a)):
        return pair
    return Pair(F.pad(pair.lora_a, (0, 0, 0, extra)), F.pad(pair.lora_b, (0, extra)))


def _stack(pairs: list[Pair]) -> Pair:
    r = max(len(pair.lora_a) for pair in pairs)
    return Pair(*map(torch.stack, zip(*(_padded(pair, r) for pair in pairs), strict=True)))


def _unstack(stack: Pair) -> Iterator[Pair]:
    return map(Pair, *stack)


def _with_one_a(gate: Pair, up: Pair) -> tuple[Pair, Pair]:
    """The same updates from one A. Where the two differ, their ranks add up."""
    if torch.equal(gate.lora_a, up.lora_a):
        return gate, up
    lora_a = torch.cat([gate.lora_a, up.lora_a], 1)
    gate_b = F.pad(gate.lora_b, (0, up.lora_a.shape[1]))
    return Pair(lora_a, gate_b), Pair(lora_a, F.pad(up.lora_b, (gate.lora_a.shape[1], 0)))
