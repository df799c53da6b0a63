"""Each GEMM backend: without an epilogue and with each one, a batch, dynamic bounds, small M, and MXFP8."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    WITHOUT_FP8,
    WITHOUT_MXFP8,
    Workload,
    backend_on,
    candidates,
    varied_matrix,
    with_tiny_channels,
)
from quantlib.formats import BLOCK, E4M3, E5M2, MX, ROW, SUBCHANNEL, TENSOR, TILE, Block, ScalingFormat
from quantlib.matmul.api import gemm
from quantlib.matmul.dispatch import BACKENDS
from quantlib.matmul.epilogues import (
    NO_EPILOGUE,
    Accumulate,
    Bias,
    BiasGrad,
    DGelu,
    EpilogueArgs,
    Gelu,
    add_outer,
    add_residual,
    low_rank,
)
from quantlib.matmul.op import dispatch_and_run
from quantlib.matmul.problem import DynamicBounds, Problem
from quantlib.quantize.reference import quantize
from quantlib.target import Target
from quantlib.tensor import QuantizedTensor

Pair = tuple[QuantizedTensor, QuantizedTensor]

# Ten K blocks, so that the deepest pipeline wraps around.
_K = 1168
_LONG_K = 70 * BLOCK  # "hopper" reads the marks of 64 blocks at a time.
_CHECKED = {"triton": (300, 272, _K), "hopper": (1300, 400, _K), "cublaslt": (300, 272, _K)}
_BATCH_CHECKED, _NARROW_CHECKED = (768, 256, 384), (700, 144, _K)
# With the default, these hold every config that is fitted to a GPU's shared memory.
_TRITON = candidates(
    "warps stages tile_m tile_n",
    *((4, 3, 64, 128), (4, 4, 64, 128), (4, 6, 64, 128), (8, 2, 128, 128), (8, 3, 128, 128), (8, 4, 128, 128)),
)
_TRITON_MX = candidates("warps stages", (4, 2), (4, 3), (4, 4), (4, 6), (8, 3), (8, 4))
_SMALL_M = candidates(
    "warps stages tile_n resident",
    *((4, 3, 64, 2), (4, 4, 64, 1), (4, 4, 64, 2), (4, 6, 64, 2), (4, 8, 64, 1), (8, 4, 128, 1), (8, 6, 128, 1)),
)
# Between two reads of a weight, the others push it out of L2.
_WEIGHTS = ((14336, 4096), (4096, 14336), (6144, 4096), (14336, 4096), (4096, 4096))


def _operand(rows: int, k: int, block: Block, dtype: torch.dtype = E4M3) -> QuantizedTensor:
    return quantize(varied_matrix(rows, k, torch.float32) / k**0.25, ScalingFormat(block, dtype, pow2=True))


def _partner(block: Block) -> Block:
    """The scales of `a`, for a `b` with these."""
    return SUBCHANNEL if block == TILE else block


def _pair(m: int, n: int, k: int, block: Block = TILE) -> Pair:
    return _operand(m, k, _partner(block)), _operand(n, k, block)


def _training_pairs(m: int, n: int, k: int) -> list[Pair]:
    """The operands of Linear's three GEMMs, of which two have tile scales."""
    tiled = _pair(m, n, k)
    return [tiled, tiled, *_shared_pairs(m, n, k)]


def _shared_pairs(m: int, n: int, k: int) -> list[Pair]:
    saved = with_tiny_channels(varied_matrix(k, n, torch.float32)).t() / k**0.25
    return [(_operand(m, k, SUBCHANNEL), quantize(saved, ScalingFormat(SUBCHANNEL, shared=True)))]


def _weight_gradient_pairs(m: int, n: int, k: int) -> list[Pair]:
    return [_pair(m, n, k, SUBCHANNEL), *_shared_pairs(m, n, k)]


def _pairs(blocks: Sequence[Block], m: int, n: int, k: int) -> list[Pair]:
    return [_pair(m, n, k, block) for block in blocks]


def _mx_gradient_pair(m: int, n: int, k: int) -> Pair:
    return _operand(m, k, MX, E5M2), _operand(n, k, MX)


def _decoding_pairs(m: int, *weights: tuple[int, int]) -> list[Pair]:
    return [_pair(m, n, k) for n, k in weights]


def _with_extras(m: int, n: int, k: int, block: Block = TILE) -> list[Any]:
    return [*_pair(m, n, k, block), torch.randn(n).bfloat16(), torch.randn(m, n).bfloat16()]


def _gemms(backend: str, target: Target, *pairs: Pair) -> list[Tensor]:
    return [gemm(a, b, backend=backend_on(backend, target)) for a, b in pairs]


def _scaled_mms(target: Target, *pairs: Pair) -> list[Tensor]:
    """What "cublaslt" leaves to PyTorch, with a bias too. Only Hopper writes float32 from row scales."""
    results = []
    for a, b in pairs:
        run = partial(gemm, a, b, backend=backend_on("cublaslt", target))
        results += [run(), run(epilogue=Bias(b.data[:, 0].bfloat16() / 256))]
        results += [] if a._block == ROW else [run(out_dtype=torch.float32)]
    return results


