"""Benchmark quantlib against bf16 and other installed libraries on this GPU."""

import argparse
import contextlib
import importlib.util
import io
import json
import sys
from collections.abc import Callable
from importlib import metadata

import torch
from tqdm import tqdm

from quantlib._table import format_table
from quantlib.cli import common
from quantlib.cli.bench import (
    baselines,
    deep_gemm,
    gemm,
    host,
    layers,
    losses,
    models,
    moe,
    parallel,
    published,
    triangle,
)
from quantlib.cli.bench.driver import Measurement, Suite, run_suite
from quantlib.cli.common import UsageError, fp8_gpu, positive
from quantlib.target import Target

SUITES: dict[str, Callable[[], Suite]] = {
    "quantize": gemm.quantize_suite,
    "gemm": gemm.gemm_suite,
    "deep_gemm": deep_gemm.deep_gemm_suite,
    "wgrad": gemm.wgrad_suite,
    "gemm_shapes": gemm.shapes_suite,
    "epilogues": gemm.epilogue_suite,
    "decode": gemm.decode_suite,
    "linear": layers.linear_suite,
    "scalings": layers.scalings_suite,
    "host": host.host_suite,
    "sizes": layers.sizes_suite,
    "step": models.step_suite,
    "mlp": layers.mlp_suite,
    "model_variants": published.variants_suite,
    "frozen": published.frozen_suite,
    "static_cache": published.static_cache_suite,
    "llama": models.llama_suite,
    "lora": models.lora_suite,
    "once": layers.once_suite,
    "grouped_gemm": moe.gemm_suite,
    "grouped_linear": moe.linear_suite,
    "experts": moe.block_suite,
    "head": losses.head_suite,
    "log_probs": losses.log_probs_suite,
    "cross_entropy": losses.cross_entropy_suite,
    "triangle": triangle.triangle_suite,
    "triangle_shapes": triangle.shapes_suite,
    "triangle_error": triangle.error_suite,
    "chunks": parallel.chunks_suite,
    "overlap": parallel.overlap_suite,
    "scaling": parallel.scaling_suite,
    "models": published.models_suite,  # It ends with the profiler, which may slow any suite after it.
    "ranks": parallel.ranks_suite,
}
_NEEDS = {"lora": "peft", "frozen": "peft", "deep_gemm": "deep_gemm"} | dict.fromkeys(
    ("models", "model_variants", "static_cache", "llama", "experts"), "transformers"
)
_DISTRIBUTIONS = {"deep_gemm": "sgl-deep-gemm"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all; under torchrun, ranks)"
    )
    parser.add_argument("--rounds", type=positive, default=5, help="shuffled rounds for each case (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _runnable(named: list[str]) -> list[str]:
    lacking = {name: package for name, package in _NEEDS.items() if importlib.util.find_spec(package) is None}
    for name, package in lacking.items():
        reason = f"the suite {name!r} needs {package} (`pip install {_DISTRIBUTIONS.get(package, package)}`)"
        if name in named:
            raise UsageError(f"{reason}.")
        if not named:
            print(f"Left out: {reason}.", file=sys.stderr)
    return named or [name for name in SUITES if name not in (*lacking, "ranks")]


def run(arguments: argparse.Namespace) -> None:
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        raise UsageError(f"there is no suite {unknown[0]!r}. Choose from {', '.join(SUITES)}.")
    if common.under_torchrun() and set(arguments.suites) - {"ranks"}:
        raise UsageError(
            "only the suite 'ranks' runs under torchrun. Start the others with `python -m quantlib bench`."
        )
    if "ranks" in arguments.suites and not common.under_torchrun():
        raise UsageError(f"the suite 'ranks' needs several processes. Run `{common.TORCHRUN} bench ranks`.")
    target = fp8_gpu("the benchmark")
    if not common.under_torchrun():
        return _run_suites(_runnable(arguments.suites), arguments, target)
    with (
        common.process_group(),
        contextlib.redirect_stdout(sys.stdout if common.is_local_rank_zero() else io.StringIO()),
    ):
        return _run_suites(["ranks"], arguments, target)


def _run_suites(suites: list[str], arguments: argparse.Namespace, target: Target) -> None:
    system = {"gpu": target.name, "torch": str(torch.__version__)}
    system["triton"] = importlib.import_module("triton").__version__  # ROCm's has another distribution name.
    system |= {package: metadata.version(package) for package in baselines.installed()}
    if not arguments.json:
        print(", ".join(f"{name} {version}" for name, version in system.items()))
    results = {}
    for name in suites:
        torch.manual_seed(0)
        measurements = run_suite(SUITES[name](), arguments.rounds)
        rows = list(tqdm(measurements, desc=name, unit=" rows", leave=False, disable=None))
        torch.cuda.empty_cache()
        results[name] = [row._asdict() for row in rows]
        if not arguments.json:
            print(f"\n{name}\n{table(rows)}", flush=True)
    if arguments.json:
        print(json.dumps({"system": system, "suites": results}, indent=1))


def table(rows: list[Measurement]) -> str:
    cells = []
    for index, row in enumerate(rows):
        case = "" if index and rows[index - 1].case == row.case else row.case
        value = "" if row.value is None else f"{row.value:,.{3 if row.value < 100 else 0}f}"
        cells.append((case, row.candidate, value, row.unit, f"{row.ratio:.3f}x", row.compared))
    return "\n".join(format_table(cells, right=(2, 4)))
