"""Gives Triton's interpreter the float semantics of compiled kernels.

As shipped it casts to FP8 and bfloat16 wrongly (1.97 becomes 1.0) and does bfloat16 arithmetic on the raw bits.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_ATEN = torch.library.Library("aten", "IMPL")


def _cast(array, source, destination, rounding):
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        raise NotImplementedError("rounding toward zero is not modelled")
    values = torch.frombuffer(bytearray(array.tobytes()), dtype=DTYPES[source.name]).float()
    dtype = DTYPES[destination.name]
    if destination.is_fp8():  # The GPU's cast saturates.
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    raw = values.to(dtype).view(torch.uint8).numpy()
    return raw.view(f"uint{destination.primitive_bitwidth}").reshape(array.shape)


def _as_float32(handle):
    return interpreter.TensorHandle(_cast(handle.data, handle.dtype.scalar, tl.float32, None).view("f4"), tl.float32)


def _wide_product(left, right, out_dtype, *, out):
    return torch.matmul(left.to(out_dtype), right.to(out_dtype), out=out)


def _dot_scaled(left, left_exponents, _, right, right_exponents, __, total, *___):
    """Triton 3.6's interpreter has none."""

    def scaled(values, exponents):
        scales = np.where(exponents.handle.data == 255, np.nan, np.exp2(exponents.handle.data - 127.0))
        return values * scales.repeat(32, 1)

    rows, columns = _as_float32(left.handle).data, _as_float32(right.handle).data.T
    result = scaled(rows, left_exponents) @ scaled(columns, right_exponents).T + total.handle.data
    return tl.tensor(interpreter.TensorHandle(result.astype(np.float32), tl.float32), total.type)


def _speed_up():
    """Drop work that changes no result, and takes much of the time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):  # The stock one patches the language again for every call of a jit helper.
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    look_up, known = interpreter._get_np_dtype, {}

    def remembered_dtype(dtype):  # The stock one builds its table on every call.
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = remembered_dtype
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # It redoes each integer operation in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def repair():
    _speed_up()
    for name in ("mm", "bmm"):  # Only on a GPU does PyTorch have products of 16-bit matrices with a float32 result.
        _ATEN.impl(f"{name}.dtype_out", _wide_product, "CPU")
    builder = interpreter.InterpreterBuilder
    dot, binary_op, patch_tensor = builder.create_dot, builder.binary_op, interpreter._patch_lang_tensor
    reduce = interpreter.ReduceOps.apply_impl

    def typed_binary_op(self, left, right, op):
        in_bfloat16 = left.dtype.scalar == tl.bfloat16
        if in_bfloat16:
            left, right = _as_float32(left), _as_float32(right)
        result = binary_op(self, left, right, op)
        # The stock one gives a comparison its operands' type. Broadcasting a scalar one then makes a mask of integers,
        # which Triton 3.9's loads and stores refuse.
        if op in COMPARISONS:
            return interpreter.TensorHandle(result.data, tl.int1)
        if in_bfloat16:
            return interpreter.TensorHandle(_cast(result.data, tl.float32, tl.bfloat16, None), tl.bfloat16)
        return result

    def patch_tensor_with_index(tensor, scope):  # Triton 3.6 calls int() on an array, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    def reduce_in_halves(self, inputs):
        """The stock path for a kernel's own combining function calls it once for each element."""
        if not self.combine_fn.fn.__module__.startswith("quantlib."):
            return reduce(self, inputs)
        (tensor,) = inputs
        array = tensor.handle.data
        while array.shape[self.axis] > 1:
            halves = (self.to_tensor(half, tensor.dtype) for half in np.split(array, 2, self.axis))
            array = self.combine_fn.fn(*halves).handle.data
        return [self.to_tensor(array.squeeze(self.axis), tensor.dtype)]

    def fma(self, x, y, z):
        """The stock one rounds the product."""
        return interpreter.TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype)

    if not hasattr(builder, "create_dot_scaled"):
        interpreter.TritonSemantic.dot_scaled = staticmethod(_dot_scaled)
    builder.create_fma = fma
    interpreter._convert_float = _cast
    interpreter._patch_lang_tensor = patch_tensor_with_index
    interpreter.ReduceOps.apply_impl = reduce_in_halves
    builder.binary_op = typed_binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, _as_float32(a), _as_float32(b), *rest)
