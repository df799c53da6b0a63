import dataclasses
import multiprocessing
import re

import pytest

from quantlib.cli import doctor, main
from quantlib.cli.harness.workloads import WORKLOADS
from quantlib.target import Target
from quantlib.tuning.user_table import default_path
from tests.cli import fakes
from tests.support.process import ROOT, python
from tests.support.targets import A100, EVERY_GPU, GPUS, MI300, pretend

pytestmark = pytest.mark.usefixtures("user_cache")

H100 = GPUS["sm_90"]
AMD_UNTUNED = (
    "configs gfx942.json for rms_norm_quantize, cross_entropy_16, cross_entropy_32, triangle_quantize, then "
    "default.json\n"
)


def run(capsys, target, *arguments):
    with pretend(target):
        status = main(["doctor", *arguments])
    return status, re.sub(" +", " ", "".join(capsys.readouterr()))


def faulty(fault):
    return fakes.workload({4: fault}, name="rescale", way_around="double by hand")


def test_each_failure_is_named_and_the_other_checks_go_on(monkeypatch, capsys):
    reports = {
        "hang": "hang: still running double_kernel at the limit of 3 s",
        "slow compile": "timeout: still compiling double_kernel at the limit of 3 s\n Way around: give a longer",
        "death": "crash: Killed (last words), while running double_kernel",
        "fault": "crash: RuntimeError: CUDA error: an illegal memory access was encountered, while running double",
        "no compile": "does not compile: RuntimeError: ptxas gave up, while compiling double_kernel",
        "too big": "does not fit: OutOfResources: shared memory",
        "wrong": "wrong result: an error of 0.",
    }
    workloads = [dataclasses.replace(faulty(fault), name=fault) for fault in ("sound", *reports)]
    fakes.install(monkeypatch, doctor, workloads)
    status, output = run(capsys, H100, "--timeout", "3")
    assert status == 1
    assert all(f"\n{fault}\n {report}" in output for fault, report in reports.items()), output
    assert "where 0.03 is allowed, from double_kernel\n Way around: double by hand." in output
    assert "Checks\n sound ok\n hang HANG\n" in output
    assert "7 of 8 checks failed" in output
    for child in multiprocessing.active_children():
        child.join(60)
    assert not multiprocessing.active_children()


def test_a_fresh_process_checks_with_the_users_table(monkeypatch, capsys):
    path = default_path(H100)
    path.parent.mkdir(parents=True)
    path.write_text('{"format": 1, "gpu": "H100", "triton": "3.6", "configs": {"rescale": {"warps": 2}, "gem": {}}}')
    fakes.install(monkeypatch, doctor, [fakes.workload({2: "wrong"})], start_method="spawn")
    status, output = run(capsys, H100)
    assert status == 1
    assert f"configs 1 from {path}, then sm_90.json, then default.json\n ignored 'gem' in your table" in output
    assert "Way around: set QUANTLIB_DISABLE=tuning" in output

    fakes.install(monkeypatch, doctor, [fakes.workload({2: "wrong"})])
    status, output = run(capsys, H100._replace(disabled=frozenset(["tuning"])))
    assert status == 0
    assert "configs default.json\n QUANTLIB_DISABLE tuning\n" in output


@pytest.mark.parametrize(
    ("target", "lines"),
    [
        (H100, ["status Run", "x 4096 hopper", "16 rows ", "width 128 hopper", "\n triangle on hopper ok"]),
        (
            H100._replace(disabled=frozenset(["hopper"])),
            ["x 4096 cublaslt", "16 experts triton\n", "DISABLE=hopper:\n 27 checks"],
        ),
        (H100, ["16 experts hopper\n", "\n grouped gemm on hopper ok"]),
        (H100, ["gated activation triton\n gated activation's backward hopper\n"]),
        (H100._replace(disabled=frozenset(["hopper"])), ["activation's backward triton\n"]),
        (MI300._replace(disabled=frozenset(["tuning"])), [AMD_UNTUNED]),
        (GPUS["sm_120"], ["status Compiled only", "x 4096 triton", "\n gemm on triton ok"]),
        (
            A100,
            [
                "x 4096 none: it needs a GPU with FP8",
                "head triton",
                "Checks\n grouped gemm without FP8 ok\n cross-entropy ok",
            ],
        ),
        (EVERY_GPU["sm_86"], ["compiled only", "\n triangle on triton ok"]),
        (EVERY_GPU["gfx942"], ["in FP8 none: it needs an NVIDIA GPU", "\n head's GEMMs ok"]),
        (H100._replace(triton=()), ["head none: it needs the triton package", "Checks\n gemm on cublaslt ok"]),
        (Target("nvidia", "sm_75", "T4", triton=(3, 6)), ["Not supported", "none was checked"]),
    ],
    ids=lambda value: getattr(value, "arch", ""),
)
def test_what_each_gpu_is_told(monkeypatch, capsys, target, lines):
    fakes.install(monkeypatch, doctor, WORKLOADS)
    monkeypatch.setattr(doctor, "run_jobs", lambda jobs, *_: ((index, None) for index in range(len(jobs))))
    status, output = run(capsys, target)
    assert status == 0
    assert all(line in output for line in lines), output


@pytest.mark.parametrize(("value", "line"), [("reference", "reference, as QUANTLIB_TRI"), ("1", "none: QUANTLIB_TRI")])
def test_it_shows_a_triangle_backend_that_the_environment_forces(monkeypatch, capsys, value, line):
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", value)
    assert f"width 128 {line}" in run(capsys, Target("cpu"))[1]


def test_with_no_gpu_no_triton_and_no_home():
    script = "import sys; sys.modules['triton'] = None; from quantlib.cli import main; sys.exit(main(['doctor']))"
    output = python("-c", script, CUDA_VISIBLE_DEVICES="", HOME=str(ROOT / "README.md"), XDG_CACHE_HOME="")
    assert re.search(r"triton +not installed\n +GPU +none", output)
    assert re.search(r"head in FP8 +reference", output)


def test_an_unknown_switch_is_an_error_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setenv("QUANTLIB_DISABLE", "hoper")
    assert main(["doctor"]) == 1
    assert "QUANTLIB_DISABLE names 'hoper'" in capsys.readouterr().err
