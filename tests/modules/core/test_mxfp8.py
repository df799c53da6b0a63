"""`MXScaling` in the layers, and `BlockScaling` on Blackwell, where it is written as MXFP8."""

import contextlib
import copy
import json
from unittest import mock

import pytest
import torch

import quantlib as ql
from quantlib.formats import E5M2, MX, SUBCHANNEL, TILE
from quantlib.matmul import dispatch
from quantlib.target import target_of
from tests.modules.test_block import Both
from tests.support import experts
from tests.support.data import MXFP8, assert_all_equal, assert_within, exact_product, relative_error, varied
from tests.support.fusion import Ops
from tests.support.groups import offsets_of
from tests.support.targets import CPU, pretend
from tests.support.training import mlp, step

RECIPE, DEFAULT = ql.MXScaling(), ql.BlockScaling()


@contextlib.contextmanager
def scales_of_gemms():
    """Yields the set of the pairs of blocks that GEMMs take inside the block."""
    found, choose = set(), dispatch.choose

    def noting(problem, *rest):
        found.add(problem.blocks)
        return choose(problem, *rest)

    with mock.patch.object(dispatch, "choose", noting):
        yield found


def assert_as_the_reference(run, model, device, *inputs, blocks=frozenset([(MX, MX)]), tolerance=0.02):
    """`run(model, *inputs)` on the device, twice, beside the same on the reference."""
    with pretend(CPU):
        expected = run(copy.deepcopy(model), *inputs)
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    with scales_of_gemms() as found:
        for _ in range(2):  # The second replays.
            for actual, wanted in zip(run(model, *inputs), expected, strict=True):
                assert (actual is None) if wanted is None else relative_error(actual.cpu(), wanted) < tolerance
    assert found == blocks


def grouped_step(layer, x, offsets):
    return step(layer, x, forward=lambda x: layer(x, offsets))


def converted_experts(recipe):
    layer = experts.layer_of("mixtral")
    ql.convert(layer, recipe)
    return layer


def test_the_preset_and_its_dict():
    assert RECIPE.forward == RECIPE.dgrad == RECIPE.wgrad == (MXFP8, MXFP8)
    own = ql.Recipe(forward=(MXFP8, MXFP8), dgrad=(ql.MXQuantizer(dtype=E5M2), MXFP8), wgrad=None)
    for recipe in (RECIPE, ql.MXScaling(grad_dtype=E5M2, high_precision="wgrad"), own):
        assert ql.Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe
    with pytest.raises(ql.UnsupportedError, match="1x32 by 128x128 scales: use MXQuantizer for both"):
        ql.Recipe(forward=(MXFP8, ql.BlockQuantizer()), dgrad=None, wgrad=None)


@pytest.mark.ragged
@pytest.mark.parametrize(("tokens", "width"), [(0, 200), (7, 200), (150, 208)])
def test_each_product_quantizes_along_its_own_axis(loss_device, tokens, width):
    x, weight, grad = (varied(*shape, device=loss_device) for shape in ((tokens, width), (136, width), (tokens, 136)))
    with ql.fp8_recipe(RECIPE):
        y = ql.linear(x.requires_grad_(), weight.requires_grad_())
    y.backward(grad)
    for actual, a, b in (y, x, weight), (x.grad, grad, weight.T), (weight.grad, grad.T, x.T):
        assert_within(actual, *exact_product(MXFP8.quantize(a), MXFP8.quantize(b)))


@pytest.mark.parametrize("recipe", [RECIPE, DEFAULT, ql.BlockScaling(grad_dtype=E5M2, tile_wgrad=True)], ids=str)
def test_on_blackwell_a_linear_takes_only_mxfp8(blackwell_device, recipe):
    assert_as_the_reference(step, ql.Linear(144, 72, recipe=recipe), blackwell_device, varied(130, 144), tolerance=1e-5)


@pytest.mark.sweep
@pytest.mark.ragged
@pytest.mark.parametrize("recipe", [RECIPE, DEFAULT], ids=["mx", "default"])
def test_so_do_the_halves_of_a_block(blackwell_device, recipe):
    assert_as_the_reference(step, Both(recipe=recipe), blackwell_device, varied(130, 144, spread=1))


