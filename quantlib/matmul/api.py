"""`gemm` and `explain_gemm`."""

import torch
from torch import Tensor

from quantlib.formats import BLOCKS, HIGH_PRECISION_DTYPES
from quantlib.matmul.dispatch import BACKENDS, Explanation, explain
from quantlib.matmul.epilogues import Accumulate, Epilogue, EpilogueArgs, flatten_epilogue
from quantlib.matmul.op import run_gemm
from quantlib.matmul.problem import describe
from quantlib.target import target_of
from quantlib.tensor import QuantizedTensor, has_layout, matrix_shape


def gemm(
    a: QuantizedTensor,
    b: QuantizedTensor,
    *,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """Compute `a @ b.T` from FP8 operands. This is not differentiable.

    The operands' scales must be 1x128 on one and 1x128 or 128x128 on the other, or MXFP8 on both, or row or tensor
    scales on both.

    Args:
        a: A `QuantizedTensor`, (..., K).
        b: A `QuantizedTensor`, (N, K), on the same device.
        epilogue: One of `Bias`, `Gelu`, `DGelu`, `BiasGrad` and `Accumulate`, which is always fused into the GEMM. Its
            tensors are float32, bfloat16 or float16, on the operands' device. One that is written to must be
            contiguous, and must not require grad while grad mode is on.
        out_dtype: bfloat16, float16 or float32. The default is bfloat16, or the dtype of `Accumulate`'s tensor.
        backend: "hopper", "cublaslt", "triton" or "reference", which then runs or raises. The default is the fastest
            that takes these arguments. A GPU runs the reference only on request.

    Returns:
        The result, (..., N). With `Accumulate`, it is that epilogue's tensor.

    Raises:
        TypeError: If an operand is not a `QuantizedTensor`, or the epilogue or one of its tensors has another type.
        ValueError: If shapes or devices disagree, the backend is unknown, a tensor of the epilogue cannot be written
            to, or `out_dtype` is not that of `Accumulate`'s tensor.
        UnsupportedError: If the named backend, or every backend, refuses these arguments. Nothing has been written.
    """
    arguments, out_dtype = _check(a, b, epilogue, out_dtype, backend)
    out = run_gemm(_as_matrix(a), b, arguments, out_dtype, backend)
    if isinstance(epilogue, Accumulate):
        return epilogue.out
    return out if len(a.shape) == 2 else out.view((*a.shape[:-1], b.shape[0]))


def explain_gemm(
    a: QuantizedTensor,
    b: QuantizedTensor,
    *,
    epilogue: Epilogue | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Explanation:
    """Say which backend `gemm` would run with these arguments, and why others refuse them. No kernel is launched.

    Args:
        a: A `QuantizedTensor`, (..., K).
        b: A `QuantizedTensor`, (N, K).
        epilogue: As for `gemm`.
        out_dtype: As for `gemm`.
        backend: As for `gemm`.

    Returns:
        An `Explanation`, also where `gemm` would raise `UnsupportedError`.

    Raises:
        TypeError: Where `gemm` does.
        ValueError: Where `gemm` does.
    """
    arguments, out_dtype = _check(a, b, epilogue, out_dtype, backend)
    return explain(describe(_as_matrix(a), b, arguments, out_dtype), target_of(a.device), backend)


def _as_matrix(a: QuantizedTensor) -> QuantizedTensor:
    return a if len(a.shape) == 2 else QuantizedTensor(a._data, a._scale, matrix_shape(a.shape), a._block)


def _check(
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: Epilogue | None,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> tuple[EpilogueArgs, torch.dtype]:
    _check_operands(a, b)
    check_options("gemm", out_dtype, backend)
    arguments = flatten_epilogue(epilogue, (*a.shape[:-1], b.shape[0]), a.device)
    if not isinstance(epilogue, Accumulate):
        return arguments, torch.bfloat16 if out_dtype is None else out_dtype
    if out_dtype is not None and out_dtype != epilogue.out.dtype:
        raise ValueError(
            f"gemm: out_dtype is {out_dtype}, but Accumulate.out is {epilogue.out.dtype}. Leave out_dtype unset."
        )
    return arguments, epilogue.out.dtype


def check_options(caller: str, out_dtype: object, backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"{caller}: there is no backend {backend!r}. Use one of {list(BACKENDS)}, or leave it unset.")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"{caller}: out_dtype is {out_dtype!r}. Pass one of {HIGH_PRECISION_DTYPES}.")


def check_operand(caller: str, name: str, operand: object) -> None:
    if not isinstance(operand, QuantizedTensor):
        raise TypeError(
            f"{caller}: {name} is a {type(operand).__name__}, but must be a QuantizedTensor. "
            "Quantize it with SubchannelQuantizer or BlockQuantizer."
        )
    if operand._block not in BLOCKS:
        raise ValueError(f"{caller}: {name} has block {operand._block}. Requantize it with one of {BLOCKS}.")
    if not has_layout(operand):
        raise ValueError(f"{caller}: {name} is not in the GEMM's layout. Build it with QuantizedTensor.from_parts.")


def _check_operands(a: QuantizedTensor, b: QuantizedTensor) -> None:
    check_operand("gemm", "a", a)
    check_operand("gemm", "b", b)
    if len(a.shape) < 1 or len(b.shape) != 2:
        raise ValueError(f"gemm: a must be (..., K) and b (N, K), not {tuple(a.shape)} and {tuple(b.shape)}.")
    if a.shape[-1] != b.shape[1]:
        raise ValueError(
            f"gemm: a {tuple(a.shape)} and b {tuple(b.shape)} differ in K. "
            "gemm computes a @ b.T, so quantize both with the contracted axis last."
        )
    if a.device != b.device:
        raise ValueError(f"gemm: a is on device {a.device} and b on {b.device}. Quantize both on one device.")
