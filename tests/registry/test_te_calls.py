"""The adapted forms of TE's functions, against torch references, on whichever TE is installed.

On the CPU, TE's own Triton kernels run in the interpreter. What needs compiled code runs only on
a GPU.
"""

import contextlib
import functools
import inspect
import sys

import pytest

import compat
from compat._registry import routes
from tests.registry.test_resolve_releases import P, since

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.te
ON_GPU = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is off")
        interpret_kernels(monkeypatch)
    return request.param


def interpret_kernels(monkeypatch):
    """TE asserts that tensors are on the GPU, allocates its own there, and times its configs."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for name in ("empty", "zeros", "full"):
        monkeypatch.setattr(torch, name, on_cpu(getattr(torch, name)))
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0])


def on_cpu(factory):
    return lambda *args, **kwargs: factory(*args, **kwargs | {"device": "cpu"})


def needs(minor, message):
    """Expects a refusal before this release."""
    if since(minor):
        return contextlib.nullcontext()
    return pytest.raises(NotImplementedError, match=message)


def assert_same_with_gradient(got, expected, leaf, **tolerances):
    torch.testing.assert_close(got, expected, **tolerances)
    # Strided, and different for each element.
    seed = torch.randn(*got.shape, 2, device=got.device, dtype=got.dtype)[..., 0]
    gradients = [torch.autograd.grad(result, leaf, seed)[0] for result in (got, expected)]
    torch.testing.assert_close(*gradients, **tolerances)


@pytest.fixture
def received(monkeypatch):
    """Binds each call to the installed function's real signature, in place of running it."""
    calls = []

    def resolve(name):
        function = compat.resolve(name)

        @functools.wraps(function)
        def bind(**kwargs):
            bound = inspect.signature(function).bind(**kwargs)
            bound.apply_defaults()
            calls.append(bound.arguments)
            return None, None

        return bind

    monkeypatch.setattr(routes, "resolve", resolve)
    return calls


@pytest.mark.parametrize(
    ("name", "differences"),
    [
        ("apply_rotary_pos_emb", {}),
        ("get_cpu_offload_context", {}),
        ("cast_master_weights_to_fp8", {}),
        ("initialize_ub", {"dtype": None}),
        ("parallel_cross_entropy", {}),
        ("moe_permute", {"num_out_tokens": -1}),
    ],
)
def test_the_frozen_signature_is_that_of_te_2_21(name, differences):
    if not compat.installed("transformer_engine", "==2.21.*"):
        pytest.skip("needs TE 2.21")
    ours, theirs = (
        inspect.signature(get(name)).parameters.values() for get in (compat.adapt, compat.resolve)
    )
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, differences.get(p.name, p.default)) for p in theirs if p.name != "_input"
    ]


# RoPE

FUSED = [False, pytest.param(True, marks=ON_GPU)]


def rope_operands(fused, *shape, interleaved=False):
    """Angles for 32 positions, in TE's layout, and a tensor whose last 8 channels pass through."""
    torch.manual_seed(0)
    device = "cuda" if fused else "cpu"
    angles = torch.rand(32, 4, device=device) * 6
    freqs = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
    return torch.randn(*shape, 16, device=device, requires_grad=True), angles, freqs[:, None, None]


def rotated(t, angles, interleaved=False):
    """RoPE as a product of complex numbers. `angles` lacks only the heads' dimension."""
    pairs = t[..., :8].unflatten(-1, (4, 2)) if interleaved else t[..., :8].unflatten(-1, (2, 4)).mT
    turned = torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles)[..., None, :]
    pairs = torch.view_as_real(turned)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), t[..., 8:]], -1)


@pytest.mark.parametrize("fused", FUSED)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_rope(layout, interleaved, fused):
    t, angles, freqs = rope_operands(fused, 6, 5, 2, interleaved=interleaved)
    angles = angles[:6, None] if layout == "sbhd" else angles[None, :5]
    with needs(3 * interleaved, "no argument 'interleaved'"):
        got = compat.adapt("apply_rotary_pos_emb")(t, freqs, layout, None, interleaved, fused)
        assert_same_with_gradient(got, rotated(t, angles, interleaved), t)


@pytest.mark.parametrize("fused", FUSED)
def test_rope_on_packed_sequences(fused):
    t, angles, freqs = rope_operands(fused, 5, 2)
    cu_seqlens = torch.tensor([0, 2, 5], dtype=torch.int32, device=t.device)
    with needs(0 if fused else 3, "Pass fused=True"):
        got = compat.adapt("apply_rotary_pos_emb")(
            t, freqs, "thd", fused=fused, cu_seqlens=cu_seqlens
        )
        assert_same_with_gradient(got, rotated(t, angles[[0, 1, 0, 1, 2]]), t)


