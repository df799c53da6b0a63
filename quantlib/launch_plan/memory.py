"""A launch plan's buffers, and how its scratch buffers share allocations."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib._compat.dispatch import reinterpret_tensor
from quantlib.formats import round_up

_ALLOCATOR_ALIGNMENT = 512
# The largest that a launcher asks about.
_ALIGNMENT = 256
# With this little scratch memory the host sets a plan's time, so it is one allocation, whatever that adds to the peak.
_SMALL_SCRATCH = 2**28


@dataclass(eq=False, slots=True)
class Buffer:
    """An input, the result of a `Call`, or memory that the plan has `allocated`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int  # in bytes
    allocated: bool
    # The rest is for `LaunchPlan` to fill in.
    first: int = -1  # The steps that use it, or -1 if none does.
    last: int = -1
    viewed: bool = False  # whether anything but a kernel uses it
    alignment: int | None = None  # of an input's address
    index: int = -1  # among a replay's tensors
    block: "Buffer | None" = None  # if it is packed into one
    offset: int = 0  # in its block


class Pointer(NamedTuple):
    """A kernel's argument: an address in a buffer, or the TMA map that `encode` makes of that."""

    buffer: Buffer
    offset: int
    encode: Callable[[int], Any] | None = None


@dataclass(eq=False, slots=True)
class View:
    """A tensor that starts `offset` bytes into a buffer."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_whole(self) -> bool:
        buffer = self.buffer
        return (self.shape, self.strides, self.dtype, self.offset) == (buffer.shape, buffer.strides, buffer.dtype, 0)

    def of(self, tensors: Sequence[Any]) -> Tensor:
        """The tensor. To autograd it is no view, which a layer must not return; an input's shares its version."""
        base = tensors[self.buffer.index]
        if self.dtype != self.buffer.dtype:
            start = (base.storage_offset() * base.itemsize + self.offset) // self.dtype.itemsize
            return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, self.shape, self.strides)
        if self.buffer.alignment is None:
            return reinterpret_tensor(base, self.shape, self.strides, self.offset // base.itemsize)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset // base.itemsize).detach()


def alignment_of(address: int) -> int:
    return math.gcd(address, _ALIGNMENT)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _footprint(buffer: Buffer) -> int:
    return round_up(buffer.size, _ALLOCATOR_ALIGNMENT)


def _lowest_offset(buffer: Buffer, placed: Iterable[tuple[int, Buffer]]) -> int:
    """Where it fits among buffers at these offsets, of which none starts its life later."""
    offset = 0
    for start, size in sorted([(start, other.size) for start, other in placed if other.last >= buffer.first]):
        if offset + buffer.size <= start:
            break
        offset = max(offset, start + size + -size % _ALLOCATOR_ALIGNMENT)
    return offset


def _block_of(placed: Sequence[tuple[int, Buffer]]) -> Buffer:
    """One buffer of bytes for these, at their offsets."""
    size, last = max(offset + _footprint(buffer) for offset, buffer in placed), max(b.last for _, b in placed)
    block = Buffer((size,), (1,), torch.uint8, size, True, placed[0][1].first, last)
    for offset, buffer in placed:
        buffer.block, buffer.offset = block, offset
    return block


def _peak_preserving_groups(scratch: Sequence[Buffer], live: list[int]) -> Iterator[list[tuple[int, Buffer]]]:
    """Each group takes in one buffer after another, for as long as the most bytes that are `live` does not grow."""
    peak, placed, size, last = max(live), list[tuple[int, Buffer]](), 0, 0
    for buffer in scratch:
        offset, own, grown = _lowest_offset(buffer, placed), _footprint(buffer), live.copy()
        new_size, new_last = max(size, offset + own), max(last, buffer.last)
        for step in range(placed[0][1].first, new_last + 1) if placed else ():
            grown[step] += new_size - size * (step <= last) - own * (buffer.first <= step <= buffer.last)
        if max(grown) <= peak:
            live, size, last = grown, new_size, new_last
            placed.append((offset, buffer))
        else:
            yield placed
            placed, size, last = [(0, buffer)], own, buffer.last
    yield placed


def pack_scratch(buffers: Sequence[Buffer], steps: int, keeps_peak: bool = False) -> list[Buffer]:
    """`buffers`, which come in the order of their first use, with blocks in place of those that only kernels use.

    An allocation costs the host half of what a launch does.
    """
    scratch = [buffer for buffer in buffers if buffer.allocated and not buffer.viewed]
    others, placed = [buffer for buffer in buffers if buffer.viewed or not buffer.allocated], list[tuple[int, Buffer]]()
    for buffer in scratch:
        placed.append((_lowest_offset(buffer, placed), buffer))
    if all(offset + buffer.size <= _SMALL_SCRATCH and not keeps_peak for offset, buffer in placed):
        return [*others, _block_of(placed)] if placed else others
    live = [sum(_footprint(b) for b in buffers if b.first <= step <= b.last) for step in range(steps + 1)]
    return others + [_block_of(group) for group in _peak_preserving_groups(scratch, live)]
