"""Suites for the quantizer and the GEMM on their own."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from quantlib.cli.bench.race import Call, Row, check, geometric_means, race
from quantlib.formats import block_name
from quantlib.matmul.api import explain_gemm, gemm
from quantlib.quantize.quantizer import BlockQuantizer, RowQuantizer, SubchannelQuantizer, TensorQuantizer

QUANTIZE_SHAPE = (16384, 14336)
GEMM_SHAPES = ((8192, 4096, 4096), (8192, 14336, 4096), (8192, 4096, 14336))

_ROWS, _TILES = SubchannelQuantizer(), BlockQuantizer()


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def quantize_suite(rounds: int) -> Iterator[Row]:
    """Bytes read and written each second, beside a device-to-device copy."""
    x = random(*QUANTIZE_SHAPE)
    calls: dict[str, Call] = {"copy": partial(torch.empty_like(x).copy_, x)}
    moved = {"copy": 2 * x.nbytes}
    for name, source, quantize in (
        ("1x128 with transpose", x, _ROWS.quantize_with_transpose),
        ("128x128 with transpose", x, _TILES.quantize_with_transpose),
        ("1x128 alone", x, lambda tensor: (_ROWS.quantize(tensor),)),
        ("1x128 with transpose, from float32", x.float(), _ROWS.quantize_with_transpose),
        ("1x128 with transpose, pow2=False", x, SubchannelQuantizer(pow2=False).quantize_with_transpose),
        ("1x128 alone, pow2=False", x, lambda tensor: (SubchannelQuantizer(pow2=False).quantize(tensor),)),
        ("row with transpose", x, RowQuantizer().quantize_with_transpose),
        ("tensor with transpose", x, TensorQuantizer().quantize_with_transpose),
    ):
        results = quantize(source)
        check(name, [q.dequantize(torch.bfloat16) for q in results], [x, x.T][: len(results)], 0.03)
        calls[name] = partial(quantize, source)
        moved[name] = source.nbytes + sum(q.data.nbytes + q.scale.nbytes for q in results)
    rates = {name: moved[name] / seconds for name, seconds in race(calls, rounds).items()}
    for name, rate in rates.items():
        yield Row(f"{x.shape[0]} x {x.shape[1]}", name, rate / 1e9, "GB/s", rate / rates["copy"], "bandwidth")


def gemm_suite(rounds: int) -> Iterator[Row]:
    rows = []
    for m, n, k in GEMM_SHAPES:
        x, w = random(m, k), random(n, k)
        calls: dict[str, Call] = {"bf16": partial(torch.mm, x, w.T)}
        a = _ROWS.quantize(x)
        for b in (_TILES.quantize(w), _ROWS.quantize(w)):
            for backend in ("hopper", "cublaslt", "triton"):
                if explain_gemm(a, b, backend=backend).backend is not None:
                    name = f"{backend} 1x128 by {block_name(b.block)}"
                    check(name, [gemm(a, b, backend=backend)], [x @ w.T], 0.05)
                    calls[name] = partial(gemm, a, b, backend=backend)
        seconds = race(calls, rounds)
        for name, time in seconds.items():
            case = f"M {m}, N {n}, K {k}"
            rows.append(Row(case, name, 2 * m * n * k / time / 1e12, "TFLOP/s", seconds["bf16"] / time, "speed"))
    means = geometric_means("geometric mean", rows)
    yield from rows + means
    ratios = {row.candidate: row.ratio for row in means}
    for row in means:
        if row.candidate.startswith("hopper") and (vendor := ratios.get(row.candidate.replace("hopper", "cublaslt"))):
            yield row._replace(case="the same, over cublaslt", ratio=row.ratio / vendor)
