"""The byte-level transformer that the demo trains and the benchmark measures. Nothing in it knows about FP8."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).unbind(2)
        q, k, v = (head.transpose(1, 2) for head in heads)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, 256, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits (batch, length, 256) for bytes (batch, length)."""
        return self.head(self.norm(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]])))


def next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """For this module's transformer or a Hugging Face one, on tokens (batch, length + 1)."""
    output = model(windows[:, :-1])
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())
