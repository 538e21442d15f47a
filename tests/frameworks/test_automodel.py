"""Automodel's experts on the block, against Automodel's own forward on merged weights."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import compat
from compat._selftest.suite import error
from compat._utils.memory import dirty_memory
from tests.lora.models import as_if_trained
from tests.ranks import on_ranks

pytest.importorskip("nemo_automodel")
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.moe import experts as theirs
from nemo_automodel.components.moe import parallelizer
from nemo_automodel.components.moe.config import MoEConfig

HAS_GPU = torch.cuda.is_available()
# The kernels run on the CPU too, in Triton's interpreter, which has no BF16.
DEVICE, HALF = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float16)
WEIGHTS = ["gate_and_up_projs", "down_projs"]
HIDDEN, EXPERTS, TOKENS = 64, 4, 24
BACKEND = BackendConfig(
    attn="sdpa", linear="torch", rope_fusion=False, experts="torch", dispatcher="torch"
)


@pytest.fixture(autouse=True)
def uncompiled(quick_interpreter):
    with torch.compiler.set_stance("force_eager"):  # Automodel tunes each activation for a minute
        yield


def build(cls=theirs.GroupedExperts, dtype=HALF, backend=BACKEND, **options):
    unused = dict.fromkeys(
        ("n_shared_experts", "n_expert_groups", "n_limited_groups", "inter_dim"), 0
    )
    unused |= dict.fromkeys(("gate_bias_update_factor", "aux_loss_coeff", "route_scale"), 0.0)
    unused |= {"train_gate": False, "score_func": "softmax", "norm_topk_prob": False}
    sizes = {
        "n_routed_experts": EXPERTS,
        "n_activated_experts": 2,
        "dim": HIDDEN,
        "moe_inter_dim": 32,
    }
    module = cls(MoEConfig(**sizes, **unused, dtype=dtype, **options), backend)
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module if module.down_projs.is_meta else module.to(DEVICE)


def step(module, tokens=slice(None), dtype=HALF, experts=EXPERTS):
    """The output, and the gradients of the input and of the router's weights."""
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, TOKENS, HIDDEN, generator=generator)[:, tokens].to(DEVICE, dtype)
    weights, ids = torch.rand(TOKENS, experts, generator=generator)[tokens].to(DEVICE).topk(2)
    mask = (torch.arange(TOKENS, device=DEVICE) % 5 > 0)[tokens]
    out = module(x.requires_grad_(), mask, weights.requires_grad_(), ids)
    out.backward(grad)
    return [out, x.grad, weights.grad]


def gradients(module):
    return [p.grad for p in module.parameters() if p.requires_grad]


def assert_close(found, expected, limit=0.02):
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) < limit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"swiglu_limit": 1.0, "apply_router_weight_after_down": True},
        {"expert_activation": "quick_geglu", "expert_bias": True, "activation_limit": 2.0},
        {"expert_activation": "swigluoai"},
        {"expert_activation": "geglu"},
        {"expert_activation": "relu2"},
    ],
    ids=lambda options: options.get("expert_activation", str(len(options))),
)
def test_use_experts_gives_automodel_s_results_and_can_be_undone(options):
    module, reference = build(**options), build(**options)
    before = set(vars(module))
    with compat.use_experts(module, backend="triton") as handle:
        assert (handle.converted, handle.unfused) == (("",), {})
        assert_close(step(module) + gradients(module), step(reference) + gradients(reference))
    assert set(vars(module)) == before


@pytest.mark.parametrize("order", ["alone", "before use_experts", "after use_experts"])
def test_an_adapter_is_an_update_of_the_weights(order):
    module, reference = build(), build()
    if order == "after use_experts":
        compat.use_experts(module, backend="triton")
    compat.apply_lora(module, WEIGHTS, r=4, alpha=8)
    if order == "before use_experts":
        compat.use_experts(module, backend="triton")
    twin = copy.deepcopy(as_if_trained(module))
    for name in WEIGHTS:
        update = getattr(twin.lora_A.default, name) @ getattr(twin.lora_B.default, name)
        setattr(reference, name, reference._parameters.pop(name).detach() + 2 * update)
    assert_close(step(module) + gradients(module), step(reference) + gradients(twin))
    merged = copy.deepcopy(module)
    compat.merge_lora(merged)
    assert_close(step(merged), step(module))


