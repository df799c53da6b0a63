"""Ready-made recipes."""

from dataclasses import dataclass, field

import torch

from quantlib.errors import check_switch
from quantlib.formats import E4M3, FP8_DTYPES
from quantlib.quantize.quantizer import BlockQuantizer, SubchannelQuantizer
from quantlib.recipes.recipe import PRODUCTS, Product, Recipe


@dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """The DeepSeek-V3 arrangement: 1x128 scales on inputs and gradients, 128x128 on weights.

    Args:
        tile_wgrad: Give the saved input 128x128 scales, so that the weight gradient is as fast as the other products.
        grad_dtype: The format of the output gradient. E5M2 has more range and less precision.
        pow2: Power-of-two scales; if False, plain fp32 scales.
        high_precision: Those of "forward", "dgrad" and "wgrad" that do not run in FP8.
        head: If False, `linear_cross_entropy` stays in high precision.
        triangle: If False, the triangle update does.
    """

    forward: Product = field(init=False, repr=False)
    dgrad: Product = field(init=False, repr=False)
    wgrad: Product = field(init=False, repr=False)
    tile_wgrad: bool = False
    grad_dtype: torch.dtype = E4M3
    pow2: bool = True
    high_precision: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for switch in ("tile_wgrad", "pow2", "head", "triangle"):
            check_switch("BlockScaling", switch, getattr(self, switch))
        if self.grad_dtype not in FP8_DTYPES:
            raise ValueError(
                f"BlockScaling: grad_dtype is {self.grad_dtype!r}. Use torch.float8_e4m3fn or torch.float8_e5m2."
            )
        wide = (self.high_precision,) if isinstance(self.high_precision, str) else self.high_precision
        if not isinstance(wide, (tuple, list, set, frozenset)) or any(name not in PRODUCTS for name in wide):
            raise ValueError(f"BlockScaling: high_precision is {self.high_precision!r}. Name any of {PRODUCTS}.")
        object.__setattr__(self, "high_precision", tuple(name for name in PRODUCTS if name in wide))

        rows, tiles = SubchannelQuantizer(pow2=self.pow2), BlockQuantizer(pow2=self.pow2)
        grad = SubchannelQuantizer(dtype=self.grad_dtype, pow2=self.pow2)
        pairs = {"forward": (rows, tiles), "dgrad": (grad, tiles), "wgrad": (grad, tiles if self.tile_wgrad else rows)}
        for name, pair in pairs.items():
            object.__setattr__(self, name, None if name in wide else pair)
