"""Whether a call of the triangle update contracts in FP8: as its recipe demands, or where that is faster."""

import operator
from typing import Protocol

import torch

from quantlib._compat.dynamo import assume_constant_result
from quantlib.formats import BLOCK, round_up
from quantlib.ops.triangle.layout import TrianglePlan
from quantlib.ops.triangle.op import BACKENDS
from quantlib.target import Target, switch_unsupported_reason, target_of, triton_unsupported_reason
from quantlib.tuning import break_even_for

NARROW = 128  # The tables have sizes for widths up to this, and others for wider layers.
# FP8 pads N to a multiple of 128, and 16 bits to a multiple of 16. Each row between the two counts as this many fewer.
PADDING_COST = 2


class TriangleRecipe(Protocol):
    """The fields of a recipe that count here."""

    @property
    def triangle(self) -> bool | str: ...
    @property
    def forward(self) -> object: ...
    @property
    def dgrad(self) -> object: ...


def fp8_choice(recipe: TriangleRecipe | None) -> bool | str:
    """True, False or "auto"."""
    return False if recipe is None or recipe.forward is None or recipe.dgrad is None else recipe.triangle


def _unmeasured_reason(target: Target, width: int, dim: int, dtype: torch.dtype, backend: str | None) -> str | None:
    """Why the tables' sizes do not hold for this call. They are those of the GPU's fastest backend."""
    if reason := triton_unsupported_reason(target):
        return f"it {reason}"
    measured = "hopper" if target.wgmma else "triton"
    if backend not in (None, measured):
        return f'the break-even sizes are for backend "{measured}", not "{backend}"'
    plan = TrianglePlan(1, BLOCK, dim, width, dtype, True, 1e-5, dtype, True)
    reason = BACKENDS[measured].unsupported_reason(plan, target)
    return reason and f'the break-even sizes are for backend "{measured}", which {reason}'


def _sizes(target: Target, width: int) -> tuple[int | None, int | None]:
    """For inference and for training."""
    sizes = break_even_for(target)
    return (sizes.inference, sizes.training) if width <= NARROW else (sizes.wide_inference, sizes.wide_training)


@assume_constant_result
def _least_n(
    device: torch.device, width: int, dim: int, training: bool, dtype: torch.dtype, backend: str | None
) -> int:
    """The break-even size, or 0 if there is none."""
    target = target_of(device)
    least = _sizes(target, width)[training]
    return 0 if least is None or _unmeasured_reason(target, width, dim, dtype, backend) else least


def contracts_in_fp8(
    recipe: TriangleRecipe | None,
    n: int,
    width: int,
    training: bool,
    device: torch.device,
    *,
    dtype: torch.dtype = torch.bfloat16,
    backend: str | None = None,
    dim: int | None = None,
) -> bool:
    """Whether this call contracts in FP8. A compiler gets one guard on `n`, and so at most two graphs.

    The keywords say which kernels run. Pass them all, or "auto" may take FP8 on kernels that were never measured.

    Args:
        width: The larger of `dim` and `hidden`.
        training: Whether the call may be part of a training step. It must not change when a checkpoint recomputes.
        dtype: That of the GEMMs and the result, after autocast.
        backend: The one that the caller or the environment names, if any.
        dim: The input's width. By default `width`.
    """
    choice = fp8_choice(recipe)
    if isinstance(choice, bool):
        return choice
    # `index` makes a traced size a constant, with a guard.
    widths = operator.index(width), operator.index(width if dim is None else dim)
    least = _least_n(device, *widths, training, dtype, backend)
    if least and n - PADDING_COST * (round_up(n, BLOCK) - round_up(n, 16)) >= least:  # noqa: SIM103
        return True  # Only a branch turns a traced comparison into a bool.
    return False


def describe(target: Target, width: int, dim: int, backend: str | None) -> str:
    """The sizes at which "auto" takes FP8 in 16 bits, as the rest of a sentence."""
    reason = _unmeasured_reason(target, width, dim, torch.bfloat16, backend)
    sizes = _sizes(target, width)
    if not reason and not any(sizes):
        off = switch_unsupported_reason("tuning", target)
        reason = f"every table {off}" if off else f"no table has a break-even size for {target.name} at this width"
    if reason:
        return f"at no N: {reason}"
    inference, training = (f"from N = {size:,}" if size else "at no N" for size in sizes)
    return f"{inference} in inference and {training} in training"
