"""`convert_trainer` gives a policy and its reference model the same arithmetic."""

import copy
import math

import pytest
import torch

import quantlib as ql
from quantlib.launch import launches
from tests.support.hugging_face import MIXTURES, TOKENS, transformers
from tests.support.trainers import case, first_log, make_trainer, published

LN_2 = pytest.approx(math.log(2), abs=1e-6)
long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("error:.*(fused head|convert_trainer)")


def _converted_before(model, folder):
    ql.convert(model, {"mlp": ql.BlockScaling(pow2=False)}, fuse="all")
    return model


def _frozen(model, folder):
    ql.freeze(model)
    return model


def _loaded(model, folder):
    model = published(folder / "model", dtype=torch.bfloat16, num_key_value_heads=2).to(model.device)
    ql.save_fp8(model, folder / "fp8")
    ql.load_fp8(model, folder / "fp8")
    dequantized = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    ql.load_fp8(dequantized, folder / "fp8")
    ql.revert(dequantized)
    dequantized.save_pretrained(folder / "model")
    return model


@pytest.mark.parametrize(
    ("prepare", "arguments", "options"),
    [
        case(None, {}, {}, id="full", fast=True),
        case(None, {"bf16": True}, {}, id="autocast"),
        case(None, {}, {"recipe": {"mlp": ql.TensorScaling()}, "skip": "o_proj"}, id="by-name"),
        case(None, {"lora": {}}, {}, id="LoRA"),
        case(_frozen, {"lora": {}}, {}, id="frozen-LoRA"),
        case(_frozen, {"lora": {}, "bf16": True}, {}, id="frozen-LoRA-autocast"),
        case(_frozen, {"lora": {}, "bf16": True, "per_device_train_batch_size": 1}, {}, id="frozen-LoRA-few-tokens"),
        case(_frozen, {}, {}, id="frozen"),
        case(_frozen, {}, {"recipe": ql.BlockScaling()}, id="frozen-with-other-scales"),
        case(_loaded, {}, {}, id="loaded"),
        case(_converted_before, {}, {}, id="converted-before"),
        case(None, {"precompute_ref_log_probs": True}, {}, id="precomputed"),
        case(None, {"precompute_ref_log_probs": True, "lora": {}, "bf16": True}, {}, id="precomputed-LoRA"),
        case(_frozen, {"precompute_ref_log_probs": True, "lora": {}, "bf16": True}, {}, id="precomputed-frozen"),
    ],
)
def test_dpo_starts_at_ln_2(plain_device, tmp_path, prepare, arguments, options):
    model = published(tmp_path / "model").to(plain_device)
    trainer = make_trainer("DPO", prepare(model, tmp_path) if prepare else model, tmp_path, **arguments)
    ql.convert_trainer(trainer, **options)
    before = launches.total()
    if trainer.ref_model is None or not trainer.args.bf16:  # Until `train`, only TRL's reference is under autocast.
        assert trainer.evaluate()["eval_loss"] == LN_2
    assert (first_log(trainer)["loss"], launches.total() > before) == (LN_2, True)


@long
def test_the_reference_of_trained_adapters_is_the_frozen_base(tmp_path):
    model = _frozen(published(tmp_path / "model"), None)
    trainer = make_trainer("DPO", model, tmp_path, {"lora_dropout": 0.1}, bf16=True, max_steps=3, learning_rate=0.5)
    ql.convert_trainer(trainer)
    batch = trainer.data_collator(list(trainer.train_dataset))
    before = trainer.compute_ref_log_probs(trainer.model, batch)
    trainer.train()
    torch.testing.assert_close(trainer.compute_ref_log_probs(trainer.model, batch), before, rtol=0, atol=0)
    assert trainer.evaluate()["eval_loss"] < 0.6


@long
def test_dpo_does_not_start_at_ln_2_if_only_the_policy_is_converted(tmp_path):
    trainer = make_trainer("DPO", published(tmp_path / "model"), tmp_path)
    ql.convert(trainer.model, ql.BlockScaling())
    assert abs(first_log(trainer)["loss"] - math.log(2)) > 1e-3


