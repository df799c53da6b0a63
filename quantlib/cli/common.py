"""What every command needs: its errors, its arguments, its device, and its ranks under `torchrun`."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from quantlib.target import Target, target_of, triton_unsupported_reason

TORCHRUN = "torchrun --nproc-per-node gpu -m quantlib"


class UsageError(Exception):
    """A mistake that the user can fix. It is printed without a traceback."""


class Failed(Exception):
    """The command ran to its end, and has already printed what went wrong."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_timeout(parser: argparse.ArgumentParser) -> None:
    description = "the time limit for each check, including its compilation (default: 180)"
    parser.add_argument("--timeout", type=positive, default=180, metavar="SECONDS", help=description)


def fp8_gpu_unsupported_reason() -> str | None:
    if not torch.cuda.is_available():
        return "needs a GPU, and PyTorch sees none"
    return triton_unsupported_reason(target_of(torch.device("cuda")))


def fp8_gpu(subject: str) -> Target:
    """The GPU, for a command that cannot run without one."""
    if reason := fp8_gpu_unsupported_reason():
        advice = "" if torch.cuda.is_available() else " `demo` runs without one."
        raise UsageError(f"{subject} {reason}.{advice}")
    return target_of(torch.device("cuda"))


def first_device() -> torch.device:
    """The first GPU of CUDA_VISIBLE_DEVICES, or else the CPU."""
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_local_rank_zero() -> bool:
    """Whether this process prints and writes for its machine."""
    return not under_torchrun() or int(os.environ["LOCAL_RANK"]) == 0


@contextlib.contextmanager
def process_group() -> Iterator[None]:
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


def max_over_ranks(seconds: float) -> float:
    """The slowest rank's time. Every rank must repeat a call as often as the others, so all go by this one."""
    value = torch.tensor(seconds, dtype=torch.float64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)
