"""How many hidden channels in-place inference takes at a time, to stay within the memory of OpenFold's own path.

A channel of `o` needs only the same channel of `a` and `b`, so those two never have to be whole. Each group reads the
input again, so the fewest groups that fit are the fastest. All sizes are in bytes, and leave out the input.
"""

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.ops.triangle.contraction import result_dtype
from quantlib.ops.triangle.hopper.streaming import value_planes, writes_fp8
from quantlib.ops.triangle.layout import TrianglePlan
from quantlib.ops.triangle.triton.launch import slab_pairs

_MULTIPLE = 32  # of each group's start
_NEGLIGIBLE = 2**24  # Below this, padding decides the comparison, and more launches would save next to nothing.


def original_peak(plan: TrianglePlan, chunk: int) -> int:
    """A lower bound on the peak of OpenFold's and Protenix's in-place path, with `chunk` rows at a time, or 0 for all.

    In chunks, it holds all of `a` and half of the input. It cuts each half of the rows into chunks of its own, and
    some of one chunk's temporaries outlive the start of the next.
    """
    n, dim, hidden, size = plan.n, plan.dim, plan.hidden, plan.dtype.itemsize
    if not chunk:  # The normalized input, and the values and the gates of `a` and `b`.
        return plan.batch * n * n * (dim + 4 * hidden) * size
    half = n // 2
    rows, earlier = min(chunk, half), min(chunk, half - chunk if n > 2 * chunk else half)
    projecting = rows * (dim + 2 * hidden) + earlier * (2 * dim + hidden)
    gating = rows * (3 * dim + hidden) + earlier * dim
    cast = n * hidden if plan.dtype != plan.input_dtype else 0  # Autocast copies `a` for each product.
    whole = (n * hidden + half * dim) * plan.input_dtype.itemsize
    return plan.batch * n * (whole + max(projecting, gating, cast) * size)


def peak(plan: TrianglePlan, length: int, in_slabs: bool, has_result: bool) -> int:
    """Our own peak, with groups of this length.

    Args:
        in_slabs: Whether the backend normalizes slabs of pairs, as "triton" does.
        has_result: Whether the last stage writes to a tensor of its own.
    """
    pairs, size, grouped = plan.padded_pairs, plan.dtype.itemsize, length < plan.hidden
    plane = pairs * result_dtype("o", plan).itemsize
    o, slab = plan.hidden * plane, slab_pairs(plan) * in_slabs
    planes = 0 if writes_fp8(plan) and not in_slabs else 2 * length * pairs * size
    quantized = 2 * length * (pairs + 4 * pairs // BLOCK) if plan.fp8 else 0
    normalized = slab * (plan.dim * size + 8)
    projecting = o * grouped + planes + max(normalized, quantized)
    contracting = o + (quantized + length * plane * grouped if plan.fp8 else planes)
    values = slab * plan.hidden if in_slabs else value_planes(plan) * pairs
    finishing = o + normalized + (values + has_result * plan.batch * plan.n**2 * plan.dim) * size
    return max(projecting, contracting, finishing)


def channel_groups(plan: TrianglePlan, budget: int, in_slabs: bool, has_result: bool) -> list[range]:
    """The fewest groups whose `peak` is within the budget; or, if none are, that come closest."""
    hidden = plan.hidden
    lengths = [round_up(ceil_div(hidden, count), _MULTIPLE) for count in range(1, ceil_div(hidden, _MULTIPLE) + 1)]
    if in_slabs and plan.fp8:  # It holds a group in both precisions, and its kernels take any group.
        lengths.append(_MULTIPLE // 2)
    peaks = {length: peak(plan, min(length, hidden), in_slabs, has_result) for length in lengths}
    limit = max(budget, _NEGLIGIBLE, min(peaks.values()))
    length = next(length for length in lengths if peaks[length] <= limit)
    return [range(first, min(first + length, hidden)) for first in range(0, hidden, length)]