@long
@pytest.mark.parametrize(
    ("before", "lora", "options"),
    [
        (ql.freeze, {}, {}),
        (None, {}, {}),
        (ql.convert, {}, {}),
        (ql.freeze, None, {"fuse": "head"}),
        (ql.freeze, None, {"fuse": ()}),
    ],
    ids=["frozen, adapters", "adapters", "converted, adapters", "frozen, head", "frozen, no more"],
)
def test_a_policy_and_a_reference_of_its_own_are_fused_alike(tmp_path, before, lora, options):
    policy, reference = (published(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=2) for _ in range(2))
    if before is not None:
        before(policy)
    trainer = make_trainer("DPO", policy, tmp_path, lora, given={"ref_model": reference})
    ql.convert_trainer(trainer, **options)
    assert first_log(trainer)["loss"] == LN_2


@long
@pytest.mark.filterwarnings("ignore:Experts that have got LoRA")
@pytest.mark.parametrize("own_reference", [False, True])
def test_dpo_with_adapters_on_frozen_experts_starts_with_no_margin(plain_device, tmp_path, own_reference):
    options = {"kind": "mixtral", "dtype": torch.bfloat16, **MIXTURES["mixtral"]}
    policy, reference = (published(tmp_path / "model", **options).to(plain_device) for _ in range(2))
    ql.freeze(policy)
    trainer = make_trainer("DPO", policy, tmp_path, {}, given={"ref_model": reference} if own_reference else {})
    assert "with adapters in high precision" in str(ql.convert_trainer(trainer))
    assert first_log(trainer)["rewards/margins"] == 0  # The loss has the routers' too.


@long
@pytest.mark.parametrize("bf16", [False, True])
def test_a_copy_of_a_trained_model_uses_its_own_weights_and_serves_as_a_reference(tmp_path, bf16):
    ql.convert_trainer(trainer := make_trainer("SFT", published(tmp_path / "model"), tmp_path, bf16=bf16))
    trainer.train()
    copied = copy.deepcopy(policy := trainer.model)
    copied(TOKENS, labels=TOKENS, fused_lm_head=True).loss.backward()
    assert [{p.grad is None for p in model.parameters()} for model in (copied, policy)] == [{False}, {True}]
    ql.convert_trainer(trainer := make_trainer("DPO", policy, tmp_path, given={"ref_model": copied}, bf16=bf16))
    assert first_log(trainer)["loss"] == LN_2


@long
@pytest.mark.parametrize("lora", [None, {}])
def test_grpo_starts_with_no_divergence_and_generates_in_fp8(tmp_path, lora):
    model = published(tmp_path / "model")
    trainer = make_trainer("GRPO", model if lora is None else _frozen(model, None), tmp_path, lora, temperature=0.7)
    ql.convert_trainer(trainer)
    assert first_log(trainer)["kl"] == 0
    before = launches.total()
    assert trainer.model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 15)
    assert launches.total() > before


@long
def test_a_reference_of_another_kind_is_converted_and_one_that_cannot_follow_is_named(tmp_path):
    given = {"ref_model": published(tmp_path / "other", "gpt2")}
    trainer = make_trainer("DPO", published(tmp_path / "model"), tmp_path, given=given)
    ql.convert_trainer(trainer, recipe := ql.BlockScaling(pow2=False))
    assert (trainer.ref_model.transformer.h[0].mlp.c_fc.recipe, trainer.ref_model.head_recipe) == (recipe, recipe)
    trainer = make_trainer("DPO", published(tmp_path / "model"), tmp_path)
    trainer.ref_model.model.layers[0].mlp.up_proj.forward = print
    with pytest.warns(UserWarning, match=r"differ from the start.*up_proj: its forward has been replaced"):
        ql.convert_trainer(trainer)


def test_the_report_lists_no_fusion_that_the_reference_has_cost_the_policy(tmp_path):
    trainer = make_trainer("DPO", published(tmp_path / "model", num_hidden_layers=2), tmp_path)
    hooked = trainer.ref_model.model.layers[0]
    for layer in (hooked.self_attn.q_proj, hooked.mlp.up_proj):
        layer.register_forward_hook(lambda *_: None)
    notes = {line.name: line.note for line in ql.convert_trainer(trainer).layers}
    blocks = trainer.model.model.layers
    assert [hasattr(part, "original_class") for block in blocks for part in (block, block.mlp)] == [0, 0, 1, 1]
    assert [notes[f"model.layers.{i}.{name}"] for i in (0, 1) for name in ("self_attn.o_proj", "mlp.down_proj")] == [
        '"block" not fused: the reference model would not run it alike',
        '"mlp" not fused: the reference model would not run it alike',
        "fused block",
        "fused gated MLP (silu)",
    ]
