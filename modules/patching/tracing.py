"""Traces a module's forward into a `torch.fx` graph, with guards that say for how long the graph holds.

A graph has constants in place of the Python values that the forward read. So each attribute of the module or a child,
and each global function, gets a guard; and a forward that reads anything else is refused.
"""

import enum
import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Collection
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import get_testing_overrides

from quantlib._compat.dynamo import class_of
from quantlib.errors import UnsupportedError
from quantlib.modules.patching.hooks import bypass_reason

# An attribute's path from the traced module.
Path = tuple[str, ...]

_IMMUTABLE = (type(None), int, float, str, enum.Enum, torch.dtype)
_NAMESPACES = {"math", "torch", "torch.functional", "torch.nn", "torch.nn.functional", "torch.special"}
# These would tell a traced value or module from the real one, or reach past the guards.
_INTROSPECTION = re.compile(r"__\w+__|isinstance|type|id|callable|super|vars|globals|eval|exec")


class _Refusal(BaseException):
    """Raised inside a traced forward, whose own `except Exception` must not catch it."""


class Guards(NamedTuple):
    """What a trace read: a mark of each attribute, of which a child comes before its own; and each global."""

    attributes: tuple[tuple[Path, Any], ...] = ()
    globals: tuple[tuple[ModuleType, str, Any], ...] = ()


def _mark(owner: Any, name: str) -> tuple[Any, ...]:
    """What to compare of an attribute. It holds nothing of one instance, so that compiled layers share a graph."""
    value = getattr(owner, name, ...)
    if isinstance(value, nn.Module):
        return nn.Module, (kind := class_of(value)), kind.forward, len(value._modules), bypass_reason(value)
    if isinstance(value, MethodType):
        return "method", value.__func__, value.__self__ is owner
    if isinstance(value, functools.partial):
        return functools.partial, value.func, value.args, tuple(value.keywords.items())
    return (value,) if callable(value) else (type(value), value)


def guards_pass(module: nn.Module, guards: Guards) -> bool:
    for path, seen in guards.attributes:
        owner = module
        for name in path[:-1]:
            owner = getattr(owner, name)
        if _mark(owner, path[-1]) != seen:
            return False
    for namespace, name, value in guards.globals:  # noqa: SIM110
        if getattr(namespace, name, None) is not value:
            return False
    return True


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _is_tensor_function(value: Any) -> bool:
    """Whether it is PyTorch's own, and a node of the graph wherever it is given a traced value."""
    return (
        callable(value)
        and str(getattr(value, "__module__", "")).startswith("torch")
        and value in get_testing_overrides()
    )


class _Value(fx.Proxy):
    """A traced tensor. fx's own proxy has every attribute, and takes `x += y` for `x = x + y`."""

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)) and name not in ("T", "mT"):  # A test with `is` would leave no node.
            raise _Refusal(f"its forward also uses `{name}`")
        return super().__getattr__(name)

    def __bool__(self) -> bool:
        raise _Refusal("its forward branches on a tensor")

    def __len__(self) -> int:
        raise _Refusal("its forward also uses `len`")


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv", "ipow"):
    setattr(_Value, f"__{_name}__", _in_place(getattr(operator, _name)))


