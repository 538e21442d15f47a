import json

import pytest

P = "transformer_engine.pytorch"


@pytest.fixture
def where(machine):
    return lambda *arguments: machine.python("-m", "compat", "where", *arguments)


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_homes_by_release_under_any_of_its_names(where):
    done = where("QuantizedTensor")
    assert done.returncode == 0
    assert f"2.1.0 to 2.9.0 {P}.tensor.quantized_tensor.QuantizedTensor" in rows(done.stdout)
    assert where(f"{P}.quantized_tensor.QuantizedTensor").stdout == done.stdout


def test_signature_changes(where):
    lines = rows(where("general_grouped_gemm").stdout)
    assert "2.10.0 -workspaces" in lines
    assert any(line.startswith("2.11.0 to") and "+quantization_params" in line for line in lines)
    assert "compat.adapt('general_grouped_gemm') has one signature." in lines


def test_a_name_that_vanished_and_came_back(where):
    (found,) = json.loads(where("check_model_inputs", "--json").stdout)["objects"]
    assert [version in found["releases"] for version in ("5.1.0", "5.2.0", "5.3.0", "5.4.0")] == [
        1,
        0,
        0,
        1,
    ]


def test_each_object_of_an_ambiguous_name(where):
    objects = json.loads(where("Linear4bit", "--json").stdout)["objects"]
    assert "peft.tuners.lora.bnb.Linear4bit" in [entry["path"] for entry in objects]
    assert len(objects) > 3


@pytest.mark.slow
def test_attributes_modules_and_the_forks_names(where):
    assert "quantization_state.fp8_enabled" in where("FP8GlobalStateManager.FP8_ENABLED").stdout
    assert f"{P}.quantized_tensor\n" in where(f"{P}.tensor.quantized_tensor").stdout
    assert "AMD's fork" in where("MXFP4BlockScaling").stdout


@pytest.mark.slow
def test_a_models_names(where):
    assert "4.57.1 to 4.57.6 transformers.ViTFeatureExtractor" in rows(
        where("ViTFeatureExtractor").stdout
    )
    assert "'transformers.models.llama.modeling_llama.LlamaMLP'?" in where("LlamaMLP").stderr


@pytest.mark.slow
def test_an_unknown_name_and_no_name(where):
    done = where("QuantisedTensor")
    assert (done.returncode, "Did you mean 'QuantizedTensor'" in done.stderr) == (1, True)
    assert where("a..b").returncode == 2
    done = where("te.Linear", "--json")
    assert (done.returncode, done.stdout, "Give a bare name" in done.stderr) == (2, "", True)
