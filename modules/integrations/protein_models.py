"""Other libraries' triangle updates: recognizes them, checks what they compute, and gives them the fused forward.

A layer is recognized by the names of its parts, and needs no import. Variants with the same names scale, mask or order
things differently, so each layer's own forward must first agree with the reference on a small random case.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.patching.hooks import has_patched_forward
from quantlib.modules.patching.swap import derived_class, has_child
from quantlib.modules.triangle import eps_of, part_unsupported_reason, tensors_of, update_with_recipe
from quantlib.ops.triangle.programs import InPlace
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe


class TrianglePattern(NamedTuple):
    """The names of a layer's parts. Stacked, `inner` gives `p_in` and then `g_in`."""

    norm_in: str
    inner: tuple[str, ...]
    norm_out: str
    p_out: str
    g_out: str

    @property
    def names(self) -> tuple[str, ...]:
        return self.norm_in, *self.inner, self.norm_out, self.p_out, self.g_out


_OPENFOLD_OUTPUT = "layer_norm_out", "linear_z", "linear_g"
_PATTERNS = (
    TrianglePattern("norm_in", ("p_in", "g_in"), "norm_out", "p_out", "g_out"),  # Boltz
    # OpenFold and ESMFold
    TrianglePattern("layer_norm_in", ("linear_a_p", "linear_b_p", "linear_a_g", "linear_b_g"), *_OPENFOLD_OUTPUT),
    TrianglePattern("layer_norm_in", ("linear_ab_p", "linear_ab_g"), *_OPENFOLD_OUTPUT),
    TrianglePattern("norm_start", ("proj_bundle",), "norm_mix", "proj_emit", "proj_gate"),  # ESMFold2
)

_IN_PLACE = "inplace_safe", "_add_with_inplace"
# These choose among a library's own kernels and chunk sizes, and change no result.
_KERNEL_CHOICES = "use_kernels", "triangle_multiplicative", "use_cuequivariance_multiplicative_update"
_LOOP_CHOICES = "_inplace_chunk_size", "chunk_size", "use_triton_triangle_kernels"
_NEVER_IN_PLACE = "use_cueq_triangle_kernels"  # With this, OpenFold3 returns the update whatever the other flags say.
_KNOWN = *_IN_PLACE, *_KERNEL_CHOICES, *_LOOP_CHOICES, _NEVER_IN_PLACE


def pattern_of(layer: nn.Module) -> TrianglePattern | None:
    return next((pattern for pattern in _PATTERNS if all(has_child(layer, name) for name in pattern.names)), None)


def _eps(layer: nn.Module, pattern: TrianglePattern) -> float:
    return eps_of(getattr(layer, pattern.norm_in), getattr(layer, pattern.norm_out))


def _in_place(given: dict[str, Any], defaults: dict[str, Any], pattern: TrianglePattern, overwrites: bool) -> InPlace:
    """What the original's `inplace_safe` path does with these arguments."""
    # OpenFold's fused form projects all rows at once, whatever the chunk size.
    chunk = given.get("_inplace_chunk_size") if len(pattern.inner) == 4 else None
    chunk = chunk if isinstance(chunk, int) and chunk > 0 else 0
    if given.get("_add_with_inplace"):
        return InPlace("sum", chunk)
    # Only the loop over chunks overwrites the pairs. With other kernels, the caller may still need them.
    loops = chunk > 0 and all(given.get(name) == defaults.get(name) for name in _KERNEL_CHOICES)
    return InPlace("update" if overwrites and loops else "nothing", chunk)


def _fused_forward(original: Any, pattern: TrianglePattern, direction: str, overwrites: bool) -> Callable[..., Tensor]:
    signature, parts = inspect.signature(original.forward), pattern.names
    names = list(signature.parameters)[1:]
    defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        fits = len(args) <= len(names) == len(given) and all(name in names[len(args) :] for name in kwargs)
        if not fits or not isinstance(self, FusedTriangle):  # Accelerate may keep this function after `revert`.
            return original.forward(self, *args, **kwargs)  # Or Python raises its own error about the arguments.
        z, mask, eps = given[names[0]], given[names[1]], _eps(self, pattern)
        recipe, parameters = active_recipe(self.recipe, self), tensors_of(self, parts)
        safe = given.get("inplace_safe") and not given.get(_NEVER_IN_PLACE)
        in_place = _in_place(given, defaults, pattern, overwrites) if safe else None
        return update_with_recipe(recipe, z, mask, parameters, direction, eps, self.backend, False, in_place)

    return forward


@functools.cache
def _fused_class(original: Any, pattern: TrianglePattern, direction: str, overwrites: bool = False) -> Any:
    forward = _fused_forward(original, pattern, direction, overwrites)
    return derived_class(original, FusedTriangle, forward, _fused_class, pattern, direction, overwrites)


