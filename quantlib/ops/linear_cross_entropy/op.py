"""`torch.ops.quantlib.linear_cross_entropy`: the reference for CPU tensors, the kernels for all others."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.custom_ops import define_op
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK
from quantlib.ops.cross_entropy.labels import OPTIONS_SCHEMA, Options, VocabShard, count_labels
from quantlib.ops.linear_cross_entropy import reference
from quantlib.ops.linear_cross_entropy.chunk_loop import run_chunk_loop
from quantlib.ops.linear_cross_entropy.stages import Stages
from quantlib.quantize.quantizer import BlockQuantizer, SharedScaleQuantizer
from quantlib.target import Target, target_of, triton_unsupported_reason

# The quantizer of the hidden states, by the height of its blocks.
QUANTIZERS = {0: None, 1: SharedScaleQuantizer(), BLOCK: BlockQuantizer()}


def stages_for(target: Target, fp8: bool = False, caller: str = "linear_cross_entropy") -> Stages:
    if target.vendor == "cpu":
        return reference
    if reason := triton_unsupported_reason(target, fp8):
        way_out = (
            "Use F.cross_entropy" if triton_unsupported_reason(target, fp8=False) else "Use BlockScaling(head=False)"
        )
        raise UnsupportedError(f"{caller} {reason}. {way_out}, or move the tensors to the CPU.")
    from quantlib.ops.linear_cross_entropy.triton import launch  # Triton may be absent.

    return launch


def _grad_dtypes(hidden: Tensor, weight: Tensor, needs: list[bool]) -> tuple[torch.dtype | None, ...]:
    """The wanted gradients' dtypes. A loss scale arrives only in backward, so none may be float16."""
    dtypes = [t.dtype if t.dtype == torch.bfloat16 else torch.float32 for t in (hidden, weight)]
    return tuple(dtype if needed else None for dtype, needed in zip((*dtypes, torch.float32), needs, strict=True))


def empty_results(hidden: Tensor, weight: Tensor, needs: list[bool], *_: Any) -> list[Tensor]:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    wanted = zip(shapes, _grad_dtypes(hidden, weight, needs), strict=True)
    grads = [hidden.new_empty(shape, dtype=dtype) for shape, dtype in wanted if dtype is not None]
    return [hidden.new_empty(hidden.shape[0], dtype=torch.float32), *grads]


def as_operand(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix with contiguous rows that start at multiples of 16 bytes, as TMA needs. Zeros pad the width."""
    width = matrix.shape[1]
    matrix = matrix.to(dtype)
    if width % 8 or width == 0:
        matrix = F.pad(matrix, (0, 8 - width % 8))
    if matrix.stride() != (matrix.shape[1], 1) or matrix.data_ptr() % 16:
        matrix = matrix.new_empty(matrix.shape).copy_(matrix)
    return matrix


def run(
    hidden: Tensor,
    weight: Tensor,
    needs: list[bool],
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    dtype: torch.dtype,
    fp8_height: int,
    workspace_bytes: int,
    *options: Any,
    shard: VocabShard | None = None,
) -> list[Tensor]:
    """Each token's loss, then the gradients that `needs` names: of `hidden`, `weight` and `bias`."""
    classes, width, target = len(weight) if shard is None else shard.classes, weight.shape[1], target_of(hidden.device)
    quantizer = QUANTIZERS[fp8_height] if any(needs[:2]) else None
    stages = stages_for(target, quantizer is not None)
    if len(hidden) == 0:
        return [result.zero_() for result in empty_results(hidden, weight, needs)]
    losses, *grads = run_chunk_loop(
        as_operand(hidden, dtype),
        as_operand(weight, dtype),
        None if bias is None else bias.float().contiguous(),
        count_labels(labels, classes, class_weight, upstream, Options(*options), target),
        _grad_dtypes(hidden, weight, needs),
        quantizer,
        workspace_bytes,
        stages,
        target,
        shard,
    )
    return [losses, *(unpad(grad, width) for grad in grads if grad is not None)]


def unpad(grad: Tensor, width: int) -> Tensor:
    if grad.ndim == 1 or grad.shape[1] == width:
        return grad
    return grad.new_empty(len(grad), width).copy_(grad[:, :width])


ARGUMENTS = (
    "Tensor hidden, Tensor weight, bool[] needs, Tensor? bias, Tensor labels, Tensor? class_weight, Tensor? upstream, "
    f"ScalarType dtype, int fp8_height, SymInt workspace_bytes, {OPTIONS_SCHEMA}"
)
losses_and_gradients = define_op(f"linear_cross_entropy({ARGUMENTS}) -> Tensor[]", run, empty_results)
