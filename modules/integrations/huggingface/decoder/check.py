"""Checks a kind of decoder layer, by running its own forward beside the references on a copy with small random weights.

It is checked again whenever one of the functions that it uses has been replaced.
"""

import inspect
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.dispatch import disable_dispatch_modes
from quantlib._compat.dynamo import class_of
from quantlib._compat.transformers import is_transformers_own
from quantlib.errors import UnsupportedError
from quantlib.modules.block import NormParts
from quantlib.modules.core.halves import Heads
from quantlib.modules.integrations.huggingface.decoder.halves import (
    DROPOUTS,
    BlockPattern,
    norm_parts,
    norms_of,
    projection_names,
    run_halves,
)
from quantlib.modules.patching.swap import original_class_of
from quantlib.ops.rms_norm import reference as norm_reference
from quantlib.ops.rotary import reference as rotary_reference

_PROBE_WIDTH = 8
_ROTATIONS = "apply_rotary_pos_emb", "rotate_half"


def _plain_projection(x: Tensor, norm: NormParts, layers: Any, heads: Heads, of_heads: Any) -> list[Tensor]:
    """`fused_projection` by the references, in high precision."""
    eps, offset, _ = norm.settings  # type: ignore[misc]
    normed = norm_reference.normalized(x, norm_reference.inverse_rms(x, eps), norm.weight, offset).flatten(0, 1)
    outputs = [layer(normed) for layer in layers]
    parts = heads._replace(queries=outputs[0].shape[1] // heads.width - 2 * heads.keys).split(outputs)
    tables = [table.flatten(0, 1) for table in of_heads[:2]]
    rotated = rotary_reference.forward(parts, tables[0], tables[1], of_heads[2:], *heads.settings)
    return [x, *[part.view(*x.shape[:2], -1, heads.width) for part in rotated]]


class _ProbeConfig(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _with_random(module: nn.Module, scale: float, **shapes: tuple[int, ...]) -> nn.Module:
    """It does not call `register_parameter`, which Accelerate's `init_empty_weights` sends to the meta device."""
    for name, shape in shapes.items():
        module._parameters[name] = nn.Parameter(scale * torch.randn(shape, dtype=torch.float32))
    return module


def _random_linear(width: int, height: int) -> nn.Module:
    """It does not call the constructor, which `deepspeed.zero.Init` wraps to partition this and later layers."""
    nn.Module.__init__(layer := object.__new__(nn.Linear))
    layer.in_features, layer.out_features = width, height
    return _with_random(layer, width**-0.5, weight=(height, width), bias=(height,))


def _probe_copy(layer: Any, implementation: str) -> Any:
    """A copy with small random layers, in which each option has a value of its own."""

    def copy_of(name: str, part: Any) -> Any:
        if name.endswith("_proj"):
            sizes = (part.in_features, _PROBE_WIDTH) if name == "o_proj" else (_PROBE_WIDTH, part.out_features)
            return _random_linear(*sizes)
        if name == "mlp":
            return _random_linear(_PROBE_WIDTH, _PROBE_WIDTH)
        if name in DROPOUTS:
            return nn.Identity()
        copy = object.__new__(original_class_of(part))
        nn.Module.__init__(copy)
        vars(copy).update({key: value for key, value in vars(part).items() if key not in (*vars(copy), "forward")})
        if name.endswith("norm"):
            width = _PROBE_WIDTH if name.endswith("layernorm") else attention.head_dim
            _with_random(copy, 1.0, weight=(width,))
            vars(copy).update({key: 0.3 for key in ("eps", "variance_epsilon") if key in vars(copy)})
        copy._modules.update({key: copy_of(key, child) for key, child in part.named_children()})
        return copy

    attention = layer.self_attn
    probe, options = copy_of("", layer), {"attention_dropout": 0.25, "sliding_window": 5, "attn_logit_softcapping": 7.0}
    vars(probe.self_attn).update({key: value for key, value in options.items() if key in vars(attention)})
    probe.self_attn.config = _ProbeConfig(real=attention.config, sliding_window=11, _attn_implementation=implementation)
    return probe


def _norm_offset(norms: Sequence[Any]) -> float:
    for offset in (0.0, 1.0):
        for norm in filter(None, norms):
            (eps, *_), weight = norm_parts(norm, offset)  # type: ignore[misc]
            x = torch.randn(3, len(weight), dtype=torch.float32) + 1
            if not _close(norm(x), norm_reference.normalized(x, norm_reference.inverse_rms(x, eps), weight, offset)):
                break
        else:
            return offset
    raise UnsupportedError("its norms are not RMSNorms")


def _close(first: Any, second: Any) -> bool:
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_close, first, second))
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-4)
    return bool(first == second)


