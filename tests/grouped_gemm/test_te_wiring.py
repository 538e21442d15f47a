"""Our calls through each release's real Python layer, down to the stand-in for compiled code.

This checks signatures, argument order and layouts. Only the GPU tests check behavior.
"""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch

import compat
from compat._backends.grouped_gemm import dispatch
from compat._backends.problem import Problem
from compat._environment.report import Gpu
from compat._quant.formats import FORMATS
from compat._registry.kernel_support import te_drops_split_k_tail
from compat._selftest.cases.grouped_gemm import Runner, assert_conforms, assert_sequence_conforms
from compat._te.recipes import quantizers_of, rowwise_quantizer
from tests.grouped_gemm.split_k import last_row_gradients, pose_as_faulty

pytestmark = pytest.mark.te


def blas_gemm(a, transpose_a, b, transpose_b):
    """What column-major BLAS computes, seen from row-major torch."""
    assert a.is_contiguous()
    assert b.is_contiguous()
    return torch.mm(b.T if transpose_b else b, a.T if transpose_a else a)


def listed_gemm(a, transpose_a, b, transpose_b, out, dtype, splits, bias, _, single, *rest):
    _, _, workspaces, workspace_size, accumulate, *_ = rest
    assert (splits, single, accumulate) == ([len(rows) for rows in b], False, False)
    assert workspace_size == len(workspaces[0]) > 2**20
    for a_matrix, b_matrix, bias_row, result in zip(a, b, bias, out, strict=True):
        y = blas_gemm(a_matrix, transpose_a, b_matrix, transpose_b)
        result.copy_(y + bias_row if bias_row.numel() else y)


def members(grouped):
    rows, columns = grouped.logical_shape
    if grouped.first_dims is None:
        return grouped.rowwise_data.view(grouped.num_tensors, -1, columns)
    assert grouped.first_dims.dtype == grouped.tensor_offsets.dtype == torch.int64
    assert len(grouped.rowwise_data) == rows * columns
    return [
        grouped.rowwise_data[start : start + size * columns].view(size, columns)
        for start, size in zip(grouped.tensor_offsets[:-1], grouped.first_dims, strict=True)
    ]


def native_gemm(a, transpose_a, b, transpose_b, out, *rest):
    for a_matrix, b_matrix, result in zip(members(a), members(b), members(out), strict=True):
        result.copy_(blas_gemm(a_matrix, transpose_a, b_matrix, transpose_b))


@pytest.fixture
def te_on_cpu(monkeypatch):
    extension = compat.resolve("transformer_engine_torch")
    if "IS_STAND_IN" not in vars(extension):
        pytest.skip("real TE is tested on the GPU")
    stand_ins = {
        "te_general_grouped_gemm": listed_gemm,
        "te_general_grouped_gemm_for_grouped_tensor": native_gemm,
        "get_num_cublas_streams": lambda: 4,
        "_num_cublas_streams": 4,
        "get_grouped_gemm_setup_workspace_size": lambda groups: 256,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(extension, name, function)
    hopper, empty = SimpleNamespace(major=9, minor=0, multi_processor_count=132), torch.empty
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: hopper)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: in_te()))
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k | {"device": "cpu"}))


def fp4_tensor():
    kind, base = compat.resolve("NVFP4Tensor", None), compat.resolve("QuantizedTensor")
    if not kind or "device" not in inspect.signature(base.__new__).parameters:
        pytest.skip("this release has no NVFP4 tensor on the CPU")
    fields = dict.fromkeys(("columnwise_data", "columnwise_scale_inv", "amax_columnwise"))
    if "with_gemm_swizzled_scales" in inspect.signature(kind.__new__).parameters:
        fields["with_gemm_swizzled_scales"] = False
    return kind(
        shape=(128, 128),
        dtype=torch.bfloat16,
        device="cpu",
        rowwise_data=torch.zeros(128, 64, dtype=torch.uint8),
        rowwise_scale_inv=torch.zeros(128, 8, dtype=torch.uint8),
        amax_rowwise=torch.ones(1),
        fp4_dtype=compat.resolve("transformer_engine_torch.DType").kFloat4E2M1,
        quantizer=None,
        **fields,
    )


def in_te():
    return sys._getframe(2).f_globals["__name__"].startswith("transformer_engine")


@pytest.mark.parametrize("name", ["cublaslt", "hipblaslt", "cublaslt_grouped"])
@pytest.mark.parametrize(("k", "n", "transposed"), [(16, 24, False), (16, 24, True), (7, 5, True)])
def test_fprop_dgrad_and_wgrad_reach_the_extension_correctly(
    te_on_cpu, monkeypatch, name, k, n, transposed
):
    if name == "cublaslt_grouped" and not compat.resolve("GroupedTensorStorage", None):
        pytest.skip("needs TE 2.14")
    monkeypatch.setattr(dispatch.BACKENDS[name], "obstacles", lambda problem: [])
    run = Runner(name, "cpu", torch.float32)
    assert_conforms(run, *run.operands([0, 13, 0, 51], k, n, unused=3, transposed=transposed))


