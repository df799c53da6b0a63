"""The gated activation's kernels against the reference, and the reference against autograd."""

import math

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.formats import E5M2
from quantlib.matmul.grouped.op import GroupedOperand, m_grouped_gemm
from quantlib.ops.glu import reference
from quantlib.ops.glu.grouped import gated_grouped_gemm
from quantlib.ops.glu.op import gated, gated_backward, gated_high_precision, weighted_gated_backward
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.grouped.op import gather
from quantlib.quantize.quantizer import QuantizeSpec
from tests.support.data import ROWS, SHARED, TILES, assert_same_bytes, label, reference_quantize, varied, with_outliers
from tests.support.groups import LENGTHS, offsets_of
from tests.support.training import expect_gemms

EVERYTHING = QuantizeSpec(ROWS, ROWS, True)


def inputs(rows, columns, dtype, device):
    """The gradient, `gate` and `up`. Far below zero an activation is rounding error, so `gate` stays above -3."""
    grad, gate, up = (varied(rows, columns, dtype, device, spread=spread) for spread in (2, 1, 2))
    return grad, torch.where(gate < -3, -gate, gate), up


def assert_nearly_same_bytes(actual, wide, quantizer):
    """An approximate `exp` moves a value by a last bit of `wide`'s format, and so a rare one to the next FP8 value."""
    expected = reference_quantize(wide, quantizer)
    assert (tuple(actual.shape), actual.block, actual.dtype) == (tuple(expected.shape), expected.block, expected.dtype)
    tolerance = 0 if quantizer.pow2 else max(torch.finfo(wide.dtype).eps, 1e-4)
    torch.testing.assert_close(actual._scale.cpu(), expected._scale, rtol=tolerance, atol=0)
    ours, theirs = (q._data.view(torch.uint8).cpu().int() for q in (actual, expected))
    moved = ours != theirs
    assert moved.sum() <= math.ceil(wide.numel() / 1000)
    assert ((ours - theirs).abs() <= 1).all()
    assert not moved[len(wide) :].any()
    assert not moved[:, wide.shape[1] :].any()


def check(tensors, activation, of_gate=EVERYTHING, of_up=EVERYTHING, rowwise=ROWS, product_t=TILES):
    grad, gate, up = (t.cpu() for t in tensors)
    product = reference.product(gate, up, activation)
    assert_nearly_same_bytes(gated(*tensors[1:], activation, rowwise), product, rowwise)
    upstream = None if of_gate == of_up == QuantizeSpec() else tensors[0]
    *answers, again = gated_backward(upstream, *tensors[1:], activation, of_gate, of_up, product_t)
    results = [(again, product.T, product_t)]
    wides = reference.gradients(grad, gate, up, activation)
    for answer, request, wide in zip(answers, (of_gate, of_up), wides, strict=True):
        results += [(answer.rowwise, wide, request.rowwise), (answer.columnwise, wide.T, request.columnwise)]
        assert (answer.sums is not None) == request.sums
        if request.sums:
            slack = max(torch.finfo(wide.dtype).eps / 4, 1e-5) * wide.double().abs().sum(0)
            assert ((answer.sums.cpu() - wide.double().sum(0)).abs() <= slack * (4 if len(wide) < 16 else 1)).all()
    for actual, wide, quantizer in results:
        assert (actual is None) == (quantizer is None)
        if quantizer is not None:
            assert_nearly_same_bytes(actual, wide, quantizer)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_the_reference_has_autograd_s_gradients(activation):
    grad, gate, up = inputs(9, 70, torch.float32, "cpu")
    leaves = [t.double().requires_grad_() for t in (gate, up)]
    expected = torch.autograd.grad(reference.ACTIVATIONS[activation](leaves[0]) * leaves[1], leaves, grad.double())
    for actual, want in zip(reference.gradients(grad, gate, up, activation), expected, strict=True):
        torch.testing.assert_close(actual.double(), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("silu", torch.bfloat16), ("gelu", torch.float32), ("gelu_tanh", torch.float16)],
    ids=label,
)
def test_each_activation_and_dtype(kernel_device, activation, dtype):
    check(inputs(150, 272, dtype, kernel_device), activation)


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(0, 48), (7, 0), (1, 16), (129, 136), (5, 1), (7, 131)], ids=str)
def test_ragged_shapes_leave_the_padding_zero(kernel_device, shape):
    check(inputs(*shape, torch.bfloat16, kernel_device), "silu")


@pytest.mark.parametrize(
    "options",
    [
        {"of_gate": QuantizeSpec(ROWS), "of_up": QuantizeSpec(ROWS, TILES), "product_t": None},
        {
            "of_gate": QuantizeSpec(sums=True),
            "of_up": QuantizeSpec(None, ql.SubchannelQuantizer(dtype=E5M2, pow2=False)),
        },
        {"of_gate": QuantizeSpec(), "of_up": QuantizeSpec(), "rowwise": TILES, "product_t": ROWS},
    ],
    ids=["frozen gate and down", "frozen input", "only down"],
)
def test_each_result_is_optional_and_has_its_own_quantizer(loss_device, options):
    check(inputs(130, 144, torch.bfloat16, loss_device), "silu", **options)


