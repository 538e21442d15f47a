"""torch's and transformers' own saving and loading, on TE models with our hooks."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor

import compat
from compat._cli import main
from compat._selftest.cases.checkpoints import ROWS, Case, held_by, linear, read_as_held, te
from compat._selftest.cases.recipes import forget_other_models
from compat._selftest.suite import assert_same
from tests.checkpoint.cases import CASES, HOOKED, expected_for
from tests.ranks import on_two_ranks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.te,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def plain_linear():
    return nn.Linear(144, 160, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "case", [(None, False), ("delayed", False), ("delayed", True), ("block", True)], ids=str
)
def test_strict_loads_between_torch_and_te(case):
    model, plain = Case(linear, *case).used(seed=0), plain_linear()
    with compat.install_state_dict_hooks(model):
        plain.load_state_dict(model.state_dict())
        assert_same(plain.weight.cpu(), held_by(model)["weight"])
        other = plain_linear()
        model.load_state_dict(other.state_dict())
        tolerance = 0.07 if case[1] else 0
        loaded = compat.dequantize(model.weight)
        torch.testing.assert_close(loaded, other.weight, rtol=tolerance, atol=tolerance / 1000)
        with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
            model.load_state_dict({"bias": other.bias})
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            model.load_state_dict({"weight": other.weight.T, "bias": other.bias})
    with pytest.raises(RuntimeError, match="_extra_state"):
        model.load_state_dict(other.state_dict())


def test_a_hooked_torch_model_takes_what_te_gives():
    model, plain = Case(linear, "delayed", True).used(seed=0), plain_linear()
    with compat.install_state_dict_hooks(plain):
        plain.load_state_dict(model.state_dict())
    assert_same(plain.weight.cpu(), held_by(model)["weight"])


@pytest.mark.parametrize("is_source_hooked", [False, True], ids=["raw", "hooked"])
@pytest.mark.parametrize("name", CASES)
def test_a_state_dict_loads_exactly_into_a_new_model(name, is_source_hooked):
    saved, model = CASES[name].used(seed=0), CASES[name].build(seed=1)
    expected, state = held_by(saved), saved.state_dict()
    with compat.install_state_dict_hooks(saved), compat.install_state_dict_hooks(model):
        if is_source_hooked:
            state = saved.state_dict()
            assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
            shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
            assert {key: tensor.shape for key, tensor in state.items()} == shapes
        model.load_state_dict(state)
    assert_same(held_by(model), expected)


@pytest.mark.parametrize("file", HOOKED, ids=lambda file: file.name)
def test_a_recorded_state_dict_has_today_s_sizes_and_loads(file):
    model, state = CASES["delayed-fp8weights"].build(seed=1), load_file(file)
    with compat.install_state_dict_hooks(model, amax_history_len=4):
        sizes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        model.load_state_dict(state)
    assert sizes == {key: tensor.shape for key, tensor in state.items()}
    assert_same(held_by(model), expected_for(file))
    compat.load_checkpoint(model := CASES["delayed-fp8weights"].build(seed=1), file)
    assert_same(held_by(model), expected_for(file))


def test_te_with_no_hooks_takes_a_state_only_if_no_scales_would_be_lost():
    fresh, used, model = linear(), Case(linear, "delayed").used(seed=0), linear()
    with compat.install_state_dict_hooks(fresh), compat.install_state_dict_hooks(used):
        model.load_state_dict(fresh.state_dict())
        assert_same(held_by(model), held_by(fresh))
        with pytest.raises((RuntimeError, pickle.UnpicklingError)):
            model.load_state_dict(used.state_dict())


def test_layers_that_change_after_the_hooks_are_noticed():
    model = nn.Sequential(plain_linear())
    state = model.state_dict()
    with compat.install_state_dict_hooks(model):
        conversion = compat.use_te(model)
        with pytest.raises(ValueError, match="'0' was added or converted"):
            model.state_dict()
    with compat.install_state_dict_hooks(model):
        model.load_state_dict(state)
        conversion.undo()
        with pytest.raises(ValueError, match="'0' was added or converted"):
            model.load_state_dict(state)


def test_a_whole_state_dict_can_be_set_through_torch_s_own_call():
    saved, model = CASES["layer-unusual"].used(seed=0), CASES["layer-unusual"].build(seed=1)
    with compat.install_state_dict_hooks(saved), compat.install_state_dict_hooks(model):
        state = {key: tensor.cpu() for key, tensor in saved.state_dict().items()}
        set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))
    assert_same(held_by(model), held_by(saved))


def test_the_state_can_be_left_out_or_given_more_room():
    recipe = compat.resolve("DelayedScaling")(amax_history_len=2048)
    model = linear()
    with compat.adapt("autocast")(recipe=recipe):
        model(torch.randn(ROWS, 144, device="cuda", dtype=torch.bfloat16))
    with compat.install_state_dict_hooks(model, fp8_state=False):
        assert list(model.state_dict()) == ["weight", "bias"]
    with (
        compat.install_state_dict_hooks(model),
        pytest.raises(ValueError, match="amax_history_len"),
    ):
        model.state_dict()
    with compat.install_state_dict_hooks(model, amax_history_len=2048):
        assert "_extra_state" in model.state_dict()


def test_a_copy_has_hooks_of_its_own():
    model = linear()
    with compat.install_state_dict_hooks(model):
        twin = copy.deepcopy(model)
        twin.load_state_dict({"weight": torch.ones(160, 144), "bias": torch.ones(160)})
    assert twin.weight.eq(1).all()
    assert not model.weight.eq(1).any()


class Run:
    def __init__(self, case, is_fused, seed):
        forget_other_models()
        self.case, self.model = case, case.build(seed)
        self.hooks = compat.install_state_dict_hooks(self.model)
        parameters = self.model.parameters()
        if is_fused:
            self.optimizer = te("optimizers.FusedAdam", parameters, lr=1e-2, master_weights=True)
        else:
            self.optimizer = torch.optim.AdamW(parameters, lr=1e-2, foreach=False)

    def train(self, steps):
        outputs = []
        for _ in range(steps):
            outputs.append(self.case.passes(self.model))
            self.optimizer.step()
            self.optimizer.zero_grad()
            for parameter in self.model.parameters():
                if hasattr(parameter, "_create_transpose"):  # FusedAdam leaves it stale
                    parameter._create_transpose()
        return outputs

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "rng": torch.cuda.get_rng_state()}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        torch.cuda.set_rng_state(state["rng"])

    def load(self, folder):
        dcp.load(state := self.state_dict(), checkpoint_id=folder)
        self.load_state_dict(state)
        return self


@pytest.mark.parametrize("is_fused", [False, True], ids=["AdamW", "FusedAdam"])
@pytest.mark.parametrize("name", ["delayed", "delayed-fp8weights", "layer-unusual", "ops-delayed"])
def test_training_continues_bit_for_bit_through_two_checkpoints(name, is_fused, tmp_path):
    first, second, end, other_end = (str(tmp_path / name) for name in "abcd")
    with (run := Run(CASES[name], is_fused, seed=0)).hooks:
        run.train(6)
        expected = run.train(6)
        dcp.save(run.state_dict(), checkpoint_id=end)
    with (run := Run(CASES[name], is_fused, seed=0)).hooks:
        run.train(6)
        dcp.save(run.state_dict(), checkpoint_id=first)
    with (run := Run(CASES[name], is_fused, seed=1).load(first)).hooks:
        saving = dcp.async_save(run.state_dict(), checkpoint_id=second)
        assert_same(run.train(1), expected[:1])  # while it is being written
        saving.result()
    assert main(["checkpoint", "hash", first, second]) == 0
    with (run := Run(CASES[name], is_fused, seed=2).load(second)).hooks:
        assert_same(run.train(6), expected)
        dcp.save(run.state_dict(), checkpoint_id=other_end)
    assert main(["checkpoint", "hash", end, other_end]) == 0
    assert main(["checkpoint", "hash", first, end]) == 1
    assert compat.read_checkpoint(first).fp8


def gathered_on_the_cpu(tensor):
    """torch's own gather crashes when gloo is given tensors on a GPU."""
    dist.all_gather_object(shares := [None] * dist.get_world_size(), tensor.to_local().cpu())
    return torch.cat(shares)


