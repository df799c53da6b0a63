"""The "triton" backend's kernels for up to 128 rows. The other GEMM tests cover small K."""

import pytest
import torch

import quantlib as ql
from quantlib.formats import SUBCHANNEL, TILE
from quantlib.launch import intercept_launches
from quantlib.matmul.epilogues import low_rank
from quantlib.matmul.op import run_gemm
from quantlib.matmul.stacked import gemm_stacked
from tests.support.data import exact_product, small_integers
from tests.support.targets import GPUS, pretend


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 200, 2049), (16, 65, 3000), (17, 130, 2048), (33, 64, 9000), (65, 7, 2200), (128, 70, 2100)]
)
def test_a_split_sum_takes_every_term_once(kernel_device, m, n, k):
    a, b = small_integers(m, k, SUBCHANNEL, device=kernel_device), small_integers(n, k, TILE, device=kernel_device)
    assert torch.equal(ql.gemm(a, b, out_dtype=torch.float32, backend="triton").double(), exact_product(a, b)[0])


@pytest.mark.ragged
@pytest.mark.parametrize(("m", "n", "k", "rank"), [(1, 200, 2049, 4), (17, 70, 300, 40)])
def test_a_low_rank_product_is_added_once(kernel_device, m, n, k, rank):
    a, b = small_integers(m, k, SUBCHANNEL, device=kernel_device), small_integers(n, k, TILE, device=kernel_device)
    left, right = (torch.randint(-3, 4, (rows, rank), device=kernel_device).half() for rows in (m, n))
    residual = torch.randint(-99, 99, (m, n), device=kernel_device).half()
    result = run_gemm(a, b, low_rank(left, right)._replace(residual=residual), torch.float32, "triton")
    assert torch.equal(result.double(), exact_product(a, b)[0] + left.double() @ right.double().T + residual)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("m", "heights", "k"), [(1, (256, 128, 128), 2049), (20, (128, 256), 200), (130, (128, 128), 128)], ids=str
)
def test_stacked_weights_give_their_products_side_by_side(loss_device, m, heights, k):
    a, bias = (
        small_integers(m, k, SUBCHANNEL, device=loss_device),
        torch.arange(sum(heights), device=loss_device).float(),
    )
    weights = [small_integers(n, k, TILE, device=loss_device) for n in heights]
    expected = torch.cat([exact_product(a, b)[0] for b in weights], 1) + bias
    assert torch.equal(gemm_stacked(a, weights, bias, torch.float32).double(), expected)


@pytest.mark.parametrize(
    ("m", "n", "k", "kernels"),
    [
        (128, 256, 1024, ["small_m_kernel"]),
        (128, 256, 2048, ["small_m_kernel", "sum_parts_kernel"]),
        (1, 9000, 2048, ["small_m_kernel"]),
        (129, 256, 2048, ["gemm_kernel"]),
    ],
)
def test_only_a_long_sum_with_few_tiles_is_split(m, n, k, kernels):
    pytest.importorskip("triton")
    a, b, requests = small_integers(m, k, SUBCHANNEL), small_integers(n, k, TILE), []
    with pretend(GPUS["sm_90"]), intercept_launches(requests.append):
        ql.gemm(a, b, backend="triton")
    assert [request.launch.kernel.__name__ for request in requests] == kernels
