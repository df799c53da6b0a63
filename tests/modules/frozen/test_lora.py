"""Frozen Hugging Face models, with and without PEFT's adapters."""

import copy

import pytest
import torch

import quantlib as ql
from tests.checkpoint.folders import unchanged
from tests.support.data import assert_all_equal, relative_error
from tests.support.hugging_face import TOKENS, build, train_once, transformers
from tests.support.training import expect_gemms

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|pin_memory)")
each_kind = pytest.mark.parametrize("kind", ["llama", "gpt2"])


def with_lora(model, init_lora_weights=False, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=init_lora_weights, **options)
    )


@each_kind
@pytest.mark.parametrize("fuse", ["auto", ()], ids=str)
def test_it_generates_what_the_converted_model_does(plain_device, kind, fuse):
    converted = build(kind, plain_device).eval()
    frozen = copy.deepcopy(converted)
    ql.convert(converted, ql.BlockScaling(pow2=False), fuse=fuse)
    ql.freeze(frozen, fuse=fuse)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_all_equal(*(model.generate(TOKENS.to(plain_device), **options).logits for model in (frozen, converted)))


@each_kind
@pytest.mark.parametrize("freeze_first", [True, False])
def test_adapters_get_the_gradients_that_they_get_on_a_converted_model(plain_device, kind, freeze_first):
    base = build(kind, plain_device).bfloat16()
    converted = with_lora(copy.deepcopy(base))
    ql.convert(converted, ql.BlockScaling(pow2=False), fuse=())
    if freeze_first:
        ql.freeze(base, fuse=())
    frozen = with_lora(base)
    ql.freeze(frozen, fuse=())
    assert_all_equal(*(train_once(model, ql.fp8_recipe()) for model in (frozen, converted)))


def test_dora_reads_the_dequantized_weight():
    frozen = build("llama")
    ql.freeze(frozen)
    reverted = copy.deepcopy(frozen)
    ql.revert(reverted)
    results = [
        train_once(with_lora(model, use_dora=True), ql.fp8_recipe(enabled=False)) for model in (frozen, reverted)
    ]
    assert max(map(relative_error, *results)) < 1e-4


def test_trainer_trains_saves_and_resumes_an_adapter(plain_device, tmp_path):
    def train(**options):
        torch.manual_seed(0)
        model = build("llama", use_cache=False).bfloat16()
        ql.freeze(model)
        ql.convert(model, fuse="head")
        model, before = (
            with_lora(model, task_type="CAUSAL_LM", init_lora_weights=True),
            model.model.layers[0].mlp.up_proj.weight.clone(),
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=plain_device.type == "cpu",
            **{"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "bf16": True},
            **{"gradient_checkpointing": True, "report_to": "none", "disable_tqdm": True},
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS])
        trainer.train(**options)
        assert torch.equal(model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.cpu(), before)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = train()
    assert losses[-1] < 0.9 * losses[0]
    assert train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == pytest.approx(losses, rel=1e-3)


@each_kind
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_until_the_model_is_reverted(kind, safe_merge):
    model = build(kind).eval()
    ql.freeze(model)
    model = with_lora(model).eval()
    with pytest.raises(ql.UnsupportedError, match=r"merging an adapter.*quantlib\.revert"):
        model.merge_and_unload(safe_merge=safe_merge)
    with ql.fp8_recipe(enabled=False):
        expected = model(TOKENS).logits
    ql.revert(model)
    with expect_gemms(0):
        assert relative_error(model.merge_and_unload(safe_merge=safe_merge)(TOKENS).logits, expected) < 1e-4


def test_a_frozen_gpt2_keeps_its_orientation_in_files(tmp_path):
    model, other = build("gpt2").eval(), build("gpt2").eval()
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    ql.freeze(model)
    model.save_pretrained(tmp_path)
    ql.load_fp8(other, tmp_path)
    assert shapes.items() <= {key: tensor.shape for key, tensor in other.state_dict().items()}.items()
    model.load_state_dict(other.state_dict())
    assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers dequantizes only where there is no GPU")
def test_what_save_pretrained_writes_loads_with_its_scales(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    ql.freeze(model, skip="o_proj")
    model.save_pretrained(tmp_path)
    ql.revert(model)
    assert not hasattr(model.config, "quantization_config")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_a_refused_merge_leaves_the_adapters_on_layers_that_are_not_frozen(method):
    ql.freeze(model := build("llama"), skip="self_attn")
    model = with_lora(model)
    with unchanged(model), pytest.raises(ql.UnsupportedError, match=r"gate_proj.*merging an adapter"):
        getattr(model, method)()
    model.add_adapter("attention", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    weight = model.model.model.layers[0].self_attn.q_proj.weight
    before = weight.clone()
    getattr(model, method)(adapter_names=["attention"])
    assert not torch.equal(weight, before)


def test_adapters_do_not_hide_fp8_values_for_a_layer_that_is_not_frozen():
    ql.freeze(saved := build("llama"))
    model = with_lora(build("llama"))
    with unchanged(model), pytest.raises(TypeError, match=r"q_proj\.base_layer\.weight is FP8"):
        model.load_state_dict(with_lora(saved).state_dict(), strict=False)
