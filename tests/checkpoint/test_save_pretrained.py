"""`save_pretrained` of a model with frozen layers: what it writes loads right or is refused."""

import functools
import inspect
import os
import pickle
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib._pickles import _save_stacked
from tests.checkpoint.folders import (
    DEEPSEEK,
    assert_same_tensors,
    config_in,
    dequantized_state,
    empty_model,
    files_in,
    fp8_keys,
    language_model,
    loaded_by_transformers,
    stored_in,
    unchanged,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:save_")

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def frozen():
    ql.freeze(model := language_model())
    return model


def assert_loads_right(folder, model):
    assert_same_tensors(loaded_by_transformers(folder).state_dict(), dequantized_state(model))
    ql.load_fp8(loaded := empty_model(folder), folder)
    assert_same_tensors(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("part", ["", "model", "model.layers", "model.layers.0.mlp.down_proj"])
def test_the_label_follows_from_whatever_part_is_frozen(part, tmp_path):
    model = language_model(tie_word_embeddings=True)
    ql.freeze(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    assert_loads_right(tmp_path, model)
    assert "lm_head.weight" not in stored_in(tmp_path)
    assert len(config_in(tmp_path)["quantization_config"]["ignored_layers"]) == (7 if "down" in part else 1)
    assert not hasattr(model.config, "quantization_config")
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_models_that_share_a_config_each_get_their_own_label(frozen, tmp_path):
    student = type(frozen)(frozen.config)
    assert student.config is frozen.config
    ql.freeze(student)
    ql.revert(student)
    for model, name in ((frozen, "teacher"), (student, "student")):
        model.save_pretrained(tmp_path / name)
    assert_loads_right(tmp_path / "teacher", frozen)
    assert "quantization_config" not in config_in(tmp_path / "student")


def test_a_config_that_is_saved_after_its_model_still_describes_the_weights(frozen, tmp_path):
    frozen.save_pretrained(fp8 := tmp_path / "fp8")
    frozen.config.use_cache = False
    frozen.config.save_pretrained(fp8)
    assert_loads_right(fp8, frozen)
    assert (config_in(fp8)["use_cache"], hasattr(frozen.config, "quantization_config")) == (False, False)

    ql.load_fp8(model := empty_model(fp8), fp8)
    ql.revert(model)
    model.save_pretrained(tmp_path / "wide")
    model.config.save_pretrained(tmp_path / "wide")
    assert "quantization_config" not in config_in(tmp_path / "wide")


def test_a_state_dict_that_was_cast_is_saved_in_fp8_or_refused(frozen, tmp_path):
    state = {key: tensor.float() if "proj" in key else tensor for key, tensor in frozen.state_dict().items()}
    frozen.save_pretrained(tmp_path, state_dict=state)
    assert_loads_right(tmp_path, frozen)
    with pytest.raises(ValueError, match="does not hold the FP8 values"):
        frozen.save_pretrained(tmp_path, state_dict=state | {UP: frozen.get_parameter(UP).clone()})


def test_a_stock_model_replaces_an_fp8_one_whole(frozen, tmp_path):
    frozen.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="other weights"):
        (stock := language_model()).save_pretrained(tmp_path, variant="wide")
    stock.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_tensors(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())


def test_the_trained_layers_of_a_partly_frozen_folder_are_not_rounded(tmp_path):
    ql.freeze((model := language_model()).model.layers[0].mlp)
    for _ in range(2):
        model.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match=r"k_proj\.weight in high precision"):
        ql.save_fp8(language_model(), tmp_path)
    assert_loads_right(tmp_path, model)


@pytest.mark.parametrize("saved", ["", "model"])
def test_another_class_that_opens_the_folder_gets_fp8_layers_for_fp8_weights_alone(saved, tmp_path):
    """As on a GPU, where transformers does not dequantize."""
    ql.freeze(model := language_model(tie_word_embeddings=True), skip="o_proj")
    model.get_submodule(saved).save_pretrained(tmp_path)
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    with mock.patch.object(quantizer, "validate_environment"):
        loaded = (type(model) if saved else type(model.model)).from_pretrained(tmp_path)
    scaled = {key.split(".")[-2] for key in loaded.state_dict() if key.endswith("_scale_inv")}
    assert scaled == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}


