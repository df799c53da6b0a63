"""A recorded program, in the form that takes the least host time to replay.

Its steps are cut into stages wherever it calls PyTorch or frees memory. A stage allocates its buffers, and launches its
kernels with arguments that are kept by the buffers' addresses, which the allocator repeats.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantlib._compat.cuda import device_functions
from quantlib._compat.dispatch import DisableAutocast
from quantlib.launch import Bind, ensure_context, launches
from quantlib.launch_plan.memory import Buffer, Pointer, View, alignment_of, pack_scratch, span_of

_REMEMBERED_STAGES = 4096
_address_of = Tensor.data_ptr


class Kernel(NamedTuple):
    """A launch. One without `bind` launches nothing, and only keeps its buffers alive."""

    bind: Bind | None
    arguments: list[Any]

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments if type(argument) is Pointer]


class Call(NamedTuple):
    """A PyTorch op, or an opaque function. Each result that is new memory has a buffer."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Buffer | None]

    @property
    def buffers(self) -> list[Buffer]:
        return [*(view.buffer for view in _views_in([self.args, [*self.kwargs.values()]])), *filter(None, self.results)]

    def prepare(self) -> Callable[[list[Any]], list[Tensor]]:
        """A function of a replay's tensors, which makes the call and returns the results that have buffers."""
        function, args, kwargs = self.function, _filler(self.args), _filler(list(self.kwargs.values()))
        names, new = tuple(self.kwargs), [index for index, buffer in enumerate(self.results) if buffer is not None]

        def run(tensors: list[Any]) -> list[Tensor]:
            with DisableAutocast():  # It was recorded below autocast.
                found = function(*args(tensors), **(dict(zip(names, kwargs(tensors), strict=True)) if names else {}))
            return [found if type(found) is Tensor else found[index] for index in new]

        return run


def _filler(value: Any) -> Callable[[list[Any]], Any]:
    """A function from a replay's tensors to `value`, which is a `View` or a list, with a tensor for each `View`."""
    if type(value) is View:
        return operator.itemgetter(value.buffer.index) if value.is_whole else value.of
    holes = [(index, _filler(part)) for index, part in enumerate(value) if any(_views_in(part))]

    def fill(tensors: list[Any]) -> list[Any]:
        filled = value.copy()
        for index, make in holes:
            filled[index] = make(tensors)
        return filled

    return fill


def _views_in(value: Any) -> Iterator[View]:
    if type(value) is list:
        for part in value:
            yield from _views_in(part)
    elif type(value) is View:
        yield value


class _Stage:
    """What to allocate, launch, call and free, in that order."""

    __slots__ = ("alignments", "allocations", "call", "freed", "kernels")

    def __init__(self, alignments: Sequence[tuple[int, int | None]] = ()) -> None:
        self.alignments = alignments  # The inputs' indices, and how the recorded ones were aligned.
        self.allocations: list[tuple[Any, ...]] = []
        self.kernels: list[tuple[Bind, list[Any], list[tuple[Any, ...]]]] = []
        self.call: Callable[[list[Any]], list[Tensor]] | None = None
        self.freed: list[int] = []

    def add_kernel(self, bind: Bind, arguments: list[Any]) -> None:
        holes = []
        for place, pointer in enumerate(arguments):
            if type(pointer) is Pointer:
                (buffer, offset, encode), arguments[place] = pointer, None
                holes.append((place, (buffer.block or buffer).index, buffer.offset + offset, encode))
        self.kernels.append((bind, arguments, holes))


@functools.lru_cache(maxsize=_REMEMBERED_STAGES)
def _bound_kernels(stage: _Stage, stream: int, *addresses: int) -> list[Callable[[], object]] | None:
    """The stage's launches for tensors at these addresses; or None for an input that is aligned unlike the recorded."""
    for index, alignment in stage.alignments:
        if alignment_of(addresses[index]) != alignment:
            return None
    bound = []
    for bind, template, holes in stage.kernels:
        arguments = template.copy()
        for place, index, offset, encode in holes:
            arguments[place] = addresses[index] + offset if encode is None else encode(addresses[index] + offset)
        bound.append(bind(stream, arguments))
    return bound


