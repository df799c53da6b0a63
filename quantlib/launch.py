"""Allocates and launches with little host time, through the entry points that Inductor's generated code uses.

`torch.empty` and `kernel[grid](...)` work their arguments out anew on every call, which costs more than the work.
"""

import contextlib
import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from quantlib._compat.cuda import current_device, current_stream, empty_strided
from quantlib._compat.triton import binary_key, run_binary
from quantlib.formats import Layout
from quantlib.target import TRITON_RELEASES, installed_triton
from quantlib.tuning import Config

T = TypeVar("T")
# Gives the launch of a kernel, for a stream and the kernel's arguments.
Bind = Callable[[int, list[Any]], Callable[[], object]]

# How many distinct sizes each launcher's cache should hold.
REMEMBERED_LAUNCHES = 4096


# How many GEMMs each backend has launched in this process. Replays of a CUDA graph do not count.
launches: Counter[str] = Counter()


class _Thread(threading.local):
    has_context = False
    recorder: Any = None  # The `launch_plan.recorder.Recorder` that takes this thread's launches, if there is one.


this_thread = _Thread()
# What `intercept_launches` has installed, innermost last.
interceptors: list[Callable[["Request"], None]] = []


def count_gemm(backend: str) -> None:
    launches[backend] += 1
    if this_thread.recorder is not None:
        this_thread.recorder.count_gemm(backend)


