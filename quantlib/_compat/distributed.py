"""DTensor's and FSDP's private names. Importing this does not need `torch.distributed`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The names under which the activation checkpoint wrapper and FSDP1 hold their module.
CHECKPOINTED_CHILD, FSDP1_CHILD = "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


def is_dtensor(value: object) -> bool:
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local_tensor(tensor: Any) -> Any:
    """A DTensor's own part, without the autograd node of `to_local`; or any other value as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def wrap_local(local: Tensor, outline: Any) -> Any:
    """A DTensor like `outline` around `local`, which `from_local` would move to the mesh's device."""
    return type(outline)(local, outline._spec, requires_grad=False)


def process_group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def traceable_all_reduce(values: Tensor, group_name: str) -> Tensor:
    """The sum over the ranks, as ops that a compiler can trace."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(values, "sum", group_name))


def is_fsdp1_flattened(weight: object) -> bool:
    """Whether FSDP1 has made it part of a flat parameter."""
    return any(getattr(tensor, "_fsdp_flattened", False) for tensor in (weight, getattr(weight, "_base", None)))


def is_fsdp2_managed(module: nn.Module) -> bool:
    """Whether `fully_shard` has taken the module, or one around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp2_unit(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def has_fsdp2_run(model: Any) -> bool:
    return any(part._get_fsdp_state()._is_root is not None for part in model.modules() if is_fsdp2_unit(part))


def unsharded_class(module: Any) -> type:
    """The module's class before `fully_shard` derived one from it."""
    return type(module).__bases__[-1] if is_fsdp2_unit(module) else type(module)


@contextlib.contextmanager
def as_if_unsharded(model: nn.Module) -> Iterator[None]:
    """For a block, FSDP2's modules have their own classes, and whole parameters on the meta device.

    A module that gets another class in the block then has FSDP2's on top of that one.
    """
    units: Any = {module: type(module) for module in model.modules() if is_fsdp2_unit(module)}
    managed = [module for module in model.modules() if is_fsdp2_managed(module)]
    shards = [(part, *named) for part in managed for named in part.named_parameters(recurse=False)]
    for module, name, shard in shards:
        module._parameters[name] = nn.Parameter(torch.empty(shard.shape, dtype=shard.dtype, device="meta"))
    for module in units:
        module.__class__ = unsharded_class(module)
    try:
        yield
    finally:
        for module, name, shard in shards:
            module._parameters[name] = shard
        for module, kind in units.items():
            bases, members = (*kind.__bases__[:-1], type(module)), {"__deepcopy__": kind.__deepcopy__}
            module.__class__ = kind if bases == kind.__bases__ else type(kind.__name__, bases, members)


def is_sharding_hook(hook: Any) -> bool:
    """Whether it is a forward hook of FSDP2 or ZeRO-3. They take any tensors as the output, and read no values."""
    owners = "torch.distributed.fsdp.", "deepspeed.runtime.zero.", "deepspeed.utils.nvtx"
    return (getattr(hook, "__module__", None) or "").startswith(owners)
