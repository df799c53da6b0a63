"""transformers' causal language-model loss by the cross-entropy kernel, for a model that still returns its logits."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from quantlib._compat.distributed import is_dtensor
from quantlib._compat.transformers import assigned_loss_function, is_transformers_own
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.cross_entropy import cross_entropy
from quantlib.modules.integrations.huggingface.classes import FusedLoss
from quantlib.modules.linear import has_fp8
from quantlib.recipes.context import active_recipe


def named_loss(model: Any) -> Any:
    """What the model's `loss_function` is where none is assigned. Reading that property may log a warning."""
    return loss_utils.LOSS_MAPPING.get(getattr(model, "loss_type", None), loss_utils.LOSS_MAPPING["ForCausalLM"])


def is_default_loss(loss: Any) -> bool:
    """Whether it is transformers' causal loss, of which no function has been replaced."""
    own = is_transformers_own(loss) and is_transformers_own(loss_utils.fixed_cross_entropy)
    innermost = getattr(F.cross_entropy, "__module__", None) == F.__name__ and not hasattr(
        F.cross_entropy, "__wrapped__"
    )
    return own and innermost and loss.__name__ == "ForCausalLMLoss"


class CausalLoss(FusedLoss):
    """A model's `loss_function`. It is transformers' own wherever `layer`, one of the model's, has no recipe active."""

    def __init__(self, model: nn.Module, layer: nn.Module) -> None:
        self.__setstate__((model, layer))

    def __getstate__(self) -> tuple[Any, nn.Module]:
        return self._model(), self._layer

    def __setstate__(self, state: tuple[nn.Module | None, nn.Module]) -> None:
        model, self._layer = state
        # A cycle would keep a deleted model's memory. This object may outlive the model, and be copied then.
        self._model: Callable[[], Any] = type(None) if model is None else weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss, recipe = named_loss(self._model()), active_recipe(getattr(self._layer, "recipe", None), self)
        return _loss(loss, *args, **kwargs) if has_fp8(recipe) and is_default_loss(loss) else loss(*args, **kwargs)


def _loss(
    original: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if is_dtensor(logits) or logits.dtype not in HIGH_PRECISION_DTYPES:
        return original(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    rows, target, count = logits.reshape(-1, vocab_size), target.reshape(-1).to(logits.device), num_items_in_batch
    loss = cross_entropy(rows, target, ignore_index=ignore_index, reduction="mean" if count is None else "sum")
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def uses_default_loss(model: Any) -> bool:
    """Whether the model is a decoder whose `loss_function` is transformers' causal one."""
    if type(model).loss_function is not PreTrainedModel.loss_function or model.config.is_encoder_decoder:
        return False
    assigned = assigned_loss_function(model, None)
    return is_default_loss(named_loss(model)) and (assigned is None or isinstance(assigned, CausalLoss))
