"""Train a small transformer in FP8 with a plain PyTorch loop and gradient accumulation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantlib as ql

VOCABULARY, WIDTH, HEADS = 64, 128, 4
STEPS, MICRO_BATCHES = 20, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def counting(sequences: int, length: int, device: str) -> Tensor:
    """Stands in for a data loader: each sequence counts up from a random token."""
    return ((torch.randint(VOCABULARY, (sequences, 1)) + torch.arange(length)) % VOCABULARY).to(device)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"  # A CPU emulates FP8.
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model.to(device)
    print(ql.convert(model, ql.BlockScaling()))  # It leaves the output head in high precision.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    losses = []
    for step in range(1, STEPS + 1):
        total = torch.zeros((), device=device)
        for _ in range(MICRO_BATCHES):
            tokens = counting(4, 17, device)
            with torch.autocast(device, torch.bfloat16):  # The precision of everything that is not FP8.
                logits = model(tokens[:, :-1])
                loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / MICRO_BATCHES
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
        if step % 5 == 0:
            print(f"step {step:2}: loss {losses[-1]:.3f}")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
