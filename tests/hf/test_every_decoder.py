"""Each decoder-only model type of the installed transformers, judged by its own forward."""

import functools

import pytest
import torch
import transformers
from packaging.version import Version

import compat
from tests.hf import zoo
from tests.hf.observing import kind_of, masks_among, observe

RELEASE = Version(transformers.__version__)
TYPES = zoo.decoder_only_types()
# For the quick run: full, sliding, chunked and no attention, a legacy layout, and a refusal.
QUICK = {"llama", "gemma2", "llama4_text", "jamba", "gpt2", "xlnet"}

NO_KINDS = {
    "bert-generation": "attends both ways unless is_decoder is set",
    "cpmant": "takes a 3-D mask of its own",
    "git": "puts image tokens into its mask",
    "hrm_text": "cycles through two stacks of layers",
    "openai-gpt": "takes a 4-D padding mask, and is causal by itself",
    "xlnet": "takes two permutation masks",
}
if Version("5.9") > RELEASE:
    NO_KINDS["ctrl"] = "takes its causal mask and its padding mask apart"
NO_MASKS = NO_KINDS | {"mpt": "inverts its mask"}


def types_but(exceptions):
    return [case(model_type, exceptions.get(model_type)) for model_type in TYPES]


def case(model_type, why_refused):
    marks = [pytest.mark.xdist_group(model_type)]  # so that one worker builds the model, once
    if model_type not in QUICK:
        marks.append(pytest.mark.slow)
    if why_refused:
        marks.append(pytest.mark.xfail(raises=compat.Error, strict=True, reason=why_refused))
    return pytest.param(model_type, marks=marks)


@functools.cache
def observed(model_type, **fields):
    """The model and what its layers were handed. Only a listed type may fail to run."""
    try:
        model = zoo.small_model(model_type, **fields)
        return model, observe(model, **zoo.tokens(), use_cache=False)
    except Exception:
        if model_type not in zoo.EXPECTED_FAILURES:
            raise
        pytest.skip(zoo.EXPECTED_FAILURES[model_type])


def test_nearly_every_type_runs():
    assert len(set(TYPES) - zoo.EXPECTED_FAILURES.keys()) >= 0.88 * len(TYPES)


# Most families ignore a `sliding_window` that they do not declare.
@pytest.mark.parametrize("fields", [{}, {"sliding_window": zoo.WINDOW}], ids=["plain", "window"])
@pytest.mark.parametrize("model_type", types_but(NO_KINDS))
def test_kinds_are_those_that_the_layers_get(model_type, fields):
    model, seen = observed(model_type, **fields)
    kinds = compat.mask_kinds(model)
    assert {index: kinds[index] for index in seen} == {i: kind_of(a) for i, a in seen.items()}
    assert compat.mask_kinds(model.config) == kinds


@pytest.mark.parametrize("model_type", sorted(NO_KINDS.keys() & TYPES))
def test_the_exceptions_refuse_their_config_too(model_type):
    with pytest.raises(NotImplementedError, match="own forward"):
        compat.mask_kinds(zoo.small_config(model_type))


@pytest.mark.parametrize("model_type", types_but(NO_MASKS))
def test_masks_are_those_that_the_layers_get(model_type):
    model, seen = observed(model_type)
    built = compat.layer_masks(model, torch.zeros(2, 12, 64), zoo.tokens()["attention_mask"])
    for index, arguments in seen.items():
        torch.testing.assert_close(
            masks_among(built[index]), masks_among(arguments), rtol=0, atol=0
        )
        if arguments.get("cache_position") is not None:
            assert torch.equal(built[index]["cache_position"], arguments["cache_position"])
