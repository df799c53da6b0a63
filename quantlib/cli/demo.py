"""Train a transformer twice on the same text, in high precision and in FP8, and compare the runs.

It trains a small model from scratch, or fine-tunes the one that --model names. On a CPU, FP8 is emulated. It keeps
float32 weights and Adam's state, about 20 bytes for each parameter, and saves nothing.
"""

import argparse
import codecs
import copy
import dataclasses
import io
import itertools
import math
import statistics
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import quantlib as ql
from quantlib._table import format_table
from quantlib.cli.common import UsageError, fp8_gpu_unsupported_reason, positive
from quantlib.cli.harness.models import Transformer, next_token_loss
from quantlib.cli.harness.recipes import PRESETS, add_recipe, check_recipe_runs, is_emulated
from quantlib.cli.harness.training import History, train
from quantlib.launch import launches
from quantlib.target import target_of
from quantlib.tuning import table_name


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    steps: int
    batch: int
    context: int
    learning_rate: float


@dataclasses.dataclass(frozen=True)
class Batches:
    """Tokens, as (batches, windows, context + 1)."""

    training: Tensor
    held_out: Tensor

    @property
    def tokens_per_step(self) -> int:
        return self.training[0, :, 1:].numel()


# By device type. The GPU's sizes are ones at which FP8 pays; the CPU's are ones that end within two minutes.
_WIDTH_AND_DEPTH = {"cuda": (4096, 2), "cpu": (128, 2)}
_FROM_SCRATCH = {"cuda": Hyperparameters(150, 64, 256, 1e-4), "cpu": Hyperparameters(150, 16, 64, 3e-3)}
_FINE_TUNING = {"cuda": Hyperparameters(50, 8, 512, 2e-5), "cpu": Hyperparameters(8, 2, 128, 2e-5)}

# More than any tokenizer's average, so that no run reads less text than it can use.
_CHARACTERS_PER_TOKEN = 8
_FEWEST_TOKENS, _HELD_OUT_BATCHES = 64, 4
_CHART_WIDTH, _CHART_HEIGHT = 60, 14

# UTF-32's marks first, since one begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a Hugging Face causal language model or its folder, to fine-tune; needs transformers",
    )
    parser.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="a text file, of which the run reads only what it can use (default: Python's own manual and library)",
    )
    parser.add_argument(
        "--encoding", default="utf-8", help="the encoding of FILE, if it has no byte order mark (default: utf-8)"
    )
    steps = (
        f"optimizer steps in each run (default: {_FROM_SCRATCH['cuda'].steps}; with --model, "
        f"{_FINE_TUNING['cuda'].steps} on a GPU and {_FINE_TUNING['cpu'].steps} on a CPU)"
    )
    parser.add_argument("--steps", type=positive, help=steps)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="where to train (default: cuda, if the GPU has FP8)")
    add_recipe(parser)


def run(arguments: argparse.Namespace) -> None:
    device = _choose_device(arguments.device)
    check_recipe_runs(arguments.recipe, target_of(device))
    settings = (_FINE_TUNING if arguments.model else _FROM_SCRATCH)[device.type]
    settings = dataclasses.replace(settings, steps=arguments.steps or settings.steps)
    limit = (settings.steps + 10) * settings.batch * settings.context * _CHARACTERS_PER_TOKEN
    text = python_text(limit) if arguments.text is None else read_text(arguments.text, arguments.encoding, limit)

    torch.manual_seed(0)
    model, tokens = _load_model(arguments.model, text) if arguments.model else _new_model(device, settings, text)
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or settings.context
    data = split(tokens, dataclasses.replace(settings, context=min(settings.context, positions)))
    print(
        f"{arguments.model or 'A byte-level transformer'}: {sum(p.numel() for p in model.parameters()):,} parameters, "
        f"{settings.steps} steps of {data.tokens_per_step:,} tokens, "
        f"from {len(text):,} characters of {arguments.text or 'the Python manual and library'}.\n"
    )

    original = copy.deepcopy(model)
    try:
        print(ql.convert(model), end="\n\n", flush=True)
    except ValueError as error:
        raise UsageError(str(error)) from error
    baseline_name = "bf16" if device.type == "cuda" else "fp32"
    baseline = _train(original.to(device), data, settings, baseline_name, None)
    del original
    before = launches.copy()
    fp8 = _train(model.to(device), data, settings, "FP8", PRESETS[arguments.recipe])
    print(f"\n{chart(baseline_name, baseline.losses, fp8.losses)}\n")
    print(_summary(baseline_name, baseline, fp8, data.tokens_per_step), end="\n\n")
    print(_what_ran(device, arguments.recipe, launches - before))


def _choose_device(requested: str | None) -> torch.device:
    if requested == "cpu":
        return torch.device("cpu")
    if (reason := fp8_gpu_unsupported_reason()) is None:
        return torch.device("cuda")
    if requested == "cuda":
        raise UsageError(f"FP8 on cuda {reason}. Use --device cpu to emulate it.")
    print(f"Running on the CPU: real FP8 {reason}.")
    return torch.device("cpu")


def _new_model(device: torch.device, settings: Hyperparameters, text: str) -> tuple[nn.Module, Tensor]:
    with device:
        model = Transformer(*_WIDTH_AND_DEPTH[device.type], settings.context)
    return model, torch.tensor(list(text.encode()), dtype=torch.int64)


def _load_model(name: str, text: str) -> tuple[nn.Module, Tensor]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise UsageError("--model needs transformers. Install it with `pip install transformers`.") from error
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load {name!r}. Name a causal language model or its folder. ({cause})") from error
    model.config.use_cache = False
    return model, torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64)


