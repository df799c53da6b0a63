"""Counts of the work that fusing saves, and the comparison with unfused layers."""

import contextlib
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.data import relative_error


class Ops(TorchDispatchMode):
    """`counts` has how often each of quantlib's ops ran; a GEMM with an epilogue that writes is `gemm_fused`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "quantlib":
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def saved_tensors():
    """Yields a dict that gets each distinct tensor that is saved for backward."""
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t):
        yield saved


def assert_all_close(actual, expected, tolerance=0.01):
    """Two lists of tensors or Nones differ by roundings in 16 bits, and not by one in FP8, which costs 3%."""
    for got, want in zip(actual, expected, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            assert (got.double() - want.double()).norm() <= tolerance * want.double().norm()


def assert_as_accurate(fused, unfused, exact):
    """Each result is as near to the original's as FP8 puts the unfused one. Any wrong term would be far off."""
    assert [result is None for result in fused] == [result is None for result in exact]
    for got, near, wanted in zip(fused, unfused, exact, strict=True):
        if wanted is not None and wanted.norm() > 1e-7:
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            assert relative_error(got, wanted) <= 1.5 * relative_error(near, wanted) + 0.01
