"""A scope in which Linears that are called on one tensor quantize it once, and sum its gradient in their GEMMs.

Each call is an autograd node of its own, so nothing is computed on the guess that a later call will want it. A compiled
graph needs no scope, since the compiler merges the equal quantizing ops.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantlib._compat.autograd import apply_function, saved_tensor_hooks, version_of
from quantlib._compat.cuda import current_device, current_stream
from quantlib._compat.dispatch import function_mode_count, innermost_function_mode
from quantlib._compat.distributed import local_tensor
from quantlib.modules.core.dense import DENSE
from quantlib.modules.core.functions import LinearFn
from quantlib.modules.core.operands import OperandSpec, Saved, to_saved
from quantlib.modules.core.plan import LinearPlan
from quantlib.modules.core.programs import as_matrix
from quantlib.modules.core.weights import Weight

T = TypeVar("T")

# Each hands a tensor's memory to code whose writes PyTorch does not count, or gives the tensor other memory.
_ESCAPES = {"data_ptr", "numpy", "untyped_storage", "storage", "__array__", "__dlpack__", "__set__"}


def _storage_of(value: object) -> torch.UntypedStorage | None:
    local = local_tensor(value)
    return local.untyped_storage() if type(local) in (Tensor, nn.Parameter) and local.layout == torch.strided else None


def _surroundings() -> tuple[Any, ...]:
    stream = current_stream(current_device()) if torch.cuda.is_initialized() else None
    return saved_tensor_hooks(), stream


class WriteWatch(TorchFunctionMode):
    """Sees the writes to a tensor that its version misses, as through `.data`, between `start` and `stop`."""

    def __init__(self) -> None:
        super().__init__()
        self._depth, self._pushed = function_mode_count(), False
        self._x: Tensor | None = None
        self._surroundings = _surroundings()

    def can_share(self) -> bool:
        """False where nothing can be shared: on another stream, or in a checkpoint, which recomputes with no scope."""
        return self._surroundings == _surroundings()

    def start(self, x: Tensor) -> bool:
        """Start to watch `x`. It returns False inside another mode's block, which would end before ours."""
        if not self._pushed and function_mode_count() == self._depth:
            self.__enter__()
            self._x, self._pushed = x, True
        return self._x is x

    def stop(self, x: Tensor | None = None) -> bool:
        """Whether `x` has been watched, and is unchanged."""
        unchanged, self._x = x is not None and self._x is x, None
        if self._pushed and innermost_function_mode() is self:
            self.__exit__(None, None, None)
            self._pushed = False
        return unchanged

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._x is None:
            return function(*args, **(kwargs or {}))
        given = [*args, *kwargs.values()] if kwargs else list(args)
        given += [part for value in given if type(value) in (list, tuple) for part in value]
        storage = _storage_of(self._x)
        aliases = [
            (value, version_of(value)) for value in given if storage is not None and _storage_of(value) is storage
        ]
        result = function(*args, **(kwargs or {}))
        if aliases and (getattr(function, "__name__", "") in _ESCAPES or any(version_of(t) != v for t, v in aliases)):
            self._x = None
        return result


class SharedInput:
    """The scope of one forward of the parent of `layers`, each of which it calls about once."""

    def __init__(self, layers: Sequence[nn.Module | None]) -> None:
        self.layers, self._calls_left, self._watch = layers, len(layers), WriteWatch()
        self._saved_as: OperandSpec = None
        self._state: Any = None
        self._operands: tuple[Saved, Saved] | None = None
        self._grad_accumulator: Tensor | None = None

    def run(self, function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
        """`function(*args, **kwargs)`, inside the scope."""
        outer, this_thread.scope = this_thread.scope, self
        try:
            return function(*args, **kwargs)
        finally:
            this_thread.scope = outer
            self._watch.stop()

    def pause(self, x: Tensor) -> bool:
        """Stop watching `x`, before a layer touches it. If this returns True, the layer calls `project` next."""
        if not self._watch.stop(x):
            self._state = None
        return self._watch.can_share()

    def project(self, plan: LinearPlan, x: Tensor, weight: Weight) -> Tensor:
        """A layer's output."""
        version, self._calls_left = version_of(x), self._calls_left - 1
        state = plan.fprop[0], torch.is_grad_enabled(), x.requires_grad, version
        if state != self._state or version is None:
            self._state, self._grad_accumulator, self._saved_as, self._operands = state, x, None, None
        if self._operands is None or (plan.wgrad[1] is not None and self._saved_as != plan.wgrad[1]):
            with torch.no_grad():
                rowwise, saved = plan.prepare_input(DENSE, as_matrix(x.detach()))
            self._operands, self._saved_as = (to_saved(rowwise), saved), plan.wgrad[1]

        accumulates = self._calls_left > 0 and plan.dgrad[0] is not None
        y = apply_function(LinearFn, plan, DENSE, self._operands, accumulates, self._grad_accumulator, None, *weight)
        if accumulates:
            y, self._grad_accumulator = y
        if self._calls_left <= 0 or not self._watch.start(x):
            self._state = self._grad_accumulator = self._operands = None
        return y


class _InputScope(threading.local):
    scope: SharedInput | None = None


this_thread = _InputScope()


def scope_of(layer: nn.Module | None, x: Tensor) -> SharedInput | None:
    """The open scope that `layer` belongs to, which is told that the layer is about to read `x`."""
    scope = None if torch.compiler.is_compiling() else this_thread.scope
    if scope is None or layer is None or layer not in scope.layers:
        return None
    return scope if scope.pause(x) else None
