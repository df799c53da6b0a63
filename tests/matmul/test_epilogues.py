"""Options, edges and misuse of the epilogues. The support matrix's tests cover their plain forms."""

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.formats import SUBCHANNEL, TILE
from quantlib.matmul.epilogues import EpilogueArgs, add_outer, low_rank
from quantlib.matmul.op import dispatch_and_run, run_gemm
from quantlib.matmul.problem import DynamicBounds
from tests.support.data import ROWS, TILES, assert_all_equal, assert_within, exact_product, small_integers

FLOAT32 = {"out_dtype": torch.float32}


def exact_operands(device, m=70, n=136, k=200):
    """Operands whose product is exact and of order 1, and that product."""
    a, b = small_integers(m, k, SUBCHANNEL, device=device), small_integers(n, k, TILE, device=device)
    a.scale.mul_(2**-8)
    return a, b, exact_product(a, b)[0]


@pytest.mark.ragged
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_both_forms_of_gelu(device, approximate):
    a, b, product = exact_operands(device)
    out = ql.gemm(a, b, epilogue=ql.Gelu(approximate=approximate), **FLOAT32)
    assert_within(out, F.gelu(product, approximate=approximate), 1e-5)

    z = (3 * torch.randn(136, 70, device=device)).T.double().requires_grad_()
    (expected,) = torch.autograd.grad(F.gelu(z, approximate=approximate), z, product)
    out = ql.gemm(a, b, epilogue=ql.DGelu(z.float(), approximate=approximate), **FLOAT32)
    assert_within(out, expected, 1e-5 * product.abs())


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 5, 130), (5, 0, 130), (5, 7, 0), (1, 1, 1), (261, 137, 130), (9, 70, 2100)]
)
def test_every_epilogue_at_the_edges(device, m, n, k):
    a, b, product = exact_operands(device, m, n, k)
    bias, start = torch.randn(n, device=device), torch.randn(m, n, device=device)
    before, column_sums, row_sums = (torch.full(shape, torch.nan, device=device) for shape in ((m, n), (n,), (m,)))

    assert_within(ql.gemm(a, b, epilogue=ql.Bias(bias.bfloat16())), product + bias.bfloat16(), 0)
    ql.gemm(a, b, epilogue=ql.Gelu(bias, before))
    assert_within(before, product + bias, 0)
    ql.gemm(a, b, epilogue=ql.DGelu(torch.zeros_like(start), column_sums))
    assert_within(column_sums, product.sum(0) / 2, 0)
    ql.gemm(a, b, epilogue=ql.BiasGrad(row_sums))
    assert_within(row_sums, a.dequantize(torch.float64).sum(1), 0)
    total = start.clone()
    assert ql.gemm(a, b, epilogue=ql.Accumulate(total)) is total
    assert_within(total, product + start, 0)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("m", "n", "rank", "dtype"),
    [
        (1, 1, 1, torch.bfloat16),
        (261, 137, 16, torch.bfloat16),
        (70, 136, 24, torch.half),
        (130, 8, 136, torch.bfloat16),
    ],
)
def test_a_low_rank_product_is_added_exactly(device, m, n, rank, dtype):
    a, b, product = exact_operands(device, m, n, 130)
    left, right, bias = (torch.randint(-3, 4, shape, device=device).to(dtype) for shape in ((m, rank), (n, rank), (n,)))
    expected = product + left.double() @ right.double().T
    assert_within(run_gemm(a, b, low_rank(left, right, bias), torch.float32, None), expected + bias, 0)
    assert_within(run_gemm(a, b, low_rank(left, right), dtype, None), expected, 0)
    for kind in (dtype, torch.float32):
        residual = torch.randint(-99, 99, (m, n), device=device).to(kind)
        result = run_gemm(a, b, low_rank(left, right)._replace(residual=residual), kind, None)
        assert_within(result, expected + residual, 0)


@pytest.mark.ragged
@pytest.mark.parametrize("view", [slice(1, 129), slice(0, 256, 2)], ids=["misaligned", "strided"])
def test_a_bias_may_be_any_view_of_a_parameter(device, view):
    a, b, product = exact_operands(device, n=128)
    bias = torch.randn(256, device=device, dtype=torch.bfloat16, requires_grad=True)[view]
    out = ql.gemm(a, b, epilogue=ql.Bias(bias))
    assert not out.requires_grad
    assert_within(out, product + bias.detach(), 0)


@pytest.mark.ragged
def test_matrices_may_be_misaligned_after_aligned_ones(device):
    a, b, product = exact_operands(device, m=130)
    for offset in (0, 1, 0):
        flat = torch.zeros(product.numel() + 1, device=device, dtype=torch.bfloat16)
        matrix = flat[offset : offset + product.numel()].view_as(product)
        assert_within(ql.gemm(a, b, epilogue=ql.DGelu(matrix)), product / 2, 0)
        assert_within(ql.gemm(a, b, epilogue=ql.Accumulate(matrix)), product, 0)
        ql.gemm(a, b, epilogue=ql.Gelu(pre_activation=matrix.fill_(torch.nan)))
        assert_within(matrix, product, 0)
        assert flat[offset - 1] == 0


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_and_its_slope_over_the_whole_range(device, approximate):
    z = torch.cat([torch.linspace(-9, 9, 500), torch.tensor([-1e6, -40, 0, 40, 1e6, torch.nan])]).to(device)
    one = ROWS.quantize(torch.ones(1, 1, device=device))
    zeros, ones = (TILES.quantize(torch.full((len(z), 1), value, device=device)) for value in (0.0, 1.0))
    wide, close = z.double()[None], {"atol": 1e-6, "rtol": 1e-6, "equal_nan": True, "check_dtype": False}
    out = ql.gemm(one, zeros, epilogue=ql.Gelu(z, approximate=approximate), **FLOAT32)
    torch.testing.assert_close(out, F.gelu(wide, approximate=approximate), **close)
    out = ql.gemm(one, ones, epilogue=ql.DGelu(z[None], approximate=approximate), **FLOAT32)
    slope = torch.ops.aten.gelu_backward(torch.ones_like(wide), wide, approximate=approximate)
    torch.testing.assert_close(out, slope, **close | {"atol": 1e-5})


