"""Devices as data, a way to have the library believe in one, and skipping what this one refuses."""

import pytest
import torch

import quantlib as ql
from quantlib.target import describe_gpu, gluon_unsupported_reason, override_target, target_of


def _gpu(arch, name, sms, shared_memory, triton=(3, 6)):
    cuda = (13, 0) if arch.startswith("sm_") else ()
    return describe_gpu(arch, name, sms=sms, shared_memory=shared_memory, cuda=cuda, triton=triton)


GPUS = {
    "sm_89": _gpu("sm_89", "L40S", 142, 101376),
    "sm_90": _gpu("sm_90", "H100", 132, 232448),
    "sm_100": _gpu("sm_100", "B200", 148, 232448),
    "sm_110": _gpu("sm_110", "Thor", 20, 232448, (3, 8)),
    "sm_120": _gpu("sm_120", "RTX 5090", 170, 101376),
    "gfx950": _gpu("gfx950", "MI350X", 256, 163840),
}
A100, MI300 = _gpu("sm_80", "A100", 108, 166912), _gpu("gfx942", "MI300X", 304, 65536)
EVERY_GPU = GPUS | {"sm_80": A100, "sm_86": _gpu("sm_86", "A10", 72, 101376), "gfx942": MI300}


def triton_only(arch):
    """That GPU's launches on the device at hand, which has neither its cuBLASLt nor a need for its self-check."""
    return GPUS[arch]._replace(cuda=(), triton=(3, 9), verified=True)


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