def test_a_folder_of_stacked_experts_has_the_names_that_trainer_resumes_from(tmp_path):
    ql.freeze(model := language_model("mixtral", num_local_experts=2, intermediate_size=72))
    with pytest.warns(UserWarning, match="stacked"):
        model.save_pretrained(tmp_path)
    assert stored_in(tmp_path).keys() == model.state_dict().keys()


def test_other_models_get_the_stock_method(frozen, tmp_path):
    stock = inspect.unwrap(transformers.PreTrainedModel.save_pretrained)
    ql.freeze(frozen)
    assert transformers.PreTrainedModel.save_pretrained.__wrapped__ is stock
    assert list(inspect.signature(frozen.save_pretrained).parameters)[:3] == [
        "save_directory",
        "is_main_process",
        "state_dict",
    ]
    model = language_model(quantization_config={"quant_method": "gptq", "bits": 4})
    stock(model, tmp_path / "stock")
    model.save_pretrained(tmp_path / "ours")
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "stock")


def test_a_label_from_the_folder_that_was_loaded_does_not_outlive_the_fp8_weights(frozen, tmp_path):
    ql.save_fp8(frozen, source := tmp_path / "source")
    ql.load_fp8(model := empty_model(source), source)
    ql.revert(model)
    for _ in range(2):  # With no FP8 to write, it replaces what the stock method would.
        model.save_pretrained(tmp_path)
    assert "quantization_config" not in config_in(tmp_path)
    assert_same_tensors(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
    with pytest.raises(FileExistsError, match="describe wrongly"):
        model.save_pretrained(source, variant="bf16")
    ql.save_fp8(model, source, skip="mlp")
    assert len(config_in(source)["quantization_config"]["ignored_layers"]) == 4


def test_a_label_in_the_text_config_goes_too(frozen, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = language_model(quantization_config=DEEPSEEK).config
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(vision_config=vision, text_config=text))
    model.save_pretrained(tmp_path / "wide")
    assert "quantization_config" not in (tmp_path / "wide" / "config.json").read_text()
    with pytest.warns(UserWarning, match="vision towers"):
        ql.save_fp8(model, tmp_path)
    assert "quantization_config" not in config_in(tmp_path)["text_config"]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_that_from_pretrained_dequantized_is_exported(kind, tmp_path):
    ql.save_fp8(language_model(kind), tmp_path)
    model = loaded_by_transformers(tmp_path)
    ql.save_fp8(model, tmp_path / "exported")
    ql.freeze(model)
    model.save_pretrained(tmp_path / "saved")
    for name in ("exported", "saved"):
        assert_loads_right(tmp_path / name, model)


def test_shards_replace_a_single_file_and_other_files_stay(frozen, tmp_path):
    frozen.save_pretrained(tmp_path)
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "optimizer.pt").write_text("the trainer's")
    frozen.save_pretrained(str(tmp_path), max_shard_size=20_000)
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "optimizer.pt").exists()
    assert_loads_right(tmp_path, frozen)


def test_a_variant(frozen, tmp_path):
    for size in (20_000, "1GB"):
        frozen.save_pretrained(tmp_path, variant="fp8", max_shard_size=size)
    assert files_in(tmp_path).keys() == {"config.json", "generation_config.json", "model.fp8.safetensors"}
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = type(frozen).from_pretrained(tmp_path, variant="fp8", quantization_config=dequantizing)
    assert_same_tensors(loaded.state_dict(), dequantized_state(frozen))


def test_only_the_main_process_writes(frozen, tmp_path):
    frozen.save_pretrained(tmp_path, False)
    with (
        mock.patch("torch.distributed.is_initialized", return_value=True),
        mock.patch("torch.distributed.get_rank", return_value=1),
        mock.patch("filelock.FileLock", side_effect=AssertionError("rank 0 holds the lock")),
    ):
        frozen.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@mock.patch.dict(os.environ)
