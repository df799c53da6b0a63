"""Several weights as one operand, and the packed form in which activations are saved."""

import pytest
import torch

import quantlib as ql
from quantlib.quantize.packed import pack, unpack
from quantlib.quantize.stacked import can_stack, quantize_stacked
from quantlib.target import Target
from tests.support.data import ROWS, TILES, assert_same_bytes, label, reference_quantize, varied
from tests.support.targets import pretend


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("heights", "dtype", "quantizer"),
    [((256, 128, 128), torch.bfloat16, TILES), ((128, 256), torch.float32, ql.BlockQuantizer(pow2=False))],
    ids=label,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_weights_have_the_bytes_of_their_concatenation(kernel_device, heights, dtype, quantizer, transposed):
    weights = [varied(height, 144, dtype, kernel_device) for height in heights]
    assert can_stack(weights)
    expected = reference_quantize(torch.cat(weights).t() if transposed else torch.cat(weights), quantizer)
    assert_same_bytes(quantize_stacked(weights, quantizer, transposed), expected)


def test_weights_that_would_share_a_tile_or_need_another_kernel_are_not_stacked():
    whole = torch.empty(128, 144)
    others = torch.empty(120, 144), torch.empty(144, 128).t(), whole.half()
    assert not any(can_stack([whole, other]) for other in others)
    assert not can_stack([torch.empty(128, 136)] * 2)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "dtype"), [((37, 712), torch.bfloat16), ((1, 1), torch.float32), ((9, 512), torch.float16)], ids=label
)
def test_a_packed_matrix_has_the_values_of_the_quantized_one(kernel_device, shape, dtype):
    x = varied(*shape, dtype, kernel_device, 2)
    packed = pack(x)
    with pretend(Target("cpu")):
        expected = pack(x.cpu())
        assert torch.equal(unpack(expected, shape[1], dtype), reference_quantize(x, ROWS).dequantize(dtype))
    assert torch.equal(packed.cpu(), expected)
    assert torch.equal(unpack(packed, shape[1], dtype).cpu(), reference_quantize(x, ROWS).dequantize(dtype))


def test_the_largest_value_stays_finite_and_a_nan_stays(loss_device):
    x = torch.tensor([[65504.0, -65504.0], [torch.nan, 1.0]], dtype=torch.float16, device=loss_device)
    found = unpack(pack(x), 2, x.dtype)
    assert torch.equal(found[0], x[0])
    assert found[1].isnan().all()
