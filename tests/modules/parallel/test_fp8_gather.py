"""Which weights FSDP2 gathers in FP8, in what bytes, and what may then read them."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import quantlib as ql
from quantlib.modules.core import operands
from quantlib.modules.core.fsdp import GatheredWeight
from tests.support.data import TILES, assert_all_equal, assert_same_bytes, varied
from tests.support.parallel import assert_matches, error_of, own_copy, traffic, train
from tests.support.ranks import World, on_ranks
from tests.support.targets import CPU, pretend
from tests.support.zoo import (
    BF16,
    Zoo,
    backward_on,
    converted,
    sharded,
    train_rank,
)


def gathered_operands(mesh, weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device=mesh.device_type)
    layer.weight.data.copy_(weight)
    ql.convert(layer, ql.BlockScaling(), fp8_all_gather=True)
    fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    x = torch.ones(16, weight.shape[1], device=mesh.device_type, requires_grad=True)
    seen, multiply = [], operands.run_gemm

    def record(a, b, *rest):
        seen.append(copy.deepcopy(b))
        return multiply(a, b, *rest)

    with mock.patch.object(operands, "run_gemm", record):
        layer(x).sum().backward()
    return seen[:2]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_gathered_operands_are_those_of_one_process_byte_for_byte(ranks):
    weight = varied(256 * ranks, 712)
    for plain, transposed in World("gloo", ranks).run(gathered_operands, weight):
        assert_same_bytes(plain, TILES.quantize(weight))
        assert_same_bytes(transposed, TILES.quantize(weight.t()))


def gathered_on_blackwell(mesh, weight):
    experts, offsets = ql.GroupedLinear(2, 72, 128), torch.tensor([3, 9])
    ql.convert(experts, ql.BlockScaling(), fp8_all_gather=True)
    fully_shard(experts, mesh=mesh)
    results, x = [], varied(9, 72).requires_grad_()
    for target in (CPU, CPU._replace(block_scaled_mma=True)):
        with pretend(target):
            results.append((y := experts(x, offsets), *torch.autograd.grad(y.sum(), x)))
            operands = gathered_operands(mesh, weight)
    return operands, [[part.detach() for part in result] for result in results]


def test_on_blackwell_they_are_the_same_values_as_mxfp8():
    weight = varied(256, 200)
    operands, of_experts = World("gloo", 2).run(gathered_on_blackwell, weight)[0]
    for operand, matrix in zip(operands, (weight, weight.t()), strict=True):
        assert operand.block == (1, 32)
        assert torch.equal(operand.dequantize(), TILES.quantize(matrix).dequantize())
    assert_all_equal(*of_experts)


def gathered_bytes(mesh):
    counts = []
    for fp8 in (False, True):
        model = nn.Sequential(ql.GatedMLP(256, 512), nn.Linear(256, 256, bias=False))
        ql.convert(model, ql.BlockScaling(), fp8_all_gather=fp8)
        fully_shard(model, mesh=mesh, mp_policy=BF16, reshard_after_forward=True)
        with traffic() as sent:
            model(torch.ones(16, 256, requires_grad=True)).sum().backward()
        counts.append(sent["all_gather"])
    return counts


def test_fp8_gathers_move_half_the_bytes():
    for wide, fp8 in World("gloo", 2).run(gathered_bytes):
        assert wide == 2 * (3 * 256 * 512 + 256 * 256)  # Half of each weight, in two bytes, for forward and backward.
        assert fp8 <= 0.501 * wide


def awkward(rows):
    model = nn.ModuleDict({f"rows_{count}": nn.Linear(32, count) for count in rows})
    model["embedding"], model["tied"] = nn.Embedding(768, 32), nn.Linear(32, 768)
    model["tied"].weight = model["embedding"].weight
    return model


def awkward_outputs(mesh, model, late):
    model, kinds, outputs = copy.deepcopy(model), {}, {}
    layers = {name: layer for name, layer in model.items() if name != "embedding"}
    report = None if late else ql.convert(model, ql.BlockScaling(), fp8_all_gather=True)
    root = fully_shard(nn.Sequential(model), mesh=mesh)
    report = report or ql.convert(model, ql.BlockScaling(), fp8_all_gather=True)
    root.forward = lambda x: {name: (layer(x), type(layer.weight)) for name, layer in layers.items()}
    for name, (y, kind) in root(torch.arange(64.0).view(2, 32).sin()).items():
        outputs[name], kinds[name] = y.detach(), kind is GatheredWeight
    return outputs, kinds, {layer.name: layer.note for layer in report.layers if layer.converted}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("ranks", "in_fp8"), [(2, {4096, 768}), (3, {384, 768})])
def test_a_weight_whose_tiles_would_straddle_ranks_is_gathered_wide_and_the_report_says_so(ranks, in_fp8, late):
    model = awkward([4096, 768, 384, 1])
    single = copy.deepcopy(model)
    ql.convert(single, ql.BlockScaling())
    for outputs, gathered, notes in World("gloo", ranks).run(awkward_outputs, model, late):
        assert {name for name in gathered if gathered[name]} == {f"rows_{count}" for count in in_fp8}
        for name, y in outputs.items():
            assert torch.equal(y, single[name](torch.arange(64.0).view(2, 32).sin()))
        for name, note in notes.items():
            claim = "gathered in FP8" if late else "gathered in FP8 if FSDP2 shards it"
            assert note == claim if gathered[name] else "16 bits" in note and "straddle" in note


def under_fsdp1(model, use_orig_params):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)


def fsdp1_reports(mesh):
    notes = []
    for use_orig_params in (False, True):
        model = nn.Sequential(nn.Linear(32, 256))
        before = ql.convert(model, ql.BlockScaling(), fp8_all_gather=True)
        after = ql.convert(under_fsdp1(model, use_orig_params), ql.BlockScaling(), fp8_all_gather=True)
        notes.append((before.layers[0].note, after.layers[0].note))
    return notes


def test_the_report_claims_no_fp8_gather_for_fsdp1():
    for before, after in World("gloo", 2).run(fsdp1_reports)[0]:
        assert before == "gathered in FP8 if FSDP2 shards it"
        assert after.startswith("gathered in 16 bits or more: FSDP1")


def fsdp1_warnings(mesh):
    found = []
    for use_orig_params, fp8 in ((False, True), (True, True), (True, False)):
        model = nn.Sequential(nn.Linear(32, 256))
        ql.convert(model, ql.BlockScaling(), fp8_all_gather=fp8)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = under_fsdp1(model, use_orig_params)
            for _ in range(2):
                model(torch.ones(4, 32)).sum().backward()
        found.append(sum("16 bits or more, since FSDP1" in str(warning.message) for warning in caught))
    return found


def test_a_layer_that_fsdp1_takes_over_says_once_that_it_is_not_gathered_in_fp8():
    assert World("gloo", 2).run(fsdp1_warnings) == [[1, 1, 0]] * 2


def test_without_a_process_group_the_report_gives_the_rule():
    model = nn.Sequential(nn.Linear(32, 512), nn.Linear(32, 130), nn.Linear(32, 128), nn.Linear(32, 128))
    model[3].weight = model[2].weight
    notes = [layer.note for layer in ql.convert(model, fp8_all_gather=True).layers]
    assert "shards that divides 4" in notes[0]
    assert "do not divide by 128" in notes[1]
    assert all("tied" in note for note in notes[2:])
    assert "its recipe" in ql.convert(model, ql.RowScaling()).layers[0].note
    assert type(model[0].weight) is nn.Parameter
    with pytest.raises(TypeError, match="fp8_all_gather"):
        ql.convert(model, fp8_all_gather="yes")


def misuse(mesh):
    model, x = nn.Sequential(nn.Linear(32, 256)), torch.ones(2, 32)
    ql.convert(model, fp8_all_gather=True)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    with ql.fp8_recipe():
        model(x)
    calls = (
        lambda: model(x),
        lambda: ql.fp8_recipe(ql.RowScaling())(model)(x),
        lambda: ql.convert(model, ql.BlockScaling(pow2=False)),
        lambda: ql.revert(model),
    )
    return [error_of(call) for call in calls]


def test_a_weight_that_was_gathered_in_fp8_refuses_any_other_use():
    first, second = World("gloo", 2).run(misuse)
    assert first == second
    expected = "Run the model inside fp8_recipe", "wants it in row E4M3", "before the first forward", "original layers"
    assert [text in message for text, message in zip(expected, first, strict=True)] == [True] * 4, first


def saved_bytes(mesh, model):
    model, storages = sharded(converted(own_copy(model, mesh)), mesh, reshard_after_forward=True), []

    def pack(tensor):
        storages.append(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), ql.fp8_recipe():
        model.blocks["plain"](torch.ones(1, 128, requires_grad=True))
    return max(storage.nbytes() for storage in storages)


def test_forward_keeps_no_copy_of_a_sharded_weight():
    model = Zoo(2, [])
    model.blocks["plain"] = nn.Sequential(nn.Linear(128, 1024), nn.Linear(1024, 128).requires_grad_(False))
    assert max(World("gloo", 2).run(saved_bytes, model)) < 128 * 1024


def other_layouts(mesh, model):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    hybrid = train_rank(sharded(converted(own_copy(model, mesh), True), grid), mesh, steps=1)
    by_columns = functools.partial(sharded, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (128,) else None)
    with pytest.warns(UserWarning, match="another axis"):
        return hybrid, train_rank(by_columns(converted(own_copy(model, mesh), True), mesh), mesh, steps=1)


def test_hybrid_sharding_and_sharding_by_columns():
    model, world = Zoo(4, ["mlp"]), World("gloo", 4)
    single = converted(copy.deepcopy(model))
    assert_matches(world.run(other_layouts, model)[-1], train(single, backward_on(single, range(4), "cpu"), 1), 1e-4)


def loaded(mesh, model, assign):
    own = sharded(converted(copy.deepcopy(model).to("meta"), True), mesh)
    if not assign:
        own.to_empty(device="cpu")
    state = {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in model.state_dict().items()}
    own.load_state_dict(state, assign=assign)
    assert {type(value.to_local()) for value in own.state_dict().values()} == {torch.Tensor}
    own.blocks["mlp"].register_forward_pre_hook(lambda mlp, _: kinds.append(type(mlp.up_proj.weight)))
    kinds = []
    return train_rank(own, mesh, steps=2), set(kinds)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_that_starts_on_the_meta_device_is_still_gathered_in_fp8(assign):
    model = Zoo(2, ["mlp"])
    single = converted(copy.deepcopy(model))
    record, kinds = World("gloo", 2).run(loaded, model, assign)[0]
    assert kinds == {GatheredWeight}
    assert_matches([record], train(single, backward_on(single, range(2), "cpu"), 2), 1e-3)


def offloaded(mesh, model):
    copying = functools.partial(
        torch.autograd.graph.saved_tensors_hooks, lambda t: t.to("cpu", copy=True), lambda t: t.to(mesh.device_type)
    )
    pinning = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
    records = []
    for hooks in (contextlib.nullcontext, copying, *[pinning] * (mesh.device_type == "cuda")):
        own = sharded(converted(own_copy(model, mesh), True), mesh)
        with hooks():
            records.append(train_rank(own, mesh, steps=1))
    return records


@on_ranks(2)
def test_hooks_that_offload_saved_tensors(world):
    plain, *others = world.run(offloaded, Zoo(world.size, ["attention", "mlp", "grouped"]))[0]
    assert_matches(others, plain, world.bound)


def test_revert_forgets_the_gathers():
    model = nn.Sequential(nn.Linear(32, 512))
    before = set(vars(model[0]))
    ql.convert(model, fp8_all_gather=True)
    ql.revert(model)
    assert (type(model[0]), set(vars(model[0]))) == (nn.Linear, before)
