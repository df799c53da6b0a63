import re
import runpy

import pytest

from quantlib.launch import launches
from tests.support.process import ROOT
from tests.support.training import expect_gemms

OF_TRL = "sft", "dpo", "grpo"


@pytest.mark.parametrize(
    ("page", "gemms"),
    [
        ("usage", 5 + 2 + 2 + 1),  # a step, a bound forward, a forward in a worker, and `gemm`
        ("losses", 2 + 2 + 3 * 7 + 2),  # a head, log-probabilities, and a model of one block
        ("fusion", 3 * 4 + 7 + 9 + 9),  # a model of one block, its forward with adapters, an MLP, and two halves
        ("finetuning", 3 * 7 + (7 + 4) + 2 * 15 + 5),  # generating, LoRA, two micro-batches and a token
        ("experts", 3 * (4 + 2) + 3 + 2),  # a model of one block, a layer, and the two forms
        ("report", 0),  # It measures in high precision.
        ("triangle", 0),  # On a CPU the reference emulates its FP8.
    ],
)
def test_the_examples_in_a_page_run_in_order(page, gemms):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    with expect_gemms(gemms):
        exec("\n".join(examples), {})


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.long] * (path.stem in OF_TRL))
        for path in sorted((ROOT / "docs/examples").glob("*.py"))
        if "torchrun" not in path.name
    ],
)
def test_each_worked_example_runs_in_fp8_and_does_what_it_says(script, capsys):
    pytest.importorskip("trl" if script.stem in OF_TRL else "peft")
    before = launches.total()
    runpy.run_path(str(script))["main"]()
    assert launches.total() > before
    output = capsys.readouterr().out
    if script.stem == "export":
        (wide, loss), (size, fp8_loss) = (map(float, row) for row in re.findall(r"([\d.]+) MB  loss ([\d.]+)", output))
        assert (size < 0.6 * wide, fp8_loss) == (True, pytest.approx(loss, rel=0.01))
    elif script.stem == "grpo":
        first, last = map(float, re.search(r"The reward went from ([\d.]+) to ([\d.]+)\.", output).groups())
        assert last > 1.3 * first
    else:
        first, last = map(float, re.search(r"The loss went from ([\d.]+) to ([\d.]+)\.", output).groups())
        assert last < 0.9 * first
