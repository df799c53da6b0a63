"""`Recipe`: how each of a linear layer's three GEMMs is computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from quantlib.errors import UnsupportedError, check_switch
from quantlib.matmul.problem import scaling_unsupported_reason
from quantlib.quantize.quantizer import Quantizer

GEMMS = ("forward", "dgrad", "wgrad")

GemmQuantizers = tuple[Quantizer, Quantizer] | None


# No field may be a float that varies between recipes: Dynamo makes it dynamic and then fails.
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """For each GEMM, the quantizers of its two operands, or None for high precision.

    Every operand is quantized along the axis that its GEMM contracts.

    Args:
        forward: (input, weight), giving the output.
        dgrad: (output gradient, weight), giving the input's gradient.
        wgrad: (output gradient, input), giving the weight's gradient.
        head: Whether `linear_cross_entropy` computes its gradients in FP8. It needs `dgrad` and `wgrad` in FP8 too.
        triangle: Whether the triangle update contracts in FP8. With "auto" it does only at sizes where that is faster
            on the GPU at hand. It needs `forward` and `dgrad` in FP8 too.
    """

    forward: GemmQuantizers
    dgrad: GemmQuantizers
    wgrad: GemmQuantizers
    head: bool = True
    triangle: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        check_switch("Recipe", "head", self.head)
        check_triangle("Recipe", self.triangle)
        for name in GEMMS:
            pair = getattr(self, name)
            if pair is None:
                continue
            if not isinstance(pair, tuple) or len(pair) != 2 or not all(isinstance(q, Quantizer) for q in pair):
                raise TypeError(
                    f"Recipe: {name} is {pair!r}. Pass a tuple of two quantizers, or None for high precision."
                )
            if reason := scaling_unsupported_reason((pair[0].block, pair[1].block)):
                raise UnsupportedError(f"Recipe: {name} {reason}.")

    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON and YAML can hold, with every option spelled out."""
        from quantlib.recipes import serialization  # It needs the presets, which need this class.

        return serialization.to_dict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Recipe":
        """The recipe that `to_dict` described. Options that are left out take their defaults."""
        from quantlib.recipes import serialization

        return serialization.from_dict(data, cls)


def check_triangle(caller: str, value: object) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value == "auto"):
        raise TypeError(f'{caller}: triangle is {value!r}. Pass "auto", True or False.')


def check_recipe(caller: str, recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"{caller}: recipe is {recipe!r}. Pass a Recipe instance such as BlockScaling(), or None.")
