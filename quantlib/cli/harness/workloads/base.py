"""What `tune` and `doctor` know of a kernel, and the pieces that several workloads share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlib.formats import BLOCK, ceil_div
from quantlib.quantize.quantizer import BlockQuantizer, MXQuantizer, SharedScaleQuantizer, SubchannelQuantizer
from quantlib.target import Target, gluon_unsupported_reason, override_target, triton_unsupported_reason
from quantlib.tensor import QuantizedTensor

Candidates = Sequence[Mapping[str, Any]]

# A kernel and the reference may round a value to neighbours: 2^-7 apart in bfloat16, and 2^-3 in FP8.
BFLOAT16_TOLERANCE, FP8_TOLERANCE = 0.03, 0.15

BY_1X128, BY_128X128, SHARED = SubchannelQuantizer(), BlockQuantizer(), SharedScaleQuantizer()
BY_1X32 = MXQuantizer()

WITHOUT_FP8 = "run without FP8, under fp8_recipe(enabled=False)"
WITHOUT_MXFP8 = "use BlockScaling, and on Blackwell set QUANTLIB_DISABLE=mxfp8"

non_fp8_unsupported_reason = partial(triton_unsupported_reason, fp8=False)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A call that launches a few kernels. It is pickled for child processes, so it holds no lambda.

    Args:
        family: What the user names to tune it.
        inputs: Makes the arguments from a size, on the default device.
        call: Takes a target and those arguments, which it leaves unchanged. For the CPU it is the reference.
        checked: A size with ragged edges. It divides by 16 where `timed` does, so that both get the same binaries.
        timed: A realistic size, if it tunes anything.
        tunes: For each config that is timed here, the candidates: the fields in which they differ from the default.
        checks: Other configs that it launches, whose candidates must pass here too.
        tolerance: For the worst element, as `check.worst_error` measures it.
        persistent: Check it as if there were two SMs, so that each block gets several tiles.
        way_around: What a user can do if it fails, in the imperative.
    """

    name: str
    family: str
    inputs: Callable[..., Sequence[Any]]
    call: Callable[..., Sequence[Tensor]]
    checked: tuple[Any, ...]
    timed: tuple[Any, ...] = ()
    tunes: Mapping[str, Candidates] = field(default_factory=dict)
    checks: tuple[str, ...] = ()
    tolerance: float = BFLOAT16_TOLERANCE
    persistent: bool = False
    unsupported_reason: Callable[[Target], str | None] = triton_unsupported_reason
    way_around: str = WITHOUT_FP8

    @property
    def configs(self) -> tuple[str, ...]:
        return *self.tunes, *self.checks


def _without_gluon(call: Callable[..., Sequence[Tensor]], target: Target, *inputs: Any) -> Sequence[Tensor]:
    with override_target(own := target._replace(disabled=target.disabled | {"hopper"})):
        return call(own, *inputs)


def in_triton_and_gluon(workload: Workload) -> tuple[Workload, Workload]:
    """For a call that takes Gluon kernels on Hopper: the workload of the Triton ones, and a check of those."""
    on_hopper = replace(
        workload,
        name=f"{workload.name}, on hopper",
        timed=(),
        tunes={},
        checks=(),
        unsupported_reason=gluon_unsupported_reason,
        way_around="set QUANTLIB_DISABLE=hopper",
    )
    return replace(workload, call=partial(_without_gluon, workload.call)), on_hopper


def backend_on(backend: str, target: Target) -> str:
    return "reference" if target.vendor == "cpu" else backend


def candidates(fields: str, *rows: tuple[Any, ...]) -> Candidates:
    """Candidates from a table: the names of the fields, and then their values in each candidate."""
    return [dict(zip(fields.split(), row, strict=True)) for row in rows]


# For kernels that hold a 128x128 tile in registers. Four warps are too few for one that holds much more.
HEAVY_TILE = candidates("warps interleave registers", (8, 32, None), (8, 32, 128), (16, 64, 128), (16, 1, None))
LIGHT_TILE = [*HEAVY_TILE[:2], *candidates("warps interleave registers", (4, 16, None), (4, 16, 168))]


def varied_matrix(rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Gaussian values in which every row, column and tile has its own magnitude, so that a misplaced scale shows."""

    def magnitudes(*shape: int) -> Tensor:
        return torch.exp2(torch.rand(shape) * 3 - 2)

    tiles = magnitudes(ceil_div(rows, BLOCK), ceil_div(columns, BLOCK))
    tiles = tiles.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    return torch.randn(rows, columns).mul_(magnitudes(rows, 1)).mul_(magnitudes(columns)).mul_(tiles).to(dtype)


def with_tiny_channels(x: Tensor) -> Tensor:
    """A copy, in which every third tile has a column so small that the tile's transpose cannot share a scale."""
    result = x.clone()
    for first in range(0, len(x), BLOCK):
        result[first : first + BLOCK, 5 + first % (3 * BLOCK) :: 3 * BLOCK] *= 2.0**-20
    return result


def raw_buffers(results: Iterable[QuantizedTensor]) -> list[Tensor]:
    """The data and scales of each, padding included, for a comparison byte for byte."""
    return [buffer for result in results for buffer in (result._data, result._scale)]


def dequantize_all(results: Iterable[QuantizedTensor | Tensor | None], dtype: torch.dtype) -> list[Tensor]:
    return [r if isinstance(r, Tensor) else r.dequantize(dtype) for r in results if r is not None]


def labels_for(rows: int, classes: int, ignored: int) -> Tensor:
    """Random labels. The first is the last class, and every seventh is `ignored`."""
    labels = torch.randint(classes, (rows,))
    labels[0], labels[3::7] = classes - 1, ignored
    return labels
