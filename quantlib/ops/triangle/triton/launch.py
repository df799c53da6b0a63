"""The triangle update's "triton" backend: any width and dtype, with no feature of one GPU generation.

Its norms are kernels of their own. Backward writes the projections' gradients to memory, for cuBLAS to multiply.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.formats import ceil_div, next_power_of_2
from quantlib.launch import launch
from quantlib.ops.triangle.contraction import matmul_into
from quantlib.ops.triangle.layout import Folded, Input, SavedO, TrianglePlan, empty_input, in_place_of
from quantlib.target import Target, triton_unsupported_reason
from quantlib.tuning import config_for

WIDEST = 4096  # A norm holds a whole pair in one block's registers.
_OUTPUT = 2  # The gated projections are those of `a`, `b` and the output.


def unsupported_reason(plan: TrianglePlan, target: Target) -> str | None:
    if max(plan.dim, plan.hidden) > WIDEST:
        return f"needs widths up to {WIDEST}, not {plan.dim} and {plan.hidden}"
    return triton_unsupported_reason(target, fp8=False)


def padded_width(width: int) -> int:
    return width


def empty_sums(folded: Folded, plan: TrianglePlan, target: Target) -> Folded:
    return Folded(*(folded.biases.new_empty((1, *tensor.shape)) for tensor in folded))


def _kernels() -> Any:
    from quantlib.ops.triangle.triton import kernels  # Triton may be absent.

    return kernels


def _norm(
    kernel: Any,
    tensors: tuple[Tensor | None, ...],
    eps: tuple[float, ...],
    planes: bool,
    plan: TrianglePlan,
    target: Target,
) -> None:
    width = plan.hidden if planes else plan.dim
    config, block = config_for("triangle_norm_planes" if planes else "triangle_norm", target), next_power_of_2(width)
    tile = min(max(config.tile_m * config.tile_n // block, 1), 256)
    scalars = *eps, plan.padded_pairs, plan.n, plan.side, width, planes, tile, block
    launch(kernel, plan.padded_pairs // tile, config, tensors, scalars)


def _gated(
    layers: range,
    x: Input,
    o: Tensor | None,
    upstream: Tensor | None,
    folded: Folded,
    plan: TrianglePlan,
    target: Target,
) -> tuple[Tensor, Tensor | None]:
    """The layers' result; or, given its gradient, the gradients of value and gate with each tile's sums of them."""
    name = "triangle_gated" if upstream is None else "triangle_gated_backward"
    config = config_for("triangle_gated_32" if plan.dtype == torch.float32 else name, target)
    rows, tiles, bias_sums = plan.hidden if o is None else plan.dim, plan.padded_pairs // config.tile_m, None
    if upstream is None:
        out = x.values.new_empty((len(layers), rows, *plan.grid) if o is None else plan.shape)
    else:
        out, bias_sums = x.values.new_empty((2 * rows, plan.padded_pairs)), x.rstd.new_empty((tiles, 2 * rows))
    precision = "ieee"
    if plan.dtype == torch.float32 and target.vendor == "nvidia":
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
    sizes = plan.padded_pairs, plan.n, plan.side, plan.dim, plan.hidden, folded.matrices.shape[1], len(layers)
    scalars = 2 * plan.hidden * layers[0], *sizes, precision, config.tile_m, config.tile_n, config.tile_k
    tensors = x.values, o, x.mask, *folded, out, upstream, bias_sums
    launch(_kernels().gated_kernel, tiles * len(layers) * ceil_div(rows, config.tile_n), config, tensors, scalars)
    return out, bias_sums


def project(
    x: Tensor, mask: Tensor | None, folded: Folded, save: bool, plan: TrianglePlan, target: Target
) -> tuple[Tensor, Input | None]:
    saved = empty_input(x, plan)
    _norm(
        _kernels().normalize_kernel, (x, saved.values, saved.rstd, mask, saved.mask), (plan.eps,), False, plan, target
    )
    return _gated(range(_OUTPUT), saved, None, None, folded, plan, target)[0], saved


def finish(
    o: Tensor, x: Tensor, normalized: Input | None, folded: Folded, plan: TrianglePlan, target: Target
) -> tuple[Tensor, SavedO | None]:
    assert normalized is not None
    saved = in_place_of(o, plan)
    _norm(_kernels().normalize_kernel, (o, *saved, None, None), (plan.eps,), True, plan, target)
    return _gated(range(_OUTPUT, _OUTPUT + 1), normalized, saved.values, None, folded, plan, target)[0], saved


def _gate_grads(
    layer: int, grad: Tensor, x: Input, o: Tensor | None, folded: Folded, plan: TrianglePlan, target: Target
) -> tuple[Tensor, Tensor]:
    grads, bias_sums = _gated(range(layer, layer + 1), x, o, grad, folded, plan, target)
    assert bias_sums is not None
    return grads, bias_sums


class Stage(NamedTuple):
    """What another backend may replace in this one's backward: the gate's kernel, and the padding that it reads."""

    # The gradients of a layer's value and gate, (2 * width, padded pairs), and their float32 sums, (parts, 2 * width).
    gate_grads: Callable[[int, Tensor, Input, Tensor | None, Folded, TrianglePlan, Target], tuple[Tensor, Tensor]]
    padded_width: Callable[[int], int]


_OWN_STAGE = Stage(_gate_grads, padded_width)


def _rows_of(layer: int, tensor: Tensor, plan: TrianglePlan, stage: Stage) -> Tensor:
    """A layer's rows of a folded tensor, without their padding, as (2, width, ...): the value's and the gate's."""
    width = plan.dim if layer == _OUTPUT else plan.hidden
    first, padded = 2 * layer * stage.padded_width(plan.hidden), stage.padded_width(width)
    return tensor[first : first + 2 * padded].unflatten(0, (2, padded))[:, :width]


