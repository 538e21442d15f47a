"""Tensor parallelism and FSDP2, on two processes that share one GPU over gloo."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import compat
from compat._selftest.cases.lora import (
    BF16,
    HIDDEN,
    INNER,
    adapter_parameters,
    build,
    sample,
    trained,
    with_large_updates,
)
from compat._selftest.cases.recipes import precision
from compat._selftest.suite import error
from tests.ranks import on_two_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.te]
SPLIT = {"parameters_split": {"q": INNER - 128, "k": 128}}
LAYERS = [
    ("Linear", "column", {}),
    ("Linear", "row", {}),
    ("LayerNormLinear", "column", {}),
    ("LayerNormLinear", "column", SPLIT),
    ("LayerNormMLP", "both", {}),
    ("TransformerLayer", "both", {}),
    ("TransformerLayer", "both", {"qkv_weight_interleaved": False}),
]


def own(tensor, dim, segments=1):
    """This rank's half of each segment."""
    cut = tensor.chunk if isinstance(segments, int) else tensor.split
    return torch.cat([part.chunk(2, dim)[dist.get_rank()] for part in cut(segments, dim)], dim)


def shard(name, whole, shape, options):
    """A rank's part of a whole module's parameter, or of its gradient."""
    if whole.shape == shape:
        return whole
    segments = len(whole) // INNER if "fc1" in name else 1
    if "qkv" in name and not options.get("qkv_weight_interleaved", True):
        segments = [HIDDEN, 64, 64]
    elif "lora_B" in name and "parameters_split" in options:
        segments = list(options["parameters_split"].values())
    return own(whole, 0 if whole.shape[0] != shape[0] else 1, segments)


def parallel_like(whole, kind, mode, sequence_parallel, options):
    layout = {"set_parallel_mode": True} if mode == "both" else {"parallel_mode": mode}
    layout |= {"tp_group": dist.group.WORLD, "tp_size": 2, "sequence_parallel": sequence_parallel}
    module = build(kind, **layout, **options)
    for name, parameter in module.named_parameters():
        parameter.data.copy_(shard(name, whole.get_parameter(name), parameter.shape, options))
    return module


def compare(folder, layer, sequence_parallel, recipe):
    kind, mode, options = layer
    whole, x = trained(build(kind, **options)), sample()
    module = parallel_like(whole, kind, mode, sequence_parallel, options)
    compat.save_adapter(whole, folder / f"whole{dist.get_rank()}")
    compat.load_adapter(module, folder / f"whole{dist.get_rank()}")

    def part(tensor, is_split):
        segments = list(options.get("parameters_split", {}).values()) or 1
        if is_split:
            return own(tensor, -1, segments)
        return own(tensor, 0) if sequence_parallel else tensor

    own_x = part(x.detach(), mode == "row").requires_grad_()
    with precision(recipe):
        out, expected = module(own_x), whole(x)
    grad = torch.randn(expected.shape, generator=torch.Generator("cuda").manual_seed(2), **BF16)
    expected.backward(grad)
    out.backward(part(grad, mode == "column"))
    errors = {
        "out": error(out, part(expected, mode == "column")),
        "x": error(own_x.grad, part(x.grad, mode == "row")),
    }
    for name, parameter in adapter_parameters(module).items():
        errors[name] = error(
            parameter.grad, shard(name, whole.get_parameter(name).grad, parameter.shape, options)
        )
    case = (layer, sequence_parallel, recipe)
    assert max(errors.values()) < (0.08 if recipe else 0.012), (case, errors)

    compat.save_adapter(module, folder / "gathered")
    files = (
        folder / name / "adapter_model.safetensors"
        for name in ("gathered", f"whole{dist.get_rank()}")
    )
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)
    compat.merge_lora(module)
    assert error(module(own_x), part(whole(x), mode == "column")) < 0.02


def same_on_both(tensor):
    other = tensor.detach().clone()
    dist.broadcast(other, 0)
    return torch.equal(other, tensor)


def replicas_stay_equal(mode, sequence_parallel):
    """Though each rank has its own seed, and so its own dropout."""
    module = parallel_like(build("Linear"), "Linear", mode, sequence_parallel, {})
    torch.manual_seed(dist.get_rank())
    compat.apply_lora(module, "all-linear", dropout=0.3)
    a, b = adapter_parameters(module).values()
    assert same_on_both(a if mode == "column" else b)
    x = sample().detach()
    x = own(x, -1) if mode == "row" else own(x, 0) if sequence_parallel else x
    b.data.fill_(0.3)
    module(x.requires_grad_()).float().square().sum().backward()
    assert same_on_both(a.grad if mode == "column" else b.grad)
    assert mode == "row" or sequence_parallel or same_on_both(x.grad)


def tensor_parallel(folder):
    for layer, sequence_parallel in product(LAYERS, (False, True)):
        compare(folder, layer, sequence_parallel, None)
    for layer, sequence_parallel in product(LAYERS[:3], (False, True)):
        compare(folder, layer, sequence_parallel, "Float8CurrentScaling")
    for case in product(("column", "row"), (False, True)):
        replicas_stay_equal(*case)


def test_tensor_and_sequence_parallel_adapters_equal_one_process_s(tmp_path):
    on_two_ranks(tensor_parallel, tmp_path)


def fully_sharded(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    whole = nn.Sequential(build("TransformerLayer"))
    base = {name: parameter.detach() for name, parameter in whole.named_parameters()}
    model = nn.Sequential(build("TransformerLayer", device="meta"))
    for module in (whole, model):
        torch.manual_seed(0)
        compat.apply_lora(module, "all-linear")
    mesh = init_device_mesh("cuda", (2,))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh)
    model.to_empty(device="cuda")
    for name, parameter in model.named_parameters():
        if name in base:
            parameter.detach().to_local().copy_(own(base[name], 0))
        else:
            assert torch.equal(parameter.to_local(), own(whole.get_parameter(name), 0))
    compat.save_adapter(with_large_updates(whole), folder / str(dist.get_rank()))
    compat.load_adapter(model, folder / str(dist.get_rank()))
    x = sample().detach()
    whole(x).float().square().mean().backward()
    model(own(x, 1)).float().square().mean().backward()
    for name, parameter in adapter_parameters(model).items():
        assert error(parameter.grad.to_local(), own(whole.get_parameter(name).grad, 0)) < 0.02, name


def test_fused_modules_patched_on_the_meta_device_train_under_fsdp2(tmp_path):
    on_two_ranks(fully_sharded, tmp_path)
