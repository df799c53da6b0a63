"""The two passes over the classes, a chunk at a time, with all the tokens in each chunk.

Forward finds each token's normalizer, so backward can take the classes in any chunks: it writes each row of the
weight's gradient once, and quantizes the weight a chunk at a time.

Backward needs the logits again. Forward leaves as many as fit in the memory of the weight's gradient, which has no
other use until then, and backward computes only the rest. They lie one chunk of rows ahead of the rows that backward
writes, so each is read before it is overwritten.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.ops.linear_cross_entropy.stages import Chunk, Needs, Stages
from quantlib.ops.token_log_probs.formulas import merge
from quantlib.ops.token_log_probs.grad_gemms import FP8Gemms, HighPrecisionGemms
from quantlib.ops.token_log_probs.stages import ClassStages, Head, RowTerms, StoredLogits, Wanted
from quantlib.quantize.quantizer import Quantizer
from quantlib.target import Target


class Kept(NamedTuple):
    """The first classes' logits, between forward and backward."""

    weight_grad: Tensor  # whose memory holds their `gaps`
    tops: Tensor


def chunk_classes(class_bytes: int, workspace_bytes: int, target: Target) -> int:
    """The length of a chunk that fits the workspace."""
    most = workspace_bytes // class_bytes
    if most < BLOCK:
        raise ValueError(
            f"token_log_probs: workspace_bytes is {workspace_bytes:,}, but the smallest chunk, {BLOCK} classes, takes "
            f"{BLOCK * class_bytes:,} on this device. Allow at least that, or pass fewer tokens."
        )
    # The first fills the last wave of a GEMM's 128x256 tiles, if its other side is a multiple of 1,024.
    multiples = math.lcm(2 * BLOCK, 64 * max(target.sms, 1)), 2 * BLOCK, BLOCK
    return next(most // multiple * multiple for multiple in multiples if multiple <= most)


def _slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


class ClassLoop:
    """Both passes for one chunk of all the tokens. `quantizer` is that of the hidden states, or None for no FP8."""

    def __init__(
        self,
        chunk: Chunk,
        head: Head,
        quantizer: Quantizer | None,
        workspace_bytes: int,
        stages: tuple[Stages, ClassStages],
        target: Target,
    ) -> None:
        self.chunk, self.head, self._quantizer, self._target = chunk, head, quantizer, target
        self._head_stages, self._stages = stages
        self._rows, self._classes = len(chunk.hidden), len(head.weight)
        self._dtype = torch.float32 if head.weight.dtype == torch.float32 and quantizer is None else torch.float16
        self._step, self._forward_step = (
            chunk_classes(
                int(self._rows * self._stages.bytes_per_logit(size)) + head.weight.shape[1], workspace_bytes, target
            )
            for size in (self._dtype.itemsize, 0)
        )

    def room_to_keep(self, grad_dtype: torch.dtype) -> Kept | None:
        """None unless the logits would fill the gradient's memory, so that keeping them never takes more."""
        weight = self.head.weight
        row_bytes, class_bytes = weight.shape[1] * grad_dtype.itemsize, self._rows * self._dtype.itemsize
        blocks = (self._classes - self._step) * row_bytes // class_bytes // BLOCK
        if class_bytes < row_bytes or blocks <= 0:
            return None
        tops = weight.new_empty((blocks, self._rows), dtype=torch.float32)
        return Kept(torch.empty_like(weight, dtype=grad_dtype), tops)

    def _chunks(self, kept: Kept | None, step: int) -> list[tuple[slice, StoredLogits | None]]:
        """The kept chunks with their logits, and then the other classes in chunks of `step`."""
        count, chunks = 0, []
        if kept is not None:
            count, gaps = len(kept.tops) * BLOCK, kept.weight_grad[self._step :].view(-1).view(self._dtype)
            for part in _slices(0, count, self._step):
                room = gaps[part.start * self._rows : part.stop * self._rows]
                tops = kept.tops[part.start // BLOCK : part.stop // BLOCK]
                chunks.append((part, StoredLogits(room, tops, self._quantizer is not None)))
        return [*chunks, *((part, None) for part in _slices(count, self._classes, step))]

    def summarize(self, wanted: Wanted, kept: Kept | None) -> tuple[Tensor, Tensor]:
        """The stacked `Summary` of every rank's classes but the label, and the label's logit."""
        chunk, head = self.chunk, self.head
        own = chunk.hidden.new_zeros(self._rows, dtype=torch.float32)
        parts = [
            self._stages.summarize(chunk, head.part(classes), wanted, own, stored, self._target)
            for classes, stored in self._chunks(kept, self._forward_step)
        ]
        summary = merge(torch.stack(parts), head.scale)
        if chunk.shard is None:
            return summary, own
        return merge(chunk.shard.all_gather(summary), head.scale), chunk.shard.all_reduce(own)

    def _recompute(self, head: Head) -> StoredLogits:
        gaps = head.weight.new_empty(self._rows * round_up(len(head.weight), BLOCK), dtype=self._dtype)
        tops = gaps.new_empty((ceil_div(len(head.weight), BLOCK), self._rows), dtype=torch.float32)
        stored = StoredLogits(gaps, tops, self._quantizer is not None)
        self._stages.store(self.chunk, head, stored, self._target)
        return stored

    def gradients(self, terms: RowTerms, dtypes: list[torch.dtype | None], kept: Kept | None) -> list[Tensor]:
        """The gradients of the hidden states, the weight and the bias, for those that are given a dtype."""
        chunk, weight, needs = self.chunk, self.head.weight, Needs(*(dtype is not None for dtype in dtypes))
        common = chunk, weight, needs, self._head_stages, self._target
        gemms: Any = (
            HighPrecisionGemms(*common) if self._quantizer is None else FP8Gemms(*common, terms, self._quantizer)
        )
        if needs.weight:
            weight_grad = torch.empty_like(weight, dtype=dtypes[1]) if kept is None else kept.weight_grad
        grads, bias_grads = [], []
        for classes, stored in self._chunks(kept, self._step):
            head = self.head.part(classes)
            gradient, bias_grad = self._stages.gradient(
                chunk, head, stored or self._recompute(head), terms, needs.bias, self._target
            )
            if needs.hidden:
                gemms.add_to_hidden(gradient, classes)
            if needs.weight:
                gemms.write_weight(gradient, weight_grad[classes])
            if bias_grad is not None:
                bias_grads.append(bias_grad)
            gemms.note(gradient)
            del gradient  # The next chunk takes its memory.
        if needs.hidden:  # The ranks' parts of it are large terms that cancel.
            dtype = dtypes[0] if chunk.shard is None else torch.float32
            out = weight.new_empty((len(chunk.tokens), weight.shape[1]), dtype=dtype)
            gemms.finish_hidden(out)
            grads.append(out if chunk.shard is None else chunk.shard.all_reduce(out).to(dtypes[0]))
        if needs.weight:
            gemms.finish_weight(weight_grad)
            grads.append(weight_grad)
        return [*grads, torch.cat(bias_grads).to(dtypes[2])] if needs.bias else grads
