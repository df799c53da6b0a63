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
from quantlib.modules.integrations.registry import is_experts
from quantlib.modules.patching.hooks import has_patched_forward


class AroundExpertsConverter(Converter):
    markers: ClassVar = {FactorsWrapper: (), ExpertsParent: ()}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        mixtures: Any = [module for module in context.module_filter.names if llama4.is_mixture(type(module))]
        self._mixtures = {part: mixture for mixture in mixtures for part in mixture.experts.modules()}
        self._converts_any = any(map(self._is_converted, context.module_filter.names))

    def _is_converted(self, module: nn.Module) -> bool:
        """Whether it is converted experts, or will be."""
        return issubclass(self.context.new_classes.get(module, type(module)), ConvertedExperts)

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
        if not self._converts_any or hasattr(type(module), "original_class") or module in self.context.new_classes:
            return None
        wrappers, layer = wrappers_and_layer(module)
        if wrappers:
            takes_factors = self._is_converted(layer) and peft_experts.unsupported_reason(layer, wrappers) is None
            return Change(peft_experts.wrapper_class(module.__class__)) if takes_factors else None
        # Also around experts that are left: Accelerate finds a class to wrap by its name, and takes the first one.
        holds_experts = any(is_experts(wrappers_and_layer(child)[1]) for child in module.children())
        return Change(parent_class(module.__class__)) if holds_experts and not is_fsdp2_unit(module) else None
