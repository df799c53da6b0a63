"""Show what runs on this machine, check each kernel against the reference, and time FP8 beside bf16.

It prints the versions, the tuning tables in use and the backend that each operation gets. It then checks each kernel on
the first visible GPU, in up to 16 child processes. A failure gives the kernel, the symptom and the way around it, and
the exit status is 1. With no GPU there is nothing to check, and the status is 0.

If every check passes, it times a large and a small Linear under BlockScaling, MXScaling and RowScaling, and says which
recipe is fastest, or that FP8 does not pay here. Leave the GPU otherwise idle.
"""

import argparse
import importlib
import importlib.util
import platform
import warnings
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata

import torch
from tqdm import tqdm

from quantlib._table import format_table
from quantlib.cli.common import Failed, add_timeout, first_device
from quantlib.cli.harness import speedup
from quantlib.cli.harness.check import Check
from quantlib.cli.harness.recipes import forward_problem, is_emulated, recipe_unsupported_reason
from quantlib.cli.harness.workers import Failure, run_jobs, worker_count
from quantlib.cli.harness.workloads import WORKLOADS
from quantlib.cli.harness.workloads.base import Workload
from quantlib.cli.harness.workloads.gemm import typical_problem
from quantlib.cli.harness.workloads.grouped import typical_grouped_problem
from quantlib.cli.harness.workloads.triangle import typical_plan
from quantlib.errors import UnsupportedError
from quantlib.formats import MX, ROW, SUBCHANNEL, TENSOR
from quantlib.matmul.dispatch import explain
from quantlib.matmul.problem import Problem
from quantlib.modules.core.triangle_checks import BACKEND_VARIABLE, chosen_backend
from quantlib.ops.triangle import break_even
from quantlib.ops.triangle.op import choose
from quantlib.target import (
    TRITON_RELEASES,
    Target,
    describe_gpu,
    gluon_unsupported_reason,
    release_notice,
    target_of,
    triton_unsupported_reason,
)
from quantlib.tuning import config_for, table_name
from quantlib.tuning.config import shipped_table
from quantlib.tuning.search_space import CHOICES
from quantlib.tuning.user_table import TableError, read_table, table_path, user_configs

_COMPILED = "Compiled only. Each GEMM backend is checked on its first use."
_UNKNOWN = "Neither run nor compiled. Each GEMM backend is checked on its first use."
_STATUSES = {
    ("sm_90", "Hopper"): "Run and tuned on an H100 and an H200. MXFP8 is emulated in bfloat16.",
    ("sm_89", "Ada"): f"{_COMPILED} MXFP8 is emulated in bfloat16.",
    ("sm_100", "Blackwell"): _COMPILED,
    ("sm_110", "Thor"): f"{_COMPILED} It needs Triton 3.8 or later.",
    ("sm_120", "Blackwell RTX"): _COMPILED,
    ("gfx950", "AMD MI350"): _COMPILED,
    ("sm_80", "Ampere and Orin"): "FP8 is refused, since it has none. The fused layers without FP8 are compiled only.",
    (
        "gfx942",
        "AMD MI300",
    ): "FP8 is refused, since its hardware has another format. The rest is compiled only.",
}
# Each device, and how far its code has been checked.
DEVICES = {
    describe_gpu(arch, name, sms=132, cuda=(13, 0), triton=TRITON_RELEASES[-1]): status
    for (arch, name), status in _STATUSES.items()
} | {Target("cpu"): "Run. FP8 is emulated, slowly."}

_MOST_LISTED = 15
_TIMED_RECIPES = "BlockScaling", "MXScaling", "RowScaling"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timeout(parser)


def run(arguments: argparse.Namespace) -> None:
    device = first_device()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "quantlib has not been run on Triton")  # The report says it below.
        target = target_of(device)
    _print_section("System", _versions() | _device(target))
    _print_section("Backends", _backends(target))
    if notice := release_notice(target):
        print(notice, end="\n\n", flush=True)
    if target.vendor == "cpu":
        print("PyTorch sees no GPU, so there is no kernel to check.")
        return
    workloads = [workload for workload in WORKLOADS if workload.unsupported_reason(target) is None]
    failures = _check(workloads, target, device, arguments.timeout)
    if workloads:
        verdicts = [failure.symptom.upper() if failure else "ok" for failure in failures]
        _print_section("Checks", {w.name: verdict for w, verdict in zip(workloads, verdicts, strict=True)})
    _print_skipped(target)
    failed = [(workload, failure) for workload, failure in zip(workloads, failures, strict=True) if failure]
    for workload, failure in failed:
        print(f"{workload.name}\n  {failure}\n  Way around: {_way_around(workload, failure, target)}.\n", flush=True)
    if failed:
        raise Failed(f"{len(failed)} of {len(workloads)} checks failed.")
    print(f"All {len(workloads)} checks passed." if workloads else "No kernel can run here, so none was checked.")
    if workloads and triton_unsupported_reason(target) is None:
        _print_speeds(target, device)


