"""The triangle update's "triton" backend: any width and dtype, with no feature of one GPU generation.

Its norms are kernels of their own. Backward writes the projections' gradients to memory, for cuBLAS to multiply.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.formats import ceil_div, next_power_of_2, round_up
from quantlib.launch import launch
from quantlib.ops.triangle.contraction import matmul_into
from quantlib.ops.triangle.layout import OUTPUT, Folded, Input, SavedO, TrianglePlan, empty_input, in_place_of
from quantlib.target import Target, triton_unsupported_reason
from quantlib.tuning import Config, config_for

WIDEST = 4096  # A norm holds a whole pair in one block's registers.
_INNER, _OUTER = range(OUTPUT), range(OUTPUT, OUTPUT + 1)
_MOST_SLABS = 16
_SMALLEST_SLAB = 2**15  # pairs. Fewer would leave SMs idle.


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


def slab_pairs(plan: TrianglePlan) -> int:
    """How many pairs are normalized at a time, where no normalized copy of the input is kept."""
    return min(max(round_up(plan.padded_pairs // _MOST_SLABS, 256), _SMALLEST_SLAB), plan.padded_pairs)


def _norm(
    kernel: Any,
    tensors: tuple[Tensor | None, ...],
    planes: bool,
    plan: TrianglePlan,
    target: Target,
    slab: range | None = None,
) -> None:
    """Launch the norm on a `slab` of pairs; or, with none, its backward on all."""
    width = plan.hidden if planes else plan.dim
    config, block = config_for("triangle_norm_planes" if planes else "triangle_norm", target), next_power_of_2(width)
    tile = min(max(config.tile_m * config.tile_n // block, 1), 256)
    first = () if slab is None else (plan.eps, slab.start // tile)
    scalars = *first, plan.padded_pairs, plan.n, plan.side, width, planes, tile, block
    launch(kernel, (plan.padded_pairs if slab is None else len(slab)) // tile, config, tensors, scalars)


def _normalize_input(
    x: Tensor, mask: Tensor | None, out: Input, slab: range, plan: TrianglePlan, target: Target
) -> None:
    _norm(_kernels().normalize_kernel, (x, out.values, out.rstd, mask, out.mask), False, plan, target, slab)


def _normalize_o(o: Tensor, out: Tensor, rstd: Tensor, slab: range, plan: TrianglePlan, target: Target) -> None:
    _norm(_kernels().normalize_kernel, (o, out, rstd, None, None), True, plan, target, slab)


def _normalized_slabs(
    x: Tensor, mask: Tensor | None, plan: TrianglePlan, target: Target
) -> Iterator[tuple[range, Input]]:
    """Each slab of pairs with its normalized input, which overwrites the one before."""
    size = slab_pairs(plan)
    rstd, padded_mask = (x.new_empty(size, dtype=torch.float32) for _ in range(2))
    normalized = Input(x.new_empty((size, plan.dim), dtype=plan.dtype), rstd, padded_mask)
    for first in range(0, plan.padded_pairs, size):
        slab = range(first, min(first + size, plan.padded_pairs))
        _normalize_input(x, mask, normalized, slab, plan, target)
        yield slab, normalized


def dot_precision(dtype: torch.dtype, target: Target) -> str:
    """How the kernels multiply, which in float32 follows PyTorch's setting of the moment."""
    if dtype != torch.float32 or target.vendor != "nvidia":
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _gated_config(name: str, plan: TrianglePlan, target: Target) -> Config:
    return config_for("triangle_gated_32" if plan.dtype == torch.float32 else name, target)


