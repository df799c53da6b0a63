"""The "cublaslt" backend: cuBLASLt itself for 1x128 and 128x128 scales, and `F.scaled_mm` for all others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import E4M3, E5M2, TENSOR, dtype_name
from quantlib.launch import allocate, ensure_aligned, launch_external
from quantlib.matmul.backends.cublaslt_api import blockwise_launcher
from quantlib.matmul.epilogues import EpilogueArgs
from quantlib.matmul.problem import DynamicBounds, Problem, common_unsupported_reason
from quantlib.mx import E8M0
from quantlib.target import Target, switch_unsupported_reason
from quantlib.tensor import QuantizedTensor, kernel_scales


def _scales_unsupported_reason(problem: Problem, target: Target) -> str | None:
    if not problem.coarse:
        kind, gpus = ("MXFP8", "Blackwell") if problem.mx else ("blockwise scales", "Hopper")
        if not (target.block_scaled_mma if problem.mx else target.wgmma):
            return f"has {kind} on {gpus} GPUs only, not on {target.name}"
        return None if problem.dtypes == (E4M3, E4M3) else f"cannot take E5M2 with {kind}"
    if target.vendor != "nvidia" or not target.fp8:
        return f"needs an NVIDIA GPU with FP8, not {target.name}"
    if problem.dtypes == (E5M2, E5M2):
        return "cannot multiply E5M2 by E5M2"
    if problem.blocks != (TENSOR, TENSOR) and not target.wgmma:  # There PyTorch has a kernel of CUTLASS's.
        if problem.dtypes[1] != E4M3:
            return f"cannot take an E5M2 b with row scales on {target.name}"
        # In torch 2.11 it refuses float32, and writes bfloat16's bits into a float16 result.
        if problem.out_dtype != torch.bfloat16:
            return f"cannot write {dtype_name(problem.out_dtype)} output with row scales on {target.name}"
    return None


def unsupported_reason(problem: Problem, target: Target) -> str | None:
    if reason := common_unsupported_reason(problem) or switch_unsupported_reason("cublaslt", target):
        return reason
    if problem.grouping is not None:
        return "cannot take groups"
    if reason := _scales_unsupported_reason(problem, target):
        return reason
    if target.cuda < (12, 9):
        return "needs a PyTorch built with CUDA 12.9 or later"
    if problem.batch > 1:
        return "cannot take a batch"
    if problem.epilogue not in (None, "Bias"):
        return f"cannot fuse {problem.epilogue}"
    if problem.bias_dtype is not None:
        if problem.out_dtype == torch.float32:
            return "cannot fuse Bias with float32 output"
        if problem.bias_dtype != problem.out_dtype:
            return f"cannot add a {dtype_name(problem.bias_dtype)} bias to {dtype_name(problem.out_dtype)} output"
    if 0 in (problem.m, problem.n, problem.k):
        return "cannot take an empty operand"
    return None


def _padded_bias(bias: Tensor, length: int) -> Tensor:
    bias = bias.detach()
    # cuBLASLt is not told the bias's alignment and assumes that of a fresh allocation.
    if bias.shape[0] == length and bias.is_contiguous() and bias.data_ptr() % 256 == 0:
        return bias
    padded = bias.new_zeros(length)
    padded[: bias.shape[0]] = bias
    return padded


def _coarse_gemm(problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None) -> Tensor:
    if problem.blocks == (TENSOR, TENSOR):
        first, second, kind = a._scale, b._scale, F.ScalingType.TensorWise
    else:
        first, second, kind = kernel_scales(a).view(-1, 1), kernel_scales(b), F.ScalingType.RowWise
    left, right, first, second = map(ensure_aligned, (a._data, b._data, first, second))
    return F.scaled_mm(left, right.t(), first, kind, second, kind, bias=bias, output_dtype=problem.out_dtype)


def _mx_gemm(problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None) -> Tensor:
    left, right, first, second = map(ensure_aligned, (a._data, b._data, a._scale.view(E8M0), b._scale.view(E8M0)))
    kind, order = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(left, right.t(), first, kind, second, kind, order, order, bias, problem.out_dtype)


def _blockwise_gemm(problem: Problem, a: QuantizedTensor, b: QuantizedTensor, bias: Tensor | None) -> Tensor:
    (m, k), n, device = a._data.shape, b._data.shape[0], a.device
    bind, size = blockwise_launcher(m, n, k, problem.blocks, problem.out_dtype, bias is not None, device.index)
    (out,) = allocate([((m, n), problem.out_dtype)], device)
    workspace = allocate([((1, size), torch.uint8)], device)[0] if size else None
    launch_external(bind, [*map(ensure_aligned, (a._data, a._scale, b._data, b._scale)), bias, out, workspace])
    return out


def run(
    problem: Problem,
    a: QuantizedTensor,
    b: QuantizedTensor,
    epilogue: EpilogueArgs,
    bounds: DynamicBounds,
    target: Target,
) -> Tensor:
    padded_m, padded_n = a._data.shape[0], b._data.shape[0]
    bias = None if epilogue.bias is None else _padded_bias(epilogue.bias, padded_n)
    out = (_coarse_gemm if problem.coarse else _mx_gemm if problem.mx else _blockwise_gemm)(problem, a, b, bias)
    if padded_n != problem.n:
        return out[: problem.m, : problem.n].clone(memory_format=torch.contiguous_format)
    # Shrinking copies nothing and, unlike slicing, gives no view, which autograd would forbid changing in place.
    return out if padded_m == problem.m else out.resize_(problem.m, problem.n)
