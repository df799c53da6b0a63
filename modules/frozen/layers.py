"""Dense layers that hold only an FP8 weight."""

from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.distributed import is_dtensor
from quantlib._compat.dynamo import is_exporting
from quantlib._compat.peft import FROZEN_GROUPED_FIX, LINEAR_FIX
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.weights import Weight
from quantlib.modules.frozen.base import FrozenWeights, frozen_recipe, scale_property
from quantlib.modules.frozen.tensor import refuse_tensor_parallelism
from quantlib.modules.grouped_linear import WITHOUT_GROUPS, GroupedLinear, grouped_linear
from quantlib.modules.linear import Linear, dense_linear
from quantlib.modules.patching.hooks import only_calls_forward
from quantlib.recipes.context import DEFAULT_RECIPE
from quantlib.recipes.presets import BlockScaling
from quantlib.recipes.recipe import Recipe

# A model that was not trained in FP8 depends on its largest values, which an fp32 scale keeps exact.
POST_TRAINING_RECIPE = BlockScaling(pow2=False)


class Frozen(FrozenWeights):
    """A linear layer whose weight is FP8."""

    bias: Any
    weight: Any
    weight_scale_inv = scale_property("weight")
    _subject, _parameter_adapter_fix = "linear", LINEAR_FIX

    def forward(self, input: Tensor) -> Tensor:
        try:
            recipe, weight = self.current_recipe(), Weight(*self.fp8_buffers("weight"), self.bias)
            if is_dtensor(input):
                refuse_tensor_parallelism()
            return dense_linear(recipe, input, weight, self)
        except Exception as error:
            name_layer(error, self)
            raise


class FrozenLinear(Frozen, Linear):  # type: ignore[override]
    def fusable_weight(self, x: Tensor) -> tuple[Recipe | None, Weight] | None:
        if type(self) is not FrozenLinear or not only_calls_forward(self):
            return None
        buffers = None
        if torch.compiler.is_dynamo_compiling() and not is_exporting():
            from quantlib._compat.dynamo_tracing import traced_weight_parts

            buffers = traced_weight_parts(self, ("fp8_data", "scale"))
        if buffers is None and is_dtensor(self._parameters["weight"]):
            return None
        # `current_recipe` would have Dynamo guard every base class of every layer.
        recipe, (fp8_data, scale) = frozen_recipe(self, "linear"), buffers or self.fp8_buffers("weight")
        return recipe, Weight(fp8_data, scale, self.bias)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, fp8={self.recipe or DEFAULT_RECIPE}"


class FrozenGroupedWeights(FrozenWeights):
    """A frozen layer of grouped weights, in which each matrix has its own blocks."""

    _parameter_adapter_fix = FROZEN_GROUPED_FIX


class FrozenGroupedLinear(FrozenGroupedWeights, GroupedLinear):  # type: ignore[misc]
    _subject = "GroupedLinear"
    weight_scale_inv = scale_property("weight")

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        try:
            weight = Weight(*self.fp8_buffers("weight"), self.bias)
            return grouped_linear(self.current_recipe(), input, weight, offsets)
        except Exception as error:
            name_layer(error, self, WITHOUT_GROUPS)
            raise
