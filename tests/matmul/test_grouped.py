"""`grouped_gemm`: each group's result is the dense product of that group."""

import pytest
import torch

import quantlib as ql
from quantlib.formats import E5M2, SUBCHANNEL, TILE
from quantlib.launch import launches
from tests.support.data import ROWS, TILES, WHOLE_ROWS, assert_all_equal, assert_within, small_integers, varied
from tests.support.groups import LENGTHS, offsets_of, poisoned_results, spans


@pytest.fixture(autouse=True)
def _poison():
    with poisoned_results():
        yield


def stacked(matrix, groups):
    return ql.QuantizedTensor.from_parts(matrix.data.unflatten(0, (groups, -1)), matrix.scale, matrix._block)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("blocks", "lengths", "n", "k", "out_dtype"),
    [
        ((SUBCHANNEL, TILE), LENGTHS, 128, 130, torch.bfloat16),
        ((SUBCHANNEL, TILE), LENGTHS, 384, 520, torch.bfloat16),
        ((SUBCHANNEL, SUBCHANNEL), LENGTHS, 136, 40, torch.float32),
        ((SUBCHANNEL, TILE), (130,), 136, 40, torch.float32),
        ((TILE, SUBCHANNEL), (0, 128, 0, 256), 20, 130, torch.float16),
        ((SUBCHANNEL, SUBCHANNEL), LENGTHS, 7, 1, torch.bfloat16),
    ],
    ids=str,
)
def test_grouped_rows_are_exact_and_the_rest_is_zero(device, blocks, lengths, n, k, out_dtype):
    a = small_integers(sum(lengths) + 70, k, blocks[0], E5M2, device)
    b = stacked(small_integers(len(lengths) * n, k, blocks[1], device=device), len(lengths))
    a.data.view(torch.uint8)[-70:] = 0x7F
    left, right = a.dequantize(torch.float64), b.dequantize(torch.float64)
    expected = [left[span] @ matrix.T for span, matrix in zip(spans(lengths), right, strict=True)]
    out = ql.grouped_gemm(a, b, offsets_of(lengths, device), out_dtype=out_dtype)
    assert torch.equal(out, torch.cat([*expected, left.new_zeros(70, n)]).to(out_dtype))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("quantizers", "m", "n", "out_dtype"),
    [
        ((ROWS, TILES), 200, 24, torch.bfloat16),
        ((TILES, ROWS), 130, 9, torch.half),
        ((ROWS, ROWS), 5, 130, torch.float32),
    ],
    ids=["tiled b", "tiled a", "rows"],
)
def test_grouped_terms_are_exact_and_an_empty_group_is_zero(device, quantizers, m, n, out_dtype):
    lengths = (0, 1, 129, 0, 130)
    offsets, (g, x) = (
        offsets_of(lengths, device),
        (small_integers(263, w, TILE, device=device).dequantize() for w in (m, n)),
    )
    g[-3:] = x[-3:] = torch.nan
    a, b = (
        ql.quantize_groups(matrix, offsets, quantizer) for matrix, quantizer in zip((g, x), quantizers, strict=True)
    )
    expected = torch.stack([g[span].double().T @ x[span].double() for span in spans(lengths)])
    assert_within(ql.grouped_gemm(a, b, offsets, out_dtype=out_dtype), expected, 0)


@pytest.mark.ragged
@pytest.mark.parametrize(("rows", "n", "k"), [(0, 8, 8), (5, 0, 8), (5, 8, 0)])
def test_empty_sizes(device, rows, n, k):
    x, w, offsets = (
        torch.ones(rows, k, device=device),
        torch.ones(2, n, k, device=device),
        offsets_of((0, rows), device),
    )
    b = (ROWS if n else TILES).quantize(w)
    assert torch.equal(ql.grouped_gemm(ROWS.quantize(x), b, offsets), x.new_zeros(rows, n))
    a, b = (ql.quantize_groups(matrix, offsets, ROWS) for matrix in (x.new_ones(rows, n), x))
    assert torch.equal(ql.grouped_gemm(a, b, offsets), x.new_zeros(2, n, k))


