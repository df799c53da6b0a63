"""`fuse="head"`; and the loss of a language model whose head is not fused."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from quantlib._compat.transformers import assigned_loss_function, remove_loss_function
from quantlib.errors import UnsupportedError
from quantlib.modules.conversion.converters import Change, Context, Converter, Skipped
from quantlib.modules.integrations.huggingface.classes import FusedHead, FusedLoss


class HeadConverter(Converter):
    kind = "head"
    markers: ClassVar = {FusedHead: ("head_recipe",)}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._classes: dict[nn.Module, type[nn.Module]] = {}
        if self.wanted and sys.modules.get("transformers") is not None:
            from quantlib.modules.integrations.huggingface import causal_lm

            try:
                self._classes = causal_lm.fused_classes(context.module_filter.model)
            except UnsupportedError as error:
                if not context.automatic:
                    raise
                context.head_refusal = getattr(error, "reason", str(error))

    def plan(self, module: Any) -> Change | None:
        if module not in self._classes and not isinstance(module, FusedHead):
            return None
        head = module.get_output_embeddings()
        module_filter = self.context.module_filter
        skipped = any(module_filter.skipped(name, head) for name in module_filter.names[head])
        if skipped and self.context.automatic and not isinstance(module, FusedHead):
            return None
        recipe = module_filter.recipes.get(head) or getattr(module, "head_recipe", None)
        self.context.head_recipes[head] = recipe
        return Change(self._classes.get(module), {"head_recipe": recipe})

    def check(self, planned: Mapping[nn.Module, Change | Skipped]) -> None:
        if self.wanted and not (planned or self.context.automatic):
            raise UnsupportedError(
                f"convert: {type(self.context.module_filter.model).__name__} holds no Hugging Face causal language "
                "model whose head could be fused. In a model of your own, use quantlib.LinearCrossEntropy or "
                "quantlib.linear_cross_entropy."
            )


class LossConverter(Converter):
    """Under "auto" and "all", gives a language model's default loss the cross-entropy kernel."""

    def plan(self, module: Any) -> Change | None:
        context, transformers = self.context, sys.modules.get("transformers.modeling_utils")
        if not context.automatic or transformers is None or not isinstance(module, transformers.PreTrainedModel):
            return None
        from quantlib.modules.integrations.huggingface import causal_loss

        line = context.lines.get(head := module.get_output_embeddings())
        if line is None or head in context.head_recipes or head not in module.children():
            return None
        notes = [line.note, context.head_refusal and f'"head" not fused: {context.head_refusal}']
        layer = next((part for part in module.modules() if part in context.new_classes and part in context.lines), None)
        change = None
        if layer is not None and causal_loss.uses_default_loss(module):
            notes.append("the model's loss_function uses the cross-entropy kernel")
            change = Change(attributes={"loss": causal_loss.CausalLoss(module, layer)})
        context.lines[head] = replace(line, note="; ".join(filter(None, notes)))
        return change

    def apply(self, module: Any, change: Change) -> None:
        module.loss_function = change.attributes["loss"]


def restore_loss(module: nn.Module) -> None:
    if isinstance(assigned_loss_function(module, None), FusedLoss):
        remove_loss_function(module)