def test_adapted_experts_compile_as_one_graph():
    module = build()
    compat.apply_lora(module, WEIGHTS)
    expected = step(as_if_trained(module))
    with torch.compiler.set_stance("default"):
        assert_close(step(torch.compile(module, backend="aot_eager", fullgraph=True)), expected)


class LocalDispatcher:
    """Sorts as DeepEP does on one rank. DeepEP itself needs several GPUs."""

    def token_permutation2(self, hidden_states, num_local_tokens, token_probs, token_indices):
        tokens, slots = (token_indices >= 0).nonzero(as_tuple=True)
        experts, order = token_indices[tokens, slots].sort(stable=True)
        self.tokens, self.zeros = tokens[order], torch.zeros_like(hidden_states)
        counts = experts.bincount(minlength=EXPERTS).cpu()
        return hidden_states[self.tokens], counts, token_probs[tokens, slots][order]

    def token_unpermutation(self, rows):
        return self.zeros.index_add(0, self.tokens, rows)


def test_the_experts_behind_a_dispatcher_match_the_plain_ones():
    module, plain = (
        build(cls, expert_bias=True) for cls in (theirs.GroupedExpertsDeepEP, theirs.GroupedExperts)
    )
    module.token_dispatcher = LocalDispatcher()
    assert not compat.use_experts(module, backend="triton").unfused
    assert_close(step(module) + gradients(module), step(plain) + gradients(plain))
    for experts in (module, plain):
        torch.manual_seed(0)
        compat.apply_lora(experts, WEIGHTS)
        as_if_trained(experts)
    assert_close(step(module) + gradients(module), step(plain) + gradients(plain))


def test_other_backends_stay_with_automodel_and_refuse_adapters():
    from nemo_automodel.components._peft.lora_experts import GroupedExpertsLoRA

    mxfp8 = build(backend=SimpleNamespace(experts="torch_mm_mxfp8", compile_router_weight=False))
    for module, why in ((mxfp8, "MXFP8"), (GroupedExpertsLoRA(build()), "forward of its own")):
        assert why in compat.use_experts(module).unfused[""]
        with pytest.raises(NotImplementedError, match=why):
            compat.apply_lora(torch.nn.ModuleDict({"experts": module}), "experts")


@pytest.mark.te
@pytest.mark.gpu
def test_te_s_experts_refuse_adapters_which_their_checkpoints_would_lose():
    config = build().config
    module = theirs.GroupedExpertsTE(config, BACKEND)
    assert "GroupedExpertsTE" in compat.use_experts(module).unfused[""]
    with pytest.raises(NotImplementedError, match="checkpoints would leave"):
        compat.apply_lora(module, "all-linear")


