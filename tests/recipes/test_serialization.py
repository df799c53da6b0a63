import json

import pytest
import torch

import quantlib as ql
from quantlib.formats import E5M2
from tests.support.data import ROWS, TILES, WHOLE_ROWS

CUSTOM = ql.Recipe(
    forward=(ROWS, TILES), dgrad=None, wgrad=(ql.TensorQuantizer(dtype=E5M2, pow2=False), WHOLE_ROWS), triangle=True
)
# Users have stored dicts like these.
STORED = {
    ql.BlockScaling(tile_wgrad=True, high_precision="dgrad", head=False, triangle=True): """{
        "type": "BlockScaling", "head": false, "triangle": true, "grad_dtype": "float8_e4m3fn", "pow2": true,
        "high_precision": ["dgrad"], "tile_wgrad": true}""",
    ql.RowScaling(pow2=False, triangle=True): """{
        "type": "RowScaling", "head": true, "triangle": true, "grad_dtype": "float8_e4m3fn", "pow2": false,
        "high_precision": []}""",
    ql.TensorScaling(triangle=False): """{
        "type": "TensorScaling", "head": true, "triangle": false, "grad_dtype": "float8_e5m2", "pow2": true,
        "high_precision": []}""",
    ql.MXScaling(): """{
        "type": "MXScaling", "head": true, "triangle": "auto", "grad_dtype": "float8_e4m3fn", "pow2": true,
        "high_precision": []}""",
    CUSTOM: """{
        "type": "Recipe", "head": true, "triangle": true, "dgrad": null,
        "forward": [{"type": "SubchannelQuantizer", "dtype": "float8_e4m3fn", "pow2": true},
                    {"type": "BlockQuantizer", "dtype": "float8_e4m3fn", "pow2": true}],
        "wgrad": [{"type": "TensorQuantizer", "dtype": "float8_e5m2", "pow2": false},
                  {"type": "RowQuantizer", "dtype": "float8_e4m3fn", "pow2": true}]}""",
}


@pytest.mark.parametrize("recipe", STORED, ids=lambda recipe: type(recipe).__name__)
def test_a_recipe_goes_to_and_from_json(recipe):
    added_since = {"fp8_activations": False} if isinstance(recipe, ql.BlockScaling) else {}
    assert recipe.to_dict() == json.loads(STORED[recipe]) | added_since
    assert ql.Recipe.from_dict(json.loads(STORED[recipe])) == recipe


@pytest.mark.parametrize("dtype", ["float8_e5m2", "torch.float8_e5m2", torch.float8_e5m2])
def test_omitted_options_take_their_defaults(dtype):
    assert ql.Recipe.from_dict({"type": "RowScaling", "grad_dtype": dtype}) == ql.RowScaling(grad_dtype=E5M2)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ("BlockScaling", TypeError, "Pass a dict"),
        ({}, ValueError, '"type" of the recipe is None.*"BlockScaling"'),
        ({"type": "RowScaling", "tile_wgrad": True}, ValueError, "no option 'tile_wgrad'.*pow2"),
        ({"type": "BlockScaling", "pow2": "false"}, TypeError, "pow2 is 'false'"),
        ({"type": "BlockScaling", "grad_dtype": "bf16"}, ValueError, "grad_dtype is 'bf16'"),
        ({"type": "Recipe", "forward": None}, ValueError, '"dgrad" is missing'),
        (CUSTOM.to_dict() | {"dgrad": [{"type": "Recipe"}] * 2}, ValueError, "a quantizer of dgrad"),
    ],
)
def test_bad_input(data, error, message):
    with pytest.raises(error, match=message):
        ql.Recipe.from_dict(data)


def test_a_preset_makes_only_its_own_kind():
    with pytest.raises(ValueError, match='Use one of "BlockScaling"'):
        ql.BlockScaling.from_dict({"type": "RowScaling"})
