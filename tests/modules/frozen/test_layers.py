import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.formats import E4M3
from quantlib.modules.conversion.frozen_layers import freeze_layer
from quantlib.modules.frozen.layers import FrozenLinear
from tests.support.data import assert_all_equal, assert_within, exact_product, varied
from tests.support.frozen import held_by
from tests.support.targets import A100, pretend
from tests.support.training import expect_gemms, mlp, step, stock_mlp

EXACT_TILES = ql.BlockQuantizer(pow2=False)


def twins(device="cpu", recipe=None, dtype=torch.float32):
    """A converted model whose weights do not train, and its frozen copy."""
    converted = mlp(device, recipe or ql.BlockScaling(), dtype)
    frozen = copy.deepcopy(converted)
    ql.freeze(frozen)
    for layer in converted[::2]:
        layer.weight.requires_grad_(False)
    return converted, frozen


def results(model, x, block=None, forward=None):
    return [tensor for tensor in step(model, x, block, forward) if tensor is not None]


def fp8_state(model):
    state = model.state_dict()
    return [
        state[f"{index}.{name}"].cpu().view(torch.uint8) for index in (0, 2) for name in ("weight", "weight_scale_inv")
    ]


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(0,), (1,), (2, 70)], ids=str)
@pytest.mark.parametrize("recipe", [ql.BlockScaling(), ql.BlockScaling(pow2=False)], ids=["pow2", "fp32 scales"])
def test_it_computes_what_a_converted_layer_does(device, recipe, shape):
    converted, frozen = twins(device, recipe, torch.bfloat16)
    x = torch.randn(*shape, 160, dtype=torch.bfloat16, device=device)
    with expect_gemms(4):
        actual = results(frozen, x)
    assert len(actual) == 4
    assert_all_equal(actual, results(converted, x))


def test_by_default_only_a_layer_that_has_not_run_in_fp8_gets_fp32_scales():
    model, tiled = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), ql.BlockScaling(tile_wgrad=True)
    ql.convert(model[1])
    ql.convert(model[2], tiled)
    ql.freeze(model)
    assert [layer.recipe for layer in model] == [ql.BlockScaling(pow2=False), ql.BlockScaling(), tiled]
    assert [layer.weight_scale_inv.frexp().mantissa.item() == 0.5 for layer in model] == [False, True, True]


def test_any_scales_are_used_as_they_are(device):
    layer = nn.Linear(384, 192, bias=False, device=device)
    weight = ql.QuantizedTensor.from_parts(
        varied(192, 384, E4M3, device, 1), torch.rand(2, 3, device=device), (128, 128)
    )
    freeze_layer(
        layer, {"weight": FrozenLinear.make_weight(weight.data, weight.scale, torch.float32)}, ql.BlockScaling()
    )
    x, grad = varied(140, 384, device=device).requires_grad_(), varied(140, 192, device=device)
    y = layer(x)
    y.backward(grad)
    rows, transposed = (
        ql.SubchannelQuantizer(),
        ql.QuantizedTensor.from_parts(weight.data.T, weight.scale.T, (128, 128)),
    )
    assert_within(y, *exact_product(rows.quantize(x), weight))
    assert_within(x.grad, *exact_product(rows.quantize(grad), transposed))