def _note_uses(steps: Sequence[Kernel | Call], outputs: list[View | None]) -> list[Buffer]:
    """Fill in each buffer's life, and list them in the order of their first use."""
    buffers: dict[Buffer, None] = {}
    for number, step in enumerate([*steps, Call(list, [outputs], {}, [])]):
        for buffer in step.buffers:
            buffer.first = buffer.first if buffer in buffers else number
            buffer.last, buffer.viewed, buffers[buffer] = number, buffer.viewed or type(step) is Call, None
    for view in _views_in(outputs):  # One that fills its buffer is allocated in its own shape, and needs no view.
        buffer, size = view.buffer, span_of(view.shape, view.strides) * view.dtype.itemsize
        if buffer.allocated and (view.dtype, size) == (buffer.dtype, buffer.size):
            buffer.shape, buffer.strides = view.shape, view.strides
    return list(buffers)


def _stages(inputs: list[Buffer], own: list[Buffer], steps: list[Kernel | Call]) -> list[_Stage]:
    """Cut the steps into stages, and number the buffers in the order in which a replay gets their tensors."""
    indices = itertools.count()
    for buffer in inputs:
        buffer.index = next(indices)
    stages = [_Stage([(buffer.index, buffer.alignment) for buffer in inputs if buffer.last >= 0])]
    for number, step in enumerate([*steps, None]):  # The last allocates any output that nothing writes.
        allocated = [buffer for buffer in own if buffer.allocated and buffer.first == number]
        if (stages[-1].call is not None or stages[-1].freed) and (step is not None or allocated):
            stages.append(_Stage())
        stage = stages[-1]
        for buffer in [*allocated, *(filter(None, step.results) if isinstance(step, Call) else ())]:
            buffer.index = next(indices)
        stage.allocations += [(buffer.shape, buffer.strides, buffer.dtype) for buffer in allocated]
        if isinstance(step, Call):
            stage.call = step.prepare()
        elif step is not None and step.bind is not None:
            stage.add_kernel(step.bind, step.arguments)
        stage.freed += [buffer.index for buffer in own if buffer.last == number < len(steps) - 1]
    return stages


class LaunchPlan:
    """A function of the inputs. It changes nothing of its own, so any thread may replay it on any stream."""

    def __init__(
        self,
        inputs: list[Buffer],
        steps: list[Kernel | Call],
        outputs: list[View | None],
        gemms: Mapping[str, int],
        device: torch.device,
        keeps_peak: bool = False,
    ) -> None:
        self._gemms, self._device = tuple(gemms.items()), -1 if device.index is None else device.index
        self._functions = _ON_CPU if device.index is None else device_functions()
        own = [buffer for buffer in _note_uses(steps, outputs) if buffer not in inputs]
        self._stages = _stages(inputs, pack_scratch(own, len(steps), keeps_peak), steps)
        self._outputs = [-1 if view is None else view.buffer.index for view in outputs]
        self._views = [(place, view) for place, view in enumerate(outputs) if view is not None and not view.is_whole]

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor | None] | None:
        """The outputs; or None, before anything has run, if an input is aligned unlike the recorded one."""
        (empty, current_device, current_stream), device = self._functions, self._device
        if current_device() != device:
            with torch.cuda.device(device):
                return self(inputs)
        ensure_context(device)
        tensors, addresses = [*inputs], list[int]()
        for stage in self._stages:
            tensors += itertools.starmap(empty, stage.allocations)
            addresses += map(_address_of, tensors[len(addresses) :])
            if stage.kernels or stage.alignments:
                if (kernels := _bound_kernels(stage, current_stream(device), *addresses)) is None:
                    return None
                for start in kernels:
                    start()
            if stage.call is not None:
                tensors += stage.call(tensors)
                addresses += map(_address_of, tensors[len(addresses) :])
            for index in stage.freed:
                tensors[index] = None
        for backend, count in self._gemms:
            launches[backend] += count
        tensors.append(None)
        outputs = [*map(tensors.__getitem__, self._outputs)]
        for place, view in self._views:
            outputs[place] = view.of(tensors)
        return outputs


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# `device_functions` for Triton's interpreter.
_ON_CPU: tuple[Any, Any, Any] = _empty_on_cpu, lambda: -1, lambda _: 0
