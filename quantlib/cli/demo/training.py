"""One training run."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from quantlib.cli.arguments import UsageError
from quantlib.cli.transformer import next_token_loss
from quantlib.recipes.context import fp8_recipe

_FEWEST_TOKENS = 64
_HELD_OUT_BATCHES = 4


@dataclass(frozen=True)
class Plan:
    steps: int
    batch: int
    context: int
    learning_rate: float


@dataclass(frozen=True)
class Data:
    """Tokens, as (batches, windows, context + 1)."""

    training: Tensor
    held_out: Tensor

    @property
    def tokens_per_step(self) -> int:
        return self.training[0, :, 1:].numel()


@dataclass(frozen=True)
class Run:
    losses: list[float]
    held_out_loss: float
    tokens_per_second: float


def split(tokens: Tensor, plan: Plan) -> Data:
    """Cut the text into windows, hold up to a tenth out, and deal the rest into batches, repeating it if need be."""
    if len(tokens) < _FEWEST_TOKENS:
        raise UsageError(f"the text has {len(tokens)} tokens, and training needs {_FEWEST_TOKENS}. Give a longer one.")
    length = min(plan.context + 1, len(tokens) // 4)
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held = max(1, min(len(windows) // 10, _HELD_OUT_BATCHES * plan.batch))
    batch = min(plan.batch, held)
    held_out, rest = windows[: held // batch * batch].view(-1, batch, length), windows[held:]
    return Data(rest[torch.arange(plan.steps * plan.batch) % len(rest)].view(plan.steps, plan.batch, length), held_out)


def _schedule(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / (0.2 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def train(model: nn.Module, data: Data, plan: Plan, title: str, fp8: bool) -> Run:
    """Float32 weights; on a GPU, under bfloat16 autocast. Both precisions get the same batches and the same seed."""
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), plan.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _schedule(step, plan.steps))
    torch.manual_seed(0)

    def loss_of(windows: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"), fp8_recipe(enabled=fp8):
            return next_token_loss(model, windows)

    losses: list[float] = []
    seconds = []
    model.train()
    progress = tqdm(data.training.to(device), desc=f"{title:>5}", unit="step")
    for windows in progress:
        start = time.perf_counter()
        loss = loss_of(windows)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This also waits for the step.
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    model.eval()
    with torch.no_grad():
        held_out = torch.stack([loss_of(windows) for windows in data.held_out.to(device)]).mean().item()
    # The median leaves out the first step, in which Triton compiles.
    return Run(losses, held_out, data.tokens_per_step / torch.tensor(seconds).median().item())
