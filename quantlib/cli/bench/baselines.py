"""Other libraries' layers and losses, for those that are installed."""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


def _lazy(name: str) -> Callable[..., Any]:
    """The function called `name`, as "module:function". It is imported by its first call, which `may_fail` covers."""
    resolve = cache(partial(pkgutil.resolve_name, name))
    return lambda *arguments, **keywords: resolve()(*arguments, **keywords)


def _torchao_compiled(recipe: str, layer: nn.Linear) -> Any:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    # It leaves its quantization to the compiler to fuse.
    return torch.compile(convert_to_float8_training(layer, config=config), dynamic=False)


def _liger_layers(model: Any) -> Any:
    """Give the model Liger's norms, SwiGLU and experts. The result is a block, inside which it has its rotation too."""
    from liger_kernel.transformers.functional import liger_rms_norm, liger_rope, liger_swiglu
    from liger_kernel.transformers.swiglu import LigerExperts

    def mlp(module: Any, x: Tensor) -> Tensor:
        return module.down_proj(liger_swiglu(module.gate_proj(x), module.up_proj(x)))

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(liger_rms_norm, W=module.weight, eps=module.variance_epsilon)
        elif type(module).__name__.endswith("MLP"):
            module.forward = partial(mlp, module)
        elif type(module).__name__.endswith("Experts"):
            module.forward = partial(LigerExperts.forward, module)
    return mock.patch.object(sys.modules[type(model).__module__], "apply_rotary_pos_emb", liger_rope)


def _trl_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, ...]:
    from trl.kernels import ChunkedLogProbFunction

    classes_in_a_chunk = 32768  # as in its trainers
    return ChunkedLogProbFunction.apply(
        hidden, weight, None, labels, temperature, classes_in_a_chunk, None, 1.0, ("entropy",)
    )[:2]


_TORCHAO_BLOCKWISE = _lazy("torchao.prototype.blockwise_fp8_training.linear:Float8BlockwiseLinear.from_float")
_TORCHAO_PER_TENSOR = {"torchao per-tensor, compiled": partial(_torchao_compiled, "tensorwise")}

# By package and suite. Those for "linear" and "scalings" turn a bf16 `nn.Linear` without bias into their layer, and
# those for "llama" and "models" convert decoder layers or a model in place; the others are called.
_BASELINES: dict[str, dict[str, dict[str, Any]]] = {
    "torchao": {
        "linear": {"torchao blockwise": _TORCHAO_BLOCKWISE, **_TORCHAO_PER_TENSOR},
        "scalings": {"torchao rowwise, compiled": partial(_torchao_compiled, "rowwise"), **_TORCHAO_PER_TENSOR},
        "llama": {"torchao per-tensor, compiled": _lazy("torchao.float8:convert_to_float8_training")},
    },
    "liger_kernel": {
        "models": {"Liger": _liger_layers},
        "cross_entropy": {"Liger": _lazy("liger_kernel.transformers.functional:liger_cross_entropy")},
        "head": {"Liger fused": _lazy("liger_kernel.transformers.functional:liger_fused_linear_cross_entropy")},
    },
    "trl": {"log_probs": {"TRL": _trl_log_probs}},
    "cuequivariance_torch": {
        "triangle": {"cuEquivariance": _lazy("cuequivariance_torch:triangle_multiplicative_update")}
    },
}


def installed() -> list[str]:
    return [package for package in _BASELINES if importlib.util.find_spec(package) is not None]


def baselines_for(suite: str) -> dict[str, Callable[..., Any]]:
    return {name: call for package in installed() for name, call in _BASELINES[package].get(suite, {}).items()}


@contextlib.contextmanager
def may_fail(name: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Report an error of this kind and go on: what fails on this GPU or release must not cost the other rows."""
    try:
        yield
    except kind as error:
        print(f"{name} is left out: {type(error).__name__}: {error}", file=sys.stderr)
