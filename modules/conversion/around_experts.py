"""Changes the modules around converted experts: PEFT's wrappers of their stacks, and their parent."""

from typing import Any, ClassVar

from torch import nn

from quantlib._compat.distributed import is_fsdp2_unit
from quantlib.modules.conversion.converters import Change, Converter
from quantlib.modules.integrations import peft_experts
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts, ExpertsParent
from quantlib.modules.integrations.peft_experts import FactorsWrapper, wrappers_and_layer


class AroundExpertsConverter(Converter):
    markers: ClassVar = {FactorsWrapper: (), ExpertsParent: ()}

    def _leads_to_experts(self, module: nn.Module) -> bool:
        """Whether it will be converted experts, or is PEFT's wrapper of such."""
        wrappers, layer = wrappers_and_layer(module)
        converted = issubclass(self.context.new_classes.get(layer, type(layer)), ConvertedExperts)
        return converted and peft_experts.unsupported_reason(layer, wrappers) is None

    def plan(self, module: Any) -> Change | None:
        if hasattr(type(module), "original_class") or module in self.context.new_classes:
            return None
        if wrappers_and_layer(module)[0]:
            return Change(peft_experts.wrapper_class(module.__class__)) if self._leads_to_experts(module) else None
        if is_fsdp2_unit(module) or not any(map(self._leads_to_experts, module.children())):
            return None
        return Change(peft_experts.parent_class(module.__class__))