@pytest.mark.parametrize("fused", FUSED)
def test_rope_with_context_parallelism_is_never_computed_without(fused):
    t, angles, freqs = rope_operands(fused, 4, 1, 2)
    with needs(3, "ignores cp_size"):
        got = compat.adapt("apply_rotary_pos_emb")(t, freqs, fused=fused, cp_size=2, cp_rank=0)
        assert_same_with_gradient(got, rotated(t, angles[[0, 1, 6, 7], None]), t)


@pytest.mark.parametrize("fused", FUSED)
def test_rope_with_start_positions(fused):
    t, angles, freqs = rope_operands(fused, 4, 2, 2)
    starts = torch.tensor([3, 9], dtype=torch.int32, device=t.device)
    positions = torch.arange(4, device=t.device)[:, None] + starts
    with needs(10 if fused else 3, "start_positions"):
        got = compat.adapt("apply_rotary_pos_emb")(t, freqs, start_positions=starts, fused=fused)
        assert_same_with_gradient(got, rotated(t, angles[positions]), t)


def test_start_positions_are_refused_where_the_fused_backward_drops_them(received):
    if not since(3):
        pytest.skip("has no start_positions")
    backward = inspect.getsource(compat.resolve("FusedRoPEFunc").backward)
    rope, (t, _, freqs) = compat.adapt("apply_rotary_pos_emb"), rope_operands(False, 4, 1, 2)
    assert ("start_positions" in backward) == since(10)
    with needs(10, "Pass fused=False"):
        rope(t, freqs, start_positions=[3], fused=True)
    with needs(10, "cannot combine"):
        rope(t, freqs, start_positions=[3], cp_size=2)
    rope(t.detach(), freqs, start_positions=[4], fused=True)
    assert (received[-1]["start_positions"], received[-1]["fused"]) == ([4], True)


@pytest.mark.slow
def test_rope_compiles_whole():
    t, angles, freqs = rope_operands(False, 4, 1, 2)
    rope = torch.compile(compat.adapt("apply_rotary_pos_emb"), fullgraph=True, backend="eager")
    assert_same_with_gradient(rope(t, freqs), rotated(t, angles[:4, None]), t)


# Cross entropy


@pytest.fixture
def cross_entropy():
    if not since(2):
        with pytest.raises(compat.Unavailable, match=r"It is in 2\.2\.0"):
            compat.adapt("parallel_cross_entropy")
        pytest.skip("came in TE 2.2")
    return compat.adapt("parallel_cross_entropy")


def logits_and_target(device, ignore_idx=-100):
    """Both are shifted, as for next-token prediction, and so are not contiguous."""
    leaf = torch.randn(2, 4, 24, device=device, requires_grad=True)
    target = torch.tensor([[0, 5, ignore_idx, 23], [0, 1, 14, ignore_idx]], device=device)
    return leaf, leaf[:, :-1], target[:, 1:]


def torch_loss(logits, target, **options):
    return torch.nn.functional.cross_entropy(logits.float().mT, target, **options)


@pytest.mark.parametrize("reduce_loss", [False, True])
@pytest.mark.parametrize(("smoothing", "ignore_idx"), [(0.0, -100), (0.1, 7)])
def test_cross_entropy(cross_entropy, device, smoothing, ignore_idx, reduce_loss):
    leaf, logits, target = logits_and_target(device, ignore_idx)
    expected = torch_loss(
        logits,
        target,
        label_smoothing=smoothing,
        ignore_index=ignore_idx,
        reduction="mean" if reduce_loss else "none",
    )
    got = cross_entropy(logits, target, smoothing, reduce_loss, None, ignore_idx, True)
    assert_same_with_gradient(got, expected.view(1) if reduce_loss else expected, leaf)


@pytest.mark.parametrize("overwrite_input", [False, True])
def test_cross_entropy_keeps_its_input_unless_told(cross_entropy, device, overwrite_input):
    leaf, shifted, target = logits_and_target(device)
    logits = shifted.contiguous()
    cross_entropy(logits, target, overwrite_input=overwrite_input).sum().backward()
    (expected,) = torch.autograd.grad(torch_loss(shifted, target, reduction="sum"), leaf)
    torch.testing.assert_close(leaf.grad, expected)
    assert overwrite_input or torch.equal(logits, shifted)


