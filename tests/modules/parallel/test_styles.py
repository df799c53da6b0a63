"""What the overlapped styles send and when, what they refuse, and how they run on a GPU."""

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
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.matmul import row_remap
from quantlib.modules.parallel import tensor_parallel
from quantlib.modules.parallel.overlap import pipeline
from tests.support.parallel import error_of, own_copy, traffic
from tests.support.plans import MLP, Block, check, plan_of
from tests.support.ranks import World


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
    events, gather, scatter, product = (
        [],
        pipeline.Collectives.start_all_gather,
        pipeline.Collectives.start_reduce_scatter,
        pipeline.matmul,
    )

    def noted(name, work):
        events.append(f"start {name}")
        return mock.Mock(wait=lambda: (events.append(f"wait {name}"), work.wait()))

    def gathers(wire, *arguments):
        out, works = gather(wire, *arguments)
        return out, [noted("gather", work) for work in works] if out.dtype == torch.uint8 else works

    with (
        mock.patch.object(pipeline.Collectives, "start_all_gather", gathers),
        mock.patch.object(
            pipeline.Collectives, "start_reduce_scatter", lambda *arguments: noted("scatter", scatter(*arguments))
        ),
        mock.patch.object(pipeline, "matmul", lambda *arguments: events.append("gemm") or product(*arguments)),
        mock.patch.object(row_remap, "_reference", side_effect=lambda *_: events.append("gemm")),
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
    with mock.patch.object(tensor_parallel, "chunk_counts", return_value=[2 + mesh.get_rank(), 5]):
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


def double_unversioned(x):
    x.data.mul_(2)


class Curious(MLP):
    def forward(self, x):
        gates = self.gate(x) * (2 if isinstance(self.gate, nn.Linear) and isinstance(self, Curious) else 1)
        double_unversioned(x)
        return self.down(gates * self.up(x))


class Checkpointed(MLP):
    def forward(self, x):
        return self.down(checkpoint(lambda x: self.gate(x).sin() * self.up(x), x, use_reentrant=False))


class PartlyInFP8(MLP):
    def forward(self, x):
        gates = self.gate(x)
        with ql.fp8_recipe(enabled=False):
            ups = self.up(x)
        return self.down(gates * ups)


@pytest.mark.parametrize("kind", [Curious, Checkpointed, PartlyInFP8])
def test_an_unusual_forward_gives_what_it_does_on_one_process(kind):
    model = Block(128, 200)
    model.mlp.__class__ = kind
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
    calls = {
        "do not divide among 2 ranks": lambda: scatter(torch.ones(1, 5, 4)),
        r"must be \(\.\.\., in\)": lambda: gather(torch.ones(2, 7)),
        "sequence_dim is -2": lambda: gather(torch.ones(8)),
        "different recipes": lambda: mixed(torch.ones(2, 8)),
        "given hooks": lambda: hooked(torch.ones(2, 8)),
        r"not \(2, 7\) and \(8, 8\)": lambda: columns(torch.ones(2, 7)),
        "the input is not": lambda: columns.forward(torch.ones(2, 8)),
        "frozen layer does not take": lambda: styled(frozen, ColwiseParallel()),
        "is a FrozenLinear": lambda: styled(frozen, ql.AllGatherGemm()),
        "MLP has no 'w3'. Name any of gate": lambda: styled(MLP(8, 8, False), ql.AllGatherGemm("gate", "w3")),
        "widths differ": lambda: styled(MLP(8, 16, False), ql.AllGatherGemm("gate", "down")),
        "has been replaced": lambda: styled(gather, ql.GemmReduceScatter()),
        "has 2 axes": lambda: parallelize_module(nn.Linear(8, 8), grid, ql.AllGatherGemm()),
    }
    messages = {text: error_of(call) for text, call in calls.items()}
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
