"""Runs the Gluon kernels' ragged cases under racecheck, as `python -m tests.support.racecheck`.

It is also the pytest plugin that works around two faults of that tool; docs/CONTRIBUTING.md describes them.
"""

import os
import re
import subprocess
import sys
import tempfile

import torch

from tests.support.process import ROOT

SUITES = [
    f"tests/{name}"
    for name in (
        "matmul",
        "ops",
        "quantize",
        "modules/test_triangle.py",
        "modules/integrations/test_protein_in_place.py",
        "modules/test_linear_cross_entropy.py",
    )
]


def repeat_the_start_barrier():
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda self, ptx, *rest: assemble(
        self, re.sub(r"barrier\.sync\s+1;", r"\g<0> \g<0>", ptx), *rest
    )


def avoid_cublas():
    def product(left, right):
        return torch.matmul(left.cpu().double(), right.cpu().double()).to(left.device)

    torch.mm = torch.bmm = lambda left, right, *_, out: out.copy_(product(left, right))
    torch.Tensor.__matmul__ = lambda left, right: product(left, right).to(left.dtype)
    torch.Tensor.addmm_ = lambda total, left, right: total.add_(product(left, right))


def pytest_sessionstart():
    repeat_the_start_barrier()
    avoid_cublas()


if __name__ == "__main__":
    sources = "".join(path.read_text() for path in (ROOT / "quantlib").glob("**/*.py"))
    ours = [f"--kernel-name=kne={name}" for name in set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))]
    command = ["compute-sanitizer", "--tool=racecheck", "--error-exitcode=1", *ours, sys.executable, "-m", "pytest"]
    command += ["-q", "-p", "tests.support.racecheck", "-m", "ragged and gpu", "-k", "hopper or triangle or cuda"]
    command += sys.argv[1:] or SUITES
    with tempfile.TemporaryDirectory() as cache:  # These binaries must not reach Triton's own cache.
        sys.exit(subprocess.call(command, cwd=ROOT, env=os.environ | {"TRITON_CACHE_DIR": cache}))
