"""Some of AMD's builds abort the process when they are imported with no GPU visible."""

import pytest

from tests.environment.test_doctor import add_torch, doctor
from tests.environment.test_probe import BINDINGS, H100, MI250

PARTS = ["transformer_engine_rocm7", BINDINGS]
ABORT = """
    import os
    os.write(2, b"hipGetDeviceProperties failed with error: no ROCm-capable device is detected")
    os.abort()
"""


@pytest.mark.parametrize("torch", ["rocm", None])
def test_the_probe_supports_and_resolve_survive(machine, torch):
    machine.add_torch(torch)
    machine.add_te("2.4.0", PARTS, common=ABORT)
    machine.add_package("peft", "0.22.0", "import transformer_engine")
    code = """
        for name in ("peft.LoraConfig", "transformer_engine.pytorch.Linear"):
            try:
                compat.resolve(name)
            except compat.Unavailable as error:
                print(str(error).splitlines()[0])
        print(compat.supports("fp8").reason)
        print(compat.probe().te.problem)
    """
    lines = machine.output_of(code).splitlines()
    assert ["no GPU is visible" in line for line in lines] == [True] * 4


def test_doctor_names_the_variable_that_hides_the_gpus(machine):
    add_torch(machine, "rocm")
    machine.add_te("2.4.0", PARTS, common=ABORT)
    machine.variables = {"HIP_VISIBLE_DEVICES": ""}
    (finding,) = doctor(machine)[1]["findings"]
    assert "no GPU is visible" in finding["problem"]
    assert "no ROCm-capable device" in finding["problem"]
    assert finding["remedy"].startswith("unset HIP_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("torch", "gpus", "imports"),
    [("rocm", [], 2), ("rocm", [MI250], 1), ("cuda", [H100], 1), ("cuda", [], 1)],
)
def test_a_sound_build_stays_usable_and_only_amds_with_no_gpu_is_tried(
    machine, torch, gpus, imports
):
    machine.add_torch(torch, gpus)
    names = PARTS if torch == "rocm" else ["transformer_engine_cu13"]
    machine.add_te("2.17.0", names, common="print(file=open('imports', 'a'), flush=True)")
    assert machine.probe()["te"]["state"] == "ready"
    assert len((machine.site / "imports").read_text()) == imports
