"""Sizes, scales and special values, on every backend."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantlib as ql
from quantlib.formats import E4M3, MX, ROW, SUBCHANNEL, TENSOR, TILE, block_name
from quantlib.launch import launches
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs, add_residual
from quantlib.matmul.op import dispatch_and_run
from quantlib.matmul.problem import SCALING_PAIRS, DynamicBounds
from tests.support.data import KINDS, ROWS, TILES, assert_within, exact_product, label, small_integers, varied
from tests.support.targets import skip_if_refused
from tests.support.tensor_core import truncation_bound

each_pair = pytest.mark.parametrize("pair", SCALING_PAIRS, ids=lambda pair: "-".join(map(block_name, pair)))
SIZES = [
    (0, 16, 128),
    (5, 0, 128),
    (5, 7, 0),
    (1, 1, 1),
    (1, 520, 712),
    (7, 712, 520),
    (5743, 24, 136),
    (129, 257, 130),
]


def quantized(pair, a, b):
    return KINDS[pair[0]]().quantize(a), KINDS[pair[1]]().quantize(b)


@pytest.mark.ragged
@each_pair
@pytest.mark.parametrize(("m", "n", "k"), [*SIZES, (256, 384, 128), (256, 384, 384), (256, 384, 640)])
def test_small_integers_multiply_exactly(device, pair, m, n, k):
    a, b = small_integers(m, k, pair[0], device=device), small_integers(n, k, pair[1], device=device)
    assert torch.equal(ql.gemm(a, b, out_dtype=torch.float32).double(), exact_product(a, b)[0])


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("device", ["hopper"], indirect=True)
@pytest.mark.parametrize("n", [64, 136, 256, 520, 640, 768])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_two_blocks_share_the_last_of_an_odd_number_of_tiles(device, n, dtype):
    a, b = small_integers(300, 600, SUBCHANNEL, device=device), small_integers(n, 600, TILE, device=device)
    total = torch.ones(300, n, dtype=dtype, device=device)
    with mock.patch("quantlib.matmul.backends.hopper.launch._is_wide", return_value=True):
        ql.gemm(a, b, epilogue=ql.Accumulate(total))
    assert torch.equal(total, (exact_product(a, b)[0] + 1).to(dtype))


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("device", ["hopper"], indirect=True)
@pytest.mark.parametrize("n", [8, 136, 160, 168, 520, 808])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_tiles_cover_every_column_with_its_own_scale(device, n, dtype):
    a, b = small_integers(300, 800, SUBCHANNEL, device=device), small_integers(n, 800, TILE, device=device)
    product, added = exact_product(a, b)[0], torch.randint(-8, 9, (301, n), device=device).to(dtype)
    epilogues = (NO_EPILOGUE, 0), (add_residual(added[1:], added[0]), added[1:] + added[0])
    with mock.patch("quantlib.matmul.backends.hopper.launch._NARROW_WAVE", 0):
        for epilogue, terms in epilogues:
            assert torch.equal(dispatch_and_run(a, b, epilogue, dtype, "hopper"), (product + terms).to(dtype))
        assert torch.equal(ql.gemm(a, b, out_dtype=dtype, epilogue=ql.Bias(added[0])), (product + added[0]).to(dtype))


@settings(max_examples=12)
@given(st.sampled_from(SCALING_PAIRS), st.integers(1, 300), st.integers(1, 300), st.integers(1, 700))
def test_every_element_is_within_its_bound(device, pair, m, n, k):
    torch.manual_seed(m + n + k)
    a, b = quantized(pair, varied(m, k, device=device), varied(n, k, device=device))
    expected, slack = exact_product(a, b)
    if device.type == "cuda" and MX not in pair:
        slack = truncation_bound(a, b)
    assert_within(ql.gemm(a, b, out_dtype=torch.float32), expected, slack)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "cublaslt", "triton"])
@each_pair
def test_the_sum_is_promoted_to_fp32_after_every_128_terms(pair, backend):
    a, b = quantized(pair, torch.randn(2304, 16384, device="cuda"), torch.randn(528, 16384, device="cuda"))
    skip_if_refused(a, b, backend)
    expected = exact_product(a, b)[0]
    error = ql.gemm(a, b, out_dtype=torch.float32, backend=backend) - expected
    assert error.norm() / expected.norm() < 3e-4  # One accumulator throughout gives 2e-3.


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cublaslt", "hopper"], indirect=True)
def test_a_tier_runs_the_backend_that_it_is_named_for(device, request):
    before = launches.copy()
    ql.gemm(small_integers(5, 7, SUBCHANNEL, device=device), small_integers(5, 7, TILE, device=device))
    assert launches - before == {request.node.callspec.params["device"]: 1}


def test_a_product_may_be_a_threads_first_work_on_the_device(real_device):
    a, b = small_integers(130, 200, SUBCHANNEL, device=real_device), small_integers(48, 200, TILE, device=real_device)
    total = torch.zeros(130, 48, device=real_device)
    ql.gemm(a, b, epilogue=ql.Accumulate(total))
    with ThreadPoolExecutor() as pool:
        pool.submit(ql.gemm, a, b, epilogue=ql.Accumulate(total)).result()
    assert torch.equal(total.double(), 2 * exact_product(a, b)[0])


@pytest.mark.ragged
def test_buffers_may_be_misaligned(device):
    """As after a saved-tensor hook that packs them into one flat tensor."""

    def shifted(buffer):
        return buffer.new_empty(buffer.numel() + 1)[1:].view(buffer.shape).copy_(buffer)

    a, b = small_integers(130, 200, SUBCHANNEL, device=device), small_integers(48, 200, TILE, device=device)
    moved = (ql.QuantizedTensor(shifted(q._data), shifted(q._scale), q.shape, q.block) for q in (a, b))
    assert torch.equal(ql.gemm(*moved, out_dtype=torch.float32).double(), exact_product(a, b)[0])


@pytest.mark.ragged
@pytest.mark.parametrize("live", [0, 128, 384, 640])
@pytest.mark.parametrize("block", [SUBCHANNEL, TILE], ids=block_name)
def test_an_extent_changes_nothing_that_matters(device, block, live):
    a, b = small_integers(520, 600, SUBCHANNEL, device=device), small_integers(40, 600, block, device=device)
    end = torch.tensor(live, dtype=torch.int32, device=device)
    out = dispatch_and_run(a, b, NO_EPILOGUE, torch.float32, None, DynamicBounds(rows=end))
    assert torch.equal(out[:live].double(), exact_product(a, b)[0][:live])
    a.data.view(torch.uint8)[:, live:] = 0
    total = dispatch_and_run(a, b, NO_EPILOGUE, torch.float32, None, DynamicBounds(k=end))
    dispatch_and_run(a, b, EpilogueArgs("Accumulate", aux_out=total), torch.float32, None, DynamicBounds(k=end))
    assert torch.equal(total.double(), 2 * exact_product(a, b)[0])


@pytest.mark.parametrize("pair", [pair for pair in SCALING_PAIRS if MX not in pair], ids=str)
def test_scales_need_not_be_powers_of_two(device, pair):
    a, b = small_integers(130, 256, pair[0], device=device), small_integers(140, 256, pair[1], device=device)
    unscaled = a.data.double() @ b.data.double().T
    a, b = (
        ql.QuantizedTensor.from_parts(q.data, torch.full_like(q.scale, scale), q.block)
        for q, scale in ((a, 1.5), (b, 0.003))
    )
    assert_within(ql.gemm(a, b, out_dtype=torch.float32), unscaled * 1.5 * 0.003, 1e-7)


@each_pair
def test_tiny_blocks_meet_huge_ones(device, pair):
    tiny, huge = torch.full((16, 128), 1e-38, device=device), torch.full((16, 128), 3e38, device=device)
    for inputs in ((tiny, huge), (huge, tiny)):
        a, b = quantized(pair, *inputs)
        out, backend = ql.gemm(a, b, out_dtype=torch.float32), ql.explain_gemm(a, b, out_dtype=torch.float32).backend
        first = inputs[1] if backend == "cublaslt" and ROW in pair else inputs[0]
        if first is huge and TILE not in pair and backend in ("cublaslt", "hopper") and out.isinf().all():
            continue  # The documented limit: they apply one operand's scale alone first.
        torch.testing.assert_close(out, torch.full_like(out, 3.0 * 128), rtol=0.07, atol=0)


@each_pair
def test_a_zero_row_gives_zeros(device, pair):
    x = varied(130, 200, device=device)
    x[3] = x[128:] = 0
    out = ql.gemm(*quantized(pair, x, varied(40, 200, device=device)))
    assert (out == 0).all(1).nonzero().flatten().tolist() == [3, 128, 129]
    assert bool(out.isfinite().all())


@each_pair
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.sweep
def test_inf_or_nan_reaches_exactly_the_outputs_that_read_its_block(device, pair, side, bad):
    inputs = [varied(260, 300, device=device), varied(260, 300, device=device)]
    expected = ql.gemm(*quantized(pair, *inputs))
    inputs[side][130, 299] = bad
    expected.narrow(side, *{TILE: (128, 128), TENSOR: (0, 260)}.get(pair[side], (130, 1))).fill_(math.nan)
    torch.testing.assert_close(ql.gemm(*quantized(pair, *inputs)), expected, rtol=0, atol=0, equal_nan=True)


def test_leading_axes_of_a_are_kept(device):
    x, b = varied(12, 200, device=device), TILES.quantize(varied(48, 200, device=device))
    flat = ql.gemm(ROWS.quantize(x), b)
    assert flat.dtype == torch.bfloat16
    assert torch.equal(ql.gemm(ROWS.quantize(x.view(3, 4, 200)), b), flat.view(3, 4, 48))
    assert torch.equal(ql.gemm(ROWS.quantize(x[0]), b), flat[0])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "cublaslt", "triton"])
@pytest.mark.parametrize(("n", "k"), [(128, 2**14), (2**14, 128)], ids=["operand", "output"])
def test_more_than_2_to_the_31_elements(backend, n, k):
    m, tail, b = (
        2**17 + 131,
        small_integers(131, k, SUBCHANNEL, device="cuda"),
        small_integers(n, k, TILE, device="cuda"),
    )
    skip_if_refused(tail, b, backend)
    data, scale = torch.zeros(m, k, dtype=E4M3, device="cuda"), torch.ones(m, k // 128, device="cuda")
    data[-131:], scale[-131:] = tail.data, tail.scale
    out = ql.gemm(ql.QuantizedTensor.from_parts(data, scale, SUBCHANNEL), b, backend=backend)
    assert torch.equal(out[-131:], exact_product(tail, b)[0].bfloat16())
    assert not out[:-131].any()
    del data, out
    torch.cuda.empty_cache()


A, B = ROWS.quantize(torch.ones(4, 200)), TILES.quantize(torch.ones(8, 200))


@pytest.mark.usefixtures("no_launches")
@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (A, TILES.quantize(torch.ones(8, 201)), {}, ValueError, r"\(4, 200\) and b \(8, 201\) differ in K"),
        (A, TILES.quantize(torch.ones(8, 200, device="meta")), {}, ValueError, "device cpu and b on meta"),
        (A, TILES.quantize(torch.ones(2, 8, 200)), {}, ValueError, r"b \(N, K\), not"),
        (B, B, {}, ql.UnsupportedError, "128x128 by 128x128.*SubchannelQuantizer"),
        (A, B, {"out_dtype": E4M3}, ql.UnsupportedError, "cannot write torch.float8_e4m3fn output"),
        (A, B, {"out_dtype": torch.int32}, ql.UnsupportedError, "cannot write torch.int32 output"),
        (A, B, {"out_dtype": "bf16"}, TypeError, "out_dtype is 'bf16'"),
        (A, B, {"backend": "cutlass"}, ValueError, "no backend 'cutlass'"),
        (A, B, {"backend": "triton"}, ql.UnsupportedError, 'not CPU. Use backend="reference"'),
        (torch.ones(4, 200, dtype=torch.int8), B, {}, TypeError, "a is a Tensor, but must be a QuantizedTensor"),
        (ql.QuantizedTensor(A.data, A.scale, A.shape, A.block), B, {}, ValueError, "from_parts"),
        (ql.QuantizedTensor(A._data, A._scale, A.shape, (1, 64)), B, {}, ValueError, r"block \(1, 64\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_launch(a, b, options, error, message):
    with pytest.raises(error, match=message):
        ql.gemm(a, b, **options)


@pytest.mark.usefixtures("no_launches")
def test_explain_gemm_prints_the_choice_and_each_refusal():
    assert str(ql.explain_gemm(A, B)).splitlines() == [
        "backend: reference",
        "  hopper runs on Hopper GPUs only, not on CPU",
        "  cublaslt has blockwise scales on Hopper GPUs only, not on CPU",
        "  triton needs a GPU with FP8 (Ada, Hopper, Blackwell or an AMD MI350), not CPU",
        "  reference accepts",
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_autocast_does_not_change_the_result(real_device, dtype):
    a, b = quantized((SUBCHANNEL, TILE), varied(9, 200, device=real_device), varied(9, 200, device=real_device))
    with torch.autocast(real_device.type, dtype):
        out = ql.gemm(a, b, out_dtype=torch.float32)
    assert torch.equal(out, ql.gemm(a, b, out_dtype=torch.float32))
