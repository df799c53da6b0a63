"""What a device can do, as plain data. The only place that probes a device."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# Architectures that the Triton kernels compile for. Minor revisions of Blackwell share their family's entry.
TRITON_ARCHS = ("sm_89", "sm_90", "sm_100", "sm_120")
# The kernels without FP8 compile for these too.
HIGH_PRECISION_ARCHS = ("sm_80", "sm_86", "gfx942")
# Gluon is experimental, a miscompiled barrier hangs, and the arguments of Triton's launcher are private. So a release
# is listed only once the tests have run on it.
TRITON_RELEASES = ((3, 6), (3, 8), (3, 9))
# What QUANTLIB_DISABLE can turn off: every Gluon kernel, a GEMM backend, and every table but the default one.
SWITCHES = ("hopper", "cublaslt", "tuning")


class Target(NamedTuple):
    vendor: str  # "cpu", "nvidia", "amd", or the type of another torch device
    arch: str = ""  # "sm_90", "gfx942"
    name: str = "CPU"
    sms: int = 0
    shared_memory: int = 0  # bytes that one thread block may use
    cuda: tuple[int, ...] = ()  # the toolkit that PyTorch was built with
    triton: tuple[int, ...] = ()  # its release, if it is installed
    # Frozen sets keep their hash, which every launch asks for.
    disabled: frozenset[str] = frozenset()  # of `SWITCHES`
    # Configs that replace those of every table. Launchers key their caches by the target, so none needs clearing.
    forced: frozenset[Any] = frozenset()

    @property
    def casts_via_fp16(self) -> bool:
        """Whether Triton's cast to FP8 rounds to fp16 on its way."""
        return self.arch == "sm_89"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


@functools.cache
def installed_triton() -> tuple[int, ...]:
    """Its release, or () if there is none."""
    return _release(importlib.import_module("triton").__version__) if importlib.util.find_spec("triton") else ()


def disabled_switches() -> frozenset[str]:
    words = frozenset(os.environ.get("QUANTLIB_DISABLE", "").lower().replace(",", " ").split())
    if unknown := sorted(words.difference(SWITCHES)):
        raise ValueError(
            f"QUANTLIB_DISABLE names {unknown[0]!r}. Use any of {', '.join(SWITCHES)}, with commas between, "
            "or unset it."
        )
    return words


def _probe(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type, name=device.type.upper())
    gpu: Any = torch.cuda.get_device_properties(device)
    triton, disabled = installed_triton(), disabled_switches()
    common = Target("", name=gpu.name, sms=gpu.multi_processor_count, triton=triton, disabled=disabled)
    if torch.version.cuda is None:
        return common._replace(vendor="amd", arch=gpu.gcnArchName.split(":")[0])
    return common._replace(
        vendor="nvidia",
        arch=f"sm_{gpu.major}{gpu.minor if gpu.major < 10 else 0}",
        shared_memory=gpu.shared_memory_per_block_optin,
        cuda=_release(torch.version.cuda),
    )


def _wants_gluon(target: Target) -> bool:
    return target.arch == "sm_90" and "hopper" not in target.disabled


def release_notice(target: Target) -> str | None:
    """Which fast paths are off because we have never run this Triton release, and what that costs."""
    if triton_unsupported_reason(target, fp8=False) or target.triton in TRITON_RELEASES:
        return None
    release, newest = ("{}.{}".format(*version) for version in (target.triton, TRITON_RELEASES[-1]))
    lines = [f"quantlib has not been run on Triton {release}, so these fast paths are off:"]
    if _wants_gluon(target):  # The figures are those of docs/performance.md.
        lines += [
            "- the Hopper GEMM, which on an H100 runs at 1.05x to 1.07x cuBLASLt's speed, and at 1.05x to 1.21x with "
            "an epilogue;",
            "- the Hopper grouped GEMM: experts' GEMMs run at 1.1x to 1.4x bf16's speed instead of 1.7x to 1.8x;",
            "- the Hopper triangle update: training runs at about half the speed;",
            "- the Hopper kernels of the quantizers, the gated activation and the loss head (cost not measured);",
        ]
    lines += [
        "- direct kernel launches: each launch takes more host time (cost not measured).",
        f"Upgrade quantlib, or install a torch that comes with Triton {newest}.",
    ]
    return "\n".join(lines)


@functools.cache
def _warn_once(notice: str) -> None:
    warnings.warn(f"{notice} QUANTLIB_DISABLE=hopper silences this warning.", stacklevel=1)


_assumed: list[Target] = []


@functools.cache
def target_of(device: torch.device) -> Target:
    if _assumed:
        return _assumed[-1]
    target = _probe(device)
    if _wants_gluon(target) and (notice := release_notice(target)):
        _warn_once(notice)
    return target


@contextlib.contextmanager
def override_target(target: Target) -> Iterator[None]:
    """Make every device `target` inside the block, on every thread."""
    _assumed.append(target)
    target_of.cache_clear()
    try:
        yield
    finally:
        _assumed.pop()
        target_of.cache_clear()


def switch_unsupported_reason(switch: str, target: Target) -> str | None:
    return f"is turned off by QUANTLIB_DISABLE={switch}" if switch in target.disabled else None


def triton_unsupported_reason(target: Target, fp8: bool = True) -> str | None:
    """Why the Triton kernels, with or without FP8, do not run on `target`; or None if they do."""
    if not fp8 and target.arch not in TRITON_ARCHS + HIGH_PRECISION_ARCHS:
        return f"needs an NVIDIA GPU from Ampere to Blackwell or an AMD MI300, not {target.name}"
    if fp8 and target.vendor != "nvidia":
        return f"needs an NVIDIA GPU, not {target.name}"
    if fp8 and target.arch not in TRITON_ARCHS:
        return f"needs a GPU with FP8 (Ada, Hopper or Blackwell), not {target.name} ({target.arch})"
    if not target.triton:
        return "needs the triton package, which is not installed (`pip install triton`, on Linux)"
    return None


def gluon_unsupported_reason(target: Target) -> str | None:
    """The same for a Gluon kernel for Hopper."""
    if target.arch != "sm_90":
        return f"runs on Hopper GPUs only, not on {target.name}"
    if reason := switch_unsupported_reason("hopper", target) or triton_unsupported_reason(target):
        return reason
    if target.triton not in TRITON_RELEASES:
        return "has not been verified on Triton {}.{}".format(*target.triton)
    return None
