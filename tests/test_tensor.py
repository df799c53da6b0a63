import pytest
import torch

import quantlib as ql
from quantlib.formats import E4M3
from tests.support.data import ROWS, TILES, WHOLE, WHOLE_ROWS, assert_same_bytes, label, varied

from_parts = ql.QuantizedTensor.from_parts
DATA = torch.ones(130, 200).to(E4M3)


@pytest.mark.parametrize(
    ("quantizer", "scale_shape"),
    [(ROWS, (130, 6)), (TILES, (2, 6)), (WHOLE_ROWS, (130, 1)), (WHOLE, (1, 1))],
    ids=label,
)
def test_data_and_scale_are_logically_shaped_views(quantizer, scale_shape):
    q = quantizer.quantize(varied(130, 712))
    assert (q.data.shape, q.data.dtype, q.scale.shape, q.scale.dtype) == ((130, 712), E4M3, scale_shape, torch.float32)
    assert (q.data.data_ptr(), q.scale.data_ptr()) == (q._data.data_ptr(), q._scale.data_ptr())
    assert_same_bytes(from_parts(q.data.T.contiguous().T, q.scale.contiguous(), list(q.block)), q)
    assert_same_bytes(from_parts(q.data, q.scale, quantizer.block), q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=label)
def test_dequantize_multiplies_each_block_by_its_scale(dtype):
    scale = torch.tensor([[1.5, 0.003], [2.0, 5.0]])
    expected = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :200].to(dtype)
    assert torch.equal(from_parts(DATA, scale, (128, 128)).dequantize(dtype), expected)


def test_from_parts_copies():
    data, scale = torch.ones(128, 512).to(E4M3), torch.ones(1, 4)
    q = from_parts(data, scale, (128, 128))
    data.zero_()
    scale.zero_()
    assert bool((q.dequantize() == 1).all())


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ((DATA.float(), torch.ones(130, 2), (1, 128)), TypeError, "data is torch.float32"),
        ((DATA, torch.ones(130, 2, dtype=torch.uint8), (1, 128)), TypeError, "scale is torch.uint8"),
        ((DATA, torch.ones(130, 4), (1, 64)), ql.UnsupportedError, r"block \(1, 64\)"),
        ((DATA, torch.ones(2, 2), 128), ql.UnsupportedError, "block 128"),
        ((DATA, torch.ones(2, 130), (1, 128)), ValueError, r"shape \(2, 130\).*need \(130, 2\)"),
        ((DATA, torch.ones(130, 2, device="meta"), (1, 128)), ValueError, "on cpu and scale on meta"),
    ],
)
def test_from_parts_refuses(parts, error, message):
    with pytest.raises(error, match=message):
        from_parts(*parts)


def test_dequantize_refuses_a_dtype_that_would_lose_the_scale():
    with pytest.raises(TypeError, match=r"torch\.int8 cannot hold"):
        ROWS.quantize(torch.ones(2)).dequantize(torch.int8)
