import functools
import importlib.util
import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from quantlib.cli import bench, main
from quantlib.cli.bench import (
    baselines,
    deep_gemm,
    driver,
    gemm,
    host,
    inputs,
    layers,
    losses,
    models,
    moe,
    parallel,
    published,
    triangle,
)
from quantlib.cli.bench.driver import Candidate, Case, Measurement, Timing
from quantlib.cli.harness import timing
from quantlib.errors import UnsupportedError
from quantlib.formats import ROW
from quantlib.matmul import api, dispatch
from quantlib.matmul.backends import reference
from tests.support.targets import GPUS

MIXTURE = "Qwen3-30B-A3B, 24 layers"
TINY_LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY_EXPERTS = {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}
SMALL = {
    baselines: {"_BASELINES": {}},
    deep_gemm: {"LARGE_SHAPES": [(256, 256, 256)], "FEW_WAVES": [(128, 384, 256)] * 2},
    gemm: {
        **{"QUANTIZE_SHAPE": (256, 256), "GEMM_SHAPES": [(256, 256, 256)]},
        **{"FORWARD_SHAPES": {"forward": (256, 256, 256)}, "GRADIENT_SHAPES": {"gradient": (256, 256, 1024)}},
        **{"DECODE_ROWS": [1], "WEIGHT_SHAPES": [(256, 256)]},
    },
    host: {"DEPTH": 2, "TOKENS": 256, "WIDTH": 128, "HIDDEN": 256},
    layers: {
        **{"TOKENS": 256, "SHAPES": [(256, 256)], "SWEEP_TOKENS": [256], "SWEEP_WIDTHS": [256]},
        **{"MLP_SHAPE": (128, 256), "MICRO_BATCHES": 2, "MICRO_TOKENS": 144, "DECODED": 2},
    },
    losses: {
        "TOKENS": 256,
        "MANY_TOKENS": 512,
        "HEAD_SHAPES": [(128, 512)],
        "VOCABULARIES": [512],
        "LOG_PROBS_SHAPE": (128, 512),
    },
    models: {
        **{"WIDTH": 256, "DEPTH": 1, "CONTEXT": 128, "LLAMA_CONTEXT": 16},
        "LLAMA_SIZES": TINY_LLAMA | {"num_hidden_layers": 2, "vocab_size": 512},
    },
    moe: {
        **{"ROWS": 300, "N": 128, "K": 48, "TOKENS": [64]},
        "QWEN3": TINY_EXPERTS | {"hidden_size": 128},
    },
    parallel: {"LLAMA_70B": parallel.LlamaSizes(width=1024, hidden=1024)},
    published: {
        "MODELS": {
            name: published.Sizes(sizes.family, 128, 256, 2, 2, 512, True, 1, 64, sizes.experts and TINY_EXPERTS)
            for name, sizes in published.MODELS.items()
        },
        **{"CONTEXT": 64, "ROWS": {"Qwen3-1.7B": {1: False}, "Llama 8B": {2: True}, MIXTURE: {1: False}}},
    },
    triangle: {"SIZES": [(48,)], "OTHER_CASES": [(48, 128, "incoming", True)], "ERROR_N": 48, "DEPTHS": [1, 2]},
}


@pytest.fixture
def small(monkeypatch):
    for module, settings in SMALL.items():
        for name, value in settings.items():
            monkeypatch.setattr(module, name, value)


@pytest.fixture
def on_cpu(small, monkeypatch):
    """Runs a suite with its checks, and gives its rows other than peaks. Every time is a second."""
    monkeypatch.setattr(inputs, "DEVICE", "cpu")
    monkeypatch.setattr(driver, "capture_graph", lambda call: call)
    monkeypatch.setattr(driver.PeakMemory, "measure", lambda _, calls, rounds: dict.fromkeys(calls, 1.0))
    for name in ("benchmark_interleaved", "benchmark_host"):
        monkeypatch.setattr(driver, name, lambda calls, *_: dict.fromkeys(calls, 1.0))
    return lambda suite: [row for row in driver.run_suite(bench.SUITES[suite](), 1) if not row.case.endswith("peak")]


