"""A Megatron run's folder through `read_checkpoint`, `compat checkpoint` and `load_checkpoint`."""

import argparse
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import compat
from compat._checkpoint.io.regions import Storage
from compat._cli import main
from compat._te import fp8_state
from tests.frameworks.megatron import models
from tests.ranks import on_ranks

# isort: split
from megatron.core.transformer.enums import AttnBackend

DELAYED = {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 4}
LINEAR_LAYERS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


def save_run(trainer, folder):
    args = argparse.Namespace(num_layers=2, backend=AttnBackend.auto, exit_signal=signal.SIGTERM)
    args.activation_func = torch.nn.functional.silu
    state = trainer.state() | {"iteration": 10, "args": args}
    models.save(state, folder / "iter_0000010")
    (folder / "latest_checkpointed_iteration.txt").write_text("10\r\n")


def write(folder):
    models.start(tp=2, etp=2)
    trainer = models.Trainer(model := models.build(), lr=0)
    compat.use_experts(model)
    trainer.step(0)
    save_run(trainer, folder)
    hints = {"singleton_local_shards": True}
    state = models.build().sharded_state_dict(metadata=models.metadata() | hints)
    models.save({"model": state, "content_metadata": hints}, folder / "unstacked")


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    on_ranks(2, write, folder := tmp_path_factory.mktemp("run"))
    return folder


one_worker = pytest.mark.xdist_group("megatron run")  # so that the folder is written once


@one_worker
def test_a_run_s_folder_is_read_as_it_is(run_folder, capsys):
    checkpoint = compat.read_checkpoint(run_folder)
    assert (checkpoint.values["iteration"], checkpoint.values["args.num_layers"]) == (10, 2)
    assert checkpoint.values["args.exit_signal"] == signal.SIGTERM.value
    key = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
    assert torch.equal(checkpoint.tensors[key].float(), models.values_of(key, (2, 4, 64, 64)))
    assert main(["checkpoint", "inspect", str(run_folder)]) == 0
    assert "torch.distributed.checkpoint" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("latest", "error", "message"),
    [
        ("7", FileNotFoundError, "iter_0000007, which does not exist"),
        ("", ValueError, "no iteration"),
    ],
)
def test_a_tracker_that_names_no_save_is_refused(tmp_path, latest, error, message):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(latest)
    with pytest.raises(error, match=message):
        compat.read_checkpoint(tmp_path)


def blank(**options):
    model = models.build(**options)
    expected = [parameter.detach().clone() for parameter in model.parameters()]
    with torch.no_grad():
        torch._foreach_mul_(list(model.parameters()), float("nan"))
    return model, expected


def load_at_each_size(folder, portable):
    for sizes in ({}, {"tp": 2, "etp": 2}, {"ep": 2}, {"pp": 2}):
        models.start(**sizes)
        for source in (folder, folder / "unstacked", portable):
            model, expected = blank()
            report = compat.load_checkpoint(model, source)
            assert report.missing == report.unexpected == []
            torch.testing.assert_close(list(model.parameters()), expected, rtol=0, atol=0)
        with pytest.raises(ValueError, match=r"no place in the model for .*shared_experts"):
            compat.load_checkpoint(models.build(moe_shared_expert_intermediate_size=None), folder)
    with pytest.raises(ValueError, match="each virtual pipeline stage"):
        compat.load_checkpoint(torch.nn.ModuleList([model]), folder)
    assert {"args", "iteration", "optimizer"} <= set(compat.load_checkpoint(model, folder).ignored)


@one_worker
def test_it_loads_at_any_parallel_size_and_after_a_conversion(run_folder, tmp_path):
    portable = tmp_path / "run.safetensors"
    assert main(["checkpoint", "convert", str(run_folder), str(portable)]) == 0
    on_ranks(2, load_at_each_size, run_folder, portable)


