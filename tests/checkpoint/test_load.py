"""`load_fp8`, on folders that other tools wrote."""

import json

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.checkpoint.load import load_fp8
from quantlib.formats import E5M2
from tests.checkpoint.folders import (
    BLOCK_WEIGHTS,
    COMPRESSED,
    DEEPSEEK,
    DYNAMIC_ACTIVATIONS,
    assert_same_tensors,
    expanded,
    fp8_weight,
    network,
    network_tensors,
    unchanged,
    write_folder,
)
from tests.support.data import relative_error
from tests.support.training import expect_gemms

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("start", ["stock", "converted", "frozen", "meta", "frozen meta", "compiled"])
def test_bytes_and_scales_are_kept_and_run_in_fp8(start, tmp_path, plain_device):
    tensors = network_tensors()
    model = network().to("meta" if "meta" in start else plain_device)
    if "frozen" in start:
        ql.freeze(model)
    elif start == "converted":
        ql.convert(model)
    given = torch.compile(model, backend="eager") if start == "compiled" else model
    load_fp8(given, write_folder(tmp_path, tensors, sharded=True), device=plain_device if "meta" in start else None)
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert_same_tensors(model.state_dict(), tensors)
    assert {parameter.device.type for parameter in model.parameters()} == {plain_device.type}

    wide = {key: expanded(tensors[key], tensors.pop(f"{key}_scale_inv")) for key in ("0.weight", "2.weight")}
    (reference := network()).load_state_dict(tensors | wide)
    x = torch.randn(9, 130)
    with expect_gemms(2):
        assert relative_error(model(x.to(plain_device)).cpu(), reference(x)) < 0.08


def test_parameters_keep_their_identity_and_dtype_and_follow_the_device(tmp_path, plain_device):
    tensors, model = network_tensors(), network().bfloat16()
    bias = model[0].bias
    load_fp8(model, str(write_folder(tmp_path, tensors)), device=plain_device)
    assert model[0].bias is bias
    assert torch.equal(bias.cpu(), tensors["0.bias"].bfloat16())
    assert (model[0].weight.dtype, model[0].weight_scale_inv.dtype) == (torch.bfloat16, torch.float32)
    assert {parameter.device.type for parameter in model.parameters()} == {plain_device.type}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8], ids=str)
def test_scales_in_each_format(dtype, tmp_path):
    exponents = torch.tensor([[-14, -1], [0, 9]])
    stored = (exponents + 127 if dtype == torch.uint8 else 2.0**exponents).to(dtype)
    load_fp8(model := network(), write_folder(tmp_path, network_tensors() | {"0.weight_scale_inv": stored}))
    assert model.state_dict()["0.weight_scale_inv"].tolist() == [[2**-14, 0.5], [1, 512]]


@pytest.mark.parametrize("sharded", [False, True])
def test_the_layout_of_compressed_tensors(sharded, tmp_path):
    tensors = network_tensors()
    renamed = {key.removesuffix("_inv"): tensor for key, tensor in tensors.items()}
    load_fp8(model := network(), write_folder(tmp_path, renamed, COMPRESSED, sharded))
    assert_same_tensors(model.state_dict(), tensors)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_json_as_editors_save_it(encoding, newline, tmp_path):
    write_folder(tmp_path, tensors := network_tensors(), sharded=True)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline=newline)
    load_fp8(model := network(), tmp_path)
    assert_same_tensors(model.state_dict(), tensors)


def test_a_folder_of_links_as_in_the_hugging_face_cache(tmp_path):
    blobs = write_folder(tmp_path / "blobs", tensors := network_tensors(), sharded=True)
    (snapshot := tmp_path / "snapshot").mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    load_fp8(model := network(), snapshot)
    assert_same_tensors(model.state_dict(), tensors)


def assert_refused(folder, error, message, model=None):
    model = model or network()
    with unchanged(model), pytest.raises(error, match=message):
        load_fp8(model, folder)


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("2.weight_scale_inv", None, ValueError, "2.weight in .* its scales.* are missing"),
        ("2.weight_scale_inv", torch.ones(2, 5), ValueError, r"shape \(2, 5\).*need \(5, 2\)"),
        ("2.weight_scale_inv", torch.ones(()), ValueError, r"shape \(\)"),
        ("2.weight_scale_inv", torch.ones(5, 2, dtype=torch.int32), ValueError, "is int32"),
        ("2.weight_scale_inv", torch.full((5, 2), torch.nan), ValueError, "NaN scale"),
        ("2.weight_scale_inv", torch.full((5, 2), 255, dtype=torch.uint8), ValueError, "NaN scale"),
        ("2.weight_scale_inv", -torch.ones(5, 2), ValueError, "negative"),
        ("2.weight", torch.ones(576, 192).to(E5M2), ql.UnsupportedError, "E5M2"),
        ("2.weight", torch.ones(576, 192), ValueError, "has 2.weight_scale_inv, for which"),
        ("3.weight", torch.ones(3, 576, dtype=torch.int8), ValueError, "is int8"),
        ("3.bias", torch.ones(1), ValueError, r"3.bias gives shape \(1,\)"),
        ("3.bias", None, ValueError, "lacks 3.bias"),
        ("4.bias", torch.ones(3), ValueError, "has 4.bias"),
    ],
)
def test_a_bad_tensor_leaves_the_model_untouched(key, value, error, message, tmp_path):
    tensors = {key: tensor for key, tensor in (network_tensors() | {key: value}).items() if tensor is not None}
    assert_refused(write_folder(tmp_path, tensors), error, message)


