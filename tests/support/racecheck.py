"""Runs the triangle update's ragged cases under racecheck, as `python -m tests.support.racecheck`.

It is also the pytest plugin that repeats a barrier which racecheck misses; docs/design.md has the reason.
"""

import os
import re
import subprocess
import sys
import tempfile

from tests.support.process import ROOT


def pytest_configure():
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin

    def with_barrier_twice(self, ptx, *rest):
        return assemble(self, re.sub(r"barrier\.sync\s+1;", r"\g<0> \g<0>", ptx), *rest)

    CUDABackend.make_cubin = with_barrier_twice


def main():
    command = ["compute-sanitizer", "--tool=racecheck", "--print-limit=0", sys.executable, "-m", "pytest", "-q"]
    command += [
        "-p",
        "tests.support.racecheck",
        "-m",
        "ragged and gpu",
        "tests/modules/test_triangle.py",
        *sys.argv[1:],
    ]
    with tempfile.TemporaryDirectory() as cache:  # These binaries must not reach Triton's own cache.
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    # cuBLAS's kernels get reports of their own, and crash the tool if they are filtered out.
    races = [line for line in done.stdout.splitlines() if "Race reported" in line and " at nvjet_" not in line]
    print(f"{done.stdout}{len(races)} races outside cuBLAS")
    return done.returncode or len(races) > 0 or "RACECHECK SUMMARY" not in done.stdout


if __name__ == "__main__":
    sys.exit(main())
