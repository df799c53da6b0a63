"""The steps of the head that the reference and the kernels each implement."""

from typing import NamedTuple, Protocol

from torch import Tensor

from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.cross_entropy.labels import LabelInfo, VocabShard
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor


class Needs(NamedTuple):
    """Which gradients are wanted."""

    hidden: bool
    weight: bool
    bias: bool


class Chunk(NamedTuple):
    """A multiple of 128 tokens, of which the kept ones come first. The others are zero and have a label of -1."""

    hidden: Tensor
    info: LabelInfo
    tokens: Tensor  # where each row came from; shorter than the chunk if that was padded
    live: Tensor  # int32 scalar, a multiple of 128: no row from here on is kept, so no kernel need look at it
    shard: VocabShard | None = None  # if the weight has only some of the classes that `info` counts

    def labels(self, count: int, foreign: int) -> Tensor:
        """The labels as rows of a weight of `count` classes, with `foreign` for another rank's."""
        return self.info.target if self.shard is None else self.shard.labels(self.info.target, count, foreign)


class HighPrecisionGradient(NamedTuple):
    """The logits' gradient, as `matrix * unit`. The kernels leave the rows that are not live unwritten."""

    matrix: Tensor
    unit: Tensor | None  # a float32 scalar, for float16's narrow range


class SplitGradient(NamedTuple):
    """The logits' gradient as each row's entry for its label, and the rest in FP8 with its unquantized sums."""

    own: Tensor  # 0 where another rank has the label
    rest: QuantizedTensor
    rest_t: QuantizedTensor | None  # for the weight's gradient
    row_sums: Tensor  # means nothing for a row that is ignored
    column_sums: Tensor  # without `rest_t`, only near enough to find and weigh the likeliest classes
    unit: Tensor | None = None  # a factor that each row of `rest` still lacks


class ExactRows(NamedTuple):
    """`outer(sums, offset) + own * weight[labels]`, to add to a result once its rows are multiplied by any `unit`."""

    sums: Tensor
    offset: Tensor
    own: Tensor
    weight: Tensor
    unit: Tensor | None = None


class Scores(NamedTuple):
    losses: Tensor
    gradient: HighPrecisionGradient | SplitGradient | None
    bias_grad: Tensor | None


class Stages(Protocol):
    def bytes_per_logit(self, itemsize: int) -> float:
        """The memory that `score` takes, for operands of this size."""

    def gather(self, source: Tensor, index: Tensor, center: Tensor | None, target: Target) -> Tensor:
        """`source[index] - center`, and zeros where the index is negative."""

    def scatter(self, out: Tensor, chunk: Chunk, result: Tensor, exact: ExactRows | None, target: Target) -> None:
        """Write `result` and the `exact` terms to the chunk's rows of `out`, and zeros for tokens that are ignored."""

    def score(
        self, chunk: Chunk, weight: Tensor, bias: Tensor | None, needs: Needs, fp8: bool, target: Target
    ) -> Scores:
        """The losses of a chunk, and the gradient of its logits if anything needs it."""

    def gemm(
        self,
        a: Tensor,
        b: Tensor,
        unit: Tensor | None,
        out: Tensor,
        accumulate: bool,
        bounds: DynamicBounds,
        target: Target,
    ) -> None:
        """Write or add `a @ b * unit` to `out`."""

    def quantize_centered(self, weight: Tensor, center: Tensor, target: Target) -> QuantizedTensor:
        """`(weight - center).T`, in the dtype of both, with 128x128 scales."""

    def add_exact_terms(
        self, out: Tensor, sums: Tensor, center: Tensor, own: Tensor, hidden: Tensor, labels: Tensor, target: Target
    ) -> None:
        """To each row `labels[t]` of `out`, add its `own[t] * hidden[t]` and its row of `outer(sums, center)`."""
