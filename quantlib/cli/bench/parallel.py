"""The overlapped collectives at the sizes of Llama 70B: on one GPU beside simulated ranks, or under `torchrun`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import quantlib as ql
from quantlib.cli.bench import inputs
from quantlib.cli.bench.driver import Candidate, Case, Measurement, Suite, Timing, compare
from quantlib.cli.bench.inputs import random
from quantlib.cli.common import max_over_ranks
from quantlib.cli.harness.models import CHUNK_COUNTS, LLAMA_70B, LlamaSizes, ParallelLayer
from quantlib.cli.harness.timing import repeat_call
from quantlib.cli.harness.workloads.base import BY_1X128, BY_128X128
from quantlib.modules.core.operands import matmul

_RANKS = 8
# Assumed, in bytes a second into each GPU: about four fifths of NVLink 4.
_NVLINK = 360e9
_BF16 = "bf16, no overlap"
# A step does not launch a graph for each GEMM.
_CALLS_IN_A_GRAPH = 8
_GPU_TIME = Timing(clock="gpu", unit="us", compared="time", per=_CALLS_IN_A_GRAPH)


def _chunks(count: int) -> str:
    return "1 chunk" if count == 1 else f"{count} chunks"


def _gemms(sizes: LlamaSizes) -> Iterator[tuple[str, bool, int, int]]:
    """Each GEMM that has a collective: its name, whether that is a gather, and its N and K."""
    queries, keys, hidden = sizes.shard_widths(_RANKS)
    for name, own, gathers in (
        ("qkv", queries + 2 * keys, True),
        ("o", queries, False),
        ("gate, up", 2 * hidden, True),
        ("down", hidden, False),
    ):
        for direction, gather in (("forward", gathers), ("dgrad", not gathers)):
            n, k = (own, sizes.width) if gather else (sizes.width, own)
            yield f"{name} {direction}, {'gather' if gather else 'scatter'}", gather, n, k


class _Operands:
    """A GEMM's quantized operands, and the ways to run it beside its collective."""

    def __init__(self, gather: bool, tokens: int, n: int, k: int) -> None:
        self._gather, self._own_rows = gather, tokens // _RANKS
        x = random(self._own_rows if gather else tokens, k)
        self._own, self._a = BY_1X128.quantize(x), BY_1X128.quantize(x.repeat(_RANKS, 1) if gather else x)
        self._b = BY_128X128.quantize(random(n, k))

    def _gemm(self) -> Tensor:
        return matmul(self._a, self._b, torch.bfloat16)

    def unchunked(self) -> Candidate:
        return Candidate(repeat_call(self._gemm, _CALLS_IN_A_GRAPH))

    def chunked(self, count: int, bandwidth: float | None = None, scales_too: bool = True) -> Candidate:
        """The GEMM in chunks. Without `scales_too`, a gather's scales are taken to have come, and to be in order."""
        # These need Triton and torch.distributed.
        from quantlib.cli.bench.simulated_collectives import SimulatedCollectives
        from quantlib.modules.parallel.overlap import pipeline
        from quantlib.modules.parallel.overlap.chunks import chunks_of

        chunks = chunks_of(1, self._own_rows, _RANKS, count, self._a.device)

        def run(collectives: Any, gathered: Any = None) -> Tensor:
            with pipeline.using(collectives):
                if not self._gather:
                    return pipeline.start_scatter(self._a, BY_1X128, self._b, torch.bfloat16, chunks)()
                gathered = gathered or pipeline.start_gather(self._own, chunks)()
                return pipeline.gathered_gemm(gathered, BY_1X128, self._b, None, torch.bfloat16, chunks)

        with pipeline.using(timed := SimulatedCollectives(_RANKS, bandwidth, delivers=False)):
            gathered = pipeline.start_gather(self._own, chunks)() if self._gather and not scales_too else None
        return Candidate(
            repeat_call(partial(run, timed, gathered), _CALLS_IN_A_GRAPH),
            tolerance=0.002,
            reference=lambda: self._gemm()[: None if self._gather else self._own_rows],
            probe=partial(run, SimulatedCollectives(_RANKS, bandwidth)),
        )

    def transfer_microseconds(self) -> float:
        gathered = self._own._data.nbytes + self._own._scale.nbytes
        return 1e6 * (_RANKS - 1) * (gathered if self._gather else 2 * self._own_rows * self._b.shape[0]) / _NVLINK


