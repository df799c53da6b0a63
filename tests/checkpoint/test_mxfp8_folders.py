"""`load_fp8` on MXFP8 folders, and the export of models that hold or run MXFP8."""

import copy

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.formats import E4M3
from tests.checkpoint.folders import (
    DYNAMIC_ACTIVATIONS,
    assert_only_load_fp8_reads,
    assert_same_tensors,
    empty_model,
    fp8_weight,
    language_model,
    loaded_by_transformers,
    network,
    network_tensors,
    stored_in,
    unchanged,
    write_folder,
)
from tests.support.data import relative_error

GROUPS = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
TOKENS = torch.arange(12).view(2, 6)


def compressed(*weights):
    groups = {f"group_{number}": {"weights": each} | DYNAMIC_ACTIVATIONS for number, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": "mxfp8-quantized", "config_groups": groups}


MIXED = compressed(
    GROUPS, GROUPS | {"strategy": "channel"}, GROUPS | {"strategy": "block", "block_structure": [128] * 2}
)


def mx_weight(key, rows, columns, suffix="_scale_inv"):
    """Values that use little of their range, so that requantizing would change them and their scales."""
    exponents = torch.randint(119, 124, (rows, -(-columns // 32)), dtype=torch.uint8)
    return {key: torch.randn(rows, columns).to(E4M3), key + suffix: exponents}


def decoded(data, exponents):
    return data.float() * (2.0 ** (exponents.float() - 127)).repeat_interleave(32, -1)[:, : data.shape[1]]


def mx_tensors(suffix="_scale_inv"):
    wide = {key: tensor for key, tensor in network_tensors().items() if "scale" not in key}
    return wide | mx_weight("0.weight", 192, 130, suffix) | mx_weight("2.weight", 576, 192, suffix)


@pytest.mark.parametrize(
    ("quantization", "suffix"),
    [
        (compressed(GROUPS), "_scale"),
        (MXFP8, "_scale_inv"),
        ({"quant_method": "mxfp8"}, "_scale_inv"),
        (MXFP8 | {"quant_method": "fp8"}, "_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "_scale"),
    ],
)
def test_each_form_keeps_its_bytes_and_scales(quantization, suffix, tmp_path):
    tensors, model = mx_tensors(suffix), network()
    as_e8m0 = {"2.weight" + suffix: tensors["2.weight" + suffix].view(torch.float8_e8m0fnu)}
    assert ql.load_fp8(model, write_folder(tmp_path, tensors | as_e8m0, quantization)).frozen == ("0", "2")
    assert_same_tensors(model.state_dict(), {key.replace(suffix, "_scale_inv"): t for key, t in tensors.items()})
    assert torch.equal(model[0].weight.clone(), decoded(tensors["0.weight"], tensors["0.weight" + suffix]))
    assert model[0].recipe == ql.MXScaling()


@pytest.mark.parametrize(
    ("scale", "quantization", "message"),
    [
        (torch.ones(192, 5), MXFP8, "float32, but MXFP8's scales must be E8M0"),
        (torch.full((192, 5), 255, dtype=torch.uint8), MXFP8, "NaN scale"),
        (torch.ones(256, 8, dtype=torch.uint8), MXFP8, r"each MXFP8 block .* need \(192, 5\)"),
        (torch.ones(1), MXFP8 | {"weight_block_size": [128, 128]}, r"needs \[1, 32\]"),
        (torch.ones(1), compressed(GROUPS | {"group_size": 128}), '"group_size": 128, but quantlib needs 32'),
    ],
)
def test_other_scales_are_refused(scale, quantization, message, tmp_path):
    write_folder(tmp_path, mx_tensors() | {"0.weight_scale_inv": scale}, quantization)
    with unchanged(model := network()), pytest.raises((ValueError, ql.UnsupportedError), match=message):
        ql.load_fp8(model, tmp_path)


def test_a_recipe_follows_the_weight_unless_the_user_has_bound_it(tmp_path):
    mx, tiles = write_folder(tmp_path / "mx", mx_tensors(), MXFP8), write_folder(tmp_path / "tiles", network_tensors())
    model = network()
    for folder, recipe in (tiles, ql.BlockScaling), (mx, ql.MXScaling), (tiles, ql.BlockScaling):
        ql.load_fp8(model, folder)
        assert type(model[0].recipe) is recipe
    for folder, recipe in (mx, ql.BlockScaling()), (tiles, ql.MXScaling()):
        ql.convert(model := network(), recipe)
        with unchanged(model), pytest.raises(ql.UnsupportedError, match=r"bound recipe.*MXFP8"):
            ql.load_fp8(model, folder)


def test_layers_of_three_kinds_share_an_input_and_a_folder(tmp_path):
    """With 32 inputs, MXFP8's scales have the shape of row scales."""
    by_row = {"up_proj.weight": torch.randn(128, 32).to(E4M3), "up_proj.weight_scale_inv": torch.rand(128, 1) + 1}
    tensors = mx_weight("gate_proj.weight", 128, 32) | by_row | fp8_weight("down_proj.weight", 32, 128)
    model, other, x = ql.GatedMLP(32, 128), ql.GatedMLP(32, 128), torch.randn(9, 32)
    ql.load_fp8(model, write_folder(tmp_path / "first", tensors, MIXED))
    with pytest.warns(UserWarning, match="are MXFP8"):
        ql.save_fp8(model, tmp_path / "second")
    ql.load_fp8(other, tmp_path / "second")
    assert_same_tensors(other.state_dict(), tensors)
    ql.revert(other)
    assert relative_error(model(x), other(x)) < 0.1


def test_blocks_along_the_outputs_load_dequantized(tmp_path):
    (data, exponents), layer = mx_weight("weight", 70, 40).values(), nn.Linear(70, 40, bias=False)
    write_folder(tmp_path, {"weight": data.T.contiguous(), "weight_scale": exponents.T.contiguous()}, MXFP8)
    with pytest.warns(UserWarning, match="MXFP8 blocks do not run along their layer's inputs"):
        ql.load_fp8(layer, tmp_path)
    assert torch.equal(layer.weight, decoded(data, exponents).T)


def test_a_mixture_loads_as_transformers_decodes_it_and_is_saved_again(tmp_path):
    language_model("mixtral", num_local_experts=3, intermediate_size=96).save_pretrained(tmp_path / "wide")
    tensors = stored_in(tmp_path / "wide")
    for key in [key for key in tensors if "_proj" in key or ".experts." in key]:
        tensors |= mx_weight(key, *tensors[key].shape)
    config = pytest.importorskip("transformers").AutoConfig.from_pretrained(tmp_path / "wide")
    config.quantization_config = MXFP8 | {"ignored_layers": ["lm_head"]}
    config.save_pretrained(folder := write_folder(tmp_path / "mx", tensors))
    report = ql.load_fp8(model := empty_model(folder), folder)
    assert (len(report.frozen), report.dequantized) == (5, ())
    ql.revert(wide := copy.deepcopy(model))
    assert_same_tensors(wide.state_dict(), loaded_by_transformers(folder).state_dict())
    assert relative_error(model(TOKENS).logits, wide(TOKENS).logits) < 0.2
    with pytest.warns(UserWarning, match="are MXFP8"):
        ql.save_fp8(model, tmp_path / "again")
    assert_only_load_fp8_reads(tmp_path / "again", model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mixtral", {"num_local_experts": 3}), ("gpt2", {}), ("gpt_oss", {"num_local_experts": 4})],
)
def test_save_pretrained_keeps_either_orientation(kind, options, tmp_path):
    ql.freeze(model := language_model(kind, **options), ql.MXScaling())
    with pytest.warns(UserWarning, match="are MXFP8"):
        model.save_pretrained(tmp_path)
    assert_only_load_fp8_reads(tmp_path, model)
    with pytest.raises(ValueError, match="without a cast"):
        model.save_pretrained(tmp_path, state_dict={key: t.bfloat16() for key, t in model.state_dict().items()})


def test_a_model_that_trains_in_mxfp8_is_exported_in_tiles_with_a_warning(tmp_path):
    ql.convert(model := network(), ql.MXScaling())
    with pytest.warns(UserWarning, match=r"run in MXFP8, but are stored in 128x128 blocks.*freeze"):
        ql.save_fp8(model, tmp_path)
    assert stored_in(tmp_path)["0.weight_scale_inv"].shape == (2, 2)
