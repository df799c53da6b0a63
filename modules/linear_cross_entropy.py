"""`linear_cross_entropy` and `LinearCrossEntropy`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlib._compat.distributed import is_dtensor
from quantlib.custom_ops import needs_dispatcher
from quantlib.errors import check_switch
from quantlib.formats import BLOCK, TILE
from quantlib.modules.core.checks import (
    check_classes,
    checked_dtype,
    checked_labels,
    checked_options,
    refuse_loss_double_backward,
)
from quantlib.modules.core.functions import release_on_out_of_memory
from quantlib.modules.core.naming import WITHOUT_LOSS_KERNELS, refuse_transforms
from quantlib.modules.core.outputs import reshape_output
from quantlib.ops.cross_entropy.labels import Options
from quantlib.ops.cross_entropy.op import rescale_
from quantlib.ops.linear_cross_entropy.op import losses_and_gradients
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe, check_recipe
from quantlib.tensor import matrix_shape

WORKSPACE_BYTES = 3 * 2**29


class HeadSettings(NamedTuple):
    """The head's arguments that are not tensors, checked."""

    options: Options
    reduction: str
    shift: bool
    workspace_bytes: int


def checked_settings(
    caller: str,
    ignore_index: int,
    reduction: str,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    shift: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
) -> HeadSettings:
    check_switch(caller, "shift", shift)
    if isinstance(workspace_bytes, bool) or not isinstance(workspace_bytes, int):
        raise TypeError(f"{caller}: workspace_bytes is {workspace_bytes!r}. Pass an int, such as 2**30.")
    options = checked_options(caller, ignore_index, reduction, label_smoothing, softcap, z_loss)
    return HeadSettings(options, reduction, shift, workspace_bytes)


def sharded() -> Any:
    from quantlib.modules.core import dtensor  # PyTorch may lack torch.distributed.

    return dtensor


def _run_op(inputs: tuple[Any, ...], needs: list[bool], plan: tuple[Any, ...]) -> list[Tensor]:
    hidden, weight, bias, labels, class_weight, upstream = inputs
    arguments = hidden, weight, needs, bias, labels, class_weight, upstream, *plan[1:]
    return losses_and_gradients(*arguments) if plan[0] is None else sharded().losses_and_gradients(*plan[0], *arguments)


def _scale_grad(grad: Tensor, upstream: Tensor) -> Tensor:
    """`grad * upstream`, which may overwrite `grad`."""
    if needs_dispatcher(grad):
        return grad.float() * upstream
    rescale_(grad if grad.ndim == 2 else grad[None], upstream)
    return grad


