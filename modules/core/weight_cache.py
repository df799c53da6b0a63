"""`quantize_once`."""

import warnings

import torch
from torch import nn

from quantlib.modules.core.checks import check_model
from quantlib.quantize.weight_cache import Cache, scopes


class quantize_once:
    """A context manager inside which each of a model's weights is quantized on first use and kept for later calls.

    It is for gradient accumulation, and turns no FP8 on. The results are the same bit for bit, and the block holds for
    all threads and for compiled models. It keeps up to two bytes for each value of a weight. Each use still reads the
    weight, to quantize again the tiles that have changed, so the gain is small. For generation, use `freeze`.

    Weights are quantized on every call, as outside the block, in these cases. A block that kept nothing warns.

    - They are sharded or offloaded, have row or tensor scales, or belong to a fused head or a triangle update.
    - They share one GEMM in a fused block, or are a stack of experts whose middle axis is not a multiple of 128.
    - They are used inside a CUDA graph, on a CPU, or on another stream than the one that opened the block.

    Args:
        model: The module whose weights are kept.

    Raises:
        TypeError: If `model` is not an `nn.Module`.
        RuntimeError: If the same object is entered while it is open.
    """

    def __init__(self, model: nn.Module) -> None:
        check_model("quantize_once", model)
        self._model, self._cache = model, Cache()

    def refresh(self) -> None:
        """Free what is kept, and find the model's weights again.

        Call it after moving or replacing weights inside `with quantize_once(model) as block:`. Until then, those are
        quantized on every call.
        """
        # Sharded and offloaded weights have no lasting address.
        weights = self._model.parameters() if self._cache in scopes.caches else ()
        dense = (weight for weight in weights if type(weight) is nn.Parameter and weight.layout == torch.strided)
        self._cache.track(weight for weight in dense if weight.ndim in (2, 3) and not weight.is_meta)

    def __enter__(self) -> "quantize_once":
        if self._cache in scopes.caches:
            raise RuntimeError("quantize_once: this block is open already. To nest, call quantize_once(model) again.")
        self._cache.used = False
        scopes.open(self._cache)
        self.refresh()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        scopes.close(self._cache)
        self.refresh()
        if error_type is None and not self._cache.used:
            warnings.warn(
                "quantize_once: no weight of the model was kept, so the block had no effect. Run the model in FP8 "
                "inside it. Weights that are frozen, sharded, in a CUDA graph, or have row or tensor scales are not "
                "kept.",
                stacklevel=2,
            )
