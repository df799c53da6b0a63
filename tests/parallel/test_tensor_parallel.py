"""PyTorch's tensor-parallel plans, and the two styles that overlap their collectives."""

import copy
import os
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.matmul import op, placed
from quantlib.modules.parallel import overlap, styles
from tests.support.data import ROWS, TILES, assert_same_bytes, varied
from tests.support.parallel import assert_matches, own_copy, refusal, traffic, train, upstream
from tests.support.ranks import World, on_ranks


class MLP(nn.Module):
    def __init__(self, width, hidden, bias):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width, hidden, bias=True):
        super().__init__()
        self.norm, self.mlp, self.replay = nn.LayerNorm(width), MLP(width, hidden, bias), False

    def forward(self, x):
        return checkpoint(self.mlp, self.norm(x), use_reentrant=False) if self.replay else self.mlp(self.norm(x))


def plan_of(kind, chunks=3):
    if kind == "tensor":
        last = RowwiseParallel(use_local_output=False)
        return {"mlp.gate": ColwiseParallel(), "mlp.up": ColwiseParallel(), "mlp.down": last}
    if kind == "sequence":
        plan = {name: ColwiseParallel(input_layouts=Shard(1)) for name in ("mlp.gate", "mlp.up")}
        plan["mlp.down"] = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    else:
        plan = {"mlp.down": ql.GemmReduceScatter(chunks=chunks, use_local_output=False)}
        if kind == "shared":
            plan["mlp"] = ql.AllGatherGemm("gate", "up", chunks=chunks)
        else:
            plan |= {name: ql.AllGatherGemm(chunks=chunks, use_local_output=False) for name in ("mlp.gate", "mlp.up")}
    return plan | {"norm": SequenceParallel()}


def backward_of(model, inputs, mesh=None, kind=None, autocast=False, replica=0, replicas=1):
    """A replica takes its part of the batch. Its gradients are as large as their mean over replicas needs."""

    def backward(step):
        x = inputs[step].chunk(replicas)[replica].clone()
        if mesh is not None and kind != "tensor":
            x = distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None)
        with torch.autocast(x.device.type, torch.bfloat16, autocast):
            y = model(x.requires_grad_())
        grad = replicas * upstream(inputs[step]).chunk(replicas)[replica].to(y.dtype)
        y.backward(distribute_tensor(grad, mesh, y.placements, src_data_rank=None) if isinstance(y, DTensor) else grad)
        return {"y": y, "x": x.grad / replicas}

    return backward


def each_plan(mesh, model, inputs, kinds, chunks=3, steps=3, **options):
    records = []
    for kind in kinds:
        own = parallelize_module(own_copy(model, mesh), mesh, plan_of(kind, chunks))
        records.append(train(own, backward_of(own, inputs.to(mesh.device_type), mesh, kind, **options), steps))
    return records


def check(world, model, shape, kinds, bound=None, chunks=3, steps=3, recipe=ql.BlockScaling(), **options):  # noqa: B008
    if recipe is not None:
        ql.convert(model, recipe)
    inputs, single = torch.randn(steps, *shape), copy.deepcopy(model).to(world.device)
    expected = train(single, backward_of(single, inputs.to(world.device), **options), steps)
    for records in world.run(each_plan, model, inputs, kinds, chunks, steps, **options):
        assert_matches(records, expected, bound or world.bound)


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


RECIPES = {
    "no FP8": (None, 1e-4),
    "tiles": (ql.BlockScaling(tile_wgrad=True, grad_dtype=torch.float8_e5m2), None),
    "fp32 scales": (ql.BlockScaling(pow2=False), None),
    "wide wgrad": (ql.BlockScaling(high_precision="wgrad"), None),
    "wide forward and dgrad": (ql.BlockScaling(high_precision=("forward", "dgrad")), None),
    "rows": (ql.RowScaling(), None),
    "tensors": (ql.TensorScaling(), None),
}


@on_ranks(2)
@pytest.mark.parametrize("name", RECIPES)
def test_every_kind_of_recipe(world, name):
    recipe, bound = RECIPES[name]
    check(world, Block(128, 256), (2, 256, 128), ["sequence", "shared"], bound, steps=1, recipe=recipe)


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
        expected = [(ROWS, a), (TILES, w), (ROWS, g), (TILES, w.t()), (ROWS, g_t), (ROWS, a_t)]
        for actual, (quantizer, values) in zip([o for pair in seen for o in pair], expected, strict=True):
            assert_same_bytes(actual, quantizer.quantize(values))


