"""The weight that a layer sees after FSDP2 has gathered it in FP8."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.dispatch import NO_TORCH_FUNCTION, TO_COPY, make_wrapper_subclass
from quantlib._compat.distributed import is_dtensor, is_fsdp1_flattened, local_tensor
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCK, MX, round_up
from quantlib.quantize.grouped.op import gather_even_groups
from quantlib.quantize.quantizer import Quantizer
from quantlib.quantize.repack import repack
from quantlib.quantize.stored import dequantize
from quantlib.tensor import QuantizedTensor

_aten = torch.ops.aten
_TRANSPOSES = _aten.t.default, _aten.transpose.int
_ALIASES = _aten.detach.default, _aten.alias.default
_RESHAPES = _aten.view.default, _aten.as_strided.default


class GatheredWeight(Tensor):
    """A weight that has its shape and dtype, but holds E4M3 `fp8_data` as bytes with the `scale` of each tile.

    It is a matrix or a grouped weight. Only a GEMM can read it, and its gradient is a plain tensor.
    """

    fp8_data: Tensor
    scale: Tensor
    format_name: str

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, fp8_data: Tensor, scale: Tensor, format_name: str, dtype: torch.dtype) -> "GatheredWeight":
        return make_wrapper_subclass(cls, fp8_data.shape, fp8_data.stride(), dtype=dtype, device=fp8_data.device)

    def __init__(self, fp8_data: Tensor, scale: Tensor, format_name: str, dtype: torch.dtype) -> None:
        self.fp8_data, self.scale, self.format_name = fp8_data, scale, format_name

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["fp8_data", "scale"], (self.format_name, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, size: Any, stride: Any) -> "GatheredWeight":
        return GatheredWeight(inner["fp8_data"], inner["scale"], *rest)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if isinstance(weight, GatheredWeight):
            # Inference mode leaves such ops as `mT` and `view_as` whole.
            if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            parts, rest = (weight.fp8_data, weight.scale), (weight.format_name, weight.dtype)
            if func in _TRANSPOSES and all(axis % weight.ndim >= weight.ndim - 2 for axis in args[1:]):
                return weight._view(func(parts[0], *args[1:]), func(parts[1], *args[1:]))
            if func in _ALIASES or (func in _RESHAPES and tuple(args[1]) == tuple(weight.shape)):
                return weight._view(func(parts[0], *args[1:]), parts[1].detach())
            # Hooks that offload saved tensors move or copy them.
            if func is _aten.clone.default or (func is TO_COPY and kwargs.get("dtype") in (None, weight.dtype)):
                device = kwargs.get("device") or weight.device
                return GatheredWeight(parts[0].to(device, copy=True), parts[1].to(device, copy=True), *rest)
        elif func is _aten.copy_.default and weight.is_pinned():
            return weight.copy_(args[1].to_high_precision(), *args[2:])
        raise UnsupportedError(
            f"This weight was gathered in FP8 (fp8_all_gather=True), so only its layer's FP8 GEMMs can read it, and "
            f"{func} cannot. Run the model inside fp8_recipe(), or bind a recipe in convert. For a model that also "
            "runs in high precision, or that reads the weight itself, leave fp8_all_gather off."
        )

    def _view(self, fp8_data: Tensor, scale: Tensor) -> "GatheredWeight":
        """A view. It takes its base's version, which a tensor that is made in inference mode could not."""
        with torch.inference_mode(self.is_inference()) if torch.is_inference_mode_enabled() else nullcontext():
            return GatheredWeight(fp8_data, scale, self.format_name, self.dtype)

    def to_high_precision(self) -> Tensor:
        return dequantize(self.fp8_data, self.scale, self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype}, gathered as {self.format_name})"


def check_specs(weight: GatheredWeight, *specs: Quantizer | torch.dtype | None) -> None:
    for spec in specs:
        if spec is not None and not (isinstance(spec, Quantizer) and spec._scheme == weight.format_name):
            wanted = spec._scheme if isinstance(spec, Quantizer) else "high precision"
            wanted = "MXFP8" if isinstance(spec, Quantizer) and spec.block == MX else wanted
            raise UnsupportedError(
                f"This weight was gathered as {weight.format_name} (fp8_all_gather=True), but the active recipe wants "
                f"it in {wanted}. Give the recipe to convert, which then gathers each weight to suit it."
            )


def tiles_of(fp8_data: Tensor, scale: Tensor, depends_on: Tensor | None = None) -> QuantizedTensor:
    """A gathered matrix, or a transposed view of one, as an operand. `depends_on` is as for `repack`."""
    if fp8_data.stride(1) == 1:
        return repack(fp8_data, scale)
    return repack(fp8_data.t(), scale.t(), True, depends_on)


_CALLBACKS = "fsdp_pre_all_gather", "fsdp_post_all_gather"


