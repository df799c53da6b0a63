"""Compiles the kernels for a GPU that is not there, as the library's own launchers would specialize them.

`make compile` runs it, as `python -m tests.support.offline [ARCH ...] [-k CASE]`, without Triton's interpreter. It
prints what each kernel uses, and fails if one does not compile, does not fit shared memory or spills in its main loop;
or if an MXFP8 GEMM lacks Blackwell's instruction for it.
"""

import argparse
import functools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from quantlib.launch import intercept_launches
from quantlib.target import installed_triton
from quantlib.tuning.config import shipped_table
from tests.support.offline_cases import FP8_ARCHS, cases_for
from tests.support.targets import EVERY_GPU, pretend

ARCHS = [arch for arch, target in EVERY_GPU.items() if target.oldest_triton <= installed_triton()]

# The most instructions that may spill in a main loop, by release, GPU, case and kernel. Any other kernel may have none.
# Triton 3.9 assembles for Hopper with ptxas 13.4, and the configs were tuned with ptxas 12.
KNOWN_SPILLS = {
    ((3, 6), "sm_89", "MXFP8 quantizers", "quantize_kernel"): 14,
    ((3, 6), "sm_89", "MXFP8 quantizers", "gather_kernel"): 14,
    ((3, 6), "sm_90", "grouped rows on hopper, quantizing", "quantizing_kernel"): 3,
    ((3, 6), "sm_90", "gated, weighted", "hopper_backward_kernel"): 8,
    ((3, 6), "sm_90", "block, norm and weights", "hopper_norm_quantize_kernel"): 4,
    ((3, 6), "sm_90", "log-probs in FP8", "score_gradient_kernel"): 2,
    ((3, 6), "sm_100", "log-probs in FP8, every option", "block_sums_kernel"): 8,
    ((3, 6), "sm_100", "log-probs in FP8, every option", "score_gradient_kernel"): 2,
    ((3, 8), "sm_89", "MXFP8 quantizers", "gather_kernel"): 18,
    ((3, 8), "sm_89", "MXFP8 gemm", "gemm_kernel"): 27,
    ((3, 8), "sm_89", "MXFP8 gemm, epilogues", "gemm_kernel"): 33,
    ((3, 8), "sm_89", "MXFP8 gemm, Residual", "gemm_kernel"): 36,
    ((3, 8), "sm_89", "MXFP8 gemm, grouped", "m_grouped_kernel"): 8,
    ((3, 8), "sm_89", "MXFP8 gemm, grouped", "k_grouped_kernel"): 27,
    ((3, 8), "sm_90", "gated GELU, tiles and biases", "hopper_backward_kernel"): 2,
    ((3, 8), "sm_90", "block, norm and weights", "hopper_norm_quantize_kernel"): 96,
    ((3, 8), "sm_90", "log-probs in FP8", "score_gradient_kernel"): 2,
    ((3, 8), "sm_100", "MXFP8's layout of other scales", "gather_kernel"): 2,
    ((3, 9), "sm_90", "gemm on hopper, Accumulate", "gemm_kernel"): 2,
    ((3, 9), "sm_90", "quantize rows and tiles", "hopper_quantize_kernel"): 2,
    ((3, 9), "sm_90", "quantize rows and shared scales", "hopper_quantize_kernel"): 2,
    ((3, 9), "sm_90", "grouped rows on hopper, quantizing", "quantizing_kernel"): 20,
    ((3, 9), "sm_90", "grouped rows and tiles", "hopper_gather_kernel"): 12,
    ((3, 9), "sm_90", "grouped rows and shared scales", "hopper_gather_kernel"): 8,
    ((3, 9), "sm_90", "grouped picks", "hopper_gather_kernel"): 2,
    ((3, 9), "sm_90", "grouped sums", "hopper_gather_kernel"): 8,
    ((3, 9), "sm_90", "grouped stack", "hopper_gather_kernel"): 16,
    ((3, 9), "sm_90", "gated GELU, tiles and biases", "hopper_backward_kernel"): 8,
    ((3, 9), "sm_90", "block, norm and weights", "hopper_norm_quantize_kernel"): 8,
    ((3, 9), "sm_90", "head in FP8", "hopper_gradient_kernel"): 8,
    ((3, 9), "sm_90", "log-probs in FP8", "score_gradient_kernel"): 6,
    ((3, 9), "sm_90", "triangle on hopper, FP8 inference", "project_fp8_kernel"): 2,
    ((3, 9), "sm_90", "triangle on hopper, width 256", "project_kernel"): 18,
    ((3, 9), "sm_90", "triangle on hopper, width 256", "gate_backward_kernel"): 12,
    ((3, 9), "sm_90", "triangle on hopper, width 384", "finish_kernel"): 10,
    ((3, 9), "sm_90", "triangle on hopper, width 384", "gate_backward_kernel"): 27,
    ((3, 9), "sm_90", "triangle on hopper, wide inference", "project_kernel"): 9,
    ((3, 9), "sm_90", "triangle on hopper, wide inference", "finish_kernel"): 10,
    ((3, 9), "sm_90", "head in FP8, no Gluon", "gradient_kernel"): 14,
    ((3, 9), "sm_110", "triangle", "normalize_kernel"): 6,
}


