"""MXFP8's rules and layout, and other blockwise scales in that layout."""

import math

import pytest
import torch
from hypothesis import given, settings

import quantlib as ql
from quantlib.formats import E4M3, E5M2, HIGH_PRECISION_DTYPES, MX
from quantlib.mx import E8M0, from_e8m0
from quantlib.quantize.quantizer import in_mx_layout, quantize_orientations
from tests.support.data import (
    MXFP8,
    ROWS,
    SHARED,
    TILES,
    assert_same_bytes,
    label,
    matrices,
    reference_quantize,
    varied,
    with_outliers,
)
from tests.support.scaled_mm import decode_scales


def by_blocks(rows, columns, dtype=torch.float32, device="cpu"):
    """Values in which each 32 of a row and each 32 of a column have a scale of their own."""
    return (varied(rows, columns, spread=2) * torch.exp2(torch.randint(-3, 3, (rows, columns)))).to(device, dtype)


def check_both_ways(x, quantizer=MXFP8):
    for actual, matrix in zip(quantizer.quantize_with_transpose(x), (x, x.T), strict=True):
        assert_same_bytes(actual, reference_quantize(matrix, quantizer))


@given(matrices())
def test_each_block_is_quantized_as_a_row_of_its_own(x):
    q, parts = MXFP8.quantize(x), [ql.RowQuantizer().quantize(part) for part in x.split(32, 1)]
    assert torch.equal(q.data.view(torch.uint8), torch.cat([part.data.view(torch.uint8) for part in parts], 1))
    assert torch.equal(q.dequantize(), torch.cat([part.dequantize() for part in parts], 1))
    assert (q.block, q.scale.shape, q.scale.dtype) == (MX, (len(x), len(parts)), torch.float32)


def test_the_scales_lie_in_the_published_order():
    q = MXFP8.quantize(by_blocks(300, 270))
    padded = decode_scales(q._scale, 384, 12)
    assert torch.equal(padded[:300, :9].view(E8M0).float(), q.scale)
    assert padded.count_nonzero() == 300 * 9


def test_every_byte_has_pytorchs_value():
    exponents = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(from_e8m0(exponents), exponents.view(E8M0).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(384, 512), (200, 96)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=label)
def test_the_bytes_are_torchaos(loss_device, shape, dtype):
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = by_blocks(*shape, dtype, loss_device)
    x[3], x[:, 32:64] = 0, 0
    for q, matrix in zip(MXFP8.quantize_with_transpose(x), (x, x.T), strict=True):
        if matrix.shape[1] % 32 == 0:
            scale, data = formats.to_mx(matrix.contiguous(), E4M3, 32, formats.ScaleCalculationMode.RCEIL)
            assert torch.equal(q.data.view(torch.uint8), data.view(torch.uint8))
            assert torch.equal(q._scale.flatten(), formats.to_blocked(scale.view(torch.uint8)).flatten())


@pytest.mark.parametrize("dtype", HIGH_PRECISION_DTYPES, ids=label)
@pytest.mark.parametrize("quantizer", [MXFP8, ql.MXQuantizer(dtype=E5M2)], ids=label)
def test_the_kernel_equals_the_reference(kernel_device, quantizer, dtype):
    check_both_ways(by_blocks(200, 272, dtype, kernel_device), quantizer)


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(0, 40), (7, 0), (1, 1), (1, 712), (33, 31), (129, 136)], ids=str)
def test_ragged_shapes(kernel_device, shape):
    x = by_blocks(*shape, torch.bfloat16, kernel_device)
    check_both_ways(x)
    assert_same_bytes(MXFP8.quantize(x.T), reference_quantize(x.T, MXFP8))


@settings(max_examples=8)
@given(matrices(dtypes=[torch.bfloat16, torch.float32]))
def test_random_shapes_and_magnitudes(kernel_device, x):
    check_both_ways(x.to(kernel_device))


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_value_that_is_not_finite_makes_its_own_blocks_nan(loss_device, value):
    x = torch.ones(70, 70, device=loss_device)
    x[40, 5], x[:32, 64:] = value, 0
    for q, matrix, (row, block) in zip(MXFP8.quantize_with_transpose(x), (x, x.T), ((40, 0), (5, 1)), strict=True):
        expected = matrix.clone()
        expected[row, 32 * block : 32 * block + 32] = math.nan
        torch.testing.assert_close(q.dequantize(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ragged
@pytest.mark.parametrize("pair", [(ROWS, SHARED), (TILES, TILES), (ROWS, ROWS)], ids=["shared", "tiles", "rows"])
def test_other_scales_keep_their_values_in_its_layout(blackwell_device, pair):
    x = with_outliers(130, 300, torch.bfloat16, blackwell_device)
    written = quantize_orientations(x, *in_mx_layout(pair))
    for q, matrix, quantizer, own in zip(written, (x, x.T), in_mx_layout(pair), pair, strict=True):
        assert_same_bytes(q, reference_quantize(matrix, quantizer))
        assert (q.block, q._scale.dtype) == (MX, torch.uint8)
        assert torch.equal(q.dequantize().cpu(), reference_quantize(matrix, own).dequantize())


def test_scales_that_are_not_powers_of_two_keep_their_own_layout():
    for pair in (ROWS, ql.BlockQuantizer(pow2=False)), (ql.RowQuantizer(),) * 2, (torch.bfloat16,) * 2, (None, None):
        assert in_mx_layout(pair) == pair


def test_from_parts_takes_e8m0_and_floats():
    q = MXFP8.quantize(by_blocks(130, 70).view(2, 65, 70))
    for scale in (q.scale, q.scale.to(E8M0), q.scale.bfloat16()):
        assert_same_bytes(ql.QuantizedTensor.from_parts(q.data, scale, (1, 32)), q)
    with pytest.raises(ValueError, match="not a power of two"):
        ql.QuantizedTensor.from_parts(q.data, q.scale * 1.5, (1, 32))
    with pytest.raises(ValueError, match=r"need \(130, 3\)"):
        ql.QuantizedTensor.from_parts(q.data, q.scale[:, :2].to(E8M0), (1, 32))


def test_a_row_of_32_may_still_have_any_scale():
    data, scale = torch.ones(4, 32).to(E4M3), torch.full((4, 1), 3.0)
    assert ql.QuantizedTensor.from_parts(data, scale, (1, 32)).dequantize().eq(3).all()
    assert ql.QuantizedTensor.from_parts(data, (scale - 1).to(E8M0), (1, 32))._block == MX


def test_only_powers_of_two():
    for make in (ql.MXQuantizer, ql.MXScaling):
        with pytest.raises(ValueError, match="E8M0 scales are powers of two"):
            make(pow2=False)
