"""Everything that `doctor` checks and `tune` tunes. A new kernel needs an entry here."""

from quantlib.cli.workloads import cross_entropy, gated, gemm, grouped, head, parallel, quantize, triangle
from quantlib.cli.workloads.workload import Workload

WORKLOADS: list[Workload] = [
    workload
    for module in (quantize, gemm, grouped, gated, cross_entropy, head, parallel, triangle)
    for workload in module.WORKLOADS
]
