import functools
import importlib.util
import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from quantlib.cli import bench, main
from quantlib.cli.bench import (
    experts,
    finetuning,
    gemm_epilogues,
    gemm_shapes,
    kernels,
    layers,
    llama,
    losses,
    mlp,
    models,
    peers,
    race,
    triangle,
    triangle_error,
)
from quantlib.cli.bench.race import Row

TINY_LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = {
    experts: {
        **{"ROWS": 300, "N": 128, "K": 48, "TOKENS": 64},
        "QWEN3": {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
    },
    finetuning: {"MICRO_BATCHES": 2, "MICRO_TOKENS": 144, "DECODED": 2},
    mlp: {"TOKENS": 144, "WIDTH": 128, "HIDDEN": 256},
    llama: {"CONTEXT": 16, "SIZES": TINY_LLAMA | {"num_hidden_layers": 2, "vocab_size": 512}},
}


def test_a_race_shuffles_its_rounds_and_reports_medians(monkeypatch):
    clock, calls = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def candidate(name, seconds):
        def call():
            calls.append(name)
            clock.now += seconds + (len(calls) == 100)  # One call stalls for a second.

        return call

    seconds = race.race({"a": candidate("a", 0.001), "b": candidate("b", 0.004), "c": candidate("c", 0.002)}, 5)
    assert seconds == pytest.approx({"a": 0.001, "b": 0.004, "c": 0.002})
    assert calls.count("a") >= 5 * (30 + 50)
    assert {before for before, name in itertools.pairwise(calls) if name == "a"} == {"a", "b", "c"}


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_wrong_result_gets_no_time(wrong):
    with pytest.raises(RuntimeError, match="peer is off by"):
        race.check("peer", [torch.ones(4), torch.full((4,), wrong)], [torch.ones(4)] * 2, 0.05)


def test_rows_are_averaged_and_printed():
    rows = race.speed_rows("small", {"bf16": 0.002, "fp8": 0.002}) + race.speed_rows("big", {"bf16": 0.4, "fp8": 0.1})
    assert race.geometric_means("mean", rows)[1] == Row("mean", "fp8", None, "", pytest.approx(2.0), "speed")
    assert bench.table(rows).splitlines()[2:] == [
        "  big    bf16       400 ms       1.000x speed",
        "         fp8        100 ms       4.000x speed",
    ]


@pytest.mark.parametrize(("arguments", "message"), [([], "needs a GPU"), (["liner"], "no suite 'liner'")])
def test_bad_input(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_without_transformers_the_llama_suite_is_refused_or_left_out(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert set(bench.SUITES) - set(bench._runnable([])) == {"llama", "lora", "experts", "ranks"}
    assert "pip install transformers" in capsys.readouterr().err
    with pytest.raises(bench.UsageError, match="needs transformers"):
        bench._runnable(["mlp", "llama"])


@pytest.mark.parametrize(("suite", "candidates", "graphs"), [("mlp", 5, 2), ("llama", 6, 3 + 1)])
def test_the_fused_suites_pass_their_checks_and_compile_each_graph_once(monkeypatch, suite, candidates, graphs):
    pytest.importorskip("transformers")
    module, counter = {"mlp": mlp, "llama": llama}[suite], CompileCounter()
    without_a_gpu = {"DEVICE": "cpu", "race": lambda steps, _: dict.fromkeys(steps, 1.0), "memory_rows": lambda *_: []}
    for name, value in (SMALL[module] | without_a_gpu).items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(peers, "_PEERS", {})
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    torch.compiler.reset()
    rows = list(bench.SUITES[suite](1))
    assert (rows[0].candidate, len(rows), counter.frame_count) == ("bf16, compiled", candidates, graphs)


@pytest.mark.parametrize("suite", ["grouped_linear", "experts"])
def test_the_suites_for_experts_pass_their_checks(monkeypatch, suite):
    pytest.importorskip("transformers")
    without_a_gpu = {"DEVICE": "cpu", "race": lambda steps, _: dict.fromkeys(steps, 1.0), "memory_rows": lambda *_: []}
    without_a_gpu |= {"random": lambda *shape: torch.randn(shape, dtype=torch.bfloat16), "graphed": lambda call: call}
    for name, value in (SMALL[experts] | without_a_gpu).items():
        monkeypatch.setattr(experts, name, value)
    assert "tile_wgrad" in [row.candidate for row in bench.SUITES[suite](1)]


@pytest.mark.parametrize(("suite", "last"), [("lora", "frozen, fused adapters and FP8 head"), ("once", "frozen")])
def test_the_finetuning_suites_pass_their_checks(monkeypatch, suite, last):
    pytest.importorskip("peft")
    without_a_gpu = {"race": lambda steps, _: dict.fromkeys(steps, 1.0), "memory_rows": lambda *_: []}
    for module, settings in ((llama, {"DEVICE": "cpu"}), (finetuning, without_a_gpu)):
        for name, value in (SMALL[module] | settings).items():
            monkeypatch.setattr(module, name, value)
    with torch.compiler.set_stance("force_eager"):
        rows = list(bench.SUITES[suite](1))
    assert rows[-1].candidate == last
    if suite == "lora":
        assert (rows[1].candidate, rows[1].ratio) == ("frozen", pytest.approx(0.5, abs=0.001))


@pytest.mark.gpu
@pytest.mark.parametrize("suite", [name for name in bench.SUITES if name != "ranks"])
def test_each_suite_prints_json(monkeypatch, capsys, suite):
    small = SMALL | {
        kernels: {"QUANTIZE_SHAPE": (256, 256), "GEMM_SHAPES": [(256, 256, 256)]},
        gemm_epilogues: {"GEMM_SHAPES": [(256, 256, 256)]},
        gemm_shapes: {
            "FORWARD_SHAPES": {"forward": (256, 256, 256)},
            "GRADIENT_SHAPES": {"gradient": (256, 256, 1024)},
            "FEW_ROWS": [1],
            "WEIGHT_SHAPES": [(256, 256)],
        },
        layers: {"TOKENS": 256, "SHAPES": [(256, 256)], "SWEEP_TOKENS": [256], "SWEEP_WIDTHS": [256]},
        models: {"WIDTH": 256, "DEPTH": 1, "CONTEXT": 128},
        losses: {"TOKENS": 256, "MANY_TOKENS": 512, "HEAD_SHAPES": [(128, 512)], "VOCABULARIES": [512]},
        triangle: {"SIZES": [(48,)], "OTHER_CASES": [(48, 128, "incoming", True)]},
        triangle_error: {"N": 48, "DEPTHS": [1, 2]},
        bench.parallel: {"LLAMA_70B": bench.parallel.Sizes(width=1024, hidden=1024)},
        peers: {"_PEERS": {}},
    }
    for module, settings in small.items():
        for name, value in settings.items():
            monkeypatch.setattr(module, name, value)
    assert main(["bench", suite, "--json", "--rounds", "1"]) == 0
    rows = json.loads(capsys.readouterr().out)["suites"][suite]
    assert rows[0]["ratio"] == 1
    assert len(rows) > 1
    assert all(row["ratio"] > 0 for row in rows)
    if suite == "step":  # 1 byte for each value and 4 for each 128, against 2.
        assert (rows[1]["case"], rows[1]["ratio"]) == ("saved input", pytest.approx((1 + 4 / 128) / 2))
