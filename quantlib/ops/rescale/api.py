"""`rescale_`."""

from torch import Tensor

from quantlib.launch import launch
from quantlib.target import target_of
from quantlib.tuning import config_for


def rescale_(matrix: Tensor, factors: Tensor) -> Tensor:
    """Multiply contiguous rows in place by float32 `factors`: one for all, or one for each."""
    target, factors = target_of(matrix.device), factors.expand(matrix.shape[0])
    if target.vendor == "cpu":
        return matrix.mul_(factors[:, None])
    from quantlib.ops.rescale.kernel import rescale_kernel  # Triton may be absent.

    config = config_for("rescale", target)
    scalars = *matrix.shape, matrix.stride(0), factors.stride(0), config.tile_n
    launch(rescale_kernel, min(matrix.shape[0], config.resident * target.sms), config, (matrix, factors), scalars)
    return matrix