def sharded(folder, when):
    from nemo_automodel.components.checkpoint.checkpointing import Checkpointer

    torch.compiler.set_stance("force_eager")
    ranks, rank = dist.get_world_size(), dist.get_rank()
    dtype, limit = (HALF, 0.02) if HAS_GPU else (torch.float32, 1e-5)
    mesh = init_device_mesh(DEVICE, (ranks // 2, 2), mesh_dim_names=("ep_shard", "ep"))

    def adapt(module):
        torch.manual_seed(1)
        compat.apply_lora(module, WEIGHTS, r=4)

    adapt(whole := build(dtype=dtype))
    with torch.device("meta"):
        module = build(dtype=dtype)
    if when == "before":
        adapt(module)
    parallelize_module(module, mesh["ep"], parallelizer.ExpertParallel())
    if when == "after":
        adapt(module)
    fully_shard(module, mesh=mesh["ep_shard"], shard_placement_fn=parallelizer._moe_shard_placement)
    with pytest.raises(NotImplementedError, match="before sharding"):
        compat.apply_lora(module, WEIGHTS, name="late")
    Checkpointer.initialize_model_weights(module, torch.device(DEVICE), peft_init_method="xavier")

    def local(tensor):
        return tensor.chunk(2)[mesh["ep"].get_local_rank()].chunk(ranks // 2, 1)[rank // 2]

    for name, parameter in module.named_parameters():
        assert parameter.placements == module.down_projs.placements
        expected = local(whole.get_parameter(name).detach())
        if name in WEIGHTS:
            parameter.detach().to_local().copy_(expected)
        assert torch.equal(parameter.to_local(), expected)
    compat.save_adapter(as_if_trained(whole), folder / str(rank))
    compat.load_adapter(module, folder / str(rank))

    tokens = slice(rank * TOKENS // ranks, (rank + 1) * TOKENS // ranks)
    for experts in (EXPERTS, 2):  # with two, some ranks' experts get no tokens
        module.zero_grad(), whole.zero_grad()
        expected = [result[tokens] for result in step(whole, dtype=dtype, experts=experts)]
        assert_close(step(module, tokens, dtype, experts), expected, limit)
        found = [grad.to_local() * (ranks // 2) for grad in gradients(module)]  # FSDP2 averages
        assert_close(found, [local(grad) for grad in gradients(whole)], limit)
    if not HAS_GPU:  # gloo cannot gather a GPU's DTensors
        compat.save_adapter(module, folder / "gathered")
        saved = [(folder / n / "adapter_model.safetensors") for n in ("gathered", str(rank))]
        torch.testing.assert_close(*map(load_file, saved), rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "when"), [(2, "after"), (4, "before")])
def test_adapters_shard_as_their_base_does_and_match_one_process(tmp_path, ranks, when):
    on_ranks(ranks, sharded, tmp_path, when)


def test_a_model_from_the_meta_device_trains_and_peft_loads_its_export(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from nemo_automodel.components.checkpoint.checkpointing import Checkpointer
    from nemo_automodel.components.models.qwen3_moe.model import Qwen3MoeForCausalLM

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": 32, "vocab_size": 96, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.Qwen3MoeConfig(
        **sizes, **heads, num_experts=EXPERTS, num_experts_per_tok=2, dtype=torch.float32
    )
    torch.manual_seed(0)
    base = transformers.Qwen3MoeForCausalLM(config).to(DEVICE)
    with pytest.MonkeyPatch.context() as patch, torch.device("meta"):
        if not HAS_GPU:  # Automodel names the current GPU, even on the CPU
            patch.setattr(torch.cuda, "current_device", lambda: 0)
        model = Qwen3MoeForCausalLM(config, backend=BACKEND)
    compat.apply_lora(model, ["q_proj", "experts"], r=4)
    initialize = model.initialize_weights
    model.initialize_weights = lambda dtype: initialize(torch.device(DEVICE), dtype)
    with dirty_memory():
        Checkpointer.initialize_model_weights(model, torch.device(DEVICE))
    names = {"gate_up_proj": "gate_and_up_projs", "down_proj": "down_projs"}
    for key, values in base.state_dict().items():
        path, _, name = key.rpartition(".")
        target = model.get_parameter(f"{path}.{names.get(name, name)}")
        target.data.copy_(values.mT if name in names else values)

    tokens = torch.arange(32, device=DEVICE).view(2, 16)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    assert error(model(tokens).logits, base(tokens).logits) < 1e-3
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*LoRA")
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens).logits.mT, tokens + 1).backward()
            optimizer.step()
    compat.save_adapter(model, tmp_path, unfused={ours: their for their, ours in names.items()})
    logits = model(tokens).logits
    assert error(base(tokens).logits, logits) > 0.1
    assert error(peft.PeftModel.from_pretrained(base, tmp_path)(tokens).logits, logits) < 1e-3
