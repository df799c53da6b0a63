"""The thread's recipe override: `fp8_recipe` sets it, `bind_recipe` captures it, and layers read it."""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from quantlib._compat.autograd import is_in_backward, is_in_function_forward, next_node_number, running_node_number
from quantlib._compat.dynamo import assume_constant_result
from quantlib.errors import check_switch
from quantlib.recipes import activation_checkpoint
from quantlib.recipes.presets import BlockScaling
from quantlib.recipes.recipe import Recipe, check_recipe

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_RECIPE = BlockScaling()


class _State(threading.local):  # Dynamo cannot trace a ContextVar.
    def __init__(self) -> None:
        # `enabled` is None outside every block, which differs from False: bound recipes then apply.
        self.enabled: bool | None = None
        self.recipe: Recipe | None = None
        # What the innermost block replaced: (enabled, recipe, reads, and the same for the next block out).
        self.outer: Any = None
        self.captured = False  # inside a function from `bind_recipe`
        self.reads = 0


_state = _State()
_compiled_a_layer = False
# The last block that overrode a compiled layer's recipe inside another library's checkpoint: autograd's sequence number
# then, and the block's arguments.
_last_override: tuple[int, bool | None, Recipe | None] = 0, None, None
_this_module: Any = sys.modules[__name__]


class fp8_recipe(contextlib.ContextDecorator):
    """A context manager or decorator inside which this thread's quantlib layers run in FP8.

    Call `backward()` outside the block, as with autocast: backward always follows its own forward. The innermost block
    counts. Outside any block, a layer runs its bound recipe, which is one that was given to `convert` or to its
    constructor, and runs in high precision if it has none.

    Another thread does not inherit the block. A checkpoint other than `torch.utils.checkpoint` does not restore it, and
    backward then raises `UnsupportedError`. In both cases use `bind_recipe`, or a bound recipe. Asyncio tasks share
    their thread's block, so do not `await` inside one. A block in which no quantlib layer ran warns, unless the process
    has compiled one.

    Args:
        recipe: The `Recipe` for every layer, in place of any bound one. If None, each layer runs its bound recipe, or
            else `BlockScaling()`.
        enabled: If False, every layer runs in high precision, with or without a bound recipe. A frozen layer then
            dequantizes its weight on each call.

    Raises:
        TypeError: If `recipe` is not a `Recipe` or None, or `enabled` is not a bool.
    """

    def __init__(self, recipe: Recipe | None = None, *, enabled: bool = True) -> None:
        check_recipe("fp8_recipe", recipe)
        check_switch("fp8_recipe", "enabled", enabled)
        self._recipe, self._enabled = recipe, enabled

    def __enter__(self) -> None:
        _capture_in_checkpoints()
        reads = None if torch.compiler.is_compiling() else _state.reads
        _state.outer = _state.enabled, _state.recipe, reads, _state.outer
        _state.enabled, _state.recipe = self._enabled, self._recipe

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _state.enabled, _state.recipe, reads, _state.outer = _state.outer
        if torch.compiler.is_compiling() or error_type is not None or not self._enabled:
            return
        # A compiled layer reads the recipe in a guard, which leaves no trace to count.
        if reads == _state.reads and not _compiled_a_layer:
            warnings.warn(
                "fp8_recipe: no quantlib layer ran on this thread inside the block, so it had no effect. "
                "Call quantlib.convert(model) first; for work on another thread, wrap it in quantlib.bind_recipe.",
                stacklevel=2,
            )


def bind_recipe(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function so that it always runs under the `fp8_recipe` block that is open now, or under none if none is.

    Use it for work that runs later or elsewhere: in a worker thread, as in streamed `generate()`, or in the
    recomputation of a custom activation checkpoint.

    Args:
        function: A function or a module.

    Returns:
        A function with the same arguments and results.

    Raises:
        TypeError: If `function` is not callable.
    """
    if not callable(function):
        raise TypeError(f"bind_recipe: expected a function or a module to wrap, not {function!r}.")
    _state.reads += 1  # The block that hands its recipe on has had its effect.
    return functools.update_wrapper(_capture(function), function, updated=())


def _capture(function: Callable[P, T]) -> Callable[P, T]:
    state = _state.enabled, _state.recipe, True

    # Quoted, since Dynamo cannot guard on a ParamSpec.
    def captured(*args: "P.args", **kwargs: "P.kwargs") -> T:
        outer = _state.enabled, _state.recipe, _state.captured
        _state.enabled, _state.recipe, _state.captured = state
        try:
            return function(*args, **kwargs)
        finally:
            _state.enabled, _state.recipe, _state.captured = outer

    return captured


def active_recipe(bound: Recipe | None, owner: object) -> Recipe | None:
    """The recipe for this forward of `owner`, a layer or function whose own recipe is `bound`."""
    if _state.enabled is None:
        recipe = bound
    elif not _state.enabled:
        recipe = None
    elif _state.recipe is not None:
        recipe = _state.recipe
    else:
        recipe = DEFAULT_RECIPE if bound is None else bound

    if torch.compiler.is_compiling():
        _note_compiled_layer()
        if _this_module.may_recompute_an_override:
            _refuse_recomputation()
        if _state.enabled is not None and recipe is not bound and recipe != bound:
            assert _this_module.has_noted_an_override
    else:
        _state.reads += 1
        activation_checkpoint.check_recomputation(owner, recipe, _state.captured)
    return recipe


def __getattr__(name: str) -> bool:
    """`check_recomputation` for compiled layers, of which only the guards run on each call.

    A graph is guarded on each module attribute that it has read, so these two are worked out anew each time.
    """
    global _last_override
    if name == "has_noted_an_override":
        if _state.enabled is not None and not (_state.captured or is_in_backward()) and is_in_function_forward():
            _last_override = next_node_number(), _state.enabled, _state.recipe
        return True
    if name == "may_recompute_an_override":
        node = None if _state.captured else running_node_number()
        return node is not None and node < _last_override[0] and _last_override[1:] != (_state.enabled, _state.recipe)
    raise AttributeError(name)


# Dynamo runs these while it traces, and leaves them out of the graph.


@assume_constant_result
def _capture_in_checkpoints() -> None:
    activation_checkpoint.wrap_recomputation(_capture)


@assume_constant_result
def _note_compiled_layer() -> None:
    global _compiled_a_layer
    _compiled_a_layer = True


@assume_constant_result
def _refuse_recomputation() -> None:
    activation_checkpoint.refuse_recomputation()
