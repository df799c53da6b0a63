"""Frozen experts and `GroupedLinear`."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.formats import E4M3
from quantlib.quantize import stored
from tests.support.data import assert_all_equal, relative_error
from tests.support.frozen import held_by
from tests.support.groups import poisoned_results
from tests.support.hugging_face import MIXTURES, TOKENS, mixture, train_once
from tests.support.targets import A100, pretend
from tests.support.training import expect_gemms, gradients

KINDS = ["mixtral", "qwen3_moe", "gpt_oss", "grouped"]
FP32_SCALES = ql.BlockScaling(pow2=False)


def layer_of(kind, device="cpu", **options):
    if kind == "grouped":
        return ql.GroupedLinear(3, 144, 200, True, device)
    return mixture(kind, device, **options).model.layers[0].mlp.experts


def names_of(layer):
    return ["weight"] if isinstance(layer, ql.GroupedLinear) else ["gate_up_proj", "down_proj"]


def inputs_for(layer, tokens=150):
    """One group or expert gets no token."""
    like = getattr(layer, names_of(layer)[0])
    x = torch.randn(tokens, 144).to(like.device, like.dtype)
    if isinstance(layer, ql.GroupedLinear):
        return x, torch.tensor([2, 2, tokens], dtype=torch.int32, device=x.device)
    return x, torch.rand(tokens, layer.num_experts - 1).argsort()[:, :2].to(x.device), torch.rand(tokens, 2).to(x)


def results(layer, inputs, forward=None):
    """The output, and the gradients of the input, the biases and the routing weights."""
    x, *rest = (tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs)
    found = [*gradients((layer if forward is None else forward)(x, *rest), x, layer), rest[-1].grad]
    return [tensor for tensor in found if tensor is not None]


def twins(kind, device="cpu", recipe=FP32_SCALES, dtype=torch.float32, **options):
    """A converted layer whose weights do not train, and its frozen copy."""
    converted = layer_of(kind, device, **options).to(dtype)
    ql.convert(converted, recipe)
    ql.freeze(frozen := copy.deepcopy(converted))
    for name in names_of(converted):
        getattr(converted, name).requires_grad_(False)
    return converted, frozen


def fp8_state(layer):
    state = layer.state_dict()
    return [state[name + suffix].cpu().float() for name in names_of(layer) for suffix in ("", "_scale_inv")]


@pytest.mark.ragged
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "recipe", [ql.BlockScaling(), FP32_SCALES, ql.BlockScaling(high_precision="dgrad")], ids=["pow2", "fp32", "wide"]
)
def test_it_computes_what_a_converted_layer_does(real_device, kind, recipe):
    converted, frozen = twins(kind, real_device, recipe, torch.bfloat16)
    inputs = inputs_for(converted)
    with poisoned_results(), expect_gemms(len(names_of(frozen)) * (1 if recipe.high_precision else 2)):
        actual = results(frozen, inputs)
    assert len(actual) == (5 if kind == "gpt_oss" else 3)
    expected = results(converted, inputs)
    if recipe.high_precision:  # The converted layer's dgrad has the original weights.
        assert max(map(relative_error, actual[1:], expected[1:])) < 0.06
        actual, expected = actual[:1], expected[:1]
    assert_all_equal(actual, expected)


@pytest.mark.parametrize(("kind", "fused"), [("mixtral", True), ("qwen3_moe", False)])
def test_with_whole_blocks_it_holds_half_the_bytes_and_saves_no_other_weight(real_device, kind, fused):
    sizes = {"moe_intermediate_size": 192} if kind == "qwen3_moe" else {}
    with mock.patch.dict("tests.support.hugging_face.SIZES", hidden_size=384):
        converted, frozen = twins(kind, real_device, dtype=torch.bfloat16, **sizes)
    assert ql.freeze(frozen).layers[0].note == "MoE experts, frozen" + fused * ", fused with their activation"
    held = {tensor.data_ptr(): tensor.untyped_storage().nbytes() for tensor in held_by(frozen)}
    assert 0.5 < sum(held.values()) / sum(tensor.nbytes for tensor in converted.parameters()) <= 0.51
    x, saved = torch.randn(3, 384).to(real_device, torch.bfloat16), []
    inputs = x, *inputs_for(frozen, 3)[1:]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = results(frozen, inputs)
    assert {tensor.data_ptr() for tensor in saved if tensor.itemsize == 1} < held.keys()
    assert_all_equal(actual, results(converted, inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_revert_and_fp8_off_give_the_dequantized_weights(plain_device, kind):
    stock = layer_of(kind, plain_device)
    getattr(stock, names_of(stock)[0]).requires_grad_(False)
    ql.freeze(frozen := copy.deepcopy(stock), FP32_SCALES)
    with mock.patch.object(stored, "_VALUES_AT_ONCE", 2 * 144 * 200):
        ql.revert(reverted := copy.deepcopy(frozen))
    assert (type(reverted), vars(reverted).keys()) == (type(stock), vars(stock).keys())
    assert type(getattr(reverted, "config", None)) is type(getattr(stock, "config", None))
    trained = [[(name, p.requires_grad) for name, p in each.named_parameters()] for each in (reverted, stock)]
    assert trained[0] == trained[1]
    for name in names_of(stock):
        matrices = [ql.BlockQuantizer(pow2=False).quantize(matrix).dequantize() for matrix in getattr(stock, name)]
        assert_all_equal([getattr(reverted, name), getattr(frozen, name).clone()], [torch.stack(matrices)] * 2)
        getattr(reverted, name).requires_grad_(False)
    inputs = inputs_for(stock)
    with pretend(A100), expect_gemms(0):
        actual = results(frozen, inputs, ql.fp8_recipe(enabled=False)(frozen))
    assert max(relative_error(*pair) for pair in zip(actual, results(reverted, inputs), strict=True)) < 1e-5


@pytest.mark.parametrize("kind", ["gpt_oss", "grouped"])
def test_the_fp8_data_stays_intact(plain_device, kind):
    (converted, frozen), (_, other) = twins(kind, plain_device), twins(kind, plain_device)
    for name, parameter in frozen.named_parameters():
        if name.endswith("bias"):
            parameter.data.mul_(16).round_()
    inputs, state = inputs_for(frozen, 9), frozen.state_dict()
    shapes = {key: tensor.shape for key, tensor in converted.state_dict().items()}
    assert {key: tensor.shape for key, tensor in state.items() if not key.endswith("_scale_inv")} == shapes
    assert {key for key in state if state[key].dtype == E4M3} == set(names_of(frozen))
    ql.freeze(empty := layer_of(kind, "meta"), FP32_SCALES)
    empty.load_state_dict(state, assign=True)
    other.load_state_dict(state)
    cast = copy.deepcopy(frozen).half().type(torch.bfloat16).cpu().float().to(plain_device)
    for result in (empty, other, cast, pickle.loads(pickle.dumps(frozen))):
        assert_all_equal([*fp8_state(result), result(*inputs)], [*fp8_state(frozen), frozen(*inputs)])


@pytest.mark.parametrize("kind", ["mixtral", "grouped"])
def test_what_would_change_or_misread_the_weights_is_refused(kind):
    converted, frozen = twins(kind)
    name, before = names_of(frozen)[-1], fp8_state(frozen)
    for write in (lambda: getattr(frozen, name)[0].zero_(), lambda: setattr(frozen, name, getattr(converted, name))):
        with pytest.raises(ql.UnsupportedError, match="cannot be changed"):
            write()
    with pytest.raises(RuntimeError, match=f"is frozen.*{name}_scale_inv"):
        frozen.load_state_dict(converted.state_dict(), strict=False)
    with pytest.raises(TypeError, match=r"is FP8.*freeze"):
        converted.load_state_dict(frozen.state_dict(), strict=False)
    with pytest.raises(ql.UnsupportedError, match="Use BlockScaling"):
        ql.convert(frozen, ql.TensorScaling())
    with pytest.raises(ql.UnsupportedError, match="Use BlockScaling"), ql.fp8_recipe(ql.RowScaling()):
        frozen(*inputs_for(frozen))
    assert_all_equal(fp8_state(frozen), before)


def test_a_refusal_leaves_the_model_as_it_was_and_skip_and_ties_hold():
    first, second, spoiled = (layer_of("mixtral") for _ in range(3))
    model, stock = nn.ModuleList([first, second, spoiled]), type(first)
    second.down_proj = first.down_proj
    spoiled.down_proj.data[3, 2, 1] = torch.nan
    with pytest.raises(ValueError, match="down_proj of 2 holds inf or NaN"):
        ql.freeze(model)
    with pytest.raises(ql.UnsupportedError, match=r"0 cannot hold.*down_proj is also 1\.down_proj"):
        ql.freeze(model, skip=("1", "2"))
    assert set(map(type, model)) == {stock}
    ql.freeze(model, skip="2")
    assert (first.recipe, type(spoiled), len(list(model.double().parameters()))) == (FP32_SCALES, stock, 3 + 2)
    ql.revert(model)
    assert (first.down_proj is second.down_proj, first.down_proj.dtype) == (True, torch.float64)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_compiled_it_is_eager(plain_device, kind):
    torch.compiler.reset()
    _, frozen = twins(kind, plain_device)
    compiled = torch.compile(frozen, fullgraph=True, backend="inductor" if plain_device.type == "cuda" else "aot_eager")
    inputs = inputs_for(frozen)
    pairs = zip(results(frozen, inputs, compiled), results(frozen, inputs), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 0.02


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_model_generates_and_trains_adapters_as_a_converted_one_does(plain_device, kind):
    converted = mixture(kind, plain_device).eval()
    ql.freeze(frozen := copy.deepcopy(converted), fuse=())
    ql.convert(converted, FP32_SCALES, fuse=())
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_all_equal(*(model.generate(TOKENS.to(plain_device), **options).logits for model in (frozen, converted)))
    adapted = (with_lora(model, target_modules=["o_proj"]) for model in (frozen, converted))
    assert_all_equal(*(train_once(model, torch.enable_grad()) for model in adapted))


@pytest.mark.filterwarnings("ignore:.*no module was matched")
@pytest.mark.parametrize("targets", [["shared_experts.down_proj"], r".*\.(o_proj|down_proj)"], ids=["names", "regex"])
def test_peft_finds_in_a_frozen_model_what_it_finds_in_a_stock_one(targets):
    ql.freeze(frozen := copy.deepcopy(stock := mixture("deepseek_v3")))
    found = [list(dict(with_lora(model, target_modules=targets).named_parameters())) for model in (frozen, stock)]
    assert found[0] == found[1]
