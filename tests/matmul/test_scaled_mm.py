"""What "cublaslt" hands to `F.scaled_mm` on Ada and Blackwell."""

import copy

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.formats import MX, ROW, TENSOR, block_name
from quantlib.matmul.dispatch import explain
from tests.matmul.test_support_matrix import cell_id, operands, specification
from tests.support.cells import cells
from tests.support.data import assert_within, exact_product, relative_error, small_integers, varied
from tests.support.scaled_mm import simulated_scaled_mm
from tests.support.targets import GPUS, pretend
from tests.support.training import step

B200 = GPUS["sm_100"]._replace(verified=True)
CELLS = [cell for cell in cells(130, 136, 200) if explain(cell, B200, "cublaslt").backend]


@pytest.mark.parametrize("cell", CELLS, ids=cell_id)
def test_each_cell_that_it_takes(cell):
    a, b = operands(cell, "cpu")
    epilogue, expected, _ = specification(cell, a, b)
    with pretend(B200), simulated_scaled_mm() as calls:
        out = ql.gemm(a, b, epilogue=epilogue, out_dtype=cell.out_dtype, backend="cublaslt")
    assert (calls.call_count, out.dtype, out.is_contiguous()) == (1, cell.out_dtype, True)
    assert_within(out, *expected)


@pytest.mark.parametrize("block", [MX, ROW, TENSOR], ids=block_name)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (257, 128, 130), (128, 300, 640)])
def test_any_size(block, m, n, k):
    a, b = small_integers(m, k, block), small_integers(n, k, block)
    with pretend(B200), simulated_scaled_mm():
        assert torch.equal(ql.gemm(a, b, backend="cublaslt"), exact_product(a, b)[0].bfloat16())


@pytest.mark.skipif(not hasattr(torch._meta_registrations, "_check_scaled_mm_sizes_v2"), reason="its checks are in C++")
@pytest.mark.parametrize("block", [MX, ROW, TENSOR], ids=block_name)
def test_pytorchs_own_checks_pass(block):
    a, b = small_integers(130, 200, block), small_integers(136, 200, block)
    with pretend(B200), simulated_scaled_mm() as calls:
        ql.gemm(a, b, backend="cublaslt")
    with torch._subclasses.FakeTensorMode():

        def on_gpu(x):
            is_tensor = isinstance(x, torch.Tensor)
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") if is_tensor else x

        arguments, options = [on_gpu(x) for x in calls.call_args.args], calls.call_args.kwargs
        assert F.scaled_mm(*arguments, **options).shape == (144, 144)
        arguments[2] = on_gpu(torch.empty(7, 1, dtype=arguments[2].dtype))
        with pytest.raises(RuntimeError, match=r"(?i)scal"):
            F.scaled_mm(*arguments, **options)


@pytest.mark.parametrize("recipe", [ql.BlockScaling(), ql.MXScaling()], ids=["default", "mx"])
def test_a_layers_three_products_on_blackwell(blackwell_device, recipe):
    layer, x = ql.Linear(144, 136, dtype=torch.bfloat16, recipe=recipe), varied(130, 144, torch.bfloat16)
    with pretend(ql.target.Target("cpu")):
        expected = step(copy.deepcopy(layer), x)
    with pretend(B200._replace(sms=1, triton=(3, 99))), simulated_scaled_mm() as calls:
        actual = step(layer.to(blackwell_device), x.to(blackwell_device))
    assert [call.args[3] for call in calls.call_args_list] == [F.ScalingType.BlockWise1x32] * 3
    assert max(relative_error(got.cpu(), wanted) for got, wanted in zip(actual, expected, strict=True)) < 1e-3
