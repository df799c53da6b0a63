"""`torch.ops.quantlib.token_statistics` and its backward: the reference for CPU tensors, the kernels for all others."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.custom_ops import define_op
from quantlib.formats import BLOCK, round_up
from quantlib.ops.cross_entropy.labels import Options, VocabShard, count_labels
from quantlib.ops.linear_cross_entropy.chunk_loop import chunks_of, kept_first
from quantlib.ops.linear_cross_entropy.op import QUANTIZERS, as_operand, stages_for, unpad
from quantlib.ops.token_log_probs import formulas, reference
from quantlib.ops.token_log_probs.class_loop import ClassLoop, kept_bytes, stored_dtype
from quantlib.ops.token_log_probs.stages import ClassStages, Head, Wanted
from quantlib.target import Target, target_of


class Arguments(NamedTuple):
    """The last arguments of both ops."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    scale: Tensor  # It is on the device, so that a compiled graph takes any temperature.
    needs: list[bool]  # the gradients of the first three
    dtype: torch.dtype
    fp8_height: int
    workspace_bytes: int
    ignore_index: int
    softcap: float  # before the scale, and 0 for none


_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor scale, bool[] needs, ScalarType dtype, "
    "int fp8_height, SymInt workspace_bytes, int ignore_index, float softcap"
)


def class_stages_for(target: Target) -> ClassStages:
    if target.vendor == "cpu":
        return reference
    from quantlib.ops.token_log_probs.triton import launch  # Triton may be absent.

    return launch


def _uses_fp8(call: Arguments) -> bool:
    return call.fp8_height > 0 and any(call.needs[:2])


def _loop(call: Arguments, shard: VocabShard | None) -> ClassLoop:
    target, quantizer = target_of(call.hidden.device), QUANTIZERS[call.fp8_height if _uses_fp8(call) else 0]
    stages = stages_for(target, quantizer is not None, "token_log_probs")
    first, classes = (0, len(call.weight)) if shard is None else (shard.first, shard.classes)
    info = count_labels(call.labels, classes, None, None, Options(call.ignore_index, False, 0.0, 0.0, 0.0), target)
    hidden, rows = as_operand(call.hidden, call.dtype), round_up(len(call.hidden), BLOCK)
    (chunk,) = chunks_of(hidden, info, kept_first(info.target), rows, stages, target, shard)
    bias = None if call.bias is None else call.bias.float().contiguous()
    head = Head(as_operand(call.weight, call.dtype), bias, first, call.softcap, call.scale)
    return ClassLoop(chunk, head, quantizer, call.workspace_bytes, (stages, class_stages_for(target)), target)


def _room_to_keep(call: Arguments) -> Tensor:
    dtype = stored_dtype(call.dtype, _uses_fp8(call))
    size = kept_bytes(call.hidden.shape[0], call.weight.shape[0], dtype, call.workspace_bytes) if any(call.needs) else 0
    return call.hidden.new_empty(size, dtype=torch.uint8)


def _empty_statistics(wanted: list[bool], *arguments: Any) -> list[Tensor]:
    call, names = Arguments(*arguments), [name for name, asked in zip(Wanted._fields, wanted, strict=True) if asked]
    dtypes = torch.float32, *(torch.int64 if name == "predictions" else torch.float32 for name in names)
    state = call.hidden.new_empty((len(formulas.RowState._fields), call.hidden.shape[0]), dtype=torch.float64)
    return [state, _room_to_keep(call), *(state.new_empty(state.shape[1], dtype=dtype) for dtype in dtypes)]


def _statistics(wanted: list[bool], *arguments: Any, shard: VocabShard | None = None) -> list[Tensor]:
    """The state and the kept logits for backward, then the log-probabilities and the wanted results."""
    call, asked = Arguments(*arguments), Wanted(*wanted)
    if len(call.hidden) == 0:
        return _empty_statistics(wanted, *arguments)
    loop, kept = _loop(call, shard), _room_to_keep(call)
    labels, order = loop.chunk.info.target, loop.chunk.tokens
    classes = len(call.weight) if shard is None else shard.classes
    state, values = formulas.results(*loop.summarize(asked, kept), labels, call.scale, classes, asked)
    results, ignored = [state[:, : len(order)].contiguous(), kept], labels < 0
    for value in values:
        value, filler = (value.float(), 0) if value.is_floating_point() else (value, call.ignore_index)
        value = value.masked_fill_(ignored, filler)[: len(order)]
        results.append(torch.empty_like(value).index_copy_(0, order, value))
    return results


def _empty_gradients(state: Tensor, kept: Tensor, upstream: Tensor, *arguments: Any) -> list[Tensor]:
    call = Arguments(*arguments)
    return [x.new_empty(x.shape) for x, needed in zip(call[:3], call.needs, strict=True) if x is not None and needed]


def _gradients(
    state: Tensor, kept: Tensor, upstream: Tensor, *arguments: Any, shard: VocabShard | None = None
) -> list[Tensor]:
    """The needed gradients, from the stacked ones of the log-probabilities and the entropy."""
    call = Arguments(*arguments)
    if len(call.hidden) == 0:
        return [grad.zero_() for grad in _empty_gradients(state, kept, upstream, *arguments)]
    loop = _loop(call, shard)
    chunk, padding = loop.chunk, (0, -len(call.hidden) % BLOCK)
    fp16 = call.dtype == torch.float16 and not _uses_fp8(call)
    state, upstream = F.pad(state, padding), F.pad(upstream[:, chunk.tokens].double(), padding)
    terms = formulas.row_terms(state, upstream, chunk.info.target >= 0, loop.head, fp16)
    dtypes = [x.dtype if x is not None and needed else None for x, needed in zip(call[:3], call.needs, strict=True)]
    return [unpad(grad, call.weight.shape[1]) for grad in loop.gradients(terms, dtypes, kept)]


# The name, the arguments, the function and the fake of each op.
FORWARD = "token_statistics", f"bool[] wanted, {_ARGUMENTS}", _statistics, _empty_statistics
BACKWARD = "token_gradients", f"Tensor state, Tensor kept, Tensor upstream, {_ARGUMENTS}", _gradients, _empty_gradients
token_statistics, token_gradients = (
    define_op(f"{name}({schema}) -> Tensor[]", run, fake) for name, schema, run, fake in (FORWARD, BACKWARD)
)
