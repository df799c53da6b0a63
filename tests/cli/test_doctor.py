import dataclasses
import multiprocessing
import re
from unittest import mock

import pytest
import torch.nn.functional as F

from quantlib.cli import doctor, main
from quantlib.cli.harness import speedup
from quantlib.cli.harness.workloads import WORKLOADS
from quantlib.matmul import dispatch, self_check
from quantlib.target import Target
from quantlib.tuning.config import shipped_break_even
from quantlib.tuning.user_table import default_path
from tests.cli import fakes
from tests.conftest import INTERPRETING
from tests.support.process import ROOT, python
from tests.support.scaled_mm import scaled_mm
from tests.support.targets import A100, EVERY_GPU, GPUS, MI300, pretend

pytestmark = pytest.mark.usefixtures("user_cache")

H100 = GPUS["sm_90"]
AMD_UNTUNED = (
    "configs gfx942.json for rms_norm_quantize, cross_entropy_16, cross_entropy_32, triangle_quantize, then "
    "default.json\n"
)


SECONDS = {"bf16": 3e-3, "BlockScaling": 2e-3, "MXScaling": 4e-3, "RowScaling": 2.5e-3}


def made_up_speeds(names, device):
    return speedup.Speeds([{name: SECONDS[name] for name in ("bf16", *names)}] * 2, {})


def run(capsys, target, *arguments, measure=made_up_speeds):
    with pretend(target), mock.patch.object(speedup, "measure", measure):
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
    assert "Speed" not in output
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
            ["x 4096 cublaslt", "16 experts triton\n", "DISABLE=hopper:\n 30 checks"],
        ),
        (H100, ["16 experts hopper\n", "\n grouped gemm on hopper ok"]),
        (H100, ["gated activation triton\n gated activation's backward hopper\n"]),
        (H100._replace(disabled=frozenset(["hopper"])), ["activation's backward triton\n"]),
        (MI300._replace(disabled=frozenset(["tuning"])), [AMD_UNTUNED]),
        (H100, ["training hopper, with float32 scales", "with MXFP8 triton, emulated", "0.75x emulated in bfloat16"]),
        (GPUS["sm_120"], ["status Compiled only", "x 4096 triton", "\n gemm on triton ok"]),
        (
            GPUS["sm_100"],
            [
                "training cublaslt, with scales in MXFP8's layout",
                "with MXFP8 cublaslt\n with MXFP8 and Gelu triton\n",
                "\n MXScaling 4.00 ms 0.75x 4.00 ms 0.75x\n",
                "FP8 pays on this GPU: BlockScaling is fastest, and runs the large layer at 1.50x bf16's speed.\n",
            ],
        ),
        (
            GPUS["sm_100"]._replace(disabled=frozenset(["mxfp8"])),
            ["training triton, with float32 scales", "DISABLE=mxfp8:\n quantize in MXFP8's layout\n"],
        ),
        (
            GPUS["sm_89"],
            [
                "row scales cublaslt",
                "cublaslt, rows and tensors ok",
                "MXScaling is left out, since it needs Triton 3.8",
            ],
        ),
        (GPUS["gfx950"], ["row scales triton", "with MXFP8 triton\n", "\n RowScaling 2.50 ms 1.20x"]),
        (
            A100,
            [
                "x 4096 none: it needs a GPU with FP8",
                "head triton",
                "Checks\n grouped gemm without FP8 ok\n cross-entropy ok",
            ],
        ),
        (EVERY_GPU["sm_86"], ["compiled only", "\n triangle on triton ok"]),
        (EVERY_GPU["gfx942"], ["in FP8 none: it needs a GPU with FP8", "\n head's GEMMs ok"]),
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
    assert ("FP8 pays" in output) == bool(target.fp8 and target.triton)


@pytest.mark.parametrize(
    ("large", "small", "words"),
    [
        (
            2.5,
            3.5,
            "RowScaling is fastest, and runs the large layer at 1.20x bf16's speed. On the small one it does not",
        ),
        (2.95, 1.0, "does not pay on this GPU: the fastest recipe, RowScaling, runs the large layer at 1.02x"),
    ],
)
def test_the_verdict(large, small, words):
    assert words in speedup.verdict(*({"bf16": 3.0, "MXScaling": 9.0, "RowScaling": time} for time in (large, small)))


def test_on_an_rtx_50_the_plain_instruction_is_a_way_around(monkeypatch, capsys):
    fakes.install(monkeypatch, doctor, [fakes.workload({8: "wrong"}, "gemm")])
    assert "or else set QUANTLIB_DISABLE=mxfp8 for the plain" in run(capsys, GPUS["sm_120"])[1]


