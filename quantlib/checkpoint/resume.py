"""`load_state_dict` of a transformers model that holds frozen layers, for what its `save_pretrained` has written.

`Trainer` hands that method a folder's tensors as they are, shard by shard, and drops those whose names it lacks. So
a layer that is not frozen, in any transformers model, would take FP8 values without their scales.
"""

import copy
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from quantlib._compat.transformers import as_published
from quantlib.checkpoint.export_plan import published_contents
from quantlib.checkpoint.fp8_formats import is_fp8
from quantlib.checkpoint.key_mapping import KeyMapping, ParamRef
from quantlib.checkpoint.save_pretrained import has_frozen_layers, stock_name, stock_refs
from quantlib.errors import UnsupportedError
from quantlib.formats import E4M3
from quantlib.modules.core.checks import refuse_fp8_weight
from quantlib.modules.frozen.base import SCALE


def guard_load_state_dict() -> None:
    """Give transformers' base class two methods that it only inherits. A wrapper's load calls only the second."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or "load_state_dict" in vars(base):
        return

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, Mapping) and has_frozen_layers(self):
            state_dict = _with_own_names(self, state_dict)
        return super(base, self).load_state_dict(state_dict, *args, **kwargs)

    def load_from_state_dict(self: Any, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        _refuse_lost_scales(self, state_dict, prefix)
        super(base, self)._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    base.load_state_dict, base._load_from_state_dict = load_state_dict, load_from_state_dict


def _refuse_lost_scales(model: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    """Refuse FP8 values for a high-precision weight. A stock model may be meant to take those that have no scales."""
    if not (keys := [key for key in state if key.startswith(prefix) and getattr(state[key], "dtype", None) == E4M3]):
        return
    refs, frozen = stock_refs(model), has_frozen_layers(model)
    for key in keys:
        ref = refs.get(stock_name(key.removeprefix(prefix)))
        if ref is not None and (frozen or key + SCALE in state) and not ref.frozen and not is_fp8(ref.tensor):
            refuse_fp8_weight(state, "", key)


def _with_own_names(model: nn.Module, state: Any) -> Any:
    """`state` with the model's names and shapes. Frozen weights that are published in parts stay as they are."""
    refs = stock_refs(model)
    if not (foreign := {key for key in state if key.removesuffix(SCALE) not in refs}):
        return state
    try:
        mappings = published_contents("load_state_dict", model, refs).mappings
    except (UnsupportedError, ValueError):  # Then `save_pretrained` has written no other names.
        return state
    state = copy.copy(state)
    for mapping in mappings:
        source, target = mapping.sources[0], mapping.targets[0]
        if mapping.convert is None:
            ends = [end for end in ("", SCALE) if source + end in foreign and target + end not in state]
            state.update({target + end: state.pop(source + end) for end in ends})
        elif foreign.intersection(mapping.sources) and _fits(mapping, refs, state):
            given = {key: state.pop(key) for key in mapping.sources if key in state}
            state.update(mapping.convert(_completed(model, mapping, refs, given)))
    return state


def _fits(mapping: KeyMapping, refs: Mapping[str, ParamRef], state: Mapping[str, Tensor]) -> bool:
    """Whether both sides are in high precision, and `state` does not also have the result."""
    scaled = any(key + SCALE in state for key in mapping.sources)
    return not scaled and not any(refs[key].frozen or key in state for key in mapping.targets)


def _completed(
    model: nn.Module, mapping: KeyMapping, refs: Mapping[str, ParamRef], given: dict[str, Tensor]
) -> dict[str, Tensor]:
    """All the mapping's sources. Those that are in another shard come from the model as it is now."""
    if len(given) == len(mapping.sources):
        return given
    like, own = next(iter(given.values())), {key: refs[key].tensor.detach() for key in mapping.targets}
    current = as_published(model, {key: tensor.to(like.device) for key, tensor in own.items()})
    return current | given
