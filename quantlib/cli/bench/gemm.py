"""Suites for the quantizers and the GEMM on their own."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantlib as ql
from quantlib.cli.bench.driver import Candidate, Case, Measurement, Suite, Timing, mean_speeds
from quantlib.cli.bench.inputs import random
from quantlib.cli.harness.timing import Thunk
from quantlib.cli.harness.workloads.base import BY_1X32, BY_1X128, BY_128X128, SHARED
from quantlib.formats import BLOCK, block_name
from quantlib.matmul.epilogues import Epilogue
from quantlib.quantize.quantizer import in_mx_layout, quantize_orientations
from quantlib.tensor import buffers_of

QUANTIZE_SHAPE = (16384, 14336)
GEMM_SHAPES = ((8192, 4096, 4096), (8192, 14336, 4096), (8192, 4096, 14336))

# (M, N, K) of a forward or an input's gradient, with 128x128 scales on `b`.
FORWARD_SHAPES = {
    "Llama 3 8B q": (8192, 4096, 4096),
    "Llama 3 8B k": (8192, 1024, 4096),
    "Llama 3 8B k, input gradient": (8192, 4096, 1024),
    "Llama 3 8B gate, ragged": (5743, 14336, 4096),
    "Llama 3 8B down, short prompt": (333, 4096, 14336),
    "Llama 3 8B gate, decoding": (1, 14336, 4096),
    "Llama 3 8B k, decoding": (8, 1024, 4096),
    "Llama 3 8B gate, 128 sequences": (128, 14336, 4096),
    "Llama 3 70B down": (4096, 8192, 28672),
    "Llama 3 70B gate, decoding": (48, 28672, 8192),
    "Llama 3 70B gate, 8 sequences": (8, 28672, 8192),
    "Llama 2 7B gate": (4096, 11008, 4096),
    "Qwen2.5 7B gate": (3000, 18944, 3584),
    "Qwen2.5 7B k": (2048, 512, 3584),
    "Qwen3 0.6B down": (16384, 1024, 3072),
    "Qwen3 4B down": (2048, 2560, 9728),
    "Gemma 2 9B down, decoding": (100, 3584, 14336),
    "DeepSeek-V3 kv_a": (4096, 576, 7168),
    "DeepSeek-V3 kv_b": (4096, 32768, 512),
    "DeepSeek-V3 q_b, decoding": (64, 24576, 1536),
    "GPT-2 c_fc": (8192, 3072, 768),
    "GPT-2 head": (4096, 50257, 768),
    "GPT-2 XL c_attn": (1024, 4800, 1600),
    "SmolLM2-135M q": (2048, 576, 576),
    "ViT-L fc1": (12608, 4096, 1024),
    "BERT-small query": (1024, 512, 512),
    "MiniLM intermediate": (256, 1536, 384),
}
# (out, in, tokens) of a weight's gradient, with 1x128 scales on `b`.
GRADIENT_SHAPES = {
    "Llama 3 8B gate, weight gradient": (14336, 4096, 8192),
    "Llama 3 8B k, weight gradient": (1024, 4096, 5743),
    "GPT-2 c_fc, weight gradient": (3072, 768, 8192),
    "Qwen3 0.6B gate, weight gradient": (3072, 1024, 16384),
}

DECODE_ROWS = (1, 4, 16, 32, 64, 128)
WEIGHT_SHAPES = ((14336, 4096), (4096, 14336))

# A model's layers push each other's weights out of L2, so a graph goes through copies that together exceed it.
_ROTATED_BYTES, _MOST_COPIES = 2**28, 16

_Tensors = tuple[Tensor, ...]


def _copies(n: int, k: int) -> int:
    return max(min(_ROTATED_BYTES // (n * k), _MOST_COPIES), 1)


def _dequantize(quantize: Thunk) -> list[Tensor]:
    return [result.dequantize(torch.bfloat16) for result in quantize()]


def quantize_suite() -> Suite:
    """Bytes read and written each second, beside a device-to-device copy."""
    x, fp32_scales = random(*QUANTIZE_SHAPE), ql.SubchannelQuantizer(pow2=False)
    as_mx, _ = in_mx_layout((BY_1X128, BY_1X128))
    candidates = {"copy": Candidate(partial(torch.empty_like(x).copy_, x))}
    gigabytes = {"copy": 2 * x.nbytes / 1e9}
    for name, source, quantize in (
        ("1x128 with transpose", x, BY_1X128.quantize_with_transpose),
        ("128x128 with transpose", x, BY_128X128.quantize_with_transpose),
        ("1x128 alone", x, lambda tensor: (BY_1X128.quantize(tensor),)),
        ("1x128 with transpose, from float32", x.float(), BY_1X128.quantize_with_transpose),
        ("1x128 with transpose, pow2=False", x, fp32_scales.quantize_with_transpose),
        ("1x128 alone, pow2=False", x, lambda tensor: (fp32_scales.quantize(tensor),)),
        ("MXFP8 with transpose", x, BY_1X32.quantize_with_transpose),
        ("1x128 with transpose, in MXFP8's layout", x, as_mx.quantize_with_transpose),
        ("row with transpose", x, ql.RowQuantizer().quantize_with_transpose),
        ("tensor with transpose", x, ql.TensorQuantizer().quantize_with_transpose),
    ):
        call = partial(quantize, source)
        written = [data.nbytes + scale.nbytes for data, scale in map(buffers_of, call())]
        candidates[name] = Candidate(call, 0.03, [x, x.T][: len(written)].copy, partial(_dequantize, call))
        gigabytes[name] = (source.nbytes + sum(written)) / 1e9
    bandwidth = Timing(unit="GB/s", compared="bandwidth", work=gigabytes)
    yield Case(f"{x.shape[0]} x {x.shape[1]}", candidates, metrics=[bandwidth])


def _means_and_hopper_over_cublaslt(rows: list[Measurement]) -> Iterator[Measurement]:
    yield from (means := mean_speeds(rows))
    ratios = {row.candidate: row.ratio for row in means}
    for row in means:
        if row.candidate.startswith("hopper") and (vendor := ratios.get(row.candidate.replace("hopper", "cublaslt"))):
            yield row._replace(case="the same, over cublaslt", ratio=row.ratio / vendor)


def gemm_suite() -> Suite:
    for m, n, k in GEMM_SHAPES:
        x, w = random(m, k), random(n, k)
        rows, calls = BY_1X128.quantize(x), {"bf16": Candidate(partial(torch.mm, x, w.T))}
        for scales, a, b in (
            ("1x128 by 128x128", rows, BY_128X128.quantize(w)),
            ("1x128 by 1x128", rows, BY_1X128.quantize(w)),
            ("MXFP8", BY_1X32.quantize(x), BY_1X32.quantize(w)),
        ):
            for backend in ("hopper", "cublaslt", "triton"):
                if ql.explain_gemm(a, b, backend=backend).backend is not None:
                    calls[f"{backend} {scales}"] = Candidate(partial(ql.gemm, a, b, backend=backend), refusable=True)
        flops = Timing(unit="TFLOP/s", work=dict.fromkeys(calls, 2 * m * n * k / 1e12))
        yield Case(f"M {m}, N {n}, K {k}", calls, 0.05, [flops])
    yield _means_and_hopper_over_cublaslt


def _with_outliers(x: Tensor, share: float) -> Tensor:
    """A copy, in which this share of the tiles has one value too large for the tile to share a scale."""
    corners = (result := x.clone())[::BLOCK, ::BLOCK]
    corners += 1e5 * (torch.rand_like(corners, dtype=torch.float32) < share)
    return result


def wgrad_suite() -> Suite:
    """The weight gradient's GEMM, with the saved input as each recipe quantizes it."""
    for tokens, n, k in GEMM_SHAPES:
        grad_t, x_t = random(n, tokens), random(k, tokens)
        a, candidates = BY_1X128.quantize(grad_t), {}
        for name, quantizer, share in (
            ("tile_wgrad", BY_128X128, 0.0),
            ("default", SHARED, 0.0),
            ("default, outliers in 3% of tiles", SHARED, 0.03),
            ("default, outliers in all", SHARED, 1.0),
            ("no shared scales", BY_1X128, 0.0),
        ):
            saved = _with_outliers(x_t, share)
            candidates[name] = Candidate(
                partial(ql.gemm, a, *quantize_orientations(saved, quantizer, None)),
                0.05,
                partial(torch.mm, grad_t, saved.T),
            )
        flops = Timing(unit="TFLOP/s", work=dict.fromkeys(candidates, 2 * tokens * n * k / 1e12))
        yield Case(f"out {n}, in {k}, {tokens} tokens", candidates, metrics=[flops])
    yield mean_speeds


