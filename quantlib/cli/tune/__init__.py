"""Find each kernel's fastest launch config on this GPU, and save it for later runs.

It checks each candidate as `doctor` does, drops those that fail, and times the rest at the sizes of an 8B model on the
first visible GPU. Leave that GPU otherwise idle. The config in use stays unless another is more than 2% faster. The
results are merged into the table, also after Ctrl-C. The exit status is 1 if a kernel could not be tuned.

`torchrun --nproc-per-node gpu -m quantlib tune chunks` instead finds the fastest number of chunks for AllGatherGemm and
GemmReduceScatter, and saves it for that number of ranks, which must be 1, 2, 4 or 8.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from quantlib.cli import common
from quantlib.cli.common import Failed, UsageError, add_timeout, first_device, fp8_gpu
from quantlib.cli.harness.check import describe_error
from quantlib.cli.harness.workloads import WORKLOADS
from quantlib.cli.harness.workloads.base import Workload
from quantlib.cli.tune import saving, search
from quantlib.target import Target, target_of
from quantlib.tuning import Config, config_for
from quantlib.tuning.search_space import tunable_fields
from quantlib.tuning.user_table import VARIABLE, table_path


def _families() -> list[str]:
    return list(dict.fromkeys(workload.family for workload in WORKLOADS if workload.tunes))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    families = ", ".join(_families())
    parser.add_argument(
        "families",
        nargs="*",
        metavar="FAMILY",
        help=f"the kernels to tune: any of {families} (default: all that run here); or under torchrun, chunks",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help=f"the table to write (default: the one that quantlib loads, from its cache folder or {VARIABLE})",
    )
    add_timeout(parser)


def _tune_chunks(arguments: argparse.Namespace) -> None:
    if not common.under_torchrun():
        raise UsageError(f"chunks are tuned on the ranks that will use them. Run `{common.TORCHRUN} tune chunks`.")
    if set(arguments.families) - {"chunks"}:
        raise UsageError("only chunks are tuned under torchrun. Tune the kernels with `python -m quantlib tune`.")
    target = fp8_gpu("tuning")
    path = arguments.output or table_path(target)
    saving.check_destination(path, target)
    with common.process_group():
        counts = {str(torch.distributed.get_world_size()): search.fastest_chunk_counts(target)}
    if common.is_local_rank_zero():
        saving.save([], path, target, counts)
        print(f"Wrote the chunk counts to {path}. {_how_to_use(path, target)}")


def run(arguments: argparse.Namespace) -> None:
    if common.under_torchrun() or "chunks" in arguments.families:
        return _tune_chunks(arguments)
    if unknown := [name for name in arguments.families if name not in _families()]:
        raise UsageError(f"there is no family {unknown[0]!r}. Choose from {', '.join(_families())}.")
    device = first_device()
    target = target_of(device)
    if target.vendor == "cpu":
        raise UsageError("tuning needs a GPU, and PyTorch sees none. The CPU has nothing to tune.")
    workloads, path = _chosen(arguments.families, target), arguments.output or table_path(target)
    saving.check_destination(path, target)

    candidates = search.all_candidates(workloads, target)
    print(f"{target.name}: checking {sum(map(len, candidates.values()))} candidates for {len(candidates)} configs")
    reasons, sound = search.screen(candidates, workloads, target, device, arguments.timeout)
    for config, reason in reasons.items():
        _say_dropped(config, reason)
        candidates[config.name].remove(config)
    winners: list[Config] = []
    try:
        for winner in _winners(candidates, workloads, sound, device):
            winners.append(winner)
    finally:  # An interrupted run keeps what it has found.
        if winners:
            saving.save(winners, path, target)
            print(f"Wrote {len(winners)} configs to {path}. {_how_to_use(path, target)}")
    if lost := [name for name in candidates if name not in {winner.name for winner in winners}]:
        raise Failed(f"could not tune {', '.join(lost)}. `python -m quantlib doctor` gives the way around a failure.")


def _how_to_use(path: Path, target: Target) -> str:
    steps = [f"set {VARIABLE} to that path"] if path != table_path(target) else []
    steps += ["take tuning out of QUANTLIB_DISABLE"] if "tuning" in target.disabled else []
    return f"To use it, {' and '.join(steps)}." if steps else "Later runs load it."


def _chosen(families: Sequence[str], target: Target) -> list[Workload]:
    """The workloads that run on this GPU. A family that the user names must have one."""
    named = [workload for workload in WORKLOADS if workload.family in (families or _families())]
    usable = [workload for workload in named if workload.unsupported_reason(target) is None]
    for workload in named:
        wanted = usable if not families else [other for other in usable if other.family == workload.family]
        if workload.tunes and not any(other.tunes for other in wanted):
            raise UsageError(f"{workload.family} cannot be tuned, since it {workload.unsupported_reason(target)}.")
    return usable


def _fields(config: Config) -> str:
    return " ".join(f"{field}={json.dumps(value)}" for field, value in tunable_fields(config).items())


def _say(line: str) -> None:
    tqdm.write(line)
    sys.stdout.flush()


def _say_dropped(config: Config, reason: str) -> None:
    _say(f"{config.name}: dropped {_fields(config)}\n  {reason}")


def _summary(old: Config, new: Config, seconds: dict[Config, float]) -> str:
    if new == old:
        return f"{new.name}: kept {_fields(new)}, {1e6 * seconds[new]:,.1f} us"
    before = f"{1e6 * seconds[old]:,.1f} us" if old in seconds else "dropped"
    gain = f"{seconds[old] / seconds[new]:.2f}x" if old in seconds else "replaced"
    return f"{new.name}: {gain}\n  old {_fields(old)}, {before}\n  new {_fields(new)}, {1e6 * seconds[new]:,.1f} us"


def _winners(
    candidates: dict[str, list[Config]], workloads: Sequence[Workload], target: Target, device: torch.device
) -> Iterator[Config]:
    names = [(name, workload) for workload in workloads for name in workload.tunes if candidates[name]]
    for name, workload in tqdm(names, "timing", leave=False, disable=None):
        try:
            calls = search.replays(workload, candidates[name], target, device, _say_dropped)
            winner, seconds = search.fastest(calls)
        except RuntimeError as error:  # Running out of memory here need not cost the other configs.
            _say(f"{name}: could not be timed\n  {describe_error(error)}")
            continue
        finally:
            calls = {}
        _say(_summary(config_for(name, target._replace(forced=frozenset())), winner, seconds))
        yield winner
