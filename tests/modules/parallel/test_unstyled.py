"""Parameters that have no style, inside a module that has `AllGatherGemm`."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from tests.support.parallel import assert_matches, error_of, own_copy, train, upstream
from tests.support.ranks import World, on_ranks

WIDTH, HEAD = 256, 64


class Attention(nn.Module):
    """It has parameters on a rank's own tokens, before and after, and on its own heads, one of them used twice."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.before, self.head_norm, self.after = nn.LayerNorm(WIDTH), nn.RMSNorm(HEAD), nn.RMSNorm(WIDTH)
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, HEAD))

    def forward(self, x):
        x = self.before(x)
        q, k = self.q(x).unflatten(-1, (-1, HEAD)), self.k(x).unflatten(-1, (-1, HEAD))
        return self.after(self.o((self.head_norm(q) * self.head_norm(k) * self.gain).flatten(-2)))


class OtherCheckpoint(torch.autograd.Function):
    """A reentrant checkpoint, as DeepSpeed and Megatron have their own."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        torch.enable_grad()(ctx.function)(ctx.x).backward(grad)
        return None, ctx.x.grad


CHECKPOINTS = {
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "another library's": OtherCheckpoint.apply,
}


class Recomputed(Attention):
    """It reads the norm outside a checkpoint, and `inside` too."""

    def __init__(self, kind, inside):
        super().__init__()
        self.checkpoint, self.inside = CHECKPOINTS[kind], inside

    def part(self, q):
        return self.head_norm(q) if self.inside == "head_norm" else q * self.gain if self.inside == "gain" else q.sin()

    def forward(self, x):
        x = self.before(x)
        q, k = self.q(x).unflatten(-1, (-1, HEAD)), self.k(x).unflatten(-1, (-1, HEAD))
        return self.after(self.o((self.checkpoint(self.part, q) * self.gain * self.head_norm(k)).flatten(-2)))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.o, self.inner = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), Attention()

    def forward(self, x):
        return self.inner(self.o(self.q(x)))


def styled(model, mesh, more=None):
    if isinstance(model, Nested):
        styled(model.inner, mesh)
    parallelize_module(model, mesh, ql.AllGatherGemm(*[name for name in ("q", "k") if hasattr(model, name)]))
    return parallelize_module(model, mesh, {"o": ql.GemmReduceScatter()} | (more or {}))


def accumulated(mesh, model, inputs, ways=()):
    """Each step has two micro-batches. With FSDP2, the replicas get the same ones."""
    part = slice(None)
    if mesh is not None:
        model, inputs = own_copy(model, mesh), inputs.to(mesh.device_type)
        if "fsdp" in ways:
            grid = init_device_mesh(mesh.device_type, (mesh.size() // 2, 2), mesh_dim_names=("dp", "tp"))
            mesh = grid["tp"]
        head_style = SequenceParallel(sequence_dim=2, use_local_output=True)
        styled(model, mesh, {"head_norm": head_style} if "one style" in ways else None)
        for module in (model.o, model) if "fsdp" in ways else ():
            fully_shard(module, mesh=grid["dp"], reshard_after_forward=True)
        length = inputs.shape[2] // mesh.size()
        part = slice(mesh.get_local_rank() * length, (mesh.get_local_rank() + 1) * length)
    parameters = list(model.parameters())

    def run(x):
        return checkpoint(model, x, use_reentrant="reentrant" in ways) if "checkpoint" in ways else model(x)

    if "compile a part" in ways:
        model.head_norm.compile(backend="aot_eager")
    elif "compile" in ways and "fsdp" in ways:
        model.compile(backend="aot_eager")
    elif "compile" in ways:
        run = torch.compile(run, backend="aot_eager", fullgraph=True)

    def backward(step):
        for x in inputs:
            run(x[:, part].clone().requires_grad_()).backward(upstream(x)[:, part])
        return {}

    record = train(model, backward, 2)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    return record


def check(world, model, *ways):
    """In high precision, where one process's results are matched closely enough to see any part that is missing."""
    inputs = torch.randn(2, 2, 8, WIDTH)
    expected = accumulated(None, copy.deepcopy(model).to(world.device), inputs.to(world.device))
    assert_matches(world.run(accumulated, model, inputs, ways), expected, 1e-3)


