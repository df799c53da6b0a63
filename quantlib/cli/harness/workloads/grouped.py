"""The kernels of `GroupedLinear` and of experts. A size starts with the groups' lengths."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BY_1X32,
    BY_1X128,
    BY_128X128,
    FP8_TOLERANCE,
    LIGHT_TILE,
    SHARED,
    WITHOUT_FP8,
    WITHOUT_MXFP8,
    Workload,
    backend_on,
    candidates,
    dequantize_all,
    non_fp8_unsupported_reason,
    varied_matrix,
    with_tiny_channels,
)
from quantlib.cli.harness.workloads.gemm import typical_problem
from quantlib.formats import BLOCK, MX, TILE, Block
from quantlib.matmul.dispatch import BACKENDS
from quantlib.matmul.grouped.high_precision import checked_ends, k_grouped_mm, m_grouped_mm
from quantlib.matmul.grouped.op import k_grouped_gemm, m_grouped_gemm
from quantlib.matmul.grouped.quantizing import quantizing_gemm
from quantlib.matmul.problem import Grouping, Problem
from quantlib.modules.core.grouped import grouped_weight_operand
from quantlib.modules.core.weights import SOURCES, Weight, WeightUse
from quantlib.ops.glu.grouped import gated_grouped_gemm
from quantlib.ops.glu.op import gated, weighted_gated_backward
from quantlib.ops.moe_combine.op import combine, combine_backward
from quantlib.quantize.grouped.metadata import TILE_ROWS, plan_groups
from quantlib.quantize.grouped.op import RowPermutation, gather
from quantlib.quantize.grouped.routing import route, sum_to_choices, to_rows
from quantlib.quantize.quantizer import QuantizeSpec
from quantlib.target import Target

_CHECKED = (0, 1, 129, 0, 515, 258), 272, 656
_TIMED = tuple(1024 + 137 * (7 * group % 16) for group in range(16)), 2816, 2048
_TAIL, _TOP_K = 5, 2
_WAY_AROUND = 'pass skip="experts" to convert, and run GroupedLinear under fp8_recipe(enabled=False)'


def typical_grouped_problem(block: Block = TILE) -> Problem:
    dense = typical_problem(32768, block)
    return dense._replace(grouping=Grouping(16, dense.n, dense.m // TILE_ROWS, (dense.m, dense.k // BLOCK)))


def _inputs(lengths: tuple[int, ...], n: int, k: int) -> list[Tensor]:
    rows, weight = sum(lengths) + _TAIL, varied_matrix(len(lengths) * n, k).view(-1, n, k) / k**0.5
    return [
        torch.tensor(lengths).cumsum(0),
        varied_matrix(rows, k),
        varied_matrix(rows, n),
        weight,
        varied_matrix(len(lengths), n),
    ]


def _gemms(
    backend: str, target: Target, offsets: Tensor, x: Tensor, g: Tensor, w: Tensor, bias: Tensor
) -> list[Tensor]:
    metadata, requested = plan_groups(offsets, len(x)), backend_on(backend, target)
    operands: Any = *gather(x, metadata, BY_1X128, BY_128X128)[:2], *gather(g, metadata, BY_1X128, BY_1X128)[:2]
    uses = WeightUse(BY_128X128), WeightUse(BY_128X128, transposed=True)
    weights: Any = [grouped_weight_operand(SOURCES["trainable"], Weight(w), use) for use in uses]
    shared: Any = gather(with_tiny_channels(x), metadata, BY_1X128, SHARED).columnwise
    return [
        m_grouped_gemm(operands[0], weights[0], metadata, x.dtype, bias, requested),
        m_grouped_gemm(operands[2], weights[1], metadata, x.dtype, None, requested),
        k_grouped_gemm(operands[3], operands[1], metadata, x.dtype, requested).flatten(0, 1),
        k_grouped_gemm(operands[3], shared, metadata, x.dtype, requested).flatten(0, 1),
    ]


def _mx_gemms(target: Target, offsets: Tensor, x: Tensor, g: Tensor, w: Tensor, bias: Tensor) -> list[Tensor]:
    metadata, requested = plan_groups(offsets, len(x)), backend_on("triton", target)
    operands: Any = [gather(values, metadata, BY_1X32, BY_1X32) for values in (x, g)]
    weight: Any = grouped_weight_operand(SOURCES["trainable"], Weight(w), WeightUse(BY_1X32))
    return [
        m_grouped_gemm(operands[0].rowwise, weight, metadata, x.dtype, bias, requested),
        k_grouped_gemm(operands[1].columnwise, operands[0].columnwise, metadata, x.dtype, requested).flatten(0, 1),
    ]


def _gated_gemm(target: Target, offsets: Tensor, x: Tensor, g: Tensor, w: Tensor, bias: Tensor) -> list[Tensor]:
    metadata = plan_groups(offsets, len(x), aligned_out=True)
    rows: Any = gather(x, metadata, BY_1X128, None).rowwise
    weight: Any = grouped_weight_operand(SOURCES["trainable"], Weight(w), WeightUse(BY_128X128))
    results = gated_grouped_gemm(rows, weight, metadata, x.dtype, "silu", BY_1X128, True, backend_on("hopper", target))
    return dequantize_all(results, x.dtype)


def _quantizing_gemms(target: Target, offsets: Tensor, x: Tensor, g: Tensor, w: Tensor, bias: Tensor) -> list[Tensor]:
    metadata, results = plan_groups(offsets, len(x), aligned_out=True), []
    for values, transposed in ((x, False), (g, True)):
        rows: Any = gather(values, metadata, BY_1X128, None).rowwise
        if target.vendor == "cpu":
            weight: Any = grouped_weight_operand(SOURCES["trainable"], Weight(w), WeightUse(BY_128X128, transposed))
            results.append(m_grouped_gemm(rows, weight, metadata, x.dtype))
        else:
            results.append(quantizing_gemm(rows, w.mT if transposed else w, metadata))
    return results


def _choices(tokens: int, experts: int) -> list[Any]:
    return [torch.randint(experts, (tokens, _TOP_K)), torch.rand(tokens, _TOP_K), experts]


def _route(target: Target, ids: Tensor, weights: Tensor, experts: int) -> list[Tensor]:
    metadata, routing = route(ids, experts)
    rows = to_rows(weights, routing, metadata)
    return [*routing, rows, sum_to_choices(rows[None], routing, weights.dtype)]


def _high_precision_gemms(
    target: Target, offsets: Tensor, x: Tensor, g: Tensor, w: Tensor, bias: Tensor
) -> list[Tensor]:
    ends = checked_ends(offsets, len(x))
    return [m_grouped_mm(x, w, bias, ends), k_grouped_mm(g, x, ends).flatten(0, 1)]


def _routed_inputs(lengths: tuple[int, ...], n: int, k: int) -> list[Tensor]:
    tokens = sum(lengths) // _TOP_K + _TAIL
    inverse, weights = torch.randperm(tokens * _TOP_K).view(tokens, _TOP_K), torch.rand(tokens, _TOP_K)
    return [
        torch.tensor(lengths).cumsum(0),
        varied_matrix(tokens, k),
        inverse,
        weights,
        varied_matrix(tokens * _TOP_K, k),
    ]


def _gather(target: Target, offsets: Tensor, x: Tensor, inverse: Tensor, weights: Tensor, rows: Tensor) -> list[Tensor]:
    metadata, permutation = plan_groups(offsets, len(rows)), RowPermutation(inverse.flatten(), _TOP_K)
    results = (
        *gather(x, metadata, BY_1X128, BY_1X128, permutation),
        *gather(x, metadata, BY_1X128, None, permutation),
        *gather(x, metadata, None, SHARED, permutation),
        *gather(rows, metadata, BY_1X128, BY_128X128),
        gather(rows, metadata, None, None, sums=True).sums,
    )
    return dequantize_all(results, x.dtype)


def _combine(target: Target, offsets: Tensor, x: Tensor, inverse: Tensor, weights: Tensor, rows: Tensor) -> list[Any]:
    return [combine(rows, inverse, weights, x.dtype), *combine_backward(x, rows, inverse, weights, x.dtype)]


def _gated_inputs(tokens: int, width: int) -> list[Tensor]:
    return [varied_matrix(tokens, width), varied_matrix(tokens, 2 * width), torch.rand(tokens)]


def _gated(target: Target, grad: Tensor, both: Tensor, weights: Tensor) -> list[Any]:
    answer, hidden_t, d_weights = weighted_gated_backward(
        grad, both, weights.float(), "silu", QuantizeSpec(BY_1X128, BY_1X128), SHARED, True
    )
    results = gated(both, None, "silu", BY_1X128), *answer[:2], hidden_t
    return [*dequantize_all(results, both.dtype), d_weights]


_workload = partial(Workload, family="grouped", checked=_CHECKED, way_around=_WAY_AROUND)
hopper_workload = partial(
    _workload,
    unsupported_reason=partial(BACKENDS["hopper"].unsupported_reason, typical_grouped_problem()),
    persistent=True,
    way_around="set QUANTLIB_DISABLE=hopper",
)

WORKLOADS = [
    hopper_workload(
        name="grouped gemm on hopper",
        inputs=_inputs,
        call=partial(_gemms, "hopper"),
        timed=_TIMED,
        tunes={"gemm_grouped": candidates("group", (1,), (2,), (8,), (16,))},
    ),
    hopper_workload(
        name="grouped gemm and activation on hopper",
        inputs=_inputs,
        call=_gated_gemm,
        checked=(_CHECKED[0], 512, _CHECKED[2]),
        checks=("gemm_grouped",),
        tolerance=FP8_TOLERANCE,
    ),
    hopper_workload(
        name="grouped gemm that quantizes its weights on hopper",
        inputs=_inputs,
        call=_quantizing_gemms,
        checked=(_CHECKED[0], 256, 640),
    ),
    _workload(
        name="grouped gemm on triton",
        inputs=_inputs,
        call=partial(_gemms, "triton"),
        checks=("gemm",),
        way_around=WITHOUT_FP8,
    ),
    _workload(
        name="grouped gemm on triton, MXFP8",
        family="gemm",
        inputs=_inputs,
        call=_mx_gemms,
        checks=("gemm_mx",),
        unsupported_reason=partial(BACKENDS["triton"].unsupported_reason, typical_grouped_problem(MX)),
        way_around=WITHOUT_MXFP8,
    ),
    _workload(
        name="grouped quantizer",
        inputs=_routed_inputs,
        call=_gather,
        timed=_TIMED,
        tunes={"gather": LIGHT_TILE},
        checks=("quantize_heavy",),
        tolerance=FP8_TOLERANCE,
    ),
    _workload(
        name="grouped gemm without FP8",
        inputs=_inputs,
        call=_high_precision_gemms,
        unsupported_reason=non_fp8_unsupported_reason,
        way_around="call torch.nn.functional.grouped_mm in place of GroupedLinear",
    ),
    _workload(name="experts' routing", inputs=_choices, call=_route, checked=(203, 37), tolerance=0),
    _workload(name="experts' weighted sum", inputs=_routed_inputs, call=_combine),
    _workload(
        name="experts' gated activation",
        inputs=_gated_inputs,
        call=_gated,
        checked=(256, 256),
        checks=("gated",),
        tolerance=FP8_TOLERANCE,
    ),
]
