"""Real models under real FSDP2 on two ranks, against the same model unsharded."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import compat
from tests.hf import zoo
from tests.hf.test_fsdp_units import IDS, Outer
from tests.lora.models import as_if_trained
from tests.ranks import on_two_ranks

TEXT = "model.language_model"
LAYERS = [f"{TEXT}.layers.{index}" for index in range(6)]


def mesh():
    return init_device_mesh("cpu", (2,))


def multimodal(model_type):
    fields = {"image_token_index": 101} if model_type == "llava" else {}
    return zoo.small_model(model_type, auto="AutoModelForImageTextToText", **fields).train()


def batch(model, rank):
    input_ids = zoo.tokens()["input_ids"][rank, None]
    inputs = {"input_ids": input_ids, "labels": input_ids, "use_cache": False}
    if model.config.model_type == "gemma3":
        inputs["token_type_ids"] = torch.zeros_like(input_ids)
    if model.config.model_type == "llava":
        vision = model.config.vision_config
        size = vision.image_size
        inputs["pixel_values"] = torch.full((1, 3, size, size), rank + 0.5)
        image = torch.full((1, (size // vision.patch_size) ** 2), 101)
        inputs["input_ids"] = inputs["labels"] = torch.cat([image, input_ids], 1)
    return inputs


def assert_trains_as(sharded, reference):
    """Two steps, since a unit that stays gathered goes wrong only in the second."""
    for module in sharded.modules():
        if isinstance(module, FSDPModule):  # torch 2.8's gloo sums when it is asked to average
            module.set_force_sum_reduction_for_comms(True)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (sharded, reference)]
    for _ in range(2):
        losses = [reference(**batch(reference, rank)).loss for rank in range(2)]
        (sum(losses) / 2).backward()
        loss = sharded(**batch(sharded, dist.get_rank())).loss
        loss.backward()
        torch.testing.assert_close(loss, losses[dist.get_rank()])
        expected = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
        grads = {
            n: p.grad.full_tensor() for n, p in sharded.named_parameters() if p.grad is not None
        }
        assert expected
        torch.testing.assert_close(grads, expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def naive_fails_and_ours_matches(model_type, plan, added):
    reference = multimodal(model_type)
    naive, ours = copy.deepcopy(reference), copy.deepcopy(reference)
    for name in (*plan, ""):
        fully_shard(naive.get_submodule(name), mesh=mesh())
    with pytest.raises((RuntimeError, ValueError), match=r"Tensor and DTensor|is shared with"):
        naive(**batch(naive, 0))
    units = compat.fsdp_units(ours, plan, batch(ours, 0))
    assert [unit for unit in units if unit not in plan] == added
    assert compat.apply_fsdp(ours, units=plan, sample=batch(ours, 0), mesh=mesh()) == units
    assert_trains_as(ours, reference)


@pytest.mark.slow
def test_inkling():
    if hasattr(multimodal("inkling_mm_model").get_submodule(TEXT), "embed_norm"):
        plan, added = [*LAYERS, f"{TEXT}.embed_tokens", TEXT], [f"{TEXT}.embed_norm"]
    else:  # from 5.18 the norm is inside the embedding
        plan, added = [*LAYERS, TEXT], [f"{TEXT}.embed_tokens"]
    on_two_ranks(naive_fails_and_ours_matches, "inkling_mm_model", plan, added)


@pytest.mark.slow
def test_llava_with_images():
    on_two_ranks(naive_fails_and_ours_matches, "llava", [*LAYERS, TEXT], [f"{TEXT}.embed_tokens"])


@pytest.mark.slow
def test_gemma3_with_tied_weights():
    added = [[f"{TEXT}.embed_tokens", "lm_head"]]
    on_two_ranks(naive_fails_and_ours_matches, "gemma3", [*LAYERS, TEXT], added)


def default_plan(model_type, is_adapted):
    reference = zoo.small_model(model_type, tie_word_embeddings=True).train()
    if is_adapted:
        compat.apply_lora(reference, ["q_proj", "down_proj"])
        as_if_trained(reference)
    model = copy.deepcopy(reference)
    if is_adapted:
        compat.enable_recompute(model)
    units = compat.apply_fsdp(model, mesh=mesh())
    assert "model.layers.0" in units
    assert all(isinstance(model.get_submodule(name), FSDPModule) for name in (*units, ""))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_trains_as(model, reference)
    with pytest.raises(NotImplementedError, match="already"):
        compat.apply_fsdp(model, mesh=mesh())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "is_adapted"),
    [("llama", False), ("llama", True), ("zamba", False)],
    ids=["tied", "lora-and-recompute", "blocks-that-share-weights"],
)
def test_the_default_plan(model_type, is_adapted):
    on_two_ranks(default_plan, model_type, is_adapted)


def other_models():
    with torch.device("meta"):
        empty = zoo.small_model("qwen3_moe")
    assert compat.apply_fsdp(empty, mesh=mesh()) == [f"model.layers.{i}" for i in range(6)]
    assert compat.apply_fsdp(Outer(), mesh=mesh()) == ["text.layers.0", "text.layers.1"]
    read = Outer(lambda text, ids: text.embed(ids) @ text.layers[0].weight)
    assert compat.apply_fsdp(read, sample=IDS, mesh=mesh()) == ["text.layers.1"]
    read(IDS).sum().backward()
    config = peft.AdaLoraConfig(total_step=10, target_modules=["q_proj"], task_type="CAUSAL_LM")
    read_by_its_loss = peft.get_peft_model(zoo.small_model("llama"), config)
    compat.apply_fsdp(read_by_its_loss, mesh=mesh())
    read_by_its_loss(**batch(read_by_its_loss, 0)).loss.backward()
    broken = zoo.small_model("llama")
    broken.model.norm.forward = lambda _: 1 / 0
    with pytest.warns(UserWarning, match="unchecked"):
        compat.apply_fsdp(broken, mesh=mesh())


def test_the_default_plan_on_meta_and_without_transformers():
    on_two_ranks(other_models)