def _swapped(backend: str, target: Target, a: QuantizedTensor, b: QuantizedTensor) -> list[Tensor]:
    """The third scaling pair, and an output that is not 16-bit."""
    return [gemm(b, a, out_dtype=torch.float32, backend=backend_on(backend, target))]


def _weight_gradients(backend: str, target: Target, own: Pair, shared: Pair) -> list[Tensor]:
    """Without shared scales; and with them, as a float32 weight and the head's later chunks take them."""
    run, total = (
        partial(gemm, backend=backend_on(backend, target)),
        own[0]._scale.new_ones(own[0].shape[0], own[1].shape[0]),
    )
    results = [run(*own), run(*shared, out_dtype=torch.float32)]
    return results if backend == "cublaslt" else [*results, run(*shared, epilogue=Accumulate(total.bfloat16()))]


def _batch(backend: str, target: Target, a: QuantizedTensor, b: QuantizedTensor) -> list[Tensor]:
    return [dispatch_and_run(a, b, NO_EPILOGUE, torch.bfloat16, backend_on(backend, target), batch=2)]


def _dynamic_bounds(backend: str, target: Target, a: QuantizedTensor, b: QuantizedTensor) -> list[Tensor]:
    """The head's two GEMMs, which stop at a count on the device: here one block of M, and then of K."""
    end, requested = torch.tensor(BLOCK, dtype=torch.int32, device=a.device), backend_on(backend, target)
    first_rows = dispatch_and_run(a, b, NO_EPILOGUE, torch.bfloat16, requested, DynamicBounds(rows=end))[:BLOCK]
    a, total = dataclasses.replace(a, _data=a._data.clone()), first_rows.new_ones((a.shape[0], b.shape[0]))
    a._data.view(torch.uint8)[:, BLOCK:] = 0
    dispatch_and_run(a, b, EpilogueArgs("Accumulate", aux_out=total), total.dtype, requested, DynamicBounds(k=end))
    outer = add_outer(a.scale[:, 0].contiguous(), first_rows[0].float(), total.clone())
    return [first_rows, total, dispatch_and_run(a, b, outer, total.dtype, requested, DynamicBounds(k=end))]


def _low_rank(
    backend: str, target: Target, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor, matrix: Tensor
) -> list[Tensor]:
    """The narrowest factors, and ones that take several steps."""
    right = matrix.view(b.shape[0], -1) / 8
    rank = min(80, *matrix.shape)
    epilogues = (
        low_rank(matrix[:, :8], right[:, :8])._replace(residual=matrix),
        low_rank(matrix[:, :rank], right[:, :rank], bias),
    )
    return [dispatch_and_run(a, b, epilogue, torch.bfloat16, backend_on(backend, target)) for epilogue in epilogues]


def _residual(
    backend: str, target: Target, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor, matrix: Tensor
) -> list[Tensor]:
    """A 16-bit residual, and a float32 one with a bias."""
    run = partial(dispatch_and_run, a, b, requested=backend_on(backend, target))
    return [run(add_residual(matrix, None), matrix.dtype), run(add_residual(matrix.float(), bias), torch.float32)]


def _narrow_tiles(target: Target, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor, matrix: Tensor) -> list[Tensor]:
    run = partial(dispatch_and_run, a, b, requested=backend_on("hopper", target))
    return [run(NO_EPILOGUE, matrix.dtype), run(add_residual(matrix, bias), matrix.dtype)]


def _fused(
    backend: str, kind: str, target: Target, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor, matrix: Tensor
) -> list[Tensor]:
    written = matrix.clone()
    row_sums, column_sums = (matrix.new_zeros(size, dtype=torch.float32) for size in matrix.shape)
    epilogues: dict[str, Any] = {
        "Bias": Bias(bias),
        "Gelu": Gelu(bias, written),
        "DGelu": DGelu(matrix, column_sums),
        "BiasGrad": BiasGrad(row_sums),
        "Accumulate": Accumulate(written),
    }
    return [gemm(a, b, epilogue=epilogues[kind], backend=backend_on(backend, target)), written, row_sums, column_sums]


def _main_epilogues(target: Target, *inputs: Any) -> list[Tensor]:
    """On "triton", each epilogue that the head's GEMMs leave out. Gelu has a bias."""
    fused = [result for kind in ("Gelu", "DGelu", "BiasGrad") for result in _fused("triton", kind, target, *inputs)]
    return [*fused, *_low_rank("triton", target, *inputs), *_residual("triton", target, *inputs)]


def _batch_and_bounds(target: Target, a: QuantizedTensor, b: QuantizedTensor) -> list[Tensor]:
    return [*_batch("triton", target, a, b), *_dynamic_bounds("triton", target, a, b)]


def typical_problem(m: int = 8192, block: Block = TILE, epilogue: str | None = None, batch: int = 1) -> Problem:
    bias = torch.bfloat16 if epilogue in ("Bias", "Gelu") else None
    return Problem(m, 4096, 4096, (_partner(block), block), (E4M3, E4M3), torch.bfloat16, epilogue, bias, batch)


