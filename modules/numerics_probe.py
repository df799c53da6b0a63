"""The hooks that measure one layer's operands as they pass."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from quantlib.errors import UnsupportedError
from quantlib.formats import check_wide
from quantlib.modules.frozen import Frozen
from quantlib.modules.numerics_statistics import Row, Tally, tally
from quantlib.quantize.quantizer import Quantizer
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import matrix_shape

# Each product's two tensors, and whether it takes them transposed.
_OPERANDS = {
    "forward": (("input", False), ("weight", False)),
    "dgrad": (("gradient", False), ("weight", True)),
    "wgrad": (("gradient", True), ("input", True)),
}


class _Operand(NamedTuple):
    product: str
    tensor: str
    transposed: bool
    quantizer: Quantizer


def _operands_of(recipe: Recipe) -> list[_Operand]:
    return [
        _Operand(product, tensor, transposed, quantizer)
        for product, tensors in _OPERANDS.items()
        for (tensor, transposed), quantizer in zip(tensors, getattr(recipe, product) or (), strict=False)
    ]


class Probe:
    """Measures `layer` under each of `recipes` until `hooks` closes.

    A checkpoint calls a layer again in backward, and either call may be the one that gets a gradient. So the forward's
    operands count in the first call, and those of the other two products count when a gradient arrives.
    """

    def __init__(self, name: str, layer: nn.Module, recipes: Mapping[str, Recipe], hooks: contextlib.ExitStack) -> None:
        self.name, self.called, self.got_gradient = name, False, False
        self.weight_note = "the weight alone, which is frozen in FP8" if isinstance(layer, Frozen) else None
        self._recipes, self._hooks = recipes, hooks
        self._operands = dict.fromkeys(operand for recipe in recipes.values() for operand in _operands_of(recipe))
        self._weights: dict[_Operand, Tally] = {}
        self._totals: dict[_Operand, Tally] = {}
        # First, to see the layer's own output and not what another hook makes of it.
        hooks.enter_context(layer.register_forward_hook(self._on_call, prepend=True, with_kwargs=True))

    def rows(self) -> Iterator[Row]:
        for label, recipe in self._recipes.items():
            for operand in _operands_of(recipe):
                if operand in self._totals:
                    place = {"layer": self.name, "recipe": label, "tensor": operand.tensor, "product": operand.product}
                    yield place | self._totals[operand].figures()

    def _on_call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        x, replay = (*args, *kwargs.values())[0], torch._C._current_graph_task_id() != -1
        self.called = True
        products = [] if replay else ["forward"]
        if output.requires_grad and x.requires_grad:
            products.append("dgrad")
        if output.requires_grad and not isinstance(layer, Frozen) and layer.weight.requires_grad:
            products.append("wgrad")
        tallies = self._measure("input", x, products) | self._measure_weight(layer, products)
        self._count({operand: found for operand, found in tallies.items() if operand.product == "forward"})
        if not output.requires_grad:
            return output
        if output._is_view():  # A view loses its hooks when it is changed in place.
            output = output.clone()
        waiting = {operand: found for operand, found in tallies.items() if operand.product != "forward"}
        backward = [product for product in products if product != "forward"]
        self._hooks.enter_context(output.register_hook(functools.partial(self._on_gradient, backward, waiting)))
        return output

    def _on_gradient(self, products: list[str], waiting: dict[_Operand, Tally], grad: Tensor | None) -> None:
        self.got_gradient = True
        if grad is not None:
            self._count(waiting | self._measure("gradient", grad, products))

    def _measure_weight(self, layer: Any, products: list[str]) -> dict[_Operand, Tally]:
        if self.weight_note is None and layer.weight.is_meta:
            self.weight_note = "the weight alone, which is offloaded"
        if self.weight_note is None:
            new = [product for product in products if all(product != known.product for known in self._weights)]
            self._weights |= self._measure("weight", layer.weight, new, flipped=not isinstance(layer, nn.Linear))
        return {operand: found for operand, found in self._weights.items() if operand.product in products}

    def _measure(self, tensor: str, x: Tensor, products: list[str], flipped: bool = False) -> dict[_Operand, Tally]:
        """`flipped` says that `x` is stored transposed, as the weight of a `Conv1D` is."""
        what = f"the {tensor} of {self.name or 'the model'}"
        check_wide("numerics_report", what, x)
        if x.is_meta or hasattr(x, "device_mesh"):
            raise UnsupportedError(
                f"numerics_report: {what} is a meta tensor or a DTensor. Use a loaded model without tensor parallelism."
            )
        if x.numel() == 0:
            return {}
        with _unobserved():
            matrix = x.detach().reshape(matrix_shape(x.shape))
            return {
                operand: tally(matrix, operand.quantizer, operand.transposed != flipped)
                for operand in self._operands
                if operand.tensor == tensor and operand.product in products
            }

    def _count(self, tallies: dict[_Operand, Tally]) -> None:
        with _unobserved():
            for operand, found in tallies.items():
                again = operand in self._totals and operand.tensor != "weight"
                self._totals[operand] = self._totals[operand].merged(found) if again else found


def _unobserved() -> contextlib.AbstractContextManager[Any]:
    """A selective checkpoint records each op, and expects the same ones in its replay."""
    return _disable_current_modes()
