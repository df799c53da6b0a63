"""A replayed program gives what the program itself gives."""

import contextlib
import copy
import ctypes
import functools
import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import quantlib as ql
from quantlib._compat.dispatch import assert_async
from quantlib.formats import round_up
from quantlib.launch import Launch, allocate, call_opaque, intercept_launches, launches, this_thread
from quantlib.launch_plan import cache, memory, plan, plans_of, recorder, run_program, several_streams
from quantlib.launch_plan.memory import Buffer, pack_scratch
from quantlib.modules.core.collectives import simulated_groups
from quantlib.modules.core.fsdp import GatheredWeight
from quantlib.modules.parallel.overlap.functions import OverlapFn, OverlapPlan, plan_shards
from tests.support.blocks import Attention
from tests.support.data import ROWS, TILES, assert_all_equal, varied
from tests.support.targets import GPUS, pretend
from tests.support.training import step

DEFAULT = ql.BlockScaling()


@contextlib.contextmanager
def interpreted_at_addresses():
    """The interpreter stands in for Triton's C launcher, which is given addresses and no tensors."""
    start = Launch.start

    def start_and_describe(launch, tensors, descriptors=()):
        start(launch, tensors, descriptors)
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        return SimpleNamespace(kernel=launch.kernel, dtypes=dtypes)

    def direct_launcher(binary, programs):
        def launch(*arguments):
            pairs = zip(arguments, binary.dtypes, strict=False)
            tensors = [d and torch.frombuffer((ctypes.c_char * 8).from_address(a), dtype=d) for a, d in pairs]
            binary.kernel[(programs,)](*tensors, *arguments[len(tensors) :])

        return lambda stream, arguments: functools.partial(launch, *arguments)

    with (
        mock.patch.object(Launch, "start", start_and_describe),
        mock.patch.object(recorder, "direct_launcher", direct_launcher),
        mock.patch.object(memory, "_ALIGNMENT", 16),  # The CPU's allocator aligns less than the GPU's.
    ):
        yield


@pytest.fixture
def replays(untuned_device):
    """Counts the replays, from an empty cache."""
    cache._entries.cache_clear()
    spy = mock.patch.object(plan.LaunchPlan, "__call__", autospec=True, side_effect=plan.LaunchPlan.__call__)
    with interpreted_at_addresses() if untuned_device.type == "cpu" else contextlib.nullcontext(), spy as calls:
        yield calls
    cache._entries.cache_clear()


def unplanned():
    return intercept_launches(lambda request: request.start())


def converted(model, recipe=DEFAULT, **options):
    ql.convert(model, recipe, **options)
    return model


def frozen(model):
    ql.freeze(model)
    return model


def adapted(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["gate_proj", "up_proj", "down_proj"], init_lora_weights=False)
    return converted(peft.get_peft_model(frozen(model), config, autocast_adapter_dtype=False), None, fuse="lora")


def linear(**options):
    return nn.Sequential(nn.Linear(144, 40, **options))


def mlp(**options):
    return ql.GatedMLP(144, 128, bias=True, **options)


