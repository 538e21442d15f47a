"""What only a GPU shows: accuracy on real modules, syncs, compiles, graphs and large sizes."""

import copy

import pytest
import torch
import triton

import compat
from compat._selftest.cases.expert_block import Case, Runner, with_gradients
from compat._selftest.cases.experts import SORTED_WITH_ALL, WEIGHT_FORMS
from compat._selftest.suite import error
from tests.lora.models import as_if_trained

transformers = pytest.importorskip("transformers", minversion="5.13")
from tests.hf import zoo  # noqa: E402

pytestmark = pytest.mark.gpu
LORA = {"up_rank": 16, "down_rank": 16}
# The models' own hidden size, experts' size and top-k.
FAMILIES = {
    "qwen3_moe": (2048, 768, 8),
    "mixtral": (4096, 14336, 2),
    "gpt_oss": (2880, 2880, 4),
    "granitemoe": (1024, 512, 8),
    "nemotron_h": (2688, 1856, 6),
}


def real_experts(family):
    hidden, inner, top_k = FAMILIES[family]
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), inner)
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), top_k + 1)
    known = vars(transformers.CONFIG_MAPPING[family]())
    fields = {key: value for key, value in (sizes | counts).items() if key in known}
    with torch.device("meta"):
        config = transformers.CONFIG_MAPPING[family](hidden_size=hidden, **fields)
        model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    module = next(module for module in model.modules() if hasattr(module, "is_transposed"))
    for parameter in module.to_empty(device="cuda").bfloat16().parameters():
        torch.nn.init.normal_(parameter, std=0.05)  # so that gpt-oss's clamps take part
    return module


@pytest.mark.parametrize("family", FAMILIES)
def test_as_close_to_float64_as_transformers_eager_path(family):
    torch.manual_seed(0)
    eager, (hidden, _, top_k) = real_experts(family), FAMILIES[family]
    x = torch.randn(600, hidden, device="cuda").bfloat16()
    weights, topk_ids = torch.randn(600, top_k + 1, device="cuda").softmax(1).bfloat16().topk(top_k)

    def results(module, dtype):
        inputs = {"x": x.to(dtype).detach(), "topk_weights": weights.to(dtype).detach()}
        out = module(
            inputs["x"].requires_grad_(), topk_ids, inputs["topk_weights"].requires_grad_()
        )
        return with_gradients(out, inputs | dict(module.named_parameters()))

    exact = results(copy.deepcopy(eager).double(), torch.float64)
    theirs = {name: error(value, exact[name]) for name, value in results(eager, x.dtype).items()}
    assert not compat.use_experts(eager).unfused
    ours = {name: error(value, exact[name]) for name, value in results(eager, x.dtype).items()}
    print(family, {name: f"{ours[name]:.4f} / {theirs[name]:.4f}" for name in ours})
    assert all(ours[name] <= 1.02 * theirs[name] for name in ours)


def test_float16():
    Runner("auto", "cuda", torch.float16).check(Case(**LORA, has_bias=True))


def step(case):
    tensors, topk_ids = case.tensors("cuda", torch.bfloat16), case.topk_ids("cuda")
    return lambda: torch.autograd.grad(
        case.block(tensors, topk_ids, "auto").sum(), [*tensors.values()]
    )


def test_no_sync_and_no_compile_for_a_new_number_of_tokens(monkeypatch):
    step(Case(**LORA, has_bias=True))()
    steps = [step(Case(**LORA, has_bias=True, tokens=count)) for count in (1, 16, 33, 4096)]
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: pytest.fail(k["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for run_step in steps:
            assert len(run_step()) == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_a_cuda_graph_follows(case, routing, others):
    tensors = case.tensors("cuda", torch.bfloat16)

    def run():
        out = case.block(tensors, routing, "auto")
        return out.detach(), torch.autograd.grad(out.square().sum(), [*tensors.values()])

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    for other in others:
        routing.copy_(other)
        graph.replay()
        torch.testing.assert_close(replayed, run(), rtol=0, atol=0)


def test_a_cuda_graph_follows_new_routing():
    case = Case(**LORA)
    assert_a_cuda_graph_follows(case, case.topk_ids("cuda"), [case.topk_ids("cuda")])


@pytest.mark.parametrize(
    "case",
    [SORTED_WITH_ALL, WEIGHT_FORMS["a pair of [E,N,K]"], WEIGHT_FORMS["matrices of [N,K]"]],
    ids=["stacked", "pair", "sequence"],
)
def test_a_cuda_graph_follows_new_counts(case):
    others = torch.tensor([case.counts[::-1], (0, 130, 7, 0)])
    assert_a_cuda_graph_follows(case, case.routing("cuda"), others)


@pytest.mark.xdist_group("huge")
def test_more_than_2_to_the_31_elements():
    case = Case(tokens=2**17 + 64, top_k=2, experts=2, hidden=64, inner=4096, **LORA)
    tensors, topk_ids = case.tensors("cuda", torch.bfloat16), case.topk_ids("cuda")
    x = tensors["x"]
    out = case.block(tensors, topk_ids, "auto")
    (grad,) = torch.autograd.grad(out[-64:].sum(), x)
    last = tensors | {name: tensors[name][-64:] for name in ("x", "topk_weights")}
    expected = case.block(last, topk_ids[-64:], "auto")
    assert torch.equal(out[-64:], expected)
    assert torch.equal(grad, torch.autograd.grad(expected.sum(), x)[0])


def moe(family="qwen3_moe"):
    return zoo.small_model(family, attention="sdpa", num_hidden_layers=2).to("cuda", torch.bfloat16)


def gradients(model):
    input_ids = zoo.tokens()["input_ids"].cuda()
    model.zero_grad()
    model(input_ids, labels=input_ids, use_cache=False).loss.backward()
    grads = (param.grad for param in model.parameters() if param.requires_grad)
    return torch.cat([getattr(grad, "to_local", grad.detach)().flatten() for grad in grads])


@pytest.mark.parametrize("how", ["recompute", "compile", "fsdp"])
@pytest.mark.parametrize("is_adapted", [False, True], ids=["full", "lora"])
def test_a_model_trains_the_same_under(how, is_adapted, tmp_path):
    model = moe().train()
    assert not compat.use_experts(model).unfused
    if is_adapted:
        compat.apply_lora(model, ["experts"], r=16)
        as_if_trained(model)
    expected = gradients(model)
    if how == "compile":
        for layer in model.model.layers:
            layer.mlp.experts.compile(fullgraph=True)
    elif how == "recompute":
        compat.enable_recompute(model)
    else:
        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/s", rank=0, world_size=1)
        compat.apply_fsdp(model)
    try:
        assert torch.equal(gradients(model), expected)
    finally:
        if how == "fsdp":
            torch.distributed.destroy_process_group()


def test_generation():
    model, inputs = moe(), {key: value.cuda() for key, value in zoo.tokens().items()}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    compat.use_experts(model)
    generated = model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, **options)
    expected = copy.deepcopy(model).float()(generated.sequences[:1, :-1]).logits[0, -4:]
    assert error(torch.stack(generated.logits)[:, 0], expected.double()) < 0.03
