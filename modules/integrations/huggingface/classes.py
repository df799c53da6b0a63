"""The base classes of converted transformers modules, which can be named without importing transformers."""

from collections.abc import Callable
from typing import Any

from torch import nn

from quantlib._compat.peft import EXPERTS_FIX
from quantlib.modules.core.fsdp import FSDPGatherMixin
from quantlib.modules.frozen.layers import FrozenGroupedWeights
from quantlib.modules.linear import has_fp8
from quantlib.recipes.recipe import Recipe


class FusedHead(nn.Module):
    """Marks a language model whose class has been swapped for one that fuses its head and its loss."""

    original_class: type[nn.Module]
    fused_head_name: str
    labels_position: int  # among the arguments of `forward`
    head_recipe: Recipe | None = None


class FusedBlock(nn.Module):
    """Marks a decoder layer whose class has been swapped for one that runs as fused halves."""

    original_class: type[nn.Module]


class FusedLoss:
    """Marks a `loss_function` that `convert` has given a language model."""


class ConvertedExperts(FSDPGatherMixin):
    """Marks transformers' stacked experts, whose class has been swapped for one that selects our implementation."""

    original_class: type[nn.Module]
    stacked_weight: Callable[[Any, str], Any]
    grouped_forward: Callable[..., Any]
    current_recipe: Callable[[], Recipe | None]
    recipe: Recipe | None = None
    unfused_activation = False  # set on a reference model whose policy's experts have adapters

    def runs_grouped(self) -> bool:
        """Whether this call takes our grouped GEMMs. transformers would dequantize a frozen stack at each index."""
        return isinstance(self, FrozenExperts) or has_fp8(self.current_recipe())


class FrozenExperts(FrozenGroupedWeights, ConvertedExperts):  # type: ignore[misc]
    """Marks transformers' stacked experts, once they are frozen."""

    _subject, _parameter_adapter_fix = "experts", EXPERTS_FIX

    def extra_repr(self) -> str:
        return f"frozen, fp8={self.recipe}"
