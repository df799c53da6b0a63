"""The contraction of `a` and `b` and its two gradients: a batch of products, in the planes' own dtype or in FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantlib.formats import BLOCK, E4M3, SUBCHANNEL, TILE, Block
from quantlib.launch import allocate, launch
from quantlib.matmul.epilogues import NO_FUSION
from quantlib.matmul.op import dispatch_and_run
from quantlib.ops.triangle.layout import Plan
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor, buffer_shapes
from quantlib.tuning import config_for

Operand = Tensor | QuantizedTensor

# Each product is `left @ right.T`, as two of these names. Forward comes first, then the gradients of `a` and `b`.
_PRODUCTS = {
    True: (("a", "b"), ("grad", "b.T"), ("grad.T", "a.T")),  # outgoing
    False: (("a.T", "b.T"), ("b", "grad"), ("a", "grad.T")),
}


def _block(name: str, plan: Plan) -> Block:
    return SUBCHANNEL if any(name == left for left, _ in _PRODUCTS[plan.outgoing]) else TILE


def _kept(plan: Plan) -> list[str]:
    return [name for product in _PRODUCTS[plan.outgoing][1:] for name in product if not name.startswith("grad")]


def _stacked(plan: Plan) -> tuple[int, int]:
    """The shape of all of an operand's planes, one below the other."""
    return plan.hidden * plan.batch * plan.side, plan.side


def _buffers(name: str, plan: Plan) -> list[tuple[tuple[int, int], torch.dtype]]:
    return list(zip(buffer_shapes(*_stacked(plan), _block(name, plan)), (E4M3, torch.float32), strict=True))


def saved_layout(plan: Plan) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor that `contract` keeps for backward."""
    if not plan.fp8:
        return [((2, plan.hidden, *plan.grid), plan.dtype)]
    return [buffer for name in _kept(plan) for buffer in _buffers(name, plan)]


def _quantized(name: str, buffers: Sequence[Tensor], plan: Plan) -> QuantizedTensor:
    return QuantizedTensor(buffers[0], buffers[1], _stacked(plan), _block(name, plan))


def _views(planes: Tensor, name: str, plan: Plan) -> dict[str, Operand]:
    matrices = planes.view(-1, plan.side, plan.side)
    return {name: matrices, f"{name}.T": matrices.mT}


def _operands(planes: Tensor, name: str, wanted: Sequence[str], plan: Plan, target: Target) -> dict[str, Operand]:
    """The `wanted` orientations of these planes, from one read."""
    if not plan.fp8:
        return _views(planes, name, plan)
    from quantlib.ops.triangle.contraction_kernel import quantize_planes_kernel  # Triton may be absent.

    names, config = (name, f"{name}.T"), config_for("quantize", target)
    buffers = {key: allocate(_buffers(key, plan), planes.device) for key in names if key in wanted}
    tensors = planes, *(buffer for key in names for buffer in buffers.get(key, (None, None)))
    tiled = [_block(key, plan) == TILE for key in names]
    scalars = _stacked(plan)[0], plan.side // BLOCK, config.interleave, *tiled, target.arch == "sm_89"
    launch(quantize_planes_kernel, planes.numel() // BLOCK**2, config, tensors, scalars)
    return {key: _quantized(key, pair, plan) for key, pair in buffers.items()}


def multiply(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """`left @ right` into `out`, which may be float32. Autocast leaves such a call alone."""
    product = torch.mm if out.ndim == 2 else torch.bmm
    return product(left, right, out=out) if out.dtype == left.dtype else product(left, right, out.dtype, out=out)


def _product(operands: dict[str, Operand], index: int, dtype: torch.dtype, plan: Plan) -> Tensor:
    """It takes its operands out of `operands`, so that they are freed when it ends."""
    left, right = (operands.pop(name) for name in _PRODUCTS[plan.outgoing][index])
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        out = left.new_empty((plan.hidden, *plan.grid), dtype=dtype)
        multiply(left, right.mT, out.view(left.shape))
        return out
    assert isinstance(left, QuantizedTensor) and isinstance(right, QuantizedTensor)  # noqa: PT018
    out = dispatch_and_run(left, right, NO_FUSION, dtype, None, batch=plan.hidden * plan.batch)
    return out.resize_(plan.hidden, *plan.grid)


class Forward:
    """Takes the planes of `a` and `b`. In FP8 it keeps no reference to them, so they can be freed before `contract`."""

    def __init__(self, ab: Tensor, save: bool, plan: Plan, target: Target) -> None:
        wanted = [*_PRODUCTS[plan.outgoing][0], *(_kept(plan) if save else [])]
        self._plan = plan
        self._operands = _operands(ab[0], "a", wanted, plan, target) | _operands(ab[1], "b", wanted, plan, target)
        kept = [self._operands.pop(name) for name in _kept(plan) if save or not plan.fp8]
        self.saved = [part for q in kept if isinstance(q, QuantizedTensor) for part in (q._data, q._scale)]
        if save and not plan.fp8:
            self.saved = [ab]

    def contract(self) -> Tensor:
        """`o`. From float16 it comes in float32, since a sum of N products easily passes 65,504."""
        dtype = torch.float32 if self._plan.dtype == torch.float16 else self._plan.dtype
        return _product(self._operands, 0, dtype, self._plan)


class Backward:
    """Takes the gradient of `o`, and what `Forward` saved."""

    def __init__(self, grad: Tensor, saved: Sequence[Tensor], plan: Plan, target: Target) -> None:
        self._plan, self._operands = plan, _operands(grad, "grad", ("grad", "grad.T"), plan, target)
        for index, name in enumerate(_kept(plan)):
            if plan.fp8:
                self._operands[name] = _quantized(name, saved[2 * index :], plan)
            else:
                self._operands |= _views(saved[0][index], "ab"[index], plan)

    def gradient(self, half: int) -> Tensor:
        """That of `a` (half 0) or `b`, once."""
        return _product(self._operands, 1 + half, self._plan.dtype, self._plan)
