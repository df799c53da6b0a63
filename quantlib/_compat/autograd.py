"""Autograd's private state, and the two places where `torch.utils.checkpoint` stores the function to recompute."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C
_this_module: Any = sys.modules[__name__]


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def backward_pass_number() -> int:
    """The number of the running backward pass. One that is started inside it has another."""
    return _C._current_graph_task_id()


def call_after_backward(function: Callable[[], None]) -> None:
    """Call it when the running backward pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def next_node_number() -> int:
    """Autograd's sequence number, which counts the nodes that this thread has made."""
    return _C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_function_forward() -> bool:
    """Whether a Function's forward is running. It turns both kinds of gradient off, and `no_grad` only one."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _is_in_checkpoint() -> bool:
    """Whether a checkpoint may be running this forward, or running it again. A non-reentrant one sets such hooks."""
    if torch.is_inference_mode_enabled():
        return False
    has_hooks = _C._autograd._top_saved_tensors_default_hooks(True) is not None
    return has_hooks or is_in_function_forward() or is_in_backward()


def may_be_training() -> bool:
    """Whether gradients are on, or a checkpoint is around the call. A recomputation gets its forward's answer."""
    if torch.is_grad_enabled():
        return True
    return _this_module.in_checkpoint if torch.compiler.is_compiling() else _is_in_checkpoint()


def __getattr__(name: str) -> bool:
    """`_is_in_checkpoint` for a compiled graph, which is guarded on each module attribute that it has read."""
    if name == "in_checkpoint":
        return _is_in_checkpoint()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def are_transforms_active() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is on."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def version_of(x: Tensor) -> int | None:
    """The count of changes in place. An inference tensor has none."""
    return None if x.is_inference() else x._version


def is_view(x: Tensor) -> bool:
    return x._is_view()


def post_accumulate_hooks(leaf: Tensor) -> dict[Any, Any] | None:
    return leaf._post_accumulate_grad_hooks


def can_patch_checkpoints() -> bool:
    """Whether the checkpoints' private names are where `patch_checkpoints` expects them."""
    frame, given = getattr(checkpointing, "_CheckpointFrame", None), checkpointing.CheckpointFunction.forward
    takes_function = frame is not None and list(inspect.signature(frame).parameters)[:1] == ["recompute_fn"]
    return takes_function and "run_function" in inspect.signature(given).parameters


def patch_checkpoints(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make both kinds of checkpoint store `wrap(function)` to recompute, from now on."""
    frame: Any = checkpointing._CheckpointFrame
    reentrant: Any = checkpointing.CheckpointFunction
    frame_init, reentrant_forward = frame.__init__, reentrant.forward

    def init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        frame_init(self, wrap(recompute_fn), *args, **kwargs)

    def forward(ctx: Any, run_function: Callable[..., Any], *args: Any) -> Any:
        return reentrant_forward(ctx, wrap(run_function), *args)

    frame.__init__, reentrant.forward = init, staticmethod(forward)


def apply_function(function: Any, *arguments: Any) -> Any:
    """`function.apply(*arguments)`. In plain eager mode it skips that method's Python, which visits each argument."""
    if torch.compiler.is_compiling() or _C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)
