"""The suite that races DeepGEMM, in GPU time, with 1x128 by 128x128 scales and its fastest settings."""

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import quantlib as ql
from quantlib.cli.bench import inputs, moe, published
from quantlib.cli.bench.driver import Candidate, Case, Measurement, Suite, Timing, mean_speeds
from quantlib.cli.bench.gemm import GEMM_SHAPES
from quantlib.cli.bench.inputs import random
from quantlib.cli.harness.timing import Thunk, repeat_call
from quantlib.cli.harness.workloads.base import BY_1X128, BY_128X128
from quantlib.formats import BLOCK

LARGE_SHAPES = (*GEMM_SHAPES, (6144, 5120, 3584))
FEW_WAVES = (2048, 2560, 4096), (2048, 2560, 9728)  # Qwen3-4B's o and down for one sequence
_CALLS = 8  # in a graph, so that each may start while the one before it ends


def model_shapes() -> Iterator[tuple[str, tuple[int, int, int]]]:
    """The forward GEMMs of each model's block, in the first of its rows that counts in the `models` suite's mean."""
    for name, rows in published.ROWS.items():
        for sequences in [count for count, counts in rows.items() if counts][:1]:
            sizes, tokens = published.MODELS[name], sequences * published.CONTEXT
            width, hidden = sizes.hidden_size, sizes.intermediate_size
            queries, keys = (heads * sizes.head_dim for heads in (sizes.num_attention_heads, sizes.num_key_value_heads))
            yield f"{name} qkv", (tokens, queries + 2 * keys, width)
            yield f"{name} o", (tokens, width, queries)
            yield f"{name} gate and up", (tokens, 2 * hidden, width)
            yield f"{name} down", (tokens, width, hidden)


def _case(name: str, theirs: Any, a: ql.QuantizedTensor, b: ql.QuantizedTensor, ours: Thunk, *groups: Tensor) -> Case:
    """DeepGEMM gets its scales in the layouts that it reads, so that it has no pass of its own over them."""
    out = torch.empty(a.shape[0], b.shape[-2], **inputs.bf16())
    left = a.data, a.scale.T.contiguous().T
    right = b.data, b.scale.contiguous().view(*b.shape[:-2], -1, a.scale.shape[1])

    def run_theirs() -> Tensor:
        theirs(left, right, out, *groups, compiled_dims="nk")
        return out

    calls = {"DeepGEMM": run_theirs, "quantlib": ours}
    candidates = {key: Candidate(repeat_call(call, _CALLS), probe=call) for key, call in calls.items()}
    timing = Timing(clock="gpu", unit="us", per=_CALLS)
    return Case(f"{name}: {a.shape[0]}, {out.shape[1]}, {a.shape[1]}", candidates, 0.01, [timing], reference=run_theirs)


def _dense_case(deep_gemm: Any, name: str, m: int, n: int, k: int) -> Case:
    a, b = BY_1X128.quantize(random(m, k)), BY_128X128.quantize(random(n, k))
    return _case(name, deep_gemm.fp8_gemm_nt, a, b, partial(ql.gemm, a, b))


def _grouped_case(deep_gemm: Any, name: str, tokens: int, n: int, k: int) -> Case:
    """The experts of Qwen3-30B-A3B under an even router, with each group padded to 128 rows as DeepGEMM needs."""
    count, device = moe.QWEN3["num_experts"], inputs.DEVICE
    choices = torch.rand(tokens, count, device=device).topk(moe.QWEN3["num_experts_per_tok"]).indices
    lengths = (choices.flatten().bincount(minlength=count) + BLOCK - 1) // BLOCK * BLOCK
    owners = torch.arange(count, device=device, dtype=torch.int32).repeat_interleave(lengths)
    a, b = BY_1X128.quantize(random(len(owners), k)), BY_128X128.quantize(random(count, n, k))
    ours = partial(ql.grouped_gemm, a, b, lengths.cumsum(0))
    return _case(f"{name}, {tokens} tokens", deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, b, ours, owners)


def _mean_and_worst(rows: list[Measurement]) -> Iterator[Measurement]:
    ours = [row for row in rows if row.candidate == "quantlib"]
    for mean in mean_speeds(ours, f"geometric mean of those {len(ours)}"):
        yield from (mean, mean._replace(case="the worst of them", ratio=min(row.ratio for row in ours)))


def deep_gemm_suite() -> Suite:
    (deep_gemm := importlib.import_module("deep_gemm")).set_pdl(True)
    for shape in LARGE_SHAPES:
        yield _dense_case(deep_gemm, "large", *shape)
    yield _mean_and_worst
    for name, shape in model_shapes():
        yield _dense_case(deep_gemm, name, *shape)
    yield _mean_and_worst
    for shape in FEW_WAVES:
        yield _dense_case(deep_gemm, "few waves", *shape)
    yield _mean_and_worst
    width, hidden = moe.QWEN3["hidden_size"], moe.QWEN3["moe_intermediate_size"]
    for tokens in moe.TOKENS:
        yield _grouped_case(deep_gemm, "experts' gate and up", tokens, 2 * hidden, width)
        yield _grouped_case(deep_gemm, "experts' down", tokens, width, hidden)
    yield _mean_and_worst
