"""Compiles the kernels for a GPU that is not there, as the library's own launchers would specialize them.

Run as `python -m tests.support.offline ARCH`, in a process without Triton's interpreter; prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import quantlib as ql
from quantlib.launch import Launch
from quantlib.ops.triangle import portable
from quantlib.ops.triangle.contraction import FP8
from quantlib.ops.triangle.layout import Plan
from quantlib.quantize.quantizer import quantize_orientations
from quantlib.target import TRITON_ARCHS
from tests.support.data import ROWS, TILES
from tests.support.losses import EVERYTHING, fused_head, loss_and_gradients, realized
from tests.support.targets import EVERY_GPU, pretend


def launches(arch):
    """The launches of training, by name."""
    x = torch.zeros(256, 512, dtype=torch.bfloat16)
    rows, tiles = (
        ql.QuantizedTensor.from_parts(x.to(torch.float8_e4m3fn), torch.ones(256 // height, 4), (height, 128))
        for height in (1, 128)
    )
    e5m2 = ql.QuantizedTensor.from_parts(x.to(torch.float8_e5m2), rows.scale, (1, 128))
    vector, matrix = torch.zeros(256), torch.zeros(256, 256, dtype=torch.bfloat16)

    def gemm(a, b, epilogue=None, backend="triton"):
        return lambda: ql.gemm(a, b, epilogue=epilogue, backend=backend)

    hopper = {
        "gemm on hopper, Bias": gemm(rows, tiles, ql.Bias(vector), "hopper"),
        "gemm on hopper, Accumulate": gemm(e5m2, rows, ql.Accumulate(matrix), "hopper"),
    }
    return (hopper if arch == "sm_90" else {}) | {
        "quantize rows": lambda: ROWS.quantize(x),
        "quantize rows, both ways": lambda: ROWS.quantize_with_transpose(x),
        "quantize tiles, both ways": lambda: TILES.quantize_with_transpose(x),
        "quantize rows and tiles": lambda: quantize_orientations(x, ROWS, TILES),
        "quantize float32 rows, both ways": lambda: ROWS.quantize_with_transpose(x.float()),
        "quantize float32 tiles, both ways": lambda: TILES.quantize_with_transpose(x.float()),
        "quantize float16 rows, both ways": lambda: ROWS.quantize_with_transpose(x.half()),
        "quantize float32 rows and tiles": lambda: quantize_orientations(x.float(), ROWS, TILES),
        "quantize E5M2, both ways": lambda: ql.SubchannelQuantizer(dtype=e5m2.dtype).quantize_with_transpose(x),
        "quantize fp32 scales, both ways": lambda: ql.SubchannelQuantizer(pow2=False).quantize_with_transpose(x),
        "quantize width 712": lambda: ROWS.quantize_with_transpose(x.new_zeros(256, 712)),
        "quantize an odd width": lambda: ROWS.quantize_with_transpose(x.new_zeros(256, 257)),
        "quantize a gradient of stride 0": lambda: ROWS.quantize_with_transpose(x[0, 0].expand(256, 512)),
        "gemm Bias": gemm(rows, tiles, ql.Bias(vector)),
        "gemm Gelu": gemm(rows, tiles, ql.Gelu(vector, matrix)),
        "gemm DGelu": gemm(e5m2, tiles, ql.DGelu(matrix, vector)),
        "gemm BiasGrad": gemm(rows, rows, ql.BiasGrad(vector)),
        "gemm Accumulate": gemm(tiles, rows, ql.Accumulate(matrix.float())),
    }


def loss_launches(fp8):
    hidden, weight, labels = torch.zeros(256, 256), torch.zeros(512, 256), torch.zeros(256, dtype=torch.long)

    def loss(dtype, **options):
        return lambda: loss_and_gradients(
            ql.cross_entropy, [hidden.new_zeros(256, 32768)], labels, dtype=dtype, **options
        )

    def head(dtype, in_fp8=False):
        step = ql.fp8_recipe(enabled=in_fp8)(loss_and_gradients)
        workspace = 2**20 if dtype == torch.bfloat16 and not in_fp8 else 2**30  # A second chunk accumulates.
        return lambda: step(fused_head, (hidden, weight, None), labels, dtype=dtype, workspace_bytes=workspace)

    cases = {
        "loss, every option": loss(torch.bfloat16, inplace=True, **realized(EVERYTHING, 32768, "cpu")),
        "loss in float32": loss(torch.float32, inplace=True),
        "head": head(torch.bfloat16),
        "head in float32": head(torch.float32),
    }
    return cases | ({"head in FP8": head(torch.bfloat16, in_fp8=True)} if fp8 else {})


def triangle_launches(arch):
    def step(dtype, backend, autocast=False, training=True):
        layer = ql.TriangleMultiplicativeUpdate(128, bias=True, dtype=dtype, backend=backend)
        x, mask = torch.zeros(1, 16, 16, 128, dtype=dtype), torch.ones(1, 16, 16, dtype=dtype)

        def run():
            with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(training):
                y = layer(x, mask)
            if training:
                with mock.patch.object(portable, "multiply"):  # Only a GPU has its products with a float32 result.
                    y.sum().backward()

        return run

    def contract():
        plan = Plan(1, 128, 2, 2, torch.bfloat16, True, 1e-5, torch.bfloat16, True)
        contraction = FP8(plan, EVERY_GPU[arch])
        contraction.take_ab(torch.zeros(2, 2, *plan.grid, dtype=plan.dtype), True)
        contraction.product("o")

    cases = {"triangle": step(torch.bfloat16, "triton")}
    if arch in TRITON_ARCHS:
        cases["triangle in FP8"] = contract
    if arch == "sm_89":  # It has the least shared memory.
        cases["triangle in float32"] = step(torch.float32, "triton")
    if arch == "sm_90":
        cases["triangle on hopper"] = step(torch.float32, "hopper", autocast=True)
        cases["triangle on hopper, inference"] = step(torch.float32, "hopper", autocast=True, training=False)
    return cases


def _cuobjdump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def _main_loop(sass):
    """The instructions of the innermost loops that multiply matrices; or all, for a kernel that multiplies none."""
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", sass)]
    multiplies = [address for address, text in code if re.search(r"\b(QG|Q|H|UTCQ)MMA", text)]
    if not multiplies:
        return [text for _, text in code]
    jumps = [(int(jump[1], 16), end) for end, text in code if (jump := re.search(r"BRA\b.*0x([0-9a-f]+)", text))]
    loops = {
        min(((a, b) for a, b in jumps if a <= m <= b), key=lambda j: j[1] - j[0], default=(0, 0)) for m in multiplies
    }
    return [text for address, text in code if any(start <= address <= end for start, end in loops)]


def resources(binary):
    if "cubin" not in binary.asm:
        return {"shared": binary.metadata.shared, "spills_in_main_loop": binary.asm["amdgcn"].count("scratch_store")}
    usage = _cuobjdump(binary.asm["cubin"], "-res-usage")
    # Disassembly is slow, and a kernel with no stack has no spills.
    sass = _cuobjdump(binary.asm["cubin"], "-sass") if int(re.search(r"STACK:(\d+)", usage)[1]) else ""
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "shared": binary.metadata.shared,
        "spills_in_main_loop": sum(bool(re.search(r"\b(LDL|STL)\b", text)) for text in _main_loop(sass)),
    }


def compile_for(arch, launch):
    """The binaries of the kernels that `launch()` starts."""
    target = GPUTarget("hip", arch, 64) if arch == "gfx942" else GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: arch, get_current_stream=id)
    )
    binaries = []

    def compile_only(self, *tensors, descriptors=()):
        arguments = *descriptors, *tensors, *self.scalars
        if self.kernel.__name__ == "objective_kernel":
            tensors[-1].fill_(1)  # The host reads whether the labels were valid.
        binaries.append(self.kernel.warmup(*arguments, grid=(self.programs,), **self.config.options))

    with pretend(EVERY_GPU[arch]), mock.patch.object(Launch, "__call__", compile_only):
        launch()
    return binaries


def report(arch):
    fp8 = arch in TRITON_ARCHS
    cases = (launches(arch) if fp8 else {}) | loss_launches(fp8) | triangle_launches(arch)
    return {
        f"{binary.name}: {name}, launch {index}": resources(binary)
        for name, case in cases.items()
        for index, binary in enumerate(dict.fromkeys(compile_for(arch, case)))
    }


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1])))
