"""FP8 folders as other tools write them, and comparisons of models and folders."""

import contextlib
import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import quantlib as ql
from quantlib.formats import E4M3
from tests.support.data import assert_all_equal

DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BLOCK_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128], "symmetric": True}
DYNAMIC_ACTIVATIONS = {"input_activations": {"type": "float", "num_bits": 8, "dynamic": True}}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": BLOCK_WEIGHTS} | DYNAMIC_ACTIVATIONS},
}


def network():
    return nn.Sequential(nn.Linear(130, 192), nn.LayerNorm(192), nn.Linear(192, 576, bias=False), nn.Linear(576, 3))


def fp8_weight(key, *shape):
    """Values that use little of their range, and scales that are no powers of two: requantizing would change both."""
    grid = *shape[:-2], *(-(-size // 128) for size in shape[-2:])
    return {key: torch.randn(shape).to(E4M3), f"{key}_scale_inv": torch.rand(grid) / 10 + 0.01}


def expanded(data, scale):
    rows, columns = data.shape[-2:]
    return data.float() * scale.float().repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]


def network_tensors():
    """Its last layer is not quantized."""
    wide = {key: torch.randn_like(tensor) for key, tensor in network().state_dict().items()}
    return wide | fp8_weight("0.weight", 192, 130) | fp8_weight("2.weight", 576, 192)


def write_folder(folder, tensors, quantization=DEEPSEEK, sharded=False):
    """If sharded, no scale is in its weight's file."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}, indent=2))
    names = {key: f"model-0000{1 + ('scale' in key)}-of-00002" if sharded else "model" for key in tensors}
    names = {key: f"{name}.safetensors" for key, name in names.items()}
    for name in set(names.values()):
        safetensors.torch.save_file({key: tensors[key] for key in names if names[key] == name}, folder / name)
    if sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}, indent=2))
    return folder


def stored_in(folder):
    return {key: t for path in folder.glob("*.safetensors") for key, t in safetensors.torch.load_file(path).items()}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def fp8_keys(tensors):
    return {key for key, tensor in tensors.items() if tensor.dtype == E4M3}


def assert_same_tensors(actual, expected):
    assert {key: t.dtype for key, t in actual.items()} == {key: t.dtype for key, t in expected.items()}
    assert_all_equal(*([tensors[key].cpu().float() for key in expected] for tensors in (actual, expected)))


@contextlib.contextmanager
def unchanged(model):
    classes, state = list(map(type, model.modules())), {key: t.clone() for key, t in model.state_dict().items()}
    yield
    assert list(map(type, model.modules())) == classes
    assert_same_tensors(model.state_dict(), state)


def language_model(kind="llama", **options):
    """In bfloat16, with sizes that are multiples of 128."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 256, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | options, bos_token_id=None, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def empty_model(folder):
    """As the manual builds it."""
    transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    with accelerate.init_empty_weights():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def loaded_by_transformers(folder):
    transformers = pytest.importorskip("transformers")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True), output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def dequantized_state(model):
    ql.revert(twin := copy.deepcopy(model))
    return twin.state_dict()


def assert_only_load_fp8_reads(folder, model):
    ql.load_fp8(loaded := empty_model(folder), folder)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match=r"only quantlib\.load_fp8 reads"):
        pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)