@pytest.mark.parametrize("shape", [(192, 576), (576, 576), (200, 136), (1024, 1024)], ids=str)
def test_it_holds_half_the_bytes_and_saves_nothing_more_for_backward(shape):
    layer, held = nn.Linear(*shape[::-1], bias=False, dtype=torch.bfloat16), {}
    wide = layer.weight.nbytes
    ql.freeze(layer)

    def note(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = layer(torch.randn(5, shape[1], dtype=torch.bfloat16, requires_grad=True))
    for tensor in held_by(layer):
        note(tensor)
    assert y.requires_grad
    assert 0.5 < sum(held.values()) / wide <= 0.51
    assert layer.weight.untyped_storage().nbytes() == sum(held.values())


def test_with_fp8_off_it_is_the_reverted_layer_on_any_gpu(plain_device):
    _, frozen = twins(plain_device)
    reverted, x = copy.deepcopy(frozen), torch.randn(9, 160, device=plain_device)
    ql.revert(reverted)
    with pretend(A100), expect_gemms(0):
        actual = results(frozen, x, ql.fp8_recipe(enabled=False))
    torch.testing.assert_close(actual[:2], results(reverted, x)[:2])


def test_revert_gives_the_dequantized_weights_in_their_places():
    model = stock_mlp().bfloat16()
    model[2].weight.requires_grad_(False)
    names, weight = (
        list(dict(model.named_parameters())),
        EXACT_TILES.quantize(model[0].weight).dequantize(torch.bfloat16),
    )
    ql.freeze(model)
    ql.revert(model)
    assert (type(model[0]), list(dict(model.named_parameters()))) == (nn.Linear, names)
    assert vars(model[0]).keys() == vars(stock_mlp()[0]).keys()
    assert torch.equal(model[0].weight, weight)
    assert (model[0].weight.requires_grad, model[2].weight.requires_grad) == (True, False)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    return loaded(torch.load(file, weights_only=True))


def loaded(state, device="cpu", **options):
    with torch.device(device):
        model = stock_mlp()
    ql.freeze(model)
    model.load_state_dict(state, **options)
    return model


COPIES = {
    "half and back": lambda model: model.half().to(torch.bfloat16).double().float(),
    "type": lambda model: model.type(torch.float16).float(),
    "to the cpu": lambda model: model.cpu(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_torch_save,
    "safetensors": lambda model: loaded(load(save(model.state_dict()))),
    "assigned on meta": lambda model: loaded(model.state_dict(), "meta", assign=True),
}


@pytest.mark.parametrize("how", COPIES)
def test_the_fp8_data_stays_intact(plain_device, how):
    _, frozen = twins(plain_device, ql.BlockScaling(pow2=False))
    for layer in frozen[::2]:
        layer.bias.data.round_()
    x = torch.randn(9, 160, device=plain_device)
    before, y = [tensor.clone() for tensor in fp8_state(frozen)], frozen(x)
    result = COPIES[how](frozen).to(plain_device)
    assert_all_equal(fp8_state(result), before)
    with ql.fp8_recipe(ql.BlockScaling(pow2=False)):
        assert torch.equal(result(x), y)


def test_the_state_dict_has_the_published_layout():
    model = stock_mlp()
    tiles = EXACT_TILES.quantize(model[0].weight)
    ql.freeze(model)
    state = model[0].state_dict()
    assert list(state) == ["weight", "weight_scale_inv", "bias"]
    assert (state["weight"].dtype, state["weight_scale_inv"].shape) == (E4M3, (2, 2))
    assert torch.equal(state["weight"].float(), tiles.data.float())
    assert torch.equal(state["weight_scale_inv"], tiles.scale)
    assert model.load_state_dict({}, strict=False).missing_keys[:2] == ["0.weight", "0.weight_scale_inv"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight": torch.zeros(200, 160)}, "0 is frozen.*revert"),
        ({"0.weight_scale_inv": None}, "0 is frozen.*weight_scale_inv"),
        ({"0.weight_scale_inv": torch.ones(1, 1)}, r"\(2, 2\)\), not"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_even_if_not_strict(changes, message):
    (_, frozen), (_, other) = twins(), twins()
    before = [tensor.clone() for tensor in fp8_state(frozen)[:2]]
    with pytest.raises(RuntimeError, match=message):
        frozen.load_state_dict({k: v for k, v in (other.state_dict() | changes).items() if v is not None}, strict=False)
    assert_all_equal(fp8_state(frozen)[:2], before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_in_place(tmp_path):
    import torch.distributed.checkpoint as distributed

    (_, saved), (_, model) = twins(recipe=ql.BlockScaling(pow2=False)), twins()
    distributed.save(saved.state_dict(), checkpoint_id=tmp_path)
    distributed.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_all_equal(fp8_state(model), fp8_state(saved))


def test_a_layer_that_is_only_converted_refuses_fp8_values():
    converted, frozen = twins()
    with pytest.raises(TypeError, match=r"0\.weight is FP8.*freeze"):
        converted.load_state_dict(frozen.state_dict(), strict=False)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_the_weight_dequantizes_it(plain_device, mode):
    layer, x = nn.Linear(160, 200, device=plain_device), torch.randn(3, 160, device=plain_device, requires_grad=True)
    expected = EXACT_TILES.quantize(layer.weight).dequantize()
    ql.freeze(layer)
    with mode():
        weight = layer.weight
        assert (weight.shape, weight.dtype, weight.device) == (expected.shape, expected.dtype, expected.device)
        assert_all_equal([weight.t()[3:].clone(), weight.to(torch.float64)], [expected.t()[3:], expected.double()])
        assert weight[1].tolist() == expected[1].tolist()
        y = F.linear(x, weight)
    torch.testing.assert_close(y, x @ expected.T)
    if mode is torch.enable_grad:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][0], expected.sum(0))


WRITES = {
    "add_": lambda layer: layer.weight.add_(1),
    "data": lambda layer: layer.weight.data.copy_(torch.ones(4, 4)),
    "a view": lambda layer: layer.weight.detach().t().chunk(2)[1].zero_(),
    "an element": lambda layer: layer.weight.__setitem__((0, 0), 1.0),
    "out": lambda layer: torch.mul(torch.ones(4, 4), 2, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2.0),
    "new data": lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
    "a new weight": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 4))),
    "training it": lambda layer: setattr(layer.weight, "requires_grad", True),
    "initializing": lambda layer: layer.reset_parameters(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_writing_the_weight_is_refused(write, mode):
    layer = nn.Linear(4, 4)
    ql.freeze(layer)
    with mode(), pytest.raises(ql.UnsupportedError, match=r"cannot be changed.*revert"):
        WRITES[write](layer)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast_after_freezing_in_inference_mode(plain_device, reentrant):
    converted, x = twins(plain_device)[0], torch.randn(9, 160, device=plain_device)
    frozen = copy.deepcopy(converted)
    with torch.inference_mode():
        ql.freeze(frozen)
    autocast = torch.autocast(plain_device.type, torch.bfloat16)
    actual = results(frozen, x, autocast, lambda x: checkpoint(frozen, x, use_reentrant=reentrant))
    assert actual[0].dtype == torch.bfloat16
    assert_all_equal(actual, results(converted, x, autocast))


@pytest.mark.parametrize("width", [256, 200])
@pytest.mark.long
def test_compiled_it_equals_eager_and_saves_no_second_weight(plain_device, width):
    torch.compiler.reset()
    layer, saved = nn.Linear(width, 384, bias=False, device=plain_device), []
    ql.freeze(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (140, 300):
        x = varied(tokens, width, device=plain_device)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        assert_all_equal(results(layer, x, hooks, compiled), results(layer, x))
    assert {tensor.data_ptr() for tensor in saved} == {tensor.data_ptr() for tensor in held_by(layer)}


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    _, frozen = twins("cuda")
    x, graph = torch.randn(9, 160, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        frozen(x)
        with torch.cuda.graph(graph):
            y = frozen(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, frozen(x))


def test_the_report_and_the_layers_that_are_left():
    model = nn.ModuleDict({"mlp": ql.GatedMLP(16, 32), "spared": nn.Linear(16, 16), "lm_head": nn.Linear(16, 99)})
    report = ql.freeze(model, skip="spared")
    assert [layer.note for layer in report.layers] == [
        *["frozen; fused gated MLP (silu)"] * 3,
        "matched `skip`",
        "output head",
    ]
    assert report.bound
    before = model.mlp.up_proj.weight
    assert ql.freeze(model, skip="spared") == report == ql.convert(model, skip="spared")
    assert model.mlp.up_proj.weight is before
    with expect_gemms(3):
        model.mlp(torch.ones(2, 16))


def test_tied_layers_stay_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    ql.freeze(model)
    assert len(list(model.double().parameters())) == 3
    ql.revert(model)
    assert model[0].weight is model[1].weight
    assert model[0].weight.dtype == torch.float64


def spoil(model):
    model[2].weight.data[3, 4] = torch.nan


def tie(model):
    model.extra = model[2].weight


@pytest.mark.parametrize(
    ("prepare", "arguments", "error", "message"),
    [
        (spoil, {}, ValueError, "weight of 2 holds inf or NaN"),
        (tie, {}, ql.UnsupportedError, "2 cannot hold an FP8 weight: its weight is also extra"),
        (id, {"recipe": {"2": ql.RowScaling()}}, ql.UnsupportedError, "2: .*RowScaling.*Use BlockScaling"),
        (id, {"skip": "*"}, ValueError, "no nn.Linear or Conv1D layer to freeze"),
        (id, {"recipe": "fp8"}, TypeError, "freeze: recipe is 'fp8'"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(prepare, arguments, error, message):
    model = stock_mlp()
    prepare(model)
    with pytest.raises(error, match=message):
        ql.freeze(model, **arguments)
    assert type(model[0]) is type(model[2]) is nn.Linear


def test_a_recipe_that_would_quantize_the_weight_again_is_refused():
    _, frozen = twins()
    with pytest.raises(ql.UnsupportedError, match="Use BlockScaling"):
        ql.convert(frozen, ql.TensorScaling())
    with pytest.raises(ql.UnsupportedError, match="Use BlockScaling"), ql.fp8_recipe(ql.RowScaling()):
        frozen(torch.ones(1, 160))
