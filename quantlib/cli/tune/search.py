"""The search for the fastest configs and chunk counts: list the candidates, drop those that fail, time the rest."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from quantlib.cli.common import is_local_rank_zero, max_over_ranks
from quantlib.cli.harness.check import Check, mismatch
from quantlib.cli.harness.models import CHUNK_COUNTS, LLAMA_70B, LlamaSizes, ParallelLayer
from quantlib.cli.harness.timing import Thunk, benchmark_interleaved, capture_graph, repeat_call
from quantlib.cli.harness.workers import run_jobs, worker_count
from quantlib.cli.harness.workloads.base import Workload
from quantlib.launch import Request, intercept_launches
from quantlib.recipes.presets import BlockScaling
from quantlib.target import Target, override_target
from quantlib.tuning import Config, config_for
from quantlib.tuning.config import shipped_config, shipped_stems, shipped_table
from quantlib.tuning.search_space import config_unsupported_reason
from quantlib.tuning.user_table import KINDS_OF_CHUNKS, chunk_counts

# What is in use stays unless another candidate is faster by this factor.
_NOISE = 1.02
_CHALLENGERS, _ROUNDS = 2, 5
# A graph must outlast the host's call to replay it many times over.
_GRAPH_SECONDS, _MOST_REPEATS = 5e-4, 64


def _force(config: Config, target: Target) -> Target:
    return target._replace(forced=frozenset([config, *(c for c in target.forced if c.name != config.name)]))


def all_candidates(workloads: Sequence[Workload], target: Target) -> dict[str, list[Config]]:
    """For each name: the config in use, and those of every shipped table and of the workload that this GPU takes."""
    found = {}
    for workload in workloads:
        for name, changes in workload.tunes.items():
            default = shipped_table("default")[name]
            shipped = [shipped_config(name, arch) for arch in (target.arch, *shipped_stems())]
            others = [*shipped, default, *(default._replace(**fields) for fields in changes)]
            valid = [config for config in others if config_unsupported_reason(config, target) is None]
            found[name] = list(dict.fromkeys([config_for(name, target), *valid]))
    return found


def _find_failures(
    candidates: dict[str, list[Config]],
    workloads: Sequence[Workload],
    target: Target,
    device: torch.device,
    timeout: int,
) -> dict[Config, str]:
    """Each candidate that fails on any workload, and how. The binaries of the rest are left in Triton's disk cache."""
    in_use, trials = [], []
    for workload in workloads:
        configs = [config for name in workload.configs for config in candidates.get(name, ())]
        current = [config for config in configs if config == config_for(config.name, target)]
        in_use += [(Check(workload, target, device), current)] if current else []
        trials += [(Check(workload, _force(c, target), device), [c]) for c in configs if c not in current]
    # The configs in use go first, so that a trial finds its workload's other kernels compiled.
    checks, reasons = in_use[::-1] + trials, dict[Config, str]()
    outcomes = run_jobs([check for check, _ in checks], worker_count(device), timeout)
    for index, failure in tqdm(outcomes, "compiling and checking", len(checks), leave=False, disable=None):
        if failure:
            check, configs = checks[index]
            reasons |= dict.fromkeys(configs, f"{failure} ({check.workload.name})")
    return reasons


def screen(
    candidates: dict[str, list[Config]],
    workloads: Sequence[Workload],
    target: Target,
    device: torch.device,
    timeout: int,
) -> tuple[dict[Config, str], Target]:
    """The candidates that fail, and how; and a target on which one that passes stands in for each bad config in use.

    A bad config in use fails every trial of the kernels that run beside it, so those get a second round.
    """
    reasons = _find_failures(candidates, workloads, target, device, timeout)
    first = {name: next((c for c in configs if c not in reasons), None) for name, configs in candidates.items()}
    substitutes = frozenset(config for name, config in first.items() if config and config_for(name, target) in reasons)
    lost = {name: candidates[name] for name, config in first.items() if config is None}
    target = target._replace(forced=target.forced | substitutes)
    if substitutes and lost:
        reasons = {config: reason for config, reason in reasons.items() if config.name not in lost}
        reasons |= _find_failures(lost, workloads, target, device, timeout)
    return reasons, target


