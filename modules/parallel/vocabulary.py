"""`VocabParallel`, and the loss head for a weight that is sharded by class."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, RowwiseParallel, parallelize_module
from torch.utils.weak import WeakIdKeyDictionary

from quantlib.errors import UnsupportedError
from quantlib.library import define_op
from quantlib.modules.head import LinearCrossEntropy
from quantlib.modules.linear import Linear
from quantlib.modules.outputs import shaped
from quantlib.modules.parallel.local import check_styleable, distribute, local, spans, whole
from quantlib.modules.parallel.styled import StyledForward
from quantlib.modules.parallel.wire import Wire
from quantlib.ops.cross_entropy.objective import Share
from quantlib.ops.head import op

# What each weight has become, for as long as another layer holds it.
_sharded_weights = WeakIdKeyDictionary()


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
    hidden: Any, weight: Any, bias: Any, target: Any, class_weight: Any, owner: nn.Module | None
) -> tuple[tuple[Any, ...], tuple[str, int]]:
    """The head's tensors as this rank needs them; and the group that shares the classes, with their number."""
    caller = "linear_cross_entropy"
    if not isinstance(weight, DTensor) or weight.placements != (Shard(0),):
        found = f"has placements {weight.placements}" if isinstance(weight, DTensor) else "is no DTensor"
        raise UnsupportedError(
            f"{caller}: with DTensors the weight must be sharded by class, but it {found}. Give the head "
            "quantlib.VocabParallel(), or pass local tensors."
        )
    if not isinstance(hidden, DTensor) and not hasattr(owner, "shards_classes"):
        raise UnsupportedError(
            f"{caller}: the weight is a DTensor and hidden is not, so the ranks may hold different tokens. With "
            "fully_shard, compute the loss inside the forward of the module that gathers this weight. For a vocabulary "
            "that is sharded over ranks with the same tokens, use quantlib.VocabParallel(), or pass a DTensor."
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
        hidden = whole(_everywhere(input), mesh, [Replicate()], input.shape)
        logits = type(self.module).forward(self.module, hidden).full_tensor()
        return shaped(logits, logits.shape)


class VocabParallel(ParallelStyle):
    """Shards the vocabulary of a `LinearCrossEntropy`, of a model's head under `fuse="head"`, or of an embedding.

    For the loss, the ranks exchange three numbers for each token, and never logits. All of them take the same hidden
    states and labels, as plain tensors or as DTensors of any placement, and all get the loss as a plain tensor. Where a
    language model returns logits, as in generation, every rank gets all of them. Tied layers that both get this style
    stay tied.

    Args:
        sequence_dim: If given, an embedding returns a DTensor that is sharded along this axis.
    """

    def __init__(self, *, sequence_dim: int | None = None) -> None:
        if sequence_dim is not None and type(sequence_dim) is not int:
            raise TypeError(f"VocabParallel: sequence_dim is {sequence_dim!r}. Pass the number of an axis, or None.")
        self.sequence_dim = sequence_dim

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, (LinearCrossEntropy, nn.Embedding)) and type(module) not in (nn.Linear, Linear):
            raise TypeError(
                f"VocabParallel: the module is a {type(module).__name__}. Give it to a quantlib.LinearCrossEntropy, "
                "to a language model's nn.Linear head, or to an nn.Embedding."
            )
        check_styleable("VocabParallel", module, device_mesh)
        _check_classes("VocabParallel", len(whole_weight := module.weight), device_mesh.size())
        if isinstance(module, nn.Embedding):
            layout = Replicate() if self.sequence_dim is None else Shard(self.sequence_dim)
            stock = RowwiseParallel(
                input_layouts=Replicate(), output_layouts=layout, use_local_output=layout.is_replicate()
            )
            parallelize_module(module, device_mesh, stock, src_data_rank=self.src_data_rank)
        else:
            for name in ("weight", "bias"):
                distribute(module, name, device_mesh, Shard(0), self.src_data_rank)
        module.shards_classes = True  # type: ignore[union-attr]
        module.weight = _sharded_weights.setdefault(whole_weight, module.weight).requires_grad_(
            whole_weight.requires_grad
        )
        if isinstance(module, nn.Linear):
            module.forward = _Logits(module)  # type: ignore[method-assign]
        return module
