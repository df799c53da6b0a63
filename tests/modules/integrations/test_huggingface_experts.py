"""transformers' stacked experts."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.modules import moe as ours
from tests.support.data import assert_all_equal, relative_error
from tests.support.experts import assert_close, layer_of, routed, step
from tests.support.groups import poisoned_results
from tests.support.hugging_face import MIXTURES, TOKENS, mixture, train_once, transformers
from tests.support.training import expect_gemms, notes

moe = pytest.importorskip("transformers.integrations.moe")
integration = pytest.importorskip("quantlib.modules.integrations.huggingface.experts")
each_kind = pytest.mark.parametrize("kind", MIXTURES)


def one_by_one(layer):
    """The same arithmetic from `linear`, an expert at a time. Fused experts weight the activation in backward."""

    def project(name, expert, x):
        weight, bias = getattr(layer, name)[expert], getattr(layer, f"{name}_bias")[expert] if layer.has_bias else None
        return ql.linear(x, weight.T if layer.is_transposed else weight, bias)

    def forward(x, choices, weights):
        y = torch.zeros_like(x)
        with ql.fp8_recipe(layer.recipe):
            for expert in range(layer.num_experts):
                token, pick = torch.where(choices == expert)
                gates, weight = project("gate_up_proj", expert, x[token]), weights[token, pick, None]
                hidden = layer._apply_gate(gates.float())
                rows = project("down_proj", expert, hidden.to(x.dtype)) * weight
                if integration.fuses_activation(layer, layer.recipe):
                    in_backward = project("down_proj", expert, (hidden * weight).to(x.dtype))
                    rows = rows.detach() + (in_backward - in_backward.detach())
                y = y.index_add(0, token, rows)
        return y

    return forward


@each_kind
@pytest.mark.parametrize(
    "recipe",
    [ql.BlockScaling(), ql.BlockScaling(tile_wgrad=True, pow2=False), ql.BlockScaling(high_precision="wgrad")],
    ids=["default", "tile_wgrad", "wide wgrad"],
)
def test_it_is_linear_on_each_experts_tokens_and_close_to_the_stock_layer(real_device, kind, recipe):
    layer = layer_of(kind, real_device)
    inputs = routed(layer)
    stock = step(layer, *inputs)
    ql.convert(layer, recipe)
    with poisoned_results(), expect_gemms(4 if recipe.high_precision else 6):
        actual = step(layer, *inputs)
    assert not any(parameter.grad[-1].any() for parameter in layer.parameters())
    assert_close(actual, stock, 0.08)
    assert_close(actual, step(layer, *inputs, one_by_one(layer)), 0.01 if inputs[0].is_cuda else 0.002)


@pytest.mark.ragged
def test_the_fused_path_in_bfloat16(device):
    layer = layer_of("mixtral", device, num_local_experts=3, hidden_act="gelu_pytorch_tanh").bfloat16()
    assert "fused with their activation" in str(ql.convert(layer, ql.BlockScaling(tile_wgrad=True)))
    inputs = routed(layer, 9, 1)
    actual = step(layer, *inputs)
    assert_close(actual, step(layer, *inputs, one_by_one(layer)), 0.03)
    with mock.patch.object(ours, "fuses", return_value=False):
        assert_close(actual[:1], [layer(*inputs)], 0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_routing_weight_of_zero_has_its_gradient_and_gives_the_expert_none(loss_device, dtype):
    layer = layer_of("mixtral", loss_device, num_local_experts=3).to(dtype)
    x, choices, weights = routed(layer, 20)
    stock = step(layer, x, choices, weights := weights * (choices != 0))
    ql.convert(layer, ql.BlockScaling())
    assert_close(actual := step(layer, x, choices, weights), stock, 0.08)
    assert relative_error(actual[-1][choices == 0], stock[-1][choices == 0]) < 0.08
    assert not any(parameter.grad[0].any() for parameter in layer.parameters())


def test_fused_experts_save_only_their_gates_for_each_row():
    layer, saved = layer_of("mixtral").bfloat16(), []
    ql.convert(layer, ql.BlockScaling())
    x, choices, weights = routed(layer)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        layer(x.requires_grad_(), choices, weights.requires_grad_())
    given = {tensor.data_ptr() for tensor in (x, weights, *layer.parameters())}
    (gates,) = (tensor for tensor in saved if tensor.data_ptr() not in given and tensor.is_floating_point())
    assert (gates.dtype, gates.shape[1]) == (torch.bfloat16, layer.gate_up_proj.shape[1])


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_choice_past_the_last_expert_adds_nothing(plain_device, kind):
    layer = layer_of(kind, plain_device)
    ql.convert(layer, ql.BlockScaling())
    x, choices, weights = routed(layer)
    expected = step(layer, x, choices[:, :1], weights[:, :1])
    choices[:, 1] = layer.num_experts
    with poisoned_results():
        actual = step(layer, x, choices, weights)
    assert_all_equal(actual, [*expected[:-1], nn.functional.pad(expected[-1], (0, 1))])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_choices_of_any_integer_dtype(dtype):
    layer = layer_of("mixtral")
    ql.convert(layer, ql.BlockScaling())
    x, choices, weights = routed(layer, 9)
    assert torch.equal(layer(x, choices.to(dtype), weights), layer(x, choices, weights))


@pytest.mark.parametrize(
    ("kind", "trained", "gemms"),
    [(kind, *case) for kind in ("mixtral", "gpt_oss") for case in (("x", 4), ("down_proj", 3), ("gate_up_proj", 4))]
    + [("mixtral", "weights", 3), ("gpt_oss", "weights", 2)],
)
def test_only_the_needed_products_run(kind, trained, gemms):
    layer = layer_of(kind)
    ql.convert(layer, ql.BlockScaling())
    x, choices, weights = routed(layer, 20)
    leaves = {"x": x, "weights": weights, **dict(layer.named_parameters())}
    (expected,) = torch.autograd.grad(
        layer(x.requires_grad_(), choices, weights.requires_grad_()).sum(), leaves[trained]
    )
    for name, leaf in leaves.items():
        leaf.requires_grad_(name == trained)
    with expect_gemms(gemms):
        assert torch.equal(torch.autograd.grad(layer(x, choices, weights).sum(), leaves[trained])[0], expected)


@each_kind
def test_a_model_trains_and_generates(plain_device, kind):
    stock = mixture(kind, plain_device)
    model, tokens = copy.deepcopy(stock), TOKENS.to(plain_device)
    report = ql.convert(model, skip=lambda name, _: not name.endswith(".experts"))
    assert [layer.name for layer in report.layers if layer.converted] == [
        f"model.layers.{i}.mlp.experts" for i in (0, 1)
    ]
    expected = train_once(stock, torch.enable_grad())
    assert_close(train_once(model, torch.enable_grad()), expected, 1e-5 if tokens.is_cuda else 1e-30)
    with expect_gemms(12):
        actual = train_once(model, ql.fp8_recipe())
    assert relative_error(actual[0], expected[0]) < 0.01
    assert relative_error(*(torch.cat([g.flatten() for g in side[1:]]) for side in (actual, expected))) < 0.3
    model.gradient_checkpointing_enable()
    assert_close(train_once(model, ql.fp8_recipe()), actual, 1e-5)

    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with ql.fp8_recipe():
        with expect_gemms(3 * 4):
            generated = model.eval().generate(tokens, **options)
        whole = model(generated.sequences[:, :-1]).logits[:, -3:]
    assert relative_error(torch.stack(generated.logits, 1), whole) < 0.05


def test_the_router_and_the_config_are_left_alone_and_revert_undoes_the_rest():
    model = mixture("deepseek_v3", experts_implementation="eager")
    layer, keys = model.model.layers[0].mlp.experts, model.state_dict().keys()
    stock, inputs = type(layer), routed(layer)
    expected = step(layer, *inputs)
    left = notes(ql.convert(model, skip="layers.1.mlp.experts"))
    assert left["model.layers.0.mlp.gate"] == "MoE router"
    assert left["model.layers.1.mlp.experts"] == "MoE experts: matched `skip`"
    assert (model.config._experts_implementation, layer.config._experts_implementation) == ("eager", "quantlib")
    assert model.state_dict().keys() == keys
    assert_all_equal(step(layer, *inputs), expected)
    ql.convert(layer, ql.BlockScaling())
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with expect_gemms(2):
            twin(*inputs)
    ql.revert(model)
    assert type(layer) is stock
    assert layer.config is model.config
    assert "recipe" not in vars(layer)


def test_the_registered_name_works_for_a_whole_model():
    model, converted = mixture("mixtral"), layer_of("mixtral")
    ql.convert(converted)
    expected = model(TOKENS).logits
    model.set_experts_implementation("quantlib")
    assert torch.equal(model(TOKENS).logits, expected)
    with ql.fp8_recipe(), expect_gemms(4):
        model(TOKENS)


class Plain(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = 3, nn.Tanh()
        self.up_proj, self.down_proj = (nn.Parameter(torch.randn(shape) / 12) for shape in ((3, 40, 144), (3, 144, 40)))

    def _apply_post_expert_norm(self, rows, experts):
        return rows * (1 + experts[:, None])


def decorated(**options):
    config = transformers.MixtralConfig(experts_implementation="grouped_mm")
    return moe.use_experts_implementation(type("SomeExperts", (Plain,), {}), has_gate=False, **options)(config)


@pytest.mark.parametrize("options", [{}, {"has_post_expert_norm": True}], ids=str)
def test_experts_without_a_gate(options):
    if not options.keys() <= moe.use_experts_implementation.__kwdefaults__.keys():
        pytest.skip("this transformers has no such option")
    layer = decorated(**options)
    inputs = routed(layer)
    expected = step(layer, *inputs)
    ql.convert(layer, ql.BlockScaling())
    with expect_gemms(6):
        assert_close(step(layer, *inputs), expected, 0.08)


def test_what_would_compute_something_else_is_left_and_named():
    other_registry, replaced, newer = decorated(experts_interface=moe.ExpertsInterface()), decorated(), decorated()
    replaced.forward, newer.has_magic = lambda *_: None, True
    model = nn.ModuleList([other_registry, replaced, newer, nn.Linear(2, 2)])

    def decorator(has_magic=False): ...

    with mock.patch.object(moe, "use_experts_implementation", decorator):
        left = notes(ql.convert(model))
    assert "does not go through transformers' registry" in left["0"]
    assert left["1"] == left["0"]
    assert "it uses has_magic" in left["2"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.long
def test_compiled_under_autocast_with_changing_tokens(plain_device, kind):
    torch.compiler.reset()
    layer = layer_of(kind, plain_device)
    ql.convert(layer, ql.BlockScaling())
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if plain_device.type == "cuda" else "aot_eager")
    autocast = torch.autocast(plain_device.type, torch.bfloat16)
    for tokens in (150, 7):
        inputs = routed(layer, tokens)
        assert_close(step(layer, *inputs, autocast(compiled)), step(layer, *inputs, autocast(layer)), 0.04)


def test_compiled_experts_are_fused_too():
    torch.compiler.reset()
    layer = layer_of("mixtral")
    ql.convert(layer, ql.BlockScaling())
    inputs, compiled = routed(layer, 20), torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    assert_all_equal(step(layer, *inputs, compiled), step(layer, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_step_replays_in_a_cuda_graph_with_another_routing(kind):
    layer = layer_of(kind, "cuda").bfloat16()
    ql.convert(layer, ql.BlockScaling())
    inputs, graph, stream = routed(layer), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(layer, *inputs)
    with torch.cuda.graph(graph, stream=stream):
        results = step(layer, *inputs)
    inputs[1].add_(1)
    graph.replay()
    assert_all_equal([result.clone() for result in results], step(layer, *inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, c, w: (x[:, :9], c, w), ValueError, r"must be \(tokens, 144\)"),
        (lambda x, c, w: (x, c, w[:, :1]), ValueError, "top_k"),
        (lambda x, c, w: (x, w, w), TypeError, "as integers"),
        (lambda x, c, w: (x, c - 1, w), RuntimeError, "negative expert"),
    ],
    ids=range(4),
)
def test_bad_input(change, error, message):
    layer = layer_of("mixtral")
    ql.convert(layer, ql.BlockScaling())
    with pytest.raises(error, match=message):
        layer(*change(*routed(layer)))


def test_a_wrap_policy_that_goes_by_name_finds_every_mixture_if_some_are_skipped():
    by_name = pytest.importorskip("accelerate.utils.dataclasses").get_module_class_from_name
    model = mixture("mixtral")
    stock = type(model.model.layers[0].mlp)
    ql.convert(model, skip="experts", fuse=())
    assert by_name(model, stock.__name__) is stock
    ql.convert(model, skip="layers.1", fuse=())
    assert [isinstance(layer.mlp, by_name(model, stock.__name__)) for layer in model.model.layers] == [True, True]
