"""Runs the triangle update's ragged cases under racecheck, as `python -m tests.support.racecheck`.

It is also the pytest plugin that renumbers the barrier which racecheck misreads; docs/design.md has the reason.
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

    def renumbered(self, ptx, *rest):
        return assemble(self, re.sub(r"\b(bar\.sync\s+)0(?=,)", r"\g<1>15", ptx), *rest)

    CUDABackend.make_cubin = renumbered


if __name__ == "__main__":
    sources = "".join(path.read_text() for path in (ROOT / "quantlib").glob("**/*.py"))
    ours = [f"--kernel-name=kne={name}" for name in set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))]
    tests = ["-q", "-p", "tests.support.racecheck", "-m", "ragged and gpu", "tests/modules/test_triangle.py"]
    command = ["compute-sanitizer", "--tool=racecheck", "--error-exitcode=1", *ours, sys.executable, "-m", "pytest"]
    with tempfile.TemporaryDirectory() as cache:  # These binaries must not reach Triton's own cache.
        sys.exit(
            subprocess.call([*command, *tests, *sys.argv[1:]], cwd=ROOT, env=os.environ | {"TRITON_CACHE_DIR": cache})
        )
