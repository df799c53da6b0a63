"""At least 1,000 launches of each Gluon kernel on random shapes, since a faulty barrier shows rarely."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.formats import E4M3, SUBCHANNEL, TILE, block_name, ceil_div
from quantlib.matmul.backends.hopper import launch as hopper
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs, add_outer, add_residual, low_rank
from quantlib.matmul.grouped.op import GroupedOperand, m_grouped_gemm
from quantlib.matmul.grouped.quantizing import quantizing_gemm
from quantlib.matmul.op import dispatch_and_run
from quantlib.matmul.problem import DynamicBounds
from quantlib.ops.glu.grouped import gated_grouped_gemm
from quantlib.ops.glu.op import gated, weighted_gated_backward
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.grouped.op import RowPermutation, gather
from quantlib.quantize.quantizer import QuantizeSpec
from tests.support import triangle
from tests.support.data import ROWS, SHARED, TILES, assert_within, exact_product, relative_error
from tests.support.groups import offsets_of, poisoned_results, quantized_first, spans
from tests.support.targets import pretend, skip_if_refused, skip_without_gluon

pytestmark = pytest.mark.gpu


def operand(rows, columns, block):
    """Products of two are exact in float32, and of order 1."""
    data = torch.randint(-2, 3, (rows, columns), device="cuda").to(E4M3)
    exponents = torch.randint(-5, -1, (ceil_div(rows, block[0]), ceil_div(columns, 128)), device="cuda")
    return ql.QuantizedTensor.from_parts(data, (1 << (exponents + 5)) / 32, block)


def check_product(a, b, kind):
    product = exact_product(a, b)[0]
    noise, sums = (
        torch.randn_like(product, dtype=torch.bfloat16),
        product.new_full(product.shape[:1], torch.nan).float(),
    )
    wide, bias = noise.double(), noise[0].clone()
    if kind == "Gelu":
        out = ql.gemm(a, b, epilogue=ql.Gelu(bias, noise), backend="hopper")
        assert_within(out, F.gelu(product + bias), 1e-5)
        assert_within(noise, product + bias, 0)
    elif kind == "DGelu":
        expected, sums = torch.ops.aten.gelu_backward(product, wide), torch.full_like(bias.float(), torch.nan)
        assert_within(ql.gemm(a, b, epilogue=ql.DGelu(noise, sums), backend="hopper"), expected, 1e-5 * product.abs())
        assert_within(sums, expected.sum(0), 1e-5 * product.abs().sum(0))
    elif kind == "Accumulate":
        assert_within(ql.gemm(a, b, epilogue=ql.Accumulate(noise), backend="hopper"), product + wide, 0)
    elif kind == "Residual":
        for out in [dispatch_and_run(a, b, add_residual(noise, bias), noise.dtype, "hopper") for _ in range(3)]:
            assert_within(out, product + bias + wide, 1e-6 * (product.abs() + 8))
    else:
        epilogue = ql.BiasGrad(sums) if kind else None
        outs = [ql.gemm(a, b, epilogue=epilogue, backend="hopper") for _ in range(3)]  # back to back
        assert all(torch.equal(out, product.bfloat16()) for out in outs)
        assert not kind or torch.equal(sums, a.dequantize().sum(1))


@pytest.mark.parametrize("multiple", [16, 1], ids=["aligned", "any N"])
@pytest.mark.parametrize(
    ("blocks", "kind"),
    [
        ((SUBCHANNEL, TILE), None),
        ((SUBCHANNEL, TILE), "Gelu"),
        ((SUBCHANNEL, TILE), "DGelu"),
        ((SUBCHANNEL, TILE), "Accumulate"),
        ((SUBCHANNEL, TILE), "Residual"),
        ((TILE, SUBCHANNEL), None),
        ((SUBCHANNEL, SUBCHANNEL), "Accumulate"),
        ((SUBCHANNEL, SUBCHANNEL), "BiasGrad"),
        ((TILE, SUBCHANNEL), "BiasGrad"),
    ],
)
def test_the_gemm(blocks, kind, multiple):
    """From one tile to five for each SM, and from one step to three turns of the ring for each tile."""
    draw = random.Random(f"{blocks} {kind}").randint
    for _ in range(75):
        m, n, k = draw(1, 4500), multiple * draw(2, 4500 // multiple), draw(1, 1500)
        a, b = operand(m, k, blocks[0]), operand(n, k, blocks[1])
        skip_if_refused(a, b, "hopper")
        check_product(a, b, kind)


@pytest.mark.parametrize("kind", [None, "Residual"])
def test_the_gemm_with_narrow_tiles(kind, monkeypatch):
    monkeypatch.setattr(hopper, "_NARROW_WAVE", 0)
    draw = random.Random(kind or "").randint
    for _ in range(200):
        m, n, k = draw(1, 4500), 8 * draw(1, 560), draw(1, 2000)
        a, b = operand(m, k, SUBCHANNEL), operand(n, k, TILE)
        skip_if_refused(a, b, "hopper")
        check_product(a, b, kind)


def test_the_gemm_with_shared_scales_and_an_outer_product():
    draw = random.Random(0).randint
    for _ in range(100):
        m, n, k = draw(1, 4500), 16 * draw(1, 280), draw(1, 1500)
        a, values = operand(m, k, SUBCHANNEL), operand(n, k, SUBCHANNEL).dequantize()
        values[5::384] = 0
        values[5::384, 7::256] = 2.0**-30  # Too small to share a scale, or to change a sum.
        b = SHARED.quantize(values)
        skip_if_refused(a, b, "hopper")
        rows, columns, start = (torch.randint(-2, 3, shape, device="cuda").float() for shape in ((m,), (n,), (m, n)))
        expected = exact_product(a, b)[0] + torch.outer(rows, columns)
        for total in 5 * [None, start]:
            epilogue = add_outer(rows, columns, None if total is None else total.bfloat16())
            out = dispatch_and_run(a, b, epilogue, torch.bfloat16, "hopper")
            assert_within(out, expected if total is None else expected + total, 1e-6)


@pytest.mark.parametrize("k", [128, 640])
def test_what_an_epilogue_reads_is_not_overwritten_meanwhile(k):
    """Without a fence before its stage is freed, a few values of a rare launch come from the next tile's operand."""
    a, b = operand(4352, k, SUBCHANNEL), operand(4096, k, TILE)
    epilogue = ql.DGelu(torch.randn(4352, 4096, device="cuda", dtype=torch.bfloat16), torch.empty(4096, device="cuda"))
    skip_if_refused(a, b, "hopper")
    first = ql.gemm(a, b, epilogue=epilogue, backend="hopper")
    assert sum((ql.gemm(a, b, epilogue=epilogue, backend="hopper") != first).any() for _ in range(3000)) == 0


