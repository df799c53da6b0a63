"""`torch.ops.quantlib.gated_mlp` and `gated_mlp_backward`: a compiled MLP is two ops, which replay its launch plans."""

import ast
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib._compat.dynamo import assume_constant_result, is_exporting
from quantlib.custom_ops import define_op
from quantlib.launch_plan import Program
from quantlib.launch_plan.cache import REMEMBERED_KEYS
from quantlib.modules.core.dense import DENSE
from quantlib.modules.core.operands import spec_name, spec_named
from quantlib.modules.core.plan import LinearPlan
from quantlib.modules.core.programs import MLPPlan, mlp_backward, mlp_forward


def _constants(layer: LinearPlan | None) -> tuple[Any, ...] | None:
    if layer is None:
        return None
    specs = *layer.fprop, *layer.dgrad, *layer.wgrad, layer.dtype, layer.x_dtype, layer.weight_dtype, layer.bias_dtype
    flags = [True if flag else False for flag in layer[9:11]]  # noqa: SIM210  # Only a branch resolves a symbolic one.
    return *[spec_name(spec) for spec in specs], layer.source, operator.index(layer.in_features), *flags, *layer[11:13]


@assume_constant_result
def _encode(constants: tuple[Any, ...]) -> str:
    """The plan as text, since an op takes no objects, and a compiler's cache needs the same key in each process."""
    return repr(constants)


@functools.lru_cache(maxsize=REMEMBERED_KEYS)
def _decode(text: str) -> MLPPlan:
    def layer(constants: Any) -> LinearPlan:
        specs: Any = tuple(spec_named(name) for name in constants[:10])
        return LinearPlan(specs[:2], specs[2:4], specs[4:6], *specs[6:], *constants[10:])

    gate, up, down, *rest = ast.literal_eval(text)
    return MLPPlan(layer(gate), up and layer(up), layer(down), *rest)


def _define(name: str, program: Program) -> Any:
    def run(plan: str, tensors: list[Tensor | None]) -> list[Tensor]:
        return [result for result in DENSE.run(program, _decode(plan), *tensors) if result is not None]

    return define_op(f"{name}(str plan, Tensor?[] tensors) -> Tensor[]", run, run, exported=False)


_forward_op, _backward_op = _define("gated_mlp", mlp_forward), _define("gated_mlp_backward", mlp_backward)


def _is_one_op() -> bool:
    """Whether the MLP is one op. An exported program keeps the separate ones, whose arguments keep their names."""
    return torch.compiler.is_compiling() and not is_exporting()


def _call(op: Any, plan: MLPPlan, tensors: Sequence[Tensor | None], present: Sequence[bool]) -> list[Any]:
    """Call the op. It cannot return None, so `present` says which of the program's results it gives."""
    text = _encode((_constants(plan.gate), _constants(plan.up), _constants(plan.down), *plan[3:]))
    results = list(op(text, list(tensors)))
    return [results.pop(0) if given else None for given in present]


def run_mlp_forward(plan: MLPPlan, *tensors: Tensor | None) -> Sequence[Any]:
    if not _is_one_op():
        return DENSE.run(mlp_forward, plan, *tensors)
    saves_input = plan.reader.wgrad[1] is not None
    adapters = [layer is not None and layer.lora is not None for layer in plan[:3]]
    gates = plan.keeps_gates, plan.keeps_gates and plan.up is not None
    return _call(_forward_op, plan, tensors, [True, *gates, *[saves_input] * 2, *adapters])


def run_mlp_backward(plan: MLPPlan, wanted: Sequence[bool], *tensors: Tensor | None) -> Sequence[Any]:
    if not _is_one_op():
        return DENSE.run(mlp_backward, plan, *tensors)
    return _call(_backward_op, plan, tensors, wanted)
