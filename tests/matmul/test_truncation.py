"""The error bound of Hopper's tensor cores, against the bit-level model and against the GPU."""

import pytest
import torch

import quantlib as ql
from quantlib.formats import E4M3, FP8_DTYPES, MX, SUBCHANNEL
from quantlib.matmul.problem import SCALING_PAIRS
from tests.support.data import KINDS, exact_product, label, varied
from tests.support.targets import skip_if_refused
from tests.support.tensor_core import emulate_product, truncation_bound


def operand(values, device="cpu"):
    data = torch.tensor([values], device=device).to(E4M3)
    return ql.QuantizedTensor.from_parts(data, torch.ones(1, 1, device=device), SUBCHANNEL)


def one_large_term(device="cpu"):
    """2^16, and 127 terms just under its last surviving bit, which is 8."""
    return operand([256.0] + [2.25] * 127, device), operand([256.0] + [3.5] * 127, device)


def one_subnormal(device="cpu"):
    """The first term is 0.5, and is aligned as 4 would be."""
    return operand([2.0**-9] + [1.125 * 2**-6] * 31, device), operand([256.0] + [1.75 * 2**-6] * 31, device)


def share_of_bound(product, a, b):
    error = (product.double() - exact_product(a, b)[0]).abs()
    return float((error / truncation_bound(a, b).clamp(min=1e-300)).max())


@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=label)
@pytest.mark.parametrize("pair", [pair for pair in SCALING_PAIRS if MX not in pair], ids=str)
def test_the_model_stays_within_the_bound(pair, dtype):
    for k in (2, 33, 124, 300):
        a, b = (KINDS[block](dtype=dtype).quantize(varied(24, k, spread=8)) for block in pair)
        assert share_of_bound(emulate_product(a, b), a, b) <= 1


@pytest.mark.parametrize(("case", "kept"), [(one_large_term, 2.0**16), (one_subnormal, 0.5)])
def test_the_model_nearly_reaches_the_bound(case, kept):
    a, b = case()
    product = emulate_product(a, b)
    assert product.item() == kept
    assert 0.93 < share_of_bound(product, a, b) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "cublaslt", "triton"])
@pytest.mark.parametrize("case", [one_large_term, one_subnormal])
def test_the_worst_inputs_stay_within_the_bound(case, backend):
    a, b = case("cuda")
    skip_if_refused(a, b, backend)
    assert share_of_bound(ql.gemm(a, b, out_dtype=torch.float32, backend=backend), a, b) <= 1
