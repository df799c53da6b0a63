"""Other libraries' FP8 layers, for those that are installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _torchao_blockwise(layer: nn.Linear) -> Any:
    from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear

    return Float8BlockwiseLinear.from_float(layer)


def _torchao_per_tensor(layer: nn.Linear) -> Any:
    from torchao.float8 import convert_to_float8_training

    # It leaves its quantization to the compiler to fuse.
    return torch.compile(convert_to_float8_training(layer), dynamic=False)


_PEERS = {"torchao": {"torchao blockwise": _torchao_blockwise, "torchao per-tensor, compiled": _torchao_per_tensor}}


def installed() -> list[str]:
    return [package for package in _PEERS if importlib.util.find_spec(package) is not None]


def linear_peers() -> dict[str, Callable[[nn.Linear], nn.Module]]:
    """Functions that turn a bf16 `nn.Linear` without bias into a peer's layer."""
    return {name: make for package in installed() for name, make in _PEERS[package].items()}
