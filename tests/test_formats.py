"""A scaling format owns its layout, so a new one runs in the layers as they are."""

import itertools
from dataclasses import dataclass

import pytest
import torch

import quantlib as ql
from quantlib.formats import BLOCKS, FP8_DTYPES, ScalingFormat, format_named
from quantlib.matmul.dispatch import explain
from quantlib.matmul.problem import Problem
from tests.support.data import varied
from tests.support.targets import GPUS, pretend


@dataclass(frozen=True, kw_only=True)
class Quantizer32(ql.Quantizer):
    block = (1, 32)


PAIR = Quantizer32(), Quantizer32()
RECIPE = ql.Recipe(forward=PAIR, dgrad=PAIR, wgrad=PAIR)


def rounded(x):
    """Each 32 values of a row, quantized as a row of their own."""
    return torch.cat([ql.RowQuantizer().quantize(part).dequantize(torch.float64) for part in x.split(32, 1)], 1)


def test_a_format_is_found_by_its_name():
    for fields in itertools.product([*BLOCKS, (1, 32)], FP8_DTYPES, (True, False)):
        assert format_named(ScalingFormat(*fields).name) == (*fields, False)
    assert format_named(ScalingFormat((1, 128), shared=True).name) == ((1, 128), torch.float8_e4m3fn, True, True)


@pytest.mark.parametrize("tokens", [10, 150])
def test_a_linear_runs_in_a_new_format(tokens):
    layer = ql.Linear(72, 40, bias=False, recipe=RECIPE)
    x, grad = varied(tokens, 72).requires_grad_(), varied(tokens, 40)
    y = layer(x)
    actual = y, *torch.autograd.grad(y, (x, layer.weight), grad)
    pairs = (x, layer.weight), (grad, layer.weight.t()), (grad.t(), x.t())
    for result, (a, b) in zip(actual, pairs, strict=True):
        torch.testing.assert_close(result, (rounded(a) @ rounded(b).t()).float(), rtol=1e-6, atol=0)


def test_what_has_no_kernel_or_file_form_for_it_refuses_it(tmp_path):
    problem = Problem(128, 128, 128, ((1, 32), (1, 32)), (torch.float8_e4m3fn,) * 2, torch.bfloat16)
    assert explain(problem, GPUS["sm_90"], None).backend is None
    with pretend(GPUS["sm_90"]), pytest.raises(ql.UnsupportedError, match="No kernel quantizes to 1x32"):
        Quantizer32().quantize(torch.ones(2, 2))
    with pytest.raises(ql.UnsupportedError, match="only with blockwise scales"):
        ql.GroupedLinear(1, 8, 8, recipe=RECIPE)(torch.ones(2, 8), torch.tensor([2]))
    with pytest.raises(ValueError, match=r"block \(1, 32\)"):
        ql.save_file({"x": Quantizer32().quantize(torch.ones(2, 2))}, tmp_path / "file")


def test_a_block_that_no_layout_holds_is_refused():
    with pytest.raises(ValueError, match="a divisor of 128"):
        type("Odd", (ql.Quantizer,), {"block": (1, 48)})()
