"""An error in a layer's call names that layer, and says what to do."""

import copy
import gc
import re
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import quantlib as ql
from tests.support.experts import routed
from tests.support.hugging_face import TOKENS, build, mixture

RECIPE = ql.BlockScaling()
LAYERS = {
    "Linear": lambda: ql.Linear(16, 32, recipe=RECIPE),
    "GatedMLP": lambda: ql.GatedMLP(16, 32, recipe=RECIPE),
    "RMSNormLinear": lambda: ql.RMSNormLinear(16, 32, recipe=RECIPE),
    "RMSNormMLP": lambda: ql.RMSNormMLP(16, 32, recipe=RECIPE),
}


def raises(kind, start, rest=""):
    return pytest.raises(kind, match=f"^{re.escape(start)}: {rest}")


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_without_a_name_gives_its_class_and_shape(kind):
    with raises(TypeError, f"{kind} of shape (32, 16)", "the input is torch.bfloat16.*Cast"):
        LAYERS[kind]()(torch.ones(2, 16, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("kind", "fuse", "path", "named"),
    [
        ("llama", (), "model.layers.1.mlp.up_proj", 'Linear "model.layers.1.mlp.up_proj"'),
        ("llama", "mlp", "model.layers.1.mlp.up_proj", 'LlamaMLP "model.layers.1.mlp"'),
        ("llama", "auto", "model.layers.1.self_attn.k_proj", 'LlamaDecoderLayer "model.layers.1"'),
        ("gpt2", (), "transformer.h.1.mlp.c_fc", 'Conv1D "transformer.h.1.mlp.c_fc"'),
    ],
)
def test_a_converted_layer_gives_its_name_in_the_model(kind, fuse, path, named):
    ql.convert(model := build(kind), RECIPE, fuse=fuse)
    ql.convert(model.get_submodule(path).bfloat16())
    with raises(TypeError, named, "the input is torch.float32"):
        model(TOKENS)


def test_so_do_experts():
    ql.convert(model := mixture("mixtral"), RECIPE)
    x, *routing = routed(experts := model.model.layers[1].mlp.experts)
    with raises(ValueError, 'MixtralExperts "model.layers.1.mlp.experts"', "the input must be"):
        experts(x[:, 1:], *routing)


def test_a_name_is_not_copied_and_keeps_no_layer_alive():
    ql.convert(model := nn.Sequential(nn.Linear(16, 32)), RECIPE)
    with raises(ValueError, "Linear of shape (32, 16)"):
        copy.deepcopy(model[0])(torch.ones(2, 3))
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None


def test_a_recipe_that_does_not_suit_a_frozen_layer_is_named_with_the_layer():
    model, cause = nn.Sequential(nn.Linear(16, 32)), "a frozen weight .* but RowScaling has other scales"
    with raises(ql.UnsupportedError, "freeze: 0", cause):
        ql.freeze(model, ql.RowScaling())
    ql.freeze(model)
    with ql.fp8_recipe(ql.RowScaling()), raises(ql.UnsupportedError, 'FrozenLinear "0"', cause):
        model(torch.ones(2, 16))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data[1:].add_(1),
        lambda layer: layer.requires_grad_(),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(32, 16))),
    ],
)
def test_a_frozen_weight_gives_its_layer_or_its_shape(write):
    ql.freeze(model := nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 32)))
    for layer, subject in ((model[1], 'FrozenLinear "1"'), (copy.deepcopy(model[1]), r"shape \(32, 16\)")):
        with pytest.raises(ql.UnsupportedError, match=f"frozen FP8 weight of {subject} cannot be changed.*revert"):
            write(layer)


def grad(function, x):
    return torch.func.grad(lambda x: function(x).sum())(x)


def vmap(function, x):
    return torch.func.vmap(function)(x[None])


def forward_mode(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


each_transform = pytest.mark.parametrize("transform", [grad, vmap, forward_mode])


@each_transform
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("frozen", [False, True])
def test_transforms_are_refused_with_a_fix_that_works(transform, kind, frozen):
    layer, x = LAYERS[kind](), torch.ones(2, 16)
    if frozen:
        ql.freeze(layer)
    fix = r"quantlib\.revert" if frozen else r"fp8_recipe\(enabled=False\)"
    with pytest.raises(ql.UnsupportedError, match=rf"^(Frozen)?{kind}[^:]*: torch\.func.*{fix}"):
        transform(layer, x)
    if frozen:
        ql.revert(layer)
    with ql.fp8_recipe(enabled=False):
        transform(layer, x)


def test_another_error_that_mentions_a_function_is_not_blamed_on_a_transform():
    layer, error = LAYERS["Linear"](), RuntimeError("My autograd.Function is broken.")
    nn.utils.parametrize.register_parametrization(layer, "weight", identity := nn.Identity())
    identity.forward = mock.Mock(side_effect=error)
    with pytest.raises(RuntimeError, match=r"^My autograd\.Function is broken"):
        layer(torch.ones(2, 16))


WEIGHT, TARGET = torch.ones(32, 16), torch.tensor([0, 1])
FUNCTIONS = {
    "linear": lambda x: ql.linear(x, WEIGHT),
    "GroupedLinear": lambda x: ql.GroupedLinear(1, 16, 32)(x, torch.tensor([2])),
    "cross_entropy": lambda x: ql.cross_entropy(x, TARGET),
    "linear_cross_entropy": lambda x: ql.linear_cross_entropy(x, WEIGHT, TARGET),
    "token_log_probs": lambda x: ql.token_log_probs(x, WEIGHT, TARGET).log_probs,
}


@pytest.mark.parametrize("transform", [grad, forward_mode])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_refuse_them_too(transform, name):
    with pytest.raises(ql.UnsupportedError, match=rf"^{name}[^:]*: torch\.func.*(Use|Call) "), ql.fp8_recipe():
        transform(FUNCTIONS[name], torch.ones(2, 16))


def test_a_report_that_is_taken_for_the_model_says_so():
    report = ql.convert(nn.Linear(8, 8))
    with pytest.raises(TypeError, match="change the model in place"):
        report(torch.ones(8))
    with pytest.raises(AttributeError, match=r"'parameters'.*change the model in place"):
        report.parameters()
