"""Inputs on which a misplaced scale shows, and the comparisons that go with them."""

import torch
from hypothesis import strategies as st

import quantlib as ql
from quantlib.formats import E4M3, FP8_DTYPES, HIGH_PRECISION_DTYPES, ceil_div, format_named, resolve_block
from quantlib.quantize import reference

KINDS = {kind.block: kind for kind in (ql.SubchannelQuantizer, ql.BlockQuantizer, ql.RowQuantizer, ql.TensorQuantizer)}
EACH_KIND = ROWS, TILES, WHOLE_ROWS, WHOLE = tuple(kind() for kind in KINDS.values())
SHARED, MXFP8 = ql.SharedScaleQuantizer(), ql.MXQuantizer()
QUANTIZERS = [kind(dtype=dtype, pow2=pow2) for kind in KINDS.values() for dtype in FP8_DTYPES for pow2 in (True, False)]
KINDS[MXFP8.block] = ql.MXQuantizer

# A tolerance, against the sum of the terms' magnitudes. Hopper's worst case is larger: see tensor_core.py.
ACCUMULATION_ERROR = 2.0**-10


def label(value):
    """A readable test id."""
    return value._scheme if isinstance(value, ql.Quantizer) else str(value).replace("torch.", "")


def varied(rows, columns, dtype=torch.float32, device="cpu", spread=4):
    """Gaussian values in which every row, every column and every tile has a magnitude of its own."""

    def magnitudes(*shape):
        return torch.exp2((torch.rand(shape) * 2 - 1) * spread)

    tiles = magnitudes(ceil_div(rows, 128), ceil_div(columns, 128))
    tiles = tiles.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return (torch.randn(rows, columns) * magnitudes(rows, 1) * magnitudes(1, columns) * tiles).to(device, dtype)


def with_outliers(rows, columns, dtype=torch.float32, device="cpu"):
    """`varied` values with a zero column, and in every third tile one value that keeps it from sharing a scale."""
    x = varied(rows, columns, spread=2)
    corners = x[5::128, 7::128]
    corners *= torch.where(torch.arange(corners.numel()).view(corners.shape) % 3 == 1, 2.0**20, 1)
    x[:, 3:4] = 0
    return x.to(device, dtype)


def small_integers(rows, columns, block, dtype=E4M3, device="cpu"):
    """An operand whose products are exact in float32: values in [-2, 2] and a scale of 1 to 8 for each block."""
    data = torch.randint(-2, 3, (rows, columns)).to(dtype)
    height, width = resolve_block(block, rows, columns)
    scale = torch.exp2(torch.randint(0, 4, (ceil_div(rows, height), ceil_div(columns, width))).float())
    return ql.QuantizedTensor.from_parts(data.to(device), scale.to(device), block)


@st.composite
def matrices(draw, dtypes=HIGH_PRECISION_DTYPES):
    """Ragged matrices over most of their format's range, with some zeros."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from(dtypes))
    x = varied(draw(st.integers(1, 200)), draw(st.integers(1, 300)), spread=2)
    x *= 2.0 ** draw(st.integers(-20, 5) if dtype == torch.float16 else st.integers(-135, 115))
    return (x * (torch.rand_like(x) < draw(st.sampled_from([0.01, 1.0])))).to(dtype)


def reference_quantize(x, quantizer):
    return reference.quantize(x.cpu(), format_named(quantizer._scheme))


def assert_same_bytes(actual, expected):
    """Equal QuantizedTensors, padding included. Only for finite blocks."""
    assert (tuple(actual.shape), actual.block, actual.dtype) == (tuple(expected.shape), expected.block, expected.dtype)
    torch.testing.assert_close(actual._scale.cpu(), expected._scale.cpu(), rtol=0, atol=0)
    assert torch.equal(actual._data.view(torch.uint8).cpu(), expected._data.view(torch.uint8).cpu())


def exact_product(a, b):
    """`a @ b.T` in float64, and the error that summation may add to each element."""
    left, right = a.dequantize(torch.float64), b.dequantize(torch.float64)
    return left @ right.t(), ACCUMULATION_ERROR * (left.abs() @ right.abs().t())


def assert_within(actual, expected, slack):
    """Each element is within `slack` of `expected`, plus one rounding to its own format."""
    info = torch.finfo(actual.dtype)
    assert actual.shape == expected.shape
    excess = (actual.double() - expected).abs() - (slack + info.eps * (expected.abs() + info.tiny))
    assert bool((excess <= 0).all()), f"{int((~(excess <= 0)).sum())} elements are off, by up to {excess.max():.3g}"


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_all_equal(actual, expected):
    """Two sequences of tensors or Nones are equal bit for bit."""
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)
