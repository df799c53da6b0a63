"""For the commands that `torchrun` starts on several GPUs."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from quantlib.cli.arguments import UsageError

COMMAND = "torchrun --nproc-per-node gpu -m quantlib"


def launched() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def leads() -> bool:
    """Whether this process speaks and writes for its machine."""
    return not launched() or int(os.environ["LOCAL_RANK"]) == 0


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """One process group of all the ranks, each on its own GPU."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes > torch.cuda.device_count():
        raise UsageError(
            f"torchrun started {processes} processes, and PyTorch sees {torch.cuda.device_count()} GPUs. Use "
            "--nproc-per-node gpu."
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    try:
        yield
    finally:
        dist.destroy_process_group()


def slowest(seconds: float) -> float:
    """Every rank must repeat a call as often as the others, so all go by one time."""
    value = torch.tensor(seconds, dtype=torch.float64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)
