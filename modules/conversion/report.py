"""What `convert` did, as data and as a table."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

from quantlib._table import format_table

_NOT_THE_MODEL = "convert and freeze change the model in place, so do not assign their result to it."


@dataclass(frozen=True)
class LayerReport:
    """One layer's entry in a `ConversionReport`.

    Attributes:
        name: The layer's name in `model.named_modules()`.
        shape: (out_features, in_features), or for experts (groups, out_features, in_features) of their first
            projection, or for a triangle update (dim, hidden). It is empty for a module that has no such shape.
        converted: Whether it is now a quantlib layer.
        too_small: Whether it is converted, but too small to gain speed from FP8 on its own.
        note: Why the layer was left, how it is fused, or what limits it.
        fp8: False for a fused head or triangle update that its recipe keeps out of FP8, and for a triangle update under
            `triangle="auto"`. It means nothing unless `converted` is True.
        fp8_by_size: Whether it is a triangle update under `triangle="auto"`, which chooses FP8 by each call's size. On
            a GPU, the note gives the sizes.
    """

    name: str
    shape: tuple[int, ...]
    converted: bool
    too_small: bool = False
    note: str = ""
    fp8: bool = True
    fp8_by_size: bool = False


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """The result of `convert`, `freeze` and `convert_trainer`. It prints as a table.

    Attributes:
        layers: A tuple with a `LayerReport` for each layer, converted or not.
        bound: Whether every converted layer has a recipe, so that the model needs no `fp8_recipe` block.
        fp8_share: The fraction of the model's parameters, from 0 to 1, that are weights of layers in FP8.
    """

    layers: tuple[LayerReport, ...]
    bound: bool = False
    fp8_share: float = 0.0

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"ConversionReport has no attribute {name!r}. {_NOT_THE_MODEL}")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"A ConversionReport cannot be called. {_NOT_THE_MODEL}")

    def __repr__(self) -> str:
        converted = [layer for layer in self.layers if layer.converted]
        summary = f"Converted {len(converted)} of {len(self.layers)} layers"
        unquantized = sum(not layer.fp8 for layer in converted)
        if converted and not unquantized:
            summary += ", which now run in FP8" if self.bound else ", which run in FP8 inside fp8_recipe()"
        elif unquantized < len(converted):
            summary += f", of which {len(converted) - unquantized} run in FP8" + (
                "" if self.bound else " inside fp8_recipe()"
            )
        summary += "."
        if self.fp8_share:
            summary += f" Weights in FP8: {self.fp8_share:.0%}."
        if small := sum(layer.too_small for layer in converted):
            summary += f" Too small to gain: {small}."
        return "\n".join([summary, *format_table(_rows(self.layers))])


def _rows(layers: tuple[LayerReport, ...]) -> list[tuple[str, str, str, str]]:
    """One row for each layer, or for layers that differ only in the number of their block: `layers.{0-31}.up`."""
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for layer in layers:
        name = layer.name or "(the model itself)"
        number = re.search(r"(?<![^.])(0|[1-9]\d*)(?![^.])", name)
        around = (name[: number.start()], name[number.end() :]) if number else (name, "")
        notes = "; ".join(filter(None, ["too small to gain" if layer.too_small else "", layer.note]))
        status = "left" if not layer.converted else "FP8" if layer.fp8 else "fused"
        key = (*around, "x".join(map(str, layer.shape)), status, notes)
        groups[key].extend([int(number.group())] if number else [])
    return [
        (f"{before}{_numbers(numbers)}{after}", shape, status, notes)
        for (before, after, shape, status, notes), numbers in groups.items()
    ]


def _numbers(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    if numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{{{numbers[0]}-{numbers[-1]}}}"
    return f"{{{','.join(map(str, numbers))}}}"
