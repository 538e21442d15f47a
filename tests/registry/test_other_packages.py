"""`resolve` and `accepts` on paths in Megatron Core and in packages that the catalog lacks."""

import logging
import sys

import pytest

import compat
from compat._registry.names import ALSO_PACKAGES, path_from_bare
from tests.registry.test_resolve_rules import outcome
from tools.te_installs import write_metadata

ADAM = "apex.optimizers.FusedAdam"
OLD_RANDOM = "megatron.core.tensor_parallel.random"
NEW_RANDOM = "megatron.core.activation_policy.recompute.checkpointing"


def add_megatron(machine, version, files):
    write_metadata(machine.site, "megatron_core", version)
    for module, source in {"megatron.core.__init__": "", **files}.items():
        machine.write(f"{module.replace('.', '/')}.py", source)


@pytest.mark.parametrize("name", [ADAM, "megatron.core.mpu", "megatron.training.get_args"])
def test_an_absent_package_gives_the_default_in_silence(machine, name):
    defaults, error = outcome(machine, name)
    assert defaults == "{'default'} []"
    assert "which is not installed" in error
    assert compat.accepts(name, "lr") is False


@pytest.mark.parametrize("failure", ["raise OSError('no symbol')", "raise SystemExit('no symbol')"])
def test_a_broken_package_is_tried_once_and_warns_once(machine, failure):
    machine.add_package("apex", "0.1", f"open('tries', 'a').write('.')\n{failure}")
    defaults, error = outcome(machine, ADAM, "apex.normalization", "apex")
    assert defaults.startswith("{'default'}")
    assert defaults.count("apex 0.1 is broken") == 1
    assert error.startswith(failure.removeprefix("raise "))
    assert (machine.site / "tries").read_text() == "."


def test_a_failing_module_is_told_from_a_missing_name(machine):
    machine.add_package("apex", "0.1", "amp = 1")
    machine.write("apex/optimizers.py", "import amp_C")
    defaults, error = outcome(machine, ADAM)
    assert defaults.count("No module named 'amp_C'") == 1
    assert error.startswith("ModuleNotFoundError(")
    defaults, error = outcome(machine, "apex.ampp")
    assert defaults == "{'default'} []"
    assert "does not exist in apex 0.1. Did you mean 'amp'?" in error


def test_a_broken_package_in_a_namespace_leaves_its_neighbor_alone(machine):
    add_megatron(machine, "0.16.0", {"megatron.core.mpu": "size = 8"})
    machine.write("megatron/training/__init__.py", "import wandb")
    defaults, _ = outcome(machine, "megatron.training.get_args", "megatron.training.pretrain")
    assert defaults.count("is broken") == 1
    assert machine.output_of("print(compat.resolve('megatron.core.mpu.size'))") == "8"


def test_a_package_that_arrives_later_is_found(machine):
    machine.write("checkout/megatron/core/__init__.py", "size = 8")
    code = """
        import sys, types
        names = "megatron.core.size", "made_up.size"
        print(*(compat.resolve(name, None) for name in names))
        sys.path.append("checkout")
        sys.modules["made_up"] = types.ModuleType("made_up")
        sys.modules["made_up"].size = 4
        print(*(compat.resolve(name, None) for name in names))
    """
    assert machine.output_of(code).split() == ["None", "None", "8", "4"]


def test_megatron_from_an_editable_installs_import_hook(machine):
    machine.write("megatron/bridge/__init__.py")
    machine.write("checkout/core/__init__.py", "size = 8")
    code = """
        import sys
        from importlib.machinery import PathFinder
        class Hook:
            def find_spec(name, *_):
                return PathFinder.find_spec(name, ["checkout"]) if name == "megatron.core" else None
        sys.meta_path.append(Hook)
        print(compat.resolve("megatron.core.size"))
    """
    assert machine.output_of(code) == "8"


@pytest.mark.slow
def test_a_whole_package(machine):
    names = ["transformer_engine", "transformer_engine.pytorch", "flash_attn", "PIL.Image"]
    code = f"print(*(getattr(compat.resolve(name, None), '__name__', None) for name in {names}))"
    assert machine.output_of(code).split() == ["None"] * 4
    machine.add_torch()
    machine.add_te()
    machine.add_package("flash_attn", "2.8.3")
    machine.add_package("PIL", "11.0")
    machine.write("PIL/Image.py")
    assert machine.output_of(code).split() == names


