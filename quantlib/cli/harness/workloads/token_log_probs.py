"""The stages of `token_log_probs`. It shares its other kernels with the loss head."""

from functools import partial

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import FP8_TOLERANCE, candidates
from quantlib.cli.harness.workloads.linear_cross_entropy import fp8_workload, high_precision_workload, score_inputs
from quantlib.formats import BLOCK, ceil_div
from quantlib.ops.linear_cross_entropy.stages import Chunk, HighPrecisionGradient
from quantlib.ops.token_log_probs import formulas
from quantlib.ops.token_log_probs.op import class_stages_for
from quantlib.ops.token_log_probs.stages import Head, StoredLogits, Wanted
from quantlib.target import Target

_SUMMARY = candidates("warps tile_m tile_n", (4, 32, 16), (4, 16, 32), (8, 16, 64), (8, 64, 16))


def _both_passes(target: Target, chunk: Chunk, weight: Tensor, bias: Tensor | None, fp8: bool = False) -> list[Tensor]:
    stages, labels, wanted = class_stages_for(target), chunk.info.target, Wanted(True, False, False, False)
    rows, blocks, kept = len(labels), ceil_div(len(weight), BLOCK), labels >= 0
    own = torch.zeros_like(labels, dtype=torch.float32)
    head = Head(weight, bias, 0, 0.0, own.new_full((), 1.25))
    stored = StoredLogits(own.new_empty((rows, blocks * BLOCK), dtype=torch.float16), own.new_empty((blocks, rows)))
    summary = stages.summarize(chunk, head, wanted, own, stored, target)
    state, values = formulas.results(summary, own, labels, head.scale, len(weight), wanted)
    results = [value.where(kept, 0).float() for value in values]

    upstream = torch.stack([labels % 3 + 1, labels % 2]).double() / 4
    terms = formulas.row_terms(state, upstream, kept, head, False)
    terms = terms._replace(rival=(labels + 1) % len(weight))  # Rounding may decide a close race either way.
    if fp8:  # The other workload takes the logits that forward kept.
        stages.store(chunk, head, stored, target)
    gradient, _ = stages.gradient(chunk, head, stored, terms, False, fp8, target)
    if isinstance(gradient, HighPrecisionGradient):
        return [*results, gradient.matrix]
    rests = gradient.rest.dequantize(torch.bfloat16), gradient.rest_t.dequantize(torch.bfloat16)
    return [*results, *rests, gradient.row_sums.where(kept, 0), gradient.column_sums]


WORKLOADS = [
    high_precision_workload(
        name="head's log-probabilities",
        inputs=score_inputs,
        call=_both_passes,
        tunes={"head_summary": _SUMMARY},
        checks=("head_logits", "head_gradient"),
        tolerance=0.05,  # The logits pass through float16 on their way.
        way_around="use F.log_softmax in place of token_log_probs",
    ),
    fp8_workload(
        name="head's log-probabilities in FP8",
        inputs=score_inputs,
        call=partial(_both_passes, fp8=True),
        timed=(),
        checks=("head_gradient_fp8",),
        tolerance=FP8_TOLERANCE,
    ),
]