@pytest.fixture
def clock(monkeypatch):
    """Synchronizing advances `now` by the GPU's `queued` seconds."""
    clock = SimpleNamespace(now=0.0, queued=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: vars(clock).update(now=clock.now + clock.queued, queued=0))
    return clock


def test_rounds_are_shuffled_and_the_median_counts(clock):
    calls = []

    def candidate(name, seconds):
        def call():
            calls.append(name)
            clock.now += seconds + (len(calls) == 100)  # One call stalls for a second.

        return call

    candidates = {"a": candidate("a", 0.001), "b": candidate("b", 0.004), "c": candidate("c", 0.002)}
    seconds = timing.benchmark_interleaved(candidates, 5)
    assert seconds == pytest.approx({"a": 0.001, "b": 0.004, "c": 0.002})
    assert calls.count("a") >= 5 * (30 + 50)
    assert {before for before, name in itertools.pairwise(calls) if name == "a"} == {"a", "b", "c"}


def test_the_host_clock_leaves_out_the_gpu_and_starts_when_it_is_idle(clock):
    idle = []

    def call(host_seconds):
        idle.append(clock.queued == 0)
        clock.now += host_seconds + (len(idle) == 5)  # One call stalls for a second.
        clock.queued += 0.1

    calls = {"bf16": functools.partial(call, 0.002), "fp8": functools.partial(call, 0.006)}
    case = Case("stack", calls, metrics=[Timing(clock="host", unit="us", compared="time", per=4)])
    rows = list(driver.run_suite(iter([case]), 3))
    assert [(row.value, row.ratio) for row in rows] == [pytest.approx((500, 1)), pytest.approx((1500, 3))]
    assert idle[1:] == (([False] + [True] * 8) * 6)[1:]


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_wrong_result_gets_no_time(monkeypatch, capsys, wrong):
    monkeypatch.setattr(driver, "benchmark_interleaved", lambda calls, *_: dict.fromkeys(calls, 1.0))
    right, other = lambda: [torch.ones(4)] * 2, Candidate(lambda: [torch.ones(4), torch.full((4,), wrong)])
    with pytest.raises(RuntimeError, match=r"other \(case\) is off by"):
        next(driver.run_suite(iter([Case("case", {"bf16": right, "other": other}, 0.05)]), 1))
    optional = Case("case", {"bf16": right, "other": other._replace(optional=True), "ours": right}, 0.05)
    assert [row.candidate for row in driver.run_suite(iter([optional]), 1)] == ["bf16", "ours"]
    assert "other is left out: RuntimeError" in capsys.readouterr().err


def test_rows_are_averaged_and_printed():
    rows = driver.compare("small", {"bf16": 2, "fp8": 2}, "ms", "speed")
    rows += driver.compare("big", {"bf16": 400, "fp8": 100}, "ms", "speed")
    assert driver.mean_speeds(rows, "mean")[1] == Measurement("mean", "fp8", None, "", pytest.approx(2.0), "speed")
    assert bench.table(rows).splitlines()[2:] == [
        "  big    bf16    400  ms  1.000x  speed",
        "         fp8     100  ms  4.000x  speed",
    ]


