"""`load_fp8`, on folders with one scale for each tensor or each row."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.formats import E4M3
from tests.checkpoint.folders import (
    DEEPSEEK,
    DYNAMIC_ACTIVATIONS,
    assert_same_tensors,
    empty_model,
    language_model,
    network,
    network_tensors,
    stored_in,
    unchanged,
    write_folder,
)
from tests.support.data import assert_all_equal, assert_within, exact_product, relative_error, varied
from tests.support.frozen import held_by
from tests.support.training import expect_gemms


def compressed(*strategies):
    weights = [{"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} for strategy in strategies]
    groups = {f"group_{number}": {"weights": each} | DYNAMIC_ACTIVATIONS for number, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
# The config, the name and shape of the scales (-1 for the rows), and the static scale beside them.
FORMS = {
    "compressed-tensors, channel": (compressed("channel"), "weight_scale", (-1, 1), None),
    "compressed-tensors, tensor": (compressed("tensor"), "weight_scale", (1,), "input_scale"),
    "Ministral": (STATIC | {"weight_block_size": None}, "weight_scale_inv", (), "activation_scale"),
    "AutoFP8": (STATIC, "weight_scale", (), "input_scale"),
    "ModelOpt": (modelopt("FP8"), "weight_scale", (), "input_scale"),
    "ModelOpt, channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", (-1,), None),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", (-1, 1), None),
}
BY_ROW, BY_TENSOR = "compressed-tensors, channel", "Ministral"


def publish(folder, wide, form, is_fp8):
    """Writes the folder, and returns the values that it stands for. Each row or tensor has a scale of its own."""
    quantization, name, shape, static = FORMS[form]
    stored, values = dict(wide), dict(wide)
    for key in filter(is_fp8, wide):
        rows = len(wide[key]) if -1 in shape else 1
        scale = (torch.rand(rows, 1) * 3).exp() / 300
        stored[key], layer = torch.randn(wide[key].shape).to(E4M3), key.removesuffix("weight")
        stored[layer + name], values[key] = scale.reshape(shape), stored[key].float() * scale
        stored |= {layer + static: torch.rand(())} if static else {}
    config = json.loads((folder / "config.json").read_text()) if (folder / "config.json").exists() else {}
    write_folder(folder, stored, quantization)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return values


def published_network(folder, form):
    return publish(folder, network().state_dict(), form, {"0.weight", "2.weight"}.__contains__)


def results(model, x, *rest):
    y = model(x := x.clone().requires_grad_(), *rest)
    return y.detach(), *torch.autograd.grad(y, x, torch.linspace(-1, 2, y.numel()).view(y.shape).to(y))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_keeps_its_bytes_and_runs_in_fp8(form, tmp_path, plain_device, recwarn):
    values, static = published_network(tmp_path, form), FORMS[form][3]
    report = ql.load_fp8(model := network(), tmp_path, device=plain_device)
    assert (report.frozen, report.dequantized) == (("0", "2"), ())
    assert sorted(report.static_scales) == ([f"0.{static}", f"2.{static}"] if static else [])
    said = [str(report), *(str(warning.message) for warning in recwarn)]
    assert sum("replaced by dynamic" in text for text in said) == (2 if static else 0)
    for key in ("0.weight", "2.weight"):
        assert torch.equal(model.state_dict()[key].cpu().float(), stored_in(tmp_path)[key].float())
        assert torch.equal(model.get_parameter(key).clone().cpu(), values[key])
    assert sum(tensor.nbytes for tensor in held_by(model[2])) < 1.03 * 576 * 192

    (reference := network()).load_state_dict(values)
    x = torch.randn(9, 130)
    with expect_gemms(4):
        actual = results(model, x.to(plain_device))
    assert max(relative_error(a.cpu(), b) for a, b in zip(actual, results(reference, x), strict=True)) < 0.08


@pytest.mark.ragged
@pytest.mark.parametrize("tokens", [3, 140])
def test_row_scales_are_used_as_they_are(device, tmp_path, tokens):
    data, scale = varied(200, 130, E4M3, device, 1), (torch.rand(200, 1, device=device) * 9).exp()
    write_folder(tmp_path, {"weight": data.cpu(), "weight_scale": scale.cpu()}, compressed("channel"))
    ql.load_fp8(layer := nn.Linear(130, 200, bias=False, device=device), tmp_path)
    x, grad = varied(tokens, 130, device=device).requires_grad_(), varied(tokens, 200, device=device)
    (y := layer(x)).backward(grad)
    rows, parts = ql.SubchannelQuantizer(pow2=False), ql.QuantizedTensor.from_parts
    assert_within(y, *exact_product(rows.quantize(x), parts(data, scale.expand(-1, 2), (1, 128))))
    unscaled = parts(data.T, scale.new_ones(2, 2), (128, 128))
    assert_within(x.grad, *exact_product(rows.quantize(grad * scale.T), unscaled))


@pytest.mark.filterwarnings("ignore:.*replaced by dynamic")
@pytest.mark.parametrize("form", [BY_ROW, BY_TENSOR])
@pytest.mark.parametrize("width", [128, 72])
def test_experts_keep_their_bytes_whether_or_not_their_blocks_line_up(form, width, tmp_path, real_device):
    stock = language_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=width).float()
    stock.save_pretrained(tmp_path / "fp8")
    stock.save_pretrained(tmp_path / "wide")
    values = publish(tmp_path / "fp8", stored_in(tmp_path / "fp8"), form, lambda key: key.endswith("_proj.weight"))
    pytest.importorskip("safetensors.torch").save_file(values, tmp_path / "wide" / "model.safetensors")
    reference = type(stock).from_pretrained(tmp_path / "wide").to(real_device)
    report = ql.load_fp8(model := empty_model(tmp_path / "fp8"), tmp_path / "fp8", device=real_device)
    assert ("model.layers.0.mlp.experts" in report.frozen, report.dequantized) == (True, ())
    assert_all_equal([p.clone() for p in model.parameters()], [p.detach() for p in reference.parameters()])

    x, choices = torch.randn(150, 128), torch.rand(150, 3).argsort()[:, :2] + 1
    inputs = [tensor.to(real_device) for tensor in (x, choices, torch.rand(150, 2))]
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, reference))
    expected = results(theirs, *inputs)
    with expect_gemms(4):
        assert max(map(relative_error, results(ours, *inputs), expected)) < 0.08
    with ql.fp8_recipe(enabled=False):
        assert max(map(relative_error, results(ours, *inputs), expected)) < 1e-5


def test_row_scales_survive_copies_and_take_adapters(tmp_path, plain_device):
    peft = pytest.importorskip("peft")
    published_network(tmp_path / "a", BY_ROW)
    ql.load_fp8(model := network(), tmp_path / "a", device=plain_device)
    ql.freeze(other := network().to(plain_device), skip="3")
    other.load_state_dict(model.state_dict())
    x = torch.randn(140, 130, device=plain_device)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        assert_all_equal(results(each, x), results(model, x))
    adapted = peft.get_peft_model(other, peft.LoraConfig(target_modules=["0", "2"]))
    with pytest.raises(ql.UnsupportedError, match="a scale for each row"):
        ql.convert(adapted, fuse="lora")
    assert_all_equal(results(adapted, x), results(model, x))


@pytest.mark.parametrize("width", [128, 72])
def test_row_scales_are_saved_for_load_fp8_alone(width, tmp_path):
    model = language_model("qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=width)
    model.save_pretrained(source := tmp_path / "source")
    publish(source, stored_in(source), BY_ROW, lambda key: key.endswith("_proj.weight"))
    ql.load_fp8(model := empty_model(source), source)
    for number, save in enumerate((model.save_pretrained, lambda folder: ql.save_fp8(model, folder))):
        with pytest.warns(UserWarning, match="a scale for each row"):
            save(folder := tmp_path / str(number))
        ql.load_fp8(loaded := empty_model(folder), folder)
        assert_same_tensors(loaded.state_dict(), model.state_dict())
        with pytest.raises(ValueError, match="load_fp8"):
            type(model).from_pretrained(folder)


def test_fbgemms_stacks_are_refused(tmp_path):
    tensors = {"weight": torch.ones(2, 8, 8).to(E4M3), "weight_scale": torch.ones(2, 8, 1)}
    with pytest.raises(ql.UnsupportedError, match="either axis"):
        ql.load_fp8(ql.GroupedLinear(2, 8, 8), write_folder(tmp_path, tensors, FORMS["fbgemm"][0]))


def test_scales_for_a_conv1ds_inputs_load_dequantized(tmp_path):
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(130, 130)
    values = publish(tmp_path, layer.state_dict(), BY_ROW, "weight".__eq__)
    with pytest.warns(UserWarning, match="load dequantized"):
        assert ql.load_fp8(layer, tmp_path).dequantized == ("weight",)
    assert torch.equal(layer.weight, values["weight"])


@pytest.mark.filterwarnings("ignore:.*replaced by dynamic")
def test_modelopt_with_a_config_of_its_own_and_scales_for_the_kv_cache(tmp_path):
    values = published_network(tmp_path, "ModelOpt")
    write_folder(tmp_path, stored_in(tmp_path) | {"0.k_scale": torch.ones(()), "2.v_scale": torch.ones(())})
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert len(ql.load_fp8(model := network(), tmp_path).static_scales) == 4
    assert torch.equal(model[2].weight.clone(), values["2.weight"])


def test_a_parameter_that_is_named_as_a_static_scale_loads(tmp_path):
    (model := network())[1].input_scale = nn.Parameter(torch.zeros(3))
    report = ql.load_fp8(model, write_folder(tmp_path, network_tensors() | {"1.input_scale": torch.ones(3)}))
    assert (report.static_scales, model[1].input_scale.tolist()) == ((), [1, 1, 1])


def test_modelopts_blocks_and_a_mixture_of_forms(tmp_path):
    tensors = network_tensors()
    grid, rows = tensors.pop("0.weight_scale_inv"), torch.rand(576, 1)
    tensors["2.weight_scale"] = tensors.pop("2.weight_scale_inv")[:, None, :, None]
    write_folder(tmp_path, tensors | {"0.weight_scale": grid[:, None, :, None]}, modelopt("FP8_PB_WO"))
    with pytest.warns(UserWarning, match="quantizes only its weights"):
        ql.load_fp8(model := network(), tmp_path)
    assert torch.equal(model[0].weight_scale_inv, grid)
    write_folder(
        tmp_path, tensors | {"0.weight_scale": torch.ones(1), "2.weight_scale": rows}, compressed("tensor", "channel")
    )
    ql.load_fp8(model, tmp_path)
    assert_all_equal([model[0].weight_scale_inv, model[2].weight_scale_inv], [torch.ones(2, 2), rows])


@pytest.mark.parametrize(
    ("quantization", "error", "message"),
    [
        (compressed("channel"), ValueError, r"each row of a .* need \(\d+, 1\)"),
        (STATIC, ValueError, r"each tensor of a .* need \(\)"),
        (compressed("group"), ql.UnsupportedError, '"group_size": null, but quantlib needs 32'),
        (modelopt("NVFP4"), ql.UnsupportedError, '"NVFP4", but quantlib needs "FP8"'),
        (modelopt(["FP8"]), ql.UnsupportedError, "quant_algo"),
    ],
)
def test_scales_must_be_of_a_form_that_the_config_declares(quantization, error, message, tmp_path):
    with unchanged(model := network()), pytest.raises(error, match=message):
        ql.load_fp8(model, write_folder(tmp_path, network_tensors(), quantization))


@pytest.mark.parametrize(
    ("quantization", "shape", "block"),
    [
        (DEEPSEEK, (5, 2), (slice(512, None), slice(128, None))),
        (compressed("channel"), (576, 1), 575),
        (STATIC, (), ...),
    ],
)
def test_a_zero_scale_needs_values_of_zero(quantization, shape, block, tmp_path):
    model, data, scale = nn.Linear(192, 576, bias=False), torch.ones(576, 192), torch.ones(shape)
    scale.view(-1)[-1], data[block] = 0, -0.0
    ql.load_fp8(model, write_folder(tmp_path, {"weight": data.to(E4M3), "weight_scale": scale}, quantization))
    assert torch.equal(model.weight.clone(), data)
    data[-1, -1] = 2**-9
    with unchanged(model), pytest.raises(ValueError, match="is zero for values that are not"):
        ql.load_fp8(model, write_folder(tmp_path, {"weight": data.to(E4M3), "weight_scale": scale}, quantization))
