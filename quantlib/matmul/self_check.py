"""On a GPU where the tests have not run, a backend must first get a small product exactly right.

A verdict is a file in the user's cache folder, for the GPU's model and for the versions of all that could change it.
"""

import contextlib
import functools
import hashlib
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, Block, ScalingFormat, ceil_div, resolve_block
from quantlib.launch import interceptors
from quantlib.matmul.backends.outputs import grouped_output
from quantlib.matmul.backends.triton import small_m
from quantlib.matmul.epilogues import NO_EPILOGUE
from quantlib.matmul.problem import NO_BOUNDS, Grouping, Problem, describe
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.quantizer import quantizer_named
from quantlib.target import Target, target_of
from quantlib.tensor import QuantizedTensor
from quantlib.tuning.user_table import cache_folder

# Several tiles on each side, and enough K blocks for a pipeline to wrap around. The first group has one block.
_M, _N, _K = 3 * BLOCK, 2 * BLOCK, 6 * BLOCK
_FEW_ROWS = 16
_PASSED = "passed"


class _Kind(NamedTuple):
    """What decides the instructions of a GEMM's main loop."""

    backend: str
    form: str  # "dense", "few rows", "grouped rows" or "grouped terms"
    blocks: tuple[Block, Block]
    dtypes: tuple[torch.dtype, torch.dtype]
    out_dtype: torch.dtype


_passed: set[tuple[_Kind, Target]] = set()
# By backend, and by whether the scales are MXFP8's: what went wrong, or None if no process has found anything.
_failures: dict[tuple[str, bool, Target], str | None] = {}
_lock = threading.Lock()


@functools.cache
def _versions() -> str:
    """PyTorch's version with its toolkit's, and in place of our own the sources of the kernels that are checked."""
    root = Path(__file__).parents[1]
    files = sorted(file for folder in ("jit", "matmul", "quantize") for file in (root / folder).rglob("*.py"))
    return f"{torch.__version__} {hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()}"


def _record_of(subject: object, target: Target) -> Path:
    """The file that says that a kind has passed, or why a backend has failed."""
    key = repr((subject, target.name, target.arch, target.cuda, target.triton, sorted(target.disabled), _versions()))
    return cache_folder() / "checks" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read(record: Path) -> str | None:
    with contextlib.suppress(OSError):
        return record.read_text(encoding="utf-8", errors="replace") or None
    return None