def load_other_models(folder):
    models.start()
    model, expected = blank(grouped=False, te=False, vocabulary=192)
    report = compat.load_checkpoint(model, folder)
    assert report.converted["output_layer.weight"] == "128 rows padded with zeros to 192"
    assert not model.output_layer.weight[128:].any()
    assert torch.equal(
        model.decoder.layers[1].mlp.router.weight,
        models.build().decoder.layers[1].mlp.router.weight,
    )
    assert len(expected) == sum(
        bool(parameter.isfinite().all()) for parameter in model.parameters()
    )

    model, _ = blank(num_layers=3)
    with pytest.raises(ValueError, match=r"is \(2, .* in the checkpoint and \(3, "):
        compat.load_checkpoint(model, folder)
    assert all(parameter.isnan().all() for parameter in model.parameters())

    trainer = models.Trainer(models.build(params_dtype=torch.bfloat16, bf16=True))
    with pytest.warns(UserWarning, match="reload_model_params"):
        compat.load_checkpoint(trainer.model, folder)

    # Each tensor is read from its own chunks, and not from the whole stack.
    with mock.patch.object(Storage, "read", autospec=True, side_effect=Storage.read) as read:
        compat.read_checkpoint(folder)
        opening = sum(call.args[2] for call in read.call_args_list)
        compat.load_checkpoint(model := models.build(), folder)
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert size <= sum(call.args[2] for call in read.call_args_list) - 2 * opening < 3 * size


@one_worker
def test_another_model_gets_what_fits_or_an_error_and_no_change(run_folder):
    on_ranks(1, load_other_models, run_folder)


def scales_of(layer_number, expert_numbers):
    """Delayed scales that show which expert and slot they belong to."""
    experts = 10 * torch.tensor(expert_numbers)[:, None] + 100 * layer_number
    forward, backward = ((experts + torch.arange(1.0, slots + 1)).flatten() for slots in (3, 2))
    history = torch.arange(1.0, 5)[:, None]
    recipe = {"name": "DelayedScaling", "fp8_format": "HYBRID"}
    return fp8_state.Fp8State(recipe, forward, history * forward, backward, history * backward)


def grouped_layers(model):
    for number, layer in enumerate(model.decoder.layers):
        yield layer.mlp.experts.linear_fc1, scales_of(number, layer.mlp.local_expert_indices)


def delayed_scales(folder):
    models.start(ep=2)
    model = models.build()
    for layer, state in grouped_layers(model):
        fp8_state.restore(layer, state)
        layer.fp8_meta["fp8_checkpoint"] = True
    models.save(model.sharded_state_dict(), folder / "saved")
    if dist.get_rank() == 0:
        assert (
            main(["checkpoint", "convert", str(folder / "saved"), str(folder / "p.safetensors")])
            == 0
        )
    dist.barrier()
    for experts_ranks in (2, 1):
        models.start(ep=experts_ranks)
        for source in ("saved", "p.safetensors"):
            compat.load_checkpoint(model := models.build(), folder / source)
            for layer, state in grouped_layers(model):
                torch.testing.assert_close(fp8_state.state_of(layer).tensors, state.tensors)


def test_each_expert_keeps_its_delayed_scales_at_another_parallel_size(tmp_path):
    on_ranks(2, delayed_scales, tmp_path)


def train_in_fp8(folder):
    models.start()
    trainer = models.Trainer(model := models.build(**DELAYED))
    trainer.train(range(3))
    trainer.save(folder / "saved")
    torch.save((held_by(model), trainer.step(3)[0]), folder / "expected")


def held_by(model):
    modules = dict(model.named_modules())
    states = {n: fp8_state.state_of(m) for n, m in modules.items() if n.endswith(LINEAR_LAYERS)}
    weights = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    return weights, {name: state.tensors for name, state in states.items()}


def resume_in_fp8(folder):
    models.start()
    model, _ = blank(**DELAYED)
    compat.load_checkpoint(model, folder / "saved")
    held, loss = torch.load(folder / "expected")
    assert len(held[1]) == 12
    assert all((state["scale_fwd"] != 1).any() for state in held[1].values())
    torch.testing.assert_close(held_by(model), held, rtol=0, atol=0)
    assert models.Trainer(model).step(3)[0] == pytest.approx(loss, rel=0.01)


@pytest.mark.gpu
def test_a_delayed_scaling_checkpoint_loads_under_every_te(tmp_path):
    """With one FP8_CHECKPOINTS folder, a run under one TE loads what earlier runs wrote."""
    folder = Path(os.environ.get("FP8_CHECKPOINTS", tmp_path))
    assert not os.environ.get("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE")
    if not (own := folder / str(compat.probe().te.version)).exists():
        on_ranks(1, train_in_fp8, own)
    for written in sorted(folder.iterdir()):
        on_ranks(1, resume_in_fp8, written)
        print(f"Loaded what TE {written.name} wrote.")