def gathered_bytes(mesh):
    counts = []
    for kind, recipe in (("sequence", None), ("shared", None), ("shared", ql.BlockScaling())):
        model = Block(256, 256, bias=False).bfloat16()
        ql.convert(model, recipe)
        parallelize_module(model, mesh, plan_of(kind))
        x = distribute_tensor(torch.randn(2, 128, 256).bfloat16(), mesh, [Shard(1)]).requires_grad_()
        with traffic() as sent:
            model(x).to_local().sum().backward()
        counts.append(dict(sent))
    return counts


def test_fp8_gathers_move_half_the_bytes_over_forward_and_backward():
    for stock, wide, fp8 in World("gloo", 2).run(gathered_bytes):
        assert wide["all_gather"] == 2 * 2 * (2 * 64 * 256)  # A rank's input and its output's gradient, in two bytes.
        assert fp8["all_gather"] <= 0.52 * wide["all_gather"] <= 0.52 * stock["all_gather"]
        assert fp8["all_reduce"] == wide["all_reduce"] <= stock["all_reduce"]  # gloo's reduce-scatter


def events_of(mesh, tokens):
    model = Block(128, 256)
    ql.convert(model, ql.BlockScaling())
    parallelize_module(model, mesh, plan_of("shared", chunks=2))
    events, gather, scatter, product = [], overlap.Wire.gather, overlap.Wire.scatter, overlap.product

    def noted(name, work):
        events.append(f"start {name}")
        return mock.Mock(wait=lambda: (events.append(f"wait {name}"), work.wait()))

    def gathers(wire, *arguments):
        out, works = gather(wire, *arguments)
        return out, [noted("gather", work) for work in works] if out.dtype == torch.uint8 else works

    with (
        mock.patch.object(overlap.Wire, "gather", gathers),
        mock.patch.object(overlap.Wire, "scatter", lambda *arguments: noted("scatter", scatter(*arguments))),
        mock.patch.object(overlap, "product", lambda *arguments: events.append("gemm") or product(*arguments)),
        mock.patch.object(placed, "_reference", side_effect=lambda *_: events.append("gemm")),
        torch.no_grad(),
    ):
        model.mlp(torch.ones(1, tokens, 128))
    return events


@pytest.mark.parametrize("tokens", [32, 512], ids=["copied", "placed"])
def test_a_chunks_transfer_is_under_way_during_another_chunks_gemm(tokens):
    gathers = ["start gather", "start gather", "wait gather", "gemm", "wait gather", "gemm"]
    scatters = ["gemm", "start scatter", "gemm", "start scatter", "wait scatter", "wait scatter"]
    assert World("gloo", 2).run(events_of, tokens)[0] == gathers + scatters


def tuned_apart(mesh):
    with mock.patch.object(styles, "chunk_counts", return_value=[2 + mesh.get_rank(), 5]):
        layer = parallelize_module(nn.Linear(8, 8), mesh, ql.AllGatherGemm())
    return layer.forward.settings.chunks


def test_ranks_whose_tables_differ_take_the_first_ones_chunks():
    assert World("gloo", 2).run(tuned_apart) == [(2, 5)] * 2


class InPlace(MLP):
    def forward(self, x):
        gates = F.silu(self.gate(x), inplace=True)
        return self.down((gates.view(-1, 4) * self.up(x).view(-1, 4)).view(gates.shape))


def test_shared_outputs_may_be_viewed_and_changed_in_place():
    model = Block(128, 200)
    model.mlp.__class__ = InPlace
    check(World("gloo", 2), model, (2, 8, 128), ["shared"], steps=1)


class Crossed(MLP):
    def forward(self, x):
        return self.gate(x) + self.up(2 * x)


