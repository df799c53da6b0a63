"""Which trainers `convert_trainer` knows, and what each asks of its models."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from quantlib._compat.peft import has_adapters
from quantlib._compat.trl import LOSS_METHODS, is_trls_forward
from quantlib.errors import UnsupportedError
from quantlib.modules.integrations.huggingface.causal_lm import ModelForward, loss_only
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.modules.integrations.huggingface.trainer_forward import Scoring, TrainerForward
from quantlib.modules.patching.hooks import forward_under_autocast, is_own_forward

TESTED_TRL = "1.20", "1.21"
# What each trainer's metrics need of the head, besides the log-probabilities.
_WANTED = {
    "transformers.trainer.Trainer": (),
    "trl.trainer.sft_trainer.SFTTrainer": ("entropy", "predictions"),
    "trl.trainer.dpo_trainer.DPOTrainer": ("entropy", "predictions", "mean_logits"),
    "trl.trainer.grpo_trainer.GRPOTrainer": ("entropy",),
}
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_BY_HAND = "call quantlib.convert on each of its models, with one recipe, before you make the trainer"


def _known_class(trainer: Any) -> str:
    """The full name of the trainer's class; or of its base, if it is a subclass that leaves the loss alone."""
    for kind in type(trainer).__mro__:
        if (name := f"{kind.__module__}.{kind.__name__}") in _WANTED:
            return name
        own = [method for method in LOSS_METHODS if method in vars(kind)]
        if own or name.startswith("trl."):
            break
    raise UnsupportedError(
        "convert_trainer knows transformers' Trainer and TRL's SFTTrainer, DPOTrainer and GRPOTrainer, and not "
        f"{name}{f', which has its own {own[0]}' if own else ''}. Instead, {_BY_HAND}."
    )


def is_trls(trainer: Any) -> bool:
    return _known_class(trainer).startswith("trl.")


def precomputes(trainer: Any) -> bool:
    return getattr(trainer.args, "precompute_ref_log_probs", False)


def check_trainer(trainer: Any) -> None:
    """Raise for a trainer that would undo the conversion, or that we cannot follow."""
    if is_trls(trainer) and ".".join((version := sys.modules["trl"].__version__).split(".")[:2]) not in TESTED_TRL:
        raise UnsupportedError(
            f"convert_trainer is tested with TRL {', '.join(TESTED_TRL)}, and this is {version}. Run `pip install "
            f"'trl=={TESTED_TRL[-1]}.*'`, or {_BY_HAND}."
        )
    if trainer.model_init is not None:
        raise UnsupportedError(
            "convert_trainer: train() would replace the model with a new one from model_init. Call "
            'quantlib.convert(model, quantlib.BlockScaling(), fuse="all") inside model_init instead.'
        )
    if trainer.args.use_liger_kernel:
        raise UnsupportedError(
            "convert_trainer: train() would patch Liger's kernels over the fused layers. Set use_liger_kernel=False."
        )
    if not (temperature := scoring_of(trainer).temperature) > 0:
        raise ValueError(f"convert_trainer: the trainer's temperature is {temperature}. Set a positive one.")
    own_reference = precomputes(trainer) and trainer.ref_model is None and not has_adapters(trainer.model)
    if own_reference and (trainer.state.global_step > 0 or trainer.is_fsdp_enabled):
        raise UnsupportedError(
            "convert_trainer must compute the reference log-probabilities again in FP8, but this trainer no longer "
            "has its reference model. Pass it a ref_model, or set precompute_ref_log_probs=False."
        )


def scoring_of(trainer: Any) -> Scoring:
    """What the trainer asks of its policy's head."""
    wanted: tuple[str, ...] = _WANTED[name := _known_class(trainer)]
    autocast = _AUTOCAST.get(trainer.accelerator.mixed_precision) if trainer.accelerator.native_amp else None
    if name.endswith("GRPOTrainer"):
        return Scoring(wanted, trainer.temperature, trainer.args.cast_lm_head_to_fp32, autocast)
    weighted = name.endswith("DPOTrainer") and trainer.use_weighting
    return Scoring((*wanted, "log_sum_sq_probs") if weighted else wanted, autocast=autocast)


def logits_reason(trainer: Any) -> str | None:
    """Why the trainer's loss needs all the logits."""
    if trainer.compute_loss_func is not None and not _known_class(trainer).endswith(("DPOTrainer", "GRPOTrainer")):
        return "the trainer's compute_loss_func takes all the logits"
    smooths = _known_class(trainer).endswith(".Trainer") or getattr(trainer.args, "loss_type", None) == "nll"
    if smooths and trainer.label_smoother is not None:
        return "the trainer's label_smoothing_factor needs all the logits"
    return None


@contextlib.contextmanager
def taking_over(model: nn.Module, scoring: Scoring) -> Iterator[None]:
    """Put our `forward` around TRL's and Accelerate's. It stays where the head is fused at the end of the block."""
    before = {}
    for module in model.modules():
        stored, inner = vars(module).get("forward"), forward_under_autocast(module)
        prepared = stored is not inner and is_own_forward(module, inner)
        if prepared or is_trls_forward(inner) or isinstance(inner, ModelForward):
            before[module] = stored
            module.forward = TrainerForward(module, stored.replaced if isinstance(stored, ModelForward) else stored)
            module.forward.scoring = scoring if stored is not inner else scoring._replace(autocast=None)
    try:
        yield
        before = {module: stored for module, stored in before.items() if not isinstance(module, FusedHead)}
    finally:
        for module, stored in before.items():
            vars(module)["forward"] = stored


def skip_logits_in_evaluation(trainer: Any) -> None:
    """Tell the model when `prediction_step` will keep only the loss, which its arguments do not show."""
    step = trainer.prediction_step

    def prediction_step(model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        with loss_only(prediction_loss_only):
            return step(model, inputs, prediction_loss_only, *args, **kwargs)

    if getattr(step, "__module__", None) != __name__:
        trainer.prediction_step = prediction_step