def test_a_bare_name_wins_over_a_package_of_that_name(machine):
    machine.add_torch()
    machine.add_te()
    for name in ("ops", "triton", "brand_new"):
        machine.add_package(name, "1.0", "SiLU = language = pad = 'package'")
    machine.write("transformer_engine/pytorch/ops/__init__.py", "SiLU = 'te'")
    machine.write("transformer_engine/pytorch/new.py", "brand_new = 'te'")
    machine.write("transformer_engine/pytorch/triton/__init__.py", "unlisted = 'te'")
    machine.write("transformer_engine/pytorch/triton/pad.py", "pad = 'te'")
    names = ["ops.SiLU", "brand_new", "triton.pad.pad", "triton.unlisted", "triton.language"]
    code = f"print(*map(compat.resolve, {names}), compat.resolve('triton').__package__)"
    assert machine.output_of(code) == "te te te te package transformer_engine.pytorch.triton"


def test_the_catalog_takes_no_further_packages_name():
    """If a new release fails this, add the name to ALSO_PACKAGES."""
    common = (
        "accelerate aiter apex bitsandbytes causal_conv1d cudnn datasets deep_ep deepspeed einops "
        "fla flash_attn flashinfer grouped_gemm mamba_ssm modelopt numpy nvidia nvtx safetensors "
        "tokenizers torch torchao wandb"
    )
    public = {name for name in sys.stdlib_module_names if name[0] != "_"}
    assert set(filter(path_from_bare, {*common.split(), *public})) <= set(ALSO_PACKAGES)
    assert compat.resolve("logging.getLogger") is logging.getLogger


def test_another_packages_path_loads_only_the_catalog_of_te(machine):
    code = """
        from compat._registry.catalogue.queries import load
        compat.resolve("flash_attn.flash_attn_func", None)
        print(load.cache_info().currsize)
    """
    assert machine.output_of(code) == "1"


@pytest.mark.parametrize(("version", "home"), [("0.16.0", OLD_RANDOM), ("0.21.0", NEW_RANDOM)])
def test_megatrons_moved_name_resolves_by_either_path(machine, version, home):
    add_megatron(machine, version, {home: "def checkpoint(function, *args): ..."})
    code = f"""
        for module in {OLD_RANDOM!r}, {NEW_RANDOM!r}:
            name = module + ".checkpoint"
            print(compat.resolve(name).__module__, compat.accepts(name, "function"))
    """
    assert machine.output_of(code).splitlines() == [f"{home} True"] * 2


def test_megatrons_name_is_found_where_a_fork_has_put_it(machine):
    source = "def get_model_config(model): ..."
    add_megatron(machine, "0.99.0", {"megatron.core.models": source})
    code = "print(compat.resolve('megatron.core.utils.get_model_config').__module__)"
    assert machine.output_of(code) == "megatron.core.models"


def test_megatrons_absent_name_lists_its_releases(machine):
    add_megatron(machine, "0.16.0", {})
    _, error = outcome(machine, "megatron.core.distributed.custom_fsdp")
    assert "does not exist in Megatron Core 0.16.0. It is in 0.12.0 to 0.13.1." in error


@pytest.mark.slow
def test_check_takes_a_packages_name_for_no_typo(machine):
    names = ("flash_attn", "apex", "deep_ep", "triton.language", ADAM, "moe_permutte")
    calls = (f"compat.resolve({name!r}, None)" for name in names)
    machine.write("user.py", "\n".join(("import compat", *calls)))
    findings = machine.python("-m", "compat", "check", "user.py").stdout
    assert [name for name in names if repr(name) in findings] == ["moe_permutte"]


def test_accepts_on_torch():
    pytest.importorskip("torch")
    assert compat.accepts("torch.optim.AdamW", "fused")
    assert not compat.accepts("torch.optim.AdamW", "adam_w_mode")
    assert compat.accepts("torch.nn.Linear.to_empty", "recurse")
    attention = "torch.nn.functional.scaled_dot_product_attention"
    assert compat.accepts(attention, "enable_gqa")
    with pytest.raises(NotImplementedError, match="Cannot tell"):
        compat.accepts(attention, "query")  # which it takes; its docstring is no full signature
    assert not compat.accepts("torch._C._distributed_c10d.HashStore.set_timeout", "seconds")


@pytest.mark.slow
def test_compiled_code_traces_a_first_call():
    torch = pytest.importorskip("torch")

    def step(x):
        fused = compat.resolve("absent_kernels.fused_gelu", None)
        gelu = fused or compat.resolve("torch.nn.functional.gelu")
        is_tanh = compat.accepts("torch.nn.GELU", "approximate")
        return compat.resolve("torch.ops.aten.neg")(gelu(x, approximate="tanh" * is_tanh))

    x = torch.linspace(-2, 2, 9)
    compiled = torch.compile(step, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), -torch.nn.functional.gelu(x, approximate="tanh"))


@pytest.mark.parametrize("name", ["no_such_package.Linear", "json.no_such_module.Linear"])
def test_a_handler_for_a_missing_module_catches_its_lookup(name):
    with pytest.raises(ModuleNotFoundError) as caught:
        compat.resolve(name)
    assert isinstance(caught.value, compat.Unavailable)
