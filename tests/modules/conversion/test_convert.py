import copy
import cProfile
import pickle
import warnings
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import quantlib as ql
from quantlib.modules.conversion.filters import ModuleFilter
from tests.support.data import assert_all_equal
from tests.support.training import expect_gemms, mlp, notes, step, stock_mlp

DEFAULT = ql.BlockScaling()


def tree(**children):
    return nn.ModuleDict({name: child or nn.Linear(8, 8) for name, child in children.items()})


def test_state_dicts_load_strictly_both_ways():
    converted, stock = mlp(recipe=DEFAULT), stock_mlp()
    stock.load_state_dict(converted.state_dict(), strict=True)
    other = mlp()
    other.load_state_dict(stock.state_dict(), strict=True)
    assert_all_equal(other.parameters(), converted.parameters())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_copies_keep_the_bound_recipe(clone):
    model, x = mlp(recipe=ql.BlockScaling(pow2=False)), torch.randn(5, 160)
    expected = step(model, x)
    with expect_gemms(6):
        assert_all_equal(step(clone(model), x), expected)


def test_ties_hooks_frozen_flags_and_an_earlier_optimizer_survive():
    model, seen = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), []
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model[1].register_forward_hook(lambda *_: seen.append("hook"))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[0].weight.detach().clone()
    ql.convert(model, DEFAULT)
    with expect_gemms(5):
        model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    assert (seen, model[1].weight is model[0].weight, model[0].bias.grad) == (["hook"], True, None)
    assert torch.equal(model[0].weight, before - model[0].weight.grad)


def test_a_model_converted_on_the_meta_device_trains_once_it_has_weights():
    source, x = mlp(recipe=DEFAULT), torch.randn(5, 160)
    model = mlp("meta", DEFAULT).to_empty(device="cpu")
    model.load_state_dict(source.state_dict())
    assert_all_equal(step(model, x), step(source, x))


def test_converting_twice_changes_only_a_recipe_that_is_given():
    model, tiled = stock_mlp(), ql.BlockScaling(tile_wgrad=True)
    first = ql.convert(model, DEFAULT)
    assert (ql.convert(model), type(model[0]), model[0].recipe) == (first, ql.Linear, DEFAULT)
    report = ql.convert(model, tiled, skip="2")
    assert (model[0].recipe, model[2].recipe) == (tiled, DEFAULT)
    assert (report.layers[1].converted, report.layers[1].note) == (True, "already a quantlib layer, and unchanged")


def test_revert_leaves_no_trace():
    model = stock_mlp()
    attributes = set(vars(model[0]))
    ql.convert(model, DEFAULT)
    model(torch.randn(2, 160))
    ql.revert(model)
    assert (type(model[0]), set(vars(model[0]))) == (nn.Linear, attributes)
    assert b"quantlib" not in pickle.dumps(model)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("up", {"a.up", "b.up"}),
        (["a"], {"a.up", "a.setup"}),
        (("b.*", "*set*"), {"b.up", "a.setup"}),
        (lambda name, module: module.out_features == 3, {"a.setup"}),
    ],
)
def test_skip(skip, left):
    model = tree(a=tree(up=None, setup=nn.Linear(8, 3)), b=tree(up=None), c=None)
    assert notes(ql.convert(model, skip=skip)) == dict.fromkeys(left, "matched `skip`")
    assert {name for name, module in model.named_modules() if type(module) is nn.Linear} == left


def test_a_shared_layer_is_skipped_under_any_of_its_names():
    shared = nn.Linear(8, 8)
    assert notes(ql.convert(tree(a=shared, b=shared, c=None), skip="b")) == {"a": "matched `skip`"}


def test_a_glob_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="skip='donw' matches no name"):
        ql.convert(tree(down=None), skip="donw")


def test_heads_routers_and_adapters_are_left_but_their_lookalikes_are_not():
    block = tree(
        output=None,
        mlp=tree(gate=None, up=None),
        moe=tree(gate=None, experts=nn.ModuleList([tree(gate=None)])),
        switch=tree(router=tree(dense=None)),
        q=tree(base_layer=None, lora_A=tree(default=None)),
    )
    assert notes(ql.convert(tree(layers=nn.ModuleList([block]), output=None))) == {
        "layers.0.moe.gate": "MoE router",
        "layers.0.switch.router.dense": "MoE router",
        "layers.0.q.lora_A.default": "LoRA adapter",
        "output": "output head",
    }


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_without_a_telling_name_is_known_by_its_embedding(tied):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
    if tied:
        model[2].weight = model[0].weight
        model.append(nn.Linear(50, 4))
    assert notes(ql.convert(model)) == {"2": "output head"}
    ql.convert(model[2])
    assert type(model[2]) is ql.Linear


