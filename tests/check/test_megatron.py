"""Megatron Core is checked only if it has a range, and never against a project's own copy."""

import pytest

from compat._registry.catalogue.queries import load

RANGE = ("--megatron", ">=0.12,<=0.16.0")
NEW = "from megatron.core.process_groups_config import ProcessGroupCollection"


def test_findings_and_gates(checkout):
    source = f"""
        import importlib.metadata, compat, megatron.core
        import transformer_engine.pytorch as te
        from megatron.bridge.anything import at_all
        from megatron.core.package_info import __version__
        from megatron.core.utils import is_te_min_version as te_at_least
        from megatron.training import get_args
        from packaging.version import Version
        from ours import get_mcore_version, is_mcore_min_version
        if te_at_least("2.9"): te.autocast
        if is_mcore_min_version("0.15"): {NEW}
        if is_mcore_min_version("0.14"): {NEW}  # gate 0.14-0.14
        if get_mcore_version() >= Version("0.15"): {NEW}
        if Version(megatron.core.__version__).minor >= 15: {NEW}
        if Version(__version__).minor >= 15: {NEW}
        if Version(importlib.metadata.version("megatron-core")).minor >= 15: {NEW}
        if compat.installed("megatron.core", ">=0.15"): {NEW}
        {NEW}  # import 0.12-0.14
    """
    checkout.assert_marked(source, *RANGE, "--te", ">=2.8")


def test_it_is_not_checked_by_default(checkout):
    checkout.write("code.py", NEW)
    assert not checkout.findings()


@pytest.mark.parametrize(
    ("root", "is_own"), [("repo", True), ("repo/src", True), ("site-packages", False)]
)
def test_the_projects_own_copy_wins(checkout, root, is_own):
    modules = (key[:-1].split(".") for key in load("megatron").entries if key.endswith(":"))
    for name in {parts[2] for parts in modules if len(parts) == 3}:
        checkout.write(f"{root}/megatron/core/{name}.py", "")
    script = f"{root.removesuffix('/src')}/examples/train.py"
    checkout.write(script, "from megatron.core.utils import only_in_our_copy")
    assert bool(checkout.findings(script, *RANGE)) != is_own


def test_a_folder_that_is_only_named_after_it_is_no_copy(checkout):
    checkout.write("backends/megatron/core/utils.py", NEW)
    assert checkout.findings(*RANGE)
