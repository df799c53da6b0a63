"""Every cell of the support matrix: an accepted one computes the right result, and a refused one raises."""

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.formats import E4M3, E5M2, MX, ROW, SUBCHANNEL, TENSOR, TILE, block_name
from quantlib.launch import launches
from quantlib.matmul.dispatch import BACKENDS, explain
from quantlib.matmul.problem import SCALING_PAIRS
from tests.support.cells import cells
from tests.support.data import KINDS, assert_within, exact_product, label, varied
from tests.support.targets import A100, GPUS, MI300, pretend

M, N, K = 130, 136, 200
# A pair of scalings is refused before its epilogue is looked at.
CELLS = [cell for cell in cells(M, N, K) if cell.blocks in SCALING_PAIRS or cell.epilogue is None]
# To the Triton kernels, the coarse pairs are one.
KERNEL_CELLS = [
    cell for cell in CELLS if not cell.coarse or (cell.blocks, cell.dtypes) == ((ROW, TENSOR), (E5M2, E4M3))
]


def cell_id(cell):
    return "-".join([*map(block_name, cell.blocks), *map(label, (*cell.dtypes, *cell[5:]))])


def operands(cell, device):
    kinds = [KINDS[block] for block in cell.blocks]
    return [
        kind(dtype=dtype).quantize(varied(rows, K, device=device, spread=1.5) / 4)
        for kind, dtype, rows in zip(kinds, cell.dtypes, cell[:2], strict=True)
    ]


def specification(cell, a, b):
    """The cell's epilogue, its expected (result, slack), and the same for any extra tensor that it fills."""
    product, slack = exact_product(a, b)
    noise, bias = torch.randn_like(product).to(cell.out_dtype), torch.randn_like(product[0]).to(cell.bias_dtype)
    if cell.epilogue == "Bias":
        return ql.Bias(bias), (product + bias, slack), None
    if cell.epilogue == "Gelu":
        before = product + bias
        return ql.Gelu(bias, noise), (F.gelu(before), 1.2 * slack + 1e-6), (noise, before, slack)
    if cell.epilogue == "DGelu":
        z = noise.double().requires_grad_()
        (result,) = torch.autograd.grad(F.gelu(z), z, product)
        sums = torch.full((N,), torch.nan, device=a.device)
        return ql.DGelu(noise, sums), (result, 1.2 * slack), (sums, result.sum(0), 1.2 * slack.norm(dim=0))
    if cell.epilogue == "BiasGrad":
        sums, left = torch.full((cell.m,), torch.nan, device=a.device), a.dequantize(torch.float64)
        return ql.BiasGrad(sums), (product, slack), (sums, left.sum(1), 1e-6 * left.abs().sum(1))
    if cell.epilogue == "Accumulate":
        return ql.Accumulate(noise), (product + noise, slack), (noise, product + noise, slack)
    return None, (product, slack), None


def check_cell(cell, device, backend):
    a, b = operands(cell, device)
    epilogue, expected, extra = specification(cell, a, b)
    arguments = {"epilogue": epilogue, "out_dtype": cell.out_dtype, "backend": backend}
    explanation, before = ql.explain_gemm(a, b, **arguments), launches.copy()
    if explanation.backend is None:
        with pytest.raises(ql.UnsupportedError) as unsupported_reason:
            ql.gemm(a, b, **arguments)
        assert explanation.refusals[backend] in str(unsupported_reason.value)
        assert launches == before
        return
    out = ql.gemm(a, b, **arguments)
    assert launches - before == {backend: 1}
    assert out.dtype == cell.out_dtype
    assert out.is_contiguous()
    assert_within(out, *expected)
    if extra is not None:
        assert_within(*extra)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cell", CELLS, ids=cell_id)
def test_cell(cell, backend, device):
    check_cell(cell, device, backend)


@pytest.mark.parametrize("cell", KERNEL_CELLS, ids=cell_id)
@pytest.mark.sweep
def test_cell_with_the_default_config(untuned_device, cell):
    check_cell(cell, untuned_device, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS, ids=cell_id)
def test_cell_with_few_rows(cell):
    check_cell(cell._replace(m=9), "cuda", "triton")


