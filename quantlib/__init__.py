"""Blockwise FP8 training for PyTorch. These names are the whole public interface."""

from quantlib.errors import UnsupportedError
from quantlib.matmul.api import explain_gemm, gemm
from quantlib.matmul.epilogues import Accumulate, Bias, BiasGrad, DGelu, Gelu
from quantlib.modules.convert import convert, revert
from quantlib.modules.cross_entropy import cross_entropy
from quantlib.modules.head import LinearCrossEntropy, linear_cross_entropy
from quantlib.modules.linear import Linear, linear
from quantlib.modules.mlp import GatedMLP
from quantlib.modules.triangle import TriangleMultiplicativeUpdate, triangle_multiplicative_update
from quantlib.quantize.quantizer import BlockQuantizer, Quantizer, SubchannelQuantizer
from quantlib.recipes.context import bind_recipe, fp8_recipe
from quantlib.recipes.presets import BlockScaling
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import QuantizedTensor

__all__ = [
    "Accumulate",
    "Bias",
    "BiasGrad",
    "BlockQuantizer",
    "BlockScaling",
    "DGelu",
    "GatedMLP",
    "Gelu",
    "Linear",
    "LinearCrossEntropy",
    "QuantizedTensor",
    "Quantizer",
    "Recipe",
    "SubchannelQuantizer",
    "TriangleMultiplicativeUpdate",
    "UnsupportedError",
    "bind_recipe",
    "convert",
    "cross_entropy",
    "explain_gemm",
    "fp8_recipe",
    "gemm",
    "linear",
    "linear_cross_entropy",
    "revert",
    "triangle_multiplicative_update",
]