def _over(weights: Sequence[Any], multiply: Callable[[Any], Tensor]) -> Candidate:
    """A candidate that is timed on all the copies of a weight, and checked on the first."""

    def run() -> None:
        for weight in weights:
            multiply(weight)

    return Candidate(run, probe=partial(multiply, weights[0]))


def _lead_over_cublaslt(rows: list[Measurement]) -> Iterator[Measurement]:
    ours = [row._replace(candidate="geometric mean") for old, row in itertools.pairwise(rows) if old.case == row.case]
    for mean in mean_speeds(ours, f"the {len(ours)} that do not go to cuBLASLt"):
        yield from (mean, mean._replace(candidate="worst", ratio=min(row.ratio for row in ours)))


def shapes_suite() -> Suite:
    """GEMMs from real models: cuBLASLt where that runs, and then the automatic choice if that is another."""
    for shapes, quantizer in ((FORWARD_SHAPES, BY_128X128), (GRADIENT_SHAPES, BY_1X128)):
        for name, (m, n, k) in shapes.items():
            x, w = random(m, k), random(n, k)
            a, weights = BY_1X128.quantize(x), [quantizer.quantize(w) for _ in range(_copies(max(m, n), k))]
            explanation = ql.explain_gemm(a, weights[0])
            candidates = {
                backend: _over(weights, partial(ql.gemm, a, backend=backend))
                for backend in ("cublaslt", explanation.backend or "")
                if explanation.refusals.get(backend) is None
            }
            case = f"{name}: {m}, {n}, {k}, {block_name(quantizer.block)}"
            timing = Timing(clock="gpu", unit="us", per=len(weights))
            yield Case(case, candidates, 0.05, [timing], reference=partial(F.linear, x, w))
    yield _lead_over_cublaslt


