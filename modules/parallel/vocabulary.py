"""`VocabParallel`, and the loss head for a weight that is sharded by class."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from quantlib.errors import UnsupportedError
from quantlib.library import define_op
from quantlib.modules.head import LinearCrossEntropy
from quantlib.modules.linear import Linear
from quantlib.modules.parallel.local import check_styleable, distribute, local, spans, whole
from quantlib.modules.parallel.styled import StyledForward
from quantlib.modules.parallel.wire import Wire
from quantlib.ops.cross_entropy.objective import Share
from quantlib.ops.head import op


def _check_classes(caller: str, classes: int, ranks: int) -> None:
    if not spans(classes, ranks)[-1]:
        raise ValueError(f"{caller}: {classes} classes leave some of {ranks} ranks without any. Use fewer ranks.")


def _sweep(group: str, classes: int, *arguments: Any) -> list[Tensor]:
    wire = Wire(group)
    parts = spans(classes, wire.size)
    return op.run(*arguments, share=Share(parts[wire.rank].start, classes, len(parts[0]), wire.stack, wire.total))


losses_and_gradients = define_op(
    f"sharded_linear_cross_entropy(str group, SymInt classes, {op.ARGUMENTS}) -> Tensor[]",
    _sweep,
    lambda group, classes, *arguments: op.empty_results(*arguments),
)


def _everywhere(value: Any) -> Any:
    return local(value, [Replicate()]) if isinstance(value, DTensor) else value


def local_head(
    hidden: Any, weight: Any, bias: Any, target: Any, class_weight: Any
) -> tuple[tuple[Any, ...], tuple[str, int]]:
    """The head's tensors as this rank needs them; and the group that shares the classes, with their number."""
    caller = "linear_cross_entropy"
    if not isinstance(weight, DTensor) or weight.placements != (Shard(0),):
        found = f"has placements {weight.placements}" if isinstance(weight, DTensor) else "is no DTensor"
        raise UnsupportedError(
            f"{caller}: with DTensors the weight must be sharded by class, but it {found}. Give the head "
            "quantlib.VocabParallel(), or pass local tensors."
        )
    mesh = weight.device_mesh
    if bias is not None and not (isinstance(bias, DTensor) and bias.placements == weight.placements):
        raise UnsupportedError(f"{caller}: the weight is sharded by class, and bias is not. Shard both alike.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{caller}: bias has shape {tuple(bias.shape)}, but weight needs ({weight.shape[0]},).")
    if any(isinstance(value, DTensor) and value.device_mesh != mesh for value in (hidden, bias, target, class_weight)):
        raise ValueError(f"{caller}: the weight is on {mesh}, and another argument is not. Use one mesh.")
    _check_classes(caller, weight.shape[0], mesh.size())
    own = weight.to_local(), None if bias is None else bias.to_local()
    tensors = _everywhere(hidden), *own, _everywhere(target), _everywhere(class_weight)
    return tensors, (mesh.get_group().group_name, weight.shape[0])


class _Logits(StyledForward):
    def __call__(self, input: Any) -> Tensor:
        mesh = self.module.weight.device_mesh
        hidden = input if isinstance(input, DTensor) else whole(input, mesh, [Replicate()], input.shape)
        hidden = hidden.redistribute(placements=[Replicate()])
        return type(self.module).forward(self.module, hidden).full_tensor()


class VocabParallel(ParallelStyle):
    """Shards a `LinearCrossEntropy` by class, or the head of a language model that is converted with `fuse="head"`.

    The ranks exchange three numbers for each token, and never logits. All of them take the same hidden states and
    labels, as plain tensors or as DTensors of any placement, and all get the loss as a plain tensor. Where a language
    model returns logits, as in generation, every rank gets all of them.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, LinearCrossEntropy) and type(module) not in (nn.Linear, Linear):
            raise TypeError(
                f"VocabParallel: the module is a {type(module).__name__}. Give it to a quantlib.LinearCrossEntropy or "
                "to a language model's nn.Linear head; an embedding takes PyTorch's RowwiseParallel."
            )
        check_styleable("VocabParallel", module, device_mesh)
        _check_classes("VocabParallel", len(module.weight), device_mesh.size())  # type: ignore[arg-type]
        for name in ("weight", "bias"):
            distribute(module, name, device_mesh, Shard(0), self.src_data_rank)
        if isinstance(module, nn.Linear):
            module.forward = _Logits(module)  # type: ignore[method-assign]
        return module