@release_on_out_of_memory
class _LinearCrossEntropyFn(torch.autograd.Function):
    """The fused head. For a scalar loss, forward computes the gradients from the logits, and backward scales them.

    With a loss for each token, and in a second backward, backward computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weight: Tensor | None,
        factor: Tensor | None,
        plan: tuple[Any, ...],
        reduced: bool,
        training: bool,
    ) -> Tensor:
        inputs = hidden, weight, bias, labels, class_weight, factor
        ctx.plan, ctx.needs = plan, [training and t is not None and t.requires_grad for t in inputs[:3]]
        ctx.dtypes = [None if t is None else t.dtype for t in inputs[:3]]
        losses, *ready = _run_op(inputs, ctx.needs if reduced else [False] * 3, plan)
        # Eager backward scales them in place and gives them away, which a saved tensor would not allow.
        ctx.ready = [] if torch.compiler.is_compiling() else ready
        ctx.save_for_backward(*inputs, *(ready if torch.compiler.is_compiling() else []))
        if not reduced:
            return losses
        return losses.sum() if factor is None else losses.sum() * factor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_loss_double_backward("linear_cross_entropy")
        if ctx.ready:
            ready, ctx.ready = ctx.ready, []
        else:
            saved = ctx.saved_tensors
            inputs = (*saved[:5], upstream if upstream.ndim else saved[5])
            ready = list(saved[6:]) or _run_op(inputs, ctx.needs, ctx.plan)[1:]
        grads: list[Tensor | None] = [None] * 3
        for index, grad in zip([index for index in range(3) if ctx.needs[index]], ready, strict=True):
            grads[index] = (grad if upstream.ndim else _scale_grad(grad, upstream)).to(ctx.dtypes[index])
        return *grads, None, None, None, None, None, None


def uses_fp8(recipe: Recipe | None) -> bool:
    return recipe is not None and recipe.head and recipe.dgrad is not None and recipe.wgrad is not None


def fp8_height(recipe: Recipe | None) -> int:
    """The height of the hidden states' blocks, or 0 for no FP8.

    Only those blocks follow the recipe. Anything coarser would erase rare tokens' gradients.
    """
    if recipe is None or recipe.wgrad is None or not uses_fp8(recipe):
        return 0
    return BLOCK if recipe.wgrad[1].block == TILE else 1


def head_with_recipe(
    recipe: Recipe | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    settings: HeadSettings,
    factor: Tensor | None = None,
    owner: nn.Module | None = None,
) -> Tensor:
    """The head's loss. A float32 scalar `factor` scales a reduced one, with no pass over the gradients in backward.

    `owner` is the layer that holds the weight.
    """
    caller, (options, reduction, shift, workspace_bytes) = "linear_cross_entropy", settings
    sharing = None
    if is_dtensor(weight) or is_dtensor(hidden):
        tensors, sharing = sharded().local_head(hidden, weight, bias, target, class_weight, owner)
        hidden, weight, bias, target, class_weight = tensors
    dtype = checked_dtype(caller, hidden, weight, bias)
    labels = checked_labels(caller, target, "hidden", hidden)
    check_classes(caller, weight.shape[0] if sharing is None else sharing[1], class_weight, hidden.device)
    if shift:
        if labels.ndim == 0:
            raise ValueError(f"{caller}: shift=True needs a sequence axis, but hidden is {tuple(hidden.shape)}.")
        labels = F.pad(labels, (0, 1), value=options.ignore_index)[..., 1:]
    plan, reduced = (sharing, dtype, fp8_height(recipe), workspace_bytes, *options), reduction != "none"
    inputs = hidden.reshape(matrix_shape(hidden.shape)), weight, bias, labels.reshape(-1), class_weight, factor
    try:
        loss = _LinearCrossEntropyFn.apply(*inputs, plan, reduced, torch.is_grad_enabled())
    except RuntimeError as error:
        refuse_transforms(error, caller, WITHOUT_LOSS_KERNELS)
        raise
    if reduced:
        return loss
    if shift:
        return loss.view(labels.shape)[..., :-1].clone(memory_format=torch.contiguous_format)
    return reshape_output(loss, labels.shape)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    shift: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
) -> Tensor:
    """Compute `cross_entropy(F.linear(hidden, weight, bias), target)` without ever holding all the logits.

    Inside `fp8_recipe`, the two GEMMs for the gradients run in FP8, unless the recipe has `head=False` or keeps either
    in high precision. The logits are never computed in FP8, so the loss is the same with and without a recipe.

    With a mean or a sum, the forward computes the gradients too, so evaluate under `torch.no_grad()`. With
    `reduction="none"`, and in a second backward, backward computes the logits again.

    Args:
        hidden: The hidden states, (..., in_features), in float32, bfloat16 or float16.
        weight: The head's weight, (classes, in_features), of the same dtype unless autocast is on. It may be a DTensor
            with the placement `Shard(0)` if `hidden` is a DTensor too.
        target: The integer labels, of shape `hidden.shape[:-1]`.
        bias: The head's bias, (classes,), or None.
        class_weight: A weight for each class, (classes,), or None.
        ignore_index: The label of tokens that get no loss and no gradient.
        reduction: "mean", "sum" or "none". If every label is ignored, the mean is 0.
        label_smoothing: As for `cross_entropy`.
        softcap: As for `cross_entropy`.
        z_loss: As for `cross_entropy`.
        shift: Whether each position is scored against the next label along the last axis of `target`.
        workspace_bytes: The most memory for one chunk of at least 128 tokens; the default is 1.5 GiB. On top of it come
            the gradients, in FP8 one byte for each value of the weight, and a copy of `hidden` or `weight` if autocast
            casts it, it is not contiguous, or its width is not a multiple of 8. The gradients are held in float32 for
            float16 inputs, and the weight's also with more than 8 chunks.

    Returns:
        The loss in float32: a scalar, or with `reduction="none"` a tensor of the shape of `target`, whose last axis is
        one shorter with `shift`.

    Raises:
        TypeError: If a dtype is not as above, or an option has the wrong type.
        ValueError: If shapes or devices disagree, an option is out of range, or the workspace cannot hold 128 tokens.
            Also if a label is neither a class nor `ignore_index`; on CUDA that is a device-side assert.
        UnsupportedError: If `class_weight` requires grad or DTensors are not as above, and in a backward with
            `create_graph=True`.
    """
    settings = checked_settings(
        "linear_cross_entropy", ignore_index, reduction, label_smoothing, softcap, z_loss, shift, workspace_bytes
    )
    recipe = active_recipe(None, linear_cross_entropy)
    return head_with_recipe(recipe, hidden, weight, bias, target, class_weight, settings)


class LinearCrossEntropy(nn.Module):
    """An output projection and its loss as one layer, which computes `linear_cross_entropy`.

    Its parameters and state dict are those of `nn.Linear(in_features, num_classes, bias)`.

    Args:
        in_features: The width of the hidden states.
        num_classes: The size of the vocabulary.
        bias: Whether the projection has a bias.
        device: The parameters' device.
        dtype: The parameters' dtype.
        class_weight: A weight for each class, (num_classes,), or None. It moves with the layer, keeps its dtype, and is
            not in the state dict.
        ignore_index: The label of tokens that get no loss and no gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: As for `cross_entropy`.
        softcap: As for `cross_entropy`.
        z_loss: As for `cross_entropy`.
        shift: Whether each position is scored against the next label.
        workspace_bytes: As for `linear_cross_entropy`.
        recipe: A `Recipe` to bind to the layer, which then needs no `fp8_recipe` block.

    Attributes:
        weight: The weight, (num_classes, in_features).
        bias: The bias, (num_classes,), or None.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of range, or `class_weight` has another shape.
        UnsupportedError: If `class_weight` requires grad.
    """

    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        shift: bool = False,
        workspace_bytes: int = WORKSPACE_BYTES,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes, self.recipe = in_features, num_classes, recipe
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.softcap, self.z_loss, self.shift, self.workspace_bytes = softcap, z_loss, shift, workspace_bytes
        self._settings()
        check_recipe("LinearCrossEntropy", recipe)
        check_classes("LinearCrossEntropy", num_classes, class_weight, None)
        self.weight = nn.Parameter(torch.empty(num_classes, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(num_classes)) if bias else None
        # Not a buffer, which `to_empty` would erase and `bfloat16` would round.
        self.class_weight = None if class_weight is None else class_weight.detach()
        self._move_class_weight()
        self.reset_parameters()

    def _move_class_weight(self) -> None:
        if self.class_weight is not None and not self.weight.is_meta:
            self.class_weight = self.class_weight.to(self.weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LinearCrossEntropy":
        super()._apply(fn, recurse)
        self._move_class_weight()
        return self

    def reset_parameters(self) -> None:
        """Initialize the weight and the bias as `nn.Linear` does."""
        bound = 1 / math.sqrt(max(self.in_features, 1))  # As in `nn.Linear`.
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def _settings(self) -> HeadSettings:
        options = self.ignore_index, self.reduction, self.label_smoothing, self.softcap, self.z_loss
        return checked_settings("LinearCrossEntropy", *options, self.shift, self.workspace_bytes)

    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:
        """Compute the loss. The rules for dtypes, and the errors, are those of `linear_cross_entropy`.

        Args:
            hidden: The hidden states, (..., in_features).
            target: The integer labels, of shape `hidden.shape[:-1]`.

        Returns:
            The loss in float32: a scalar, or with `reduction="none"` a tensor of the shape of `target`, whose last axis
            is one shorter with `shift`.
        """
        recipe, settings = active_recipe(self.recipe, self), self._settings()
        return head_with_recipe(recipe, hidden, self.weight, self.bias, target, self.class_weight, settings, None, self)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, num_classes={self.num_classes}, bias={self.bias is not None}"
        return f"{sizes}, fp8={self.recipe or 'inside fp8_recipe'}"
