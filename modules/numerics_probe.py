"""Measures one projection's operands as they pass."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from quantlib.errors import UnsupportedError
from quantlib.formats import check_wide
from quantlib.modules.grouped_products import Products
from quantlib.modules.numerics_statistics import Row, Tally, tally
from quantlib.modules.parallel.gathered import is_dtensor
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


def _operands_of(recipe: Recipe | Products) -> list[_Operand]:
    return [
        _Operand(product, tensor, transposed, quantizer)
        for product, tensors in _OPERANDS.items()
        for (tensor, transposed), quantizer in zip(tensors, getattr(recipe, product) or (), strict=False)
    ]


# An operand and the number of a group. A dense layer is one group.
_Tallies = dict[tuple[_Operand, int], Tally]


class Probe:
    """Measures the calls that it is shown under each of `recipes`, until `hooks` closes.

    A checkpoint calls a layer again in backward, and either call may be the one that gets a gradient. So the forward's
    operands count in the first call, and those of the other two products count when a gradient arrives.
    """

    def __init__(self, name: str, recipes: Mapping[str, Recipe | Products], hooks: contextlib.ExitStack) -> None:
        self.name, self.called, self.got_gradient = name, False, False
        self.weight_note: str | None = None
        self._recipes, self._hooks = recipes, hooks
        self._operands = dict.fromkeys(operand for recipe in recipes.values() for operand in _operands_of(recipe))
        self._weights: _Tallies = {}
        self._counted_weights: set[tuple[_Operand, int]] = set()
        self._totals: dict[_Operand, Tally] = {}

    def rows(self) -> Iterator[Row]:
        for label, recipe in self._recipes.items():
            for operand in _operands_of(recipe):
                if operand in self._totals:
                    place = {"layer": self.name, "recipe": label, "tensor": operand.tensor, "product": operand.product}
                    yield place | self._totals[operand].figures()

    def check(self, tensor: str, x: Tensor) -> None:
        what = f"the {tensor} of {self.name or 'the model'}"
        check_wide("numerics_report", what, x)
        if x.is_meta or is_dtensor(x):
            raise UnsupportedError(
                f"numerics_report: {what} is a meta tensor or a DTensor. Use a loaded model without tensor parallelism."
            )

    def observe(self, x: Tensor, weight: Tensor | None, output: Tensor, ends: list[int] | None = None) -> Tensor:
        """One call. The caller must go on with the result in place of `output`.

        `weight` is (out, in), or None if it is frozen. A grouped call has the row at which each group `ends`, and a
        matrix for each group.
        """
        self.called = True
        products = ["forward"] if torch._C._current_graph_task_id() == -1 else []
        if output.requires_grad and x.requires_grad:
            products.append("dgrad")
        if output.requires_grad and weight is not None and weight.requires_grad:
            products.append("wgrad")
        tallies = self._measure_rows("input", x, products, ends) | self._measure_weight(weight, products, ends)
        self._count({key: found for key, found in tallies.items() if key[0].product == "forward"})
        if not output.requires_grad:
            return output
        if output._is_view():  # A view loses its hooks when it is changed in place.
            output = output.clone()
        waiting = {key: found for key, found in tallies.items() if key[0].product != "forward"}
        backward = [product for product in products if product != "forward"]
        self._hooks.enter_context(output.register_hook(functools.partial(self._on_gradient, backward, ends, waiting)))
        return output

    def _on_gradient(self, products: list[str], ends: list[int] | None, waiting: _Tallies, grad: Tensor | None) -> None:
        self.got_gradient = True
        if grad is not None:
            self._count(waiting | self._measure_rows("gradient", grad, products, ends))

    def _wanted(self, tensor: str, products: list[str]) -> list[_Operand]:
        return [operand for operand in self._operands if operand.tensor == tensor and operand.product in products]

    def _measure_rows(self, tensor: str, x: Tensor, products: list[str], ends: list[int] | None) -> _Tallies:
        self.check(tensor, x)
        if x.numel() == 0:
            return {}
        with unobserved():
            matrix = x.detach().reshape(matrix_shape(x.shape))
            return {
                (operand, group): tally(matrix[rows], operand.quantizer, operand.transposed)
                for operand in self._wanted(tensor, products)
                for group, rows in _filled_groups(ends).items()
            }

    def _measure_weight(self, weight: Tensor | None, products: list[str], ends: list[int] | None) -> _Tallies:
        if weight is None or weight.is_meta:
            self.weight_note = f"the weight alone, which is {'frozen in FP8' if weight is None else 'offloaded'}"
            return {}
        self.check("weight", weight)
        if weight.numel() == 0:
            return {}
        keys = list(itertools.product(self._wanted("weight", products), _filled_groups(ends)))
        with unobserved():
            stack = weight.detach()[None] if ends is None else weight.detach()
            for operand, group in keys:
                if (operand, group) not in self._weights:
                    self._weights[operand, group] = tally(stack[group], operand.quantizer, operand.transposed)
        return {key: self._weights[key] for key in keys}

    def _count(self, tallies: _Tallies) -> None:
        with unobserved():
            for (operand, group), found in tallies.items():
                if (operand, group) in self._counted_weights:
                    continue
                if operand.tensor == "weight":
                    self._counted_weights.add((operand, group))
                self._totals[operand] = self._totals[operand].merged(found) if operand in self._totals else found


def _filled_groups(ends: list[int] | None) -> dict[int, slice]:
    if ends is None:
        return {0: slice(None)}
    return {
        group: slice(start, end) for group, (start, end) in enumerate(itertools.pairwise([0, *ends])) if start < end
    }


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """A selective checkpoint records each op, and expects the same ones in its replay."""
    return _disable_current_modes()
