"""What each GPU is said to have, and to lack."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from quantlib import target
from quantlib.target import describe_gpu, triton_unsupported_reason

FLAGS = "fp8", "wgmma", "block_scaled_mma", "half_rate_fp8", "async_mma", "casts_via_fp16", "verified"


@pytest.mark.parametrize(
    ("arch", "family", "flags"),
    [
        ("sm_75", "sm_75", ""),
        ("sm_87", "sm_87", ""),
        ("sm_89", "sm_89", "fp8 casts_via_fp16"),
        ("sm_90", "sm_90", "fp8 wgmma async_mma verified"),
        ("sm_103", "sm_100", "fp8 block_scaled_mma async_mma"),
        ("sm_110", "sm_110", "fp8 block_scaled_mma async_mma"),
        ("sm_121", "sm_120", "fp8 block_scaled_mma half_rate_fp8"),
        ("sm_130", "sm_130", "fp8"),
        ("gfx942", "gfx942", ""),
        ("gfx950", "gfx950", "fp8"),
    ],
)
def test_capabilities(arch, family, flags):
    gpu = describe_gpu(arch, "GPU")
    assert (gpu.arch, [flag for flag in FLAGS if getattr(gpu, flag)]) == (family, flags.split())


@pytest.mark.parametrize(
    ("arch", "triton", "without_fp8", "with_fp8"),
    [
        ("sm_75", (3, 9), "from Ampere on", "a GPU with FP8"),
        ("sm_87", (3, 6), None, "a GPU with FP8"),
        ("sm_110", (3, 6), "Triton 3.8 or later", "Triton 3.8 or later"),
        ("sm_110", (3, 8), None, None),
        ("sm_120", (), "not installed", "not installed"),
        ("gfx90a", (3, 6), "MI300 or MI350", "a GPU with FP8"),
        ("gfx942", (3, 6), None, "a GPU with FP8"),
        ("gfx950", (3, 6), None, None),
    ],
)
def test_what_the_triton_kernels_refuse(arch, triton, without_fp8, with_fp8):
    for fp8, expected in enumerate((without_fp8, with_fp8)):
        reason = triton_unsupported_reason(describe_gpu(arch, "GPU", triton=triton), bool(fp8))
        assert reason is None if expected is None else expected in reason


@pytest.mark.parametrize(("cuda", "arch", "shared_memory"), [("13.0", "sm_120", 101376), (None, "gfx950", 163840)])
def test_the_probe(cuda, arch, shared_memory):
    gpu = SimpleNamespace(name="GPU", major=12, minor=1, multi_processor_count=48, gcnArchName="gfx950:sramecc+:xnack-")
    gpu.shared_memory_per_block_optin = 101376
    with mock.patch("torch.cuda.get_device_properties", return_value=gpu), mock.patch("torch.version.cuda", cuda):
        found = target._probe(torch.device("cuda"))
    assert (found.arch, found.sms, found.shared_memory, found.fp8) == (arch, 48, shared_memory, True)
