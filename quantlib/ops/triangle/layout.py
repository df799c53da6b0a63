"""How the triangle update's tensors lie in memory between its stages.

Each side of the N x N pairs is padded to `side`, so that every row starts at an aligned address. A tensor is either

    pairs    (batch, side, side, channels), like the caller's; or
    planes   (channels, batch, side, side): a matrix for each channel, which the contraction multiplies.

Only `a` and `b` in 16-bit inference may have other strides. Padding holds zeros, or in the statistics something finite.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from quantlib.formats import BLOCK, Block, Layout, ScalingFormat, round_up
from quantlib.target import Target

OUTPUT = 2  # The gated projections are those of `a`, `b` and the output.


class Weights(NamedTuple):
    """The layer's parameters. An omitted norm has weight 1 and bias 0."""

    norm_in_weight: Tensor | None
    norm_in_bias: Tensor | None
    p_in_weight: Tensor
    p_in_bias: Tensor | None
    g_in_weight: Tensor
    g_in_bias: Tensor | None
    norm_out_weight: Tensor | None
    norm_out_bias: Tensor | None
    p_out_weight: Tensor
    p_out_bias: Tensor | None
    g_out_weight: Tensor
    g_out_bias: Tensor | None


class TrianglePlan(NamedTuple):
    """One call, without its tensors. `dtype` is that of the GEMMs and the result."""

    batch: int
    n: int
    dim: int
    hidden: int
    input_dtype: torch.dtype
    outgoing: bool
    eps: float
    dtype: torch.dtype
    fp8: bool

    @property
    def side(self) -> int:
        return round_up(self.n, BLOCK if self.fp8 else 16)

    @property
    def grid(self) -> tuple[int, int, int]:
        """The shape of one value for each padded pair."""
        return self.batch, self.side, self.side

    @property
    def padded_pairs(self) -> int:
        return self.batch * self.side * self.side

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the input and the result."""
        return self.batch, self.n, self.n, self.dim


class Folded(NamedTuple):
    """The three gated projections with their norms' weights folded in; or the partial sums of their gradients.

    The rows are a value's matrix and then its gate's: for `a`, for `b` and for the output. Sums have a leading axis.
    """

    matrices: Tensor  # (rows, columns), padded with zeros
    biases: Tensor  # (rows,), float32


class Oriented(NamedTuple):
    """`a` and `b` for FP8 inference, each with the contracted axis last, whatever the direction."""

    a: list[Tensor]  # FP8 data and 1x128 scales
    b: list[Tensor]  # FP8 data and 128x128 scales


def fp8_layout(plan: TrianglePlan, block: Block) -> Layout:
    """The data and the scales of quantized planes, one below the other."""
    return ScalingFormat(block).buffer_layout(plan.hidden * plan.batch * plan.side, plan.side)


class SavedO(NamedTuple):
    """What backward keeps of `o`. Whether its values are normalized yet is the backend's choice."""

    values: Tensor  # planes
    statistics: Tensor  # the reciprocal of each pair's standard deviation, and then its mean


class Input(NamedTuple):
    """The normalized input as pairs, and the mask, padded and in float32."""

    values: Tensor
    rstd: Tensor
    mask: Tensor


def empty_input(like: Tensor, plan: TrianglePlan) -> Input:
    rstd, mask = (like.new_empty(plan.grid, dtype=torch.float32) for _ in range(2))
    return Input(like.new_empty((*plan.grid, plan.dim), dtype=plan.dtype), rstd, mask)


def in_place_of(o: Tensor, plan: TrianglePlan) -> SavedO:
    """Room for what backward keeps of `o`: its own memory, if that has the dtype."""
    values = o if o.dtype == plan.dtype else torch.empty_like(o, dtype=plan.dtype)
    return SavedO(values, o.new_empty((2, *plan.grid), dtype=torch.float32))


class TriangleStages(Protocol):
    """The stages around the contraction."""

    def unsupported_reason(self, plan: TrianglePlan, target: Target) -> str | None:
        """Why the backend does not take this call, as the rest of a sentence that starts with its name."""

    def padded_width(self, width: int) -> int:
        """The rows or columns that a folded matrix of this width takes."""

    def empty_sums(self, folded: Folded, plan: TrianglePlan, target: Target) -> Folded:
        """Room for the gradients of `folded`, in as many parts as the backward stages sum apart."""

    def project(
        self, x: Tensor, mask: Tensor | None, folded: Folded, save: bool, plan: TrianglePlan, target: Target,
        channels: range | None = None,
    ) -> tuple[Tensor | Oriented, Input | None]:  # fmt: skip
        """The planes of `a` and `b`, stacked or oriented; and the normalized input, which is optional unless `save`.

        Given `channels`, and never with `save`, it projects only those hidden channels and keeps no normalized input.
        """

    def finish(
        self, o: Tensor, x: Tensor, normalized: Input | None, folded: Folded, plan: TrianglePlan, target: Target,
        adds: bool = False,
    ) -> tuple[Tensor, SavedO | None]:  # fmt: skip
        """The result and, given the normalized input, what backward keeps of `o`, which may overwrite it.

        With `adds` it rounds the result to `plan.dtype`, adds that to `x` in place, and returns `x`. Then there is no
        normalized input, and `x` is contiguous and starts at a multiple of 16 bytes.
        """

    def finish_into(
        self, out: Tensor, o: Tensor, x: Tensor, folded: Folded, plan: TrianglePlan, target: Target
    ) -> Tensor:
        """Inference's result in `out`, which may be `x`. On "hopper" it must have `plan.dtype`."""

    def finish_backward(
        self, grad: Tensor, x: Input, o: SavedO, folded: Folded, sums: Folded | None, plan: TrianglePlan, target: Target
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `o` as planes, and the output gate's share in that of the normalized input, as pairs."""

    def project_backward(
        self, half: int, grad: Tensor, x: Input, share: Tensor, folded: Folded, sums: Folded | None,
        plan: TrianglePlan, target: Target,
    ) -> Tensor:  # fmt: skip
        """For `a` (half 0), `share` with that of `a` added in place. For `b`, the input's whole gradient."""