@pytest.mark.sweep
@pytest.mark.ragged
@pytest.mark.parametrize("recipe", [RECIPE, DEFAULT], ids=["mx", "default"])
def test_so_do_experts(blackwell_device, recipe):
    layer = converted_experts(recipe)
    assert_as_the_reference(experts.step, layer, blackwell_device, *experts.routed(layer, 40))


@pytest.mark.ragged
@pytest.mark.parametrize("recipe", [RECIPE, DEFAULT], ids=["mx", "default"])
def test_so_does_a_grouped_linear(blackwell_device, recipe):
    layer, inputs = ql.GroupedLinear(3, 72, 136, True, recipe=recipe), (varied(140, 72), offsets_of((130, 0, 7), "cpu"))
    assert_as_the_reference(grouped_step, layer, blackwell_device, *inputs, tolerance=1e-5)


def test_so_does_the_head(blackwell_device):
    def run(head, x, labels):
        return step(head, x, ql.fp8_recipe(), lambda x: head(x, labels) * 2)

    inputs = varied(70, 48, torch.bfloat16, spread=1), torch.arange(70)
    assert_as_the_reference(run, ql.LinearCrossEntropy(48, 140).bfloat16(), blackwell_device, *inputs)


def test_so_do_weights_that_stay_quantized(blackwell_device):
    def run(layer, x):
        with ql.quantize_once(layer):
            return step(layer, x)

    assert_as_the_reference(run, ql.Linear(144, 72, recipe=DEFAULT), blackwell_device, varied(130, 144), tolerance=1e-5)


def test_frozen_weights_keep_their_own_scales_there_even_beside_one_that_trains(blackwell_device):
    model = ql.GatedMLP(144, 128, recipe=DEFAULT)
    with pretend(CPU):
        ql.freeze(model, DEFAULT, skip=["up_proj"])
    blocks = {(SUBCHANNEL, TILE), (SUBCHANNEL, SUBCHANNEL)}
    assert_as_the_reference(step, model, blackwell_device, varied(130, 144, spread=1), blocks=blocks)


def test_a_switch_keeps_block_scaling_out_of_mxfp8(blackwell_device):
    layer, blocks = ql.Linear(144, 72, recipe=DEFAULT), {(SUBCHANNEL, TILE), (SUBCHANNEL, SUBCHANNEL)}
    with pretend(target_of(blackwell_device)._replace(disabled=frozenset(["mxfp8"]))):
        assert_as_the_reference(step, layer, blackwell_device, varied(130, 144), blocks=blocks, tolerance=0.002)


def test_the_halves_are_fused_under_it(plain_device):
    with Ops() as ops:
        step(Both(recipe=RECIPE, device=plain_device), varied(130, 144, device=plain_device, spread=1))
    assert [ops.counts[name] for name in ("rms_norm_operand", "quantize_stacked", "gated_backward")] == [2, 2, 1]


@pytest.mark.parametrize("recipe", [RECIPE, DEFAULT], ids=["mx", "default"])
def test_compiled_equals_eager(plain_device, recipe):
    torch.compiler.reset()
    model = torch.nn.Sequential(ql.Linear(72, 144, False, recipe=recipe), ql.GatedMLP(144, 128, recipe=recipe))
    compiled = torch.compile(model.to(plain_device), fullgraph=True, dynamic=True, backend="aot_eager")
    with pretend(target_of(plain_device)._replace(block_scaled_mma=True, cuda=())), scales_of_gemms() as found:
        for tokens in (140, 300):
            x = varied(tokens, 72, device=plain_device, spread=1)
            assert_all_equal(step(model, x, forward=compiled), step(model, x))
    assert found == {(MX, MX)}


def test_an_overflow_reaches_the_loss_scaler(loss_device):
    model, x = mlp(loss_device, RECIPE, torch.float16), torch.randn(40, 160, dtype=torch.float16, device=loss_device)
    grad = torch.ones_like(x)
    grad[39, 7] = torch.inf
    model(x).backward(grad)
    assert not model[0].weight.grad.isfinite().any()
