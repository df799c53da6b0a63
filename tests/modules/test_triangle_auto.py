"""`triangle="auto"` as a layer runs it, and as `convert` reports it."""

import contextlib

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.ops.triangle import op
from quantlib.tuning.user_table import default_path, table_text
from tests.support.targets import GPUS, pretend
from tests.support.training import notes
from tests.support.triangle import inputs_for, layer_for

H100 = GPUS["sm_90"]


@pytest.fixture(autouse=True)
def _sizes(user_cache):
    path = default_path(H100)
    path.parent.mkdir(parents=True)
    sizes = {"inference": 256, "training": 512, "wide_inference": 768, "wide_training": None}
    path.write_text(table_text({}, H100, {"triangle_break_even": sizes}))


@pytest.fixture
def takes_fp8(monkeypatch):
    """Calls a layer on an H100 that computes nothing, and tells what the call planned."""
    plans, make_plan = [], op._plan
    monkeypatch.setattr(op, "_plan", lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1])

    def call(layer, n, dtype=torch.bfloat16):
        with pretend(H100):
            layer(torch.empty(1, n, n, layer.dim, dtype=dtype, device="meta"))
        return plans.pop().fp8

    return call


def meta_layer(dim=128, hidden=None, **options):
    return ql.TriangleMultiplicativeUpdate(dim, hidden, device="meta", recipe=ql.BlockScaling(), **options)


def test_a_call_is_training_if_gradients_are_on(takes_fp8):
    layer, sizes = meta_layer(), (128, 256, 512)
    assert [takes_fp8(layer, n) for n in sizes] == [False, False, True]
    with torch.no_grad():
        assert [takes_fp8(layer, n) for n in sizes] == [False, True, True]
    with torch.inference_mode():
        assert [takes_fp8(layer, n) for n in sizes] == [False, True, True]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["training", "frozen", "no_grad", "inference_mode"])
def test_a_checkpoint_recomputes_in_the_precision_of_its_forward(takes_fp8, inside, reentrant, compiled):
    torch.compiler.reset()
    layer, found = meta_layer().requires_grad_(inside != "frozen"), []
    layer = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer

    def block(x):
        with getattr(torch, inside, contextlib.nullcontext)():
            found.append(takes_fp8(layer, 256))
        return x.sin()

    with torch.no_grad():
        block(x := torch.ones(1, requires_grad=True))
    checkpoint(block, x, use_reentrant=reentrant).backward()
    assert found == [True, *2 * [inside == "inference_mode"]]


@torch.no_grad()
def test_the_wider_side_counts(takes_fp8):
    layers = meta_layer(128, 64), meta_layer(128, 256), meta_layer(256, 128)
    assert [takes_fp8(layer, 512) for layer in layers] == [True, False, False]


def test_calls_that_the_measured_kernels_do_not_run_stay_in_high_precision(takes_fp8, monkeypatch):
    assert takes_fp8(meta_layer(), 1024)
    assert not takes_fp8(meta_layer(), 1024, torch.float32)
    assert not takes_fp8(meta_layer(backend="triton"), 1024)
    assert not takes_fp8(meta_layer(100, 128), 1024)
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", "triton")
    assert not takes_fp8(meta_layer(), 1024)


@torch.no_grad()
def test_a_compiled_layer_has_one_graph_on_each_side(takes_fp8):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(meta_layer(), fullgraph=True, dynamic=True, backend=counter)
    answers = [takes_fp8(compiled, n) for n in (100, 256, 260, 384, 200, 390, 2048)]
    assert (answers, counter.frame_count) == ([False, True, False, True, False, False, True], 2)


def test_a_cpu_computes_what_it_does_with_no_recipe():
    layer = layer_for(16)
    x, mask, _ = inputs_for(layer, 5)
    with ql.fp8_recipe():
        y = layer(x, mask)
    assert torch.equal(y, layer(x, mask))


@pytest.mark.parametrize(
    ("recipe", "target", "status", "note"),
    [
        (None, H100, "fused", "FP8 from N = 256 in inference and from N = 512 in training"),
        (ql.RowScaling(), GPUS["sm_100"], "fused", "FP8 at no N: no table has a break-even size for B200"),
        (ql.BlockScaling(triangle=True), H100, "FP8", "in FP8 at every N"),
        (ql.BlockScaling(high_precision="dgrad"), H100, "fused", "this recipe keeps it out of FP8"),
    ],
)
def test_the_report_says_when_fp8_runs(recipe, target, status, note):
    with pretend(target):
        summary, row = str(ql.convert(layer_for(16), recipe)).splitlines()
    assert f"16x16  {status}  fused triangle update; " in row
    assert note in row
    assert ("in FP8" in summary) == (status == "FP8")


def test_a_model_on_a_cpu_is_promised_no_size_and_keeps_its_small_layers():
    report = ql.convert(nn.ModuleDict({"pair": layer_for(16), "small": nn.Linear(16, 16)}))
    assert (report.layers[0].fp8, report.layers[0].fp8_by_size) == (False, True)
    assert "only on a GPU" in report.layers[0].note
    assert notes(report) == {"small": "too small to gain"}
