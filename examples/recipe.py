"""The options of finetune.py: from a YAML recipe, then from the command line."""

import argparse
import sys
from pathlib import Path

import yaml


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("recipe", nargs="?", type=Path, help="a YAML file of these options; name it first")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--linear", choices=["auto", "te", "torch"], default="auto", help="what runs base layers")
    add("--precision", choices=["auto", "bf16", "fp8"], default="auto", help="auto: FP32 on a CPU")
    add("--targets", nargs="+", default=["all-linear"], help="such as: experts")
    add("--rank", type=positive, default=8)
    add("--adapters", choices=["auto", "torch", "te"], default="auto")
    add("--data", type=Path, default=Path(__file__).with_name("facts.jsonl"), help="JSON lines")
    add("--batch-size", type=positive, default=4, help="on each rank")
    add("--steps", type=positive, default=20)
    add("--learning-rate", type=float, default=1e-3)
    add("--layers", type=positive, help="keep only the model's first layers")
    add("--random-weights", action="store_true", help="use only the model's config")
    add("--output", type=Path, default=Path("adapter"))
    return parser


def as_arguments(recipe, folder):
    """Turn a recipe into flags, so that one parser checks both."""
    for key, value in recipe.items():
        flag = f"--{str(key).replace('_', '-')}"
        if flag == "--random-weights" and isinstance(value, bool):
            yield from [flag] if value else []
        elif value is None or isinstance(value, bool):
            yield flag  # the parser then reports the missing value
        elif key == "data":
            yield from (flag, str(folder / str(value)))
        else:
            yield from (flag, *map(str, value if isinstance(value, list) else [value]))


def parse_options(description):
    parser = make_parser(description)
    if (path := parser.parse_args().recipe) is None:
        return parser.parse_args()
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not isinstance(recipe, dict):
        parser.error(f"{path} must hold lines such as `rank: 16`")
    from_recipe = parser.parse_args(list(as_arguments(recipe, path.parent)))
    return parser.parse_args(sys.argv[1:], from_recipe)