@pytest.mark.parametrize("block", [SUBCHANNEL, TILE], ids=block_name)
def test_the_gemm_with_extents_and_batches(block):
    """These change how many steps both sides of each barrier count."""
    draw = random.Random(0).randint
    skip_if_refused(operand(1, 1, SUBCHANNEL), operand(1, 1, block), "hopper")
    for _ in range(50):
        batch, m, n, k = draw(2, 4), 128 * draw(1, 9), 128 * draw(1, 20), draw(1, 1500)
        a, b = operand(batch * m, k, SUBCHANNEL), operand(batch * n, k, block)
        left, right = (q.dequantize(torch.float64) for q in (a, b))
        expected = (left.view(batch, m, k) @ right.view(batch, n, k).mT).flatten(0, 1)
        assert torch.equal(
            dispatch_and_run(a, b, NO_EPILOGUE, torch.bfloat16, "hopper", batch=batch), expected.bfloat16()
        )

        live = 128 * draw(0, 12)
        end = torch.tensor(live, dtype=torch.int32, device="cuda")
        out = dispatch_and_run(a, b, NO_EPILOGUE, torch.bfloat16, "hopper", DynamicBounds(rows=end))
        assert torch.equal(out[:live], (left[:live] @ right.T).bfloat16())
        a.data.view(torch.uint8)[:, live:] = 0
        for dtype in (torch.bfloat16, torch.float32):
            total = torch.ones_like(out, dtype=dtype)
            dispatch_and_run(a, b, EpilogueArgs("Accumulate", aux_out=total), dtype, "hopper", DynamicBounds(k=end))
            assert torch.equal(total, (left[:, :live] @ right[:, :live].T + 1).float().to(dtype))


