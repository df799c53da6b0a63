"""The two passes over the classes, a chunk at a time, with all the tokens in each chunk.

Forward finds each token's normalizer, so backward can take the classes in any chunks: it writes each row of the
weight's gradient once, and quantizes the weight a chunk at a time.

Backward needs the logits again. Forward keeps those of the first classes, as many as fit four fifths of the workspace,
and backward computes the rest. It never writes to the kept ones, so compilers and a second backward can use them too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div, round_up
from quantlib.ops.linear_cross_entropy.stages import Chunk, Needs, Stages
from quantlib.ops.token_log_probs.formulas import merge
from quantlib.ops.token_log_probs.grad_gemms import FP8Gemms, HighPrecisionGemms
from quantlib.ops.token_log_probs.stages import ClassStages, Head, RowTerms, StoredLogits, Wanted
from quantlib.quantize.quantizer import Quantizer
from quantlib.target import Target

_SHARES = 5  # of the workspace. One is for the chunk in hand.


def stored_dtype(dtype: torch.dtype, fp8: bool) -> torch.dtype:
    return torch.float32 if dtype == torch.float32 and not fp8 else torch.float16


def _block_bytes(rows: int, dtype: torch.dtype) -> int:
    """The size of the `StoredLogits` of 128 classes."""
    return rows * (BLOCK * dtype.itemsize + 4)


def kept_bytes(tokens: int, classes: int, dtype: torch.dtype, workspace_bytes: int) -> int | torch.SymInt:
    """The room for the kept logits. It compares no sizes, since they may be symbolic."""
    every = ceil_div(classes, BLOCK) * _block_bytes(round_up(tokens, BLOCK), dtype)
    most = workspace_bytes // _SHARES * (_SHARES - 1)
    # The smaller, with no comparison: torch 2.11 turns `sym_min` into a guard when it loads a cached graph.
    return (every + most - abs(every - most)) // 2


def chunk_classes(class_bytes: int, workspace_bytes: int, target: Target) -> int:
    """The length of a chunk that fits its share of the workspace."""
    most = workspace_bytes // _SHARES // class_bytes
    if most < BLOCK:
        raise ValueError(
            f"token_log_probs: workspace_bytes is {workspace_bytes:,}, but these tokens need "
            f"{_SHARES * BLOCK * class_bytes:,} on this device. Allow at least that, or pass fewer tokens."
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
        self._dtype = stored_dtype(head.weight.dtype, quantizer is not None)
        # The chunks' lengths where backward computes the logits, where they are kept, and where forward drops them.
        self._recomputed_step, self._kept_step, self._forward_step = (
            chunk_classes(self._class_bytes(matrices), workspace_bytes, target) for matrices in (2, 1, 0)
        )

    def _class_bytes(self, matrices: int) -> int:
        per_logit = self._stages.bytes_per_logit(matrices * self._dtype.itemsize)
        return int(self._rows * per_logit) + self.head.weight.shape[1]  # The last is for the weight in FP8.

    def _stored_in(self, room: Tensor) -> StoredLogits:
        """The logits of as many blocks as fill these bytes."""
        size = len(room) // _block_bytes(self._rows, self._dtype) * self._rows * 4
        tops, gaps = room[:size].view(torch.float32), room[size:].view(self._dtype)
        return StoredLogits(gaps.view(self._rows, -1), tops.view(-1, self._rows))

    def _chunks(self, kept: Tensor, step: int) -> list[tuple[slice, StoredLogits | None]]:
        """The kept chunks with their logits, and then the other classes in chunks of `step`."""
        size = _block_bytes(self._rows, self._dtype)
        count = min(len(kept) // size * BLOCK, self._classes)
        chunks: list[tuple[slice, StoredLogits | None]] = [
            (part, self._stored_in(kept[part.start // BLOCK * size : ceil_div(part.stop, BLOCK) * size]))
            for part in _slices(0, count, self._kept_step)
        ]
        return chunks + [(part, None) for part in _slices(count, self._classes, step)]

    def summarize(self, wanted: Wanted, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The stacked `Summary` of every rank's classes but the label, and the label's logit. It fills `kept`."""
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
        size = ceil_div(len(head.weight), BLOCK) * _block_bytes(self._rows, self._dtype)
        stored = self._stored_in(head.weight.new_empty(size, dtype=torch.uint8))
        self._stages.store(self.chunk, head, stored, self._target)
        return stored

    def gradients(self, terms: RowTerms, dtypes: list[torch.dtype | None], kept: Tensor) -> list[Tensor]:
        """The gradients of the hidden states, the weight and the bias, for those that are given a dtype."""
        chunk, weight, needs = self.chunk, self.head.weight, Needs(*(dtype is not None for dtype in dtypes))
        common = chunk, weight, needs, self._head_stages, self._target
        gemms: Any = (
            HighPrecisionGemms(*common) if self._quantizer is None else FP8Gemms(*common, terms, self._quantizer)
        )
        if needs.weight:
            weight_grad = torch.empty_like(weight, dtype=dtypes[1])
        grads, bias_grads = [], []
        for classes, stored in self._chunks(kept, self._recomputed_step):
            head = self.head.part(classes)
            gradient, bias_grad = self._stages.gradient(
                chunk,
                head,
                stored or self._recompute(head),
                terms,
                needs.bias,
                self._quantizer is not None,
                self._target,
            )
            if needs.hidden:
                gemms.add_to_hidden(gradient, classes)
            if needs.weight:
                gemms.write_weight(gradient, classes, weight_grad)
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
