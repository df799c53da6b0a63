"""`torch.ops.quantlib.gather_product` and `scatter_product`. Each is one op, so that no compiler reorders its parts.

They quantize the weights themselves, while the first transfer runs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.launch_plan import run_program
from quantlib.launch_plan.cache import REMEMBERED_KEYS
from quantlib.modules.core.collectives import collectives_of
from quantlib.modules.core.operands import OperandSpec, from_saved, make_operands, matmul, spec_named
from quantlib.modules.parallel.overlap import pipeline
from quantlib.modules.parallel.overlap.chunks import Chunks, chunks_of
from quantlib.modules.parallel.overlap.concat_weights import concat_weights, split_sizes
from quantlib.quantize.op import layout_of
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.requantize import stays_exact
from quantlib.tensor import QuantizedTensor, buffers_of

# The tables that CUDA graphs read, which must outlive their place in the cache.
_captured: dict[int, Chunks] = {}


class OverlapArgs(NamedTuple):
    """An op's arguments. `spec_names` is for `x`, the weight and `x.T`, and then for `other`, if that is given."""

    x: Tensor
    weights: list[Tensor]
    scales: list[Tensor | None]
    bias: Tensor | None  # only for a gather
    other: list[Tensor]  # only for a scatter: a saved operand, by which `x.T` is multiplied instead of being returned
    transposed: bool  # whether the GEMM takes the weight's transpose
    spec_names: list[str]
    dtype: torch.dtype  # the layer's high precision
    out_dtype: torch.dtype
    other_dtype: torch.dtype  # of the GEMM with `other`
    outer: int
    chunks: int
    ranks: int
    group: str = ""

    def spec(self, index: int) -> OperandSpec:
        return spec_named(self.spec_names[index])

    @property
    def width(self) -> int:
        return self.weights[0].shape[1] if self.transposed else sum(split_sizes([w.shape[0] for w in self.weights]))

    def weight(self) -> Any:
        return concat_weights(self.weights, self.scales, self.spec(1), self.transposed)


_SCHEMA = (
    "(Tensor x, Tensor[] weights, Tensor?[] scales, Tensor? bias, Tensor[] other, bool transposed, str[] forms, "
    "ScalarType dtype, ScalarType out_dtype, ScalarType other_dtype, "
    "SymInt outer, SymInt chunks, int ranks, str group) -> Tensor[]"
)


def _buffers(operand: Any) -> list[Tensor]:
    return list(buffers_of(operand)) if isinstance(operand, QuantizedTensor) else [operand]


def _empty_columnwise(args: OverlapArgs, rows: int) -> list[Tensor]:
    shape, spec = torch.Size((rows, args.x.shape[1])), args.spec(2)
    if isinstance(spec, Quantizer):
        return empty_buffers(args.x, layout_of(shape, None, spec._scheme))
    return [] if spec is None else [args.x.new_empty(shape, dtype=spec)]


def _empty_result(args: OverlapArgs, rows: int) -> list[Tensor]:
    return [args.x.new_empty((rows, args.width), dtype=args.out_dtype)] if args.spec_names[0] else []


def _gather_fake(args: OverlapArgs) -> list[Tensor]:
    return _empty_result(args, args.ranks * args.x.shape[0]) + _empty_columnwise(args, args.ranks * args.x.shape[0])


def gather(args: OverlapArgs, chunks: Chunks) -> list[Tensor]:
    """The GEMM of every rank's `x`, and then all those rows as `gathered_columnwise` gives them."""
    spec, spec_t, results = args.spec(0), args.spec(2), []
    sent = make_operands(args.x, spec if stays_exact(spec, spec_t) else args.dtype, None)[0]
    finish = pipeline.start_gather(sent, chunks)
    b = None if spec is None else args.weight()
    gathered = finish()
    if b is not None:
        results.append(pipeline.gathered_gemm(gathered, spec, b, args.bias, args.out_dtype, chunks))
    return results + ([] if spec_t is None else _buffers(pipeline.gathered_columnwise(gathered, spec_t, chunks)))


def _scatter_fake(args: OverlapArgs) -> list[Tensor]:
    results = _empty_result(args, args.x.shape[0] // args.ranks)
    if args.other:
        return [*results, args.x.new_empty((args.x.shape[1], args.width), dtype=args.other_dtype)]
    return results + _empty_columnwise(args, args.x.shape[0])


def scatter(args: OverlapArgs, chunks: Chunks) -> list[Tensor]:
    """This rank's rows of the summed results; and then `x.T` quantized, or its GEMM with `other`."""
    spec = args.spec(0)
    b = None if spec is None else args.weight()
    quantized = b is not None and pipeline.takes_quantized(spec, b, chunks)
    a, a_t = make_operands(args.x, spec if quantized else None, args.spec(2))
    rows = a if quantized else args.x
    finish = None if b is None else pipeline.start_scatter(rows, spec, b, args.out_dtype, chunks)
    rest = [] if a_t is None else _buffers(a_t)
    if args.other:  # It runs beside the last transfers.
        data, scale = (*args.other, None)[:2]
        rest = [matmul(a_t, from_saved(data, scale, (args.width, len(args.x)), args.spec(3)), args.other_dtype)]
    return rest if finish is None else [finish(), *rest]


class _Job(NamedTuple):
    """A call without its tensors and its group, as a program's settings."""

    run: Callable[[OverlapArgs, Chunks], list[Tensor]]
    weight_count: int
    settings: tuple[Any, ...]
    chunks: Chunks
    tables: list[Tensor]


@functools.lru_cache(maxsize=REMEMBERED_KEYS)
def _job(run: Any, rows: int, device: torch.device, count: int, *settings: Any) -> _Job:
    outer, most, ranks = settings[-3:]
    chunks = chunks_of(outer, (rows if run is gather else rows // ranks) // outer, ranks, most, device)
    remaps = [remap.tiles for remap in (*chunks.inward, *chunks.outward)]
    return _Job(run, count, settings, chunks, [chunks.inverse, chunks.order, *chunks.senders, *remaps])


def _program(job: _Job, x: Tensor, bias: Tensor | None, *tensors: Any) -> list[Tensor]:
    """`tensors` are the weights, their scales, `other`, and the tables, since a plan reads only what it is given."""
    count = job.weight_count
    weights, scales, other = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
    return job.run(OverlapArgs(x, weights, scales, bias, other[: -len(job.tables)], *job.settings), job.chunks)  # type: ignore[arg-type]


def _define(name: str, run: Callable[..., list[Tensor]], fake: Callable[[OverlapArgs], list[Tensor]]) -> Any:
    def launch(*arguments: Any) -> list[Any]:
        x, weights, scales, bias, other, transposed, spec_names, *settings, group = arguments
        if x.shape[0] == 0:  # So it is on every rank.
            return [result.zero_() for result in fake(OverlapArgs(*arguments))]
        job = _job(run, x.shape[0], x.device, len(weights), transposed, tuple(spec_names), *settings)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[id(job.chunks)] = job.chunks
        with pipeline.using(collectives_of(group)):
            return list(run_program(_program, job, x, bias, *weights, *scales, *other, *job.tables))

    # The tables of a layout outlive a call, which Inductor's CUDA graphs do not allow.
    return direct_op(
        name + _SCHEMA, launch, lambda *arguments: fake(OverlapArgs(*arguments)), torch.Tag.cudagraph_unsafe
    )


all_gather_gemm = _define("gather_product", gather, _gather_fake)
gemm_reduce_scatter = _define("scatter_product", scatter, _scatter_fake)
