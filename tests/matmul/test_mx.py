"""MXFP8 with the epilogues that only layers use, with bounds and in groups. The support matrix has the rest."""

import pytest
import torch

import quantlib as ql
from quantlib.formats import E4M3, E5M2, MX, SUBCHANNEL, TILE
from quantlib.matmul.epilogues import NO_EPILOGUE, add_outer, add_residual, low_rank
from quantlib.matmul.op import dispatch_and_run
from quantlib.matmul.problem import DynamicBounds
from quantlib.tensor import as_mx
from tests.support.data import MXFP8, assert_within, exact_product, small_integers
from tests.support.groups import offsets_of, poisoned_results, spans

pytestmark = pytest.mark.ragged
LENGTHS = (0, 3, 130, 0, 1)


def test_the_layers_epilogues_and_bounds(loss_device):
    a, b = (small_integers(rows, 270, MX, device=loss_device) for rows in (130, 136))
    left, right, start = (
        torch.randint(-2, 3, s, device=loss_device).float() for s in ((130, 16), (136, 16), (130, 136))
    )
    product, sums = exact_product(a, b)[0], torch.full((130,), torch.nan, device=loss_device)
    for epilogue, added in (
        (add_residual(start, right[:, 0]), start + right[:, 0]),
        (low_rank(left.bfloat16(), right.bfloat16()), left @ right.T),
        (add_outer(left[:, 0], right[:, 0], start.clone()), start + left[:, :1] * right[:, 0]),
    ):
        assert torch.equal(dispatch_and_run(a, b, epilogue, torch.float32, None).double(), product + added)
    ql.gemm(a, b, epilogue=ql.BiasGrad(sums))
    assert torch.equal(sums, a.dequantize().sum(1))
    a.data.view(torch.uint8)[:, 128:] = 0
    bounds = DynamicBounds(*[torch.tensor(128, dtype=torch.int32, device=loss_device)] * 2)
    out = dispatch_and_run(a, b, NO_EPILOGUE, torch.float32, None, bounds)
    assert torch.equal(out[:128].double(), exact_product(a, b)[0][:128])


@pytest.mark.parametrize(("n", "k", "dtype"), [(128, 130, E4M3), (20, 40, E5M2), (0, 8, E4M3), (8, 0, E4M3)])
def test_grouped_rows_are_exact_and_the_rest_is_zero(loss_device, n, k, dtype):
    a, b = small_integers(sum(LENGTHS) + 9, k, MX, dtype, loss_device), small_integers(5 * n, k, MX, device=loss_device)
    b = ql.QuantizedTensor.from_parts(b.data.unflatten(0, (5, n)), b.scale, MX)
    a.data.view(torch.uint8)[-9:] = 0x7F
    expected = [a.dequantize()[span] @ matrix.T for span, matrix in zip(spans(LENGTHS), b.dequantize(), strict=True)]
    with poisoned_results():
        out = ql.grouped_gemm(a, b, offsets_of(LENGTHS, loss_device), out_dtype=torch.float32)
    assert torch.equal(out, torch.cat([*expected, out.new_zeros(9, n)]))


def test_grouped_terms_are_exact_and_an_empty_group_is_zero(loss_device):
    g, x = (small_integers(width, 140, MX, device=loss_device).dequantize().T for width in (130, 24))
    offsets = offsets_of(LENGTHS, loss_device)
    with poisoned_results():
        out = ql.grouped_gemm(*(ql.quantize_groups(matrix, offsets, MXFP8) for matrix in (g, x)), offsets)
    assert_within(out, torch.stack([g[span].double().T @ x[span].double() for span in spans(LENGTHS)]), 0)


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3)], ids=["E4M3", "mixed"])
def test_on_blackwell_float32_scales_keep_their_values(blackwell_device, dtypes):
    a, b = (
        small_integers(130, 300, SUBCHANNEL, dtypes[0], blackwell_device),
        small_integers(136, 300, TILE, dtypes[1], blackwell_device),
    )
    assert torch.equal(ql.gemm(as_mx(a), as_mx(b), out_dtype=torch.float32).double(), exact_product(a, b)[0])
    a.scale.mul_(1.5)
    b.scale.mul_(0.625)
    assert torch.equal(ql.gemm(a, b, out_dtype=torch.float32).double(), exact_product(a, b)[0])
