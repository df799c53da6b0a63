"""TRL's private names. Importing this does not import TRL."""

from typing import Any

_PRECOMPUTED = ["ref_chosen_logps", "ref_rejected_logps"]
# A subclass of a trainer with one of these of its own may read logits, or have models that we do not know of.
LOSS_METHODS = "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies", "prediction_step"


def is_trls_forward(forward: Any) -> bool:
    """Whether TRL has set this on a model. It copies the class's names, so only its globals tell."""
    return getattr(getattr(forward, "__func__", None), "__globals__", {}).get("__name__", "").startswith("trl.")


def is_float32_head_forward(forward: Any) -> bool:
    """Whether it is what `cast_lm_head_to_fp32` sets on a head: `F.linear` of its operands in float32."""
    module, name = getattr(forward, "__module__", None), getattr(forward, "__name__", None)
    return module == "trl.trainer.grpo_trainer" and name == "cast_forward_to_fp32"


def is_offloading_hook(hook: Any) -> bool:
    """Whether it is a hook by which `activation_offloading` pauses around the head. It reads no output."""
    return getattr(hook, "__module__", None) == "trl.models.activation_offloading"


def precompute_again(trainer: Any, key: str) -> None:
    """Replace the reference log-probabilities in a `DPOTrainer`'s data sets. `key` tells them apart in its cache."""
    arguments = trainer.args
    trainer._precompute_model_hash = f"{trainer._precompute_model_hash} {key}"

    def again(data: Any, name: str, batch_size: int) -> Any:
        if isinstance(data, dict):
            return {name: again(part, name, batch_size) for name, part in data.items()}
        batch_size = arguments.precompute_ref_batch_size or batch_size
        return data and trainer._precompute_ref_logps(data.remove_columns(_PRECOMPUTED), name, batch_size)

    trainer.train_dataset = again(trainer.train_dataset, "train", arguments.per_device_train_batch_size)
    trainer.eval_dataset = again(trainer.eval_dataset, "eval", arguments.per_device_eval_batch_size)
