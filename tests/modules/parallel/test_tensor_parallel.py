"""Each tensor-parallel plan computes what one process does."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import quantlib as ql
from quantlib.matmul import op
from tests.support.data import ROWS, SHARED, TILES, assert_all_equal, assert_same_bytes, varied
from tests.support.parallel import assert_matches, own_copy, train
from tests.support.plans import Block, backward_of, check, plan_of
from tests.support.ranks import World, on_ranks
from tests.support.targets import CPU, pretend


@on_ranks(2, 3, 4)
def test_every_plan_trains_as_one_process_does(world):
    check(world, Block(128, 128 * world.size), (2, 64 * world.size, 128), ["tensor", "sequence", "single", "shared"])


@on_ranks(2)
def test_chunks_of_whole_tiles_are_placed_by_the_gemm(world):
    check(world, Block(136, 128 * world.size), (2, 512 * world.size, 136), ["shared"], chunks=4, steps=1)


@on_ranks(3)
@pytest.mark.parametrize(
    ("hidden", "shape"),
    [(4096, (1, 12, 40)), (200, (1, 3 * 192, 136)), (1, (2, 6, 40)), (72, (3, 7, 40)), (72, (1, 1, 40))],
    ids=["4096 rows", "192 tokens a rank", "one row", "7 tokens", "one token"],
)
def test_sizes_that_the_ranks_or_the_blocks_do_not_divide(world, hidden, shape):
    check(world, Block(shape[-1], hidden), shape, ["tensor", "sequence", "single", "shared"], steps=1)


def test_one_row_on_two_ranks():
    check(World("gloo", 2), Block(40, 1), (2, 6, 40), ["tensor", "sequence", "single", "shared"], steps=1)


RECIPES = {
    "no FP8": (None, 1e-4),
    "tiles": (ql.BlockScaling(tile_wgrad=True, grad_dtype=torch.float8_e5m2), None),
    "fp32 scales": (ql.BlockScaling(pow2=False), None),
    "wide wgrad": (ql.BlockScaling(high_precision="wgrad"), None),
    "wide forward and dgrad": (ql.BlockScaling(high_precision=("forward", "dgrad")), None),
    "MXFP8": (ql.MXScaling(), None),
    "rows": (ql.RowScaling(), None),
    "tensors": (ql.TensorScaling(), None),
}


@on_ranks(2)
@pytest.mark.parametrize("name", RECIPES)
def test_every_kind_of_recipe(world, name):
    recipe, bound = RECIPES[name]
    check(world, Block(128, 256), (2, 256, 128), ["sequence", "shared"], bound, steps=1, recipe=recipe)


def overlapped_on_blackwell(mesh, model, x):
    results = []
    for target in (CPU, CPU._replace(block_scaled_mma=True)):
        own = parallelize_module(own_copy(model, mesh), mesh, plan_of("shared"))
        with pretend(target):
            (y := own.mlp(distribute_tensor(x, mesh, [Shard(1)])).to_local()).sum().backward()
        results.append((y.detach(), own.mlp.up.weight.grad.to_local()))
    return results


def test_on_blackwell_the_results_are_the_same():
    ql.convert(model := Block(128, 256), ql.BlockScaling())
    assert_all_equal(*World("gloo", 2).run(overlapped_on_blackwell, model, torch.randn(2, 70, 128))[0])


@on_ranks(2)
def test_autocast_and_checkpointing(world):
    model = Block(128, 256)
    model.replay = True
    check(world, model, (2, 64, 128), ["sequence", "shared"], 0.03, steps=1, autocast=True)


@pytest.mark.parametrize("frozen", ["mlp", "mlp.gate", "mlp.down"])
def test_what_is_frozen(frozen):
    model = Block(128, 256)
    model.get_submodule(frozen).requires_grad_(False)
    check(World("gloo", 2), model, (2, 64, 128), ["shared"], steps=1)


def without_input_gradient(mesh, model, x):
    model = parallelize_module(own_copy(model, mesh), mesh, plan_of("shared"))
    model.norm.requires_grad_(False)
    x = distribute_tensor(x, mesh, [Shard(1)])
    with torch.inference_mode():
        inferred = model.mlp(x.to_local()).to_local()
    y = model.mlp(x.to_local()).to_local()
    y.sum().backward()
    empty = model.mlp(x.to_local()[:0]).to_local()
    empty.sum().backward()
    return torch.equal(inferred, y), empty.shape, model.mlp.up.weight.grad.full_tensor()


def test_plain_inputs_without_a_gradient_inference_and_no_tokens():
    model, x = Block(128, 256), torch.randn(2, 64, 128)
    ql.convert(model, ql.BlockScaling())
    same, empty, grad = World("gloo", 2).run(without_input_gradient, model, x)[1]
    model.mlp(x).sum().backward()
    assert (same, empty) == (True, (0, 32, 128))
    assert_matches([{"gradient up": grad}], {"gradient up": model.mlp.up.weight.grad}, 1e-4)


def on_a_grid(mesh, model, inputs, kinds):
    grid = init_device_mesh(
        mesh.device_type, (min(2, mesh.size()), max(1, mesh.size() // 2)), mesh_dim_names=("dp", "tp")
    )
    records = []
    for kind, fp8 in kinds:
        own = parallelize_module(own_copy(model, mesh), grid["tp"], plan_of(kind))
        ql.convert(own, ql.BlockScaling(), fp8_all_gather=fp8)
        fully_shard(own, mesh=grid["dp"])
        seen = []
        own.norm.register_forward_pre_hook(lambda *_, own=own, seen=seen: seen.append(own.mlp.down.weight.to_local()))
        replica = {"replica": grid["dp"].get_local_rank(), "replicas": grid["dp"].size()}
        records.append(train(own, backward_of(own, inputs.to(mesh.device_type), grid["tp"], kind, **replica)))
        assert (type(seen[0]).__name__ == "GatheredWeight") == fp8
    return records


@on_ranks(4)
def test_fsdp2_on_top(world):
    model, inputs = Block(256, 512), torch.randn(3, 2, 128, 256)
    single = copy.deepcopy(model).to(world.device)
    ql.convert(single, ql.BlockScaling())
    expected = train(single, backward_of(single, inputs.to(world.device)))
    kinds = [(kind, fp8) for kind in ("sequence", "shared") for fp8 in (False, True)]
    for rank, records in enumerate(world.run(on_a_grid, model, inputs, kinds)):
        own = {name: expected[name].chunk(min(2, world.size))[rank // 2] for name in ("output y", "output x")}
        assert_matches(records, expected | own, world.bound)
        assert_matches(records[1:2], records[0], 0)
        assert_matches(records[3:], records[2], 0)


def compiled(mesh, model, inputs):
    grid, records = init_device_mesh(mesh.device_type, (1, mesh.size()), mesh_dim_names=("dp", "tp")), []
    for kind in ("sequence", "shared"):
        own = parallelize_module(own_copy(model, mesh), grid["tp"], plan_of(kind))
        own.replay = True
        own.compile(fullgraph=True, backend="inductor" if mesh.device_type == "cuda" else "aot_eager")
        root = fully_shard(nn.Sequential(own), mesh=grid["dp"])
        record = train(root, backward_of(root, inputs.to(mesh.device_type), grid["tp"], kind), 1)
        records.append({name.replace(" 0.", " "): value for name, value in record.items()})
    return records


@on_ranks(2, threaded=False)
@pytest.mark.long
def test_a_checkpointed_block_compiles_as_one_graph(world):
    model, inputs = Block(128, 256), torch.randn(1, 2, 64, 128)
    single = copy.deepcopy(model).to(world.device)
    ql.convert(single, ql.BlockScaling())
    ql.convert(model, ql.BlockScaling(), fp8_all_gather=True)
    expected = train(single, backward_of(single, inputs.to(world.device)), 1)
    assert_matches(world.run(compiled, model, inputs)[-1], expected, world.bound)


def operands_of(mesh, weight, x, grad, style):
    layer = ql.Linear(*weight.shape[::-1], bias=False, recipe=ql.BlockScaling())
    layer.weight.data.copy_(weight)
    styles = {
        "columns": (ColwiseParallel(use_local_output=False), Replicate()),
        "rows": (RowwiseParallel(use_local_output=False), Shard(1)),
        "gather": (ql.AllGatherGemm(chunks=1, use_local_output=False), Shard(0)),
        "scatter": (ql.GemmReduceScatter(chunks=1, use_local_output=False), Shard(1)),
    }
    parallelize_module(layer, mesh, styles[style][0])
    with mock.patch.object(op, "dispatch_and_run", wraps=op.dispatch_and_run) as spy:
        y = layer(distribute_tensor(x, mesh, [styles[style][1]]).requires_grad_())
        y.backward(distribute_tensor(grad, mesh, y.placements))
    return [call.args[:2] for call in spy.call_args_list]


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("style", ["columns", "rows", "gather", "scatter"])
def test_each_ranks_operands_are_its_part_of_one_process_s_byte_for_byte(style, ranks):
    size = 128 * ranks
    weight, x, grad = (varied(size, size) for _ in range(3))
    for rank, seen in enumerate(World("gloo", ranks).run(operands_of, weight, x, grad, style)):
        own = slice(128 * rank, 128 * rank + 128)
        w, a, g = (
            (weight[own], x, grad[:, own]) if style in ("columns", "gather") else (weight[:, own], x[:, own], grad)
        )
        # What crossed the wire in rows is transposed from there.
        a_t = ROWS.quantize(a).dequantize().t() if style == "gather" else a.t()
        g_t = ROWS.quantize(g).dequantize().t() if style == "scatter" else g.t()
        expected = [(ROWS, a), (TILES, w), (ROWS, g), (TILES, w.t()), (ROWS, g_t), (SHARED, a_t)]
        for actual, (quantizer, values) in zip([o for pair in seen for o in pair], expected, strict=True):
            assert_same_bytes(actual, quantizer.quantize(values))