class Mixture(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.experts = pytest.importorskip("tests.support.experts").layer_of("mixtral").to(**options)

    def forward(self, x):
        rows = x.flatten(0, -2)
        weights, choices = rows[:, :4].topk(2)
        return self.experts(rows, choices, weights)


# Each layer, and the programs in a step of it.
LAYERS = {
    "linear": (lambda **options: converted(linear(**options)), 2),
    "row scales": (lambda **options: converted(linear(**options), ql.RowScaling()), 2),
    "wgrad in bf16": (lambda **options: converted(linear(**options), ql.BlockScaling(high_precision="wgrad")), 2),
    "mlp": (lambda **options: converted(mlp(**options)), 2),
    "frozen mlp": (lambda **options: frozen(mlp(**options)), 2),
    "LoRA mlp": (lambda **options: adapted(mlp(**options)), 2),
    "qkv": (lambda **options: converted(Attention().to(**options), fuse="qkv"), 6),
    "experts": (lambda **options: converted(Mixture(**options)), 2),
    "frozen experts": (lambda **options: frozen(Mixture(**options)), 2),
}


def check_replay(make, programs, device, shape, replays):
    first, second = (make(device=device, dtype=torch.bfloat16) for _ in range(2))
    for _ in range(2):
        step(first, torch.randn(shape, device=device, dtype=torch.bfloat16))
    x, before = torch.randn(shape, device=device, dtype=torch.bfloat16), launches.copy()
    with unplanned():
        expected = step(second, x)
    ordinary, replays.call_count = launches - before, 0
    actual = step(second, x)
    assert replays.call_count == programs
    assert_all_equal(actual, expected)
    assert [t is None or t.stride() for t in actual] == [t is None or t.stride() for t in expected]
    assert launches - before == ordinary + ordinary


@pytest.mark.sweep
@pytest.mark.parametrize("layer", LAYERS)
def test_another_layer_of_the_same_shape_replays_the_plan(untuned_device, replays, layer):
    check_replay(*LAYERS[layer], untuned_device, (2, 65, 144), replays)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(3, 144), (2, 333, 144), (2048, 144)], ids=str)
@pytest.mark.parametrize("layer", ["linear", "mlp", "LoRA mlp", "qkv", "experts", "frozen experts"])
@pytest.mark.usefixtures("each_gpu_backend")
def test_so_it_does_on_each_backend(layer, shape):
    make, programs = LAYERS[layer]
    with mock.patch.object(plan.LaunchPlan, "__call__", autospec=True, side_effect=plan.LaunchPlan.__call__) as replays:
        check_replay(make, programs, "cuda", shape, replays)


def test_a_replay_keeps_an_assert(untuned_device, replays):
    def program(_, x):
        assert_async(x.min() > 0, "not positive")
        return [x + 1]

    if untuned_device.type != "cpu":
        pytest.skip("a device-side assert ends the process")
    run_program(program, None, torch.ones(3))
    with pytest.raises(RuntimeError, match="not positive"):
        run_program(program, None, torch.zeros(3))
    assert replays.call_count == 1


class Mirror:
    """Collectives with two ranks, of which the other holds this one's rows in reverse. Only `wait` delivers."""

    size = 2

    def start_all_gather(self, rows, edges, spare):
        def deliver(a, b):
            out[2 * a : 2 * b] = torch.cat([rows[a:b], rows[a:b].flip(0)])

        out = rows.new_zeros(2 * edges[-1] + spare, *rows.shape[1:])
        return out, [SimpleNamespace(wait=functools.partial(deliver, *edge)) for edge in itertools.pairwise(edges)]

    def start_reduce_scatter(self, out, parts):
        out.zero_()
        return SimpleNamespace(wait=lambda: torch.add(*parts.chunk(2), out=out))


@pytest.mark.ragged
@pytest.mark.parametrize(("rows", "chunks"), [(24, 1), (24, 3), (512, 2)])
@pytest.mark.parametrize("gathers", [True, False])
def test_a_gemm_beside_its_collective_replays(untuned_device, replays, gathers, rows, chunks):
    def overlapped(x, *weights):
        linear = plan_shards("test", DEFAULT, x, weights, None)
        y = OverlapFn.apply(OverlapPlan(gathers, linear, 1, chunks, chunks, 2, "mirror"), x, None, *weights)
        return [y, *torch.autograd.grad(y, [x, *weights], y.detach().sin())]

    shapes = [(rows, 128), (48, 128), (32, 128)] if gathers else [(2 * rows, 128), (48, 128)]
    first, second = (
        [torch.randn(s, device=untuned_device).bfloat16().requires_grad_() for s in shapes] for _ in range(2)
    )
    with mock.patch.dict(simulated_groups, mirror=Mirror()):
        overlapped(*first)
        with unplanned():
            expected = overlapped(*second)
        assert_all_equal(overlapped(*second), expected)
    assert all(result.any(1).all() for result in expected)  # No row is left as it was before its transfer.
    # On a GPU, short chunks are copied in several streams, and such a program gets no plan.
    assert replays.call_count == (0 if untuned_device.type == "cuda" and chunks == 3 else 2)


