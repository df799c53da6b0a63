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
    """An immutable description of how each of a linear layer's three GEMMs is computed.

    Most code uses a preset such as `BlockScaling`. In this class, each GEMM takes a tuple of two quantizers, or None to
    run in high precision, which is the layer's own dtype. Every operand is quantized along the axis that its GEMM sums
    over.

    Args:
        forward: The quantizers of the input and the weight, for the GEMM that gives the output.
        dgrad: The quantizers of the output's gradient and the weight, for the GEMM that gives the input's gradient.
        wgrad: The quantizers of the output's gradient and the input, for the GEMM that gives the weight's gradient.
        head: Whether `linear_cross_entropy`, `token_log_probs` and a fused head compute their gradients in FP8. They do
            so only if `dgrad` and `wgrad` are in FP8 too.
        triangle: Whether the triangle update runs in FP8. With "auto" it does only at sizes where that is known to be
            faster on this GPU, and never on a CPU. True and False decide for every size. It stays in high precision
            unless `forward` and `dgrad` are in FP8.

    Raises:
        TypeError: If an argument is none of the above.
        UnsupportedError: If `gemm` cannot multiply a pair's scales, as with `BlockQuantizer` for both operands.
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
        """Describe the recipe as plain data for JSON or YAML, which later releases also read.

        Returns:
            A dict with the class's name under "type", and every option under its own name.

        Raises:
            TypeError: If the recipe or one of its quantizers is of a subclass of your own.
        """
        from quantlib.recipes import serialization  # It needs the presets, which need this class.

        return serialization.to_dict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Recipe":
        """Build the recipe that a dict from `to_dict` describes.

        Args:
            data: A dict such as `{"type": "RowScaling", "grad_dtype": "float8_e5m2"}`. Options that are left out take
                their defaults.

        Returns:
            A recipe of the class that "type" names.

        Raises:
            TypeError: If `data` or one of its quantizers is not a dict, or an option has the wrong type.
            ValueError: If "type" is not this class or one of its presets, or an option is unknown, missing or invalid.
            UnsupportedError: If `gemm` cannot multiply a pair's scales.
        """
        from quantlib.recipes import serialization

        return serialization.from_dict(data, cls)


def check_triangle(caller: str, value: object) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value == "auto"):
        raise TypeError(f'{caller}: triangle is {value!r}. Pass "auto", True or False.')


def check_recipe(caller: str, recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"{caller}: recipe is {recipe!r}. Pass a Recipe instance such as BlockScaling(), or None.")