def python_text(limit: int) -> str:
    """Up to `limit` characters of Python's language reference, followed by its standard library's source."""
    text = "\n".join(topics[name] for name in sorted(topics))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if len(text) >= limit:
            break
        text += path.read_text(encoding="utf-8", errors="replace")
    return text[:limit]


def read_text(path: Path, encoding: str, limit: int) -> str:
    """The file's first `limit` characters, with line ends as "\\n". A byte order mark overrides `encoding`."""
    try:
        with path.open("rb") as file:
            start = file.peek(4)
            encoding = next((name for marks, name in _BYTE_ORDER_MARKS if start.startswith(marks)), encoding)
            text = io.TextIOWrapper(file, encoding).read(limit)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give --text a plain text file.") from error
    except LookupError as error:
        raise UsageError(f"there is no text encoding {encoding!r}. Try --encoding utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not {encoding} text. Name its encoding, as in --encoding cp1252.") from error
    if "\0" in text:
        raise UsageError(
            f"{path} holds NUL bytes. Give a plain text file, or --encoding utf-16-le if that is what it is."
        )
    return text


def split(tokens: Tensor, settings: Hyperparameters) -> Batches:
    """Cut the text into windows, hold up to a tenth out, and deal the rest into batches, repeating it if need be."""
    if len(tokens) < _FEWEST_TOKENS:
        raise UsageError(f"the text has {len(tokens)} tokens, and training needs {_FEWEST_TOKENS}. Give a longer one.")
    length = min(settings.context + 1, len(tokens) // 4)
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held = max(1, min(len(windows) // 10, _HELD_OUT_BATCHES * settings.batch))
    batch = min(settings.batch, held)
    held_out, rest = windows[: held // batch * batch].view(-1, batch, length), windows[held:]
    return Batches(
        rest[torch.arange(settings.steps * settings.batch) % len(rest)].view(settings.steps, settings.batch, length),
        held_out,
    )


def _schedule(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / (0.2 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def _train(model: nn.Module, data: Batches, settings: Hyperparameters, title: str, recipe: ql.Recipe | None) -> History:
    """Train float32 weights, on a GPU under bfloat16 autocast. Both precisions get the same batches and seed."""
    device = next(model.parameters()).device
    torch.manual_seed(0)

    def loss_of(windows: Tensor) -> Tensor:
        fp8 = ql.fp8_recipe(recipe, enabled=recipe is not None)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"), fp8:
            return next_token_loss(model, windows)

    def compute_gradients(windows: Tensor) -> Tensor:
        model.zero_grad()
        (loss := loss_of(windows)).backward()
        return loss.detach()

    @torch.no_grad()
    def evaluate() -> float:
        model.eval().zero_grad()
        return torch.stack([loss_of(windows) for windows in data.held_out.to(device)]).mean().item()

    parameters, batches, rate = model.train().parameters(), data.training.to(device), settings.learning_rate
    return train(title, parameters, batches, compute_gradients, evaluate, learning_rate=rate, schedule=_schedule)


def _resample(losses: list[float]) -> list[float]:
    edges = [column * len(losses) // _CHART_WIDTH for column in range(_CHART_WIDTH + 1)]
    return [statistics.fmean(losses[start : max(end, start + 1)]) for start, end in itertools.pairwise(edges)]


def chart(baseline_name: str, baseline: list[float], fp8: list[float]) -> str:
    """Two loss curves, drawn in text."""
    curves = {"o": _resample(baseline), "x": _resample(fp8)}
    finite = [value for curve in curves.values() for value in curve if math.isfinite(value)] or [0.0]
    top = max(finite)
    row_height = (top - min(finite)) / (_CHART_HEIGHT - 1) or 1.0
    grid = [[" "] * _CHART_WIDTH for _ in range(_CHART_HEIGHT)]
    for mark, curve in curves.items():
        for column, value in enumerate(curve):
            if math.isfinite(value):
                row = grid[round((top - value) / row_height)]
                row[column] = mark if row[column] == " " else "*"
    lines = [f"{top - index * row_height:7.3f} |{''.join(row)}".rstrip() for index, row in enumerate(grid)]
    axis = [f"{'+':>9}{'-' * _CHART_WIDTH}", f"{'step 1':>15}{len(baseline):>{_CHART_WIDTH - 6}}"]
    return "\n".join([f"Training loss (o {baseline_name}, x FP8, * both)", *lines, *axis])


def _summary(baseline_name: str, baseline: History, fp8: History, tokens_per_step: int) -> str:
    losses = [history.held_out[-1][1] for history in (baseline, fp8)]
    speeds = [tokens_per_step / history.step_seconds for history in (baseline, fp8)]
    rows = [
        ("", baseline_name, "FP8", ""),
        ("held-out loss", *(f"{loss:.4f}" for loss in losses), f"{losses[1] / losses[0] - 1:+.2%}"),
        ("tokens/s", *(f"{speed:,.0f}" for speed in speeds), f"{speeds[1] / speeds[0]:.2f}x"),
    ]
    return "\n".join(format_table(rows, right=(1, 2, 3), indent=""))


def _what_ran(device: torch.device, recipe: str, gemms: Counter[str]) -> str:
    counts = ", ".join(f"{name} {count:,}" for name, count in gemms.most_common())
    backends, target = f"{recipe}'s FP8 GEMMs by backend: {counts}", target_of(device)
    if target.vendor == "cpu":
        return f"{backends}.\nFP8 was emulated on the CPU, which shows its accuracy but not its speed."
    configs = "untuned default" if table_name("quantize", target) == "default" else f"tuned {target.arch}"
    ran = f"{backends}.\nRan on {target.name}, with Triton quantizers in their {configs} configuration."
    if is_emulated(recipe, target):
        return f"{ran}\nMXFP8 was emulated in bfloat16 on this GPU, which shows its accuracy but not its speed."
    return ran
