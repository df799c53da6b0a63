"""From DTensors to this rank's part of them and back, for a sharded linear layer or head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from quantlib._compat.distributed import local_tensor
from quantlib.custom_ops import define_op
from quantlib.errors import UnsupportedError
from quantlib.formats import ceil_div
from quantlib.modules.core.collectives import Collectives
from quantlib.ops.cross_entropy.labels import VocabShard
from quantlib.ops.linear_cross_entropy import op
from quantlib.ops.token_log_probs import op as log_probs_op


def shard_ranges(size: int, ranks: int) -> list[range]:
    """Each rank's part of an axis, as DTensor cuts it. The last ones may be short or empty."""
    step = ceil_div(size, ranks)
    return [range(min(rank * step, size), min(rank * step + step, size)) for rank in range(ranks)]


def to_local(tensor: DTensor, placements: Sequence[Placement], grad: Sequence[Placement] | None = None) -> Tensor:
    """This rank's part of `tensor` once it has these placements. Its gradient is taken to have those in `grad`."""
    if tuple(tensor.placements) != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=grad)


def to_local_partial_grad(parameter: DTensor, grad: Sequence[Placement]) -> Tensor:
    """A parameter's local part, where `grad` may be partial. Backward then sums it, as optimizers expect."""
    if parameter.requires_grad and torch.is_grad_enabled() and tuple(grad) != tuple(parameter.placements):
        parameter = parameter.redistribute(placements=parameter.placements)
    return parameter.to_local(grad_placements=grad)


def from_local(part: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """The DTensor of this rank's `part`. The shape is given, since uneven parts do not tell it."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    return DTensor.from_local(part.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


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
    """Whether `RowwiseParallel` has misjudged the input's width, as a local one times the ranks, for uneven shards.

    No global shape tells that from a wrong input, so here alone the ranks ask each other.
    """
    mesh = weight.device_mesh
    if weight.placements != (Shard(1),) or weight.shape[1] % mesh.size() == 0 or x.shape[-1] % mesh.size():
        return False
    fits = local_tensor(x).shape[-1] == local_tensor(weight).shape[1]
    if torch.compiler.is_compiling():
        return fits
    misfits = torch.tensor([int(not fits)], device=x.device)
    return not Collectives(mesh.get_group().group_name).all_reduce(misfits).item()


def sharded_linear(linear: Callable[..., Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """`linear` of the local parts. Each rank quantizes its own, so blocks restart at each shard."""
    _check(x, weight, bias)
    mesh, pairs = weight.device_mesh, zip(x.placements, weight.placements, strict=True)
    axes = [_axis(of_x, of_weight, x.ndim - 1) for of_x, of_weight in pairs]
    if bias is not None:
        wanted = tuple(axis.bias for axis in axes)
        bias = bias if bias.placements == wanted else bias.redistribute(placements=wanted)
        bias = to_local_partial_grad(bias, [axis.bias_grad for axis in axes])
        if any(axis.y.is_partial() and mesh.get_local_rank(index) > 0 for index, axis in enumerate(axes)):
            bias = bias - bias.detach()  # The sum takes the bias once, and every rank gets its gradient.
    own = to_local(x, [axis.x for axis in axes], [axis.x_grad for axis in axes])
    y = linear(own, to_local_partial_grad(weight, [axis.weight_grad for axis in axes]), bias)
    return from_local(y, mesh, [axis.y for axis in axes], (*x.shape[:-1], weight.shape[0]))


def check_class_shards(caller: str, classes: int, ranks: int) -> None:
    if not shard_ranges(classes, ranks)[-1]:
        raise ValueError(f"{caller}: {classes} classes leave some of {ranks} ranks without any. Use fewer ranks.")


def vocab_shard(group_name: str, classes: int) -> VocabShard:
    group = Collectives(group_name)
    parts = shard_ranges(classes, group.size)
    return VocabShard(parts[group.rank].start, classes, len(parts[0]), group.all_gather, group.all_reduce)


def _define_sharded(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """A head's op, whose first arguments are the group that shares the classes, and their number."""
    return define_op(
        f"sharded_{name}(str group, SymInt classes, {schema}) -> Tensor[]",
        lambda group, classes, *arguments: run(*arguments, shard=vocab_shard(group, classes)),
        lambda group, classes, *arguments: fake(*arguments),
    )


losses_and_gradients = _define_sharded("linear_cross_entropy", op.ARGUMENTS, op.run, op.empty_results)
token_statistics = _define_sharded(*log_probs_op.FORWARD)
token_gradients = _define_sharded(*log_probs_op.BACKWARD)


def to_replicated(value: Any) -> Any:
    return to_local(value, [Replicate()]) if isinstance(value, DTensor) else value


def local_head(
    hidden: Any,
    weight: Any,
    bias: Any,
    target: Any,
    class_weight: Any,
    owner: nn.Module | None,
    caller: str = "linear_cross_entropy",
) -> tuple[tuple[Any, ...], tuple[str, int]]:
    """The head's tensors as this rank needs them; and the group that shares the classes, with their number."""
    if not isinstance(weight, DTensor) or weight.placements != (Shard(0),):
        found = f"has placements {weight.placements}" if isinstance(weight, DTensor) else "is no DTensor"
        raise UnsupportedError(
            f"{caller}: with DTensors the weight must be sharded by class, but it {found}. Give the head "
            "quantlib.VocabParallel(), or pass local tensors."
        )
    if not isinstance(hidden, DTensor) and not hasattr(owner, "shards_classes"):
        raise UnsupportedError(
            f"{caller}: the weight is a DTensor and hidden is not, so the ranks may hold different tokens. With "
            "fully_shard, compute the loss inside the forward of the module that gathers this weight. For a vocabulary "
            "that is sharded over ranks with the same tokens, use quantlib.VocabParallel(), or pass a DTensor."
        )
    mesh = weight.device_mesh
    if bias is not None and not (isinstance(bias, DTensor) and bias.placements == weight.placements):
        raise UnsupportedError(f"{caller}: the weight is sharded by class, and bias is not. Shard both alike.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{caller}: bias has shape {tuple(bias.shape)}, but weight needs ({weight.shape[0]},).")
    if any(isinstance(value, DTensor) and value.device_mesh != mesh for value in (hidden, bias, target, class_weight)):
        raise ValueError(f"{caller}: the weight is on {mesh}, and another argument is not. Use one mesh.")
    check_class_shards(caller, weight.shape[0], mesh.size())
    own = weight.to_local(), None if bias is None else bias.to_local()
    tensors = to_replicated(hidden), *own, to_replicated(target), to_replicated(class_weight)
    return tensors, (mesh.get_group().group_name, weight.shape[0])
