"""transformers, PEFT and Accelerate, on small models built from their configs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import quantlib as ql
from tests.support.data import assert_all_equal, relative_error
from tests.support.hugging_face import TOKENS, build, train_once
from tests.support.training import expect_gemms, notes, step

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
hooks = pytest.importorskip("accelerate.hooks")

DEFAULT = ql.BlockScaling()


@pytest.mark.parametrize(("kind", "layers"), [("llama", 14), ("gpt2", 8)])
def test_a_language_model_trains_in_fp8_and_reverts(real_device, kind, layers):
    model = build(kind, real_device)
    stock = train_once(model, torch.enable_grad())
    assert notes(ql.convert(model, fuse=())) == {"lm_head": "output head"}
    assert_all_equal(train_once(model, torch.enable_grad())[:1], stock[:1])
    with expect_gemms(3 * layers):
        fp8 = train_once(model, ql.fp8_recipe())
    assert relative_error(fp8[0], stock[0]) < 0.01
    assert relative_error(*(torch.cat([grad.flatten() for grad in run[1:]]) for run in (fp8, stock))) < 0.1
    ql.revert(model)
    assert not any(type(module).__module__.startswith("quantlib") for module in model.modules())


@pytest.mark.parametrize("recipe", [DEFAULT, ql.BlockScaling(tile_wgrad=True)], ids=["default", "tile_wgrad"])
def test_conv1d_is_linear_with_its_weight_transposed(device, recipe):
    conv = transformers.pytorch_utils.Conv1D(136, 160).to(device)
    linear, x = ql.Linear(160, 136, device=device, recipe=recipe), torch.randn(2, 70, 160, device=device)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    assert ql.convert(conv, recipe).layers[0].shape == (136, 160)
    y, x_grad, weight_grad, bias_grad = step(conv, x)
    torch.testing.assert_close([y, x_grad, weight_grad.T, bias_grad], step(linear, x))
    assert torch.autograd.grad(conv(x).sum(), conv.weight)[0].is_contiguous()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(real_device, reentrant):
    model = build("llama", real_device, attn_implementation="eager")
    ql.convert(model)
    expected = train_once(model, ql.fp8_recipe())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_equal(train_once(model, ql.fp8_recipe()), expected)


def test_generate_runs_13_rows_and_then_1_in_this_thread_or_a_worker(real_device):
    model = build("llama", real_device).eval()
    ql.convert(model)

    def generate():
        with expect_gemms(3 * 14):
            return model.generate(TOKENS[:1].to(real_device), max_new_tokens=3, do_sample=False)

    with ThreadPoolExecutor(1) as worker:
        with ql.fp8_recipe():
            expected = generate()
            carried = worker.submit(ql.bind_recipe(generate)).result()
        ql.convert(model, DEFAULT)
        bound = worker.submit(generate).result()
    assert expected.shape == (1, 16)
    assert_all_equal([carried, bound], [expected] * 2)


@pytest.mark.parametrize(("kind", "head"), [("roberta", "classifier"), ("t5", "classification_head")])
def test_classification_heads_are_left(kind, head):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, num_labels=3)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    assert notes(ql.convert(model)) == dict.fromkeys([f"{head}.dense", f"{head}.out_proj"], "output head")


def test_the_report_warns_that_mamba_bypasses_layers():
    report = ql.convert(build("mamba"))
    assert "Mamba reads its weight" in next(layer.note for layer in report.layers if layer.name.endswith("dt_proj"))


def test_a_mixture_of_experts_reports_what_stays_in_high_precision():
    reasons = notes(ql.convert(build("mixtral", num_local_experts=2)))
    assert reasons["model.layers.0.mlp.gate"] == "MoE router"
    assert "model.layers.0.mlp.experts" not in reasons


@pytest.mark.parametrize("convert_first", [False, True])
def test_lora_trains_in_high_precision_on_fp8_base_layers(convert_first):
    model = build("llama")
    if convert_first:
        ql.convert(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False))
    reasons = notes(ql.convert(model))
    assert reasons.pop("base_model.model.lm_head.base_layer") == "output head"
    assert list(reasons.values()) == ["LoRA adapter"] * 6
    with expect_gemms(14 + 11):  # No weight gradients, and no input gradient for the first block's q, k and v.
        results = train_once(model, ql.fp8_recipe())
    assert all(grad.any() for grad in results)


@pytest.mark.parametrize("hook_removed", [False, True])
def test_the_forward_that_accelerate_stored_follows_convert_and_revert(hook_removed):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    stock = copy.deepcopy(layer)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu"))
    if hook_removed:
        hooks.remove_hook_from_module(layer)
    ql.convert(layer, DEFAULT)
    with expect_gemms(1):
        layer(x)
    ql.revert(layer)
    assert torch.equal(layer(x), stock(x))