def test_trainer_saves_and_resumes(tmp_path, request):
    request.addfinalizer(functools.partial(pytest.importorskip("accelerate.state").AcceleratorState._reset_state, True))

    def train(steps, resume):
        ql.freeze(model := language_model())
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=steps, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
        )
        rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        return model

    first, second = train(1, False), train(2, True)
    assert torch.equal(first.state_dict()[UP].float(), second.state_dict()[UP].float())
    assert_loads_right(tmp_path / "checkpoint-1", first)
    assert_loads_right(tmp_path, second)


@mock.patch.dict(os.environ)
@pytest.mark.parametrize("skip", [(), "experts"], ids=["routers", "routers and experts"])
@pytest.mark.parametrize("shard", ["1GB", "300KB"])
def test_trainer_resumes_what_transformers_renames_on_saving(tmp_path, request, skip, shard):
    request.addfinalizer(functools.partial(pytest.importorskip("accelerate.state").AcceleratorState._reset_state, True))

    def train(resume):
        torch.manual_seed(0)
        ql.freeze(model := language_model("mixtral", num_local_experts=4), skip=skip)
        model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=shard)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True
        )
        rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
        transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
        return model.state_dict()

    uninterrupted = train(False)
    assert "model.layers.0.block_sparse_moe.gate.weight" in stored_in(tmp_path / "checkpoint-1")
    assert_same_tensors(train(str(tmp_path / "checkpoint-1")), uninterrupted)


def test_load_state_dict_takes_no_other_names_than_those_that_are_saved(frozen):
    ql.freeze(other := language_model())
    before = {key: tensor.clone() for key, tensor in frozen.state_dict().items()}
    nn.init.zeros_(other.model.norm.weight)
    frozen.load_state_dict(other.model.state_dict(), strict=False)
    assert_same_tensors(frozen.state_dict(), before)


def test_another_bases_load_state_dict_still_runs(frozen):
    own = type("Own", (nn.Module,), {"load_state_dict": lambda self, state: "its own"})
    frozen.__class__ = type("Both", (type(frozen), own), {})
    assert frozen.load_state_dict({}) == "its own"


def test_the_label_follows_from_a_given_state_dict(frozen, tmp_path):
    frozen.save_pretrained(tmp_path / "wide", state_dict=dequantized_state(frozen))
    assert "quantization_config" not in config_in(tmp_path / "wide")
    language_model().save_pretrained(tmp_path, True, state := frozen.state_dict())
    assert_loads_right(tmp_path, frozen)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=f"{UP} in FP8 without"):
        frozen.save_pretrained(tmp_path, state_dict={key: state[key] for key in state if key != f"{UP}_scale_inv"})
    with pytest.raises(ql.UnsupportedError, match=r"\(256, 2\).*128x128.*revert"):
        frozen.save_pretrained(tmp_path, state_dict=state | {f"{UP}_scale_inv": torch.ones(256, 2)})
    assert files_in(tmp_path) == before


def test_a_frozen_weight_that_transformers_joins_to_another_is_refused_with_a_way_out(tmp_path):
    ql.freeze(model := language_model("hrm_text", head_dim=64, pad_token_id=None))
    with pytest.raises(ql.UnsupportedError, match=r"rearranges them.*save_fp8"):
        model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="rearranges them"):
        ql.save_fp8(model, tmp_path)
    ql.load_fp8(loaded := type(model)(model.config).bfloat16(), tmp_path)
    assert_same_tensors(dequantized_state(loaded), dequantized_state(model))


