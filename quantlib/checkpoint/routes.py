"""Matches the tensors of a checkpoint to those of a model, from their names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from quantlib.checkpoint import hugging_face
from quantlib.checkpoint.layout import listing
from quantlib.checkpoint.slots import Slot
from quantlib.formats import dtype_name

_ANOTHER_MODEL = "Check that the model is built from this checkpoint's config."
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Route(NamedTuple):
    """Stored tensors, and the model's tensors that they become. Without `convert` there is one of each."""

    sources: list[str]
    targets: list[str]
    convert: hugging_face.Conversion | None


class Match(NamedTuple):
    routes: list[Route]
    ties: list[list[str]]  # For each tensor of the model, all of its keys.
    missing: set[str]
    unexpected: set[str]


def match(model: nn.Module, slots: Mapping[str, Slot], stored: Mapping[str, Tensor]) -> Match:
    """`stored` holds meta tensors, and no scales. Raises for a tensor that has a place and does not fit it."""
    if hugging_face.is_pretrained(model):
        groups = hugging_face.group_keys(model, stored, slots)
    else:
        groups = [([key], key) for key in stored]
    routes, unexpected, filled = [], set(), dict[str, str]()
    for sources, way in groups:
        arriving = {way: stored[sources[0]]} if isinstance(way, str) else _rehearse(way, sources, stored)
        unexpected.update(arriving.keys() - slots.keys())
        if targets := [key for key in arriving if key in slots]:
            routes.append(Route(sources, targets, None if isinstance(way, str) else way))
        for key in targets:
            _check_floats({source: stored[source] for source in sources}, key, slots[key].tensor)
            _check_fit(listing(sources), arriving[key], key, slots[key].tensor)
            if filled.setdefault(key, sources[0]) != sources[0]:
                raise ValueError(f"the checkpoint's {filled[key]} and {sources[0]} both load as {key}. Remove one.")
    ties = _ties(model, slots)
    missing = {key for keys in ties if filled.keys().isdisjoint(keys) for key in keys}
    return Match(routes, ties, *hugging_face.unexcused(model, missing, unexpected))


def _rehearse(convert: hugging_face.Conversion, sources: list[str], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    _check_numbering(sources)
    try:
        return convert(
            {key: stored[key].float() if stored[key].is_floating_point() else stored[key] for key in sources}
        )
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint's {listing(sources)} do not fit together ({error}). Some may be missing. {_ANOTHER_MODEL}"
        ) from error


def _check_numbering(sources: list[str]) -> None:
    """transformers stacks experts in the order of their keys, whatever their numbers."""
    families = defaultdict(set)
    for key in sources:
        if number := _EXPERT_NUMBER.search(key):
            families[key[: number.start()], key[number.end() :]].add(number[0])
    for (before, after), numbers in families.items():
        if gaps := [number for number in range(len(numbers)) if str(number) not in numbers]:
            raise ValueError(
                f"the checkpoint lacks {before}{gaps[0]}{after}, but has experts with higher numbers, which would load "
                "in the wrong places. Download or write the folder again."
            )


def _check_fit(source: str, stored: Tensor, key: str, own: Tensor) -> None:
    if stored.shape != own.shape:
        raise ValueError(
            f"the checkpoint's {source} gives shape {tuple(stored.shape)}, but the model's {key} has "
            f"{tuple(own.shape)}. {_ANOTHER_MODEL}"
        )


def _check_floats(sources: Mapping[str, Tensor], key: str, own: Tensor) -> None:
    """One by one, since stacking would promote a matrix of integers among floats."""
    for source, stored in sources.items():
        if own.is_floating_point() and not stored.is_floating_point() and own.ndim in (2, 3):
            raise ValueError(
                f"the checkpoint's {source} is {dtype_name(stored.dtype)}, but the model's {key} holds floats. Use a "
                "checkpoint whose weights are not quantized to integers."
            )


def _ties(model: nn.Module, slots: Mapping[str, Slot]) -> list[list[str]]:
    """Accelerate's `init_empty_weights` breaks ties, so for meta tensors the model's word counts too."""
    declared = hugging_face.declared_ties(model)
    groups = defaultdict(list)
    for key in sorted(slots, key=lambda key: key in declared):
        tied = declared.get(key) in slots and slots[key].tensor.is_meta
        groups[slots[declared[key] if tied else key].identity].append(key)
    return list(groups.values())


def mismatch(found: Match) -> str:
    """What is missing and what is left over, or nothing."""
    faults = [f"lacks {listing(found.missing)}"] if found.missing else []
    faults += [f"has {listing(found.unexpected)}, for which the model has no place"] if found.unexpected else []
    return f"the checkpoint {'; and it '.join(faults)}." if faults else ""
