"""`Gemms`, which say how a layer's rows meet its weight; and those of a dense layer."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from quantlib.formats import BLOCK, round_up
from quantlib.launch_plan import Program, run_program
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.modules.core.operands import OperandSpec, make_operands, matmul
from quantlib.modules.core.weights import Weight, WeightSource, WeightUse


class Gemms(Protocol):
    """The three GEMMs of a kind of layer. Operands are whatever the same object's methods give and take."""

    def run(self, program: Program, plan: Any, *tensors: Tensor | None) -> Sequence[Any]:
        """`program(plan, *tensors, gemms=self)`."""

    def quantized_rows(self, rows: int) -> int:
        """How many rows a columnwise operand holds of such an input, with its padding."""

    def input_operands(self, x: Tensor, rowwise: OperandSpec, columnwise: OperandSpec) -> tuple[Any, Any]: ...

    def grad_operands(
        self, grad: Tensor, rowwise: OperandSpec, columnwise: OperandSpec, bias_dtype: torch.dtype | None
    ) -> tuple[Any, Any, Tensor | None]:
        """The same for the output's gradient, and the bias's gradient if it has a dtype."""

    def apply_row_scales(self, grad: Tensor, scale: Tensor) -> Tensor:
        """Multiply the gradient by a weight's row scales, which in dgrad lie along the contracted axis."""

    def weight_operand(self, source: WeightSource, weight: Weight, use: WeightUse) -> Any: ...

    def fprop(self, x: Any, weight: Any, dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor: ...

    def dgrad(self, grad: Any, weight: Any, dtype: torch.dtype, x_dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        """The input's gradient. `dtype` is the layer's high precision, and `x_dtype` that of the result."""

    def wgrad(self, a: Any, b: Any, dtype: torch.dtype) -> Tensor: ...


class DenseGemms:
    def run(self, program: Program, plan: Any, *tensors: Tensor | None) -> Sequence[Any]:
        return program(plan, *tensors) if torch.compiler.is_compiling() else run_program(program, plan, *tensors)

    def quantized_rows(self, rows: int) -> int:
        return round_up(rows, BLOCK)

    def input_operands(self, x: Tensor, rowwise: OperandSpec, columnwise: OperandSpec) -> tuple[Any, Any]:
        return make_operands(x, rowwise, columnwise)

    def grad_operands(
        self, grad: Tensor, rowwise: OperandSpec, columnwise: OperandSpec, bias_dtype: torch.dtype | None
    ) -> tuple[Any, Any, Tensor | None]:
        operands = self.input_operands(grad, rowwise, columnwise)
        return *operands, None if bias_dtype is None else grad.sum(0, dtype=bias_dtype)

    def apply_row_scales(self, grad: Tensor, scale: Tensor) -> Tensor:
        return grad * scale.t()

    def weight_operand(self, source: WeightSource, weight: Weight, use: WeightUse) -> Any:
        return source(weight.values, weight.scale, use)

    def fprop(self, x: Any, weight: Any, dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        return matmul(x, weight, dtype, epilogue)

    def dgrad(self, grad: Any, weight: Any, dtype: torch.dtype, x_dtype: torch.dtype, epilogue: EpilogueArgs) -> Tensor:
        return matmul(grad, weight, x_dtype, epilogue)

    def wgrad(self, a: Any, b: Any, dtype: torch.dtype) -> Tensor:
        return matmul(a, b, dtype)


DENSE = DenseGemms()
