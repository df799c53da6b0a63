"""Canaries for `quantlib._compat.dynamo` and `dynamo_tracing`."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib._compat import dynamo, dynamo_tracing
from quantlib._compat.dynamo import layout_guard


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, backend="eager", fullgraph=True)


def test_a_constant_result_is_computed_once_while_tracing():
    calls = []

    @dynamo.assume_constant_result
    def count():
        calls.append(None)
        return len(calls)

    function = compiled(lambda x: x + count())
    assert [function(torch.zeros(())).item() for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("marked", [False, True])
def test_a_function_that_is_never_compiled_keeps_its_callees_eager(marked):
    def callee(x):
        return x + torch.compiler.is_compiling()

    def marked_function(x):
        return callee(x) * 1

    def other_function(x):
        return callee(x) * 1

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return (marked_function if marked else other_function)(x)

    dynamo.never_compile(marked_function)
    assert torch.compile(lambda x: eager(x + 0), backend="eager")(torch.zeros(())).item() == (not marked)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_told_from_a_compile(strict):
    class Model(nn.Module):
        def forward(self, x):
            return x + int(dynamo.is_exporting())

    x = torch.zeros(())
    assert (Model()(x), compiled(Model())(x)) == (0, 0)
    assert torch.export.export(Model(), (x,), strict=strict).module()(x) == 1


def test_the_compiled_wrapper_names_its_child():
    wrapper = compiled(layer := nn.Linear(2, 2, bias=False))
    assert wrapper.get_submodule(dynamo.COMPILED_CHILD) is layer
    assert list(wrapper.state_dict()) == [f"{dynamo.COMPILED_CHILD}.weight"]


@pytest.mark.parametrize("wrap", [compiled, lambda function: function], ids=["compiled", "eager"])
def test_a_traced_version_changes_only_with_a_write(wrap):
    def function(x):
        x = x.clone()
        first, second = dynamo_tracing.traced_version_of(x), dynamo_tracing.traced_version_of(x)
        x.add_(1)
        return x, first == second, first == dynamo_tracing.traced_version_of(x)

    assert wrap(function)(torch.zeros(2))[1:] == (True, False)


def test_an_allowed_side_effect_is_traced_inside_a_checkpoint():
    state = {"factor": 1}

    def set_factor(factor):
        state["factor"] = factor

    def block(x):
        dynamo_tracing.allow_side_effects(set_factor, 3)
        y = x * state["factor"]
        dynamo_tracing.allow_side_effects(set_factor, 1)
        return y

    function = compiled(lambda x: checkpoint(block, x, use_reentrant=False))
    assert (function(torch.ones((), requires_grad=True)).item(), state) == (3, {"factor": 1})


def mark(module):
    module.marks.append(torch.compiler.is_dynamo_compiling())


def test_a_call_outside_the_graph_gets_the_real_module_once():
    layer = nn.Linear(2, 2)
    layer.marks = []

    @compiled
    def function(x):
        dynamo_tracing.call_outside_graph(mark, layer)
        return layer(x)

    for _ in range(2):
        function(torch.ones(2))
    assert layer.marks == [False]


def test_a_layout_guard_tells_every_layout_apart():
    x = torch.ones(3, 4)
    check = layout_guard([x, x[0]])
    assert check(x + 1, x[1])
    others = (
        x.half(),
        x.t().contiguous().t(),
        x[:2],
        x._neg_view(),
        x.to("meta"),
        x.to_sparse(),
        torch.nn.Parameter(x, False),
    )
    assert not any(check(other, x[0]) for other in (*others, x.clone().requires_grad_()))
    for mode in (torch.autocast("cpu"), torch.inference_mode()):
        with mode:
            assert not check(x, x[0])


def test_a_weights_parts_are_static_inputs_that_follow_the_weight():
    def backend(graph, _):
        inputs = graph.graph.find_nodes(op="placeholder")
        marks.append([node.meta["tensor_dict"].get("_dynamo_static_input_type") is not None for node in inputs])
        return graph

    def total(module):
        parts = dynamo_tracing.traced_weight_parts(module, ("scale",))
        return module.weight.sum() if parts is None else parts[0].sum()

    (first, second), marks = (nn.Linear(4, 4) for _ in range(2)), []
    ql.freeze(first), ql.freeze(second)
    function = torch.compile(total, backend=backend, fullgraph=True)
    assert function(first) == first.weight.scale.sum()
    first.weight = second.weight
    assert (function(first), marks) == (second.weight.scale.sum(), [[True]])
    ql.revert(first)
    assert function(first) == first.weight.sum()