def _record(
    workload: Workload, inputs: Sequence[Any], config: Config, target: Target
) -> tuple[Sequence[Tensor], list[Request]]:
    """The results, and the launches to time. Those with no name count too, since a config can add one."""
    requests, target = [], _force(config, target)

    def record(request: Request) -> None:
        request.start()
        if request.launch.config.name in (config.name, ""):
            requests.append(request)

    with override_target(target), intercept_launches(record):
        return workload.call(target, *inputs), requests


def _replay(requests: Sequence[Request]) -> None:
    for request in requests:
        request.start()


def replays(
    workload: Workload,
    configs: Sequence[Config],
    target: Target,
    device: torch.device,
    drop: Callable[[Config, str], None],
) -> dict[Config, Thunk]:
    """For each config that gives the first one's results at the timing size, a call that repeats its launches.

    Only its own launches are timed, from a CUDA graph: the rest of a layer, or the host, would drown them.
    """
    torch.manual_seed(0)
    with device:
        inputs = workload.inputs(*workload.timed)
    expected, first = _record(workload, inputs, configs[0], target)
    calls: dict[Config, Thunk] = {configs[0]: partial(_replay, first)}
    for config in configs[1:]:
        actual, requests = _record(workload, inputs, config, target)
        if reason := mismatch(actual, expected, workload.tolerance):
            drop(config, f"wrong result: {reason}, at the size for timing ({workload.name})")
        else:
            calls[config] = partial(_replay, requests)
        del actual, requests
    return calls


def _repeats(call: Thunk) -> int:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    call()
    end.record()
    end.synchronize()
    return min(math.ceil(_GRAPH_SECONDS / max(start.elapsed_time(end) / 1e3, 1e-6)), _MOST_REPEATS)


def fastest(calls: dict[Config, Thunk]) -> tuple[Config, dict[Config, float]]:
    """The winner, and the seconds of the finalists. The first config stays unless another beats it by the noise.

    One round picks the challengers. The final is timed afresh, so that a lucky round wins nothing.
    """
    first = next(iter(calls))
    repeats = _repeats(calls[first])
    graphs = {config: capture_graph(repeat_call(call, repeats)) for config, call in calls.items()}

    def timed(configs: Sequence[Config], rounds: int) -> dict[Config, float]:
        seconds = benchmark_interleaved({config: graphs[config] for config in configs}, rounds)
        return {config: time / repeats for config, time in seconds.items()}

    seconds = timed(list(calls), 1)
    ahead = sorted((config for config in calls if seconds[config] < seconds[first]), key=seconds.__getitem__)
    if ahead:
        seconds = timed([first, *ahead[:_CHALLENGERS]], _ROUNDS)
    best = min(seconds, key=seconds.__getitem__)
    return best if _NOISE * seconds[best] < seconds[first] else first, seconds


def fastest_chunk_counts(target: Target, sizes: LlamaSizes = LLAMA_70B, device: str = "cuda") -> dict[str, int]:
    """The fastest chunk count for each kind of collective, by the time of a whole layer. Every rank gets the same."""
    ranks, group = dist.get_world_size(), dist.group.WORLD.group_name  # type: ignore[union-attr]
    step = partial(ParallelLayer(sizes, ranks, device).step, group, BlockScaling())
    counts = {
        kind: int(max_over_ranks(count))
        for kind, count in zip(KINDS_OF_CHUNKS, chunk_counts(target, ranks), strict=True)
    }
    for kind, old in counts.items():
        calls = {count: partial(step, *(counts | {kind: count}).values()) for count in sorted({old, *CHUNK_COUNTS})}
        times = benchmark_interleaved(calls, _ROUNDS, max_over_ranks)
        best = min(times, key=times.__getitem__)
        counts[kind] = best if times[old] > _NOISE * times[best] else old
        if is_local_rank_zero():
            each = ", ".join(f"{count}: {1e3 * time:.2f} ms" for count, time in times.items())
            print(f"{kind} chunks on {ranks} ranks: {'kept' if counts[kind] == old else 'now'} {counts[kind]} ({each})")
    return counts