def _print_speeds(target: Target, device: torch.device) -> None:
    reasons = {name: recipe_unsupported_reason(name, target) for name in _TIMED_RECIPES}
    print("\nSpeed of a Linear's forward and backward, in wall time", flush=True)
    seconds, failures = speedup.measure([name for name, reason in reasons.items() if reason is None], device)
    rows = [["", *(f"{tokens:,} tokens, width {width:,}" for tokens, width in speedup.SIZES), ""]]
    for name in seconds[-1]:
        cells = (f"{1e3 * times[name]:.2f} ms  {times[speedup.BASELINE] / times[name]:.2f}x" for times in seconds)
        rows.append([name, *cells, "emulated in bfloat16" if name in reasons and is_emulated(name, target) else ""])
    skipped = [f"  {name} is left out, since it {reason}." for name, reason in reasons.items() if reason]
    print(*format_table(rows, right=(1, 2)), *skipped, "", sep="\n")
    for subject, message in failures.items():
        print(f"{subject}: FAILED\n  {message}\n", flush=True)
    if len(seconds[-1]) > 1:
        print(speedup.verdict(*({name: times[name] for name in seconds[-1]} for times in seconds)), flush=True)
    if failures:
        raise Failed("a backend or a recipe failed while the layer was timed.")


def _print_section(title: str, rows: dict[str, str]) -> None:
    print(title, *format_table(list(rows.items())), "", sep="\n", flush=True)


def _versions() -> dict[str, str]:
    try:
        own = metadata.version("quantlib-fp8")
    except metadata.PackageNotFoundError:
        own = "a checkout that is not installed"
    # PyTorch's builds of Triton have other distribution names.
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "not installed"
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip and f"ROCm {torch.version.hip}"
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    return {
        "quantlib": own,
        "Python": python,
        "torch": f"{torch.__version__}, built for {toolkit or 'the CPU'}",
        "triton": triton,
    }


def _device(target: Target) -> dict[str, str]:
    if target.vendor == "cpu":
        return {"GPU": "none"}
    statuses = {device.arch: status for device, status in DEVICES.items()}
    unlisted = _UNKNOWN if target.fp8 else statuses["sm_80"] if target.oldest_triton else "Not supported."
    rows = {"GPU": f"{target.name}, {target.arch}, {target.sms} SMs", "status": statuses.get(target.arch, unlisted)}
    if target.triton:
        rows["configs"] = _tables(target)
        if unknown := _unknown_names(target):
            rows["ignored"] = f"{', '.join(map(repr, unknown))} in your table: no config has such a name"
    return rows | ({"QUANTLIB_DISABLE": ",".join(sorted(target.disabled))} if target.disabled else {})


def _unknown_names(target: Target) -> list[str]:
    try:
        entries = {} if "tuning" in target.disabled else read_table(table_path(target), target)["configs"]
    except TableError:  # There is none, or loading it has warned.
        return []
    return [name for name in entries if name not in CHOICES]


def _tables(target: Target) -> str:
    if "tuning" in target.disabled:
        kept = ", ".join(name for name in CHOICES if table_name(name, target) != "default")
        return f"{target.arch}.json for {kept}, then default.json" if kept else "default.json"
    shipped = f"{target.arch}.json, then default.json" if shipped_table(target.arch) else "default.json"
    if own := user_configs(target):
        return f"{len(own)} from {table_path(target)}, then {shipped}"
    return f"{shipped}; none from {table_path(target)}"


def _triton_backend(target: Target, fp8: bool) -> str:
    if target.vendor == "cpu":
        return "reference"
    return f"none: it {reason}" if (reason := triton_unsupported_reason(target, fp8)) else "triton"


def _gemm_backend(problem: Problem, target: Target) -> str:
    explanation = explain(problem, target, None)
    return explanation.backend or f"none: it {explanation.refusals['triton']}"


