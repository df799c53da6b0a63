"""Under `torch.compile`, checkpointing and CUDA graphs, the triangle update gives what eager mode gives."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.cli.harness.timing import capture_graph
from quantlib.ops.triangle.layout import Weights
from tests.support.data import assert_all_equal
from tests.support.triangle import assert_within, expect_forwards, inputs_for, keywords, layer_for, step

FP8 = ql.BlockScaling(triangle=True)
each_precision = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "FP8"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each_precision
def test_fullgraph_with_changing_sizes(plain_device, fp8):
    on_gpu = plain_device.type == "cuda"
    counter = CompileCounterWithBackend("inductor" if on_gpu else "aot_eager")
    layer = layer_for(128 if on_gpu else 8, device=plain_device, dtype=torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    sizes = (20, 33, 48, 144) if on_gpu else (4,) if fp8 else (4, 5, 6)  # The emulation is slow to trace.
    for n in sizes:
        inputs = inputs_for(layer, n, (2,))
        with ql.fp8_recipe(FP8, enabled=fp8), torch.autocast(plain_device.type, torch.bfloat16, enabled=on_gpu):
            results = [step(layer, *inputs, forward=forward) for forward in (compiled, layer)]
        assert_within(*results, 0 if on_gpu else 1e-5)
    assert counter.frame_count == min(len(sizes), 2)


def test_interpreted_under_the_compiler(untuned_device, monkeypatch):
    layer = layer_for(4, device=untuned_device, dtype=torch.float32, bias=False, backend="triton")
    compiled, inputs = torch.compile(layer, fullgraph=True, backend="aot_eager"), inputs_for(layer, 3)
    with expect_forwards(triton=2):
        assert_all_equal(*(step(layer, *inputs, forward=forward).values() for forward in (compiled, layer)))
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", "reference")
    torch.compiler.reset()  # The variable is read when a model is traced.
    with expect_forwards():
        step(layer, *inputs, forward=compiled)


@pytest.mark.gpu
@each_precision
@pytest.mark.usefixtures("each_triangle_backend")
def test_the_ops_agree_with_their_fakes(fp8):
    layer, ops = layer_for(128, device="cuda"), torch.ops.quantlib
    x, mask, upstream = inputs_for(layer, 20)
    weights, settings = [weight.detach() for weight in Weights(**keywords(layer))], (True, 1e-5, x.dtype, fp8, None)
    saved, tests = ops.triangle(x, mask, weights, True, *settings)[1:], ("test_faketensor",)
    torch.library.opcheck(ops.triangle, (x, mask, weights, True, *settings), test_utils=tests)
    torch.library.opcheck(ops.triangle_backward, (upstream, saved, weights, x.dtype, True, *settings), test_utils=tests)


@each_precision
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(triangle_device, reentrant, fp8):
    layer = layer_for(128, device=triangle_device)
    inputs, checkpointed = inputs_for(layer, 9), partial(checkpoint, layer, use_reentrant=reentrant)
    results = [step(layer, *inputs, ql.fp8_recipe(FP8, enabled=fp8), forward) for forward in (checkpointed, layer)]
    assert_all_equal(*(result.values() for result in results))


@pytest.mark.gpu
@each_precision
@pytest.mark.usefixtures("each_triangle_backend")
def test_no_host_sync_and_a_cuda_graph_that_follows_its_inputs(fp8):
    layer, results = layer_for(128, device="cuda"), {}
    inputs = inputs_for(layer, 70)
    replay = capture_graph(lambda: results.update(step(layer, *inputs, ql.fp8_recipe(FP8, enabled=fp8))))
    captured = list(results.values())
    for tensor, fresh in zip(inputs, inputs_for(layer, 70), strict=True):
        tensor.copy_(fresh)
    with torch.no_grad():
        layer.p_out.weight *= 2
    replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = step(layer, *inputs, ql.fp8_recipe(FP8, enabled=fp8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_equal(captured, expected.values())
