"""`linear_cross_entropy` and its layer, against PyTorch in float64."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.ops.linear_cross_entropy import chunk_loop, grad_gemms
from tests.support.data import assert_all_equal, label
from tests.support.losses import (
    EVERYTHING,
    assert_errors_below,
    each_option,
    each_reduction,
    frozen,
    fused_head,
    head_inputs,
    labels_for,
    loss_and_gradients,
    realized,
    stock_head,
)
from tests.support.training import expect_gemms

TILED = ql.BlockScaling(tile_wgrad=True)
each_mode = pytest.mark.parametrize("recipe", [None, ql.BlockScaling()], ids=["wide", "fp8"])
LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 2e-5}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunk_loop, "chunk_rows", lambda *_: 128)


def under(recipe):
    return ql.fp8_recipe(recipe, enabled=recipe is not None)


def check(recipe, inputs, target, workspace_bytes=2**30, fp8_limit=0.025, **options):
    with under(recipe):
        actual = loss_and_gradients(fused_head, inputs, target, workspace_bytes=workspace_bytes, **options)
    expected = loss_and_gradients(stock_head, inputs, target, dtype=torch.float64, **options)
    assert [result.dtype for result in actual] == [torch.float32, *(x.dtype for x in inputs if x is not None)]
    assert_errors_below(actual, expected, 1e-5, LIMITS[inputs[0].dtype] if recipe is None else fp8_limit)
    return actual


def check_frozen(inputs, target, **options):
    """Without the weight's gradient, the kernels take the logits' straight from their GEMM."""
    with ql.fp8_recipe():
        actual = loss_and_gradients(frozen(fused_head, *inputs[1:]), inputs[:1], target, **options)
    expected = loss_and_gradients(frozen(stock_head, *inputs[1:]), inputs[:1], target, dtype=torch.float64, **options)
    assert_errors_below(actual, expected, 1e-5, 0.025)
    return actual[1]


@each_option
@each_mode
@pytest.mark.sweep
def test_every_option(loss_device, options, recipe):
    target = labels_for((40,), 129, loss_device, options.get("ignore_index", -100))
    check(recipe, head_inputs(40, 24, 129, loss_device), target, **realized(options, 129, loss_device))


@pytest.mark.ragged
@pytest.mark.usefixtures("small_chunks")
@each_mode
@pytest.mark.sweep
def test_chunks_that_are_full_partly_kept_and_all_ignored(device, recipe):
    inputs, target = head_inputs(300, 136, 257, device), labels_for((300,), 257, device)
    target[100:230] = -100
    inputs[0][100] = math.nan  # An ignored token may hold anything.
    with under(recipe):
        actual = loss_and_gradients(fused_head, inputs, target, reduction="sum")
    inputs[0][100] = 0
    assert_all_equal(actual, check(recipe, inputs, target, reduction="sum"))
    assert not actual[1][target == -100].any()
    target[100:200] = 7
    check(recipe, inputs, target, reduction="sum")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("tokens", "width", "order"), [(200, 136, "xxww"), (200, 24, "xwxw"), (300, 136, "xwxwxw")])
def test_the_weights_gradient_waits_for_a_second_chunk_if_that_takes_less_memory(plain_device, tokens, width, order):
    inputs, target = head_inputs(tokens, width, 257, plain_device), labels_for((tokens,), 257, plain_device)
    with mock.patch.object(grad_gemms, "gemm_of_powers_of_two", wraps=grad_gemms.gemm_of_powers_of_two) as multiply:
        check(TILED, inputs, target)
    assert "".join("w" if call.args[0].shape[0] == 257 else "x" for call in multiply.call_args_list) == order


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", HIGH_PRECISION_DTYPES, ids=label)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@each_mode
@pytest.mark.sweep
def test_every_dtype_with_every_option(loss_device, dtype, reduction, recipe):
    inputs, target = head_inputs(170, 24, 100, loss_device, dtype), labels_for((170,), 100, loss_device, 3, ignored=0.1)
    check(recipe, inputs, target, reduction=reduction, **realized(EVERYTHING, 100, loss_device))


@pytest.mark.ragged
@pytest.mark.parametrize(("tokens", "width", "classes"), [(1, 1, 5), (7, 9, 129), (13, 20, 257), (9, 520, 5)])
@each_mode
def test_padding_gets_no_probability(loss_device, tokens, width, classes, recipe):
    # A single value has no others to average its rounding, which in FP8 is up to 2^-4.
    dtype, fp8_limit = (torch.float32, 2**-4) if width == 1 else (torch.bfloat16, 0.025)
    hidden, weight, bias = head_inputs(tokens, width, classes, loss_device, dtype)
    target = labels_for((tokens,), classes, loss_device, ignored=0)
    check(recipe, (hidden, weight / 8, bias / 8 - 1), target, fp8_limit=fp8_limit, softcap=1.0)


@pytest.mark.ragged
@pytest.mark.parametrize(("tokens", "width", "classes"), [(7, 16, 129), (300, 136, 257)])
def test_ragged_shapes_without_a_bias_or_options(plain_device, tokens, width, classes):
    """On Hopper, these have a gradient kernel of their own."""
    hidden, weight, _ = head_inputs(tokens, width, classes, plain_device)
    check(ql.BlockScaling(), (hidden, weight, None), labels_for((tokens,), classes, plain_device))


@pytest.mark.ragged
@each_mode
def test_gpt2s_vocabulary(plain_device, recipe):
    target = labels_for((70,), 50257, plain_device).index_fill(0, torch.tensor(0, device=plain_device), 50256)
    check(recipe, head_inputs(70, 40, 50257, plain_device), target)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_gpu_backend")
@pytest.mark.parametrize("recipe", [None, TILED], ids=["wide", "fp8"])
def test_many_tiles_for_each_block_give_the_same_bytes_every_time(recipe):
    inputs, target = head_inputs(3000, 520, 9000, "cuda"), labels_for((3000,), 9000, "cuda")
    results = [check(recipe, inputs, target) for _ in range(3)]
    assert_all_equal(results[0] * 2, results[1] + results[2])


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, TILED], ids=["wide", "fp8"])
def test_a_chunk_of_more_than_2_to_the_31_logits(recipe):
    inputs, target = head_inputs(16640, 64, 2**17, "cuda"), labels_for((16640,), 2**17, "cuda", ignored=0)
    with under(recipe):
        whole, chunked = (loss_and_gradients(fused_head, inputs, target, workspace_bytes=n) for n in (2**33, 2**30))
    assert_errors_below(*([loss, x[-128:], w[-128:]] for loss, x, w, _ in (whole, chunked)), 1e-5, 0.025)
    torch.cuda.empty_cache()


@each_reduction
@each_mode
@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.sweep
def test_with_every_label_ignored_the_loss_and_gradients_are_zero(loss_device, reduction, recipe, tokens):
    inputs, target = head_inputs(tokens, 24, 129, loss_device), torch.full((tokens,), -100, device=loss_device)
    with under(recipe):
        results = loss_and_gradients(fused_head, inputs, target, reduction=reduction)
    assert len(results) == 4
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("scale", [0.37, 65536])
@each_mode
@pytest.mark.sweep
def test_a_scaled_loss(loss_device, scale, recipe):
    check(recipe, head_inputs(40, 24, 129, loss_device), labels_for((40,), 129, loss_device), scale=scale)


@each_reduction
@each_mode
def test_a_second_backward_and_the_inputs_stay(plain_device, reduction, recipe):
    inputs, target = head_inputs(40, 24, 129, plain_device), labels_for((40,), 129, plain_device)
    leaves = [x.clone().requires_grad_() for x in inputs]
    with under(recipe):
        loss = fused_head(*leaves, target, reduction=reduction).sum()
    first = torch.autograd.grad(loss * 4, leaves, retain_graph=True)
    assert_all_equal([4 * grad for grad in torch.autograd.grad(loss, leaves)], first)
    assert_all_equal([leaf.detach() for leaf in leaves], inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@each_mode
@pytest.mark.sweep
def test_confident_tokens_small_gradients_survive(loss_device, dtype, recipe):
    """Unscaled, these gradients are far below float16's smallest number."""
    hidden, weight, bias = head_inputs(64, 24, 129, loss_device, dtype)
    bias = torch.zeros_like(bias).index_fill(0, torch.tensor(0, device=loss_device), math.log(128 * 0.9995 / 0.0005))
    target = torch.zeros(64, dtype=torch.long, device=loss_device)
    check(recipe, (hidden, weight / 8, bias), target, scale=65536)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("where", range(3), ids=["hidden", "weight", "bias"])