@pytest.mark.parametrize(("arguments", "message"), [([], "needs a GPU"), (["liner"], "no suite 'liner'")])
def test_bad_input(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_mxfp8_is_credited_with_one_byte_for_each_scale(on_cpu):
    rates = {row.candidate: row.value for row in on_cpu("quantize")}
    assert rates["MXFP8 with transpose"] / rates["copy"] == pytest.approx((2 + 2 * (1 + 1 / 32)) / 4)


@pytest.mark.parametrize(
    ("arch", "backends"),
    [("sm_89", []), ("sm_90", ["triton"]), ("sm_120", ["cublaslt", "triton"]), ("gfx950", ["triton"])],
)
def test_the_gemm_suite_has_mxfp8_on_the_backends_that_take_it(monkeypatch, on_cpu, arch, backends):
    explain = dispatch.explain
    monkeypatch.setattr(api, "explain", lambda problem, _, requested: explain(problem, GPUS[arch], requested))
    names = next(gemm.gemm_suite()).candidates
    assert [name for name in names if "MXFP8" in name] == [f"{backend} MXFP8" for backend in backends]


def test_a_recipe_that_the_gpu_refuses_is_left_out(monkeypatch, capsys, on_cpu):
    def without_row_scales(problem, *rest, run=reference.run):
        if problem.blocks[0] == ROW:
            raise UnsupportedError("no backend takes this GEMM")
        return run(problem, *rest)

    monkeypatch.setattr(reference, "run", without_row_scales)
    assert [row.candidate for row in on_cpu("scalings")] == ["bf16", "BlockScaling", "MXScaling", "TensorScaling"] * 2
    assert "RowScaling is left out: UnsupportedError: Linear of shape (256, 256): no backend" in capsys.readouterr().err


def test_without_transformers_the_llama_suite_is_refused_or_left_out(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert set(bench.SUITES) - set(bench._runnable([])) == {
        "models",
        "model_variants",
        "frozen",
        "static_cache",
        "llama",
        "lora",
        "experts",
        "deep_gemm",
        "ranks",
    }
    assert "pip install transformers" in capsys.readouterr().err
    with pytest.raises(bench.UsageError, match="needs transformers"):
        bench._runnable(["mlp", "llama"])


@pytest.mark.parametrize(("suite", "candidates", "graphs"), [("mlp", 5, 2), ("llama", 6, 3 + 1)])
def test_the_fused_suites_pass_their_checks_and_compile_each_graph_once(monkeypatch, on_cpu, suite, candidates, graphs):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=(counter := CompileCounter())))
    torch.compiler.reset()
    rows = on_cpu(suite)
    assert (rows[0].candidate, len(rows), counter.frame_count) == ("bf16, compiled", candidates, graphs)


def test_published_models_are_compared_with_their_fastest_bf16_candidate(monkeypatch, on_cpu):
    pytest.importorskip("transformers")
    times = {"bf16, compiled": 4.0, "bf16": 3.0, "quantlib": 2.0}
    monkeypatch.setattr(
        driver, "benchmark_interleaved", lambda calls, *_: {name: times.get(name, 1.0) for name in calls}
    )
    monkeypatch.setattr(driver, "busy_seconds", lambda call: 1.0)
    with torch.compiler.set_stance("force_eager"):
        ratios = {(row.case, row.candidate): row.ratio for row in on_cpu("models")}
    assert ratios["Qwen3-1.7B, 64 tokens, over bf16", "quantlib"] == 1.5
    assert ratios[f"{MIXTURE}, 64 tokens, over bf16", "quantlib"] == 1.5
    assert ratios["geometric mean of 1 rows", 'quantlib, fuse="all"'] == pytest.approx(3)


def test_the_other_ways_to_train_them_run(monkeypatch, on_cpu):
    pytest.importorskip("transformers")
    calls = itertools.count()
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: -(next(calls) ** 2))
    assert len({row.case for row in on_cpu("model_variants")}) == 6


def test_the_frozen_model_trains_adapters_and_generates(on_cpu):
    pytest.importorskip("peft")
    with torch.compiler.set_stance("force_eager"):
        rows = on_cpu("frozen")
    assert [row.case.split(",")[0] for row in rows if row.candidate == "quantlib"] == [
        "a LoRA step",
        "its peak with the weights",
        "generate()",
    ]


def test_both_models_generate_with_a_static_cache(monkeypatch, on_cpu):
    pytest.importorskip("transformers")
    monkeypatch.setattr(published, "_COMPILED_TOKENS", 2)
    assert [row.candidate for row in on_cpu("static_cache")] == ["bf16", "quantlib"]


@pytest.mark.parametrize("suite", ["grouped_linear", "experts"])
def test_the_suites_for_experts_pass_their_checks(monkeypatch, on_cpu, suite):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)
    with torch.compiler.set_stance("force_eager"):
        assert "tile_wgrad" in [row.candidate for row in on_cpu(suite)]


