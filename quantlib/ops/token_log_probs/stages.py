"""The steps that the reference and the kernels each implement, beyond those of `linear_cross_entropy`.

A logit is `hidden @ weight.T + bias` after the softcap, and a score is a logit times `scale`. The softmax is of the
scores. A token's rival is its likeliest class other than its label.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from quantlib.ops.linear_cross_entropy.stages import Chunk, HighPrecisionGradient
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor

# Stands in for a maximum of -inf, as in the kernels.
LOWEST = -1e30


class Head(NamedTuple):
    """The classes from `first` on, or some of them, and how their scores come about."""

    weight: Tensor
    bias: Tensor | None  # float32
    first: int
    softcap: float  # 0 for none
    scale: Tensor  # a positive float32 scalar

    def part(self, classes: slice) -> "Head":
        bias = None if self.bias is None else self.bias[classes]
        return self._replace(weight=self.weight[classes], bias=bias, first=self.first + classes.start)


class Wanted(NamedTuple):
    """Which results are wanted beside the log-probabilities."""

    entropy: bool
    predictions: bool
    mean_logits: bool
    log_sum_sq_probs: bool


class Summary(NamedTuple):
    """What each token needs of a set of classes, in float64. `gap` is a score less the top one.

    A sum that no wanted result needs may hold any finite value.
    """

    top: Tensor  # the largest logit
    argmax: Tensor  # the lowest class that has it
    total: Tensor  # the sum of exp(gap)
    moment: Tensor  # of gap * exp(gap)
    squares: Tensor  # of exp(2 * gap)
    logit_sum: Tensor


class StoredLogits(NamedTuple):
    """Room for a chunk's logits, with both sides padded to 128. The label's is left out."""

    gaps: Tensor  # (rows, classes): each score less the top one of its 128 classes, in units of ln 2
    tops: Tensor  # (blocks, rows) float32: those top logits


class RowTerms(NamedTuple):
    """A logit's gradient is `p * (mass + slope * log p)` times the softcap's slope, but at the label it is `own`."""

    level: Tensor  # the logit whose `p` would be 1
    mass: Tensor
    slope: Tensor
    own: Tensor
    rival: Tensor  # int64, and -1 if there is none
    rival_grad: Tensor
    unit: Tensor | None  # what a float16 gradient is divided by


class RestGradient(NamedTuple):
    """The logits' gradient without the labels' and the rivals' entries, in FP8, with its unquantized sums."""

    rest: QuantizedTensor
    rest_t: QuantizedTensor
    row_sums: Tensor  # means nothing for a row that is ignored
    column_sums: Tensor


class ClassStages(Protocol):
    def bytes_per_logit(self, matrices: int) -> float:
        """The memory that these steps take, given that of the stored logits and the gradient that they make."""

    def summarize(
        self, chunk: Chunk, head: Head, wanted: Wanted, own: Tensor, stored: StoredLogits | None, target: Target
    ) -> Tensor:
        """The stacked `Summary` of the classes but the label, whose logit goes to `own` and counts in `logit_sum`."""

    def store(self, chunk: Chunk, head: Head, stored: StoredLogits, target: Target) -> None:
        """Fill `stored`, as `summarize` does."""

    def gradient(
        self,
        chunk: Chunk,
        head: Head,
        stored: StoredLogits,
        terms: RowTerms,
        bias_grad: bool,
        fp8: bool,
        target: Target,
    ) -> tuple[HighPrecisionGradient | RestGradient, Tensor | None]:
        """The gradient of the logits, and that of the bias if it is asked for."""
