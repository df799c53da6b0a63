"""What `convert` did, as data and as a table."""

import re
from collections import defaultdict
from dataclasses import dataclass

from quantlib._table import format_table


@dataclass(frozen=True)
class LayerReport:
    """A layer's line. `note` says why it was left, or what limits it. `shape` is (out, in), where it has one.

    For experts it is (groups, out, in), of their first projection.
    `fp8` is False for a fused layer that its recipe keeps out of FP8, or leaves to each call: a triangle update under
    `triangle="auto"`, which has `fp8_by_size`.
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
    """Every layer's line. `bound` says that each converted one has a recipe, and so needs no `fp8_recipe` block.

    `fp8_share` is the part of the model's parameters that are the weights of layers in FP8.
    """

    layers: tuple[LayerReport, ...]
    bound: bool = False
    fp8_share: float = 0.0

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
