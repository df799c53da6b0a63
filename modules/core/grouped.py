"""The `Gemms` of a grouped layer. Quantized rows are aligned, and those in high precision are packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK, COARSE, FP8_DTYPES, round_up
from quantlib.launch_plan import Program
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.grouped.high_precision import checked_ends, group_sums, k_grouped_mm, m_grouped_mm
from quantlib.matmul.grouped.op import GroupedOperand, k_grouped_gemm, m_grouped_gemm
from quantlib.modules.core.operands import OperandSpec, as_quantizer, cast
from quantlib.modules.core.weights import SOURCES, Weight, WeightSource, WeightUse, in_layout_of
from quantlib.ops.moe_combine.op import combine
from quantlib.quantize.grouped.metadata import FIRST_BLOCK, ROW, plan_groups
from quantlib.quantize.grouped.op import IN_ORDER, RowPermutation, gather, gather_even_groups
from quantlib.quantize.grouped.routing import Routing
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer, saved_input_kind
from quantlib.quantize.stored import dequantize, is_mx
from quantlib.recipes.recipe import GemmQuantizers, Recipe
from quantlib.tensor import QuantizedTensor

# The streamed operand's, the weight's and the saved input's. They are made ahead, so that a compiler need not.
_BLOCKWISE = {
    (dtype, pow2): [
        kind(dtype=dtype, pow2=pow2) for kind in (SubchannelQuantizer, BlockQuantizer, saved_input_kind(pow2))
    ]
    for dtype in FP8_DTYPES
    for pow2 in (True, False)
}


class GemmRecipe(NamedTuple):
    """A recipe's three GEMMs alone, which by default are in high precision."""

    forward: GemmQuantizers = None
    dgrad: GemmQuantizers = None
    wgrad: GemmQuantizers = None


def _blockwise(pair: GemmQuantizers, tiled: bool) -> GemmQuantizers:
    if pair is None or pair[0].block not in COARSE:
        return pair
    first, second = (_BLOCKWISE[quantizer.dtype, quantizer.pow2] for quantizer in pair)
    return first[0], second[1 if tiled else 2]


def grouped_recipe(recipe: Recipe | None) -> GemmRecipe:
    """The recipe for groups. Row and tensor scales become `BlockScaling`'s, since they would span several experts."""
    if recipe is None:
        return GemmRecipe()
    return GemmRecipe(_blockwise(recipe.forward, True), _blockwise(recipe.dgrad, True), _blockwise(recipe.wgrad, False))


def scales_note(recipe: Recipe | None) -> str:
    """The conversion report's note, if `grouped_recipe` changes the scales."""
    changed = recipe is not None and grouped_recipe(recipe) != (recipe.forward, recipe.dgrad, recipe.wgrad)
    return "with blockwise scales" if changed else ""


def grouped_weight_operand(source: WeightSource, weight: Weight, use: WeightUse) -> GroupedOperand | Tensor:
    """The operand: one matrix, with the groups' matrices one below the other, or their transposes side by side."""
    values, scale, spec = weight.values, weight.scale, use.spec
    if isinstance(spec, torch.dtype):
        matrices = values.to(spec) if scale is None else dequantize(values, scale, spec)
        return matrices.mT if use.transposed else matrices
    transposed = use.transposed
    if source is not SOURCES["frozen"] and values.stride(1) == 1 and values.stride(2) != 1:
        values, scale, transposed = values.mT, None if scale is None else scale.mT, not transposed
    (groups, n, k), use = values.shape, WeightUse(spec, transposed, use.depends_on)
    matrix: Any
    if scale is not None:
        if padding := -n % BLOCK:
            scale = F.pad(scale, (0, 0, 0, padding), value=1) if weight.has_row_scales or is_mx(scale) else scale
            values = F.pad(values, (0, 0, 0, padding))
        matrix = SOURCES["frozen"](values.flatten(0, 1), scale.flatten(0, 1), use)
        matrix = in_layout_of(spec, matrix) if source is SOURCES["gathered"] else matrix
    elif n % BLOCK:
        both = gather_even_groups(values.reshape(groups * n, k), n, *((None, spec) if transposed else (spec, None)))
        matrix = both[1 if transposed else 0]
    else:
        matrix = source(values.reshape(groups * n, k), None, use)
    return GroupedOperand(matrix, k, 0) if transposed else GroupedOperand(matrix, n, round_up(n, BLOCK))


