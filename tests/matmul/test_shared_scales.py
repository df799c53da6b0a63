"""GEMMs whose `b` has one scale in some tiles, which the "hopper" kernel finds and applies in fewer operations."""

import pytest
import torch

import quantlib as ql
from quantlib.formats import E4M3, SUBCHANNEL
from quantlib.matmul import dispatch
from quantlib.matmul.epilogues import NO_EPILOGUE, EpilogueArgs
from quantlib.matmul.op import dispatch_and_run
from quantlib.matmul.problem import DynamicBounds, Problem
from tests.support.data import ROWS, SHARED, exact_product, small_integers, with_outliers
from tests.support.groups import offsets_of, spans
from tests.support.targets import GPUS

# For each tile of rows, whether each K block has one scale. They repeat along K.
PATTERNS = ["1", "0", "10", "0110001", "1000110", "1" * 63 + "0", "1" * 64 + "0", "0" + "1" * 70, "0" * 65 + "1"]


def patterned(k, device):
    """Small integers, with only some rows in the last tile."""
    n, blocks = 128 * len(PATTERNS) - 88, -(-k // 128)
    shared = torch.tensor([[pattern[block % len(pattern)] == "1" for block in range(blocks)] for pattern in PATTERNS])
    own = torch.exp2(torch.randint(0, 3, (len(PATTERNS), 128, blocks)).float())
    own[:, 1] = 2 * own[:, 0]
    scale = torch.where(shared[:, None], own[:, :1], own).flatten(0, 1)[:n]
    plain = ql.QuantizedTensor.from_parts(
        small_integers(n, k, SUBCHANNEL, device=device).data, scale.to(device), (1, 128)
    )
    return SHARED._wrap(plain._data, plain._scale, plain.shape)


@pytest.mark.ragged
@pytest.mark.parametrize("k", [1, 800, 133 * 128])
def test_every_run_of_tiles_multiplies_exactly(real_device, k):
    a, b = small_integers(300, k, SUBCHANNEL, device=real_device), patterned(k, real_device)
    expected = exact_product(a, b)[0]
    assert torch.equal(ql.gemm(a, b, out_dtype=torch.float32).double(), expected)
    assert torch.equal(ql.gemm(a, b), expected.bfloat16())


@pytest.mark.ragged
@pytest.mark.parametrize("live", [0, 384])
def test_the_heads_bounded_accumulation(real_device, live):
    a, b = small_integers(300, 800, SUBCHANNEL, device=real_device), patterned(800, real_device)
    a.data.view(torch.uint8)[:, live:] = 0
    bounds = DynamicBounds(k=torch.tensor(live, dtype=torch.int32, device=real_device))
    total = dispatch_and_run(a, b, NO_EPILOGUE, torch.float32, None, bounds)
    dispatch_and_run(a, b, EpilogueArgs("Accumulate", aux_out=total), torch.float32, None, bounds)
    assert torch.equal(total.double(), 2 * exact_product(a, b)[0])


def test_a_nan_scale_reaches_its_own_columns(real_device):
    a, b = small_integers(5, 800, SUBCHANNEL, device=real_device), patterned(800, real_device)
    b.scale[128:130, 2] = b.scale[256 + 7, 1] = torch.nan
    spoiled = ql.gemm(a, b).isnan()
    assert spoiled.all(0).nonzero()[:, 0].tolist() == spoiled.any(0).nonzero()[:, 0].tolist() == [128, 129, 263]


@pytest.mark.ragged
def test_each_group_equals_the_dense_gemm_of_the_same_bytes(real_device):
    lengths = (0, 700, 1, 0, 300)
    offsets, x = offsets_of(lengths, real_device), with_outliers(1001, 400, torch.bfloat16, real_device)
    g = torch.randn(1001, 300, device=real_device)
    out = ql.grouped_gemm(ql.quantize_groups(g, offsets, ROWS), ql.quantize_groups(x, offsets, SHARED), offsets)
    for found, span in zip(out, spans(lengths), strict=True):
        assert torch.equal(found, ql.gemm(ROWS.quantize(g[span].T), SHARED.quantize(x[span].T)))


def test_shared_scales_go_to_hopper_where_others_go_to_cublaslt():
    problem = Problem(3072, 1024, 16384, (SUBCHANNEL, SUBCHANNEL), (E4M3, E4M3), torch.bfloat16)
    assert dispatch.choose(problem, GPUS["sm_90"], None) == "cublaslt"
    assert dispatch.choose(problem._replace(shared=True), GPUS["sm_90"], None) == "hopper"


@pytest.mark.parametrize("compiled", [False, True])
def test_the_dispatcher_learns_that_a_layers_scales_are_shared(monkeypatch, compiled):
    seen = []
    monkeypatch.setattr(
        "quantlib.matmul.dispatch.choose", lambda problem, *_: seen.append(problem.shared) or "reference"
    )
    layer = ql.Linear(32, 32, recipe=ql.BlockScaling())
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    layer(torch.randn(256, 32, requires_grad=True)).sum().backward()
    assert seen == [False, False, True]
