"""A block with an MLP, its tensor-parallel plans, and their comparison with one process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from tests.support.parallel import assert_matches, own_copy, train, upstream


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
