"""Devices as data, a way to have the library believe in one, and skipping what this one refuses."""

import pytest
import torch

import quantlib as ql
from quantlib.target import Target, gluon_unsupported_reason, override_target, target_of

GPUS = {
    "sm_89": Target("nvidia", "sm_89", "L40S", 142, 101376, (13, 0), (3, 6)),
    "sm_90": Target("nvidia", "sm_90", "H100", 132, 232448, (13, 0), (3, 6)),
    "sm_100": Target("nvidia", "sm_100", "B200", 148, 232448, (13, 0), (3, 6)),
    "sm_120": Target("nvidia", "sm_120", "RTX 5090", 170, 101376, (13, 0), (3, 6)),
}
A100 = Target("nvidia", "sm_80", "A100", 108, 166912, (13, 0), (3, 6))
MI300 = Target("amd", "gfx942", "MI300X", 304, 65536, (), (3, 6))
EVERY_GPU = GPUS | {
    "sm_80": A100,
    "sm_86": A100._replace(arch="sm_86", name="A10", shared_memory=101376),
    "gfx942": MI300,
}

CPU = target_of(torch.device("cpu"))

pretend = override_target


def skip_without_gluon():
    """This GPU's target."""
    if reason := gluon_unsupported_reason(target := target_of(torch.device("cuda"))):
        pytest.skip(f"Gluon {reason}")
    return target


def skip_if_refused(a, b, backend):
    """The support matrix's tests say which refusals are right."""
    if reason := ql.explain_gemm(a, b, backend=backend).refusals[backend]:
        pytest.skip(f"{backend} {reason}")
