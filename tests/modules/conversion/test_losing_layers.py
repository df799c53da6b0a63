"""The layers that `convert` leaves by default, since they can only lose in FP8."""

import copy
import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quantlib as ql
from tests.support.hugging_face import build, mixture, transformers
from tests.support.training import notes


def mixed():
    with torch.device("meta"):
        config = transformers.BertConfig(hidden_size=1024, num_attention_heads=8)
        attention = transformers.models.bert.modeling_bert.BertSelfAttention(config)
        return nn.ModuleDict({"wide": nn.Linear(4096, 4096), "narrow": nn.Linear(4096, 32), "attention": attention})


def test_a_small_layer_is_left_beside_layers_that_gain_unless_it_is_fused():
    report = ql.convert(model := mixed(), ql.BlockScaling(), fp8_all_gather=True)
    assert notes(report) == {"narrow": "too small to gain"}
    assert (type(model.narrow), "recipe" in vars(model.narrow), "fp8_gathers" in vars(model.narrow)) == (
        nn.Linear,
        False,
        False,
    )
    assert report.bound
    assert report.fp8_share == pytest.approx(4864 / 4896, abs=1e-3)


@pytest.mark.parametrize(
    "arguments", [{"fuse": ()}, {"fuse": "qkv"}, {"recipe": {"narrow": ql.BlockScaling()}}], ids=str
)
def test_it_is_converted_where_the_user_is_specific(arguments):
    assert notes(ql.convert(mixed(), **arguments)) == {}


def test_one_that_is_converted_already_stays_and_so_does_a_model_of_small_layers():
    ql.convert((model := mixed()).narrow)
    assert notes(ql.convert(model)) == notes(ql.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))) == {}


def test_a_small_layer_that_servers_join_with_one_that_gains_is_converted():
    with torch.device("meta"):
        heights = {"q_proj": 4096, "k_proj": 1024, "in_proj_a": 32, "in_proj_b": 32}
        model = nn.ModuleDict({name: nn.Linear(4096, height) for name, height in heights.items()})
    assert list(notes(ql.convert(model))) == ["in_proj_a", "in_proj_b"]


def test_naming_a_fusion_later_leaves_what_was_left():
    ql.convert(model := mixed())
    assert notes(ql.convert(model, fuse="qkv")) == {"narrow": "too small to gain"}


def frozen_names(report):
    return {layer.name for layer in report.layers if layer.note.startswith("frozen")}


def test_freeze_leaves_what_convert_left():
    ql.convert(model := mixed(), ql.BlockScaling())
    assert notes(ql.freeze(model := copy.deepcopy(model))) == {"narrow": "too small to gain"}
    assert (type(model.narrow), model.wide.recipe) == (nn.Linear, ql.BlockScaling())


@pytest.mark.parametrize("step", [ql.revert, functools.partial(ql.convert, fuse=())], ids=["revert", "convert"])
def test_freeze_takes_it_after_revert_or_once_it_is_converted(step):
    ql.convert(model := mixed())
    step(model)
    assert "narrow" in frozen_names(ql.freeze(model))


def test_freeze_takes_it_where_the_user_is_specific():
    ql.convert(first := mixed())
    ql.convert(second := mixed())
    assert "narrow" in frozen_names(ql.freeze(first, {"narrow": ql.BlockScaling()}))
    assert frozen_names(ql.freeze(second.narrow)) == {""}


@pytest.mark.parametrize("between", [None, "qkv"])
@pytest.mark.parametrize("skip", ["o_proj", "experts", "layers.0"])
def test_freeze_leaves_what_an_earlier_skip_matched(skip, between):
    model = mixture("mixtral")
    skipped = {key: tensor.clone() for key, tensor in model.state_dict().items() if f".{skip}." in key}
    ql.convert(model, ql.BlockScaling(), skip=skip)
    if between:
        ql.convert(model, fuse=between)
    report = ql.freeze(model)
    assert "model.layers.1.self_attn.q_proj" in frozen_names(report)
    assert any("matched an earlier `skip`" in note for note in notes(report).values())
    torch.testing.assert_close({key: model.state_dict()[key] for key in skipped}, skipped, rtol=0, atol=0)


def test_freeze_leaves_a_skipped_layer_of_ours_until_it_is_named_or_converted():
    for again in (lambda model: ql.freeze(model, {"0": ql.BlockScaling()}), ql.convert, ql.revert):
        model = nn.Sequential(ql.GroupedLinear(2, 8, 8), ql.Linear(8, 8), nn.Linear(8, 8))
        ql.convert(model, ql.BlockScaling(), skip=["0", "1"], fuse=())
        assert frozen_names(ql.freeze(model)) == {"2"}
        again(model)
        assert "0" in frozen_names(ql.freeze(model))


def test_freeze_takes_a_skipped_layer_that_still_runs_in_fp8():
    first, second = (nn.Sequential(ql.GatedMLP(8, 8), ql.GatedMLP(8, 8)) for _ in range(2))
    ql.convert(first, skip="0")  # Without a recipe, both run in FP8 inside the same block.
    ql.convert(second, ql.BlockScaling(), skip="0")
    second[0].recipe = ql.BlockScaling()
    assert [len(frozen_names(ql.freeze(model))) for model in (first, second)] == [6, 6]


def test_a_diffusion_transformers_timestep_modulation_and_output_layers_are_left():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    left = notes(ql.convert(model))
    special = {
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and ("norm" in name or "time_text" in name)
    }
    assert {name for name, note in left.items() if note == "timestep or modulation layer"} == special
    assert left.keys() - special == {"proj_out", "x_embedder"}
    assert type(model.single_transformer_blocks[0].proj_out) is ql.Linear


def test_a_fused_head_does_not_take_a_narrow_models_body_out_of_fp8():
    assert notes(ql.convert(build("gpt2"), fuse="all")) == {}


def test_dits_final_layers_are_left_and_its_attention_calls_its_projections():
    diffusers = pytest.importorskip("diffusers")
    report = ql.convert(diffusers.DiTTransformer2DModel(num_attention_heads=2, num_layers=1))
    assert notes(report)["proj_out_1"] == notes(report)["proj_out_2"] == "a diffusion model's output layer"
    assert "without calling it" not in str(report)


def test_freezing_and_exporting_leave_them_too_unless_they_are_asked_for(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    stock = diffusers.DiTTransformer2DModel(num_attention_heads=2, num_layers=1)
    sensitive = notes(ql.convert(copy.deepcopy(stock))).keys()
    linears = {name for name, layer in stock.named_modules() if isinstance(layer, nn.Linear)}

    def with_scales(tensors):
        return {name.removesuffix(".weight_scale_inv") for name in tensors if name.endswith("scale_inv")}

    def frozen(*recipe, **options):
        ql.freeze(model := copy.deepcopy(stock), *recipe, **options)
        return with_scales(model.state_dict())

    ql.save_fp8(stock, tmp_path)
    assert frozen() == with_scales(load_file(tmp_path / "model.safetensors")) == linears - sensitive
    assert frozen({"proj_out_1": ql.BlockScaling()}) == linears - sensitive | {"proj_out_1"}
    assert frozen(fuse=()) == linears
    ql.freeze(whole := copy.deepcopy(stock), fuse=())
    ql.save_fp8(whole, tmp_path / "whole")
    ql.load_fp8(stock, tmp_path / "whole")
    assert with_scales(stock.state_dict()) == linears
