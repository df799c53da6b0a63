"""The command line."""

import argparse
import sys

import torch

from quantlib.cli import bench, demo, doctor, tune
from quantlib.cli.arguments import Failed, UsageError
from quantlib.errors import UnsupportedError
from quantlib.target import disabled_switches


def _check_environment() -> None:
    try:
        disabled_switches()
    except ValueError as error:
        raise UsageError(error) from None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m quantlib", description="Blockwise FP8 training for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in (("demo", demo), ("bench", bench), ("doctor", doctor), ("tune", tune)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        _check_environment()
        arguments.run(arguments)
    except (Failed, UsageError, UnsupportedError) as error:
        print(f"quantlib {arguments.command}: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        way_out = "Use --device cpu or a smaller --model" if arguments.command == "demo" else "Name other suites"
        print(f"quantlib {arguments.command}: the GPU ran out of memory. {way_out}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
