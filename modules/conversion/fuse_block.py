"""`fuse="block"`."""

from dataclasses import replace
from typing import Any, ClassVar

from quantlib.modules.conversion.converters import Change, Converter, Skipped, projections_unsupported_reason
from quantlib.modules.gated_mlp import fuses_activation
from quantlib.modules.integrations.huggingface.classes import FusedBlock
from quantlib.modules.integrations.huggingface.decoder.check import pattern_of
from quantlib.modules.integrations.huggingface.decoder.halves import UNSUITED_RECIPE, projection_names
from quantlib.modules.integrations.huggingface.decoder.layer import fused_class, is_decoder_layer, parts_bypass_reason
from quantlib.modules.patching.hooks import has_patched_forward
from quantlib.ops.rms_norm.op import WIDEST

# docs/benchmarks.md has the measurements.
_NARROWEST_MODEL_THAT_GAINS = 1024


class BlockConverter(Converter):
    kind, none_found = (
        "block",
        "no module is a transformers decoder layer of a family that is known to have Llama's form",
    )
    markers: ClassVar = {FusedBlock: ()}

    def _unsupported_reason(self, module: Any, new: bool) -> str | None:
        if isinstance(pattern := pattern_of(module), str):
            return pattern
        attention = module.self_attn
        names = *projection_names(attention), "o_proj"
        layers = {name: self.context.base_layer(getattr(attention, name)) for name in names}
        if reason := projections_unsupported_reason(self.context, attention, layers, new):
            return reason
        if (recipe := self.context.bound_recipe(layers["o_proj"])) is not None and not fuses_activation(recipe):
            return UNSUITED_RECIPE
        if attention.o_proj.out_features > WIDEST:
            return f"it is wider than {WIDEST:,}"
        return "its forward has been replaced" if has_patched_forward(module) else parts_bypass_reason(module)

    def plan(self, module: Any) -> Change | Skipped | None:
        new, context = not isinstance(module, FusedBlock), self.context
        if (new and not self.wanted) or not is_decoder_layer(module):
            return None
        if reason := self._unsupported_reason(module, new):
            return Skipped(reason, ("self_attn",))
        context.in_blocks |= {module.self_attn, module.mlp}
        too_small = module.self_attn.o_proj.out_features < _NARROWEST_MODEL_THAT_GAINS
        for layer in map(context.base_layer, (*module.self_attn.children(), *module.mlp.children())):
            if (line := context.lines.get(layer)) is not None and line.too_small:
                context.lines[layer] = replace(line, too_small=too_small)
        return Change(fused_class(module.__class__) if new else None, note="fused block", names=("self_attn",))
