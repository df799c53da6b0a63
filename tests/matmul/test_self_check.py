"""On a GPU that is not verified, a backend's first use checks it."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.formats import MX, ROW, SUBCHANNEL, TENSOR, TILE
from quantlib.launch import launches
from quantlib.matmul import dispatch, self_check
from quantlib.matmul.backends.triton import launch as triton_backend
from tests.support.data import KINDS, assert_all_equal, exact_product, small_integers, varied
from tests.support.groups import offsets_of
from tests.support.scaled_mm import scaled_mm, simulated_scaled_mm
from tests.support.targets import GPUS, pretend
from tests.support.training import step

RTX = GPUS["sm_120"]._replace(sms=1)


def forget():
    """As in a new process."""
    self_check._passed.clear()
    self_check._failures.clear()
    dispatch.choose.cache_clear()


@pytest.fixture
def checks(blackwell_device, user_cache):
    """Yields the mock that counts the checks' products."""
    with pretend(RTX), mock.patch.object(self_check, "_verdict", wraps=self_check._verdict) as verdicts:
        yield verdicts
    forget()


def pair(device, blocks=(MX, MX), m=130):
    return small_integers(m, 128, blocks[0], device=device), small_integers(130, 128, blocks[1], device=device)


@contextlib.contextmanager
def wrong_triton():
    """One value of each dense product is off."""
    run = triton_backend.run

    def spoiled(*arguments):
        out = run(*arguments)
        out[-1, -1] += 1024
        return out

    with mock.patch.object(triton_backend, "run", spoiled):
        yield


def test_it_runs_once_for_each_gpu_and_set_of_versions_and_leaves_no_trace(checks, blackwell_device):
    (a, b), before, state = pair(blackwell_device, (SUBCHANNEL, TILE), 5), launches.copy(), torch.get_rng_state()
    for new_process in (False, False, True):
        if new_process:
            forget()
        assert torch.equal(ql.gemm(a, b), exact_product(a, b)[0].bfloat16())
    assert (checks.call_count, launches - before) == (1, {"triton": 3})
    assert torch.equal(state, torch.get_rng_state())
    checks.return_value = "passed"
    for other in (RTX._replace(name="RTX 5080"), RTX._replace(triton=(3, 9)), RTX._replace(cuda=(13, 2))):
        with pretend(other):
            ql.gemm(a, b)
    with pretend(RTX._replace(name="tested", verified=True)):
        ql.gemm(a, b)
    assert checks.call_count == 4


@pytest.mark.parametrize("blocks", [(MX, MX), (SUBCHANNEL, TILE), (SUBCHANNEL, SUBCHANNEL)], ids=str)
@pytest.mark.sweep
def test_both_grouped_forms_pass_theirs(checks, blackwell_device, blocks):
    x, offsets = varied(256, 32, device=blackwell_device), offsets_of((4, 5), blackwell_device)
    first, second = (KINDS[block]() for block in blocks)
    ql.grouped_gemm(first.quantize(x), second.quantize(x.view(2, 128, 32)), offsets)
    ql.grouped_gemm(ql.quantize_groups(x, offsets, first), ql.quantize_groups(x, offsets, second), offsets)
    assert [call.args[0].form for call in checks.call_args_list] == ["grouped rows", "grouped terms"]


def test_a_backend_that_is_wrong_is_refused_from_then_on(checks, blackwell_device):
    a, b = pair(blackwell_device)
    message = r"failed its check on RTX 5090: 1 of 98,304 values.*QUANTLIB_DISABLE=mxfp8.*delete .*checks"
    with wrong_triton(), pytest.raises(ql.UnsupportedError, match=message):
        ql.gemm(a, b, epilogue=ql.Gelu())
    assert "failed its check" in ql.explain_gemm(a, b).refusals["triton"]
    assert ql.explain_gemm(*pair(blackwell_device, (SUBCHANNEL, TILE))).backend == "triton"
    forget()
    with pytest.raises(ql.UnsupportedError, match=message) as refused:
        ql.gemm(a, b, out_dtype=torch.float32, backend="triton")
    assert checks.call_count == 1
    os.remove(str(refused.value).split("delete ")[1].split(". ")[0])
    forget()
    assert ql.explain_gemm(a, b).refusals["triton"] is None


