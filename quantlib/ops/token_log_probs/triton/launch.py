"""The stages on a GPU. `stages.py` says what each computes."""

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div
from quantlib.launch import launch
from quantlib.ops.linear_cross_entropy.stages import Chunk, HighPrecisionGradient
from quantlib.ops.linear_cross_entropy.triton.launch import fp8_gradient_in, gemm_config, launch_gemm
from quantlib.ops.token_log_probs.stages import Head, RestGradient, RowTerms, StoredLogits, Summary, Wanted
from quantlib.ops.token_log_probs.triton.gemm import block_sums_kernel, summary_kernel
from quantlib.ops.token_log_probs.triton.gradient import score_gradient_kernel
from quantlib.target import Target
from quantlib.tuning import config_for


def bytes_per_logit(matrices: int) -> float:
    return matrices + 6 * 4 / BLOCK  # A summary, or fewer scales and sums, for each block.


def _multiply(chunk: Chunk, head: Head, outputs: tuple[Tensor | None, ...], fields: int, target: Target) -> None:
    rows, (classes, width) = len(chunk.hidden), head.weight.shape
    config = gemm_config("head_logits", head.weight, target)
    operands = [(chunk.hidden, [config.tile_m, config.tile_k]), (head.weight, [config.tile_n, config.tile_k])]
    tensors = chunk.live, head.bias, chunk.info.target, head.scale, *outputs
    scalars = rows, head.first, classes, width, head.softcap, head.softcap > 0, fields
    launch_gemm(block_sums_kernel, config, (rows, classes), operands, tensors, scalars, target)


def summarize(
    chunk: Chunk, head: Head, wanted: Wanted, own: Tensor, stored: StoredLogits | None, target: Target
) -> Tensor:
    rows, blocks = len(chunk.hidden), ceil_div(len(head.weight), BLOCK)
    fields = 5 if wanted.mean_logits or wanted.log_sum_sq_probs else 3 if wanted.entropy else 2
    sums, tops = own.new_empty((fields, blocks, rows)), own.new_empty((blocks, rows)) if stored is None else stored.tops
    _multiply(chunk, head, (own, sums, tops, None if stored is None else stored.gaps), fields, target)
    config, out = config_for("head_summary", target), own.new_empty((len(Summary._fields), rows), dtype=torch.float64)
    tensors, scalars = (sums, tops, chunk.info.target, head.scale, out), (rows, head.first, blocks, fields)
    launch(summary_kernel, rows // config.tile_m, config, tensors, (*scalars, config.tile_m, config.tile_n))
    return out


def store(chunk: Chunk, head: Head, stored: StoredLogits, target: Target) -> None:
    _multiply(chunk, head, (None, None, stored.tops, stored.gaps), 0, target)


def gradient(
    chunk: Chunk, head: Head, stored: StoredLogits, terms: RowTerms, bias_grad: bool, fp8: bool, target: Target
) -> tuple[HighPrecisionGradient | RestGradient, Tensor | None]:
    (blocks, rows), classes = stored.tops.shape, len(head.weight)
    bias_sums = stored.tops.new_zeros((rows // BLOCK, classes)) if bias_grad else None
    simple = fp8 and not (head.softcap or bias_grad)  # The rest take registers.
    config = config_for("head_gradient_fp8" if simple else "head_gradient", target)

    def write(*outputs: Tensor | None) -> None:
        inputs = *stored, chunk.live, chunk.info.target, head.scale, *terms[:5], terms.unit
        scalars = rows, head.first, classes, head.softcap, head.softcap > 0, config.interleave, target.casts_via_fp16
        launch(score_gradient_kernel, rows // BLOCK * blocks, config, (*inputs, bias_sums, *outputs), scalars)

    result: HighPrecisionGradient | RestGradient
    if fp8:
        room = torch.empty_like(stored.gaps).view(2, -1)
        rest, rest_t = fp8_gradient_in(room[0], room[1], rows, classes)
        row_sums, column_sums = torch.empty_like(stored.tops), stored.tops.new_zeros((rows // BLOCK, classes))
        write(rest._data, rest._scale, rest_t._data, rest_t._scale, row_sums, column_sums)
        result = RestGradient(rest, rest_t, row_sums.sum(0), column_sums.sum(0))
    else:
        matrix = torch.empty_like(stored.gaps, dtype=head.weight.dtype)
        write(matrix, *[None] * 5)
        result = HighPrecisionGradient(matrix[:, :classes], terms.unit)
    return result, None if bias_sums is None else bias_sums.sum(0)
