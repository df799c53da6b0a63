"""Move tokens into a chunk, and their gradients back out. A program handles one row."""

import triton
import triton.language as tl


@triton.jit
def gather_kernel(
    source: tl.tensor, index: tl.tensor, center: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    origin = tl.load(index + row)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = (column < width) & (origin >= 0)
        values = tl.load(source + origin * width + column, mask=inside, other=0.0)
        if center is not None:
            values = values.to(tl.float32) - tl.load(center + column, mask=inside, other=0.0)
        tl.store(out + row * width + column, values, mask=column < width)


@triton.jit
def scatter_kernel(
    out: tl.tensor,
    tokens: tl.tensor,
    labels: tl.tensor,
    product: tl.tensor,
    sums: tl.tensor,
    offset: tl.tensor,
    own: tl.tensor,
    weight: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token, label = tl.load(tokens + row), tl.load(labels + row)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = (column < width) & (label >= 0)
        values = tl.load(product + row * width + column, mask=inside).to(tl.float32)
        if weight is not None:
            values += tl.load(sums + row) * tl.load(offset + column, mask=inside)
            values += tl.load(own + row) * tl.load(weight + label * width + column, mask=inside).to(tl.float32)
        tl.store(out + token * width + column, tl.where(label >= 0, values, 0.0), mask=column < width)
