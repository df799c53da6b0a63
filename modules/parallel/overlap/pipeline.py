"""A GEMM that runs beside its collective, a chunk at a time.

AllGather+GEMM starts every chunk's gather, and multiplies each as it arrives. GEMM+ReduceScatter starts each chunk's
reduction as its GEMM ends. The backward of either is the other.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.formats import ROW_MULTIPLE, SUBCHANNEL, TILE, round_up
from quantlib.launch import call_opaque
from quantlib.launch_plan import several_streams
from quantlib.matmul.epilogues import bias_epilogue
from quantlib.matmul.row_remap import remapped_gemms
from quantlib.modules.core.collectives import Collectives, Work, as_bytes
from quantlib.modules.core.operands import Operand, OperandSpec, make_operands, matmul
from quantlib.modules.parallel.overlap.chunks import Chunks
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.requantize import requantize_columnwise
from quantlib.tensor import QuantizedTensor

_BLOCKS = SUBCHANNEL, TILE
# A chunk with fewer results than this leaves SMs idle all along.
_ONE_WAVE = 2**22
_SCALES = -1  # The number of the scales' transfer, beside the chunks'.


class _Running(threading.local):
    """What a pipeline has besides its tensors. A launch plan calls these methods again on each replay."""

    collectives: Any = None

    def __init__(self) -> None:
        self.works: dict[int, Work] = {}  # by chunk
        self.in_flight: list[Tensor] = []
        self.streams: list[torch.cuda.Stream] = []

    def start_all_gather(self, rows: Tensor, first: int, edges: Sequence[int], spare: int) -> Tensor:
        out, works = self.collectives.start_all_gather(as_bytes(rows) if rows.itemsize == 1 else rows, edges, spare)
        self.works.update(enumerate(works, first))
        self.in_flight += rows, out
        return out

    def start_reduce_scatter(self, out: Tensor, parts: Tensor, chunk: int) -> None:
        self.works[chunk] = self.collectives.start_reduce_scatter(out, parts)
        self.in_flight += out, parts

    def wait(self, *chunks: int) -> None:
        for chunk in chunks:
            if chunk in self.works:
                self.works.pop(chunk).wait()

    def fork(self, device: torch.device, lanes: int) -> None:
        self.streams = [torch.cuda.current_stream(device), *(_stream(device, lane) for lane in range(1, lanes))]
        ready = self.streams[0].record_event()
        for stream in self.streams[1:]:
            stream.wait_event(ready)

    def switch(self, lane: int) -> None:
        torch.cuda.set_stream(self.streams[lane])

    def join(self) -> None:
        if self.streams:
            (own, *others), self.streams = self.streams, []
            torch.cuda.set_stream(own)
            for stream in others:
                own.wait_stream(stream)


_running = _Running()


@contextlib.contextmanager
def using(collectives: Collectives) -> Iterator[None]:
    """The block in which a pipeline runs, or is replayed."""
    _running.collectives = collectives
    try:
        yield
    finally:
        _running.join()
        _running.collectives, _running.works, _running.in_flight = None, {}, []


@functools.cache
def _stream(device: torch.device, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _each_chunk(run: Callable[[int], None], count: int, device: torch.device, lanes: int) -> None:
    """Run the chunks on several streams in turn, so that each takes the SMs that the last one's final wave leaves."""
    if device.type != "cuda" or (lanes := min(count, lanes)) == 1:
        for chunk in range(count):
            run(chunk)
        return
    with several_streams():
        call_opaque(_running.fork, device, lanes)
        run(0)
        for chunk in range(1, count):
            call_opaque(_running.switch, chunk % lanes)
            run(chunk)
        call_opaque(_running.join)


def _remaps_rows(spec: OperandSpec, b: Operand, chunks: Chunks) -> bool:
    """Whether the GEMM itself can move rows between the two orders."""
    blockwise = isinstance(spec, Quantizer) and isinstance(b, QuantizedTensor) and (spec.block, b._block) == _BLOCKS
    return blockwise and 0 not in b.shape and len(chunks.inward) > 0


class GatheredInput(NamedTuple):
    """Every rank's rows in transfer order. Wait for a chunk's transfer before reading it."""

    rows: Tensor
    scales: Tensor | None  # if the rows are FP8: in a `QuantizedTensor`'s layout
    width: int

    def quantized(self, part: slice) -> QuantizedTensor:
        """These rows as an operand. A chunk's padding is the next chunk's first rows, whose results are dropped."""
        assert self.scales is not None
        length = part.stop - part.start
        padded = slice(part.start, part.start + round_up(length, ROW_MULTIPLE))
        scales = self.scales[:, padded]
        if missing := padded.stop - padded.start - scales.shape[1]:
            scales = torch.nn.functional.pad(scales, (0, missing), value=1.0)
        return QuantizedTensor(self.rows[padded], scales.contiguous(), (length, self.width), SUBCHANNEL)