@pytest.fixture
def timed_on_blackwell(monkeypatch, capsys):
    """Runs the command with this `F.scaled_mm` and these recipes. The layer does run, but its times are made up."""
    if not INTERPRETING:
        pytest.skip("needs Triton's interpreter")
    fakes.install(monkeypatch, doctor, [fakes.workload({})])
    monkeypatch.setattr(doctor, "_check", lambda *_: [None])
    monkeypatch.setattr(speedup, "SIZES", [(32, 32)] * 2)
    monkeypatch.setattr(speedup, "benchmark_interleaved", lambda calls, _: {name: SECONDS[name] for name in calls})
    monkeypatch.setattr(dispatch, "_fastest_first", lambda *_: ("cublaslt", "triton"))
    for name, value in {"_passed": set(), "_failures": {}, "_M": 128, "_N": 128, "_K": 128}.items():
        monkeypatch.setattr(self_check, name, value)

    def command(multiply, *recipes):
        monkeypatch.setattr(F, "scaled_mm", multiply)
        monkeypatch.setattr(doctor, "_TIMED_RECIPES", recipes)
        return run(capsys, GPUS["sm_100"], measure=speedup.measure)

    dispatch.choose.cache_clear()
    yield command
    dispatch.choose.cache_clear()


@pytest.mark.filterwarnings("error:quantlib uses")
def test_a_backend_that_fails_its_first_use_is_a_failure_and_the_next_one_is_timed(timed_on_blackwell):
    status, output = timed_on_blackwell(lambda *arguments: 2 * scaled_mm(*arguments), "MXScaling")
    assert status == 1
    assert 'The "cublaslt" backend, with MXFP8: FAILED\n It failed its check on B200: ' in output
    assert "set QUANTLIB_DISABLE=cublaslt" in output
    assert "FP8 does not pay on this GPU: the fastest recipe, MXScaling" in output


def fault(_):
    raise RuntimeError("CUDA error: misaligned address")


@pytest.mark.parametrize(("spoil", "message"), [(fault, "crash: RuntimeError: CUDA"), (abs, "wrong result: ")])
def test_a_recipe_that_fails_gets_no_time_and_no_verdict(timed_on_blackwell, monkeypatch, spoil, message):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    status, output = timed_on_blackwell(lambda *arguments: spoil(scaled_mm(*arguments)), "BlockScaling")
    assert status == 1
    assert f"\n bf16 3.00 ms 1.00x 3.00 ms 1.00x\n\nBlockScaling: FAILED\n {message}" in output
    assert "pay" not in output


@pytest.mark.parametrize(("value", "line"), [("reference", "reference, as QUANTLIB_TRI"), ("1", "none: QUANTLIB_TRI")])
def test_it_shows_a_triangle_backend_that_the_environment_forces(monkeypatch, capsys, value, line):
    monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", value)
    assert f"width 128 {line}" in run(capsys, Target("cpu"))[1]


@pytest.mark.parametrize(
    ("target", "line"),
    [
        (H100, "from N = {0.inference:,} in inference and from N = {0.training:,} in training"),
        (H100._replace(disabled=frozenset(["hopper"])), 'at no N: the break-even sizes are for backend "hopper"'),
        (GPUS["sm_100"], "at no N: no table has a break-even size for B200"),
        (Target("cpu"), "at no N: it needs a GPU with FP8"),
    ],
)
def test_it_says_when_the_triangle_update_takes_fp8(monkeypatch, capsys, target, line):
    monkeypatch.setattr(doctor, "WORKLOADS", [])
    assert f'with triangle="auto" FP8 {line.format(shipped_break_even("sm_90"))}' in run(capsys, target)[1]


def test_with_no_gpu_no_triton_and_no_home():
    script = "import sys; sys.modules['triton'] = None; from quantlib.cli import main; sys.exit(main(['doctor']))"
    output = python("-c", script, CUDA_VISIBLE_DEVICES="", HOME=str(ROOT / "README.md"), XDG_CACHE_HOME="")
    assert re.search(r"triton +not installed\n +GPU +none", output)
    assert re.search(r"head in FP8 +reference", output)


def test_an_unknown_switch_is_an_error_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setenv("QUANTLIB_DISABLE", "hoper")
    assert main(["doctor"]) == 1
    assert "QUANTLIB_DISABLE names 'hoper'" in capsys.readouterr().err