def reshard(name, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    DTensor.full_tensor = gathered_on_the_cpu
    torch.cuda.set_device(0)
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    model, other = (fully_shard(CASES[name].build(seed), mesh=mesh) for seed in (1, 2))
    compat.install_state_dict_hooks(model)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=folder / "one")
    set_model_state_dict(model, state)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "two")
    compat.load_checkpoint(other, folder / "two")
    compat.save_checkpoint(other, folder / "portable")


@pytest.mark.parametrize("name", ["delayed", "delayed-fp8weights"])
def test_a_distributed_checkpoint_moves_between_world_sizes(name, tmp_path):
    if CASES[name].has_fp8_weights and not hasattr(
        compat.resolve("Float8Tensor"), "fsdp_pre_all_gather"
    ):
        pytest.skip("this TE cannot shard FP8 weights")
    saved, model = CASES[name].used(seed=0), CASES[name].build(seed=3)
    with compat.install_state_dict_hooks(saved), compat.install_state_dict_hooks(model):
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path / "one")
        on_two_ranks(reshard, name, tmp_path)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / "two")
        model.load_state_dict(state)
    expected = held_by(saved)
    assert_same(held_by(model), expected)
    assert_same(read_as_held(tmp_path / "two"), expected)
    assert_same(read_as_held(tmp_path / "portable"), expected)