def _gated(
    layers: range,
    inputs: tuple[Input, Tensor | None, Folded],
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    slab: range,
    plan: TrianglePlan,
    target: Target,
    adds: bool = False,
) -> None:
    """Launch `gated_kernel`. `outputs` are its `out`, `upstream` and `bias_sums`."""
    x, o, folded = inputs
    config = _gated_config("triangle_gated" if outputs[1] is None else "triangle_gated_backward", plan, target)
    blocks = len(layers) * ceil_div(plan.hidden if o is None else plan.dim, config.tile_n)
    first = 2 * plan.hidden * layers[0], slab.start // config.tile_m
    sizes = plan.padded_pairs, plan.n, plan.side, plan.dim, plan.hidden, folded.matrices.shape[1], len(layers)
    scalars = *first, *sizes, adds, dot_precision(plan.dtype, target), config.tile_m, config.tile_n, config.tile_k
    tensors = x.values, o, x.mask, *folded, *outputs
    launch(_kernels().gated_kernel, len(slab) // config.tile_m * blocks, config, tensors, scalars)


def _project_channels(
    x: Tensor, mask: Tensor | None, folded: Folded, channels: range, plan: TrianglePlan, target: Target
) -> Tensor:
    rows = (tensor[: 4 * plan.hidden].unflatten(0, (4, -1))[:, channels.start : channels.stop] for tensor in folded)
    folded, plan = Folded(*(part.flatten(0, 1).contiguous() for part in rows)), plan._replace(hidden=len(channels))
    ab = x.new_empty((2, plan.hidden, *plan.grid), dtype=plan.dtype)
    for slab, normalized in _normalized_slabs(x, mask, plan, target):
        _gated(_INNER, (normalized, None, folded), (ab, None, None), slab, plan, target)
    return ab


def project(
    x: Tensor,
    mask: Tensor | None,
    folded: Folded,
    save: bool,
    plan: TrianglePlan,
    target: Target,
    channels: range | None = None,
) -> tuple[Tensor, Input | None]:
    if channels is not None:
        return _project_channels(x, mask, folded, channels, plan, target), None
    saved, pairs = empty_input(x, plan), range(plan.padded_pairs)
    _normalize_input(x, mask, saved, pairs, plan, target)
    ab = x.new_empty((2, plan.hidden, *plan.grid), dtype=plan.dtype)
    _gated(_INNER, (saved, None, folded), (ab, None, None), pairs, plan, target)
    return ab, saved


def finish_into(
    out: Tensor, o: Tensor, x: Tensor, folded: Folded, plan: TrianglePlan, target: Target, adds: bool = False
) -> Tensor:
    """`finish`, slab by slab. `out` may be `x`, since a slab is read before it is written."""
    values = o.new_empty((plan.hidden, slab_pairs(plan)), dtype=plan.dtype)
    for slab, normalized in _normalized_slabs(x, None, plan, target):
        _normalize_o(o, values, normalized.rstd, slab, plan, target)  # Nothing reads either norm's `rstd`.
        _gated(_OUTER, (normalized, values, folded), (out, None, None), slab, plan, target, adds)
    return out


def finish(
    o: Tensor,
    x: Tensor,
    normalized: Input | None,
    folded: Folded,
    plan: TrianglePlan,
    target: Target,
    adds: bool = False,
) -> tuple[Tensor, SavedO | None]:
    if normalized is None:
        out = x if adds else x.new_empty(plan.shape, dtype=plan.dtype)
        return finish_into(out, o, x, folded, plan, target, adds), None
    saved, pairs = in_place_of(o, plan), range(plan.padded_pairs)
    _normalize_o(o, *saved, pairs, plan, target)
    out = x.new_empty(plan.shape, dtype=plan.dtype)
    _gated(_OUTER, (normalized, saved.values, folded), (out, None, None), pairs, plan, target)
    return out, saved


def _gate_grads(
    layer: int, grad: Tensor, x: Input, o: Tensor | None, folded: Folded, plan: TrianglePlan, target: Target
) -> tuple[Tensor, Tensor]:
    rows, pairs = 2 * (plan.hidden if o is None else plan.dim), plan.padded_pairs
    tiles = pairs // _gated_config("triangle_gated_backward", plan, target).tile_m
    grads, bias_sums = x.values.new_empty((rows, pairs)), x.rstd.new_empty((tiles, rows))
    _gated(range(layer, layer + 1), (x, o, folded), (grads, grad, bias_sums), range(pairs), plan, target)
    return grads, bias_sums


class Stage(NamedTuple):
    """What another backend may replace in this one's backward: the gate's kernel, and the padding that it reads."""

    # The gradients of a layer's value and gate, (2 * width, padded pairs), and their float32 sums, (parts, 2 * width).
    gate_grads: Callable[[int, Tensor, Input, Tensor | None, Folded, TrianglePlan, Target], tuple[Tensor, Tensor]]
    padded_width: Callable[[int], int]


_OWN_STAGE = Stage(_gate_grads, padded_width)


def _rows_of(layer: int, tensor: Tensor, plan: TrianglePlan, stage: Stage) -> Tensor:
    """A layer's rows of a folded tensor, without their padding, as (2, width, ...): the value's and the gate's."""
    width = plan.dim if layer == OUTPUT else plan.hidden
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
    value_grad, gate_grad = _through_gate(OUTPUT, grad, x, o.values, folded, sums, plan, target, stage)
    value, gate = _rows_of(OUTPUT, folded.matrices, plan, stage)
    o_grad, share = torch.empty_like(o.values), torch.empty_like(x.values)
    matmul_into(gate_grad.T, gate[:, : plan.dim], share.view(-1, plan.dim))
    matmul_into(value[:, : plan.hidden].T, value_grad, o_grad.view(plan.hidden, -1))
    _norm(_kernels().normalize_backward_kernel, (o_grad, *o, o_grad), True, plan, target)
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
    _norm(_kernels().normalize_backward_kernel, (share, x.values, x.rstd, out), False, plan, target)
    return out
