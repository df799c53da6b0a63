"""Quantizes a program's input and all its weights in one launch, which spares the host one for each weight."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from quantlib.custom_ops import needs_dispatcher
from quantlib.formats import BLOCKWISE, MX, TILE
from quantlib.launch import allocate
from quantlib.modules.core.dense import DENSE, DenseGemms, Gemms
from quantlib.modules.core.operands import OperandSpec
from quantlib.modules.core.plan import LinearPlan
from quantlib.modules.core.weights import Weight, WeightSource, WeightUse
from quantlib.quantize.op import formats_named, layout_of
from quantlib.quantize.quantizer import Quantizer, QuantizeSpec
from quantlib.quantize.source import Source, group_of
from quantlib.target import target_of, triton_unsupported_reason

# With more values in all, the GPU sets the time, and holding all the weights at once would only raise the peak.
_MOST_VALUES = 2**27


class _PreparedGemms(DenseGemms):
    """Dense `Gemms` that hand out, once each, operands that are already made of some tensors."""

    def __init__(self) -> None:
        self.made: dict[tuple[int, OperandSpec, OperandSpec], Any] = {}

    def input_operands(self, x: Tensor, rowwise: OperandSpec, columnwise: OperandSpec) -> tuple[Any, Any]:
        return self.made.pop((id(x), rowwise, columnwise), None) or super().input_operands(x, rowwise, columnwise)

    def weight_operand(self, source: WeightSource, weight: Weight, use: WeightUse) -> Any:
        made = self.made.pop((id(weight.values), *_orientations(use.spec, use.transposed)), None)
        return super().weight_operand(source, weight, use) if made is None else made[use.transposed]

    def allocate(self, x: Tensor, rowwise: Any, columnwise: Any) -> list[Tensor]:
        """The buffers of these operands of `x`, for the caller to fill."""
        spec = QuantizeSpec(rowwise, columnwise)
        buffers = allocate(layout_of(x.shape, *spec.format_names), x.device)
        self.made[id(x), rowwise, columnwise] = spec.take([*buffers], *x.shape)
        return buffers


def _orientations(spec: OperandSpec, transposed: bool) -> tuple[OperandSpec, OperandSpec]:
    return (None, spec) if transposed else (spec, None)


def _suits_kernel(x: Tensor, specs: Sequence[OperandSpec], weights: list[Tensor], tiles: set[Any]) -> bool:
    given = [spec for spec in (*specs, *tiles) if spec is not None]
    if not all(isinstance(spec, Quantizer) and spec.pow2 and spec.block in BLOCKWISE for spec in given):
        return False
    alike = [spec.block for spec in tiles] in ([TILE], [MX]) and len({weight.dtype for weight in weights}) == 1
    wide_loads = all(
        t.numel() > 0 and t.stride(1) == 1 and group_of(t.shape[1], t.stride(0)) == 16 for t in (x, *weights)
    )
    small = sum(t.numel() for t in (x, *weights)) <= _MOST_VALUES
    return alike and wide_loads and small and any(specs) and all(weight.is_contiguous() for weight in weights)


def quantize_ahead(
    gemms: Gemms, x: Tensor, layers: Sequence[LinearPlan], weights: Sequence[Weight], backward: bool
) -> Gemms:
    """`gemms` for the forward or backward of these layers, of which the first reads `x`. The results are the same."""
    if gemms is not DENSE or needs_dispatcher(x) or any(layer.source != "trainable" for layer in layers):
        return gemms
    specs: Any = (layers[0].dgrad[0], layers[0].wgrad[0]) if backward else layers[0].input_specs
    uses = [
        (weight.values, (layer.dgrad if backward else layer.fprop)[1])
        for layer, weight in zip(layers, weights, strict=True)
    ]
    values, tiles = (
        [weight for weight, spec in uses if spec is not None],
        {spec for _, spec in uses if spec is not None},
    )
    if needs_dispatcher(*values) or triton_unsupported_reason(target := target_of(x.device)):
        return gemms
    if not _suits_kernel(x, specs, values, tiles):
        return gemms
    from quantlib.quantize.blockwise_kernel import launch_with_weights  # Triton may be absent.

    prepared, of_weight = _PreparedGemms(), _orientations(tiles.pop(), backward)
    formats, of_weights = (tuple(formats_named(*QuantizeSpec(*own).format_names)) for own in (specs, of_weight))
    buffers, filled = prepared.allocate(x, *specs), [[w, *prepared.allocate(w, *of_weight)] for w in values]
    launch_with_weights(x, Source.of(x.shape, x.stride(), formats), buffers, filled, of_weights, target)
    return prepared
