"""`GatedMLP` against the same three Linears called one by one."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.formats import E4M3, E5M2
from tests.support.data import ROWS, TILES, assert_all_equal, label, relative_error, varied
from tests.support.fusion import Ops, assert_all_close, saved_tensors
from tests.support.training import expect_gemms, gradients, step

DEFAULT = ql.BlockScaling()
RECIPES = {
    "default": DEFAULT,
    "tile_wgrad": ql.BlockScaling(tile_wgrad=True),
    "E5M2 gradients, fp32 scales": ql.BlockScaling(grad_dtype=E5M2, pow2=False),
    "wide forward": ql.BlockScaling(high_precision=["forward"]),
    "wide dgrad": ql.BlockScaling(high_precision=["dgrad"]),
    "wide wgrad": ql.BlockScaling(high_precision=["wgrad"]),
    "mirrored": ql.Recipe(forward=(TILES, ROWS), dgrad=(ROWS, ROWS), wgrad=(TILES, ROWS)),
}
FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": nn.GELU("tanh")}


def composed(mlp, wide=True):
    """With `wide` it rounds where the fused layer does: once, after the product."""

    def forward(x):
        gate, up = mlp.gate_proj(x), mlp.up_proj(x)
        dtype = torch.float32 if wide else gate.dtype
        return mlp.down_proj((FUNCTIONS[mlp.activation](gate.to(dtype)) * up.to(dtype)).to(gate.dtype))

    return forward


def build(device="cpu", dtype=torch.float32, recipe=DEFAULT, tokens=140, **options):
    mlp = ql.GatedMLP(144, 272, **{"bias": True, **options}, device=device, dtype=dtype, recipe=recipe)
    return mlp, varied(tokens, 144, dtype, device, spread=1)


def check_against_composition(mlp, x, block=None):
    assert_all_close(step(mlp, x, block), step(mlp, x, block, composed(mlp)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_product_follows_the_recipe(plain_device, recipe):
    check_against_composition(*build(plain_device, recipe=RECIPES[recipe]))


def test_every_backend(real_device):
    check_against_composition(*build(real_device, torch.bfloat16, RECIPES["tile_wgrad"]))


@pytest.mark.parametrize(("activation", "dtype"), [("gelu", torch.float32), ("gelu_tanh", torch.float16)], ids=label)
def test_the_other_activations(plain_device, activation, dtype):
    check_against_composition(*build(plain_device, dtype, RECIPES["tile_wgrad"], activation=activation))


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(0,), (), (3, 43)], ids=str)
def test_any_token_count_and_width(real_device, shape):
    mlp = ql.GatedMLP(136, 200, bias=True, device=real_device, dtype=torch.bfloat16, recipe=RECIPES["tile_wgrad"])
    check_against_composition(mlp, torch.randn(*shape, 136, device=real_device, dtype=torch.bfloat16))


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_without_a_recipe_it_is_the_composition_bit_for_bit(plain_device, activation):
    mlp, x = build(plain_device, torch.bfloat16, None, 5, activation=activation)
    with expect_gemms(0):
        assert_all_equal(step(mlp, x), step(mlp, x, forward=composed(mlp, wide=False)))


def copies(saved, mlp):
    """The saved matrices that take memory of their own."""
    weights = {weight.data_ptr() for weight in mlp.parameters()}
    return [(t.dtype, t.shape) for t in saved.values() if t.dtype != torch.float32 and t.data_ptr() not in weights]


def test_the_input_is_quantized_and_saved_once_and_the_product_never_saved(plain_device):
    mlp, x = build(plain_device, torch.bfloat16, tokens=384, bias=False)
    with Ops() as ops, saved_tensors() as saved:
        step(mlp, x)
    # The input, three weights twice and the output's gradient; nine products, one of them accumulating.
    assert ops.counts == {"quantize": 8, "gated": 1, "gated_backward": 1, "gemm": 8, "gemm_fused": 1}
    assert copies(saved, mlp) == [(torch.bfloat16, (384, 272))] * 2 + [(E4M3, (144, 384))]


def test_the_compiler_saves_no_copy_of_a_weight_either(plain_device):
    mlp, x = build(plain_device, torch.bfloat16, tokens=384, bias=False)
    compiled = torch.compile(mlp, fullgraph=True, dynamic=False)
    compiled(x)
    with saved_tensors() as saved:
        compiled(x)
    assert sorted(copies(saved, mlp), key=str) == [(torch.bfloat16, (384, 272))] * 2 + [(E4M3, (144, 384))]


@pytest.mark.parametrize(
    ("trained", "gemms", "saved_matrices"),
    [
        (["x"], 3, 2),
        (["gate_proj.weight"], 2, 2 + 1),
        (["up_proj.weight", "gate_proj.bias"], 2, 2 + 1),
        (["up_proj.bias"], 1, 2),
        (["down_proj.weight"], 1, 2),
        (["down_proj.bias"], 0, 0),
    ],
    ids=str,
)
def test_frozen_tensors_cost_nothing(trained, gemms, saved_matrices):
    mlp, x = build(tokens=90)
    leaves = {"x": x, **dict(mlp.named_parameters())}
    expected = dict(zip(leaves, step(mlp, x)[1:], strict=True))
    for name, leaf in leaves.items():
        leaf.requires_grad_(name in trained)
    with saved_tensors() as saved:
        y = mlp(x)
    with expect_gemms(gemms):
        actual = gradients(y, x, mlp)[1:]
    assert_all_equal(actual, [expected[name] if name in trained else None for name in leaves])
    assert sum(t.dtype == E4M3 or t.shape == (90, 272) for t in saved.values()) == saved_matrices


@pytest.mark.parametrize("recipe", ["tile_wgrad", "wide dgrad"])
def test_autocast_sets_the_output_and_leaves_the_gradients_fp32(plain_device, recipe):
    mlp, x = build(plain_device, recipe=RECIPES[recipe], tokens=20)
    block = torch.autocast(plain_device.type, torch.bfloat16)
    results = step(mlp, x, block)
    assert [t.dtype for t in results] == [torch.bfloat16] + [torch.float32] * 7
    assert_all_close(results, step(mlp, x, block, composed(mlp, wide=recipe == "tile_wgrad")))


def test_an_overflow_reaches_the_gradients(plain_device):
    mlp, x = build(plain_device, torch.float16, RECIPES["tile_wgrad"], 9, activation="gelu_tanh")
    x[3] = 2000  # `gate` and `up` fit in float16, and their product does not.
    assert mlp.gate_proj(x).isfinite().all()
    y, *_, down_grad, _ = step(mlp, x)
    assert y.isnan().all(1).tolist() == [row == 3 for row in range(9)]
    assert down_grad.isnan().any()


@pytest.mark.parametrize("recipe", ["default", "wide wgrad"])
def test_a_gradient_of_stride_0_and_a_second_backward(plain_device, recipe):
    mlp, x = build(plain_device, recipe=RECIPES[recipe], tokens=9)
    y, leaves = mlp(x.requires_grad_()).mul_(1), (x, *mlp.parameters())
    expected = torch.autograd.grad(y, leaves, torch.ones_like(y), retain_graph=True)
    assert_all_equal(torch.autograd.grad(y.sum(), leaves, retain_graph=True), expected)
    with pytest.raises(ql.UnsupportedError, match="double backward"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_checkpointing_and_offloading_change_nothing(plain_device):
    mlp, x = build(plain_device, recipe=None, tokens=9)
    expected = step(mlp, x, ql.fp8_recipe())
    assert relative_error(expected[0], mlp(x)) > 0.01
    for reentrant in (False, True):
        actual = step(mlp, x, ql.fp8_recipe(), lambda x, kind=reentrant: checkpoint(mlp, x, use_reentrant=kind))
        assert_all_equal(actual, expected)
    with torch.autograd.graph.save_on_cpu(pin_memory=plain_device.type == "cuda"):
        assert_all_equal(step(mlp, x, ql.fp8_recipe()), expected)


def test_compiled_it_is_one_op_each_way(plain_device):
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    mlp, x = build(plain_device, torch.bfloat16, bias=False)
    actual, (forward, backward) = run_and_get_code(step, mlp, x, forward=torch.compile(mlp.forward, fullgraph=True))
    assert_all_equal(actual, step(mlp, x))
    calls = [re.findall(r"^ +\w+ = torch\.ops\.quantlib\.(\w+)", code, re.MULTILINE) for code in (forward, backward)]
    assert calls == [["gated_mlp"], ["gated_mlp_backward"]]
    assert not any(kernel in backward for kernel in ("cpp_fused", "triton_poi", "copy_(", "clone"))


def test_compiled_with_changing_token_counts():
    torch.compiler.reset()
    mlp, x = build(recipe=None)
    compiled = torch.compile(mlp.forward, fullgraph=True, backend="aot_eager")
    for tokens in (130, 140, 135):
        assert_all_equal(step(mlp, x[:tokens], ql.fp8_recipe(), compiled), step(mlp, x[:tokens], ql.fp8_recipe()))


@pytest.mark.parametrize("recipe", ["default", "wide wgrad"])
def test_an_exported_program_infers_but_refuses_to_train(recipe):
    mlp, x = build(recipe=RECIPES[recipe], tokens=7)
    y = torch.export.export(mlp.requires_grad_(False), (x,)).module()(x.requires_grad_())
    assert torch.equal(y, mlp(x))
    with pytest.raises(ql.UnsupportedError, match="train the converted model itself"):
        y.sum().backward()


def test_the_meta_device_gives_shapes():
    mlp, x = build("meta", tokens=7)
    assert [t.shape for t in step(mlp, x)] == [x.shape, x.shape, *(p.shape for p in mlp.parameters())]


def test_its_recipe_is_that_of_its_projections():
    mlp, x = build(recipe=None, tokens=3)
    mlp.recipe = RECIPES["tile_wgrad"]
    assert mlp.recipe == mlp.down_proj.recipe == RECIPES["tile_wgrad"]
    ql.revert(mlp)
    with pytest.raises(ValueError, match=r"reverted.*convert\(layer, recipe\)"):
        mlp.recipe = DEFAULT
    with expect_gemms(0):
        mlp(x)
    assert {layer.note for layer in ql.convert(mlp, DEFAULT).layers} == {"fused gated MLP (silu)"}
    with Ops() as ops:
        mlp(x)
    assert (mlp.recipe, ops.counts["gated"]) == (DEFAULT, 1)


@pytest.mark.usefixtures("no_launches")
def test_bad_input():
    with pytest.raises(ValueError, match=r"activation is 'relu'.*gelu_tanh"):
        ql.GatedMLP(8, 8, "relu")
    with pytest.raises(TypeError, match="GatedMLP: recipe is"):
        ql.GatedMLP(8, 8, recipe="fp8")
    mlp, x = build(tokens=3)
    with pytest.raises(ValueError, match=r"GatedMLP of shape .*: the input must be .* not \(3, 8\)"):
        mlp(x[:, :8])
    mlp.down_proj.half()
    with pytest.raises(TypeError, match=r"weight is torch\.float16"):
        mlp(x)
    mlp.up_proj = ql.Linear(144, 100, recipe=DEFAULT)
    with pytest.raises(ValueError, match=r"\(272, 144\), \(100, 144\) and \(144, 272\)"):
        mlp(x)
