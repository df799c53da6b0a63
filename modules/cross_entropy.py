"""`cross_entropy`, on given logits."""

from typing import Any

import torch
from torch import Tensor

from quantlib.custom_ops import needs_dispatcher
from quantlib.errors import check_switch
from quantlib.formats import check_high_precision
from quantlib.modules.core.checks import check_classes, checked_labels, checked_options, refuse_loss_double_backward
from quantlib.modules.core.naming import WITHOUT_LOSS_KERNELS, refuse_transforms
from quantlib.modules.core.outputs import reshape_output
from quantlib.ops.cross_entropy import op
from quantlib.ops.cross_entropy.labels import Options
from quantlib.ops.cross_entropy.op import rescale_
from quantlib.tensor import matrix_shape


class _CrossEntropy(torch.autograd.Function):
    """The rows' losses, or their sum if `reduced`. Backward recomputes the softmax from the logits."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, class_weight: Tensor | None, options: Options, reduced: bool
    ) -> Tensor:
        losses, others = op.forward(logits, labels, class_weight, *options)
        ctx.save_for_backward(logits, labels, class_weight, others)
        ctx.options = options
        return losses.sum() if reduced else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_loss_double_backward("cross_entropy")
        return op.backward(*ctx.saved_tensors, upstream, *ctx.options), None, None, None, None


class _CrossEntropyInPlace(torch.autograd.Function):
    """The same, with the gradient in the logits' memory. Forward writes it, while each row is still in the cache.

    In float16 it waits for backward, since a loss scale has to come before the rounding.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, class_weight: Tensor | None, options: Options, reduced: bool
    ) -> Tensor:
        memory, ctx.early = op.with_contiguous_rows(logits.detach()), logits.dtype != torch.float16
        losses, others = op.run_forward(memory, labels, class_weight, *options, overwrite=ctx.early)
        if ctx.early:
            torch.autograd.graph.increment_version(memory)
        ctx.save_for_backward(memory, labels, class_weight, others)
        ctx.options, ctx.spent = options, False
        return losses.sum() if reduced else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_loss_double_backward("cross_entropy")
        if ctx.spent:
            raise RuntimeError("cross_entropy: inplace=True allows one backward, since the logits are gone. Unset it.")
        ctx.spent, (memory, *inputs) = True, ctx.saved_tensors
        memory = op.with_contiguous_rows(memory.detach())
        torch.autograd.graph.increment_version(memory)
        if ctx.early:
            return rescale_(memory, upstream), None, None, None, None
        return op.run_backward(memory, *inputs, upstream, *ctx.options, overwrite=True), None, None, None, None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace: bool = False,
) -> Tensor:
    """Compute `F.cross_entropy` of given logits in float32, without storing their softmax. It uses no FP8.

    Unlike in PyTorch, the classes are always the last axis.

    Args:
        logits: (..., classes), in float32, bfloat16 or float16.
        target: The integer labels, of shape `logits.shape[:-1]`.
        class_weight: A floating-point weight for each class, (classes,), or None. It is `F.cross_entropy`'s `weight`.
        ignore_index: The label of tokens that get no loss and no gradient.
        reduction: "mean", "sum" or "none". If every label is ignored, the mean is 0, where PyTorch gives NaN.
        label_smoothing: The amount of smoothing, from 0 to 1, as for `F.cross_entropy`.
        softcap: If it is not None, a positive number with which `softcap * tanh(logits / softcap)` replaces the logits.
        z_loss: Adds `z_loss * logsumexp(logits)^2` for each token that is not ignored, after the softcap. This term
            takes no class weight, and its mean is over those tokens.
        inplace: Whether the gradient may overwrite `logits`, which must then not be used again. A compiled graph
            ignores it.

    Returns:
        The loss in float32: a scalar, or with `reduction="none"` a tensor of the shape of `target`.

    Raises:
        TypeError: If a tensor has another dtype, or an option has the wrong type.
        ValueError: If shapes or devices disagree, or an option is out of range. Also if a label is neither a class nor
            `ignore_index`; on CUDA that is a device-side assert.
        UnsupportedError: If `class_weight` requires grad, and in a backward with `create_graph=True`.
        RuntimeError: In a second backward with `inplace=True`.
    """
    caller = "cross_entropy"
    options = checked_options(caller, ignore_index, reduction, label_smoothing, softcap, z_loss)
    check_switch(caller, "inplace", inplace)
    check_high_precision(caller, "logits", logits)
    if logits.ndim == 0:
        raise ValueError("cross_entropy: logits is a scalar, but must be (..., classes).")
    labels = checked_labels(caller, target, "logits", logits)
    check_classes(caller, logits.shape[-1], class_weight, logits.device)

    # A compiler plans the memory itself.
    overwrite = (
        inplace
        and logits.requires_grad
        and torch.is_grad_enabled()
        and not needs_dispatcher(logits, labels, class_weight)
    )
    function = _CrossEntropyInPlace if overwrite else _CrossEntropy
    if logits.ndim != 2:
        logits, labels = logits.reshape(matrix_shape(logits.shape)), labels.reshape(-1)
    try:
        loss = function.apply(logits, labels, class_weight, options, reduction != "none")
    except RuntimeError as error:
        refuse_transforms(error, caller, WITHOUT_LOSS_KERNELS)
        raise
    return reshape_output(loss, target.shape) if reduction == "none" else loss
