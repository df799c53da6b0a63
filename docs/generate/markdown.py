"""Writes the Markdown that the pages share."""

import re
from collections.abc import Iterable, Sequence

CODE = re.compile(r"(`[^`]+`)")


def escape(text: str) -> str:
    """Keep a product such as (2 * hidden, dim) from being read as emphasis."""
    return "".join(part if part.startswith("`") else part.replace("*", r"\*") for part in CODE.split(text))


def blocks(text: str) -> list[str]:
    """The paragraphs, lists and indented code of plain text, with one line for each paragraph or item."""
    found = []
    for block in text.strip().split("\n\n"):
        if block.startswith("    "):
            found.append("\n".join(["```text", *(line[4:] for line in block.splitlines()), "```"]))
        else:
            found.append("\n".join(escape(" ".join(item.split())) for item in re.split(r"\n(?=- )", block)))
    return found


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
