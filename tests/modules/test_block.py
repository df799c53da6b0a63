"""`RMSNormLinear` and `RMSNormMLP`, beside the same layers called one by one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.matmul.epilogues import add_residual
from quantlib.matmul.op import run_gemm
from tests.support.data import (
    ROWS,
    TILES,
    assert_all_equal,
    assert_within,
    exact_product,
    label,
    relative_error,
    varied,
)
from tests.support.fusion import Ops, assert_all_close, assert_as_accurate, saved_tensors
from tests.support.training import expect_gemms, step

DEFAULT = ql.BlockScaling()


class Both(nn.Module):
    def __init__(self, width=144, hidden=256, bias=False, recipe=DEFAULT, **options):
        super().__init__()
        self.first = ql.RMSNormLinear(width, width, bias, return_residual=True, recipe=recipe, **options)
        self.second = ql.RMSNormMLP(width, hidden, bias=bias, recipe=recipe, **options)
        for norm in (self.first.norm, self.second.norm):
            nn.init.normal_(norm.weight, 1, 0.5)

    def forward(self, x):
        y, residual = self.first(x)
        return self.second(residual + y)

    def by_parts(self, x):
        x = x + self.first.linear(self.first.norm(x))
        return x + self.second.mlp(self.second.norm(x))


def compare_errors(model, x, block):
    exact = step(model, x, ql.fp8_recipe(enabled=False))
    for _ in range(2):
        assert_as_accurate(step(model, x, block), step(model, x, block, model.by_parts), exact)


def compare(model, x, block=None, tolerance=0.02):
    """The parts round to FP8 where the halves do, so only a few values move to another neighbour."""
    expected = step(model, x, block, model.by_parts)
    for _ in range(2):  # The second replays.
        assert_all_close(step(model, x, block), expected, tolerance)


@pytest.mark.sweep
@pytest.mark.ragged
@pytest.mark.parametrize(("hidden", "bias", "gemms"), [(256, False, 9), (200, False, 12), (256, True, 12)])
def test_they_equal_their_parts(device, hidden, bias, gemms):
    model = Both(hidden=hidden, bias=bias, device=device, dtype=torch.bfloat16)
    x = varied(130, 144, torch.bfloat16, device, 1).view(2, 65, 144)
    compare(model, x, tolerance=0.03)
    with expect_gemms(gemms):
        step(model, x)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2048, 8191])
@pytest.mark.parametrize("autocast", [False, True])
def test_so_they_do_at_a_models_sizes(tokens, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = Both(2560, 9728, device="cuda", dtype=dtype), torch.randn(tokens, 2560, device="cuda", dtype=dtype)
    compare_errors(model, x, torch.autocast("cuda", torch.bfloat16, autocast))


@pytest.mark.parametrize(
    "recipe",
    [ql.BlockScaling(tile_wgrad=True), ql.BlockScaling(pow2=False), ql.BlockScaling(grad_dtype=torch.float8_e5m2)],
    ids=["tile_wgrad", "fp32 scales", "E5M2"],
)
def test_each_blockwise_recipe_is_fused(plain_device, recipe):
    model, x = Both(recipe=recipe, device=plain_device), varied(130, 144, device=plain_device, spread=1)
    compare(model, x)
    with Ops() as ops:
        step(model, x)
    names = "rms_norm_operand", "rms_norm_quantize", "rms_norm_backward", "quantize_stacked"
    assert [ops.counts[name] for name in names] == [2] * 4


@pytest.mark.parametrize("recipe", [None, ql.RowScaling(), ql.BlockScaling(high_precision="wgrad")], ids=str)
def test_under_any_other_they_are_their_parts(recipe):
    model, x = Both(recipe=recipe), varied(9, 144)
    assert_all_close(step(model, x), step(model, x, None, model.by_parts), 1e-6)


@pytest.mark.parametrize("part", ["first.norm", "first.linear", "second.norm", "second.mlp", "second.mlp.up_proj"])
def test_a_hook_on_a_part_runs(part):
    model, x = Both(), varied(9, 144)
    model.get_submodule(part).register_forward_hook(lambda module, args, y: 2 * y)
    compare(model, x)


def test_float32_weights_under_autocast_keep_a_float32_residual(plain_device):
    model, x = Both(device=plain_device), varied(130, 144, device=plain_device, spread=1)
    compare_errors(model, x, torch.autocast(plain_device.type, torch.bfloat16))


@pytest.mark.parametrize("trained", ["norm.weight", "up_proj.weight", "down_proj.weight", "linear.weight", "nothing"])
def test_only_what_trains_gets_a_gradient(trained):
    model, x = Both(), varied(130, 144, spread=1)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(trained))
    compare(model, x)
    if parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]:
        found = [torch.autograd.grad(forward(x).square().sum(), parameters) for forward in (model, model.by_parts)]
        assert_all_close(*found, 0.02)


def test_frozen_and_cached_weights_are_fused(plain_device):
    model, x = Both(device=plain_device), varied(130, 144, device=plain_device, spread=1)
    expected = step(model, x)
    with ql.quantize_once(model):
        assert_all_equal(step(model, x), expected)
    ql.freeze(model)
    compare(model, x)
    with Ops() as ops:
        step(model, x)
    assert ops.counts["rms_norm_backward"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gives_the_same_bits(plain_device, reentrant):
    model, x = Both(recipe=None, device=plain_device), varied(130, 144, device=plain_device, spread=1)
    recomputed = step(model, x, ql.fp8_recipe(), lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_all_equal(recomputed, step(model, x, ql.fp8_recipe()))


def test_a_compiled_one_is_its_parts():
    model, x = Both(), varied(130, 144, spread=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_all_close(step(model, x, None, compiled), step(model, x), 0.02)


@pytest.mark.parametrize("shape", [(144,), (0, 144), (2, 0, 144), (1, 2, 3, 144)], ids=str)
def test_any_leading_axes(shape):
    compare(Both(), torch.randn(shape))


def test_outputs_may_be_changed_in_place_and_inputs_may_not():
    model, x = Both(), varied(9, 144)
    for layer in (model.second, ql.RMSNormLinear(144, 8, recipe=DEFAULT)):
        assert_all_equal(
            step(layer, x, None, lambda x, f=layer: f(x).mul_(2)), step(layer, x, None, lambda x, f=layer: 2 * f(x))
        )
        y = layer(changed := x.clone())
        changed += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_bad_input_is_refused():
    model = Both()
    with pytest.raises(TypeError, match=r"input is torch.bfloat16 and weight is torch.float32"):
        model(torch.ones(2, 144, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.ones(2, 100))
    x = torch.ones(2, 144, requires_grad=True)
    with pytest.raises(ql.UnsupportedError, match="double backward"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


def saved_bytes(layer, x):
    with saved_tensors() as saved:
        layer(x.requires_grad_())
    return sum(tensor.nbytes for tensor in saved.values() if not isinstance(tensor, nn.Parameter))


def test_an_mlp_saves_its_input_and_two_projections_and_no_more():
    x, sizes = torch.randn(256, 128, dtype=torch.bfloat16), []
    for recipe in (DEFAULT, ql.BlockScaling(fp8_activations=True)):
        sizes.append(saved_bytes(ql.RMSNormMLP(128, 512, dtype=x.dtype, recipe=recipe), x) // len(x))
    assert sizes == [2 * 128 + 4 + 2 * 1024, 2 * 128 + 4 + 1024 + 4 * 8]


@pytest.mark.sweep
@pytest.mark.parametrize("hidden", [256, 200])
@pytest.mark.parametrize("kind", [ql.RMSNormMLP, ql.GatedMLP])
def test_fp8_activations_change_only_the_gradients(loss_device, kind, hidden):
    layer, x = kind(144, hidden, device=loss_device), varied(130, 144, device=loss_device, spread=1)
    exact, usual, smaller = (
        step(copy.deepcopy(layer), x, ql.fp8_recipe(recipe, enabled=recipe is not None))
        for recipe in (None, DEFAULT, ql.BlockScaling(fp8_activations=True))
    )
    assert torch.equal(smaller[0], usual[0])
    for got, near, wanted in zip(smaller[1:], usual[1:], exact[1:], strict=True):
        assert 0 < relative_error(got, near) < 0.07
        assert relative_error(got, wanted) < 0.1


def test_fp8_activations_compile():
    layer, x = ql.GatedMLP(144, 200, recipe=ql.BlockScaling(fp8_activations=True)), varied(130, 144)
    assert_all_equal(step(layer, x, None, torch.compile(layer, fullgraph=True, backend="aot_eager")), step(layer, x))


@pytest.mark.ragged
@pytest.mark.parametrize("sizes", [(9, 136, 4200), (300, 136, 200), (300, 133, 200)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "has_bias"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)], ids=label
)
def test_the_gemm_adds_a_residual_and_leaves_it(device, sizes, dtype, has_bias):
    a, b = (
        q.quantize(varied(rows, sizes[2], device=device, spread=1))
        for q, rows in zip((ROWS, TILES), sizes, strict=False)
    )
    product, slack = exact_product(a, b)
    residual, bias = (50 * torch.randn_like(product)).to(dtype), torch.randn_like(product[0]).to(dtype)
    before = residual.clone()
    out = run_gemm(a, b, add_residual(residual, bias if has_bias else None), dtype, None)
    assert_within(out, product + residual + has_bias * bias, slack)
    assert torch.equal(residual, before)


def test_with_no_recipe_it_is_pytorchs_own():
    layer, x = ql.RMSNormLinear(144, 40, eps=0.1), varied(9, 144)
    assert torch.equal(layer(x), F.linear(F.rms_norm(x, (144,), layer.norm.weight, 0.1), layer.linear.weight))


@pytest.mark.parametrize(("kind", "gemms"), [(ql.RMSNormLinear, 1), (ql.RMSNormMLP, 3)])
def test_setting_the_recipe_binds_it(kind, gemms):
    layer, x = kind(16, 32), torch.randn(3, 16)
    layer.recipe = DEFAULT
    with expect_gemms(gemms):
        layer(x)
    assert (layer.recipe, kind(16, 32, recipe=DEFAULT).recipe) == (DEFAULT, DEFAULT)
    layer.recipe = None
    with expect_gemms(0):
        layer(x)
    with pytest.raises(TypeError, match=f"^{kind.__name__}: recipe is"):
        layer.recipe = "fp8"
    ql.revert(layer)
    with pytest.raises(ValueError, match=f"^{kind.__name__}: .*reverted"):
        layer.recipe = DEFAULT


@pytest.mark.parametrize(
    ("kind", "option", "error"),
    [
        (ql.RMSNormLinear, "recipe", TypeError),
        (ql.RMSNormLinear, "return_residual", TypeError),
        (ql.RMSNormMLP, "recipe", TypeError),
        (ql.RMSNormMLP, "activation", ValueError),
    ],
)
def test_a_bad_argument_is_named_with_the_layer(kind, option, error):
    with pytest.raises(error, match=f"^{kind.__name__}: {option} is 'no'"):
        kind(16, 32, **{option: "no"})
