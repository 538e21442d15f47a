"""Quantized experts that transformers splits over ranks, against the same model in one process."""

import copy
import os

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import compat
from compat._backends.moe import block
from tests.hf.test_experts import assert_close, moe
from tests.hf.test_experts_lora import logits
from tests.hf.test_fsdp_quantized import assert_same_codes, held_bytes, packed, quantized, sharded
from tests.hf.test_large_models import (
    CAN_DISTRIBUTE,
    FOUR,
    TWO,
    DistributedConfig,
    assert_steps_match,
    distributed,
    distributes,
    load,
    trained,
)
from tests.lora.models import as_if_trained
from tests.published import publish
from tests.ranks import on_ranks

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would take the GPU")


def distribute(model, sizes):
    """As `from_pretrained` does, but to a model that has its weights."""
    os.environ.update(
        RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK="0"
    )
    config, _, meshes = model.prepare_distribute_model(DistributedConfig(**sizes))
    return model.maybe_distribute_model(model, config, meshes)


def assert_trains_as(model, whole, sizes):
    shards = dist.get_world_size() // sizes.get("dp_replicate_size", 1)
    assert shards * held_bytes(packed(model).values()) == held_bytes(packed(whole).values())
    for net in (model, whole):
        torch.manual_seed(0)
        compat.apply_lora(net.train(), ["experts"], r=3)
    batches, own = (
        model.config.distributed_config.dp_size,
        dist.get_rank() // sizes.get("tp_size", 1),
    )
    assert_steps_match(model, whole, batches, own, steps=2)
    assert_same_codes(model, whole)


def quantized_before_sharding(folder, layouts):
    kinds = [("nvfp4", "qwen3_moe"), ("mxfp4", "gpt_oss"), ("fp8_block", "qwen3_moe")]
    for sizes, (format, model_type) in zip(layouts, kinds * 2, strict=False):
        whole, model = quantized(format, model_type, ()), moe(model_type, num_hidden_layers=2)
        with compat.use_experts(model, quantize=format):
            assert_trains_as(distribute(model, sizes), whole, sizes)
            compat.save_checkpoint(model, folder / "file")
            compat.remove_lora(model)
        assert_close(logits(model), logits(moe(model_type, num_hidden_layers=2)))
        resumed = distribute(quantized(format, model_type, ()).to("meta"), sizes)
        compat.apply_lora(resumed.to_empty(device="cpu"), ["experts"], r=3)
        compat.load_checkpoint(resumed, folder / "file")
        assert_close(logits(resumed), logits(whole))


@pytest.mark.slow
@distributes
@on_the_cpu
@pytest.mark.parametrize(("ranks", "layouts"), [(2, TWO), (4, FOUR[:2])], ids=["two", "four"])
def test_a_model_that_is_quantized_and_then_sharded(ranks, layouts, tmp_path):
    on_ranks(ranks, quantized_before_sharding, tmp_path, layouts)


def with_bytes_read(function, *args, **options):
    before = psutil.Process().io_counters().read_chars
    result = function(*args, **options)
    return result, psutil.Process().io_counters().read_chars - before


def loads_its_share(folder, cases):
    for name, format, sizes in cases:
        path, options = folder / name, {"dtype": torch.float32}
        size = (path / "model.safetensors").stat().st_size
        with compat.install_quantizers(quantize=format):
            whole = load(path, **options)
            distributed(path, sizes, **options)  # imports are read too
            model, count = with_bytes_read(distributed, path, sizes, **options)
        assert 0.4 < count / size < 0.7

        empty = sharded(copy.deepcopy(whole).to("meta")).to_empty(device="cpu")
        _, count = with_bytes_read(compat.load_checkpoint, empty, path)
        assert 0.4 < count / size / 2 < 0.7  # it reads all once to check it, before it loads any
        assert_same_codes(empty, whole)
        assert_close(logits(empty), logits(whole))

        model.save_pretrained(saved := folder / f"{name}-saved")
        with compat.install_quantizers():
            reloaded = load(saved, **options)
        assert bool(packed(reloaded)) == (format is None)
        assert_close(logits(reloaded), logits(whole))
        assert_trains_as(model, whole, sizes)


@pytest.mark.slow
@distributes
@on_the_cpu
def test_each_rank_reads_only_its_share_of_a_checkpoint(tmp_path):
    small = {"num_hidden_layers": 1, "vocab_size": 104}  # so that the files are mostly experts
    publish("gpt-oss", tmp_path / "gpt-oss", intermediate_size=4096, **small)
    publish("fp8-block", tmp_path / "fp8-block", moe_intermediate_size=1024, **small)
    moe(moe_intermediate_size=512, **small).save_pretrained(tmp_path / "plain")
    cases = [("gpt-oss", None, TWO[1]), ("fp8-block", None, TWO[0]), ("plain", "nvfp4", TWO[3])]
    on_ranks(2, loads_its_share, tmp_path, cases)


def runs_fused():
    calls, fused = [], block.fused
    block.fused = lambda *args: calls.append(len(args[3].up.weight)) or fused(*args)
    grid = init_device_mesh("cuda", (2,))
    ids = torch.randint(100, (2, 1, 256), generator=torch.Generator().manual_seed(0)).cuda()

    def by_hand(model, **options):  # FSDP2 itself moves it to the GPU
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=grid, **options)
        return model

    def in_parallel(model):
        compat.remove_lora(model)
        distribute(model.cuda(), {"fsdp_size": 2, "ep_size": 2})
        compat.apply_lora(model, ["experts"], r=16, dtype=torch.float32)
        for name, shard in trained(model):
            own = whole.get_parameter(name).detach().chunk(2)[dist.get_rank()]
            shard.detach().to_local().copy_(own)
        return model

    for format, model_type, shard, experts in [
        ("mxfp4", "gpt_oss", by_hand, 4),
        *[("nvfp4", "qwen3_moe", in_parallel, 2)] * CAN_DISTRIBUTE,
        ("nvfp4", "qwen3_moe", lambda m: by_hand(m, offload_policy=CPUOffloadPolicy()), 4),
    ]:
        model = quantized(format, model_type, (), num_hidden_layers=1).bfloat16()
        compat.apply_lora(model, ["experts"], r=16, dtype=torch.float32)
        whole = copy.deepcopy(as_if_trained(model)).cuda()
        losses = [whole(row, labels=row).loss for row in ids]
        (sum(losses) / 2).backward()
        model, own = shard(model), ids[dist.get_rank()]
        assert 2 * held_bytes(packed(model).values()) == held_bytes(packed(whole).values())
        for _ in range(2):  # the second step refills what the first has freed
            calls.clear()
            model.zero_grad()
            (loss := model(own, labels=own).loss).backward()
            assert calls == [experts]
            torch.testing.assert_close(loss, losses[dist.get_rank()], rtol=2e-3, atol=0)
            for name, parameter in trained(model):
                expected = whole.get_parameter(name).grad.chunk(2)[dist.get_rank()]
                error = parameter.grad.to_local().cuda() - expected
                assert error.norm() < 0.05 * expected.norm(), (format, name)


@pytest.mark.gpu
def test_fsdp2_and_expert_parallelism_on_the_kernels():
    on_ranks(2, runs_fused)
