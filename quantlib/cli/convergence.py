"""Pretrain a 110M-parameter language model in bf16 and in FP8, and compare the held-out losses.

It makes four runs on the installed Python source files: bf16 with two seeds, FP8, and FP8 with everything fused. It
needs a GPU with FP8 and transformers. The exit status is 1 if an FP8 run is further from bf16 than both 0.25% and the
gap between the two seeds.
"""

import argparse
import dataclasses
import hashlib
import importlib.util
import itertools
import json
import random
import site
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import quantlib as ql
from quantlib._atomic import staged_file
from quantlib._table import format_table
from quantlib.cli.common import Failed, UsageError, fp8_gpu, positive
from quantlib.cli.harness.models import causal_head_loss
from quantlib.cli.harness.recipes import PRESETS, add_recipe, check_recipe_runs
from quantlib.cli.harness.timing import capture_graph
from quantlib.cli.harness.training import train
from quantlib.launch import launches

DEVICE = "cuda"
BATCH, CONTEXT = 16, 1024
SIZES = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "vocab_size": 32768,
}
_LEARNING_RATE, _WARM_UP, _WEIGHT_DECAY, _EVALUATIONS = 1e-3, 0.1, 0.1, 10
_TOLERANCE = 0.0025

HELD_OUT_TOKENS = 2**20
_LARGEST_FILE = 2**19  # Larger ones are mostly generated tables.
_FILES_FOR_TOKENIZER, _FILES_AT_A_TIME = 2000, 256
_END = "<end>"


class Variant(NamedTuple):
    """One run's settings. The seed decides the initial weights and the order of the windows."""

    name: str
    seed: int
    recipe: ql.Recipe | None = None
    fuse: Literal["auto", "all"] = "auto"


def variants_of(recipe: str) -> list[Variant]:
    """The baseline; a run that shows the gap between seeds; and FP8 with the baseline's seed, plain and all fused."""
    fused = Variant(f"{recipe}, FP8 head", 1, PRESETS[recipe], "all")
    if recipe == "BlockScaling":
        fused = Variant("fp8_activations, FP8 head", 1, ql.BlockScaling(fp8_activations=True), "all")
    return [Variant("bf16", 1), Variant("bf16, another seed", 2), Variant(recipe, 1, PRESETS[recipe]), fused]


@dataclasses.dataclass(frozen=True)
class RunResult:
    """A finished run. `held_out` has (tokens so far, loss) as trained; `in_bf16` is the last loss with FP8 off."""

    name: str
    parameters: int
    fp8_gemms: int
    losses: list[float]
    held_out: list[tuple[int, float]]
    in_bf16: float

    @property
    def final(self) -> float:
        return self.held_out[-1][1]


class Corpus(NamedTuple):
    """Windows of tokens, (count, context). No file is in both, and no token in two windows."""

    training: np.ndarray
    held_out: np.ndarray
    files: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", type=positive, default=30, metavar="MILLIONS", help="millions of tokens in each run (default: 30)"
    )
    add_recipe(parser)
    parser.add_argument("--resume", action="store_true", help="keep the finished runs in the output folder")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("."),
        metavar="FOLDER",
        help="the folder for convergence.json, and with matplotlib convergence.png (default: the current one)",
    )


def _check_machine(recipe: str) -> str:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("the run needs transformers (`pip install transformers`).")
    check_recipe_runs(recipe, target := fp8_gpu("the run"))
    return target.name


def _read_finished_runs(file: Path, setting: dict[str, object], variants: list[Variant]) -> list[RunResult]:
    try:
        stored = json.loads(file.read_bytes())
        runs, same = [RunResult(**run) for run in stored.pop("runs")], stored == setting
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(f"{file} holds no runs to resume. Leave --resume out.") from None
    if not same:
        raise UsageError(f"the runs in {file} are for {stored}, not {setting}. Leave --resume out.")
    if other := [run.name for run, variant in zip(runs, variants, strict=False) if run.name != variant.name]:
        raise UsageError(f"the runs in {file} are for --recipe {other[0]}. Give that, or another --output.")
    return runs


