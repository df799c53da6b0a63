"""Dynamo's private names. Importing this does not import Dynamo, which takes longer than all of quantlib."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
COMPILED_CHILD = "_orig_mod"  # The name under which `torch.compile`'s wrapper holds its module.


def assume_constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`: Dynamo runs the function while it traces, and keeps its result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile(function: F) -> F:
    """Keep Dynamo out of a function and its callees where eager code in a compiled region calls it, at no cost."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@assume_constant_result
def is_exporting() -> bool:
    """Whether this is an export. In torch 2.11's Dynamo, `torch.compiler.is_exporting` is true under compile too."""
    return torch.compiler.is_exporting()


def shared_attribute(module: Any, name: str) -> Any:
    """`getattr`, for a value that a model's layers share. It spares compiled decoding many guards on every token."""
    if torch.compiler.is_dynamo_compiling() and not (torch.is_grad_enabled() or is_exporting()):
        from quantlib._compat.dynamo_tracing import traced_shared_attribute

        return traced_shared_attribute(module, name)
    return getattr(module, name)


def class_of(module: Any) -> Any:
    """`type(module)`, as a `shared_attribute`."""
    return shared_attribute(module, "__class__") if torch.compiler.is_dynamo_compiling() else type(module)


def instance_attributes(module: Any) -> dict[str, Any]:
    """`vars(module)`, for a caller that looks there for a `forward`."""
    if torch.compiler.is_dynamo_compiling():
        from quantlib._compat.dynamo_tracing import guard_forward

        guard_forward(module)
    return vars(module)


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A check, in C++, that as many other tensors are like these. It holds no tensor.

    It compares types, devices, dtypes, shapes, strides, `requires_grad` and dispatch keys, autocast's among them. A
    tensor that is given twice fails it.
    """
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
