"""TE's quantizers, set up as its own modules set them up for a recipe."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from compat._environment.report import Gpu
from compat._quant.formats import Format
from compat._registry.capabilities import faults_on
from compat._registry.faults import NO_RHT, NO_STOCHASTIC_ROUNDING, SUBNORMAL_BLOCK_SCALES
from compat._registry.precision import recipe_name
from compat._registry.symbols import resolve
from compat._te.objects import is_te
from compat._utils.errors import InvalidType, Unsupported

if TYPE_CHECKING:
    from torch import Tensor

_QUANT_PARAMS = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")
_SPLIT = "transformer_engine_torch.split_quantize"
_MIN_AMAX = 1e-30  # whose scale is still a normal number, in E5M2 too
RECIPE_OPTIONS = (NO_RHT, NO_STOCHASTIC_ROUNDING)


class Quantizers(NamedTuple):
    x: Any
    weight: Any
    grad: Any


def stateless_recipe_name(recipe: object) -> str:
    """The capability that the recipe needs. Raises if the recipe needs a module's state."""
    name = None if isinstance(recipe, str | type) else recipe_name(recipe)
    if name is None:
        raise InvalidType(
            "`recipe` takes an instance of one of TE's built-in recipes, such as "
            f"compat.resolve('Float8CurrentScaling')(); got {recipe!r:.80}."
        )
    if name == "fp8":
        raise Unsupported(
            "DelayedScaling needs a history of earlier steps, which only a module keeps. "
            "Pass Float8CurrentScaling, or use TE's GroupedLinear."
        )
    if getattr(recipe, "backward_override", None):
        raise Unsupported(
            "A recipe's backward_override is followed only by TE's modules. Set it to None."
        )
    return name


def options_of(recipe: object) -> tuple[str, ...]:
    """The options that are set on the recipe and that avoid a known fault."""
    return tuple(option for option in RECIPE_OPTIONS if getattr(recipe, option, False))


def quantizers_of(recipe: Any, gpu: Gpu | None = None) -> Quantizers:
    x, weight, _ = _make_quantizers(recipe, "forward", ("input", "weight", None))
    grad, _ = _make_quantizers(recipe, "backward", ("grad_output", None))
    if recipe_name(recipe) == "fp8_current_scaling":  # which TE leaves to each module
        for quantizer, field in zip((x, weight, grad), _QUANT_PARAMS, strict=True):
            quantizer.force_pow_2_scales = getattr(recipe, field).power_2_scale
            quantizer.amax_epsilon = getattr(recipe, field).amax_epsilon
    if recipe_name(recipe) == "fp8_block_scaling" and gpu and _has_subnormal_fault(gpu):
        for quantizer in (x, weight, grad):
            quantizer.amax_epsilon = max(quantizer.amax_epsilon, _MIN_AMAX)
    return Quantizers(x, weight, grad)


def quantize_groups(
    rows: "Tensor", sizes: list[int], quantizer: Any, contiguous: bool
) -> list[Any]:
    """Quantize each group of rows on its own. With `contiguous`, MXFP8's share one buffer."""
    if contiguous and is_te(quantizer, "MXFP8Quantizer") and (split := resolve(_SPLIT, None)):
        return list(split(rows, sizes, [quantizer] * len(sizes)))
    return [quantizer.quantize(group) for group in rows.split(sizes)]


def splits_accumulator(recipe: Any, gemm: str) -> bool:
    """Whether the "fprop", "dgrad" or "wgrad" GEMM promotes its FP8 partial sums to FP32."""
    gemm_params = getattr(recipe, f"fp8_gemm_{gemm}", None)
    return gemm != "fprop" if gemm_params is None else bool(gemm_params.use_split_accumulator)


def rowwise_quantizer(format: Format, power_of_two_scales: bool = False) -> Any:
    blocks = {"block_scaling_dim": 1, "force_pow_2_scales": power_of_two_scales}
    options = blocks if format.has_fnuz_variant else {}
    element = () if format.elements_per_byte > 1 else (_e4m3(),)
    return resolve(format.te_quantizer)(*element, rowwise=True, columnwise=False, **options)


def unscaled_fp8(matrices: "list[Tensor]") -> list[Any]:
    """Wrap E4M3 qdata as TE's tensors, with a scale of one."""
    import torch

    one = torch.ones(1, dtype=torch.float32, device=matrices[0].device)
    quantizer = resolve("Float8Quantizer")(one, one.clone(), _e4m3(), columnwise=False)
    return [quantizer.create_tensor_from_data(qdata.view(torch.uint8)) for qdata in matrices]


@functools.cache
def _has_subnormal_fault(gpu: Gpu) -> bool:
    return SUBNORMAL_BLOCK_SCALES in faults_on(gpu)


def _make_quantizers(recipe: Any, mode: str, kinds: tuple[str | None, ...]) -> list[Any]:
    options = {}
    if role := resolve("QuantizerRole", None):  # on which some of a recipe's options depend
        options["roles"] = [k and role(module_type="grouped_linear", tensor_type=k) for k in kinds]
    state = resolve("RecipeState").create(recipe, mode=mode, num_quantizers=len(kinds), **options)
    return list(state.make_quantizers())


def _e4m3() -> Any:
    return resolve("transformer_engine_torch.DType").kFloat8E4M3
