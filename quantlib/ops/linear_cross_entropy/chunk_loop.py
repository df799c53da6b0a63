"""One pass over the tokens, a chunk at a time, for the losses and every gradient.

A chunk's logits exist only while it is worked on, so its gradients are computed right away and nothing is multiplied
twice. The kept tokens are moved to the front, and the kernels read on the device where they end: ignored tokens cost
little, and the host never waits to learn how many there are.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.ops.cross_entropy.labels import LabelInfo, VocabShard
from quantlib.ops.linear_cross_entropy.grad_gemms import FP8Gemms, HighPrecisionGemms
from quantlib.ops.linear_cross_entropy.stages import Chunk, Needs, Stages
from quantlib.quantize.quantizer import Quantizer
from quantlib.target import Target

# Each chunk rounds the weight's gradient again. In bfloat16, this many roundings add an error of about 0.3%.
_MOST_ROUNDINGS = 8
# A chunk's hidden states and their gradient, in all their forms, take up to this many bytes a value.
_BYTES_PER_HIDDEN_VALUE = 12


def chunk_rows(tokens: int, weight: Tensor, workspace_bytes: int, stages: Stages, shard: VocabShard | None) -> int:
    """The length of the fewest equal chunks that fit the workspace, on every rank."""
    classes, width = round_up(len(weight) if shard is None else shard.most, BLOCK), round_up(weight.shape[1], BLOCK)
    block_bytes = int(BLOCK * (classes * stages.bytes_per_logit(weight.itemsize) + width * _BYTES_PER_HIDDEN_VALUE))
    if workspace_bytes < block_bytes:
        raise ValueError(
            f"linear_cross_entropy: workspace_bytes is {workspace_bytes:,}, but the smallest chunk, {BLOCK} tokens, "
            f"takes {block_bytes:,} on this device. Allow at least that."
        )
    blocks = ceil_div(tokens, BLOCK)
    return BLOCK * ceil_div(blocks, ceil_div(blocks, workspace_bytes // block_bytes))


def kept_first(labels: Tensor) -> Tensor:
    """The tokens' order, with the ignored ones last."""
    return (labels < 0).to(torch.uint8).argsort(stable=True)


def chunks_of(
    hidden: Tensor, info: LabelInfo, order: Tensor, rows: int, stages: Stages, target: Target, shard: VocabShard | None
) -> Iterator[Chunk]:
    tokens = len(order)
    padding = 0, -tokens % BLOCK
    labels = F.pad(info.target[order], padding, value=-1)
    upstream = None if info.upstream is None else F.pad(info.upstream[order], padding)
    sources = torch.where(labels < 0, -1, F.pad(order, padding))
    # At least one block is live, so that the first chunk writes every result.
    end = (labels[::BLOCK] >= 0).sum(dtype=torch.int32).clamp(min=1) * BLOCK
    for start in range(0, tokens, rows):
        part = slice(start, start + rows)
        own = info._replace(target=labels[part], upstream=None if upstream is None else upstream[part])
        live = (end - start).clamp(0, len(own.target))
        yield Chunk(stages.gather(hidden, sources[part], None, target), own, order[part], live, shard)


def run_chunk_loop(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    info: LabelInfo,
    grad_dtypes: tuple[torch.dtype | None, ...],
    quantizer: Quantizer | None,
    workspace_bytes: int,
    stages: Stages,
    target: Target,
    shard: VocabShard | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each token's loss, and the gradients of `hidden`, `weight` and `bias`, for those that are given a dtype.

    There is at least one token. `quantizer` is that of the hidden states, or None for no FP8.
    """
    hidden_dtype, weight_dtype, _ = grad_dtypes
    needs = Needs(*(dtype is not None for dtype in grad_dtypes))
    labels = info.target if shard is None else shard.labels(info.target, len(weight), -1)
    gemms: Any = (
        HighPrecisionGemms(stages, target, weight)
        if quantizer is None
        else FP8Gemms(stages, target, weight, quantizer, labels)
    )
    rows = chunk_rows(len(hidden), weight, workspace_bytes, stages, shard)
    total_dtype = weight_dtype if len(hidden) <= _MOST_ROUNDINGS * rows else torch.float32

    order = kept_first(info.target)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    hidden_grad = None
    if hidden_dtype is not None:  # The ranks' parts of it are large terms that cancel.
        hidden_grad = hidden.new_empty(hidden.shape, dtype=hidden_dtype if shard is None else torch.float32)
    weight_grad = bias_grad = None
    chunks_left = ceil_div(len(hidden), rows)
    for chunk in chunks_of(hidden, info, order, rows, stages, target, shard):
        scores = stages.score(chunk, weight, bias, needs, quantizer is not None, target)
        losses.index_copy_(0, chunk.tokens, scores.losses[: len(chunk.tokens)])
        if needs.hidden:
            gemms.hidden_grad(chunk, scores.gradient, hidden_grad)
        if needs.weight:
            gemms.keep(chunk, scores.gradient)
        if scores.bias_grad is not None:
            bias_grad = scores.bias_grad if bias_grad is None else bias_grad + scores.bias_grad
        del scores, chunk  # The weight's gradient or the next chunk takes their memory.
        chunks_left -= 1
        if needs.weight:
            weight_grad = gemms.weight_grad(weight_grad, total_dtype, chunks_left)
    if weight_grad is not None:
        gemms.finish(weight_grad, hidden, order)
        del gemms
        weight_grad = weight_grad.to(weight_dtype)
    if hidden_grad is not None and shard is not None:
        hidden_grad = shard.all_reduce(hidden_grad).to(hidden_dtype)
    return losses, hidden_grad, weight_grad, bias_grad