def decode_suite() -> Suite:
    """A small M against a weight that is already quantized. Quantizing the input counts."""
    for n, k in WEIGHT_SHAPES:
        weights = [random(n, k) for _ in range(_copies(n, k))]
        quantized, timing = [BY_128X128.quantize(w) for w in weights], Timing(clock="gpu", unit="us", per=len(weights))
        for m in DECODE_ROWS:
            x = random(m, k)
            candidates = {
                "bf16": _over(weights, partial(F.linear, x)),
                "quantlib": _over(quantized, partial(lambda x, weight: ql.gemm(BY_1X128.quantize(x), weight), x)),
            }
            yield Case(f"M {m}, N {n}, K {k}", candidates, 0.05, [timing], reference=candidates["bf16"].probe)
        yield lambda rows: mean_speeds(rows[: 2 * sum(m <= 64 for m in DECODE_ROWS)], "geometric mean up to 64 rows")


def _bias(out: Tensor, bias: Tensor) -> _Tensors:
    return (out + bias,)


def _gelu(out: Tensor, bias: Tensor) -> _Tensors:
    return (F.gelu(out + bias),)


def _gelu_and_argument(out: Tensor, bias: Tensor) -> _Tensors:
    before = out + bias
    return F.gelu(before), before


def _dgelu(out: Tensor, before: Tensor) -> _Tensors:
    grad = torch.ops.aten.gelu_backward(out, before)
    return grad, grad.sum(0, dtype=torch.float32)


def _bias_grad(out: Tensor, data: Tensor, scale: Tensor) -> _Tensors:
    return out, (data.float().unflatten(1, (-1, BLOCK)) * scale[:, :, None]).sum((1, 2))


def _accumulate(out: Tensor, total: Tensor) -> _Tensors:
    return (total.add_(out),)


def _fused(a: ql.QuantizedTensor, b: ql.QuantizedTensor, epilogue: Epilogue, extras: _Tensors) -> _Tensors:
    return ql.gemm(a, b, epilogue=epilogue), *extras


def _unfused(
    a: ql.QuantizedTensor, b: ql.QuantizedTensor, rest: Callable[..., _Tensors], *arguments: Tensor
) -> _Tensors:
    backend = ql.explain_gemm(a, b, backend="cublaslt").backend
    return rest(ql.gemm(a, b, backend=backend), *arguments)


def epilogue_suite() -> Suite:
    """Each fused epilogue, beside cuBLASLt, where that runs, followed by one compiled pass."""
    for m, n, k in GEMM_SHAPES:
        w = random(n, k) / k**0.5
        a, tiles, subchannels = BY_1X128.quantize(random(m, k)), BY_128X128.quantize(w), BY_1X128.quantize(w)
        bias, before, total = random(n), random(m, n), random(m, n)
        kept, fp32_total, column_sums, row_sums = random(m, n), total.float(), bias.float(), random(m).float()
        # The epilogues of a weight's gradient get its scales.
        cases: dict[str, tuple[ql.QuantizedTensor, Epilogue, _Tensors, Callable[..., _Tensors], _Tensors]] = {
            "Bias": (tiles, ql.Bias(bias), (), _bias, (bias,)),
            "Gelu": (tiles, ql.Gelu(bias), (), _gelu, (bias,)),
            "Gelu, with its argument": (tiles, ql.Gelu(bias, kept), (kept,), _gelu_and_argument, (bias,)),
            "DGelu, with column sums": (tiles, ql.DGelu(before, column_sums), (column_sums,), _dgelu, (before,)),
            "Accumulate": (tiles, ql.Accumulate(total), (), _accumulate, (total.clone(),)),
            "1x128 Accumulate, float32": (subchannels, ql.Accumulate(fp32_total), (), _accumulate, (total.float(),)),
            "1x128 BiasGrad": (subchannels, ql.BiasGrad(row_sums), (row_sums,), _bias_grad, (a.data, a.scale)),
        }
        for name, (b, epilogue, extras, rest, arguments) in cases.items():
            compiled = torch.compile(rest, dynamic=False, fullgraph=True)
            fused, unfused = partial(_fused, a, b, epilogue, extras), partial(_unfused, a, b, compiled, *arguments)
            # Only the fused one is checked, so that each has accumulated once when they are compared.
            candidates = {"unfused": Candidate(unfused), name: Candidate(fused, 0.01)}
            yield Case(f"M {m}, N {n}, K {k}", candidates, metrics=[Timing(clock="gpu")])
    yield mean_speeds
