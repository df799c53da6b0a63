"""What has been worked out for the layouts of a call's tensors, found in less time than it takes to read them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from quantlib._compat.dispatch import dispatch_mode_count, is_jit_tracing
from quantlib._compat.dynamo import layout_guard
from quantlib.target import target_of

REMEMBERED_KEYS = 1024
_ENTRIES_FOR_A_KEY = 16

# A guard of the tensors, the value, and the object whose `id` is in the key: while it is held, no other can have that.
Entries = list[tuple[Callable[..., bool], Any, object]]


@functools.lru_cache(maxsize=REMEMBERED_KEYS)
def _entries(*key: Hashable) -> Entries:
    return []


def find_entries(key: tuple[Hashable, ...], tensors: Sequence[Any]) -> tuple[Entries | None, list[Any]]:
    """The entries whose guards may pass, and the tensors that are not None. None where a mode or a tracer is on."""
    given = [tensor for tensor in tensors if tensor is not None]
    if dispatch_mode_count() or is_jit_tracing():
        return None, given
    try:
        return _entries(*key, target_of(given[0].device), given[0].shape, given[-1].shape, *map(type, tensors)), given
    except (AttributeError, IndexError, RuntimeError, TypeError):  # One is no tensor, or has no constant shape.
        return None, given


def add_entry(entries: Entries, given: Sequence[Tensor], value: Any, held: object) -> None:
    entries[:] = [(layout_guard(given), value, held), *entries[: _ENTRIES_FOR_A_KEY - 1]]
