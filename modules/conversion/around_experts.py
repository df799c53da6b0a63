"""Changes the modules around converted experts: PEFT's wrappers of their stacks, and their parent."""

from typing import Any, ClassVar

from torch import nn

from quantlib._compat.distributed import is_fsdp2_unit
from quantlib._compat.peft import wrappers_and_layer
from quantlib.modules.conversion.converters import Change, Context, Converter
from quantlib.modules.integrations import peft_experts
from quantlib.modules.integrations.experts_parent import ExpertsParent, parent_class
from quantlib.modules.integrations.huggingface import llama4
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.peft_experts import FactorsWrapper
from quantlib.modules.patching.hooks import has_patched_forward


class AroundExpertsConverter(Converter):
    markers: ClassVar = {FactorsWrapper: (), ExpertsParent: ()}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        mixtures: Any = [module for module in context.module_filter.names if llama4.is_mixture(type(module))]
        self._mixtures = {part: mixture for mixture in mixtures for part in mixture.experts.modules()}

    def _leads_to_experts(self, module: nn.Module) -> bool:
        """Whether it will be converted experts, or is PEFT's wrapper of such."""
        wrappers, layer = wrappers_and_layer(module)
        converted = issubclass(self.context.new_classes.get(layer, type(layer)), ConvertedExperts)
        return converted and peft_experts.unsupported_reason(layer, wrappers) is None

    def _llama4_note(self, experts: nn.Module) -> str:
        if (mixture := self._mixtures.get(experts)) is None:
            reason: str | None = "no Llama4TextMoe of transformers' own class is converted around them"
        elif has_patched_forward(mixture):
            reason = "the mixture's forward has been replaced"
        else:
            reason = llama4.unrouted_reason(mixture)
        return f"{llama4.EVERY_TOKEN}, since {reason}" if reason else "only the routed rows run"

    def plan(self, module: Any) -> Change | None:
        if llama4.is_experts(module):
            return Change(note=self._llama4_note(module))
        if hasattr(type(module), "original_class") or module in self.context.new_classes:
            return None
        if wrappers_and_layer(module)[0]:
            return Change(peft_experts.wrapper_class(module.__class__)) if self._leads_to_experts(module) else None
        if is_fsdp2_unit(module) or not any(map(self._leads_to_experts, module.children())):
            return None
        return Change(parent_class(module.__class__))