def test_a_remembered_launch_is_not_reused_for_another_dtype(device):
    a, b, product = exact_operands(device)
    for dtype in (torch.float32, torch.bfloat16, None, torch.float32):
        before = dtype and torch.zeros_like(product, dtype=dtype)
        assert_within(ql.gemm(a, b, epilogue=ql.Gelu(pre_activation=before)), F.gelu(product), 1e-5)
        if dtype:
            assert_within(before, product, 0)


def test_extra_results_have_the_leading_axes_of_a(device):
    a, b, product = exact_operands(device, m=12)
    a = ql.QuantizedTensor.from_parts(a.data.view(3, 4, 200), a.scale, a.block)
    total, sums = torch.zeros(3, 4, 136, device=device), torch.zeros(3, 4, device=device)
    ql.gemm(a, b, epilogue=ql.Accumulate(total))
    ql.gemm(a, b, epilogue=ql.BiasGrad(sums))
    assert_all_equal([total, sums], [product.float().view(3, 4, 136), a.dequantize().sum(-1)])


@pytest.mark.ragged
@pytest.mark.parametrize("live", [0, 256])
@pytest.mark.parametrize(("n", "dtype"), [(136, torch.bfloat16), (137, torch.float32)], ids=str)
def test_an_outer_product_is_added_even_if_no_term_is_live(device, n, dtype, live):
    a, b, _ = exact_operands(device, 200, n)
    a.data.view(torch.uint8)[:, live:] = 0
    rows, columns, total = (torch.randint(-4, 5, shape, device=device).float() for shape in ((200,), (n,), (200, n)))
    expected = exact_product(a, b)[0] + torch.outer(rows, columns)
    bounds = DynamicBounds(k=torch.tensor(live, dtype=torch.int32, device=device))
    for start, sum_ in ((None, expected), (total.to(dtype), expected + total)):
        assert torch.equal(dispatch_and_run(a, b, add_outer(rows, columns, start), dtype, None, bounds), sum_.to(dtype))


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(device):
    a, b, product = exact_operands(device)
    saved = torch.ones_like(product, dtype=torch.float32)
    loss = (saved * torch.ones((), device=device, requires_grad=True)).sum()
    ql.gemm(a, b, epilogue=ql.Accumulate(saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_epilogues_compile_with_and_without_written_tensors(real_device):
    def run(x, w, total, before):
        a, b = ROWS.quantize(x), TILES.quantize(w)
        ql.gemm(a, b, epilogue=ql.Accumulate(total))
        out = ql.gemm(a, b, epilogue=ql.Gelu(pre_activation=before))
        return out, ql.gemm(a, b, epilogue=ql.Gelu()), ql.gemm(a, b, epilogue=ql.DGelu(before)), total, before

    inputs = [torch.randn(shape, device=real_device) for shape in ((7, 200), (24, 200), (7, 24), (7, 24))]
    copies = [tensor.clone() for tensor in inputs]
    out = torch.compile(run, fullgraph=True)(*copies)[:3]
    assert_all_equal([*out, *copies[2:]], run(*inputs))


@pytest.mark.usefixtures("no_launches")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epilogue": ql.Bias(torch.ones(70))}, ValueError, r"Bias.bias has shape \(70,\).*needs \(136,\)"),
        ({"epilogue": ql.Bias(None)}, TypeError, "Bias.bias must be a torch.Tensor"),
        ({"epilogue": ql.Bias(torch.ones(136, device="meta"))}, ValueError, "is on meta"),
        ({"epilogue": ql.Gelu(torch.ones(136, dtype=torch.int64))}, TypeError, "Gelu.bias is torch.int64"),
        ({"epilogue": ql.Gelu(approximate="sigmoid")}, ValueError, "approximate is 'sigmoid'"),
        ({"epilogue": ql.DGelu(torch.ones(136, 70))}, ValueError, "DGelu.pre_activation has shape"),
        ({"epilogue": ql.BiasGrad(torch.ones(136))}, ValueError, r"needs \(70,\)"),
        ({"epilogue": ql.Accumulate(torch.ones(136, 70).T)}, ValueError, "must be contiguous"),
        ({"epilogue": ql.Accumulate(torch.ones(70, 136, requires_grad=True))}, ValueError, "requires grad"),
        ({"epilogue": ql.Accumulate(torch.ones(70, 136).half()), **FLOAT32}, ValueError, "Leave out_dtype unset"),
        ({"epilogue": [ql.Gelu()]}, TypeError, "epilogue is a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_epilogues_are_refused_before_any_launch(options, error, message):
    with pytest.raises(error, match=message):
        ql.gemm(*exact_operands("cpu")[:2], **options)


def test_an_extent_leaves_the_epilogue_in_place(device):
    a, b, product = exact_operands(device)
    bounds = DynamicBounds(rows=torch.tensor(70, dtype=torch.int32, device=device))
    out = dispatch_and_run(a, b, EpilogueArgs("Gelu"), torch.float32, None, bounds)
    assert_within(out, F.gelu(product), 1e-5)