def test_a_head_of_several_layers_is_left_and_a_chance_match_in_a_block_is_not():
    blocks = nn.ModuleList([tree(per_head=None, down=nn.Linear(8, 50))])
    model = tree(head=nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3)), positions=nn.Embedding(50, 8), blocks=blocks)
    assert notes(ql.convert(model)) == {"head.1": "output head"}


def last_stage(head, vocabulary):
    """Its blocks' projections have the head's name."""
    blocks = nn.ModuleDict({"7": tree(mlp=tree(up=nn.Linear(8, 32), **{head: nn.Linear(32, 8)}))})
    return tree(decoder=tree(layers=blocks), **{head: nn.Linear(8, vocabulary)})


@pytest.mark.parametrize("head", ["output_layer", "output", "output_projection", "ff_out", "final_linear"])
def test_the_head_of_a_pipelines_last_stage_is_left_and_projections_of_its_name_are_not(head):
    for vocabulary in (50, 32):  # The second is by chance as wide as the MLP.
        assert notes(ql.convert(last_stage(head, vocabulary))) == {head: "output head"}
        assert notes(ql.convert(tree(transformer=last_stage(head, vocabulary)))) == {
            f"transformer.{head}": "output head"
        }
    chunks = nn.ModuleList([last_stage(head, 50).decoder, last_stage(head, 50)])
    assert notes(ql.convert(chunks)) == {f"1.{head}": "output head"}
    assert notes(ql.convert(tree(adapter=None, **{head: nn.Linear(8, 50)}))) == {head: "output head"}


def test_a_block_that_is_converted_alone_has_no_head():
    block = tree(attention=tree(qkv=nn.Linear(8, 24), output_projection=None), up=None, output_layer=None)
    assert notes(ql.convert(block)) == {}


def calls_to_convert(blocks, glob, argument):
    with torch.device("meta"):
        model = tree(layers=nn.ModuleList(tree(mlp=tree(up=None, down=None)) for _ in range(blocks)))
    globs = [glob.format(index) for index in range(blocks)]
    with cProfile.Profile() as profile:
        ql.convert(model, **{argument: dict.fromkeys(globs, DEFAULT) if argument == "recipe" else globs})
    chosen = [getattr(block.mlp.up, "recipe", "skipped") for block in model.layers]
    assert chosen == [DEFAULT if argument == "recipe" else "skipped"] * blocks
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("argument", ["recipe", "skip"])
@pytest.mark.parametrize("glob", ["layers.{}.mlp.up", "*.{}.*.[tu]p"])
def test_a_glob_for_each_layer_takes_linear_work(glob, argument):
    calls_to_convert(200, glob, argument)  # The first call imports modules, and compiles the globs of the others.
    assert calls_to_convert(200, glob, argument) < 4.4 * calls_to_convert(50, glob, argument)


@given(st.lists(st.sampled_from([*"ab1..*?[]!", "a.b", "[.]", "[!.]"]), max_size=6).map("".join))
@settings(max_examples=300)
def test_a_glob_finds_what_a_scan_of_every_name_would(glob):
    model = tree(a=tree(b=tree(a=nn.ReLU(), **{"1": nn.ReLU()}), ab=nn.ReLU()), b=tree(**{"[a": nn.ReLU()}))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        skipped = ModuleFilter("convert", model, None, glob).skipped
    for name, module in model.named_modules():
        assert skipped(name, module) == fnmatchcase(f".{name}.", f"*.{glob}.*")


def test_revert_refuses_a_layer_that_would_stay_in_fp8():
    model = mlp(recipe=DEFAULT)
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.raises(ql.UnsupportedError, match="2 is a ParametrizedLinear"):
        ql.revert(model)
    assert type(model[0]) is ql.Linear


