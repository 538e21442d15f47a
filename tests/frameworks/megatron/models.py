"""A small Qwen2-MoE in Megatron, at any parallel size, and Megatron's own training loop for it."""

import sys
import zlib
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.frameworks.megatron import machine
from tests.frameworks.megatron.machine import DEVICE, DTYPE, HAS_GPU

# isort: split
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)

HIDDEN, INNER, EXPERTS, VOCABULARY, LENGTH = 64, 32, 4, 128, 32
CONFIG = {
    "num_layers": 2,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "add_qkv_bias": True,
    "add_bias_linear": False,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "attention_backend": AttnBackend.unfused,
    "num_moe_experts": EXPERTS,
    "moe_ffn_hidden_size": INNER,
    "moe_router_topk": 2,
    "moe_router_dtype": "fp32",
    "moe_router_load_balancing_type": "none",
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_intermediate_size": 2 * INNER,
    "moe_shared_expert_gate": True,
    "use_cpu_initialization": not HAS_GPU,
    "params_dtype": DTYPE,
    "pipeline_dtype": DTYPE,
    "bf16": HAS_GPU,
}
_sizes = {}


def start(tp=1, ep=1, etp=1, pp=1, vpp=None):
    """Call once on each rank. Later calls change the parallel sizes."""
    if _sizes:
        parallel_state.destroy_model_parallel()
    else:
        machine.prepare_rank()
    _sizes.update(
        tensor_model_parallel_size=tp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vpp,
    )
    parallel_state.initialize_model_parallel(**_sizes)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)


def config(**options):
    return TransformerConfig(**CONFIG | _sizes | options)


def build(grouped=True, te=HAS_GPU, vp_stage=None, vocabulary=VOCABULARY, **options):
    """With the same weights at any parallel size. Grouped experts are TE's in any case."""
    is_moe = options.get("num_moe_experts", EXPERTS) is not None
    options["sequence_parallel"] = is_moe and _sizes["tensor_model_parallel_size"] > 1
    settings = config(moe_grouped_gemm=grouped, **options)
    experts = {"num_experts": settings.num_moe_experts, "moe_grouped_gemm": grouped}
    if te:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**experts)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(settings.num_moe_experts)
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]  # as TE's MoE spec
        if grouped:
            submodules(spec.submodules.mlp).experts = submodules(
                get_moe_module_spec(**experts)
            ).experts
        spec = TransformerBlockSubmodules(
            [spec] * get_num_layers_to_build(settings, vp_stage), Norm
        )
    stage = {"ignore_virtual": False, "vp_stage": vp_stage}
    with machine.building():
        model = GPTModel(
            settings,
            spec,
            vocabulary,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=parallel_state.is_pipeline_last_stage(**stage),
            position_embedding_type="rope",
            vp_stage=vp_stage,
        )
    fill(model.to(DEVICE, settings.params_dtype), lambda key: "lora" not in key)
    return model


class Norm(torch.nn.RMSNorm):
    """Megatron's own wrapper of torch's refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


def submodules(spec):
    return spec.keywords["submodules"] if hasattr(spec, "keywords") else spec.submodules


def values_of(key, shape):
    """The values of a whole tensor, by its key in Megatron's checkpoints."""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    values = torch.randn(*shape, generator=generator)
    return (1 + values / 10 if "norm" in key else values / 8).bfloat16().float()


@torch.no_grad()
def fill(model, is_wanted):
    def values(piece):
        if not isinstance(piece, dist_checkpointing.ShardedTensor):
            return None
        stacked = piece.prepend_axis_num
        index, starts = piece.global_offset[:stacked], piece.global_offset[stacked:]
        box = [slice(at, at + size) for at, size in zip(starts, piece.local_shape, strict=True)]
        return values_of(piece.key, piece.global_shape)[(*index, *box)]

    for entry in model.sharded_state_dict(metadata=metadata()).values():
        if isinstance(entry.data, torch.nn.Parameter) and is_wanted(entry.key):
            if hasattr(entry, "build"):
                pieces = dist_checkpointing.dict_utils.dict_list_map_outplace(values, entry.build())
                entry.data.copy_(entry.merge_fn(pieces))
            else:
                entry.data.copy_(values(entry))