@pytest.mark.parametrize("has_fp8_weights", [False, True])
def test_save_pretrained_and_from_pretrained(has_fp8_weights, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 128}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    recipe, handles = CASES["delayed"].recipe, []

    class OnTe(transformers.LlamaForCausalLM):
        def __init__(self, config, quantized=False):
            super().__init__(config)
            mlp = self.model.layers[0].mlp
            with compat.adapt("quantized_model_init")(quantized, recipe=recipe):
                for name, old in list(mlp.named_children())[:3]:
                    options = {"bias": False, "params_dtype": torch.bfloat16}
                    device = "meta" if old.weight.is_meta else "cuda"
                    setattr(
                        mlp, name, te("Linear", *old.weight.shape[::-1], device=device, **options)
                    )
            handles.append(compat.install_state_dict_hooks(self))

    saved = OnTe(config, has_fp8_weights).to("cuda", torch.bfloat16)
    tokens = torch.randint(128, (2, 64), device="cuda")
    with compat.adapt("autocast")(recipe=recipe):
        saved(tokens, labels=tokens).loss.backward()
    saved.save_pretrained(tmp_path)
    expected = held_by(saved)
    assert_same(read_as_held(tmp_path), expected)
    loaded, info = OnTe.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(info.values())
    assert_same(held_by(loaded), expected)
    assert loaded.cuda()(tokens).logits.isfinite().all()
    plain = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same(held_by(plain), {key: expected[key] for key in plain.state_dict()})
    for handle in handles:
        handle.undo()


def test_megatron_s_sharded_state_dict_warns_under_the_hooks():
    class Sharded(compat.resolve("transformer_engine.pytorch.Linear")):
        def sharded_state_dict(self, prefix=""):
            return self.state_dict(prefix=prefix, keep_vars=True)

    model = Sharded(32, 32)
    with compat.install_state_dict_hooks(model), pytest.warns(UserWarning, match="Undo the hooks"):
        assert model.sharded_state_dict(prefix="fc.")["fc.weight"] is model.weight


@pytest.mark.parametrize("reduce_amax", [False, True])
def test_scales_that_differ_between_ranks_warn(reduce_amax, monkeypatch, recwarn):
    model = linear()
    with compat.adapt("autocast")(recipe=compat.resolve("DelayedScaling")(reduce_amax=reduce_amax)):
        model(torch.randn(ROWS, 144, device="cuda", dtype=torch.bfloat16))
    with compat.install_state_dict_hooks(model), monkeypatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: True)
        patch.setattr(dist, "get_world_size", lambda: 2)
        model.state_dict()
    assert any("one rank's" in str(warning.message) for warning in recwarn) != reduce_amax
