"""Runs a program once, and notes its launches, its PyTorch ops, and the memory that each of them uses."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from quantlib._compat.dispatch import DispatchMode, returns_nothing, writes_values
from quantlib._compat.triton import descriptor_encoder, direct_launcher
from quantlib.launch import Bind, Request, this_thread
from quantlib.launch_plan.memory import Buffer, Pointer, View, alignment_of, span_of
from quantlib.launch_plan.plan import Call, Kernel, LaunchPlan

_EMPTY = torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default


def _extent(tensor: Tensor) -> range:
    """The addresses from its first element to its last."""
    start = tensor.data_ptr()
    return range(
        start,
        start + (tensor.nbytes if tensor.is_contiguous() else span_of(tensor.shape, tensor.stride()) * tensor.itemsize),
    )


def overlap(tensors: Sequence[Tensor]) -> bool:
    extents = sorted(map(_extent, tensors), key=lambda extent: extent.start)
    return any(first.stop > second.start for first, second in itertools.pairwise(extents))


class Recorder(DispatchMode):
    """A mode that notes a program's steps. It holds no tensor, so a recorded run takes the memory of any other."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[Kernel | Call] = []
        self.gemms: Counter[str] = Counter()
        self.replayable, self._inside_step, self._buffer_count = True, False, 0
        self.keeps_peak = False
        # Inputs may lie side by side in one storage, as FSDP's do.
        self._storages: weakref.WeakKeyDictionary[Any, list[tuple[range, Buffer]]] = weakref.WeakKeyDictionary()
        self.inputs = [self._add(tensor, False) for tensor in inputs]
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.alignment = alignment_of(tensor.data_ptr())

    def _add(self, tensor: Tensor, allocated: bool) -> Buffer:
        extent, self._buffer_count = _extent(tensor), self._buffer_count + 1
        buffer = Buffer(tuple(tensor.shape), tensor.stride(), tensor.dtype, len(extent), allocated)
        self._storages.setdefault(tensor.untyped_storage(), []).append((extent, buffer))
        return buffer

    def _locate(self, tensor: Tensor) -> tuple[Buffer, int]:
        address = tensor.data_ptr()
        for extent, buffer in self._storages.get(tensor.untyped_storage(), ()):
            if address in extent and address:
                return buffer, address - extent.start
        self.replayable = False  # It is empty, or the program has found it somewhere other than in its arguments.
        return Buffer((), (), tensor.dtype, 0, False), 0

    def views(self, value: Any) -> Any:
        """`value`, with a `View` for each tensor."""
        if isinstance(value, Tensor):
            return View(*self._locate(value), tuple(value.shape), value.stride(), value.dtype)
        return [self.views(part) for part in value] if isinstance(value, (list, tuple)) else value

    def add_allocations(self, tensors: Sequence[Tensor]) -> None:
        for tensor in () if self._inside_step else tensors:
            self._add(tensor, True)

    def count_gemm(self, backend: str) -> None:
        self.gemms[backend] += not self._inside_step

    def _run_step(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self._inside_step = self._inside_step, True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside_step = outer

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], has_effect: bool = True) -> Any:
        """Run a call and note it, unless it has no effect and its results are all views."""
        result = self._run_step(function, *args, **kwargs)
        if self._inside_step or function is torch.ops.aten.promote_types.default:
            return result
        results = result if isinstance(result, (list, tuple)) else [result]
        if not all(part is None or isinstance(part, Tensor) for part in results):
            self.replayable = False  # The program has read a value.
            return result
        buffers = [
            None if part is None or part.untyped_storage() in self._storages else self._add(part, False)
            for part in results
        ]
        if has_effect or any(buffers):
            self.steps.append(Call(function, self.views(args), {k: self.views(v) for k, v in kwargs.items()}, buffers))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EMPTY:
            self.add_allocations([result := func(*args, **(kwargs or {}))])
            return result
        return self.call(func, args, kwargs or {}, writes_values(func) or returns_nothing(func))

    def launch(self, request: Request) -> None:
        launch, tensors, descriptors = request
        binary = self._run_step(launch.start, tensors, descriptors)
        if self._inside_step:
            return
        bind = binary and direct_launcher(binary, launch.programs)
        if bind is None:
            self.replayable &= not descriptors
            self.steps.append(Call(_start, [launch, self.views(tensors)], {}, [None]))
            return
        maps, count = list[Any](), itertools.count()
        for described in descriptors:
            if described is None:
                maps.append(None)
            else:
                encode = descriptor_encoder(binary, next(count), described)
                maps += [Pointer(*self._locate(described.base), encode), *described.shape, *described.strides]
        self.add_kernel(bind, tensors, maps, launch.scalars)

    def add_kernel(
        self, bind: Bind, tensors: Sequence[Tensor | None], before: Sequence[Any] = (), after: Sequence[Any] = ()
    ) -> None:
        if not self._inside_step:
            pointers = [0 if tensor is None else Pointer(*self._locate(tensor)) for tensor in tensors]
            self.steps.append(Kernel(bind, [*before, *pointers, *after]))

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Give each buffer that the block uses a life that spans it."""
        first, count = len(self.steps), self._buffer_count
        yield
        self.replayable &= count == self._buffer_count  # To hold all its temporaries at once would raise the peak.
        used = [Pointer(buffer, 0) for step in self.steps[first:] for buffer in step.buffers]
        self.steps.insert(first, Kernel(None, [pointer for pointer in used if pointer.buffer.allocated]))
        self.steps.append(Kernel(None, used))


def _start(launch: Any, tensors: Sequence[Tensor | None]) -> None:
    launch.start(tensors)


def record(
    program: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], device: torch.device
) -> tuple[Sequence[Tensor | None], LaunchPlan | None]:
    """The program's results, and a plan that gives them for other inputs like these, if there is one."""
    recorder = this_thread.recorder = Recorder([tensor for tensor in inputs if tensor is not None])
    try:
        with recorder, torch.cuda.device(-1 if device.index is None else device.index):
            results = program(*inputs)
    finally:
        this_thread.recorder = None
    outputs = recorder.views(results)
    if not recorder.replayable:
        return results, None
    return results, LaunchPlan(recorder.inputs, recorder.steps, outputs, +recorder.gemms, device, recorder.keeps_peak)
