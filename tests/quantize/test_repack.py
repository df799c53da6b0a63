import pytest
import torch

from quantlib.quantize.repack import repack
from tests.support.data import TILES, assert_same_bytes, reference_quantize, varied


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(0, 130), (7, 0), (1, 1), (192, 576), (129, 257), (520, 712), (256, 640)], ids=str)
def test_it_equals_quantizing_in_that_orientation(kernel_device, shape):
    weight = varied(*shape)
    tiles = reference_quantize(weight, TILES)
    stored = tiles.data.view(torch.uint8).contiguous().to(kernel_device), tiles.scale.contiguous().to(kernel_device)
    assert_same_bytes(repack(*stored), tiles)
    assert_same_bytes(repack(*stored, transposed=True), reference_quantize(weight.T, TILES))


def test_a_weight_that_needs_no_padding_is_not_copied():
    tiles = TILES.quantize(varied(48, 256))
    assert repack(tiles._data.view(torch.uint8), tiles.scale)._data.data_ptr() == tiles._data.data_ptr()


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    stored = torch.zeros(2**17 + 16, 2**14, dtype=torch.uint8, device="cuda")
    stored[-16:] = torch.randint(120, (16, 2**14))
    scale = torch.rand(2**10 + 1, 2**7, device="cuda")
    result = repack(stored, scale, transposed=True)
    assert torch.equal(result.data[:, -16:].view(torch.uint8), stored[-16:].T)
    assert torch.equal(result.scale, scale.T)
