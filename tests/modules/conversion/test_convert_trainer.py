"""`convert_trainer`, and what a fused head says under a trainer that was not given to it."""

import contextlib
import warnings

import pytest
import torch

import quantlib as ql
from tests.support.fusion import Ops
from tests.support.hugging_face import MIXTURES, TOKENS, build, transformers
from tests.support.trainers import case, first_log, make_trainer, peft, published, trl

long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("error:.*(fused head|convert_trainer)")


def models_of(trainer):
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]


def classes(trainer):
    return [(type(module), vars(module).get("forward")) for model in models_of(trainer) for module in model.modules()]


@contextlib.contextmanager
def said(pattern):
    """Yields a list that gets the matching warnings, with no filter to hide a repeated one."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if pattern in str(warning.message)]


ADAPTED = {"init_lora_weights": False}
MIXTRAL = {"kind": "mixtral", **MIXTURES["mixtral"], "router_aux_loss_coef": 0.1}
DEEPSEEK = {"kind": "deepseek_v3", **MIXTURES["deepseek_v3"], "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("name", "model", "arguments", "calls"),
    [
        case("SFT", {}, {}, 1, id="SFT", fast=True),
        case("DPO", {}, {"use_weighting": True}, 2, id="DPO", fast=True),
        case("GRPO", {}, {"temperature": 0.7}, 2, id="GRPO", fast=True),
        case("SFT", {}, {"lora": ADAPTED}, 1, id="SFT-LoRA"),
        case("DPO", {}, {"lora": ADAPTED}, 2, id="DPO-LoRA"),
        case("GRPO", {}, {"lora": ADAPTED}, 2, id="GRPO-LoRA"),
        case("SFT", {}, {"bf16": True}, 1, id="SFT-bf16"),
        case("DPO", {}, {"bf16": True}, 2, id="DPO-bf16"),
        case("GRPO", {}, {"bf16": True}, 2, id="GRPO-bf16"),
        case("SFT", {}, {"lora": {"modules_to_save": ["lm_head"]}}, 1, id="SFT-modules_to_save"),
        case(
            "SFT",
            {},
            {"loss_type": "dft", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
            2,
            id="DFT",
        ),
        case("SFT", {}, {"packing": True, "packing_strategy": "wrapped", "max_length": 16}, 1, id="SFT-packing"),
        case("SFT", MIXTRAL, {}, 1, id="SFT-mixtral"),
        case("DPO", MIXTRAL, {}, 2, id="DPO-mixtral"),
        case("GRPO", MIXTRAL, {}, 2, id="GRPO-mixtral"),
        case("SFT", DEEPSEEK, {"router_aux_loss_coef": 0.1}, 1, id="SFT-deepseek"),
        case("DPO", {"kind": "granite", "logits_scaling": 3.0}, {}, 2, id="DPO-granite"),
        case(
            "GRPO",
            {"kind": "gemma2", "head_dim": 64, "final_logit_softcapping": 2.0},
            {"temperature": 0.7},
            2,
            id="GRPO-gemma2",
        ),
        case(
            "GRPO",
            {"dtype": torch.bfloat16, "tie_word_embeddings": True},
            {"cast_lm_head_to_fp32": True, "bf16": True},
            2,
            id="GRPO-fp32-head",
        ),
    ],
)
def test_the_first_loss_and_metrics_are_trls_own_on_the_same_converted_weights(
    plain_device, tmp_path, name, model, arguments, calls
):
    if model is DEEPSEEK and not hasattr(transformers.DeepseekV3Config(), "output_router_logits"):
        pytest.skip("this transformers gives no router logits for it")
    logs, counts = [], []
    for ours in (True, False):
        # With other weights in the reference, DPO's loss depends on every log-probability.
        other = name == "DPO" and "lora" not in arguments
        given = {"ref_model": published(tmp_path / "other", seed=1, **model).to(plain_device)} if other else {}
        policy = published(tmp_path / "model", **model).to(plain_device)
        trainer = make_trainer(name, policy, tmp_path, given=given, **arguments)
        if ours:
            report = ql.convert_trainer(trainer)
            assert (report.bound, "fused with the loss" in str(report)) == (True, True)
        for each in () if ours else models_of(trainer):
            ql.convert(each, ql.BlockScaling())
        with Ops() as ops:
            logs.append(first_log(trainer))
        counts.append(ops.counts["token_statistics"])
    assert counts == [calls, 0]
    gaps = {key: abs(logs[0][key] - value) / max(abs(value), 1) for key, value in logs[1].items()}
    gradients = gaps.pop("grad_norm")
    print(f"gaps: loss {gaps['loss']:.1e}, worst {max(gaps.values()):.1e}, gradient norm {gradients:.1e}")  # For `-rP`.
    assert logs[0].keys() == logs[1].keys() > {"loss", "entropy"}
    assert ("aux_loss" in gaps) == (model in (MIXTRAL, DEEPSEEK))
    # In bfloat16, TRL's head rounds the logits and ours does not. Only our head's gradients are in FP8.
    rounds = arguments.get("bf16") and not arguments.get("cast_lm_head_to_fp32")
    assert max(gaps.values()) < (2e-2 if rounds else 1e-4), gaps
    assert logs[0]["grad_norm"] == pytest.approx(logs[1]["grad_norm"], rel=0.03)


@pytest.mark.parametrize(
    ("lora", "prepared"),
    [case(None, False, id="full", fast=True), case({}, False, id="LoRA"), case(None, True, id="prepared")],
)
def test_transformers_trainer_runs_as_with_convert_and_evaluates_without_logits(plain_device, tmp_path, lora, prepared):
    trainers = [
        make_trainer("Trainer", published(tmp_path / "model").to(plain_device), tmp_path, lora, bf16=prepared)
        for _ in range(2)
    ]
    if prepared:
        trainers[0].evaluate()
    ql.convert_trainer(trainers[0])
    ql.convert(trainers[1].model, ql.BlockScaling(), fuse="all")
    assert first_log(trainers[0]) == first_log(trainers[1])
    losses, counts = [], []
    for trainer in trainers:
        with Ops() as ops:
            losses.append(trainer.evaluate()["eval_loss"])
        counts.append(ops.counts["linear_cross_entropy"])
    assert (counts, losses[0]) == ([1, 0], pytest.approx(losses[1], rel=2e-3 if prepared else 1e-5))
    assert trainers[0].predict(trainers[0].eval_dataset).predictions.shape == (4, 9, 99)
    trainers[0].compute_metrics = lambda result: {"classes": result.predictions.shape[-1]}
    assert trainers[0].evaluate()["eval_classes"] == 99


def _own_loss(outputs, labels, num_items_in_batch):
    return outputs.logits.square().mean()


NEED_LOGITS = {
    "label_smoothing_factor": {"label_smoothing_factor": 0.1},
    "compute_loss_func": {"given": {"compute_loss_func": _own_loss}},
}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        case("Trainer", "label_smoothing_factor", id="smoothing", fast=True),
        case("Trainer", "compute_loss_func", id="compute_loss_func"),
        case("SFT", "convert_trainer", id="SFT", fast=True),
        case("DPO", "convert_trainer", id="DPO"),
        case("GRPO", "convert_trainer", id="GRPO"),
    ],
)
def test_a_trainer_that_bypasses_a_fused_head_is_told_once(tmp_path, name, cause):
    ql.convert(model := published(tmp_path / "model"), ql.BlockScaling(), fuse="all")
    trainer = make_trainer(name, model, tmp_path, max_steps=2, **NEED_LOGITS.get(cause, {}))
    with said("fused head") as messages:
        trainer.train()
    assert [cause in message for message in messages] == [True]


@long
@pytest.mark.parametrize("cause", NEED_LOGITS)
@pytest.mark.parametrize("name", ["Trainer", "SFT"])
def test_a_loss_that_needs_the_logits_keeps_them_and_the_report_says_so(tmp_path, name, cause):
    trainer = make_trainer(name, published(tmp_path / "model"), tmp_path, **NEED_LOGITS[cause])
    with said("fused head") as messages:
        head = ql.convert_trainer(trainer).layers[-1]
        trainer.train()
    assert ([cause in message for message in messages], head.converted, cause in head.note) == ([True], False, True)


@long
def test_trls_protocol_field_by_field(tmp_path):
    models = [
        make_trainer("DPO", published(tmp_path / "model", **MIXTRAL), tmp_path, use_weighting=True) for _ in range(2)
    ]
    ql.convert_trainer(models[0])
    ql.convert(models[1].model, ql.BlockScaling())
    labels = TOKENS.masked_fill(TOKENS % 2 == 0, -100)
    with torch.no_grad():
        likeliest = models[0].model(TOKENS).logits.argmax(-1)
    for inputs in (
        {"labels": labels, "output_router_logits": True},
        {"labels": labels, "output_router_logits": True, "router_aux_loss_coef": 2.0, "num_items_in_batch": 5},
        {"shift_labels": torch.where(TOKENS % 4 == 1, likeliest, labels)},
        {"labels": torch.full_like(labels, -100)},
    ):
        ours, theirs = (trainer.model(TOKENS, **inputs, fused_lm_head=True) for trainer in models)
        assert type(ours) is type(theirs)
        torch.testing.assert_close(dict(ours), dict(theirs), rtol=1e-4, atol=1e-4)
    for name in ("support_ids", "score_ids"):
        inputs = {"labels": labels, name: torch.stack([TOKENS, TOKENS + 1], -1), "fused_lm_head": True}
        with said("fused head") as messages:
            outputs = [dict(trainer.model(TOKENS, **inputs)) for trainer in (models[0], *models)]
        torch.testing.assert_close(*outputs[1:], rtol=0, atol=0)
        assert [name in message for message in messages] == [True]
    models[0].model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ql.UnsupportedError, match="no logits, but its head has hooks"):
        models[0].train()


@long
@pytest.mark.parametrize("name", ["Trainer", "DPO"])
def test_converting_twice_saving_resuming_and_reverting(tmp_path, name):
    def trainer_of(**arguments):
        return make_trainer(name, published(tmp_path / "model"), tmp_path, bf16=True, max_steps=2, **arguments)

    trainer = trainer_of(save_strategy="steps", save_steps=1)
    ql.convert_trainer(trainer, ql.RowScaling())
    assert str(ql.convert_trainer(trainer, ql.BlockScaling())) == str(ql.convert_trainer(trainer))
    trainer.train()
    ql.convert_trainer(resumed := trainer_of())
    resumed.train(str(tmp_path / "run/checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    ql.convert_trainer(trainer)
    with Ops() as ops:
        trainer.evaluate()
    assert ops.counts["linear_cross_entropy"] + ops.counts["token_statistics"] == len(models_of(trainer))

    trainer.save_model(tmp_path / "saved")
    stock = trainer_of()
    stock.model.load_state_dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict())
    stock.accelerator.prepare_model(stock.model)
    for model in models_of(trainer):
        ql.revert(model)
    with Ops() as ops:
        assert trainer.evaluate()["eval_loss"] == stock.evaluate()["eval_loss"]
    assert not ops.counts


class ForgetfulMixtral(transformers.MixtralForCausalLM):
    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, labels=labels, **options)
        return transformers.modeling_outputs.CausalLMOutput(output.loss, output.logits)


@long
def test_an_auxiliary_loss_that_the_output_lacks_is_left_to_trl_and_that_is_said_once(tmp_path):
    trainer = make_trainer("SFT", ForgetfulMixtral(published(tmp_path, **MIXTRAL).config), tmp_path, max_steps=2)
    ql.convert_trainer(trainer)
    with said("fused head") as messages:
        assert first_log(trainer)["aux_loss"] > 1
    assert ["lacks the routers' logits" in message for message in messages] == [True]


@long
def test_prompt_tuning_has_trls_loss(tmp_path):
    logs = []
    for ours in (True, False):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        trainer = make_trainer("SFT", peft.get_peft_model(published(tmp_path / "model"), config), tmp_path)
        ql.convert_trainer(trainer, ql.BlockScaling(head=False), fuse="all" if ours else "auto")
        with Ops() as ops:
            logs.append(first_log(trainer))
        assert ops.counts["token_statistics"] == ours
    assert logs[0] == pytest.approx(logs[1], rel=5e-3)


@long
@pytest.mark.parametrize("name", ["Trainer", "DPO"])
def test_a_compiled_trainer_has_the_eager_ones_loss(tmp_path, name):
    logs = []
    for arguments in ({}, {"torch_compile_backend": "aot_eager"}):
        torch.compiler.reset()
        trainer = make_trainer(name, published(tmp_path / "model"), tmp_path, **arguments)
        ql.convert_trainer(trainer)
        logs.append(first_log(trainer))
    assert logs[1] == pytest.approx(logs[0], rel=0.02, abs=1e-5)


@long
def test_a_head_that_cannot_be_fused_stays_trls(tmp_path):
    trainer = make_trainer("SFT", published(tmp_path / "model"), tmp_path)
    trainer.model.loss_function, forward = print, trainer.model.forward
    assert "not the default causal one" in ql.convert_trainer(trainer).layers[-1].note
    assert trainer.model.forward is forward
    assert first_log(trainer)["loss"] > 0


def test_what_cannot_work_is_refused_before_anything_changes(tmp_path, monkeypatch):
    trainer = make_trainer("DPO", published(tmp_path / "model"), tmp_path)
    before = classes(trainer)
    own_loss = type("Distiller", (trl.DPOTrainer,), {"compute_loss": print})
    other = type("OtherTrainer", (transformers.Trainer,), {"__module__": "trl.trainer.other"})
    fp8 = torch.nn.Parameter(trainer.ref_model.model.norm.weight.to(torch.float8_e4m3fn))
    for owner, name, value, message in (
        (trl, "__version__", "1.14.2", "tested with TRL .* and this is 1.14.2"),
        (trainer, "__class__", own_loss, "Distiller, which has its own compute_loss"),
        (trainer, "__class__", other, r"and not trl\.trainer\.other\.OtherTrainer\."),
        (trainer, "model_init", print, "inside model_init"),
        (trainer.args, "use_liger_kernel", True, "use_liger_kernel=False"),
        (trainer.ref_model.model.norm, "weight", fp8, "transformers' own FP8 layers"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            with pytest.raises(ql.UnsupportedError, match=message):
                ql.convert_trainer(trainer)
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        ql.convert_trainer(trainer.model)
    with pytest.raises(ValueError, match="fuse is 'heads'"):
        ql.convert_trainer(trainer, fuse="heads")
    assert classes(trainer) == before
    trainer.__class__ = type("Logging", (trl.DPOTrainer,), {"log": print})
    assert ql.convert_trainer(trainer).bound


@long
def test_a_lost_reference_and_a_temperature_of_zero_are_refused(tmp_path):
    trainer = make_trainer("DPO", published(tmp_path / "model"), tmp_path, precompute_ref_log_probs=True)
    trainer.train()
    with pytest.raises(ql.UnsupportedError, match="no longer has its reference model"):
        ql.convert_trainer(trainer)
    trainer = make_trainer("GRPO", published(tmp_path / "model"), tmp_path)
    trainer.temperature = 0.0
    with pytest.raises(ValueError, match="temperature is 0"):
        ql.convert_trainer(trainer)


def test_it_leaves_what_convert_skipped_unless_a_glob_names_it(tmp_path):
    ql.convert(model := build("llama"), ql.BlockScaling(), skip=["mlp", "lm_head"])
    trainer, mlp = make_trainer("Trainer", model, tmp_path), model.model.layers[0].mlp
    report = ql.convert_trainer(trainer)
    assert {line.name.split(".")[-2] for line in report.layers if line.converted} == {"self_attn"}
    assert type(mlp.up_proj) is torch.nn.Linear
    ql.convert_trainer(trainer, {"up_proj": ql.BlockScaling()})
    assert (type(mlp.up_proj), type(mlp.down_proj)) == (ql.Linear, torch.nn.Linear)


@pytest.mark.parametrize("exported", [False, True])
def test_it_leaves_what_was_not_frozen_unless_that_trains(tmp_path, exported):
    ql.freeze(model := build("llama"), skip=["mlp", "o_proj"])
    if exported:
        ql.save_fp8(model, tmp_path / "fp8")
        ql.load_fp8(model := build("llama"), tmp_path / "fp8")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    layer = model.model.layers[0]
    layer.self_attn.o_proj.requires_grad_()
    report = ql.convert_trainer(make_trainer("Trainer", adapted, tmp_path))
    assert type(layer.mlp.down_proj) is type(layer.mlp.up_proj.base_layer) is torch.nn.Linear
    assert type(layer.self_attn.o_proj) is ql.Linear
    assert "fused with the loss" in str(report)
