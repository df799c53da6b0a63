"""The cuBLASLt that PyTorch has loaded, and the private functions behind its header's inline initializers."""

import ctypes
import functools
from typing import Any

import torch

_WAY_OUT = "QUANTLIB_DISABLE=cublaslt avoids cuBLASLt."
# The 64-bit words of each opaque struct in CUDA 12.9 and 13.0. A later library is told the size, and keeps within it.
_WORDS = {"MatmulDesc": 32, "MatrixLayout": 8, "MatmulPreference": 8}


def failure(what: str) -> RuntimeError:
    return RuntimeError(f"{what}. {_WAY_OUT}")


def _check(status: int, function: Any, _: object) -> None:
    if status:
        raise failure(f"{function.__name__} failed with status {status}")


@functools.cache
def function(name: str) -> Any:
    """The function `cublasLt<name>`, which raises where it fails."""
    try:
        found = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")[f"cublasLt{name}"]
    except (OSError, AttributeError) as error:
        raise failure(f"cublasLt{name} cannot be loaded: {error}") from None
    found.errcheck = _check  # type: ignore[assignment]
    return found


def initialized(kind: str, *arguments: Any) -> Any:
    """A struct in Python's own memory, after `cublasLt<kind>Init`."""
    struct = (ctypes.c_uint64 * _WORDS[kind])()
    function(f"{kind}Init_internal")(struct, ctypes.c_size_t(ctypes.sizeof(struct)), *arguments)
    return struct