class GroupedGemms(NamedTuple):
    """Grouped GEMMs. `metadata` says where the groups lie for those in FP8, and `ends` for those in high precision.

    With a `routing` the input holds tokens, which are gathered as they are quantized.
    """

    metadata: Any
    ends: Tensor | None
    routing: Routing | None = None

    def run(self, program: Program, plan: Any, *tensors: Tensor | None) -> Sequence[Any]:
        return program(plan, *tensors, gemms=self)

    def unrouted(self) -> "GroupedGemms":
        return GroupedGemms(self.metadata, self.ends)

    def quantized_rows(self, rows: int) -> int:
        return self.metadata.aligned_rows

    def _operands(
        self, x: Tensor, rowwise: OperandSpec, columnwise: OperandSpec, permutation: RowPermutation, sums: bool
    ) -> tuple[Any, Any, Tensor | None]:
        quantizer, quantizer_t = as_quantizer(rowwise), as_quantizer(columnwise)
        first: Any = None
        second: Any = None
        totals, metadata = None, self.metadata
        if metadata is not None and (quantizer is not None or quantizer_t is not None or sums):
            first, second, totals = gather(x, metadata, quantizer, quantizer_t, permutation, sums)
            totals = None if totals is None else group_sums(totals, metadata.groups[1:, FIRST_BLOCK])
        elif sums:
            totals = group_sums(permutation.packed(x), self.ends)
        dtype = rowwise if isinstance(rowwise, torch.dtype) else columnwise
        if isinstance(dtype, torch.dtype):
            packed = permutation.packed(x).to(dtype)
            first = packed if isinstance(rowwise, torch.dtype) else first
            second = packed if isinstance(columnwise, torch.dtype) else second
        return first, second, totals

    def input_operands(self, x: Tensor, rowwise: OperandSpec, columnwise: OperandSpec) -> tuple[Any, Any]:
        permutation = IN_ORDER if self.routing is None else self.routing.row_permutation()
        return self._operands(x, rowwise, columnwise, permutation, False)[:2]

    def grad_operands(
        self, grad: Tensor, rowwise: OperandSpec, columnwise: OperandSpec, bias_dtype: torch.dtype | None
    ) -> tuple[Any, Any, Tensor | None]:
        first, second, sums = self._operands(grad, rowwise, columnwise, IN_ORDER, bias_dtype is not None)
        return first, second, None if sums is None else sums.to(bias_dtype)

    def apply_row_scales(self, grad: Tensor, scale: Tensor) -> Tensor:
        ends = self.metadata.groups[1:, ROW].contiguous()
        owners = torch.searchsorted(ends, torch.arange(len(grad), dtype=ends.dtype, device=ends.device), right=True)
        return grad * scale[owners.clamp(max=len(scale) - 1), :, 0]

    def weight_operand(self, source: WeightSource, weight: Weight, use: WeightUse) -> Any:
        return grouped_weight_operand(source, weight, use)

    def fprop(self, x: Any, weight: Any, dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        if isinstance(x, QuantizedTensor):
            return m_grouped_gemm(x, weight, self.metadata, dtype, epilogue.bias)
        return cast(m_grouped_mm(x, weight, epilogue.bias, self.ends), dtype)

    def dgrad(self, grad: Any, weight: Any, dtype: torch.dtype, x_dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        if self.routing is None:
            return self.fprop(grad, weight, x_dtype, epilogue)
        return combine(self.fprop(grad, weight, dtype, epilogue), self.routing.inverse, None, x_dtype)

    def wgrad(self, a: Any, b: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(a, QuantizedTensor):
            return k_grouped_gemm(a, b, self.metadata, dtype)
        return cast(k_grouped_mm(a, b, self.ends), dtype)


def grouped_gemms(offsets: Tensor, rows: int, recipe: GemmRecipe, routing: Routing | None = None) -> GroupedGemms:
    high_precision = [pair is None for pair in recipe]
    if all(high_precision):
        return GroupedGemms(None, checked_ends(offsets, rows), routing)
    metadata = plan_groups(offsets, rows)
    return GroupedGemms(metadata, metadata.groups[1:, ROW].contiguous() if any(high_precision) else None, routing)