def _cuobjdump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def _main_loop(sass):
    """The instructions of the innermost loops that multiply matrices; or all, for a kernel that multiplies none.

    It leaves out an epilogue that such a loop jumps over on all but a tile's last step.
    """
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", sass)]
    multiplies = [address for address, text in code if re.search(r"\b(QG|HG|Q|H|UTCQ)MMA", text)]
    if not multiplies:
        return [text for _, text in code]
    jumps = [(int(jump[1], 16), end) for end, text in code if (jump := re.search(r"BRA\b.*0x([0-9a-f]+)", text))]
    loops = {
        min(((a, b) for a, b in jumps if a <= m <= b), key=lambda j: j[1] - j[0], default=(0, 0)) for m in multiplies
    }
    loops = [(a, b) for a, b in loops if not any(a < c < d < b for c, d in loops)]
    stores = [address for address, text in code if re.search(r"\b(STSM|STG)|F2FP|MUFU", text)]
    epilogues = [
        (start, end)
        for end, start in jumps
        if any(start < a < end for a in stores) and not any(start < a < end for a in multiplies)
    ]
    return [
        text
        for address, text in code
        if any(start <= address <= end for start, end in loops) and not any(a < address < b for a, b in epilogues)
    ]


def resources(binary):
    if "cubin" not in binary.asm:
        code = binary.asm["amdgcn"]
        return {
            "registers": int(re.search(r"\.vgpr_count:\s*(\d+)", code)[1]),
            "shared": binary.metadata.shared,
            "stack": int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", code)[1]),
            "spills_in_main_loop": code.count("scratch_store"),
        }
    usage = _cuobjdump(binary.asm["cubin"], "-res-usage")
    # Disassembly is slow, and a kernel with no stack has no spills.
    stack = int(re.search(r"STACK:(\d+)", usage)[1])
    sass = _cuobjdump(binary.asm["cubin"], "-sass") if stack else ""
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "shared": binary.metadata.shared,
        "stack": stack,
        "spills_in_main_loop": sum(bool(re.search(r"\b(LDL|STL)\b", text)) for text in _main_loop(sass)),
    }


def races(binary):
    """Whether it may start before the previous kernel has ended, and touches memory before it waits for that."""
    if not getattr(binary.metadata, "launch_pdl", False):
        return False
    waits, touches = r"griddepcontrol\.wait|grid_dependency_wait", r"tt\.(load|store|atomic)|async_(tma_)?copy"
    first = re.search(f"({waits})|{touches}", binary.asm["ttgir"])
    return first is None or first[1] is None


def is_block_scaled(binary):
    """Whether all its products take Blackwell's block-scaled instruction, which on sm_100 only the PTX names."""
    sass, ptx = _cuobjdump(binary.asm["cubin"], "-sass"), re.findall(r"tcgen05\.mma\S+", binary.asm["ptx"])
    products = set(re.findall(r"\b(?:UTC[A-Z]|[QH])MMA(?:\.SF)?", sass))
    return products == {"QMMA.SF"} or (products == {"UTCQMMA"} and all("block_scale" in name for name in ptx))


def _compile(arch, launch):
    """Each binary that `launch()` starts, with the name of its config."""
    target = GPUTarget("hip", arch, 64) if "gfx" in arch else GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: arch, get_current_stream=id)
    )
    binaries = []

    def compile_only(request):
        if request.launch.kernel.__name__ == "objective_kernel":
            request.tensors[-1].fill_(1)  # The host reads whether the labels were valid.
        binaries.append((request.compile(), request.launch.config.name))

    with pretend(EVERY_GPU[arch]), intercept_launches(compile_only):
        launch()
    return binaries


