"""Keeps activation checkpointing right.

A checkpoint recomputes its forward during backward: after the `fp8_recipe` block has ended and, on CUDA, on another
thread. Recomputed in another precision, a reentrant checkpoint gives gradients a few percent wrong and no error.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from quantlib._compat.autograd import (
    can_patch_checkpoints,
    is_in_backward,
    is_in_function_forward,
    next_node_number,
    patch_checkpoints,
    running_node_number,
)
from quantlib.errors import UnsupportedError
from quantlib.recipes.recipe import Recipe

_lock = threading.Lock()
_wrapped = False


def wrap_recomputation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make both kinds of PyTorch's checkpoint recompute `wrap(function)` from now on. Later calls do nothing."""
    global _wrapped
    with _lock:
        if _wrapped:
            return
        if not can_patch_checkpoints():
            raise UnsupportedError(
                f"fp8_recipe cannot follow activation checkpointing in torch {torch.__version__}. Upgrade quantlib, "
                "or drop the block and bind the recipe: quantlib.convert(model, quantlib.BlockScaling())."
            )
        patch_checkpoints(wrap)
        _wrapped = True


@dataclass(slots=True)
class _RecipeHistory:
    """A layer's recent recipes. Times are autograd's sequence numbers, which count the nodes that a thread has made."""

    recipe: Recipe | None
    latest: int  # the last forward
    changed: int  # the last forward under another recipe
    recomputable: bool  # False while the owner has run under plain `no_grad` alone


_histories: weakref.WeakKeyDictionary[object, _RecipeHistory] = weakref.WeakKeyDictionary()


def check_recomputation(owner: object, recipe: Recipe | None, captured: bool) -> None:
    """Record a forward of `owner`; or refuse to recompute one, if its recipe was not captured and may differ."""
    history = _histories.get(owner)
    same = history is None or history.recipe is recipe or history.recipe == recipe
    if not is_in_backward():
        # A forward under plain `no_grad` is most likely an evaluation, so it counts only for want of another.
        recomputable = torch.is_grad_enabled() or is_in_function_forward()
        if history is None:
            _histories[owner] = _RecipeHistory(recipe, next_node_number(), 0, recomputable)
        elif recomputable or not history.recomputable:
            history.changed = history.changed if same else history.latest
            history.recipe, history.latest, history.recomputable = recipe, next_node_number(), recomputable
    elif history is not None and not captured:
        node = running_node_number()
        if not same or (node is not None and node < history.changed):
            refuse_recomputation()


class _RecomputationError(UnsupportedError, AssertionError):
    """An error that is also an assertion, which Dynamo lets through as it is. It wraps any other in one of its own."""


def refuse_recomputation() -> None:
    raise _RecomputationError(
        "A checkpoint is recomputing a layer that has since run, or now runs, under another recipe, which may "
        "give wrong gradients. Pass the checkpoint quantlib.bind_recipe(function); or bind the recipe with "
        "quantlib.convert(model, quantlib.BlockScaling()) and use no fp8_recipe block around the model."
    )
