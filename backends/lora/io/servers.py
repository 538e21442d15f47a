"""What each inference server's LoRA loader needs, as of vLLM 0.36 and SGLang 1.0.1.

A family is the `model_type` of the checkpoint that is served. Layers have transformers' names.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Server(NamedTuple):
    name: str
    # The families that the tests load with the server's own code, each with a regex of the layers
    # that the server skips, misreads or rejects there.
    families: Mapping[str, str | None]
    flags: Mapping[str, str]  # by a regex of layers, the flag without which it can ignore them
    layers: str = ""  # a regex of the only linear layers that it adapts
    packed: tuple[tuple[str, ...], ...] = ()  # layers of which it needs all or none
    stacked: tuple[str, ...] = ()  # families whose experts it takes only in PEFT's layout


ROUTER = r"\.(gate|router)(\.|$)"
# The servers multiply an expert's update by the router's weight, which these put on its input.
SCALE_INPUTS = ("llama4", "llama4_text")
_HEAD = r"lm_head$"
_ROTATED = r"\.[qk]_proj$"  # the server permutes these weights' rows for RoPE, and not B's

VLLM = Server(
    "vLLM",
    {
        **dict.fromkeys(("llama", "qwen2", "qwen3", "olmo2", "smollm3", "granite")),
        **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")),
        **dict.fromkeys(("mixtral", "phimoe", "olmoe", "granitemoe", "nemotron_h", "qwen3_moe")),
        **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")),
        **dict.fromkeys(("gemma2", "gemma3", "gemma3_text", "gemma4_text"), _HEAD),
        **dict.fromkeys(("mistral", "gpt_oss", "deepseek_v2", "deepseek_v3"), _HEAD),
        **dict.fromkeys(("glm4_moe", "minimax_m2", "ernie4_5_moe", "qwen3_next"), _HEAD),
        **dict.fromkeys(SCALE_INPUTS, _ROTATED),
        "glm4": rf"{_HEAD}|\.gate_up_proj$",
        "phi3": r"\.qkv_proj$",
        "qwen2_moe": r"\.shared_expert_gate$",
    },
    flags={_HEAD: "--enable-lora-embedding-modules"},
    stacked=("gemma4", "gemma4_text", "gpt_oss", "qwen3_5_moe", "qwen3_vl_moe"),
)
SGLANG = Server(
    "SGLang",
    {
        **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "olmo2", "granite", "glm4", "phi3")),
        **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")),
        **dict.fromkeys(("mixtral", "olmoe", "granitemoe", "nemotron_h", "qwen2_moe", "qwen3_moe")),
        **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "gpt_oss")),
        **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe", "minimax_m2", "ernie4_5_moe")),
        **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), _HEAD),
        "llama4": rf"{_HEAD}|{_ROTATED}|\.feed_forward\.",
        "qwen3_next": r"\.(q|k|v|out)_proj$",
        "smollm3": r"\.(q|k|v|gate|up)_proj$",
    },
    flags={r"\.shared_experts?\.": "--disable-shared-experts-fusion"},
    layers=rf"{_HEAD}|layers\.\d+\..*\b(kv_a_proj_with_mqa"
    r"|(q|k|v|qkv|o|out|gate|up|gate_up|down|q_a|q_b|kv_b)_proj)$",
    packed=(
        ("q_proj", "k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
    ),
)
SERVERS = {"vllm": VLLM, "sglang": SGLANG}