def _through_gate(
    layer: int,
    grad: Tensor,
    x: Input,
    o: Tensor | None,
    folded: Folded,
    sums: Folded | None,
    plan: TrianglePlan,
    target: Target,
    stage: Stage,
) -> Tensor:
    """The gradients of a layer's value and gate, as (2, channels, pairs). Those of its weights go into `sums`."""
    stacked, bias_sums = stage.gate_grads(layer, grad, x, o, folded, plan, target)
    grads, pairs = stacked.unflatten(0, (2, -1)), x.values.view(-1, plan.dim)
    if sums is not None:
        matrices, biases = (_rows_of(layer, tensor[0], plan, stage) for tensor in sums)
        torch.sum(bias_sums.unflatten(1, (2, -1)), 0, out=biases)
        if o is None and matrices.is_contiguous():  # One GEMM reads the pairs once.
            matmul_into(stacked, pairs, matrices.flatten(0, 1)[:, : plan.dim])
        else:
            for part, source in enumerate((pairs if o is None else o.view(plan.hidden, -1).T, pairs)):
                matmul_into(grads[part], source, matrices[part, :, : source.shape[1]])
    return grads


def finish_backward(
    grad: Tensor,
    x: Input,
    o: SavedO,
    folded: Folded,
    sums: Folded | None,
    plan: TrianglePlan,
    target: Target,
    stage: Stage = _OWN_STAGE,
) -> tuple[Tensor, Tensor]:
    value_grad, gate_grad = _through_gate(_OUTPUT, grad, x, o.values, folded, sums, plan, target, stage)
    value, gate = _rows_of(_OUTPUT, folded.matrices, plan, stage)
    o_grad, share = torch.empty_like(o.values), torch.empty_like(x.values)
    matmul_into(gate_grad.T, gate[:, : plan.dim], share.view(-1, plan.dim))
    matmul_into(value[:, : plan.hidden].T, value_grad, o_grad.view(plan.hidden, -1))
    _norm(_kernels().normalize_backward_kernel, (o_grad, *o, o_grad), (), True, plan, target)
    return o_grad, share


def project_backward(
    half: int,
    grad: Tensor,
    x: Input,
    share: Tensor,
    folded: Folded,
    sums: Folded | None,
    plan: TrianglePlan,
    target: Target,
    stage: Stage = _OWN_STAGE,
) -> Tensor:
    grads = _through_gate(half, grad, x, None, folded, sums, plan, target, stage).flatten(0, 1)
    matrices = _rows_of(half, folded.matrices, plan, stage).flatten(0, 1)  # a copy, if there is padding between them
    share.view(-1, plan.dim).addmm_(grads.T, matrices[:, : plan.dim])
    if half == 0:
        return share
    del grads
    out = share.new_empty(plan.shape, dtype=plan.input_dtype)
    _norm(_kernels().normalize_backward_kernel, (share, x.values, x.rstd, out), (), False, plan, target)
    return out
