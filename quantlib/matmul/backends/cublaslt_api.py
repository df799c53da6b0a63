"""A blockwise GEMM through the C interface of the cuBLASLt that PyTorch has loaded.

A launch plan can then keep its descriptors and its algorithm, and give it addresses. `F.scaled_mm` works them out on
each call and takes only tensors, which costs the host several times as much. The numbers are those of `cublasLt.h`.
"""

import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

import torch

from quantlib._compat.cublaslt import failure, function, initialized
from quantlib.formats import E4M3, SUBCHANNEL, TILE, Block
from quantlib.launch import REMEMBERED_LAUNCHES, Bind, ensure_context

_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, E4M3: 28}
_SCALE_MODES = {SUBCHANNEL: 4, TILE: 5}
_COMPUTE_32F, _OP_T, _EPILOGUE_BIAS, _MAX_WORKSPACE_BYTES = 68, 1, 4, 1
_TRANSA, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_A_SCALE_POINTER, _B_SCALE_POINTER, _A_SCALE_MODE, _B_SCALE_MODE = 17, 18, 31, 32
_WORKSPACE_LIMIT = 2**20  # PyTorch's
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))
_Heuristic = c_uint64 * 12  # An algorithm of eight words, and then the size of its workspace.


@functools.cache
def _handle(device: int) -> c_void_p:
    function("Create")(byref(handle := c_void_p()))
    return handle


def _set(description: Any, attribute: int, value: Any) -> None:
    function("MatmulDescSetAttribute")(description, attribute, byref(value), c_size_t(sizeof(value)))


def _layout(dtype: torch.dtype, rows: int, columns: int) -> Any:
    """A contiguous matrix, which to cuBLASLt is its column-major transpose."""
    return initialized("MatrixLayout", _DTYPES[dtype], *map(c_int64, (columns, rows, columns)))


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def blockwise_launcher(
    m: int, n: int, k: int, blocks: tuple[Block, Block], dtype: torch.dtype, has_bias: bool, device: int
) -> tuple[Bind, int]:
    """The launcher of `a @ b.T` and the bytes of its workspace. It computes the transpose, so `b` is cuBLASLt's A.

    Its arguments are `a`, its scales, `b`, its scales, the bias, the result and the workspace.
    """
    template = initialized("MatmulDesc", _COMPUTE_32F, _DTYPES[torch.float32])
    settings = {_TRANSA: _OP_T, _A_SCALE_MODE: _SCALE_MODES[blocks[1]], _B_SCALE_MODE: _SCALE_MODES[blocks[0]]}
    for attribute, value in (settings | {_EPILOGUE: _EPILOGUE_BIAS} if has_bias else settings).items():
        _set(template, attribute, c_int(value))

    @functools.lru_cache(maxsize=4)  # From layer to layer, scratch buffers get the same few addresses.
    def describe(a_scales: int, b_scales: int, bias: int) -> Any:
        description = type(template).from_buffer_copy(template)
        _set(description, _A_SCALE_POINTER, c_void_p(b_scales))
        _set(description, _B_SCALE_POINTER, c_void_p(a_scales))
        if has_bias:
            _set(description, _BIAS_POINTER, c_void_p(bias))
        return description

    of_b, of_a, of_out = _layout(E4M3, n, k), _layout(E4M3, m, k), _layout(dtype, m, n)
    preference, limit = initialized("MatmulPreference"), c_uint64(_WORKSPACE_LIMIT)
    heuristic, found = _Heuristic(), c_int()
    function("MatmulPreferenceSetAttribute")(preference, _MAX_WORKSPACE_BYTES, byref(limit), c_size_t(sizeof(limit)))
    with torch.cuda.device(device):
        ensure_context(device)
        handle, aligned = _handle(device), describe(256, 256, 256)  # The search reads only the pointers' alignment.
        search = function("MatmulAlgoGetHeuristic")
        search(handle, aligned, of_b, of_a, of_out, of_out, preference, 1, heuristic, byref(found))
    if not found.value:
        raise failure(f"cuBLASLt has no kernel for a GEMM of {m} x {n} x {k}")
    matmul, size = function("Matmul"), c_size_t(heuristic[8])

    def bind(stream: int, addresses: list[int]) -> Callable[[], object]:
        a, a_scales, b, b_scales, bias, out, workspace = addresses
        operands = _ONE, c_void_p(b), of_b, c_void_p(a), of_a, _ZERO, None, of_out, c_void_p(out), of_out
        rest = heuristic, c_void_p(workspace), size, c_void_p(stream)
        return functools.partial(matmul, handle, describe(a_scales, b_scales, bias), *operands, *rest)

    return bind, size.value
