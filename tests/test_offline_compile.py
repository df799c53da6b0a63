"""`make compile` checks the shipped kernels. This checks that it would notice a bad one."""

import pytest

from tests.support.process import python

pytest.importorskip("triton")

SCRIPT = """
import torch
from quantlib.ops.cross_entropy.op import rescale_
from quantlib.tuning.config import shipped_config
from tests.support import offline

def measured(**fields):
    forced = frozenset([shipped_config("rescale", "sm_89")._replace(**fields)])
    def case():
        with offline.pretend(offline.EVERY_GPU["sm_89"]._replace(forced=forced)):
            rescale_(torch.ones(2, 16), torch.ones(2))
    offline.cases_for = lambda arch: {"case": case}
    return offline.measure("sm_89", "case")

sound = measured()
for rows in sound, measured(warps=1, tile_n=2048, registers=24), measured(tile_n=3), [sound[0] | {"shared": 2**17}]:
    print([fault[:90] for fault in offline.faults("sm_89", rows)])
print(offline.omissions("sm_89", sound))
for release, spills in (offline.installed_triton(), 2), (offline.installed_triton(), 3), ((3, 0), 2):
    offline.KNOWN_SPILLS = {(release, "sm_89", "case", "rescale_kernel"): 2}
    print(len(list(offline.faults("sm_89", [sound[0] | {"spills_in_main_loop": spills}]))), end="")
"""

RACES = """
from quantlib.ops.cross_entropy.kernels import rescale_kernel
from quantlib.jit.dependent_launch import dependent_launch

def case():
    rescale_(torch.ones(2, 16), torch.ones(2))
offline.cases_for = lambda arch: {"case": case}
dependent_launch(rescale_kernel)
for arch in "sm_89", "sm_90":
    print(list(offline.faults(arch, offline.measure(arch, "case"))))
"""


def test_a_kernel_that_starts_early_must_wait():
    ada, hopper = python("-c", SCRIPT.split("def measured")[0] + RACES).splitlines()
    assert ada == "[]"
    assert "rescale_kernel (case) touches memory before it waits" in hopper


def test_each_kind_of_fault_is_reported():
    sound, spilling, broken, too_big, missing, known = python("-c", SCRIPT).splitlines()
    assert sound == "[]"
    assert "rescale_kernel (case) spills in its main loop" in spilling
    assert "case does not compile" in broken
    assert "131,072 bytes of shared memory" in too_big
    assert "no case compiled gemm" in missing
    assert known == "011"  # A known spill passes, but not a larger one, nor the same on another release.


EMULATED = """
import torch
import quantlib as ql
from tests.support import offline

a = ql.SubchannelQuantizer().quantize(torch.ones(256, 256))
def case():
    with offline.pretend(offline.EVERY_GPU[arch]._replace(disabled=frozenset(disabled))):
        ql.gemm(a, a, backend="triton")
offline.cases_for = lambda arch: {"MXFP8 gemm": case}
for arch, disabled in ("sm_100", []), ("sm_120", ["mxfp8"]), ("sm_120", []):
    print(offline.measure(arch, "MXFP8 gemm")[0]["emulated"])
"""


def test_a_product_without_the_block_scaled_instruction_is_noticed():
    """On sm_120, float32 scales take that instruction too, for its rate."""
    assert python("-c", EMULATED).split() == ["True", "True", "False"]
