"""The head's stages on a GPU. `stages.py` says what each computes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from quantlib.custom_ops import empty_buffers
from quantlib.formats import BLOCK, E4M3, SUBCHANNEL, TILE, ScalingFormat, ceil_div, round_up
from quantlib.launch import launch
from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.cross_entropy.labels import Options
from quantlib.ops.linear_cross_entropy.stages import (
    Chunk,
    ExactRows,
    HighPrecisionGradient,
    Needs,
    Scores,
    SplitGradient,
)
from quantlib.ops.linear_cross_entropy.triton.exponentials import scales_kernel
from quantlib.ops.linear_cross_entropy.triton.gemm import logits_kernel, product_kernel
from quantlib.ops.linear_cross_entropy.triton.rows import (
    center_kernel,
    exact_terms_kernel,
    gather_kernel,
    scatter_kernel,
)
from quantlib.ops.linear_cross_entropy.triton.softmax import (
    gradient_kernel,
    losses_kernel,
    own_statistics_kernel,
    shared_losses_kernel,
)
from quantlib.quantize.source import HOPPER_TILE
from quantlib.target import Target, gluon_unsupported_reason
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import Config, config_for


class _ChunkLogits(NamedTuple):
    """A chunk's logits and what is known of them: the first arguments of `gradient_kernel`."""

    stored: Tensor
    stored_t: Tensor | None
    live: Tensor
    labels: Tensor
    class_weight: Tensor | None
    block_lse: Tensor
    results: Tensor
    bias_sums: Tensor | None


def bytes_per_logit(itemsize: int) -> float:
    return itemsize + 6 * 4 / BLOCK  # Up to six statistics and scales for each block.


def gather(source: Tensor, index: Tensor, center: Tensor | None, target: Target) -> Tensor:
    config, out = config_for("head_rows", target), source.new_empty((len(index), source.shape[1]))
    launch(gather_kernel, len(index), config, (source, index, center, out), (source.shape[1], config.tile_n))
    return out


def scatter(out: Tensor, chunk: Chunk, result: Tensor, exact: ExactRows | None, target: Target) -> None:
    config = config_for("head_rows", target)
    labels = chunk.info.target if exact is None else chunk.labels(len(exact.weight), 0)
    tensors = out, chunk.tokens, labels, result, *(exact or [None] * 5)
    launch(scatter_kernel, len(chunk.tokens), config, tensors, (out.shape[1], config.tile_n))


def gemm_config(kernel: str, operand: Tensor, target: Target) -> Config:
    return config_for("head_gemm_32" if operand.dtype == torch.float32 else kernel, target)


def launch_gemm(
    kernel: Any,
    config: Config,
    shape: tuple[int, int],
    operands: list[tuple[Tensor, list[int]]],
    tensors: tuple[Tensor | None, ...],
    scalars: tuple[Hashable, ...],
    target: Target,
) -> None:
    """Launch a GEMM. `shape` is the result's, and each operand comes with the box that a step loads."""
    tiles = ceil_div(shape[0], config.tile_m) * ceil_div(shape[1], config.tile_n)
    precision = "tf32x3" if target.vendor == "nvidia" and operands[0][0].dtype == torch.float32 else "ieee"
    scalars = *scalars, config.tma, precision, config.tile_m, config.tile_n, config.tile_k
    descriptors = tuple(TensorDescriptor.from_tensor(*operand) for operand in operands if config.tma)
    pointers = (matrix for matrix, _ in operands if not config.tma)
    launch(kernel, min(tiles, config.resident * target.sms), config, (*pointers, *tensors), scalars, descriptors)


