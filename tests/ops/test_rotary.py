"""The head norms and the rotary embedding against float64 autograd, written as transformers writes them."""

import pytest
import torch

from quantlib.ops.rotary import reference
from quantlib.ops.rotary.op import rotary, rotary_backward
from tests.support.data import assert_all_equal, assert_within, label, varied


def exact(x, cos, sin, weight, width, offset):
    x = x.view(-1, len(cos), x.shape[1] // width, width)
    if weight is not None:
        x = x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * (weight + offset)
    turned, rest, half = x[..., : cos.shape[1]], x[..., cos.shape[1] :], cos.shape[1] // 2
    turned = turned * cos[:, None] + torch.cat([-turned[..., half:], turned[..., :half]], -1) * sin[:, None]
    return torch.cat([turned, rest], -1).flatten(2).flatten(0, 1)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("heads", "width", "rotated", "offset", "dtype"),
    [
        ((16, 8), 128, 128, 0.0, torch.bfloat16),
        ((9, 3), 128, 128, None, torch.bfloat16),
        ((3, 1), 96, 72, None, torch.float16),
        ((5, 2), 256, 256, 1.0, torch.float32),
        ((2, 2), 10, 6, 0.0, torch.float32),
    ],
    ids=label,
)
@pytest.mark.parametrize("positions", [3, 6])
def test_the_results_and_the_gradients(loss_device, heads, width, rotated, offset, dtype, positions):
    widths = [count * width for count in (*heads, heads[1])]
    q, k, v = varied(6, sum(widths), dtype, loss_device, 1).split(widths, 1)
    cos, sin = torch.randn(2, positions, rotated, device=loss_device)
    weights = [None if offset is None else torch.randn(width, device=loss_device) for _ in range(2)]
    grads, settings = [torch.randn_like(part) for part in (q, k, v)], (width, 0.01, offset or 0.0)
    wide = [None if tensor is None else tensor.double().requires_grad_() for tensor in (q, k, *weights)]
    expected = [exact(wide[index], cos, sin, wide[2 + index], width, offset) for index in range(2)]
    torch.autograd.backward(expected, [grad.double() for grad in grads[:2]])

    results = rotary(q, k, v, cos, sin, *weights, *settings)
    for result, wanted in zip(results, [*expected, v], strict=True):
        assert (result.dtype, result.is_contiguous()) == (dtype, True)
        assert_within(result, wanted.detach(), 1e-4)
    without_values = rotary(q, k, None, cos, sin, *weights, *settings)
    assert_all_equal(without_values, results[:2])
    saved = (None, None) if offset is None else (q, k)
    grad, *of_weights = rotary_backward(*grads, *saved, cos, sin, *weights, *settings)
    assert_within(grad, torch.cat([wide[0].grad, wide[1].grad, grads[2]], 1), 1e-4)
    assert len(of_weights) == (offset is not None)
    if of_weights:
        assert_within(of_weights[0][0], torch.cat([wide[2].grad, wide[3].grad]), 1e-3)


@pytest.mark.gpu
def test_each_program_sums_many_tokens_to_the_same_bits():
    parts, grads = torch.randn(2, 3, 5000, 512, device="cuda", dtype=torch.bfloat16)
    tables, weights = torch.randn(2, 2500, 128, device="cuda"), torch.randn(2, 128, device="cuda")
    first, second = (rotary_backward(*grads, *parts[:2], *tables, *weights, 128, 1e-6, 0.0) for _ in range(2))
    expected = reference.backward(grads.float(), parts[:2], *tables, weights, 128, 1e-6, 0.0)
    assert_within(first[0], expected[0], 1e-4)
    assert_within(first[1], expected[1], 1e-2)
    assert all(map(torch.equal, first, second))
