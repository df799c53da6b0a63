"""From DTensors to this rank's part of them, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from quantlib.errors import UnsupportedError
from quantlib.modules.parallel.styled import StyledForward
from quantlib.modules.swap import has_foreign_forward
from quantlib.tensor import ceil_div


def spans(size: int, ranks: int) -> list[range]:
    """Each rank's part of an axis, as DTensor cuts it. The last ones may be short or empty."""
    step = ceil_div(size, ranks)
    return [range(min(rank * step, size), min(rank * step + step, size)) for rank in range(ranks)]


def local(tensor: DTensor, placements: Sequence[Placement], grad: Sequence[Placement] | None = None) -> Tensor:
    """This rank's part of `tensor` once it has these placements. Its gradient is taken to have those in `grad`."""
    if tuple(tensor.placements) != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=grad)


def summed(parameter: DTensor, grad: Sequence[Placement]) -> Tensor:
    """A parameter's local part, where `grad` may be partial. Backward then sums it, as optimizers expect."""
    if parameter.requires_grad and torch.is_grad_enabled() and tuple(grad) != tuple(parameter.placements):
        parameter = parameter.redistribute(placements=parameter.placements)
    return parameter.to_local(grad_placements=grad)


def whole(part: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """The shape is given, since uneven parts do not tell it."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    return DTensor.from_local(part.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def check_styleable(caller: str, module: nn.Module, mesh: DeviceMesh) -> None:
    if mesh.ndim != 1:
        raise ValueError(f'{caller}: the mesh has {mesh.ndim} axes. Pass one of them, such as mesh["tp"].')
    if has_foreign_forward(module) or isinstance(vars(module).get("forward"), StyledForward):
        raise UnsupportedError(
            f"{caller}: the forward of this {type(module).__name__} has been replaced. Give it one style, before "
            "anything else patches it."
        )
    if any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
        raise UnsupportedError(
            f"{caller}: this {type(module).__name__} is sharded already. Give it one style, before fully_shard."
        )


def distribute(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement, source: int | None) -> None:
    """Replace a parameter, if it is there, by its DTensor. `source` is the rank whose values count, or None for own."""
    if (parameter := module._parameters.get(name)) is not None:
        values = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=source)
        module.register_parameter(name, nn.Parameter(values, parameter.requires_grad))