def misuse(mesh):
    def styled(module, style):
        return parallelize_module(module, mesh, style)

    frozen, grid = nn.Linear(128, 256), init_device_mesh("cpu", (1, 2))
    ql.freeze(frozen)
    scatter, gather = styled(nn.Linear(8, 8), ql.GemmReduceScatter()), styled(nn.Linear(8, 8), ql.AllGatherGemm())
    mixed, hooked = (styled(MLP(8, 8, False), ql.AllGatherGemm("gate", "up")) for _ in range(2))
    ql.convert(mixed, ql.BlockScaling(), skip="up")
    hooked.up.register_forward_hook(print)
    columns = styled(ql.Linear(8, 8, recipe=ql.BlockScaling()), ColwiseParallel())
    cut = styled(copy.deepcopy(frozen), ColwiseParallel())
    calls = {
        "do not divide among 2 ranks": lambda: scatter(torch.ones(1, 5, 4)),
        r"must be \(\.\.\., in\)": lambda: gather(torch.ones(2, 7)),
        "sequence_dim is -2": lambda: gather(torch.ones(8)),
        "different recipes": lambda: mixed(torch.ones(2, 8)),
        "given hooks": lambda: hooked(torch.ones(2, 8)),
        r"not \(2, 7\) and \(8, 8\)": lambda: columns(torch.ones(2, 7)),
        "the input is not": lambda: columns.forward(torch.ones(2, 8)),
        "frozen layer does not take": lambda: cut(torch.ones(2, 128)),
        "is a FrozenLinear": lambda: styled(frozen, ql.AllGatherGemm()),
        "w3 is a NoneType": lambda: styled(MLP(8, 8, False), ql.AllGatherGemm("gate", "w3")),
        "widths differ": lambda: styled(MLP(8, 16, False), ql.AllGatherGemm("gate", "down")),
        "has been replaced": lambda: styled(gather, ql.GemmReduceScatter()),
        "has 2 axes": lambda: parallelize_module(nn.Linear(8, 8), grid, ql.AllGatherGemm()),
    }
    messages = {text: refusal(call) for text, call in calls.items()}
    uneven = styled(ql.Linear(7, 8, recipe=ql.BlockScaling()), RowwiseParallel())
    with pytest.raises(ValueError, match=r"not \(2, 8\) and \(8, 7\)"):  # The first rank's part would fit.
        uneven(torch.ones(2, 4))
    with pytest.raises(ql.UnsupportedError, match="different tensors"):
        styled(Crossed(8, 8, False), ql.AllGatherGemm("gate", "up"))(torch.ones(2, 8))
    return messages


def test_what_cannot_work_is_refused_alike_on_every_rank_before_any_collective():
    first, second = World("gloo", 2).run(misuse)
    assert first == second
    assert {text: message for text, message in first.items() if not re.search(text, message)} == {}


@pytest.mark.parametrize("options", [{"chunks": 0}, {"chunks": 2.0}, {"sequence_dim": None}, {"use_local_output": 1}])
def test_bad_options(options):
    for style in (ql.AllGatherGemm, ql.GemmReduceScatter):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            style(**options)


def with_a_lost_rank(mesh, style, dies):
    layer = parallelize_module(ql.Linear(128, 128, recipe=ql.BlockScaling()), mesh, getattr(ql, style)(chunks=2))
    dist.barrier()
    if mesh.get_rank() == 1:
        return os._exit(1) if dies else time.sleep(4)
    layer(torch.ones(64, 128 if style == "AllGatherGemm" else 64))


@pytest.mark.parametrize(
    ("style", "dies"), [("AllGatherGemm", True), ("GemmReduceScatter", True), ("AllGatherGemm", False)]
)
def test_when_a_rank_dies_or_stalls_the_other_ends_with_an_error(style, dies):
    (ended_well, error), _ = World("gloo", 2, timeout=20 if dies else 2).outcomes(with_a_lost_rank, style, dies)
    assert not ended_well
    assert "RuntimeError" in error
    assert "work" in error or "wait()" in error


def captured(mesh, model, x):
    model, x = parallelize_module(own_copy(model, mesh), mesh, plan_of("shared", 2)).mlp, x.cuda()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x).to_local()
        x.neg_()
        graph.replay()
        same = torch.equal(y, model(x).to_local())
    graph.reset()  # NCCL cannot shut down while a graph holds its transfers.
    return same


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_chunks_and_their_transfers():
    model = Block(256, 512)
    ql.convert(model, ql.BlockScaling())
    assert World("nccl", 1).run(captured, model, torch.randn(1, 512, 256)) == [True]


@pytest.mark.gpu
def test_products_that_are_large_enough_for_the_fastest_kernels_on_four_simulated_ranks():
    check(World("threaded", 4), Block(2048, 4096), (1, 4096, 2048), ["shared"], chunks=4, steps=1)
