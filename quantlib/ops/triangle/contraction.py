"""The contraction of `a` and `b` and its two gradients: a batch of GEMMs, in the planes' own dtype or in FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantlib.formats import BLOCK, SUBCHANNEL, TILE, Block, ScalingFormat
from quantlib.launch import allocate, launch
from quantlib.matmul.epilogues import NO_EPILOGUE
from quantlib.matmul.op import gemm_of_powers_of_two
from quantlib.ops.triangle.layout import Oriented, TrianglePlan, fp8_layout
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor
from quantlib.tuning import config_for

Layout = list[tuple[tuple[int, ...], torch.dtype]]

# Each result is `left @ right.T`, for outgoing updates and then for incoming ones.
_GEMMS = {
    True: {"o": ("a", "b"), "a_grad": ("grad", "b.T"), "b_grad": ("grad.T", "a.T")},
    False: {"o": ("a.T", "b.T"), "a_grad": ("b", "grad"), "b_grad": ("a", "grad.T")},
}


def matmul_into(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """`left @ right` into `out`, which may be float32. Autocast leaves such a call alone."""
    gemm = torch.mm if out.ndim == 2 else torch.bmm
    return gemm(left, right, out=out) if out.dtype == left.dtype else gemm(left, right, out.dtype, out=out)


def result_dtype(result: str, plan: TrianglePlan) -> torch.dtype:
    """A result's dtype. A sum of N terms easily passes float16's 65,504."""
    return torch.float32 if result == "o" and plan.dtype == torch.float16 else plan.dtype


class HighPrecision:
    """One pass's operands. Forward calls `take_ab`, backward `restore`; then `gemm` gives each result as planes.

    The GEMMs are cuBLAS's. A Gluon kernel is 3% faster alone, but 5% slower between the other stages.
    """

    def __init__(self, plan: TrianglePlan, target: Target) -> None:
        self._plan, self._shape = plan, (plan.hidden * plan.batch, plan.side, plan.side)
        self._matrices: dict[str, Tensor] = {}

    def saved_layout(self) -> Layout:
        return [((2, self._plan.hidden, *self._plan.grid), self._plan.dtype)]

    def take_ab(self, ab: Tensor | Oriented, save: bool) -> list[Tensor]:
        """Take the operands, and return what backward needs, if `save`."""
        assert isinstance(ab, Tensor)
        self._matrices["a"], self._matrices["b"] = ab.view(2, *self._shape).unbind()
        return [ab] if save else []

    def restore(self, saved: Sequence[Tensor], grad: Tensor) -> None:
        self.take_ab(saved[0], False)
        self._matrices["grad"] = grad.view(self._shape)

    def _operand(self, name: str, transposed: bool) -> Tensor:
        matrices = self._matrices[name.removesuffix(".T")]
        return matrices if name.endswith(".T") == transposed else matrices.mT

    def gemm(self, result: str, out: Tensor | None = None) -> Tensor:
        """One result. After "o" or "b_grad", the pass is over and the operands are freed."""
        plan, (left, right) = self._plan, _GEMMS[self._plan.outgoing][result]
        if out is None:
            out = self._matrices["a"].new_empty((plan.hidden, *plan.grid), dtype=result_dtype(result, plan))
        matmul_into(self._operand(left, False), self._operand(right, True), out.view(self._shape))
        if result != "a_grad":
            self._matrices.clear()
        return out


class FP8:
    """The contraction in FP8. Each operand is quantized along its GEMM's K axis, and no 16-bit plane is kept."""

    def __init__(self, plan: TrianglePlan, target: Target) -> None:
        self._plan, self._target, self._gemms = plan, target, _GEMMS[plan.outgoing]
        self._shape = plan.hidden * plan.batch * plan.side, plan.side  # the planes, one below the other
        self._kept = ("a.T", "b.T") if plan.outgoing else ("a", "b")
        self._buffers: dict[str, Sequence[Tensor]] = {}

    def _block(self, name: str) -> Block:
        return SUBCHANNEL if any(name == left for left, _ in self._gemms.values()) else TILE

    def saved_layout(self) -> Layout:
        return [buffer for name in self._kept for buffer in fp8_layout(self._plan, self._block(name))]

    def _quantize(self, planes: Tensor, *names: str | None) -> None:
        """The planes under the first name and their transposes under the second, if there is one, from one read."""
        from quantlib.ops.triangle.quantize_kernel import quantize_planes_kernel  # Triton may be absent.

        config, (rows, side) = config_for("triangle_quantize", self._target), self._shape
        self._buffers |= {
            key: allocate(fp8_layout(self._plan, self._block(key)), planes.device) for key in names if key
        }
        tensors = planes, *(buffer for key in names for buffer in (self._buffers[key] if key else (None, None)))
        sharing = [ScalingFormat(self._block(key)).sharing if key else "none" for key in names]
        scalars = rows, side // BLOCK, config.interleave, *sharing, self._target.casts_via_fp16
        launch(quantize_planes_kernel, rows * side // BLOCK**2, config, tensors, scalars)

    def take_ab(self, ab: Tensor | Oriented, save: bool) -> list[Tensor]:
        if isinstance(ab, Oriented):
            self._buffers |= dict(zip(self._gemms["o"], ab, strict=True))
            return []
        for name, planes in zip("ab", ab.unbind(), strict=True):
            self._quantize(planes, *(key if save or key not in self._kept else None for key in (name, f"{name}.T")))
        return [buffer for name in self._kept for buffer in self._buffers.pop(name, ())]

    def restore(self, saved: Sequence[Tensor], grad: Tensor) -> None:
        self._buffers |= {self._kept[0]: saved[:2], self._kept[1]: saved[2:]}
        self._quantize(grad, "grad", "grad.T")

    def _operand(self, name: str) -> QuantizedTensor:
        data, scale = self._buffers.pop(name)  # No other GEMM needs it.
        return QuantizedTensor(data, scale, self._shape, self._block(name))

    def gemm(self, result: str, out: Tensor | None = None) -> Tensor:
        plan, (left, right) = self._plan, map(self._operand, self._gemms[result])
        dtype, batch = result_dtype(result, plan), plan.hidden * plan.batch
        planes = gemm_of_powers_of_two(left, right, NO_EPILOGUE, dtype, batch=batch).resize_(plan.hidden, *plan.grid)
        return planes if out is None else out.copy_(planes)


def contraction_for(plan: TrianglePlan, target: Target) -> HighPrecision | FP8:
    return (FP8 if plan.fp8 else HighPrecision)(plan, target)
