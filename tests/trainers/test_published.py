"""Trainer and SFTTrainer on checkpoints that `install_quantizers` loads."""

import gc
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import compat

pytest.importorskip("trl")
import transformers

from tests.hf.test_experts import assert_close
from tests.hf.test_experts_lora import logits
from tests.hf.test_published_loading import assert_same_codes, load
from tests.hf.test_quantized_experts import packed
from tests.published import publish
from tests.trainers.test_trainers import TENSORS, logged, trainer_for

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHATS = Path(__file__).parents[2] / "examples/chats.jsonl"


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("Trainer", "ct-int4"), ("SFTTrainer", "gpt-oss"), ("SFTTrainer", "fp8-block")],
)
def test_peft_trains_as_on_the_expanded_model_and_resumes(kind, layout, tmp_path):
    folder = (checkpoint := publish(layout, tmp_path / "base")).folder

    def ours(name):
        with compat.install_quantizers():  # by name, TRL asks for FP32 and to dequantize
            model = str(folder) if kind == "SFTTrainer" else load(folder, dtype=torch.float32)
            return trainer_for(kind, model, tmp_path / name)

    plain = checkpoint.reference(dtype=torch.float32)
    (stock := trainer_for(kind, plain, tmp_path / "stock")).train()
    (trainer := ours("ours")).train()
    assert packed(trainer.model)
    # The library's values are rounded to BF16, and ours are not.
    torch.testing.assert_close(logged(trainer), logged(stock), rtol=5e-3, atol=0)
    assert logged(trainer)[-1] < logged(trainer)[0]
    ours("resumed").train(str(tmp_path / "ours/checkpoint-2"))
    resumed, saved = (
        load_file(tmp_path / n / "checkpoint-4" / TENSORS) for n in ("resumed", "ours")
    )
    assert_close(resumed, saved)


def test_trl_dequantizes_where_the_user_asks(tmp_path):
    folder = publish("gpt-oss", tmp_path / "base").folder
    asked = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    with compat.install_quantizers():
        trainer = trainer_for("SFTTrainer", str(folder), tmp_path, model_init_kwargs=asked)
    assert not packed(trainer.model)


@pytest.mark.parametrize("layout", ["gpt-oss", "fp8-block"])
def test_apply_lora_trains_and_resumes(layout, tmp_path):
    folder = publish(layout, tmp_path / "base").folder

    def ours(name):
        compat.apply_lora(model := load(folder), ["q_proj", "experts"], r=4, dtype=torch.float32)
        return trainer_for("Trainer", model, tmp_path / name, with_peft=False)

    (trainer := ours("ours")).train()
    assert logged(trainer)[-1] < logged(trainer)[0]
    (resumed := ours("resumed")).train(str(tmp_path / "ours/checkpoint-2"))
    assert_same_codes(resumed.model, trainer.model)
    assert torch.equal(logits(resumed.model), logits(trainer.model))


def granite_losses(format):
    gc.collect()  # the last run's model
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    chats = [json.loads(line)["messages"] for line in CHATS.read_text().splitlines()]
    texts = ["\n".join(message["content"] for message in chat) for chat in chats]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
    labels = batch.input_ids.where(batch.attention_mask.bool(), -100)
    model = load(GRANITE, format, dtype=torch.bfloat16)
    assert len(packed(model)) == (48 if format else 0)
    torch.manual_seed(0)
    compat.apply_lora(model, ["experts"], r=4, alpha=8, dtype=torch.float32)
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]), []
    for _ in range(5):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.hub
@pytest.mark.large
@pytest.mark.timeout(1800)
def test_granite_in_four_bits_follows_the_bf16_loss():
    expected, losses = granite_losses(None), granite_losses("nvfp4")
    print(f"{expected=}\n{losses=}")
    assert expected[-1] < 0.5 * expected[0]
    assert losses == pytest.approx(expected, abs=0.05 * expected[0])
