"""`VocabParallel`, and the loss head for a weight that is sharded by class."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, RowwiseParallel, parallelize_module
from torch.utils.weak import WeakIdKeyDictionary

from quantlib.modules.core.dtensor import check_class_shards, from_local, to_replicated
from quantlib.modules.core.outputs import reshape_output
from quantlib.modules.linear import Linear
from quantlib.modules.linear_cross_entropy import LinearCrossEntropy
from quantlib.modules.parallel.common import check_styleable, distribute
from quantlib.modules.patching.hooks import ParallelForward

# What each weight has become, for as long as another layer holds it.
_sharded_weights = WeakIdKeyDictionary()


class _FullLogitsForward(ParallelForward):
    def __call__(self, input: Any) -> Tensor:
        mesh = self.module.weight.device_mesh
        hidden = from_local(to_replicated(input), mesh, [Replicate()], input.shape)
        logits = type(self.module).forward(self.module, hidden).full_tensor()
        return reshape_output(logits, logits.shape)


class VocabParallel(ParallelStyle):
    """A style for `parallelize_module` that shards a head or an embedding by vocabulary.

    Give it to a `LinearCrossEntropy`, to the head of a model that was converted with `fuse="head"`, or to an
    `nn.Embedding`. Tied layers that both get this style stay tied.

    Every rank passes the same hidden states and labels, as plain tensors or as DTensors of any placement, and gets the
    same loss as a plain tensor. The ranks exchange three numbers for each token, and sum the hidden states' gradient in
    float32. They exchange logits only where the model returns them, as in generation, and every rank then gets all of
    them.

    Args:
        sequence_dim: If it is not None, an embedding returns a DTensor that is sharded along this axis, for sequence
            parallelism.

    Raises:
        TypeError: If `sequence_dim` is not an int or None, or the module is of another kind.
        ValueError: If the mesh has several axes, or a rank would have no class.
        UnsupportedError: If the module is already sharded or patched.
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
        check_class_shards("VocabParallel", len(whole_weight := module.weight), device_mesh.size())
        if isinstance(module, nn.Embedding):
            layout = Replicate() if self.sequence_dim is None else Shard(self.sequence_dim)
            style = RowwiseParallel(
                input_layouts=Replicate(), output_layouts=layout, use_local_output=layout.is_replicate()
            )
            parallelize_module(module, device_mesh, style, src_data_rank=self.src_data_rank)
        else:
            for name in ("weight", "bias"):
                distribute(module, name, device_mesh, Shard(0), self.src_data_rank)
        module.shards_classes = True  # type: ignore[union-attr]
        sharded = _sharded_weights.setdefault(whole_weight, module.weight)
        module.weight = sharded.requires_grad_(whole_weight.requires_grad)
        if isinstance(module, nn.Linear):
            module.forward = _FullLogitsForward(module)  # type: ignore[method-assign]
        return module
