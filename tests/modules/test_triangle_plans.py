"""The triangle update's replays give what its programs give, and follow what may change between calls."""

import contextlib
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import quantlib as ql
from quantlib.launch import Launch, launches
from quantlib.launch_plan import plan, recorder
from quantlib.ops.triangle import op, programs
from tests.modules.integrations.test_protein_models import KINDS
from tests.support.allocations import Allocations
from tests.support.data import assert_all_equal
from tests.support.triangle import LIMITS, assert_within, expect_forwards, inputs_for, layer_for, randomized, step
from tests.test_launch_plan import replays, unplanned  # noqa: F401

# ruff: noqa: F811
FP8, LONG = ql.BlockScaling(triangle=True), pytest.mark.long


def converted(kind, dim, device, backend="triton"):
    """The layer, and a copy on the reference."""
    layers = [randomized(KINDS[kind](dim, False)).to(device) for _ in range(2)]
    layers[1].load_state_dict(layers[0].state_dict())
    for layer, name in zip(layers, (backend, "reference"), strict=True):
        ql.convert(layer)
        layer.backend = name
    return layers


def pairs(shape, dim, device):
    x, upstream = torch.randn(2, *shape, dim, device=device)
    return x, torch.rand(shape[-2:], device=device).lt(0.8).long(), upstream


@pytest.fixture
def no_kernels(replays):
    """Plans are made and replayed, but their kernels do nothing. It lists the launches that were no replays."""
    started = []
    with (
        mock.patch.object(Launch, "start", lambda launch, *_: started.append(launch) or launch),
        mock.patch.object(recorder, "direct_launcher", side_effect=lambda *_: lambda *_: int),
    ):
        yield started


@pytest.mark.parametrize(("kind", "shape"), [("OpenFold", (3, 3)), pytest.param("ESMFold2", (1, 3, 3), marks=LONG)])
def test_a_replay_stacks_the_parts_and_splits_their_gradients(untuned_device, replays, kind, shape):
    first, _ = converted(kind, 6, untuned_device)
    step(first, *pairs(shape, 6, untuned_device))
    (layer, reference), inputs = converted(kind, 6, untuned_device), pairs(shape, 6, untuned_device)
    with expect_forwards(triton=1):
        actual = step(layer, *inputs)
    assert replays.call_count == 2
    torch.testing.assert_close(actual, step(reference, *inputs), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_inner_projections_may_differ_in_dtype(untuned_device):
    layers, inputs = converted("Protenix", 6, untuned_device), pairs((3, 3), 6, untuned_device)[:2]
    for layer in layers:
        layer.linear_a_p.bfloat16()
    torch.testing.assert_close(*(layer(*inputs) for layer in layers), rtol=1e-4, atol=1e-4)


@LONG
@pytest.mark.parametrize("recipe", [None, FP8], ids=["float16", "FP8"])
def test_a_replay_drops_the_gradients_of_its_own_masks_unreached_pairs(untuned_device, replays, recipe):
    layer = layer_for(4, 2, device=untuned_device, dtype=torch.float16, backend="triton", recipe=recipe)
    step(layer, *inputs_for(layer, 5))
    (x, mask, upstream), before = inputs_for(layer, 5), launches.copy()
    mask[:, 2] = False
    with unplanned():
        expected = step(layer, x, mask, 256 * upstream)
    ordinary = launches - before
    assert_all_equal(step(layer, x, mask, 256 * upstream).values(), expected.values())
    assert (replays.call_count, launches - before) == (2, ordinary + ordinary)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("recipe", [None, FP8], ids=["bf16", "FP8"])
@pytest.mark.parametrize(("kind", "dim"), [("Boltz", 128), ("ESMFold", 128), ("ESMFold2", 256), ("OpenFold", 384)])
@pytest.mark.usefixtures("each_triangle_backend")
def test_replays_on_each_backend(kind, dim, recipe):
    def run(layer, x, mask, upstream):
        with torch.autocast("cuda", torch.bfloat16), ql.fp8_recipe(recipe, enabled=recipe is not None):
            with torch.no_grad():
                inference = layer(x, mask)
            return [inference, *step(layer, x, mask, upstream).values()]

    first, second = (converted(kind, dim, "cuda", None)[0] for _ in range(2))
    run(first, *pairs((2, 67, 67), dim, "cuda"))
    inputs = pairs((2, 67, 67), dim, "cuda")
    with unplanned():
        expected = run(second, *inputs)
    with mock.patch.object(plan.LaunchPlan, "__call__", autospec=True, side_effect=plan.LaunchPlan.__call__) as calls:
        assert_all_equal(run(second, *inputs), expected)
    assert calls.call_count == 3


def test_a_plan_follows_the_tf32_setting(untuned_device, no_kernels, request):
    layer = layer_for(4, device=untuned_device, dtype=torch.float32, backend="triton")
    x, mask, upstream = inputs_for(layer, 3)

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))

    def precisions(setting, call):
        matmul.fp32_precision = setting
        no_kernels.clear()
        call()
        return {value for launch in no_kernels for value in launch.scalars if isinstance(value, str)}

    y = layer(x, mask)
    for call in (lambda: layer(x, mask), lambda: y.backward(upstream, retain_graph=True)):
        precisions("ieee", call)
        assert precisions("tf32", call) == {"tf32"}
        assert precisions("ieee", call) == set()  # a replay


