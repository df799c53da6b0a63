"""The launches that `offline` compiles for each GPU, by name."""

from unittest import mock

import torch

import quantlib as ql
from quantlib.cli.harness.workloads import WORKLOADS
from quantlib.formats import format_named
from quantlib.matmul.backends.hopper import launch as hopper
from quantlib.matmul.epilogues import NO_EPILOGUE, add_outer, add_residual, low_rank
from quantlib.matmul.grouped.high_precision import m_grouped_mm
from quantlib.matmul.grouped.op import GroupedOperand, k_grouped_gemm, m_grouped_gemm
from quantlib.matmul.grouped.quantizing import quantizing_gemm
from quantlib.matmul.op import dispatch_and_run, run_gemm
from quantlib.matmul.problem import DynamicBounds, StridedRanges, describe
from quantlib.matmul.stacked import gemm_stacked
from quantlib.modules.token_log_probs import token_statistics
from quantlib.ops.glu.grouped import gated_grouped_gemm
from quantlib.ops.glu.op import gated, gated_backward, gated_high_precision, weighted_gated_backward
from quantlib.ops.lora.op import stack_factors
from quantlib.ops.moe_combine.op import combine, combine_backward
from quantlib.ops.rms_norm.op import (
    WIDEST,
    rms_norm,
    rms_norm_backward,
    rms_norm_columnwise,
    rms_norm_operand,
    rms_normed,
)
from quantlib.ops.rotary.op import rotary, rotary_backward
from quantlib.ops.triangle.contraction import FP8
from quantlib.ops.triangle.layout import TrianglePlan
from quantlib.ops.triangle.triton import launch as triton_backend
from quantlib.quantize.blockwise_kernel import launch_with_weights
from quantlib.quantize.grouped.metadata import GroupMetadata as Groups
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.grouped.metadata import reference as reference_plan
from quantlib.quantize.grouped.op import RowPermutation, gather, gather_even_groups
from quantlib.quantize.grouped.routing import Routing, sum_to_choices, to_rows
from quantlib.quantize.packed import pack, unpack
from quantlib.quantize.quantizer import QuantizeSpec, in_mx_layout, quantize_orientations
from quantlib.quantize.reference import quantize
from quantlib.quantize.repack import repack
from quantlib.quantize.requantize import dequantize_rows, requantize_columnwise
from quantlib.quantize.source import Source
from quantlib.quantize.stacked import quantize_stacked
from quantlib.quantize.weight_cache import _Entry
from quantlib.target import installed_triton, target_of
from quantlib.tuning.config import shipped_table
from tests.support import folding
from tests.support.data import MXFP8, ROWS, SHARED, TILES, WHOLE, WHOLE_ROWS
from tests.support.losses import EVERYTHING, frozen, fused_head, loss_and_gradients, realized
from tests.support.targets import EVERY_GPU, GPUS, pretend
from tests.support.triangle import ALWAYS_FP8

# FP8 is refused on an MI300, whose own format is another. Its kernels must compile there all the same.
FP8_ARCHS = (*GPUS, "gfx942")


def refreshed(weight):
    _Entry(weight, (TILES._scheme, TILES._scheme), target_of(weight.device)).refresh(weight)


def with_weights(x):
    tiles = format_named(TILES._scheme)
    for transposed in (False, True):
        source, buffers = (
            Source.of(
                x.shape,
                x.stride(),
                (format_named(ROWS._scheme), format_named((ROWS if transposed else SHARED)._scheme)),
            ),
            [x.to(ROWS.dtype), x.float()],
        )
        launch_with_weights(
            x, source, buffers * 2, [[x, *buffers]], (None, tiles) if transposed else (tiles, None), target_of(x.device)
        )


_tall = mock.patch.object(hopper, "_is_wide", mock.Mock(return_value=False))
_narrow = mock.patch.object(hopper, "_NARROW_WAVE", 0)


