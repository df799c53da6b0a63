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
    """The default `Recipe`, as in DeepSeek-V3: 1x128 scales on inputs and gradients, and 128x128 scales on weights.

    Args:
        head: If False, `linear_cross_entropy`, `token_log_probs` and a fused head stay in high precision. They also do
            if "dgrad" or "wgrad" is in `high_precision`.
        triangle: With "auto", the triangle update runs in FP8 only at sizes where that is known to be faster on this
            GPU, and never on a CPU. True and False decide for every size. It stays in high precision if "forward" or
            "dgrad" is in `high_precision`.
        grad_dtype: The format of the output's gradient. `torch.float8_e5m2` has more range and less precision, and its
            GEMMs do not run on cuBLASLt.
        pow2: Whether the scales are powers of two. False gives plain float32 scales, which are slower in training, but
            lose less on a model that was not trained in FP8.
        high_precision: One or several of "forward", "dgrad" and "wgrad". Those GEMMs run in the layer's own dtype.
        tile_wgrad: Whether the input that is saved for the weight's gradient has one scale for every 128x128 tile,
            which is faster and coarser. If False it has 1x128 scales, and with `pow2` those of a tile are shared as by
            `SharedScaleQuantizer`.
        fp8_activations: Whether a fused MLP, other than an expert, saves the outputs of its gate and up projections in
            FP8. That takes less memory, leaves the output as it is, and adds to the gradients' error.

    Raises:
        TypeError: If a switch is not a bool, or `triangle` is neither a bool nor "auto".
        ValueError: If `grad_dtype` is not one of the two FP8 formats, or `high_precision` names anything else.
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
    """A `Recipe` with MXFP8 for every operand: one power-of-two scale for each 32 values.

    Blackwell's tensor cores apply these scales. Other NVIDIA GPUs emulate that in bfloat16, which shows its accuracy
    and is slower than no FP8. The fused head and the triangle update keep the scales of `BlockScaling`.

    Args:
        head: As for `BlockScaling`.
        triangle: As for `BlockScaling`.
        grad_dtype: As for `BlockScaling`.
        pow2: It must be True.
        high_precision: As for `BlockScaling`.

    Raises:
        TypeError: Where `BlockScaling` does.
        ValueError: Where `BlockScaling` does, and if `pow2` is False.
    """

    def __post_init__(self) -> None:
        if self.pow2 is False:
            raise ValueError("MXScaling: E8M0 scales are powers of two. For pow2=False, use BlockScaling.")
        self._arrange(MXQuantizer, MXQuantizer, MXQuantizer)


@dataclass(frozen=True, kw_only=True)
class RowScaling(_Preset):
    """A `Recipe` in which each scale spans the whole axis that its GEMM sums over.

    It is coarser than `BlockScaling`, so use it to match another system. Experts, the fused head and the triangle
    update keep the scales of `BlockScaling`, and frozen layers refuse it.

    Args:
        head: As for `BlockScaling`.
        triangle: As for `BlockScaling`.
        grad_dtype: The format of the output's gradient: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        pow2: Whether the scales are powers of two.
        high_precision: As for `BlockScaling`.

    Raises:
        TypeError: Where `BlockScaling` does.
        ValueError: Where `BlockScaling` does.
    """

    def __post_init__(self) -> None:
        self._arrange(RowQuantizer, RowQuantizer, RowQuantizer)


@dataclass(frozen=True, kw_only=True)
class TensorScaling(_Preset):
    """A `Recipe` with one scale for each operand, taken from its current values.

    It is coarser than `RowScaling`, and has the same limits.

    Args:
        head: As for `BlockScaling`.
        triangle: As for `BlockScaling`.
        grad_dtype: The format of the output's gradient. The default is E5M2, since one scale must span all its values.
        pow2: Whether the scales are powers of two.
        high_precision: As for `BlockScaling`.

    Raises:
        TypeError: Where `BlockScaling` does.
        ValueError: Where `BlockScaling` does.
    """

    grad_dtype: torch.dtype = E5M2

    def __post_init__(self) -> None:
        self._arrange(TensorQuantizer, TensorQuantizer, TensorQuantizer)
