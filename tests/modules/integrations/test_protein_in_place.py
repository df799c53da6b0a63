"""Converted triangle updates under `inplace_safe`: their values, and their memory beside the original's."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.launch import intercept_launches
from quantlib.modules.triangle import tensors_of
from quantlib.ops.triangle import channel_groups, op, programs
from quantlib.ops.triangle.hopper import streaming
from quantlib.ops.triangle.layout import TrianglePlan
from quantlib.ops.triangle.programs import InPlace
from quantlib.ops.triangle.stacking import stack
from quantlib.ops.triangle.triton import launch as triton_backend
from tests.modules.integrations.test_protein_models import esmfold
from tests.support import folding
from tests.support.allocations import Allocations
from tests.support.data import label, relative_error
from tests.support.targets import GPUS, pretend, triton_only
from tests.support.triangle import LIMITS, expect_forwards, randomized
from tests.test_launch_plan import replays  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # ESMFold's slices

FP8 = ql.BlockScaling(triangle=True)
ADDS = {"inplace_safe": True, "_add_with_inplace": True}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def original(dim, hidden, outgoing=False):
    """ESMFold's copy of OpenFold's layer, with a hidden width of its own."""
    layer = esmfold(dim, outgoing)
    for name in ("a_p", "a_g", "b_p", "b_g"):
        setattr(layer, f"linear_{name}", nn.Linear(dim, hidden))
    layer.layer_norm_out, layer.linear_z = nn.LayerNorm(hidden), nn.Linear(hidden, dim)
    return randomized(layer).requires_grad_(False)


def fused(layer, backend="triton", recipe=None):
    ql.convert(layer := copy.deepcopy(layer), recipe)
    layer.backend = backend
    return layer


def inputs(shape, dim, device, dtype=FP32):
    return torch.randn(*shape, dim, device=device).to(dtype), torch.rand(shape, device=device).lt(0.8).to(dtype)


@contextlib.contextmanager
def groups_of(length):
    """Groups of this length and slabs of 512 pairs, in plans of their own."""

    def groups(plan, *_):
        return [range(first, min(first + length, plan.hidden)) for first in range(0, plan.hidden, length)]

    op._interned.cache_clear()
    with (
        mock.patch.object(programs, "channel_groups", groups),
        mock.patch.object(triton_backend, "_SMALLEST_SLAB", 512),
    ):
        yield
    op._interned.cache_clear()


def misaligned(z):
    return torch.cat([z.new_zeros(1), z.flatten()])[1:].view(z.shape)


LAYOUTS = {"plain": torch.clone, "transposed": lambda z: z.transpose(-2, -3).contiguous().transpose(-2, -3)}
LAYOUTS["misaligned"] = misaligned


@pytest.mark.ragged
def test_groups_and_slabs_add_the_ordinary_update(untuned_device, replays):
    """Three samples of 256 padded pairs make a slab and a half."""
    layer, (z, mask) = fused(original(3, 3).to(untuned_device)), inputs((3, 5, 5), 3, untuned_device)
    with torch.autocast(untuned_device.type, BF16):
        expected = z + layer(z, mask)
        with groups_of(2), expect_forwards(triton=1):
            assert layer(z, mask, **ADDS) is z
    assert torch.equal(z, expected)


@pytest.mark.long
@pytest.mark.parametrize("outgoing", [True, False])
@pytest.mark.parametrize("adds", [True, False])
def test_so_they_do_in_fp8(untuned_device, replays, outgoing, adds):
    """Only an update in 16 bits is rounded before it is added: a GPU fuses a float32 one's last product and the sum."""
    layer = fused(original(4, 3, outgoing).to(untuned_device), recipe=FP8)
    z, mask = inputs((9, 9), 4, untuned_device)
    with torch.autocast(untuned_device.type, BF16, enabled=adds):
        expected = layer(z, mask) + (z if adds else 0)
        with groups_of(2), mock.patch.object(triton_backend, "_SMALLEST_SLAB", 2**13):
            assert torch.equal(layer(z, mask, True, adds), expected)


@pytest.mark.parametrize(
    ("layout", "adds"), [("plain", True), ("plain", False), ("transposed", True), ("misaligned", False)]
)
def test_a_replay_writes_to_its_own_input_as_the_original_does(untuned_device, replays, layout, adds):
    stock = original(3, 2).to(untuned_device)
    layer = fused(stock)
    for _ in range(2):
        z, mask = inputs((3, 3), 3, untuned_device)
        expected, z = stock(z.clone(), mask, True, adds), LAYOUTS[layout](z)
        version = z._version
        assert layer(z, mask, True, adds) is z
        assert z._version > version
        assert relative_error(z, expected) < 1e-3
    assert replays.call_count == 1