def run(arguments: argparse.Namespace) -> None:
    gpu, file = _check_machine(arguments.recipe), arguments.output / "convergence.json"
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        file.touch()
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}. Give another --output.") from None
    text = build_corpus(arguments.tokens * 10**6, HELD_OUT_TOKENS, CONTEXT, SIZES["vocab_size"])
    print(f"{text.training.size:,} tokens from {text.files:,} files, and {text.held_out.size:,} held out")
    setting: dict[str, object] = {"gpu": gpu, "torch": str(torch.__version__), "files": text.files}
    variants = variants_of(arguments.recipe)
    runs = _read_finished_runs(file, setting, variants) if arguments.resume else []
    for variant in variants[len(runs) :]:
        runs.append(pretrain(variant, text))
        with staged_file(file) as staged:
            staged.write_text(json.dumps(setting | {"runs": list(map(dataclasses.asdict, runs))}), encoding="utf-8")
    print(_table(runs))
    if importlib.util.find_spec("matplotlib") is None:
        print(f"The curves are in {file}. With matplotlib installed they are drawn too.")
    else:
        _plot(runs, file.with_suffix(".png"))
        print(f"The curves are in {file} and {file.with_suffix('.png')}.")
    if late := outside_allowance(runs):
        raise Failed(f"{late[0].name} is further from bf16 than {allowance(runs):.2%}.")


def _folders() -> set[Path]:
    installed = {*site.getsitepackages(), sysconfig.get_path("stdlib")}
    return {*map(Path, installed), Path(torch.__file__).parents[1]}


def _texts() -> Iterator[str]:
    """Each distinct file once, in a fixed random order."""
    paths, seen = sorted({path for folder in _folders() for path in folder.rglob("*.py")}), set()
    random.Random(0).shuffle(paths)
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8") if path.stat().st_size <= _LARGEST_FILE else ""
        except (OSError, UnicodeError):
            continue
        if text.strip() and (digest := hashlib.sha256(text.encode()).digest()) not in seen:
            seen.add(digest)
            yield text


def _tokenizer(texts: list[str], vocabulary: int) -> Any:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocabulary, special_tokens=[_END], show_progress=False)
    return tokenizer


def _encode(tokenizer: Any, texts: Iterator[str]) -> Iterator[np.ndarray]:
    while batch := [text + _END for text in itertools.islice(texts, _FILES_AT_A_TIME)]:
        yield from (np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch(batch))


def _take(files: Iterator[np.ndarray], tokens: int) -> list[np.ndarray]:
    taken = []
    while tokens > 0 and (file := next(files, None)) is not None:
        taken.append(file)
        tokens -= len(file)
    return taken


