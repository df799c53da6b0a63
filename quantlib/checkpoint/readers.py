"""The rules by which transformers, vLLM and SGLang read an FP8 folder. Every export is checked against them.

The servers' rules are taken from their source. docs/reference/formats.md has them as a table.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from quantlib._compat.transformers import (
    float32_modules,
    is_pretrained,
)
from quantlib.checkpoint import huggingface
from quantlib.formats import BLOCK, ceil_div
from quantlib.modules.conversion.filters import JOINED_WITH, LayerRoles

_EXPERTS = re.compile(r".*experts(?=\.\d+\.)")
# Layers that are stored joined, whose parts the servers still load one by one.
_HALVES = ("gate_up_proj", "in_proj_ba")
_THIRDS = ("qkv_proj", "in_proj_qkv", "query_key_value")
_OUTPUTS = ("o_proj", "out_proj", "dense")


class Harm(enum.Enum):
    ROLE = enum.auto()  # A reader builds such a layer in high precision, whatever its shape and whatever the config.
    MISREAD = enum.auto()  # A reader would load wrong values, or none could run them.
    REFUSED = enum.auto()  # A reader raises by itself, and the others load it right.


class Fault(NamedTuple):
    cause: str
    harm: Harm
    keys: list[str]


class Layer(NamedTuple):
    """Where a stored weight loads. `name` is the model's own, which may not be the stored one."""

    name: str
    module: nn.Module


def joined_group(key: str) -> str:
    """A key shared by the stored weights that the servers join. They join all of a layer's experts too."""
    if experts := _EXPERTS.match(key):
        return experts[0]
    parent, name = _place(key)
    return f"{parent}{JOINED_WITH[name][0]}.weight" if name in JOINED_WITH and key.endswith(".weight") else key


def find_faults(
    model: nn.Module, stored: Mapping[str, Tensor], fp8: Mapping[str, Layer], left: Collection[str]
) -> list[Fault]:
    """What keeps any reader from loading a folder right, with the worst fault of each FP8 weight.

    Args:
        stored: A meta tensor for each stored key.
        fp8: The keys that are FP8.
        left: The model's own names for its layers that the config lists as unquantized.
    """
    if not is_pretrained(model):
        return []
    towers, roles = huggingface.towers(model), LayerRoles(model)
    of_layer = {layer: next(_layer_faults(model, layer, towers, roles, left), None) for layer in set(fp8.values())}
    mixed = {joined_group(key) for key in stored if key not in fp8 and stored[key].ndim == 2}
    found = defaultdict(list)
    for key, layer in fp8.items():
        if fault := of_layer[layer] or next(_shape_faults(key, stored, mixed), None):
            found[fault].append(key)
    return [Fault(cause, harm, keys) for (cause, harm), keys in found.items()]


def _layer_faults(
    model: Any, layer: Layer, towers: Collection[str], roles: LayerRoles, left: Collection[str]
) -> Iterator[tuple[str, Harm]]:
    name, module = layer
    if name in towers:
        yield (
            "the servers build some vision towers and projectors unquantized, and SGLang drops their scales",
            Harm.ROLE,
        )
    if roles.default_skip_reason(name, module) in ("output head", "MoE router"):
        yield "the servers build heads and routers unquantized", Harm.ROLE
    if any(name.endswith(kept) or f".{kept}." in f".{name}.weight." for kept in float32_modules(model)):
        yield "transformers keeps them out of FP8, and would drop their scales", Harm.ROLE
    if not isinstance(module, nn.Linear) and not name.endswith(".experts"):
        yield "transformers has FP8 layers only for nn.Linear and experts, and would drop their scales", Harm.MISREAD
    if any(is_taken_for(name, listed) for listed in left):
        yield "the readers would take their names for those of unquantized layers", Harm.MISREAD


def is_taken_for(name: str, listed: str) -> bool:
    """Whether a reader confuses them. transformers matches either end, SGLang a part, and experts any name around."""
    return (
        name.startswith(listed)
        or name.endswith(listed)
        or f".{listed.removeprefix('model.')}." in f".{name}."
        or (name.endswith(".experts") and name in listed)
    )


def _shape_faults(key: str, stored: Mapping[str, Tensor], mixed: Collection[str]) -> Iterator[tuple[str, Harm]]:
    *stack, rows, columns = stored[key].shape
    if stack:
        yield "they are stored stacked, a form whose scales transformers drops", Harm.MISREAD
    if columns % BLOCK:
        yield f"their inputs are {columns:,} wide, and the readers need a multiple of 128", Harm.MISREAD
    for size in _leading_parts(key, stored):
        if size % BLOCK:
            yield f"the servers join them in parts of {size:,} rows, and need a multiple of 128", Harm.MISREAD
    # transformers dequantizes with blocks of rows / (the number of scales), and raises if that is not whole.
    if rows > BLOCK and rows % BLOCK:
        if rows % ceil_div(rows, BLOCK):
            yield f"transformers cannot dequantize {rows:,} rows, which are not a multiple of 128", Harm.REFUSED
        else:
            yield f"transformers would misread {rows:,} rows, which are not a multiple of 128", Harm.MISREAD
    if joined_group(key) in mixed:
        yield "vLLM and SGLang join them with a layer that is not FP8, and refuse such a mix", Harm.REFUSED


def _leading_parts(key: str, stored: Mapping[str, Tensor]) -> list[int]:
    """The rows of its parts that the servers put before others. The last may be ragged, as DeepSeek-V3's 576 rows."""
    (parent, name), rows = _place(key), stored[key].shape[-2]
    if name in _HALVES:
        return [rows // 2]
    if name in _THIRDS:
        # One part is as wide as the output projection's input, and the other two are alike.
        widths = [stored[other].shape[-1] for output in _OUTPUTS if (other := f"{parent}{output}.weight") in stored]
        return [widths[0], (rows - widths[0]) // 2] if widths else [rows // 3]
    group = JOINED_WITH.get(name, (name,))
    return [rows] if any(f"{parent}{later}.weight" in stored for later in group[group.index(name) + 1 :]) else []


def _place(key: str) -> tuple[str, str]:
    """The path of a weight's layer, as the parent's with its last dot, and the layer's own name."""
    parent, dot, name = key.removesuffix(".weight").rpartition(".")
    return parent + dot, name