def test_overwriting_logits_that_autograd_needs_is_an_error(cross_entropy, device):
    _, logits, target = logits_and_target(device)
    loss = cross_entropy(logits.contiguous().tanh(), target, overwrite_input=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.sum().backward()


def test_cross_entropy_with_every_token_ignored_is_zero(cross_entropy, device):
    leaf, logits, target = logits_and_target(device)
    loss = cross_entropy(logits, torch.full_like(target, -100), reduce_loss=True)
    loss.backward()
    assert (loss.tolist(), leaf.grad.abs().max().item()) == ([0.0], 0.0)


def test_cross_entropy_with_argmax_or_too_few_targets(cross_entropy, device):
    _, logits, target = logits_and_target(device)
    with needs(21, "no argument 'return_argmax'"):
        assert torch.equal(cross_entropy(logits, target, return_argmax=True)[1], logits.argmax(-1))
    with pytest.raises(ValueError, match="one target"):
        cross_entropy(logits, target[:1])


def sharded_cross_entropy():
    interpret_kernels(pytest.MonkeyPatch())
    torch.manual_seed(0)
    leaf, logits, target = logits_and_target("cpu")
    rank, group = torch.distributed.get_rank(), torch.distributed.group.WORLD
    for smoothing in (0.0, 0.1):
        with needs(19 if smoothing else 0, "one rank's vocabulary"):
            shard = logits.chunk(2, -1)[rank]
            got = compat.adapt("parallel_cross_entropy")(shard, target, smoothing, True, group)
            expected = torch_loss(logits, target, label_smoothing=smoothing).view(1)
            torch.testing.assert_close(got, expected)
            gradients = (torch.autograd.grad(loss, leaf)[0] for loss in (got, expected))
            torch.testing.assert_close(*(gradient.chunk(2, -1)[rank] for gradient in gradients))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_cross_entropy_over_a_sharded_vocabulary(cross_entropy):
    from tests.ranks import on_two_ranks  # which needs torch

    on_two_ranks(sharded_cross_entropy)


# Permutation


@pytest.mark.parametrize("count", [(), (0,), (5,)])
def test_permute_by_a_mask(device, count):
    tokens = torch.randn(4, 8, device=device, requires_grad=True)
    mask = torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 0], [1, 1, 0]], device=device).int()
    permuted, row_id_map = compat.adapt("moe_permute")(tokens, mask, *count)
    restored = compat.resolve("moe_unpermute")(permuted, row_id_map, restore_shape=tokens.shape)
    torch.testing.assert_close(restored, tokens * mask.sum(1, keepdim=True))
    assert_same_with_gradient(permuted, tokens[mask.T.nonzero()[:, 1]], tokens)


@pytest.mark.parametrize("rows", [0, 4])
def test_permute_with_no_token_routed(device, rows):
    tokens, mask = torch.randn(rows, 8, device=device), torch.zeros(rows, 3, device=device).int()
    assert compat.adapt("moe_permute")(tokens, mask)[0].shape == (0, 8)


def test_permute_by_index_is_told_to_drop_nothing(received):
    compat.adapt("moe_permute")(torch.ones(4, 8), torch.zeros(4, 2).int(), map_type="index")
    assert (received[0]["num_out_tokens"], received[0]["map_type"]) == (8, "index")