def test_what_several_streams_use_is_neither_shared_nor_freed_between_them(untuned_device, replays):
    def program(_, x):
        scratch = [allocate([((8, 16), x.dtype)], x.device)[0] for _ in range(2)]
        call_opaque(note)
        with several_streams():
            for buffer in scratch:
                this_thread.recorder.add_kernel(lambda _, given: lambda: addresses.extend(given), [buffer])
                call_opaque(note)
        call_opaque(note)
        return [x + 1]

    def note():
        alive.append(sum(tensor() is not None for tensor in allocated))

    def empty(*layout):
        allocated.append(weakref.ref(tensor := original(*layout)))
        return tensor

    alive, allocated, addresses, x = [], [], [], varied(8, 16, device=untuned_device)
    run_program(program, None, x)
    ((_, recorded, _),) = plans_of(program, None, [x])
    (original, *rest), alive[:] = recorded._functions, []
    recorded._functions = empty, *rest
    run_program(program, None, x)
    assert alive == [0, 1, 1, 0]
    assert abs(addresses[0] - addresses[1]) >= x.nbytes


def test_several_streams_that_allocate_get_no_plan(untuned_device, replays):
    def program(_, x):
        with several_streams():
            return [ROWS.quantize(x).dequantize()]

    x = varied(8, 16, device=untuned_device)
    assert_all_equal(run_program(program, None, x), run_program(program, None, x))
    assert replays.call_count == 0


def quantized_sum(_, x, y):
    return [ROWS.quantize(x).dequantize() + y, x.t(), None]


def test_a_plan_follows_layouts_and_alignment(untuned_device, replays):
    flat = varied(1, 4000, device=untuned_device)[0]
    for start, strides in [(0, (16, 1)), (64, (16, 1)), (1, (16, 1)), (65, (16, 1)), (0, (1, 8)), (0, (0, 1))]:
        x, y = flat.as_strided((8, 16), strides, start), flat[2048:2064]
        for _ in range(2):
            results = run_program(quantized_sum, None, x, y)
            assert_all_equal(results, quantized_sum(None, x, y))
            assert results[1].data_ptr() == x.data_ptr()
    assert replays.call_count >= 6


def test_overlapping_inputs_make_no_plan(untuned_device, replays):
    x, y = varied(8, 16, device=untuned_device), varied(8, 16, device=untuned_device)
    for inputs in [(x, x), (x, y), (y, x), (x, x)]:
        assert_all_equal(run_program(quantized_sum, None, *inputs), quantized_sum(None, *inputs))
    assert replays.call_count == 1


@pytest.mark.parametrize("kind", ["reads a value", "reads another tensor", "is given nothing"])
def test_a_program_that_cannot_be_replayed_runs_itself(untuned_device, replays, kind):
    outer = [None]
    programs = {
        "reads a value": lambda _, x: [x * x.max().item()],
        "reads another tensor": lambda _, x: [x * outer[0]],
        "is given nothing": lambda _, x: [x.sum(0)],
    }
    for _ in range(3):
        x = torch.randn(0 if kind == "is given nothing" else 4, 4, device=untuned_device)
        outer[0] = x + 1
        assert_all_equal(run_program(programs[kind], None, x), programs[kind](None, x))
    assert replays.call_count == 0


def test_a_saved_view_of_the_input_still_notices_a_change(untuned_device, replays):
    layer = LAYERS["wgrad in bf16"][0](device=untuned_device)
    for _ in range(2):
        y = layer(x := torch.ones(3, 144, device=untuned_device))
        x += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    assert replays.call_count == 1


def test_a_replay_ignores_autocast(untuned_device, replays):
    layer, x = LAYERS["wgrad in bf16"][0](device=untuned_device), varied(3, 144, device=untuned_device)
    expected, y = step(layer, x), layer(x.requires_grad_())
    layer.zero_grad()
    with torch.autocast(untuned_device.type, torch.bfloat16):
        y.backward(torch.linspace(-1, 2, y.numel(), device=y.device).sin().view(y.shape))
    assert torch.equal(layer[0].weight.grad, expected[2])


