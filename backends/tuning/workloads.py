"""What to tune for, from sizes or from a model's config."""

import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from compat._utils.errors import InvalidValue, MissingFile

# Each size's names in the MoE families' configs, the most specific first.
_FIELDS = {
    "number of experts": (
        "num_local_experts",
        "n_routed_experts",
        "num_experts",
        "moe_num_experts",
    ),
    "hidden size": ("moe_latent_size", "hidden_size", "d_model"),
    "inner size": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "ffn_hidden_size",
        "intermediate_size",
    ),
    "top-k": (
        "num_experts_per_tok",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
}
_PAIRINGS = {"gpt_oss": "interleaved", "nemotron_h": "none"}
_STORED_K_FIRST = ("gpt_oss", "llama4", "aria")
_SHAPES = "EXPERTS,HIDDEN,INNER,TOP_K for an expert block, or EXPERTS,K,N for grouped_mm"


class Workload(NamedTuple):
    """A training step of one op. For a block, `k` is the hidden size and `n` the inner size."""

    op: Literal["moe_mlp", "grouped_mlp", "grouped_mm"]
    experts: int
    k: int
    n: int
    top_k: int
    tokens: int
    dtype: str = "bfloat16"
    format: str | None = None
    pairing: str = "halves"
    k_last: bool = True  # the weights are stored [E,N,K]
    has_lora: bool = False  # and biases, on frozen weights

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """Each weight's K and N."""
        if self.op == "grouped_mm":
            return [(self.k, self.n)]
        return [(self.k, self.n * (1 if self.pairing == "none" else 2)), (self.n, self.k)]

    @property
    def projections(self) -> list["Workload"]:
        return [self._replace(op="grouped_mm", k=k, n=n) for k, n in self.matrices]


def workload_of(target: str, tokens: int, dtype: str, format: str | None) -> Workload:
    """`target` is a shape, a `config.json` or its folder."""
    if re.fullmatch(r"[-\d\s]*(,[-\d\s]*)+", target):
        sizes = [int(part) if part.strip().isdecimal() else 0 for part in target.split(",")]
        if len(sizes) not in (3, 4) or not all(sizes):
            raise InvalidValue(f"{target!r} is no shape. Give {_SHAPES}.")
        experts, k, n, top_k = (*sizes, 1)[:4]
        op: Any = "moe_mlp" if len(sizes) == 4 else "grouped_mm"
        workload = Workload(op, experts, k, n, top_k, tokens)
    else:
        workload = _of_config(Path(target), tokens)
    if workload.top_k > workload.experts:
        raise InvalidValue(
            f"{target}: a token cannot go to {workload.top_k} of {workload.experts} experts. "
            f"Give {_SHAPES}."
        )
    # A quantized weight has one layout.
    return workload._replace(dtype=dtype, format=format, k_last=workload.k_last or bool(format))


def _of_config(path: Path, tokens: int) -> Workload:
    try:
        path = path / "config.json" if path.is_dir() else path
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise MissingFile(
            f"{path} does not exist, and nothing is downloaded. Give a model's config.json or its "
            f"folder, or {_SHAPES}."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidValue(f"{path} is no JSON ({error}). Give a model's config.json.") from error
    fields = config if isinstance(config, dict) else {}
    for part in ("text_config", "ffn_config"):
        if isinstance(fields.get(part), dict):
            fields = fields | fields[part]
    sizes = []
    for meaning, names in _FIELDS.items():
        # Some families list a size for each layer, or each modality with text first.
        values = [v[0] if isinstance(v, list) and v else v for v in map(fields.get, names)]
        size = next((value for value in values if type(value) is int and value > 0), None)
        if size is None:
            raise InvalidValue(
                f"{path} gives no {meaning}, as {' or '.join(names)}. If the model has experts, "
                f"give their shape instead: {_SHAPES}."
            )
        sizes.append(size)
    experts, hidden, inner, top_k = sizes
    family = str(fields.get("model_type"))
    return Workload("moe_mlp", experts, hidden, inner, top_k, tokens)._replace(
        pairing=_PAIRINGS.get(family, "halves"), k_last=not family.startswith(_STORED_K_FIRST)
    )
