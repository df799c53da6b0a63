"""Ready-made recipes."""

from dataclasses import dataclass, field

import torch

from quantlib.errors import check_switch
from quantlib.formats import E4M3, E5M2, FP8_DTYPES
from quantlib.quantize.quantizer import (
    BlockQuantizer,
    MXQuantizer,
    Quantizer,
    RowQuantizer,
    SubchannelQuantizer,
    TensorQuantizer,
    saved_input_kind,
)
from quantlib.recipes.recipe import GEMMS, GemmQuantizers, Recipe, check_triangle


@dataclass(frozen=True, kw_only=True)
class _Preset(Recipe):
    """A recipe whose GEMMs follow from a few options."""

    forward: GemmQuantizers = field(init=False, repr=False)
    dgrad: GemmQuantizers = field(init=False, repr=False)
    wgrad: GemmQuantizers = field(init=False, repr=False)
    grad_dtype: torch.dtype = E4M3
    pow2: bool = True
    high_precision: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        """As in a recipe dict, the options alone count."""
        return {name: value for name, value in vars(self).items() if name not in GEMMS}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def _arrange(self, streamed: type[Quantizer], weight: type[Quantizer], saved: type[Quantizer]) -> None:
        """Set the GEMMs. `streamed` is for the input and the output's gradient, and `saved` for backward's input."""
        caller = type(self).__name__
        for switch in ("pow2", "head"):
            check_switch(caller, switch, getattr(self, switch))
        check_triangle(caller, self.triangle)
        if self.grad_dtype not in FP8_DTYPES:
            raise ValueError(
                f"{caller}: grad_dtype is {self.grad_dtype!r}. Use torch.float8_e4m3fn or torch.float8_e5m2."
            )
        unquantized = (self.high_precision,) if isinstance(self.high_precision, str) else self.high_precision
        if not isinstance(unquantized, (tuple, list, set, frozenset)) or any(name not in GEMMS for name in unquantized):
            raise ValueError(f"{caller}: high_precision is {self.high_precision!r}. Name any of {GEMMS}.")
        object.__setattr__(self, "high_precision", tuple(name for name in GEMMS if name in unquantized))

        grad, weights = streamed(dtype=self.grad_dtype, pow2=self.pow2), weight(pow2=self.pow2)
        pairs = (streamed(pow2=self.pow2), weights), (grad, weights), (grad, saved(pow2=self.pow2))
        for name, pair in zip(GEMMS, pairs, strict=True):
            object.__setattr__(self, name, None if name in unquantized else pair)


@dataclass(frozen=True, kw_only=True)
class BlockScaling(_Preset):
    """The DeepSeek-V3 arrangement: 1x128 scales on inputs and gradients, 128x128 on weights.

    Args:
        tile_wgrad: Give the saved input one scale for every 128x128 tile. By default, a tile has one only where its
            channels' own scales lie within 2^10 of each other.
        fp8_activations: Save a fused dense MLP's gate and up outputs for backward in FP8, which takes less memory.
        grad_dtype: The format of the output gradient. E5M2 has more range and less precision.
        pow2: Power-of-two scales; if False, plain fp32 scales.
        high_precision: Those of "forward", "dgrad" and "wgrad" that do not run in FP8.
        head: If False, `linear_cross_entropy` stays in high precision.
        triangle: "auto" puts the triangle update in FP8 only at sizes where that is faster. True and False force it.
    """

    tile_wgrad: bool = False
    fp8_activations: bool = False

    def __post_init__(self) -> None:
        check_switch("BlockScaling", "tile_wgrad", self.tile_wgrad)
        check_switch("BlockScaling", "fp8_activations", self.fp8_activations)
        saved = BlockQuantizer if self.tile_wgrad else saved_input_kind(self.pow2)
        self._arrange(SubchannelQuantizer, BlockQuantizer, saved)


@dataclass(frozen=True, kw_only=True)
class MXScaling(_Preset):
    """MXFP8 for every operand. Blackwell's tensor cores apply its scales, and other GPUs emulate that in bfloat16.

    Options as in `BlockScaling`, less its first two. `pow2` must stay True.
    """

    def __post_init__(self) -> None:
        if self.pow2 is False:
            raise ValueError("MXScaling: E8M0 scales are powers of two. For pow2=False, use BlockScaling.")
        self._arrange(MXQuantizer, MXQuantizer, MXQuantizer)


@dataclass(frozen=True, kw_only=True)
class RowScaling(_Preset):
    """Each scale spans the axis that its GEMM contracts. Options as in `BlockScaling`, less its first two."""

    def __post_init__(self) -> None:
        self._arrange(RowQuantizer, RowQuantizer, RowQuantizer)


@dataclass(frozen=True, kw_only=True)
class TensorScaling(_Preset):
    """One scale for each operand. Options as in `RowScaling`; gradients are E5M2, since one scale must span them."""

    grad_dtype: torch.dtype = E5M2

    def __post_init__(self) -> None:
        self._arrange(TensorQuantizer, TensorQuantizer, TensorQuantizer)
