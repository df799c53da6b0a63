"""What every frozen layer has: FP8 parameters that survive casts, and a state dict of their values and scales."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from quantlib._compat.distributed import is_dtensor, local_tensor
from quantlib._compat.dynamo import shared_attribute
from quantlib.errors import UnsupportedError
from quantlib.formats import E4M3, HIGH_PRECISION_DTYPES, MX, TILE
from quantlib.modules.core.naming import describe_layer
from quantlib.modules.frozen.tensor import FrozenTensor, frozen_parameter, refuse_tensor_parallelism, refuse_write
from quantlib.quantize.stored import is_mx, tile_grid
from quantlib.recipes.context import DEFAULT_RECIPE, active_recipe
from quantlib.recipes.recipe import Recipe

SCALE = "_scale_inv"
_HIGH_PRECISION = Recipe(forward=None, dgrad=None, wgrad=None)
_FROZEN_BLOCKS = TILE, MX
# Called whenever a layer is frozen or a frozen one is unpickled. `quantlib.checkpoint`, which lies above, adds to it.
freeze_callbacks: list[Callable[[], None]] = []


def check_frozen_recipe(subject: str, recipe: Recipe) -> None:
    """Refuse a recipe that suits no frozen weight. `check_frozen_kind` is for a given one, once a call is planned."""
    for pair in (recipe.forward, recipe.dgrad):
        if pair is not None and (pair[1].block not in _FROZEN_BLOCKS or pair[1].dtype != E4M3):
            raise UnsupportedError(
                f"{subject}: a frozen weight is E4M3 in 128x128 blocks or in MXFP8, but {type(recipe).__name__} "
                "has other scales or another format for it, and quantizing it again would add error. Use BlockScaling "
                "for frozen layers, or MXScaling for those in MXFP8; or leave the layer unfrozen, with `skip` or "
                "quantlib.revert."
            )


@functools.cache
def intern_recipe(recipe: Recipe | None) -> Recipe | None:
    """One object for equal recipes, since compiled decoding guards a frozen layer's by its identity."""
    return recipe


def frozen_recipe(layer: Any, subject: str) -> Recipe:
    """The recipe of a frozen layer's call."""
    recipe = active_recipe(shared_attribute(layer, "recipe") or DEFAULT_RECIPE, layer) or _HIGH_PRECISION
    check_frozen_recipe(subject, recipe)
    return recipe


def scale_property(name: str) -> Any:
    """A frozen class's attribute for the scales of the weight `name`."""
    return property(lambda self: local_tensor(getattr(self, name)).scale.detach())


def copy_scales(scale: Tensor, device: torch.device) -> Tensor:
    return scale.detach().to(device, scale.dtype if is_mx(scale) else torch.float32, copy=True)


def _refuse(offered: Any, own: Any) -> NoReturn:
    """Raise for a value that is offered in place of a frozen weight, and is none."""
    if is_dtensor(offered):
        refuse_tensor_parallelism()
    refuse_write(own)


def _sharding() -> Any:
    from quantlib.modules.frozen import sharded  # PyTorch may lack torch.distributed.

    return sharded