def test_a_layer_that_leaves_its_input_still_does(untuned_device, replays):
    stock = randomized(folding.FusedOpenFold(3, 2)).to(untuned_device)
    z, mask = inputs((3, 3), 3, untuned_device)
    before = z.clone()
    with torch.inference_mode():
        assert relative_error(fused(stock)(z, mask, inplace_safe=True), stock(z, mask)) < 1e-3
    assert torch.equal(z, before)


class Overwriting(folding.Protenix):
    def forward(
        self,
        z,
        mask=None,
        inplace_safe=False,
        _add_with_inplace=False,
        _inplace_chunk_size=256,
        triangle_multiplicative="torch",
        use_cueq_triangle_kernels=False,
        use_triton_triangle_kernels=False,
    ):
        result = self.update(z, mask, inplace_safe and _add_with_inplace)
        return z.copy_(result) if inplace_safe else result


@pytest.mark.parametrize(
    ("options", "overwrites"),
    [
        ({}, True),
        ({"use_triton_triangle_kernels": True}, True),
        ({"triangle_multiplicative": "cuequivariance"}, False),
        ({"_inplace_chunk_size": None}, False),
        ({"use_cueq_triangle_kernels": True, "_add_with_inplace": True}, False),
    ],
)
@torch.no_grad()
def test_only_the_loop_over_chunks_overwrites(options, overwrites):
    layer, (z, mask) = fused(randomized(Overwriting(8, 8)), None), inputs((3, 3), 8, "cpu")
    expected = layer(z, mask)
    result = layer(z, mask, inplace_safe=True, **options)
    assert (result is z) == overwrites
    assert torch.equal(result, expected)


def test_autograd_follows_the_sum(untuned_device):
    layer, (z, mask) = fused(original(3, 2).to(untuned_device)), inputs((3, 3), 3, untuned_device)
    z.requires_grad_()
    results = layer(z.clone(), mask, **ADDS), z + layer(z, mask)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), z)] for y in results))


@pytest.mark.parametrize("adds", [True, False])
def test_under_the_compiler(untuned_device, adds):
    def block(z, mask):
        before = 2 * z
        return before, layer(z, mask, inplace_safe=True, _add_with_inplace=adds) + 1

    stock = original(3, 2) if adds else randomized(folding.Protenix(3, 2)).requires_grad_(False)
    layer, (z, mask) = fused(stock.to(untuned_device)), inputs((3, 3), 3, untuned_device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="inductor" if z.is_cuda else "aot_eager")
    copies = z.clone(), z.clone()
    with expect_forwards(triton=2):
        torch.testing.assert_close((compiled(copies[0], mask), copies[0]), (block(copies[1], mask), copies[1]))
    assert torch.equal(copies[0], z) != adds


def original_peak(n, dim, hidden, chunk, device, dtype, autocast=False):
    """The smaller of the two directions'."""
    peaks = []
    for outgoing in (True, False):
        layer, (z, mask) = original(dim, hidden, outgoing).to(device, dtype), inputs((n, n), dim, device, dtype)
        with torch.autocast("cpu", enabled=autocast), Allocations(z, mask, *layer.parameters()) as counted:
            layer(z, mask, True, True, chunk)
        peaks.append(counted.peak)
    return min(peaks)


@pytest.mark.parametrize(("dim", "hidden"), [(8, 8), (8, 16), (16, 8)])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_budget_is_just_below_the_originals_peak(dim, hidden, autocast):
    for n, chunk in [(15, 16), (19, 8), (24, 8), (32, 4)]:
        plan = TrianglePlan(1, n, dim, hidden, FP32, True, 1e-5, BF16 if autocast else FP32, False)
        ratio = channel_groups.original_peak(plan, chunk) / original_peak(n, dim, hidden, chunk, "cpu", FP32, autocast)
        assert (0.7 if autocast else 0.85) < ratio <= 1, (n, chunk)


def our_peak(n, dim, hidden, dtypes, fp8, backend, writes="sum"):
    """The peak of a call on meta tensors, and the lengths of its groups."""
    layer, (z, mask) = original(dim, hidden).to("meta"), inputs((n, n), dim, "meta", dtypes[0])
    parts = "layer_norm_in linear_a_p linear_b_p linear_a_g linear_b_g layer_norm_out linear_z linear_g"
    parameters, settings = tensors_of(layer, parts.split()), (True, 1e-5, dtypes[1], fp8, backend)
    with pretend(GPUS["sm_90"] if backend == "hopper" else triton_only("sm_89")), intercept_launches(id):
        job = op.job_for(z, z.dtype, stack(parameters), settings, in_place=InPlace(writes, 256))
        spy = mock.patch.object(job.stages, "project", lambda *a: lengths.append(len(a[-1])) or project(*a))
        project, lengths = job.stages.project, []
        with spy, Allocations(z, mask, *parameters) as counted:
            programs.in_place(job, z, mask, *parameters)
    return counted.peak, lengths


