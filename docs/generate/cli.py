"""The command line's page, from its parsers. argparse's own layout varies with Python and the terminal."""

import argparse

from docs.generate.markdown import blocks, escape, table
from quantlib.cli import make_parser
from quantlib.target import SWITCHES

_INTRODUCTION = """\
# Command line

<!-- Generated from the commands' help by `python -m docs.generate`. -->

Run a command as `python -m quantlib COMMAND`. Each takes `--help`, and `python -m quantlib --version` prints the
version."""

_VARIABLES = {
    "QUANTLIB_DISABLE": (
        "Turns off the features that it names with the words below, with commas between. It is read when a GPU is "
        "first used, and any other word is an error. The automatic choice passes over a backend that is off, and "
        "naming that backend raises `UnsupportedError`."
    ),
    "QUANTLIB_TUNING_TABLE": (
        "The path of the tuning table to read and for `tune` to write, in place of the one in the cache folder. The "
        "table is read once, at the first launch. If it is missing or invalid, quantlib warns and uses its own."
    ),
    "QUANTLIB_TRIANGLE_BACKEND": (
        "The [triangle update's backend](api.md#triangle_multiplicative_update): `hopper`, `triton` or `reference`. "
        'It overrides every `backend` argument but `"reference"`. A compiled model reads it when it is traced, and '
        "`doctor` and `tune` check the kernels regardless."
    ),
    "XDG_CACHE_HOME": (
        "An absolute path that replaces `~/.cache`. The folder `quantlib` in it holds the tuning tables, and the "
        "results of the [checks before a backend's first use](limits.md#gpus-and-triton-releases)."
    ),
    "CUDA_VISIBLE_DEVICES": "The commands use the first GPU that it lists, unless they run under `torchrun`.",
    "LOCAL_RANK, LOCAL_WORLD_SIZE, WORLD_SIZE": "`torchrun` sets these, and `bench` and `tune` read them.",
}
_TURNS_OFF = {
    "hopper": (
        "Every kernel that is written for Hopper: the `hopper` backends of `gemm`, `grouped_gemm` and the triangle "
        "update, and the Hopper kernels of the quantizers, the gated activation, the experts and the loss head."
    ),
    "cublaslt": "The `cublaslt` backend of `gemm`.",
    "mxfp8": (
        "On Blackwell, the block-scaled instruction for `BlockScaling`, whose scales are then float32 and are applied "
        "by the `triton` backend. `MXScaling` and `MXQuantizer` stay as they are."
    ),
    "tuning": (
        "Your tuning table and the one shipped for the GPU, which leaves conservative default configs. "
        '`triangle="auto"` then never takes FP8.'
    ),
}


def _commands() -> dict[str, argparse.ArgumentParser]:
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return commands.choices


def _spelling(action: argparse.Action) -> str:
    """An argument as it is typed."""
    value = f"{{{','.join(action.choices)}}}" if action.choices else str(action.metavar or action.dest.upper())
    if not action.option_strings:
        return f"{value} ..." if action.nargs in ("*", "+") else value
    return action.option_strings[-1] + ("" if action.nargs == 0 else f" {value}")


def _meaning(action: argparse.Action) -> str:
    text = escape((action.help or "") % vars(action))
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _section(name: str, parser: argparse.ArgumentParser) -> list[str]:
    actions = [action for action in parser._actions if action.dest != "help"]
    positional = [f"[{_spelling(a)}]" if a.nargs == "*" else _spelling(a) for a in actions if not a.option_strings]
    usage = " ".join(["python -m quantlib", name, *positional, "[OPTIONS]"])
    rows = [(f"`{_spelling(action)}`", _meaning(action)) for action in actions]
    description = blocks(parser.description or "")
    return [f"## `{name}`", f"```text\n{usage}\n```", *description, table(("Argument", "Meaning"), rows)]


def page() -> str:
    commands = _commands()
    index = [(f"[`{name}`](#{name})", blocks(parser.description or "")[0]) for name, parser in commands.items()]
    variables = [(", ".join(f"`{name}`" for name in names.split(", ")), text) for names, text in _VARIABLES.items()]
    parts = [
        _INTRODUCTION,
        table(("Command", "Purpose"), index),
        *(part for name, parser in commands.items() for part in _section(name, parser)),
        "## Environment variables",
        table(("Variable", "Effect"), variables),
        table(("Word in `QUANTLIB_DISABLE`", "Turns off"), [(f"`{word}`", _TURNS_OFF[word]) for word in SWITCHES]),
    ]
    return "\n\n".join(parts) + "\n"