class FrozenWeights(nn.Module):
    """A layer whose `frozen_names` are `FrozenTensor`s. Its state dict has `NAME` in E4M3, and `NAME_scale_inv`."""

    frozen_names: tuple[str, ...] = ("weight",)
    transposed = False  # whether the weights are (..., in, out)
    recipe: Recipe | None
    _subject: str  # for errors
    _parameter_adapter_fix: str
    trained_names: tuple[str, ...]  # the weights that train again after `revert`

    def current_recipe(self) -> Recipe:
        return frozen_recipe(self, self._subject)

    def holds_mxfp8(self) -> bool:
        return is_mx(getattr(self, self.frozen_names[0] + SCALE))

    def fp8_buffers(self, name: str) -> tuple[Tensor, Tensor]:
        """The weight's bytes and scales, as (..., out, in)."""
        weight = getattr(self, name)
        if not isinstance(weight, FrozenTensor) or weight.shape != weight.fp8_data.shape or not weight.is_contiguous():
            if is_dtensor(weight) and weight.ndim == 3:
                return _sharding().own_experts(weight, self.transposed)
            _refuse(weight, weight)
        return (weight.fp8_data.mT, weight.scale.mT) if self.transposed else (weight.fp8_data, weight.scale)

    def fp8_parts(self, name: str) -> tuple[Tensor, Tensor]:
        """Views of the E4M3 values and of the scales. Every rank has all the scales of a sharded weight."""
        weight = getattr(self, name)
        values = _sharding().fp8_values(weight) if is_dtensor(weight) else weight.fp8_data.view(E4M3)
        return values, getattr(self, name + SCALE)

    @classmethod
    def make_weight(cls, data: Tensor, scale: Tensor, dtype: torch.dtype) -> FrozenTensor:
        """A parameter of these E4M3 values and scales, each laid out in memory as the forward GEMM reads it."""
        with torch.inference_mode(False), torch.no_grad():
            parts = data.detach().view(torch.uint8), copy_scales(scale, data.device)
            fp8_data, scale = (part.mT.contiguous().mT if cls.transposed else part.contiguous() for part in parts)
            return frozen_parameter(fp8_data.clone() if fp8_data.is_inference() else fp8_data, scale, dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self.frozen_names:
            local, own = local_tensor(param), self._parameters[name]
            if not (isinstance(local, FrozenTensor) and local.is_local and param.shape == own.shape):  # type: ignore[union-attr]
                _refuse(param, own)
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.frozen_names:
            self.register_parameter(name, value)
        elif name.removesuffix(SCALE) in self.frozen_names:
            refuse_write(getattr(self, name.removesuffix(SCALE)))
        elif name == "recipe":
            vars(self)[name] = intern_recipe(value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """Refuse to delete a weight, as FSDP1 does first, and a parametrization such as PEFT's `target_parameters`."""
        if name in self.frozen_names:
            raise UnsupportedError(
                f"{describe_layer(self)}: its {name} is frozen in FP8, and cannot be replaced. In place of FSDP1, use "
                "fully_shard. It takes no parametrization, such as an adapter in PEFT's target_parameters: quantizing "
                f"the sum would round the update away. {self._parameter_adapter_fix}"
            )
        super().__delattr__(name)

    def _replicate_for_data_parallel(self) -> Any:
        raise UnsupportedError(
            "DataParallel cannot copy a frozen FP8 weight. Use DistributedDataParallel, as Trainer does under "
            "torchrun, or name one GPU in CUDA_VISIBLE_DEVICES."
        )

    def named_buffers(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        """The buffers. A layer's own list has the scales, since `set_model_state_dict` passes on only keys in it.

        A model's list does not, or DDP would broadcast them on every forward.
        """
        scales = [name + SCALE for name in self.frozen_names]
        if not recurse:
            yield from ((f"{prefix}.{key}" if prefix else key, getattr(self, key)) for key in scales)
        listed = super().named_buffers(prefix, recurse, remove_duplicate)
        yield from ((key, buffer) for key, buffer in listed if key.rpartition(".")[2] not in scales)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weights = {name: self._apply_to_weight(self._parameters[name], fn) for name in self.frozen_names}
        self._parameters.update(dict.fromkeys(weights))  # `nn.Module`'s method would cast their dequantized values.
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)

    @staticmethod
    def _apply_to_weight(weight: Any, fn: Callable[[Tensor], Tensor]) -> Any:
        def move(part: Tensor) -> Tensor:  # As integers, which only `Module.type` casts.
            bits = part.view(torch.int32) if part.is_floating_point() else part
            result = fn(bits)
            if result is bits:
                return part
            return result.view(part.dtype) if result.dtype == bits.dtype else part.to(result.device)

        local = local_tensor(weight)
        new = local.map_buffers(move, fn(local.fp8_data.new_empty(0, dtype=local.dtype)).dtype)
        if new.fp8_data is local.fp8_data and new.dtype == local.dtype:
            return weight
        if is_dtensor(weight):
            return nn.Parameter(_sharding().with_local(weight, new), False)
        if new.is_meta != weight.is_meta:
            return nn.Parameter(new, False)
        weight.assign(new)
        return weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save views of the values and scales, since a distributed checkpoint loads into them."""
        entries = {
            prefix + name + suffix: part
            for name in self.frozen_names
            for suffix, part in zip(("", SCALE), self.fp8_parts(name), strict=True)
        }
        destination.update(entries)  # For their order.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(entries)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        *_, missing, _, errors = rest
        state_dict, absent, start = dict(state_dict), [], len(missing)
        for name in self.frozen_names:
            keys = [prefix + name, prefix + name + SCALE]
            data, scale = (state_dict.pop(key, None) for key in keys)
            loaded = self._weight_from_entries(name, data, scale.full_tensor() if is_dtensor(scale) else scale)
            if isinstance(loaded, str):
                errors.append(f"{prefix[:-1] or 'The layer'} {loaded}.")
            elif loaded is None:
                absent += keys if scale is None else keys[:1]
            else:
                state_dict[keys[0]] = loaded
                self._match_scale_shape(getattr(self, name), loaded)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        own = {prefix + name + suffix for name in self.frozen_names for suffix in ("", SCALE)}
        missing[start:] = absent + [key for key in missing[start:] if key not in own]

    @staticmethod
    def _match_scale_shape(weight: Any, loaded: Any) -> None:
        """Give the weight scales of the loaded shape: those of rows and of tiles cannot be copied into each other."""
        if (
            isinstance(weight, FrozenTensor)
            and weight.shape == loaded.shape
            and weight.scale.shape != local_tensor(loaded).scale.shape
        ):
            weight.scale = weight.scale.new_empty(local_tensor(loaded).scale.shape)

    def _weight_from_entries(self, name: str, data: Any, scale: Any) -> Tensor | str | None:
        """The weight that a state dict's entries make, None if it has none, or why they do not fit."""
        weight, (own_data, own_scale) = getattr(self, name), self.fp8_parts(name)
        if data is weight and (shard := local_tensor(weight).shard) is not None and shard.awaits_scales:
            shard.awaits_scales, data = False, own_data
            scale = None if scale is None or scale.is_set_to(own_scale) else scale
        given = getattr(local_tensor(data), "scale", scale)
        if isinstance(given, Tensor) and is_mx(given) != is_mx(own_scale):
            return (
                f"is frozen {'in' if is_mx(own_scale) else 'outside'} MXFP8, whose scales are uint8, but those of the "
                f"state dict's {name} are {given.dtype}. Freeze the model as that one was, and do not cast the scales"
            )
        if data is None or isinstance(local_tensor(data), FrozenTensor):
            # Scales are no parameters, so a state dict that leaves frozen parameters out still has them.
            expected = own_scale if data is None else local_tensor(data).scale
            if scale is None or expected.is_meta or torch.equal(scale.to(expected), expected):
                return data
            return f"is frozen, and `{name}{SCALE}` holds the scales of another {name}. Load both, or neither"
        kind, dtypes = ("uint8", (torch.uint8,)) if is_mx(own_scale) else ("floating-point", HIGH_PRECISION_DTYPES)
        if getattr(data, "dtype", None) != E4M3 or getattr(scale, "dtype", None) not in dtypes:
            return (
                f"is frozen, and needs a float8_e4m3fn `{name}` and a {kind} `{name}{SCALE}`. To load other "
                "weights, call quantlib.revert(model) first"
            )
        shapes, found = (tuple(tuple(part.shape) for part in parts) for parts in ((own_data, own_scale), (data, scale)))
        allowed = [tile_grid(weight.shape)] + [(*weight.shape[:-1], 1)] * (not self.transposed)
        if found[0] != shapes[0] or found[1] not in ([shapes[1]] if is_dtensor(weight) or is_mx(scale) else allowed):
            return f"needs a {name} and scales of shapes {shapes}, not {found}"
        if getattr(data, "placements", None) != getattr(weight, "placements", None):
            return (
                f"has a {name} that is not sharded as the state dict's is. Load it with set_model_state_dict, and for "
                "a whole state dict pass full_state_dict=True"
            )
        if is_dtensor(weight):
            return _sharding().from_fp8_values(weight, data, copy_scales(scale, scale.device))
        return self.make_weight(data, scale, weight.dtype)

    def __getstate__(self) -> dict[str, Any]:
        """The state without `originals`, which is for this layer alone and not for its copies."""
        return {key: value for key, value in super().__getstate__().items() if key != "originals"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"recipe": intern_recipe(state.get("recipe"))})
        if "weight_dtype" in state:
            self._migrate()
        for callback in freeze_callbacks:
            callback()

    def _migrate(self) -> None:
        """Convert an older pickle's two integer parameters for each weight, (..., out, in). Tied layers share them."""
        old, dtype = dict(self._parameters), vars(self).pop("weight_dtype")
        self._parameters.clear()
        for key, parameter in old.items():
            if (name := key.removesuffix("_bytes")) in self.frozen_names:
                parts: Any = parameter, old[f"{name}_scale_bits"].view(torch.float32)  # type: ignore[union-attr]
                weight = self.make_weight(*(part.mT if self.transposed else part for part in parts), dtype)  # type: ignore[call-arg]
                self._parameters[name] = vars(parameter).setdefault("migrated", weight)
            elif key.removesuffix("_scale_bits") not in self.frozen_names:
                self._parameters[key] = parameter
        self.list_scales()

    def list_scales(self) -> None:
        """Give each scale an entry among the buffers, as Accelerate needs for all that `named_buffers` lists."""
        self._buffers.update(dict.fromkeys(name + SCALE for name in self.frozen_names))
