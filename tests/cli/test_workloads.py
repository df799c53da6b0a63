"""The registry that `tune` and `doctor` share."""

import dataclasses
import itertools
import pickle
from unittest import mock

import pytest
import torch

from quantlib.cli.harness.check import Check, worst_error
from quantlib.cli.harness.workloads import WORKLOADS
from quantlib.cli.tune import search
from quantlib.launch import Request, intercept_launches
from quantlib.matmul import dispatch
from quantlib.target import override_target, target_of
from quantlib.tuning import config_for
from quantlib.tuning.config import shipped_config, shipped_table
from quantlib.tuning.search_space import config_unsupported_reason
from tests.conftest import HAS_GPU, INTERPRETING
from tests.support.scaled_mm import simulated_scaled_mm
from tests.support.targets import EVERY_GPU, GPUS

H100, CPU = GPUS["sm_90"], torch.device("cpu")
# The interpreter runs neither Gluon nor cuBLASLt.
INTERPRETED = H100._replace(disabled=frozenset(["hopper", "cublaslt"]))
DEFAULTS_TO_RUN = ("cross_entropy", "gated", "head")
# By the start of a workload's name, where its own size would take the interpreter seconds.
SMALLER = {
    "gemm on triton, a batch": (512, 256, 128),
    "gemm on triton, MXFP8 with E5M2": (256, 256, 128),
    "gemm on triton, MXFP8 with epilogues": (20, 16, 144),
    **dict.fromkeys(("quantize to MXFP8", "quantize in MXFP8", "gated activation, MXFP8", "RMSNorm, MXFP8"), (20, 144)),
    "stacked weights, MXFP8": (128, 48),
    "grouped quantizer, MXFP8": ((3, 0, 20), 48),
    **{f"gemm on triton, {rows} rows": (rows - 3, (16, 144), (16, 2064)) for rows in (16, 32, 64, 128)},
    "gemm on triton, tiles by rows": (16, 130, 144),
    "gemm on triton": (130, 16, 144),
    "gemm on cublaslt": (20, 24, 144),
    "experts' weighted sum": ((3,), 16, 1040),
    "grouped gemm": ((3, 0, 130), 16, 144),
    "grouped quantizer": ((3, 0, 130), 16, 144),
    "head's rows": (8, 4112, 16),
    "head's exact terms": (8, 272, 11),
    "head": (128, 48, 144),
    "triangle on triton": (5, 8),
    "triangle's folded norms": (3, 16),
    "triangle's FP8 operands": (256, 1),
}


def each(workloads):
    return pytest.mark.parametrize("workload", list(workloads), ids=lambda workload: workload.name)


def shrunk(workload):
    size = next((size for start, size in SMALLER.items() if workload.name.startswith(start)), workload.checked)
    return dataclasses.replace(workload, checked=size)


def with_last_candidates(workload, target):
    found = search.all_candidates(WORKLOADS, target)
    return target._replace(forced=frozenset(found[name][-1] for name in workload.configs))


def test_each_config_is_tuned_by_one_workload():
    assert sorted(name for workload in WORKLOADS for name in workload.tunes) == sorted(shipped_table("default"))
    assert len({workload.name for workload in pickle.loads(pickle.dumps(WORKLOADS))}) == len(WORKLOADS)
    assert all(bool(workload.timed) == bool(workload.tunes) for workload in WORKLOADS)


def test_candidates_are_few_and_fit_their_gpu():
    for name, changes in (item for workload in WORKLOADS for item in workload.tunes.items()):
        assert len(changes) <= 8, name
        assert not any(
            config_unsupported_reason(shipped_table("default")[name]._replace(**c), H100) for c in changes
        ), name
    for target in EVERY_GPU.values():
        found = search.all_candidates(
            [workload for workload in WORKLOADS if not workload.unsupported_reason(target)], target
        )
        assert all(len(configs) > 1 for configs in found.values())
        assert any(config.tma for config in found["head_logits"]) == (target.arch == "sm_90")


@pytest.mark.usefixtures("user_cache")
@pytest.mark.parametrize("arch", GPUS)
def test_every_fitted_config_is_a_candidate(arch):
    workloads = [workload for workload in WORKLOADS if workload.family == "gemm"]
    for name, listed in search.all_candidates(workloads, H100._replace(disabled=frozenset(["tuning"]))).items():
        sizes = range(2**16, 2**18, 2**14)
        assert {config_for(name, GPUS[arch]._replace(shared_memory=size)) for size in sizes} <= set(listed)


@each(workload for workload in WORKLOADS if "cublaslt" in workload.name or "triton, MXFP8" in workload.name)
def test_a_gemm_is_skipped_exactly_where_what_it_runs_is_refused(workload):
    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        workload.call(target_of(CPU), *workload.inputs(*shrunk(workload).checked))
    backend = dispatch.BACKENDS["cublaslt" if "cublaslt" in workload.name else "triton"]
    for target in EVERY_GPU.values():
        reasons = {backend.unsupported_reason(call.args[0], target) for call in choose.call_args_list}
        assert reasons == {workload.unsupported_reason(target)}, target.arch


