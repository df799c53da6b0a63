"""A launch configuration, and the tables of them that come with the package."""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

BREAK_EVEN_KEY = "triangle_break_even"


class Config(NamedTuple):
    warps: int
    stages: int = 1
    # The quantizer's rows are loaded this far apart: 4 * warps gives each thread neighbours, and 1 turns it off.
    interleave: int = 1
    # What a block works on at a time. In the "triton" GEMM backend, each side divides 128.
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 128
    # Rows of tiles that sweep the columns together, in the "hopper" GEMM.
    group: int = 8
    # Blocks for each SM, in a persistent kernel.
    resident: int = 1
    # Whether the head's GEMMs load their operands by TMA.
    tma: bool = False
    # The most registers that a thread starts with, if limited.
    registers: int | None = None
    # Its key in the tables, by which `tune` and `doctor` recognize its launches.
    name: str = ""

    @property
    def options(self) -> dict[str, int]:
        """Triton's launch options."""
        limit = {} if self.registers is None else {"maxnreg": self.registers}
        # Fusing multiplies with adds is Triton's default, but from 3.9 it warns unless asked for.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True, **limit}


class BreakEven(NamedTuple):
    """The least N at which the triangle update is faster in FP8, or None if there is none. Wide is above 128."""

    inference: int | None = None
    training: int | None = None
    wide_inference: int | None = None
    wide_training: int | None = None


def _shipped_entries(stem: str) -> dict[str, Any]:
    file = resources.files("quantlib.tuning.tables") / f"{stem}.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}


@functools.cache
def shipped_table(stem: str) -> dict[str, Config]:
    """The configs of an architecture, which may have none, or of "default", which has every name."""
    entries = _shipped_entries(stem)
    return {name: Config(**fields, name=name) for name, fields in entries.items() if name != BREAK_EVEN_KEY}


@functools.cache
def shipped_break_even(arch: str) -> BreakEven:
    return BreakEven(**_shipped_entries(arch).get(BREAK_EVEN_KEY, {}))


def shipped_stems() -> list[str]:
    names = (file.name for file in resources.files("quantlib.tuning.tables").iterdir())
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))


def shipped_config(name: str, arch: str) -> Config:
    return shipped_table(arch).get(name) or shipped_table("default")[name]
