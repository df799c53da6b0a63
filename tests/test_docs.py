import re

from tests.support.process import ROOT
from tests.support.training import expect_gemms


def test_the_examples_in_the_usage_page_run_in_order():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL)
    with expect_gemms(5 + 2 + 2 + 1):  # a step, a bound forward, a forward in a worker, and `gemm`
        exec("\n".join(examples), {})