def metadata():
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    formats = {
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
    }
    return {"dp_cp_group": group, **formats}


def batch(step):
    """Four sequences of a kind that a few steps can learn."""
    starts = torch.randint(VOCABULARY, (4, 1), generator=torch.Generator().manual_seed(step))
    return ((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(DEVICE)


def run(model, tokens, **options):
    positions = torch.arange(LENGTH, device=DEVICE).expand(len(tokens), -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    return model(tokens[:, :-1].contiguous(), positions, mask, **options)


@torch.no_grad()
def logits(model):
    return run(model.eval(), batch(0), runtime_gather_output=True).float().cpu()


class Trainer:
    """Megatron's DDP and distributed optimizer, with both overlaps and two microbatches."""

    def __init__(self, model, lr=3e-3):
        for module in model.modules():  # the config's flag needs Apex, for the output layer
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = True
        options = {"use_distributed_optimizer": True, "overlap_param_gather": True}
        ddp = DistributedDataParallelConfig(
            **options, overlap_grad_reduce=True, grad_reduce_in_fp32=True, bucket_size=2000
        )
        self.model = DistributedDataParallel(model.config, ddp, model.train())
        dtypes = {"bf16": model.config.bf16, "params_dtype": model.config.params_dtype}
        settings = OptimizerConfig(**options, **dtypes, lr=lr, clip_grad=0.1, adam_eps=1e-4)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def step(self, number):
        """The loss over all ranks, and the gradients' norm."""
        model, group = self.model, parallel_state.get_data_parallel_group()
        model.module.set_is_first_microbatch()
        model.zero_grad_buffer()
        self.optimizer.zero_grad()
        total = torch.zeros((), device=DEVICE)
        for last, tokens in enumerate(batch(number).chunk(group.size())[group.rank()].chunk(2)):
            with nullcontext() if last else model.no_sync():
                loss = run(model, tokens, labels=tokens[:, 1:].contiguous()).mean() / 2
                loss.backward()
            total += loss.detach() / group.size()
        finalize_model_grads([model])
        dist.all_reduce(total, group=group)
        self.gradients = {
            name: parameter.main_grad.clone()
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad
        }
        _, norm, _ = self.optimizer.step()
        return float(total), float(norm)

    def train(self, steps):
        return torch.tensor([self.step(number) for number in steps])

    def state(self, **options):
        model = self.model.module.sharded_state_dict(metadata=metadata())
        optimizer = self.optimizer.sharded_state_dict(model, metadata=metadata(), **options)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder, is_async=False):
        self.model.disable_forward_pre_hook()  # which gathers the parameters
        save(self.state(), folder, is_async)
        self.model.enable_forward_pre_hook()

    def load(self, folder, with_optimizer=True):
        if not HAS_GPU:  # torch's Adam has no state to load into before its first step
            self.step(0)
        state = self.state(is_loading=True)
        state = dist_checkpointing.load(
            state if with_optimizer else {"model": state["model"]}, str(folder)
        )
        self.model.load_state_dict(state["model"])
        if with_optimizer:
            self.optimizer.load_state_dict(state["optimizer"])


def save(state, folder, is_async=False):
    Path(folder).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    request = dist_checkpointing.save(state, str(folder), async_sharded_save=is_async)
    if is_async:
        # Megatron's own, or in later releases NVIDIA's resiliency extension's.
        queue = sys.modules[type(request).__module__].AsyncCallsQueue(persistent=False)
        queue.schedule_async_request(request)
        queue.maybe_finalize_async_calls(blocking=True)
        queue.close()
    dist.barrier()
