"""What a suite declares, and the driver that checks and measures it."""

import contextlib
import functools
import gc
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.cli.bench.baselines import may_fail
from quantlib.cli.harness.timing import Thunk, benchmark_host, benchmark_interleaved, busy_seconds, capture_graph
from quantlib.errors import UnsupportedError

_PER_SECOND = {"ms": 1e3, "us": 1e6}


class Measurement(NamedTuple):
    """One row. `ratio` compares it with the first candidate of its case, in the way that `compared` says."""

    case: str
    candidate: str
    value: float | None
    unit: str
    ratio: float
    compared: str


def compare(case: str, values: Mapping[str, float], unit: str, compared: str) -> list[Measurement]:
    """A row for each value, with its ratio to the first. A speed is the inverse of a time."""
    first, inverse = next(iter(values.values())), compared == "speed" and unit in _PER_SECOND
    return [
        Measurement(case, name, value, unit, first / value if inverse else value / first, compared)
        for name, value in values.items()
    ]


class Timing(NamedTuple):
    """The time of each candidate.

    Args:
        suffix: Follows the case's name in these rows.
        clock: "wall"; "gpu", which replays a CUDA graph; "busy", which counts while a kernel runs; or "host",
            which times the enqueueing alone.
        per: How many times a call does the work whose time is reported.
        work: What each candidate does in a call, to report a rate in `unit` and not a time.
        only: The candidates to time, if not all.
        calculated: Times in `unit` that are not measured, to list after the others.
        reduce: Makes the ranks agree on a wall time.
    """

    suffix: str = ""
    clock: str = "wall"
    unit: str = "ms"
    compared: str = "speed"
    per: int = 1
    work: Mapping[str, float] | None = None
    only: Collection[str] | None = None
    calculated: Mapping[str, float] = {}
    reduce: Callable[[float], float] = float

    def measure(self, calls: Mapping[str, Thunk], rounds: int) -> dict[str, float]:
        calls = {name: call for name, call in calls.items() if self.only is None or name in self.only}
        if self.clock == "gpu":
            torch.cuda.empty_cache()
            calls = {name: capture_graph(call) for name, call in calls.items()}
        if self.clock == "busy":
            seconds = {name: busy_seconds(call) for name, call in calls.items()}
        elif self.clock == "host":
            seconds = benchmark_host(calls, rounds)
        else:
            seconds = benchmark_interleaved(calls, rounds, self.reduce)
        if self.work is not None:
            return {name: self.work[name] / time for name, time in seconds.items()}
        return {**{name: _PER_SECOND[self.unit] * time / self.per for name, time in seconds.items()}, **self.calculated}


class PeakMemory(NamedTuple):
    """The peak that each call reaches, results included; above what was allocated before, unless `with_inputs`."""

    with_inputs: bool = False
    suffix: str = ", peak"
    unit: str = "MiB"
    compared: str = "memory"

    def measure(self, calls: Mapping[str, Thunk], rounds: int) -> dict[str, float]:
        peaks = {}
        for name, call in calls.items():
            gc.collect()  # Garbage that was freed during the call would count against its peak.
            before = 0 if self.with_inputs else torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            call()
            peaks[name] = (torch.cuda.max_memory_allocated() - before) / 2**20
        return peaks


MEMORY_AND_SPEED = PeakMemory(), Timing()


def check_close(name: str, actual: Tensor | Sequence[Tensor], expected: Any, tolerance: float) -> None:
    """Raise unless each result is within `tolerance` of its reference, relative to the reference's norm."""
    for got, want in [(actual, expected)] if isinstance(actual, Tensor) else zip(actual, expected, strict=True):
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error <= tolerance:
            raise RuntimeError(f"bench: {name} is off by {error:.1%}, past the {tolerance:.1%} that it may be.")


class Candidate(NamedTuple):
    """A call to measure, with what its check does differently from its case's.

    Args:
        probe: The call to check, where the results of `call` will not do.
        optional: If its check fails, it is left out and the other candidates go on.
        refusable: The same, but only if quantlib refuses it on this GPU, which it may first do on running it.
    """

    call: Thunk
    tolerance: float | None = None
    reference: Thunk | None = None
    probe: Thunk | None = None
    optional: bool = False
    refusable: bool = False


class Case(NamedTuple):
    """Candidates that do the same work. The first is the baseline of the ratios.

    Args:
        tolerance: For the check of each candidate. With none here or of its own, a candidate is not checked.
        reference: Returns the expected results. By default the first candidate does.
    """

    name: str
    candidates: Mapping[str, Candidate | Thunk]
    tolerance: float | None = None
    metrics: Sequence[Timing | PeakMemory] = (Timing(),)
    reference: Thunk | None = None
    check: Callable[[str, Any, Any, float], None] = check_close


# A summary calculates rows from all those since the last summary.
Summary = Callable[[list[Measurement]], Iterable[Measurement]]
# A suite sets its cases up one at a time, so each is measured inside any `with` block that yields it.
Suite = Iterator[Case | Measurement | Summary]


def _checked_calls(case: Case) -> dict[str, Thunk]:
    """The calls of the candidates that pass. A wrong result must not get a time."""
    candidates = {name: c if isinstance(c, Candidate) else Candidate(c) for name, c in case.candidates.items()}
    reference, calls = functools.cache(case.reference or next(iter(candidates.values())).call), {}
    for name, candidate in candidates.items():
        excused = Exception if candidate.optional else UnsupportedError if candidate.refusable else None
        with may_fail(name, excused) if excused else contextlib.nullcontext():
            if (tolerance := candidate.tolerance or case.tolerance) is not None:
                expected = (candidate.reference or reference)()
                case.check(f"{name} ({case.name})", (candidate.probe or candidate.call)(), expected, tolerance)
            calls[name] = candidate.call
    return calls


def _measure(case: Case, rounds: int) -> Iterator[Measurement]:
    calls = _checked_calls(case)
    for metric in case.metrics:
        yield from compare(case.name + metric.suffix, metric.measure(calls, rounds), metric.unit, metric.compared)


def run_suite(suite: Suite, rounds: int) -> Iterator[Measurement]:
    unsummarized: list[Measurement] = []
    for item in suite:
        if callable(item):
            yield from item(unsummarized)
            unsummarized = []
        else:
            rows = list(_measure(item, rounds)) if isinstance(item, Case) else [item]
            unsummarized += rows
            yield from rows
        del item  # Free its tensors before the next case allocates.


def mean_speeds(rows: Sequence[Measurement], case: str = "geometric mean", ending: str = "") -> list[Measurement]:
    """A summary: the geometric mean of each candidate's speeds, in the cases whose name has that `ending`."""
    rows, means = [row for row in rows if row.compared == "speed" and row.case.endswith(ending)], []
    for name in dict.fromkeys(row.candidate for row in rows):
        ratio = statistics.geometric_mean(row.ratio for row in rows if row.candidate == name)
        means.append(Measurement(case, name, None, "", ratio, "speed"))
    return means
