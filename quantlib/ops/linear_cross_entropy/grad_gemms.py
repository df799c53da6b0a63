"""The two GEMMs that turn the logits' gradient `G` into those of the hidden states `X` and the weight `W`.

In FP8, most of each result is a small difference between large terms, so those terms are taken out before quantizing
and added back exactly. With `R` for `G` without its entries `g` at the labels `y`, and `Q` for quantization:

    dX = Q(R) @ Q(W - m) + outer(rowsum(R), m + r) + g * W[y]
    dW = Q(R.T) @ Q(X - x) + outer(colsum(R), x) + (g * X, added to the rows y)

`m` is the mean of `W[y]` and `x` that of `X`. `r` is what `Q` took from the rows of `W - m`, averaged with the
weights `colsum(R)`. Any `m` and `x` give the same result but for rounding, so both come from the first chunk.

The last GEMM adds `outer(colsum(R), x)`, but not to the rows `y`. There it nearly cancels `g * X`, so those two are
added together afterwards.
"""

import torch
from torch import Tensor

from quantlib.formats import BLOCK, E4M3
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs, add_outer
from quantlib.matmul.op import gemm_of_powers_of_two
from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.linear_cross_entropy.stages import Chunk, ExactRows, HighPrecisionGradient, SplitGradient, Stages
from quantlib.quantize.quantizer import Quantizer, quantize_orientations
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor

# The rest have too little probability each for their errors to add up.
_LIKELIEST_CLASSES = 512


class HighPrecisionGemms:
    """Both GEMMs in the operands' own precision."""

    def __init__(self, stages: Stages, target: Target, weight: Tensor) -> None:
        self._stages, self._target, self._weight = stages, target, weight
        self._kept: list[tuple[Chunk, HighPrecisionGradient]] = []

    def hidden_grad(self, chunk: Chunk, gradient: HighPrecisionGradient, out: Tensor) -> None:
        """Write the chunk's rows of `out`."""
        result, bounds = torch.empty_like(chunk.hidden, dtype=out.dtype), DynamicBounds(rows=chunk.live)
        self._stages.gemm(gradient.matrix, self._weight, gradient.unit, result, False, bounds, self._target)
        self._stages.scatter(out, chunk, result, None, self._target)

    def keep(self, chunk: Chunk, gradient: HighPrecisionGradient) -> None:
        """Hold on to what `weight_grad` needs of a chunk, so that the caller can free the rest."""
        self._kept.append((chunk, gradient))

    def weight_grad(self, total: Tensor | None, dtype: torch.dtype, chunks_left: int) -> Tensor | None:
        """`total`, if there is one, plus the kept chunks' parts. With a chunk left, it may put that off."""
        chunk, gradient = self._kept.pop()
        out = self._weight.new_empty(self._weight.shape, dtype=dtype) if total is None else total
        a, bounds = gradient.matrix.t(), DynamicBounds(k=chunk.live)
        self._stages.gemm(a, chunk.hidden, gradient.unit, out, total is not None, bounds, self._target)
        return out

    def finish(self, total: Tensor, hidden: Tensor, order: Tensor) -> None:
        """Add nothing, since `weight_grad` left nothing out."""


