"""The dispatcher's private names: its modes, and what a wrapper subclass of `Tensor` needs."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["disable_dispatch_modes", "tree_leaves", "tree_map", "tree_map_only"]

_C: Any = torch._C

NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
DisableAutocast = _C._DisableAutocast
assert_async = torch._assert_async
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_jit_tracing = _C._is_tracing
# As `as_strided`, from the tensor's own offset, but with no dispatch, and the result has a version counter of its own.
reinterpret_tensor = _C._dynamo.guards._reinterpret_tensor
make_wrapper_subclass = _C.TensorBase._make_wrapper_subclass
set_data = _C.TensorBase.data.__set__
# What `Tensor.to` and `Tensor.pin_memory` dispatch to, and two ops on lists with the method that each applies.
TO_COPY, PIN_MEMORY = torch.ops.aten._to_copy.default, torch.ops.aten._pin_memory.default
FOREACH: dict[Any, Any] = {torch.ops.aten._foreach_lerp_: Tensor.lerp_, torch.ops.aten._foreach_copy_: Tensor.copy_}


def forbid_data_pointer(wrapper: Tensor, message: str) -> None:
    """Make C++ code raise, which would otherwise read a wrapper subclass through a null pointer."""
    if hasattr(_C, "_set_storage_data_ptr_access_error_msg"):
        _C._set_storage_data_ptr_access_error_msg(_C._storage_address(wrapper), message)
    else:  # A build without CUDA has only this, which misses const pointers and has a message of its own.
        _C._set_throw_on_mutable_data_ptr(wrapper)


def schema_arguments(op: Any) -> list[Any]:
    return op._schema.arguments


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def returns_nothing(op: Any) -> bool:
    """Whether an op is called only for its effect, as an assert is."""
    return not op._schema.returns


def writes_values(op: Any) -> bool:
    """Whether an op writes to an argument's memory."""
    return op._schema.is_mutable and torch.Tag.inplace_view not in op.tags


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