@pytest.mark.parametrize("rank", [16, 80])
def test_the_gemm_with_a_low_rank_product(rank):
    draw = random.Random(rank).randint
    for _ in range(100):
        m, n, k = draw(1, 4500), 16 * draw(1, 280), draw(1, 1500)
        a, b = operand(m, k, SUBCHANNEL), operand(n, k, TILE)
        skip_if_refused(a, b, "hopper")
        left, right = (torch.randint(-2, 3, (rows, rank), device="cuda").bfloat16() for rows in (m, n))
        expected = (exact_product(a, b)[0] + left.double() @ right.double().T).bfloat16()
        for out in [dispatch_and_run(a, b, low_rank(left, right), torch.bfloat16, "hopper") for _ in range(5)]:
            assert torch.equal(out, expected)


@pytest.mark.parametrize("saved", [ROWS, TILES], ids=["rows", "tiles"])
def test_the_grouped_gemm(saved):
    """Tiles of no steps, and those that end a group, take other paths between the barriers."""
    draw = random.Random(str(saved)).randint
    for _ in range(100):
        lengths = [draw(0, 1) * draw(0, 3 ** draw(1, 7)) for _ in range(draw(1, 30))]
        rows, n, k = sum(lengths) + draw(1, 600), 128 * draw(1, 12), 16 * draw(1, 90)
        a, b, offsets = operand(rows, k, SUBCHANNEL), operand(len(lengths) * n, k, TILE), offsets_of(lengths, "cuda")
        skip_if_refused(a, b, "hopper")
        b = ql.QuantizedTensor.from_parts(b.data.unflatten(0, (-1, n)), b.scale, TILE)
        x, w, g = a.dequantize(), b.dequantize(), torch.randint(-2, 3, (rows, n), device="cuda").float()
        signs = x.sign()
        terms = ql.quantize_groups(g, offsets, ROWS), ql.quantize_groups(signs, offsets, saved)
        products = [x[span].double() @ matrix.double().T for span, matrix in zip(spans(lengths), w, strict=True)]
        by_rows = F.pad(torch.cat(products), (0, 0, 0, rows - sum(lengths))).bfloat16()
        by_terms = torch.stack([g[span].T @ signs[span] for span in spans(lengths)]).bfloat16()
        with poisoned_results():
            outs = [ql.grouped_gemm(*pair, offsets, backend="hopper") for pair in 5 * [(a, b), terms]]
        assert all(map(torch.equal, outs, 5 * [by_rows, by_terms]))


@pytest.mark.parametrize("keeps_gates", [True, False])
def test_the_grouped_gemm_with_its_activation(keeps_gates):
    draw = random.Random(keeps_gates).randint
    for _ in range(100):
        lengths = [draw(0, 1) * draw(0, 3 ** draw(1, 7)) for _ in range(draw(1, 30))]
        n, k, rows = 256 * draw(1, 8), 16 * draw(1, 90), sum(lengths) + draw(1, 600)
        metadata = plan_groups(offsets_of(lengths, "cuda"), rows, aligned_out=True)
        a, b = operand(metadata.out_rows, k, SUBCHANNEL), GroupedOperand(operand(len(lengths) * n, k, TILE), n, n)
        skip_if_refused(a, b.matrix, "hopper")
        expected = m_grouped_gemm(a, b, metadata, torch.bfloat16, backend="triton")
        product = gated(expected, None, "silu", ROWS)
        arguments = a, b, metadata, torch.bfloat16, "silu", ROWS, keeps_gates, "hopper"
        for gates, hidden in [gated_grouped_gemm(*arguments) for _ in range(5)]:
            assert not keeps_gates or torch.equal(gates, expected)
            assert torch.equal(hidden.dequantize(), product.dequantize())


@pytest.mark.parametrize("transposed", [False, True])
def test_the_grouped_gemm_that_quantizes_its_weights(transposed):
    skip_without_gluon()
    draw = random.Random(transposed).randint
    for _ in range(100):
        lengths = [draw(0, 1) * draw(0, 3 ** draw(1, 7)) for _ in range(draw(1, 30))]
        n, k, rows = 128 * draw(1, 12), 128 * draw(1, 12), sum(lengths) + draw(1, 600)
        metadata = plan_groups(offsets_of(lengths, "cuda"), rows, aligned_out=True)
        a, weights = operand(metadata.out_rows, k, SUBCHANNEL), operand(len(lengths) * n, k, TILE).dequantize()
        weights = (weights * torch.randn_like(weights)).bfloat16().view(-1, n, k)
        weights = weights.mT.contiguous().mT if transposed else weights
        expected = quantized_first(a, weights, metadata)
        assert all(torch.equal(out, expected) for out in [quantizing_gemm(a, weights, metadata) for _ in range(5)])


