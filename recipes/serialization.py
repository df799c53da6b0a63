"""Recipes as plain dicts. Users store them, so add names and keys, and never change one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from quantlib.formats import FP8_DTYPES
from quantlib.quantize.quantizer import (
    BlockQuantizer,
    MXQuantizer,
    Quantizer,
    RowQuantizer,
    SharedScaleQuantizer,
    SubchannelQuantizer,
    TensorQuantizer,
)
from quantlib.recipes.presets import BlockScaling, MXScaling, RowScaling, TensorScaling
from quantlib.recipes.recipe import GEMMS, Recipe

_RECIPES = Recipe, BlockScaling, MXScaling, RowScaling, TensorScaling
_QUANTIZERS = SubchannelQuantizer, SharedScaleQuantizer, BlockQuantizer, MXQuantizer, RowQuantizer, TensorQuantizer
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FP8_DTYPES}
_CALLER = "Recipe.from_dict"


def _options(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _to_data(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_data(part) for part in value]
    return to_dict(value) if isinstance(value, Quantizer) else _DTYPE_NAMES.get(value, value)


def to_dict(value: Recipe | Quantizer) -> dict[str, Any]:
    kind = type(value)
    if kind not in _RECIPES + _QUANTIZERS:
        raise TypeError(f"to_dict: {kind.__name__} is a class of your own, which from_dict could not make. Use Recipe.")
    return {"type": kind.__name__} | {name: _to_data(getattr(value, name)) for name in _options(kind)}


def _option(name: str, value: Any) -> Any:
    if name in GEMMS and isinstance(value, (list, tuple)):
        return tuple(_build(part, _QUANTIZERS, f"a quantizer of {name}") for part in value)
    if name.endswith("dtype") and isinstance(value, str):
        for dtype, known in _DTYPE_NAMES.items():
            if value.removeprefix("torch.") == known:
                return dtype
        raise ValueError(f'{_CALLER}: {name} is {value!r}. Use "float8_e4m3fn" or "float8_e5m2".')
    return value


def _build(data: object, kinds: tuple[type, ...], subject: str) -> Any:
    names = ", ".join(f'"{kind.__name__}"' for kind in kinds)
    if not isinstance(data, Mapping):
        raise TypeError(f'{_CALLER}: {subject} is {data!r:.80}. Pass a dict whose "type" is one of {names}.')
    kind = next((kind for kind in kinds if kind.__name__ == data.get("type")), None)
    if kind is None:
        raise ValueError(f'{_CALLER}: the "type" of {subject} is {data.get("type")!r}. Use one of {names}.')
    options = {name: value for name, value in data.items() if name != "type"}
    if unknown := [name for name in options if name not in _options(kind)]:
        raise ValueError(
            f"{_CALLER}: {kind.__name__} has no option {unknown[0]!r}. It takes {', '.join(_options(kind))}."
        )
    if kind is Recipe and (missing := [name for name in GEMMS if name not in options]):
        raise ValueError(f'{_CALLER}: "{missing[0]}" is missing. Give two quantizers, or None for high precision.')
    return kind(**{name: _option(name, value) for name, value in options.items()})


def from_dict(data: object, base: type[Recipe]) -> Recipe:
    return _build(data, tuple(kind for kind in _RECIPES if issubclass(kind, base)), "the recipe")
