"""Every model type of the installed transformers, shrunk until it runs in a moment."""

import copy
import inspect

import pytest
import torch
import transformers
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from transformers.models.auto import modeling_auto

WINDOW = 4
VOCABULARY = 128
WINDOW_FIELDS = (
    "sliding_window",
    "sliding_window_size",
    "attention_chunk_size",
    "attention_window_size",
)

# A field is set where the config has it.
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size n_embd d_model dim emb_dim embed_dim word_embed_proj_dim embedding_size "
    "intermediate_size ffn_dim ffn_hidden_size n_inner dff intermediate_size_mlp lru_width "
    "dense_intermediate_size d_ff",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    16: "head_dim swa_head_dim global_head_dim attention_head_dim kv_channels v_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim "
    "hidden_size_per_layer_input",
    8: "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim",
    6: "num_hidden_layers n_layer n_layers num_layers",
    4: "num_attention_heads n_head n_heads num_heads "
    "attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads mamba_chunk_size chunk_size index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k max_window_layers sliding_window_pattern",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
FIELDS = {name: value for value, names in SMALL.items() for name in names.split()}
FIELDS |= dict.fromkeys(WINDOW_FIELDS, WINDOW) | {"use_sliding_window": True}

# What a family needs beyond that to be valid, or to have layers of several types.
EXTRA = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]], "window_size": WINDOW},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "jamba": {"use_mamba_kernels": False},
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"full_attn_idxs": [1, 4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"head_dim": 8, "num_layers": 3},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 3},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "qwen4_exp_text": {
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
        "indexer_head_dim": 16,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 4,
    },
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3, "use_mamba_kernels": False},
    "zaya": {"num_experts_per_tok": 1},
}


STAY_LARGE = {"blt", "dots3_note", "dots3_note_text", "gemma3n"}


def decoder_only_types():
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    return sorted(set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - others - STAY_LARGE)


def small_fields(config):
    takes = {*inspect.signature(type(config).__init__).parameters}
    fields = {name: value for name, value in FIELDS.items() if name in takes}
    for name in type(config).sub_configs:
        if (part := getattr(config, name, None)) is not None:
            fields[name] = {"model_type": part.model_type, **small_fields(part)}
    return fields | EXTRA.get(config.model_type, {})


def small_config(model_type, **fields):
    needs(model_type)
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**copy.deepcopy(small_fields(config_class()) | fields))


def small_model(model_type, *, attention="eager", auto="AutoModelForCausalLM", **fields):
    build = getattr(transformers, auto).from_config
    torch.manual_seed(0)
    return build(small_config(model_type, **fields), attn_implementation=attention).float().eval()


def tokens(length=12):
    """Two rows; the second starts with two tokens of padding."""
    input_ids = torch.randint(3, 100, (2, length), generator=torch.Generator().manual_seed(1))
    attention_mask = torch.ones_like(input_ids)
    attention_mask[1, :2] = 0
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def needs(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")


# The types that transformers itself cannot run this small: on which releases, and why.
COMPOSITE = "its causal LM reads the text model's fields from the composite config"
NO_PAD_TOKEN = "its model reads a pad_token_id that its config lacks"
DRAFTER = "it drafts tokens from another model's hidden states and cache"
AUDIO = "it needs the configs of a text encoder and an audio encoder"
CANNOT_RUN = {
    "emu3": ("<5.8", COMPOSITE),
    "exaone4": (">=5,<5.3", NO_PAD_TOKEN),
    "gemma4_assistant": ("", DRAFTER),
    "gemma4_unified_assistant": ("", DRAFTER),
    "jetmoe": (">=5,<5.3", NO_PAD_TOKEN),
    "llama4": ("<5.8", COMPOSITE),
    "mllama": ("<5", "its rotary embedding fails on the default config"),
    "musicgen": ("", AUDIO),
    "musicgen_melody": ("", AUDIO),
    "phi": (">=5,<5.3", NO_PAD_TOKEN),
    "phi4_multimodal": ("<5.3", "its default config lacks the vision config"),
    "qwen3_5": ("<5.8", COMPOSITE),
    "qwen3_5_moe": ("<5.8", COMPOSITE),
    "speech_to_text_2": ("<5", "its positional embedding fails to initialize"),
    "stablelm": (">=5,<5.3", NO_PAD_TOKEN),
    "transfo-xl": ("<5", "its vocabulary cutoffs exceed the small vocabulary"),
    "xlstm": ("<5.3", "its head sizes disagree at this width"),
    "zamba2": (">=5,<5.8", "its shared layers fail to tie or to find their rotary embedding"),
}
EXPECTED_FAILURES = {
    model_type: reason
    for model_type, (releases, reason) in CANNOT_RUN.items()
    if Version(transformers.__version__).base_version in SpecifierSet(releases)
}
