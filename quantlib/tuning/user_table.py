"""The user's table, which `python -m quantlib tune` writes. docs/reference/formats.md gives its place and format."""

import functools
import itertools
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from quantlib.target import Target
from quantlib.tuning.config import BREAK_EVEN_KEY, BreakEven, Config, shipped_config
from quantlib.tuning.search_space import CHOICES, config_unsupported_reason

FORMAT = 1
VARIABLE = "QUANTLIB_TUNING_TABLE"
KINDS_OF_CHUNKS, MOST_CHUNKS = ("gather", "scatter"), 64
_MOST_BYTES = 2**20


class TableError(Exception):
    """Why a table cannot be used, as the rest of a sentence that starts with its path."""


class NewerTableError(TableError):
    """A later release wrote it, and may still need it."""


def _header(target: Target) -> dict[str, Any]:
    return {"format": FORMAT, "gpu": target.name, "triton": ".".join(map(str, target.triton))}


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")) / "quantlib"


def default_path(target: Target) -> Path:
    gpu = "-".join(re.findall(r"[a-z0-9]+", target.name.lower()))
    return cache_folder() / f"{gpu}-triton-{_header(target)['triton']}.json"


def table_path(target: Target) -> Path:
    named = os.environ.get(VARIABLE)
    return Path(os.path.expanduser(named)) if named else default_path(target)


def _document(path: Path) -> Any:
    if not os.path.isfile(path):  # Opening a pipe would wait for a writer.
        raise TableError("is not a file" if os.path.exists(path) else "does not exist")
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise TableError(f"cannot be read ({error.strerror})") from None
    if len(content) > _MOST_BYTES:
        raise TableError(f"is larger than the {_MOST_BYTES:,} bytes that a table may have")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TableError(f"is not JSON ({error})") from None


def read_table(path: Path, target: Target) -> dict[str, Any]:
    """A table for this GPU and Triton release, as it is stored. Its entries are not checked."""
    document: dict[str, Any] = _document(path)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise NewerTableError(f"has format {version}, which needs a newer quantlib")
    if version is not None and type(version) is not int:
        raise TableError(f'has "format": {json.dumps(version):.40}, which must be an integer such as {FORMAT}')
    if version is None or version < 1 or not isinstance(document.get("configs"), dict):
        raise TableError(f'is not a JSON object with "format": {FORMAT} and an object "configs"')
    for key, expected in _header(target).items():
        if key != "format" and document.get(key) != expected:
            raise TableError(f'is for "{key}": {json.dumps(document.get(key)):.80}, not {json.dumps(expected)}')
    return document


def _inheritance_advice(config: Config, entry: Mapping[str, Any], target: Target) -> str:
    """The fewest fields to add to a refused entry, if the values that it inherits are at fault."""
    omitted = {field: values[::-1] for field, values in CHOICES[config.name].items() if field not in entry}
    fixes = [
        {field: value for field, value in zip(omitted, values, strict=True) if value != getattr(config, field)}
        for values in itertools.product(*omitted.values())
    ]
    for fix in sorted(fixes, key=len):
        if config_unsupported_reason(config._replace(**fix), target) is None:
            inherited = json.dumps({field: getattr(config, field) for field in fix})
            return f". It inherits {inherited[1:-1]} from the shipped config, so add {json.dumps(fix)[1:-1]}"
    return ""


def _config(name: str, entry: Any, target: Target) -> Config:
    if not isinstance(entry, dict):
        raise TableError(f'has an entry "{name}" that is not an object')
    if unknown := [field for field in entry if field == "name" or field not in Config._fields]:
        raise TableError(f'has an entry "{name}" with {unknown[0]!r:.40}, but takes only {", ".join(CHOICES[name])}')
    config = shipped_config(name, target.arch)._replace(**entry)
    if reason := config_unsupported_reason(config, target):
        raise TableError(f'has an entry "{name}" that {reason}{_inheritance_advice(config, entry, target)}')
    return config


def checked_configs(entries: Mapping[str, Any], target: Target) -> dict[str, Config]:
    """The entries as configs, less names that it does not know, which another release may have written."""
    return {name: _config(name, entry, target) for name, entry in entries.items() if name in CHOICES}


def checked_chunks(entries: Any) -> dict[str, dict[str, int]]:
    def is_valid(ranks: str, entry: Any) -> bool:
        named = ranks.isdecimal() and isinstance(entry, dict) and set(entry) <= set(KINDS_OF_CHUNKS)
        return named and all(type(count) is int and 1 <= count <= MOST_CHUNKS for count in entry.values())

    if not isinstance(entries, dict) or not all(itertools.starmap(is_valid, entries.items())):
        example = '{"8": {"gather": 4, "scatter": 4}}'
        raise TableError(f'has "chunks" that are not like {example}, with counts from 1 to {MOST_CHUNKS}')
    return entries


def checked_break_even(entry: Any) -> dict[str, int | None]:
    def is_valid(name: str, size: Any) -> bool:
        return name in BreakEven._fields and (size is None or (type(size) is int and 1 <= size < 2**31))

    if not isinstance(entry, dict) or not all(itertools.starmap(is_valid, entry.items())):
        raise TableError(
            f'has a "{BREAK_EVEN_KEY}" that is not like {{"inference": 1024}}. It takes '
            f"{', '.join(BreakEven._fields)}, each a positive integer below 2^31, or null for never"
        )
    return entry


def table_text(entries: Mapping[str, Any], target: Target, old: Mapping[str, Any] | None = None) -> str:
    """JSON, with a line for each entry. It keeps any keys that the user added to the `old` table."""
    keys = {**(old or {}), **_header(target)}
    header = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in keys.items() if key != "configs")
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    return f'{{\n{header}  "configs": {{\n{lines}\n  }}\n}}\n'


class _Table(NamedTuple):
    configs: dict[str, Config]
    chunks: dict[str, dict[str, int]]
    break_even: dict[str, int | None]


_EMPTY = _Table({}, {}, {})


@functools.cache
def _load(target: Target) -> _Table:
    path = table_path(target)
    if not os.environ.get(VARIABLE) and not os.path.exists(path):
        return _EMPTY
    try:
        table = read_table(path, target)
        return _Table(
            checked_configs(table["configs"], target),
            checked_chunks(table.get("chunks", {})),
            checked_break_even(table.get(BREAK_EVEN_KEY, {})),
        )
    except TableError as error:
        fix = f"Correct or unset {VARIABLE}, or" if os.environ.get(VARIABLE) else "Correct or delete it, or"
        message = f"quantlib uses its shipped launch configs, since the tuning table {path} {error}."
        warnings.warn(f"{message} {fix} write a new table with `python -m quantlib tune`.", stacklevel=1)
        return _EMPTY


def _loaded(target: Target) -> _Table:
    """Read once for each GPU model, so that a bad table warns once."""
    if target.vendor not in ("nvidia", "amd") or not target.triton:
        return _EMPTY
    return _load(target._replace(sms=0, disabled=frozenset(), forced=frozenset()))


def user_configs(target: Target) -> dict[str, Config]:
    return _loaded(target).configs


def user_chunks(target: Target) -> dict[str, dict[str, int]]:
    return _loaded(target).chunks


def user_break_even(target: Target) -> dict[str, int | None]:
    return _loaded(target).break_even


_DEFAULT = 4


def chunk_counts(target: Target, ranks: int) -> list[int]:
    entry = {} if "tuning" in target.disabled else user_chunks(target).get(str(ranks), {})
    return [entry.get(kind, _DEFAULT if ranks > 1 else 1) for kind in KINDS_OF_CHUNKS]
