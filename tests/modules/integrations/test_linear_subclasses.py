"""Other libraries' subclasses of `nn.Linear`, against the same model built from plain layers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantlib as ql
from tests.support.blocks import DEFAULT, Block, counts
from tests.support.data import assert_all_equal, varied
from tests.support.hugging_face import TOKENS, build, train_once
from tests.support.training import expect_gemms, notes, step


class Initializable(nn.Module):
    def init_weights(self):
        nn.init.ones_(self.weight)


class Kept(nn.Linear, Initializable):
    """It has another constructor and a second base."""

    def __init__(self, width):
        super().__init__(width, width)


class Own(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return F.linear(x, self.weight, self.bias)


class CallsSuper(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class InheritsOwn(Own):
    pass


VOUCHED = Own, CallsSuper
each_kind = pytest.mark.parametrize("kind", [Kept, Own, CallsSuper, InheritsOwn])


def recast(model, kind):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and name != "lm_head":
            layer.__class__ = kind
    return model


@pytest.fixture
def x():
    return varied(20, 144, spread=1)


@each_kind
@pytest.mark.parametrize("fuse", ["auto", ("mlp", "qkv"), ()], ids=str)
def test_it_converts_and_fuses_as_a_plain_layer_does(x, kind, fuse):
    model = recast(plain := Block(), kind)
    assert ql.convert(model, DEFAULT, fuse=fuse, linear_classes=VOUCHED) == ql.convert(plain, DEFAULT, fuse=fuse)
    assert_all_equal(step(model, x), step(plain, x))
    assert counts(model, x) == counts(plain, x)
    assert notes(ql.convert(model)) == {}


@pytest.mark.filterwarnings("error:A fused")
@pytest.mark.parametrize("kind", [Kept, Own])
def test_it_takes_part_in_a_fused_block(kind):
    model = recast(plain := build("llama"), kind)
    assert ql.convert(model, linear_classes=Own) == ql.convert(plain)
    assert_all_equal(train_once(model, ql.fp8_recipe()), train_once(plain, ql.fp8_recipe()))


@each_kind
def test_it_is_itself_with_no_recipe_and_after_revert(x, kind):
    model = recast(Block(), kind)
    expected, keys, attributes = step(model, x), list(model.state_dict()), set(vars(model.mlp.w1))
    ql.convert(model, DEFAULT, linear_classes=VOUCHED)
    assert isinstance(model.mlp.w1, kind)
    assert list(model.state_dict()) == keys
    with expect_gemms(0):
        assert_all_equal(step(model, x, ql.fp8_recipe(enabled=False)), expected)
    ql.revert(model)
    assert (type(model.mlp.w1), set(vars(model.mlp.w1))) == (kind, attributes)
    assert_all_equal(step(model, x), expected)


def test_a_forward_that_is_vouched_for_runs_only_outside_fp8(x):
    ql.convert(layer := Own(144, 16), linear_classes=Own)
    with ql.fp8_recipe(), expect_gemms(2):
        assert_all_equal([layer(x=x)], [layer(x)])
    assert layer.calls == 0
    layer(x=x)
    assert layer.calls == 1


def test_one_that_keeps_forward_needs_no_word_and_keeps_its_methods():
    ql.convert(layer := Kept(144), DEFAULT)
    layer.init_weights()
    with expect_gemms(1):
        assert torch.equal(layer(torch.ones(2, 144)), (144 + layer.bias).expand(2, -1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("kind", [Kept, Own])
def test_a_copy_stays_converted(x, kind, clone):
    ql.convert(model := recast(Block(), kind), DEFAULT, linear_classes=VOUCHED)
    assert_all_equal(step(clone(model), x), step(model, x))


def test_it_compiles_to_one_graph(x):
    torch.compiler.reset()
    ql.convert(model := recast(Block(), Own), DEFAULT, fuse=(), linear_classes=Own)
    compiled = torch.compile(model.mlp, fullgraph=True, backend="aot_eager")
    assert_all_equal(step(model.mlp, x, forward=compiled), step(model.mlp, x))


@pytest.mark.parametrize("name", ["__call__", "__getattr__", "weight", "recipe"])
def test_one_that_does_more_is_left_even_if_it_is_named(name):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    members = {"weight": property(lambda self: 2 * self._parameters["weight"]), "recipe": "its own"}
    kind = model[1].__class__ = type("Odd", (nn.Linear,), {name: members.get(name) or getattr(nn.Linear, name)})
    assert notes(ql.convert(model, linear_classes=kind)) == {"1": f"Odd has its own `{name}`"}
    assert type(model[1]) is kind


def test_a_forward_that_takes_more_is_left_even_if_it_is_named():
    scaled = type("Scaled", (nn.Linear,), {"forward": lambda self, x, scale=1.0: scale * nn.Linear.forward(self, x)})
    report = ql.convert(nn.Sequential(Kept(8), scaled(8, 8)), linear_classes=scaled)
    assert notes(report) == {"1": "Scaled's forward takes more than the input"}


def test_a_registry_of_subclasses_does_not_see_ours():
    registry = {}

    class Registered(nn.Linear):
        def __init_subclass__(cls, *, name):
            registry[name] = cls

    class Mine(Registered, name="mine"):
        pass

    assert notes(ql.convert(Mine(8, 8))) == {}
    assert registry == {"mine": Mine}


def test_naming_a_class_does_not_vouch_for_another_forward_below_it():
    doubling = type("Doubling", (Own,), {"forward": lambda self, x: 2 * Own.forward(self, x)})
    assert list(notes(ql.convert(nn.Sequential(Own(8, 8), doubling(8, 8)), linear_classes=Own))) == ["1"]


@pytest.mark.parametrize("given", ["Own", Own(8, 8), [nn.Conv1d], None], ids=["name", "layer", "other class", "None"])
def test_only_subclasses_can_be_named(given):
    with pytest.raises(TypeError, match=r"Pass subclasses of nn\.Linear"):
        ql.convert(Own(8, 8), linear_classes=given)


def test_a_small_one_is_left_beside_layers_that_gain():
    with torch.device("meta"):
        assert notes(ql.convert(nn.Sequential(Kept(4096), Kept(32)))) == {"1": "too small to gain"}


@pytest.mark.parametrize("converted", [False, True])
def test_freeze_keeps_its_weight_in_high_precision(converted):
    model = nn.Sequential(nn.Linear(16, 16), Kept(16))
    if converted:
        ql.convert(model)
    kind, weight = type(model[1]), model[1].weight
    first, second = ql.freeze(model).layers
    assert (first.note, second.converted) == ("frozen", converted)
    assert (type(model[1]), model[1].weight is weight, weight.requires_grad) == (kind, True, True)


def test_an_export_holds_its_weight_in_high_precision(tmp_path):
    model = build("llama", hidden_size=128, intermediate_size=256, num_attention_heads=1)
    fresh, layer = copy.deepcopy(model), model.model.layers[0].mlp.down_proj
    layer.__class__ = Kept
    ql.convert(model, DEFAULT)
    ql.save_fp8(model, tmp_path)
    nn.init.zeros_(fresh.model.layers[0].mlp.down_proj.weight)
    ql.load_fp8(fresh, tmp_path)
    assert torch.equal(fresh.model.layers[0].mlp.down_proj.weight, layer.weight)
    assert torch.allclose(fresh(TOKENS).logits, model(TOKENS).logits, atol=0.05)
