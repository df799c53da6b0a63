"""Private names that work inside a function that Dynamo traces. Importing this imports Dynamo."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, UnspecializedParamBufferSource
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as allow_side_effects
from torch._dynamo.variables import TupleVariable, VariableTracker
from torch._guards import CompileContext

from quantlib._compat.autograd import version_of
from quantlib._compat.dynamo import assume_constant_result

__all__ = ["allow_side_effects", "traced_version_of"]

_traced_version = ""


def _note_traced_version(context: Any) -> None:
    global _traced_version
    # Each trace counts afresh, so versions from the two sides of a graph break must never be equal.
    version = version_of(context.get_local("x").as_fake())
    _traced_version = str(version) if version is None else f"{CompileContext.current_trace_id()}:{version}"


@assume_constant_result
def _noted_version() -> str:
    return _traced_version


def traced_version_of(x: Tensor) -> str:
    """`version_of`, in a form that Dynamo can branch on."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_note_traced_version)  # The fake tensor that it traces with keeps the same count.
        return _noted_version()
    return str(version_of(x))


def _call_on_real_module(context: Any) -> None:
    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value
    context.get_local("function").as_python_constant()(module)


def call_outside_graph(function: Callable[[Any], None], module: torch.nn.Module) -> None:
    """`function(module)`. Dynamo runs it while it traces: torch 2.11's `assume_constant_result` takes no module."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_call_on_real_module)
    else:
        function(module)


def _trace_parts(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    module, names = tracer.symbolic_locals["module"].realize(), context.get_local("names").as_python_constant()
    weight = module.value._parameters.get("weight")
    if module.source is not None and getattr(weight, "is_whole", False):
        source = DictGetItemSource(UnspecializedParamBufferSource(module.source, "_parameters"), "weight")
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
        parts = [VariableTracker.build(tracer, getattr(weight, name), AttrSource(source, name)) for name in names]
        tracer.symbolic_locals["parts"] = TupleVariable(parts)


def traced_weight_parts(module: torch.nn.Module, names: tuple[str, ...]) -> tuple[Tensor, ...] | None:
    """These inner tensors of the module's `weight`, if that is a tensor subclass that `is_whole`.

    Reading them as attributes has Dynamo guard the subclass in Python, which slows each decoding step by milliseconds.
    """
    parts = None
    comptime(_trace_parts)
    return parts


_shared_values: dict[int, Any] = {}


def _trace_shared(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    module, name = tracer.symbolic_locals["module"].realize(), context.get_local("name").as_python_constant()
    if module.source is None or (value := getattr(module.value, name)) is None:
        return
    if name != "__class__":  # Dynamo guards that of every module.
        install_guard(AttrSource(module.source, name).make_guard(GuardBuilder.ID_MATCH))
    _shared_values[id(value)] = value
    source = DictGetItemSource(AttrSource(tracer.import_source(__name__), "_shared_values"), id(value))
    tracer.symbolic_locals["found"] = VariableTracker.build(tracer, value, source)


def traced_shared_attribute(module: torch.nn.Module, name: str) -> Any:
    """An attribute whose value many modules share. Dynamo guards that value's own attributes once, for all of them."""
    found = None
    comptime(_trace_shared)
    return getattr(module, name) if found is None else found


def _guard_forward(context: Any) -> None:
    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if module.source is not None and "forward" not in vars(module.value):
        install_guard(module.source.make_guard(partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr="forward")))


def guard_forward(module: torch.nn.Module) -> None:
    """Compile again if the instance gets a `forward`. Dynamo sees to that only for the modules that the graph calls."""
    comptime(_guard_forward)
