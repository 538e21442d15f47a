import re
import runpy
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
RECIPE = EXAMPLE.parent / "recipes/nemotron-3-nano.yaml"


def run_example(*arguments, ranks=0):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def finetune(*arguments, ranks=0):
    """What the example printed, and the share of its first loss that was left at the end."""
    done = run_example(*arguments, ranks=ranks)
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
    """A folder with a tokenizer of single bytes, for a runner with no network."""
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
@pytest.mark.parametrize("options", ["", "--precision fp8", "--precision fp8 --adapters te"])
def test_random_weights_learn_on_te(offline_model, options):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}  # SmolLM2's
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    transformers.LlamaConfig(
        **sizes, **heads, vocab_size=49152, tie_word_embeddings=True, initializer_range=1 / 24
    ).save_pretrained(offline_model)
    output = offline_model / "adapter"
    text, loss_left = finetune(
        "--model", offline_model, "--random-weights", "--output", output, *options.split()
    )
    assert "210 x te.Linear" in text
    assert loss_left < 0.7


NEMOTRON_3_NANO = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
NARROWER = {
    **dict.fromkeys(("hidden_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("head_dim", "mamba_num_heads", "mamba_head_dim", "ssm_state_size"), 8),
    **{"moe_shared_expert_intermediate_size": 32, "n_routed_experts": 8, "vocab_size": 272},
}


def nemotron(folder, *options, ranks, **changes):
    if not hasattr(transformers, "NemotronHConfig"):
        pytest.skip("this transformers lacks Nemotron-H")
    transformers.NemotronHConfig(**NEMOTRON_3_NANO | changes).save_pretrained(folder)
    own = ["--model", folder, "--random-weights", "--layers", "7", "--output", folder / "adapter"]
    return finetune(RECIPE, *own, *options, ranks=ranks)


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.xdist_group("huge")
def test_the_nemotron_recipe_at_reduced_depth(offline_model):
    text, loss_left = nemotron(offline_model, ranks=1)
    for expected in ("13 x te.Linear: rank 16", "6 x experts", "FSDP2: 7 units"):
        assert expected in text
    assert loss_left < 0.7


@pytest.mark.skipif(torch.cuda.is_available(), reason="two ranks would need two GPUs")
@pytest.mark.slow
def test_the_nemotron_recipe_on_two_ranks(offline_model):
    options = "--linear torch --precision auto --steps 4 --batch-size 2 --learning-rate 0.01"
    text, loss_left = nemotron(offline_model, *options.split(), ranks=2, **NARROWER)
    assert "FSDP2: 7 units over 2 ranks" in text
    assert loss_left < 1
    config = transformers.AutoConfig.from_pretrained(offline_model)
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert len(compat.load_adapter(model, offline_model / "adapter").layers) == 13 + 6


def test_a_recipe_s_unknown_key_is_named(tmp_path):
    (tmp_path / "recipe.yaml").write_text("rank: 4\nrnak: 8\n")
    done = run_example(tmp_path / "recipe.yaml")
    assert done.returncode == 2
    assert "unrecognized arguments: --rnak" in done.stderr


def refusal(monkeypatch, *arguments):
    """The one line that the example exits with. No folder given to it holds a model."""
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    (message,) = stopped.value.code.splitlines()
    return message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"question": "Q", "answer": null}', '"answer" is null'),
        (b'{"question": "Q", "answer": 7}', '"answer" is 7'),
        (b'{"question": "Q", "answer": " "}', '"answer" is " "'),
        (b'{"question": ["Q"], "answer": "A"}', '"question" is ["Q"]'),
        (b'{"question": "Q"}', 'no "answer"'),
        (b'["Q", "A"]', "not a JSON object"),
        (b'{"question": "Q" "answer": "A"}', "not JSON, at column 18"),
        (b'{"question": "Q", "answer": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, cause, tmp_path, monkeypatch):
    good = '\ufeff{"question": "Q\u2028", "answer": "A"}\r\n\r\n \n'  # U+2028 ends no line in JSON
    (data := tmp_path / "facts.jsonl").write_bytes(good.encode() + line)
    message = refusal(monkeypatch, "--data", data, "--model", tmp_path)
    assert message.startswith(f"{data}, line 4: {cause}.")


def test_a_missing_or_empty_file_is_named(tmp_path, monkeypatch):
    arguments = ("--data", data := tmp_path / "facts.jsonl", "--model", tmp_path)
    assert refusal(monkeypatch, *arguments).startswith(f"Cannot read {data}")
    data.write_text("\n", encoding="utf-8-sig")
    assert refusal(monkeypatch, *arguments).startswith(f"{data} is empty")


def test_a_model_with_no_chat_template_is_named(offline_model, monkeypatch):
    (offline_model / "chat_template.jinja").unlink()
    assert "has no chat template" in refusal(monkeypatch, "--model", offline_model)
