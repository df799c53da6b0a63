"""Timing, for a GPU that runs at its power limit.

A kernel timed right after a light one looks up to 8% faster. So all candidates run in one process, in shuffled
rounds, each after a warm-up of its own, and the median round counts.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

_WARM_UP_SECONDS, _TIMED_SECONDS = 0.03, 0.05
_HOST_SAMPLES = 8

Thunk = Callable[[], Any]
Key = TypeVar("Key")


def _wall_seconds(call: Thunk, repeats: int) -> float:
    """Wall time for each call, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _shuffled_rounds(names: list[Key], rounds: int) -> list[Key]:
    shuffler = random.Random(0)
    return [name for _ in range(rounds) for name in shuffler.sample(names, len(names))]


def benchmark_interleaved(
    candidates: Mapping[Key, Thunk], rounds: int, reduce: Callable[[float], float] = float
) -> dict[Key, float]:
    """Median wall seconds for one call of each candidate. With several ranks, each time goes through `reduce`."""

    def timed(name: Key, repeats: int) -> float:
        return reduce(_wall_seconds(candidates[name], repeats))

    estimates = {}
    for name, call in candidates.items():
        call()
        first = timed(name, 2)
        estimates[name] = first if first > _TIMED_SECONDS else min(first, timed(name, 4))
    samples: dict[Key, list[float]] = {name: [] for name in candidates}
    for name in _shuffled_rounds(list(candidates), rounds):
        estimate = timed(name, math.ceil(_WARM_UP_SECONDS / estimates[name]))
        samples[name].append(timed(name, math.ceil(_TIMED_SECONDS / min(estimate, estimates[name]))))
    return {name: statistics.median(times) for name, times in samples.items()}


def benchmark_host(candidates: Mapping[Key, Thunk], rounds: int) -> dict[Key, float]:
    """Median seconds that the host takes to enqueue one call of each candidate, starting from an idle GPU."""
    samples: dict[Key, list[float]] = {name: [] for name in candidates}
    for name in _shuffled_rounds(list(candidates), rounds):
        candidates[name]()
        for _ in range(_HOST_SAMPLES):
            torch.cuda.synchronize()
            start = time.perf_counter()
            candidates[name]()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def covered_length(spans: list[tuple[int, int]]) -> int:
    """The length of their union. A kernel that starts early overlaps the one that it waits for."""
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def busy_seconds(call: Thunk) -> float:
    """How long one call keeps any kernel or copy running, by the profiler. It needs no memory for a CUDA graph."""
    with torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True) as profile:
        call()
    events: Any = profile.kineto_results.events()  # type: ignore[union-attr]
    return covered_length([(e.start_ns(), e.end_ns()) for e in events if e.device_type().name == "CUDA"]) / 1e9


def repeat_call(call: Thunk, times: int) -> Thunk:
    def run() -> None:
        for _ in range(times):
            call()

    return run


def capture_graph(call: Thunk) -> Thunk:
    """`call` as a CUDA graph, whose replay takes the GPU's time without the host's."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return lambda keep_alive=call: graph.replay()  # type: ignore[misc]
