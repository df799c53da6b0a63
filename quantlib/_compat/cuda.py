"""The entry points that Inductor's generated code uses, which take less host time than the public ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A PyTorch that was built without CUDA lacks these functions, so they are looked up when they are called.
_C: Any = torch._C
scaled_grouped_mm = torch._scaled_grouped_mm  # A baseline of the benchmark.


def current_device() -> int:
    return _C._cuda_getDevice()


def current_stream(device: int) -> int:
    """The stream's raw handle."""
    return _C._cuda_getCurrentRawStream(device)


def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate on the current device. No dispatch mode sees it."""
    return _C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)


def device_functions() -> tuple[Callable[..., Tensor], Callable[[], int], Callable[[int], int]]:
    """`empty_strided`, `current_device` and `current_stream`, without the Python call around each."""
    return _C._dynamo.guards._empty_strided_cuda, _C._cuda_getDevice, _C._cuda_getCurrentRawStream
