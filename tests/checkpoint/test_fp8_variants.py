"""OCP and FNUZ, on every code, against torch's own dtypes."""

import json

import pytest
import torch
from safetensors.torch import load_file

import compat
from compat._cli import main
from compat._selftest.cases.checkpoints import read_as_held
from compat._selftest.suite import assert_same
from tests.checkpoint.cases import DATA
from tests.checkpoint.older_forms import delayed_fields, in_bytes_io, save_with_float8

ALL_BYTES = torch.arange(256).byte().view(16, 16)
DTYPES = {
    "e4m3": (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    "e5m2": (torch.float8_e5m2, torch.float8_e5m2fnuz),
}


@pytest.fixture
def convert(tmp_path, capsys):
    def run(source, *options):
        destination = tmp_path / f"{source.name}-converted"
        assert (
            main(["checkpoint", "convert", str(source), str(destination), "--json", *options]) == 0
        )
        return destination, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("kind", DTYPES)
def test_to_fnuz_every_finite_code_keeps_its_byte_and_its_value(kind, path, convert):
    ocp, fnuz = DTYPES[kind]
    save_with_float8(path, {}, "w", ALL_BYTES, 0.375, kind=kind)
    converted, report = convert(path, "--from", "ocp", "--to", "fnuz")
    stored = load_file(converted)
    qdata, scale = stored["w:rowwise_codes"], stored["w:rowwise_scales"]
    values = ALL_BYTES.view(ocp).float()
    is_finite = values.isfinite()
    assert scale.item() == 0.75
    assert_same((qdata.view(fnuz).float() * scale)[is_finite], (values * 0.375)[is_finite])
    assert_same(qdata, torch.where(is_finite, torch.where(ALL_BYTES == 0x80, 0, ALL_BYTES), 0x80))
    assert report["rounded"] == ({"w": 2} if kind == "e5m2" else {})  # FNUZ has no infinity


@pytest.mark.parametrize("kind", DTYPES)
def test_to_ocp_every_code_is_cast_by_value_and_the_rounded_ones_are_counted(kind, path, convert):
    ocp, fnuz = DTYPES[kind]
    save_with_float8(path, {}, "w", ALL_BYTES, 0.375, kind=kind)
    converted, report = convert(path, "--from", "fnuz", "--to", "ocp")
    stored, values = load_file(converted), ALL_BYTES.view(fnuz).float()
    assert stored["w:rowwise_scales"].item() == 0.375
    assert_same(stored["w:rowwise_codes"].view(ocp).float(), values.to(ocp).float())
    # The odd codes of the two lowest binades, of each sign.
    assert report["rounded"] == {"w": {"e4m3": 16, "e5m2": 8}[kind]}


@pytest.mark.parametrize("name", ["te2.9.0-delayed-fp8weights", "te2.9.0-block-fp8weights"])
def test_a_real_checkpoint_has_the_same_hash_in_fnuz(name, convert):
    converted, report = convert(DATA / f"{name}.pt", "--to", "fnuz")
    assert report["changed_flavour"]
    assert main(["checkpoint", "hash", str(DATA / f"{name}.pt"), str(converted)]) == 0


def test_converting_does_not_turn_a_guess_of_the_variant_into_a_fact(convert, path, capsys):
    raw = DATA / "te2.21.0-current-fp8weights.pt"
    converted, _ = convert(raw)
    assert compat.read_checkpoint(converted).assumes_ocp
    assert_same(read_as_held(converted, fnuz=True), read_as_held(raw, fnuz=True))
    with pytest.raises(ValueError, match="says that its FP8 is OCP"):
        compat.read_checkpoint(convert(raw, "--from", "ocp")[0], fnuz=True)
    assert main(["checkpoint", "convert", str(raw), str(path), "--to", "fnuz"]) == 1
    assert "Pass --from" in capsys.readouterr().err


def test_scales_are_recomputed_from_the_history(path, convert):
    fields = delayed_fields(torch.tensor([[0.0, 0.0, 0.0], [4.0, 0.0, 0.0], [2.0, 0.0, 0.0]]), 448)
    fields |= {"scale_fwd": torch.tensor([7.0, 1.0, 56.0]), "scale_bwd": torch.tensor([7.0, 1.0])}
    torch.save({"_extra_state": in_bytes_io(fields)}, path)
    state = compat.read_checkpoint(convert(path, "--to", "fnuz")[0]).fp8[""]
    assert_same(state.scale_fwd, torch.tensor([240 / 4, 1.0, 56 * 240 / 448]))
    assert_same(state.scale_bwd, torch.tensor([57344 / 4, 1.0]))
    assert_same(state.amax_history_fwd, fields["amax_history_fwd"])
    unmoved = compat.read_checkpoint(convert(path, "--to", "ocp")[0]).fp8[""]
    assert_same(unmoved.scale_fwd, fields["scale_fwd"])


@pytest.mark.parametrize(
    "file", sorted(DATA.glob("*-layer-unusual.pt")), ids=lambda file: file.name
)
def test_the_rule_gives_te_s_own_scales_with_a_margin_and_the_latest_amax(file, convert):
    there = convert(file, "--to", "fnuz")[0]
    back = compat.read_checkpoint(convert(there, "--to", "ocp")[0]).fp8
    for module, state in compat.read_checkpoint(file).fp8.items():
        assert_same(back[module].scale_fwd, state.scale_fwd)
        assert_same(back[module].scale_bwd, state.scale_bwd)
