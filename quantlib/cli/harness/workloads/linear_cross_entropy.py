"""The loss head, a stage at a time. Through the whole layer, FP8's error would hide a small kernel's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    FP8_TOLERANCE,
    HEAVY_TILE,
    LIGHT_TILE,
    Workload,
    candidates,
    in_triton_and_gluon,
    labels_for,
    non_fp8_unsupported_reason,
    raw_buffers,
    varied_matrix,
)
from quantlib.cli.harness.workloads.cross_entropy import EVERY_OPTION, NO_OPTIONS
from quantlib.formats import BLOCK, round_up
from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.cross_entropy.labels import LabelInfo, Options, VocabShard
from quantlib.ops.linear_cross_entropy.op import stages_for
from quantlib.ops.linear_cross_entropy.stages import (
    Chunk,
    ExactRows,
    HighPrecisionGradient,
    Needs,
    SplitGradient,
)
from quantlib.target import Target

# Tokens, width and classes. A chunk's tokens are a multiple of 128.
_CHECKED, _TIMED = (256, 272, 400), (4096, 4096, 32_000)
_GEMM = candidates(
    "warps stages tile_n tile_k resident tma",
    *((8, 3, 256, 64, 1, True), (8, 4, 256, 64, 1, True), (8, 5, 256, 32, 1, True), (8, 4, 128, 64, 1, True)),
    *((8, 3, 128, 64, 1, False), (8, 3, 256, 32, 1, False)),
)
_GEMM_32 = candidates("warps stages tile_m tile_k resident", (8, 3, 64, 32, 1), (8, 3, 128, 16, 1), (8, 2, 128, 32, 1))
_LOSSES = candidates("warps tile_m tile_n", (4, 4, 512), (8, 8, 512), (4, 16, 128), (2, 4, 256))
_ROWS = candidates("warps tile_n", (4, 1024), (4, 4096), (8, 2048), (8, 4096))
_EXACT_TERMS = candidates("warps tile_m tile_n", (4, 4, 1024), (4, 2, 1024), (8, 8, 1024), (4, 8, 256))


def _chunk(tokens: int, width: int, classes: int, dtype: torch.dtype, options: Options = NO_OPTIONS) -> Chunk:
    labels, totals = labels_for(tokens, classes, -1), torch.tensor([tokens, tokens, classes], dtype=torch.float32)
    hidden = torch.randn(tokens, width).mul_(labels[:, None] >= 0).to(dtype)
    live = torch.tensor(tokens, dtype=torch.int32)
    return Chunk(hidden, LabelInfo(options, labels, None, totals, None), torch.randperm(tokens), live)


def _weight(classes: int, width: int, dtype: torch.dtype) -> Tensor:
    """A weight that gives the logits a spread of about 2."""
    return (torch.randn(classes, width) * (2 / width**0.5)).to(dtype)


def score_inputs(
    tokens: int, width: int, classes: int, dtype: torch.dtype = torch.bfloat16, options: Options = NO_OPTIONS
) -> list[Any]:
    bias = None if options == NO_OPTIONS else torch.randn(classes)
    return [_chunk(tokens, width, classes, dtype, options), _weight(classes, width, dtype), bias]


def _score(target: Target, chunk: Chunk, weight: Tensor, bias: Tensor | None, fp8: bool = False) -> list[Tensor]:
    needs = Needs(True, True, bias is not None)
    losses, gradient, bias_grad = stages_for(target).score(chunk, weight, bias, needs, fp8, target)
    results = [losses] if bias_grad is None else [losses, bias_grad]
    if isinstance(gradient, HighPrecisionGradient):
        return [*results, gradient.matrix]
    assert isinstance(gradient, SplitGradient)
    assert gradient.rest_t is not None
    row_sums = torch.where(chunk.info.target < 0, 0, gradient.row_sums)
    rests = gradient.rest.dequantize(torch.bfloat16), gradient.rest_t.dequantize(torch.bfloat16)
    return [*results, gradient.own, *rests, row_sums, gradient.column_sums]


def _score_frozen(target: Target, chunk: Chunk, weight: Tensor, bias: None) -> list[Tensor]:
    losses, gradient, _ = stages_for(target).score(chunk, weight, bias, Needs(True, False, False), True, target)
    assert isinstance(gradient, SplitGradient)
    rest = gradient.rest.dequantize(torch.float32) * (1 if gradient.unit is None else gradient.unit[:, None])
    return [losses, rest, torch.where(chunk.info.target < 0, 0, gradient.row_sums), gradient.column_sums]


def _score_vocab_shard(target: Target, chunk: Chunk, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """`_score` as the only rank of a sharded vocabulary."""
    shard = VocabShard(0, len(weight), len(weight), lambda own: own[None].clone(), lambda own: own)
    return _score(target, chunk._replace(shard=shard), weight, bias)


def _gemm_inputs(tokens: int, width: int, classes: int, dtype: torch.dtype = torch.bfloat16) -> list[Any]:
    gradient = varied_matrix(tokens, round_up(classes, BLOCK), dtype)
    gradient[:, classes:] = 0
    return [_chunk(tokens, width, classes, dtype), _weight(classes, width, dtype), gradient]


def _gradient_gemms(target: Target, chunk: Chunk, weight: Tensor, padded: Tensor) -> list[Tensor]:
    gemm, gradient = stages_for(target).gemm, padded[:, : len(weight)]
    hidden_grad, weight_grad = torch.empty_like(chunk.hidden), weight.clone()
    gemm(gradient, weight, None, hidden_grad, False, DynamicBounds(rows=chunk.live), target)
    gemm(gradient.t(), chunk.hidden, None, weight_grad, True, DynamicBounds(k=chunk.live), target)
    return [hidden_grad, weight_grad]


def _every_gemm(target: Target, chunk: Chunk, weight: Tensor, padded: Tensor) -> list[Tensor]:
    return _score(target, chunk, weight, None) + _gradient_gemms(target, chunk, weight, padded)


def _correction_inputs(tokens: int, width: int, classes: int) -> list[Any]:
    """A chunk and a weight, and then a vector for each of their sizes."""
    vectors = torch.randn(tokens), torch.randn(width), torch.randn(classes)
    return [_chunk(tokens, width, classes, torch.bfloat16), varied_matrix(classes, width), *vectors]


def _move_rows(target: Target, chunk: Chunk, weight: Tensor, own: Tensor, center: Tensor, _: Tensor) -> list[Tensor]:
    stages, uncorrected, corrected = stages_for(target), torch.empty_like(chunk.hidden), torch.empty_like(chunk.hidden)
    stages.scatter(uncorrected, chunk, chunk.hidden, None, target)
    exact = ExactRows(own.flip(0), center, own, weight, own.roll(1))
    stages.scatter(corrected, chunk, chunk.hidden.float(), exact, target)
    return [uncorrected, corrected, stages.gather(weight, chunk.info.target, center, target)]


def _center(target: Target, chunk: Chunk, weight: Tensor, own: Tensor, center: Tensor, _: Tensor) -> list[Tensor]:
    result = stages_for(target).quantize_centered(weight, center.to(weight.dtype), target)
    return raw_buffers([result])


def _exact_terms(
    target: Target, chunk: Chunk, weight: Tensor, own: Tensor, center: Tensor, sums: Tensor
) -> list[Tensor]:
    out = weight.clone()
    stages_for(target).add_exact_terms(out, sums, center, own, chunk.hidden, chunk.info.target, target)
    return [out]


_any = partial(Workload, family="head", checked=_CHECKED, timed=_TIMED, persistent=True)
high_precision_workload = partial(
    _any,
    unsupported_reason=non_fp8_unsupported_reason,
    way_around='use a Linear and cross_entropy in place of the fused head, and leave "head" out of convert\'s fuse',
)
fp8_workload = partial(_any, way_around="keep the head out of FP8, with BlockScaling(head=False)")

WORKLOADS = [
    *in_triton_and_gluon(
        high_precision_workload(
            name="head's logits and gradient",
            inputs=score_inputs,
            call=_score,
            tunes={"head_logits": _GEMM, "head_losses": _LOSSES, "head_gradient": HEAVY_TILE},
            tolerance=0.05,  # The logits pass through float16 on their way.
        )
    ),
    high_precision_workload(
        name="head's share of the classes",
        inputs=partial(score_inputs, options=EVERY_OPTION),
        call=_score_vocab_shard,
        timed=(),
        checks=("head_losses",),
        tolerance=0.05,
    ),
    high_precision_workload(
        name="head's GEMMs", inputs=_gemm_inputs, call=_gradient_gemms, tunes={"head_product": _GEMM}
    ),
    high_precision_workload(
        name="head in float32",
        inputs=partial(_gemm_inputs, dtype=torch.float32),
        call=_every_gemm,
        timed=(2048, 2048, 16_000),
        tunes={"head_gemm_32": _GEMM_32},
        tolerance=2e-3,
    ),
    high_precision_workload(
        name="head's rows",
        inputs=_correction_inputs,
        call=_move_rows,
        checked=(32, 4112, 48),
        tunes={"head_rows": _ROWS},
    ),
    *in_triton_and_gluon(
        fp8_workload(
            name="head's gradient in FP8",
            inputs=score_inputs,
            call=partial(_score, fp8=True),
            tunes={"head_gradient_fp8": LIGHT_TILE},
            checks=("head_logits",),
            tolerance=FP8_TOLERANCE,
        )
    ),
    *in_triton_and_gluon(
        fp8_workload(
            name="head's gradient in FP8, every option",
            inputs=partial(score_inputs, options=EVERY_OPTION),
            call=partial(_score, fp8=True),
            timed=(),
            checks=("head_gradient",),
            tolerance=FP8_TOLERANCE,
        )
    ),
    *in_triton_and_gluon(
        fp8_workload(
            name="frozen head's gradient in FP8",
            inputs=score_inputs,
            call=_score_frozen,
            timed=(),
            checks=("head_logits",),
            tolerance=FP8_TOLERANCE,
        )
    ),
    fp8_workload(
        name="head's centered weight",
        inputs=_correction_inputs,
        call=_center,
        tunes={"head_center": LIGHT_TILE},
        tolerance=0,
    ),
    fp8_workload(
        name="head's exact terms",
        inputs=_correction_inputs,
        call=_exact_terms,
        checked=(64, 2064, 37),
        tunes={"head_exact_terms": _EXACT_TERMS},
    ),
]
