"""`resolve` on whichever TE is installed, judged by plain imports and the release history."""

import importlib
import warnings

import pytest

import compat

pytestmark = pytest.mark.te
P = "transformer_engine.pytorch"


def since(minor):
    return compat.probe().te.version.release >= (2, minor)


def plain(module, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return getattr(importlib.import_module(f"{P}.{module}".rstrip(".")), name)


def assert_all_give(expected, *names):
    for name in names:
        assert compat.resolve(name) is expected, name


@pytest.mark.parametrize("name", ["QuantizedTensor", "Quantizer"])
def test_quantized_tensor_under_every_path(name):
    expected = plain("quantized_tensor" if since(10) else "tensor.quantized_tensor", name)
    homes = ("", "tensor.", "quantized_tensor.", "tensor.quantized_tensor.")
    assert_all_give(expected, name, *(f"{P}.{home}{name}" for home in homes))
    assert issubclass(
        plain("tensor.float8_tensor", "Float8Tensor"), compat.resolve("QuantizedTensor")
    )


def test_the_storage_base_class_under_both_names():
    names = ("QuantizedTensorBase", "QuantizedTensorStorage")
    if not since(4):
        with pytest.raises(compat.Unavailable, match=r"It is in 2\.4\.0 to"):
            compat.resolve(names[0])
        return
    home = "quantized_tensor" if since(10) else "tensor.quantized_tensor"
    paths = (f"{P}.tensor.quantized_tensor.{names[0]}", f"{P}.quantized_tensor.{names[1]}")
    assert_all_give(plain(home, names[since(9)]), *names, *paths)


@pytest.mark.parametrize("name", ["Float8Tensor", "MXFP8Tensor"])
def test_each_formats_storage_under_both_names(name):
    module = f"{name.removesuffix('Tensor').lower()}_tensor"
    old = (f"tensor._internal.{module}_base", f"{name}Base")
    new = (f"tensor.storage.{module}_storage", f"{name}Storage")
    expected = plain(*(new if since(9) else old))
    assert_all_give(expected, old[1], new[1], ".".join((P, *old)), ".".join((P, *new)))
    assert issubclass(compat.resolve(name), expected)


@pytest.mark.parametrize("name", ["fp8_autocast", "fp8_model_init", "FP8GlobalStateManager"])
def test_the_fp8_modules_names(name):
    expected = plain("quantization" if since(9) else "fp8", name)
    assert_all_give(expected, name, f"{P}.fp8.{name}", f"{P}.quantization.{name}")


def test_a_renamed_method_and_an_attribute_of_a_moved_class():
    manager = plain("fp8", "FP8GlobalStateManager")
    enter = manager.autocast_enter if since(9) else manager.fp8_autocast_enter
    assert compat.resolve("FP8GlobalStateManager.fp8_autocast_enter") == enter
    assert compat.resolve(f"{P}.quantization.FP8GlobalStateManager.autocast_enter") == enter
    assert compat.resolve(f"{P}.quantization.FP8GlobalStateManager.reset") == manager.reset


def test_mutable_state_is_read_where_te_keeps_it(monkeypatch):
    manager = plain("fp8", "FP8GlobalStateManager")
    where = (manager.quantization_state, "fp8_enabled") if since(15) else (manager, "FP8_ENABLED")
    for enabled in (True, False):
        monkeypatch.setattr(*where, enabled)
        assert manager.is_fp8_enabled() is enabled
        paths = (f"{P}.fp8.FP8GlobalStateManager.FP8_ENABLED", "FP8GlobalStateManager.FP8_ENABLED")
        assert_all_give(enabled, *paths)


@pytest.mark.parametrize(
    ("name", "module", "first", "last"),
    [
        ("autocast", "quantization", 9, 99),
        ("quantized_model_init", "quantization", 9, 99),
        ("get_workspace", "module.base", 0, 9),
        ("get_multi_stream_cublas_workspace", "module.base", 0, 9),
        ("get_cublas_workspace", "cpp_extensions.gemm", 10, 99),
    ],
)
def test_a_rename_with_other_arguments_is_not_followed(name, module, first, last):
    if since(first) and not since(last + 1):
        assert_all_give(plain(module, name), name, f"{P}.{module}.{name}")
        return
    for spelling in (name, f"{P}.{module}.{name}"):
        with pytest.raises(compat.Unavailable, match=r"compat\.adapt\("):
            compat.resolve(spelling)
        assert compat.resolve(spelling, None) is None


def test_the_top_level_export_wins_and_a_full_path_is_taken_as_written():
    for name in ("Linear", "GroupedLinear", "LayerNorm", "checkpoint"):
        assert compat.resolve(name) is plain("", name)
    assert compat.resolve(f"{P}.ops.Linear") is plain("ops", "Linear") is not plain("", "Linear")


def test_rope_wherever_it_lives():
    home = (
        "attention.rope" if since(3) else "dot_product_attention.rope" if since(2) else "attention"
    )
    name = "apply_rotary_pos_emb"
    assert_all_give(plain(home, name), name, f"{P}.attention.{name}", f"{P}.attention.rope.{name}")