@pytest.mark.ragged
@pytest.mark.parametrize("columns", [400, 131])
def test_the_product_with_shared_scales(kernel_device, columns):
    grad, gate, _ = inputs(260, columns, torch.bfloat16, kernel_device)
    check((grad, gate, with_outliers(260, columns, torch.bfloat16, kernel_device)), "silu", product_t=SHARED)


def test_a_value_that_is_not_finite_spoils_its_own_blocks_only(loss_device):
    grad, gate, up = inputs(130, 144, torch.bfloat16, loss_device)
    gate[0, 3], gate[1, 130], up[129, 5], grad[2, 7] = math.inf, -math.inf, math.nan, math.inf
    d_gate, d_up, product_t = gated_backward(grad, gate, up, "silu", EVERYTHING, EVERYTHING, TILES)

    def spoiled(q):
        return q.scale.isnan().nonzero().tolist()

    assert spoiled(gated(gate, up, "silu", ROWS)) == [[0, 0], [1, 1], [129, 0]]
    assert spoiled(product_t) == [[0, 0], [0, 1], [1, 0]]
    assert spoiled(d_gate.rowwise) == [[0, 0], [1, 1], [2, 0], [129, 0]]
    assert spoiled(d_up.columnwise) == [[3, 0], [7, 0], [130, 0]]


@pytest.mark.parametrize(("activation", "dtype"), [("silu", torch.bfloat16), ("gelu", torch.float32)], ids=label)
def test_gates_far_from_zero_pass_or_block(loss_device, activation, dtype):
    grad, gate, up = inputs(4, 16, dtype, loss_device)
    gate[:] = torch.tensor([200, -200, 1e6, -1e6])[:, None]
    d_gate, _, _ = gated_backward(grad, gate, up, activation, EVERYTHING, EVERYTHING, TILES)
    for actual, wide in ((gated(gate, up, activation, ROWS), gate * up), (d_gate.rowwise, grad * up)):
        expected = reference_quantize(wide * (gate > 0), ROWS).dequantize()
        torch.testing.assert_close(actual.dequantize().cpu(), expected, rtol=0, atol=1e-30)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    tails = inputs(131, 2**14, torch.bfloat16, "cuda")
    whole = [torch.zeros(2**17 + 131, 2**14, dtype=torch.bfloat16, device="cuda") for _ in tails]
    for tensor, tail in zip(whole, tails, strict=True):
        tensor[-131:] = tail

    def ends(grad, gate, up):
        """The last 131 rows of each result, and the sums."""
        d_gate, d_up, product_t = gated_backward(grad, gate, up, "silu", EVERYTHING, EVERYTHING, TILES)
        parts = [(q.data[-131:], q.scale[-131:], q.block) for q in (gated(gate, up, "silu", ROWS), d_gate[0], d_up[0])]
        parts += [(q.data[:, -131:], q.scale[:, -2:], q.block) for q in (d_gate[1], d_up[1], product_t)]
        return [ql.QuantizedTensor.from_parts(*part) for part in parts], (d_gate.sums, d_up.sums)

    (actual, sums), (expected, tail_sums) = ends(*whole), ends(*tails)
    del whole, tensor
    torch.cuda.empty_cache()
    torch.testing.assert_close(sums, tail_sums)
    for pair in zip(actual, expected, strict=True):
        assert_same_bytes(*pair)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "request_", [QuantizeSpec(ROWS, ROWS), QuantizeSpec(TILES, None), QuantizeSpec(None, TILES)], ids=range(3)
)
def test_both_halves_in_one_matrix(kernel_device, request_):
    grad, gate, up = inputs(130, 256, torch.bfloat16, kernel_device)
    both, product = torch.cat([gate, up], 1), reference.product(gate.cpu(), up.cpu(), "silu")
    wide = torch.cat(reference.gradients(grad.cpu(), gate.cpu(), up.cpu(), "silu"), 1)
    assert_nearly_same_bytes(gated(both, None, "silu", ROWS), product, ROWS)
    answer, _, again = gated_backward(grad, both, None, "silu", request_, QuantizeSpec(), TILES)
    assert_nearly_same_bytes(again, product.T, TILES)
    for actual, expected, quantizer in zip(answer[:2], (wide, wide.T), request_[:2], strict=True):
        if quantizer is not None:
            assert_nearly_same_bytes(actual, expected, quantizer)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("of_gates", "product_t", "of_weights", "dtype"),
    [
        (QuantizeSpec(ROWS, ROWS), SHARED, True, torch.bfloat16),
        (QuantizeSpec(), None, True, torch.float32),
        (QuantizeSpec(ROWS), None, False, torch.float16),
        (QuantizeSpec(), TILES, False, torch.bfloat16),
    ],
    ids=["all", "the weights alone", "frozen", "only down"],
)
def test_weighted_rows_have_autograd_s_gradients(kernel_device, of_gates, product_t, of_weights, dtype):
    grad, gate, up = inputs(150, 256, dtype, "cpu")
    gates, weights = torch.cat([gate, up], 1), torch.randn(150)
    leaves = [tensor.double().requires_grad_() for tensor in (gates, weights)]
    product = leaves[1][:, None] * F.silu(leaves[0][:, :256]) * leaves[0][:, 256:]
    d_gates, d_weights = torch.autograd.grad(product, leaves, grad.double())
    given = [tensor.to(kernel_device) for tensor in (grad, gates, weights)]
    given[0] = given[0] if of_weights or of_gates.rowwise else None
    answer, again, dots = weighted_gated_backward(*given, "silu", of_gates, product_t, of_weights)
    wides = d_gates, d_gates.T, product.detach().T
    for actual, wide, quantizer in zip((*answer[:2], again), wides, (*of_gates[:2], product_t), strict=True):
        assert (actual is None) == (quantizer is None)
        if quantizer is not None:
            assert_nearly_same_bytes(actual, wide.to(dtype), quantizer)
    assert (dots is not None) == of_weights
    assert dots is None or ((dots.sum(0).cpu() - d_weights).abs() <= 1e-5 * (grad * gate * up).abs().sum(1)).all()


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("activation", "dtype", "quantizer", "keeps_gates", "of_weights"),
    [
        ("silu", torch.bfloat16, ROWS, True, TILES),
        ("gelu", torch.float16, ql.SubchannelQuantizer(pow2=False), False, TILES),
        ("gelu_tanh", torch.bfloat16, ql.SubchannelQuantizer(dtype=E5M2), False, TILES),
        ("silu", torch.float32, ROWS, True, TILES),
        ("silu", torch.bfloat16, TILES, False, TILES),
        ("silu", torch.bfloat16, ROWS, True, ROWS),
    ],
    ids=label,
)
def test_the_activation_after_a_grouped_gemm(real_device, activation, dtype, quantizer, keeps_gates, of_weights):
    x, w = torch.randn(sum(LENGTHS) + 9, 272, device=real_device), torch.randn(len(LENGTHS) * 512, 272) / 32
    metadata = plan_groups(offsets_of(LENGTHS, real_device), len(x), aligned_out=True)
    operands = gather(x, metadata, ROWS, None).rowwise, GroupedOperand(of_weights.quantize(w.to(x.device)), 512, 512)
    expected = m_grouped_gemm(*operands, metadata, dtype)
    with expect_gemms(1):
        gates, hidden = gated_grouped_gemm(*operands, metadata, dtype, activation, quantizer, keeps_gates)
    assert torch.equal(gates, expected) if keeps_gates else gates is None
    assert_nearly_same_bytes(hidden, reference.product(*expected.cpu().chunk(2, 1), activation), quantizer)