def test_a_gathered_weight_replays_too(untuned_device, replays):
    tiles, x = TILES.quantize(varied(128, 144, device=untuned_device)), varied(3, 144, device=untuned_device)
    weight = GatheredWeight(tiles.data.contiguous().view(torch.uint8), tiles.scale.contiguous(), TILES._scheme, x.dtype)
    with ql.fp8_recipe():
        assert torch.equal(ql.linear(x, weight), ql.linear(x, weight))
    assert replays.call_count == 1


def test_an_equal_recipe_replays_the_same_plans(untuned_device, replays):
    layer, x = converted(linear(device=untuned_device), None), varied(3, 144, device=untuned_device)
    for _ in range(3):
        ql.fp8_recipe(ql.BlockScaling())(step)(layer, x)
    assert replays.call_count == 4


def test_a_plan_holds_no_tensor(untuned_device, replays):
    layer, x = converted(linear(device=untuned_device)), varied(3, 144, device=untuned_device)
    results = [*step(layer, x), x, *layer.parameters()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in results]
    del layer, x, results
    gc.collect()
    assert [storage() for storage in storages] == [None] * len(storages)


def test_an_unknown_release_of_triton_takes_the_ordinary_path(untuned_device, replays):
    layer, x = converted(linear(device=untuned_device)), varied(3, 144, device=untuned_device)
    with pretend(GPUS["sm_89"]._replace(triton=(3, 99))):
        assert_all_equal(step(layer, x), step(layer, x))
    assert replays.call_count == 0


def test_a_replayed_step_makes_few_python_calls(untuned_device, replays):
    layer, x, calls = converted(linear(bias=False, device=untuned_device)), varied(200, 144, device=untuned_device), []
    with mock.patch.object(recorder, "direct_launcher", side_effect=lambda *_: lambda *_: int):
        step(layer, x)
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals.get("__name__", "")))
        try:
            step(layer, x)
        finally:
            sys.setprofile(None)
    assert 0 < sum(name.startswith("quantlib") for name in calls) < 100


@pytest.mark.gpu
def test_threads_replay_one_plan_on_their_own_streams():
    layer = converted(ql.GatedMLP(1024, 4096, device="cuda", dtype=torch.bfloat16))
    jobs = [(copy.deepcopy(layer), torch.randn(2048, 1024, device="cuda", dtype=torch.bfloat16)) for _ in range(4)]
    with unplanned():
        expected = [[t.clone() for t in step(*job)] for job in jobs]
    torch.cuda.synchronize()

    def work(job):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [step(*job) for _ in range(10)][-1]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(work, jobs), expected, strict=True):
            assert_all_equal(actual, wanted)


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 6), st.integers(0, 6), st.booleans()), min_size=1))
@pytest.mark.parametrize("small", [0, 2**28])
def test_packed_buffers_never_overlap_and_large_ones_never_raise_the_peak(small, drawn):
    lives = sorted((min(a, b), max(a, b), size, viewed) for size, a, b, viewed in drawn)
    buffers = [
        Buffer((size,), (1,), torch.uint8, size, True, first, last, viewed) for first, last, size, viewed in lives
    ]

    def peak(held):
        return max(sum(round_up(b.size, 512) for b in held if b.first <= step <= b.last) for step in range(7))

    with mock.patch.object(memory, "_SMALL_SCRATCH", small):
        blocks = pack_scratch(buffers, 6)
    assert sum(not block.viewed for block in blocks) <= 1 if small else peak(blocks) == peak(buffers)
    assert {buffer.block or buffer for buffer in buffers} == set(blocks)
    for block in blocks:
        packed = [buffer for buffer in buffers if (buffer.block or buffer) is block]
        for one in packed:
            assert block.first <= one.first <= one.last <= block.last
            assert (one.offset % 512, one.offset + one.size <= block.size) == (0, True)
        for one, other in itertools.combinations(packed, 2):
            apart = one.offset + one.size <= other.offset or other.offset + other.size <= one.offset
            assert apart or one.last < other.first
