"""A model with one of every layer, and its training on one process and on many."""

import copy

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from tests.support.parallel import full, train

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Attention(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.q_proj, self.k_proj, self.o_proj = nn.Linear(128, hidden), nn.Linear(128, hidden), nn.Linear(hidden, 128)

    def forward(self, x):
        return self.o_proj(self.q_proj(x) * self.k_proj(x).sigmoid())


class Grouped(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.up, self.down = ql.GroupedLinear(groups, 128, 72, bias=True), ql.GroupedLinear(groups, 72, 128)

    def forward(self, x):
        offsets = torch.arange(1, self.up.groups + 1, device=x.device) * len(x) // self.up.groups
        return self.down(self.up(x, offsets).relu(), offsets)


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.update = ql.TriangleMultiplicativeUpdate(128, hidden=4, recipe=ql.BlockScaling(triangle=True))

    def forward(self, x):
        return self.update(x.view(-1, 4, 4, 128)).view(x.shape)


class Zoo(nn.Module):
    """One of every layer. Some weights have whole tiles on each of `ranks`, and some do not."""

    def __init__(self, ranks, kinds=("attention", "mlp", "grouped", "pairs", "frozen")):
        super().__init__()
        makers = {
            "attention": lambda: Attention(128 * ranks),
            "mlp": lambda: ql.GatedMLP(128, 128 * ranks),
            "grouped": lambda: Grouped(ranks),
            "pairs": Pairs,
            "frozen": lambda: nn.Sequential(nn.Linear(128, 200), nn.Linear(200, 128)),
        }
        self.stem, self.blocks = nn.Linear(40, 128), nn.ModuleDict({kind: makers[kind]() for kind in kinds})
        self.head, self.replay = ql.LinearCrossEntropy(128, 257), None

    def forward(self, x, labels):
        x = self.stem(x)
        for block in self.blocks.values():
            x = x + (block(x) if self.replay is None else checkpoint(block, x, use_reentrant=self.replay))
        return self.head(x, labels)


def converted(model, fp8_all_gather=False):
    if "frozen" in model.blocks:
        ql.freeze(model.blocks["frozen"])
    ql.convert(model, fuse="qkv" if "attention" in model.blocks else (), fp8_all_gather=fp8_all_gather)
    return model


def sharded(model, mesh, **options):
    if torch.__version__ < (2, 13):  # It cannot shard integers, which frozen weights are.
        options["ignored_params"] = {p for p in model.parameters() if not p.is_floating_point()}
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(step, rank, device):
    generator = torch.Generator().manual_seed(100 * step + rank)
    x, labels = torch.randn(48, 40, generator=generator), torch.randint(257, (48,), generator=generator)
    return x.to(device), labels.to(device)


def backward_on(model, ranks, device, first=0):
    """The mean over these ranks' batches."""

    def backward(step):
        losses = []
        for rank in ranks:
            with ql.fp8_recipe():
                losses.append(model(*batch(first + step, rank, device)))
            losses[-1].backward()
        for parameter in model.parameters() if len(ranks) > 1 else ():
            if parameter.grad is not None:
                parameter.grad /= len(ranks)
        return {"losses": torch.stack(losses)}

    return backward


def train_rank(model, mesh, **options):
    record = train(model, backward_on(model, [mesh.get_rank()], mesh.device_type, options.pop("first", 0)), **options)
    return record | {"output losses": losses_of(record, mesh)}


def losses_of(record, mesh):
    own = record["output losses"].to(mesh.device_type)
    return full(DTensor.from_local(own, mesh, [Shard(0)]))


def alone(model, world):
    model = converted(copy.deepcopy(model).to(world.device))
    return train(model, backward_on(model, range(world.size), world.device))