@pytest.mark.ragged
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((33, 70), torch.bfloat16), ((1, 1), torch.float16), ((0, 8), torch.float32)]
)
def test_the_high_precision_kernel_is_within_a_rounding_of_the_reference(kernel_device, activation, shape, dtype):
    gate, up, grad = (3 * torch.randn(shape, dtype=dtype) for _ in range(3))
    expected = [reference.product(gate, up, activation), *reference.gradients(grad, gate, up, activation)]
    gate, up, grad = (tensor.to(kernel_device) for tensor in (gate, up, grad))
    actual = [result.cpu() for result in gated_high_precision(gate, up, grad, activation)[0]]
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-4)
    assert torch.equal(gated_high_precision(gate, up, None, activation)[0][0].cpu(), actual[0])


@pytest.mark.ragged
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("shape", "packed", "pow2"), [((19, 200), False, False), ((3, 256), True, True), ((1, 1), False, True)]
)
def test_the_high_precision_kernel_also_quantizes_its_results(loss_device, shape, packed, pow2, backward):
    gate, up, grad = (3 * torch.randn(shape, device=loss_device).bfloat16() for _ in range(3))
    grad, quantizer = grad if backward else None, ql.SubchannelQuantizer(pow2=pow2)
    product, *gradients = gated_high_precision(gate, up, grad, "silu")[0]
    inputs = (torch.cat([gate, up], 1), None) if packed else (gate, up)
    results, operands = gated_high_precision(*inputs, grad, "silu", quantizer)
    torch.testing.assert_close(
        results, [product, *([torch.cat(gradients, 1)] if packed and backward else gradients)], atol=0, rtol=0
    )
    for operand, values in zip(operands, results[1:] or results, strict=True):
        assert_same_bytes(operand, reference_quantize(values, quantizer))
    assert gated_high_precision(*inputs, grad, "silu", ql.BlockQuantizer())[1] == [None] * len(operands)
