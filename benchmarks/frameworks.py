"""Megatron's and Automodel's experts, with and without `use_experts`, forward and backward.

`frameworks.py` times one rank's share of four models; `crossover` looks for the sizes at which
Megatron's own GEMMs win. It needs TE and Megatron Core, and for its last table Automodel.
"""

import sys
import warnings
from statistics import geometric_mean

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from workloads import (
    Shape,
    bench,
    gpu_ms,
    print_header,
    print_machine,
    print_row,
    random,
    training_step,
)

import compat

SHAPES = {
    "qwen3-30b": Shape(128, 2048, 1536, 8, 8192),
    "qwen3-30b-ep8": Shape(16, 2048, 1536, 8, 8192),
    "qwen3-235b-ep8": Shape(16, 4096, 3072, 8, 4096),
    "deepseek-v3-ep32": Shape(8, 7168, 4096, 8, 4096),
}
FEW_AND_LARGE = {
    "deepseek-v3-ep32, 1k": Shape(8, 7168, 4096, 8, 1024),
    "deepseek-v3-ep32, 12k": Shape(8, 7168, 4096, 8, 12288),
    "deepseek-v3-ep8": Shape(32, 7168, 4096, 8, 4096),
    "qwen3-235b-ep32": Shape(4, 4096, 3072, 4, 8192),
    "gpt-oss-ep8": Shape(4, 2880, 5760, 4, 8192),
    "mixtral-ep4": Shape(2, 4096, 28672, 2, 4096),
    "mixtral": Shape(8, 4096, 28672, 2, 4096),
}


def routing(shape):
    torch.manual_seed(0)
    logits = torch.randn(shape.tokens, shape.experts, device="cuda")
    logits += 0.35 * torch.randn(shape.experts, device="cuda")
    return logits.softmax(-1).topk(shape.top_k)


def megatron_layer(shape, accumulates):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=shape.k,
        num_attention_heads=8,
        num_moe_experts=shape.experts,
        moe_ffn_hidden_size=shape.n // 2,
        moe_router_topk=shape.top_k,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        moe_token_dispatcher_type="alltoall",
        moe_router_load_balancing_type="none",
        gradient_accumulation_fusion=accumulates,
    )
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    spec = get_moe_module_spec(num_experts=shape.experts, moe_grouped_gemm=True)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    layer = spec(config=config, layer_number=1, pg_collection=groups).cuda()
    for weight in layer.experts.parameters() if accumulates else ():
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        weight.grad_added_to_main_grad = False
    return layer


def megatron_steps(shape, accumulates=False, is_whole=False):
    counts = routing(shape).indices.flatten().bincount(minlength=shape.experts).cpu()
    rows = shape.tokens * shape.top_k
    x = (random(shape.tokens, 1, shape.k) if is_whole else random(rows, shape.k)).requires_grad_()
    probs, grad = random(rows).requires_grad_(), random(*x.shape)

    def step_of(layer):
        if is_whole:
            return training_step(lambda: layer(x)[0], [x, *layer.parameters()], grad)
        inputs = [x, probs, *layer.experts.parameters()]
        return training_step(lambda: layer.experts(x, counts, probs)[0], inputs, grad)

    stock, ours = (megatron_layer(shape, accumulates) for _ in range(2))
    compat.use_experts(ours, backend=BACKEND)
    return {"theirs": step_of(stock), "ours": step_of(ours)}


def automodel_steps(shape):
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.moe.config import MoEConfig
    from nemo_automodel.components.moe.experts import GroupedExperts

    unused = ("n_shared_experts", "n_expert_groups", "n_limited_groups", "inter_dim", "train_gate")
    unused += ("gate_bias_update_factor", "aux_loss_coeff", "route_scale", "norm_topk_prob")
    config = MoEConfig(
        **dict.fromkeys(unused, 0),
        score_func="softmax",
        n_routed_experts=shape.experts,
        n_activated_experts=shape.top_k,
        dim=shape.k,
        moe_inter_dim=shape.n // 2,
    )
    weights, ids = routing(shape)
    x, grad = random(shape.tokens, shape.k).requires_grad_(), random(shape.tokens, shape.k)
    mask = torch.ones(shape.tokens, dtype=torch.bool, device="cuda")

    def step_of(module):
        with torch.no_grad():
            module.init_weights(x.device)
        inputs = [x, weights.requires_grad_(), *module.parameters()]
        return training_step(lambda: module(x, mask, weights, ids), inputs, grad)

    with torch.device("cuda"):
        stock, ours = (GroupedExperts(config, BackendConfig(experts="torch_mm")) for _ in range(2))
    compat.use_experts(ours)
    return {"theirs": step_of(stock), "ours": step_of(ours)}


def table(title, steps_of, shapes, measure):
    print_header(title, "Theirs", "Ours", "Gain")
    gains = []
    for name, shape in shapes.items():
        times = measure(steps_of(shape))
        gains.append(times["theirs"] / times["ours"])
        print_row(name, f"{times['theirs']:.2f}", f"{times['ours']:.2f}", f"{gains[-1]:.2f}x")
    print(f"\nGeometric mean: {geometric_mean(gains):.2f}x\n")


def wall(steps):
    return bench(steps, rounds=4)


def on_the_gpu(steps):
    return {name: gpu_ms(step, repeats=5) for name, step in steps.items()}


def headline():
    """Wall time comes first, since the profiler slows the host for good."""
    contenders = {
        "TEGroupedMLP": megatron_steps,
        "With main_grad": lambda shape: megatron_steps(shape, accumulates=True),
        "MoELayer": lambda shape: megatron_steps(shape, is_whole=True),
    }
    if compat.installed("nemo_automodel"):
        contenders["Automodel"] = automodel_steps
    for measure, kind in ((wall, "wall"), (on_the_gpu, "GPU")):
        for title, steps_of in contenders.items():
            table(f"{title}, {kind} ms", steps_of, SHAPES, measure)


def crossover():
    table("TEGroupedMLP, wall ms", megatron_steps, FEW_AND_LARGE, wall)
    table("With main_grad, wall ms", lambda s: megatron_steps(s, True), FEW_AND_LARGE, wall)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (command,) = sys.argv[1:] or ["headline"]
    BACKEND = "triton" if command == "crossover" else "auto"  # which would leave some to Megatron
    print_machine()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    {"headline": headline, "crossover": crossover}[command]()
    dist.destroy_process_group()