@pytest.mark.usefixtures("no_kernels")
def test_a_remembered_call_follows_its_surroundings(untuned_device, monkeypatch):
    layer = layer_for(4, device=untuned_device, dtype=torch.float32, backend="triton")
    x, mask, upstream = inputs_for(layer, 3)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(untuned_device.type, dtype, enabled=dtype is not None):
            assert layer(x, mask).dtype == (dtype or torch.float32)
    with torch.no_grad():
        assert not layer(x, mask).requires_grad
    assert step(layer.requires_grad_(False), x, mask, upstream)["p_in_weight"] is None
    assert step(layer.requires_grad_(), x, mask, upstream)["p_in_weight"] is not None
    layer(x, mask.float())
    with pytest.raises(ql.UnsupportedError, match="mask requires grad"):
        layer(x, mask.float().requires_grad_())
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", "reference")
    with expect_forwards():
        layer(x, mask)


@pytest.mark.usefixtures("no_kernels")
def test_a_replayed_result_is_no_view_and_its_weights_are_watched(untuned_device):
    (layer, _), (x, mask, upstream) = converted("OpenFold", 4, untuned_device), pairs((3, 3), 4, untuned_device)
    for _ in range(2):
        y = layer(x, mask)
        assert (y.shape, y._is_view()) == (x.shape, False)
        layer.linear_b_g.weight.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward(upstream)


def test_a_mode_around_backward_alone_sees_the_op(untuned_device):
    (layer, reference), inputs = converted("OpenFold", 4, untuned_device), pairs((3, 3), 4, untuned_device)
    y = layer(x := inputs[0].clone().requires_grad_(), inputs[1])
    with FlopCounterMode(display=False, custom_mapping={torch.ops.quantlib.triangle_backward: lambda *_, **__: 7}) as c:
        y.backward(inputs[2])
    assert c.get_total_flops() == 7
    actual = {"y": y, "x": x.grad} | {name.replace(".", "_"): p.grad for name, p in layer.named_parameters()}
    assert_within(actual, step(reference, *inputs), 50 * LIMITS[torch.float32])


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("saves", [False, True])
@torch.no_grad()
def test_a_plan_takes_no_more_memory_than_its_program(untuned_device, saves):
    if untuned_device.type != "cpu":
        pytest.skip("counts the CPU's allocations")
    layer = layer_for(16, device=untuned_device)
    x, weights = inputs_for(layer, 128)[0], list(layer.parameters())
    job = op.job_for(x, x.dtype, weights, (True, 1e-5, x.dtype, True, "triton"), saves=saves)
    with Allocations(x, *weights) as itself:
        programs.forward(job, x, None, *weights)
    replayed = Allocations()
    with mock.patch.object(plan, "_ON_CPU", (lambda *a: replayed.note(plan._empty_on_cpu(*a)), *plan._ON_CPU[1:])):
        for _ in range(2):
            op.run_forward(job, x, None, *weights)
    assert 0 < replayed.peak <= itself.peak + 8192  # A plan rounds sizes as a GPU's allocator does.


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("kind", ["Boltz", "Protenix"])
@torch.no_grad()
def test_a_replayed_forward_makes_few_python_calls(untuned_device, kind):
    (layer, _), inputs, calls = converted(kind, 4, untuned_device), pairs((3, 3), 4, untuned_device)[:2], []
    layer(*inputs)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals.get("__name__", "")))
    try:
        layer(*inputs)
    finally:
        sys.setprofile(None)
    assert 0 < sum(name.startswith("quantlib") for name in calls) < 80


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("kind", ["Boltz", "OpenFold", "ESMFold2"])
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_recompute_under_another_mode(untuned_device, kind, counted):
    layer, (x, mask, upstream) = converted(kind, 4, untuned_device)[0], pairs((1, 3, 3), 4, untuned_device)
    modes = {"forward": contextlib.nullcontext(), "backward": contextlib.nullcontext()}
    modes[counted] = FlopCounterMode(display=False)
    with modes["forward"]:
        y = checkpoint(layer, x.requires_grad_(), mask, use_reentrant=False)
    with modes["backward"]:
        y.backward(upstream)
    assert all(leaf.grad.shape == leaf.shape for leaf in (x, *layer.parameters()))
