"""Race quantlib against bf16 and the installed peers on this GPU."""

import argparse
import contextlib
import importlib.util
import io
import json
import sys
from collections.abc import Callable, Iterator
from importlib import metadata

import torch
from tqdm import tqdm

from quantlib.cli import ranks
from quantlib.cli.arguments import UsageError, fp8_gpu, positive
from quantlib.cli.bench import (
    experts,
    finetuning,
    gemm_epilogues,
    gemm_shapes,
    kernels,
    layers,
    llama,
    losses,
    mlp,
    models,
    parallel,
    peers,
    triangle,
    triangle_error,
)
from quantlib.cli.bench.race import Row
from quantlib.target import Target

SUITES: dict[str, Callable[[int], Iterator[Row]]] = {
    "quantize": kernels.quantize_suite,
    "gemm": kernels.gemm_suite,
    "gemm_shapes": gemm_shapes.shapes_suite,
    "epilogues": gemm_epilogues.epilogue_suite,
    "decode": gemm_shapes.decode_suite,
    "linear": layers.linear_suite,
    "scalings": layers.scalings_suite,
    "host": layers.host_suite,
    "sizes": layers.sizes_suite,
    "step": models.step_suite,
    "mlp": mlp.mlp_suite,
    "llama": llama.llama_suite,
    "lora": finetuning.lora_suite,
    "once": finetuning.once_suite,
    "grouped_gemm": experts.gemm_suite,
    "grouped_linear": experts.linear_suite,
    "experts": experts.block_suite,
    "head": losses.head_suite,
    "cross_entropy": losses.cross_entropy_suite,
    "triangle": triangle.triangle_suite,
    "triangle_shapes": triangle.shapes_suite,
    "triangle_error": triangle_error.error_suite,
    "chunks": parallel.chunks_suite,
    "overlap": parallel.overlap_suite,
    "scaling": parallel.scaling_suite,
    "ranks": parallel.ranks_suite,
}
_NEEDS = {"llama": "transformers", "lora": "peft", "experts": "transformers"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all; under torchrun, ranks)"
    )
    parser.add_argument("--rounds", type=positive, default=5, help="shuffled rounds in each race (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _runnable(named: list[str]) -> list[str]:
    lacking = {name: package for name, package in _NEEDS.items() if importlib.util.find_spec(package) is None}
    for name, package in lacking.items():
        reason = f"the suite {name!r} needs {package} (`pip install {package}`)"
        if name in named:
            raise UsageError(f"{reason}.")
        if not named:
            print(f"Left out: {reason}.", file=sys.stderr)
    return named or [name for name in SUITES if name not in (*lacking, "ranks")]


def run(arguments: argparse.Namespace) -> None:
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        raise UsageError(f"there is no suite {unknown[0]!r}. Choose from {', '.join(SUITES)}.")
    if ranks.launched() and set(arguments.suites) - {"ranks"}:
        raise UsageError(
            "only the suite 'ranks' runs under torchrun. Start the others with `python -m quantlib bench`."
        )
    if "ranks" in arguments.suites and not ranks.launched():
        raise UsageError(f"the suite 'ranks' needs several processes. Run `{ranks.COMMAND} bench ranks`.")
    target = fp8_gpu("the benchmark")
    if not ranks.launched():
        return _run_suites(_runnable(arguments.suites), arguments, target)
    with ranks.joined(), contextlib.redirect_stdout(sys.stdout if ranks.leads() else io.StringIO()):
        return _run_suites(["ranks"], arguments, target)


def _run_suites(suites: list[str], arguments: argparse.Namespace, target: Target) -> None:
    system = {"gpu": target.name, "torch": str(torch.__version__)}
    system |= {package: metadata.version(package) for package in ("triton", *peers.installed())}
    if not arguments.json:
        print(", ".join(f"{name} {version}" for name, version in system.items()))
    results = {}
    for name in suites:
        torch.manual_seed(0)
        rows = list(tqdm(SUITES[name](arguments.rounds), desc=name, unit=" rows", leave=False, disable=None))
        torch.cuda.empty_cache()
        results[name] = [row._asdict() for row in rows]
        if not arguments.json:
            print(f"\n{name}\n{table(rows)}", flush=True)
    if arguments.json:
        print(json.dumps({"system": system, "suites": results}, indent=1))


def table(rows: list[Row]) -> str:
    case_width, name_width = (max(len(row[column]) for row in rows) for column in (0, 1))  # type: ignore[arg-type]
    lines = []
    for index, row in enumerate(rows):
        case = "" if index and rows[index - 1].case == row.case else row.case
        value = "" if row.value is None else f"{row.value:,.{3 if row.value < 100 else 0}f}"
        lines.append(
            f"  {case:<{case_width}}  {row.candidate:<{name_width}}  {value:>8} {row.unit:<7} "
            f"{row.ratio:6.3f}x {row.compared}"
        )
    return "\n".join(lines)
