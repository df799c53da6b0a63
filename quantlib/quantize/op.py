"""`torch.ops.quantlib.quantize`: the reference for CPU tensors, the Triton kernel for all others."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCKS, FP8_DTYPES, Scheme
from quantlib.library import define_op
from quantlib.quantize import reference
from quantlib.target import Target, target_of, triton_refusal
from quantlib.tensor import buffer_shapes

# An op's arguments cannot be objects, so a scheme crosses the dispatcher by name.
SCHEMES = {s.name: s for s in itertools.starmap(Scheme, itertools.product(BLOCKS, FP8_DTYPES, (True, False)))}


def _allocate(x: Tensor, rows: int, columns: int, name: str | None) -> tuple[Scheme, Tensor, Tensor] | None:
    if name is None:
        return None
    scheme = SCHEMES[name]
    data_shape, scale_shape = buffer_shapes(rows, columns, scheme.block)
    return scheme, x.new_empty(data_shape, dtype=scheme.dtype), x.new_empty(scale_shape, dtype=torch.float32)


def _buffers(*outputs: tuple[Scheme, Tensor, Tensor] | None) -> list[Tensor]:
    return [buffer for output in outputs if output is not None for buffer in output[1:]]


@functools.cache
def _kernel_for(target: Target) -> Callable[..., None]:
    if reason := triton_refusal(target):
        raise UnsupportedError(
            f"FP8 quantization {reason}. Run the model in high precision with fp8_recipe(enabled=False), "
            "or move it to the CPU, where FP8 is emulated."
        )
    from quantlib.quantize import kernel  # Triton may be absent.

    return kernel.quantize


def _run(x: Tensor, plain: str | None, transposed: str | None) -> list[Tensor]:
    target = target_of(x.device)
    if target.vendor == "cpu":
        results = [reference.quantize(t, SCHEMES[name]) for t, name in ((x, plain), (x.t(), transposed)) if name]
        return [buffer for result in results for buffer in (result._data, result._scale)]
    kernel = _kernel_for(target)
    rows, columns = x.shape
    outputs = _allocate(x, rows, columns, plain), _allocate(x, columns, rows, transposed)
    kernel(x, *outputs, target)
    return _buffers(*outputs)


def _fake(x: Tensor, plain: str | None, transposed: str | None) -> list[Tensor]:
    rows, columns = x.shape
    return _buffers(_allocate(x, rows, columns, plain), _allocate(x, columns, rows, transposed))


# Returns the data and scale buffers of each orientation that names a scheme.
quantize_op = define_op("quantize(Tensor x, str? plain, str? transposed) -> Tensor[]", _run, _fake)
