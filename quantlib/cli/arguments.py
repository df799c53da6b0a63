"""What the commands share for reading their arguments."""

import argparse


class UsageError(Exception):
    """A mistake that the user can fix. It is printed without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
