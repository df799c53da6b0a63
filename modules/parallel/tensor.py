"""A linear layer whose weight is a DTensor, as PyTorch's own tensor-parallel plans leave it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from quantlib.errors import UnsupportedError
from quantlib.modules.parallel.local import local, summed, whole
from quantlib.modules.parallel.wire import Wire


class _Axis(NamedTuple):
    """The placements along one axis of the mesh."""

    x: Placement
    x_grad: Placement
    weight_grad: Placement
    bias: Placement
    bias_grad: Placement
    y: Placement


def _axis(x: Any, weight: Any, last: int) -> _Axis:
    everywhere = Replicate()
    if weight == Shard(0):
        return _Axis(everywhere, Partial(), weight, weight, weight, Shard(last))
    if weight == Shard(1):
        return _Axis(Shard(last), Shard(last), weight, everywhere, everywhere, Partial())
    if weight != everywhere:
        raise UnsupportedError(
            f"linear: the weight's placement is {weight}. Shard its rows or columns, or replicate it."
        )
    if type(x) is Shard and x.dim % (last + 1) != last:  # Each rank has its own tokens.
        return _Axis(x, x, Partial(), everywhere, Partial(), x)
    return _Axis(*[everywhere] * 6)


def _check(x: Any, weight: Any, bias: Any) -> None:
    for name, tensor in (("the input", x), ("weight", weight), ("bias", bias)):
        if tensor is not None and not isinstance(tensor, DTensor):
            raise TypeError(
                f"linear: some of its tensors are DTensors, but {name} is not. Give the layer a style in "
                "parallelize_module's plan, or pass it local tensors. With fully_shard, call the sharded module itself."
            )
        if tensor is not None and tensor.device_mesh != x.device_mesh:
            raise ValueError(
                f"linear: {name} is on {tensor.device_mesh} and the input on {x.device_mesh}. Use one mesh."
            )
    if weight.ndim != 2 or x.ndim == 0 or not (x.shape[-1] == weight.shape[1] or _is_guessed(x, weight)):
        raise ValueError(
            f"linear: the input must be (..., in) and weight (out, in), not {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: bias has shape {tuple(bias.shape)}, but weight needs ({weight.shape[0]},).")


def _is_guessed(x: Any, weight: Any) -> bool:
    """`RowwiseParallel` takes a local input's width times the ranks for the whole, which uneven shards do not give.

    No global shape tells that from a wrong input, so here alone the ranks ask each other.
    """
    mesh = weight.device_mesh
    if weight.placements != (Shard(1),) or weight.shape[1] % mesh.size() == 0 or x.shape[-1] % mesh.size():
        return False
    fits = x._local_tensor.shape[-1] == weight._local_tensor.shape[1]
    if torch.compiler.is_compiling():
        return fits
    return not Wire(mesh.get_group().group_name).total(torch.tensor([int(not fits)], device=x.device)).item()


def sharded_linear(product: Callable[..., Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """`product` of the local parts. Each rank quantizes its own, so blocks restart at each shard."""
    _check(x, weight, bias)
    mesh, pairs = weight.device_mesh, zip(x.placements, weight.placements, strict=True)
    axes = [_axis(of_x, of_weight, x.ndim - 1) for of_x, of_weight in pairs]
    if bias is not None:
        wanted = tuple(axis.bias for axis in axes)
        bias = bias if bias.placements == wanted else bias.redistribute(placements=wanted)
        bias = summed(bias, [axis.bias_grad for axis in axes])
        if any(axis.y.is_partial() and mesh.get_local_rank(index) > 0 for index, axis in enumerate(axes)):
            bias = bias - bias.detach()  # The sum takes the bias once, and every rank gets its gradient.
    own = local(x, [axis.x for axis in axes], [axis.x_grad for axis in axes])
    y = product(own, summed(weight, [axis.weight_grad for axis in axes]), bias)
    return whole(y, mesh, [axis.y for axis in axes], (*x.shape[:-1], weight.shape[0]))
