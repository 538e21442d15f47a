"""`resolve`'s rules, on made-up installs where TE is absent, broken or odd."""

import pytest

import compat

OUTCOME = """
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        defaults = [compat.resolve(name, "default") for name in {names!r} * 2]
    print(set(defaults), [str(warning.message) for warning in caught])
    try:
        compat.resolve({names!r}[0])
    except compat.Unavailable as error:
        print(repr(error.__cause__), error)
"""


def outcome(machine, *names):
    """What calls with a default gave and warned of; and the cause and text of the error without."""
    return machine.output_of(OUTCOME.format(names=names)).split("\n", 1)


def test_an_absent_package_gives_the_default_in_silence(machine):
    defaults, error = outcome(machine, "QuantizedTensor", "transformers.Cache", "peft.LoraConfig")
    assert defaults == "{'default'} []"
    assert "Transformer Engine, which is not installed" in error


def test_a_broken_package_gives_the_default_with_one_warning(machine):
    machine.add_torch()
    machine.add_te(common="raise OSError('undefined symbol: cublasLtX')")
    defaults, error = outcome(machine, "QuantizedTensor", "Linear")
    assert defaults.startswith("{'default'}")
    assert defaults.count("newer cuBLAS") == 1
    assert error.startswith("OSError(")
    assert "nvidia-cublas" in error


def test_a_broken_te_leaves_other_packages_resolvable(machine):
    machine.add_torch()
    machine.add_te(common="raise OSError")
    machine.add_package("transformers", "5.0.0", "Cache = 'cache'")
    assert machine.output_of("print(compat.resolve('transformers.Cache'))") == "cache"


def test_a_module_that_fails_to_import_is_not_a_missing_name(machine):
    machine.add_torch()
    machine.add_te()
    machine.write("transformer_engine/pytorch/quantized_tensor.py", "import absent_dependency")
    defaults, error = outcome(machine, "QuantizedTensor")
    assert "absent_dependency" in defaults
    assert "fails: ModuleNotFoundError: No module named 'absent_dependency'" in error


def test_a_bare_name_never_comes_from_another_package(machine):
    machine.add_package("peft", "0.22.0", "Linear = 'peft'")
    assert machine.output_of("print(compat.resolve('Linear', None))") == "None"


def test_a_bare_name_avoids_a_deprecated_shim(machine):
    machine.add_torch()
    machine.add_te()
    machine.write("transformer_engine/pytorch/quantization.py", "FP8GlobalStateManager = 'new'")
    machine.write("transformer_engine/pytorch/fp8.py", "raise DeprecationWarning")
    assert machine.output_of("print(compat.resolve('FP8GlobalStateManager'))") == "new"


def test_a_path_means_what_it_means_to_a_plain_import(machine):
    machine.add_package("peft", "0.22.0", "from .version import version")
    machine.write("peft/version.py", "version = 'function'")
    machine.write("peft/tuners/__init__.py")
    code = """
        print(compat.resolve("peft.version"), compat.resolve("peft.version.version"))
        print(compat.resolve("peft.tuners").__name__)
    """
    assert machine.output_of(code).split() == ["function", "function", "peft.tuners"]


def test_a_misspelled_path_suggests_its_modules_names(machine):
    machine.add_package("peft", "0.22.0", "LoraConfig = 1")
    assert "Did you mean 'LoraConfig'?" in outcome(machine, "peft.LoRAConfg")[1]


def test_the_value_is_read_on_each_call(machine):
    machine.add_package("peft", "0.22.0", "flag = 1")
    code = """
        import peft
        print(compat.resolve("peft.flag"))
        peft.flag = 2
        print(compat.resolve("peft.flag"))
        del peft.flag
        print(compat.resolve("peft.flag", 3))
        peft.flag = 4
        import colorsys
        print(compat.resolve("peft.flag", 3))
    """
    assert machine.output_of(code).split() == ["1", "2", "3", "4"]


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("QuantisedTensor", "QuantizedTensor"), ("groupedlinear", "GroupedLinear")],
)
def test_an_unknown_name_suggests_near_ones(typo, meant):
    with pytest.raises(ImportError, match=f"Did you mean '{meant}'"):
        compat.resolve(typo)
    assert compat.resolve(typo, None) is None


@pytest.mark.parametrize(
    ("name", "error"), [("", ValueError), ("a..b", ValueError), (None, TypeError), ([], TypeError)]
)
def test_what_is_no_name_is_refused_even_with_a_default(name, error):
    with pytest.raises(error, match="such as 'Linear'"):
        compat.resolve(name, None)


@pytest.mark.parametrize("name", ["te.Linear", "tex.rmsnorm_fwd"])
def test_a_path_from_an_alias_is_refused_even_with_a_default(name):
    with pytest.raises(ValueError, match="a full path, such as 'transformer_engine"):
        compat.resolve(name, None)


def test_a_member_of_an_unknown_class_may_be_new():
    assert compat.resolve("BrandNewModule.forward", None) is None


def test_a_kernel_that_the_optimizers_export_has_a_bare_name(machine):
    machine.add_torch()
    machine.add_te()
    source = "from math import prod as multi_tensor_scale"
    machine.write("transformer_engine/pytorch/optimizers/__init__.py", source)
    assert machine.output_of("print(compat.resolve('multi_tensor_scale')([2, 3]))") == "6"


def test_adapt_leads_from_a_former_name_to_the_later_one():
    with pytest.raises(ValueError, match=r"adapt\('autocast'\), with 'recipe' for 'fp8_recipe'"):
        compat.adapt("transformer_engine.pytorch.fp8_autocast")


def test_adapt_does_not_take_a_namesake_for_tes_function():
    with pytest.raises(ValueError, match="no adapted form"):
        compat.adapt("transformers.models.llama.modeling_llama.apply_rotary_pos_emb")


def test_adapt_lists_what_it_has():
    with pytest.raises(ValueError, match="there is one for apply_rotary_pos_emb, autocast"):
        compat.adapt("Linear")


def test_an_ambiguous_name_lists_its_objects_even_with_a_default():
    with pytest.raises(
        ValueError, match=r"(?s)several objects.*peft\.tuners\.lora\.bnb\.Linear4bit"
    ):
        compat.resolve("Linear4bit", None)


def test_a_path_that_works_as_written_needs_no_catalogue(machine):
    machine.add_package("peft", "0.22.0", "LoraConfig = 1")
    code = """
        from compat._registry.catalogue.queries import load
        compat.resolve("peft.LoraConfig")
        print(load.cache_info().currsize)
        compat.resolve("QuantizedTensor", None)
        print(load.cache_info().currsize)
    """
    assert machine.output_of(code).split() == ["0", "1"]


def test_a_lazy_import_that_fails_on_another_attribute_is_no_missing_name(machine):
    machine.add_package("peft", "0.22.0", "import os\ndef __getattr__(name): return os.no_such")
    assert "fails: AttributeError" in outcome(machine, "peft.Lazy")[1]


def test_a_name_may_start_with_a_module_of_the_top_level(machine):
    machine.add_torch()
    machine.add_te()
    machine.write("transformer_engine/pytorch/ops/__init__.py", "SiLU = 'op'")
    assert machine.output_of("print(compat.resolve('ops.SiLU'))") == "op"