def test_it_needs_no_executor_which_would_refuse_once_the_main_thread_has_ended(checks, blackwell_device):
    a, b = pair(blackwell_device, (SUBCHANNEL, TILE), 5)
    with mock.patch("concurrent.futures.thread._shutdown", True):
        assert torch.equal(ql.gemm(a, b), exact_product(a, b)[0].bfloat16())


@pytest.mark.parametrize("blocks", [(MX, MX), (ROW, TENSOR)], ids=["mx", "row"])
def test_the_next_backend_takes_over_with_one_warning(checks, blackwell_device, blocks):
    def unswizzled(a, b, scale, *rest, **options):
        return scaled_mm(a, b, scale.view(torch.uint8).roll(4).view(scale.dtype), *rest, **options)

    a, b = pair(blackwell_device, blocks)
    with mock.patch.object(F, "scaled_mm", unswizzled):
        with pytest.warns(UserWarning, match='uses the "triton".*"cublaslt" failed.*QUANTLIB_DISABLE=cublaslt') as said:
            outs = [ql.gemm(a, b) for _ in range(2)]
        with pytest.raises(ql.UnsupportedError, match=r'"cublaslt" failed its check.*Use backend="triton"'):
            ql.gemm(a, b, backend="cublaslt")
    assert len(said) == 1
    assert_all_equal(outs, [exact_product(a, b)[0].bfloat16()] * 2)


def test_an_error_counts_for_this_process_alone_and_running_out_of_memory_not_at_all(checks, blackwell_device):
    a, b = pair(blackwell_device, (TENSOR, TENSOR))
    with mock.patch.object(F, "scaled_mm", side_effect=[torch.OutOfMemoryError(), RuntimeError("no such kernel")]):
        with pytest.raises(torch.OutOfMemoryError):
            ql.gemm(a, b, backend="cublaslt")
        with pytest.raises(ql.UnsupportedError, match="it raised RuntimeError: no such kernel"):
            ql.gemm(a, b, backend="cublaslt")
    forget()
    with simulated_scaled_mm():
        assert torch.equal(ql.gemm(a, b, backend="cublaslt"), exact_product(a, b)[0].bfloat16())


def test_a_cache_folder_that_cannot_be_written_stops_nothing(checks, blackwell_device, tmp_path):
    (tmp_path / "cache").touch()
    a, b = pair(blackwell_device, (TENSOR, TENSOR))
    with simulated_scaled_mm():
        assert_all_equal([ql.gemm(a, b) for _ in range(2)], [exact_product(a, b)[0].bfloat16()] * 2)
    assert checks.call_count == 1


def test_a_launch_plan_does_not_record_it(checks, blackwell_device):
    layer, x = ql.Linear(32, 32, device=blackwell_device, recipe=ql.MXScaling()), varied(9, 32, device=blackwell_device)
    before = launches.total()
    assert_all_equal(step(layer, x), step(layer, x))
    assert (checks.call_count, launches.total() - before) == (1, 6)


@pytest.mark.gpu
@pytest.mark.parametrize("blackwell_device", ["blackwell"], indirect=True)
def test_it_is_not_done_during_a_capture(checks):
    a, b = pair("cuda")
    with pytest.raises(ql.UnsupportedError, match="once before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ql.gemm(a, b, backend="triton")
    expected = ql.gemm(a, b, backend="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ql.gemm(a, b, backend="triton")
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("blackwell_device", ["blackwell"], indirect=True)
@pytest.mark.parametrize("blocks", [(ROW, ROW), (TENSOR, TENSOR), (ROW, TENSOR)], ids=str)
@pytest.mark.parametrize("backend", ["cublaslt", "triton"])
def test_real_tensor_cores_pass_it(checks, blocks, backend):
    """Hopper's and Ada's sum in reduced precision, in which its product must still be exact."""
    a, b = small_integers(130, 128, blocks[0], torch.float8_e5m2, "cuda"), pair("cuda", blocks)[1]
    with pretend(GPUS["sm_89"]):
        assert torch.equal(ql.gemm(a, b, backend=backend), exact_product(a, b)[0].bfloat16())
    assert checks.call_count == 1
