"""The probe and the backends' choices on the installs that `nox -s te` builds."""

import os
import subprocess
import sys

import pytest
from packaging.version import Version

import compat
from compat._registry.capability_table import CAPABILITIES
from tests.real_installs import MXFP4, NVFP4, SOFTWARE
from tools.te_installs import INSTALLS

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif("TE_INSTALL" not in os.environ, reason="run by `nox -s te`"),
]


def test_the_probe_describes_the_install():
    install, te = INSTALLS[os.environ["TE_INSTALL"]], compat.probe().te
    assert (te.state, te.vendor, str(te.version)) == ("ready", install.vendor, install.version)
    assert {part.name.replace("-", "_") for part in te.distributions} == set(install.distributions)


def test_real_installs_of_this_release_are_described_with_its_names():
    release = compat.probe().te.version.release[:2]
    described = [
        software for software in SOFTWARE.values() if Version(software.te).release[:2] == release
    ]
    if not described:
        pytest.skip("none has this release")
    needed = {name for row in CAPABILITIES.values() for name, _ in row.needs}
    # NVIDIA's source has no MXFP4, and AMD took its 2.8 before NVFP4 came.
    unshown = {MXFP4, NVFP4} if release == (2, 8) else {MXFP4}
    absent = {name for name in needed if compat.resolve(name, None) is None}
    assert {software.lacks - unshown for software in described} == {frozenset(absent - unshown)}


def test_the_stock_wheel_alone_is_diagnosed_and_torch_still_multiplies():
    code = """
import compat, torch
te = compat.probe().te
assert te.state == "broken" and "empty meta package" in te.problem, te
assert f"transformer-engine[pytorch]=={te.version}" in te.remedy, te
model = torch.nn.Sequential(torch.nn.Linear(4, 4))
compat.apply_lora(model, "0")
print(compat.grouped_mm(torch.ones(2, 3), torch.ones(1, 3, 4), torch.tensor([2])).sum().item())
"""
    environment = os.environ | {"PYTHONPATH": os.environ["TE_STOCK_WHEEL"]}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == "24.0"
