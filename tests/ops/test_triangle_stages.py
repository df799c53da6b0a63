"""The "triton" backend's stages, as other backends and the in-place path use them."""

import pytest
import torch

from quantlib.formats import round_up
from quantlib.ops.triangle import op
from quantlib.ops.triangle.layout import Folded, Input, SavedO, TrianglePlan
from quantlib.ops.triangle.triton import launch as backend


@pytest.mark.parametrize(("dim", "hidden"), [(5, 11), (11, 8)])
def test_backward_takes_another_backends_padding(untuned_device, dim, hidden):
    plan = TrianglePlan(1, 16, dim, hidden, torch.float32, True, 1e-5, torch.float32, False)
    target, widths, columns = op.target_of(untuned_device), [hidden] * 4 + [dim] * 2, max(dim, hidden)

    def padded(tensor):
        parts = [torch.cat([part, part.new_zeros(-len(part) % 8, *part.shape[1:])]) for part in tensor.split(widths)]
        return torch.nn.functional.pad(torch.cat(parts), (0, 5 * (tensor.ndim - 1)))

    def backward(folded, *stage):
        sums = Folded(*(tensor.new_zeros(1, *tensor.shape) for tensor in folded))
        o_grad, share = backend.finish_backward(x.values, x, o, folded, sums, plan, target, *stage)
        for half in range(2):
            share = backend.project_backward(half, o_grad, x, share, folded, sums, plan, target, *stage)
        return [o_grad, share], [tensor[0] for tensor in sums]

    def gate_grads(layer, grad, x, o, _, plan, target):
        return backend._gate_grads(layer, grad, x, o, folded, plan, target)

    with untuned_device:
        folded = Folded(torch.randn(sum(widths), columns) / 4, torch.randn(sum(widths)))
        x = Input(torch.randn(plan.shape), torch.rand(plan.grid), torch.rand(plan.grid))
        o = SavedO(torch.randn(hidden, *plan.grid), torch.rand(2, *plan.grid))
    grads, sums = backward(folded)
    actual = backward(Folded(*map(padded, folded)), backend.Stage(gate_grads, lambda width: round_up(width, 8)))
    torch.testing.assert_close(actual, (grads, list(map(padded, sums))), rtol=1e-4, atol=1e-3)
