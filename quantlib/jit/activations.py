"""Activations, gates and norms in float32, for Triton and Gluon kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """The sigmoid, as a squared `rsqrt`, which takes two instructions where `/` takes five."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def gaussian_cdf(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    """`gelu(x) / x`."""
    if TANH:
        cdf = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    else:
        # A minimax fit to the tail's logarithm, within 4e-8 of the tail itself, at half the instructions of `erf`.
        # It falls monotonically, so large arguments need no clamp.
        t = tl.abs(x)
        fit = ((-1.2496896e-06 * t + 2.12946543e-05) * t - 0.000105280618) * t - 0.000318042497
        fit = (((fit * t + 0.0072777411) * t - 0.0526260063) * t - 0.459172726) * t - 1.15110826
        tail = tl.exp2(fit * t - 1.0)
        cdf = tl.where(x < 0, tail, 1.0 - tail)
    return cdf


@triton.jit
def gelu_slope(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    cdf = gaussian_cdf(x, TANH)
    if TANH:
        density = cdf * (1.0 - cdf) * (1.5957691216057308 + 0.21406444881780075 * x * x)
    else:
        density = tl.exp2(x * x * (-0.5 * LOG2_E) - 1.3257480647361592)  # The constant is log2(sqrt(2 pi)).
    return cdf + x * density


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return x * (sigmoid(x) if ACTIVATION == "silu" else gaussian_cdf(x, ACTIVATION == "gelu_tanh"))


@triton.jit
def slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = sigmoid(x)
        result = share * (1.0 + x * (1.0 - share))
    else:
        result = gelu_slope(x, ACTIVATION == "gelu_tanh")
    return result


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
