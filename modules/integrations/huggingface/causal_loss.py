"""transformers' causal language-model loss by the cross-entropy kernel, for a model that still returns its logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from quantlib._compat.transformers import assigned_loss_function
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.cross_entropy import cross_entropy
from quantlib.modules.integrations.huggingface.classes import FusedLoss
from quantlib.modules.linear import has_fp8
from quantlib.recipes.context import active_recipe


class CausalLoss(FusedLoss):
    """A model's `loss_function`. It is transformers' own wherever `layer`, one of the model's, has no recipe active."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        plain = type(logits) is Tensor or (torch.compiler.is_compiling() and not hasattr(logits, "placements"))
        active = has_fp8(active_recipe(getattr(self.layer, "recipe", None), self))
        if not (active and plain and logits.dtype in HIGH_PRECISION_DTYPES):
            return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        rows, target, count = logits.reshape(-1, vocab_size), target.reshape(-1).to(logits.device), num_items_in_batch
        loss = cross_entropy(rows, target, ignore_index=ignore_index, reduction="mean" if count is None else "sum")
        return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def uses_default_loss(model: Any) -> bool:
    """Whether its `loss_function` is the causal one. Reading that property may log a warning."""
    default = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "ForCausalLM")
    return (loss := assigned_loss_function(model, default)) is ForCausalLMLoss or isinstance(loss, CausalLoss)