def _workload(backend: str, variant: str, problem: Problem, **fields: Any) -> Workload:
    """`problem` is the one among the workload's that a GPU is most likely to refuse."""
    fields = {"family": "gemm_hopper" if backend == "hopper" else "gemm", "checked": _CHECKED[backend]} | fields
    on_triton = WITHOUT_MXFP8 if problem.mx else WITHOUT_FP8
    return Workload(
        name=f"gemm on {backend}{variant}",
        unsupported_reason=partial(BACKENDS[backend].unsupported_reason, problem),
        persistent=backend == "hopper",
        way_around=on_triton if backend == "triton" else f"set QUANTLIB_DISABLE={backend}",
        **fields,
    )


def _without_epilogue(backend: str, **fields: Any) -> Workload:
    return _workload(backend, "", typical_problem(), inputs=_training_pairs, call=partial(_gemms, backend), **fields)


def _variants(backend: str, kinds: Sequence[str], checks: tuple[str, ...] = ()) -> list[Workload]:
    workload = partial(_workload, backend, checks=checks)
    fused = [
        workload(f", {kind}", typical_problem(epilogue=kind), inputs=_with_extras, call=partial(_fused, backend, kind))
        for kind in kinds
    ]
    batch = workload(
        ", a batch", typical_problem(batch=2), inputs=_pair, call=partial(_batch, backend), checked=_BATCH_CHECKED
    )
    by_rows = typical_problem()._replace(blocks=(TILE, SUBCHANNEL), out_dtype=torch.float32)
    swapped = workload(", tiles by rows", by_rows, inputs=_pair, call=partial(_swapped, backend))
    bounded = workload(
        ", dynamic bounds", typical_problem(epilogue="Accumulate"), inputs=_pair, call=partial(_dynamic_bounds, backend)
    )
    rowwise = workload(
        ", rows and tensors",
        typical_problem(block=ROW),
        inputs=partial(_pairs, (ROW, TENSOR)),
        call=_scaled_mms if backend == "cublaslt" else partial(_gemms, backend),
    )
    lora, residual = (
        workload(f", {kind}", typical_problem(epilogue=kind), inputs=_with_extras, call=partial(call, backend))
        for kind, call in (("LowRank", _low_rank), ("Residual", _residual))
    )
    wgrad = workload(
        ", weight gradients",
        typical_problem(block=SUBCHANNEL),
        inputs=_weight_gradient_pairs,
        call=partial(_weight_gradients, backend),
        checked=(300, 272, _LONG_K if backend == "hopper" else _K),
    )
    return [*fused, swapped, rowwise, wgrad, *([] if backend == "cublaslt" else [batch, bounded, lora, residual])]


def _small_m(rows: int) -> Workload:
    return _workload(
        "triton",
        f", {rows} rows",
        typical_problem(rows),
        family="gemm_rows",
        inputs=_decoding_pairs,
        call=partial(_gemms, "triton"),
        checked=(rows - 3, (144, _K), (144, 2192)),  # The longer K is split.
        timed=(rows, *_WEIGHTS),
        tunes={f"gemm_rows_{rows}": _SMALL_M},
    )


def _mxfp8() -> list[Workload]:
    plain, pairs = typical_problem(block=MX), partial(_pairs, [MX])
    tuning = {"timed": (4096, 4096, 4096), "tunes": {"gemm_mx": _TRITON_MX}}
    variant = partial(_workload, "triton", checks=("gemm_mx",))
    return [
        _workload("cublaslt", ", MXFP8", plain, inputs=pairs, call=_scaled_mms),
        _workload("triton", ", MXFP8", plain, inputs=pairs, call=partial(_gemms, "triton"), **tuning),
        variant(
            ", MXFP8 with epilogues",
            typical_problem(block=MX, epilogue="Gelu"),
            inputs=partial(_with_extras, block=MX),
            call=_main_epilogues,
        ),
        variant(
            ", MXFP8 with E5M2, a batch and bounds",
            plain._replace(dtypes=(E5M2, E4M3), batch=2),
            inputs=_mx_gradient_pair,
            call=_batch_and_bounds,
            checked=_BATCH_CHECKED,
        ),
    ]


_EPILOGUES = ("Bias", "Gelu", "DGelu", "BiasGrad", "Accumulate")

WORKLOADS = [
    _without_epilogue(
        "hopper", timed=(8192, 14336, 4096), tunes={"gemm_hopper": candidates("group", (4,), (16,), (32,))}
    ),
    *_variants("hopper", _EPILOGUES),
    _workload(
        "hopper", ", narrow tiles", typical_problem(), inputs=_with_extras, call=_narrow_tiles, checked=_NARROW_CHECKED
    ),
    _without_epilogue("cublaslt"),
    *_variants("cublaslt", ["Bias"]),
    _without_epilogue("triton", timed=(4096, 4096, 4096), tunes={"gemm": _TRITON}),
    *_variants("triton", _EPILOGUES, checks=("gemm",)),
    *_mxfp8(),
    *map(_small_m, (16, 32, 64, 128)),
]