def call_opaque(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`. A launch plan calls it again on each replay, in place of replaying what it did."""
    recorder = this_thread.recorder
    return function(*arguments) if recorder is None else recorder.call(function, arguments, {})


def ensure_context(device: int) -> None:
    """Give the thread a CUDA context, since Triton encodes TMA descriptors before it does so."""
    if not this_thread.has_context and device >= 0:
        torch.cuda.set_device(device)
        this_thread.has_context = True


def allocate(layout: Layout, device: torch.device) -> list[Tensor]:
    """An uninitialized, contiguous matrix for each shape and dtype."""
    if device.index is None or device.index != current_device():
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layout]
    matrices = [empty_strided(shape, (shape[1] or 1, 1), dtype) for shape, dtype in layout]
    if this_thread.recorder is not None:
        this_thread.recorder.add_allocations(matrices)
    return matrices


def contiguous(*tensors: Tensor | None) -> list[Any]:
    """Each of a kernel's optional tensors, contiguous."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def ensure_aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it does not start at a multiple of 16 bytes, which TMA and cuBLASLt need."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@functools.cache
def _describer(dtype: torch.dtype, box: tuple[int, ...]) -> Callable[[tuple[int, ...], tuple[int, ...]], Any]:
    from triton.experimental.gluon import language as gl  # Triton may be absent.
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    swizzle = min(box[-1] * dtype.itemsize, 128) if len(box) > 1 else 0
    layout = gl.NVMMASharedLayout(swizzle, element_bitwidth=8 * dtype.itemsize, rank=len(box))
    base = torch.empty(0, dtype=dtype, device="cpu")
    return lambda shape, strides: TensorDescriptor(base, shape, strides, list(box), layout)


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _description(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, box: tuple[int, ...], axes: tuple[int, ...]
) -> Any:
    if len(box) == 1:
        shape, strides = (math.prod(shape),), (1,)
    elif axes:
        shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    # An axis of length 1 may have any stride, but TMA wants each one aligned.
    strides = (
        *(stride if size > 1 else 16 for size, stride in zip(shape[:-1], strides[:-1], strict=True)),
        strides[-1],
    )
    return _describer(dtype, box)(shape, strides)


def descriptor(tensor: Tensor, *box: int, axes: tuple[int, ...] = ()) -> Any:
    """A Gluon kernel's TMA descriptor, for swizzled boxes of `tensor` with its `axes` in that order.

    Given a box of one side, it is for runs of the tensor's elements.
    """
    checked = _description(tensor.shape, tensor.stride(), tensor.dtype, box, axes)
    described = object.__new__(type(checked))  # The constructor's checks take longer than the launch.
    vars(described).update(vars(checked), base=ensure_aligned(tensor))
    return described


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _binaries_of(kernel: Any, config: Config, key: Hashable) -> dict[int, Any]:
    return {}


class Launch:
    """A kernel with its one-dimensional grid and its scalar arguments, which follow its descriptors and pointers.

    It keeps the binary for aligned pointers, so every call must pass tensors of the same dtypes, and None in the same
    places. It takes that binary from any earlier launch that differs only in unspecialized sizes, as with a new token
    count. The order of a binary's own arguments differs between releases, so on one that we have never run it keeps
    none.
    """

    def __init__(self, kernel: Any, programs: int, scalars: tuple[Hashable, ...], config: Config) -> None:
        self.kernel, self.programs, self.scalars, self.config = kernel, programs, scalars, config
        self._binaries: dict[int, Any] | None = None  # by device

    @property
    def options(self) -> dict[str, int]:
        """Triton's launch options, for the current device."""
        early = hasattr(self.kernel, "starts_early") and self.kernel.starts_early()
        return self.config.options | ({"launch_pdl": True} if early else {})

    def __call__(self, *tensors: Any, descriptors: tuple[Any, ...] = ()) -> None:
        """Launch on the device of the first tensor, in its current stream."""
        if interceptors:
            interceptors[-1](Request(self, tensors, descriptors))
        elif this_thread.recorder is not None:
            this_thread.recorder.launch(Request(self, tensors, descriptors))
        else:
            self.start(tensors, descriptors)

    def start(self, tensors: Sequence[Any], descriptors: tuple[Any, ...] = ()) -> Any:
        """The launch itself. It returns the binary that ran, if that may be launched directly."""
        device = tensors[0].get_device()
        if device >= 0 and device != current_device():
            with torch.cuda.device(device):
                return self.start(tensors, descriptors)
        if descriptors:
            ensure_context(device)

        if self._binaries is None:
            known = installed_triton() in TRITON_RELEASES
            key = known and binary_key(self.kernel, tensors, descriptors, self.scalars)
            self._binaries = _binaries_of(self.kernel, self.config, key)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        reusable = math.gcd(16, *pointers) == 16
        if reusable and self.programs > 0 and (binary := self._binaries.get(device)) is not None:
            run_binary(binary, self.programs, current_stream(device), *descriptors, *pointers, *self.scalars)
            return binary
        if self.programs > 0:
            binary = self.kernel[(self.programs,)](*descriptors, *tensors, *self.scalars, **self.options)
            if reusable and installed_triton() in TRITON_RELEASES:
                self._binaries[device] = binary  # None in Triton's interpreter
                return binary
        return None


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _remembered(kernel: Any, programs: int, scalars: tuple[Hashable, ...], config: Config, dtypes: Hashable) -> Launch:
    return Launch(kernel, programs, scalars, config)


def launch(
    kernel: Any,
    programs: int,
    config: Config,
    tensors: Sequence[Tensor | None],
    scalars: tuple[Hashable, ...],
    descriptors: tuple[Any, ...] = (),
) -> None:
    """Launch without a `Launch` of the caller's own. The scalars and the config decide the descriptors' boxes."""
    bases = *tensors, *(d and d.base for d in descriptors)
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in bases)
    _remembered(kernel, programs, scalars, config, dtypes)(*tensors, descriptors=descriptors)


def launch_external(bind: Bind, tensors: Sequence[Any]) -> None:
    """Launch another library's kernel, whose arguments are these tensors' addresses, on the first one's device."""
    if (device := tensors[0].get_device()) != current_device():
        with torch.cuda.device(device):
            return launch_external(bind, tensors)
    ensure_context(device)
    bind(current_stream(device), [0 if tensor is None else tensor.data_ptr() for tensor in tensors])()
    if this_thread.recorder is not None:
        this_thread.recorder.add_kernel(bind, tensors)


class Request(NamedTuple):
    """One call of a `Launch`, which may be made later, or many times."""

    launch: Launch
    tensors: tuple[Any, ...]
    descriptors: tuple[Any, ...]

    def compile(self) -> Any:
        """The kernel's binary. Nothing is launched."""
        kernel, arguments = self.launch.kernel, (*self.descriptors, *self.tensors, *self.launch.scalars)
        return kernel.warmup(*arguments, grid=(self.launch.programs,), **self.launch.options)

    def start(self) -> None:
        self.launch.start(self.tensors, self.descriptors)


@contextlib.contextmanager
def intercept_launches(handle: Callable[[Request], None]) -> Iterator[None]:
    """Hand every launch on every thread to `handle` inside the block, where no launch plan is made or replayed."""
    interceptors.append(handle)
    try:
        yield
    finally:
        interceptors.pop()