def _write(record: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # Each process then checks for itself.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(text, encoding="utf-8")


def _way_around(name: str, problem: Problem, target: Target) -> str:
    if name != "triton":
        return f"set QUANTLIB_DISABLE={name}"
    if target.prefers_mx and (problem.mx or target.half_rate_fp8):
        return "use BlockScaling with QUANTLIB_DISABLE=mxfp8"
    return "use BlockScaling" if problem.mx else "run in high precision, under fp8_recipe(enabled=False)"


def refusal(name: str, problem: Problem, target: Target) -> str | None:
    """Why a backend is refused, if it has failed. MXFP8 and all other scales count apart."""
    if target.verified or not target.fp8:
        return None
    key, record = (name, problem.mx, target), _record_of((name, problem.mx), target)
    if key not in _failures:
        _failures[key] = _read(record)
    if _failures[key] is None:
        return None
    way_around = _way_around(name, problem, target)
    again = f". To check it again, delete {record}" if _read(record) else ""
    return f"failed its check on {target.name}: {_failures[key]}. To do without it, {way_around}{again}"


def _kind(name: str, problem: Problem) -> _Kind:
    if problem.grouping is not None:
        form = "grouped terms" if problem.grouping.pitch is None else "grouped rows"
    else:
        form = "few rows" if name == "triton" and small_m.takes(problem) else "dense"
    return _Kind(name, form, problem.blocks, problem.dtypes, problem.out_dtype)


def _operand(
    rows: int, block: Block, dtype: torch.dtype, device: torch.device, generator: torch.Generator
) -> tuple[Tensor, QuantizedTensor]:
    """Small integers, times a power of two for each block; and the same values, as the device quantizes them."""
    height, width = resolve_block(block, rows, _K)
    powers = 2 ** torch.randint(3, (ceil_div(rows, height), _K // width), generator=generator, device="cpu")
    powers = powers.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows]
    values = torch.randint(-2, 3, (rows, _K), generator=generator, device="cpu") * powers
    return values, quantizer_named(ScalingFormat(block, dtype).name).quantize(values.to(device, torch.bfloat16))


def _products(kind: _Kind, backend: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The backend's result, and the exact one."""
    target, generator = target_of(device), torch.Generator().manual_seed(0)
    heights = _FEW_ROWS if kind.form == "few rows" else _M, _N
    (left, a), (right, b) = map(
        functools.partial(_operand, device=device, generator=generator), heights, kind.blocks, kind.dtypes
    )
    problem = describe(a, b, NO_EPILOGUE, kind.out_dtype)
    if not kind.form.startswith("grouped"):
        return backend.run(problem, a, b, NO_EPILOGUE, NO_BOUNDS, target), left @ right.T
    if kind.form == "grouped rows":
        rows, pitch, problem = _M, BLOCK, problem._replace(n=BLOCK)
        expected = torch.cat([left[:BLOCK] @ right[:BLOCK].T, left[BLOCK:] @ right[BLOCK:].T])
    else:
        rows, pitch = _K, None
        expected = torch.stack([left[:, span] @ right[:, span].T for span in (slice(BLOCK), slice(BLOCK, _K))])
    metadata = plan_groups(torch.tensor([BLOCK, rows], device=device), rows)
    grouping = Grouping(2, pitch, len(metadata.tiles) - 1, (a._scale.shape[1], b._scale.shape[1]))
    problem = problem._replace(grouping=grouping)
    out = grouped_output(problem, device)
    backend.grouped_launcher(problem, a, b, None, out, target)(metadata.groups if pitch is None else metadata.tiles)
    return out, expected


def _verdict(kind: _Kind, backend: Any, device: torch.device) -> str:
    actual, expected = _products(kind, backend, device)
    wrong = int((actual.cpu() != expected.to(actual.dtype)).sum())
    return f"{wrong:,} of {expected.numel():,} values of a small product were wrong" if wrong else _PASSED


def _check(kind: _Kind, backend: Any, device: torch.device) -> str | Exception:
    """The verdict or the error, from a new thread, which has none of this one's modes and no launch plan's recorder."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f'The "{kind.backend}" backend must be checked on this GPU before its first use, which cannot be done '
            "while a CUDA graph is captured. Run the same step once before the capture."
        )
    outcomes: list[str | Exception] = []

    def run() -> None:
        try:
            outcomes.append(_verdict(kind, backend, device))
        except Exception as error:
            outcomes.append(error)

    (thread := threading.Thread(target=run)).start()  # An executor takes no work once the main thread has ended.
    thread.join()
    if isinstance(outcome := outcomes.pop(), torch.OutOfMemoryError):
        raise outcome
    return outcome


def passes(name: str, backend: Any, problem: Problem, device: torch.device) -> bool:
    """Whether the backend gets GEMMs of this kind right. If not, it has a `refusal` from now on."""
    kind, target = _kind(name, problem), target_of(device)
    if (kind, target) in _passed or interceptors:  # With those, nothing is launched.
        return True
    with _lock:
        if _read(record := _record_of(kind, target)) != _PASSED:
            verdict = _check(kind, backend, device)
            if isinstance(verdict, Exception):  # Its cause may pass, so it is not recorded.
                verdict = f"it raised {type(verdict).__name__}: {str(verdict).strip():.300}"
            else:
                _write(record if verdict == _PASSED else _record_of((name, problem.mx), target), verdict)
            if verdict != _PASSED:
                _failures[name, problem.mx, target] = verdict
                return False
    _passed.add((kind, target))
    return True
