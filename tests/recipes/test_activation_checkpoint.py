"""Activation checkpointing replays a forward under the recipe that it had."""

import contextlib
from functools import partial

import pytest
import torch
import torch.utils.checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import quantlib as ql
from quantlib.recipes import activation_checkpoint
from tests.support.data import assert_all_equal
from tests.support.process import python
from tests.support.training import gradients, mlp, step

DEFAULT = ql.BlockScaling()


def keep_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.quantlib.gemm.default else CheckpointPolicy.PREFER_RECOMPUTE


STOCK = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda f, x: checkpoint(partial(checkpoint, f, use_reentrant=False), x, use_reentrant=True),
    "selective": partial(
        checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, keep_products)
    ),
}


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


@pytest.fixture
def x(real_device):
    return torch.randn(9, 160, device=real_device, requires_grad=True)


@pytest.mark.parametrize("kind", STOCK)
def test_stock_checkpoints_with_backward_outside_the_block(x, kind):
    model = mlp(x.device)
    assert_all_equal(step(model, x, ql.fp8_recipe(), partial(STOCK[kind], model)), step(model, x, ql.fp8_recipe()))


@pytest.mark.parametrize("kind", STOCK)
def test_each_checkpoint_keeps_its_own_state(x, kind):
    model = mlp(x.device, ql.BlockScaling(pow2=False))

    def forward(x, run):
        for block in (ql.fp8_recipe(DEFAULT), ql.fp8_recipe(enabled=False), contextlib.nullcontext()):
            with block:
                x = run(model, x)
        return x

    expected = step(model, x, forward=partial(forward, run=lambda f, x: f(x)))
    assert_all_equal(step(model, x, forward=partial(forward, run=STOCK[kind])), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", ["bound recipe", "bind_recipe"])
def test_a_hand_written_checkpoint_is_right_both_ways(x, way, compiled):
    torch.compiler.reset()
    model = mlp(x.device, DEFAULT if way == "bound recipe" else None)
    block = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    if way == "bound recipe":
        actual = step(model, x, forward=partial(HandWritten.apply, block))
    else:
        actual = step(model, x, ql.fp8_recipe(), lambda x: HandWritten.apply(ql.bind_recipe(block), x))
    assert_all_equal(actual, step(model, x, ql.fp8_recipe()))


@pytest.mark.parametrize("later_forward", [False, True])
@pytest.mark.parametrize("functional", [False, True])
def test_a_hand_written_checkpoint_under_the_block_is_refused(x, functional, later_forward):
    model = mlp(x.device)
    function = (lambda x: ql.linear(x, model[0].weight)) if functional else model
    with ql.fp8_recipe():
        y = HandWritten.apply(function, x)
    if later_forward:  # The layer's latest recipe is now the one that the replay sees.
        function(x)
    with pytest.raises(ql.UnsupportedError, match=r"wrong gradients.*bind_recipe"):
        y.sum().backward()


def test_so_it_is_around_a_compiled_module(x):
    torch.compiler.reset()
    model = mlp(x.device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for grad_enabled in (False, True):  # Every graph that the calls below need is there already.
        with torch.set_grad_enabled(grad_enabled):
            compiled(x), ql.fp8_recipe()(lambda: compiled(x))()
    for later_block in (contextlib.nullcontext(), ql.fp8_recipe(enabled=False)):
        with ql.fp8_recipe():
            y = HandWritten.apply(compiled, x)
        with pytest.raises(ql.UnsupportedError, match=r"wrong gradients.*bind_recipe"), later_block:
            y.sum().backward()
    ql.convert(model, DEFAULT)
    with torch.no_grad(), ql.fp8_recipe(enabled=False):
        HandWritten.apply(compiled, x)
    assert_all_equal(step(model, x, forward=partial(HandWritten.apply, compiled)), step(model, x))


def test_a_replay_from_a_hook_of_a_forward_under_no_grad_is_refused(x):
    model = mlp(x.device)
    with ql.fp8_recipe(), torch.no_grad():
        y = model(x)
    y.requires_grad_().register_hook(torch.enable_grad()(lambda grad: model(x).backward(grad)))
    with pytest.raises(ql.UnsupportedError, match="wrong gradients"):
        y.sum().backward()


def test_other_forwards_do_not_get_a_right_replay_refused(x):
    model = mlp(x.device, DEFAULT)
    expected = step(model, x)
    step(model, x, ql.fp8_recipe(enabled=False))
    y = HandWritten.apply(model, x)
    with torch.no_grad(), ql.fp8_recipe(enabled=False):
        model(x)
    assert_all_equal(gradients(y, x, model), expected)


def test_a_torch_without_the_hook_points_is_refused(monkeypatch):
    monkeypatch.setattr(activation_checkpoint, "_wrapped", False)
    monkeypatch.delattr(checkpointing, "_CheckpointFrame")
    with pytest.raises(ql.UnsupportedError, match="bind the recipe"), ql.fp8_recipe():
        pass


def test_torch_is_patched_by_the_first_block_and_not_before():
    script = """
import torch, torch.utils.checkpoint as c, quantlib as ql
layer = ql.Linear(2, 2, recipe=ql.BlockScaling())
layer(torch.ones(2))
print(c._CheckpointFrame.__init__.__module__)
torch.compile(lambda x: ql.fp8_recipe()(layer.forward)(x), backend="eager")(torch.ones(2))
print(c._CheckpointFrame.__init__.__module__)
"""
    assert python("-c", script).split() == ["torch.utils.checkpoint", "quantlib._compat.autograd"]
