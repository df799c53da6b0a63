"""What a fused head gives the model's forward in the place of its logits."""

import math
from typing import Any

import torch
from torch import Tensor

from quantlib.errors import UnsupportedError


class LazyLogits:
    """Logits that have not been computed: the head's input, and the steps since.

    They can be scaled, capped and given to the loss, and nothing else, so no part of an unknown head can be dropped.
    """

    def __init__(self, hidden: Tensor, steps: tuple[tuple[str, Any], ...] = ()) -> None:
        self.hidden, self.steps = hidden, steps

    def _then(self, step: str, number: Any) -> "LazyLogits":
        if not isinstance(number, (int, float)) or not number > 0:
            shown = number if isinstance(number, (int, float)) else f"a {type(number).__name__}"
            raise UnsupportedError(f"it computes `logits {step} {shown}`, and only a positive number can scale them")
        return LazyLogits(self.hidden, (*self.steps, (step, number)))

    def __truediv__(self, divisor: Any) -> "LazyLogits":
        return self._then("/", divisor)

    def __mul__(self, factor: Any) -> "LazyLogits":
        return self._then("*", factor)

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "LazyLogits":
        if function is not torch.tanh:
            raise UnsupportedError(f"its logits go through {function.__name__}")
        if ("tanh", 1) in args[0].steps:
            raise UnsupportedError("its logits go through tanh twice")
        return args[0]._then("tanh", 1)

    def scale_and_softcap(self) -> tuple[float, float | None]:
        """The steps as `softcap * tanh(scale * logits / softcap)`, or as `scale * logits`."""
        names = [name for name, _ in self.steps]
        return _factor(self.steps), _factor(self.steps[names.index("tanh") :]) if "tanh" in names else None

    def contiguous(self) -> "LazyLogits":
        return self

    float = contiguous  # The head's sums are float32 already.


def _factor(steps: tuple[tuple[str, Any], ...]) -> float:
    # With one division, a softcap's own two steps cancel exactly.
    return math.prod([x for name, x in steps if name == "*"]) / math.prod([x for name, x in steps if name == "/"])
