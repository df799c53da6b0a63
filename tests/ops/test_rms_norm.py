"""RMSNorm's ops against float64 autograd, and its quantizer against the reference's bytes."""

import pytest
import torch

import quantlib as ql
from quantlib.ops.rms_norm import reference
from quantlib.ops.rms_norm.op import (
    WIDEST,
    rms_norm,
    rms_norm_backward,
    rms_norm_columnwise,
    rms_norm_operand,
    rms_normed,
)
from tests.support.data import ROWS, TILES, assert_same_bytes, assert_within, label, reference_quantize, varied

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def exact(x, weight, eps, offset):
    return x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * (weight + offset)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "dtype", "other", "offset"),
    [
        ((1, 1), FP32, FP32, 0.0),
        ((131, 200), BF16, BF16, 0.0),
        ((37, 2560), BF16, FP32, 1.0),
        ((37, 2560), FP32, BF16, 0.0),
        ((3, WIDEST), FP16, FP16, 1.0),
    ],
    ids=label,
)
def test_the_norm_and_its_gradients(loss_device, shape, dtype, other, offset):
    x, weight = varied(*shape, dtype, loss_device, 1), varied(1, shape[1], other, loss_device, 1)[0]
    residual, grad = (torch.randn(shape, device=loss_device).to(other) for _ in range(2))
    wide = [tensor.double().requires_grad_() for tensor in (x, weight)]
    expected = exact(*wide, 0.01, offset)
    x_grad, weight_grad = torch.autograd.grad(expected, wide, grad.double())

    rstd, out = rms_norm(x, weight, residual, 0.01, offset)
    assert out.dtype == torch.promote_types(dtype, other)
    assert_within(out, expected + residual, 1e-6 * expected.abs().max())
    also_rstd, normed = rms_normed(x, weight, 0.01, offset, other)
    assert normed.dtype == other
    assert_within(normed, expected, 1e-6 * expected.abs().max())
    for found in (rstd, also_rstd, *rms_norm(x, None, None, 0.01, offset)):
        assert_within(found, exact_rstd := (wide[0].square().mean(1, keepdim=True) + 0.01).rsqrt(), 5e-7 * exact_rstd)
    both = rms_norm_backward(grad, x, rstd, weight, residual, offset, True)
    (alone,) = rms_norm_backward(grad, x, rstd, weight, None, offset, False)
    assert (both[0].dtype, both[1].dtype) == (dtype, other)
    slack = 1e-5 * (rstd * grad.abs() * (weight.abs() + 1)).amax(1, keepdim=True)
    assert_within(both[0], x_grad + residual, slack)
    assert_within(alone, x_grad, slack)
    assert_within(both[1][0], weight_grad, 1e-5 * weight_grad.abs().max())


@pytest.mark.gpu
def test_each_program_sums_many_rows_to_the_same_bits():
    x, grad = torch.randn(2, 9001, 2048, device="cuda", dtype=BF16)
    weight, (rstd,) = torch.randn(2048, device="cuda"), rms_norm(x, None, None, 1e-6, 0.0)
    first, second = (rms_norm_backward(grad, x, rstd, weight, None, 0.0, True) for _ in range(2))
    x_grad, weight_grad = reference.gradients(grad, x, rstd, weight, 0.0)
    assert_within(first[0], x_grad, 1e-5)
    assert_within(first[1][0], weight_grad, 1e-3)
    assert all(map(torch.equal, first, second))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "source", "dtype", "quantizer"),
    [
        ((131, 400), BF16, BF16, ROWS),
        ((1, 201), FP32, BF16, TILES),
        ((200, 136), FP16, FP16, ql.SubchannelQuantizer(pow2=False)),
        ((131, 256), FP32, FP32, ROWS),
        ((3, 40), FP32, BF16, ROWS),
        ((2, 4100), BF16, BF16, ROWS),
    ],
    ids=label,
)
@pytest.mark.parametrize("unquantized", [False, True])
def test_it_writes_the_bytes_of_the_quantized_norm(kernel_device, shape, source, dtype, quantizer, unquantized):
    x, weight = varied(*shape, source, kernel_device, 2), torch.randn(shape[1], device=kernel_device).to(source)
    rstd, operand, own = rms_norm_operand(x, weight, 1e-6, 1.0, dtype, quantizer, unquantized)
    normed = reference.normalized(x, rstd, weight, 1.0).to(dtype)
    torch.testing.assert_close(rstd, reference.inverse_rms(x, 1e-6), rtol=1e-6, atol=0)
    assert_same_bytes(operand, reference_quantize(normed, quantizer))
    assert torch.equal(own, normed) if unquantized else own is None
    assert_same_bytes(
        rms_norm_columnwise(x, rstd, weight, 1.0, dtype, quantizer), reference_quantize(normed.t(), quantizer)
    )


def test_a_nan_stays_in_its_row_and_a_zero_row_stays_zero(loss_device):
    x, weight = varied(5, 200, BF16, loss_device), torch.ones(200, device=loss_device)
    x[1, 7], x[3] = torch.nan, 0
    values = rms_norm_operand(x, weight, 1e-6, 0.0, BF16, ROWS, False)[1].dequantize()
    assert values.isnan().all(1).tolist() == values.isnan().any(1).tolist() == [False, True, False, False, False]
    assert not values[3].any()
