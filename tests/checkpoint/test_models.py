"""Hugging Face models, to and from FP8 folders."""

import pytest
import torch

import quantlib as ql
from quantlib.checkpoint.load import load_fp8
from quantlib.checkpoint.save import save_fp8
from tests.checkpoint.folders import (
    assert_same_tensors,
    config_in,
    empty_model,
    expanded,
    fp8_keys,
    language_model,
    loaded_by_transformers,
    stored_in,
    unchanged,
    write_folder,
)

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(12).view(2, 6)
EXPERTS = {
    "mixtral": ({"num_local_experts": 11}, "block_sparse_moe", "w1"),
    "qwen3_moe": ({"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 128}, "mlp", "gate_proj"),
}


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_loads_an_export_and_gets_the_same_weights(tied, tmp_path):
    model = language_model(tie_word_embeddings=tied)
    model.generation_config.max_new_tokens = 17
    save_fp8(model, tmp_path, skip="o_proj", shard_bytes=100_000)
    assert not hasattr(model.config, "quantization_config")
    assert len(fp8_keys(stored_in(tmp_path))) == 6
    assert ("lm_head.weight" in stored_in(tmp_path)) != tied
    config = config_in(tmp_path)
    assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "bfloat16")
    assert config["quantization_config"]["ignored_layers"] == ["lm_head", "model.layers.0.self_attn.o_proj"]

    theirs = loaded_by_transformers(tmp_path)
    ql.freeze(model, skip="o_proj")
    ql.revert(model)
    assert_same_tensors(theirs.state_dict(), model.state_dict())
    assert theirs.generation_config.max_new_tokens == 17


@pytest.mark.filterwarnings("ignore:save_fp8.*refuse it")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_empty_model_loads_and_gives_the_logits_of_converting_in_memory(kind, tmp_path, plain_device):
    model = language_model(kind, hidden_size=192, tie_word_embeddings=True).to(plain_device)
    save_fp8(model, tmp_path)
    load_fp8(loaded := empty_model(tmp_path), tmp_path, device=plain_device)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert config_in(tmp_path)["quantization_config"]["modules_to_not_convert"] == ["lm_head"]
    ql.convert(model, ql.BlockScaling(pow2=False))
    tokens = TOKENS.to(plain_device)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_keys_as_in_gpt2s_own_file(tmp_path):
    ql.freeze(model := language_model("gpt2"))
    tensors = {key: tensor.contiguous() for key, tensor in model.transformer.state_dict().items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    load_fp8(loaded := language_model("gpt2"), write_folder(tmp_path, tensors))
    assert_same_tensors(loaded.state_dict(), model.state_dict())


def test_a_new_head_on_a_loaded_body(tmp_path):
    save_fp8(model := language_model(), tmp_path)
    classifier = transformers.LlamaForSequenceClassification(model.config).bfloat16()
    with pytest.warns(UserWarning, match=r"lacks score\.weight; and it has lm_head\.weight"):
        load_fp8(classifier, tmp_path, strict=False)
    ql.freeze(model)
    assert_same_tensors(classifier.model.state_dict(), model.model.state_dict())


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_are_stored_one_by_one_under_their_published_names(kind, tmp_path):
    options, block, gate = EXPERTS[kind]
    model = language_model(kind, **options)
    with unchanged(model):
        save_fp8(model, tmp_path)
    stored, key = stored_in(tmp_path), f"model.layers.0.{block}.experts.10.{gate}.weight"
    assert len(fp8_keys(stored)) == 4 + 3 * 11
    routers = {f"model.layers.0.{name}.gate" for name in (block, "mlp")}
    assert set(config_in(tmp_path)["quantization_config"]["ignored_layers"]) == {"lm_head", *routers}
    expected = ql.BlockQuantizer(pow2=False).quantize(model.model.layers[0].mlp.experts.gate_up_proj[10].chunk(2)[0])
    assert torch.equal(expanded(stored[key], stored[f"{key}_scale_inv"]), expected.dequantize())

    load_fp8(loaded := empty_model(tmp_path), tmp_path)
    assert len(fp8_keys(loaded.state_dict())) == 4 + 2
    ql.revert(loaded)
    assert_same_tensors(loaded.state_dict(), loaded_by_transformers(tmp_path).state_dict())

    with unchanged(model), pytest.raises(ValueError, match="do not fit together"):
        load_fp8(model, write_folder(tmp_path, {name: stored[name] for name in stored if not name.startswith(key)}))


def test_deepseeks_routing_bias_stays_in_float32(tmp_path):
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 128, "first_k_dense_replace": 0}
    options = {
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        **experts,
    }
    model = language_model("deepseek_v3", **options)
    model.model.layers[0].mlp.gate.e_score_correction_bias = bias = 1 + torch.arange(8) / 4096
    save_fp8(model, tmp_path)
    for loaded in (empty_model(tmp_path), language_model("deepseek_v3", **options)):
        load_fp8(loaded, tmp_path)
        assert loaded.model.layers[0].mlp.gate.e_score_correction_bias.tolist() == bias.tolist()


def test_experts_can_be_skipped(tmp_path):
    save_fp8(language_model("mixtral", num_local_experts=2), tmp_path, skip="experts")
    assert len(fp8_keys(stored_in(tmp_path))) == 4
    assert "model.layers.0.mlp.experts" in config_in(tmp_path)["quantization_config"]["modules_to_not_convert"]


def test_adapters_are_refused_with_a_way_out_that_works(tmp_path):
    peft = pytest.importorskip("peft")
    ql.freeze(base := language_model())
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for given in (model, base):
        with pytest.raises(ql.UnsupportedError, match=r"revert.*merge_and_unload"):
            save_fp8(given, tmp_path)
    ql.revert(model)
    save_fp8(model.merge_and_unload(), tmp_path)
    assert len(fp8_keys(stored_in(tmp_path))) == 7
    with pytest.raises(ql.UnsupportedError, match="base model first"):
        load_fp8(peft.get_peft_model(language_model(), peft.LoraConfig(target_modules=["q_proj"])), tmp_path)
