"""Writes the user's table, all at once or not at all."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantlib._atomic import staged_file
from quantlib.cli.common import UsageError
from quantlib.target import Target
from quantlib.tuning import Config
from quantlib.tuning.config import BREAK_EVEN_KEY
from quantlib.tuning.search_space import tunable_fields
from quantlib.tuning.user_table import (
    VARIABLE,
    NewerTableError,
    TableError,
    checked_break_even,
    checked_chunks,
    checked_configs,
    default_path,
    read_table,
    table_text,
)

# Machines that share a home folder save their chunk counts at the same moment.
_LOCK_SECONDS = 10


def _salvaged(path: Path, target: Target) -> tuple[dict[str, Any], list[TableError]]:
    """What is valid of the table at `path`, and what is wrong with the rest."""
    if not os.path.exists(path) or (os.path.isfile(path) and os.path.getsize(path) == 0):
        return {"configs": {}}, []
    try:
        table, faults = read_table(path, target), []
    except TableError as error:
        return {"configs": {}}, [error]
    for name, entry in list(table["configs"].items()):
        try:
            checked_configs({name: entry}, target)
        except TableError as error:
            faults.append(error)
            del table["configs"][name]
    for key, check in (("chunks", checked_chunks), (BREAK_EVEN_KEY, checked_break_even)):
        try:
            check(table.get(key, {}))
        except TableError as error:
            faults.append(error)
            del table[key]
    return table, faults


def _table_to_keep(path: Path, target: Target) -> tuple[dict[str, Any], list[TableError]]:
    """The old table. A bad one in the cache is ours to mend, unless its format is newer. Any other bad file is not."""
    table, faults = _salvaged(path, target)
    if faults and (path != default_path(target) or not os.path.isfile(path) or isinstance(faults[0], NewerTableError)):
        raise UsageError(f"will not overwrite {path}, which {faults[0]}. Move it away, or give another --output.")
    return table, faults


def _set_aside(path: Path, faults: Sequence[TableError]) -> None:
    names = (f"{path}.old{number}" for number in itertools.count(1))
    os.rename(path, copy := next(name for name in names if not os.path.lexists(name)))
    print(f"The old table is kept as {copy}. The new one drops what was wrong with it:")
    print(*(f"  It {fault}." for fault in faults), sep="\n")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Yields the file that `path` leads to, and turns an `OSError` in the block into advice."""
    path = Path(os.path.realpath(path))
    try:
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise PermissionError(0, "it is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        reason = "another process is writing it" if isinstance(error, BlockingIOError) else error.strerror
        raise UsageError(f"cannot write {path}: {reason}. Choose another place with --output or {VARIABLE}.") from None


def check_destination(path: Path, target: Target) -> None:
    """Refuse a table that could not be saved. It takes no lock, since every rank calls it at once."""
    _table_to_keep(path, target)
    with _writing(path) as real, tempfile.TemporaryFile(dir=real.parent) as probe:
        probe.write(b"{}")


def save(configs: Sequence[Config], path: Path, target: Target, chunks: Mapping[str, Any] | None = None) -> None:
    """Merge `configs` and `chunks` into the table as it is now. If that fails, print it."""
    entries = {config.name: tunable_fields(config) for config in configs}
    try:
        old, faults = _table_to_keep(path, target)
        entries = old["configs"] | entries
        if chunks:
            old["chunks"] = {**old.get("chunks", {}), **chunks}
        with _writing(path) as real, staged_file(real, wait=_LOCK_SECONDS) as staged:
            staged.write_text(table_text(entries, target, old), encoding="utf-8")
            if faults:
                _set_aside(real, faults)
    except UsageError as error:
        print(table_text(entries, target, {"chunks": chunks} if chunks else None), end="", flush=True)
        raise UsageError(f"{error} The table is printed above.") from None
