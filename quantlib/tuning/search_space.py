"""The configs that each kernel can take. Kernels do not check theirs, and a wrong tile can give a wrong result."""

import json
from collections.abc import Mapping
from typing import Any

from quantlib.target import Target
from quantlib.tuning.config import Config, shipped_config


def _powers(low: int, high: int) -> tuple[int, ...]:
    return tuple(2**exponent for exponent in range(low.bit_length() - 1, high.bit_length()))


_REGISTERS = (None, 64, 96, 128, 168, 255)
_QUANTIZING = {"warps": (4, 8, 16), "interleave": (1, 16, 32, 64), "registers": _REGISTERS}
_PIPELINED = {"warps": (4, 8), "stages": tuple(range(2, 9))}
_SMALL_M = _PIPELINED | {"tile_n": (64, 128), "resident": (1, 2)}
_ROW_LOOP = {"warps": _powers(1, 32), "tile_n": _powers(1024, 32768)}
_HEAD_GEMM = _PIPELINED | {
    "tile_m": (64, 128),
    "tile_n": (128, 256),
    "tile_k": _powers(16, 128),
    "resident": (1, 2, 3, 4),
    "registers": (None, 168, 255),
}
_NORM = {"warps": _powers(1, 16), "tile_m": _powers(8, 128)}
_PROJECTION = _PIPELINED | {"tile_m": _powers(32, 128), "tile_n": _powers(32, 128), "tile_k": _powers(16, 64)}

# The values of each field that may vary. Users' tables hold them, so add values and never take one away.
CHOICES: dict[str, Mapping[str, tuple[Any, ...]]] = {
    "quantize": _QUANTIZING,
    "quantize_heavy": _QUANTIZING,
    "quantize_mx": _QUANTIZING,
    "gather": _QUANTIZING,
    "gemm": _PIPELINED | {"tile_m": (64, 128), "tile_n": (64, 128)},
    "gemm_mx": _PIPELINED,  # Its tile is that of the scales.
    "gemm_hopper": {"group": _powers(4, 32)},
    "gemm_grouped": {"group": _powers(1, 32)},
    "gemm_rows_16": _SMALL_M,
    "gemm_rows_32": _SMALL_M,
    "gemm_rows_64": _SMALL_M,
    "gemm_rows_128": _SMALL_M,
    "gated": _QUANTIZING,
    "gated_backward": _QUANTIZING,
    "rms_norm_quantize": _QUANTIZING,
    "cross_entropy_16": _ROW_LOOP,
    "cross_entropy_32": _ROW_LOOP,
    "objective": _ROW_LOOP,
    "head_rows": _ROW_LOOP,
    "rescale": _ROW_LOOP | {"resident": _powers(1, 32)},
    "head_logits": _HEAD_GEMM | {"tma": (False, True)},
    "head_product": _HEAD_GEMM | {"tma": (False, True)},
    "head_gemm_32": _HEAD_GEMM,
    "head_losses": {"warps": _powers(1, 16), "tile_m": _powers(1, 32), "tile_n": _powers(64, 1024)},
    "head_summary": {"warps": _powers(1, 16), "tile_m": _powers(8, 128), "tile_n": _powers(8, 128)},
    "head_gradient": _QUANTIZING,
    "head_gradient_fp8": _QUANTIZING,
    "head_center": _QUANTIZING,
    "head_exact_terms": {"warps": _powers(1, 16), "tile_m": _powers(1, 32), "tile_n": _powers(128, 2048)},
    "triangle_fold": {"warps": _powers(1, 8)},
    "triangle_unfold": _NORM,
    # The columns are padded to a multiple of 16, and no further.
    "triangle_norm_gradients": {"warps": _powers(1, 16), "tile_m": _powers(64, 1024), "tile_n": _powers(2, 16)},
    "triangle_norm": _NORM,
    "triangle_norm_planes": _NORM,
    "triangle_gated": _PROJECTION,
    "triangle_gated_backward": _PROJECTION,
    "triangle_quantize": _QUANTIZING,
    "triangle_gated_32": _PROJECTION,
}

# The size of an operand's element, for the kernels that pipeline their loads through shared memory.
_OPERAND_BYTES = {name: 1 for name in CHOICES if name in ("gemm", "gemm_mx") or name.startswith("gemm_rows")}
_OPERAND_BYTES |= {"head_logits": 2, "head_product": 2, "triangle_gated": 2, "triangle_gated_backward": 2}
_OPERAND_BYTES |= {"head_gemm_32": 4, "triangle_gated_32": 4}


def stage_bytes(config: Config) -> int:
    """The shared memory of a stage's operands. Only the compiler knows what else a kernel takes."""
    return (config.tile_m + config.tile_n) * config.tile_k * _OPERAND_BYTES.get(config.name, 0)


def tunable_fields(config: Config) -> dict[str, Any]:
    return {field: getattr(config, field) for field in CHOICES[config.name]}


def config_unsupported_reason(config: Config, target: Target) -> str | None:
    """Why its kernel cannot take `config` on `target`, as the rest of a sentence that starts with its name."""
    shipped = shipped_config(config.name, target.arch)
    for field, value in config._asdict().items():
        allowed = CHOICES[config.name].get(field, (getattr(shipped, field),))
        if not any(type(value) is type(choice) and value == choice for choice in allowed):
            return f"has {field} {json.dumps(value):.40}, but takes only {', '.join(map(json.dumps, allowed))}"
    if config.interleave not in (1, 4 * config.warps):
        return f"has interleave {config.interleave}, but with {config.warps} warps takes only 1, {4 * config.warps}"
    return _hardware_unsupported_reason(config, target)


def _hardware_unsupported_reason(config: Config, target: Target) -> str | None:
    if config.tma and not target.wgmma:
        return "has tma true, which is for Hopper GPUs only"
    if target.vendor == "amd" and (config.registers or config.warps > 16):
        return "has a limit on registers or more than 16 warps, which is for NVIDIA GPUs only"
    if 32 * config.warps * (config.registers or 0) > 2**16:
        return f"has {config.warps} warps of {config.registers} registers, which is more than an SM holds"
    if 0 < target.shared_memory < (config.stages if target.wgmma else config.stages - 1) * stage_bytes(config):
        return f"has {config.stages} stages of {stage_bytes(config):,} bytes, which do not fit the GPU's shared memory"
    return None
