"""The support matrix: which backend takes each kind of GEMM on each device."""

import itertools
from collections import defaultdict

import torch

from quantlib.cli.doctor import DEVICES
from quantlib.formats import COARSE, FP8_DTYPES, MX, TENSOR, block_name, dtype_name
from quantlib.matmul.backends.triton.launch import LAUNCH_BOUND_K
from quantlib.matmul.backends.triton.small_m import MAX_SMALL_M
from quantlib.matmul.dispatch import explain
from quantlib.matmul.problem import Problem
from quantlib.target import TRITON_RELEASES, Target
from tests.support.cells import cells


def _column(problem: Problem) -> str:
    if problem.epilogue == "Bias" and problem.bias_dtype != problem.out_dtype:
        return "Bias of another dtype"
    return problem.epilogue or "None"


def _scales(problem: Problem) -> str:
    coarse = [block in COARSE for block in problem.blocks]
    if problem.blocks.count(MX) == 1:
        return "1x32 on one"
    if problem.blocks == (TENSOR, TENSOR):
        return "tensor by tensor"
    if not any(coarse):
        return " by ".join(map(block_name, problem.blocks))
    return "row with row or tensor" if all(coarse) else "row or tensor on one"


def _operands(dtypes: tuple[torch.dtype, ...]) -> str:
    return " by ".join(map(dtype_name, dtypes))


def _table(target: Target) -> str:
    """The automatic choice, with rows that choose alike merged."""
    choices: dict[tuple[str, str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for problem in cells(4096, 4096, 4096):
        row = (
            _scales(problem),
            _operands(problem.dtypes),
            dtype_name(problem.out_dtype),
        )
        choices[row][_column(problem)].add(explain(problem, target, None).backend or "refused")

    rows = [(*([part] for part in row), *(sorted(c) for c in columns.values())) for row, columns in choices.items()]
    for axis in (2, 1, 0):
        merged: dict[str, tuple[list[str], ...]] = {}
        for cell in rows:
            first = merged.setdefault(repr(cell[:axis] + cell[axis + 1 :]), cell)
            first[axis].extend(cell[axis] if first is not cell else [])
        rows = list(merged.values())
    header = ["Scales", "Operands", "Output", *next(iter(choices.values()))]
    lines = [header, ["---"] * len(header), *([", ".join(parts) for parts in row] for row in rows)]
    every_pair = ", ".join(map(_operands, itertools.product(FP8_DTYPES, repeat=2)))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace(every_pair, "any")


def page() -> str:
    tables: dict[str, list[str]] = defaultdict(list)
    for target in DEVICES:
        tables[_table(target)].append(target.name)
    devices = "\n".join(f"| {target.name} | {target.arch} | {status} |" for target, status in DEVICES.items())
    sections = "\n\n".join(f"### {', '.join(names)}\n\n{table}" for table, names in tables.items())
    releases = ", ".join(f"{major}.{minor}" for major, minor in TRITON_RELEASES)
    return _PAGE.format(devices=devices, sections=sections, small_k=LAUNCH_BOUND_K, releases=releases, few=MAX_SMALL_M)


_PAGE = """\
# Support matrix

<!-- Generated from the dispatcher by `python -m docs.generate`. -->

## Devices

| Device | Architecture | Status |
| --- | --- | --- |
{devices}

"Compiled only" means that the Triton kernels compile for that GPU and fit its shared memory. They have not run on
that GPU, and we have no speed for it. On Hopper they have run with Ada's and the RTX 5090's launch configs.
`F.scaled_mm` has not run for them either: the tests check its arguments by PyTorch's rules, and decode them by cuBLAS's
published layout. So there each GEMM backend [must pass a check](limits.md#gpus-and-triton-releases) before its
first use. One command checks every kernel on your GPU, and times FP8 beside bf16:

```sh
python -m quantlib doctor
```

### Blackwell

Its tensor cores apply MXFP8's scales themselves. Powers of two for 1x128 and 128x128 blocks are such scales,
repeated, so `BlockScaling` gets the same path as `MXScaling`, with the values that it has on any other GPU.

| On sm_100, sm_110 and sm_120 | Scales |
| --- | --- |
| Layers that train, fused blocks and experts | Their quantizers write them as MXFP8's |
| The FP8 head, the triangle update, and weights that FSDP2 gathers in FP8 | Copied into MXFP8's |
| Frozen MXFP8 weights | Reordered for each call |
| Other frozen weights, and layers fused beside them | Stay float32 |
| `pow2=False`, and `gemm` itself on 1x128 scales | Stay float32 |
| `AllGatherGemm` and `GemmReduceScatter` under `BlockScaling` | Stay float32 |

Float32 scales keep their exact values. They go to `triton`, which applies them after every 128 terms. On sm_120 it
multiplies with the block-scaled instruction and scales of 1, since the plain instruction has half the rate.

## The backend that `gemm` chooses

Columns after the third are epilogues. Any M, N and K work; the tables are for large ones, on the newest Triton.

- `backend="triton"` takes every cell that is not refused.
- `backend="reference"` takes every cell that the CPU takes, on any of these devices.
- `hopper` takes those cells too, but for MXFP8, and only on Triton {releases}, where it has been run; on another
  release it [warns once](limits.md#gpus-and-triton-releases). It gives way to
  `cublaslt` unless N is a multiple of 8, its large tiles keep the SMs busy and the first operand has 1x128 scales;
  and to `triton` if its tiles would fill under half of the SMs.
- Up to {few} rows go to `triton`, which has a kernel for them. It gives way to `cublaslt` where N is so large that
  its programs would not all run at once: on an H100, above 33,792 for 16 rows, 16,896 for 64 and 8,448 for 128.
- Row and tensor scales go to `cublaslt`, which is PyTorch's scaled matmul, wherever it takes them. The other backends
  read them as 1x128 scales, and run at the speed of those. On Ada and Blackwell it takes row scales only with an E4M3
  second operand and a bfloat16 output.
- MXFP8 goes to `cublaslt` on Blackwell, and else to `triton`'s kernel on `tl.dot_scaled`. On Ada that needs Triton 3.8.
  `hopper` and the kernel for few rows do not take it.
- `cublaslt` takes E4M3 operands, of which one may be E5M2 with row or tensor scales, and either no epilogue or a Bias
  of the output's 16-bit dtype. It needs a PyTorch built with CUDA 12.9 or later. Neither it nor `hopper`
  takes a size of 0.
- [`QUANTLIB_DISABLE`](cli.md#environment-variables) turns either of those two off.
- Small products go to `triton`, which costs the host less to launch: those with K up to {small_k} and no more output
  tiles than the GPU has SMs (up to about 1024 x 1024 on an H100).
- FP8 output is refused everywhere.
- [`grouped_gemm`](api.md#grouped_gemm) takes the blockwise cells without an epilogue. It goes to `hopper` where
  that runs and its tiles could fill half of the SMs, and otherwise to `triton`. With grouped rows, `hopper` needs N to
  be a multiple of 4.
- The [triangle update](api.md#triangle_multiplicative_update) has backends of its own. In FP8 it sends a batch of
  products here, which `hopper` and `triton` take and `cublaslt` does not. By default it takes FP8 only on Hopper, and
  only [at large N](formats.md#break-even-sizes).

{sections}
"""
