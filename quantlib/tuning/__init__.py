"""Launch configurations: the user's table, over one for the architecture, over a default that fits every GPU."""

import functools

from quantlib.target import Target
from quantlib.tuning.config import BreakEven, Config, shipped_break_even, shipped_table
from quantlib.tuning.search_space import config_unsupported_reason, stage_bytes
from quantlib.tuning.user_table import table_path, user_break_even, user_configs

__all__ = ["Config", "break_even_for", "config_for", "table_name"]

_MOST_STAGES = 4
_OTHER_SHARED_BYTES = 2**13  # for scales and barriers


def _table_for(kernel: str, target: Target) -> tuple[str, dict[str, Config]]:
    tuned, own, default = "tuning" not in target.disabled, shipped_table(target.arch), shipped_table("default")
    if tuned and kernel in user_configs(target):
        return str(table_path(target)), user_configs(target)
    # An AMD GPU cannot take some of the defaults, so it keeps its own entries for those even when tuning is off.
    if kernel in own and (tuned or config_unsupported_reason(default[kernel], target)):
        return target.arch, own
    return "default", default


def table_name(kernel: str, target: Target) -> str:
    """Where the kernel's config comes from: the path of the user's table, the architecture's name, or "default"."""
    return _table_for(kernel, target)[0]


def _fitted(config: Config, target: Target) -> Config:
    """A GEMM's default config, with the largest tile and the most stages that the GPU's shared memory takes."""
    in_tensor_memory = config.name == "gemm_mx" and target.block_scaled_mma and target.async_mma  # Its total is.
    large = config._replace(warps=4 if in_tensor_memory else 8, tile_m=128, tile_n=128)
    buffers = (target.shared_memory - _OTHER_SHARED_BYTES) // stage_bytes(large)
    stages = min(buffers if target.async_mma else buffers + 1, _MOST_STAGES)
    return large._replace(stages=stages) if buffers >= 2 else config


@functools.cache
def config_for(kernel: str, target: Target) -> Config:
    forced = next((config for config in target.forced if config.name == kernel), None)
    if forced:
        return forced
    name, table = _table_for(kernel, target)
    fits_to_gpu = name == "default" and kernel in ("gemm", "gemm_mx") and "tuning" not in target.disabled
    return _fitted(table[kernel], target) if fits_to_gpu else table[kernel]


def break_even_for(target: Target) -> BreakEven:
    """The user's sizes over those of the architecture. There is no default for a GPU that nobody has measured."""
    if "tuning" in target.disabled:
        return BreakEven()
    return shipped_break_even(target.arch)._replace(**user_break_even(target))
