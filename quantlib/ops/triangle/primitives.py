"""The arithmetic that the triangle update's Triton and Gluon kernels share."""

import triton
import triton.language as tl


@triton.jit
def gate_backward(grad: tl.tensor, value: tl.tensor, gate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of `value` and of the sigmoid's argument, given that of `value * gate`."""
    value_grad = grad * gate
    return value_grad, (value_grad - value_grad * gate) * value


@triton.jit
def normalize(x: tl.tensor, channel: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The rows of `x`, which are zero past `WIDTH`, at mean 0 and variance 1; their factors; and their old means."""
    x = x.to(tl.float32)
    mean = tl.sum(x, 1) * (1.0 / WIDTH)
    x -= mean[:, None]
    if x.shape[1] > WIDTH:
        x = tl.where((channel < WIDTH)[None, :], x, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1) * (1.0 / WIDTH) + eps)
    return x * rstd[:, None], rstd, mean
