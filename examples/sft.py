"""Fine-tune a mixture of experts with TRL's SFTTrainer and PEFT's LoRA. Two lines are te-compat's.

The options are TRL's own. --dataset_name takes a data file, a folder or a hub id.
"""

import warnings
from pathlib import Path

import torch
from datasets import Features, Value, load_dataset, load_dataset_builder
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import (
    ModelConfig,
    ScriptArguments,
    SFTConfig,
    SFTTrainer,
    TrlParser,
    get_peft_config,
    get_quantization_config,
)

import compat

HAS_GPU = torch.cuda.is_available()
DEFAULTS = {
    "model_name_or_path": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "dataset_name": str(Path(__file__).with_name("chats.jsonl")),  # written by a language model
    "output_dir": "adapter",
    "dtype": "bfloat16" if HAS_GPU else "float32",
    "bf16": HAS_GPU,
    "learning_rate": 2e-4,
    "logging_steps": 1,
    "use_peft": True,
    "lora_target_modules": ["q_proj", "v_proj"],
    "lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    "lora_dropout": 0.0,  # PEFT has none for parameters
}


def load_data(args):
    source = {"path": args.dataset_name, "name": args.dataset_config}
    if (file := Path(args.dataset_name).absolute()).is_file():
        source |= {"path": str(file.parent), "data_files": file.name}
    if load_dataset_builder(**source).name == "csv":
        # pandas would read "NA" as missing and "007" as 7, and shift a row with an unquoted comma.
        warnings.filterwarnings("error", "Length of header")
        source |= {"na_filter": False, "index_col": False}
        columns = first_row(load_dataset(**source, streaming=True), args)
        source["features"] = Features(dict.fromkeys(columns, Value("string")))
    return load_dataset(**source, streaming=args.dataset_streaming)


def first_row(data, args):
    for row in data[args.dataset_train_split]:
        return row
    raise SystemExit(f"{args.dataset_name} has no rows.")


def main():
    parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
    parser.set_defaults(**DEFAULTS)
    args, training_args, model_args = parser.parse_args_and_config()
    set_seed(training_args.seed)  # before PEFT draws the adapters
    data = load_data(args)
    known = {"messages", "conversations", "completion", "input_ids"}
    if not (columns := first_row(data, args).keys()) & {*known, training_args.dataset_text_field}:
        raise SystemExit(
            f"{args.dataset_name} has the columns {[*columns]}. "
            "Name them prompt and completion, or messages, or text."
        )

    name = model_args.model_name_or_path
    hub = {
        "revision": model_args.model_revision,
        "trust_remote_code": training_args.trust_remote_code,
    }
    with compat.install_quantizers():  # for a checkpoint that is published quantized
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=model_args.dtype,
            attn_implementation=model_args.attn_implementation,
            quantization_config=get_quantization_config(model_args),
            **hub,
        )
    compat.use_experts(model)

    trainer = SFTTrainer(
        model=model,
        args=training_args,
        processing_class=AutoTokenizer.from_pretrained(name, **hub),
        train_dataset=data[args.dataset_train_split],
        eval_dataset=data[args.dataset_test_split] if training_args.do_eval else None,
        peft_config=get_peft_config(model_args),
    )
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
