"""`python -m quantlib quantize`."""

import json
import sys
import weakref
from pydoc_data.topics import topics
from unittest import mock

import pytest
import safetensors.torch
import torch

import quantlib as ql
from quantlib.checkpoint.load import load_fp8
from quantlib.checkpoint.save import save_fp8
from quantlib.checkpoint.tensor_file import TensorFile
from quantlib.cli import main
from tests.checkpoint.folders import (
    assert_same_tensors,
    config_in,
    empty_model,
    fp8_keys,
    language_model,
    loaded_by_transformers,
    stored_in,
)

transformers = pytest.importorskip("transformers")


@pytest.fixture
def quantize(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["quantize", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def source(tmp_path):
    language_model().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def change_weights(folder, changes):
    tensors = {key: tensor for key, tensor in (stored_in(folder) | changes).items() if tensor is not None}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("mixtral", {"num_local_experts": 2})])
def test_it_writes_what_save_fp8_does_and_transformers_loads_it(kind, options, quantize, tmp_path, plain_device):
    model, source, result = language_model(kind, **options), tmp_path / "source", tmp_path / "result"
    model.save_pretrained(source, max_shard_size=100_000)
    status, output, progress = quantize(source, result, "--device", plain_device, "--skip", "q_proj", "--skip", "k_*")
    assert status == 0
    assert "100%" in progress
    assert f"{len(fp8_keys(stored_in(result)))} of {len(stored_in(source))} tensors in FP8" in output
    assert "v_proj.weight are not stored in FP8, since vLLM and SGLang join them" in progress
    save_fp8(model, tmp_path / "saved", skip=("q_proj", "k_proj", "v_proj"))
    assert_same_tensors(stored_in(result), stored_in(tmp_path / "saved"))
    declared = config_in(tmp_path / "saved")["quantization_config"]
    assert config_in(result) == config_in(source) | {"quantization_config": declared}

    ql.freeze(model, skip=("q_proj", "k_proj", "v_proj"))
    ql.revert(model)
    ours, theirs = (each.model.layers[0].self_attn.state_dict() for each in (model, loaded_by_transformers(result)))
    assert_same_tensors(theirs, ours)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_that_transformers_reads_in_fp8_load_frozen_and_others_are_left(kind, quantize, tmp_path, plain_device):
    model, tokens = language_model(kind, num_local_experts=3, num_experts_per_tok=2), torch.arange(9).view(1, 9)
    model.save_pretrained(tmp_path / "source")
    status, _, notes = quantize(tmp_path / "source", tmp_path / "result", "--device", plain_device)
    assert (status, "experts are not stored in FP8" in notes) == (0, kind == "gpt_oss")
    load_fp8(loaded := empty_model(tmp_path / "result"), tmp_path / "result")
    assert len(fp8_keys(loaded.state_dict())) == 4 + 2 * (kind == "mixtral")
    ql.convert(model, ql.BlockScaling(pow2=False), skip="experts" if kind == "gpt_oss" else ())
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    ql.revert(loaded)
    assert_same_tensors(loaded_by_transformers(tmp_path / "result").state_dict(), loaded.state_dict())


def test_power_of_two_scales_are_those_of_block_scaling_and_load_with_it(quantize, source, tmp_path):
    assert quantize(source, tmp_path / "result", "--scales", "pow2")[0] == 0
    ql.freeze(model := transformers.AutoModelForCausalLM.from_pretrained(source), ql.BlockScaling())
    assert_same_tensors(stored_in(tmp_path / "result"), model.state_dict())
    load_fp8(loaded := empty_model(tmp_path / "result"), tmp_path / "result")
    assert {layer.recipe for layer in loaded.modules() if isinstance(layer, ql.Linear)} == {ql.BlockScaling()}


