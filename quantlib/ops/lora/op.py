"""`torch.ops.quantlib.stack_factors`: the reference for CPU tensors, the Triton kernel for all others."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.formats import Layout, ceil_div, round_up
from quantlib.launch import allocate, launch
from quantlib.target import target_of
from quantlib.tuning import Config

_SPAN, _CONFIG = 1024, Config(warps=4)


def reference(parts: list[Tensor], scales: list[float], multiple: int, dtype: torch.dtype) -> Tensor:
    stacked = torch.cat([(part.detach().float() * scale).to(dtype) for part, scale in zip(parts, scales, strict=True)])
    return F.pad(stacked, (0, -stacked.shape[1] % multiple)).contiguous()


def _layout(parts: list[Tensor], multiple: int, dtype: torch.dtype) -> Layout:
    return [((sum(part.shape[0] for part in parts), round_up(parts[0].shape[1], multiple)), dtype)]


def _run(parts: list[Tensor], scales: list[float], multiple: int, dtype: torch.dtype) -> Tensor:
    if target_of(parts[0].device).vendor == "cpu":
        return reference(parts, scales, multiple, dtype)
    from quantlib.ops.lora.kernel import stack_factors_kernel  # Triton may be absent.

    (out,), missing = allocate(_layout(parts, multiple, dtype), parts[0].device), 3 - len(parts)
    ends = itertools.accumulate([*map(len, parts), *[0] * missing])
    of_parts = [value for part, scale in zip(parts, scales, strict=True) for value in (*part.stride(), float(scale))]
    scalars = *ends, *of_parts, *[None] * 3 * missing, parts[0].shape[1], out.shape[1], _SPAN
    launch(stack_factors_kernel, ceil_div(out.numel(), _SPAN), _CONFIG, (*parts, *[None] * missing, out), scalars)
    return out


_op = direct_op(
    "stack_factors(Tensor[] parts, float[] scales, int multiple, ScalarType dtype) -> Tensor",
    _run,
    lambda parts, _, *rest: empty_buffers(parts[0], _layout(parts, *rest))[0],
)


def stack_factors(
    parts: Sequence[Tensor], dtype: torch.dtype, scales: Sequence[float] = (), multiple: int = 1
) -> Tensor:
    """Up to three matrices of one width, each times its scale, one below the other. Zeros pad it to a `multiple`."""
    return _op(list(parts), list(scales) or [1.0] * len(parts), multiple, dtype)