def assert_each_group_is_dense(lengths, n, k, device, backend):
    x, g = (varied(sum(lengths), width, torch.bfloat16, device) for width in (k, n))
    w, offsets = varied(len(lengths) * n, k, torch.bfloat16, device).view(-1, n, k), offsets_of(lengths, device)
    out = ql.grouped_gemm(ROWS.quantize(x), TILES.quantize(w), offsets, backend=backend)
    live = [(group, span) for group, span in enumerate(spans(lengths)) if span.stop > span.start]
    dense = [ql.gemm(ROWS.quantize(x[span]), TILES.quantize(w[group]), backend=backend) for group, span in live]
    # The portable backend's dense kernel for few rows sums in another order.
    kept = [i for i, (_, span) in enumerate(live) if backend != "triton" or span.stop - span.start > 128]
    assert_all_equal([out[live[i][1]] for i in kept], [dense[i] for i in kept])
    for saved in (ROWS, TILES):
        operands = ql.quantize_groups(g, offsets, ROWS), ql.quantize_groups(x, offsets, saved)
        out = ql.grouped_gemm(*operands, offsets, backend=backend)
        dense = [ql.gemm(ROWS.quantize(g[span].T), saved.quantize(x[span].T), backend=backend) for _, span in live]
        assert_all_equal([out[group] for group, _ in live], dense)


def test_each_group_equals_the_dense_gemm():
    assert_each_group_is_dense(LENGTHS, 256, 200, "cpu", None)


def skip_without(backend):
    a = ROWS.quantize(torch.ones(8, 8, device="cuda"))
    if reason := ql.explain_gemm(a, a).refusals[backend]:
        pytest.skip(reason)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_each_group_equals_the_dense_gemm_at_full_size(backend):
    skip_without(backend)
    lengths = [*LENGTHS, 9001, 2048, 255, 64, 191, 4097, 1500, 700, 3333]
    for _ in range(3):
        assert_each_group_is_dense(lengths, 2816, 2048, "cuda", backend)
        lengths = lengths[5:] + lengths[:5]


@pytest.mark.parametrize(("n", "by"), [(128, TILES), (72, ROWS)], ids=["tiles", "rows"])
def test_a_nan_stays_in_its_group(real_device, n, by):
    x, offsets = torch.ones(12, 8, device=real_device), offsets_of((5, 2, 5), real_device)
    w = torch.ones(3, n, 8, device=real_device)
    x[6] = w[1, 0] = torch.nan
    out = ql.grouped_gemm(ROWS.quantize(x), by.quantize(w), offsets)
    assert out.isnan().any(1).tolist() == [False] * 5 + [True] * 2 + [False] * 5
    out = ql.grouped_gemm(*[ql.quantize_groups(x, offsets, quantizer) for quantizer in (ROWS, TILES)], offsets)
    assert out.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("outlier", [1e6, torch.nan])
def test_tiles_of_a_that_end_with_their_groups_keep_them_apart(plain_device, outlier):
    x, w = torch.randn(200, 8, device=plain_device), ROWS.quantize(torch.randn(2, 8, 8, device=plain_device))
    offsets = offsets_of((128, 72), plain_device)
    expected = ql.grouped_gemm(TILES.quantize(x), w, offsets)
    x[127] = outlier
    assert torch.equal(ql.grouped_gemm(TILES.quantize(x), w, offsets)[128:], expected[128:])


def test_a_compiled_call_refuses_offsets_that_cut_a_tile_of_a():
    torch.compiler.reset()
    w = ROWS.quantize(torch.ones(2, 8, 8))
    compiled = torch.compile(
        lambda x, offsets: ql.grouped_gemm(TILES.quantize(x), w, offsets), fullgraph=True, backend="aot_eager"
    )
    compiled(torch.ones(200, 8), torch.tensor([128, 200]))
    with pytest.raises(RuntimeError, match="Quantize a with SubchannelQuantizer"):
        compiled(torch.ones(200, 8), torch.tensor([100, 200]))


def both_products(x, w, offsets):
    y = ql.grouped_gemm(ROWS.quantize(x), (ROWS if w.shape[1] % 128 else TILES).quantize(w), offsets)
    return y, ql.grouped_gemm(ql.quantize_groups(y, offsets, ROWS), ql.quantize_groups(x, offsets, TILES), offsets)


def test_it_compiles_for_any_number_of_rows(plain_device):
    torch.compiler.reset()
    compiled = torch.compile(both_products, fullgraph=True, backend="aot_eager")
    w = torch.randn(3, 72, 40, device=plain_device)
    for lengths in ((5, 0, 130), (200, 7, 1), (1, 1, 0)):
        arguments = torch.randn(sum(lengths), 40, device=plain_device), w, offsets_of(lengths, plain_device)
        assert_all_equal(compiled(*arguments), both_products(*arguments))


