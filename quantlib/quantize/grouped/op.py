"""`quantize_groups` and `torch.ops.quantlib.gather`, which quantizes into the aligned layout with no 16-bit copy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.custom_ops import direct_op, empty_buffers
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, BLOCKWISE, Layout, ceil_div, check_high_precision
from quantlib.launch import REMEMBERED_LAUNCHES, allocate, contiguous, ensure_aligned
from quantlib.quantize.grouped.metadata import A_ROW, ROW, GroupMetadata, check_offsets, plan_groups
from quantlib.quantize.op import check_target, layout_of, reference_buffers
from quantlib.quantize.quantizer import Quantized, Quantizer, QuantizeSpec
from quantlib.target import Target, target_of
from quantlib.tensor import QuantizedTensor


class RowPermutation(NamedTuple):
    """A gather: packed row `i` is the source's row `order[i] // repeats`."""

    order: Tensor | None = None
    repeats: int = 1

    def packed(self, x: Tensor) -> Tensor:
        return x if self.order is None else x[self.order // self.repeats]


IN_ORDER = RowPermutation()


def _block_count(x: Tensor, blocks: Tensor | None, height: int) -> int:
    return x.shape[0] // height * ceil_div(height, BLOCK) if blocks is None else blocks.shape[0]


def _layout(count: int, columns: int, rowwise: str | None, columnwise: str | None, sums: bool) -> Layout:
    quantized = layout_of(torch.Size((count * BLOCK, columns)), rowwise, columnwise)
    return [*quantized, *[((count, columns), torch.float32)] * sums]


def align_rows(x: Tensor, blocks: Tensor) -> Tensor:
    """A packed matrix in the aligned layout."""
    within = torch.arange(BLOCK, device=x.device)
    index = torch.where(within < blocks[:, 1:], blocks[:, :1] + within, x.shape[0])
    return torch.cat([x, x.new_zeros(1, x.shape[1])])[index.flatten()]


@torch.no_grad()
def reference(
    x: Tensor,
    blocks: Tensor | None,
    permutation: RowPermutation,
    height: int,
    rowwise: str | None,
    columnwise: str | None,
    sums: bool,
) -> list[Tensor]:
    if blocks is None:
        matrices = x.unflatten(0, (x.shape[0] // height, height))
        matrix = torch.nn.functional.pad(matrices, (0, 0, 0, -height % BLOCK)).flatten(0, 1)
    else:
        matrix = align_rows(permutation.packed(x), blocks)
    totals = [matrix.float().unflatten(0, (matrix.shape[0] // BLOCK, BLOCK)).sum(1)] if sums else []
    return reference_buffers(matrix, rowwise, columnwise) + totals


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _plan(
    sizes: tuple[int, ...],
    dtypes: tuple[Any, ...],
    rowwise: str | None,
    columnwise: str | None,
    sums: bool,
    target: Target,
) -> tuple[Layout, Callable[..., None]]:
    """The results' layout and their launcher. `dtypes` are those of the kernel's inputs."""
    check_target(target)
    from quantlib.quantize.grouped.kernel import launcher  # Triton may be absent.

    fill = launcher(sizes, dtypes[0], rowwise, columnwise, sums, target)
    return _layout(sizes[0], sizes[1], rowwise, columnwise, sums), fill


def _run(
    x: Tensor,
    blocks: Tensor | None,
    order: Tensor | None,
    repeats: int,
    height: int,
    rowwise: str | None,
    columnwise: str | None,
    sums: bool,
) -> list[Tensor]:
    target = target_of(x.device)
    if target.vendor == "cpu":
        return reference(x, blocks, RowPermutation(order, repeats), height, rowwise, columnwise, sums)
    x = ensure_aligned(x)  # Hopper's kernel copies 16 bytes at a time. A copy may have other strides.
    x = x if x.stride(1) == 1 else x.contiguous()
    tensors = x, *contiguous(blocks, order)
    sizes = _block_count(x, blocks, height), x.shape[1], x.stride(0), repeats, height
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in tensors)
    layout, fill = _plan(sizes, dtypes, rowwise, columnwise, sums, target)
    buffers = allocate(layout, x.device)
    fill(tensors, buffers)
    return buffers


def _fake(x: Tensor, blocks: Tensor | None, *rest: Any) -> list[Tensor]:
    return empty_buffers(x, _layout(_block_count(x, blocks, rest[2]), x.shape[1], *rest[3:]))


_op = direct_op(
    "gather(Tensor x, Tensor? blocks, Tensor? order, SymInt repeats, SymInt height, str? plain, str? transposed, "
    "bool sums) -> Tensor[]",
    _run,
    _fake,
)


def _gather(
    x: Tensor, blocks: Tensor | None, permutation: RowPermutation, height: int, spec: QuantizeSpec
) -> Quantized:
    buffers = list(_op(x, blocks, *permutation, height, *spec.format_names, spec.sums))
    rowwise, columnwise = spec.take(buffers, _block_count(x, blocks, height) * BLOCK, x.shape[1])
    return Quantized(rowwise, columnwise, buffers[0] if spec.sums else None)


def gather(
    x: Tensor,
    metadata: GroupMetadata,
    rowwise: Quantizer | None,
    columnwise: Quantizer | None,
    permutation: RowPermutation = IN_ORDER,
    sums: bool = False,
) -> Quantized:
    """Quantize blockwise, with sums for each block of rows. Rows past the last offset are not read."""
    return _gather(x, metadata.blocks, permutation, 1, QuantizeSpec(rowwise, columnwise, sums))


def gather_even_groups(x: Tensor, height: int, rowwise: Quantizer | None, columnwise: Quantizer | None) -> Quantized:
    """The same for groups of `height` rows each, which need no metadata."""
    return _gather(x, None, IN_ORDER, height, QuantizeSpec(rowwise, columnwise))


@dataclass(frozen=True, eq=False, repr=False)
class GroupedTensor:
    """The result of `quantize_groups`: a quantized transpose, whose blocks restart at each group.

    It is an operand for `grouped_gemm`, with the same offsets only.
    """

    _matrix: QuantizedTensor
    _plan: GroupMetadata

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the transpose, (columns, rows)."""
        return self._matrix.shape[0], self._plan.rows

    @property
    def device(self) -> torch.device:
        """The device that holds the values and the scales."""
        return self._matrix.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Multiply the values by their scales.

        Args:
            dtype: The result's dtype.

        Returns:
            A tensor of shape `shape`, with zeros past the last offset.

        Raises:
            TypeError: If `dtype` is not a floating-point type of 16 bits or more.
        """
        groups, column = self._plan.groups, torch.arange(self._plan.rows, device=self.device, dtype=torch.int32)
        group = torch.searchsorted(groups[1:, ROW].contiguous(), column, right=True)
        return self._matrix.dequantize(dtype)[:, column + (groups[:, A_ROW] - groups[:, ROW])[group]]

    def __repr__(self) -> str:
        return f"GroupedTensor(shape={self.shape}, groups={self._plan.group_count}, device={self.device})"


def quantize_groups(x: Tensor, offsets: Tensor, quantizer: Quantizer) -> GroupedTensor:
    """Quantize `x.T` for a `grouped_gemm` that sums over each group's rows, as a weight's gradient does.

    Each group has the values and scales of `quantizer.quantize(x[start:end].T)`. This is not differentiable.

    Args:
        x: A float32, bfloat16 or float16 matrix, (rows, columns), sorted by group.
        offsets: The row at which each group ends, (groups,), with no leading 0. It is int32 or int64, on the device of
            `x`.
        quantizer: A `SubchannelQuantizer`, a `BlockQuantizer` or an `MXQuantizer`.

    Returns:
        A `GroupedTensor`, (columns, rows).

    Raises:
        TypeError: If an argument has another type or dtype.
        ValueError: If a shape or a device is wrong. Also if the offsets are negative, decrease or pass the last row; on
            CUDA that is a device-side assert.
        UnsupportedError: If the quantizer has row or tensor scales.
    """
    check_high_precision("quantize_groups", "x", x)
    if x.ndim != 2:
        raise ValueError(f"quantize_groups: x has shape {tuple(x.shape)}, but must be (rows, columns). Flatten it.")
    check_offsets("quantize_groups", offsets, x.device)
    if not isinstance(quantizer, Quantizer) or quantizer.block not in BLOCKWISE:
        error = UnsupportedError if isinstance(quantizer, Quantizer) else TypeError
        raise error(
            f"quantize_groups: quantizer is {quantizer!r}. Pass SubchannelQuantizer(), BlockQuantizer() or "
            "MXQuantizer()."
        )
    metadata = plan_groups(offsets, x.shape[0])
    matrix = gather(x.detach(), metadata, None, quantizer).columnwise
    assert matrix is not None
    return GroupedTensor(matrix, metadata)
