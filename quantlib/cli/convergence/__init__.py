"""Pretrain a 110M-parameter language model in bf16 and in FP8, and compare the held-out losses."""

import argparse
import dataclasses
import importlib.util
import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from quantlib.cli.arguments import Failed, UsageError, positive
from quantlib.cli.convergence import corpus, pretraining, verdict
from quantlib.target import target_of, triton_refusal

HELD_OUT_TOKENS = 2**20
_BYTES_FOR_A_RUN = 17 * 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=positive, default=30, metavar="MILLIONS", help="for each run (default: 30)")
    parser.add_argument("--seed", type=positive, default=1, help="of all runs but the second, which takes the next")
    parser.add_argument("--jobs", type=positive, help="runs at a time (default: as many as have 17 GiB of GPU memory)")
    parser.add_argument(
        "--output", type=Path, default=Path("."), metavar="FOLDER", help="for convergence.json and convergence.png"
    )


def _check_machine() -> str:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("the run needs transformers (`pip install transformers`).")
    if not torch.cuda.is_available():
        raise UsageError("the run needs a GPU, and PyTorch sees none. `demo` runs without one.")
    target = target_of(torch.device("cuda"))
    if reason := triton_refusal(target):
        raise UsageError(f"the run {reason}.")
    return target.name


def _runs(text: corpus.Corpus, seed: int, jobs: int | None) -> Iterator[pretraining.Run]:
    """So small a model leaves the GPU waiting for the host, unless several processes share it."""
    plans, train = pretraining.plans(seed), partial(pretraining.train, text)
    jobs = min(jobs or torch.cuda.mem_get_info()[0] // _BYTES_FOR_A_RUN, len(plans))
    if jobs < 2:
        yield from (train(plan, 0) for plan in plans)
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(train, plans, range(len(plans)))


def run(arguments: argparse.Namespace) -> None:
    gpu, file = _check_machine(), arguments.output / "convergence.json"
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        file.touch()
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Give another --output.") from None
    text = corpus.build(arguments.tokens * 10**6, HELD_OUT_TOKENS, pretraining.CONTEXT, pretraining.SIZES["vocab_size"])
    print(f"{text.training.size:,} tokens from {text.files:,} files, and {text.held_out.size:,} held out")
    runs = []
    for finished in _runs(text, arguments.seed, arguments.jobs):
        runs.append(finished)
        system = {"gpu": gpu, "torch": str(torch.__version__), "files": text.files}
        file.write_text(json.dumps(system | {"runs": [dataclasses.asdict(done) for done in runs]}), encoding="utf-8")
    print(verdict.table(runs))
    if importlib.util.find_spec("matplotlib") is None:
        print(f"The curves are in {file}. With matplotlib installed they are drawn too.")
    else:
        verdict.plot(runs, file.with_suffix(".png"))
        print(f"The curves are in {file} and {file.with_suffix('.png')}.")
    if late := verdict.outside(runs):
        raise Failed(f"{late[0].name} is further from bf16 than {verdict.allowance(runs):.2%}.")
