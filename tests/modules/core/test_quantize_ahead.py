"""One launch quantizes a layer's input and its weights, to the bytes that a launch for each gives."""

from collections import Counter
from unittest import mock

import pytest
import torch

import quantlib as ql
from quantlib.launch import intercept_launches
from quantlib.modules.core import quantize_ahead
from quantlib.modules.core.dense import DENSE
from quantlib.modules.core.plan import plan_linear
from quantlib.modules.core.weights import Weight, WeightUse
from tests.support.data import assert_all_equal, assert_same_bytes, reference_quantize, varied, with_outliers
from tests.support.training import step


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("shapes", [[(1, 16)], [(130, 144), (3, 272)], [(16, 400), (257, 16), (130, 144)]], ids=str)
def test_each_operand_has_the_references_bytes(kernel_device, shapes, backward, dtype):
    recipe = ql.BlockScaling(tile_wgrad=dtype == torch.float32)
    x = with_outliers(133, 288, torch.bfloat16, kernel_device)[:, :272]
    weights = [Weight(varied(*shape, dtype, kernel_device).requires_grad_()) for shape in shapes]
    plans = [plan_linear(recipe, x.dtype, weight, x.dtype, True) for weight in weights]
    gemms = quantize_ahead.quantize_ahead(DENSE, x, plans, weights, backward)

    specs = (recipe.dgrad[0], recipe.wgrad[0]) if backward else (recipe.forward[0], recipe.wgrad[1])
    with intercept_launches(lambda _: pytest.fail("an operand was not ready")):
        found = [*gemms.input_operands(x, *specs)]
        found += [gemms.weight_operand(None, weight, WeightUse(recipe.forward[1], backward)) for weight in weights]
    matrices = [x, x.t(), *[weight.values.detach().t() if backward else weight.values.detach() for weight in weights]]
    for operand, matrix, quantizer in zip(found, matrices, [*specs, *[recipe.forward[1]] * len(shapes)], strict=True):
        assert_same_bytes(operand, reference_quantize(matrix, quantizer))


def launched(layer, x):
    names = Counter()
    with intercept_launches(lambda request: (names.update([request.launch.kernel.__name__]), request.start())):
        results = [None if result is None else result.clone() for result in step(layer, x)]
    return results, (names["with_weights_kernel"], names["quantize_kernel"])


@pytest.mark.parametrize(("kind", "separate"), [(ql.Linear, 4), (ql.GatedMLP, 8)])
def test_a_step_has_one_such_launch_each_way_unless_the_layer_is_large(untuned_device, kind, separate):
    layer, x = kind(144, 160, device=untuned_device, recipe=ql.BlockScaling()), varied(128, 144, device=untuned_device)
    results, counts = launched(layer, x)
    with mock.patch.object(quantize_ahead, "_MOST_VALUES", x.numel()):
        expected, large_counts = launched(layer, x)
    assert (counts, large_counts) == ((2, 0), (0, separate))
    assert_all_equal(results, expected)
