"""Weights that stay quantized while a scope is open.

The host cannot see every write to a weight: a collective, a flat buffer or a CUDA graph's replay leaves no trace there.
So each use reads the weight once on the device, and quantizes only the tiles whose hashes have changed.

Weights are found by address, since that is all that a compiled graph's op knows of them. A compiler may reuse the
memory of an op's result, so a graph never sees what is kept here: it hands the GEMM's op a `LazyQuantizedWeight`.
"""

import threading
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from quantlib._compat.cuda import current_stream
from quantlib.formats import BLOCKWISE, format_named
from quantlib.launch import allocate
from quantlib.quantize.op import check_target, layout_of, quantize_buffers
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.source import Source
from quantlib.target import Target, target_of


class LazyQuantizedWeight(NamedTuple):
    """A GEMM's second operand, which its op quantizes or finds here."""

    matrix: Tensor
    quantizer: Quantizer

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape


def _stream(weight: Tensor) -> int | None:
    """The weight's current stream. None during the capture of a CUDA graph, whose replays outlive the scope."""
    if not weight.is_cuda:
        return 0
    return None if torch.cuda.is_current_stream_capturing() else current_stream(weight.get_device())


class _Entry:
    """A row-major matrix in the orientations that have a format, and a hash of each tile that they were made from."""

    def __init__(self, matrix: Tensor, formats: tuple[str | None, str | None], target: Target) -> None:
        check_target(target)
        from quantlib.quantize.blockwise_kernel import refreshers  # Triton may be absent.

        self.formats = formats
        source = Source.of(matrix.shape, matrix.stride(), tuple(format_named(s) if s else None for s in formats))
        with torch.inference_mode(False):
            self.buffers = allocate(layout_of(matrix.shape, *formats), matrix.device)
            self._hashes = [torch.zeros(source.tiles, dtype=torch.int64, device=matrix.device) for _ in range(2)]
        (self._hash, self._quantize), self._outputs = refreshers(source, target), source.outputs(self.buffers)

    def refresh(self, matrix: Tensor) -> None:
        self._hash(matrix, self._hashes[0])
        self._quantize(matrix, *self._hashes, *self._outputs)


class Cache:
    """One scope's weights, for the whole process, since backward and streamed generation run on other threads."""

    def __init__(self) -> None:
        self.streams: dict[int, int | None] = {}
        self.entries: dict[Hashable, _Entry] = {}
        self.used = False

    def track(self, weights: Iterable[Tensor]) -> None:
        """Forget what is kept, and from now on keep these. Another stream would have to wait for the current one."""
        self.streams, self.entries = {weight.data_ptr(): _stream(weight) for weight in weights}, {}


class _Scopes:
    def __init__(self) -> None:
        self.caches: list[Cache] = []
        self.any_open = False  # All that a compiled graph depends on.
        self._lock = threading.Lock()

    def open(self, cache: Cache) -> None:
        with self._lock:
            self.caches, self.any_open = [*self.caches, cache], True

    def close(self, cache: Cache) -> None:
        with self._lock:
            self.caches = [other for other in self.caches if other is not cache]
            self.any_open = bool(self.caches)


scopes = _Scopes()


def _entries_for(weight: Tensor) -> dict[Hashable, _Entry] | None:
    address, stream = weight.data_ptr(), _stream(weight)
    caches = [cache for cache in scopes.caches if stream is not None and cache.streams.get(address) == stream]
    for cache in caches:
        cache.used = True
    return caches[0].entries if caches else None


def weight_buffers(weight: Tensor, format_name: str) -> list[Tensor]:
    """The data and scale buffers of `weight`, which the caller must not write to."""
    target = target_of(weight.device)
    entries = _entries_for(weight) if format_named(format_name).block in BLOCKWISE else None
    if entries is None or target.vendor == "cpu":  # Quantizing each time is the cache's reference.
        return quantize_buffers(weight, format_name, None)
    flipped = weight.stride(0) < weight.stride(1)
    matrix = weight.t() if flipped else weight
    key = weight.data_ptr(), matrix.shape, matrix.stride(), weight.dtype, format_name
    entry = entries.get(key)
    if entry is None or entry.formats[flipped] is None:
        formats = (format_name, format_name) if entry else (None, format_name) if flipped else (format_name, None)
        entry = entries[key] = _Entry(matrix, formats, target)
    entry.refresh(matrix)
    return entry.buffers[-2:] if flipped else entry.buffers[:2]
