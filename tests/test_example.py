import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import compat

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = Path(__file__).parents[1] / "examples/finetune.py"


def finetune(*arguments):
    """What the example printed, and the share of its first loss that was left at the end."""
    done = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, last = re.search(r"Loss: (\S+) -> (\S+)", done.stdout).groups()
    print(done.stdout)
    return done.stdout, float(last) / float(first)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "targets"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "all-linear"),
        pytest.param(
            "ibm-granite/granite-3.1-1b-a400m-instruct", "experts", marks=pytest.mark.large
        ),
    ],
    ids=["linear", "experts"],
)
@torch.no_grad()
def test_the_real_model_learns_and_peft_agrees(model, targets, tmp_path):
    _, loss_left = finetune(
        "--model", model, "--targets", targets, "--steps", "6", "--output", tmp_path
    )
    assert loss_left < 0.7

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    ids = transformers.AutoTokenizer.from_pretrained(model)("te-compat is", return_tensors="pt")
    ours, theirs = base(), peft.PeftModel.from_pretrained(base(), tmp_path)
    untrained = ours(**ids).logits
    compat.load_adapter(ours, tmp_path)
    logits = ours(**ids).logits
    assert (logits - untrained).abs().max() > 0.5
    assert_close(theirs(**ids).logits, logits, atol=5e-4, rtol=0)
    assert_close(theirs.merge_and_unload()(**ids).logits, logits, atol=5e-4, rtol=0)
    compat.merge_lora(ours)
    assert_close(ours(**ids).logits, logits, atol=5e-4, rtol=0)


@pytest.fixture
def offline_model(tmp_path):
    """SmolLM2-135M's sizes and a tokenizer of single bytes, for a runner with no network."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    transformers.LlamaConfig(
        **sizes, **heads, vocab_size=49152, tie_word_embeddings=True, initializer_range=1 / 24
    ).save_pretrained(tmp_path)
    symbols = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({s: at for at, s in enumerate(symbols)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="</s>", chat_template="{{ messages[0].content }}"
    ).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.parametrize("options", [[], ["--fp8"], ["--fp8", "--adapters", "te"]], ids=" ".join)
def test_random_weights_learn_on_te(offline_model, options):
    output = offline_model / "adapter"
    text, loss_left = finetune(
        "--model", offline_model, "--random-weights", "--output", output, *options
    )
    assert "210 x te.Linear" in text
    assert loss_left < 0.7
