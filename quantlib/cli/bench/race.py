"""Timing, for a GPU that runs at its power limit.

A kernel timed right after a light one looks up to 8% faster. So all candidates run in one process, in shuffled
rounds, each after a warm-up of its own, and the median round counts.
"""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_WARM_UP_SECONDS, _TIMED_SECONDS = 0.03, 0.05

Call = Callable[[], object]


class Row(NamedTuple):
    """One measurement. `ratio` compares it with the first candidate of its case, in the way that `compared` says."""

    case: str
    candidate: str
    value: float | None
    unit: str
    ratio: float
    compared: str


def _seconds(call: Call, repeats: int) -> float:
    """Wall time for each call, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(candidates: Mapping[str, Call], rounds: int, agreed: Callable[[float], float] = float) -> dict[str, float]:
    """Median seconds for one call of each candidate. With several ranks, each time goes through `agreed`."""

    def timed(name: str, repeats: int) -> float:
        return agreed(_seconds(candidates[name], repeats))

    estimates = {}
    for name, call in candidates.items():
        call()
        estimates[name] = min(timed(name, 2), timed(name, 4))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(candidates), len(candidates)):
            estimate = timed(name, math.ceil(_WARM_UP_SECONDS / estimates[name]))
            samples[name].append(timed(name, math.ceil(_TIMED_SECONDS / min(estimate, estimates[name]))))
    return {name: statistics.median(times) for name, times in samples.items()}


def graphed(call: Call) -> Call:
    """`call` as a CUDA graph, whose replay takes the GPU's time without the host's."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return lambda keep_alive=call: graph.replay()  # type: ignore[misc]


def check(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """A wrong result must not get a time."""
    for got, want in zip(actual, expected, strict=True):
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error <= tolerance:
            raise RuntimeError(f"bench: {name} is off by {error:.1%}, past the {tolerance:.1%} that it may be.")


def speed_rows(case: str, seconds: Mapping[str, float]) -> list[Row]:
    baseline = next(iter(seconds.values()))
    return [Row(case, name, 1e3 * time, "ms", baseline / time, "speed") for name, time in seconds.items()]


def memory_rows(case: str, candidates: Mapping[str, Call], with_inputs: bool = False) -> list[Row]:
    """The peak that each call reaches, results included; above what was allocated before, unless `with_inputs`."""
    peaks = []
    for call in candidates.values():
        gc.collect()  # Garbage that was freed during the call would count against its peak.
        before = 0 if with_inputs else torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    return [
        Row(case, name, peak / 2**20, "MiB", peak / peaks[0], "memory")
        for name, peak in zip(candidates, peaks, strict=True)
    ]


def geometric_means(case: str, rows: Sequence[Row]) -> list[Row]:
    means = []
    for name in dict.fromkeys(row.candidate for row in rows):
        ratio = statistics.geometric_mean(row.ratio for row in rows if row.candidate == name)
        means.append(Row(case, name, None, "", ratio, rows[0].compared))
    return means
