"""The overlapped collectives at the sizes of Llama 70B: on one GPU beside simulated ranks, or under `torchrun`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantlib.cli.bench.race import Call, Row, check, graphed, race, speed_rows
from quantlib.cli.parallel_layer import CHUNK_COUNTS, LLAMA_70B, ParallelLayer, Sizes
from quantlib.cli.ranks import slowest
from quantlib.formats import BLOCK
from quantlib.modules.products import product
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer
from quantlib.recipes.presets import BlockScaling

_RANKS, _ROWS, _TILES = 8, SubchannelQuantizer(), BlockQuantizer()
# Assumed, in bytes a second into each GPU: about four fifths of NVLink 4, and nine tenths of a 400 Gb/s network.
_NVLINK, _NETWORK = 360e9, 45e9


def _products(sizes: Sizes) -> Iterator[tuple[str, bool, int, int]]:
    """Each product that has a collective: its name, whether that is a gather, and its N and K."""
    queries, keys, hidden = sizes.own(_RANKS)
    for name, own, gathers in (
        ("qkv", queries + 2 * keys, True),
        ("o", queries, False),
        ("gate, up", 2 * hidden, True),
        ("down", hidden, False),
    ):
        for direction, gather in (("forward", gathers), ("dgrad", not gathers)):
            n, k = (own, sizes.width) if gather else (sizes.width, own)
            yield f"{name} {direction}, {'gather' if gather else 'scatter'}", gather, n, k


class _Product:
    """A product's quantized operands, and its GEMMs beside the transfers of a wire."""

    def __init__(self, gather: bool, tokens: int, n: int, k: int) -> None:
        self._gather, self._own_rows = gather, tokens // _RANKS
        x = torch.randn(self._own_rows if gather else tokens, k, device="cuda", dtype=torch.bfloat16)
        self._own, self._a = _ROWS.quantize(x), _ROWS.quantize(x.repeat(_RANKS, 1) if gather else x)
        self._b = _TILES.quantize(torch.randn(n, k, device="cuda", dtype=torch.bfloat16))

    def whole(self) -> Tensor:
        return product(self._a, self._b, torch.bfloat16)

    def chunked(self, count: int, bandwidth: float | None = None, scales_too: bool = True) -> Call:
        """Without `scales_too`, a gather's scales are taken to have come, and to be in order."""
        from quantlib.cli.bench.simulated_wire import SimulatedWire  # These need Triton and torch.distributed.
        from quantlib.modules.parallel import overlap
        from quantlib.modules.parallel.chunks import chunks_of

        chunks = chunks_of(1, self._own_rows, _RANKS, count, self._a.device)

        def run(wire: Any, arrived: Any = None) -> Tensor:
            if not self._gather:
                return overlap.start_scatter(self._a, _ROWS, self._b, torch.bfloat16, chunks, wire)()
            arrived = arrived or overlap.start_gather(self._own, chunks, wire)()
            return overlap.multiply_arrivals(arrived, _ROWS, self._b, None, torch.bfloat16, chunks)

        result = run(SimulatedWire(_RANKS, bandwidth))
        check(f"{count} chunks", [result], [self.whole()[: len(result)]], 0.002)
        wire = SimulatedWire(_RANKS, bandwidth, delivers=False)
        return partial(
            run, wire, overlap.start_gather(self._own, chunks, wire)() if self._gather and not scales_too else None
        )

    def transfer_seconds(self) -> float:
        own = (
            self._own._data.nbytes + self._own._scale.nbytes if self._gather else 2 * self._own_rows * self._b.shape[0]
        )
        return (_RANKS - 1) * own / _NVLINK


def _time_rows(case: str, seconds: dict[str, float]) -> list[Row]:
    baseline = next(iter(seconds.values()))
    return [Row(case, name, 1e6 * time, "us", time / baseline, "time") for name, time in seconds.items()]


def chunks_suite(rounds: int) -> Iterator[Row]:
    """What cutting a GEMM into chunks costs, with no transfers. GPU time, and for four chunks the wall time too."""
    for tokens in (LLAMA_70B.tokens, 2 * LLAMA_70B.tokens):
        totals: dict[str, float] = {}
        for name, gather, n, k in _products(LLAMA_70B):
            operands = _Product(gather, tokens, n, k)
            calls = {f"{count} chunks": operands.chunked(count, scales_too=False) for count in (2, 4)}
            graphs = {label: graphed(call) for label, call in {"one GEMM": operands.whole, **calls}.items()}
            seconds = race(graphs | {"4 chunks, eager": calls["4 chunks"]}, rounds)
            totals = {label: totals.get(label, 0) + time for label, time in seconds.items()}
            yield from _time_rows(f"{name}, {tokens}x{n}x{k}", seconds)
        yield from _time_rows(f"all eight, {tokens} tokens", totals)


