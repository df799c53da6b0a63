"""From a router's top-k choices to rows in groups, and back. The kernels serve eager calls on a GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib._compat.dispatch import assert_async
from quantlib.custom_ops import needs_dispatcher
from quantlib.quantize.grouped.metadata import OUT_ROW, ROW, GroupMetadata, plan_groups
from quantlib.quantize.grouped.op import RowPermutation
from quantlib.target import target_of, triton_unsupported_reason

_NEGATIVE = "experts: the router chose a negative expert. Number them from 0."


class Routing(NamedTuple):
    """Each token's top-k rows. `permutation` sorts the (token, k) pairs by group, and `inverse` has each one's row."""

    permutation: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, permutation: Tensor, shape: torch.Size, shifts: Tensor | None = None) -> "Routing":
        """The routing of (tokens, top_k) pairs to packed rows, or to rows that lie `shifts` further."""
        rows = torch.arange(permutation.shape[0], device=permutation.device)
        inverse = torch.empty_like(permutation).scatter_(0, permutation, rows if shifts is None else rows + shifts)
        return cls(permutation, inverse.view(shape))

    def row_permutation(self) -> RowPermutation:
        return RowPermutation(self.permutation, self.inverse.shape[1])


def sort_topk_ids(topk_ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted expert ids, their permutation, and each expert's end offset. Ids past the last expert come last."""
    narrow = torch.int16 if count < 2**15 else torch.int32  # A radix sort takes a pass for each byte.
    expert_ids, permutation = topk_ids.flatten().long().clamp(-1, count).to(narrow).sort(stable=True)
    ends = torch.searchsorted(expert_ids, torch.arange(count + 1, device=topk_ids.device, dtype=narrow))
    assert_async(ends[0] == 0, _NEGATIVE)
    return expert_ids, permutation, ends[1:]


def _kernels_for(choices: Tensor, *others: Tensor) -> Any:
    if (
        needs_dispatcher(choices, *others)
        or not choices.numel()
        or triton_unsupported_reason(target_of(choices.device))
    ):
        return None
    from quantlib.quantize.grouped import routing_kernel  # Triton may be absent.

    return routing_kernel


def route(topk_ids: Tensor, count: int) -> tuple[GroupMetadata, Routing]:
    """The choices' groups and their routing, to aligned rows."""
    if kernels := _kernels_for(topk_ids):
        ends, earlier, valid = kernels.count_choices(topk_ids, count)
        assert_async(valid, _NEGATIVE)
        metadata = plan_groups(ends, topk_ids.numel(), aligned_out=True)
        return metadata, Routing(*kernels.place_choices(topk_ids, earlier, metadata))
    expert_ids, permutation, offsets = sort_topk_ids(topk_ids, count)
    metadata = plan_groups(offsets, permutation.shape[0], aligned_out=True)
    shifts = metadata.groups[:, OUT_ROW] - metadata.groups[:, ROW]
    return metadata, Routing.of(permutation, topk_ids.shape, shifts[expert_ids.int()])


def to_rows(weights: Tensor, routing: Routing, metadata: GroupMetadata) -> Tensor:
    """Each aligned row's routing weight in float32, and 0 for a group's padding."""
    if kernels := _kernels_for(weights, routing.permutation):
        return kernels.row_weights(weights, routing.permutation, metadata)
    zeros = weights.new_zeros(metadata.aligned_rows, dtype=torch.float32)
    return zeros.scatter_(0, routing.inverse.flatten(), weights.flatten().float())


def sum_to_choices(terms: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    """For each choice, the sum of its row's column of float32 `terms`."""
    if kernels := _kernels_for(routing.inverse, terms):
        return kernels.choice_sums(terms, routing.inverse, dtype)
    return terms.sum(0)[routing.inverse].to(dtype)
