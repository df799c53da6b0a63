"""Canaries for `quantlib._compat.trl`."""

import pytest
import torch

from quantlib._compat import trl as compat
from tests.support.trainers import make_trainer, published, rows, trl


def test_what_trl_sets_on_a_model_is_recognized(tmp_path):
    from trl.models import get_act_offloading_ctx_manager

    model = published(tmp_path)
    assert not compat.is_trls_forward(model.forward)
    assert not compat.is_float32_head_forward(model.lm_head.forward)
    make_trainer("GRPO", model, tmp_path, cast_lm_head_to_fp32=True)
    assert (compat.is_trls_forward(model.forward), compat.is_float32_head_forward(model.lm_head.forward)) == (
        True,
        True,
    )
    get_act_offloading_ctx_manager(model, use_streams=False)
    assert [compat.is_offloading_hook(hook) for hook in model.lm_head._forward_hooks.values()] == [True]
    assert all(hasattr(trl.GRPOTrainer, name) for name in compat.LOSS_METHODS)


@pytest.mark.long
def test_the_reference_is_computed_again_for_each_data_set_and_each_key(tmp_path):
    rows("DPO").save_to_disk(tmp_path / "data")  # So that it has a cache.
    data = rows("DPO").load_from_disk(tmp_path / "data")
    given = {"train_dataset": data, "eval_dataset": {"held": data}}
    trainer = make_trainer("DPO", published(tmp_path / "model"), tmp_path, given=given, precompute_ref_log_probs=True)
    seen = []
    for key in ("first", "second"):
        seen.append(list(trainer.train_dataset["ref_chosen_logps"]))
        with torch.no_grad():
            trainer.model.lm_head.weight *= 2
        compat.precompute_again(trainer, key)
        for part in (trainer.train_dataset, trainer.eval_dataset["held"]):
            assert list(part["ref_chosen_logps"]) not in seen