def test_deep_gemm_gets_the_same_operands_in_its_own_layouts(monkeypatch, on_cpu):
    def multiply(a, b, out, owners=None, *, compiled_dims):
        assert (a[1].T.is_contiguous(), b[1].is_contiguous()) == (True, True)
        left = a[0].float() * a[1].repeat_interleave(128, 1)
        right = b[0].float() * b[1].repeat_interleave(128, -1).repeat_interleave(128, -2)
        out.copy_(left @ right.T if owners is None else (right[owners] @ left[:, :, None])[:, :, 0])

    calls = {"fp8_gemm_nt": multiply, "m_grouped_fp8_gemm_nt_contiguous": multiply, "set_pdl": bool}
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(**calls))
    means = [row.case for row in on_cpu("deep_gemm") if row.case.startswith("geometric")]
    assert means == [f"geometric mean of those {count}" for count in (1, 4, 2, 2)]


@pytest.mark.parametrize(("suite", "last"), [("lora", "frozen, fused adapters and FP8 head"), ("once", "frozen")])
def test_the_finetuning_suites_pass_their_checks(on_cpu, suite, last):
    pytest.importorskip("peft")
    with torch.compiler.set_stance("force_eager"):
        rows = on_cpu(suite)
    assert rows[-1].candidate == last
    if suite == "lora":
        assert (rows[1].candidate, rows[1].ratio) == ("frozen", pytest.approx(0.5, abs=0.001))


@pytest.mark.long
def test_the_log_probs_suite_passes_its_checks(on_cpu):
    with torch.compiler.set_stance("force_eager"):
        rows = on_cpu("log_probs")
    assert [row.candidate for row in rows[::4]] == ["torch.compile"] * 3
    assert [row.candidate for row in rows[1:3]] == ["quantlib bf16", "quantlib FP8"]


def test_the_host_suite_times_each_stack_beside_bf16_and_never_repeats_a_new_token_count(monkeypatch, on_cpu):
    tokens = []

    def benchmark_host(calls, rounds):
        tokens.append([len(call()[0]) for call in [*calls.values()] * 2])
        return dict.fromkeys(calls, 1.0)

    monkeypatch.setattr(driver, "benchmark_host", benchmark_host)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=(counter := CompileCounter())))
    torch.compiler.reset()
    rows = [row for row in on_cpu("host") if row.case.endswith("per layer")]
    assert [row.candidate for row in rows] == ["bf16", "quantlib"] * 3 + ["quantlib, compiled", "bf16", "quantlib"]
    assert {(row.value, row.unit, row.compared) for row in rows} == {(1e6 / 2, "us", "time")}
    assert (set(tokens[0] + tokens[2]), counter.frame_count) == ({256}, 1)
    assert len({256, *tokens[1], *tokens[3]}) == 1 + 8


def test_the_host_suite_stops_when_no_token_count_is_new(monkeypatch):
    monkeypatch.setattr(host, "_token_offsets", iter([1 - host.TOKENS, host.TOKENS]))
    assert host._new_token_count() == 1
    with pytest.raises(bench.UsageError, match="Give fewer --rounds"):
        host._new_token_count()


@pytest.mark.gpu
@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("suite", [name for name in bench.SUITES if name != "ranks"])
def test_each_suite_prints_json(capsys, suite):
    if suite == "deep_gemm":
        pytest.importorskip(suite)
    assert main(["bench", suite, "--json", "--rounds", "1"]) == 0
    rows = json.loads(capsys.readouterr().out)["suites"][suite]
    assert rows[0]["ratio"] == 1
    assert len(rows) > 1
    assert all(row["ratio"] > 0 for row in rows)
    if suite == "step":  # 1 byte for each value and 4 for each 128, against 2.
        assert (rows[1]["case"], rows[1]["ratio"]) == ("saved input", pytest.approx((1 + 4 / 128) / 2))


def test_busy_time_counts_overlapping_kernels_once():
    assert timing.covered_length([(30, 34), (10, 20), (15, 22), (16, 18)]) == 12 + 4