def _half_of_logits(hidden: Tensor, classes: int) -> Tensor:
    """Room for half of a chunk's logits, which starts at a multiple of 128 bytes whatever the allocator gives."""
    size = len(hidden) * round_up(classes, BLOCK) // 2
    room = hidden.new_empty(size + 64, dtype=torch.float16)
    return room.narrow(0, -room.data_ptr() % 128 // 2, size).view(len(hidden), -1)


def _logits(
    hidden: Tensor, weight: Tensor, inputs: tuple[Any, ...], outputs: tuple[Any, ...], softcap: float, target: Target
) -> None:
    if weight.itemsize == 2 and gluon_unsupported_reason(target) is None:
        from quantlib.ops.linear_cross_entropy.triton.hopper_logits import launch_logits

        return launch_logits(hidden, weight, inputs, outputs, softcap, target)
    config, shape = gemm_config("head_logits", weight, target), (len(hidden), len(weight))
    operands = [(hidden, [config.tile_m, config.tile_k]), (weight, [config.tile_n, config.tile_k])]
    scalars = *shape, weight.shape[1], softcap, softcap > 0
    launch_gemm(logits_kernel, config, shape, operands, (*inputs, *outputs), scalars, target)


def score(chunk: Chunk, weight: Tensor, bias: Tensor | None, needs: Needs, fp8: bool, target: Target) -> Scores:
    hidden, info, _, live, shard = chunk
    labels = chunk.labels(len(weight), round_up(len(weight), 2 * BLOCK))  # No tile holds another rank's.
    options, rows, classes = info.options, len(hidden), len(weight)
    stored = stored_t = None
    if fp8 and not (needs.weight or needs.bias or options.label_smoothing or options.softcap):
        stored = hidden.new_empty((rows, round_up(classes, BLOCK)), dtype=E4M3)
    elif fp8:  # Two allocations, since the transposed gradient may outlive the other.
        stored, stored_t = (_half_of_logits(hidden, classes) for _ in range(2))
    elif any(needs):
        dtype = torch.float32 if weight.dtype == torch.float32 else torch.float16
        stored = hidden.new_empty((rows, round_up(classes, BLOCK)), dtype=dtype)
    block_lse = hidden.new_empty((ceil_div(classes, BLOCK), rows), dtype=torch.float32)
    block_sums = torch.empty_like(block_lse) if options.label_smoothing else None

    smoothing_weight = None if block_sums is None else info.class_weight
    if smoothing_weight is not None and shard is not None:
        smoothing_weight = smoothing_weight[shard.first :][:classes].clone()
    inputs, outputs = (live, bias, smoothing_weight, labels), (stored, stored_t, block_lse, block_sums)
    _logits(hidden, weight, inputs, outputs, options.softcap, target)

    results = _row_terms(chunk, weight, bias, labels, (block_lse, block_sums), target)
    if stored is None:
        return Scores(results[0], None, None)

    bias_sums = block_lse.new_zeros((rows // BLOCK, classes)) if needs.bias else None
    logits = _ChunkLogits(stored, stored_t, live, labels, smoothing_weight, block_lse, results, bias_sums)
    gradient: SplitGradient | HighPrecisionGradient
    if stored.dtype == E4M3:
        gradient = _scaled_exponentials(logits, classes)
    elif fp8:
        gradient = _split_gradient(logits, classes, options, target)
    else:
        gradient = _high_precision_gradient(logits, classes, options, weight.dtype, target)
    return Scores(results[0], gradient, None if bias_sums is None else bias_sums.sum(0))


def _row_terms(
    chunk: Chunk, weight: Tensor, bias: Tensor | None, labels: Tensor, blocks: tuple[Tensor | None, ...], target: Target
) -> Tensor:
    hidden, info, _, _, shard = chunk
    options, rows, config = info.options, len(hidden), config_for("head_losses", target)
    results, sizes = hidden.new_empty((5, rows), dtype=torch.float32), (rows, *weight.shape)
    programs, constants = rows // config.tile_m, (options.softcap > 0, config.tile_m, config.tile_n)
    if shard is None:
        tensors = hidden, weight, bias, *info[1:], *blocks, results
        launch(losses_kernel, programs, config, tensors, (*sizes, *options[2:], *constants))
        return results
    tensors = hidden, weight, bias, labels, *blocks, results
    launch(own_statistics_kernel, programs, config, tensors, (*sizes, options.softcap, *constants))
    every = shard.all_gather(results[:3])
    flags = options.label_smoothing > 0, options.softcap > 0
    scalars = rows, len(every), shard.first, len(weight), shard.classes, *options[2:], *flags
    launch(shared_losses_kernel, rows // BLOCK, Config(warps=4), (every, *info[1:], results), scalars)
    return results


def _replace_logits(
    logits: _ChunkLogits,
    outputs: tuple[Tensor | None, ...],
    classes: int,
    options: Options,
    config: Config,
    target: Target,
) -> None:
    rows = len(logits.stored)
    flags = options.label_smoothing > 0, options.softcap > 0, config.interleave, target.casts_via_fp16
    programs = rows // BLOCK * ceil_div(classes, BLOCK)
    launch(gradient_kernel, programs, config, (*logits, *outputs), (rows, classes, options.softcap, *flags))


def _high_precision_gradient(
    logits: _ChunkLogits, classes: int, options: Options, dtype: torch.dtype, target: Target
) -> HighPrecisionGradient:
    unit, matrix = None, logits.stored.view(dtype)
    if dtype == torch.float16:
        mass, floor, miss = logits.results[2:].abs().amax(1)
        heaviest = 1 if logits.class_weight is None else logits.class_weight.abs().max()
        unit = torch.maximum(mass + floor * heaviest, miss).clamp(min=1e-30) / 2**15
    _replace_logits(logits, (unit, matrix, *[None] * 4), classes, options, config_for("head_gradient", target), target)
    return HighPrecisionGradient(matrix[:, :classes], unit)


def fp8_gradient_in(stored: Tensor, stored_t: Tensor, rows: int, classes: int) -> list[QuantizedTensor]:
    """The gradient and its transpose, still to be written, in the memory of two halves of 16-bit logits."""
    operands = []
    for half, shape in ((stored, (rows, classes)), (stored_t, (classes, rows))):
        (height, length), scale_shape = ScalingFormat(SUBCHANNEL).buffer_shapes(*shape)
        data = half.view(E4M3).view(-1, length)[:height]
        operands.append(QuantizedTensor(data, half.new_empty(scale_shape, dtype=torch.float32), shape, SUBCHANNEL))
    return operands


def _split_gradient(logits: _ChunkLogits, classes: int, options: Options, target: Target) -> SplitGradient:
    rows, block_lse = len(logits.stored), logits.block_lse
    assert logits.stored_t is not None
    rest, rest_t = fp8_gradient_in(logits.stored, logits.stored_t, rows, classes)
    column_sums = block_lse.new_zeros((rows // BLOCK, classes))
    simple = not (options.label_smoothing or options.softcap) and logits.bias_sums is None  # The rest take registers.
    outputs = rest._data, rest._scale, rest_t._data, rest_t._scale, column_sums
    if simple and gluon_unsupported_reason(target) is None:
        from quantlib.ops.linear_cross_entropy.triton.hopper_gradient import hopper_gradient_kernel

        tensors, tiles = (*logits[:3], block_lse, logits.results, *outputs), rows // BLOCK * ceil_div(classes, BLOCK)
        launch(hopper_gradient_kernel, tiles, HOPPER_TILE, tensors, (rows, classes))
    else:
        config = config_for("head_gradient_fp8" if simple else "head_gradient", target)
        _replace_logits(logits, (None, *outputs), classes, options, config, target)
    return SplitGradient(logits.results[4], rest, rest_t, block_lse.sum(0), column_sums.sum(0))


def _scaled_exponentials(logits: _ChunkLogits, classes: int) -> SplitGradient:
    data, block_lse, results, rows = logits.stored, logits.block_lse, logits.results, len(logits.stored)
    scales, unit = torch.empty_like(block_lse), block_lse.new_empty(rows)
    column_sums = block_lse.new_zeros((rows // BLOCK, classes))
    tensors = data, logits.live, block_lse, results, scales, unit, column_sums
    launch(scales_kernel, rows // BLOCK * len(block_lse), Config(warps=4), tensors, (rows, classes))
    rest = QuantizedTensor(data, scales, (rows, classes), SUBCHANNEL)
    return SplitGradient(results[4], rest, None, block_lse.sum(0), column_sums.sum(0), unit)


def gemm(
    a: Tensor, b: Tensor, unit: Tensor | None, out: Tensor, accumulate: bool, bounds: DynamicBounds, target: Target
) -> None:
    (m, k), n, transposed = a.shape, b.shape[1], a.stride(1) != 1
    config = gemm_config("head_product", b, target)
    left = (a.t(), [config.tile_k, config.tile_m]) if transposed else (a, [config.tile_m, config.tile_k])
    operands = [left, (b, [config.tile_k, config.tile_n])]
    scalars = m, n, k, left[0].stride(0), transposed, accumulate
    launch_gemm(product_kernel, config, (m, n), operands, (out, unit, *bounds), scalars, target)


def quantize_centered(weight: Tensor, center: Tensor, target: Target) -> QuantizedTensor:
    (classes, width), config = weight.shape, config_for("head_center", target)
    data, scale = empty_buffers(weight, ScalingFormat(TILE).buffer_layout(width, classes))
    scalars = classes, width // 8, config.interleave, target.casts_via_fp16
    launch(
        center_kernel, ceil_div(classes, BLOCK) * ceil_div(width, BLOCK), config, (weight, center, data, scale), scalars
    )
    return QuantizedTensor(data, scale, (width, classes), TILE)


def add_exact_terms(
    out: Tensor, sums: Tensor, center: Tensor, own: Tensor, hidden: Tensor, labels: Tensor, target: Target
) -> None:
    width, config = out.shape[1], config_for("head_exact_terms", target)
    # Sorted, not added with atomics: those would round a frequent token's row many times, in an order that varies.
    tensors, programs = (out, sums, center, own, hidden, *labels.sort(stable=True)), ceil_div(width, config.tile_n)
    scalars = len(labels), width // 8, config.tile_m, config.tile_n
    launch(exact_terms_kernel, len(labels) * programs, config, tensors, scalars)
