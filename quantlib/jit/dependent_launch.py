"""Programmatic dependent launch: a kernel's blocks start while the kernel before it ends, and wait there."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.constexpr_function
def is_supported() -> bool:
    """Whether the current GPU is a Hopper, the only one on which this has been run."""
    target = None if triton.knobs.runtime.interpret else tl.target_info.current_target()
    return target is not None and target.backend == "cuda" and target.arch == 90


def dependent_launch(kernel: Any) -> Any:
    """Let the kernel start early. It must call `wait_for_previous_kernel` before it reads or writes global memory."""
    kernel.starts_early = is_supported
    return kernel


# Prefetching weights during the wait gains nothing.
@triton.jit
def wait_for_previous_kernel() -> None:
    """Wait until it has ended, and then let the next kernel start. Letting that start first is slower."""
    if is_supported():
        gdc_wait()
        gdc_launch_dependents()
