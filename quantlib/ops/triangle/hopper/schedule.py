"""How a streaming kernel shares out an SM's registers and shared memory. `rings.py` says what the parts are."""

import dataclasses
import functools
import itertools

from quantlib.formats import ceil_div, round_up

PAIRS, PIECE = 64, 128  # A tile's pairs, and the channels in one piece of it.
MOST_PIECES = 4  # that a warpgroup can hold

_SHARED_BYTES = 227 * 1024 - 1536  # The rest is for barriers and sums.


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule:
    """A kernel's constants: first what it computes, and then how, which `fitted` fills in."""

    widths: tuple[int, int]  # of the value's operand and the gate's, or 0 for one that it lacks
    results: int  # channels of each gated projection
    rows: int  # of each of their matrices, with the padding
    layers: int = 1  # gated projections
    joined: bool = False  # whether the value and the gate have one operand, and so are one product
    normalized: bool = False  # whether the input is normalized already; or `o`, for a kernel that reads no input
    transposed: bool = False  # whether the input's descriptor swaps rows and columns, so that the mask must be read so
    pair_bytes: int = 0  # of an element of any pairs that the epilogue reads
    run: int = 1  # neighbouring tiles that a warpgroup takes together

    groups: int = 3  # warpgroups
    channels: int = 64  # in a chunk
    stages: int = 2
    slots: int = 1

    def __repr__(self) -> str:
        """Triton's cache knows a constant by this, so it has the derived values too."""
        derived = self.pieces, self.chunks, self.products, self.columns, self.streams, self.rooms, self.bias_blocks
        return f"Schedule{dataclasses.astuple(self) + derived}"

    @property
    def pieces(self) -> tuple[int, int]:
        return ceil_div(self.widths[0], PIECE), ceil_div(self.widths[1], PIECE)

    @property
    def most_pieces(self) -> int:
        return max(self.pieces)

    @property
    def chunks(self) -> int:
        return self.layers * ceil_div(self.results, self.channels)

    @property
    def products(self) -> int:
        """The number for each chunk."""
        return 2 if all(self.widths) and not self.joined else 1

    @property
    def columns(self) -> int:
        """The number in a product."""
        return self.channels * (1 + self.joined)

    @property
    def streams(self) -> bool:
        return self.stages < self.chunks * self.products

    @property
    def rooms(self) -> int:
        """The number for each warpgroup: for a chunk's results, and for values that another kernel has worked out."""
        span = max(self.pair_bytes // 2, 1)
        return round_up(self.run * span + (self.widths[0] == 0 and self.pair_bytes > 0), span)

    @property
    def bias_blocks(self) -> int:
        return ceil_div(self.chunks * self.products, 8)


@functools.cache
def fitted(work: Schedule, slot_bytes: int) -> Schedule:
    """The schedule with the widest chunks, the most warpgroups, and then the deepest rings that fit."""
    # A thread of three warpgroups has 160 registers. A piece takes 32 of them, and so do 64 columns of a product.
    slim = work.joined and (work.most_pieces == 3 or work.run > 1 or work.layers == 1)
    crowded = work.products > 1 or (work.most_pieces == 3 and work.pair_bytes > 0)
    for channels, groups in itertools.product([32] if slim else [64, 32], [2] if crowded else [3, 2]):
        work = dataclasses.replace(work, channels=channels, groups=groups)
        stage_bytes, every_stage = work.columns * work.most_pieces * PIECE * 2, work.chunks * work.products
        left = _SHARED_BYTES - work.bias_blocks * work.columns * 32 - groups * work.rooms * PAIRS * channels * 2
        if (slots := (left - every_stage * stage_bytes) // slot_bytes) >= 2:
            return dataclasses.replace(work, stages=every_stage, slots=min(slots, 2 * groups))
        if (stages := min((left - slot_bytes) // stage_bytes, every_stage)) >= 2:
            return dataclasses.replace(work, stages=stages, slots=(left - stages * stage_bytes) // slot_bytes)
    raise AssertionError(f"{work} does not fit")
