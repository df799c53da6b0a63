"""What users stored with a release opens with the same values."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import quantlib as ql
from quantlib._pickles import MOVED
from quantlib.tuning import config_for
from tests.checkpoint.folders import empty_model
from tests.released.write import RECIPES, TOKENS, X, network
from tests.support.data import relative_error
from tests.support.targets import GPUS

FOLDER = Path(__file__).parent / "c431024"


def recorded(name):
    stored = safetensors.torch.load_file(FOLDER / "expected.safetensors")
    return {key.removeprefix(f"{name}/"): tensor for key, tensor in stored.items() if key.startswith(f"{name}/")}


def assert_as_recorded(name, model, inputs):
    expected = recorded(name)
    before = expected.pop("output")
    if inputs is not None:
        output = model(inputs)
        assert relative_error(getattr(output, "logits", output), before) < 1e-5  # Another CPU sums in another order.
    ql.revert(model)
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def test_a_file_of_tensors():
    tensors = ql.load_file(FOLDER / "tensors.safetensors")
    assert torch.equal(tensors.pop("plain"), tensors.pop("tied"))
    values = {name: tensor.dequantize() for name, tensor in tensors.items()}
    torch.testing.assert_close(values, recorded("tensors"), rtol=0, atol=0)


def test_recipe_dicts():
    stored = json.loads((FOLDER / "recipes.json").read_text())
    # That release's default was `triangle=True`.
    expected = {name: dataclasses.replace(recipe, triangle=name != "options") for name, recipe in RECIPES.items()}
    assert {name: ql.Recipe.from_dict(recipe) for name, recipe in stored.items()} == expected


@pytest.mark.parametrize(("name", "choice"), [("frozen", True), ("converted", False)])
def test_a_pickled_recipe_keeps_its_choice_for_the_triangle_update(name, choice):
    recipes = [layer.recipe for layer in unpickled(name).modules() if getattr(layer, "recipe", None)]
    assert {recipe.triangle for recipe in recipes} == {choice}


def test_a_tuning_table(user_cache, monkeypatch):
    assert config_for("gemm_hopper", GPUS["sm_90"]).group != 4
    monkeypatch.setenv("QUANTLIB_TUNING_TABLE", str(FOLDER / "tuning.json"))
    user_cache()
    assert config_for("gemm_hopper", GPUS["sm_90"]).group == 4


def test_a_frozen_state_dict():
    ql.freeze(model := network())
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_as_recorded("frozen", model, X)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_an_fp8_folder(name):
    ql.load_fp8(model := empty_model(FOLDER / name), FOLDER / name)
    assert_as_recorded(name, model, TOKENS)


@pytest.mark.parametrize(("name", "inputs"), [("frozen", X), ("converted", X), ("mixtral", TOKENS), ("fused", TOKENS)])
def test_a_pickled_model(name, inputs):
    """transformers' own layers run only from a pickle of the same release."""
    runs = inputs is X or transformers.__version__.startswith("5.17.")
    assert_as_recorded(name, unpickled(name), inputs if runs else None)


@pytest.mark.filterwarnings("ignore:save_pretrained")
def test_a_pickled_model_saves_a_folder_that_loads(tmp_path):
    unpickled("mixtral").save_pretrained(tmp_path)
    ql.load_fp8(model := empty_model(tmp_path), tmp_path)
    assert_as_recorded("mixtral", model, TOKENS)


def test_every_name_that_has_moved_is_found():
    for module, _, names in MOVED:
        for name in names.split():
            pickled = f"cquantlib.{module}\n{name.partition(':')[0]}\n.".encode()
            assert callable(pickle.loads(pickled))
