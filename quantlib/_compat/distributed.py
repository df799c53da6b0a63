"""DTensor's and FSDP's private names. Importing this does not need `torch.distributed`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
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
    """It goes by the modules' states and not their classes, so it holds inside `as_if_unsharded`."""
    if not (managed := [part for part in model.modules() if is_fsdp2_managed(part)]):
        return False
    from torch.distributed._composable_state import _get_module_state

    return any(getattr(_get_module_state(part), "_is_root", None) is not None for part in managed)


def unsharded_class(module: Any) -> type:
    """The module's class before `fully_shard` derived one from it."""
    return type(module).__bases__[-1] if is_fsdp2_unit(module) else type(module)


@contextlib.contextmanager
def _on_meta(modules: Iterable[nn.Module], shape_of: Callable[[Any], Any]) -> Iterator[None]:
    """For a block, each of their own parameters for which there is a shape has a stand-in. Ties stay."""
    own: Any = ((module, *named) for module in modules for named in module._parameters.items())
    held = [(module, name, part) for module, name, part in own if part is not None and shape_of(part) is not None]
    stand_ins = {
        id(part): nn.Parameter(torch.empty(shape_of(part), dtype=part.dtype, device="meta"), part.requires_grad)
        for *_, part in held
    }
    for module, name, part in held:
        module._parameters[name] = stand_ins[id(part)]
    try:
        yield
    finally:
        for module, name, part in held:
            module._parameters[name] = part


@contextlib.contextmanager
def as_if_unsharded(model: nn.Module) -> Iterator[None]:
    """For a block, FSDP2's modules have their own classes, and whole parameters on the meta device.

    A module that gets another class in the block then has FSDP2's on top of that one. Frozen weights stay as they are.
    """
    units: Any = {module: type(module) for module in model.modules() if is_fsdp2_unit(module)}
    managed = [module for module in model.modules() if is_fsdp2_managed(module)]
    for module in units:
        module.__class__ = unsharded_class(module)
    try:
        with _on_meta(managed, lambda part: None if hasattr(local_tensor(part), "fp8_data") else part.shape):
            yield
    finally:
        for module, kind in units.items():
            bases, members = (*kind.__bases__[:-1], type(module)), {"__deepcopy__": kind.__deepcopy__}
            module.__class__ = kind if bases == kind.__bases__ else type(kind.__name__, bases, members)


def is_under_zero3(part: object) -> bool:
    """Whether DeepSpeed's ZeRO-3 partitions this parameter, or has hooked this module."""
    return "ds_id" in getattr(part, "__dict__", ())


def as_if_unpartitioned(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a block, the parameters that ZeRO-3 has emptied have their whole shapes, on the meta device."""
    return _on_meta(model.modules(), lambda part: part.ds_shape if is_under_zero3(part) else None)


def is_sharding_hook(hook: Any) -> bool:
    """Whether it is a forward hook of FSDP2 or ZeRO-3. They take any tensors as the output, and read no values."""
    owners = "torch.distributed.fsdp.", "deepspeed.runtime.zero.", "deepspeed.utils.nvtx"
    return (getattr(hook, "__module__", None) or "").startswith(owners)