@each_mode
@pytest.mark.sweep
def test_inf_or_nan_reaches_the_loss_and_the_gradients(loss_device, bad, where, recipe):
    inputs, target = head_inputs(8, 24, 129, loss_device), labels_for((8,), 129, loss_device, ignored=0)
    inputs[where].view(-1)[77] = bad
    with under(recipe):
        assert not any(result.isfinite().all() for result in loss_and_gradients(fused_head, inputs, target))


@pytest.mark.parametrize("mask", [-math.inf, -1e10, -1e12, -1e30])
@each_mode
@pytest.mark.sweep
def test_a_very_negative_bias_masks_classes(loss_device, recipe, mask):
    inputs = head_inputs(8, 24, 257, loss_device)
    inputs[2][100:] = mask
    assert not check(recipe, inputs, labels_for((8,), 100, loss_device))[2][100:].any()


@pytest.mark.parametrize(("trained", "products"), [((0,), 1), ((1,), 1), ((2,), 0), ((0, 1), 2)])
@pytest.mark.sweep
def test_what_is_frozen_is_not_computed(loss_device, trained, products):
    inputs, target = head_inputs(40, 24, 129, loss_device), labels_for((40,), 129, loss_device)
    expected = loss_and_gradients(stock_head, inputs, target, dtype=torch.float64)
    leaves = [inputs[index].requires_grad_() for index in trained]
    with expect_gemms(products), ql.fp8_recipe():
        loss = fused_head(*inputs, target)
        actual = [loss, *torch.autograd.grad(loss, leaves)]
        with torch.no_grad():
            assert torch.equal(fused_head(*inputs, target), loss)
    assert_errors_below(actual, [expected[0], *(expected[1 + index] for index in trained)], 1e-5, 0.025)


