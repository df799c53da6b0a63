"""Suites that race the dispatcher's choice against cuBLASLt, and few rows against bf16. All in GPU time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from quantlib.cli.bench.kernels import random
from quantlib.cli.bench.race import Call, Row, check, geometric_means, graphed, race, speed_rows
from quantlib.formats import block_name
from quantlib.matmul.api import explain_gemm, gemm
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer

_ROWS, _TILES = SubchannelQuantizer(), BlockQuantizer()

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

FEW_ROWS = (1, 4, 16, 32, 64, 128)
WEIGHT_SHAPES = ((14336, 4096), (4096, 14336))

# A model's layers push each other's weights out of L2, so a graph goes through copies that together exceed it.
_ROTATED_BYTES, _MOST_COPIES = 2**28, 16


def _copies(n: int, k: int) -> int:
    return max(min(_ROTATED_BYTES // (n * k), _MOST_COPIES), 1)


def _over(weights: Sequence[Any], product: Callable[[Any], object]) -> Call:
    def run() -> None:
        for weight in weights:
            product(weight)

    return graphed(run)


def _rows(case: str, seconds: dict[str, float]) -> list[Row]:
    return [row._replace(value=1e6 * seconds[row.candidate], unit="us") for row in speed_rows(case, seconds)]


def shapes_suite(rounds: int) -> Iterator[Row]:
    """Products from real models: cuBLASLt where that runs, and then the automatic choice if that is another."""
    ours = []
    for shapes, quantizer in ((FORWARD_SHAPES, _TILES), (GRADIENT_SHAPES, _ROWS)):
        for name, (m, n, k) in shapes.items():
            x, w = random(m, k), random(n, k)
            a, weights = _ROWS.quantize(x), [quantizer.quantize(w) for _ in range(_copies(max(m, n), k))]
            explanation, calls = explain_gemm(a, weights[0]), {}
            for backend in dict.fromkeys(("cublaslt", explanation.backend or "")):
                if explanation.refusals.get(backend) is None:
                    check(name, [gemm(a, weights[0], backend=backend)], [x @ w.T], 0.05)
                    calls[backend] = _over(weights, partial(gemm, a, backend=backend))
            seconds = {backend: time / len(weights) for backend, time in race(calls, rounds).items()}
            rows = _rows(f"{name}: {m}, {n}, {k}, {block_name(quantizer.block)}", seconds)
            ours += [row._replace(candidate="geometric mean") for row in rows[1:]]
            yield from rows
    if ours:
        (mean,) = geometric_means(f"the {len(ours)} that do not go to cuBLASLt", ours)
        yield from (mean, mean._replace(candidate="worst", ratio=min(row.ratio for row in ours)))


def decode_suite(rounds: int) -> Iterator[Row]:
    """Few rows against a weight that is already quantized. Quantizing the rows counts."""
    for n, k in WEIGHT_SHAPES:
        wide = [random(n, k) for _ in range(_copies(n, k))]
        weights, rows = [_TILES.quantize(w) for w in wide], []
        for m in FEW_ROWS:
            x = random(m, k)
            check(f"{m} rows", [gemm(_ROWS.quantize(x), weights[0])], [x @ wide[0].T], 0.05)
            calls = {
                "bf16": _over(wide, partial(torch.nn.functional.linear, x)),
                "quantlib": _over(weights, partial(lambda x, weight: gemm(_ROWS.quantize(x), weight), x)),
            }
            seconds = {name: time / len(wide) for name, time in race(calls, rounds).items()}
            rows += _rows(f"M {m}, N {n}, K {k}", seconds)
        yield from rows + geometric_means("geometric mean up to 64 rows", rows[: 2 * sum(m <= 64 for m in FEW_ROWS)])
