"""The text that the demo trains on."""

import codecs
import io
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from quantlib.cli.arguments import UsageError

# UTF-32's marks first, since one begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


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