@each_option
@pytest.mark.sweep
def test_a_frozen_head_with_every_option(loss_device, options):
    target = labels_for((40,), 129, loss_device, options.get("ignore_index", -100))
    check_frozen(head_inputs(40, 24, 129, loss_device), target, reduction="none", **realized(options, 129, loss_device))


@pytest.mark.ragged
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", HIGH_PRECISION_DTYPES, ids=label)
@pytest.mark.sweep
def test_a_frozen_head_with_chunks_that_are_full_partly_kept_and_all_ignored(device, dtype):
    inputs, target = head_inputs(300, 136, 257, device, dtype), labels_for((300,), 257, device)
    target[100:200] = -100
    assert not check_frozen(inputs, target, reduction="sum")[target == -100].any()


@pytest.mark.parametrize(
    ("labels", "others"), [(3000, 3000), (-3000, -3000), (30, 0), (-300, 0), (0, -1e10), (0, -1e30), (0, -math.inf)]
)
def test_a_frozen_heads_logits_may_be_far_past_the_range_of_exp(loss_device, labels, others):
    """Each argument is added to the logits of some classes."""
    hidden, weight, bias = head_inputs(16, 24, 300, loss_device, torch.float32)
    bias[:100] += labels
    bias[100:] += others
    check_frozen((hidden, weight, bias), labels_for((16,), 100, loss_device))


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("where", range(3), ids=["hidden", "weight", "bias"])
@pytest.mark.sweep
def test_inf_or_nan_reaches_a_frozen_heads_gradient(loss_device, bad, where):
    inputs, target = head_inputs(8, 24, 129, loss_device), labels_for((8,), 129, loss_device, ignored=0)
    inputs[where].view(-1)[77] = bad
    with ql.fp8_recipe():
        results = loss_and_gradients(frozen(fused_head, *inputs[1:]), inputs[:1], target)
    assert not any(result.isfinite().all() for result in results)


@pytest.mark.parametrize(
    "options", [{"head": False}, {"high_precision": "dgrad"}, {"high_precision": "wgrad"}], ids=str
)
def test_a_recipe_can_keep_the_head_out_of_fp8(plain_device, options):
    inputs, target = head_inputs(40, 24, 129, plain_device), labels_for((40,), 129, plain_device)
    with expect_gemms(0):
        assert_all_equal(check(ql.BlockScaling(**options), inputs, target), check(None, inputs, target))


@each_reduction
def test_shift_scores_each_position_against_the_next_label(plain_device, reduction):
    (hidden, *head), target = head_inputs(24, 24, 129, plain_device), labels_for((2, 12), 129, plain_device)
    inputs = hidden.view(2, 12, 24), *head
    actual = loss_and_gradients(fused_head, inputs, target, shift=True, reduction=reduction)

    def shifted(x, *rest):
        return stock_head(x[:, :-1], *rest, reduction=reduction)

    assert_errors_below(actual, loss_and_gradients(shifted, inputs, target[:, 1:], dtype=torch.float64), 1e-5, 5e-3)