def test_it_says_which_scales_suit_which_reader(quantize, source, tmp_path, capsys):
    advice = "For vLLM, and for SGLang on Blackwell, use --scales pow2"
    assert advice in quantize(source, tmp_path / "result")[1]
    assert "scale_fmt" not in config_in(tmp_path / "result")["quantization_config"]
    assert advice not in quantize(source, tmp_path / "result", "--scales", "pow2")[1]
    assert config_in(tmp_path / "result")["quantization_config"]["scale_fmt"] == "ue8m0"
    with pytest.raises(SystemExit):
        quantize("--help")
    assert advice in " ".join(capsys.readouterr().out.split())


def test_it_copies_the_tokenizer_and_keeps_the_users_files(quantize, source, tmp_path):
    (result := tmp_path / "result").mkdir()
    for name in ("tokenizer.json", "merges.txt", "LICENSE", "README.md", "pytorch_model.bin", "other.safetensors"):
        (source / name).write_text("the model's")
    (source / "onnx").mkdir()
    for name in ("tokenizer.json", "README.md", "notes.txt"):
        (result / name).write_text("the user's")
    status, output, _ = quantize(source, result)
    assert status == 0
    assert "Not copied: README.md (already there), onnx/, other.safetensors, pytorch_model.bin." in output
    contents = {path.name: path.read_bytes() for path in result.iterdir()}
    assert contents.pop("generation_config.json") == (source / "generation_config.json").read_bytes()
    del contents["config.json"], contents["model.safetensors"]
    assert contents == dict.fromkeys(("tokenizer.json", "merges.txt", "LICENSE"), b"the model's") | dict.fromkeys(
        ("README.md", "notes.txt"), b"the user's"
    )


def test_it_holds_one_shard_and_not_the_model(quantize, tmp_path):
    """Nothing but the last MLP is quantized, so what is held is what was read."""
    language_model(num_hidden_layers=12).save_pretrained(tmp_path / "source")
    tensors, held, read = [], [], TensorFile.read

    def watched(*arguments):
        tensors.append(weakref.ref(tensor := read(*arguments)))
        held.append(sum(reference().nbytes for reference in tensors if reference() is not None))
        return tensor

    skips = [word for glob in ("layers.?", "layers.10", "self_attn") for word in ("--skip", glob)]
    with mock.patch.object(TensorFile, "read", watched):
        assert quantize(tmp_path / "source", tmp_path / "result", "--shard-size", 1, *skips)[0] == 0
    assert len(list((tmp_path / "result").glob("*.safetensors"))) == 4
    assert 0.5e6 < max(held) < 1.2e6


def test_a_config_from_windows_that_names_code_and_kernels_runs_neither(quantize, source, tmp_path):
    (source / "custom.py").write_text("raise SystemExit('ran')")
    change_config(source, auto_map={"AutoConfig": "custom.Config"}, attn_implementation="no such kernel", note="café")
    text = json.dumps(config_in(source), indent=2, ensure_ascii=False)
    (source / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert quantize(source, tmp_path / "result")[0] == 0
    assert config_in(tmp_path / "result")["note"] == "café"


def test_tensors_that_the_model_lacks_are_kept_and_declared_unquantized(quantize, source, tmp_path):
    change_weights(source, {"draft.proj.weight": torch.ones(4, 4)})
    assert "strict=False" in quantize(source, result := tmp_path / "result")[2]
    assert stored_in(result)["draft.proj.weight"].tolist() == [[1] * 4] * 4
    assert config_in(result)["quantization_config"]["ignored_layers"] == ["draft.proj", "lm_head"]


UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"


@pytest.mark.parametrize(
    ("config", "weights", "options", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, (), "already quantized"),
        ({}, {UP: torch.ones(256, 128).to(torch.float8_e4m3fn)}, (), "already quantized"),
        ({}, {UP: torch.eye(256, 128) / torch.ones(256, 128).triu(-254)}, (), f"{UP} holds inf or NaN"),
        ({}, {NORM: torch.full((128,), torch.inf)}, (), f"{NORM} holds inf or NaN"),
        ({}, {UP: None}, (), f"lacks {UP}"),
        ({"intermediate_size": 128}, {}, (), "gives shape"),
        ({"hidden_size": "wide"}, {}, (), "cannot build a model"),
        ({"hidden_act": "SILU"}, {}, (), "unknown value 'SILU'"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, {}, (), "own code is never run"),
        ({"architectures": ["pipeline"]}, {}, (), "no class for"),
        ({}, {}, ("--skip", "up_porj"), "'up_porj' matches no name"),
        ({}, {}, ("--skip", "*"), "no layer to store"),
    ],
)
def test_a_bad_source_is_one_line_and_writes_nothing(config, weights, options, message, quantize, source, tmp_path):
    change_config(source, **config)
    change_weights(source, weights)
    status, output, errors = quantize(source, tmp_path / "result", *options)
    assert (status, output) == (1, "")
    assert message in errors.splitlines()[-1]
    assert not list(tmp_path.glob("result/*"))


