import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantlib as ql
from tests.frameworks import pages
from tests.support.hugging_face import TOKENS
from tests.support.training import expect_gemms


@pytest.mark.filterwarnings("error:save_fp8")  # It warns of each of the servers' rules that a layer breaks.
def test_the_page_exports_a_folder_in_the_servers_form_that_loads_in_fp8(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, folder = pages.run(pages.examples("serving")[0]), tmp_path / "my-model-fp8"
    label = json.loads((folder / "config.json").read_text())["quantization_config"]
    expected = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    assert label.items() >= (expected | {"scale_fmt": "ue8m0", "ignored_layers": ["lm_head"]}).items()
    stored = load_file(folder / "model.safetensors")
    fp8 = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]
    assert len(fp8) == 7
    assert all(stored[f"{name}_scale_inv"].shape == tuple(size // 128 for size in stored[name].shape) for name in fp8)

    ql.load_fp8(loaded := AutoModelForCausalLM.from_config(names["config"]).bfloat16(), folder)
    with torch.no_grad(), expect_gemms(7 + 4):  # The converted block joins q, k and v, and gate and up.
        assert torch.equal(loaded(TOKENS).logits, names["model"](TOKENS).logits)
