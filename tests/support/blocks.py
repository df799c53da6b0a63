"""A user's own MLP and attention, and their conversion with and without fusing."""

import copy

import torch
from torch import nn

import quantlib as ql
from tests.support.fusion import Ops
from tests.support.training import step

DEFAULT = ql.BlockScaling()


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(144, 272), nn.Linear(272, 144), nn.Linear(144, 272)
        self.act, self.drop, self.limit = nn.SiLU(), nn.Dropout(0.0), None

    def forward(self, x):
        hidden = self.w3(x) * self.act(self.w1(x))
        return self.w2(hidden if self.limit is None else hidden.clamp(max=self.limit))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv = (nn.Linear(144, 144, bias=False) for _ in range(3))

    def forward(self, x, mode="self"):
        self.last_mode, query = mode, self.wq(x.to(self.wq.weight.dtype))
        if mode == "cached":
            return query
        if mode == "graph break":
            torch._dynamo.graph_break()
        source = x.flip(0) if mode == "cross" else x.mul_(2) if mode == "changed in place" else x
        with torch.set_grad_enabled(torch.is_grad_enabled() and mode != "key without gradient"):
            key = self.wk(source)
        value = self.wv(source)
        return query * (value if mode == "key unused" else key + value.tanh())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), FeedForward()

    def forward(self, x):
        return self.mlp(self.attention(x))


def converted(stock, fuse, recipe=DEFAULT):
    """A fused copy, and one that is only converted."""
    fused, unfused = copy.deepcopy(stock), copy.deepcopy(stock)
    ql.convert(fused, recipe, fuse=fuse)
    ql.convert(unfused, recipe, fuse=())
    return fused, unfused


def with_forward(stock, forward):
    return type(stock.__name__, (stock,), {"forward": forward})()


def counts(model, x):
    with Ops() as ops:
        step(model, x)
    return ops.counts