@on_ranks(2)
def test_their_gradients_are_summed_once_over_micro_batches_and_steps(world):
    check(world, Attention())


@pytest.mark.parametrize(
    "ways",
    [
        ["one style"],
        ["checkpoint"],
        ["checkpoint", "reentrant"],
        ["compile"],
        ["compile", "checkpoint"],
        ["compile", "one style"],
        ["compile", "fsdp"],
    ],
    ids=" and ".join,
)
def test_they_are_summed_once_under(ways):
    check(World("gloo", 2), Attention(), *ways)


@pytest.mark.parametrize(
    ("kind", "inside", "ways"),
    [
        *[("not reentrant", "head_norm", ways) for ways in ([], ["checkpoint", "reentrant"], ["fsdp"], ["compile"])],
        ("not reentrant", "gain", ["compile a part"]),
        ("reentrant", "gain", ["compile"]),
        ("reentrant", "nothing", []),
        ("another library's", "nothing", []),
    ],
    ids=str,
)
def test_they_are_summed_once_where_a_part_of_the_module_is_recomputed(kind, inside, ways):
    check(World("gloo", 2), Recomputed(kind, inside), *ways)


def refuse_reentrant_reads(mesh):
    models = [
        Recomputed(kind, inside) for kind in ("reentrant", "another library's") for inside in ("head_norm", "gain")
    ]
    wrapped, compiled = Attention(), Recomputed("another library's", "head_norm")
    wrapped.head_norm = checkpoint_wrapper(wrapped.head_norm, CheckpointImpl.REENTRANT)
    compiled.head_norm.compile(backend="aot_eager")
    for model, name in zip([*models, wrapped, compiled], ["head_norm", "gain"] * 2 + ["head_norm"] * 2, strict=True):
        y = styled(model, mesh)(torch.ones(1, 4, WIDTH))
        with pytest.raises(ql.UnsupportedError, match=f"{name}.*is reentrant.*SequenceParallel"):
            y.sum().backward()


def test_every_rank_refuses_a_reentrant_checkpoint_that_reads_one():
    World("gloo", 2).run(refuse_reentrant_reads)


def penalized(mesh):
    model = styled(Attention(), mesh)
    first, second = (model(torch.ones(1, 4, WIDTH)).sum() for _ in range(2))
    second.backward()
    first.backward()
    model.zero_grad()
    model.gain.sum().backward()
    return model.gain.grad.tolist()


def test_passes_that_follow_one_another_are_not_taken_for_a_checkpoint():
    assert World("gloo", 2).run(penalized) == [[1] * HEAD] * 2


def test_they_are_summed_once_with_fsdp2_on_top():
    check(World("gloo", 4), Attention(), "fsdp")


def test_they_are_summed_once_inside_two_styled_modules():
    check(World("gloo", 2), Nested())


def doubtful(mesh):
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    gathered = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
    rowwise, prepared = styled(Attention(), mesh, {"o": RowwiseParallel()}), styled(Attention(), mesh)
    parallelize_module(prepared.o, mesh, gathered)
    unit = styled(Attention(), grid["tp"])
    fully_shard(unit.head_norm, mesh=grid["dp"])
    models = [
        ("after the style of o", rowwise),
        ("after the style of o", prepared),
        ("fully_shard replaces those of head_norm", unit),
    ]
    x = torch.ones(1, 4, WIDTH)
    messages = [(text, error_of(lambda model=model: model(x))) for text, model in models]
    with torch.no_grad():
        rowwise(x)
    return messages


def test_where_the_sum_might_be_wrong_every_rank_refuses_and_names_the_style():
    first, second = World("gloo", 2).run(doubtful)
    assert first == second
    for text, message in first:
        assert re.search(f"UnsupportedError.*head_norm.*weight.*{text}.*SequenceParallel", message), message


def after_an_error(mesh):
    model = styled(Attention(), mesh)
    error_of(lambda: model(torch.ones(1, 4, 7)))
    return {type(parameter) for parameter in (model.gain, model.head_norm.weight)}


def test_an_error_in_forward_leaves_the_parameters_in_place():
    assert World("gloo", 2).run(after_an_error) == [{nn.Parameter}] * 2