class ForwardTracer(fx.proxy.TracerBase):
    """A tracer that keeps the children in `leaves` as nodes. Any other must be `allowed`, if that is given."""

    def __init__(self, module: nn.Module, leaves: Collection[str], allowed: Collection[str] | None = None) -> None:
        super().__init__()
        self.scope, self.module_stack, self.node_name_to_scope = fx.proxy.Scope("", None), {}, {}  # type: ignore[assignment]
        self._module, self._leaves, self._allowed = module, {(name,) for name in leaves}, allowed
        self._attributes: dict[Path, Any] = {}
        self._globals: dict[tuple[ModuleType, str], Any] = {}
        self._functions: set[FunctionType] = set()
        self._modes_read: set[Path] = set()

    @property
    def guards(self) -> Guards:
        return Guards(tuple(self._attributes.items()), tuple((*key, value) for key, value in self._globals.items()))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        name = str(getattr(node.target, "__name__", node.target))
        is_op = node.op not in ("placeholder", "call_module")
        if is_op and self._allowed is not None and name.strip("_") not in self._allowed:
            raise _Refusal(f"its forward also uses `{name}`")
        return _Value(node, self)

    def trace(self, forward: Any, inputs: int, training: bool) -> fx.Graph:
        """The graph of `forward` for this many tensors, in this mode. It raises `UnsupportedError` with any reason."""
        self.graph = fx.Graph()
        try:
            self._check_value("forward", forward)
            values = [self.create_proxy("placeholder", f"input_{index}", (), {}) for index in range(inputs)]
            self.graph.output(self.create_arg(forward(self._copy(self._module, (), training), *values)))
            if len(self._modes_read) > 1:
                raise _Refusal("its forward depends on several modules' `training`, which can differ")
            self._refuse_imports()
        except _Refusal as refusal:
            raise UnsupportedError(str(refusal)) from None
        except Exception as error:  # The forward is the user's, and fails in its own way on traced values.
            raise UnsupportedError(f"its forward could not be traced ({type(error).__name__}: {error})") from None
        return self.graph

    def _refuse_imports(self) -> None:
        """Refuse a module that a function imports, which is none of its globals. By now each such import has run."""
        explained = {path[-1] for path in (*self._attributes, *self._leaves)} | {name for _, name in self._globals}
        for function in self._functions:
            package = function.__globals__.get("__package__")
            for name in sorted(_names_in(function.__code__) - explained):
                if not hasattr(Tensor, name) and (
                    not name or name in sys.modules or f"{package}.{name}" in sys.modules
                ):
                    raise _Refusal(f"its forward may import {name or package}")

    def _copy(self, module: nn.Module, path: Path, training: bool) -> nn.Module:
        """A shallow copy, of a subclass that notes which attributes are read."""

        def read(copy: Any, name: str) -> Any:
            if name == "training":
                self._modes_read.add(path)
            elif not name.startswith("__"):
                self._guard_attribute(module, path, name)
            return object.__getattribute__(copy, name)

        def write(copy: Any, name: str, value: Any) -> None:
            raise _Refusal(f"its forward sets an attribute, {name}")

        def call(copy: Any, *args: Any, **kwargs: Any) -> Any:
            if path in self._leaves:
                return self.create_proxy("call_module", path[0], args, kwargs)
            self._check_value("forward", type(module).forward)
            return type(module).forward(copy, *args, **kwargs)

        members = {"__getattribute__": read, "__setattr__": write, "__call__": call}
        kind: Any = type(module)
        copy = object.__new__(type(kind)(kind.__name__, (kind,), members))
        children = {
            name: None if child is None else self._copy(child, (*path, name), training)
            for name, child in module._modules.items()
        }
        vars(copy).update(vars(module), training=training, _modules=children)
        return copy

    def _guard_attribute(self, module: nn.Module, path: Path, name: str) -> None:
        if (*path, name) in self._leaves:
            return
        if name == "_modules":  # A container's children.
            for child in module._modules:
                self._guard_attribute(module, path, child)
            return
        if isinstance(inspect.getattr_static(type(module), name, None), property):
            raise _Refusal(f"its forward reads the property {name}")
        self._attributes[(*path, name)] = _mark(module, name)
        value = getattr(module, name, None)
        if not isinstance(value, nn.Module):
            self._check_value(name, value.__func__ if getattr(value, "__self__", None) is module else value)  # type: ignore[union-attr]
        elif name not in module._modules or type(value).__call__ is not nn.Module.__call__:
            raise _Refusal(f"{name} is no child of its own, or has its own __call__")
        elif reason := bypass_reason(value):
            raise _Refusal(f"{name} {reason}")

    def _check_value(self, name: str, value: Any, names: Collection[str] = ()) -> None:
        """Refuse a value whose contents could change while it stays in place. Of a namespace, `names` may be read."""
        if isinstance(value, _IMMUTABLE) or _is_tensor_function(value) or getattr(value, "__module__", "") == "math":
            return
        if isinstance(value, FunctionType):
            self._check_function(value)
        elif type(value) is functools.partial:
            for part in (value.func, *value.args, *value.keywords.values()):
                self._check_value(name, part)
        elif isinstance(value, ModuleType) and value.__name__ in _NAMESPACES and names:
            for member in sorted(vars(value).keys() & names):
                self._guard_global(value, member, set(names) - {member})
        elif isinstance(value, Tensor):
            raise _Refusal(f"its forward also uses the values of {name}")
        else:
            raise _Refusal(f"its forward reads {name} ({type(value).__name__}), which could change unnoticed")

    def _guard_global(self, namespace: ModuleType, name: str, names: Collection[str]) -> None:
        self._globals[namespace, name] = value = getattr(namespace, name)
        self._check_value(name, value, names)

    def _check_function(self, function: FunctionType) -> None:
        """Refuse a function whose result may depend on anything but its arguments and its guards."""
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if function in self._functions or home is nn.modules.container:
            return
        self._functions.add(function)
        names = _names_in(function.__code__)
        if found := sorted(filter(_INTROSPECTION.fullmatch, names)):
            raise _Refusal(f"its forward also uses `{found[0]}`")
        if attributes := [name for name in vars(function) if not name.startswith("_")]:
            raise _Refusal(f"its forward reads {function.__name__}, whose `{attributes[0]}` could change unnoticed")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        outer = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
        for name, value in (outer | {name: cell.cell_contents for name, cell in cells}).items():
            if isinstance(value, _IMMUTABLE):
                raise _Refusal(f"its forward reads the outer variable {name}, which could change unnoticed")
            if name in outer and home is not None and vars(home) is function.__globals__:
                self._globals[home, name] = value
            # `names` has attributes too, and transformers has a global module for each of `F.silu` and its like.
            if not (isinstance(value, nn.Module) and hasattr(nn.functional, name)):
                self._check_value(name, value, names)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._check_value("a default argument", value)
