import dataclasses
import pickle

import pytest
import torch

import quantlib as ql
from quantlib.formats import E5M2
from tests.support.data import ROWS, SHARED, TILES


def products(recipe):
    return recipe.forward, recipe.dgrad, recipe.wgrad


def test_block_scaling_is_the_deepseek_v3_arrangement():
    assert products(ql.BlockScaling()) == ((ROWS, TILES), (ROWS, TILES), (ROWS, SHARED))


def test_each_option_changes_only_its_own_operands():
    grad = ql.SubchannelQuantizer(dtype=E5M2)
    assert products(ql.BlockScaling(tile_wgrad=True)) == ((ROWS, TILES),) * 3
    assert products(ql.BlockScaling(grad_dtype=E5M2)) == ((ROWS, TILES), (grad, TILES), (grad, SHARED))
    assert products(ql.BlockScaling(high_precision="dgrad")) == ((ROWS, TILES), None, (ROWS, SHARED))
    assert not any(quantizer.pow2 for pair in products(ql.BlockScaling(pow2=False)) for quantizer in pair)


def test_recipes_are_frozen_values():
    recipe = ql.BlockScaling(high_precision=["wgrad", "forward"])
    assert {recipe, pickle.loads(pickle.dumps(recipe))} == {ql.BlockScaling(high_precision=("forward", "wgrad"))}
    assert dataclasses.replace(ql.BlockScaling(), tile_wgrad=True).wgrad == (ROWS, TILES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.forward = None


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ql.Recipe(forward=(TILES, TILES), dgrad=None, wgrad=None), ql.UnsupportedError, "forward cannot"),
        (lambda: ql.Recipe(forward=None, dgrad=ROWS, wgrad=None), TypeError, "dgrad is Sub.*tuple of two"),
        (lambda: ql.Recipe(forward=None, dgrad=None, wgrad=(ROWS, None)), TypeError, "wgrad is"),
        (lambda: ql.BlockScaling(True), TypeError, "positional"),
        (lambda: ql.BlockScaling(tile_wgrad="yes"), TypeError, "tile_wgrad is 'yes'"),
        (lambda: ql.BlockScaling(grad_dtype=torch.half), ValueError, "grad_dtype is torch.float16"),
        (lambda: ql.BlockScaling(high_precision=["backward"]), ValueError, "Name any of"),
        (lambda: ql.BlockScaling(high_precision=True), ValueError, "Name any of"),
        (lambda: ql.fp8_recipe(False), TypeError, "recipe is False"),
        (lambda: ql.fp8_recipe(enabled=None), TypeError, "enabled is None"),
        (lambda: ql.bind_recipe(ql.BlockScaling()), TypeError, "expected a function"),
        (lambda: ql.Linear(1, 1, recipe="fp8"), TypeError, "recipe is 'fp8'"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
