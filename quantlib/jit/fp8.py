"""Jit helpers that turn a 128x128 tile in registers into FP8 data and scales, in `QuantizedTensor`'s layout."""

import triton
import triton.language as tl

from quantlib import formats

ROW_MULTIPLE = tl.constexpr(formats.ROW_MULTIPLE)
TILE_SCALE_MULTIPLE = tl.constexpr(formats.TILE_SCALE_MULTIPLE)
_SHARED_SPAN = tl.constexpr(formats.SHARED_SPAN)


@triton.jit
def round_up(size: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return tl.cdiv(size, MULTIPLE) * MULTIPLE


@triton.jit
def pick(tile: tl.tensor, ends: tl.tuple, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """The value for the one of three stacked matrices that holds `tile`. The first two have these `ends`."""
    return tl.where(tile >= ends[1], third, tl.where(tile >= ends[0], second, first))


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def amax_bits(x: tl.tensor, AXIS: tl.constexpr = 1) -> tl.tensor:
    """The float32 bits of each row's largest magnitude. As integers, NaN sorts last; `tl.max` on floats drops it."""
    if x.dtype == tl.float32:
        bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS)
    else:
        # `tl.max` would widen every element first, which doubles the registers.
        narrow = tl.reduce(x.to(tl.int16, bitcast=True) & 0x7FFF, AXIS, _larger)
        bits = narrow.to(x.dtype, bitcast=True).to(tl.float32).to(tl.int32, bitcast=True)
    return bits


@triton.jit
def block_scale(amax: tl.tensor, FP8: tl.constexpr, POW2: tl.constexpr) -> tl.tensor:
    """The multiplier for blocks whose largest magnitudes have the bits `amax`."""
    MAX_EXPONENT: tl.constexpr = 8 if tl.float8e4nv == FP8 else 15
    if POW2:
        # Adding 0x1FFFFF carries into the exponent exactly when the mantissa exceeds 1.75.
        bits = (((amax + 0x1FFFFF) >> 23) - MAX_EXPONENT) << 23
    else:
        bits = tl.div_rn(_from_bits(amax), 1.75 * (1 << MAX_EXPONENT)).to(tl.int32, bitcast=True)
    bits = tl.maximum(bits, 0x00800000)  # at least 2^-126
    bits = tl.where(amax == 0, 0x3F800000, bits)  # 1 for a zero block
    return _from_bits(tl.where(amax >= 0x7F800000, 0x7FC00000, bits))  # NaN for a block with inf or NaN


@triton.jit
def row_scales(x: tl.tensor, row: tl.tensor, FP8: tl.constexpr, POW2: tl.constexpr, SHARING: tl.constexpr) -> tl.tensor:
    """The multiplier for each `row` of a tile, where `SHARING` is "none" or "close"."""
    amax = amax_bits(x)
    if SHARING == "close":
        top = block_scale(tl.max(amax, 0), FP8, True).to(tl.int32, bitcast=True)
        own = block_scale(amax, FP8, True).to(tl.int32, bitcast=True)
        close = (tl.max(tl.where(amax == 0, 0, top - own), 0) <= _SHARED_SPAN << 23) & (top < 0x7F800000)
        own += tl.where((row < 2) & (own < 0x7F800000), (own ^ (row << 23)) & 0x800000, 0)
        scale = _from_bits(tl.where(close, top, own))
    else:
        scale = block_scale(amax, FP8, POW2)
    return scale


@triton.jit
def bfloat16_inverse(bits: tl.tensor) -> tl.tensor:
    """One over the power of two with these float32 `bits`."""
    return (0x7F00 - (bits >> 16)).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _over_power_of_2(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        # As exact as in float32, two values to an instruction, and the tile stays packed for the other orientation.
        return (x * bfloat16_inverse(bits)).to(tl.float32)
    else:
        return x.to(tl.float32) * _from_bits(0x7F000000 - bits)


@triton.jit
def _over_mantissa(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Correctly rounded, for a third of a division's cost: a product with the reciprocal, mended by its remainder.

    With a divisor in [1, 2), the remainder is exact wherever FP8 does not flush the result. The signs keep -0.
    """
    mantissa = _from_bits((bits & 0x7FFFFF) | 0x3F800000)
    reciprocal = tl.div_rn(1.0, mantissa)
    guess = x * reciprocal
    return tl.fma(tl.fma(guess, mantissa, -x), -reciprocal, guess)


@triton.jit
def to_fp8(x: tl.tensor, scale: tl.tensor, FP8: tl.constexpr, POW2: tl.constexpr, VIA_FP16: tl.constexpr) -> tl.tensor:
    """`x / scale`, rounded once to nearest even. `VIA_FP16` says that the GPU's cast rounds to fp16 on its way."""
    bits = scale.to(tl.int32, bitcast=True)
    scaled = _over_power_of_2(x, bits) if POW2 else _over_mantissa(_over_power_of_2(x, bits & 0x7F800000), bits)
    if VIA_FP16:
        # Rounding to odd at six mantissa bits makes that first rounding exact and leaves the second unchanged.
        odd = scaled.to(tl.int32, bitcast=True)
        scaled = _from_bits((odd | ((odd & 0x1FFFF) + 0x1FFFF)) & ~0x1FFFF)
    return scaled.to(FP8)


@triton.jit
def interleaved(WAYS: tl.constexpr) -> tl.tensor:
    """0 to 127 in an order that puts neighbours `WAYS` places apart; in their own order if `WAYS` is 1."""
    index = tl.arange(0, 128)
    return index if WAYS == 1 else index % WAYS * (128 // WAYS) + index // WAYS


@triton.jit
def load_tile(source: tl.tensor, tile: tl.tensor, sizes: tl.tuple, GROUP: tl.constexpr, WAYS: tl.constexpr) -> tl.tuple:
    """Tile number `tile` with zeros past the edges, its row and column among the tiles, and the matrix's width.

    The width and the row stride come in units of `GROUP`, which tells the compiler how wide its loads may be.
    """
    rows, column_groups, row_stride_groups, column_stride = sizes
    columns, row_stride = column_groups.to(tl.int64) * GROUP, row_stride_groups.to(tl.int64) * GROUP
    steps = tl.cdiv(columns, 128).to(tl.int32)
    row_block, column_block = (tile // steps).to(tl.int64), (tile % steps).to(tl.int64)
    # A thread holds every WAYS-th row of a tile. Making those neighbours lets it transpose whole words, not bytes.
    row, column = interleaved(WAYS)[:, None], tl.arange(0, 128)[None, :]
    corner = source + (row_block * row_stride + column_block * column_stride) * 128
    height, width = tl.minimum(rows - row_block * 128, 128), tl.minimum(columns - column_block * 128, 128)
    inside = (row < height.to(tl.int32)) & (column < width.to(tl.int32))
    x = tl.load(corner + row * row_stride + column.to(tl.int64) * column_stride, mask=inside, other=0)
    return x, row_block, column_block, columns


@triton.jit
def stored_rows(row_block: tl.tensor, padded_rows: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    """Which of a tile's rows lie in the buffers."""
    return interleaved(WAYS) < tl.minimum(padded_rows - row_block * 128, 128).to(tl.int32)


@triton.jit
def _data_pointers(
    data: tl.tensor, row_block: tl.tensor, step: tl.tensor, steps: tl.tensor, row: tl.tensor
) -> tl.tensor:
    corner = data + (row_block * 128 * steps + step) * 128
    return corner + tl.arange(0, 128)[None, :] + row[:, None] * (steps * 128)


@triton.jit
def _in_order(values: tl.tensor, COLUMN_WAYS: tl.constexpr) -> tl.tensor:
    if COLUMN_WAYS > 1:
        values = values.reshape(128, 128 // COLUMN_WAYS, COLUMN_WAYS).permute(0, 2, 1).reshape(128, 128)
    return values


@triton.jit
def store_data(
    values: tl.tensor,
    data: tl.tensor,
    row_block: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    stored: tl.tensor,
    ROW_WAYS: tl.constexpr,
    COLUMN_WAYS: tl.constexpr,
) -> None:
    pointers = _data_pointers(data, row_block, step, steps, interleaved(ROW_WAYS))
    tl.store(pointers, _in_order(values, COLUMN_WAYS), mask=stored[:, None])


@triton.jit
def store_tile_scale(
    scale: tl.tensor, scales: tl.tensor, row_block: tl.tensor, step: tl.tensor, steps: tl.tensor
) -> None:
    """The last tile of a row also fills that row's padding."""
    stride = round_up(steps, TILE_SCALE_MULTIPLE)
    slot = step + tl.arange(0, TILE_SCALE_MULTIPLE)
    mine = (slot == step) | ((step == steps - 1) & (slot < stride))
    tl.store(scales + row_block * stride + slot, tl.where(slot == step, scale, 1.0), mask=mine)


@triton.jit
def _store_exponents(exponents: tl.tensor, scales: tl.tensor, tile: tl.tensor, WAYS: tl.constexpr) -> None:
    """Store a tile's four E8M0 scales for each row, as `mx.swizzle` orders them. Scattered words take 5% longer."""
    exponents = exponents.to(tl.uint8)
    if WAYS > 1:
        exponents = exponents.reshape(128 // WAYS, WAYS, 4).permute(1, 0, 2)
    tl.store(scales + tile * 512 + tl.arange(0, 512), exponents.reshape(4, 32, 4).permute(1, 0, 2).reshape(512))


@triton.jit
def _to_mx(x: tl.tensor, FP8: tl.constexpr, WAYS: tl.constexpr, VIA_FP16: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile in MXFP8, and four scales for each row. Its columns are in the order `interleaved(WAYS)`."""
    if WAYS == 1:
        blocks = x.reshape(128, 4, 32)
        amax = amax_bits(blocks, 2)
        scale = block_scale(amax, FP8, True)
        values = to_fp8(blocks, scale[:, :, None], FP8, True, VIA_FP16)
    else:
        blocks = x.reshape(128, 128 // WAYS, 4, WAYS // 4)
        amax = tl.max(amax_bits(blocks), 2)
        scale = block_scale(amax, FP8, True)
        values = to_fp8(blocks, scale[:, None, :, None], FP8, True, VIA_FP16)
    return values.reshape(128, 128), tl.where(amax == 0, 0, scale.to(tl.int32, bitcast=True) >> 23)


@triton.jit
def store_quantized(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    row_block: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROW_WAYS: tl.constexpr,
    COLUMN_WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Quantize tile (`row_block`, `step`) of a `rows` x `columns` matrix. `x` holds zeros past the matrix's edges.

    Its rows are in the order `interleaved(ROW_WAYS)`, and its columns likewise. `row_block` and `step` are 64-bit.
    `scales` of bytes get MXFP8's layout. Never feed two stores from one `to_fp8`: ptxas before 13.3 miscompiles that.
    """
    FP8: tl.constexpr = data.dtype.element_ty
    padded_rows, steps = round_up(rows.to(tl.int64), ROW_MULTIPLE), tl.cdiv(columns.to(tl.int64), 128)
    stored = stored_rows(row_block, padded_rows, ROW_WAYS)
    if SHARING == "mx":
        values, exponents = _to_mx(x, FP8, COLUMN_WAYS, VIA_FP16)
        _store_exponents(exponents, scales, row_block * steps + step, ROW_WAYS)
        store_data(values, data, row_block, step, steps, stored, ROW_WAYS, COLUMN_WAYS)
    else:
        if SHARING == "all":
            scale = block_scale(tl.max(amax_bits(x), 0), FP8, POW2)
        else:
            scale = row_scales(x, interleaved(ROW_WAYS), FP8, POW2, SHARING)
        if scales.dtype.element_ty == tl.uint8:
            exponents = tl.where(stored, scale.to(tl.int32, bitcast=True) >> 23, 0)[:, None].broadcast_to(128, 4)
            _store_exponents(exponents, scales, row_block * steps + step, ROW_WAYS)
        elif SHARING == "all":
            store_tile_scale(scale, scales, row_block, step, steps)
        else:
            tl.store(scales + (step * padded_rows + row_block * 128) + interleaved(ROW_WAYS), scale, mask=stored)
        if SHARING != "all":
            scale = scale[:, None]
        if POW2:  # The head's gradient kernel spills unless the pointers come before the cast.
            pointers = _data_pointers(data, row_block, step, steps, interleaved(ROW_WAYS))
            tl.store(pointers, _in_order(to_fp8(x, scale, FP8, POW2, VIA_FP16), COLUMN_WAYS), mask=stored[:, None])
        else:
            values = to_fp8(x, scale, FP8, POW2, VIA_FP16)
            store_data(values, data, row_block, step, steps, stored, ROW_WAYS, COLUMN_WAYS)


@triton.jit
def store_orientations(
    x: tl.tensor,
    outputs: tl.tuple,
    place: tl.tuple,
    WAYS: tl.constexpr,
    SHARING: tl.constexpr,
    POW2: tl.constexpr,
    SHARING_T: tl.constexpr,
    POW2_T: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """`store_quantized` of a tile from `load_tile` and of its transpose, for each that has data and scales."""
    row_block, column_block, rows, columns = place
    if outputs[0] is not None:
        store_quantized(
            x, outputs[0], outputs[1], row_block, column_block, rows, columns, WAYS, 1, SHARING, POW2, VIA_FP16
        )
    if outputs[2] is not None:
        x = tl.trans(x)
        store_quantized(
            x, outputs[2], outputs[3], column_block, row_block, columns, rows, 1, WAYS, SHARING_T, POW2_T, VIA_FP16
        )