@pytest.mark.ragged
@each_mode
@pytest.mark.sweep
def test_transposed_and_misaligned_operands(loss_device, recipe):
    (hidden, weight, bias), target = head_inputs(40, 24, 129, loss_device), labels_for((40,), 129, loss_device)
    expected = check(recipe, (hidden, weight, bias), target)

    def views(x, w, b, labels):
        return fused_head(torch.cat([x[0, :1], x.flatten()])[1:].view(40, 24), w.T.contiguous().T, b, labels)

    with under(recipe):
        actual = loss_and_gradients(views, (hidden, weight, bias), torch.stack([target, target], 1).int()[:, 0])
    assert_all_equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@each_mode
@pytest.mark.sweep
def test_autocast_rounds_the_operands_and_keeps_float32_gradients(loss_device, dtype, recipe):
    inputs = [x.float() for x in head_inputs(40, 24, 129, loss_device, dtype)]
    target = labels_for((40,), 129, loss_device)
    with under(recipe), torch.autocast(loss_device.type, dtype):
        actual = loss_and_gradients(fused_head, [inputs[0] * (1 + 2**-14), *inputs[1:]], target)
    assert {result.dtype for result in actual} == {torch.float32}
    expected = loss_and_gradients(stock_head, inputs, target, dtype=torch.float64)
    assert_errors_below(actual, expected, 2e-6, LIMITS[dtype] if recipe is None else 0.025)


def test_the_workspace_sets_the_chunks_and_many_chunks_add_no_error(plain_device):
    inputs, target = head_inputs(8192, 16, 128, plain_device), labels_for((8192,), 128, plain_device, ignored=0)
    smallest = 128 * 128 * (15 if plain_device.type == "cuda" else 52)
    with expect_gemms(2 * 64):
        check(TILED, inputs, target, workspace_bytes=smallest)
    check(None, inputs, target, workspace_bytes=smallest)  # 64 roundings to bfloat16 would give 1%.
    with pytest.raises(ValueError, match=r"workspace_bytes is 1,000, but the smallest chunk, 128 tokens, takes \d"):
        fused_head(*inputs, target, workspace_bytes=1000)


def test_the_layer_is_a_linear_with_its_loss(plain_device):
    options = realized(EVERYTHING, 129, plain_device) | {"reduction": "sum"}
    torch.manual_seed(1)
    layer = ql.LinearCrossEntropy(24, 129, True, plain_device, **options)
    torch.manual_seed(1)
    torch.testing.assert_close(layer.state_dict(), nn.Linear(24, 129, device=plain_device).state_dict())
    hidden, target = torch.randn(40, 24, device=plain_device), labels_for((40,), 129, plain_device, 3)
    torch.testing.assert_close(
        copy.deepcopy(layer)(hidden, target), stock_head(hidden, *layer.parameters(), target, **options)
    )


def test_class_weights_follow_the_layer_and_keep_their_values(plain_device):
    class_weight = torch.rand(129)
    layer = ql.LinearCrossEntropy(24, 129, device="meta", class_weight=class_weight)
    layer.to_empty(device=plain_device).bfloat16()
    assert_all_equal([layer.class_weight], [class_weight.to(plain_device)])


def test_the_layer_follows_blocks_convert_and_revert():
    layer, inputs = ql.LinearCrossEntropy(24, 129), (torch.randn(40, 24), labels_for((40,), 129, "cpu"))
    with expect_gemms(1), ql.fp8_recipe():
        layer(*inputs)
    assert "fused with the loss" in str(ql.convert(nn.Sequential(layer), TILED))
    with expect_gemms(1):
        layer(*inputs)
    ql.revert(layer)
    with expect_gemms(0):
        layer(*inputs)


@each_mode
def test_a_head_tied_to_the_embedding(plain_device, recipe):
    weight, target = head_inputs(1, 24, 129, plain_device)[1], labels_for((40,), 129, plain_device, ignored=0)

    def tied(head):
        return lambda w: head(w[target.flip(0)], w, None, target)

    with under(recipe):
        actual = loss_and_gradients(tied(fused_head), [weight])
    assert_errors_below(actual, loss_and_gradients(tied(stock_head), [weight], dtype=torch.float64), 1e-5, 0.025)
