"""Launch configurations: one JSON table for each tuned architecture, and a default that fits every supported GPU."""

import functools
import json
from importlib import resources
from typing import NamedTuple

from quantlib.target import Target


class Config(NamedTuple):
    warps: int
    stages: int = 1
    # The quantizer's rows are loaded this far apart: 4 * warps gives each thread neighbours, and 1 turns it off.
    interleave: int = 1
    # A GEMM's output tile. In the "triton" backend, each side divides 128.
    tile_m: int = 128
    tile_n: int = 128
    # The most registers that a thread starts with, if limited.
    registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        """Triton's launch options."""
        limit = {} if self.registers is None else {"maxnreg": self.registers}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


def table_name(target: Target) -> str:
    """The architecture's name if it has a table, else "default"."""
    return target.arch if (resources.files(__name__) / f"{target.arch}.json").is_file() else "default"


@functools.cache
def config_for(kernel: str, target: Target) -> Config:
    table = json.loads((resources.files(__name__) / f"{table_name(target)}.json").read_text(encoding="utf-8"))
    return Config(**table[kernel])
