"""Exports, loaded on the CPU by vLLM's and SGLang's own models and LoRA managers.

The reference is PEFT's merge into a model of zeros, saved as a checkpoint. The server loads that as
its base model, so each of its weights must equal the update in its LoRA buffers, whatever its names
and layouts. No kernel runs. Each server has a process of its own, since both patch transformers.
"""

import importlib.util
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import numpy
import pytest
import torch
import transformers

if importlib.util.find_spec("torchvision") and "+cpu" in torch.__version__:
    try:
        import torchvision  # noqa: F401
    except RuntimeError:  # a CUDA build imports once its missing operators are declared
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")

import compat
from compat._backends.lora.io.base_model import BaseModel
from compat._backends.lora.io.exporting import why_not_served
from compat._backends.lora.io.servers import SERVERS
from tests.hf.test_serving import EXPERTS, SOURCES, build, publish, save_with_peft, zero

pytestmark = [pytest.mark.slow, pytest.mark.install, pytest.mark.filterwarnings("ignore")]
MAX_RANK = 16
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def start(server, scratch):
    caches = dict.fromkeys(("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"), scratch)
    os.environ.update(OFFLINE | caches | {"VLLM_TARGET_DEVICE": "cpu"})
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=0, world_size=1)
    if server == "vllm":
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
        from vllm.model_executor.models import registry
        from vllm.platforms import current_platform

        # These only ask whether kernels could run.
        type(current_platform).check_and_update_config = lambda *_: None
        TritonExperts._supports_current_device = staticmethod(lambda: True)
        torch.accelerator.empty_cache = lambda: None
        registry._run_in_subprocess = lambda inspect: inspect()


def in_vllm(base, adapter):
    """Each weight of vLLM's model, and its update."""
    from vllm import distributed
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.model_loader import get_model

    config = VllmConfig(
        model_config=ModelConfig(
            base, skip_tokenizer_init=True, dtype="float32", enforce_eager=True, max_model_len=64
        ),
        lora_config=LoRAConfig(max_lora_rank=MAX_RANK, enable_embedding_modules=True),
    )
    with set_current_vllm_config(config):
        distributed.destroy_model_parallel()  # a MoE model has more groups
        distributed.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
        distributed.initialize_model_parallel()
        model = get_model(vllm_config=config)
        weights = matrices(model)
        worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, config)
        worker.add_adapter(LoRARequest("adapter", 1, adapter))

    def update(lora_a, lora_b):
        return torch.cat([b[0] @ a[0] for a, b in zip(lora_a, lora_b, strict=True)], -2)

    updates = {}
    for name, layer in worker._adapter_manager.modules.items():
        if hasattr(layer, "w2_lora_a_stacked"):
            experts = layer.base_layer.routed_experts
            updates[experts.w13_weight] = update(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked)
            updates[experts.w2_weight] = update(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked)
        elif name.endswith("lm_head"):
            head = model.get_submodule(name).weight
            updates[head] = update([layer.lora_a_stacked], [layer.lora_b_stacked])[0]
        elif isinstance(layer.lora_a_stacked, tuple):  # not the embedding
            updates[layer.base_layer.weight] = update(layer.lora_a_stacked, layer.lora_b_stacked)[0]
    return paired(weights, updates)


class Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def in_sglang(base, adapter):
    """Each weight of SGLang's model, and its update."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.lora.lora_registry import LoRARef
    from sglang.srt.model_loader import get_model
    from sglang.srt.server_args import ServerArgs

    args = ServerArgs(
        model_path=base,
        device="cpu",
        dtype="float32",
        lora_paths=[adapter],
        lora_strict_loading=True,
        disable_shared_experts_fusion=True,
        disable_radix_cache=True,
    )
    args.resolve_once()
    runtime_context.publish(args, role="scheduler", ranks=runtime_context.SpawnRanks(0))
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, local_rank=0, backend="gloo")
        parallel_state.initialize_model_parallel()
    config, loading = ModelConfig.from_server_args(args), LoadConfig()
    model = get_model(model_config=config, load_config=loading, device_config=DeviceConfig("cpu"))
    weights, ref = matrices(model), LoRARef("id", "adapter", adapter, pinned=False)
    with Unpinned():
        manager = LoRAManager(
            model, config.hf_config, 2, loading, torch.float32, args, lora_paths=[ref]
        )
        manager.fetch_new_loras({"id"})
    slot, scaling = manager.memory_pool.get_buffer_id("id"), manager.loras["id"].scaling

    def update(lora_a, lora_b, rows=None):
        """As in its kernels, each run of B's rows has its own A."""
        parts = lora_a[slot].split(lora_b.shape[-1], -2)
        runs = lora_b[slot].chunk(len(parts), -2) if rows is None else lora_b[slot].split(rows, -2)
        return torch.cat([b @ a for a, b in zip(parts, runs, strict=True)], -2)

    updates = {}
    for layer in (layer for layers in manager.lora_modules for layer in layers.values()):
        inner = layer.base_layer
        if hasattr(inner, "w2_weight"):  # its buffers have the scale in B
            updates[inner.w13_weight] = update(
                layer.gate_up_lora_a_weights, layer.gate_up_lora_b_weights
            )
            updates[inner.w2_weight] = update(layer.down_lora_a_weights, layer.down_lora_b_weights)
        else:
            rows = torch.tensor(layer.lora_offsets).diff().tolist()
            updates[inner.weight] = scaling * update(layer.lora_a, layer.lora_b, rows)
    if head := manager.lm_head_module:
        updates[head.weight] = scaling * update(head.lm_head_A_buffer, head.lm_head_B_buffer)
    return paired(weights, updates)


