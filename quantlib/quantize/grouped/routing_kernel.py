"""The kernels of `routing.py`. In PyTorch's ops, the same is some thirty launches and a millisecond of the host's.

The sort is a stable counting sort, over chunks of the router's choices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantlib.formats import ceil_div
from quantlib.launch import allocate, contiguous, launch
from quantlib.quantize.grouped import metadata as layout
from quantlib.quantize.grouped.metadata import GroupMetadata
from quantlib.tuning import Config

_CHUNK, _RUN = tl.constexpr(128), tl.constexpr(1024)
_WIDTH, _ROW, _OUT_ROW = map(tl.constexpr, (layout.TABLE_WIDTH, layout.ROW, layout.OUT_ROW))
_CONFIG = Config(warps=4)


@triton.jit
def _choices(ids: tl.tensor, size: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The program's places, and their ids from -1 to `count`. Past the end they are larger still."""
    place = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    own = tl.minimum(tl.maximum(tl.load(ids + place, place < size, 0).to(tl.int64), -1), count).to(tl.int32)
    return place, tl.where(place < size, own, count + 1)


@triton.jit(do_not_specialize=["size", "count"])
def count_kernel(ids: tl.tensor, at_most: tl.tensor, size: tl.tensor, count: tl.tensor) -> None:
    """For each id from -1 on, how many of a chunk's are no larger."""
    own = _choices(ids, size, count)[1]
    for first in range(0, count + 2, 32):
        row = first + tl.arange(0, 32)
        found = tl.sum((own[None, :] < row[:, None]).to(tl.int32), 1)
        tl.store(at_most + row.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), found, row < count + 2)


@triton.jit(do_not_specialize=["chunks", "count"])
def scan_kernel(
    at_most: tl.tensor, earlier: tl.tensor, ends: tl.tensor, valid: tl.tensor, chunks: tl.tensor, count: tl.tensor
) -> None:
    """An expert's end, and how many of its rows come before each chunk. The first takes any negative ids."""
    expert, end, smaller = tl.program_id(0).to(tl.int64), 0, 0
    for first in range(0, chunks, _RUN):
        chunk = first + tl.arange(0, _RUN)
        below = tl.load(at_most + expert * chunks + chunk, chunk < chunks, 0)
        up_to = tl.load(at_most + (expert + 1) * chunks + chunk, chunk < chunks, 0)
        own = up_to - tl.where(expert > 0, below, 0)
        before = end - tl.where(expert > 0, smaller, 0)
        tl.store(earlier + expert * chunks + chunk, before + tl.cumsum(own, 0) - own, chunk < chunks)
        end, smaller = end + tl.sum(up_to), smaller + tl.sum(below)
    tl.store(ends + expert, end, expert < count)
    tl.store(valid, tl.where(smaller == 0, 1, 0), expert == 0)


@triton.jit(do_not_specialize=["size", "count"])
def place_kernel(
    ids: tl.tensor, earlier: tl.tensor, groups: tl.tensor, permutation: tl.tensor, inverse: tl.tensor,
    size: tl.tensor, count: tl.tensor,
) -> None:  # fmt: skip
    place, own = _choices(ids, size, count)
    own, inside = tl.maximum(own, 0), place < size
    rank = tl.sum(((own[None, :] == own[:, None]) & (place[None, :] < place[:, None])).to(tl.int32), 1)
    rank += tl.load(earlier + own.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), inside, 0)
    tl.store(permutation + tl.load(groups + own * _WIDTH + _ROW, inside, 0) + rank, place, inside)
    tl.store(inverse + place, tl.load(groups + own * _WIDTH + _OUT_ROW, inside, 0) + rank, inside)


def count_choices(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each expert's end offset, what `place_choices` takes, and whether no id is negative."""
    chunks = ceil_div(ids.numel(), _CHUNK.value)
    shapes = (count + 2, chunks), (count + 1, chunks), (1, count), (1, 1)
    at_most, earlier, ends, valid = allocate([(shape, torch.int32) for shape in shapes], ids.device)
    launch(count_kernel, chunks, _CONFIG, (ids.contiguous(), at_most), (ids.numel(), count))
    launch(scan_kernel, count + 1, _CONFIG, (at_most, earlier, ends, valid), (chunks, count))
    return ends[0], earlier, valid


def place_choices(ids: Tensor, earlier: Tensor, metadata: GroupMetadata) -> tuple[Tensor, Tensor]:
    """The permutation that sorts them, and each one's aligned row."""
    permutation, inverse = allocate(
        [((1, ids.numel()), torch.int64), ((len(ids), ids.shape[1]), torch.int64)], ids.device
    )
    tensors = ids.contiguous(), earlier, metadata.groups, permutation, inverse
    launch(place_kernel, earlier.shape[1], _CONFIG, tensors, (ids.numel(), metadata.group_count))
    return permutation[0], inverse


@triton.jit
def row_weights_kernel(weights: tl.tensor, permutation: tl.tensor, blocks: tl.tensor, out: tl.tensor) -> None:
    block, within = tl.program_id(0), tl.arange(0, 128)
    kept = within < tl.load(blocks + 2 * block + 1)
    place = tl.load(permutation + tl.load(blocks + 2 * block) + within, kept, 0)
    tl.store(out + block * 128 + within, tl.load(weights + place, kept, 0.0))


@triton.jit(do_not_specialize=["size", "rows", "parts"])
def choice_sums_kernel(
    terms: tl.tensor, inverse: tl.tensor, out: tl.tensor, size: tl.tensor, rows: tl.tensor, parts: tl.tensor
) -> None:
    place = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    pointers, total = terms + tl.load(inverse + place, place < size, 0), tl.zeros((_CHUNK,), tl.float32)
    for _ in range(parts):
        total, pointers = total + tl.load(pointers), pointers + rows
    tl.store(out + place, total, place < size)


def row_weights(weights: Tensor, permutation: Tensor, metadata: GroupMetadata) -> Tensor:
    (out,) = allocate([((1, metadata.aligned_rows), torch.float32)], weights.device)
    launch(
        row_weights_kernel, len(metadata.blocks), _CONFIG, contiguous(weights, permutation, metadata.blocks, out), ()
    )
    return out[0]


def choice_sums(terms: Tensor, inverse: Tensor, dtype: torch.dtype) -> Tensor:
    (out,), size = allocate([((len(inverse), inverse.shape[1]), dtype)], terms.device), inverse.numel()
    programs, scalars = ceil_div(size, _CHUNK.value), (size, terms.shape[1], len(terms))
    launch(choice_sums_kernel, programs, _CONFIG, contiguous(terms, inverse, out), scalars)
    return out
