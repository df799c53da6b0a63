"""Blockwise FP8 training for PyTorch. These names are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from quantlib.checkpoint.file import load_file, save_file
from quantlib.checkpoint.loading import load_fp8
from quantlib.checkpoint.saving import save_fp8
from quantlib.errors import UnsupportedError
from quantlib.matmul.api import explain_gemm, gemm
from quantlib.matmul.epilogues import Accumulate, Bias, BiasGrad, DGelu, Gelu
from quantlib.matmul.grouped_api import grouped_gemm
from quantlib.modules.convert import convert, revert
from quantlib.modules.cross_entropy import cross_entropy
from quantlib.modules.freezing import freeze
from quantlib.modules.grouped import GroupedLinear
from quantlib.modules.head import LinearCrossEntropy, linear_cross_entropy
from quantlib.modules.linear import Linear, linear
from quantlib.modules.mlp import GatedMLP
from quantlib.modules.numerics import numerics_report
from quantlib.modules.once import quantize_once
from quantlib.modules.triangle import TriangleMultiplicativeUpdate, triangle_multiplicative_update
from quantlib.quantize.grouped_tensor import quantize_groups
from quantlib.quantize.quantizer import BlockQuantizer, Quantizer, RowQuantizer, SubchannelQuantizer, TensorQuantizer
from quantlib.recipes.context import bind_recipe, fp8_recipe
from quantlib.recipes.presets import BlockScaling, RowScaling, TensorScaling
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import QuantizedTensor

if TYPE_CHECKING:
    from quantlib.modules.parallel.experts import ExpertParallel
    from quantlib.modules.parallel.styles import AllGatherGemm, GemmReduceScatter
    from quantlib.modules.parallel.vocabulary import VocabParallel

# These need torch.distributed, which some builds of PyTorch lack.
_STYLES = {
    "AllGatherGemm": "styles",
    "ExpertParallel": "experts",
    "GemmReduceScatter": "styles",
    "VocabParallel": "vocabulary",
}


def __getattr__(name: str) -> Any:
    if name not in _STYLES:
        raise AttributeError(f"module 'quantlib' has no attribute {name!r}")
    return getattr(importlib.import_module(f"quantlib.modules.parallel.{_STYLES[name]}"), name)


__all__ = [
    "Accumulate",
    "AllGatherGemm",
    "Bias",
    "BiasGrad",
    "BlockQuantizer",
    "BlockScaling",
    "DGelu",
    "ExpertParallel",
    "GatedMLP",
    "Gelu",
    "GemmReduceScatter",
    "GroupedLinear",
    "Linear",
    "LinearCrossEntropy",
    "QuantizedTensor",
    "Quantizer",
    "Recipe",
    "RowQuantizer",
    "RowScaling",
    "SubchannelQuantizer",
    "TensorQuantizer",
    "TensorScaling",
    "TriangleMultiplicativeUpdate",
    "UnsupportedError",
    "VocabParallel",
    "bind_recipe",
    "convert",
    "cross_entropy",
    "explain_gemm",
    "fp8_recipe",
    "freeze",
    "gemm",
    "grouped_gemm",
    "linear",
    "linear_cross_entropy",
    "load_file",
    "load_fp8",
    "numerics_report",
    "quantize_groups",
    "quantize_once",
    "revert",
    "save_file",
    "save_fp8",
    "triangle_multiplicative_update",
]
