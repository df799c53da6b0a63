"""The saved input's shared scales: the rule, its bound, and each kernel that writes them."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantlib as ql
from quantlib.ops.rms_norm import reference as norm_reference
from quantlib.ops.rms_norm.op import rms_norm, rms_norm_columnwise
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.grouped.op import gather
from quantlib.quantize.quantizer import quantize_orientations
from quantlib.quantize.requantize import requantize_columnwise
from tests.support.data import ROWS, SHARED, assert_same_bytes, label, reference_quantize, with_outliers
from tests.support.groups import offsets_of


@pytest.mark.parametrize(
    ("largest", "scales"),
    [
        ([448.0, 448.0 / 2**10, 0.0], [1.0, 1.0, 1.0]),
        ([896.0, 448.0 / 2**10, 0.0], [2.0, 2.0**-10, 1.0]),
        ([1.75, 0.875, 0.0], [2.0**-8] * 3),
        ([0.0, 0.0, 0.0], [1.0] * 3),
        ([2.0**127, 2.0**127, torch.inf], [2.0**119, 2.0**120, torch.nan]),
        ([torch.nan, 0.0, 448.0 * 4], [torch.nan, 1.0, 4.0]),
        ([448.0, 448.0, 2.0**-20], [2.0, 1.0, 2.0**-28]),
        ([2.0**-149, 2.0**-110, 0.0], [2.0**-118] * 3),
    ],
    ids=["2^10 apart", "2^11 apart", "zeros follow", "all zero", "inf", "NaN", "the mark", "subnormal"],
)
def test_the_rule(loss_device, largest, scales):
    x = torch.tensor(largest, device=loss_device)[:, None] * torch.tensor([0.5, -1.0], device=loss_device)
    found = SHARED.quantize(x).scale[:, 0].cpu()
    torch.testing.assert_close(found, torch.tensor(scales), rtol=0, atol=0, equal_nan=True)


@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 300), st.integers(0, 14), st.integers(-100, 100))
def test_only_subnormals_change_and_by_little(seed, rows, columns, spread, exponent):
    torch.manual_seed(seed)
    x = torch.randn(rows, columns).pow(3) * torch.exp2(torch.rand(rows, 1) * spread + exponent)
    own, shared = ROWS.quantize(x), SHARED.quantize(x)
    largest = torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in x.split(128, 1)], 1).double()
    changed = own.dequantize() != shared.dequantize()
    assert (shared.data.float().abs() <= 2**-6)[changed].all()
    assert ((shared.dequantize(torch.float64) - x).abs() < largest / 224)[changed].all()
    assert ((own.scale <= shared.scale) & (shared.scale <= own.scale * 2**10)).all()
    for tile in shared._scale.split(128, 1):
        assert torch.equal(tile[:, 0] == tile[:, 1], (tile == tile[:, :1]).all(1))


def test_the_bound_is_reached():
    x = torch.tensor([[448.0 * 2**10, 0.0], [224.001, 1.0]])
    assert ROWS.quantize(x).dequantize()[1, 1] == 1
    assert SHARED.quantize(x).dequantize()[1, 1] == 0


def test_an_outlier_costs_other_channels_nothing_in_the_weights_gradient(real_device):
    x, grad = torch.randn(256, 256, device=real_device), torch.randn(256, 128, device=real_device)
    x[5, 7] = 2.0**25
    errors = []
    for recipe in (ql.BlockScaling(), ql.BlockScaling(tile_wgrad=True)):
        weight = torch.zeros(128, 256, device=real_device, requires_grad=True)
        with ql.fp8_recipe(recipe):
            ql.linear(x, weight).backward(grad)
        errors.append(((weight.grad - grad.T @ x).norm(dim=0) / (grad.T @ x).norm(dim=0)).max())
    assert errors[0] < 0.06 < 0.5 < errors[1]


def test_only_powers_of_two_are_shared():
    assert ql.BlockScaling().wgrad[1] == SHARED
    assert ql.BlockScaling(pow2=False).wgrad[1] == ql.SubchannelQuantizer(pow2=False)
    with pytest.raises(ValueError, match="only powers of two"):
        ql.SharedScaleQuantizer(pow2=False)


def test_a_pickled_preset_needs_only_its_own_class():
    torch.save(ql.BlockScaling(head=False), file := io.BytesIO())
    with torch.serialization.safe_globals([ql.BlockScaling]):
        assert torch.load(io.BytesIO(file.getvalue())) == ql.BlockScaling(head=False)


def test_a_user_may_change_a_scale(real_device):
    ones = torch.ones(128, 128, device=real_device)
    for b in (SHARED.quantize(ones), *SHARED.quantize_with_transpose(ones)):
        b.scale[5] *= 2
        assert ql.gemm(ROWS.quantize(ones), b)[0, 4:7].tolist() == [128, 256, 128]


def test_a_recipe_made_of_the_default_gemms_survives_a_dict():
    default = ql.BlockScaling()
    recipe = ql.Recipe(forward=default.forward, dgrad=None, wgrad=default.wgrad)
    assert ql.Recipe.from_dict(recipe.to_dict()) == recipe


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((300, 400), torch.bfloat16), ((129, 131), torch.float32), ((1, 1), torch.bfloat16), ((0, 16), torch.bfloat16)],
    ids=label,
)
def test_the_quantizer(kernel_device, shape, dtype):
    x = with_outliers(*shape, dtype, kernel_device)
    rowwise, columnwise = quantize_orientations(x, ROWS, SHARED)
    assert_same_bytes(rowwise, reference_quantize(x, ROWS))
    assert_same_bytes(columnwise, reference_quantize(x.T, SHARED))
    assert_same_bytes(quantize_orientations(x.T, None, SHARED)[0], reference_quantize(x, SHARED))


@pytest.mark.ragged
def test_the_norm_the_gather_and_the_requantizer(kernel_device):
    x, weight = with_outliers(260, 272, torch.bfloat16, kernel_device), torch.ones(272, device=kernel_device)
    (rstd,) = rms_norm(x, None, None, 1e-6, 0.0)
    normed = norm_reference.normalized(x, rstd, weight, 0.0).bfloat16()
    assert_same_bytes(rms_norm_columnwise(x, rstd, weight, 0.0, x.dtype, SHARED), reference_quantize(normed.T, SHARED))

    metadata = plan_groups(offsets_of((256, 4), kernel_device), 260)
    aligned = torch.nn.functional.pad(x, (0, 0, 0, metadata.aligned_rows - 260))
    assert_same_bytes(gather(x, metadata, ROWS, SHARED).columnwise, reference_quantize(aligned.T, SHARED))

    rows, order = ROWS.quantize(x), torch.arange(260, device=kernel_device)
    assert_same_bytes(requantize_columnwise(rows, order, SHARED), reference_quantize(rows.dequantize().T, SHARED))
