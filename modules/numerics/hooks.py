"""Shows the calls of each kind of layer to its probes."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from quantlib._compat.transformers import (
    OUR_EXPERTS,
    experts_implementation,
    uses_experts_registry,
)
from quantlib.modules.core.grouped import grouped_recipe
from quantlib.modules.frozen.tensor import FrozenTensor
from quantlib.modules.grouped_linear import GroupedLinear
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.registry import experts_integration, is_experts, replacements
from quantlib.modules.moe import run_experts
from quantlib.modules.numerics.probe import Probe, unobserved
from quantlib.modules.patching.hooks import (
    has_patched_forward,
    replace_forward,
)
from quantlib.quantize.grouped.op import RowPermutation
from quantlib.quantize.grouped.routing import sort_topk_ids
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe


def is_converted(layer: Any) -> bool:
    """Whether it runs in FP8 inside `fp8_recipe`. Experts also do if their model's config names our implementation."""
    if uses_experts_registry(layer):
        return experts_implementation(layer.config) == OUR_EXPERTS
    return isinstance(layer, (GroupedLinear, ConvertedExperts, *replacements().values()))


def unsupported_reason(layer: nn.Module, fused_head: bool) -> str | None:
    """Why a layer that `convert` would take cannot be measured."""
    if isinstance(layer, GroupedLinear):
        known = type(layer).forward is GroupedLinear.forward or isinstance(layer.weight, FrozenTensor)
        return None if known and not has_patched_forward(layer) else "a GroupedLinear with another forward"
    if is_experts(layer) and not uses_experts_registry(layer):
        return "MoE experts that do not use transformers' registry of expert implementations"
    if fused_head or not (is_experts(layer) or isinstance(layer, tuple(replacements()))):
        return "a fused head or triangle update, whose operands stay inside its kernels"
    return None


def attach(name: str, layer: nn.Module, recipes: Mapping[str, Recipe], hooks: contextlib.ExitStack) -> list[Probe]:
    """A probe for each of the layer's projections, which sees its calls until `hooks` closes."""
    blockwise = {label: grouped_recipe(recipe) for label, recipe in recipes.items()}
    if is_experts(layer):
        names = [f"{name}.{part}" if name else part for part in experts_integration().weight_names(layer)]
        up, down = (Probe(projection, blockwise, hooks) for projection in names)
        hooks.enter_context(replace_forward(layer, functools.partial(_experts_forward, layer, up, down)))
        return [up, down]
    grouped = isinstance(layer, GroupedLinear)
    probe = Probe(name, blockwise if grouped else recipes, hooks)
    hook = functools.partial(_on_grouped if grouped else _on_dense, probe)
    # First, to see the layer's own output and not what another hook makes of it.
    hooks.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
    return [probe]


def _unless_frozen(weight: Tensor) -> Tensor | None:
    return None if isinstance(weight, FrozenTensor) else weight


def _on_dense(probe: Probe, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    weight = _unless_frozen(layer.weight)
    if weight is not None and not isinstance(layer, nn.Linear):  # A Conv1D's is (in, out).
        weight = weight.t()
    return probe.observe((*args, *kwargs.values())[0], weight, output)


def _on_grouped(probe: Probe, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    given = dict(zip(("input", "offsets"), args, strict=False)) | kwargs
    probe.check("input", given["input"])
    with unobserved():
        ends = given["offsets"].tolist()
    return probe.observe(given["input"], _unless_frozen(layer.weight), output, ends)


def _current_recipe(layer: nn.Module) -> Recipe | None:
    if isinstance(layer, ConvertedExperts):
        return layer.current_recipe()
    return active_recipe(None, layer) if is_converted(layer) else None


def _rows_by_expert(x: Tensor, topk_ids: Tensor, count: int) -> tuple[Tensor, list[int]]:
    """The first projection's input, which `run_experts` never holds, and the row at which each expert ends."""
    with unobserved():
        _, permutation, ends = sort_topk_ids(topk_ids, count)
        rows = RowPermutation(permutation, topk_ids.shape[1]).packed(x.detach())
        return rows.requires_grad_(x.requires_grad), ends.tolist()


def _experts_forward(
    layer: nn.Module,
    up: Probe,
    down: Probe,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Any = None,
) -> Tensor:
    """Run experts on our unfused path, whatever their implementation, since no hook sees between the projections."""
    experts = experts_integration().experts_of(layer, adapters)
    up_weight, down_weight = (weight.values if weight.scale is None else None for weight in (experts.up, experts.down))
    up.check("input", hidden_states)
    if up_weight is not None:
        up.check("weight", up_weight)
    pending: list[tuple[Tensor, list[int]]] = []

    def activation_fn(output: Tensor) -> Tensor:
        rows, ends = _rows_by_expert(hidden_states, top_k_index, experts.up.values.shape[0])
        hidden = experts.activation_fn(up.observe(rows, up_weight, output, ends))
        pending.append((hidden, ends))
        return hidden

    def post_expert_fn(output: Tensor, expert_ids: Tensor) -> Tensor:
        hidden, ends = pending.pop()
        output = down.observe(hidden, down_weight, output, ends)
        return output if experts.post_expert_fn is None else experts.post_expert_fn(output, expert_ids)

    observed = experts._replace(activation_fn=activation_fn, activation=None, post_expert_fn=post_expert_fn)
    return run_experts(observed, hidden_states, top_k_index, top_k_weights, grouped_recipe(_current_recipe(layer)))
