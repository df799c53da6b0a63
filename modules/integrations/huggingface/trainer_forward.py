"""The `forward` of a trainer's model, which answers TRL's `fused_lm_head=True` with our head."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.modules.integrations.huggingface.causal_lm import (
    ModelForward,
    note_bypass,
    run_fused,
    run_without_logits,
    watcher_reason,
)
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.modules.integrations.huggingface.head_call import call_head
from quantlib.modules.integrations.huggingface.lazy_logits import LazyLogits
from quantlib.modules.token_log_probs import token_statistics
from quantlib.recipes.context import active_recipe

_IGNORED = -100
_ONLY_TRLS = "support_ids", "score_ids"
_WITHOUT_HEAD = 'call quantlib.revert on the model and then convert_trainer with fuse="auto", which keeps TRL\'s head'


class Scoring(NamedTuple):
    """What a trainer asks of a model's head. `wanted` has the names that `token_statistics` takes."""

    wanted: tuple[str, ...] = ()
    temperature: float = 1.0
    float32: bool = False
    autocast: torch.dtype | None = None  # of Accelerate's wrapper, where our forward goes around that


def _token_fields(model: Any, head: nn.Module, logits: LazyLogits, target: Tensor, scoring: Scoring) -> dict[str, Any]:
    """The per-token fields of TRL's output, for a target at every position."""
    (scale, softcap), recipe = logits.scale_and_softcap(), active_recipe(model.head_recipe, model)
    options: Any = {"logit_scale": scale, "softcap": softcap, "temperature": scoring.temperature}
    names = "log_probs", *scoring.wanted

    def product(hidden: Tensor, weight: Tensor, bias: Tensor | None, layer: nn.Module) -> tuple[Tensor, ...]:
        labels = target.to(hidden.device).reshape(hidden.shape[:-1])
        with torch.autocast(hidden.device.type, enabled=False) if scoring.float32 else contextlib.nullcontext():
            found = token_statistics(
                recipe, hidden, weight, labels, bias=bias, wanted=scoring.wanted, owner=layer, **options
            )
        return labels, *(getattr(found, name) for name in names)

    labels, *values = call_head(head, logits.hidden, product)
    fields = dict(zip(names, values, strict=True), label_mask=labels != _IGNORED)
    if "predictions" in fields:
        fields["is_top1"] = (fields.pop("predictions") == labels) & fields["label_mask"]
    return fields


def _router_loss(model: Any, output: Any, attention_mask: Tensor | None) -> Tensor | None:
    """The load-balancing loss, also for the families that leave it to the trainer. None if the output cannot tell."""
    if isinstance(own := output.get("aux_loss"), Tensor):
        return own
    if (logits := output.get("router_logits")) is None:
        return None
    if not logits:
        return output.loss.new_zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    chosen = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(logits, logits[0].shape[-1], chosen, attention_mask)


class TrainerForward(ModelForward):
    """Goes around what TRL and Accelerate have set, which still calls the model's forward from before `convert`."""

    scoring = Scoring()
    hides_routers = False  # whether the model's output has turned out to lack the routers' logits

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if not kwargs.get("fused_lm_head") or not isinstance(model, FusedHead):
            return run_fused(model, self.replaced, args, kwargs)
        if reason := watcher_reason(model):
            raise UnsupportedError(f"TRL's trainers build no logits, but {reason}. Remove it, or {_WITHOUT_HEAD}.")
        asked = [name for name in _ONLY_TRLS if kwargs.get(name) is not None]
        if not asked and not self.hides_routers and (output := self._scored(args, dict(kwargs))) is not None:
            return output
        cause = f"for {' and '.join(asked)}" if asked else "since the model's output lacks the routers' logits"
        note_bypass(model, f"TRL's own head takes its place {cause}")
        return self.replaced(*args, **kwargs)

    def _scored(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from trl.trainer.utils import FusedCausalLMOutput

        model: Any = self.module
        config, fields = model.config.get_text_config(), {}

        def loss(
            _: Any, head: nn.Module, logits: Any, labels: Tensor, *sizes: int, shift_labels: Any = None, **others: Any
        ) -> Tensor:
            if isinstance(logits, LazyLogits):
                target = F.pad(labels, (0, 1), value=_IGNORED)[..., 1:] if shift_labels is None else shift_labels
                for name, value in _token_fields(model, head, logits, target, self.scoring).items():
                    fields[name] = value[..., :-1].clone() if shift_labels is None else value
            return torch.zeros((), device=labels.device)

        del kwargs["fused_lm_head"]
        count, coefficient = kwargs.pop("num_items_in_batch", None), kwargs.pop("router_aux_loss_coef", None)
        if kwargs.get("labels") is None:
            kwargs["labels"] = kwargs.get("shift_labels")
        if getattr(config, "output_router_logits", False):
            kwargs.setdefault("output_router_logits", True)
        kwargs |= {"use_cache": False, "return_dict": True}
        # TRL's forward is bound to the model that it was set on, of which this may be a copy.
        with torch.autocast(model.device.type, dtype) if (dtype := self.scoring.autocast) else contextlib.nullcontext():
            output = run_without_logits(model, loss, lambda: type(model).forward(model, *args, **kwargs))
        if not fields:
            raise UnsupportedError(
                f"This {type(model).__name__} did not give its head's logits to loss_function: it got no labels. "
                f"Pass labels, or {_WITHOUT_HEAD}."
            )
        total = -fields["log_probs"].sum() / (fields["label_mask"].sum().clamp(min=1) if count is None else count)
        if kwargs.get("output_router_logits"):
            fields["aux_loss"] = _router_loss(model, output, kwargs.get("attention_mask"))
            if fields["aux_loss"] is None:
                self.hides_routers = True
                return None
            coefficient = getattr(config, "router_aux_loss_coef", 0.0) if coefficient is None else coefficient
            total = total + coefficient * fields["aux_loss"].to(total.device)
        return FusedCausalLMOutput(loss=total, **fields)
