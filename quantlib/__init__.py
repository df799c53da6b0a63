"""Blockwise FP8 training for PyTorch. These names are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from quantlib._pickles import register_moved_names
from quantlib.checkpoint.load import load_fp8
from quantlib.checkpoint.save import save_fp8
from quantlib.checkpoint.tensor_file import load_file, save_file
from quantlib.errors import UnsupportedError
from quantlib.matmul.api import explain_gemm, gemm
from quantlib.matmul.epilogues import Accumulate, Bias, BiasGrad, DGelu, Gelu
from quantlib.matmul.grouped.api import grouped_gemm
from quantlib.modules.block import RMSNormLinear, RMSNormMLP
from quantlib.modules.conversion.api import convert, revert
from quantlib.modules.conversion.freeze import freeze
from quantlib.modules.conversion.trainer import convert_trainer
from quantlib.modules.core.weight_cache import quantize_once
from quantlib.modules.cross_entropy import cross_entropy
from quantlib.modules.gated_mlp import GatedMLP
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.linear import Linear, linear
from quantlib.modules.linear_cross_entropy import LinearCrossEntropy, linear_cross_entropy
from quantlib.modules.numerics.api import numerics_report
from quantlib.modules.token_log_probs import token_log_probs
from quantlib.modules.triangle import TriangleMultiplicativeUpdate, triangle_multiplicative_update
from quantlib.quantize.grouped.op import quantize_groups
from quantlib.quantize.quantizer import (
    BlockQuantizer,
    MXQuantizer,
    Quantizer,
    RowQuantizer,
    SharedScaleQuantizer,
    SubchannelQuantizer,
    TensorQuantizer,
)
from quantlib.recipes.context import bind_recipe, fp8_recipe
from quantlib.recipes.presets import BlockScaling, MXScaling, RowScaling, TensorScaling
from quantlib.recipes.recipe import Recipe
from quantlib.tensor import QuantizedTensor

if TYPE_CHECKING:
    from quantlib.modules.parallel.expert_parallel import ExpertParallel
    from quantlib.modules.parallel.tensor_parallel import AllGatherGemm, GemmReduceScatter
    from quantlib.modules.parallel.vocab_parallel import VocabParallel

__version__ = "0.1.0"

# These need torch.distributed, which some builds of PyTorch lack.
_STYLES = {
    "AllGatherGemm": "tensor_parallel",
    "ExpertParallel": "expert_parallel",
    "GemmReduceScatter": "tensor_parallel",
    "VocabParallel": "vocab_parallel",
}

register_moved_names()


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
    "MXQuantizer",
    "MXScaling",
    "QuantizedTensor",
    "Quantizer",
    "RMSNormLinear",
    "RMSNormMLP",
    "Recipe",
    "RowQuantizer",
    "RowScaling",
    "SharedScaleQuantizer",
    "SubchannelQuantizer",
    "TensorQuantizer",
    "TensorScaling",
    "TriangleMultiplicativeUpdate",
    "UnsupportedError",
    "VocabParallel",
    "bind_recipe",
    "convert",
    "convert_trainer",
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
    "token_log_probs",
    "triangle_multiplicative_update",
]
