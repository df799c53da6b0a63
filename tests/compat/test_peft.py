"""Canaries for `quantlib._compat.peft`."""

import pytest
import torch
from torch import nn

from quantlib._compat import peft as compat
from quantlib._compat.peft import has_adapters, lora_linear_class, parameter_wrappers, refuse_adapters
from quantlib.errors import UnsupportedError

peft = pytest.importorskip("peft")


def adapted(**targets):
    """A layer, and the PEFT model around it."""
    layer = nn.Linear(4, 4)
    return layer, peft.get_peft_model(nn.Sequential(layer), peft.LoraConfig(r=2, **targets))


def test_a_lora_layer_is_found_with_or_without_its_peft_model():
    layer, model = adapted(target_modules=["0"])
    wrapper = model.get_base_model()[0]
    assert (type(wrapper), wrapper.base_layer) == (lora_linear_class(), layer)
    assert [has_adapters(module) for module in (model, wrapper, layer)] == [True, True, False]
    assert parameter_wrappers(model.modules()) == {}


def test_an_adapted_parameter_is_found_and_is_a_parametrization_during_a_call():
    layer, model = adapted(target_modules=[], target_parameters=["0.weight"])
    wrapper = model.get_base_model()[0]
    assert (parameter_wrappers(model.modules()), wrapper.parameter_name) == ({layer: [wrapper]}, "weight")
    assert compat.has_pefts_forward(compat.param_wrapper_class())
    refuse_adapters(layer, "Not between calls.")
    layer.register_forward_pre_hook(lambda layer, _: refuse_adapters(layer, "Our fix."))
    with pytest.raises(UnsupportedError, match="Our fix"):
        model(torch.ones(4))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_factors_of_a_stack_multiply_to_its_update_as_it_is_stored(transposed):
    layer = nn.Module()
    layer.stack, layer.is_transposed = nn.Parameter(torch.zeros(3, 4, 5)), transposed
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["0.stack"], init_lora_weights=False)
    wrapper = peft.get_peft_model(nn.Sequential(layer), config).get_base_model()[0]
    assert compat.gives_factors()
    ((left, right, scaling),) = compat.adapter_factors(wrapper)
    torch.testing.assert_close(scaling * left @ right, wrapper.get_delta_weight("default"))
    wrapper.enable_adapters(False)
    assert compat.adapter_factors(wrapper) == []


def test_a_wrapped_layer_is_known_by_its_name_from_before():
    layer, model = adapted(target_modules=["0"])
    assert [compat.without_adapter_names(name) for name, part in model.named_modules() if part is layer] == ["0"]


def test_the_layers_in_the_wrappers_of_a_head_and_the_weight_with_trained_tokens():
    def wrapper_of(**options):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], **options)).get_base_model()[1]

    saved, tokens, x = wrapper_of(modules_to_save=["1"]), wrapper_of(trainable_token_indices={"1": [2]}), torch.ones(4)
    assert compat.wrapped_layers(saved, type(saved)) == [saved.original_module, saved.modules_to_save["default"]]
    (layer,) = compat.wrapped_layers(tokens, type(tokens))
    (base,) = compat.wrapped_layers(layer, type(layer))
    nn.init.ones_(layer.trainable_tokens_delta["default"])
    assert torch.equal(nn.functional.linear(x, compat.weight_with_trained_tokens(layer), base.bias), tokens(x))
    tokens.enable_adapters(False)
    assert compat.weight_with_trained_tokens(layer) is None
