"""`token_log_probs` and `token_statistics`, against PyTorch in float64."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.modules.token_log_probs import token_statistics
from quantlib.ops.token_log_probs import class_loop, op, reference
from quantlib.target import Target
from tests.support.data import assert_all_equal, label
from tests.support.losses import (
    errors,
    fused_log_probs,
    head_inputs,
    labels_for,
    lifelike,
    stock_statistics,
    values_and_gradients,
)
from tests.support.targets import GPUS
from tests.support.training import expect_gemms

FP8 = ql.BlockScaling()
each_mode = pytest.mark.parametrize("recipe", [None, FP8], ids=["wide", "fp8"])
LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 2e-5}
EVERY_FIELD = ("entropy", "predictions", "mean_logits", "log_sum_sq_probs")


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 256 classes. Forward keeps the logits of the first 384, or of 128 in float32."""
    monkeypatch.setattr(class_loop, "chunk_classes", lambda *_: 256)
    monkeypatch.setattr(op, "kept_bytes", lambda tokens, *_: -(-tokens // 128) * 128 * 800)


def ours(recipe, wanted=("entropy", "predictions")):
    def head(hidden, weight, bias, target, **options):
        return token_statistics(recipe, hidden, weight, target, bias=bias, wanted=wanted, **options)

    return head


def check(recipe, inputs, target, wanted=("entropy", "predictions"), shares=(1.0, 0.5), atol=5e-5, **options):
    values, grads = values_and_gradients(ours(recipe, wanted), inputs, target, None, shares, **options)
    exact, exact_grads = values_and_gradients(stock_statistics, inputs, target, torch.float64, shares, **options)
    assert [value is not None for value in values] == [True, *(name in wanted for name in EVERY_FIELD)]
    for value, expected in zip(values, exact, strict=True):
        if value is not None:
            expected = expected.float() if expected.is_floating_point() else expected
            torch.testing.assert_close(value, expected, atol=atol, rtol=0)
    assert [grad.dtype for grad in grads] == [x.dtype for x in inputs if x is not None]
    found = errors(grads, exact_grads)
    assert all(error <= (LIMITS[inputs[0].dtype] if recipe is None else 0.03) for error in found), found
    return [value for value in values if value is not None] + grads


def unbiased(tokens, width, classes, device):
    return *head_inputs(tokens, width, classes, device)[:2], None


@pytest.mark.ragged
@pytest.mark.usefixtures("small_chunks")
@each_mode
@pytest.mark.sweep
def test_kept_and_recomputed_chunks_with_ignored_tokens(device, recipe):
    inputs, target = unbiased(300, 136, 700, device), labels_for((300,), 700, device)
    target[100:230], target[:4] = -100, torch.tensor([0, 383, 384, 699])
    inputs[0][100] = math.nan  # An ignored token may hold anything.
    values, grads = values_and_gradients(ours(recipe), inputs, target, temperature=0.7)
    inputs[0][100] = 0
    assert_all_equal([*values[:3], *grads], check(recipe, inputs, target, temperature=0.7))
    assert not grads[0][target == -100].any()


@pytest.mark.ragged
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [(torch.bfloat16, FP8), (torch.float16, None), (torch.float32, None)],
    ids=["fp8", "float16", "float32"],
)
@pytest.mark.sweep
def test_every_option_and_result(loss_device, dtype, recipe):
    (hidden, *head), target = head_inputs(40, 20, 401, loss_device, dtype), labels_for((2, 20), 401, loss_device, 3)
    options = {"logit_scale": 0.8, "softcap": 5.0, "temperature": 0.6, "ignore_index": 3}
    check(recipe, (hidden.view(2, 20, 20), *head), target, EVERY_FIELD, **options)


@pytest.mark.interpreted
@pytest.mark.parametrize("kernel_device", ["interpreter"], indirect=True)
def test_the_kernels_in_fp8(kernel_device):
    check(FP8, unbiased(20, 24, 129, kernel_device), labels_for((20,), 129, kernel_device))


@pytest.mark.parametrize(
    ("wanted", "shares"), [((), (1, 0)), (("entropy",), (1, 0)), (("entropy",), (0, 1))], ids=["no", "unused", "only"]
)
@each_mode
@pytest.mark.sweep
def test_either_gradient_may_be_absent(loss_device, recipe, wanted, shares):
    check(recipe, unbiased(40, 24, 129, loss_device), labels_for((40,), 129, loss_device), wanted, shares)


@pytest.mark.parametrize("shares", [(1, 0), (0, 1)], ids=["log_probs", "entropy"])
@each_mode
@pytest.mark.sweep
def test_confident_tokens_whose_logits_are_all_near_minus_100(loss_device, recipe, shares):
    hidden, weight, target = (x.to(loss_device) for x in lifelike(128, 128, 300))
    hidden[:, 0] *= 2.5
    check(recipe, (hidden, weight, None), target, shares=shares, atol=3e-4)


@pytest.mark.ragged
@pytest.mark.parametrize(("tokens", "width", "classes"), [(1, 8, 1), (7, 9, 2), (9, 520, 5)])
@pytest.mark.sweep
def test_padding_gets_no_probability(loss_device, tokens, width, classes):
    hidden, weight, bias = head_inputs(tokens, width, classes, loss_device)
    inputs, target = (hidden, weight / 8, bias - 9), labels_for((tokens,), classes, loss_device, ignored=0)
    if classes > 1:
        check(None, inputs, target)
    else:
        values, grads = values_and_gradients(fused_log_probs, inputs, target)
        assert not any(result.any() for result in values + grads)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.sweep
def test_ties_go_to_the_lowest_class(loss_device):
    """In one block, in two blocks and in two chunks, with the label before, among and after them."""
    ties = [(5, 9), (130, 131), (20, 200), (255, 256), (300, 690), (0, 699)]
    hidden, weight = torch.eye(8).repeat_interleave(4, 0)[:24], torch.zeros(700, 8)
    for channel, pair in enumerate(ties):
        weight[pair, channel] = 3
    target = torch.tensor([label for low, high in ties for label in (low, high, 1, 698)])
    inputs = (x.to(loss_device) for x in (hidden.bfloat16(), weight.bfloat16(), target))
    assert ql.token_log_probs(*inputs).predictions.tolist() == [low for low, _ in ties for _ in range(4)]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("mask", [-math.inf, -1e30])
@each_mode
@pytest.mark.sweep
def test_a_very_negative_bias_masks_classes(loss_device, recipe, mask):
    inputs, target = head_inputs(8, 24, 520, loss_device), labels_for((8,), 100, loss_device)
    inputs[2][100:] = mask
    assert not check(recipe, inputs, target, temperature=0.5)[4][100:].any()
    inputs[2][1:] = mask  # No rival is left.
    values, grads = values_and_gradients(ours(recipe), inputs, torch.zeros_like(target))
    assert not any(result.any() for result in values[:3] + grads)


@pytest.mark.sweep
def test_a_masked_label_has_no_probability(loss_device):
    inputs, target = head_inputs(8, 24, 129, loss_device), torch.arange(8, device=loss_device)
    inputs[2][3] = -math.inf
    assert check(None, inputs, target)[0][3] == -math.inf


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("where", range(3), ids=["hidden", "weight", "bias"])
@each_mode
@pytest.mark.sweep
def test_inf_or_nan_reaches_the_values_and_the_gradients(loss_device, bad, where, recipe):
    inputs, target = head_inputs(8, 24, 129, loss_device), labels_for((8,), 129, loss_device, ignored=0)
    inputs[where].view(-1)[77] = bad
    values, grads = values_and_gradients(ours(recipe), inputs, target)
    assert not any(result.isfinite().all() for result in values[:2] + grads)
    assert all(0 <= prediction < 129 for prediction in values[2].tolist())


@pytest.mark.parametrize("tokens", [0, 5])
@each_mode
@pytest.mark.sweep
def test_with_every_label_ignored_all_is_zero(loss_device, recipe, tokens):
    target = torch.full((tokens,), -100, device=loss_device)
    values, grads = values_and_gradients(ours(recipe), unbiased(tokens, 24, 129, loss_device), target)
    assert torch.equal(values[2], target)
    assert not any(result.any() for result in values[:2] + grads)


@pytest.mark.parametrize(("trained", "products"), [((0,), 1), ((1,), 1), ((2,), 0), ((0, 1), 2)])
def test_it_follows_the_recipe_and_skips_what_is_frozen(plain_device, trained, products):
    inputs, target = head_inputs(40, 24, 129, plain_device), labels_for((40,), 129, plain_device)
    exact = [x.double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(sum(stock_statistics(*exact, target)[:2]).sum(), [exact[i] for i in trained])
    leaves = [inputs[index].requires_grad_() for index in trained]
    with ql.fp8_recipe():
        results = fused_log_probs(*inputs, target)
    with expect_gemms(products):
        assert max(errors(torch.autograd.grad(sum(results[:2]).sum(), leaves), expected)) < 0.03


@each_mode
def test_the_workspace_bounds_what_is_held_and_the_rest_is_computed_again(recipe, monkeypatch):
    monkeypatch.setattr(reference, "bytes_per_logit", lambda matrices: matrices + 0.2)  # as in the kernels
    inputs, target = unbiased(100, 16, 1400, "cpu"), labels_for((100,), 1400, "cpu")
    held, results = [], []
    for workspace in (2**30, 4 * 10**5):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, s=sizes: s.append(x.nbytes) or x, lambda x: x):
            results.append(values_and_gradients(ours(recipe), inputs, target, workspace_bytes=workspace)[1])
        held.append(max(sizes))
    assert held[1] <= 0.8 * 4 * 10**5 < held[0] < 2.1 * 128 * 1400
    assert max(errors(*results)) < 2e-3


def test_nothing_is_kept_without_a_gradient():
    inputs, target = head_inputs(8, 16, 129, "cpu"), labels_for((8,), 129, "cpu")
    with mock.patch.object(op, "kept_bytes", side_effect=AssertionError), torch.no_grad():
        results = ql.token_log_probs(inputs[0].requires_grad_(), inputs[1], target)
    assert results.entropy is None
    assert not results.log_probs.requires_grad


def test_chunks_fill_the_gpus_waves():
    assert class_loop.chunk_classes(22016, 3 * 2**30, GPUS["sm_90"]._replace(sms=132)) == 3 * 64 * 132
    assert class_loop.chunk_classes(1000, 5 * 200_000, Target("cpu")) == 128


@pytest.mark.usefixtures("small_chunks")
@each_mode
def test_a_second_backward_a_checkpoint_and_results_changed_in_place(plain_device, recipe):
    inputs, target = unbiased(40, 24, 700, plain_device), labels_for((40,), 700, plain_device)
    leaves, head = [x.clone().requires_grad_() for x in inputs[:2]], ours(recipe)

    def loss(hidden, weight):
        results = head(hidden, weight, None, target)
        return (results.log_probs.mul_(2) + results.entropy.neg_()).sum()

    total = loss(*leaves)
    first = torch.autograd.grad(total, leaves, retain_graph=True)
    assert_all_equal(torch.autograd.grad(total, leaves), first)
    assert_all_equal(torch.autograd.grad(checkpoint(loss, *leaves, use_reentrant=False), leaves), first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@each_mode
def test_autocast_rounds_the_operands_and_keeps_float32_gradients(dtype, recipe):
    inputs, target = [x.float() for x in head_inputs(40, 24, 129, "cpu", dtype)], labels_for((40,), 129, "cpu")
    with torch.autocast("cpu", dtype):
        values, grads = values_and_gradients(ours(recipe), [inputs[0] * (1 + 2**-14), *inputs[1:]], target)
    exact, exact_grads = values_and_gradients(stock_statistics, inputs, target, torch.float64)
    assert {x.dtype for x in values[:2] + grads} == {torch.float32}
    assert max(errors(values[:2], exact[:2])) < 2e-6
    assert max(errors(grads, exact_grads)) < (LIMITS[dtype] if recipe is None else 0.03)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_one_compiled_graph_takes_any_token_count_and_temperature(plain_device, backend, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(class_loop, "chunk_classes", lambda *_: 256)
    compiled = torch.compile(fused_log_probs, fullgraph=True, dynamic=True, backend=backend)
    for tokens, temperature in ((40, 0.7), (128, 1.0), (300, 1.3)):  # The last keeps only some logits.
        inputs, target = unbiased(tokens, 24, 257, plain_device), labels_for((tokens,), 257, plain_device)
        step = functools.partial(values_and_gradients, inputs=inputs, target=target, temperature=temperature)
        with ql.fp8_recipe(), torch._dynamo.config.patch(error_on_recompile=True):
            actual, expected = (step(head, workspace_bytes=2**18) for head in (compiled, fused_log_probs))
        torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_gpu_backend")
@each_mode
def test_many_tiles_and_chunks_give_the_same_bytes_every_time_with_no_host_sync(recipe):
    inputs, target = unbiased(3000, 528, 20000, "cuda"), labels_for((3000,), 20000, "cuda")
    step = functools.partial(values_and_gradients, ours(recipe), inputs, target, workspace_bytes=10**8)
    values, grads = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_equal(again[0][:3] + again[1], values[:3] + grads)
    exact, exact_grads = values_and_gradients(stock_statistics, inputs, target, torch.float64)
    assert max(errors(values[:2], exact[:2])) < 1e-5
    assert (values[2] != exact[2]).sum() <= 1  # Rounding may decide a close race either way.
    assert max(errors(grads, exact_grads)) < (5e-3 if recipe is None else 0.03)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({"temperature": value}, ValueError, f"temperature is {value}, but must be positive and finite")
            for value in (0, -1.0, math.inf, math.nan)
        ),
        ({"temperature": torch.ones(())}, TypeError, "temperature is tensor.*Pass a float"),
        ({"softcap": 0.0}, ValueError, "softcap is 0"),
        ({"entropy": 1}, TypeError, "entropy"),
        ({"ignore_index": None}, TypeError, "ignore_index is None"),
        ({"workspace_bytes": 1000}, ValueError, r"workspace_bytes is 1,000, but these tokens need \d"),
        ({"bias": torch.zeros(3)}, ValueError, "bias has shape"),
        ({"target": torch.zeros(3, dtype=torch.long)}, ValueError, "target has shape"),
        ({"target": torch.zeros(4)}, TypeError, "target is torch.float32"),
        ({"weight": torch.zeros(5, 8).half()}, TypeError, "the input is torch.float32 and weight is torch.float16"),
    ],
)
def test_bad_arguments(options, error, message):
    arguments = {"hidden": torch.zeros(4, 8), "weight": torch.zeros(5, 8), "target": torch.arange(4)}
    with pytest.raises(error, match=f"token_log_probs: {message}"):
        ql.token_log_probs(**arguments | options)


def test_other_misuse():
    hidden, weight, target = torch.zeros(4, 8, requires_grad=True), torch.zeros(5, 8), torch.arange(4)
    with pytest.raises(ValueError, match="a label is 5, but must be from 0 to 4"):
        ql.token_log_probs(hidden, weight, target + 2)
    with pytest.raises(ValueError, match="wanted holds 'e'"):
        token_statistics(None, hidden, weight, target, wanted="entropy")
    with pytest.raises(ValueError, match="logit_scale is -1"):
        token_statistics(None, hidden, weight, target, logit_scale=-1)
    with pytest.raises(ql.UnsupportedError, match="token_log_probs: double backward"):
        torch.autograd.grad(ql.token_log_probs(hidden, weight, target).log_probs.sum(), hidden, create_graph=True)
    results = token_statistics(None, hidden, weight, target, wanted=EVERY_FIELD)
    assert [result.requires_grad for result in results] == [True, True, False, False, False]