@pytest.mark.parametrize(("k", "n", "transposed"), [(16, 24, False), (16, 24, True), (7, 5, True)])
def test_a_sequence_reaches_the_extension_correctly(te_on_cpu, monkeypatch, k, n, transposed):
    monkeypatch.setattr(dispatch.BACKENDS["cublaslt"], "obstacles", lambda problem: [])
    run = Runner("cublaslt", "cpu", torch.float32)
    x, weight, offs, bias = run.operands([0, 13, 0, 51], k, n, unused=3, transposed=transposed)
    assert_sequence_conforms(run, x, run.sequence(weight), offs, bias)


@pytest.mark.parametrize("name", ["cublaslt", "cublaslt_grouped"])
def test_no_token_is_lost_to_a_faulty_split_k(te_on_cpu, monkeypatch, name):
    if name == "cublaslt_grouped" and not compat.resolve("GroupedTensorStorage", None):
        pytest.skip("needs TE 2.14")
    monkeypatch.setattr(dispatch.BACKENDS[name], "obstacles", lambda problem: [])
    pose_as_faulty(monkeypatch)
    run = Runner(name, "cpu", torch.float32)
    assert last_row_gradients(run, [5, 8193, 513], 8, 4).eq(1).all()
    assert_conforms(run, *run.operands([0, 1025, 13, 0, 513], unused=3))


def test_tes_own_cublas_decides_whether_its_sums_are_cut(te_on_cpu, monkeypatch):
    extension, answers = compat.resolve("transformer_engine_torch"), []
    for number in (120602, 130100, 130800):
        monkeypatch.setattr(extension, "get_cublasLt_version", lambda number=number: number)
        answers.append(te_drops_split_k_tail.__wrapped__(Gpu("H100", "sm_90", "cuda")))
    assert answers == [False, True, False]


@pytest.mark.parametrize(("name", "calls"), [("cublaslt", [256, 512]), ("hipblaslt", [[256, 512]])])
def test_amds_mxfp8_groups_are_quantized_into_one_buffer(te_on_cpu, monkeypatch, name, calls):
    def split_quantize(tensor, sections, quantizers):
        assert (len(tensor), len(quantizers)) == (sum(sections), len(sections))
        return [sections]

    monkeypatch.setattr(
        compat.resolve("transformer_engine_torch"), "split_quantize", split_quantize
    )
    quantizer = rowwise_quantizer(FORMATS["mxfp8"])
    monkeypatch.setattr(type(quantizer), "quantize", lambda _, rows: len(rows))
    backend = dispatch.BACKENDS[name]
    assert backend.quantize_groups(torch.ones(768, 256), [256, 512], quantizer) == calls


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_block_scales_stay_normal_where_te_mishandles_others(te_on_cpu, arch):
    if not compat.resolve("Float8BlockScaling", None):
        pytest.skip("needs TE 2.3")
    recipe, release = compat.resolve("Float8BlockScaling")(), compat.probe().te.version.release
    is_faulty = arch == "sm_100" and (2, 9) <= release < (2, 12)
    for quantizer in quantizers_of(recipe, Gpu("", arch, "cuda")):
        least_scale = quantizer.amax_epsilon / torch.finfo(torch.float8_e5m2).max
        assert least_scale > 2 * torch.finfo(torch.float32).tiny if is_faulty else not least_scale


@pytest.mark.parametrize(("name", "entry"), [("cublaslt", "grouped"), ("hipblaslt", "single")])
@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_fp4_avoids_amds_grouped_call(te_on_cpu, monkeypatch, name, entry, layout):
    calls = []

    def single(a, transpose_a, b, transpose_b, out, *rest, **options):
        calls.append(("single", id(a), transpose_a, id(b), transpose_b, id(out)))
        return out, None, None, None

    def grouped(a, transpose_a, b, transpose_b, out, *rest):
        for operands in zip(a, b, out, strict=True):
            id_a, id_b, id_out = map(id, operands)
            calls.append(("grouped", id_a, transpose_a, id_b, transpose_b, id_out))

    extension = compat.resolve("transformer_engine_torch")
    monkeypatch.setattr(extension, "generic_gemm", single)
    monkeypatch.setattr(extension, "te_general_grouped_gemm", grouped)
    a, b = ([fp4_tensor(), fp4_tensor()] for _ in range(2))
    results = torch.empty(2, 128, 128, dtype=torch.bfloat16).unbind()
    dispatch.BACKENDS[name].te_gemm(a, b, results, [128, 128], layout, True)
    assert calls == [
        (entry, id(a_matrix), layout[0] == "T", id(b_matrix), layout[1] == "T", id(result))
        for a_matrix, b_matrix, result in zip(a, b, results, strict=True)
    ]


def test_only_the_builds_own_vendor_is_served():
    def runs(backend, gpu):
        return dispatch.explain(Problem(gpu, torch.bfloat16, 64, 2, 64, 64), backend).backend

    on_nvidia = runs("cublaslt", Gpu("H100", "sm_90", "cuda"))
    on_amd = runs("hipblaslt", Gpu("MI355X", "gfx950", "rocm"))
    expected = {"cuda": ("cublaslt", None), "rocm": (None, "hipblaslt")}
    assert (on_nvidia, on_amd) == expected[compat.probe().te.vendor]