def test_the_report_on_layers_converted_earlier_is_true():
    model = tree(normed=ql.Linear(8, 8), patched=ql.Linear(8, 8))
    nn.utils.parametrizations.weight_norm(model["normed"])
    model["patched"].forward = torch.relu
    report = ql.convert(model, DEFAULT)
    assert notes(report) == {"patched": "its forward has been replaced"}
    assert str(report).startswith("Converted 1 of 2 layers, which now run in FP8.")
    with expect_gemms(1):
        model["normed"](torch.ones(8))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_that_would_not_really_run_in_fp8_are_left_with_a_reason():
    patched = nn.Linear(8, 8)
    patched.forward = torch.relu
    model = tree(
        plain=None,
        subclass=Doubling(8, 8),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        lazy=nn.LazyLinear(8),
        patched=patched,
        wide=nn.Linear(8, 8).double(),
    )
    made_by_pytorch = "is lazy, parametrized, sharded or quantized by PyTorch; convert the plain layer"
    assert notes(ql.convert(model)) == {
        "subclass": "Doubling has its own forward; if that is only F.linear, name the class in `linear_classes`",
        "normed": f"ParametrizedLinear {made_by_pytorch}",
        "lazy": f"LazyLinear {made_by_pytorch}",
        "patched": "its forward has been replaced",
        "wide": "its weight is torch.float64",
    }
    assert type(model["subclass"]) is Doubling


def test_the_report_on_a_transformer_encoder_layer_is_true():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 5, 16)
    report = ql.convert(layer, DEFAULT)
    assert set(notes(report)) == {"self_attn", "self_attn.out_proj"}
    assert all("not in FP8 where eval mode" in entry.note for entry in report.layers if entry.converted)
    with expect_gemms(2):
        layer(x)
    with torch.no_grad(), expect_gemms(0):
        layer.eval()(x)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), expect_gemms(2):
            layer(x)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_the_report_prints_repeated_blocks_once_and_marks_small_layers():
    with torch.device("meta"):
        blocks = nn.ModuleList(tree(up=nn.Linear(4096, 14336), kv=nn.Linear(4096, 128)) for _ in range(3))
        report = ql.convert(tree(layers=blocks, lm_head=nn.Linear(4096, 1000)), skip="1.kv", fuse=())
    assert len(report.layers) == 7
    assert str(report).splitlines() == [
        "Converted 5 of 7 layers, which run in FP8 inside fp8_recipe(). Weights in FP8: 97%. Too small to gain: 2.",
        "  layers.{0-2}.up  14336x4096  FP8",
        "  layers.{0,2}.kv  128x4096    FP8   too small to gain",
        "  layers.1.kv      128x4096    left  matched `skip`",
        "  lm_head          1000x4096   left  output head",
    ]


@pytest.mark.parametrize(
    ("widths", "too_small"), [((1536, 1536), True), ((2048, 2048), False), ((1024, 8192), True), ((8192, 1536), False)]
)
def test_a_layer_is_too_small_below_a_harmonic_mean_of_2048(widths, too_small):
    (entry,) = ql.convert(nn.Linear(*widths, device="meta")).layers
    assert entry.too_small == too_small


def failing_predicate(name, module):
    return 1 / (name != "b") < 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": "*"}, ValueError, r"(?s)no nn.Linear or Conv1D layer to convert.*a .*matched `skip`"),
        ({"skip": [nn.Linear]}, TypeError, "skip must be a name glob"),
        ({"skip": nn.Identity}, TypeError, "skip must be a name glob"),
        ({"skip": None}, TypeError, "skip must be a name glob"),
        ({"skip": failing_predicate}, ZeroDivisionError, "division"),
        ({"recipe": ql.BlockScaling}, TypeError, r"instance such as BlockScaling\(\)"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, message):
    model = tree(a=None, b=None)
    with pytest.raises(error, match=message):
        ql.convert(model, **options)
    assert {type(layer) for layer in model.values()} == {nn.Linear}


def test_something_without_linear_layers_is_an_error():
    with pytest.raises(ValueError, match=r"Conv2d has no nn\.Linear"):
        ql.convert(nn.Conv2d(1, 1, 1))
    with pytest.raises(TypeError, match="model is a dict"):
        ql.convert({})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_submodule_is_passed_over():
    script = getattr(torch.jit, "script", None) or torch.jit._script.script  # torch 2.16 has made it private.
    model = nn.Sequential(nn.Linear(8, 8), script(nn.Sequential(nn.ReLU())))
    assert [layer.name for layer in ql.convert(model).layers] == ["0"]