def _compare(probe: Any, pattern: BlockPattern, implementation: str, rotated: int) -> BlockPattern:
    """The pattern, with the options and the cache's arguments that the probe's own forward uses."""

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        seen.append([q, k, v, module, mask, options])
        return (q * k.mean(1, True) + v.mean(1, True)).transpose(1, 2), None

    def update(k: Tensor, v: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        seen.append([k, v, args, {name: dict(value) for name, value in options.items()}])
        return 2 * k, 3 * v

    x, *tables = (torch.randn(2, 3, width, dtype=torch.float32) for width in (_PROBE_WIDTH, rotated, rotated))
    passed = {"position_ids": "positions", "other_argument": "other"}
    given = {"attention_mask": "mask", "position_embeddings": tables, pattern.cache: SimpleNamespace(update=update)}
    seen: list[Any] = []
    pattern.home.ALL_ATTENTION_FUNCTIONS[implementation] = attend
    try:
        expected, own, seen = probe.forward(x, **given, **passed), seen, []
        options = tuple(name for name in own[-1][-1] if name not in pattern.defaults | passed)
        pattern = pattern._replace(options=options, cache_takes_kwargs=bool(own[0][-1]))
        actual = run_halves(probe, pattern, norms_of(probe), {"hidden_states": x} | given | passed, _plain_projection)
    finally:
        del pattern.home.ALL_ATTENTION_FUNCTIONS[implementation]
    if not _close([expected, own], [actual, seen]):
        raise UnsupportedError("its own forward gives other results than the fused halves' references")
    return pattern


def _code_of(kind: Any) -> tuple[Any, ...]:
    return (kind.forward, kind._norm) if hasattr(kind, "_norm") else (kind.forward,)


def _check(layer: Any, home: Any) -> BlockPattern:
    for kind in (
        original_class_of(layer),
        original_class_of(layer.self_attn),
        *map(type, filter(None, norms_of(layer))),
    ):
        if kind.__module__ != home.__name__ or not all(map(is_transformers_own, _code_of(kind))):
            raise UnsupportedError(f"its {kind.__name__} does not have transformers' own code")
    for name in _ROTATIONS:
        if not is_transformers_own(getattr(home, name)):
            raise UnsupportedError(f"its {name} does not have transformers' own code")
    parameters = dict(inspect.signature(original_class_of(layer).forward).parameters)
    arguments = tuple(name for name, found in parameters.items() if found.kind is found.POSITIONAL_OR_KEYWORD)[1:]
    cache = "cache" if "cache" in arguments else "past_key_values"
    consumed = "hidden_states", "attention_mask", "position_embeddings", cache
    defaults = {name: parameters[name].default for name in arguments if name not in consumed}
    probe = _probe_copy(layer, implementation := f"quantlib check {id(layer)}")
    pattern = BlockPattern(home, _norm_offset(norms_of(probe)), arguments, defaults, cache)
    width = layer.self_attn.head_dim
    part = width // 4 * 2 if len(projection_names(layer.self_attn)) == 1 else width  # Phi-3 may rotate a part.
    _compare(probe.train(), pattern, implementation, width)
    return _compare(probe.eval(), pattern, implementation, part)


_patterns: dict[tuple[Any, ...], BlockPattern | str] = {}


def pattern_of(layer: Any, norms: Sequence[Any] = ()) -> BlockPattern | str:
    """What the check finds, or the reason why the layer is not known to be such a block."""
    attention, kind = layer._modules["self_attn"], original_class_of(layer)
    home = sys.modules[kind.__module__]
    kinds = [class_of(norm) for norm in norms or norms_of(layer) if norm is not None]
    code = *map(_code_of, kinds), *[getattr(home, name, None) for name in _ROTATIONS]
    key = kind.forward, original_class_of(attention).forward, *kinds, *code, *attention._modules
    if torch.compiler.is_compiling():  # It cannot trace the check, which conversion or any eager call has run.
        return _patterns.get(key, "it has not been checked")
    if (found := _patterns.get(key)) is None:
        try:
            with (
                disable_dispatch_modes(),
                torch.random.fork_rng([]),
                torch.device("cpu"),
                torch.autocast("cpu", enabled=False),
                torch.no_grad(),
            ):
                torch.default_generator.manual_seed(0)
                found = _check(layer, home)
        except UnsupportedError as error:
            found = str(error)
        except Exception as error:  # The cause may lie in this one layer or this moment, so it is not remembered.
            return f"its forward could not be checked ({type(error).__name__}: {error})"
        _patterns[key] = found
    return found
