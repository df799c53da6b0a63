"""Launch configurations: JSON tables by architecture, over a default that fits every supported GPU."""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

from quantlib.target import Target


class Config(NamedTuple):
    warps: int
    stages: int = 1
    # The quantizer's rows are loaded this far apart: 4 * warps gives each thread neighbours, and 1 turns it off.
    interleave: int = 1
    # What a block works on at a time. In the "triton" GEMM backend, each side divides 128.
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 128
    # Blocks for each SM, in a persistent kernel.
    resident: int = 1
    # Whether the head's GEMMs load their operands by TMA.
    tma: bool = False
    # The most registers that a thread starts with, if limited.
    registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        """Triton's launch options."""
        limit = {} if self.registers is None else {"maxnreg": self.registers}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


@functools.cache
def _table(name: str) -> dict[str, dict[str, Any]]:
    file = resources.files(__name__) / f"{name}.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}


def table_name(kernel: str, target: Target) -> str:
    """The architecture's name if its table has the kernel, else "default"."""
    return target.arch if kernel in _table(target.arch) else "default"


@functools.cache
def config_for(kernel: str, target: Target) -> Config:
    return Config(**_table(table_name(kernel, target))[kernel])
