"""Launches a Triton kernel on its tensors' device, and remembers the binary for the next identical call."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from quantlib.tuning import Config

_MOST_REMEMBERED = 4096


class Launcher:
    """For a kernel on a one-dimensional grid, whose pointer parameters come before all others.

    Triton works out a call's specialization anew on every launch, which costs more than the launch. Equal scalars,
    dtypes and alignments imply an equal specialization, whatever its rules are in a given release.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._runners: dict[Hashable, Callable[..., None]] = {}

    def __call__(
        self, programs: int, tensors: tuple[Tensor | None, ...], scalars: tuple[Hashable, ...], config: Config
    ) -> None:
        """`tensors[0]` must be present: it names the device."""
        if programs == 0:
            return
        assert tensors[0] is not None
        device = tensors[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(programs, tensors, scalars, config)

        pointers: list[int | None] = []
        signature: list[Hashable] = [device, programs, scalars, config]
        for tensor in tensors:
            pointer = None if tensor is None else tensor.data_ptr()
            pointers.append(pointer)
            signature.append(None if tensor is None else (tensor.dtype, pointer and pointer % 16))
        key = tuple(signature)
        runner = self._runners.get(key)
        if runner is not None:
            return runner(*pointers, *scalars)

        binary = self.kernel[(programs,)](*tensors, *scalars, num_warps=config.warps, num_stages=config.stages)
        if binary is not None:  # Triton's interpreter has none.
            if len(self._runners) >= _MOST_REMEMBERED:
                self._runners.clear()
            self._runners[key] = binary[programs, 1, 1]
