"""Quantized experts under FSDP2 on gloo ranks, against the same model in one process."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import compat
from compat._backends.quantized.weight import quantized_as
from compat._quant.formats import FORMATS
from compat._training.fsdp import fit_to_shards
from tests.hf.test_experts import assert_close, experts_in, moe
from tests.hf.test_experts_lora import logits
from tests.hf.test_fsdp_ranks import assert_trains_as, mesh
from tests.lora.models import as_if_trained
from tests.quantized.comparing import same_bytes
from tests.ranks import on_ranks, on_two_ranks

pytestmark = pytest.mark.slow
NAMES = sorted({format.name for format in FORMATS.values() if format.name})


def quantized(format="nvfp4", model_type="qwen3_moe", lora=("experts", "q_proj"), **fields):
    model = moe(model_type, **{"num_hidden_layers": 2} | fields)
    compat.use_experts(model, quantize=format)
    if lora:
        torch.manual_seed(0)
        compat.apply_lora(model, lora, r=4)
        as_if_trained(model)
    return model.train()


def sharded(model, **options):
    model = copy.deepcopy(model)
    compat.apply_fsdp(model, mesh=options.pop("mesh", None) or mesh(), **options)
    return model


def zeroed(model):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.detach().copy_(torch.zeros(parameter.shape))
    return model


def packed(model):
    return {name: p for name, p in model.named_parameters() if compat.is_quantized(p)}


def held_bytes(weights):
    """By their storage, which a view of the whole weight would keep alive."""
    locals_ = (w.to_local() if isinstance(w, DTensor) else w for w in weights)
    return sum(part.untyped_storage().nbytes() for w in locals_ for part in w._packed.tensors)


def assert_same_codes(model, whole):
    gathered = {name: weight.full_tensor() for name, weight in packed(model).items()}
    assert gathered.keys() == packed(whole).keys() != set()
    assert all(same_bytes(gathered[name], weight) for name, weight in packed(whole).items())


class Wire(TorchDispatchMode):
    received = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "allgather" in func.name():
            self.received += args[0].nbytes
        return func(*args, **kwargs or {})


def every_format():
    for index, format in enumerate(NAMES):
        whole = quantized(format, ("qwen3_moe", "gpt_oss")[index % 2])
        model = sharded(whole, reshard_after_forward=index % 4 < 2)
        assert 2 * held_bytes(packed(model).values()) == held_bytes(packed(whole).values())
        if index % 3 == 0:
            compat.enable_recompute(model)
        gathered = []
        experts_in(model)[0].register_forward_pre_hook(
            lambda module, _, seen=gathered: seen.append(module.down_proj)
        )
        assert_trains_as(model, whole)
        assert {weight.shape for weight in gathered} == {experts_in(whole)[0].down_proj.shape}
        assert held_bytes(gathered) == 0
        with Wire() as wire:
            model.model.layers[0].unshard()
        assert wire.received == sum(p.nbytes for p in whole.model.layers[0].parameters())
        model.model.layers[0].reshard()
        assert_same_codes(model, whole)


def test_in_every_format_a_rank_holds_half_and_trains_as_one_process():
    on_two_ranks(every_format)


def by_hand(model, **options):
    for unit in (*experts_in(model), *model.model.layers, model):
        fully_shard(unit, **{"mesh": mesh()} | options)
    return model


def other_options():
    whole = quantized()
    assert_trains_as(by_hand(copy.deepcopy(whole)), whole)
    assert_trains_as(sharded(whole, offload_policy=CPUOffloadPolicy(pin_memory=False)), whole)

    by_columns = {"shard_placement_fn": lambda p: Shard(p.ndim - 1)}
    assert_trains_as(sharded(whole, **by_columns), whole)
    with pytest.raises(compat.Error, match=r"only by expert"):
        by_hand(copy.deepcopy(whole), **by_columns)

    model = sharded(whole, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for parameter in (rounded := copy.deepcopy(whole)).parameters():
        parameter.data = parameter.data.bfloat16()  # and not RoPE's buffers
    assert torch.equal(logits(model), logits(rounded))

    model = copy.deepcopy(whole)
    compat.apply_fsdp(model, mesh=mesh(), ignored_params=set(packed(model).values()))
    assert held_bytes(packed(model).values()) == held_bytes(packed(whole).values())
    assert_trains_as(model, whole)


def test_other_ways_to_shard():
    on_two_ranks(other_options)


def trains_on_one_batch(model, whole):
    for unit in (model, *model.model.layers):  # torch 2.8's gloo sums when it is asked to average
        unit.set_force_sum_reduction_for_comms(True)
    for net in (model, whole, model):  # the second step refills what the first has freed
        net.zero_grad()
        ids = torch.arange(12)[None]
        net(ids, labels=ids, use_cache=False).loss.backward()
    grads = {n: p.grad.full_tensor() for n, p in model.named_parameters() if p.requires_grad}
    assert_close(grads, {n: p.grad for n, p in whole.named_parameters() if p.requires_grad})


def uneven_and_replicated(folder):
    names = ("replicate", "shard")
    whole = quantized("int4", num_experts=5)
    compat.save_checkpoint(whole, folder / "whole")
    # The ranks hold 2, 2, 1 and 0 experts; then 3 and 2; then all.
    for shape in ((4,), (2, 2), (4, 1)):
        grid = init_device_mesh("cpu", shape, mesh_dim_names=names[-len(shape) :])
        trains_on_one_batch(model := sharded(whole, mesh=grid), whole)
        assert_same_codes(model, whole)
        model = sharded(copy.deepcopy(whole).to("meta"), mesh=grid).to_empty(device="cpu")
        compat.load_checkpoint(model, folder / "whole")
        trains_on_one_batch(model, whole)
        with compat.install_state_dict_hooks(model):
            model.load_state_dict(model.state_dict())
        assert_same_codes(model, whole)
    with pytest.warns(UserWarning, match="each rank keeps those whole"):
        model = sharded(whole, mesh=init_device_mesh("cpu", (4,)), reshard_after_forward=2)
    trains_on_one_batch(model, whole)


def test_experts_that_the_ranks_do_not_divide_and_hsdp(tmp_path):
    on_ranks(4, uneven_and_replicated, tmp_path)


def saves_and_resumes(folder, format, model_type):
    whole = quantized(format, model_type)
    model, expected = sharded(whole), logits(whole)
    logits(model)  # which leaves the root gathered

    def resumed(load):
        logits(other := sharded(zeroed(whole)))
        load(other)
        assert_same_codes(other, whole)
        assert_close(logits(other), expected)

    def from_dcp(other, name):
        dcp.load(state := get_model_state_dict(other), checkpoint_id=folder / name)
        set_model_state_dict(other, state)

    def from_full(other, broadcast=False):
        other.reshard()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        state = {} if broadcast and dist.get_rank() else dict(full)
        set_model_state_dict(other, state, options=options)

    compat.save_checkpoint(model, folder / "portable")
    resumed(partial(compat.load_checkpoint, path=folder / "portable"))
    compat.load_checkpoint(one := zeroed(whole), folder / "portable")
    assert_same_codes(model, one)

    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "codes")
    resumed(partial(from_dcp, name="codes"))
    resumed(lambda other: other.load_state_dict(model.state_dict() | packed(whole)))
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert all(same_bytes(full[name], weight) for name, weight in packed(whole).items())
    resumed(from_full)
    from_full(model, broadcast=True)  # as Trainer resumes

    with compat.install_state_dict_hooks(model):
        assert not any(map(compat.is_quantized, model.state_dict().values()))
        dcp.save(get_model_state_dict(model), checkpoint_id=folder / "values")
        from_dcp(model, "values")
    assert_same_codes(model, whole)
    for name in ("codes", "values"):
        compat.load_checkpoint(
            plain := moe(model_type, num_hidden_layers=2), folder / name, strict=False
        )
        assert_close(logits(plain), logits(quantized(format, model_type, lora=())))


def test_every_way_to_save_and_resume(tmp_path):
    on_two_ranks(saves_and_resumes, tmp_path, "mxfp4", "gpt_oss")


def undoes():
    plain, model = (moe(num_hidden_layers=2).train() for _ in range(2))
    with compat.use_experts(model, quantize="int4"):
        compat.apply_fsdp(model, mesh=mesh())
        assert_trains_as(model, trained := quantized("int4", lora=()))
    own = {name: p for name, p in trained.state_dict().items() if not compat.is_quantized(p)}
    plain.load_state_dict(own, strict=False)
    assert not packed(model)
    assert_trains_as(model, plain)


def adapts_after_sharding(folder):
    whole = quantized(lora=["experts"])
    compat.save_adapter(whole, start := folder / str(dist.get_rank()))
    compat.load_adapter(model := sharded(quantized(lora=())), start)
    assert_trains_as(model, whole)
    compat.save_adapter(model, folder / "trained")
    compat.load_adapter(one := quantized(lora=()), folder / "trained")
    assert_close(logits(one), logits(whole))
    with pytest.raises(compat.Error, match=r"sharded.*whole model"):
        compat.merge_lora(model)
    compat.remove_lora(model)
    assert not any(weight.requires_grad for weight in packed(model).values())


def changes_after_sharding(folder):
    adapts_after_sharding(folder)
    undoes()


def test_adapters_and_an_undo_that_come_after_sharding(tmp_path):
    on_two_ranks(changes_after_sharding, tmp_path)


def loads_a_full_state_dict():
    whole, options = quantized("mxfp4"), partial(StateDictOptions, full_state_dict=True)
    replicas = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = sharded(zeroed(whole), mesh=replicas)
    set_model_state_dict(model, whole.state_dict(), options=options())
    assert_same_codes(model, whole)

    model = sharded(copy.deepcopy(whole).to("meta"))
    state = {} if dist.get_rank() else whole.state_dict()
    set_model_state_dict(model, state, options=options(broadcast_from_rank0=True))
    assert packed(model).keys() == packed(whole).keys()
    for name, weight in packed(whole).items():
        loaded = model.get_parameter(name).full_tensor()
        assert torch.equal(compat.dequantize(loaded), compat.dequantize(weight))


def test_a_full_state_dict_loads_into_replicas_and_from_one_rank_into_the_meta_device():
    on_two_ranks(loads_a_full_state_dict)


def assigns_other_weights():
    whole = quantized(lora=())
    factors = {
        name: quantized_as(weight.mT, FORMATS["nvfp4_factor"], weight._packed.has_halves).mT
        for name, weight in packed(whole).items()
    }
    logits(model := sharded(whole))
    model.load_state_dict(factors, strict=False, assign=True)
    assert_close(logits(model), logits(whole))

    logits(model := by_hand(copy.deepcopy(whole)))
    factors = {name: distribute_tensor(w, mesh(), [Shard(0)]) for name, w in factors.items()}
    model.load_state_dict(factors, strict=False, assign=True)
    assert_close(logits(model), logits(whole))

    for module in model.modules():  # as in a module of the user's own, which has no hook of ours
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if hook.hook is fit_to_shards]:
            del hooks[key]
    model.load_state_dict(factors, strict=False, assign=True)
    with pytest.raises(compat.Error, match="without `assign`"):
        logits(model)


def test_an_assigned_weight_is_never_read_in_the_format_of_the_one_before():
    on_two_ranks(assigns_other_weights)


def compiles_on_one_rank():
    whole = quantized()
    model = sharded(whole, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    for layer in model.model.layers:
        layer.mlp.compile(backend="aot_eager")
    trains_on_one_batch(model, whole)


def test_a_compiled_model_on_a_mesh_of_one_rank():
    on_ranks(1, compiles_on_one_rank)
