"""The gradients of the hidden states and of the weight, from that of the logits, a chunk of classes at a time.

The formulas in FP8 are those of `linear_cross_entropy/grad_gemms.py`, with each token's rival taken out and added back
as its label is. Most of the entropy's gradient is at the likeliest classes, whatever the label.
"""

import torch
from torch import Tensor

from quantlib.matmul.epilogues import EpilogueArgs, add_outer
from quantlib.matmul.op import gemm_of_powers_of_two
from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.linear_cross_entropy.grad_gemms import (
    mean_of_kept,
    mean_residual,
    quantize_hidden,
    unlabelled,
    weight_center,
)
from quantlib.ops.linear_cross_entropy.stages import Chunk, ExactRows, HighPrecisionGradient, Needs, Stages
from quantlib.ops.token_log_probs.stages import RestGradient, RowTerms
from quantlib.quantize.quantizer import Quantizer
from quantlib.target import Target


class HighPrecisionGemms:
    """Both GEMMs in the operands' own precision. The hidden states' gradient is summed in float32."""

    def __init__(self, chunk: Chunk, weight: Tensor, needs: Needs, stages: Stages, target: Target) -> None:
        self._chunk, self._weight, self._stages, self._target = chunk, weight, stages, target
        if needs.hidden:
            self._total = torch.zeros_like(chunk.hidden, dtype=torch.float32)

    def add_to_hidden(self, gradient: HighPrecisionGradient, classes: slice) -> None:
        bounds, weight = DynamicBounds(rows=self._chunk.live), self._weight[classes]
        self._stages.gemm(gradient.matrix, weight, gradient.unit, self._total, True, bounds, self._target)

    def write_weight(self, gradient: HighPrecisionGradient, classes: slice, out: Tensor) -> None:
        bounds, out = DynamicBounds(k=self._chunk.live), out[classes]
        self._stages.gemm(gradient.matrix.t(), self._chunk.hidden, gradient.unit, out, False, bounds, self._target)

    def note(self, gradient: HighPrecisionGradient) -> None:
        """Keep nothing, since the GEMMs leave nothing out."""

    def finish_hidden(self, out: Tensor) -> None:
        self._stages.scatter(out, self._chunk, self._total, None, self._target)

    def finish_weight(self, out: Tensor) -> None:
        """Add nothing."""


class FP8Gemms:
    """Both GEMMs in FP8, through the dispatcher. `quantizer` is that of the hidden states."""

    def __init__(
        self,
        chunk: Chunk,
        weight: Tensor,
        needs: Needs,
        stages: Stages,
        target: Target,
        terms: RowTerms,
        quantizer: Quantizer,
    ) -> None:
        self._chunk, self._weight, self._stages, self._target, self._terms = chunk, weight, stages, target, terms
        self._labels = chunk.labels(len(weight), -1)
        self._rivals = terms.rival if chunk.shard is None else chunk.shard.labels(terms.rival, len(weight), -1)
        self._row_sums = torch.zeros_like(terms.own)
        self._column_sums: list[Tensor] = []
        self._scales: list[Tensor] = []
        if needs.weight:
            self._unlabelled = unlabelled(torch.cat([self._labels, self._rivals]), len(weight))
            self._hidden_center = mean_of_kept(chunk.hidden, chunk.info.target)
            self._hidden_t = quantize_hidden(chunk, self._hidden_center, quantizer, stages, target)
        if needs.hidden:
            self._weight_center = weight_center(chunk, weight, stages, target)
            self._total = stages.gather(weight, self._rivals, None, target) * terms.rival_grad[:, None]

    def add_to_hidden(self, gradient: RestGradient, classes: slice) -> None:
        weight_t = self._stages.quantize_centered(self._weight[classes], self._weight_center, self._target)
        self._scales.append(weight_t.scale)
        epilogue, bounds = EpilogueArgs("Accumulate", aux_out=self._total), DynamicBounds(rows=self._chunk.live)
        gemm_of_powers_of_two(gradient.rest, weight_t, epilogue, self._total.dtype, bounds)

    def write_weight(self, gradient: RestGradient, classes: slice, out: Tensor) -> None:
        sums = gradient.column_sums.where(self._unlabelled[classes], 0)
        epilogue = add_outer(sums, self._hidden_center, out[classes].zero_())
        gemm_of_powers_of_two(gradient.rest_t, self._hidden_t, epilogue, out.dtype, DynamicBounds(k=self._chunk.live))

    def note(self, gradient: RestGradient) -> None:
        """Keep a chunk's sums, for the exact terms. Chunks come in the order of their classes."""
        self._row_sums += gradient.row_sums
        self._column_sums.append(gradient.column_sums)

    def finish_hidden(self, out: Tensor) -> None:
        weight, center = self._weight, self._weight_center
        residual = mean_residual(weight, center, torch.cat(self._scales, 1), torch.cat(self._column_sums))
        exact = ExactRows(self._row_sums, center + residual, self._terms.own.where(self._labels >= 0, 0), weight)
        self._stages.scatter(out, self._chunk, self._total, exact, self._target)
        del self._total

    def finish_weight(self, out: Tensor) -> None:
        own, labels = torch.cat([self._terms.own, self._terms.rival_grad]), torch.cat([self._labels, self._rivals])
        sums, hidden = torch.cat(self._column_sums), self._chunk.hidden.repeat(2, 1)
        self._stages.add_exact_terms(out, sums, self._hidden_center, own, hidden, labels, self._target)
