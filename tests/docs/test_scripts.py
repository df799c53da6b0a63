"""Runs the scripts in docs/examples. tests/modules/parallel/test_commands.py runs the one for torchrun."""

import re
import runpy

import pytest

from quantlib.launch import launches
from tests.support.process import ROOT

OF_TRL = "sft", "dpo", "grpo"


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
