import codecs
import math
import re
from collections import Counter
from unittest import mock

import pytest
import torch

from quantlib.cli import main
from quantlib.cli.demo import _FROM_SCRATCH, Hyperparameters, _what_ran, chart, python_text, read_text, split
from quantlib.matmul import dispatch
from tests.support.targets import GPUS, pretend

TEXT = "Café “naïve”\nline two\n"


def demo(capsys, *arguments):
    status = main(["demo", *map(str, arguments)])
    return status, *capsys.readouterr()


def held_out_losses(output):
    return [float(loss) for loss in re.search(r"held-out loss +(\S+) +(\S+)", output).groups()]


def test_on_a_cpu_both_runs_learn_and_it_says_that_fp8_was_emulated(capsys):
    status, output, progress = demo(capsys, "--steps", 12, "--device", "cpu")
    baseline, fp8 = held_out_losses(output)
    assert status == 0
    assert max(baseline, fp8) < 0.8 * math.log(256)
    assert 0 < abs(fp8 / baseline - 1) < 0.01
    assert "12/12" in progress
    for expected in ("Converted 8 of 9 layers", "Training loss", "tokens/s", "backend: reference 320", "was emulated"):
        assert expected in output


def test_the_recipe_is_the_users_choice(monkeypatch, capsys):
    monkeypatch.setitem(_FROM_SCRATCH, "cpu", Hyperparameters(1, 1, 32, 1e-3))
    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        status, output, _ = demo(capsys, "--device", "cpu", "--recipe", "MXScaling")
    assert (status, {call.args[0].mx for call in choose.call_args_list}) == (0, {True})
    assert "MXScaling's FP8 GEMMs by backend" in output


@pytest.mark.parametrize("arch", GPUS)
def test_it_says_where_mxfp8_is_emulated(arch):
    with pretend(GPUS[arch]):
        notes = [_what_ran(torch.device("cpu"), recipe, Counter()) for recipe in ("MXScaling", "BlockScaling")]
    assert ["MXFP8 was emulated" in note for note in notes] == [arch in ("sm_89", "sm_90"), False]


def test_a_recipe_that_the_gpu_cannot_run_is_refused_before_any_training(capsys):
    with pretend(GPUS["sm_89"]):
        status, output, error = demo(capsys, "--device", "cpu", "--recipe", "MXScaling")
    assert (status, output) == (1, "")
    assert "MXScaling needs Triton 3.8 or later" in error


@pytest.mark.gpu
def test_on_a_gpu_it_names_the_backend(capsys):
    status, output, _ = demo(capsys, "--steps", 3)
    torch.cuda.empty_cache()
    assert status == 0
    assert re.search(r"backend: ((hopper|cublaslt|triton) [\d,]+ ?)+\.\nRan on ", output)
    assert "too small" not in output


def test_it_fine_tunes_a_hugging_face_folder_of_ragged_width(real_device, capsys, tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    text = python_text(20_000)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], vocab_size=300, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 576, "intermediate_size": 200, "num_hidden_layers": 1, "num_attention_heads": 9}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")

    options = "--model", tmp_path, "--text", tmp_path / "text.txt", "--steps", 2, "--device", real_device
    status, output, _ = demo(capsys, *options)
    baseline, fp8 = held_out_losses(output)
    assert (status, fp8) == (0, pytest.approx(baseline, rel=0.01))
    assert "Converted 7 of 8 layers" in output

    status, _, error = demo(capsys, "--model", tmp_path / "text.txt")
    assert (status, "Name a causal language model" in error) == (1, True)


@pytest.mark.parametrize(
    ("raw", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.encode("utf-16"), "utf-8"),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "cp1252"),
        (TEXT.encode("utf-32"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("cp1252"), "cp1252"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
    ],
)
def test_text_is_read_in_the_forms_that_people_save(tmp_path, raw, encoding):
    (tmp_path / "text").write_bytes(raw)
    assert read_text(tmp_path / "text", encoding, 100) == TEXT
    assert read_text(tmp_path / "text", encoding, 4) == "Café"


@pytest.mark.parametrize(
    ("raw", "options", "message"),
    [
        (None, [], "cannot read .*No such file"),
        (b"", [], "has 0 tokens"),
        (TEXT.encode("cp1252"), [], "is not utf-8 text.*--encoding"),
        (b"\x7fELF\0\0", [], "NUL bytes"),
        (b"text", ["--encoding", "ansi?"], "no text encoding"),
    ],
)
def test_bad_text_gets_one_line(capsys, tmp_path, raw, options, message):
    if raw is not None:
        (tmp_path / "text").write_bytes(raw)
    status, _, error = demo(capsys, "--device", "cpu", "--text", tmp_path / "text", *options)
    assert status == 1
    assert re.fullmatch(f"quantlib demo: .*{message}.*\n", error)


@pytest.mark.parametrize("count", [64, 1000, 100_000])
def test_held_out_text_is_never_trained_on(count):
    data = split(torch.arange(count), Hyperparameters(steps=20, batch=8, context=32, learning_rate=1))
    assert data.training.shape[:2] == (20, 8)
    assert data.held_out.numel() > 0
    assert not torch.isin(data.held_out, data.training).any()


def test_the_chart_shows_where_the_curves_part_and_survives_a_nan():
    lines = chart("bf16", [2.0, 1.0, 1.0], [2.0, 2.0, math.nan]).splitlines()
    assert (lines[1], lines[14]) == (f"  2.000 |{'*' * 20}{'x' * 20}", f"  1.000 |{' ' * 20}{'o' * 40}")
