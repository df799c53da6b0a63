"""What `load_fp8` restores besides the weights, as `from_pretrained` does."""

import json

import pytest
import torch

import quantlib as ql
from tests.checkpoint.folders import (
    config_in,
    empty_model,
    language_model,
    loaded_by_transformers,
    network,
    network_tensors,
    unchanged,
    write_folder,
)

transformers = pytest.importorskip("transformers")
FILE = "generation_config.json"
SETTINGS = {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6, "top_k": 20}


def settings_of(model):
    return {key: getattr(model.generation_config, key) for key in SETTINGS}


@pytest.mark.parametrize("save", [ql.save_fp8, lambda model, folder: model.save_pretrained(folder)])
def test_generation_settings_survive_a_load_and_a_save(tmp_path, save):
    model = language_model()
    model.generation_config.update(**SETTINGS, compile_config=transformers.CompileConfig())
    ql.save_fp8(model, tmp_path)
    ql.load_fp8(loaded := empty_model(tmp_path), tmp_path)
    assert settings_of(loaded) == SETTINGS
    assert loaded.generation_config.to_diff_dict() == loaded_by_transformers(tmp_path).generation_config.to_diff_dict()
    save(loaded, tmp_path)
    assert SETTINGS.items() <= json.loads((tmp_path / FILE).read_text()).items()


def test_an_older_folder_has_them_in_its_config(tmp_path):
    ql.save_fp8(language_model(), tmp_path)
    (tmp_path / FILE).unlink()
    (tmp_path / "config.json").write_text(json.dumps(config_in(tmp_path) | SETTINGS))
    loaded = empty_model(tmp_path)
    loaded.generation_config.max_new_tokens = 9
    ql.load_fp8(loaded, tmp_path)
    assert settings_of(loaded) == settings_of(loaded_by_transformers(tmp_path)) == SETTINGS
    assert loaded.generation_config.max_new_tokens == 9


@pytest.mark.parametrize("text", ["{", '{"max_new_tokens": -1}', '{"max_new_tokens": "many"}'])
def test_bad_settings_leave_the_model_as_it_was(tmp_path, text):
    ql.save_fp8(language_model(), tmp_path)
    (tmp_path / FILE).write_text(text)
    with unchanged(model := language_model()), pytest.raises(ValueError, match=rf"{FILE}.*Correct"):
        ql.load_fp8(model, tmp_path)


def test_a_part_that_generates_keeps_its_own_settings(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 8, "num_codebooks": 2}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    codec = {"model_type": "mimi", "num_hidden_layers": 0, "num_filters": 2, "num_quantizers": 2, "codebook_size": 8}
    config = transformers.CsmConfig(
        **sizes, text_vocab_size=8, depth_decoder_config=sizes | {"backbone_hidden_size": 128}, codec_config=codec
    )
    model, loaded = (transformers.CsmForConditionalGeneration(config) for _ in range(2))
    model.depth_decoder.generation_config.update(**SETTINGS)
    ql.freeze(model, skip=["codec_model", "depth_decoder"], fuse=())
    ql.save_fp8(model, tmp_path)
    assert json.loads((tmp_path / FILE).read_text())["depth_decoder_top_k"] == 20
    ql.load_fp8(loaded, tmp_path, fuse=())
    assert (settings_of(loaded.depth_decoder), settings_of(loaded)) == (SETTINGS, settings_of(model))
    assert not hasattr(loaded.generation_config, "depth_decoder_top_k")


def test_dropout_is_off_where_from_pretrained_turns_it_off(tmp_path):
    ql.save_fp8(model := language_model(attention_dropout=0.5).train(), tmp_path / "llama")
    ql.load_fp8(model, tmp_path / "llama")
    tokens = torch.arange(8)[None]
    assert torch.equal(model(tokens).logits, model(tokens).logits)
    ql.load_fp8(plain := network(), write_folder(tmp_path / "plain", network_tensors()))
    assert plain.training
