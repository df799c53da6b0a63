import re

import pytest

from tests.support.process import ROOT
from tests.support.training import expect_gemms


@pytest.mark.parametrize(
    ("page", "gemms"),
    [
        ("usage", 5 + 2 + 2 + 1),  # a step, a bound forward, a forward in a worker, and `gemm`
        ("losses", 2 + 3 * 7 + 2),  # a head, and a model of one block
        ("fusion", 9 + 3 * 7 + 2),  # an MLP, and a model of one block
        ("triangle", 0),  # On a CPU the reference emulates its FP8.
    ],
)
def test_the_examples_in_a_page_run_in_order(page, gemms):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    with expect_gemms(gemms):
        exec("\n".join(examples), {})