def overlap_suite(rounds: int) -> Iterator[Row]:
    """The same products, with a delay in place of each transfer. One chunk overlaps nothing."""
    totals: dict[str, float] = {}
    for name, gather, n, k in _products(LLAMA_70B):
        operands = _Product(gather, LLAMA_70B.tokens, n, k)
        calls = {f"{count} chunk{'s' * (count > 1)}": operands.chunked(count, _NVLINK) for count in (1, 2, 4)}
        seconds = race(
            {label: graphed(call) for label, call in {**calls, "the GEMM alone": operands.whole}.items()}, rounds
        )
        seconds["the delay alone, as set"] = operands.transfer_seconds()
        totals = {label: totals.get(label, 0) + time for label, time in seconds.items()}
        yield from _time_rows(name, seconds)
    yield from _time_rows("all eight", totals)


def scaling_suite(rounds: int) -> Iterator[Row]:
    """One rank's layer, forward and backward; and from its time and its bytes, a calculated step of the whole model."""
    from quantlib.cli.bench.simulated_wire import SimulatedWire
    from quantlib.modules.parallel.wire import wires

    layer, fp8 = ParallelLayer(LLAMA_70B, _RANKS, "cuda"), BlockScaling()
    ways = {"bf16, 1 chunk": (None, 1), "FP8, 1 chunk": (fp8, 1), "FP8, 2 chunks": (fp8, 2), "FP8, 4 chunks": (fp8, 4)}
    calls, sent = {}, {}
    for (name, (recipe, count)), bandwidth in (
        (way, bandwidth) for way in ways.items() for bandwidth in (None, _NVLINK)
    ):
        wires[group := f"{name} at {bandwidth}"] = wire = SimulatedWire(_RANKS, bandwidth)
        calls[group] = partial(layer.step, group, recipe, count, count)
        calls[group]()
        sent[name] = wire.received.total()
    seconds = race(calls, rounds)
    for group in calls:
        del wires[group]
    alone, delayed = ({name: seconds[f"{name} at {bandwidth}"] for name in ways} for bandwidth in (None, _NVLINK))
    yield from speed_rows("a layer, no transfers", alone)
    yield from speed_rows("a layer, with delays", delayed)
    values = sum(weight.numel() for weight in layer.weights) * (_RANKS - 1) / _RANKS
    # Two gathers of the weights, and the gradients' reduction in bfloat16.
    weights = {name: values * (2 * (1 + 4 / BLOCK**2 if recipe else 2) + 2) for name, (recipe, _) in ways.items()}
    for case, counts in (("tensor parallelism receives", sent), ("FSDP2 over 8 receives", weights)):
        first = next(iter(counts.values()))
        yield from (Row(case, name, count / 1e6, "MB", count / first, "bytes") for name, count in counts.items())
    for case, least in (("8", dict.fromkeys(ways, 0.0)), ("64", {name: weights[name] / _NETWORK for name in ways})):
        steps = {name: LLAMA_70B.layers * max(delayed[name], least[name]) for name in ways}
        yield from speed_rows(f"calculated step, {case} GPUs", steps)


def ranks_suite(rounds: int, sizes: Sizes = LLAMA_70B, device: str = "cuda") -> Iterator[Row]:
    """The layer on the real ranks, with real transfers. bf16 in one chunk is plain sequence parallelism."""
    layer, group = ParallelLayer(sizes, dist.get_world_size(), device), dist.group.WORLD.group_name  # type: ignore[union-attr]
    ways = {
        f"{name}, {count} chunk{'s' * (count > 1)}": (recipe, count)
        for name, recipe in (("bf16", None), ("FP8", BlockScaling()))
        for count in CHUNK_COUNTS
    }
    calls = {name: partial(layer.step, group, recipe, count, count) for name, (recipe, count) in ways.items()}
    expected = calls["bf16, 1 chunk"]()
    for name, call in calls.items():
        check(name, call(), expected, 0.02 if ways[name][0] is None else 0.25)
    yield from speed_rows(f"a layer on {dist.get_world_size()} ranks", race(calls, rounds, slowest))
