"""The grouped GEMM that quantizes its weights as it loads them, against quantizing them first."""

from unittest import mock

import pytest
import torch

import quantlib as ql
from quantlib._compat.triton import DIRECT_RELEASES
from quantlib.formats import E4M3, E5M2
from quantlib.matmul.grouped import quantizing
from quantlib.matmul.grouped.quantizing import quantizes_on_load, quantizing_gemm
from quantlib.quantize.grouped.metadata import plan_groups
from quantlib.quantize.grouped.op import gather
from tests.support.data import ROWS, TILES, assert_all_equal, label, varied
from tests.support.experts import layer_of, routed, step
from tests.support.groups import LENGTHS, offsets_of, quantized_first
from tests.support.targets import GPUS, pretend, skip_without_gluon


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("n", "k", "dtype"), [(128, 128, E4M3), (384, 896, E5M2)], ids=label)
@pytest.mark.parametrize("sms", [2, 132])
def test_on_hopper_it_gives_the_same_bits(n, k, dtype, transposed, sms):
    lengths = (*LENGTHS, 256, 600)
    weights = varied(len(lengths) * n, k, torch.bfloat16, "cuda").view(-1, n, k)
    weights[1, :128, :128], weights[2, 5, 7], weights[5, -1, -1] = 0, torch.nan, -torch.inf
    weights[4] *= 2.0**-120
    weights[7, 100, 99] = 2.0**100
    weights = weights.mT.contiguous().mT if transposed else weights
    with pretend(skip_without_gluon()._replace(sms=sms)):
        metadata = plan_groups(offsets_of(lengths, "cuda"), sum(lengths) + 300, aligned_out=True)
        x = varied(metadata.rows, k, torch.bfloat16, "cuda")
        a = gather(x, metadata, ql.SubchannelQuantizer(dtype=dtype), None).rowwise
        actual, expected = quantizing_gemm(a, weights, metadata), quantized_first(a, weights, metadata)
    assert 0 < expected.isnan().sum() < expected.numel() / 4
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("column_major", [False, True])
def test_experts_take_it_for_all_four_products_and_give_the_same_bits(column_major):
    layer = layer_of("mixtral", "cuda", hidden_size=256).bfloat16()
    for parameter in layer.parameters() if column_major else ():
        parameter.data = parameter.data.mT.contiguous().mT
    ql.convert(layer, ql.BlockScaling())
    inputs, target = routed(layer, width=256), skip_without_gluon()._replace(sms=2)
    with mock.patch("quantlib.modules.core.experts.quantizing_gemm", wraps=quantizing_gemm) as calls:
        with pretend(target):
            actual = [step(layer, *inputs) for _ in range(2)]  # The second replays the first.
        with pretend(target._replace(name="no plan yet")), mock.patch.object(quantizing, "MOST_ROWS", 0):
            expected = step(layer, *inputs)
    assert calls.call_count == (4 if target.triton in DIRECT_RELEASES else 8)
    for results in actual:
        assert_all_equal(results, expected)


def test_it_is_chosen_for_few_rows_of_whole_bfloat16_tiles_on_hopper():
    weights = torch.empty(2, 256, 128, dtype=torch.bfloat16)

    def chosen(weights=weights, quantizer=TILES, rows=768, dtype=torch.bfloat16, arch="sm_90"):
        metadata = plan_groups(torch.tensor([0, rows]), rows, aligned_out=True)
        with pretend(GPUS[arch]):
            return quantizes_on_load(weights, quantizer, metadata, dtype)

    assert chosen()
    assert chosen(weights.mT)
    others = [{"weights": other} for other in (weights.float(), weights[:, :128], weights.view(2, 512, 64))]
    others += [{"quantizer": other} for other in (ROWS, ql.BlockQuantizer(pow2=False), ql.BlockQuantizer(dtype=E5M2))]
    others += [{"rows": 769}, {"rows": 0}, {"dtype": torch.float32}, {"arch": "sm_89"}]
    others += [{"weights": weights.new_empty(weights.numel() + 1)[1:].view_as(weights)}]
    assert not any(chosen(**other) for other in others)
