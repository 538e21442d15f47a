"""examples/sft.py, against the same script without our lines."""

import csv
import gc
import json
import sys
from pathlib import Path

import pytest

import compat

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples/sft.py"
OUR_LINE = "    compat.use_experts(model)\n"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def sft(tmp_path, monkeypatch):
    """Runs the example in this process, and returns its trainer."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    trainers, train = [], trl.SFTTrainer.train

    def noted(trainer, **options):
        trainers.append(trainer)
        return train(trainer, **options)

    def run(output, *arguments, stock=False):
        source = EXAMPLE.read_text()
        without = source.replace(OUR_LINE, "\n").replace("with compat.install_quantizers()", "if 1")
        assert "compat." not in without
        arguments = [EXAMPLE, "--output_dir", tmp_path / output, "--use_cpu", *arguments]
        monkeypatch.setattr(sys, "argv", [*map(str, arguments), "--dtype=float32", "--bf16=false"])
        code = compile(without if stock else source, EXAMPLE, "exec")
        exec(code, {"__name__": "__main__", "__file__": str(EXAMPLE)})
        return trainers.pop()

    monkeypatch.setattr(trl.SFTTrainer, "train", noted)
    return run


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The options for a tiny random Granite MoE, whose tokens are single bytes."""
    folder = tmp_path_factory.mktemp("model")
    symbols = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({symbol: at for at, symbol in enumerate(symbols)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": len(symbols)}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_local_experts": 4}
    transformers.set_seed(0)
    config = transformers.GraniteMoeConfig(**sizes, **counts, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return "--model_name_or_path", folder, "--learning_rate", 0.01


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_chats_train_as_without_our_line(sft, tiny, tmp_path):
    ours, stock = (sft(name, *tiny, stock=name == "stock") for name in ("ours", "stock"))
    assert ours.model.config._experts_implementation == "compat"
    assert losses(ours) == pytest.approx(losses(stock), rel=1e-4)
    assert losses(ours)[-1] < losses(ours)[0] - 0.1
    adapter = compat.read_checkpoint(tmp_path / "ours/adapter_model.safetensors").tensors
    assert sum(".experts." in key and bool(adapter[key].any()) for key in adapter) == 2 * 2 * 2


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("pairs.jsonl", ["NA", "007", "1.10"]),
        ("pairs.csv", ["NA", "null", "", 'café, "two"\nlines']),
        ("pairs.csv", ["007", "1.10", "1e3"]),
        ("folder/train.csv", ["true", "FALSE"]),  # laid out as a hub data set is
    ],
)
def test_completions_are_learned_as_they_are_written(name, answers, sft, tiny, tmp_path):
    rows = [{"prompt": f"0{at}", "completion": answer} for at, answer in enumerate(answers)]
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:  # as Excel writes it
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data = tmp_path / Path(name).parts[0]
    trainer = sft("adapter", *tiny, "--dataset_name", data, "--max_steps", 1)
    batch, decode = trainer.data_collator([*trainer.train_dataset]), trainer.processing_class.decode
    for row, ids, labels in zip(rows, batch["input_ids"], batch["labels"], strict=True):
        assert decode(ids, skip_special_tokens=True) == row["prompt"] + row["completion"]
        assert decode(labels[labels >= 0]) == f"{row['completion']}</s>"


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("question,answer\nQ,A\n", SystemExit, r"\['question', 'answer'\]. Name them prompt and"),
        ("prompt,completion\n", SystemExit, "has no rows"),
        ("prompt,completion\nWell, why?,A\n", Warning, "Length of header"),
    ],
)
def test_a_bad_csv_stops_it_before_the_model_loads(text, error, cause, sft, tmp_path):
    (data := tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(error, match=cause):
        sft("adapter", "--model_name_or_path", tmp_path, "--dataset_name", data)


@pytest.mark.hub
@pytest.mark.large
@pytest.mark.timeout(1800)
def test_granite_trains_and_resumes_as_without_our_line(sft, tmp_path):
    def run(output, *arguments, stock=False):
        gc.collect()  # the last run's model
        steps = ("--max_steps", 4, "--save_steps", 2, "--per_device_train_batch_size", 2)
        return losses(sft(output, *steps, *arguments, stock=stock))

    ours, stock, saved = run("ours"), run("stock", stock=True), tmp_path / "ours/checkpoint-2"
    resumed = run("resumed", "--resume_from_checkpoint", saved)
    sizes = {file.name: file.stat().st_size for file in saved.iterdir()}
    print(f"{ours=}\n{stock=}\n{resumed=}\n{sizes=}")
    assert ours == pytest.approx(stock, rel=1e-3)
    assert resumed == pytest.approx(ours, rel=1e-5)
    assert not (tmp_path / "resumed/checkpoint-2").exists()  # it did not start over
    # Rank 16 in FP32, on 24 layers: 32 experts' two weights, and q_proj and v_proj.
    adapter = 4 * 16 * 24 * (32 * (2048 + 1536) + 2048 + 1536)
    assert sizes["adapter_model.safetensors"] == pytest.approx(adapter, rel=1e-3)
    assert sum(sizes.values()) < 3.1 * adapter  # with Adam's two moments
