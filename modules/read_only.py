"""The `weight` of a frozen layer: a tensor without storage that dequantizes when it is read and refuses to be written.

Other libraries read a layer's weight for its dtype and shape, or to compute with it. Raw FP8 values would give them
wrong results, and a dequantized copy would swallow their writes.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from quantlib.errors import UnsupportedError


def refuse_write(*_: object) -> NoReturn:
    raise UnsupportedError(
        "A frozen FP8 weight cannot be changed, as by merging an adapter into it: the error of quantizing it again can "
        "exceed the update. Call quantlib.revert(model) first, to get 16-bit weights; or serve the adapter unmerged. "
        "PEFT may already have merged layers that are not frozen, so use an adapter that was saved before this call."
    )


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    writes = (
        argument.name for argument in func._schema.arguments if argument.alias_info and argument.alias_info.is_write
    )
    return tree_leaves([given.get(name) for name in writes])


class ReadOnly(Tensor):
    """It has the metadata of `like`, and the values that `read` gives."""

    _read: Callable[[], Tensor]
    _is_param = True  # For `isinstance(weight, nn.Parameter)`.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, read: Callable[[], Tensor]) -> "ReadOnly":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self._read = read
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in _written(func, args, kwargs)):
            refuse_write()
        if func is torch.ops.aten.detach.default:
            return cls(args[0], args[0].device, args[0]._read)
        values, options = tree_map_only(cls, lambda tensor: tensor._read(), (args, kwargs))
        result = func(*values, **options)
        if not func.is_view or not isinstance(args[0], cls):
            return result

        def guarded(view: Tensor) -> Tensor:
            return (
                cls(view, view.device, lambda: view) if view.untyped_storage() is values[0].untyped_storage() else view
            )

        return tree_map_only(Tensor, guarded, result)

    data = property(lambda self: self, refuse_write)  # type: ignore[assignment]
    requires_grad = property(lambda self: False, lambda self, wanted: self.requires_grad_(wanted))  # type: ignore[assignment]

    def requires_grad_(self, requires_grad: bool = True) -> "ReadOnly":
        return refuse_write() if requires_grad else self

    def data_ptr(self) -> int:
        raise UnsupportedError(
            "A frozen FP8 weight has no 16-bit memory. Use weight.clone(), or quantlib.revert(model)."
        )

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Frozen in FP8:\n{self._read()!r}"
