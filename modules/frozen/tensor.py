"""The parameter of a frozen layer: a floating-point tensor that holds FP8 bytes and scales.

Generic code reads a parameter for its dtype and shape, computes with it, copies it, averages it and shards it. Raw FP8
values would give that code wrong results, and a dequantized copy would swallow its writes. So an op that reads this
tensor gets its dequantized values, and one that would change them raises, unless it copies another frozen weight.
"""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from quantlib._compat.dispatch import (
    FOREACH,
    NO_TORCH_FUNCTION,
    PIN_MEMORY,
    TO_COPY,
    forbid_data_pointer,
    make_wrapper_subclass,
    schema_arguments,
    set_data,
    tree_leaves,
    tree_map_only,
)
from quantlib._compat.distributed import is_under_zero3, local_tensor
from quantlib._compat.peft import check_before_merges
from quantlib.errors import UnsupportedError
from quantlib.formats import E4M3, ceil_div
from quantlib.modules.core.naming import describe_layer, named_layers
from quantlib.quantize.stored import dequantize, scales_by_row

_aten = torch.ops.aten
_COMPARED_AT_ONCE = 2**22
_NO_MEMORY = (
    "This tensor is a frozen FP8 weight, or was given one as its `data`, so it has no high-precision memory to read. "
    "Use weight.clone() for its values, and DistributedDataParallel in place of DataParallel."
)


def _describe(weight: Tensor) -> str:
    """The start of an error about a frozen weight or a view of it: its layer if that is known, or else its shape."""
    fp8_data = getattr(local_tensor(weight), "fp8_data", weight)
    for layer in named_layers():
        if any(getattr(local_tensor(own), "fp8_data", None) is fp8_data for own in layer._parameters.values()):
            return f"The frozen FP8 weight of {describe_layer(layer)}"
    return f"A frozen FP8 weight of shape {tuple(fp8_data.shape)}"


def refuse_write(weight: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"{_describe(weight)} cannot be changed, as by merging an adapter into it: the error of quantizing it again "
        "can exceed the update. Call quantlib.revert(model) first, to get 16-bit weights; or serve the adapter "
        "unmerged."
    )


def _refuse_merge(layer: torch.nn.Module) -> None:
    for weight in layer.parameters(recurse=False):
        if isinstance(local_tensor(weight), FrozenTensor):
            refuse_write(weight)


def refuse_tensor_parallelism() -> NoReturn:
    raise UnsupportedError(
        "A frozen layer does not take tensor parallelism, which could cut its tiles. Shard it along its first axis "
        "with fully_shard and call the sharded module, or call quantlib.revert before parallelize_module."
    )


@dataclass
class Shard:
    """Where a rank's bytes start along the first axis of the whole weight, and that axis's `length`.

    A shard may cut a tile, so it keeps the whole weight's scales. All views of a shard share this object.
    """

    first: int
    length: int
    awaits_scales: bool = False  # A checkpoint's bytes have been copied in, and their scales not yet.