def start_gather(own: Any, chunks: Chunks) -> Callable[[], GatheredInput]:
    """Send this rank's rows, unquantized or with 1x128 scales. Launch other work before calling the result."""
    if isinstance(own, Tensor):
        rows = call_opaque(_running.start_all_gather, own.contiguous(), 0, chunks.edges, 0)
        return lambda: GatheredInput(rows, None, own.shape[1])
    scales = call_opaque(_running.start_all_gather, own._scale[None], _SCALES, (0, 1), 0)
    data = call_opaque(_running.start_all_gather, own._data, 0, chunks.edges, ROW_MULTIPLE)

    def finish() -> GatheredInput:
        call_opaque(_running.wait, _SCALES)
        ordered = scales.transpose(0, 1)[:, chunks.senders[0], chunks.senders[1]].contiguous()
        return GatheredInput(data.view(own.dtype), ordered, own.shape[1])

    return finish


def gathered_gemm(
    gathered: GatheredInput, spec: OperandSpec, b: Any, bias: Tensor | None, dtype: torch.dtype, chunks: Chunks
) -> Tensor:
    """The GEMM of all the rows, in the layer's order. High-precision rows take `spec` as they arrive."""

    def chunk_gemm(chunk: int) -> Tensor:
        call_opaque(_running.wait, chunk)
        part = chunks.transfer_rows(chunk)
        a = make_operands(gathered.rows[part], spec, None)[0] if gathered.scales is None else gathered.quantized(part)
        return matmul(a, b, dtype, bias_epilogue(bias))

    if chunks.count == 1 and chunks.in_order:
        return chunk_gemm(0)
    out = gathered.rows.new_empty((len(chunks.order), b.shape[0]), dtype=dtype)
    remapped = None
    if gathered.scales is not None and _remaps_rows(spec, b, chunks):
        remapped = remapped_gemms(gathered.quantized(slice(0, len(out))), b, bias, chunks.inward, out)

    def run(chunk: int) -> None:
        if remapped is not None:
            call_opaque(_running.wait, chunk)
            remapped(chunk)
        else:
            out.index_copy_(0, chunks.inverse[chunks.transfer_rows(chunk)], chunk_gemm(chunk))

    _each_chunk(run, chunks.count, out.device, 4 if out.numel() < chunks.count * _ONE_WAVE else 2)
    return out


def gathered_columnwise(gathered: GatheredInput, spec: OperandSpec, chunks: Chunks) -> Tensor | QuantizedTensor:
    """All the rows in the layer's order, for a weight's gradient. Only a quantized result is transposed yet."""
    call_opaque(_running.wait, *range(chunks.count))
    if gathered.scales is not None and isinstance(spec, Quantizer):
        return requantize_columnwise(gathered.quantized(slice(0, len(chunks.order))), chunks.order, spec)
    rows = gathered.rows if chunks.in_order else gathered.rows.index_select(0, chunks.order)
    return spec.quantize(rows.t()) if isinstance(spec, Quantizer) else rows


def takes_quantized(spec: OperandSpec, b: Operand, chunks: Chunks) -> bool:
    """Whether `start_scatter` wants its rows in `spec` already. If not, it wants high precision."""
    return (chunks.count == 1 and chunks.in_order) or _remaps_rows(spec, b, chunks)


def start_scatter(a: Any, spec: OperandSpec, b: Any, dtype: torch.dtype, chunks: Chunks) -> Callable[[], Tensor]:
    """Multiply, and sum the results over the ranks in `dtype`. The result waits for this rank's rows of the sum."""
    out = torch.empty((chunks.edges[-1], b.shape[0]), dtype=dtype, device=a.device)
    dense, remapped = chunks.count == 1 and chunks.in_order, None
    if not dense and _remaps_rows(spec, b, chunks):
        room = out.new_empty((a.shape[0], b.shape[0]))
        remapped = remapped_gemms(a, b, None, chunks.outward, room)

    def run(chunk: int) -> None:
        part = chunks.transfer_rows(chunk)
        if remapped is not None:
            remapped(chunk)
            parts = room[part]
        else:
            rows = a if dense else make_operands(a.index_select(0, chunks.inverse[part]), spec, None)[0]
            parts = matmul(rows, b, dtype)
        call_opaque(_running.start_reduce_scatter, out[chunks.own(chunk)], parts, chunk)

    # With more streams, the first chunk would end later, and with it the start of every transfer.
    _each_chunk(run, chunks.count, out.device, 2)

    def finish() -> Tensor:
        call_opaque(_running.wait, *range(chunks.count))
        return out

    return finish