def _block_scaling_path(target: Target) -> str:
    problem = forward_problem("BlockScaling", target)
    scales = "scales in MXFP8's layout, for the block-scaled instruction" if problem.mx else "float32 scales"
    backend = explain(problem, target, None).backend
    return f"{backend}, with {scales}" if backend else _gemm_backend(problem, target)


def _mx_backend(problem: Problem, target: Target) -> str:
    emulated = explain(problem, target, None).backend and is_emulated("MXScaling", target)
    return _gemm_backend(problem, target) + (", emulated in bfloat16" if emulated else "")


def _triangle_backend(target: Target, fp8: bool) -> str:
    try:
        forced = chosen_backend(None, None)
    except ValueError as error:
        return f"none: {error}"
    if forced:
        return f"{forced}, as {BACKEND_VARIABLE} demands"
    if target.vendor == "cpu":
        return "reference"
    try:
        return choose(typical_plan(fp8=fp8), target, None)
    except UnsupportedError:
        return _triton_backend(target, fp8)


def _triangle_sizes(target: Target, width: int) -> str:
    try:
        return f"FP8 {break_even.describe(target, width, width, chosen_backend(None, None))}"
    except ValueError as error:
        return f"none: {error}"


def _backends(target: Target) -> dict[str, str]:
    quantizing = _triton_backend(target, fp8=True)
    return {
        "BlockScaling, in training": _block_scaling_path(target),
        "quantizers, gated activation": quantizing,
        "gated activation's backward": quantizing if gluon_unsupported_reason(target) else "hopper",
        "gemm, 8192 x 4096 x 4096": _gemm_backend(typical_problem(), target),
        "  with 1x128 scales on both": _gemm_backend(typical_problem(block=SUBCHANNEL), target),
        "  with Gelu": _gemm_backend(typical_problem(epilogue="Gelu"), target),
        "  with 16 rows": _gemm_backend(typical_problem(16), target),
        "  with row scales": _gemm_backend(typical_problem(block=ROW), target),
        "  with tensor scales": _gemm_backend(typical_problem(block=TENSOR), target),
        "  with MXFP8": _mx_backend(typical_problem(block=MX), target),
        "  with MXFP8 and Gelu": _mx_backend(typical_problem(block=MX, epilogue="Gelu"), target),
        "grouped_gemm, 16 experts": _gemm_backend(typical_grouped_problem(), target),
        "  in MXFP8": _mx_backend(typical_grouped_problem(MX), target),
        "cross-entropy, head": _triton_backend(target, fp8=False),
        "head in FP8": _triton_backend(target, fp8=True),
        "triangle update, width 128": _triangle_backend(target, fp8=False),
        "  in FP8": _triangle_backend(target, fp8=True),
        '  with triangle="auto"': _triangle_sizes(target, 128),
        "  the same at width 256": _triangle_sizes(target, 256),
    }


def _check(workloads: Sequence[Workload], target: Target, device: torch.device, timeout: int) -> list[Failure | None]:
    # The last have the most kernels to compile, so they start first.
    outcomes = run_jobs([Check(w, target, device) for w in reversed(workloads)], worker_count(device), timeout)
    failures = dict(tqdm(outcomes, "checking", len(workloads), leave=False, disable=None))
    return [failures[index] for index in reversed(range(len(workloads)))]


def _print_skipped(target: Target) -> None:
    skipped = defaultdict(list)
    for workload in WORKLOADS:
        if reason := workload.unsupported_reason(target):
            skipped[reason].append(workload.name)
    for reason, names in skipped.items():
        listed = "; ".join(names) if len(names) <= _MOST_LISTED else f"{len(names)} checks"
        print(f"Skipped, since it {reason}:\n  {listed}\n")


def _way_around(workload: Workload, failure: Failure, target: Target) -> str:
    ways = [workload.way_around]
    if "gemm" in workload.configs and target.half_rate_fp8 and target.prefers_mx:
        ways.insert(0, "set QUANTLIB_DISABLE=mxfp8 for the plain FP8 instruction, and check again")
    untuned = target._replace(disabled=target.disabled | {"tuning"})
    if any(config_for(name, target) != config_for(name, untuned) for name in workload.configs):
        ways.insert(0, "set QUANTLIB_DISABLE=tuning for the default configs, and check again")
    if failure.symptom == "timeout":
        ways.insert(0, "give a longer --timeout")
    return "; or else ".join(ways)
