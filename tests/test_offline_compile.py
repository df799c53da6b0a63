"""Each shipped config compiles for its GPUs, fits their shared memory, and keeps its values in registers."""

import json

import pytest

from quantlib.target import TRITON_ARCHS
from tests.support.process import python
from tests.support.targets import GPUS

pytest.importorskip("triton")


@pytest.mark.parametrize("arch", TRITON_ARCHS)
def test_kernels_fit(arch):
    kernels = json.loads(python("-m", "tests.support.offline", arch))
    assert {name.split()[0] for name in kernels} == {"quantize", "gemm"}
    for name, usage in kernels.items():
        assert usage["shared"] <= GPUS[arch].shared_memory, name
        assert usage["spills_in_main_loop"] == 0, name