def _totals(case: str, rows: list[Measurement]) -> list[Measurement]:
    totals = {name: sum(row.value or 0 for row in rows if row.candidate == name) for _, name, *_ in rows}
    return compare(case, totals, "us", "time")


def chunks_suite() -> Suite:
    """What cutting a GEMM into chunks costs, with no transfers."""
    for tokens in (LLAMA_70B.tokens, 2 * LLAMA_70B.tokens):
        for name, gather, n, k in _gemms(LLAMA_70B):
            operands = _Operands(gather, tokens, n, k)
            candidates = {"one GEMM": operands.unchunked(), "4 chunks": operands.chunked(4, scales_too=False)}
            yield Case(f"{name}, {tokens}x{n}x{k}", candidates, metrics=[_GPU_TIME])
        yield partial(_totals, f"all eight, {tokens} tokens")


def overlap_suite() -> Suite:
    """The same GEMMs, with a delay in place of each transfer. One chunk overlaps nothing."""
    for name, gather, n, k in _gemms(LLAMA_70B):
        operands = _Operands(gather, LLAMA_70B.tokens, n, k)
        candidates = {_chunks(count): operands.chunked(count, _NVLINK) for count in (1, 4)}
        timing = _GPU_TIME._replace(calculated={"the delay alone, as set": operands.transfer_microseconds()})
        yield Case(name, candidates | {"the GEMM alone": operands.unchunked()}, metrics=[timing])
    yield partial(_totals, "all eight")


def _steps(layer: ParallelLayer, counts: tuple[int, ...]) -> dict[str, Callable[[str], list[Tensor]]]:
    """The layer's steps, each of which takes the name of a group."""
    fp8 = {
        f"FP8, {_chunks(count)}": partial(layer.step, recipe=ql.BlockScaling(), gathers=count, scatters=count)
        for count in counts
    }
    return {_BF16: layer.bf16_step, **fp8}


def _byte_rows(case: str, counts: dict[str, float]) -> list[Measurement]:
    return compare(case, {name: count / 1e6 for name, count in counts.items()}, "MB", "bytes")


def scaling_suite() -> Suite:
    """One rank's layer, forward and backward: its time and the bytes that it receives."""
    from quantlib.cli.bench.simulated_collectives import SimulatedCollectives
    from quantlib.modules.core.collectives import simulated_groups

    layer, received = ParallelLayer(LLAMA_70B, _RANKS, inputs.DEVICE), {}
    for case, bandwidth in (("no transfers", None), ("with delays", _NVLINK)):
        simulated_groups[case] = collectives = SimulatedCollectives(_RANKS, bandwidth)
        calls = {name: partial(step, case) for name, step in _steps(layer, (1, 4)).items()}
        for name, call in calls.items():
            collectives.received.clear()
            call()
            received[name] = collectives.received.copy()
        yield Case(f"a layer, {case}", calls, metrics=[Timing(clock="gpu"), Timing(", eager")])
        del simulated_groups[case]
    for kind in ("gather", "scatter"):
        yield from _byte_rows(f"its {kind}s receive", {name: counts[kind] for name, counts in received.items()})


def ranks_suite(sizes: LlamaSizes = LLAMA_70B, device: str = "cuda") -> Suite:
    """The layer on the real ranks, with real transfers."""
    layer, group = ParallelLayer(sizes, dist.get_world_size(), device), dist.group.WORLD.group_name  # type: ignore[union-attr]
    calls = {name: partial(step, group) for name, step in _steps(layer, CHUNK_COUNTS).items()}
    yield Case(f"a layer on {dist.get_world_size()} ranks", calls, 0.25, [Timing(reduce=max_over_ranks)])
