"""`token_log_probs`."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantlib._compat.distributed import is_dtensor
from quantlib.custom_ops import refuse_double_backward
from quantlib.errors import check_switch
from quantlib.modules.core.checks import check_classes, check_positive, checked_dtype, checked_labels
from quantlib.modules.core.functions import release_on_out_of_memory
from quantlib.modules.core.naming import refuse_transforms
from quantlib.modules.core.outputs import reshape_output
from quantlib.modules.linear_cross_entropy import checked_settings, fp8_height, sharded
from quantlib.ops.token_log_probs import op
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import matrix_shape

WORKSPACE_BYTES = 3 * 2**30
_OPTIONAL = ("entropy", "predictions", "mean_logits", "log_sum_sq_probs")


class TokenLogProbs(NamedTuple):
    """The result of `token_log_probs`: a named tuple of three tensors, each of the shape of `target`.

    Attributes:
        log_probs: Each label's log-probability, in float32. It is differentiable.
        entropy: The entropy of each token's distribution, in float32, or None if it was not asked for. It is
            differentiable.
        predictions: The likeliest class, in int64. A tie goes to the lowest class.
    """

    log_probs: Tensor
    entropy: Tensor | None
    predictions: Tensor


class TokenStatistics(NamedTuple):
    """The results of `token_statistics`, with None for those not wanted. Only the first two have a gradient."""

    log_probs: Tensor
    entropy: Tensor | None
    predictions: Tensor | None
    mean_logits: Tensor | None
    log_sum_sq_probs: Tensor | None


@release_on_out_of_memory
class _TokenStatisticsFn(torch.autograd.Function):
    """`settings` are the ops' last arguments, of which the first says which gradients are needed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scale: Tensor,
        wanted: list[bool],
        sharing: tuple[str, int] | None,
        settings: tuple[Any, ...],
    ) -> tuple[Tensor, ...]:
        tensors = hidden, weight, bias, labels, scale
        run = op.token_statistics if sharing is None else sharded().token_statistics
        state, kept, *results = run(*(sharing or ()), wanted, *tensors, *settings)
        ctx.save_for_backward(state, kept, *tensors)
        ctx.has_entropy, ctx.sharing, ctx.settings = wanted[0], sharing, settings
        ctx.mark_non_differentiable(*results[2 if wanted[0] else 1 :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("token_log_probs", "through its kernels. Use F.log_softmax")
        state, kept, *tensors = ctx.saved_tensors
        both = torch.stack([upstream[0], upstream[1] if ctx.has_entropy else torch.zeros_like(upstream[0])])
        run = op.token_gradients if ctx.sharing is None else sharded().token_gradients
        ready = iter(run(*(ctx.sharing or ()), state, kept, both, *tensors, *ctx.settings))
        return *[next(ready) if needed else None for needed in ctx.settings[0]], None, None, None, None, None


def token_statistics(
    recipe: Recipe | None,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    wanted: Collection[str] = (),
    workspace_bytes: int = WORKSPACE_BYTES,
    owner: nn.Module | None = None,
) -> TokenStatistics:
    """The labels' log-probabilities under the scores `softcap(logit_scale * logits) / temperature`, and more.

    `wanted` names other fields of the result: `mean_logits` is the scores' mean, and `log_sum_sq_probs` is
    `log(sum(p^2))`. `owner` is the layer that holds the weight.
    """
    caller, sharing = "token_log_probs", None
    cap = checked_settings(
        caller, ignore_index, "none", softcap=softcap, workspace_bytes=workspace_bytes
    ).options.softcap
    check_positive(caller, "logit_scale", logit_scale)
    check_positive(caller, "temperature", temperature)
    if unknown := [name for name in wanted if name not in _OPTIONAL]:
        raise ValueError(f"{caller}: wanted holds {unknown[0]!r}. Pass a collection of any of {_OPTIONAL}.")
    if is_dtensor(weight) or is_dtensor(hidden):
        (hidden, weight, bias, target, _), sharing = sharded().local_head(
            hidden, weight, bias, target, None, owner, caller
        )
    dtype = checked_dtype(caller, hidden, weight, bias)
    labels = checked_labels(caller, target, "hidden", hidden)
    check_classes(caller, weight.shape[0] if sharing is None else sharing[1], None, None)

    needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    settings = needs, dtype, fp8_height(recipe), workspace_bytes, ignore_index, cap / logit_scale if cap else 0.0
    # `torch.full`, or dividing the two floats first, would tie a compiled graph to one temperature.
    scale = torch.ones((), dtype=torch.float32, device=hidden.device) * logit_scale / temperature
    inputs = hidden.reshape(matrix_shape(hidden.shape)), weight, bias, labels.reshape(-1), scale
    flags = [name in wanted for name in _OPTIONAL]
    try:
        results = iter(_TokenStatisticsFn.apply(*inputs, flags, sharing, settings))
    except RuntimeError as error:
        refuse_transforms(error, caller, "Use F.log_softmax")
        raise
    shaped: list[Any] = [reshape_output(next(results), labels.shape) if flag else None for flag in (True, *flags)]
    return TokenStatistics(*shaped)


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
) -> TokenLogProbs:
    """Compute each label's log-probability, and each token's entropy and argmax, in a bounded amount of memory.

    It is for the losses of preference and reinforcement learning. The logits are `F.linear(hidden, weight, bias)`. The
    two GEMMs for the gradients run in FP8 where those of `linear_cross_entropy` do, and the results are the same with
    and without a recipe.

    Args:
        hidden: The hidden states, (..., in_features), in float32, bfloat16 or float16.
        weight: The head's weight, (classes, in_features), of the same dtype unless autocast is on. It may be a DTensor
            with the placement `Shard(0)` if `hidden` is a DTensor too.
        target: The integer labels, of shape `hidden.shape[:-1]`.
        bias: The head's bias, (classes,), or None.
        temperature: A positive number that divides the logits, after the softcap.
        softcap: As for `cross_entropy`.
        ignore_index: A token with this label gets zeros, and this label as its prediction.
        entropy: Whether to compute the entropy.
        workspace_bytes: The most memory for logits; the default is 3 GiB. If a gradient is wanted, up to four fifths of
            it hold logits until backward, at 2 bytes each, or 4 in float32 without FP8. Backward computes the others
            again. On top of it come the gradients, a few copies of `hidden`, and a copy of `weight` where
            `linear_cross_entropy` makes one.

    Returns:
        A `TokenLogProbs` of `(log_probs, entropy, predictions)`.

    Raises:
        TypeError: If a dtype is not as above, or an option has the wrong type.
        ValueError: If shapes or devices disagree, an option is out of range, or the workspace is too small for this
            many tokens. Also if a label is neither a class nor `ignore_index`; on CUDA that is a device-side assert.
        UnsupportedError: If DTensors are not as above, and in a backward with `create_graph=True`.
    """
    check_switch("token_log_probs", "entropy", entropy)
    results: Any = token_statistics(
        active_recipe(None, token_log_probs),
        hidden,
        weight,
        target,
        bias=bias,
        softcap=softcap,
        temperature=temperature,
        ignore_index=ignore_index,
        wanted=("entropy", "predictions") if entropy else ("predictions",),
        workspace_bytes=workspace_bytes,
    )
    return TokenLogProbs(results.log_probs, results.entropy, results.predictions)
