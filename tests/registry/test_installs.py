"""The probe and the backends' choices on the installs that `nox -s te` builds."""

import os
import subprocess
import sys

import pytest

import compat
from tools.te_installs import INSTALLS

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif("TE_INSTALL" not in os.environ, reason="run by `nox -s te`"),
]


def test_the_probe_describes_the_install():
    install, te = INSTALLS[os.environ["TE_INSTALL"]], compat.probe().te
    assert (te.state, te.vendor, str(te.version)) == ("ready", install.vendor, install.version)
    assert {each.name.replace("-", "_") for each in te.distributions} == set(install.distributions)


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
