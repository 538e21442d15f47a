"""`mask_kinds` and `accepts` answer the same where transformers' source cannot be read.

transformers reads its own .py files while it is imported, so its source is hidden afterwards.
"""

import inspect
import linecache
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from unittest import mock

import pytest
import torch
import transformers

import compat
from compat._hf.masks import evidence
from compat._registry.kwargs_uses import uses_of_kwargs
from tests.hf import zoo

QUICK = ("llama", "mistral", "qwen2", "gemma3_text", "mamba", "jamba", "bert", "openai-gpt")
TYPES = [
    pytest.param(model_type, marks=() if model_type in QUICK else pytest.mark.slow)
    for model_type in sorted({*QUICK, *zoo.decoder_only_types()})
    if "assistant" not in model_type and "musicgen" not in model_type  # no default config
]
TYPED_IN = """
import torch
from torch import nn

def plain_decorator(method):
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)
    return wrapper

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.layers = config, nn.ModuleList([nn.Identity()])

    @torch.no_grad()
    @plain_decorator
    def forward(self, x):
        return {}(self.config, x)
"""


def forget():
    linecache.clearcache()
    for cached in (evidence._evidence_of, evidence._class_bodies, uses_of_kwargs):
        cached.cache_clear()


@contextmanager
def without_source(*, module_code=True):
    """Without `module_code`, no loader gives bytecode either, and only live objects are left."""
    get_code = SourceFileLoader.get_code if module_code else lambda *_: None
    forget()
    with (
        mock.patch.object(inspect, "findsource", side_effect=OSError("no source")),
        mock.patch.object(SourceFileLoader, "get_code", get_code),
    ):
        yield
    forget()


def kinds_or_refusal(config):
    try:
        return compat.mask_kinds(config)
    except compat.Error as error:
        return repr(error)


@pytest.mark.parametrize("model_type", TYPES)
def test_each_family_has_the_same_kinds(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    config.get_text_config().sliding_window = zoo.WINDOW  # only the code shows if it is obeyed
    expected = kinds_or_refusal(config)
    for module_code in (True, False):
        with without_source(module_code=module_code):
            assert kinds_or_refusal(config) == expected


@pytest.mark.parametrize("module_code", [True, False])
@pytest.mark.parametrize(("model_type", "kind"), [("llama", "full"), ("mistral", "sliding")])
def test_a_model_has_the_same_masks(model_type, kind, module_code):
    model = zoo.small_model(model_type, sliding_window=zoo.WINDOW)
    inputs = (torch.zeros(2, 12, 64), zoo.tokens()["attention_mask"])
    expected = compat.layer_masks(model, *inputs)
    with without_source(module_code=module_code):
        assert compat.mask_kinds(model) == [kind] * 6
        torch.testing.assert_close(compat.layer_masks(model, *inputs), expected, rtol=0, atol=0)


def test_a_replaced_forward_is_an_error_only_if_the_original_is_nowhere(monkeypatch):
    def forward(self): ...

    config = zoo.small_config("llama")
    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    with without_source():
        assert compat.mask_kinds(config) == ["full"] * 6
    with (
        without_source(module_code=False),
        pytest.raises(NotImplementedError, match=r"Cannot tell .* LlamaModel .* \.pyc files"),
    ):
        compat.mask_kinds(config)


@pytest.mark.parametrize("namespace", [{}, {"__name__": "__main__"}], ids=["exec", "repl"])
@pytest.mark.parametrize(
    ("creator", "kind"),
    [("create_causal_mask", "full"), ("create_sliding_window_causal_mask", "sliding")],
)
def test_a_class_that_was_never_in_a_file(namespace, creator, kind):
    exec(TYPED_IN.format(creator), namespace)
    config = zoo.small_config("llama", sliding_window=zoo.WINDOW)
    assert compat.mask_kinds(namespace["Model"](config)) == [kind]


def test_accepts_gives_the_same_answers():
    classes = ("LlamaConfig", "LlamaModel", "LlamaForCausalLM", "DynamicCache", "GenerationConfig")
    names = [f"transformers.{name}" for name in (*classes, "Trainer", "BitsAndBytesConfig")]
    names += [
        f"{name}.{method}"
        for name in names
        for method, value in inspect.getmembers(compat.resolve(name), inspect.isfunction)
        if not method.startswith("_") and value.__module__.startswith("transformers")
    ]
    keywords = ("dtype", "num_labels", "max_length", "token", "no_such_keyword")

    def answers():
        return {(name, key): compat.accepts(name, key) for name in names for key in keywords}

    expected = answers()
    assert expected["transformers.LlamaConfig", "num_labels"]
    with without_source():
        assert answers() == expected
