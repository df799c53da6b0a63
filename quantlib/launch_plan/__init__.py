"""Launch plans: what a program allocates and launches is worked out once for a shape, and then replayed.

A *program* is a function of fixed settings and of tensors, whose course depends only on the settings and on the
tensors' shapes, strides, dtypes and alignment. It may be any number of layers long.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from quantlib._compat.dispatch import dispatch_mode_count
from quantlib._compat.dynamo import never_compile
from quantlib._compat.triton import DIRECT_RELEASES
from quantlib.custom_ops import needs_dispatcher
from quantlib.launch import interceptors, this_thread
from quantlib.launch_plan.cache import Entries, add_entry, find_entries
from quantlib.launch_plan.recorder import overlap, record
from quantlib.target import target_of

Program = Callable[..., Sequence[Tensor | None]]


def plans_of(program: Program, settings: object, tensors: Sequence[Any]) -> Entries | None:
    """Where the program's plans for tensors like these are kept. `settings` counts by identity."""
    return find_entries((program, id(settings)), tensors)[0]


@never_compile
def run_program(program: Program, settings: object, *tensors: Any) -> Sequence[Tensor | None]:
    """`program(settings, *tensors)`, of which the first is a tensor. It must not record autograd history.

    The caller keeps one object for each value of `settings`.
    """
    plans = plans_of(program, settings, tensors)
    return program(settings, *tensors) if plans is None else replay_or_record(plans, program, settings, tensors)


@never_compile
def replay_or_record(plans: Entries, program: Program, settings: object, tensors: Sequence[Any]) -> Sequence[Any]:
    """`run_program`, for a caller that has kept `plans_of` these tensors, or of others with None in the same places."""
    if interceptors or dispatch_mode_count():
        return program(settings, *tensors)
    given = [tensor for tensor in tensors if tensor is not None]
    for passes, plan, _ in plans:
        if passes(*given):
            if plan is None:
                return program(settings, *tensors)
            if (results := plan(given)) is not None:
                return results
    # Of overlapping tensors, a recording could not tell which one a kernel was given.
    if target_of(device := given[0].device).triton not in DIRECT_RELEASES or needs_dispatcher(*given) or overlap(given):
        return program(settings, *tensors)
    results, plan = record(functools.partial(program, settings), tensors, device)
    add_entry(plans, given, plan, settings)
    return results


def keep_peak() -> None:
    """Have the running program's plan take no more memory than the program, however little scratch it has."""
    if this_thread.recorder is not None:
        this_thread.recorder.keeps_peak = True


def several_streams() -> contextlib.AbstractContextManager[None]:
    """A block of a program in which `call_opaque` changes the stream. It must end on the first, with the others joined.

    A plan allocates what the block uses before it, and frees or reuses none of that until after it. If the block itself
    allocates, the program gets no plan.
    """
    return contextlib.nullcontext() if this_thread.recorder is None else this_thread.recorder.holding()
