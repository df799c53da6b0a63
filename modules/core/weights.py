"""A linear layer's parameters, and the four sources from which its GEMMs get the weight.

No source keeps an operand from forward for backward. A copy of each weight would take more memory than FP8 saves on the
inputs, and under FSDP2 the copies would add up to the unsharded model.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from quantlib.custom_ops import needs_dispatcher
from quantlib.errors import UnsupportedError
from quantlib.formats import MX
from quantlib.launch import call_opaque
from quantlib.modules.core.fsdp import GatheredWeight, tiles_of
from quantlib.modules.core.operands import Operand, OperandSpec, make_operands
from quantlib.quantize import stored
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.weight_cache import LazyQuantizedWeight, scopes, weight_buffers
from quantlib.tensor import QuantizedTensor, as_mx, from_buffers


class Weight(NamedTuple):
    """A layer's parameters. `values` is ([groups,] out, in) in either memory order, and `bias` has one axis less.

    A frozen weight has E4M3 bytes, and a `scale` for each matrix's own 128x128 tiles, each row or each 32 values.
    It may have a LoRA adapter, which adds `x @ lora_a.T @ lora_b.T`.
    """

    values: Any
    scale: Tensor | None = None
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None

    @property
    def has_row_scales(self) -> bool:
        return self.scale is not None and stored.has_row_scales(self.values, self.scale)

    def unwrap(self) -> "Weight":
        """The weight without its tensor subclass, as a source takes it."""
        values = self.values
        return Weight(values.fp8_data, values.scale, self.bias) if isinstance(values, GatheredWeight) else self


def suits_frozen(recipe: Any, mx: bool) -> bool:
    """Whether the recipe reads a weight as MXFP8 if, and only if, the frozen one is."""
    return all(pair is None or (pair[1].block == MX) == mx for pair in (recipe.forward, recipe.dgrad))


def check_frozen_kind(subject: str, recipe: Any, mx: bool) -> None:
    if not suits_frozen(recipe, mx):
        cause = "is MXFP8, but the recipe's is not" if mx else "is not MXFP8, but the recipe's is"
        raise UnsupportedError(
            f"{subject}: the frozen weight {cause}, and quantizing it again would add error. Use "
            f"{'MXScaling' if mx else 'BlockScaling'} for this layer, name no recipe, or call quantlib.revert first."
        )


def check_frozen_call(recipe: Any, values: Tensor, scale: Tensor) -> None:
    check_frozen_kind(subject := "linear" if values.ndim == 2 else "experts", recipe, mx := stored.is_mx(scale))
    if mx and scale.shape != stored.mx_grid(values.shape):
        raise UnsupportedError(
            f"{subject}: the MXFP8 blocks of its frozen weight run along its outputs, as when a Linear and a Conv1D "
            "share one. Call quantlib.revert, and then untie them or freeze with BlockScaling."
        )


class WeightUse(NamedTuple):
    """What a GEMM asks of a weight."""

    spec: OperandSpec
    transposed: bool = False
    # In backward, a gradient. It is not read: it keeps a compiler from making the operand in forward and saving it.
    depends_on: Tensor | None = None


class WeightSource(Protocol):
    def __call__(self, values: Tensor, scale: Any, use: WeightUse) -> Operand | None:
        """The matrix or its transpose, as an operand."""


def _trainable(values: Tensor, scale: None, use: WeightUse) -> Operand | None:
    """The source that quantizes for each GEMM, since fused optimizers and FSDP2 change a weight unnoticed."""
    matrix = values.t() if use.transposed else values
    if isinstance(use.spec, Quantizer) and use.depends_on is not None and torch.compiler.is_compiling():
        return LazyQuantizedWeight(matrix, use.spec)
    return make_operands(matrix, use.spec, None)[0]


def _cached(values: Tensor, scale: None, use: WeightUse) -> Operand | None:
    """The source inside `quantize_once`."""
    matrix = values.t() if use.transposed else values
    if not isinstance(use.spec, Quantizer):
        return make_operands(matrix, use.spec, None)[0]
    if needs_dispatcher(matrix):
        return LazyQuantizedWeight(matrix, use.spec)
    data, scales = call_opaque(weight_buffers, matrix, use.spec._scheme)
    return from_buffers(data, scales, matrix.shape, use.spec.block)


def _frozen(values: Tensor, scale: Tensor, use: WeightUse) -> Operand:
    if isinstance(use.spec, Quantizer):
        return stored.operand(values, scale, use.transposed, use.depends_on)
    assert use.spec is not None
    matrix = stored.dequantize(values, scale, use.spec)
    return matrix.t() if use.transposed else matrix


def _gathered(values: Tensor, scale: Tensor | None, use: WeightUse) -> Operand | None:
    """The source of a weight whose tiles FSDP2 has gathered, in either memory order."""
    if scale is None:  # A hook has saved it in pinned memory, which takes its values in high precision.
        return _trainable(values, None, use)
    tiles = tiles_of(values.t(), scale.t(), use.depends_on) if use.transposed else tiles_of(values, scale)
    return in_layout_of(use.spec, tiles)


def in_layout_of(spec: Any, tiles: QuantizedTensor) -> QuantizedTensor:
    """A gathered weight's tiles, as the quantizer that they stand for would have written them."""
    return as_mx(tiles) if spec.block == MX else tiles


SOURCES: dict[str, WeightSource] = {
    "trainable": _trainable,
    "cached": _cached,
    "frozen": _frozen,
    "gathered": _gathered,
}


def source_of(weight: Weight) -> str:
    if isinstance(weight.values, GatheredWeight):
        return "gathered"
    return "frozen" if weight.scale is not None else "cached" if scopes.any_open else "trainable"
