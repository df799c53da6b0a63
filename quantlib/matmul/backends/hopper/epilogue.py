"""What a warpgroup of the tall kernel does with its results, 64 rows at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from quantlib.jit.activations import gaussian_cdf, gelu_slope
from quantlib.jit.gluon import SECTORS, reinterpret, start_store

MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))
_BYTES = gl.constexpr(gl.BlockedLayout([1, 1, 16], [1, 32, 1], [4, 1, 1], [2, 1, 0]))


@gluon.jit
def pointers_to(tensor: gl.tensor, half: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    first_row, first_column, m, n = half
    LAYOUT: gl.constexpr = MMA if tensor.dtype.element_ty == gl.float32 else SECTORS
    row = first_row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    column = first_column + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    return tensor + row.to(gl.int64) * n + column, (row < m) & (column < n)


@gluon.jit
def store(
    values: gl.tensor,
    tensor: gl.tensor,
    boxes: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    half: gl.tuple,
) -> None:
    """Store, by TMA if the tensor has a descriptor: 64 columns at a time, since the ring leaves room for no more."""
    values = values.to(tensor.dtype.element_ty)
    if boxes is None:
        pointers, inside = pointers_to(tensor, half)
        gl.store(pointers, gl.convert_layout(values, pointers.type.layout), mask=inside)
    else:
        buffer = reinterpret(staging, boxes.dtype, boxes.block_shape, boxes.layout)
        sides = values.reshape(64, 2, 64).permute(0, 2, 1).split()
        for side in gl.static_range(2):
            start_store(sides[side], buffer, buffer, boxes, (half[0], half[1] + 64 * side))


@gluon.jit
def load_bias(bias: gl.tensor, first_column: gl.tensor, n: gl.tensor, like: gl.tensor) -> gl.tensor:
    column = first_column + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return gl.load(bias + column, mask=column < n).to(gl.float32)[None, :]


@gluon.jit
def finish(
    total: gl.tensor,
    loaded: gl.tensor,
    tensors: gl.tuple,
    boxes: gl.tuple,
    half: gl.tuple,
    EPILOGUE: gl.constexpr,
    TANH: gl.constexpr,
) -> None:
    """Apply what follows the bias, and store. `loaded` is what the epilogue reads, if TMA has brought it.

    `boxes` are the descriptors of `out` and `aux_out`, and a buffer. `half` is the first row and column of `total`, and
    then those at which its matrix ends.
    """
    out, _, aux_in, aux_out = tensors
    first_row, first_column, m, n = half
    LOW_RANK: gl.constexpr = EPILOGUE == "LowRank"
    ADDS: gl.constexpr = EPILOGUE == "Accumulate" or EPILOGUE == "Residual" or (LOW_RANK and aux_out is not None)
    if loaded is None and (EPILOGUE == "DGelu" or ADDS):
        pointers, inside = pointers_to(out if EPILOGUE == "Accumulate" else aux_out if LOW_RANK else aux_in, half)
        loaded = gl.load(pointers, mask=inside)
    # The branch also keeps ptxas from spreading those loads among their uses, which waits for memory many times.
    if first_row < m:
        if EPILOGUE == "Gelu":
            if aux_out is not None:
                store(total, aux_out, boxes[1], boxes[2], half)
            total *= gaussian_cdf(total, TANH)
        elif EPILOGUE == "DGelu":
            total *= gelu_slope(gl.convert_layout(loaded, MMA).to(gl.float32), TANH)
        elif ADDS:
            total += gl.convert_layout(loaded, MMA).to(gl.float32)
        store(total, out, boxes[0], boxes[2], half)
        if EPILOGUE == "DGelu" and aux_out is not None:
            row = first_row + gl.arange(0, 64, gl.SliceLayout(1, MMA))[:, None]
            column = first_column + gl.arange(0, 128, gl.SliceLayout(0, MMA))
            sums = gl.sum(gl.where(row < m, total, 0.0), 0)
            gl.store(aux_out + (first_row // 64).to(gl.int64) * n + column, sums, mask=column < n)


@gluon.jit
def sum_rows(
    data: gl.tensor, scales: gl.tensor, out: gl.tensor, sizes: gl.tuple, share: gl.tensor, TILED: gl.constexpr
) -> None:
    """BiasGrad. Every warpgroup takes a share of the rows from memory, while the ring fills and before its MMAs."""
    m, steps, stride = sizes[0], sizes[2], sizes[3]
    RUNS: gl.constexpr = gl.SliceLayout(2, _BYTES)
    for first in range(share * 16, m, gl.num_programs(0) * 32):
        index = first + gl.arange(0, 16, gl.SliceLayout(1, RUNS))  # The buffers are padded to such a multiple.
        row, sums = index.to(gl.int64)[:, None], gl.zeros((16, 64), gl.float32, RUNS)
        for start in range(0, steps * 8, 64):
            run = start + gl.arange(0, 64, gl.SliceLayout(0, RUNS))[None, :]
            inside, step = run < steps * 8, (run // 8).to(gl.int64)
            scale = gl.load(scales + (row // 128 * stride + step if TILED else step * stride + row), inside, 0.0)
            byte = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, _BYTES)))[None, :][:, None, :]
            values = gl.load(data + ((row * steps * 8 + run) * 16)[:, :, None] + byte, inside[:, :, None], 0.0)
            sums += gl.sum(values.to(gl.float32), 2) * scale
        gl.store(out + index, gl.sum(sums, 1), mask=index < m)
