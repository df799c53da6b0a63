import copy

import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel, FluxTransformer2DModel
from safetensors.torch import load_file

import quantlib as ql
from tests.frameworks import pages
from tests.support.training import expect_gemms, notes

LAYERS = 2 * 6  # two blocks' attention and MLP


def test_the_page_trains_saves_and_loads_in_fp8(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with expect_gemms(5 * 3 * LAYERS + LAYERS):
        names = pages.run(pages.examples("diffusers")[0])
    assert names["loss"] < 0.9 * names["noise"].square().mean()
    inputs = names["noise"], names["timesteps"], names["labels"]
    assert torch.equal(names["prediction"], names["model"].eval()(*inputs).sample)
    stored = load_file(tmp_path / "dit-fp8/model.safetensors")
    fp8 = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]
    assert len(fp8) == LAYERS
    assert not [name for name in fp8 if "norm1" in name or "proj_out" in name]  # timestep, modulation and output
    DiTPipeline(DiTTransformer2DModel(1, num_layers=1), AutoencoderKL(), DDIMScheduler()).save_pretrained("pipeline")
    pipeline = DiTPipeline.from_pretrained("pipeline", transformer=names["loaded"])
    with expect_gemms(2 * LAYERS):
        pipeline([1], num_inference_steps=2, output_type="pt")
    with pytest.raises(ValueError, match="quantization type"):
        DiTTransformer2DModel.from_pretrained("dit-fp8")


def test_projections_that_diffusers_has_fused_run_in_fp8():
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)}
    stock = FluxTransformer2DModel(
        num_layers=1, num_single_layers=0, attention_head_dim=32, num_attention_heads=4, **sizes
    )
    stock.fuse_qkv_projections()
    model = copy.deepcopy(stock)
    assert "proj_out" in notes(ql.convert(model, ql.BlockScaling()))
    inputs = torch.randn(1, 16, 16), torch.randn(1, 8, 32), torch.randn(1, 32), torch.ones(1)
    places = {"img_ids": torch.zeros(16, 3), "txt_ids": torch.zeros(8, 3)}
    with expect_gemms(2 * (1 + 4)):  # For the image and the text: an embedder, and a block of four layers.
        sample = model(*inputs, **places).sample
    expected = stock(*inputs, **places).sample
    assert (sample - expected).norm() < 0.06 * expected.norm()
