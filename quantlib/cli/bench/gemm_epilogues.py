"""A suite that races each fused epilogue against the same work done after the product."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.cli.bench.kernels import GEMM_SHAPES, random
from quantlib.cli.bench.race import Row, check, geometric_means, graphed, race, speed_rows
from quantlib.formats import BLOCK
from quantlib.matmul.api import explain_gemm, gemm
from quantlib.matmul.epilogues import Accumulate, Bias, BiasGrad, DGelu, Epilogue, Gelu
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer
from quantlib.tensor import QuantizedTensor

Results = tuple[Tensor, ...]

_ROWS, _TILES = SubchannelQuantizer(), BlockQuantizer()


def _bias(product: Tensor, bias: Tensor) -> Results:
    return (product + bias,)


def _gelu(product: Tensor, bias: Tensor) -> Results:
    return (F.gelu(product + bias),)


def _gelu_and_argument(product: Tensor, bias: Tensor) -> Results:
    before = product + bias
    return F.gelu(before), before


def _dgelu(product: Tensor, before: Tensor) -> Results:
    grad = torch.ops.aten.gelu_backward(product, before)
    return grad, grad.sum(0, dtype=torch.float32)


def _bias_grad(product: Tensor, data: Tensor, scale: Tensor) -> Results:
    return product, (data.float().unflatten(1, (-1, BLOCK)) * scale[:, :, None]).sum((1, 2))


def _accumulate(product: Tensor, total: Tensor) -> Results:
    return (total.add_(product),)


def _fused(a: QuantizedTensor, b: QuantizedTensor, epilogue: Epilogue, extras: Results) -> Results:
    return gemm(a, b, epilogue=epilogue), *extras


def _unfused(a: QuantizedTensor, b: QuantizedTensor, rest: Callable[..., Results], *arguments: Tensor) -> Results:
    backend = explain_gemm(a, b, backend="cublaslt").backend
    return rest(gemm(a, b, backend=backend), *arguments)


def epilogue_suite(rounds: int) -> Iterator[Row]:
    """The unfused form is cuBLASLt, where that runs, and then one compiled pass. In GPU time."""
    rows = []
    for m, n, k in GEMM_SHAPES:
        w = random(n, k) / k**0.5
        a, tiles, subchannels = _ROWS.quantize(random(m, k)), _TILES.quantize(w), _ROWS.quantize(w)
        bias, before, total = random(n), random(m, n), random(m, n)
        kept, wide_total, column_sums, row_sums = random(m, n), total.float(), bias.float(), random(m).float()
        # The epilogues of a weight's gradient get its scales.
        cases: dict[str, tuple[QuantizedTensor, Epilogue, Results, Callable[..., Results], Results]] = {
            "Bias": (tiles, Bias(bias), (), _bias, (bias,)),
            "Gelu": (tiles, Gelu(bias), (), _gelu, (bias,)),
            "Gelu, with its argument": (tiles, Gelu(bias, kept), (kept,), _gelu_and_argument, (bias,)),
            "DGelu, with column sums": (tiles, DGelu(before, column_sums), (column_sums,), _dgelu, (before,)),
            "Accumulate": (tiles, Accumulate(total), (), _accumulate, (total.clone(),)),
            "1x128 Accumulate, float32": (subchannels, Accumulate(wide_total), (), _accumulate, (total.float(),)),
            "1x128 BiasGrad": (subchannels, BiasGrad(row_sums), (row_sums,), _bias_grad, (a.data, a.scale)),
        }
        for name, (b, epilogue, extras, rest, arguments) in cases.items():
            compiled = torch.compile(rest, dynamic=False, fullgraph=True)
            fused, unfused = partial(_fused, a, b, epilogue, extras), partial(_unfused, a, b, compiled, *arguments)
            check(name, fused(), unfused(), 0.01)
            seconds = race({"unfused": graphed(unfused), name: graphed(fused)}, rounds)
            rows += speed_rows(f"M {m}, N {n}, K {k}", seconds)
    yield from rows + geometric_means("geometric mean", rows)
