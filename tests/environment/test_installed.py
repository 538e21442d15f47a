import json
import re
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import Specifier
from packaging.version import Version

import compat
from compat._environment import versions
from tests.environment.test_probe import ROCM_INSTALLS
from tests.registry.test_resolve_concurrently import compiled
from tools.te_installs import write_metadata

NO_IMPORT = "raise SystemExit('it must not be imported')\n"
PACKAGE_INFO = "MAJOR = 0\nMINOR = {}\nPATCH = 0\nPRE_RELEASE = 'rc0'\n"
PAGE = (Path(__file__).parents[2] / "docs/environment.md").read_text()
SUFFIX_ROWS = re.findall(r"^\| `(\d.*?)` \| (.*) \| (.*) \|$", PAGE, re.MULTILINE)


def answers(machine, *questions):
    code = f"""
        import json
        answers = [compat.installed(*question.split()) for question in {questions!r}]
        print(json.dumps([(bool(answer), answer.reason) for answer in answers]))
    """
    return [tuple(answer) for answer in json.loads(machine.output_of(code))]


def verdicts(machine, *questions):
    return [is_met for is_met, _ in answers(machine, *questions)]


def test_the_reason_names_what_is_installed_and_the_clause_that_fails(machine):
    machine.install("flash_attn", "2.6.3", {"flash_attn/__init__.py": NO_IMPORT})
    assert answers(machine, "flash_attn", "Flash-Attn >=2.7.3,<3", "mamba_ssm <99") == [
        (True, "flash-attn 2.6.3 is installed"),
        (False, "flash-attn 2.6.3 is installed, which does not meet >=2.7.3"),
        (False, "mamba_ssm is not installed"),
    ]


@pytest.mark.parametrize("row", range(4))
def test_suffixes_compare_as_the_manual_says(row, tmp_path, monkeypatch):
    version, met, unmet = SUFFIX_ROWS[row]
    write_metadata(tmp_path, "sample", version)
    monkeypatch.syspath_prepend(tmp_path)
    for cell, expected in ((met, True), (unmet, False)):
        specifiers = re.findall(r"`(.*?)`", cell)
        assert {bool(compat.installed("sample", text)) for text in specifiers} == {expected}


RELEASES = st.sampled_from(["2.8", "2.9", "2.9.0", "2.9.1", "2.10.0"])
SUFFIXES = st.sampled_from(["", "a0", "rc1", ".post1", ".dev0", ".dev3", "rc1.dev2"])


@given(RELEASES, SUFFIXES, st.sampled_from(["", "+abc"]), RELEASES, SUFFIXES)
def test_opposite_clauses_get_opposite_answers(release, suffix, local, bound, bound_suffix):
    version = Version(release + suffix + local)
    for pair in ((">=", "<"), (">", "<="), ("==", "!=")):
        clauses = (Specifier(operator + bound + bound_suffix) for operator in pair)
        assert {versions.meets(version, clause) for clause in clauses} == {True, False}


@pytest.mark.parametrize(
    ("version", "names"), [*ROCM_INSTALLS[:-1], ("0.1.0+te2.9.0", ["tealite"])]
)
def test_te_from_any_vendor(machine, version, names):
    machine.add_te(version, names, common=NO_IMPORT)
    release = "2.9.0" if "+te" in version else Version(version).base_version
    spellings = ("transformer_engine", "transformer-engine", "transformer_engine.pytorch", names[0])
    assert all(verdicts(machine, *(f"{name} =={release}" for name in spellings)))
    assert not any(verdicts(machine, "transformer-engine-cu13", "transformer_engine.jax"))


def test_an_import_name_means_any_vendors_distribution_but_not_the_reverse(machine):
    machine.write("triton/__init__.py", NO_IMPORT)
    write_metadata(machine.site, "pytorch_triton_rocm", "3.5.1")
    machine.install("PyYAML", "6.0.2", {"yaml/__init__.py": NO_IMPORT})
    machine.install("python_six", "1.17", {"six.py": NO_IMPORT})
    met = ("triton ~=3.5", "pytorch-triton-rocm ==3.5.*", "yaml >6", "pyyaml >6", "six ===1.17")
    assert all(verdicts(machine, *met))
    assert verdicts(machine, "pytorch-triton", "yaml.absent", "six.moves") == [False] * 3


