"""What a device can do, as plain data. The only place that probes a device."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# Gluon is experimental, a miscompiled barrier hangs, and the arguments of Triton's launcher are private. So a release
# is listed only once the tests have run on it.
TRITON_RELEASES = ((3, 6), (3, 8), (3, 9))
# What QUANTLIB_DISABLE can turn off: every Gluon kernel, a GEMM backend, Blackwell's block-scaled instruction for
# scales that are not MXFP8's own, and every table but the default one.
SWITCHES = ("hopper", "cublaslt", "mxfp8", "tuning")
# AMD's GPUs that the kernels compile for: the bytes of shared memory, and whether its FP8 formats are ours.
_AMD = {"gfx942": (2**16, False), "gfx950": (160 * 2**10, True)}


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
    # What `describe_gpu` works out from the architecture:
    oldest_triton: tuple[int, ...] = ()  # the first release that compiles for it, or () if the kernels do not suit it
    fp8: bool = False  # Its tensor cores take E4M3 and E5M2.
    wgmma: bool = False  # It has Hopper's instructions, and so cuBLASLt's 1x128 scales.
    block_scaled_mma: bool = False  # Its tensor cores apply MXFP8's scales, in the layout that cuBLASLt reads.
    half_rate_fp8: bool = False  # Without such scales, they sum FP8 in float32 at half the rate.
    async_mma: bool = False  # They read from shared memory, so the stage in use holds a buffer too.
    casts_via_fp16: bool = False  # Triton's cast to FP8 rounds to fp16 on its way.
    verified: bool = False  # The tests have run on it. On any other, each backend is checked on its first use.

    @property
    def prefers_mx(self) -> bool:
        """Whether other blockwise scales go through the block-scaled instruction too."""
        return self.block_scaled_mma and "mxfp8" not in self.disabled


def describe_gpu(arch: str, name: str, **fields: Any) -> Target:
    """The target for an architecture, such as "sm_90" or "gfx950". Blackwell's revisions share their family's name."""
    if not arch.startswith("sm_"):
        shared_memory, fp8 = _AMD.get(arch, (0, False))
        oldest = TRITON_RELEASES[0] if arch in _AMD else ()
        return Target("amd", arch, name, shared_memory=shared_memory, oldest_triton=oldest, fp8=fp8)._replace(**fields)
    major, minor = divmod(int(arch.removeprefix("sm_")), 10)
    return Target(
        "nvidia",
        f"sm_{major}{minor if major < 10 else 0}",
        name,
        oldest_triton=() if major < 8 else (3, 8) if major == 11 else TRITON_RELEASES[0],
        fp8=(major, minor) >= (8, 9),
        wgmma=major == 9,
        block_scaled_mma=10 <= major <= 12,
        half_rate_fp8=major == 12,
        async_mma=9 <= major <= 11,
        casts_via_fp16=(major, minor) == (8, 9),
        verified=major == 9,
    )._replace(**fields)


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
    common = {"sms": gpu.multi_processor_count, "triton": installed_triton(), "disabled": disabled_switches()}
    if torch.version.cuda is None:
        return describe_gpu(gpu.gcnArchName.split(":")[0], gpu.name, **common)
    common |= {"shared_memory": gpu.shared_memory_per_block_optin, "cuda": _release(torch.version.cuda)}
    return describe_gpu(f"sm_{gpu.major}{gpu.minor}", gpu.name, **common)


def _wants_gluon(target: Target) -> bool:
    return target.wgmma and "hopper" not in target.disabled


def release_notice(target: Target) -> str | None:
    """Which fast paths are off because we have never run this Triton release, and what that costs."""
    if triton_unsupported_reason(target, fp8=False) or target.triton in TRITON_RELEASES:
        return None
    release, newest = ("{}.{}".format(*version) for version in (target.triton, TRITON_RELEASES[-1]))
    lines = [f"quantlib has not been run on Triton {release}, so these fast paths are off:"]
    if _wants_gluon(target):
        lines += [
            "- the Hopper GEMM: a large product is a few percent slower, and more so with an epilogue;",
            "- the Hopper grouped GEMM: experts' GEMMs lose most of their gain over bf16;",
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
    if fp8 and not target.fp8:
        arch = f" ({target.arch})" if target.arch else ""
        return f"needs a GPU with FP8 (Ada, Hopper, Blackwell or an AMD MI350), not {target.name}{arch}"
    if not target.oldest_triton:
        return f"needs an NVIDIA GPU from Ampere on, or an AMD MI300 or MI350, not {target.name}"
    if not target.triton:
        return "needs the triton package, which is not installed (`pip install triton`, on Linux)"
    if TRITON_RELEASES[0] < target.oldest_triton > target.triton:
        return "needs Triton {}.{} or later on {}, so upgrade torch".format(*target.oldest_triton, target.name)
    return None


def gluon_unsupported_reason(target: Target) -> str | None:
    """The same for a Gluon kernel for Hopper."""
    if not target.wgmma:
        return f"runs on Hopper GPUs only, not on {target.name}"
    if reason := switch_unsupported_reason("hopper", target) or triton_unsupported_reason(target):
        return reason
    if target.triton not in TRITON_RELEASES:
        return "has not been verified on Triton {}.{}".format(*target.triton)
    return None