def build_corpus(tokens: int, held_out_tokens: int, context: int, vocabulary: int) -> Corpus:
    """The source of the installed packages, which needs no download, under a BPE learnt from its first files."""
    texts = _texts()
    first = list(itertools.islice(texts, _FILES_FOR_TOKENIZER))
    files = _encode(_tokenizer(first, vocabulary), itertools.chain(first, texts))
    training, held_out = _take(files, tokens), _take(files, held_out_tokens)
    if sum(map(len, held_out)) < held_out_tokens:
        found = max(sum(map(len, training + held_out)) - held_out_tokens, 0)
        raise UsageError(
            f"the installed packages hold {found:,} tokens to train on, not {tokens:,}, and none may repeat. Lower "
            "--tokens, or install more packages, such as scipy and pandas."
        )

    def windows(parts: list[np.ndarray], count: int) -> np.ndarray:
        return np.concatenate(parts)[: count // context * context].reshape(-1, context)

    return Corpus(windows(training, tokens), windows(held_out, held_out_tokens), len(training))


def _model(variant: Variant) -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(variant.seed)
    config = Qwen3Config(**SIZES, max_position_embeddings=CONTEXT, tie_word_embeddings=True, use_cache=False)
    with torch.device(DEVICE):
        model = Qwen3ForCausalLM(config).train()
    if variant.recipe is not None:
        ql.convert(model, variant.recipe, fuse=variant.fuse)
    else:
        for layer in model.model.layers:
            layer.compile(fullgraph=True, dynamic=False)
    return model


def _loss(model: Any, tokens: Tensor, head: Callable[..., Tensor] | None) -> Tensor:
    """The loss through `head`, or else the model's own."""
    inputs = {"input_ids": tokens, "attention_mask": {"full_attention": None}}  # Plainly causal, with no host sync.
    with torch.autocast(DEVICE, torch.bfloat16):
        if head is None:
            return model(**inputs, labels=tokens).loss
        return head(model.model(**inputs).last_hidden_state, model.lm_head.weight, tokens)


def _held_out_loss(model: Any, windows: Tensor) -> float:
    """The loss through the unfused head, which is the same for every run."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return float(
            sum(_loss(model, part, causal_head_loss) * len(part) for part in windows.split(2 * BATCH)) / len(windows)
        )


def _schedule(step: int, steps: int) -> float:
    return min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1.0)


def _gradient_step(model: Any, variant: Variant, first_batch: Tensor) -> tuple[Callable[[Tensor], Tensor], int]:
    """A call that leaves a batch's gradients and returns its loss, and the number of FP8 GEMMs in it."""
    head = None if variant.recipe is not None else torch.compile(causal_head_loss, fullgraph=True, dynamic=False)
    tokens, loss = first_batch.clone(), torch.zeros((), device=DEVICE)

    def step() -> None:
        model.zero_grad()
        result = _loss(model, tokens, head)
        result.backward()
        loss.copy_(result.detach())

    before = launches.total()
    step()
    gemms = launches.total() - before
    replay = (
        capture_graph(step) if DEVICE == "cuda" else step
    )  # So small a model would leave the GPU waiting for the host.

    def compute_gradients(batch: Tensor) -> Tensor:
        tokens.copy_(batch)
        replay()
        return loss

    return compute_gradients, gemms


def pretrain(variant: Variant, corpus: Corpus) -> RunResult:
    """One pass over the corpus, with float32 weights under bfloat16 autocast."""
    model, steps = _model(variant), len(corpus.training) // BATCH
    training, held_out = (torch.tensor(windows, dtype=torch.long, device=DEVICE) for windows in corpus[:2])
    order = torch.randperm(steps * BATCH, generator=torch.Generator().manual_seed(variant.seed))
    batches = training[order].view(steps, BATCH, -1)
    compute_gradients, gemms = _gradient_step(model, variant, batches[0])
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, _WEIGHT_DECAY), (1, 0.0))
    ]
    evaluate = partial(_held_out_loss, model, held_out)
    history = train(
        variant.name,
        groups,
        batches,
        compute_gradients,
        evaluate,
        learning_rate=_LEARNING_RATE,
        schedule=_schedule,
        evaluations=_EVALUATIONS,
        max_grad_norm=1.0,
    )
    curve = [(step * batches[0].numel(), loss) for step, loss in history.held_out]
    with ql.fp8_recipe(enabled=False):
        return RunResult(variant.name, model.num_parameters(), gemms, history.losses, curve, evaluate())


def _excess(run: RunResult, runs: list[RunResult]) -> float:
    return run.final / runs[0].final - 1


def allowance(runs: list[RunResult]) -> float:
    return max(_TOLERANCE, abs(_excess(runs[1], runs)))


def outside_allowance(runs: list[RunResult]) -> list[RunResult]:
    return [run for run in runs[2:] if not abs(_excess(run, runs)) <= allowance(runs)]


def _table(runs: list[RunResult]) -> str:
    rows = [("", "held-out loss", "over bf16", "with FP8 off", "FP8 GEMMs a step")] + [
        (run.name, f"{run.final:.4f}", f"{_excess(run, runs):+.2%}", f"{run.in_bf16:.4f}", f"{run.fp8_gemms:,}")
        for run in runs
    ]
    title = f"{runs[0].parameters:,} parameters, {runs[0].held_out[-1][0]:,} tokens"
    return "\n".join([title, *format_table(rows, right=(1, 2, 3, 4), indent="")])


def _plot(runs: list[RunResult], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for run, style in zip(runs, ("k-", "k:", "C0-o", "C1--s"), strict=True):
        millions, losses = [tokens / 1e6 for tokens, _ in run.held_out], [loss for _, loss in run.held_out]
        excess = [100 * (loss / baseline - 1) for loss, (_, baseline) in zip(losses, runs[0].held_out, strict=True)]
        absolute.plot(millions, losses, style, label=run.name, linewidth=1.2, markersize=3)
        relative.plot(millions, excess, style, linewidth=1.2, markersize=3)
    relative.axhspan(-100 * _TOLERANCE, 100 * _TOLERANCE, color="0.9")
    absolute.set(xlabel="Millions of tokens", ylabel="Held-out loss")
    relative.set(xlabel="Millions of tokens", ylabel=f"Over bf16, in %; the band is {_TOLERANCE:.2%}")
    absolute.legend()
    figure.savefig(path, dpi=100)