def test_distributions_that_share_a_folder_keep_their_own_versions(machine):
    machine.install("megatron_bridge", "0.8.0", {"megatron/bridge/__init__.py": NO_IMPORT})
    machine.install("flash_attn_4", "4.0.0b3", {"flash_attn/cute/__init__.py": NO_IMPORT})
    met = ("megatron.bridge ==0.8", "flash_attn.cute >=4")
    assert verdicts(machine, *met, "megatron.core", "flash_attn") == [True, True, False, False]
    machine.install("flash_attn", "2.8.3", {"flash_attn/__init__.py": NO_IMPORT})
    assert all(verdicts(machine, *met, "flash_attn ==2.8.3"))


def test_a_checkout_that_is_put_on_the_path_hides_pips_copy(machine):
    machine.install("megatron_core", "0.12.0", {"megatron/core/__init__.py": NO_IMPORT})
    machine.write("checkout/megatron/core/__init__.py", NO_IMPORT)
    machine.write("checkout/megatron/core/package_info.py", PACKAGE_INFO.format(16))
    machine.write("checkout/megatron/core/models/__init__.py", NO_IMPORT)
    code = """
        import sys
        print(compat.installed("megatron-core").reason)
        sys.path.insert(0, "checkout")
        for name in ("megatron-core", "megatron.core", "megatron.core.models"):
            print(compat.installed(name).reason)
    """
    assert machine.output_of(code).splitlines() == [
        "megatron-core 0.12.0 is installed",
        *["megatron.core 0.16.0rc0 is installed"] * 3,
    ]


def test_an_editable_install_has_its_sources_version_or_else_pips(machine):
    for name, source in (("moved", "__version__ = '2.0'  # bumped"), ("silent", "")):
        machine.install(name, "1.0", {f"__editable__.{name}.pth": ""})
        machine.write(f"{name}/__init__.py", NO_IMPORT + source)
    assert verdicts(machine, "moved ==2.0", "silent ==1.0") == [True, True]


def test_an_editable_part_of_a_namespace(machine):
    finder = pytest.importorskip("setuptools.command.editable_wheel")._finder_template(
        "megatron_core", {"megatron.core": str(machine.site / "src/core")}, {"megatron": []}
    )
    machine.install("megatron_core", "0.12.0", {"__editable___megatron_finder.py": finder})
    machine.write("src/core/__init__.py", NO_IMPORT)
    machine.write("src/core/package_info.py", PACKAGE_INFO.format(16))
    code = """
        import __editable___megatron_finder as finder
        finder.install()
        print(compat.probe().megatron_core.version)
    """
    assert machine.output_of(code) == "0.16.0rc0"


def test_pips_record_beats_the_source_unless_that_only_adds_a_local_part(machine):
    files = {"torch/__init__.py": NO_IMPORT, "torch/version.py": "__version__ = '2.11.0+cu130'"}
    machine.install("torch", "2.11.0", files)
    machine.install("stale", "2.0", {"stale/__init__.py": "__version__ = '1.0'"})
    assert verdicts(machine, "torch ==2.11.0+cu130", "stale ==2.0") == [True, True]


def test_an_unknown_version_meets_only_the_empty_specifier(machine):
    machine.write("mine.py", NO_IMPORT)
    reason = "mine is installed, but its version is unknown"
    assert answers(machine, "mine", "mine >=0") == [(True, reason), (False, reason)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("absent", "2.9"), ValueError, "such as '>=2.9'"),
        (("pytest", ">=2.9 <3"), ValueError, "not a version specifier"),
        (("pytest", ">=two"), ValueError, "not a version specifier"),
        (("pytest>=8",), ValueError, "Give the name alone"),
        (("",), ValueError, "not a package's name"),
        (("pytest", 2.9), TypeError, "two strings"),
        ((["pytest"],), TypeError, "two strings"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        compat.installed(*arguments)
    assert isinstance(raised.value, compat.Error)


@pytest.mark.parametrize(("module", "name"), [("_pytest", "pytest"), ("rich.table", "rich")])
def test_real_packages_have_the_version_that_pip_gives(module, name):
    assert compat.installed(module).reason == f"{name} {metadata.version(name)} is installed"


def test_a_repeated_question_reads_no_file(monkeypatch):
    first = compat.installed("pytest", ">=8")
    monkeypatch.delattr(versions, "find_install")
    assert compat.installed("pytest", ">=8") == first


@pytest.mark.slow
def test_it_is_a_constant_under_torch_compile():
    body = """
    x = x + 1 if compat.installed("torch", ">=2") else x
    x = x + 10 if not compat.installed("absent") else x
    return x + 100 * bool(compat.installed("rich", "<1"))"""
    assert compiled(body) == ["12.0"] * 3
