"""`GatedMLP`'s activation, which writes FP8."""

from functools import partial

from torch import Tensor

from quantlib.cli.harness.workloads.base import (
    BY_1X128,
    BY_128X128,
    FP8_TOLERANCE,
    HEAVY_TILE,
    LIGHT_TILE,
    SHARED,
    Workload,
    dequantize_all,
    in_triton_and_gluon,
    varied_matrix,
    with_tiny_channels,
)
from quantlib.ops.glu.op import gated, gated_backward
from quantlib.quantize.quantizer import QuantizeSpec
from quantlib.target import Target


def _inputs(tokens: int, width: int) -> list[Tensor]:
    return [
        varied_matrix(tokens, width),
        varied_matrix(tokens, width),
        with_tiny_channels(varied_matrix(tokens, width)),
    ]


def _forward(target: Target, grad: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    return [gated(gate, up, "silu", BY_1X128).dequantize(gate.dtype)]


def _backward(target: Target, grad: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    """Backward for the default recipe; and with the other activation, `tile_wgrad` and biases."""
    both, summed = QuantizeSpec(BY_1X128, BY_1X128), QuantizeSpec(BY_1X128, BY_1X128, sums=True)
    default = gated_backward(grad, gate, up, "silu", both, both, SHARED)
    tiled = gated_backward(grad, gate, up, "gelu", summed, summed, BY_128X128)
    results = [result for of_gate, of_up, hidden_t in (default, tiled) for result in (*of_gate, *of_up, hidden_t)]
    return dequantize_all(results, gate.dtype)


_workload = partial(
    Workload,
    family="gated",
    inputs=_inputs,
    checked=(203, 400),
    timed=(4096, 14336),
    tolerance=FP8_TOLERANCE,
    way_around='use Linear layers in place of GatedMLP, and leave "mlp" out of convert\'s fuse',
)

WORKLOADS = [
    _workload(name="gated activation", call=_forward, tunes={"gated": LIGHT_TILE}),
    *in_triton_and_gluon(
        _workload(name="gated activation, backward", call=_backward, tunes={"gated_backward": HEAVY_TILE})
    ),
]
