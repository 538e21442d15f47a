"""Planning, on small models that each show one way to fail. `test_fsdp_ranks.py` runs plans."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compat
from tests.hf import zoo

IDS = torch.tensor([[1, 2, 3]])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.prelude = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Outer(nn.Module):
    """Uses parts of `text` before calling it, through `embed(text, ids)`."""

    def __init__(self, embed=lambda text, ids: text.prelude(text.embed(ids)), is_tied=False):
        super().__init__()
        self.text, self.head, self.embed = Text(), nn.Linear(4, 8, bias=False), embed
        if is_tied:
            self.head.weight = self.text.embed.weight

    def forward(self, ids):
        return self.head(self.text(self.embed(self.text, ids)))


PLAN = ["text", "text.layers.0", "text.layers.1"]
CURED = ["text.layers.0", "text.layers.1", "text.embed", "text.prelude", "text"]


def test_the_largest_modules_that_run_are_added_and_the_inner_come_first():
    assert sorted(units := compat.fsdp_units(Outer(), PLAN, IDS)) == sorted(CURED)
    assert units[-1] == "text"


@pytest.mark.parametrize("sample", [IDS, (IDS,), {"ids": IDS}], ids=["tensor", "tuple", "dict"])
def test_modules_give_modules_and_a_sound_plan_stays(sample):
    model = Outer()
    assert compat.fsdp_units(model, model.text.layers, sample) == list(model.text.layers)
    units = compat.fsdp_units(model, [model.text], sample)
    assert units == [model.text.embed, model.text.prelude, model.text]


def test_a_part_that_is_also_entered_from_the_side_gets_a_unit_of_its_own():
    model = Outer(lambda text, ids: text.prelude[1](text.prelude(text.embed(ids))))
    assert set(compat.fsdp_units(model, ["text"], IDS)) == {
        "text.embed",
        "text.prelude",
        "text.prelude.1",
        "text",
    }


@pytest.mark.parametrize(
    "read",
    [
        lambda text, ids: F.embedding(ids, weight=text.embed.weight),
        lambda text, ids: text.embed.weight.T.T[ids],
        lambda text, ids: torch.cat([text.embed.weight.data])[ids],
        lambda text, ids: text.embed(ids).type_as(text.embed.weight),
    ],
)
def test_a_direct_read_is_explained(read):
    message = "'text.embed.weight' belongs to 'text', but the model uses it.*Leave 'text' out"
    with pytest.raises(NotImplementedError, match=message):
        compat.fsdp_units(Outer(read), PLAN, IDS)
    assert compat.fsdp_units(Outer(read), PLAN[1:], IDS) == PLAN[1:]


def test_asking_for_a_dtype_or_a_shape_is_no_use():
    def embed(text, ids):
        weight = text.embed.weight
        size = (1, len(weight), weight.size(1) + weight.shape[1] - 4)
        return torch.ones(size, dtype=weight.dtype, device=weight.device)

    assert set(compat.fsdp_units(Outer(embed), PLAN, IDS)) == set(PLAN)


@pytest.mark.parametrize("plan", [["text.embed", "head"], ["text.embed"], ["text"]])
def test_tied_weights_become_one_unit(plan):
    units = compat.fsdp_units(Outer(is_tied=True), plan, IDS)
    assert units[0] == ["text.embed", "head"]
    assert compat.fsdp_units(Outer(is_tied=True), units, IDS) == units


def test_a_tie_to_a_module_that_never_runs_is_explained():
    model = Outer(is_tied=True)
    model.forward = lambda ids: model.text.embed(ids)
    with pytest.raises(NotImplementedError, match=r"is shared by 'text.embed' and the model"):
        compat.fsdp_units(model, ["text.embed"], IDS)


def test_each_unit_trains_one_dtype():
    model = Outer(lambda text, ids: text.prelude(text.embed(ids).float()))
    model.text.embed.bfloat16()
    assert compat.fsdp_units(model, PLAN[1:], IDS) == [*PLAN[1:], "text.embed"]
    model.text.embed.requires_grad_(False)
    assert compat.fsdp_units(model, PLAN[1:], IDS) == PLAN[1:]
    model.head.scale = nn.Parameter(torch.ones(1, dtype=torch.float64))
    with pytest.raises(NotImplementedError, match=r"'head.scale' trains in torch.float64"):
        compat.fsdp_units(model, PLAN[1:], IDS)


def test_tracing_leaves_no_mark_even_when_it_fails():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    x, before = torch.randn(3, 4), {k: v.clone() for k, v in model.state_dict().items()}
    state = torch.get_rng_state()
    compat.fsdp_units(model, ["0"], x)
    model[3].forward = lambda x: 1 / 0
    with pytest.raises(ValueError, match=r"fails on the sample.*ZeroDivisionError"):
        compat.fsdp_units(model, ["0"], x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_buffers_that_a_forward_replaces_are_put_back():
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    model = zoo.small_model("llama", max_position_embeddings=8, rope_scaling=scaling)
    rotary = model.model.rotary_emb
    before = rotary.inv_freq.clone()
    compat.fsdp_units(model, [], zoo.tokens())
    assert torch.equal(rotary.inv_freq, before)
    assert rotary.max_seq_len_cached == 8


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "mistral3", "inkling_mm_model"])
def test_a_model_on_meta_is_planned_as_a_real_one_is(model_type):
    options = {"auto": "AutoModelForImageTextToText"}
    real = zoo.small_model(model_type, **options)
    with torch.device("meta"):
        empty = zoo.small_model(model_type, **options)
    empty.tie_weights()  # which 5.0 leaves undone on meta
    parameters, plan = list(empty.parameters()), ["model.language_model"]
    expected = compat.fsdp_units(real, plan, zoo.tokens())
    assert len(expected) > 1
    assert compat.fsdp_units(empty, plan, zoo.tokens()) == expected
    assert all(a is b and a.is_meta for a, b in zip(parameters, empty.parameters(), strict=True))


@pytest.mark.parametrize(
    ("units", "sample", "error", "message"),
    [
        (["text.layer.0"], IDS, ValueError, "Did you mean 'text.layers.0'"),
        (["text.layers"], IDS, ValueError, "List its members"),
        ([nn.Linear(1, 1)], IDS, ValueError, "no module of the model"),
        (["head", ["head", "text"]], IDS, ValueError, "is in 2 units"),
        ("text", IDS, TypeError, "takes a list"),
        (["text"], None, TypeError, "`sample` is a NoneType"),
    ],
)
def test_bad_input(units, sample, error, message):
    with pytest.raises(error, match=message):
        compat.fsdp_units(Outer(), units, sample)


def test_apply_fsdp_refuses_before_it_shards_anything():
    model = Outer()
    with pytest.raises(ValueError, match="init_process_group"):
        compat.apply_fsdp(model)
    model.scale = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(NotImplementedError, match="'scale', which is a scalar"):
        compat.apply_fsdp(model)


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_a_planned_unit_that_trains_and_that_the_sample_never_runs_is_named():
    model = Outer(lambda text, ids: text.embed(ids))
    with pytest.warns(UserWarning, match=r"never runs 1 of the planned units.*'text\.prelude'"):
        compat.fsdp_units(model, ["text.prelude", *PLAN[1:]], IDS)
    model.text.prelude.requires_grad_(False)
    assert compat.fsdp_units(model, ["text.prelude"], IDS) == ["text.prelude"]
