"""Allocates and launches with little host time, through the entry points that Inductor's generated code uses.

`torch.empty` and `kernel[grid](...)` work their arguments out anew on every call, which costs more than the work.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib.tuning import Config

# How many distinct sizes each launcher's cache should hold.
REMEMBERED_LAUNCHES = 4096

Layout = Sequence[tuple[tuple[int, int], torch.dtype]]

_C: Any = torch._C


def allocate(layout: Layout, device: torch.device) -> list[Tensor]:
    """An uninitialized, contiguous matrix for each shape and dtype."""
    if device.index is None or device.index != _C._cuda_getDevice():
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layout]
    empty = _C._dynamo.guards._empty_strided_cuda
    return [empty(shape, (shape[1] or 1, 1), dtype) for shape, dtype in layout]


class Launch:
    """A kernel with its one-dimensional grid and its scalar arguments, which follow all of its pointers.

    It keeps the binary for aligned pointers, so every call must pass tensors of the same dtypes, and None in the same
    places. With the scalars fixed too, Triton's specialization cannot differ, whatever the rules of a given release.
    """

    def __init__(self, kernel: Any, programs: int, scalars: tuple[Hashable, ...], config: Config) -> None:
        self.kernel, self.programs, self.scalars, self.config = kernel, programs, scalars, config
        self._binaries: dict[int, Any] = {}

    def __call__(self, *tensors: Any) -> None:
        """Launch on the device of the first tensor, in its current stream."""
        device = tensors[0].get_device()
        if device >= 0 and device != _C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(*tensors)

        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        aligned = math.gcd(16, *pointers) == 16
        if aligned and (binary := self._binaries.get(device)) is not None:
            where = self.programs, 1, 1, _C._cuda_getCurrentRawStream(device)
            # The three Nones are the metadata and hooks of Triton's own profiler.
            binary.run(*where, binary.function, binary.packed_metadata, None, None, None, *pointers, *self.scalars)
        elif self.programs > 0:
            options = {"num_warps": self.config.warps, "num_stages": self.config.stages}
            binary = self.kernel[(self.programs,)](*tensors, *self.scalars, **options)
            if aligned:
                self._binaries[device] = binary  # None in Triton's interpreter
        return None
