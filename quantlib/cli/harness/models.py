"""The models that the commands train and time, and their losses in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlib._compat.autograd import apply_function
from quantlib.cli.common import UsageError
from quantlib.modules.parallel.overlap.concat_weights import split_outputs
from quantlib.recipes.recipe import Recipe

CHUNK_COUNTS = 1, 2, 4, 8
_HEAD_WIDTH, _LLAMA_HEAD_WIDTH = 64, 128


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).unbind(2)
        q, k, v = (head.transpose(1, 2) for head in heads)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """A byte-level transformer. Nothing in it knows about FP8."""

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(_TransformerBlock(width) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits (batch, length, 256) for bytes (batch, length)."""
        return self.head(self.norm(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]])))


def next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The loss of a `Transformer` or a Hugging Face model, on tokens (batch, length + 1)."""
    output = model(windows[:, :-1])
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """What `linear_cross_entropy` computes, unfused."""
    return F.cross_entropy((hidden @ weight.T).float(), labels)


def causal_head_loss(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    """`head_loss` for a causal language model, on (batch, context) tokens."""
    return head_loss(hidden.flatten(0, 1), weight, F.pad(tokens[:, 1:], (0, 1), value=-100).flatten())


class LlamaSizes(NamedTuple):
    """The sizes of Llama 3 70B, with one sequence."""

    tokens: int = 8192
    width: int = 8192
    hidden: int = 28672
    key_heads: int = 8

    def shard_widths(self, ranks: int) -> tuple[int, int, int]:
        """A rank's widths of the queries, of the keys and of the MLP."""
        if self.key_heads % ranks:
            raise UsageError(f"{ranks} ranks do not divide the model's {self.key_heads} key heads. Use 1, 2, 4 or 8.")
        return self.width // ranks, self.key_heads * _LLAMA_HEAD_WIDTH // ranks, self.hidden // ranks


LLAMA_70B = LlamaSizes()


class _GatherOrScatterFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collectives: Any, gathers: bool) -> Tensor:
        ctx.collectives, ctx.gathers = collectives, gathers
        if gathers:
            return collectives.all_gather(x).flatten(0, 1).detach()
        out = x.new_empty(len(x) // collectives.size, x.shape[1])
        collectives.start_reduce_scatter(out, x.contiguous()).wait()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _GatherOrScatterFn.apply(grad, ctx.collectives, not ctx.gathers), None, None


class ParallelLayer:
    """One rank's part of a Llama layer with tensor and sequence parallelism, less rotary embedding and norm weights."""

    def __init__(self, sizes: LlamaSizes, ranks: int, device: str) -> None:
        (queries, keys, hidden), width, self._ranks = sizes.shard_widths(ranks), sizes.width, ranks
        shapes = [(rows, width) for rows in (queries, keys, keys, hidden, hidden)] + [(width, queries), (width, hidden)]
        normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
        self.weights = [(normal(shape) / width**0.5).requires_grad_() for shape in shapes]
        self._x, self._grad = (normal(sizes.tokens // ranks, width) for _ in range(2))
        self._x.requires_grad_()

    def _step(self, gather_gemm: Callable[..., Sequence[Tensor]], gemm_scatter: Callable[..., Tensor]) -> list[Tensor]:
        x, weights = self._x, self.weights
        projections = gather_gemm(F.rms_norm(x, x.shape[1:]), weights[:3])
        q, k, v = (part.unflatten(1, (-1, _LLAMA_HEAD_WIDTH)).transpose(0, 1)[None] for part in projections)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + gemm_scatter(attended[0].transpose(0, 1).flatten(1), weights[5])
        gate, up = gather_gemm(F.rms_norm(x, x.shape[1:]), weights[3:5])
        y = x + gemm_scatter(F.silu(gate) * up, weights[6])
        return [y.detach(), *torch.autograd.grad(y, [self._x, *weights], self._grad)]

    def step(self, group: str, recipe: Recipe | None, gathers: int, scatters: int) -> list[Tensor]:
        """The output, and the gradients of the input and of the weights."""
        # PyTorch may lack torch.distributed.
        from quantlib.modules.parallel.overlap import functions

        def run(gather: bool, x: Tensor, *weights: Tensor) -> Tensor:
            linear = functions.plan_shards("ParallelLayer", recipe, x, weights, None)
            plan = functions.OverlapPlan(gather, linear, 1, gathers, scatters, self._ranks, group)
            return apply_function(functions.OverlapFn, plan, x, None, *weights)

        def gather_gemm(x: Tensor, weights: list[Tensor]) -> Any:
            return split_outputs(run(True, x, *weights), [len(weight) for weight in weights])

        return self._step(gather_gemm, partial(run, False))

    def bf16_step(self, group: str) -> list[Tensor]:
        """The same in bf16, with the collectives and GEMMs of PyTorch's sequence parallelism, one after the other."""
        from quantlib.modules.core.collectives import collectives_of

        collectives = collectives_of(group)

        def gather_gemm(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
            full = _GatherOrScatterFn.apply(x, collectives, True)
            return [F.linear(full, weight) for weight in weights]

        return self._step(gather_gemm, lambda x, w: _GatherOrScatterFn.apply(F.linear(x, w), collectives, False))
