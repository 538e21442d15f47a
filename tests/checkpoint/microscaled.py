"""Real TE tensors of the formats that only Blackwell computes in, and their values.

TE allocates and pads each tensor. NVFP4's qdata comes from TE's reference quantizer, and the
swizzling of scales from torch's `to_blocked`.
"""

import ast
import inspect
from pathlib import Path

import torch

import compat

SHAPE = (160, 96)  # so that the scales are padded both ways
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def te_dtype(name):
    return getattr(compat.resolve("transformer_engine_torch.DType"), name)


def random_values(seed):
    """Every 32 columns have a magnitude of their own, and so does every row."""
    torch.manual_seed(seed)
    magnitudes = 2 ** (4 * torch.rand(SHAPE[0], SHAPE[1] // 32)).repeat_interleave(32, 1)
    return (torch.randn(SHAPE) * magnitudes).to("cuda", torch.bfloat16)


def empty(quantizer):
    return quantizer.make_empty(SHAPE, dtype=torch.bfloat16, device="cuda")


def put(padded, values):
    padded.zero_()[: len(values), : values.shape[1]] = values.view(torch.uint8)


def by_mx_rule(values):
    blocks = values.float().unflatten(1, (-1, 32))
    scales = 2 ** (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil()
    qdata = (blocks / scales).to(torch.float8_e4m3fn)
    exact = (qdata.float() * scales).flatten(1)
    return qdata.flatten(1), scales[..., 0].to(torch.float8_e8m0fnu), exact


def mxfp8(seed):
    values = random_values(seed)
    tensor = empty(compat.resolve("MXFP8Quantizer")(te_dtype("kFloat8E4M3")))
    (qdata, scales, by_rows), columns = by_mx_rule(values), by_mx_rule(values.T.contiguous())
    put(tensor._rowwise_data, qdata)
    put(tensor._rowwise_scale_inv, scales)
    put(tensor._columnwise_data, columns[0].T)
    put(tensor._columnwise_scale_inv, columns[1].T)
    return tensor, by_rows, columns[2].T


def nvfp4(seed):
    values, reference = random_values(seed), compat.resolve("NVFP4QuantizerRef")
    made = reference(compat.resolve("Fp4Formats").E2M1).quantize(values)
    tensor, exact = empty(compat.resolve("NVFP4Quantizer")()), []
    for usage, qdata, scales, amax in (
        ("rowwise", made.data, made.scale, made.global_amax_row),
        ("columnwise", made.data_t, made.scale_t, made.global_amax_col),
    ):
        put(getattr(tensor, f"_{usage}_data"), qdata)
        put(getattr(tensor, f"_{usage}_scale_inv"), scales)
        getattr(tensor, f"_amax_{usage}").copy_(amax)
        halves = torch.stack([qdata & 15, qdata >> 4], 2).flatten(1).long()
        factors = scales.view(torch.float8_e4m3fn).float() * amax * (1 / (6 * 448))
        exact.append(E2M1.to("cuda")[halves] * factors.repeat_interleave(16, 1))
    for decoded in (exact[0], exact[1].T):  # or this reading of the reference's qdata is wrong
        assert (decoded - values).norm() < 0.12 * values.float().norm()
    return tensor, exact[0], exact[1].T


def to_blocked(scales):
    """torch's, without importing its module, which freezes torch's global settings."""
    source = Path(torch.__file__).parent / "testing" / "_internal" / "common_quantized.py"
    tree, found = ast.parse(source.read_text()), {"torch": torch}
    tree.body = [
        node for node in tree.body if getattr(node, "name", "") in ("ceil_div", "to_blocked")
    ]
    exec(compile(tree, source, "exec"), found)
    return found["to_blocked"](scales)


def swizzle(tensor):
    rows, columns = tensor._rowwise_scale_inv, tensor._columnwise_scale_inv
    is_upright = "MXFP8" in type(tensor).__name__
    rows.copy_(to_blocked(rows.clone()).view(rows.shape))
    columns.copy_(to_blocked((columns.T if is_upright else columns).clone()).view(columns.shape))
    tensor._with_gemm_swizzled_scales = True


def pickles_swizzling(tensor):
    return "swizzled" in inspect.getsource(type(tensor).__reduce_ex__)


def every_form(seed=0):
    """By name, a tensor and its values."""
    forms = {}
    for build in (mxfp8, nvfp4):
        tensor, by_rows, by_columns = build(seed)
        forms[build.__name__] = tensor, by_rows
        tensor, *_ = build(seed)
        if pickles_swizzling(tensor):
            swizzle(tensor)
        tensor._rowwise_data = tensor._rowwise_scale_inv = None
        forms[f"{build.__name__}_columns"] = tensor, by_columns
        if pickles_swizzling(tensor):
            swizzle(tensor := build(seed)[0])
            forms[f"{build.__name__}_swizzled"] = tensor, by_rows
    if (hybrid := compat.resolve("HybridQuantizer", None)) is not None:
        current = compat.resolve("Float8CurrentScalingQuantizer")(
            te_dtype("kFloat8E4M3"), device="cuda"
        )
        identity = compat.resolve("IdentityQuantizer")
        for name, quantizer in {
            "hybrid": hybrid(rowwise_quantizer=current, columnwise_quantizer=identity()),
            "identity": identity(),
        }.items():
            tensor = quantizer.quantize(random_values(seed))
            forms[name] = tensor, tensor.dequantize()
    return {
        k: (tensor, values.to("cpu", torch.bfloat16).contiguous())
        for k, (tensor, values) in forms.items()
    }
