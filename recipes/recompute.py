"""Keeps activation checkpointing right. It needs private PyTorch names, which tests/recipes watch over.

A checkpoint replays its forward during backward: after the `fp8_recipe` block has ended and, on CUDA, on another
thread. Replayed in another precision, a reentrant checkpoint gives gradients a few percent wrong and no error.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint as checkpointing

from quantlib.errors import UnsupportedError
from quantlib.recipes.recipe import Recipe

_lock = threading.Lock()
_wrapped = False


def _check_hook_points() -> None:
    frame = getattr(checkpointing, "_CheckpointFrame", None)
    takes_function = frame is not None and list(inspect.signature(frame).parameters)[:1] == ["recompute_fn"]
    if not takes_function or "run_function" not in checkpointing.CheckpointFunction.backward.__code__.co_names:
        raise UnsupportedError(
            f"fp8_recipe cannot follow activation checkpointing in torch {torch.__version__}. "
            "Upgrade quantlib, or drop the block and bind the recipe: quantlib.convert(model, quantlib.BlockScaling())."
        )


def wrap_replays(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, both kinds of stock checkpoint store `wrap(function)` to replay. Later calls do nothing."""
    global _wrapped
    with _lock:
        if _wrapped:
            return
        _check_hook_points()
        frame: Any = checkpointing._CheckpointFrame
        reentrant: Any = checkpointing.CheckpointFunction
        frame_init, reentrant_forward = frame.__init__, reentrant.forward

        def init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            frame_init(self, wrap(recompute_fn), *args, **kwargs)

        def forward(ctx: Any, *args: Any) -> Any:
            output = reentrant_forward(ctx, *args)
            ctx.run_function = wrap(ctx.run_function)
            return output

        frame.__init__, reentrant.forward = init, staticmethod(forward)
        _wrapped = True


class _History(NamedTuple):
    """Times are autograd's sequence numbers, which count the nodes that a thread has made."""

    recipe: Recipe | None
    latest: int  # the last forward
    changed: int  # the last forward under another recipe
    replayable: bool  # False while the owner has run under plain `no_grad` alone


_histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


def _may_be_replayed() -> bool:
    # An autograd.Function turns both kinds of gradient off around its forward; `no_grad` only the backward kind.
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def check_replay(owner: object, recipe: Recipe | None, carried: bool) -> None:
    """Record a forward of `owner`; or refuse a replay of one, if its recipe was not carried over and may differ."""
    history = _histories.get(owner)
    same = history is None or history.recipe is recipe or history.recipe == recipe
    if torch._C._current_graph_task_id() == -1:
        # A forward under plain `no_grad` is most likely an evaluation, so it counts only for want of another.
        replayable = _may_be_replayed()
        if replayable or history is None or not history.replayable:
            changed = 0 if history is None else history.changed if same else history.latest
            _histories[owner] = _History(recipe, torch._C._autograd._get_sequence_nr(), changed, replayable)
    elif history is not None and not carried:
        node = torch._C._current_autograd_node()
        if not same or (node is not None and node._sequence_nr() < history.changed):
            raise UnsupportedError(
                "A checkpoint is replaying a layer that has since run, or now runs, under another recipe, which may "
                "give wrong gradients. Pass the checkpoint quantlib.bind_recipe(function); or bind the recipe with "
                "quantlib.convert(model, quantlib.BlockScaling()) and use no fp8_recipe block around the model."
            )
