"""Suites for mixtures of experts: the grouped GEMM, `GroupedLinear`, and one expert block of Qwen3-30B-A3B."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantlib as ql
from quantlib._compat.cuda import scaled_grouped_mm
from quantlib._compat.transformers import (
    experts_implementation,
)
from quantlib.cli.bench import inputs
from quantlib.cli.bench.baselines import may_fail
from quantlib.cli.bench.driver import MEMORY_AND_SPEED, Case, Suite, Timing, compare
from quantlib.cli.bench.inputs import bf16, random, training_step
from quantlib.cli.bench.models import saved_mebibytes, shared_copy
from quantlib.cli.harness.timing import Thunk
from quantlib.cli.harness.workloads.base import BY_1X128, BY_128X128
from quantlib.formats import E4M3

ROWS, N, K = 32768, 2816, 2048
TOKENS = 16384, 4096
QWEN3 = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}

_RECIPES = {"BlockScaling": ql.BlockScaling(), "tile_wgrad": ql.BlockScaling(tile_wgrad=True)}


def _offsets(groups: int, routing: str) -> Tensor:
    """The offsets. Uneven groups have 0.5 to 1.5 of the mean, and skewed ones follow Zipf's law in a random order."""
    generator = torch.Generator().manual_seed(0)
    shares = {
        "even": torch.ones(groups),
        "uneven": 0.5 + torch.rand(groups, generator=generator),
        "skewed": 1 / (1 + torch.randperm(groups, generator=generator)),
    }[routing].double()
    return (shares.cumsum(0) / shares.sum() * ROWS).round().to(inputs.DEVICE, torch.int32)


def _case(groups: int, routing: str) -> str:
    return f"{groups} {routing} groups, {ROWS} rows, N {N}, K {K}"


def _rowwise(x: Tensor, w: Tensor, offsets: Tensor) -> Thunk:
    a, b = ql.RowQuantizer(dtype=E4M3).quantize(x), ql.RowQuantizer(dtype=E4M3).quantize(w)
    scales = a.scale.flatten(), b.scale.reshape(w.shape[:2])
    return partial(scaled_grouped_mm, a.data, b.data.mT, *scales, offsets, out_dtype=torch.bfloat16)


def gemm_suite() -> Suite:
    """The GEMM on quantized operands. Each call of `grouped_gemm` checks its offsets and plans its tiles."""
    for groups, routing in ((16, "even"), (16, "uneven"), (128, "skewed")):
        x, w, offsets = random(ROWS, K), random(groups * N, K).view(groups, N, K), _offsets(groups, routing)
        a, b = BY_1X128.quantize(x), BY_128X128.quantize(w)
        calls: dict[str, Thunk] = {
            "bf16": partial(F.grouped_mm, x, w.mT, offs=offsets),
            "quantlib": partial(ql.grouped_gemm, a, b, offsets),
            "quantlib, triton": partial(ql.grouped_gemm, a, b, offsets, backend="triton"),
        }
        with may_fail("PyTorch's rowwise FP8"):
            (rowwise := _rowwise(x, w, offsets))()
            calls["PyTorch's rowwise FP8"] = rowwise
        yield Case(_case(groups, routing), calls, 0.05)


def _bf16_linear(weight: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return F.grouped_mm(x, weight.mT, offs=offsets)


def linear_suite() -> Suite:
    """Forward and backward, beside PyTorch's grouped matmul with its own backward."""
    for groups, routing in ((16, "uneven"), (128, "skewed")):
        layer = ql.GroupedLinear(groups, K, N, **bf16())
        forwards: dict[str, Any] = {"bf16": partial(_bf16_linear, layer.weight), "no recipe": layer}
        forwards |= {name: ql.fp8_recipe(recipe)(layer) for name, recipe in _RECIPES.items()}
        x, grad, offsets = random(ROWS, K).requires_grad_(), random(ROWS, N), _offsets(groups, routing)
        steps = {name: training_step(f, (x, offsets), (x, layer.weight), grad) for name, f in forwards.items()}
        cached = copy.deepcopy(layer)
        cached.recipe = _RECIPES["tile_wgrad"]
        steps["tile_wgrad, weight already quantized"] = training_step(cached, (x, offsets), (x, cached.weight), grad)
        with ql.quantize_once(cached):
            yield Case(_case(groups, routing), steps, 0.05)
        yield Case("the same, as a CUDA graph", steps, metrics=[Timing(clock="gpu", only=("bf16", *_RECIPES))])


def block_suite() -> Suite:
    """transformers' block with its router, in bf16, under the implementation that a loaded model gets."""
    from transformers import AutoModel, Qwen3MoeConfig

    config = Qwen3MoeConfig(**QWEN3, norm_topk_prob=True, num_hidden_layers=1, vocab_size=8, num_attention_heads=16)
    with torch.device(inputs.DEVICE):
        original = AutoModel.from_config(config, dtype=torch.bfloat16).train()
    torch.compiler.reset()
    stock, name = original.layers[0].mlp, f"transformers' {experts_implementation(config)}"
    blocks = {f"{name}, compiled": torch.compile(stock, fullgraph=True, dynamic=False), name: stock}
    for key, recipe in _RECIPES.items():
        ql.convert(model := shared_copy(original), recipe)
        blocks[key] = model.layers[0].mlp
    for tokens in TOKENS:
        x, grad = (random(1, tokens, config.hidden_size) for _ in range(2))
        leaves, case = [x.requires_grad_(), *stock.parameters()], f"Qwen3-30B-A3B's block, {tokens} tokens"
        steps = {key: training_step(block, [x], leaves, grad) for key, block in blocks.items()}
        yield Case(case, steps, 0.1, MEMORY_AND_SPEED, steps[name])
        saved = {key: saved_mebibytes(block, x) for key, block in blocks.items()}
        yield from compare(f"{case}, saved for backward", saved, "MiB", "memory")