class FP8Gemms:
    """Both GEMMs in FP8, through the dispatcher. `quantizer` is the hidden states', and `labels` are all the `y`."""

    def __init__(self, stages: Stages, target: Target, weight: Tensor, quantizer: Quantizer, labels: Tensor) -> None:
        self._stages, self._target, self._weight, self._quantizer = stages, target, weight, quantizer
        self._labels = labels
        self._weight_t: QuantizedTensor | None = None
        self._own: list[Tensor] = []
        self._kept: list[tuple[QuantizedTensor, QuantizedTensor, Tensor]] = []

    def hidden_grad(self, chunk: Chunk, gradient: SplitGradient, out: Tensor) -> None:
        if self._weight_t is None:
            self._weight_center = weight_center(chunk, self._weight, self._stages, self._target)
            self._weight_t = self._stages.quantize_centered(self._weight, self._weight_center, self._target)
        result = gemm_of_powers_of_two(
            gradient.rest, self._weight_t, NO_EPILOGUE, torch.float32, DynamicBounds(chunk.live)
        )
        residual = mean_residual(self._weight, self._weight_center, self._weight_t.scale, gradient.column_sums)
        exact = ExactRows(gradient.row_sums, self._weight_center + residual, gradient.own, self._weight, gradient.unit)
        self._stages.scatter(out, chunk, result, exact, self._target)

    def keep(self, chunk: Chunk, gradient: SplitGradient) -> None:
        assert gradient.rest_t is not None
        if not self._own:
            self._hidden_center, self._sums = mean_of_kept(chunk.hidden, chunk.info.target), gradient.column_sums
        else:
            self._sums = self._sums + gradient.column_sums
        self._own.append(gradient.own)
        hidden_t = quantize_hidden(chunk, self._hidden_center, self._quantizer, self._stages, self._target)
        self._kept.append((gradient.rest_t, hidden_t, chunk.live))

    def weight_grad(self, total: Tensor | None, dtype: torch.dtype, chunks_left: int) -> Tensor | None:
        """The same. With one or two chunks, the result can wait to take the memory of `Q(R)` and `Q(W - m)`."""
        if chunks_left == 0:
            self._weight_t = None
        elif total is None and chunks_left == 1 and self._kept[0][0].shape[1] < self._weight.shape[1] * dtype.itemsize:
            return None
        while self._kept:
            rest_t, hidden_t, live = self._kept.pop(0)
            epilogue = NO_EPILOGUE if total is None else EpilogueArgs("Accumulate", aux_out=total)
            if not (self._kept or chunks_left):
                epilogue = add_outer(
                    self._sums.where(unlabelled(self._labels, len(self._sums)), 0), self._hidden_center, total
                )
            total = gemm_of_powers_of_two(rest_t, hidden_t, epilogue, dtype, DynamicBounds(k=live))
        return total

    def finish(self, total: Tensor, hidden: Tensor, order: Tensor) -> None:
        """Add what `weight_grad` left out. The chunks held the tokens in `order`."""
        own = torch.cat(self._own)[: len(order)]
        own = torch.empty_like(own).index_copy_(0, order, own)
        self._stages.add_exact_terms(total, self._sums, self._hidden_center, own, hidden, self._labels, self._target)


def unlabelled(labels: Tensor, classes: int) -> Tensor:
    """Whether each class is none of the `labels`, which need not all be classes."""
    return labels.new_ones(classes + 1, dtype=torch.bool).index_fill_(0, labels.clamp(-1, classes), False)[:classes]


def weight_center(chunk: Chunk, weight: Tensor, stages: Stages, target: Target) -> Tensor:
    """`m`, the same on every rank."""
    mean = mean_of_kept(stages.gather(weight, chunk.labels(len(weight), -1), None, target), chunk.info.target)
    return (mean if chunk.shard is None else chunk.shard.all_reduce(mean)).to(weight.dtype)


def quantize_hidden(
    chunk: Chunk, center: Tensor, quantizer: Quantizer, stages: Stages, target: Target
) -> QuantizedTensor:
    """`Q(X - x).T`, with zeros for the tokens that are ignored."""
    labels = chunk.info.target
    kept = torch.arange(len(labels), device=labels.device).masked_fill_(labels < 0, -1)
    return quantize_orientations(stages.gather(chunk.hidden, kept, center, target), None, quantizer)[0]


def mean_residual(weight: Tensor, center: Tensor, scales_t: Tensor, column_sums: Tensor) -> Tensor:
    """`r`, from the scales of `Q(W - m).T`. It quantizes the likeliest rows again, as columns are slow to gather."""
    masses = column_sums.abs()  # Upstream gradients may have either sign.
    top, classes = masses.topk(min(_LIKELIEST_CLASSES, len(masses)), sorted=False)
    scale = scales_t.t()[classes // BLOCK].repeat_interleave(BLOCK, dim=1)[:, : weight.shape[1]]
    scaled = (weight.index_select(0, classes) - center).float().div_(scale)
    lost = scaled.sub_(scaled.to(E4M3).float()).mul_(scale * (top / masses.sum().clamp(min=1e-37))[:, None])
    return lost.sum(0)


def mean_of_kept(rows: Tensor, labels: Tensor) -> Tensor:
    """The mean of the rows that have a label. The others are zero."""
    return rows.sum(0, dtype=torch.float32) / (labels >= 0).sum().clamp(min=1)
