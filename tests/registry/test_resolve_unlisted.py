"""`resolve` on forks and dev builds, whose layout no release has."""

import pytest

P = "transformer_engine/pytorch"
ROPE = """
    def apply_rotary_pos_emb(t, freqs, tensor_format="sbhd", fused=False, cu_seqlens=None):
        return "rope"
"""
OUTCOME = """
    try:
        print(compat.resolve({!r})(1, 2))
    except compat.Error as error:
        print(type(error).__name__, error)
"""
OLD_PATH = "transformer_engine.pytorch.attention.rope.apply_rotary_pos_emb"


@pytest.fixture
def fork(machine):
    machine.add_torch()
    machine.add_te("2.99.0.dev0+abc")
    machine.write(f"{P}/explosive.py", "raise SystemExit('every module was imported')")
    return machine


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", OLD_PATH])
def test_a_moved_name_is_found_by_reading_the_sources(fork, name):
    fork.write(f"{P}/new/place.py", ROPE)
    assert fork.output_of(OUTCOME.format(name)) == "rope"


@pytest.mark.parametrize(
    "stranger",
    [
        "def apply_rotary_pos_emb(q, k): ...",
        "class apply_rotary_pos_emb: ...",
        "apply_rotary_pos_emb = 1",
    ],
)
def test_a_stranger_of_the_same_name_is_not_taken(fork, stranger):
    fork.write(f"{P}/other.py", stranger)
    assert "does not exist in" in fork.output_of(OUTCOME.format(OLD_PATH))
    fork.write(f"{P}/new.py", ROPE.replace("=None)", "=None, cp_size=1, cp_rank=0, interleaved=0)"))
    assert fork.output_of(OUTCOME.format(OLD_PATH)) == "rope"


def test_of_two_that_look_alike_neither_is_taken(fork):
    fork.write(f"{P}/one.py", ROPE)
    fork.write(f"{P}/two.py", ROPE)
    assert fork.output_of(OUTCOME.format(OLD_PATH)).startswith("Absent")


@pytest.mark.parametrize("flaw", ["import absent_dependency", "def ("])
def test_a_new_home_that_fails_to_import_is_no_missing_name(fork, flaw):
    fork.write(f"{P}/new.py", f"{ROPE}\n    {flaw}")
    assert "fails: " in fork.output_of(OUTCOME.format(OLD_PATH))


def test_an_abandoned_home_that_fails_to_import_is_passed_over(fork):
    fork.write(f"{P}/attention/rope.py", "raise ImportError('moved')")
    fork.write(f"{P}/new.py", ROPE)
    assert fork.output_of(OUTCOME.format("apply_rotary_pos_emb")) == "rope"
    assert "ImportError: moved" in fork.output_of(OUTCOME.format(OLD_PATH))


@pytest.mark.slow
def test_a_name_that_only_the_install_has(fork):
    fork.write(f"{P}/one.py", "def brand_new(a, b): return a + b")
    assert fork.output_of(OUTCOME.format("brand_new")) == "3"
    fork.write(f"{P}/two.py", "def brand_new(a, b): return a - b")
    assert "pytorch.one.brand_new\n" in fork.output_of(OUTCOME.format("brand_new"))
    fork.write(f"{P}/__init__.py", "from .two import brand_new")
    assert fork.output_of(OUTCOME.format("brand_new")) == "-1"


def test_a_path_that_no_release_had_is_not_guessed_at(fork):
    fork.write(f"{P}/attention/rope.py", ROPE)
    outcome = fork.output_of(OUTCOME.format("transformer_engine.pytorch.jit.apply_rotary_pos_emb"))
    assert f"Did you mean {OLD_PATH!r}?" in outcome


def test_a_name_of_amds_fork(fork):
    assert "Only some builds of AMD's fork" in fork.output_of(OUTCOME.format("MXFP4Tensor"))
    fork.write(f"{P}/tensor/mxfp4_tensor.py", "MXFP4Tensor = max")
    assert fork.output_of(OUTCOME.format("MXFP4Tensor")) == "2"


def test_a_name_alone_does_not_bring_back_what_is_long_gone(fork):
    fork.write(f"{P}/other.py", "_cublas_workspace = max")
    assert fork.output_of(OUTCOME.format("_cublas_workspace")).startswith("Absent")
