"""Everything that `doctor` checks and `tune` tunes. A new kernel needs an entry here."""

from quantlib.cli.harness.workloads import (
    block,
    cross_entropy,
    gemm,
    glu,
    grouped,
    linear_cross_entropy,
    mxfp8,
    parallel,
    quantize,
    token_log_probs,
    triangle,
)
from quantlib.cli.harness.workloads.base import Workload

_LOSSES = cross_entropy, linear_cross_entropy, token_log_probs
WORKLOADS: list[Workload] = [
    workload
    for module in (quantize, gemm, grouped, glu, block, mxfp8, *_LOSSES, parallel, triangle)
    for workload in module.WORKLOADS
]
