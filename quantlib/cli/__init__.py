"""The command line."""

import argparse
import sys
import textwrap

import torch

import quantlib
from quantlib.cli import bench, convergence, demo, doctor, quantize, tune
from quantlib.cli.common import Failed, UsageError
from quantlib.errors import UnsupportedError
from quantlib.target import disabled_switches

_COMMANDS = {
    "demo": demo,
    "quantize": quantize,
    "bench": bench,
    "convergence": convergence,
    "doctor": doctor,
    "tune": tune,
}
_WITH_LESS_MEMORY = {
    "demo": "Use --device cpu or a smaller --model",
    "quantize": "Use --device cpu",
    "convergence": "Free its memory, or use a larger one",
    "doctor": "Free its memory, so that FP8 can be timed",
}


def _check_environment() -> None:
    try:
        disabled_switches()
    except ValueError as error:
        raise UsageError(error) from None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m quantlib", description="Blockwise FP8 training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"quantlib {quantlib.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        paragraphs = (command.__doc__ or "").split("\n\n")
        description = "\n\n".join(textwrap.fill(text, 79, break_on_hyphens=False) for text in paragraphs)
        subparser = commands.add_parser(
            name, help=paragraphs[0], description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        _check_environment()
        arguments.run(arguments)
    except (Failed, UsageError, UnsupportedError) as error:
        print(f"quantlib {arguments.command}: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        way_out = _WITH_LESS_MEMORY.get(arguments.command, "Name other suites")
        print(f"quantlib {arguments.command}: the GPU ran out of memory. {way_out}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
