"""Sums the gradients of the parameters that a plan gives no style, inside a module whose work the ranks divide.

There a rank sees only its own tokens or heads, and so gets only its own part of such a gradient. The parameters cannot
be made DTensors in advance, since a later entry of the plan may yet give them a style.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from quantlib._compat.autograd import backward_pass_number, call_after_backward
from quantlib._compat.dispatch import tree_leaves
from quantlib._compat.distributed import is_fsdp2_managed, is_fsdp2_unit, traceable_all_reduce
from quantlib._compat.dynamo_tracing import allow_side_effects
from quantlib.errors import UnsupportedError
from quantlib.modules.patching.hooks import ParallelForward, forward_hooks


class SummingForward(ParallelForward):
    """The `forward` of a module that sums for its own parameters, which one around it must not do again."""


class _UnstyledParameter(NamedTuple):
    path: str
    owner: nn.Module
    name: str
    value: Any


class _SumGradients(torch.autograd.Function):
    """One all-reduce for them all, so that the ranks' collectives match even if their tokens use different ones."""

    @staticmethod
    def forward(ctx: Any, group: str, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        flat = torch.cat([grad.flatten() for grad in grads])
        total = traceable_all_reduce(flat, ctx.group)
        parts = zip(total.split([grad.numel() for grad in grads]), grads, strict=True)
        return None, *[part.view(grad.shape).to(grad.dtype) for part, grad in parts]


def _has_style(parameter: Tensor, owner: nn.Module, mesh: DeviceMesh) -> bool:
    """Whether a style made this DTensor. `fully_shard` makes them too, and keeps a style's axis, if that is named."""
    if not isinstance(parameter, DTensor):
        return False
    if not is_fsdp2_managed(owner) or parameter.device_mesh == mesh:
        return True
    return any(axis in (parameter.device_mesh.mesh_dim_names or ()) for axis in mesh.mesh_dim_names or ())


def _find_unstyled(module: nn.Module, mesh: DeviceMesh, prefix: str = "") -> list[_UnstyledParameter]:
    found = [
        _UnstyledParameter(prefix + name, module, name, value)
        for name, value in module._parameters.items()
        if value is not None and value.requires_grad and not _has_style(value, module, mesh)
    ]
    for name, child in module.named_children():
        if not isinstance(child.forward, SummingForward):
            found += _find_unstyled(child, mesh, f"{prefix}{name}.")
    return found


def _may_replicate(module: nn.Module) -> bool:
    """Whether it has a style of PyTorch's other than `SequenceParallel`, which alone replicates its parameters."""
    hooks = forward_hooks(module)
    if not any(str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor") for hook in hooks):
        return False
    own = list(module.parameters(recurse=False))
    return not own or not all(isinstance(value, DTensor) and value.placements[-1].is_replicate() for value in own)


def _doubt(module: nn.Module, paths: list[str]) -> str | None:
    """Why the sum might be wrong."""
    for name, part in module.named_modules():
        if name and _may_replicate(part):
            return f"after the style of {name} every rank may hold the same values"
        if name and is_fsdp2_unit(part) and any(path.startswith(f"{name}.") for path in paths):
            return f"fully_shard replaces those of {name} during the call"
    return None


def _refusal(paths: Sequence[str], kind: str, doubt: str) -> UnsupportedError:
    return UnsupportedError(
        f"AllGatherGemm: {', '.join(paths)} of this {kind} have no style, and their gradients "
        f"cannot be summed over the ranks for them, since {doubt}. Give them one in the plan. For a norm over each "
        "head, that is SequenceParallel(sequence_dim=2, use_local_output=True)."
    )


class _ReentrantGuard:
    """A parameter's hook, which refuses a gradient from a backward pass that was started inside its module's.

    Any library's reentrant checkpoint does that, and recomputes from the parameter itself and not from its alias.
    """

    def __init__(self, path: str, kind: str) -> None:
        self.path, self.kind = path, kind
        self.module_pass: int | None = None

    def __call__(self, _: Tensor) -> None:
        if self.module_pass not in (None, backward_pass_number()):
            raise _refusal([self.path], self.kind, "a checkpoint inside the module reads them, and is reentrant")


_guards = WeakIdKeyDictionary()


def _guard_backward(entries: list[_UnstyledParameter], kind: str, result: Any) -> None:
    def note(number: int | None) -> None:
        for guard in guards:
            guard.module_pass = number

    def begin(_: Tensor) -> None:
        note(backward_pass_number())
        call_after_backward(lambda: note(None))

    for entry in entries:
        if entry.value not in _guards:
            _guards[entry.value] = _ReentrantGuard(entry.path, kind)
            entry.value.register_hook(unserializable_hook(_guards[entry.value]))
    guards = [_guards[entry.value] for entry in entries]
    for output in tree_leaves(result):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.register_hook(unserializable_hook(begin))


def _put(entries: list[_UnstyledParameter], values: Sequence[Any]) -> None:
    for entry, value in zip(entries, values, strict=True):
        entry.owner._parameters[entry.name] = value


def call_with_summed_gradients(module: nn.Module, mesh: DeviceMesh, group: str, forward: Callable[[], Any]) -> Any:
    """`forward()`, during which the module holds aliases of its unstyled parameters, as in `functional_call`."""
    found = _find_unstyled(module, mesh) if torch.is_grad_enabled() else []
    if not found:
        return forward()
    paths, originals, kind = [entry.path for entry in found], [entry.value for entry in found], type(module).__name__
    if doubt := _doubt(module, paths):
        raise _refusal(paths, kind, doubt)
    # Dynamo refuses any write inside a checkpoint, even one that is undone before the checkpoint ends.
    allow_side_effects(_put, found, _SumGradients.apply(group, *originals))
    try:
        result = forward()
    finally:
        allow_side_effects(_put, found, originals)
    if not torch.compiler.is_compiling():  # A graph's checkpoints are never reentrant.
        _guard_backward(found, kind, result)
    return result
