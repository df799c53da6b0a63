"""The transform, in torchtitan's own `Trainer` on two CPU processes, and on its layers and models."""

from tests.frameworks import pages, titan  # isort: skip  (It gives torchtitan a device first.)

import copy
import json

import pytest
import torch
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import AsyncTensorParallelTransform, LoRATransform, apply_transforms
from torchtitan.models import deepseek_v4, gpt_oss
from torchtitan.models.common.linear import GroupedLinear, Linear
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

import quantlib as ql
from quantlib.torchtitan import FP8Transform
from tests.support.ranks import World
from tests.support.training import expect_gemms, notes, step


def debug_model(family):
    return family.build_model_config("debugmodel", parallelism=ParallelismConfig())


def mixture(**options):
    config = qwen3_moe_debug(**options)
    del config.model.layers[1:]
    return config


def train_each(mesh, folder):
    llama3_fp8 = pages.run(pages.examples("torchtitan")[0])["llama3_fp8"]
    tensor, expert = (
        {"parallelism": ParallelismConfig(**{f"{kind}_parallel_degree": 2})} for kind in ("tensor", "expert")
    )
    configs = {
        "fsdp": [llama3_debugmodel(32), llama3_fp8(seq_len=32)],
        "tensor": [llama3_debugmodel(32, **tensor), llama3_fp8(seq_len=32, **tensor)],
        "expert": [mixture(seq_len=32, **expert), apply_transforms(mixture(seq_len=32, **expert), [FP8Transform()])],
    }
    for config in (*configs["tensor"], *configs["expert"]):
        config.debug.spmd_typechecking = True
    return {name: [titan.train(config, folder) for config in pair] for name, pair in configs.items()}


def test_the_page_trains_in_fp8_as_the_stock_model_does_under_each_parallelism(tmp_path):
    titan.write_assets(tmp_path)
    # The mixture's attention is too small to gain, and its default checkpointing recomputes one of the two products.
    gemms = {"fsdp": 6 * 4 * 3, "tensor": 6 * 4 * 3, "expert": 2 * 3 + 1}
    for rank in World("gloo", 2).run(train_each, tmp_path):
        for name, (stock, fp8) in rank.items():
            assert (stock.gemms, fp8.gemms) == (0, titan.STEPS * gemms[name])
            assert fp8.losses == pytest.approx(stock.losses, rel=0.005)
            assert fp8.losses[-1] < 0.95 * fp8.losses[0]


def layers_of(config, name):
    """The layer of this name, built before and after the transform, with the same weights."""
    pair = config, FP8Transform().transform(copy.deepcopy(config))
    kinds = Linear.Config, GroupedLinear.Config
    stock, ours = (
        next(found for fqn, found, *_ in each.traverse(kinds) if fqn.endswith(name)).build() for each in pair
    )
    for part in stock.parameters():
        torch.nn.init.normal_(part, std=0.1)
    ours.load_state_dict(stock.state_dict())
    return stock.bfloat16(), ours.bfloat16()


def test_a_stacked_layer_is_quantlibs_linear_in_fp8_and_the_stock_one_outside():
    stock, ours = layers_of(llama3_debugmodel().model, "w13")
    x = torch.randn(20, 256, dtype=torch.bfloat16)

    def expected(x):
        with ql.fp8_recipe():
            return ql.linear(x, stock.weight.flatten(0, 1)).unflatten(1, (2, -1))

    with expect_gemms(3):
        found = step(ours, x)
    torch.testing.assert_close(found, step(stock, x, forward=expected), rtol=0, atol=0)
    torch.testing.assert_close(step(ours, x, ql.fp8_recipe(enabled=False)), step(stock, x), rtol=0, atol=0)


def test_experts_with_a_bias_of_their_own_are_close_in_fp8_and_the_stock_ones_outside():
    stock, ours = layers_of(debug_model(gpt_oss), "routed_experts.w13")
    x, offsets = torch.randn(3 * stock.group_size, stock.in_features).bfloat16(), torch.arange(1, stock.group_size + 1)

    def run(layer, block=None):
        return step(layer, x, block, lambda x: layer(x, 3 * offsets.int()))

    with expect_gemms(3):
        found = run(ours)
    for actual, wanted in zip(found, run(stock), strict=True):
        assert (actual - wanted).float().norm() <= 0.06 * wanted.float().norm()
    torch.testing.assert_close(run(ours, ql.fp8_recipe(enabled=False)), run(stock), rtol=0, atol=0)


def test_skip_and_recipes_choose_by_name_and_the_config_can_be_saved():
    transform = FP8Transform({"w2": ql.MXScaling()}, skip="layers.0")
    config = apply_transforms(llama3_debugmodel(), [transform])
    recipes = {name: getattr(layer, "recipe", None) for name, layer, *_ in config.model.traverse(Linear.Config)}
    assert recipes["layers.1.feed_forward.w2"] == ql.MXScaling()
    assert recipes["layers.1.feed_forward.w13"] == ql.BlockScaling()
    assert {name for name, recipe in recipes.items() if recipe is None} == notes(transform.report).keys()
    assert len(notes(transform.report)) == 4 + 1
    assert notes(transform.report)["lm_head"] == "output head"
    assert '"type": "MXScaling"' in json.dumps(config.to_dict())


def test_layers_that_would_not_run_in_fp8_are_left_with_the_reason():
    (transform := FP8Transform()).transform(debug_model(deepseek_v4))
    left = notes(transform.report)
    assert left["layers.0.attention.wo_a"].endswith("reads its weight without calling it")
    assert {why.split()[0] for name, why in left.items() if name.endswith("router.gate")} == {"HiMidLoLinear"}


def test_lora_trains_beside_fp8_whatever_the_order_in_the_list():
    config = apply_transforms(llama3_debugmodel(), [LoRATransform(rank=8), FP8Transform()])
    layer = config.model.layers[0].feed_forward.w2.build()
    with expect_gemms(2):
        layer(torch.randn(4, layer.in_features, requires_grad=True)).sum().backward()
    assert [name for name, part in layer.named_parameters() if part.grad is not None] == [
        "lora_a.weight",
        "lora_b.weight",
    ]


@pytest.mark.parametrize("earlier", [LoRATransform(rank=8), FP8Transform()], ids=["lora", "fp8"])
def test_a_model_that_an_earlier_call_has_changed_is_refused(earlier):
    config = apply_transforms(llama3_debugmodel(), [earlier])
    with pytest.raises(ql.UnsupportedError, match="Pass all transforms to one call"):
        apply_transforms(config, [FP8Transform()])


def test_async_tensor_parallelism_is_refused():
    with pytest.raises(ValueError, match="cannot be combined"):
        apply_transforms(
            llama3_debugmodel(), [FP8Transform(), AsyncTensorParallelTransform(enable_sequence_parallel=True)]
        )
