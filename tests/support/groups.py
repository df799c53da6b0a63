"""Groups of awkward lengths, and fresh buffers that show what a kernel leaves unwritten."""

import contextlib
import itertools
from unittest import mock

import torch

from quantlib.matmul.backends.outputs import grouped_output
from quantlib.matmul.grouped import op as grouped_op
from tests.support.data import TILES

# Empty at both ends and in the middle, tiny, one past a block and a tile, and starting at every remainder of 4.
LENGTHS = (0, 1, 129, 0, 257, 3, 0)


def offsets_of(lengths, device="cpu", dtype=torch.int32):
    return torch.tensor(lengths, device=device).cumsum(0).to(dtype)


def spans(lengths):
    return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def quantized_first(a, weights, metadata):
    """What `quantizing_gemm` must equal."""
    n = weights.shape[1]
    b = grouped_op.GroupedOperand(TILES.quantize(weights.flatten(0, 1)), n, n)
    return grouped_op.m_grouped_gemm(a, b, metadata, weights.dtype, backend="hopper")


@contextlib.contextmanager
def poisoned_results():
    def poisoned(*arguments):
        return grouped_output(*arguments).fill_(torch.nan)

    with mock.patch.object(grouped_op, "grouped_output", poisoned):
        yield