@pytest.mark.parametrize(
    ("n", "dim", "hidden", "dtype", "fp8", "writes", "lengths"),
    [
        (384, 128, 128, FP32, False, "sum", [128]),
        (1500, 128, 128, FP32, False, "update", [64] * 2),
        (4000, 128, 128, FP32, False, "sum", [32] * 4),
        (1100, 64, 120, BF16, False, "sum", [64, 56]),
        (384, 128, 128, BF16, True, "sum", [128]),
        (5000, 128, 128, BF16, True, "sum", [16] * 8),
    ],
    ids=label,
)
def test_the_fewest_groups_stay_within_the_originals_memory(n, dim, hidden, dtype, fp8, writes, lengths):
    plan = TrianglePlan(1, n, dim, hidden, dtype, True, 1e-5, dtype, fp8)
    peak, found = our_peak(n, dim, hidden, (dtype, dtype), fp8, "triton", writes)
    assert found == lengths
    assert peak <= channel_groups.original_peak(plan, 256)
    assert peak == pytest.approx(channel_groups.peak(plan, lengths[0], True, False), rel=0.02)


@pytest.mark.parametrize(
    ("n", "dim", "hidden", "fp8", "writes", "groups", "within"),
    [
        (1500, 128, 128, False, "sum", 2, True),
        (4096, 128, 128, False, "update", 4, True),
        (2048, 128, 128, True, "sum", 1, True),
        (4096, 384, 384, False, "sum", 3, True),
        (4096, 384, 256, False, "sum", 2, False),
    ],
    ids=label,
)
def test_the_hopper_backends_peak_is_as_predicted(monkeypatch, n, dim, hidden, fp8, writes, groups, within):
    monkeypatch.setattr(streaming, "launch", lambda *_: None)  # The interpreter cannot take Gluon.
    plan = TrianglePlan(1, n, dim, hidden, BF16, True, 1e-5, BF16, fp8)
    peak, lengths = our_peak(n, dim, hidden, (BF16, BF16), fp8, "hopper", writes)
    assert (len(lengths), peak <= channel_groups.original_peak(plan, 256)) == (groups, within)
    assert peak == pytest.approx(channel_groups.peak(plan, lengths[0], False, False), rel=0.02)


def test_padding_alone_makes_no_groups():
    assert our_peak(17, 128, 128, (BF16, BF16), False, "triton")[1] == [128]


each_case = pytest.mark.parametrize(
    ("dtype", "autocast", "recipe"),
    [
        (BF16, None, None),
        (BF16, None, FP8),
        (FP32, BF16, None),
        (FP32, BF16, FP8),
        (FP32, None, None),
        (FP32, FP16, None),
    ],
    ids=["bf16", "FP8", "autocast", "FP8 under autocast", "float32", "float16"],
)


@pytest.mark.gpu
@pytest.mark.ragged
@each_case
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dim", "hidden", "length"), [(128, 128, 128), (128, 128, 32), (64, 120, 64), (384, 200, 96)])
@pytest.mark.usefixtures("each_triangle_backend")
def test_values_on_each_backend(dim, hidden, length, layout, dtype, autocast, recipe):
    layer = fused(original(dim, hidden, length == 32).to("cuda", dtype), None, recipe)
    for adds in (True, False):
        with torch.autocast("cuda", autocast, enabled=autocast is not None), groups_of(length):
            for _ in range(2):  # The second call replays.
                z, mask = inputs((2, 67, 67), dim, "cuda", dtype)
                update, changed = layer(z, mask), LAYOUTS[layout](z)
                assert layer(changed, mask, True, adds) is changed
                expected = (z + update if adds else update).to(dtype)
                assert relative_error(changed, expected) < LIMITS[autocast or dtype] / 4


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize("n", [384, 768, 1500, 3500])
@pytest.mark.usefixtures("each_triangle_backend")
def test_memory_on_each_backend(n, dtype, autocast, recipe):
    def peak(layer):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            layer(z, mask, **ADDS)
        return torch.cuda.max_memory_allocated() - before

    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 4096 * n * n:
        pytest.skip("needs more free GPU memory")
    stock, (z, mask) = original(128, 128).to("cuda", dtype), inputs((n, n), 128, "cuda", dtype)
    layer, limit = fused(stock, None, recipe), min(peak(stock), peak(stock))  # The first allocates cuBLAS's workspace.
    assert max(peak(layer), peak(layer)) <= limit
