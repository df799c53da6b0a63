"""cuBLASLt's C interface gives what PyTorch's call of it gives."""

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from tests.support.data import ROWS, TILES, varied
from tests.support.targets import skip_if_refused


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(16, 16, 128), (272, 400, 640), (2064, 2048, 6144), (128, 256, 16384)], ids=str)
@pytest.mark.parametrize("quantizers", [(ROWS, TILES), (TILES, ROWS), (ROWS, ROWS)], ids=["tiled b", "tiled a", "rows"])
@pytest.mark.parametrize(
    ("dtype", "has_bias"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, False)]
)
def test_it_equals_scaled_mm(sizes, quantizers, dtype, has_bias):
    a, b = (q.quantize(torch.randn(rows, sizes[2], device="cuda")) for q, rows in zip(quantizers, sizes, strict=False))
    skip_if_refused(a, b, "cublaslt")
    bias = varied(1, sizes[1], dtype, "cuda")[0] if has_bias else None
    kinds = [F.ScalingType.BlockWise128x128 if q is TILES else F.ScalingType.BlockWise1x128 for q in quantizers]
    scales = a._scale.t(), kinds[0], b._scale.t(), kinds[1]
    expected = F.scaled_mm(a._data, b._data.t(), *scales, bias=bias, output_dtype=dtype)
    epilogue = ql.Bias(bias) if has_bias else None
    assert torch.equal(ql.gemm(a, b, out_dtype=dtype, epilogue=epilogue, backend="cublaslt"), expected)
