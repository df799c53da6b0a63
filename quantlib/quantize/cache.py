"""Weights that stay quantized while a scope is open.

They are found by address, since that is all that a compiled graph's op knows of them. A compiler may reuse the memory
of an op's result, so a graph never sees what is kept here: it hands the GEMM's op a `Deferred` weight instead.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.quantize.op import quantize_buffers
from quantlib.quantize.quantizer import Quantizer

_C: Any = torch._C


class Deferred(NamedTuple):
    """A GEMM's second operand, which its op quantizes or finds here."""

    matrix: Tensor
    quantizer: Quantizer

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape


def _stream(weight: Tensor) -> int | None:
    """None during the capture of a CUDA graph, whose replays must quantize for themselves."""
    if not weight.is_cuda:
        return 0
    return None if _C._cuda_isCurrentStreamCapturing() else _C._cuda_getCurrentRawStream(weight.get_device())


class _Entry:
    def __init__(self, weight: Tensor) -> None:
        # The alias holds the memory, so that no other tensor can come to have this address.
        self.weight, self.alias, self.stream = weight, weight.detach(), _stream(weight)
        self.buffers: dict[Hashable, list[Tensor]] = {}
        self.version = self._version()
        self.gradient: tuple[weakref.ref[Tensor], int] | None = None

    def _version(self) -> int:
        return 0 if self.weight.is_inference() else self.weight._version

    def note_gradient(self) -> None:
        grad = self.weight.grad
        self.gradient = None if grad is None else (weakref.ref(grad), grad._version)

    def _gradient_was_used(self) -> bool:
        """A step written by hand may change `.data`, which no version counts, but it also clears the gradient."""
        if self.gradient is None:
            return False
        grad = self.weight.grad
        return grad is None or grad is not self.gradient[0]() or grad._version != self.gradient[1]

    def current_buffers(self) -> dict[Hashable, list[Tensor]]:
        if self.version != self._version() or self._gradient_was_used():
            self.buffers, self.version, self.gradient = {}, self._version(), None
        return self.buffers


class Cache:
    """For the whole process, since backward and streamed generation run on other threads."""

    def __init__(self) -> None:
        self.entries: dict[int, _Entry] = {}
        self.used = False

    def track(self, weights: Iterable[Tensor]) -> None:
        """Forget what is kept, and from now on keep these."""
        self.entries = {weight.data_ptr(): _Entry(weight) for weight in weights}

    def note_gradient(self, weight: Tensor) -> None:
        if entry := self.entries.get(weight.data_ptr()):
            entry.note_gradient()


class _Scopes:
    def __init__(self) -> None:
        self.caches: list[Cache] = []
        self.any_open = False  # All that a compiled graph depends on.

    def open(self, cache: Cache) -> None:
        self.caches, self.any_open = [*self.caches, cache], True

    def close(self, cache: Cache) -> None:
        self.caches = [other for other in self.caches if other is not cache]
        self.any_open = bool(self.caches)


scopes = _Scopes()


def _kept_for(weight: Tensor) -> dict[Hashable, list[Tensor]] | None:
    address, kept = weight.data_ptr(), None
    for cache in scopes.caches:
        entry = cache.entries.get(address)
        # Another stream would have to wait for what this one made.
        if (
            entry
            and entry.weight.data_ptr() == address
            and entry.stream is not None
            and entry.stream == _stream(weight)
        ):
            cache.used, kept = True, entry.current_buffers() if kept is None else kept
    return kept


def weight_buffers(weight: Tensor, plain: str | None, transposed: str | None) -> list[Tensor]:
    """`quantize_buffers`, which for a weight that a scope tracks runs once. The caller must not write to them."""
    kept = _kept_for(weight)
    if kept is None:
        return quantize_buffers(weight, plain, transposed)
    shape, strides = weight.shape, weight.stride()
    keys = (plain, shape, strides, weight.dtype), (transposed, shape[::-1], strides[::-1], weight.dtype)
    missing = [None if key in kept else key[0] for key in keys]
    if any(missing):
        with torch.inference_mode(False):  # Training could not save what inference had made.
            buffers = quantize_buffers(weight, *missing)
        for key, name, pair in zip(keys, missing, (buffers[:2], buffers[-2:]), strict=True):
            if name:
                kept[key] = pair
    return [buffer for key in keys if key[0] for buffer in kept[key]]
