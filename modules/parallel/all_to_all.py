"""Sends rows to the ranks that hold their experts, and the results back. Whatever feeds an FP8 GEMM goes as FP8."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.custom_ops import refuse_double_backward
from quantlib.modules.core.collectives import Collectives, as_bytes
from quantlib.modules.core.dtensor import shard_ranges
from quantlib.ops.moe_combine.op import combine
from quantlib.quantize.grouped.routing import Routing
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.requantize import dequantize_rows, stays_exact
from quantlib.recipes.recipe import GemmQuantizers

_REASON = "through the all-to-all. Run the experts on one rank"


class AllToAllPlan(NamedTuple):
    """How many rows go to each rank and come from it, and the local expert of each row that comes."""

    collectives: Collectives
    sent: list[int]
    received: list[int]
    experts: Tensor
    fwd_quantizer: Quantizer | None  # of the rows
    bwd_quantizer: Quantizer | None  # of their results' gradient
    sends_weights: bool  # whether each row's routing weight goes with it


def plan_all_to_all(
    ends: Tensor,
    collectives: Collectives,
    fwd_quantizer: Quantizer | None,
    bwd_quantizer: Quantizer | None,
    sends_weights: bool = False,
) -> AllToAllPlan:
    """Plan from the row at which each expert ends on this rank. The host waits here, to learn the transfers' sizes.

    A transfer is in high precision, and no weights are sent, if any rank needs that, such as the only one with a hook.
    """
    lengths = ends.diff(prepend=ends.new_zeros(1))
    refusals = (fwd_quantizer is None) + 2 * (bwd_quantizer is None) + 4 * (not sends_weights)
    table = collectives.all_gather(F.pad(lengths.long(), (0, 1), value=refusals))
    counts, parts = table.tolist(), shard_ranges(len(lengths), collectives.size)
    own = parts[collectives.rank]
    sent = [sum(counts[collectives.rank][part.start : part.stop]) for part in parts]
    received = [sum(row[own.start : own.stop]) for row in counts]
    experts = torch.arange(len(own), device=lengths.device).repeat(collectives.size)
    experts = experts.repeat_interleave(table[:, own.start : own.stop].flatten(), output_size=sum(received))
    refused = [any(row[-1] & bit for row in counts) for bit in (1, 2, 4)]
    quantizers = None if refused[0] else fwd_quantizer, None if refused[1] else bwd_quantizer
    return AllToAllPlan(collectives, sent, received, experts, *quantizers, not refused[2])


def transfer_quantizer(gemm: GemmQuantizers, wgrad_spec: Quantizer | torch.dtype | None) -> Quantizer | None:
    """The quantizer of a GEMM's rows, if the receiver can requantize them exactly, for that GEMM and for wgrad."""
    return gemm[0] if gemm and stays_exact(gemm[0], gemm[0]) and stays_exact(gemm[0], wgrad_spec) else None


def _send(
    x: Tensor, tokens: Tensor | None, quantizer: Quantizer | None, dtype: torch.dtype, plan: AllToAllPlan
) -> Tensor:
    def send(rows: Tensor) -> Tensor:
        rows = rows if tokens is None else rows.index_select(0, tokens)
        return plan.collectives.all_to_all(rows, plan.sent, plan.received)

    if quantizer is None:
        return send(x.to(dtype))
    own = quantizer.quantize(x)
    data = as_bytes(send(own._data.view(torch.int64)))  # 8-byte elements are indexed faster.
    return dequantize_rows(data.view(own.dtype), send(own.scale), x.shape[1], dtype)


class AllToAllDispatch(torch.autograd.Function):
    """The rows that this rank's experts get. With a `routing` `x` holds tokens, and else rows in the experts' order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing | None, plan: AllToAllPlan, dtype: torch.dtype) -> Tensor:
        ctx.routing, ctx.plan, ctx.rows, ctx.dtype = routing, plan, len(x), x.dtype
        tokens = None if routing is None else routing.permutation[: sum(plan.sent)] // routing.inverse.shape[1]
        return _send(x, tokens, plan.fwd_quantizer, dtype, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward("ExpertParallel", _REASON)
        plan, routing = ctx.plan, ctx.routing
        length = ctx.rows if routing is None else len(routing.permutation)
        rows = plan.collectives.all_to_all(grad, plan.received, plan.sent, length)
        return rows if routing is None else combine(rows, routing.inverse, None, ctx.dtype), None, None, None


class AllToAllCombine(torch.autograd.Function):
    """The results for the rows that this rank sent, and zeros up to `length`."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, plan: AllToAllPlan, length: int) -> Tensor:
        ctx.plan = plan
        return plan.collectives.all_to_all(results, plan.received, plan.sent, length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward("ExpertParallel", _REASON)
        return _send(grad, None, ctx.plan.bwd_quantizer, grad.dtype, ctx.plan), None, None
