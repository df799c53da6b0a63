"""The kernel that lays out adapters' factors."""

import pytest
import torch

from quantlib.ops.lora.op import stack_factors


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("heights", "width", "multiple"), [((5,), 300, 1), ((70, 1), 4, 16), ((3, 16, 2), 1, 16)], ids=str
)
def test_matrices_of_any_strides_and_dtypes_are_scaled_stacked_and_padded(loss_device, heights, width, multiple):
    layouts = [
        lambda rows: torch.randn(rows, width + 3, device=loss_device).bfloat16()[:, 3:],
        lambda rows: torch.randn(width, rows, device=loss_device).t(),
        lambda rows: torch.randn(rows, width, device=loss_device).half(),
    ]
    parts, scales = [make(rows) for make, rows in zip(layouts, heights, strict=False)], [0.3, 1, 2.0][: len(heights)]
    result = stack_factors(parts, torch.bfloat16, scales, multiple)
    expected = torch.cat([part.float() * scale for part, scale in zip(parts, scales, strict=True)]).bfloat16()
    assert result.shape == (sum(heights), width + -width % multiple)
    assert torch.equal(result[:, :width], expected)
    assert not result[:, width:].any()
