"""The `forward` that a parallel style gives a module."""

from typing import Any

from torch import nn


class StyledForward:
    """It is set on the instance, so that `convert`, `revert` and `fully_shard` can still change the module's class."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