def measure(arch, case):
    """A row for each of the case's kernels, or one for its error."""
    try:
        binaries = dict(_compile(arch, cases_for(arch)[case]))
    except Exception as error:
        return [{"case": case, "error": f"{type(error).__name__}: {error}"}]
    scaled = case.startswith("MXFP8 gemm") and EVERY_GPU[arch].block_scaled_mma
    return [
        {"case": case, "kernel": binary.name, "config": config, "races": races(binary), **resources(binary)}
        | {"emulated": scaled and not is_block_scaled(binary)}
        for binary, config in binaries.items()
    ]


def faults(arch, rows):
    for row in rows:
        if "error" in row:
            yield f"{row['case']} does not compile: {row['error']}"
            continue
        if row["shared"] > EVERY_GPU[arch].shared_memory:
            yield f"{row['kernel']} ({row['case']}) takes {row['shared']:,} bytes of shared memory, which is too many"
        if row["emulated"]:
            yield f"{row['kernel']} ({row['case']}) lacks the block-scaled instruction"
        if row["races"]:
            yield f"{row['kernel']} ({row['case']}) touches memory before it waits for the previous kernel"
        if row["spills_in_main_loop"] > KNOWN_SPILLS.get((installed_triton(), arch, row["case"], row["kernel"]), 0):
            yield f"{row['kernel']} ({row['case']}) spills in its main loop"


def omissions(arch, rows):
    """What a whole run should have compiled, and did not."""
    kernels = {"row", "logits", "product", "gradient", "fold", "gated", "normalize_backward", "zero_tail"}
    kernels |= {"own_statistics", "shared_losses", "block_sums", "summary", "score_gradient"}
    kernels |= (
        {"quantize", "amax", "cast", "repack", "quantize_planes", "gemm", "small_m", "gated_backward"}
        | {"rms_norm", "rms_norm_quantize", "rms_norm_backward", "column_sums", "rotary", "rotary_backward"}
        | {"stacked", "pack", "unpack", "scales"}
        | {"hash", "refresh", "strip", "gated_strip", "stack_factors", "with_weights"}
        | {"count", "scan", "place", "row_weights", "choice_sums"}
        | {"plan", "gather", "combine", "combine_backward", "m_grouped", "k_grouped", "transpose", "dequantize_rows"}
        if arch in FP8_ARCHS
        else set()
    )
    kernels |= (
        {"project", "finish", "finish_backward", "project_backward", "wide", "narrow", "quantizing"}
        | {"project_fp8", "share_scales", "value", "gate_backward", "stack"}
        | {f"hopper_{name}" for name in ("backward", "quantize", "with_weights", "stacked", "norm_quantize", "gather")}
        | {"hopper_logits", "hopper_gradient"}
        if arch == "sm_90"
        else set()
    )
    missing = kernels - {row.get("kernel", "").split("_kernel")[0] for row in rows}
    missing |= set(shipped_table(arch)) - {row.get("config") for row in rows}
    return [f"no case compiled {name}" for name in sorted(missing)]


def table(arch, rows):
    """The stack holds all spills, in bytes. Those in the main loop are counted in instructions."""
    line = "{:<8}{:<44}{:<27}{:>10}{:>8}{:>7}{:>14}".format
    fields = "case", "kernel", "registers", "shared", "stack", "spills_in_main_loop"
    lines = [line(arch, *(row[field] for field in fields)) for row in rows if "error" not in row]
    return "\n".join([line("target", *fields[:-1], "in main loop"), *lines])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.offline")
    parser.add_argument("archs", nargs="*", metavar="ARCH", default=ARCHS)
    parser.add_argument("-k", default="", metavar="CASE", help="only the cases whose names contain this")
    arguments, found = parser.parse_args(), []
    chosen = {arch: [case for case in cases_for(arch) if arguments.k in case] for arch in arguments.archs}
    if not any(chosen.values()):
        parser.error(f"no case contains {arguments.k!r}")
    print(f"Triton {triton.__version__}")
    workers = min(multiprocessing.cpu_count(), 16)
    for arch, cases in chosen.items():
        # Triton 3.6 compiles for only one AMD GPU in a process.
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            rows = [row for own in pool.map(functools.partial(measure, arch), cases) for row in own]
        print(table(arch, rows), end="\n\n", flush=True)
        problems = *faults(arch, rows), *([] if arguments.k else omissions(arch, rows))
        found += [f"Triton {triton.__version__}, {arch}: {problem}" for problem in problems]
    return "\n".join(found) or 0


if __name__ == "__main__":
    sys.exit(main())
