"""Each shipped config compiles for its GPUs, fits their shared memory, and keeps its values in registers."""

import json

import pytest

from quantlib.target import TRITON_ARCHS, WIDE_ARCHS
from tests.support.process import python
from tests.support.targets import EVERY_GPU

pytest.importorskip("triton")


@pytest.mark.parametrize("arch", TRITON_ARCHS + WIDE_ARCHS)
def test_kernels_fit(arch):
    kernels = json.loads(python("-m", "tests.support.offline", arch))
    expected = {"row", "logits", "product", "gradient", "fold", "gated", "normalize_backward"}
    expected |= {"quantize", "quantize_planes", "gemm"} if arch in TRITON_ARCHS else set()
    expected |= {"project", "finish", "finish_backward", "project_backward"} if arch == "sm_90" else set()
    assert {name.split("_kernel")[0] for name in kernels} >= expected
    for name, usage in kernels.items():
        assert usage["shared"] <= EVERY_GPU[arch].shared_memory, name
        assert usage["spills_in_main_loop"] == 0, name