def matrices(model):
    named = ((name, weight) for name, weight in model.named_parameters() if "conv1d" not in name)
    return {name: weight for name, weight in named if name.endswith("weight") and weight.ndim > 1}


def paired(weights, updates):
    return {
        name: (weight.detach().numpy(), updates.get(weight, torch.zeros_like(weight)).numpy())
        for name, weight in weights.items()
    }


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    spawn = multiprocessing.get_context("spawn")
    pools = {
        name: ProcessPoolExecutor(1, spawn, start, (name, str(tmp_path_factory.mktemp(name))))
        for name in SERVERS
    }
    yield pools
    for pool in pools.values():
        pool.shutdown()


@pytest.fixture
def wrong_weights(server, processes, tmp_path):
    """Loads an adapter into the server, and gives the weights whose update is not PEFT's."""
    if importlib.util.find_spec(server) is None:
        pytest.skip(f"{server} is not installed")

    def load(adapter="export"):
        if adapter == "export":
            compat.export_adapter(
                tmp_path / "source", tmp_path / adapter, server=server, base=tmp_path / "merged"
            )
        run = {"vllm": in_vllm, "sglang": in_sglang}[server]
        job = processes[server].submit(run, str(tmp_path / "merged"), str(tmp_path / adapter))
        weights = job.result()
        assert any(merged.any() for merged, _ in weights.values())
        return [name for name, both in weights.items() if not numpy.allclose(*both, atol=1e-5)]

    return load


def save_on_all_layers(server, family, folder):
    model = build(family)
    base = BaseModel(model, family)
    layers, weights = (
        [name for name in names if not why_not_served(name, base, SERVERS[server])]
        for names in (base.linears, base.weights)
    )
    if family == "nemotron_h":  # PEFT refuses this layer of Mamba
        layers = [name for name in layers if not name.endswith("out_proj")]
    targets = {"target_modules": "|".join(map(re.escape, layers)), "target_parameters": weights}
    save_with_peft(model, folder, use_rslora=True, **targets)


ROWS = [(key, *row) for key, server in SERVERS.items() for row in server.families.items()]


@pytest.mark.parametrize(("server", "family"), [row[:2] for row in ROWS])
def test_every_layer_that_is_exported(server, family, wrong_weights, tmp_path):
    save_on_all_layers(server, family, tmp_path)
    assert not wrong_weights()


@pytest.mark.parametrize(("server", "family"), [row[:2] for row in ROWS if row[2]])
def test_a_family_s_refusals_are_needed(server, family, wrong_weights, tmp_path, monkeypatch):
    monkeypatch.setitem(SERVERS[server].families, family, None)
    save_on_all_layers(server, family, tmp_path)
    try:
        wrong = wrong_weights()
    except (ValueError, NotImplementedError, AssertionError, AttributeError) as error:
        wrong = f"/{server}/" in str(error.__cause__)  # the traceback in the server's process
    assert wrong


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_5_moe"])
@pytest.mark.parametrize("server", SERVERS)
def test_sources(server, family, source, wrong_weights, tmp_path):
    SOURCES[source](build(family), tmp_path)
    assert not wrong_weights()


@pytest.mark.parametrize("server", SERVERS)
def test_a_multimodal_model_that_trained_as_its_text_model(server, wrong_weights, tmp_path):
    whole, options = build("qwen3_5_moe"), {"target_parameters": EXPERTS}
    text = transformers.AutoModelForCausalLM.from_config(whole.config)
    merged = save_with_peft(text, tmp_path, target_modules=["q_proj"], **options)
    zero(whole).model.language_model.load_state_dict(merged.model.state_dict())
    publish(whole, tmp_path / "merged")
    assert not wrong_weights()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("server", SERVERS)
def test_a_tied_head(server, family, wrong_weights, tmp_path):
    save_with_peft(build(family, tie_word_embeddings=True), tmp_path, target_modules=["lm_head"])
    assert not wrong_weights()


@pytest.mark.parametrize("server", ["sglang"])
def test_sglang_misreads_an_adapter_that_is_not_exported(server, wrong_weights, tmp_path):
    save_with_peft(build("llama"), tmp_path, target_modules=["o_proj"], use_rslora=True)
    assert wrong_weights("source")
