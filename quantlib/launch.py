"""Launches a Triton kernel on its tensors' device, and keeps the binary for the next call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib.tuning import Config

# How many distinct sizes each launcher's cache should hold.
REMEMBERED_LAUNCHES = 4096


class Launch:
    """A kernel with its one-dimensional grid and its scalar arguments, which follow all of its pointers.

    Triton works out a call's specialization anew on every launch, which costs more than the launch. With the scalars
    fixed, equal dtypes and aligned pointers imply an equal specialization, whatever the rules of a given release.
    """

    def __init__(self, kernel: Any, programs: int, scalars: tuple[Hashable, ...], config: Config) -> None:
        self.kernel, self.programs, self.scalars, self.config = kernel, programs, scalars, config
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, first: Tensor, rest: Sequence[Tensor | None]) -> None:
        if self.programs == 0:
            return None
        device = first.get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(first, rest)

        low_bits = first.data_ptr()
        pointers: list[int | None] = [low_bits]
        signature: list[Hashable] = [device, first.dtype]
        for tensor in rest:
            if tensor is None:
                pointers.append(None)
                signature.append(None)
            else:
                pointers.append(pointer := tensor.data_ptr())
                signature.append(tensor.dtype)
                low_bits |= pointer
        key = None if low_bits % 16 else tuple(signature)
        if runner := self._runners.get(key):
            return runner(*pointers, *self.scalars)

        binary = self.kernel[(self.programs,)](first, *rest, *self.scalars, **self.config.options())
        if key is not None and binary is not None:  # Triton's interpreter has no binary.
            self._runners[key] = binary[self.programs, 1, 1]
        return None