def gluon_and_triton(call, launches):
    """That many results of `call`, and then one with the Gluon kernels off."""
    target = skip_without_gluon()
    results = [call() for _ in range(launches)]
    with pretend(target._replace(disabled=frozenset(["hopper"]))):
        return results, call()


def test_the_experts_gather_and_weighted_activation():
    draw = random.Random(0).randint
    for _ in range(100):
        lengths = [draw(0, 1) * draw(0, 3 ** draw(1, 7)) for _ in range(draw(1, 30))]
        tokens, width = sum(lengths) // 2 + draw(1, 300), 128 * draw(1, 8)
        metadata = plan_groups(offsets_of(lengths, "cuda"), 2 * tokens)
        x, picks = torch.randn(tokens, width, device="cuda").bfloat16(), torch.randperm(2 * tokens, device="cuda")
        call = partial(gather, x, metadata, ROWS, SHARED, RowPermutation(picks, 2))
        results, expected = gluon_and_triton(call, 10)
        for found in results:
            assert all(torch.equal(q.dequantize(), e.dequantize()) for q, e in zip(found[:2], expected, strict=False))

        gates, weights = torch.randn(tokens, 2 * width, device="cuda").bfloat16(), torch.rand(tokens, device="cuda")
        call = partial(weighted_gated_backward, x, gates, weights, "silu", QuantizeSpec(ROWS, ROWS), SHARED, True)
        results, expected = gluon_and_triton(call, 10)
        first, *others, expected = (
            [*(q.dequantize() for q in (*d_gates[:2], hidden_t)), dots]
            for d_gates, hidden_t, dots in (*results, expected)
        )
        assert all(relative_error(*pair) < 0.01 for pair in zip(first, expected, strict=True))
        assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.parametrize("trained", [2, 1], ids=["trained", "frozen"])
def test_the_heads_logits_and_gradient(trained):
    """From one step for each tile, where no warpgroup leads, to several turns of the ring."""
    draw = random.Random(0).randint
    for _ in range(100):
        tokens, width, classes = draw(1, 1500), 16 * draw(1, 60), draw(2, 9000)
        hidden, weight = (torch.randn(rows, width, device="cuda").bfloat16() for rows in (tokens, classes))
        labels = torch.randint(-classes // draw(1, 8), classes, (tokens,), device="cuda").clamp(min=-1)
        labels[0], leaves = 0, (hidden.requires_grad_(), weight.mul_(width**-0.5).requires_grad_(trained == 2))

        def call(leaves=leaves, labels=labels):
            with ql.fp8_recipe():
                loss = ql.linear_cross_entropy(*leaves, labels, ignore_index=-1)
            return loss, *torch.autograd.grad(loss, leaves[:trained])

        (first, *others), expected = gluon_and_triton(call, 10)
        limits = 1e-5, *[0.01] * trained
        assert all(relative_error(*pair) < limit for *pair, limit in zip(first, expected, limits, strict=True))
        assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.parametrize(("seed", "width"), list(enumerate([128] * 5 + [256, 384] * 2)))
@pytest.mark.parametrize("direction", triangle.DIRECTIONS)
def test_the_triangle_update(direction, seed, width):
    """Each turn launches all the kernels of training and of FP8 inference."""
    torch.manual_seed(seed)
    draw, layer = random.Random(seed).randint, triangle.layer_for(width, None, direction, "cuda", backend="hopper")
    for _ in range(100):
        inputs = triangle.inputs_for(layer, draw(8, 140), (draw(1, 3),))
        try:
            actual = triangle.step(layer, *inputs)
        except ql.UnsupportedError as unsupported_reason:
            pytest.skip(str(unsupported_reason))
        expected = triangle.exact_step(layer, *inputs)
        triangle.assert_within(actual, expected, triangle.LIMITS[torch.bfloat16])
        with torch.no_grad(), ql.fp8_recipe(triangle.ALWAYS_FP8):
            triangle.assert_within({"y": layer(*inputs[:2])}, {"y": expected["y"]}, triangle.LIMITS["fp8"])