class FrozenTensor(Tensor):
    """A frozen weight. `fp8_data` has its shape and holds its E4M3 bytes as uint8, and `scale` is float32.

    For MXFP8, `scale` holds E8M0 bytes as uint8.

    The tensor's own shape, strides and offset are those of a view of the contiguous dequantized weight.
    """

    fp8_data: Tensor
    scale: Tensor
    shard: Shard | None
    # PyTorch shards and moves parameters with ordinary ops. These tell such a use of an op from any other.
    _is_chunk = False
    _chunk_shape: torch.Size | None = None
    _is_moved = False

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "FrozenTensor":
        """`nn.Parameter`'s constructor, with which Accelerate rebuilds a parameter that it has moved."""
        if requires_grad or not isinstance(data, FrozenTensor):
            refuse_write(data)
        return frozen_parameter(data.fp8_data, data.scale, data.dtype)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def wrap(
        fp8_data: Tensor, scale: Tensor, dtype: torch.dtype, shard: Shard | None = None, *geometry: Any
    ) -> "FrozenTensor":
        """Make one of these buffers. `geometry` is the shape, strides and offset of a view."""
        # A view takes its base's version, which a tensor that is made in inference mode could not.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            self = make_wrapper_subclass(
                FrozenTensor,
                *geometry or [fp8_data.shape],
                dtype=dtype,
                device=fp8_data.device,
                storage_size=fp8_data.numel() + scale.numel() * scale.itemsize,  # for code that adds up memory
            )
        forbid_data_pointer(self, _NO_MEMORY)
        self.fp8_data, self.scale, self.shard = fp8_data, scale, shard
        return self

    def _geometry(self) -> tuple[Any, ...]:
        return self.shape, self.stride(), self.storage_offset()

    def _rows(self) -> range:
        """The part of the first axis of `fp8_data` that this view reaches."""
        if self.numel() == 0:
            return range(0)
        start, row = self.storage_offset(), math.prod(self.fp8_data.shape[1:])
        last = start + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return range(start // row, last // row + 1)

    def _is_rows(self) -> bool:
        """Whether it is a slice along the first axis, and no other view."""
        return self.is_contiguous() and self.shape[1:] == self.fp8_data.shape[1:] and len(self._rows()) == len(self)

    @property
    def is_whole(self) -> bool:
        return self.shard is None and self.shape == self.fp8_data.shape and self.is_contiguous()

    @property
    def is_local(self) -> bool:
        """Whether it is a whole weight, or a rank's whole shard with or without its padding."""
        return self.is_whole or (self.shard is not None and not self.storage_offset() and self._is_rows())

    def dequantize(self) -> Tensor:
        if self.is_whole:
            return dequantize(self.fp8_data, self.scale, self.dtype)
        rows, (first, length) = self._rows(), self._place()
        scale = self.scale if self.fp8_data.ndim == 3 else scales_by_row(self.scale, length)
        # Padding lies past the last scale.
        indices = torch.arange(first + rows.start, first + rows.stop, device=self.device).clamp(max=length - 1)
        values = dequantize(self.fp8_data[rows.start : rows.stop], scale[indices], self.dtype)
        offset = self.storage_offset() - rows.start * math.prod(self.fp8_data.shape[1:]) if rows else 0
        return values.as_strided(self.shape, self.stride(), offset)

    def _place(self) -> tuple[int, int]:
        return (0, len(self.fp8_data)) if self.shard is None else (self.shard.first, self.shard.length)

    def map_buffers(self, move: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "FrozenTensor":
        """The same weight in another dtype, with `move` applied to its bytes and to its scales."""
        return self.wrap(move(self.fp8_data), move(self.scale), dtype, copy.copy(self.shard), *self._geometry())

    def assign(self, other: "FrozenTensor") -> None:
        """Become `other` in place, so that ties and references hold. Both are on the meta device, or neither."""
        set_data(self, other)
        self.fp8_data, self.scale, self.shard = other.fp8_data, other.scale, other.shard

    def _check_unchanged(self, values: Any, averaged: bool = False) -> None:
        """Refuse a write of other values than the weight's own, which may have been `averaged` with themselves."""
        if not isinstance(values, Tensor) or not values.is_floating_point() or values.itemsize < 2:
            refuse_write(self)
        if self.is_meta or self._has_bytes_of(values):
            return
        own, values = torch.atleast_1d(self, values.expand(self.shape))
        step = max(1, _COMPARED_AT_ONCE * len(own) // max(1, own.numel()))
        for start in range(0, len(own), step):
            old, new = own[start : start + step].clone(), values[start : start + step].to(self.device)
            if not (_is_own_average(old, new.to(old.dtype)) if averaged else torch.equal(old.to(new.dtype), new)):
                refuse_write(self)

    def _scale_kind(self) -> tuple[torch.Size, torch.dtype]:
        return self.scale.shape, self.scale.dtype

    def _has_bytes_of(self, other: Tensor) -> bool:
        return (
            isinstance(other, FrozenTensor)
            and (self._geometry(), self._place(), self.device) == (other._geometry(), other._place(), other.device)
            and torch.equal(self.fp8_data, other.fp8_data)
            and torch.equal(self.scale, other.scale)
        )

    def _copy(self, source: Tensor, *_: Any, **__: Any) -> "FrozenTensor":
        fits = self.is_local and source.shape == self.shape
        frozen = isinstance(source, FrozenTensor) and source._scale_kind() == self._scale_kind() and source._is_rows()
        if fits and frozen and isinstance(source, FrozenTensor) and (self.shard is not None or source.is_whole):
            rows = source._rows()
            self.fp8_data[: len(self)].copy_(source.fp8_data[rows.start : rows.stop])
            self.scale.copy_(source.scale)
            if self.shard is not None and rows:
                self.shard.first = source._place()[0] + rows.start
        elif fits and self.shard is not None and source.dtype == E4M3:
            # `set_model_state_dict` writes each rank's part of a state dict so, before it calls `load_state_dict`.
            self.fp8_data[: len(self)].copy_(source.view(torch.uint8))
            self.shard.awaits_scales = True
        else:
            self._check_unchanged(source, averaged=True)
        return self

    def _lerp(self, end: Tensor, *_: Any) -> "FrozenTensor":
        self._check_unchanged(end)
        return self

    def _view(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        base = torch.empty(self.fp8_data.shape, dtype=self.dtype, device="meta").as_strided(*self._geometry())

        def wrapped(view: Tensor) -> Tensor:
            if view.dtype != self.dtype:
                return _BroadcastBytes(self, view) if view.dtype == torch.uint8 else _refuse_view(self, view.dtype)
            geometry = view.shape, view.stride(), view.storage_offset()
            result = self.wrap(self.fp8_data, self.scale, self.dtype, self.shard, *geometry)
            result._is_chunk = func is _aten.split.Tensor
            return result

        views = func(base, *args, **kwargs)
        if func is _aten.split.Tensor:
            self._chunk_shape = views[0].shape
        return tree_map_only(Tensor, wrapped, views)

    def _new_shard(self, size: Any, **options: Any) -> "FrozenTensor | None":
        """A shard's buffer. FSDP2 cuts a weight into chunks, and copies one into `new_zeros`. So it pads a shard."""
        wanted, self._chunk_shape = self.shard is not None or tuple(size) == self._chunk_shape, None
        alike = options.get("dtype") in (None, self.dtype) and options.get("device") in (None, self.device)
        if not (wanted and alike and self.is_local and len(size) == self.ndim and tuple(size[1:]) == self.shape[1:]):
            return None
        return self.wrap(self.fp8_data.new_zeros(size), self.scale.clone(), self.dtype, Shard(*self._place()))

    def _empty_like(self, **_: Any) -> None:
        """Refuse a chunk: `distribute_tensor` is about to scatter it, in lists that bypass `__torch_dispatch__`."""
        if self._is_chunk:
            refuse_tensor_parallelism()

    def _to_copy(self, dtype: Any = None, device: Any = None, non_blocking: bool = False, **_: Any) -> Tensor | None:
        if dtype not in (None, self.dtype) or not self.is_local:
            return None
        device = self.device if device is None else device
        moved = self.map_buffers(lambda part: part.to(device, copy=True, non_blocking=non_blocking), self.dtype)
        moved._is_moved = True
        return moved

    def _detach(self) -> "FrozenTensor":
        detached = self.wrap(self.fp8_data, self.scale, self.dtype, self.shard, *self._geometry())
        detached._is_moved = self._is_moved and not isinstance(self, torch.nn.Parameter)
        return detached

    def _pinned(self, *_: Any) -> Tensor:
        return self.map_buffers(Tensor.pin_memory, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Such ops as `reshape` and `to` may or may not make a view, and arrive whole where autograd is bypassed.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(first := args[0], cls):
            if func is _aten.detach.default:
                return first._detach()
            if func.is_view:
                return first._view(func, *args[1:], **kwargs)
            if func in _METHODS and (result := _METHODS[func](*args, **kwargs)) is not None:
                return result
        if func.overloadpacket in FOREACH:
            return _for_each(FOREACH[func.overloadpacket], *args)
        if written := [tensor for tensor in _written(func, args, kwargs) if isinstance(tensor, cls)]:
            refuse_write(written[0])
        values, options = tree_map_only(cls, cls.dequantize, (args, kwargs))
        result = func(*values, **options)
        if func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
            _check_collective(args[0], values[0], result)
        return result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["fp8_data", "scale"], (self.dtype, self.shard, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, size: Any, stride: Any) -> "FrozenTensor":
        return FrozenTensor.wrap(inner["fp8_data"], inner["scale"], rest[0], rest[1], size, stride, rest[2])

    def fsdp_pre_all_gather(self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any) -> Any:
        """The bytes to gather, without scales. Under expert parallelism, what FSDP2 gathers is itself a shard."""
        rows, (first, length) = ceil_div(size[0], mesh.size()), self._place()
        fp8_data = self.fp8_data[:rows]
        if len(fp8_data) < rows:
            fp8_data = torch.cat([fp8_data, fp8_data.new_zeros(rows - len(fp8_data), *size[1:])])
        start = first - rows * mesh.get_local_rank() if len(self) else first
        return (fp8_data.contiguous(),), (size[0], self.scale, None if size[0] == length else Shard(start, length))

    def fsdp_post_all_gather(self, outputs: Any, metadata: Any, dtype: torch.dtype, *, out: Any = None) -> Any:
        """The gathered weight. FSDP2 frees and refills `outputs` in place, so the first result's bytes stay valid."""
        rows, scale, shard = metadata
        if out is None:
            return self.wrap(outputs[0][:rows], scale, dtype, shard), ()
        local_tensor(out).scale = scale
        return None

    def _set_data(self, values: Tensor) -> None:
        """The setter of `data`, for code that casts or moves parameters by hand."""
        if is_under_zero3(self):
            raise UnsupportedError(
                "DeepSpeed's ZeRO-3 cannot partition a frozen FP8 weight. Use ZeRO-2 or FSDP2; or keep the weights in "
                "16 bits, with quantlib.convert in place of freeze."
            )
        if not self.is_whole or values.shape != self.shape or values.is_meta != self.is_meta:
            refuse_write(self)
        if not (isinstance(values, FrozenTensor) and values.is_whole):
            self._check_unchanged(values)
            device = values.device
            values = self.map_buffers(lambda part: part.to(device), values.dtype)
        self.assign(values)

    data = property(Tensor.detach, _set_data)  # type: ignore[assignment]
    requires_grad = property(lambda self: False, lambda self, wanted: self.requires_grad_(wanted))  # type: ignore[assignment]

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenTensor":
        check_before_merges(_refuse_merge)  # PEFT may be imported after `freeze`, and calls this as it adds adapters.
        # FSDP2 moves a parameter with `nn.Parameter(weight.to(device))` under `no_grad`, whether or not it trains.
        if requires_grad and (torch.is_grad_enabled() or not self._is_moved or isinstance(self, torch.nn.Parameter)):
            raise UnsupportedError(
                f"{_describe(self)} cannot be changed, so it takes no gradient. To train it, call "
                "quantlib.revert(model) first, or add its layer to the `skip` of quantlib.freeze, as a layer in PEFT's "
                "`modules_to_save` needs."
            )
        return self

    def data_ptr(self) -> int:
        """A key by which Accelerate and PEFT tell parameters apart. It is negative, so that no kernel reads there."""
        return -self.fp8_data.data_ptr() - int(self.storage_offset())

    def share_memory_(self) -> "FrozenTensor":
        self.fp8_data.share_memory_()
        self.scale.share_memory_()
        return self

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_whole:
            return frozen_parameter, (self.fp8_data, self.scale, self.dtype)
        return self.dequantize().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if not self.is_local:
            return self.dequantize().clone()
        copied = self.map_buffers(Tensor.clone, self.dtype)
        return torch.nn.Parameter(copied, False) if isinstance(self, torch.nn.Parameter) else copied

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def _refuse_view(weight: FrozenTensor, dtype: torch.dtype) -> NoReturn:
    raise UnsupportedError(
        f"A frozen FP8 weight has no {weight.dtype} memory to view as {dtype}. Use weight.clone() for its values, or "
        "the layer's state_dict() for its bytes."
    )


class _BroadcastBytes(Tensor):
    """A frozen weight viewed as uint8, as DeepSpeed broadcasts every parameter at the start. No other op takes it."""

    weight: FrozenTensor

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, weight: FrozenTensor, view: Tensor) -> "_BroadcastBytes":
        self = make_wrapper_subclass(cls, view.shape, dtype=view.dtype, device=weight.device)
        forbid_data_pointer(self, _NO_MEMORY)
        self.weight = weight
        return self

    def __init__(self, weight: FrozenTensor, view: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight = next(part.weight for part in tree_leaves((args, kwargs)) if isinstance(part, cls))
        if func is _aten.detach.default:  # Autograd does this to a view that takes no gradient.
            return cls(weight, args[0])
        if (func.namespace, func.overloadpacket.__name__) != ("c10d", "broadcast_"):
            _refuse_view(weight, torch.uint8)
        return func([weight], *args[1:], **kwargs or {})


def frozen_parameter(fp8_data: Tensor, scale: Tensor, dtype: torch.dtype) -> FrozenTensor:
    """A frozen weight as a parameter. Pickles name this function, so it keeps its name and its arguments."""
    parameter: Any = torch.nn.Parameter(FrozenTensor.wrap(fp8_data, scale, dtype), False)
    return parameter


torch.serialization.add_safe_globals([frozen_parameter])

# Each may return None, to leave the op to the dequantized values.
_METHODS: dict[Any, Callable[..., Any]] = {
    _aten.copy_.default: FrozenTensor._copy,
    _aten.lerp_.Scalar: FrozenTensor._lerp,
    _aten.lerp_.Tensor: FrozenTensor._lerp,
    _aten.new_zeros.default: FrozenTensor._new_shard,
    _aten.empty_like.default: FrozenTensor._empty_like,
    TO_COPY: FrozenTensor._to_copy,
    PIN_MEMORY: FrozenTensor._pinned,
    _aten.is_pinned.default: lambda self, *_: self.fp8_data.is_pinned(),
}


def _is_own_average(old: Tensor, new: Tensor) -> bool:
    """Whether `new` may be `decay * old + (1 - decay) * old`, which rounds equal values to the same neighbour.

    In 16 bits an adapter's whole update can be as small, and that differs from place to place.
    """
    if not torch.equal(old.nextafter(new), new):
        return False
    if old.itemsize > 2:
        return True
    codes, results = old.view(torch.int16).long(), new.new_empty(2**16)
    results[codes] = new
    return torch.equal(results[codes], new)


def _for_each(op: Callable[..., Any], tensors: list[Tensor], *arguments: Any) -> None:
    """Apply `op` to each tensor, and to the frozen ones first, so that an error leaves the others as they were."""
    for index in sorted(range(len(tensors)), key=lambda index: not isinstance(tensors[index], FrozenTensor)):
        op(tensors[index], *(each[index] if isinstance(each, (list, tuple)) else each for each in arguments))


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((argument.name for argument in schema_arguments(func)), args, strict=False)) | kwargs
    writes = (
        argument.name for argument in schema_arguments(func) if argument.alias_info and argument.alias_info.is_write
    )
    return tree_leaves([given.get(name) for name in writes])


def _check_collective(outputs: Any, values: Any, result: Any) -> None:
    """Check a collective's first argument, which it writes though its schema does not say so, as in DDP's broadcast."""
    pairs = zip(tree_leaves(outputs), tree_leaves(values), strict=True)
    if frozen := [(output, received) for output, received in pairs if isinstance(output, FrozenTensor)]:
        if (work := torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)) is not None:
            work.wait()
        for output, received in frozen:
            output._check_unchanged(received)
