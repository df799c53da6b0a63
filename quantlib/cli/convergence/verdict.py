"""Compares the runs. The first is bf16, the second has another seed, and the rest are FP8 with the first one's seed."""

from pathlib import Path

from quantlib.cli.convergence.pretraining import Run

_TOLERANCE = 0.0025


def _excess(run: Run, runs: list[Run]) -> float:
    return run.final / runs[0].final - 1


def allowance(runs: list[Run]) -> float:
    return max(_TOLERANCE, abs(_excess(runs[1], runs)))


def outside(runs: list[Run]) -> list[Run]:
    return [run for run in runs[2:] if not abs(_excess(run, runs)) <= allowance(runs)]


def table(runs: list[Run]) -> str:
    line = "{:<24}{:>14}{:>12}{:>14}{:>20}".format
    rows = [
        line(run.name, f"{run.final:.4f}", f"{_excess(run, runs):+.2%}", f"{run.in_bf16:.4f}", f"{run.fp8_gemms:,}")
        for run in runs
    ]
    title = f"{runs[0].parameters:,} parameters, {runs[0].held_out[-1][0]:,} tokens"
    return "\n".join([title, line("", "held-out loss", "over bf16", "with FP8 off", "FP8 GEMMs a step"), *rows])


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for run, style in zip(runs, ("k-", "k:", "C0-o", "C1--s"), strict=True):
        millions, losses = [tokens / 1e6 for tokens, _ in run.held_out], [loss for _, loss in run.held_out]
        excess = [100 * (loss / wide - 1) for loss, (_, wide) in zip(losses, runs[0].held_out, strict=True)]
        absolute.plot(millions, losses, style, label=run.name, linewidth=1.2, markersize=3)
        relative.plot(millions, excess, style, linewidth=1.2, markersize=3)
    relative.axhspan(-100 * _TOLERANCE, 100 * _TOLERANCE, color="0.9")
    absolute.set(xlabel="Millions of tokens", ylabel="Held-out loss")
    relative.set(xlabel="Millions of tokens", ylabel=f"Over bf16, in %; the band is {_TOLERANCE:.2%}")
    absolute.legend()
    figure.savefig(path, dpi=100)