def _quantize_shard(shard: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    """The unpadded bytes and scales of a matrix, or of each matrix of a grouped weight."""
    height, tiles = shard.shape[-2], None
    if height % BLOCK:
        tiles = gather_even_groups(shard.flatten(0, 1), height, quantizer, None).rowwise
    tiles = quantizer.quantize(shard.flatten(0, -2)) if tiles is None else tiles
    fp8_data = tiles.data.view(torch.uint8).unflatten(0, (*shard.shape[:-2], round_up(height, BLOCK)))[..., :height, :]
    return fp8_data.contiguous(), tiles.scale.unflatten(0, (*shard.shape[:-2], -1)).contiguous()


class _Extension:
    def __init__(self, shard: Tensor, quantizer: Quantizer) -> None:
        self._shard, self._quantizer = shard, quantizer

    def before(self, mesh: Any, size: torch.Size, stride: Any, module: nn.Module, policy: Any) -> tuple[Any, Any]:
        """The tensors to gather, and their shapes. The cast keeps the bytes those of a gather without FP8."""
        shard = self._shard.detach().to(policy.param_dtype or self._shard.dtype)
        if shard.shape[1:] != size[1:]:
            _warn("FSDP2 shards it along another axis than the first")
            return (shard,), None
        fp8_data, scale = _quantize_shard(shard, self._quantizer)
        shapes = fp8_data.shape, scale.shape
        if mesh.size() > 1:
            return (fp8_data, scale), shapes
        filler = fp8_data.new_zeros(-fp8_data.numel() % scale.itemsize)  # On one rank FSDP2 copies only one tensor.
        return (torch.cat([fp8_data.flatten(), filler, scale.flatten().view(torch.uint8)]),), shapes

    def after(self, outputs: tuple[Tensor, ...], shapes: Any, dtype: torch.dtype, *, out: Tensor | None = None) -> Any:
        """The gathered weight. FSDP2 frees and refills `outputs` in place, so the first result stays valid."""
        if out is not None:
            return None
        if shapes is None:
            return outputs[0], ()
        if len(outputs) == 1:
            fp8_data, scale = outputs[0][: shapes[0].numel()], outputs[0][-4 * shapes[1].numel() :]
            outputs = fp8_data.view(shapes[0]), scale.view(torch.float32).view(shapes[1])
        return GatheredWeight(outputs[0], outputs[1], self._quantizer._scheme, dtype), ()


def _warn(reason: str) -> None:
    warnings.warn(f"fp8_all_gather: a weight is gathered in 16 bits or more, since {reason}.", stacklevel=2)


def row_shards(weight: Any) -> int:
    """Into how many parts a DTensor's first axis is cut."""
    axes = (axis for axis, placement in enumerate(weight.placements) if getattr(placement, "dim", None) == 0)
    return math.prod(weight.device_mesh.size(axis) for axis in axes)


def whole_tiles(weight: Tensor) -> int:
    """What the ranks must divide: a grouped weight's matrices, or a matrix's rows of tiles, if they are whole."""
    return len(weight) if weight.ndim == 3 else 0 if len(weight) % BLOCK else len(weight) // BLOCK


def is_offloaded(weight: Any) -> bool:
    """Whether the shard is off the mesh's device. FSDP2 would then look for the callbacks on its copy."""
    return not weight.is_meta and local_tensor(weight).device.type != weight.device_mesh.device_type


class FSDPGatherMixin(nn.Module):
    """A layer that prepares each shard that it is given of the weights in `fp8_gathers`."""

    fp8_gathers: Mapping[str, Quantizer] = {}

    def prepare_shard(self, name: str) -> None:
        weight: Any = self._parameters.get(name)
        if not is_dtensor(weight):
            return
        shard, quantizer = local_tensor(weight), self.fp8_gathers.get(name)
        for callback in _CALLBACKS:
            vars(shard).pop(callback, None)
        if quantizer is None or whole_tiles(weight) == 0 or whole_tiles(weight) % row_shards(weight):
            return
        if is_offloaded(weight):
            _warn("its shards are offloaded to the CPU")
        else:
            extension = _Extension(shard, quantizer)
            vars(shard).update(zip(_CALLBACKS, (extension.before, extension.after), strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        gathered = name in self.fp8_gathers  # Setting `__class__` may take this attribute away.
        super().__setattr__(name, value)
        if gathered and is_fsdp1_flattened(value):
            vars(self)["fp8_gathers"] = {}
            _warn("FSDP1 holds it, and only FSDP2's fully_shard gathers in FP8")
        elif gathered:
            self.prepare_shard(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        for name in self.fp8_gathers:
            self.prepare_shard(name)
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*arguments)
        for name in self.fp8_gathers:
            self.prepare_shard(name)