@pytest.mark.gpu
@pytest.mark.usefixtures("each_gpu_backend")
def test_a_cuda_graph_follows_new_offsets():
    x, w, offsets = torch.randn(900, 256).cuda(), torch.randn(3, 128, 256).cuda(), offsets_of((300, 300, 300), "cuda")
    both_products(x, w, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_products(x, w, offsets)
    for lengths in ((0, 899, 1), (130, 0, 7)):
        offsets.copy_(offsets_of(lengths))
        graph.replay()
        assert_all_equal(results, both_products(x, w, offsets))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_past_2_to_the_31_elements(backend):
    skip_without(backend)
    rows, width = 2**20 + 300, 2048
    x, w = torch.zeros(rows, width, device="cuda", dtype=torch.bfloat16), torch.randn(2, width, width, device="cuda")
    x[-200:], offsets = torch.randn(200, width), offsets_of((rows - 200, 200), "cuda")
    out = ql.grouped_gemm(ROWS.quantize(x), TILES.quantize(w), offsets, backend=backend)
    assert torch.equal(out[-200:], ql.gemm(ROWS.quantize(x[-200:]), TILES.quantize(w[1]), backend=backend))
    a, dense = ql.quantize_groups(x, offsets, ROWS), ROWS.quantize(x[-200:].T)
    assert torch.equal(ql.grouped_gemm(a, a, offsets, backend=backend)[1], ql.gemm(dense, dense, backend=backend))


X, W, OFFSETS = torch.ones(6, 8), torch.ones(2, 128, 8), torch.tensor([2, 6])
A, B, GROUPED = ROWS.quantize(X), TILES.quantize(W), ql.quantize_groups(X, OFFSETS, ROWS)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, B, OFFSETS), {}, TypeError, "a is a Tensor"),
        ((A, A, OFFSETS), {}, ValueError, "make both with quantize_groups"),
        ((A, TILES.quantize(W.mT), OFFSETS), {}, ValueError, r"b is \(2, 8, 128\)"),
        ((GROUPED, A, OFFSETS), {}, TypeError, "only one operand"),
        ((A, B, torch.tensor([0, 2, 6])), {}, ValueError, r"must be \(2,\).*no leading 0"),
        ((A, B, torch.tensor([4, 2])), {}, ValueError, "must not be negative, decrease"),
        ((A, B, torch.tensor([4, 7])), {}, ValueError, "pass the 6 rows"),
        ((GROUPED, GROUPED, torch.tensor([3, 6])), {}, ValueError, "quantized with the offsets that it is given"),
        ((GROUPED, ql.quantize_groups(X, OFFSETS[1:], ROWS), OFFSETS), {}, ValueError, "quantized with the offsets"),
        ((A, TILES.quantize(W[:, :72]), OFFSETS), {}, ql.UnsupportedError, "span two groups.*b with Subchannel"),
        ((A, TILES.quantize(torch.ones(2, 192, 8)), OFFSETS), {}, ql.UnsupportedError, "span two groups"),
        ((TILES.quantize(X), ROWS.quantize(W), OFFSETS), {}, ValueError, "end of a group.*a with Subchannel"),
        ((TILES.quantize(X), ROWS.quantize(W), torch.tensor([0, 5])), {}, ValueError, "spans the end of a group"),
        ((TILES.quantize(X), B, OFFSETS), {}, ql.UnsupportedError, "cannot multiply 128x128 by 128x128"),
        ((WHOLE_ROWS.quantize(X), B, OFFSETS), {}, ql.UnsupportedError, "only with blockwise"),
        ((WHOLE_ROWS.quantize(X), WHOLE_ROWS.quantize(W), OFFSETS), {}, ql.UnsupportedError, "only with blockwise"),
        (
            (A, B, OFFSETS),
            {"backend": "cublaslt"},
            ql.UnsupportedError,
            'grouped_gemm: .*"cublaslt" cannot take groups',
        ),
        ((A, B, OFFSETS), {"backend": "fast"}, ValueError, "there is no backend 'fast'"),
        ((A, B, OFFSETS), {"out_dtype": torch.float8_e4m3fn}, ql.UnsupportedError, "cannot write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused_before_any_product(arguments, options, error, message):
    before = launches.total()
    with pytest.raises(error, match=message):
        ql.grouped_gemm(*arguments, **options)
    assert launches.total() == before
