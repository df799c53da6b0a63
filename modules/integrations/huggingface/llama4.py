"""Llama 4's mixture, which multiplies each expert's input by its score and runs every expert on every token.

A token's score is 0 for all but its top-k experts, and these have no bias, so only the routed rows need to run.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.dispatch import disable_dispatch_modes
from quantlib._compat.peft import wrappers_and_layer
from quantlib._compat.transformers import is_capturing_hook, is_transformers_own, llama4_class
from quantlib.modules.core.checks import warn_once
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.patching.hooks import has_global_hooks, has_hooks, has_patched_forward

EVERY_TOKEN = "every expert runs on every token"
_PATCHED = "the forward of Llama 4's mixture, experts or router has been replaced"
_CLASS_NAMES = "Llama4TextMoe", "Llama4TextExperts", "Llama4Router"


def is_experts(module: nn.Module) -> bool:
    return getattr(type(module), "original_class", type(module)) is llama4_class("Llama4TextExperts")


def is_mixture(kind: type) -> bool:
    return getattr(kind, "original_class", kind) is llama4_class("Llama4TextMoe")


def apply_gate(experts: Any, rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return up * experts.act_fn(gate)


def _run_routed(mixture: Any, x: Tensor, run_experts: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The mixture's output and its router's logits. `run_experts` takes rows, and the expert of each."""
    x = x.reshape(-1, mixture.hidden_dim)
    scores, logits = mixture.router(x)
    scores, expert_ids = scores.topk(mixture.router.top_k)
    rows = x[:, None] * scores[:, :, None]
    routed = run_experts(rows.flatten(0, 1), expert_ids.flatten()).view(rows.shape)
    shared = mixture.shared_expert(x)
    return (shared + routed.sum(1)).to(shared.dtype), logits


def _small_mixture() -> Any:
    """One with fixed values, which draws no random number."""
    sizes = {"hidden_size": 4, "intermediate_size": 3, "num_local_experts": 5, "num_experts_per_tok": 2}
    with torch.device("meta"):
        mixture = llama4_class("Llama4TextMoe")(SimpleNamespace(hidden_act="silu", **sizes))
    for module in mixture.modules():
        for name, weight in module.named_parameters(recurse=False):
            module._parameters[name] = _fixed_values(weight.shape)
    return mixture


def _fixed_values(shape: torch.Size) -> Tensor:
    return torch.arange(shape.numel(), dtype=torch.float64, device="cpu").square().sin().view(shape)


@functools.cache
def _computes_what_we_do(*forwards: Any) -> bool:
    """Whether the classes with these `forwards` give our result on a small mixture."""

    def run_experts(rows: Tensor, expert_ids: Tensor) -> Tensor:
        experts = mixture.experts
        hidden = apply_gate(experts, rows[:, None] @ experts.gate_up_proj[expert_ids])
        return (hidden @ experts.down_proj[expert_ids])[:, 0]

    try:
        with disable_dispatch_modes():  # The probe needs its values, even under `FakeTensorMode`.
            mixture, x = _small_mixture(), _fixed_values(torch.Size([2, 3, 4]))
            pairs = zip(mixture(x), _run_routed(mixture, x, run_experts), strict=True)
            return all(theirs.shape == ours.shape and torch.allclose(theirs, ours) for theirs, ours in pairs)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # Another release has other attributes or results.
        return False


def _forwards() -> list[Any]:
    return [llama4_class(name).forward for name in _CLASS_NAMES]


def _is_patched() -> bool:
    return not all([is_transformers_own(forward) for forward in _forwards()])


def unsupported_reason(experts: nn.Module) -> str | None:
    """Why the experts might compute something else in FP8."""
    if has_patched_forward(experts) or _is_patched():
        return _PATCHED
    if not _computes_what_we_do(*_forwards()):
        return "this release of transformers computes Llama 4's mixture in a way that quantlib does not know"
    return None


def unrouted_reason(mixture: Any) -> str | None:
    """Why the mixture's own forward must run: something would see other rows, or could give other scores."""
    if _is_patched():
        return _PATCHED
    wrappers, experts = wrappers_and_layer(mixture.experts)
    if not is_experts(experts) or type(mixture.router) is not llama4_class("Llama4Router"):
        return "the router or the experts have been wrapped or replaced"
    if any([has_hooks(part) for part in (*wrappers, experts)]):
        return "the experts have hooks, or are an FSDP2 unit of their own"
    # transformers leaves its own hooks in place, once it has recorded any outputs.
    if has_hooks(mixture.router, sum([is_capturing_hook(hook) for hook in mixture.router._forward_hooks.values()])):
        return "the router has hooks"
    return "a global module hook is set" if has_global_hooks() else None


def mixture_forward(original: Any) -> Callable[..., Any]:
    @functools.wraps(original.forward)
    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not any([part.runs_grouped() for part in self.experts.modules() if isinstance(part, ConvertedExperts)]):
            return original.forward(self, hidden_states)
        if (reason := unrouted_reason(self)) is None:
            return _run_routed(self, hidden_states, self.experts)
        if not torch.compiler.is_compiling():
            warn_once(f"Llama 4's mixture is running its own forward, in which {EVERY_TOKEN}, since {reason}.")
        return original.forward(self, hidden_states)

    return forward


def experts_forward(original: Any) -> Callable[..., Tensor]:
    @functools.wraps(original.forward)
    def forward(self: Any, hidden_states: Tensor, expert_ids: Tensor | None = None, adapters: Any = None) -> Tensor:
        # Accelerate may keep this function after `revert`.
        ours = isinstance(self, ConvertedExperts)
        if not (ours and self.runs_grouped()):
            return original.forward(self, hidden_states)
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        if expert_ids is None:  # Each expert has as many rows.
            count = self.gate_up_proj.shape[0]  # `num_experts` is stale once the stacks are pruned or split.
            expert_ids = torch.arange(count, device=rows.device)[:, None].expand(-1, rows.shape[0] // count)
        return self.grouped_forward(rows, expert_ids.reshape(-1, 1), rows.new_ones(rows.shape[0], 1), adapters)

    return forward