def test_the_matrix_is_the_promised_one():
    """Spelled out apart from the backends, so that one which starts refusing everything cannot pass."""
    for cell in cells(4096, 4096, 4096):
        (coarse, other_coarse), (mx, other_mx) = ([b in kinds for b in cell.blocks] for kinds in ((ROW, TENSOR), [MX]))
        paired = cell.blocks != (TILE, TILE) and (coarse, mx) == (other_coarse, other_mx)
        plain_bias = cell.epilogue == "Bias" and cell.bias_dtype == cell.out_dtype != torch.float32
        vendor = cell.dtypes.count(E5M2) <= coarse and (cell.epilogue is None or plain_bias)
        cutlass = cell.blocks == (TENSOR, TENSOR) or (cell.dtypes[1] == E4M3 and cell.out_dtype == torch.bfloat16)
        on_ada = "cublaslt" if vendor and coarse and cutlass else "triton"
        on_blackwell = "cublaslt" if vendor and mx else on_ada
        other_triton = GPUS["sm_90"]._replace(triton=(3, 99))
        otherwise = "cublaslt" if vendor and not mx else "triton"
        gluon = not mx and (cell.blocks[0] == SUBCHANNEL or not vendor)
        expected = {GPUS["sm_90"]: "hopper" if gluon else otherwise, other_triton: otherwise, A100: None, MI300: None}
        expected |= {GPUS["sm_89"]: None if mx else on_ada, GPUS["sm_89"]._replace(triton=(3, 8)): on_ada}
        expected |= {GPUS[arch]: on_blackwell for arch in ("sm_100", "sm_110", "sm_120")} | {GPUS["gfx950"]: "triton"}
        expected |= {other_triton._replace(cuda=(12, 8)): "triton", ql.target.Target("cpu"): "reference"}
        for target, backend in expected.items():
            assert explain(cell, target, None).backend == (backend if paired else None)
            assert explain(cell, target, "reference").backend == ("reference" if paired else None)


@pytest.mark.parametrize(
    ("sizes", "backend"),
    [((1024, 1024, 512), "triton"), ((1024, 1024, 513), "cublaslt"), ((1025, 1024, 8), "cublaslt")],
)
def test_small_products_take_the_cheaper_launch_unless_a_backend_is_named(sizes, backend):
    cell = next(cells(*sizes))
    assert [explain(cell, GPUS["sm_90"], name).backend for name in (None, "cublaslt")] == [backend, "cublaslt"]


@pytest.mark.parametrize(
    ("sizes", "plain", "accumulating"),
    [
        ((16383, 4096, 4096), "hopper", "hopper"),
        ((8192, 8190, 2048), "cublaslt", "hopper"),  # Rows of the output are misaligned.
        ((3072, 3072, 8192), "cublaslt", "hopper"),  # 2.2 waves
        ((1536, 1792, 8192), "cublaslt", "hopper"),  # 0.64 waves
        ((1536, 1536, 8192), "hopper", "hopper"),  # Narrow tiles fill one wave.
        ((2048, 2560, 4096), "hopper", "hopper"),  # They fill two.
        ((65536, 16, 4096), "cublaslt", "hopper"),  # The tiles are mostly empty.
        ((256, 4096, 4096), "cublaslt", "triton"),
        ((12608, 4096, 4096), "hopper", "hopper"),  # Wide tiles fill 12 waves, where tall ones would start a 13th.
        ((12736, 4096, 1024), "hopper", "hopper"),  # With a short K its lead covers a wave.
        ((1, 28672, 8192), "triton", "triton"),
        ((64, 14336, 4096), "triton", "triton"),
        ((128, 4096, 4096), "triton", "triton"),
        ((48, 28672, 8192), "cublaslt", "triton"),  # The few-row kernel would need a second wave.
        ((128, 14336, 4096), "cublaslt", "triton"),
    ],
)
def test_our_kernels_are_chosen_only_where_they_win(sizes, plain, accumulating):
    cell = next(cells(*sizes))._replace(blocks=(SUBCHANNEL, TILE))
    assert explain(cell, GPUS["sm_90"], None).backend == plain
    assert explain(cell._replace(epilogue="Accumulate"), GPUS["sm_90"], None).backend == accumulating


@pytest.mark.usefixtures("no_launches")
def test_a_refusal_names_the_way_out():
    a, b = operands(CELLS[0], "cpu")
    message = 'backend "cublaslt" cannot fuse Gelu. Use backend="triton", or leave backend unset.'
    with pretend(GPUS["sm_90"]), pytest.raises(ql.UnsupportedError, match=message):
        ql.gemm(a, b, epilogue=ql.Gelu(), backend="cublaslt")
    every_reason = r'(?s)cublaslt has .* Hopper.*triton needs a GPU with FP8.*only with backend="reference"'
    with pretend(A100), pytest.raises(ql.UnsupportedError, match=every_reason):
        ql.gemm(a, b)