def test_bad_places_are_refused(quantize, source, tmp_path):
    (alias := tmp_path / "alias").symlink_to(source)
    assert "is the source" in quantize(source, alias)[2]
    assert "snapshot_download" in quantize("Qwen/Qwen3-8B", tmp_path / "result")[2]
    assert "is a file" in quantize(source, source / "config.json")[2]
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert "Use --device cpu" in quantize(source, tmp_path / "result", "--device", "cuda")[2]


def test_it_keeps_what_an_old_destination_could_not_get_back(quantize, source, tmp_path):
    language_model().save_pretrained(wide := tmp_path / "wide")
    (project := tmp_path / "project").mkdir()
    (project / "config.json").write_text('{"lr": 1}')
    fp8 = tmp_path / "fp8"
    assert quantize(source, fp8)[0] == 0
    (fp8 / "special_tokens_map.json").write_text("{}")
    for folder, message in ((wide, "not quantized"), (project, "not a model's"), (fp8, "special_tokens_map.json from")):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        status, _, error = quantize(source, folder)
        assert (status, message in error) == (1, True)
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_it_names_the_weights_that_it_leaves_behind(quantize, source, tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (source / name).write_text("{}")
    assert "Not copied: adapter_config.json, adapter_model.safetensors." in quantize(source, tmp_path / "result")[1]
    assert not list((tmp_path / "result").glob("adapter*"))


def test_an_old_transformers_is_named(quantize, source, tmp_path):
    with mock.patch.object(sys.modules["transformers"], "__version__", "5.0.0"):
        assert "5.17 or later, not 5.0.0" in quantize(source, tmp_path / "result")[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_model_keeps_its_loss_and_gives_the_logits_of_converting_in_memory(name, quantize, tmp_path):
    hub, files = pytest.importorskip("huggingface_hub"), ["config.json", "model.safetensors", "tokenizer.json"]
    try:
        source = hub.snapshot_download(name, allow_patterns=files, etag_timeout=10)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
    except OSError:
        pytest.skip(f"{name} is neither cached nor reachable")
    assert quantize(source, tmp_path, "--device", "cpu")[0] == 0
    load_fp8(loaded := empty_model(tmp_path), tmp_path, fuse=())
    manual = "\n".join(topics[name] for name in sorted(topics))[:40_000]
    rows = (
        transformers.AutoTokenizer.from_pretrained(tmp_path)(manual, return_tensors="pt")
        .input_ids[0, :6144]
        .view(6, 1, -1)
    )
    with torch.no_grad():
        original, result = (sum(each(row, labels=row).loss for row in rows) for each in (model, loaded))
        ql.convert(model, ql.BlockScaling(pow2=False), fuse=())
        assert torch.equal(loaded(rows[0]).logits, model(rows[0]).logits)
    assert 0 < abs(result / original - 1) < 0.01
