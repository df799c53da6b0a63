import dataclasses
import json
from unittest import mock

import numpy as np
import pytest
import torch

from quantlib import MXScaling
from quantlib.cli import convergence, main
from quantlib.cli.common import UsageError

pytest.importorskip("transformers")


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """Thirty files, each made of a character of its own, and each installed twice."""
    for copy in ("first", "second"):
        (tmp_path / copy).mkdir()
        for number in range(30):
            (tmp_path / copy / f"{number}.py").write_text(chr(48 + number) * 200)
    (tmp_path / "first" / "latin.py").write_bytes(b"\xe9")
    monkeypatch.setattr(convergence, "_folders", lambda: {tmp_path})


@pytest.mark.usefixtures("packages")
def test_no_text_repeats_and_no_held_out_file_is_trained_on():
    text = convergence.build_corpus(25 * 200, 800, 20, vocabulary=257)
    assert (text.training.shape, text.held_out.shape, text.files) == ((250, 20), (40, 20), 25)
    assert np.bincount(text.training.flatten()).max() == 200
    assert set(text.training.flatten().tolist()) & set(text.held_out.flatten().tolist()) == {0}  # the end of a file
    with pytest.raises(UsageError, match=r"hold 5,230 tokens to train on, not 6,000.*Lower --tokens"):
        convergence.build_corpus(30 * 200, 800, 20, vocabulary=257)


@pytest.mark.usefixtures("packages")
def test_the_command_trains_four_models_and_writes_their_curves(monkeypatch, capsys, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 4, "vocab_size": 257}
    for name, value in {"DEVICE": "cpu", "BATCH": 4, "CONTEXT": 20, "SIZES": convergence.SIZES | sizes}.items():
        monkeypatch.setattr(convergence, name, value)
    text = convergence.build_corpus(800, 80, 20, 257)
    monkeypatch.setattr(convergence, "build_corpus", lambda *_: text)
    monkeypatch.setattr(convergence, "_check_machine", lambda _: "CPU")
    command, file = ["convergence", "--output", str(tmp_path / "out")], tmp_path / "out/convergence.json"
    with torch.compiler.set_stance("force_eager"):
        assert main([*command, "--resume"]) == 1
        assert main(command) == 0
        whole = json.loads(file.read_text())
        file.write_text(json.dumps(whole | {"runs": whole["runs"][:3]}))
        with mock.patch.object(convergence, "pretrain", wraps=convergence.pretrain) as train:
            assert (main([*command, "--resume"]), train.call_count, json.loads(file.read_text())) == (0, 1, whole)
        in_mxfp8, last = [*command, "--resume", "--recipe", "MXScaling"], convergence.RunResult(**whole["runs"][3])
        assert (main(in_mxfp8), json.loads(file.read_text())) == (1, whole)
        file.write_text(json.dumps(whole | {"runs": whole["runs"][:2]}))
        with mock.patch.object(convergence, "pretrain", return_value=last) as train:
            assert main(in_mxfp8) == 0
        assert [call.args[0][2:] for call in train.call_args_list] == [(MXScaling(), "auto"), (MXScaling(), "all")]
        file.write_text(json.dumps(whole | {"files": 1}))
        assert main([*command, "--resume"]) == 1
    runs = whole["runs"]
    assert [run["fp8_gemms"] for run in runs] == [0, 0, 3 * 7, 3 * 7 + 2]
    assert all(run["losses"][-1] < run["losses"][0] and run["held_out"][-1][0] == 800 for run in runs)
    assert runs[1]["losses"][0] != runs[0]["losses"][0] == pytest.approx(runs[2]["losses"][0], rel=1e-3)
    assert f"{runs[3]['held_out'][-1][1]:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other_seed", "fp8", "passes"),
    [(2.0, 2.004, True), (2.0, 2.006, False), (1.99, 2.009, True), (1.99, 2.011, False), (2.0, float("nan"), False)],
)
def test_fp8_must_be_within_a_quarter_percent_or_the_gap_between_seeds(other_seed, fp8, passes):
    run = convergence.RunResult("run", 1, 0, [], [], 0.0)
    runs = [dataclasses.replace(run, held_out=[(1, loss)]) for loss in (2.0, other_seed, 2.0, fp8)]
    assert convergence.outside_allowance(runs) == ([] if passes else runs[3:])


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["convergence"]) == 1
    assert "needs a GPU" in capsys.readouterr().err
