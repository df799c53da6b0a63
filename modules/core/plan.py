"""`LinearPlan`: the one place that knows a linear layer's three GEMMs, each `a @ b.T`.

fprop     x   (tokens, in)    w   (out, in)
dgrad     g   (tokens, out)   w.T (in, out)
wgrad     g.T (out, tokens)   x.T (in, tokens)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib._compat.dynamo import assume_constant_result
from quantlib.formats import BLOCK
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs, bias_epilogue, low_rank
from quantlib.modules.core.dense import Gemms
from quantlib.modules.core.fsdp import GatheredWeight, check_specs
from quantlib.modules.core.operands import (
    OperandSpec,
    Saved,
    cast,
    from_saved,
    matmul,
    operand_specs,
    to_saved,
)
from quantlib.modules.core.weights import SOURCES, Weight, WeightUse, check_frozen_call, source_of
from quantlib.quantize.quantizer import Quantizer, in_mx_layout
from quantlib.target import target_of

Specs = tuple[OperandSpec, OperandSpec]


class Gradient:
    """An output's gradient, as a layer's backward takes it. The GEMM that reads an operand frees it."""

    def __init__(self, rowwise: Any, columnwise: Any, bias: Tensor | None) -> None:
        self.rowwise, self.columnwise, self.bias = rowwise, columnwise, bias
        # With an adapter: the gradient itself, and that of the adapter's hidden values.
        self.whole: Any = None
        self.lora: Any = None


class LinearPlan(NamedTuple):
    """One kind of call of a layer, without its tensors. A gradient that is not wanted has no specs, or no dtype."""

    fprop: Specs
    dgrad: Specs
    wgrad: Specs
    dtype: torch.dtype  # the layer's high precision
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    source: str
    in_features: int
    column_major: bool
    row_scales: bool
    lora: tuple[bool, bool] | None  # whether each factor of the adapter trains, if there is one
    keeps_input: bool  # whether the input is saved unquantized, and quantized in backward
    # In a fused half: the rate at which the adapter's input is dropped, and the factor of its update.
    dropout: float = 0.0
    scaling: float = 1.0

    @property
    def trains(self) -> bool:
        own = self.dgrad[0] is not None or self.wgrad[0] is not None or self.bias_dtype is not None
        return own or (self.lora is not None and any(self.lora))

    @property
    def has_second_derivative(self) -> bool:
        """Whether backward is only PyTorch's own ops, on a constant weight."""
        return self.source == "frozen" and not isinstance(self.dgrad[0], Quantizer)

    @property
    def input_specs(self) -> Specs:
        return self.fprop[0], None if self.keeps_input else self.wgrad[1]

    def prepare_input(self, gemms: Gemms, x: Tensor) -> tuple[Any, Saved]:
        """The operand for `output`, and what `saved_input` takes."""
        rowwise, columnwise = gemms.input_operands(x, *self.input_specs)
        return rowwise, (x.clone(), None) if self.keeps_input else to_saved(columnwise)

    def output(self, gemms: Gemms, x: Any, weight: Weight, lora_input: Any = None) -> tuple[Tensor, Tensor | None]:
        """The layer's output, and its adapter's hidden values."""
        if weight.lora_b is None:
            return self.base_output(gemms, x, weight), None
        hidden = matmul(cast(lora_input, self.dtype), weight.lora_a, self.dtype)
        return self.base_output(gemms, x, weight, low_rank(hidden, weight.lora_b)), hidden

    def base_output(self, gemms: Gemms, x: Any, weight: Weight, added: EpilogueArgs = NO_EPILOGUE) -> Tensor:
        """The output without the weight's adapter. The GEMM has `added` a low-rank product, a residual or both."""
        bias = None if weight.bias is None else cast(weight.bias, self.dtype)
        residual = added.aux_in if added.kind == "Residual" else added.residual
        dtype = self.dtype if residual is None else torch.promote_types(self.dtype, residual.dtype)
        epilogue = bias_epilogue(bias) if added.kind is None else added._replace(bias=bias)
        operand = gemms.weight_operand(SOURCES[self.source], weight, WeightUse(self.fprop[1]))
        return gemms.fprop(x, operand, dtype, epilogue)

    def saved_weight(self, weight: Sequence[Any]) -> tuple[Any, ...]:
        """What backward reads of a `Weight`."""
        values, scale, _, lora_a, lora_b = weight
        return (None, None, None, lora_a, lora_b) if self.dgrad[0] is None else (values, scale, None, lora_a, lora_b)

    def prepare_grad(self, gemms: Gemms, grad: Tensor, weight: Weight, rowwise: Any = None) -> Gradient:
        """`rowwise` is dgrad's operand, if the caller has it. A weight with row scales takes none."""
        scaled = self.row_scales and isinstance(self.dgrad[0], Quantizer)
        spec = None if scaled or rowwise is not None else self.dgrad[0]
        result = Gradient(*gemms.grad_operands(grad, spec, self.wgrad[0], self.bias_dtype))
        if rowwise is not None:
            result.rowwise = rowwise
        if scaled and weight.scale is not None:
            result.rowwise = gemms.grad_operands(gemms.apply_row_scales(grad, weight.scale), self.dgrad[0], None, None)[
                0
            ]
        if weight.lora_b is not None:
            result.whole = cast(grad, self.dtype)
            result.lora = matmul(result.whole, weight.lora_b.t(), self.dtype)
        return result

    def input_grad(
        self, gemms: Gemms, grad: Gradient, weight: Weight, depends_on: Tensor, into: Tensor | None = None
    ) -> Tensor | None:
        """The input's gradient, added to `into` if that is given. It includes the share of an adapter in `weight`."""
        if grad.rowwise is None or weight.lora_a is None:
            return self.base_input_grad(gemms, grad, weight, depends_on, into)
        return self.base_input_grad(gemms, grad, weight, depends_on, into, low_rank(grad.lora, weight.lora_a.t()))

    def base_input_grad(
        self,
        gemms: Gemms,
        grad: Gradient,
        weight: Weight,
        depends_on: Tensor,
        into: Tensor | None,
        added: EpilogueArgs = NO_EPILOGUE,
    ) -> Tensor | None:
        """The same without that share, and with a low-rank product `added` by the GEMM."""
        if grad.rowwise is None:
            return into
        rowwise, grad.rowwise = grad.rowwise, None
        use = WeightUse(self.dgrad[1], True, depends_on)
        operand = gemms.weight_operand(SOURCES[self.source], weight, use)
        if added.kind is None:
            epilogue = NO_EPILOGUE if into is None else EpilogueArgs("Accumulate", aux_out=into)
            return gemms.dgrad(rowwise, operand, self.dtype, self.x_dtype, epilogue)
        result = gemms.dgrad(rowwise, operand, self.dtype, self.x_dtype, added)
        return result if into is None else into.add_(result)

    def saved_input(self, gemms: Gemms, saved: Any, rows: int) -> Any:
        """The operand for `parameter_grads`. `rows` is the length of the gradient's columnwise operand."""
        if self.keeps_input:
            return gemms.input_operands(saved[0], None, self.wgrad[1])[1]
        return from_saved(saved[0], saved[1], (self.in_features, rows), self.wgrad[1])

    def weight_grad(self, gemms: Gemms, grad_t: Any, x_t: Any) -> Tensor:
        """The weight's gradient, in the weight's own layout, so that autograd need not copy it."""
        if self.column_major:
            return gemms.wgrad(x_t, grad_t, self.weight_dtype).mT
        return gemms.wgrad(grad_t, x_t, self.weight_dtype)

    def parameter_grads(
        self, gemms: Gemms, grad: Gradient, x_t: Any, lora_input: Any = None, lora_hidden: Any = None
    ) -> Weight:
        grad_t, grad.columnwise = grad.columnwise, None
        values, lora_a, lora_b = None if grad_t is None else self.weight_grad(gemms, grad_t, x_t), None, None
        if lora_input is not None and self.lora is not None and self.lora[0]:
            lora_a = matmul(grad.lora.t(), cast(lora_input, self.dtype).t(), self.dtype)
        if self.lora is not None and self.lora[1]:
            lora_b = matmul(grad.whole.t(), lora_hidden.t(), self.dtype)
        return Weight(values, None, grad.bias, lora_a, lora_b)


def trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


@assume_constant_result
def _prefers_mx(device: torch.device) -> bool:
    return target_of(device).prefers_mx


def takes_mx_layout(*weights: Weight) -> bool:
    """Whether layers with these weights and one input have their scales written as MXFP8's. Frozen ones may be any."""
    return all(weight.scale is None for weight in weights) and _prefers_mx(weights[0].values.device)


def plan_linear(
    recipe: Any,
    dtype: torch.dtype,
    weight: Weight,
    x_dtype: torch.dtype,
    x_trains: bool,
    keeps_input: bool = False,
    mx_layout: bool | None = None,
) -> LinearPlan:
    """Plan a call. `recipe` has the three GEMMs' quantizers, and `dtype` is the layer's high precision.

    `mx_layout` is by default what `takes_mx_layout` says of this weight alone.
    """
    values, bias = weight.values, weight.bias
    fprop = operand_specs(recipe.forward, dtype)
    dgrad = operand_specs(recipe.dgrad, dtype, x_trains and torch.is_grad_enabled())
    wgrad = operand_specs(recipe.wgrad, dtype, trains(values))
    if isinstance(values, GatheredWeight):
        check_specs(values, fprop[1], dgrad[1])
    if weight.scale is not None:
        check_frozen_call(recipe, values, weight.scale)
    if takes_mx_layout(weight) if mx_layout is None else mx_layout:
        fprop, dgrad, wgrad = in_mx_layout(fprop), in_mx_layout(dgrad), in_mx_layout(wgrad)
    return LinearPlan(
        fprop,
        dgrad,
        wgrad,
        dtype,
        x_dtype,
        dtype if weight.scale is not None else values.dtype,
        bias.dtype if bias is not None and trains(bias) else None,
        source_of(weight),
        values.shape[-1],
        values.stride(-2) == 1 and values.stride(-1) != 1,
        weight.has_row_scales,
        None if weight.lora_a is None else (trains(weight.lora_a), trains(weight.lora_b)),
        keeps_input and isinstance(wgrad[1], Quantizer),
    )


def is_smaller_unquantized(gemms: Gemms, recipe: Any, x: Tensor) -> bool:
    """Whether padding makes the input's columnwise operand larger than the input, as it does with few tokens.

    A compiled graph does not ask, since it serves every token count.
    """
    if recipe.wgrad is None or torch.compiler.is_compiling() or x.shape[-1] == 0:
        return False
    rows = x.numel() // x.shape[-1]
    return rows * x.itemsize * BLOCK < gemms.quantized_rows(rows) * (BLOCK + torch.float32.itemsize)
