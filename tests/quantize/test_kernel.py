"""The Triton quantizer equals the reference byte for byte."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantlib as ql
from quantlib.formats import E5M2, HIGH_PRECISION_DTYPES
from quantlib.quantize.quantizer import quantize_orientations
from tests.support.data import (
    EACH_KIND,
    QUANTIZERS,
    ROWS,
    TILES,
    WHOLE,
    WHOLE_ROWS,
    assert_same_bytes,
    label,
    matrices,
    reference_quantize,
    varied,
)


def check_both_ways(x, quantizer):
    plain, transposed = quantizer.quantize_with_transpose(x)
    assert_same_bytes(plain, reference_quantize(x, quantizer))
    assert_same_bytes(transposed, reference_quantize(x.T, quantizer))


@pytest.mark.parametrize("dtype", HIGH_PRECISION_DTYPES, ids=label)
@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=label)
@pytest.mark.sweep
def test_every_format(kernel_device, quantizer, dtype):
    check_both_ways(varied(300, 656, dtype, kernel_device, spread=3), quantizer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@pytest.mark.parametrize("quantizer", QUANTIZERS[:4], ids=label)
def test_every_finite_16_bit_value(kernel_device, quantizer, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    check_both_ways(torch.where(values.isfinite(), values, 0).to(kernel_device), quantizer)


@pytest.mark.parametrize("quantizer", [QUANTIZERS[1], QUANTIZERS[3]], ids=label)
def test_fp32_scales_divide_exactly_next_to_every_tie(kernel_device, quantizer):
    rows = 2**16 if kernel_device.type == "cuda" else 2**9
    values = torch.arange(128, dtype=torch.uint8).view(quantizer.dtype).float()
    values = values[values.isfinite()]
    scale = (1 + torch.rand(rows, 1)) * torch.exp2(torch.randint(-126, 110, (rows, 1)))
    x = torch.zeros(rows, 128)
    x[:, 1 : len(values)] = (values[1:] + values[:-1]) / 2 * scale
    x.view(torch.int32)[:, 1 : len(values)] += torch.randint(-1, 2, (rows, len(values) - 1), dtype=torch.int32)
    x[:, :1] = values[-1] * scale
    x *= torch.randn_like(x).sign()
    assert_same_bytes(quantizer.quantize(x.to(kernel_device)), reference_quantize(x, quantizer))


@settings(max_examples=20)
@given(matrices(dtypes=[torch.bfloat16, torch.float32]), st.sampled_from(EACH_KIND))
def test_random_shapes_and_magnitudes(kernel_device, x, quantizer):
    check_both_ways(x.to(kernel_device), quantizer)


@pytest.mark.ragged
@pytest.mark.parametrize("quantizer", EACH_KIND, ids=label)
@pytest.mark.parametrize("shape", [(0, 712), (7, 0), (1, 1), (1, 712), (7, 520), (5743, 136), (129, 128)], ids=str)
@pytest.mark.sweep
def test_ragged_shapes(kernel_device, shape, quantizer):
    check_both_ways(varied(*shape, torch.bfloat16, kernel_device), quantizer)


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=label)
@pytest.mark.parametrize("quantizer", EACH_KIND, ids=label)
@pytest.mark.parametrize("shape", [(1, 1), (1, 16), (16, 1), (1, 8), (5, 1)], ids=str)
def test_sizes_that_a_compiler_could_fold_leave_the_padding_zero(kernel_device, shape, quantizer, dtype):
    x = varied(*shape, dtype, kernel_device)
    check_both_ways(x, quantizer)
    assert_same_bytes(quantizer.quantize(x), reference_quantize(x, quantizer))
    assert_same_bytes(*quantize_orientations(x, None, quantizer), reference_quantize(x.T, quantizer))


LAYOUTS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[3:150, 16:216],
    "stepped": lambda x: x[::2, ::3],
    "misaligned": lambda x: x.flatten()[1 : 1 + 144 * 256].view(144, 256),
    "lazily negated": lambda x: torch.complex(x.float(), x.float()).conj().imag,
    "broadcast rows": lambda x: x[:1].expand(130, -1),
    "broadcast scalar": lambda x: x[0, 0].expand(130, 140),
}


@pytest.mark.ragged
@pytest.mark.parametrize("quantizer", EACH_KIND, ids=label)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep
def test_any_strides(kernel_device, layout, quantizer):
    check_both_ways(LAYOUTS[layout](varied(160, 400, torch.bfloat16, kernel_device)), quantizer)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("layout", ["plain", "column-major", "a slice", "misaligned"])
def test_a_large_matrix_on_cuda_has_the_bytes_of_its_parts(layout):
    """On Hopper it takes another kernel than they do."""
    rows, columns = 128 * 1700, 784
    x = torch.randn(rows * (columns + 16) + 1, device="cuda", dtype=torch.bfloat16)
    x = x[1:] if layout == "misaligned" else x[:-1]
    x = x.view(rows, -1)[:, :columns] if layout == "a slice" else x[: rows * columns].view(rows, columns)
    pair = ql.SubchannelQuantizer(), ql.BlockQuantizer()
    whole = (
        quantize_orientations(x.T, *pair[::-1])[::-1] if layout == "column-major" else quantize_orientations(x, *pair)
    )
    parts = [quantize_orientations(part, *pair) for part in x.chunk(10)]
    for axis, actual in enumerate(whole):
        for field in ("data", "scale"):
            expected = torch.cat([getattr(part[axis], field).float() for part in parts], axis)
            assert torch.equal(getattr(actual, field).float(), expected)


@pytest.mark.ragged
def test_a_remembered_launch_is_not_reused_for_a_misaligned_tensor(kernel_device):
    storage = varied(1, 144 * 256 + 8, torch.bfloat16, kernel_device).flatten()
    for offset in (0, 8, 1, 0, 1):
        check_both_ways(storage[offset : offset + 144 * 256].view(144, 256), ROWS)


@pytest.mark.ragged
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(
    "pair",
    [
        *((ROWS, None), (None, ROWS), (ROWS, TILES), (TILES, ql.SubchannelQuantizer(dtype=E5M2, pow2=False))),
        *((WHOLE, None), (None, WHOLE_ROWS), (WHOLE_ROWS, ql.TensorQuantizer(dtype=E5M2)), (WHOLE, ROWS)),
    ],
    ids=lambda pair: ", ".join(map(label, pair)),
)
def test_each_orientation_has_its_own_quantizer(kernel_device, pair, column_major):
    x = varied(144, 272, torch.bfloat16, kernel_device)
    x = x.T if column_major else x
    wanted = [reference_quantize(t, quantizer) for t, quantizer in zip((x, x.T), pair, strict=True) if quantizer]
    for actual, want in zip(quantize_orientations(x, *pair), wanted, strict=True):
        assert_same_bytes(actual, want)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**17 + 131, 2**14), (2**17 + 256, 2**14), (2**24 + 131, 128)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    x, rows = torch.zeros(shape, dtype=torch.bfloat16, device="cuda"), shape[0] % 2**17
    x[-rows:] = tail = varied(rows, shape[1], torch.bfloat16, "cuda")
    plain, transposed = ROWS.quantize_with_transpose(x)
    assert_same_bytes(
        ql.QuantizedTensor.from_parts(plain.data[-rows:], plain.scale[-rows:], (1, 128)), reference_quantize(tail, ROWS)
    )
    last = ql.QuantizedTensor.from_parts(transposed.data[:, -rows:], transposed.scale[:, -2:], (1, 128))
    assert_same_bytes(last, reference_quantize(tail.T, ROWS))
    del x, plain, transposed
    torch.cuda.empty_cache()