def launches(arch):
    """The launches of training, by name."""
    x = torch.zeros(256, 512, dtype=torch.bfloat16)
    rows, tiles = (
        ql.QuantizedTensor.from_parts(x.to(torch.float8_e4m3fn), torch.ones(256 // height, 4), (height, 128))
        for height in (1, 128)
    )
    e5m2 = ql.QuantizedTensor.from_parts(x.to(torch.float8_e5m2), rows.scale, (1, 128))
    shared = quantize(x, format_named(SHARED._scheme))
    vector, matrix = torch.zeros(256), torch.zeros(256, 256, dtype=torch.bfloat16)

    bounds = DynamicBounds(k=torch.tensor(128, dtype=torch.int32))

    def gemm(a, b, epilogue=None, backend="triton"):
        return lambda: ql.gemm(a, b, epilogue=epilogue, backend=backend)

    def epilogues(backend):
        return {
            f"gemm on {backend}, Bias": gemm(rows, tiles, ql.Bias(vector), backend),
            f"gemm on {backend}, Gelu": gemm(rows, tiles, ql.Gelu(vector, matrix), backend),
            f"gemm on {backend}, DGelu": gemm(e5m2, tiles, ql.DGelu(matrix, vector), backend),
            f"gemm on {backend}, BiasGrad": gemm(rows, rows, ql.BiasGrad(vector), backend),
            f"gemm on {backend}, Outer": lambda: [
                dispatch_and_run(rows, shared, add_outer(vector, vector, total), x.dtype, backend, bounds)
                for total in (None, matrix)
            ],
            f"gemm on {backend}, LowRank": lambda: [
                run_gemm(rows, tiles, low_rank(x[:, :rank], x[:, :rank]), x.dtype, backend) for rank in (16, 128)
            ],
        }

    on_hopper = epilogues("hopper") | {
        "gemm on hopper": gemm(rows, tiles, None, "hopper"),
        "gemm on hopper, tall tiles": _tall(
            lambda: [gemm(rows, tiles, e, "hopper")() for e in (None, ql.Accumulate(matrix))]
        ),
        "gemm on hopper, narrow tiles": _narrow(
            lambda: [
                dispatch_and_run(a, tiles, e, x.dtype, "hopper")
                for a, e in ((e5m2, NO_EPILOGUE), (rows, add_residual(matrix)), (rows, add_residual(matrix, vector)))
            ]
        ),
        "gemm on hopper, 1x128 by 1x128": gemm(rows, rows, None, "hopper"),
        "gemm on hopper, shared scales": gemm(rows, shared, None, "hopper"),
        "gemm on hopper, shared scales, float32": lambda: ql.gemm(
            rows, shared, out_dtype=torch.float32, backend="hopper"
        ),
        "gemm on hopper, shared scales, Accumulate": gemm(rows, shared, ql.Accumulate(matrix), "hopper"),
        "gemm on hopper, 128x128 by 1x128": gemm(tiles, rows, None, "hopper"),
        "gemm on hopper, float32 Accumulate": gemm(rows, tiles, ql.Accumulate(matrix.float()), "hopper"),
        "gemm on hopper, Accumulate": gemm(e5m2, rows, ql.Accumulate(matrix), "hopper"),
    }
    return (on_hopper if arch == "sm_90" else {}) | {
        "quantize rows": lambda: ROWS.quantize(x),
        "quantize rows, both ways": lambda: ROWS.quantize_with_transpose(x),
        "quantize tiles, both ways": lambda: TILES.quantize_with_transpose(x),
        "quantize rows and tiles": lambda: quantize_orientations(x, ROWS, TILES),
        "quantize rows and shared scales": lambda: [quantize_orientations(t, ROWS, SHARED) for t in (x, x.float())],
        "quantize float32 rows, both ways": lambda: ROWS.quantize_with_transpose(x.float()),
        "quantize float32 tiles, both ways": lambda: TILES.quantize_with_transpose(x.float()),
        "quantize float16 rows, both ways": lambda: ROWS.quantize_with_transpose(x.half()),
        "quantize float32 rows and tiles": lambda: quantize_orientations(x.float(), ROWS, TILES),
        "quantize E5M2, both ways": lambda: ql.SubchannelQuantizer(dtype=e5m2.dtype).quantize_with_transpose(x),
        "quantize fp32 scales, both ways": lambda: ql.SubchannelQuantizer(pow2=False).quantize_with_transpose(x),
        "quantize fp32 scales": lambda: ql.SubchannelQuantizer(pow2=False).quantize(x),
        "quantize width 712": lambda: ROWS.quantize_with_transpose(x.new_zeros(256, 712)),
        "quantize an odd width": lambda: ROWS.quantize_with_transpose(x.new_zeros(256, 257)),
        "quantize a gradient of stride 0": lambda: ROWS.quantize_with_transpose(x[0, 0].expand(256, 512)),
        "quantize whole rows, both ways": lambda: WHOLE_ROWS.quantize_with_transpose(x),
        "quantize a float32 tensor, both ways": lambda: WHOLE.quantize_with_transpose(x.float()),
        "quantize an input with its weights": lambda: [with_weights(x), with_weights(x.float())],
        "refresh a kept weight": lambda: [refreshed(x), refreshed(x.float())],
        "repack, transposed": lambda: repack(tiles._data.view(torch.uint8), tiles._scale, transposed=True),
        "repack an odd width": lambda: repack(x.new_zeros(256, 257, dtype=torch.uint8), torch.ones(2, 3)),
        **epilogues("triton"),
        "gemm on triton, Accumulate": gemm(tiles, rows, ql.Accumulate(matrix.float())),
    }


def mx_launches(arch):
    """The cases whose names start with "MXFP8 gemm" must have the block-scaled instruction, where the GPU has it."""
    x, vector = torch.zeros(256, 512, dtype=torch.bfloat16), torch.zeros(256)
    a, e5m2 = (quantize(x, format_named(q._scheme)) for q in (MXFP8, ql.MXQuantizer(dtype=torch.float8_e5m2)))
    plan, matrix = Groups(*reference_plan([100, 256], 256, True, False), 256, 256), x[:, :256].contiguous()

    def writers(rows, weights, saved):
        request = QuantizeSpec(rows, rows)
        quantize_orientations(x, rows, saved)
        quantize_stacked([x, x], weights, True)
        gated(x, x, "silu", rows)
        gated_backward(x, x, x, "silu", request, request, saved)
        rms_norm_operand(x, x[0], 1e-6, 0.0, x.dtype, rows, False)
        gather(x, plan, rows, saved)

    cases = {"MXFP8 quantizers": lambda: writers(MXFP8, MXFP8, MXFP8)}
    if EVERY_GPU[arch].block_scaled_mma:
        cases["MXFP8's layout of other scales"] = lambda: writers(
            *in_mx_layout((ROWS, TILES)), in_mx_layout((ROWS, SHARED))[1]
        )
    if arch == "gfx942" or (arch == "sm_89" and installed_triton() < (3, 8)):
        return cases
    epilogues = ql.Accumulate(matrix.float()), ql.Gelu(vector, matrix), ql.DGelu(matrix, vector), ql.BiasGrad(vector)
    return cases | {
        "MXFP8 gemm": lambda: [ql.gemm(left, a, backend="triton") for left in (a, e5m2)],
        "MXFP8 gemm, epilogues": lambda: [
            ql.gemm(a, a, epilogue=epilogue, backend="triton")
            for epilogue in epilogues[: 4 if EVERY_GPU[arch].block_scaled_mma else 1]
        ],
        "MXFP8 gemm, Residual": lambda: run_gemm(a, a, add_residual(matrix), x.dtype, "triton"),
        "MXFP8 gemm, grouped": lambda: [
            m_grouped_gemm(a, GroupedOperand(a, 128, 128), plan, x.dtype, None, "triton"),
            k_grouped_gemm(a, a, plan, x.dtype, "triton"),
        ],
    }


def few_row_launches():
    def gemm(m, k, epilogue=None):
        def operand(rows, height):
            data = torch.zeros(rows, k).to(torch.float8_e4m3fn)
            return ql.QuantizedTensor.from_parts(data, torch.ones(rows // height, k // 128), (height, 128))

        return lambda: ql.gemm(operand(m, 1), operand(256, 128), epilogue=epilogue, backend="triton")

    def decoding():
        x = torch.zeros(128, 512, dtype=torch.bfloat16)
        a, b = ql.SubchannelQuantizer(pow2=False).quantize(x[:8]), quantize(x, format_named(TILES._scheme))
        gemm_stacked(a, [b, b, b], None, x.dtype)
        run_gemm(a, b, low_rank(x[:8, :16], x[:, :16]), x.dtype, "triton")
        stack_factors([x[:16].float()] * 3, x.dtype)

    cases = {f"gemm of {m} rows": gemm(m, 512, ql.Bias(torch.zeros(256))) for m in (16, 32, 64, 128)}
    cases["decoding, with adapters"] = decoding
    return cases | {"gemm of 128 rows, split, Gelu": gemm(128, 4096, ql.Gelu())}


def grouped_launches(arch):
    x, offsets = torch.zeros(256, 512, dtype=torch.bfloat16), torch.tensor([100, 256], dtype=torch.int32)
    plan = Groups(*reference_plan([100, 256], 256, True, False), 256, 256)
    rows, tiles, shared = (quantize(x, format_named(quantizer._scheme)) for quantizer in (ROWS, TILES, SHARED))
    picks, stack = RowPermutation(torch.arange(256), 2), GroupedOperand(tiles, 128, 128)

    places, weights = torch.arange(256).view(32, 8), torch.ones(32, 8)

    def products(backend):
        return {
            f"grouped rows on {backend}": lambda: m_grouped_gemm(rows, stack, plan, x.dtype, None, backend),
            f"grouped rows on {backend}, Bias": lambda: m_grouped_gemm(rows, stack, plan, x.dtype, x, backend),
            f"grouped terms on {backend}": lambda: k_grouped_gemm(rows, tiles, plan, x.dtype, backend),
            f"grouped terms on {backend}, float32": lambda: k_grouped_gemm(rows, rows, plan, torch.float32, backend),
            f"grouped terms on {backend}, shared scales": lambda: k_grouped_gemm(rows, shared, plan, x.dtype, backend),
        }

    def routing():
        from quantlib.quantize.grouped.routing_kernel import count_choices, place_choices

        found = Routing(*place_choices(places, count_choices(places, 2)[1], plan))
        sum_to_choices(to_rows(weights, found, plan)[None], found, x.dtype)

    def spaced():
        problem = describe(rows, tiles, NO_EPILOGUE, x.dtype)
        for bias in (None, x[0]):
            out = x.new_empty(256, 256)
            hopper.grouped_launcher(problem, rows, tiles, bias, out, EVERY_GPU[arch])(StridedRanges(1, 256, 0, 0, 0, 0))

    def activation(name, dtype, quantizer, keeps_gates):
        aligned, weight = Groups(*reference_plan([256], 256, True, True), 256, 256), GroupedOperand(tiles, 256, 256)
        return lambda: gated_grouped_gemm(rows, weight, aligned, dtype, name, quantizer, keeps_gates, "hopper")

    on_hopper = products("hopper") | {
        "spaced rows on hopper": spaced,
        "grouped rows on hopper, quantizing": lambda: [
            quantizing_gemm(rows, w, plan) for w in (x[None], x.mT.contiguous().mT[None])
        ],
        "grouped rows on hopper, other scales": lambda: [
            m_grouped_gemm(a, stack._replace(matrix=rows), plan, dtype, None, "hopper")
            for a, dtype in ((rows, torch.float32), (rows, x.dtype), (tiles, x.dtype))
        ],
        "grouped rows on hopper, SiLU": activation("silu", x.dtype, ROWS, True),
        "grouped rows on hopper, GELU alone": activation("gelu", torch.half, ql.SubchannelQuantizer(pow2=False), False),
    }
    return (on_hopper if arch == "sm_90" else {}) | {
        **products("triton"),
        "grouped plan": lambda: plan_groups(offsets, 256),
        "grouped routing": routing,
        "grouped rows and tiles": lambda: gather(x, plan, ROWS, TILES),
        "grouped rows and shared scales": lambda: gather(x, plan, ROWS, SHARED),
        "grouped picks": lambda: [
            gather(x, plan, *both, picks) for both in ((ROWS, ROWS), (ROWS, None), (None, SHARED))
        ],
        "grouped float32 picks": lambda: gather(x.float(), plan, ROWS, SHARED, picks),
        "grouped sums": lambda: gather(x, plan, ROWS, ROWS, sums=True),
        "grouped combine": lambda: (
            combine(x, places, weights, x.dtype),
            combine_backward(x[:32], x, places, weights, x.dtype),
        ),
        "received rows": lambda: [
            requantize_columnwise(rows, torch.arange(256), quantizer) for quantizer in (ROWS, SHARED, TILES)
        ],
        "received rows, widened": lambda: dequantize_rows(rows._data, rows.scale.contiguous(), 512, x.dtype),
        "grouped stack": lambda: gather_even_groups(x, 64, TILES, TILES),
    }


def gated_launches():
    x = torch.zeros(256, 512, dtype=torch.bfloat16)

    def step(activation, saved, sums):
        request = QuantizeSpec(ROWS, ROWS, sums)
        return lambda: (gated(x, x, activation, ROWS), gated_backward(x, x, x, activation, request, request, saved))

    def side_by_side():
        gated(x, None, "silu", ROWS)
        gated_backward(x[:, :256], x, None, "silu", QuantizeSpec(ROWS, ROWS), QuantizeSpec(), TILES)

    cases = {"gated SiLU": step("silu", SHARED, False), "gated GELU, tiles and biases": step("gelu", TILES, True)}
    cases["gated, side by side"] = side_by_side
    cases["gated, weighted"] = lambda: weighted_gated_backward(
        x[:, :256], x, torch.ones(256), "silu", QuantizeSpec(ROWS, ROWS), SHARED, True
    )
    cases["gated in high precision"] = lambda: [gated_high_precision(x, x, grad, "gelu", ROWS) for grad in (None, x)]
    return cases


def block_launches(arch):
    def norm(width, dtype):
        x = torch.zeros(256, width, dtype=dtype)
        (rstd,) = rms_norm(x, None, None, 1e-6, 0.0)
        rms_normed(x, x[0], 1e-6, 0.0, torch.bfloat16)
        rms_norm_backward(x.bfloat16(), x, rstd, x[0], x, 0.0, True)
        rms_norm_operand(x, x[0], 1e-6, 0.0, torch.bfloat16, ROWS, dtype == torch.float32)
        rms_norm_columnwise(x, rstd, x[0], 0.0, torch.bfloat16, SHARED)
        for transposed in (False, True):
            quantize_stacked([x, x], TILES, transposed)
        unpack(pack(x), width, dtype)

    def heads(count, width):
        x, cos = (torch.zeros(256, columns, dtype=torch.bfloat16) for columns in (count * width, width))
        for weight, saved in ((None, None), (cos[0], x)):
            rotary(x, x, x if weight is None else None, cos, cos, weight, weight, width, 1e-6, 0.0)
            rotary_backward(x, x, x, saved, saved, cos, cos, weight, weight, width, 1e-6, 0.0)

    def residuals(backend):
        x = torch.zeros(256, 256, dtype=torch.bfloat16)
        a, b = (quantize(x, format_named(quantizer._scheme)) for quantizer in (ROWS, TILES))
        epilogues = [(add_residual(r), r.dtype) for r in (x, x.float())]
        epilogues += [(low_rank(x[:, :16], x[:, :16])._replace(residual=r), r.dtype) for r in (x, x.float())]
        return lambda: [run_gemm(a, b, *epilogue, backend) for epilogue in epilogues]

    wide = torch.zeros(4, WIDEST, dtype=torch.bfloat16)
    return ({"block, Residual on hopper": residuals("hopper")} if arch == "sm_90" else {}) | {
        "block, Residual on triton": residuals("triton"),
        "block, norm and weights": lambda: norm(2560, torch.bfloat16),
        "block, the same in float32": lambda: norm(2048, torch.float32),
        "block, the widest norm": lambda: rms_norm_backward(
            wide, wide, rms_norm(wide, wide[0], wide, 1e-6, 1.0)[0], wide[0], wide, 1.0, True
        ),
        "block, heads": lambda: heads(16, 128),
        "block, wide heads": lambda: heads(8, 256),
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

    def log_probs(dtype, recipe=None, wanted=("entropy",), bias=None, **options):
        def step():  # Forward can keep only some of the logits.
            x, w = (torch.zeros(rows, 128, dtype=dtype, requires_grad=True) for rows in (256, 4096))
            results = token_statistics(recipe, x, w, labels, bias=bias, wanted=wanted, workspace_bytes=2**21, **options)
            results.log_probs.sum().backward()

        return step

    def a_share():
        workload = next(workload for workload in WORKLOADS if "share" in workload.name)
        workload.call(target_of(hidden.device), *workload.inputs(256, 256, 512))

    cases = {
        "head, a share of the classes": a_share,
        "loss, every option": loss(torch.bfloat16, inplace=True, **realized(EVERYTHING, 32768, "cpu")),
        "loss in float32": loss(torch.float32, inplace=True),
        "head": head(torch.bfloat16),
        "head in float32": head(torch.float32),
        "log-probs": log_probs(torch.bfloat16),
        "log-probs in float32": log_probs(torch.float32, wanted=()),
    }
    if fp8:
        cases["head in FP8"] = head(torch.bfloat16, in_fp8=True)
        cases["frozen head in FP8"] = lambda: ql.fp8_recipe()(loss_and_gradients)(
            frozen(fused_head, weight), [hidden], labels, dtype=torch.bfloat16
        )
        cases["log-probs in FP8"] = log_probs(torch.bfloat16, ql.BlockScaling())
        bias = torch.zeros(4096, dtype=torch.bfloat16, requires_grad=True)
        cases["log-probs in FP8, every option"] = log_probs(
            torch.bfloat16, ql.BlockScaling(), ("mean_logits",), bias, softcap=5.0
        )
    return cases


def triangle_launches(arch):
    def step(dtype, backend, autocast=False, training=True, width=128):
        layer = ql.TriangleMultiplicativeUpdate(width, bias=True, dtype=dtype, backend=backend)
        x, mask = torch.zeros(1, 16, 16, width, dtype=dtype), torch.ones(1, 16, 16, dtype=dtype)

        def run():
            with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(training):
                y = layer(x, mask)
            if training:
                with mock.patch.object(triton_backend, "matmul_into"):  # Only a GPU has GEMMs with a float32 result.
                    y.sum().backward()

        return run

    def in_place(backend):
        ql.convert(layer := folding.OpenFold(128, 128).requires_grad_(False).bfloat16())
        layer.backend, x = backend, torch.zeros(1, 16, 16, 128, dtype=torch.bfloat16)
        layer(x, x[..., 0].clone(), inplace_safe=True, _add_with_inplace=True)

    def contract():
        plan = TrianglePlan(1, 128, 2, 2, torch.bfloat16, True, 1e-5, torch.bfloat16, True)
        contraction = FP8(plan, EVERY_GPU[arch])
        contraction.take_ab(torch.zeros(2, 2, *plan.grid, dtype=plan.dtype), True)
        contraction.gemm("o")

    cases = {"triangle": step(torch.bfloat16, "triton")}
    if arch in FP8_ARCHS:
        cases["triangle in FP8"] = contract
    if arch == "sm_89":
        cases["triangle in place"] = lambda: in_place("triton")
    if arch == "sm_89" or "triangle_gated_32" in shipped_table(arch):  # Ada has the least shared memory.
        cases["triangle in float32"] = step(torch.float32, "triton")
    if arch == "sm_90":
        cases["triangle on hopper"] = step(torch.float32, "hopper", autocast=True)
        cases["triangle on hopper, inference"] = step(torch.float32, "hopper", autocast=True, training=False)
        cases["triangle on hopper, FP8 inference"] = ql.fp8_recipe(ALWAYS_FP8)(
            step(torch.bfloat16, "hopper", training=False)
        )
        cases["triangle on hopper, in place"] = lambda: in_place("hopper")
        for width in (256, 384):
            cases[f"triangle on hopper, width {width}"] = step(torch.bfloat16, "hopper", width=width)
        cases["triangle on hopper, wide inference"] = step(torch.bfloat16, "hopper", training=False, width=384)
    return cases


# Cases that take Gluon kernels on Hopper, and whose Triton ones run there too where Gluon does not.
ALSO_WITHOUT_GLUON = (
    *("quantize rows, both ways", "quantize an input with its weights", "grouped picks", "block, norm and weights"),
    *("gated SiLU", "gated, weighted", "head in FP8", "frozen head in FP8"),
)


def _as_if_it_had_fp8(arch, launch, disabled=()):
    def run():
        with pretend(
            EVERY_GPU[arch]._replace(fp8=True, cuda=(), triton=installed_triton(), disabled=frozenset(disabled))
        ):
            launch()

    return run


def cases_for(arch):
    fp8 = arch in FP8_ARCHS
    in_fp8 = launches(arch) | few_row_launches() | grouped_launches(arch) | gated_launches() if fp8 else {}
    in_fp8 |= block_launches(arch) | mx_launches(arch) if fp8 else {}
    in_16_bits = torch.zeros(32, 64, dtype=torch.bfloat16)
    ends = torch.tensor([9], dtype=torch.int32)
    wide_groups = {"grouped rows in 16 bits": lambda: m_grouped_mm(in_16_bits, in_16_bits[None], None, ends)}
    cases = in_fp8 | wide_groups | loss_launches(fp8) | triangle_launches(arch)
    plain = ALSO_WITHOUT_GLUON if arch == "sm_90" else ()
    return {
        name: _as_if_it_had_fp8(arch, case) if name in in_fp8 or "FP8" in name else case for name, case in cases.items()
    } | {f"{name}, no Gluon": _as_if_it_had_fp8(arch, cases[name], ["hopper"]) for name in plain}