def _twin(module: nn.Module, draw: Callable[[torch.Size], Tensor]) -> nn.Module:
    """A module like this one, with no hooks and with parameters from `draw`."""
    twin = object.__new__(type(module))
    vars(twin).update({name: value for name, value in vars(module).items() if not name.endswith("forward")})
    nn.Module.__init__(twin)
    for name, parameter in module._parameters.items():
        twin.register_parameter(name, None if parameter is None else nn.Parameter(draw(parameter.shape)))
    twin._modules.update({name: child and _twin(child, draw) for name, child in module._modules.items()})
    return twin


def _variants(layer: nn.Module, pattern: TrianglePattern, device: torch.device, scale: float) -> set[tuple[str, bool]]:
    """The directions in which the layer equals the reference, with its inner projections multiplied by `scale`.

    Each comes with whether `inplace_safe` alone has the layer overwrite its input with the update.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Any) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * (shape[-1] ** -0.5 if len(shape) == 2 else 0.7)).to(device)

    twin: Any = _twin(layer, draw)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), torch.random.fork_rng(devices=[]):
        for name in pattern.inner:
            for parameter in getattr(twin, name).parameters():
                parameter *= scale
        weights, eps = tensors_of(twin, pattern.names), _eps(twin, pattern)
        z, mask = draw((1, 5, 5, len(getattr(twin, pattern.g_out).weight))), draw((1, 5, 5)).gt(-0.3).float()
        results, spare = [type(twin).forward(twin, z.clone(), mask)], z.clone()
        if set(_IN_PLACE) <= set(inspect.signature(type(twin).forward).parameters):
            results.append(type(twin).forward(twin, z.clone(), mask, **dict.fromkeys(_IN_PLACE, True)) - z)
            results.append(type(twin).forward(twin, spare, mask, inplace_safe=True))
        expected = {
            way: update_with_recipe(None, z, mask, weights, way, eps, "reference") for way in ("outgoing", "incoming")
        }
    limit = 0.02 * (expected["outgoing"] - expected["incoming"]).norm()
    ways = [way for way, y in expected.items() if all(r.shape == y.shape and (r - y).norm() <= limit for r in results)]
    return {(way, results[-1] is spare) for way in ways}


def _unsupported_reason(layer: nn.Module, pattern: TrianglePattern) -> str | None:
    if has_patched_forward(layer):
        return "its forward has been replaced"
    for index, argument in enumerate(inspect.signature(type(layer).forward).parameters.values()):
        known = index < 3 or argument.name in _KNOWN  # self, the pairs and the mask come first
        if not known or argument.kind is not argument.POSITIONAL_OR_KEYWORD:
            return f"its forward takes `{argument.name}`, whose meaning is unknown"
    for name in pattern.names:
        if reason := part_unsupported_reason(getattr(layer, name)):
            return f"its {name} {reason}"
    if taken := [name for name in ("recipe", "backend") if hasattr(layer, name)]:
        return f"it has a `{taken[0]}` of its own"
    if odd := [parameter.dtype for parameter in layer.parameters() if parameter.dtype not in HIGH_PRECISION_DTYPES]:
        return f"its weight is {odd[0]}"
    return None


def _devices() -> Iterator[torch.device]:
    """The devices to check on. Some norms, such as Protenix's, run on a GPU only."""
    yield torch.device("cpu")
    if torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())


def fused_class(layer: Any, pattern: TrianglePattern) -> type[nn.Module] | str:
    """The class that runs this layer fused, or the reason why there is none. Changes nothing."""
    if reason := _unsupported_reason(layer, pattern):
        return reason
    for device in _devices():
        try:
            with warnings.catch_warnings():  # They concern calls that the user did not make.
                warnings.simplefilter("ignore")
                # At the small scale `o` varies about as much as `eps`, so the output norm no longer hides a factor.
                variants = _variants(layer, pattern, device, 1.0) & _variants(layer, pattern, device, 0.08)
        except Exception as error:  # Whatever went wrong, this is not known to be the same layer.
            reason = f"its forward could not be checked ({type(error).__name__}: {error})"
        else:
            return _fused_class(layer.__class__, pattern, *min(variants)) if variants else "it computes something else"
    return str(reason)


def shape(layer: nn.Module, pattern: TrianglePattern) -> tuple[int, ...]:
    """(dim, hidden)."""
    return tuple(getattr(getattr(getattr(layer, pattern.p_out), "weight", None), "shape", ()))


class FusedTriangle(nn.Module):
    """Marks another library's triangle update whose class has been swapped for one that runs the fused kernels."""

    original_class: type[nn.Module]
    recipe: Recipe | None = None
    backend: str | None = None