def compressed(**changes):
    return COMPRESSED | {
        "config_groups": {"good": {"weights": BLOCK_WEIGHTS}, "bad": {"weights": BLOCK_WEIGHTS | changes}}
    }


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (DEEPSEEK | {"weight_block_size": [64, 64]}, r"\[64, 64\], but quantlib needs \[128, 128\]"),
        (DEEPSEEK | {"fmt": "e5m2"}, '"fmt": "e5m2"'),
        ({"quant_method": "awq"}, "awq"),
        (compressed(strategy="group"), "group"),
        (compressed(symmetric=False), "symmetric"),
        (compressed(block_structure=[1, 32]), r"\[1, 32\]"),
        (compressed(type="int"), '"int"'),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_kinds_of_quantization_are_refused(quantization, message, tmp_path):
    assert_refused(write_folder(tmp_path, network_tensors(), quantization), ql.UnsupportedError, message)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (SHARD, lambda content: content[:-1], ValueError, f"{SHARD} is not a whole"),
        (SHARD, None, FileNotFoundError, SHARD),
        (INDEX, None, FileNotFoundError, "has neither"),
        (INDEX, lambda content: content[:-9], ValueError, "index.json is not valid JSON.*line"),
        (INDEX, lambda _: b'{"weight_map": ["a"]}', ValueError, "weight_map"),
        (INDEX, lambda content: content.replace(b"3.bias", b"9.bias"), ValueError, "lists 9.bias"),
        ("config.json", None, FileNotFoundError, "no config.json"),
        ("config.json", lambda _: b"{}", ValueError, "not an FP8 folder"),
        ("config.json", lambda content: b"[" + content + b"]", ValueError, "one JSON object"),
        ("config.json", lambda content: content.replace(b'"fmt"', b'"fmt": 1, "fmt"'), ValueError, "two values"),
    ],
)
def test_a_bad_file_leaves_the_model_untouched(name, change, error, message, tmp_path):
    path = write_folder(tmp_path, network_tensors(), sharded=True) / name
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))
    assert_refused(tmp_path, error, message)


@pytest.mark.parametrize("way", ["../{name}", "a/../../{name}", "..\\{name}", "{parent}/{name}"])
def test_an_index_may_not_point_outside_its_folder(way, tmp_path):
    folder = write_folder(tmp_path / "model", network_tensors(), sharded=True)
    (folder / SHARD).rename(tmp_path / SHARD)
    outside = json.dumps(way.format(name=SHARD, parent=tmp_path))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(f'"{SHARD}"', outside))
    assert_refused(folder, ValueError, "points outside its folder")


def test_hub_names_files_and_pickles_are_refused_with_the_way_out(tmp_path):
    assert_refused("Qwen/Qwen3-8B-FP8", FileNotFoundError, r"snapshot_download\('Qwen/Qwen3-8B-FP8'\)")
    weights = write_folder(tmp_path, network_tensors()) / "model.safetensors"
    assert_refused(weights, NotADirectoryError, "Name the folder")
    weights.rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, FileNotFoundError, "pytorch_model.bin is a pickle.*save_pretrained")


def test_a_recipe_that_cannot_use_the_weights_is_refused_first(tmp_path):
    ql.convert((model := network())[2], ql.RowScaling())
    assert_refused(write_folder(tmp_path, network_tensors()), ql.UnsupportedError, "Use BlockScaling", model)


def test_without_strict_the_rest_loads_with_a_warning(tmp_path):
    tensors, model = network_tensors(), network()
    expected = tensors | {"3.bias": model[3].bias.detach().clone()}
    tensors["4.bias"] = tensors.pop("3.bias")
    with pytest.warns(UserWarning, match="lacks 3.bias; and it has 4.bias"):
        load_fp8(model, write_folder(tmp_path, tensors), strict=False)
    assert_same_tensors(model.state_dict(), expected)


def test_nothing_is_left_on_the_meta_device(tmp_path):
    (model := network()).register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    assert_refused(write_folder(tmp_path, network_tensors()), ValueError, "table would stay.*init_empty_weights", model)


def test_tied_weights_need_one_value(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    tensors = {"2.weight": torch.randn(5, 4), **fp8_weight("1.weight", 4, 4)}
    assert_refused(write_folder(tmp_path, tensors | {"0.weight": torch.ones(5, 4)}), ValueError, "ties them", model)
    load_fp8(model, write_folder(tmp_path, tensors))
    assert model[2].weight is model[0].weight
    assert torch.equal(model[0].weight, tensors["2.weight"])


def test_an_fp8_tensor_outside_a_linear_layer_is_dequantized_with_a_warning(tmp_path):
    tensors = fp8_weight("weight", 192, 130)
    with pytest.warns(UserWarning, match="weight load dequantized"):
        load_fp8(table := nn.Embedding(192, 130), write_folder(tmp_path, tensors))
    assert torch.equal(table.weight, expanded(*tensors.values()))


def test_a_model_from_inference_mode_loads_only_there(tmp_path):
    with torch.inference_mode():
        model = network()
    with pytest.raises(ValueError, match="built under inference_mode"):
        load_fp8(model, write_folder(tmp_path, tensors := network_tensors()))
    with torch.inference_mode():
        load_fp8(model, tmp_path)
    assert_same_tensors(model.state_dict(), tensors)


@pytest.mark.parametrize("activations", [DYNAMIC_ACTIVATIONS, {"input_activations": None}], ids=["W8A8", "W8A16"])
def test_only_a_weight_only_folder_warns_that_activations_are_quantized(tmp_path, recwarn, activations):
    groups = {"config_groups": {"group_0": {"weights": BLOCK_WEIGHTS} | activations}}
    write_folder(tmp_path, network_tensors(), COMPRESSED | groups)
    load_fp8(network(), tmp_path)
    said = [warning for warning in recwarn if "quantizes only its weights" in str(warning.message)]
    assert len(said) == (activations is not DYNAMIC_ACTIVATIONS)
