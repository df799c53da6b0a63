"""The plan's and the gather's kernels equal their references, and `quantize_groups` restarts its blocks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantlib as ql
from quantlib.quantize.grouped import metadata
from quantlib.quantize.grouped import op as gather
from quantlib.quantize.grouped.routing import route, sum_to_choices, to_rows
from tests.support.data import ROWS, SHARED, TILES, assert_all_equal, varied
from tests.support.groups import LENGTHS, offsets_of, spans
from tests.support.process import python
from tests.support.targets import CPU, pretend

LAYOUTS = (False, False), (True, False), (True, True)


def assert_plan(plan, ends, layout):
    of_groups, blocks, tiles = metadata.reference(ends, plan.rows, *layout)
    live = 1 + int(tiles[0, 0])
    written = (0, slice(2)), (slice(1, live), slice(5)), (slice(1, 1 + int(tiles[0, 1])), slice(5, 8))
    actual = plan.groups[:, :7], plan.blocks, *(plan.tiles[part] for part in written)
    assert_all_equal([table.cpu() for table in actual], [of_groups[:, :7], blocks, *(tiles[part] for part in written)])


@pytest.mark.ragged
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 127, 128, 129, 254, 256, 257, 700]), min_size=2, max_size=7),
    st.sampled_from(LAYOUTS),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_the_plan_is_the_references(loss_device, lengths, layout, dtype):
    offsets = offsets_of(lengths[:-1], loss_device, dtype)
    assert_plan(metadata.plan_groups(offsets, sum(lengths), *layout), offsets.tolist(), layout)


@pytest.mark.ragged
def test_many_groups_and_a_long_one(plain_device):
    lengths = [*torch.randint(9, (600,)).tolist(), 70_000]
    offsets = offsets_of(lengths, plain_device).repeat_interleave(2)[::2]
    assert_plan(metadata.plan_groups(offsets, sum(lengths) + 5, False), offsets.tolist(), LAYOUTS[0])


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((1, 1), 1, torch.int64),
        ((131, 3), 33, torch.uint8),
        ((64, 2), 3, torch.int32),
        pytest.param((40_001, 8), 300, torch.int64, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_choices_are_sorted_into_groups_as_by_a_stable_sort(kernel_device, shape, count, dtype):
    ids = torch.randint(count + 2, shape[::-1]).T.to(dtype)  # Some are past the last expert.
    ids[ids == 1] = 0
    plan, routing = route(ids.to(kernel_device), count)
    with pretend(CPU):
        expected, expected_routing = route(ids, count)
    assert_plan(plan, expected.groups[1:, metadata.ROW].tolist(), LAYOUTS[2])
    assert_all_equal([part.cpu() for part in routing], expected_routing)

    weights, terms = torch.rand(shape).bfloat16(), torch.randint(9, (3, plan.aligned_rows)).float()
    rows, kept = torch.zeros(plan.aligned_rows), ids.long() < count
    rows[expected_routing.inverse[kept]] = weights[kept].float()
    assert torch.equal(to_rows(weights.to(kernel_device), routing, plan).cpu(), rows)
    sums = sum_to_choices(terms.to(kernel_device), routing, torch.half)
    assert_all_equal([sums.cpu()], [terms.sum(0)[expected_routing.inverse].half()])


@pytest.mark.parametrize("kernel_device", ["interpreter"], indirect=True)
def test_the_sort_refuses_a_negative_choice(kernel_device):
    with pytest.raises(RuntimeError, match="chose a negative expert"):
        route(torch.tensor([[0, 1], [2, -(2**32)]]), 3)


@pytest.mark.parametrize("ends", [[5, 4, 9], [-1, 4, 9], [3, 4, 11], [3, 2**32 + 4, 9], [3, 4, 2**32 + 9]])
def test_bad_offsets_raise_and_leave_every_group_empty(loss_device, ends):
    offsets = torch.tensor(ends, device=loss_device)
    if not offsets.is_cuda:
        with pytest.raises(ValueError, match="must not be negative, decrease or pass the 10 rows"):
            metadata.plan_groups(offsets, 10)
    if (target := metadata.target_of(loss_device)).vendor != "cpu":
        layout, launch = metadata._launch(3, 10, offsets.dtype, (True, False), target)
        *tables, valid = metadata.allocate(layout, offsets.device)
        launch(offsets, *tables, valid)
        assert not valid
        assert_plan(metadata.GroupMetadata(*tables, 10, 10), [0, 0, 0], (True, False))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "ends"),
    [
        ("ql.quantize_groups(x, offsets, ql.BlockQuantizer())", [5, 11]),
        ("ql.GroupedLinear(2, 8, 8).to(x)(x, offsets)", [5, 11]),
        ("ql.GroupedLinear(2, 8, 8).to(x)(x, offsets)", [5, 4]),
    ],
    ids=["fp8", "bf16, past the end", "bf16, decreasing"],
)
def test_on_cuda_bad_offsets_end_in_a_device_side_assert(call, ends):
    script = (
        "import torch, quantlib as ql\n"
        f"x, offsets = torch.ones(10, 8, device='cuda').bfloat16(), torch.tensor({ends}, device='cuda')\n"
        "try:\n"
        f"    {call}\n"
        "    torch.cuda.synchronize()\n"
        "except Exception as error:\n"
        "    print(error, flush=True)\n"
        "import os; os._exit(0)"
    )
    assert "device-side assert" in python("-c", script)


def assert_gathered(actual, expected):
    buffers = [buffer for part in actual[:2] if part for buffer in (part._data, part._scale)]
    assert_all_equal(*([t.cpu().view(torch.uint8) for t in side] for side in (buffers, expected[: len(buffers)])))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("columns", "dtype", "plain", "transposed"),
    [
        (144, torch.bfloat16, ROWS, TILES),
        (272, torch.half, None, SHARED),
        (9, torch.float32, TILES, None),
        (40, torch.half, None, ql.SubchannelQuantizer(pow2=False, dtype=torch.float8_e5m2)),
    ],
)
def test_picked_rows(loss_device, columns, dtype, plain, transposed):
    x = varied(70, columns + 16, dtype, loss_device, spread=2)[:, :columns]
    picks = gather.RowPermutation(torch.randperm(140, device=loss_device), 2)
    plan = metadata.plan_groups(offsets_of((0, 130, 3), loss_device), 140)
    names = [quantizer and quantizer._scheme for quantizer in (plain, transposed)]
    for sums in (False, True):
        expected = gather.reference(x, plan.blocks, picks, 1, *names, sums)
        actual = gather.gather(x, plan, plain, transposed, picks, sums)
        assert_gathered(actual, expected)
    torch.testing.assert_close(actual.sums, expected[-1], rtol=1e-5, atol=1e-3)


@pytest.mark.ragged
def test_each_matrix_of_a_stack_has_its_own_tiles(loss_device):
    x = varied(2 * 130, 48, torch.bfloat16, loss_device)
    plain, transposed, _ = gather.gather_even_groups(x, 130, TILES, TILES)
    for group, matrix in enumerate(x.split(130)):
        expected = torch.nn.functional.pad(TILES.quantize(matrix).dequantize(), (0, 0, 0, 126))
        assert torch.equal(plain.dequantize()[256 * group :][:256], expected)
        assert torch.equal(transposed.dequantize().T[256 * group :][:256], expected)


def test_misaligned_rows_that_overlap(kernel_device):
    x, offsets = varied(1, 192, torch.bfloat16, kernel_device)[0, 1:].unfold(0, 128, 1), offsets_of([64], kernel_device)
    assert torch.equal(ql.quantize_groups(x, offsets, ROWS).dequantize(), ROWS.quantize(x.T.contiguous()).dequantize())


@pytest.mark.parametrize("quantizer", [ROWS, TILES], ids=["rows", "tiles"])
def test_blocks_restart_at_each_group_and_rows_past_the_last_are_not_read(plain_device, quantizer):
    x = varied(sum(LENGTHS) + 7, 136, device=plain_device)
    x[-7:] = torch.nan
    values = ql.quantize_groups(x, offsets_of(LENGTHS, plain_device), quantizer).dequantize()
    expected = [quantizer.quantize(x[span].T).dequantize() for span in spans(LENGTHS)]
    assert torch.equal(values, torch.cat([*expected, x.new_zeros(136, 7)], 1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(2, 3, 4)}, ValueError, "must be .rows, columns."),
        ({"offsets": [2, 4]}, TypeError, "offsets is a list"),
        ({"offsets": torch.tensor([2.0])}, TypeError, "offsets is torch.float32"),
        ({"offsets": torch.tensor([[2]])}, ValueError, "no leading 0"),
        ({"offsets": torch.tensor([2], device="meta")}, ValueError, "offsets is on meta"),
        ({"quantizer": ql.RowQuantizer()}, ql.UnsupportedError, "Pass SubchannelQuantizer"),
        ({"quantizer": ql.BlockQuantizer}, TypeError, "Pass SubchannelQuantizer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ql.quantize_groups(**{"x": torch.ones(4, 8), "offsets": torch.tensor([2, 4]), "quantizer": ROWS} | arguments)