@ON_GPU
def test_permute_by_index():
    tokens = torch.randn(16, 64, device="cuda", requires_grad=True)
    topk_ids = torch.rand(16, 4, device="cuda").topk(2).indices.int()
    permuted, _ = compat.adapt("moe_permute")(tokens, topk_ids, map_type="index")
    order = topk_ids.flatten().argsort(stable=True)
    assert_same_with_gradient(permuted, tokens[order // 2], tokens)


# CPU offloading


@pytest.mark.parametrize("manual", [False, True])
def test_disabled_offloading_does_nothing_whatever_else_is_asked(manual):
    context, synchronize, *controller = compat.adapt("get_cpu_offload_context")(
        False, 2, 4, False, False, True, manual, True
    )
    with context:
        tensor = torch.ones(1)
    assert synchronize(tensor) is tensor
    assert controller == [None] * manual


@pytest.mark.parametrize(
    ("option", "first", "last"),
    [
        ("offload_activations", 0, 99),
        ("offload_weights", 0, 2),
        ("double_buffering", 5, 9),
        ("manual_synchronization", 10, 99),
        ("retain_pinned_cpu_buffers", 10, 99),
    ],
)
def test_an_offloading_option_arrives_where_it_has_an_effect(received, option, first, last):
    offload = functools.partial(compat.adapt("get_cpu_offload_context"), True, 2, 4)
    if since(first) and not since(last + 1):
        offload(**{option: True})
        assert {key for key, value in received[0].items() if value is True} == {
            *("enabled", "offload_activations", option)
        }
    else:
        with pytest.raises(NotImplementedError, match=option):
            offload(**{option: True})


def test_the_first_offloading_path_of_a_later_release(received, monkeypatch):
    if not since(10):
        pytest.skip("has one path")
    monkeypatch.setattr(sys.modules[f"{P}.cpu_offload"], "NVTE_CPU_OFFLOAD_V1", True)
    compat.adapt("get_cpu_offload_context")(True, 2, 4, double_buffering=True)
    assert received[0]["double_buffering"]
    with pytest.raises(NotImplementedError, match="'manual_synchronization' under NVTE_CPU"):
        compat.adapt("get_cpu_offload_context")(True, 2, 4, manual_synchronization=True)


@ON_GPU
def test_offloaded_layers_have_torchs_gradient():
    layers = [compat.resolve("Linear")(512, 512, bias=False) for _ in range(4)]
    context, synchronize = compat.adapt("get_cpu_offload_context")(True, 2, 4)
    got = expected = torch.randn(1024, 512, device="cuda", requires_grad=True)
    for layer in layers:
        with context:
            got = layer(got)
        got, expected = synchronize(got), expected @ layer.weight.T
    ours, theirs = (torch.autograd.grad(y.sum(), layers[0].weight)[0] for y in (got, expected))
    assert (ours - theirs).norm() <= 0.01 * theirs.norm()  # TE multiplies in TF32


# Userbuffers, which need several GPUs to run


@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, "none"), ({"use_fp8": True}, "fp8"), ({"quantization_modes": ["fp8"]}, "fp8")],
)
def test_a_buffer_mode_arrives_in_the_releases_own_terms(received, options, mode):
    config = {"qkv_fprop": {"num_sm": 2}}
    compat.adapt("initialize_ub")([8, 16], 2, ub_cfgs=[config], **options)
    (got,) = received
    assert (got["shape"], got["tp_size"], got["dtype"]) == ([8, 16], 2, torch.bfloat16)
    if since(8):
        modes = compat.resolve("UserBufferQuantizationMode")
        assert (got["quantization_modes"], got["ub_cfgs"]) == ([modes[mode.upper()]], [config])
    else:
        assert (got["use_fp8"], got["ub_cfgs"]) == (mode == "fp8", config)


def test_buffer_options_that_only_some_releases_have(received):
    initialize = functools.partial(compat.adapt("initialize_ub"), [8, 16], 2)
    with needs(8, "one quantization mode"):
        initialize(quantization_modes=["fp8", "none"], dtype=torch.float16)
        initialize(quantization_modes=received[0]["quantization_modes"], dtype=torch.float16)
        assert (received[1], received[1]["dtype"]) == (received[0], torch.float16)
    with needs(17, "no argument 'with_cublasmp'"):
        initialize(with_cublasmp=True)
        assert received[-1]["with_cublasmp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization_modes": "fp8"}, "a list of 'fp8' and 'none'"),
        ({"quantization_modes": ["none"], "use_fp8": True}, "contradicts"),
        ({"ub_cfgs": [{}, {}]}, "one of ub_cfgs for each mode"),
    ],
)
def test_bad_buffer_options(options, message):
    with pytest.raises(ValueError, match=message):
        compat.adapt("initialize_ub")([8, 16], 2, **options)


# Master weights


@pytest.mark.parametrize(
    ("option", "value", "first"),
    [("fsdp_shard_model_weights", [None], 3), ("manual_post_all_gather_processing", True, 10)],
)
def test_an_option_for_master_weights_arrives_or_is_refused(received, option, value, first):
    if not since(2):
        pytest.skip("came in TE 2.2")
    with needs(first, f"no argument '{option}'"):
        compat.adapt("cast_master_weights_to_fp8")([], [], [], None, **{option: value})
        assert received[0][option] == value


@ON_GPU
def test_master_weights_are_cast_as_torch_casts_them(tmp_path):
    with compat.adapt("quantized_model_init")(recipe=compat.resolve("Float8CurrentScaling")()):
        weight = compat.resolve("Linear")(64, 64, params_dtype=torch.bfloat16).weight
    master = torch.randn(64, 64, device="cuda").bfloat16().float()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        group = torch.distributed.group.WORLD
        compat.adapt("cast_master_weights_to_fp8")([weight], [master.view(-1)], [0], group)
    finally:
        torch.distributed.destroy_process_group()
    fp8 = compat.fp8_format()
    scale = fp8.max / master.abs().max()
    expected = (master * scale).to(fp8.dtype).float() / scale
    assert (compat.dequantize(weight).float() - expected).norm() <= 0.01 * expected.norm()