def test_sharded_tensors_and_a_second_kind_of_quantization_are_refused(frozen, tmp_path):
    shard = mock.Mock(spec=pytest.importorskip("torch.distributed.tensor").DTensor)
    with pytest.raises(ql.UnsupportedError, match=r"lm_head\.weight are sharded"):
        frozen.save_pretrained(tmp_path, state_dict=frozen.state_dict() | {"lm_head.weight": shard})
    frozen.hf_quantizer = object()
    with pytest.raises(ql.UnsupportedError, match="only one kind"):
        frozen.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_with_adapters(frozen, tmp_path):
    peft = pytest.importorskip("peft")
    frozen.save_pretrained(tmp_path / "before")
    adapted = peft.get_peft_model(frozen, peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    state = frozen.state_dict()
    base = {key.replace(".base_layer", ""): tensor for key, tensor in state.items() if "lora_" not in key}
    frozen.save_pretrained(tmp_path / "base", state_dict=base)
    assert files_in(tmp_path / "base") == files_in(tmp_path / "before")

    frozen.save_pretrained(tmp_path / "part", state_dict={key: state[key] for key in state if "lora_" in key})
    assert "quantization_config" not in config_in(tmp_path / "part")

    with pytest.warns(UserWarning, match="base_layer.weight have no place.*load_state_dict"):
        frozen.save_pretrained(tmp_path / "all")
    assert_same_tensors(stored_in(tmp_path / "all"), state)
    with pytest.raises(ValueError, match="load_fp8"):
        loaded_by_transformers(tmp_path / "all")

    adapted.unload().add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    frozen.save_pretrained(tmp_path / "adapter")
    assert "config.json" not in files_in(tmp_path / "adapter")
    assert not fp8_keys(stored_in(tmp_path / "adapter"))


def test_nothing_is_uploaded_without_its_label(frozen, tmp_path):
    def upload(folder, *_, **__):
        assert_loads_right(Path(folder), frozen)
        return "uploaded"

    with (
        mock.patch("huggingface_hub.HfApi.create_repo"),
        mock.patch("transformers.utils.hub.create_and_tag_model_card"),
        mock.patch.object(type(frozen), "_upload_modified_files", side_effect=upload),
    ):
        with pytest.raises(ql.UnsupportedError, match=r"model\.push_to_hub"):
            frozen.save_pretrained(tmp_path, push_to_hub=True)
        assert frozen.push_to_hub("someone/model") == "uploaded"


def test_a_model_as_earlier_releases_pickled_it(frozen, tmp_path):
    frozen.save_pretrained = functools.partial(_save_stacked, frozen)
    frozen.config.quantization_config = DEEPSEEK | {"scale_fmt": "stacked experts, which only quantlib.load_fp8 reads"}
    (model := pickle.loads(pickle.dumps(frozen))).save_pretrained(tmp_path)
    assert_loads_right(tmp_path, model)
    ql.revert(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in config_in(tmp_path)


def diffusion_model():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4, "norm_num_groups": 1}
    return pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes, num_embeds_ada_norm=3)


def hub_model():
    class Network(nn.Module, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

    return Network()


@pytest.mark.parametrize("build", [diffusion_model, hub_model])
def test_libraries_that_would_drop_the_scales_refuse_and_both_ways_out_work(build, tmp_path):
    ql.freeze(model := build())
    with pytest.raises(ql.UnsupportedError, match=r"save_fp8.*load_fp8.*revert"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())

    ql.save_fp8(model, exported := tmp_path / "exported")
    ql.load_fp8(loaded := build(), exported)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    with pytest.raises((OSError, ValueError)):
        type(model).from_pretrained(exported)

    ql.revert(model)
    model.save_pretrained(tmp_path)
    assert_same_tensors(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("partly_frozen", [False, True])
def test_a_layer_that_is_not_frozen_refuses_fp8_values_even_if_the_load_is_not_strict(partly_frozen):
    ql.freeze(saved := language_model())
    model = language_model()
    if partly_frozen:
        ql.freeze(model, skip="q_proj")
    with unchanged(model), pytest.raises(TypeError, match=r"self_attn\.q_proj\.weight is FP8.*quantlib\.freeze"):
        model.load_state_dict(saved.state_dict(), strict=False)


def test_a_stock_model_takes_fp8_values_that_have_no_scales():
    ql.freeze(language_model())
    model = language_model()
    state = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in model.state_dict().items()}
    model.load_state_dict(state)
    assert torch.equal(model.lm_head.weight, state["lm_head.weight"].bfloat16())
