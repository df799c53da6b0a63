import dataclasses

import pytest
import torch

import quantlib as ql
from quantlib.formats import E5M2
from quantlib.quantize.op import quantize_buffers
from tests.support.data import ROWS, TILES, assert_same_bytes, label, varied
from tests.support.targets import A100, GPUS, MI300, pretend


@pytest.mark.parametrize("quantizer", [ROWS, TILES], ids=label)
@pytest.mark.parametrize("shape", [(), (200,), (3, 50, 200), (2, 0, 200), (2, 3, 4, 5)], ids=str)
def test_leading_axes_count_as_rows(real_device, shape, quantizer):
    x = torch.randn(shape, device=real_device)
    matrix = x.reshape(x.shape[:-1].numel(), shape[-1] if shape else 1)
    q, transposed = quantizer.quantize_with_transpose(x)
    assert q.data.shape == x.shape
    assert torch.equal(q.dequantize(), quantizer.quantize(matrix).dequantize().view(shape))
    assert_same_bytes(transposed, quantizer.quantize(matrix.T))


def test_a_permuted_3d_input(real_device):
    x = varied(60, 140, device=real_device).view(3, 20, 140).permute(2, 0, 1)
    assert_same_bytes(ROWS.quantize(x), ROWS.quantize(x.contiguous()))


def test_the_result_carries_no_autograd_history(real_device):
    q = ROWS.quantize(torch.randn(4, 4, device=real_device, requires_grad=True))
    assert not q.data.requires_grad
    assert not q.scale.requires_grad


def test_quantizers_are_frozen_values():
    assert len({ROWS, ql.SubchannelQuantizer(), TILES, ql.BlockQuantizer(pow2=False)}) == 3
    assert dataclasses.replace(ROWS, dtype=E5M2).quantize(torch.ones(1)).dtype == E5M2
    with pytest.raises(dataclasses.FrozenInstanceError):
        ROWS.pow2 = False


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ROWS.quantize(torch.ones(2, 2, dtype=torch.int32)), TypeError, "x is torch.int32.*Cast it"),
        (lambda: ROWS.quantize(torch.ones(2, 2, dtype=torch.float64)), TypeError, "x is torch.float64"),
        (lambda: ROWS.quantize(torch.ones(2, 2).to(E5M2)), TypeError, "x is torch.float8_e5m2"),
        (lambda: ROWS.quantize_with_transpose([1.0]), TypeError, "must be a torch.Tensor, not list"),
        (lambda: ROWS.quantize(torch.eye(2).to_sparse()), TypeError, "must be dense"),
        (lambda: ql.BlockQuantizer(dtype=torch.int8), ValueError, "dtype is torch.int8"),
        (lambda: ql.BlockQuantizer(pow2="no"), TypeError, "pow2 is 'no'"),
        (ql.Quantizer, TypeError, "base class"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("target", "message"),
    [(A100, "not A100"), (MI300, "not MI300X"), (GPUS["sm_90"]._replace(triton=()), "pip install triton")],
)
def test_a_gpu_that_cannot_run_the_kernel_is_told_the_way_out(target, message):
    with pretend(target), pytest.raises(ql.UnsupportedError, match=rf"{message}.*fp8_recipe\(enabled=False\)"):
        ROWS.quantize(torch.ones(2, 2))


def test_the_fake_describes_the_op(real_device):
    arguments = varied(130, 200, device=real_device), ROWS._scheme, TILES._scheme
    fake = quantize_buffers(arguments[0].to("meta"), *arguments[1:])
    assert [(t.shape, t.stride(), t.dtype) for t in fake] == [
        (t.shape, t.stride(), t.dtype) for t in quantize_buffers(*arguments)
    ]
