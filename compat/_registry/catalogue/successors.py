"""What to use in place of the names that transformers has removed.

The rows come from its migration guide for version 5 and from its deprecation messages. A successor
is advice only: callers may have to change, so `resolve` never gives it for the old name.
"""

import re
from typing import NamedTuple

from compat._registry.catalogue.queries import Catalogue
from compat._registry.catalogue.records import indices, model_of, name_of, path_of


class Successor(NamedTuple):
    paths: tuple[str, ...]  # none if only the note can say it
    note: str = ""


def _row(module: str, names: str, paths: str, note: str = "") -> dict[str, Successor]:
    """Names and paths are split at spaces. A path that starts with a dot is transformers' own."""
    full = tuple(f"transformers{path}" if path[0] == "." else path for path in paths.split())
    return {f"transformers.{module}:{name}": Successor(full, note) for name in names.split()}


_AUTO, _TOKENIZER = "models.auto.modeling_auto", "tokenization_utils_base"
_CONSTRAINED = "Pass custom_generate='transformers-community/constrained-beam-search' to generate."
_GROUPED = "Pass custom_generate='transformers-community/group-beam-search' to generate."
_CHAT = "Give it a chat model, and ask for the task in the prompt."
_ROWS = (
    _row(_AUTO, "AutoModelForVision2Seq", ".AutoModelForImageTextToText"),
    _row(_AUTO, "MODEL_FOR_VISION_2_SEQ_MAPPING", ".MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"),
    _row(_AUTO, "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES",
         f".{_AUTO}.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
    _row(_AUTO, "AutoModelWithLMHead",
         ".AutoModelForCausalLM .AutoModelForMaskedLM .AutoModelForSeq2SeqLM"),
    _row(_AUTO, "MODEL_WITH_LM_HEAD_MAPPING", ".MODEL_FOR_CAUSAL_LM_MAPPING "
         ".MODEL_FOR_MASKED_LM_MAPPING .MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"),

    _row("cache_utils", "HybridCache HybridChunkedCache SlidingWindowCache", ".StaticCache"),
    _row("cache_utils", "OffloadedStaticCache OffloadedHybridCache", ".StaticCache",
         "Pass offloading=True."),
    _row("cache_utils", "OffloadedCache", ".DynamicCache", "Pass offloading=True."),
    _row("cache_utils", "QuantoQuantizedCache", ".QuantizedCache", "Pass backend='quanto'."),
    _row("cache_utils", "HQQQuantizedCache", ".QuantizedCache", "Pass backend='hqq'."),
    _row("cache_utils", "SlidingWindowLayer ChunkedSlidingLayer", ".StaticSlidingWindowLayer"),
    _row("cache_utils", "SinkCache", "",
         "Pass custom_generate='transformers-community/sink_cache' to generate."),
    _row("cache_utils", "Cache.get_max_cache_shape Cache.max_cache_len", ".Cache.get_max_length"),
    _row("cache_utils", "CacheLayerMixin.get_max_cache_shape", ".CacheLayerMixin.get_max_length"),
    _row("cache_utils", "EncoderDecoderCache.get_max_cache_shape",
         ".EncoderDecoderCache.get_max_length"),
    _row("cache_utils", "Cache.max_batch_size", ".Cache.batch_size"),
    _row("cache_utils", "DynamicCache.from_legacy_cache", ".DynamicCache",
         "Pass the layers' pairs of keys and values as its first argument."),
    _row("cache_utils", "DynamicCache.to_legacy_cache", "",
         "Read `keys` and `values` from each of the cache's `layers`."),
    _row("cache_utils", "LAYER_TYPE_CACHE_MAPPING", ".cache_utils.DYNAMIC_LAYER_TYPE_MAPPING"),
    _row("cache_utils", "LAYER_TYPE_STATIC_CACHE_MAPPING",
         ".cache_utils.STATIC_LAYER_TYPE_MAPPING"),

    _row("modeling_utils", "ModuleUtilsMixin.get_extended_attention_mask",
         ".masking_utils.create_bidirectional_mask .masking_utils.create_causal_mask"),
    _row("modeling_utils", "ModuleUtilsMixin.invert_attention_mask",
         ".masking_utils.create_bidirectional_mask"),
    _row("modeling_utils", "ModuleUtilsMixin.create_extended_attention_mask_for_decoder",
         ".masking_utils.create_causal_mask"),
    _row("modeling_utils", "get_parameter_device", ".PreTrainedModel.device"),
    _row("modeling_utils", "get_parameter_dtype", ".PreTrainedModel.dtype"),
    _row("modeling_utils", "ModuleUtilsMixin.get_head_mask PreTrainedModel.prune_heads", "",
         "Version 5 neither masks nor prunes heads."),
    _row("pytorch_utils", "find_pruneable_heads_and_indices prune_conv1d_layer prune_layer", "",
         "Version 5 does not prune heads."),
    _row("pytorch_utils", "isin_mps_friendly", "torch.isin"),
    _row("masking_utils", "sdpa_mask_older_torch sdpa_mask_recent_torch",
         ".masking_utils.sdpa_mask"),
    _row("modeling_outputs", "MaskedImageModelingOutput.logits", "", "Read `reconstruction`."),
    _row("utils.generic", "check_model_inputs", ".utils.generic.merge_with_config_defaults",
         "Hidden states and attentions now need `capture_outputs` too."),
    _row("integrations.hub_kernels", "use_kernel_func_from_hub",
         ".integrations.use_kernel_forward_from_hub"),
    _row("integrations.bitsandbytes", "replace_8bit_linear",
         ".integrations.replace_with_bnb_linear"),
    _row("quantizers.base", "HfQuantizer.update_torch_dtype",
         ".quantizers.HfQuantizer.update_dtype"),
    _row("quantizers.base", "HfQuantizer.check_quantized_param",
         ".quantizers.HfQuantizer.param_needs_quantization"),

    _row("generation.utils", "GreedySearchOutput SampleOutput ContrastiveSearchOutput",
         ".generation.utils.GenerateNonBeamOutput"),
    _row("generation.utils", "BeamSearchOutput BeamSampleOutput",
         ".generation.utils.GenerateBeamOutput"),
    _row("generation.beam_constraints",
         "Constraint ConstraintListState DisjunctiveConstraint PhrasalConstraint", "",
         _CONSTRAINED),
    _row("generation.beam_search", "ConstrainedBeamSearchScorer", "", _CONSTRAINED),
    _row("generation.beam_search", "BeamHypotheses BeamScorer BeamSearchScorer", "", _GROUPED),
    _row("generation.logits_process", "HammingDiversityLogitsProcessor", "", _GROUPED),

    _row(_TOKENIZER, "SpecialTokensMixin", ".PreTrainedTokenizerBase"),
    _row(_TOKENIZER, "BatchEncoding.words", ".BatchEncoding.word_ids"),
    _row(_TOKENIZER,
         "PreTrainedTokenizerBase.encode_plus PreTrainedTokenizerBase.batch_encode_plus",
         ".PreTrainedTokenizerBase.__call__"),
    _row(_TOKENIZER,
         "PreTrainedTokenizerBase.as_target_tokenizer "
         "PreTrainedTokenizerBase.prepare_seq2seq_batch",
         ".PreTrainedTokenizerBase.__call__", "Pass the labels as text_target."),
    *(_row(_TOKENIZER, f"PreTrainedTokenizerBase.{method}", f".PythonBackend.{method}",
           "Other tokenizers do this within `encode`.")
      for method in ("prepare_for_model", "truncate_sequences", "build_inputs_with_special_tokens",
                     "create_token_type_ids_from_sequences")),
    _row("image_processing_utils_fast", "BaseImageProcessorFast",
         ".image_processing_backends.TorchvisionBackend"),
    _row("image_processing_backends", "PilBackend.is_fast TorchvisionBackend.is_fast", "",
         "Test `backend == 'torchvision'`."),

    _row("pipelines.text2text_generation",
         "Text2TextGenerationPipeline SummarizationPipeline TranslationPipeline",
         ".TextGenerationPipeline", _CHAT),
    _row("pipelines.question_answering", "QuestionAnsweringPipeline", ".TextGenerationPipeline",
         _CHAT),
    _row("pipelines.image_to_text", "ImageToTextPipeline", ".ImageTextToTextPipeline", _CHAT),
    _row("pipelines.visual_question_answering", "VisualQuestionAnsweringPipeline",
         ".ImageTextToTextPipeline", _CHAT),

    _row("trainer", "Trainer.tokenizer", "", "Read `processing_class`."),
    _row("trainer", "Trainer.prediction_loop", ".Trainer.evaluation_loop"),
    _row("trainer_utils", "EvaluationStrategy", ".IntervalStrategy"),

    _row("utils.hub", "TRANSFORMERS_CACHE PYTORCH_TRANSFORMERS_CACHE PYTORCH_PRETRAINED_BERT_CACHE",
         "huggingface_hub.constants.HF_HUB_CACHE"),
    _row("utils.hub", "default_cache_path", "huggingface_hub.constants.default_cache_path"),
    _row("utils.hub", "HUGGINGFACE_CO_RESOLVE_ENDPOINT", "huggingface_hub.constants.ENDPOINT"),
    _row("utils.hub", "HUGGINGFACE_CO_PREFIX", "huggingface_hub.hf_hub_url"),
    _row("utils.hub", "is_offline_mode", "huggingface_hub.is_offline_mode"),
    _row("utils.import_utils", "is_torch_bf16_available", ".utils.is_torch_bf16_gpu_available"),
    _row("utils.import_utils", "is_torch_bf16_cpu_available is_torch_compile_available "
         "is_torch_fx_available is_torch_sdpa_available is_torchdynamo_available",
         ".utils.is_torch_available"),
    _row("utils.import_utils", "is_safetensors_available", "",
         "Every release requires safetensors, so drop the test."),
)  # fmt: skip
SUCCESSORS = {key: successor for row in _ROWS for key, successor in row.items()}

# Changes that every model went through: a pattern of the old name, and the new name in that model.
_IN_EACH_MODEL = (
    (r"(\w+)FeatureExtractor", r"\1ImageProcessor"),
    (r"(\w+(?:Tokenizer|ImageProcessor))Fast", r"\1"),
    (r"(\w+)FastImageProcessorKwargs", r"\1ImageProcessorKwargs"),
    (r"(?:TF|Flax)([A-Z]\w+)", r"\1"),
    (r"feature_extraction_(\w+)", r"image_processing_\1"),
    (r"((?:tokenization|image_processing)_\w+)_fast", r"\1"),
)


def successor_of(catalog: Catalogue, key: str) -> Successor | None:
    """From the key's row, or else from a pattern if the newest release has what that gives."""
    if key in SUCCESSORS or not model_of(key):
        return SUCCESSORS.get(key)
    newest, old = catalog.releases.newest, name_of(key)
    if catalog.defined_in(key) >> newest & 1 or "." in key.partition(":")[2]:
        return None
    for pattern, template in _IN_EACH_MODEL:
        if match := re.fullmatch(pattern, old):
            new = match.expand(template)
            sibling = f"{key.rpartition('.')[0]}.{new}:"
            homes = (sibling,) if key.endswith(":") else catalog.part(key).definitions_named(new)
            for home in (home for home in homes if catalog.defined_in(home) >> newest & 1):
                is_exported = catalog.definition(f"{catalog.root}{new}", newest) == home
                return Successor((f"{catalog.package}.{new}" if is_exported else path_of(home),))
    return None


def advice_for(catalog: Catalogue, key: str) -> str:
    """What to use instead, with the releases that have it unless all do. Empty if unknown."""
    paths, note = successor_of(catalog, key) or Successor(())
    described = " or ".join(path + _availability(catalog, path) for path in paths)
    return f"Use {described} instead. {note}".rstrip() if paths else note


def _availability(catalog: Catalogue, path: str) -> str:
    if not path.startswith(f"{catalog.package}."):
        return ""
    every = catalog.releases.all
    having = sum(1 << at for at in indices(every) if catalog.follow(path, at))
    return "" if having == every else f" (in {catalog.releases.spell(having)})"
