"""The cells of the support matrix. docs/generate/support.py imports this too, where pytest is not installed."""

import itertools
from collections.abc import Iterator

import torch

from quantlib.formats import BLOCKS, FP8_DTYPES, HIGH_PRECISION_DTYPES
from quantlib.matmul.problem import Problem

EPILOGUES = (None, "Bias", "Gelu", "DGelu", "BiasGrad", "Accumulate")


def cells(m: int, n: int, k: int) -> Iterator[Problem]:
    """Every combination that a backend may take or refuse, at one size."""
    for blocks, dtypes, out_dtype, epilogue in itertools.product(
        itertools.product(BLOCKS, repeat=2), itertools.product(FP8_DTYPES, repeat=2), HIGH_PRECISION_DTYPES, EPILOGUES
    ):
        other = torch.bfloat16 if out_dtype == torch.float32 else torch.float32
        biases = {"Bias": (out_dtype, other), "Gelu": (out_dtype,)}.get(epilogue or "", (None,))
        for bias_dtype in biases:
            yield Problem(m, n, k, (blocks[0], blocks[1]), (dtypes[0], dtypes[1]), out_dtype, epilogue, bias_dtype)
