"""Llama 4's mixture, against transformers' own."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch

import quantlib as ql
from quantlib.modules.core.checks import warn_once
from tests.support.data import assert_all_equal, relative_error
from tests.support.experts import assert_close
from tests.support.groups import poisoned_results
from tests.support.hugging_face import TOKENS, build, train_once
from tests.support.training import expect_gemms, notes, step

experts = pytest.importorskip("quantlib.modules.integrations.huggingface.experts")
pytestmark = pytest.mark.filterwarnings("error:Llama 4's mixture", "ignore:Experts that have got LoRA")
SIZES = {"num_local_experts": 4, "intermediate_size": 128, "intermediate_size_mlp": 128, "head_dim": 16}


def llama4(device="cpu", **options):
    model = build("llama4_text", device, **SIZES | {"pad_token_id": None} | options)
    for name, parameter in model.named_parameters():
        if ".experts." in name or ".router." in name:
            torch.nn.init.normal_(parameter, std=0.08)
    return model


def mixtures(device="cpu", dtype=torch.float32, **options):
    """Two equal mixtures, and an input."""
    stock = llama4(device, num_hidden_layers=1, **options).model.layers[0].feed_forward.to(dtype)
    return copy.deepcopy(stock), stock, torch.randn(2, 20, 144).to(device, dtype)


def convert(mixture):
    return ql.convert(mixture, ql.BlockScaling(), skip="shared_expert")


def run(mixture, x):
    return step(mixture, x, forward=lambda x: mixture(x)[0])


def count_rows():
    return mock.patch.object(experts, "run_experts", wraps=experts.run_experts)


@pytest.mark.parametrize(("top_k", "width", "dtype"), [(1, 128, torch.bfloat16), (2, 72, torch.float32)])
def test_only_the_routed_rows_run_and_give_the_stock_result(real_device, top_k, width, dtype):
    ours, stock, x = mixtures(real_device, dtype, num_experts_per_tok=top_k, intermediate_size=width)
    assert "only the routed rows run" in str(convert(ours))
    with poisoned_results(), expect_gemms(6), count_rows() as routed:
        actual = run(ours, x)
    assert routed.call_args.args[2].numel() == 40 * top_k
    assert_close(actual, run(stock, x), 0.1)


def test_a_model_is_the_stock_one_without_a_recipe_and_trains_with_one(plain_device):
    model = copy.deepcopy(stock := llama4(plain_device))
    report = ql.convert(model, fuse=())
    experts = sum(weight.numel() for name, weight in stock.named_parameters() if ".experts." in name)
    share = report.fp8_share - ql.convert(copy.deepcopy(stock), skip="experts", fuse=()).fp8_share
    ql.convert(model)
    assert share == pytest.approx(experts / stock.num_parameters())
    assert list(model.state_dict()) == list(stock.state_dict())
    expected = train_once(stock, torch.enable_grad())
    assert_close(train_once(model, torch.enable_grad()), expected, 1e-5 if plain_device.type == "cuda" else 1e-30)
    model(TOKENS.to(plain_device), output_router_logits=True, output_hidden_states=True)  # Leaves transformers' hooks.
    actual = train_once(model, ql.fp8_recipe())
    assert 0 < relative_error(actual[0], expected[0]) < 0.01
    model.gradient_checkpointing_enable()
    assert_close(train_once(model, ql.fp8_recipe()), actual, 1e-5)
    ql.revert(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]


@pytest.mark.parametrize("child", ["experts", "router"])
def test_a_hook_sees_what_it_would_in_the_stock_mixture_and_that_is_said_once(child):
    ours, stock, x = mixtures()
    convert(ours)
    seen = []
    for mixture in (ours, stock):
        getattr(mixture, child).register_forward_pre_hook(lambda _, args: seen.append(args))
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught, expect_gemms(8):
        warnings.simplefilter("always")
        assert_close(run(ours, x), run(stock, x), 0.1)
        ours(x)
    assert_all_equal(seen[0], seen[1])
    assert [f"every token, since the {child} ha" in str(warning.message) for warning in caught] == [True]
    assert f"every token, since the {child} ha" in str(convert(ours))


def test_experts_on_their_own_take_their_number_from_the_stacks_as_transformers_does():
    ours, stock, x = mixtures()
    for experts in (ours.experts, stock.experts):
        for name, stack in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(stack[:2].clone()))
    ql.convert(ours.experts, ql.BlockScaling())
    assert_close(step(ours.experts, x), step(stock.experts, x), 0.1)


def test_a_forward_that_is_patched_later_runs():
    ours, stock, x = mixtures()
    convert(ours)
    with mock.patch.object(type(stock), "forward", return_value="patched"), pytest.warns(match="been replaced"):
        assert ours(x) == "patched"


def test_other_code_is_left_and_named():
    ours, _, _ = mixtures()
    kind = type(ours.experts)
    with mock.patch.object(kind, "forward", lambda self, x: x):
        assert "has been replaced" in notes(ql.convert(copy.deepcopy(ours)))["experts"]
    released = mock.patch("quantlib.modules.integrations.huggingface.llama4.is_transformers_own")
    with released, mock.patch.object(kind, "forward", lambda self, x: x):
        assert "in a way that quantlib does not know" in notes(ql.convert(copy.deepcopy(ours)))["experts"]
    ours.experts.__class__ = type("OtherExperts", (kind,), {})
    assert "do not use transformers' registry" in notes(ql.convert(ours))["experts"]


def test_frozen_it_is_the_converted_model_and_comes_back_from_a_pickle_and_a_folder(plain_device, tmp_path):
    converted = copy.deepcopy(frozen := llama4(plain_device).eval())
    ql.convert(converted, ql.BlockScaling(), fuse=())
    ql.freeze(frozen, ql.BlockScaling(), fuse=())
    with pytest.warns(UserWarning, match="stored stacked"):
        ql.save_fp8(frozen, tmp_path)
    loaded = llama4(plain_device).eval()
    assert "model.layers.0.feed_forward.experts" in ql.load_fp8(loaded, tmp_path, fuse=()).frozen
    tokens = TOKENS.to(plain_device)
    with count_rows() as routed:
        logits = [model(tokens).logits for model in (frozen, pickle.loads(pickle.dumps(frozen)), loaded)]
    assert {call.args[2].numel() for call in routed.call_args_list} == {tokens.numel()}
    assert_all_equal(logits, [converted(tokens).logits] * 3)
    omitted = ql.numerics_report(converted, lambda: converted(tokens)).omitted
    assert "registry" in omitted["model.layers.0.feed_forward.experts"]


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_adapters_on_its_frozen_experts_are_pefts():
    peft = pytest.importorskip("peft")
    ours, _, x = mixtures(num_experts_per_tok=2)
    ql.freeze(ours.requires_grad_(False))
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(ours, config)
    with ql.fp8_recipe(enabled=False):
        actual = run(model, x)
    ql.revert(model)
    assert_close(actual, run(model, x), 1e-5)


@pytest.mark.long
def test_compiled_whole_under_autocast_with_changing_tokens(plain_device):
    torch.compiler.reset()
    ours, stock, _ = mixtures(plain_device, num_experts_per_tok=4)  # No rounding can change the routing.
    convert(ours)
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if plain_device.type == "cuda" else "aot_eager")
    autocast = torch.autocast(plain_device.type, torch.bfloat16)
    for tokens, stance in ((150, "default"), (7, "default"), (33, "fail_on_recompile")):
        x = torch.randn(tokens, 144, device=plain_device)
        with torch.compiler.set_stance(stance):
            actual = step(ours, x, autocast, lambda x: compiled(x)[0])
        assert_close(actual, step(stock, x, autocast, lambda x: stock(x)[0]), 0.1)
