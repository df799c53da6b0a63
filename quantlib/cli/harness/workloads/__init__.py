"""Everything that `doctor` checks and `tune` tunes. A new kernel needs an entry here."""

from quantlib.cli.harness.workloads import (
    block,
    cross_entropy,
    gemm,
    glu,
    grouped,
    linear_cross_entropy,
    parallel,
    quantize,
    triangle,
)
from quantlib.cli.harness.workloads.base import Workload

WORKLOADS: list[Workload] = [
    workload
    for module in (quantize, gemm, grouped, glu, block, cross_entropy, linear_cross_entropy, parallel, triangle)
    for workload in module.WORKLOADS
]