@pytest.mark.parametrize(
    ("arch", "kinds"),
    [("sm_89", ["rows and tensors"]), ("sm_100", ["rows and tensors", "MXFP8"]), ("gfx950", [])],
)
def test_what_is_checked_of_pytorchs_scaled_matmul(arch, kinds):
    workloads = [w for w in WORKLOADS if "cublaslt" in w.name and w.unsupported_reason(GPUS[arch]) is None]
    assert [workload.name for workload in workloads] == [f"gemm on cublaslt, {kind}" for kind in kinds]
    for workload in workloads:
        with simulated_scaled_mm() as calls:
            assert Check(shrunk(workload), GPUS[arch], CPU)(print) is None
        assert calls.call_count >= 3


@pytest.mark.parametrize("wrong", [0.0, float("nan"), float("inf")])
def test_one_wrong_element_in_a_small_row_shows(wrong):
    expected = torch.ones(300, 300) * torch.logspace(3, -3, 300)[:, None]
    expected[0] = 0
    actual = expected.clone()
    assert worst_error(actual, expected) == 0
    actual[-1, -1] = wrong
    assert worst_error(actual, expected) > 0.49
    assert worst_error(expected[:1], expected) > 0.49


@pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each(workload for workload in WORKLOADS if workload.unsupported_reason(INTERPRETED) is None)
def test_it_launches_the_configs_that_it_claims_and_passes(workload, monkeypatch):
    target, launched, start = with_last_candidates(workload, INTERPRETED), set(), Request.start
    monkeypatch.setattr(Request, "start", lambda request: (launched.add(request.launch.config), start(request)))
    assert Check(shrunk(workload), target, CPU)(print) is None
    assert launched
    assert launched >= target.forced


@pytest.mark.parametrize("backend", ["reference", "hopper"])
def test_the_environment_does_not_divert_a_check_from_its_kernels(backend, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", backend)
    workload, requests = next(w for w in WORKLOADS if w.name == "triangle on triton"), []
    with override_target(H100), intercept_launches(requests.append):
        workload.call(H100, *workload.inputs(8, 128))
    assert {request.launch.config.name for request in requests} >= set(workload.configs)


@each(workload for workload in WORKLOADS if workload.unsupported_reason(INTERPRETED) and workload.configs)
def test_a_gluon_workload_launches_the_configs_that_it_claims(workload):
    pytest.importorskip("triton")
    target, requests = with_last_candidates(workload, H100), []
    with override_target(target), intercept_launches(requests.append):
        workload.call(target, *workload.inputs((9, 7) if workload.family == "grouped" else 16, 16, 128))
    assert {request.launch.config for request in requests if request.descriptors} == target.forced


@pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("name", "size", "kernels"),
    [
        ("head_losses", (128, 16, 16), ["losses_kernel"]),
        ("gemm_rows_16", (1, (16, 2048)), ["small_m_kernel", "sum_parts_kernel"]),
    ],
)
def test_only_a_configs_own_launches_are_timed(name, size, kernels, monkeypatch):
    workload = next(dataclasses.replace(workload, timed=size) for workload in WORKLOADS if name in workload.tunes)
    configs, started = search.all_candidates([workload], INTERPRETED)[name][:2], []
    calls = search.replays(workload, configs, INTERPRETED, CPU, print)
    monkeypatch.setattr(Request, "start", lambda request: started.append(request.launch))
    calls[configs[1]]()
    assert [launch.kernel.__name__ for launch in started] == kernels
    assert started[0].config == configs[1]


@pytest.mark.gpu
@each(WORKLOADS if HAS_GPU else WORKLOADS[:1])
def test_on_a_gpu(workload):
    device = torch.device("cuda:0")
    if reason := workload.unsupported_reason(target_of(device)):
        pytest.skip(reason)
    assert Check(workload, target_of(device), device)(print) is None


def foreign_cases(target):
    """Each shipped config that `target` takes but does not use, once, in the workload that tunes it."""
    cases, seen = [], {shipped_config(name, target.arch) for name in shipped_table("default")}
    for stem, workload in itertools.product(("default", *EVERY_GPU), WORKLOADS):
        configs = {shipped_table(stem).get(name) for name in workload.tunes} - {None} - seen
        configs = frozenset(config for config in configs if config_unsupported_reason(config, target) is None)
        seen |= configs
        # The "portable" tier runs the defaults of the other families.
        if (
            configs
            and not workload.unsupported_reason(target)
            and (stem != "default" or workload.family in DEFAULTS_TO_RUN)
        ):
            cases.append(pytest.param(workload, target._replace(forced=configs), id=f"{stem}: {workload.name}"))
    return cases


def test_no_config_of_another_architecture_is_left_out():
    forced = [config for case in foreign_cases(H100) for config in case.values[1].forced]
    others = {config for arch in EVERY_GPU for config in shipped_table(arch).values()}
    assert len(set(forced)) == len(forced)
    assert set(forced) >= others - {*shipped_table("sm_90").values(), *shipped_table("default").values()}


@pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("workload", "target"), [c for c in foreign_cases(INTERPRETED) if "default" not in c.id])
def test_the_configs_of_other_gpus_interpreted(workload, target):
    assert Check(shrunk(workload), target, CPU)(print) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("workload", "target"), foreign_cases(target_of(torch.device("cuda:0")) if HAS_GPU else H100))
def test_the_configs_of_other_gpus_on_this_one(workload, target):
    assert Check(workload, target, torch.device("cuda:0"))(print) is None
