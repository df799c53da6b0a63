"""Experts and `GroupedLinear`, to and from FP8 folders."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import quantlib as ql
from tests.checkpoint.folders import (
    DEEPSEEK,
    assert_only_load_fp8_reads,
    assert_same_tensors,
    config_in,
    dequantized_state,
    empty_model,
    expanded,
    fp8_keys,
    fp8_weight,
    language_model,
    loaded_by_transformers,
    stored_in,
    unchanged,
    write_folder,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:(load_fp8|save_fp8|save_pretrained|freeze)")

TOKENS, EXPERTS = torch.arange(12).view(2, 6), "model.layers.0.mlp.experts"
OPTIONS = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 128, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64},
        **{"v_head_dim": 64, "qk_rope_head_dim": 128},
    },
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 3},
}
UNREADABLE = [("gpt_oss", {}), ("granitemoe", {}), ("mixtral", {"intermediate_size": 96})]


def mixture(kind, **options):
    return language_model(kind, **OPTIONS[kind] | options)


def experts_in(model):
    return model.get_submodule(EXPERTS).state_dict()


class LargestWide(TorchDispatchMode):
    """The most values that any new tensor of 16 bits or more had."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and result.itemsize > 1:
            self.count = max(self.count, result.numel())
        return result


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_they_load_frozen_and_are_written_back_as_they_came(kind, tmp_path, plain_device):
    model = mixture(kind).to(plain_device)
    ql.save_fp8(model, tmp_path / "first")
    loaded = empty_model(tmp_path / "first")
    with LargestWide() as largest:
        ql.load_fp8(loaded, tmp_path / "first", device=plain_device)
    assert 0 < largest.count < 128 * 128
    ql.freeze(frozen := copy.deepcopy(model))
    assert_same_tensors(experts_in(loaded), experts_in(frozen))
    ql.convert(model, {"*": ql.BlockScaling(pow2=False)})  # By name, so that no small layer is left.
    assert torch.equal(*(each(TOKENS.to(plain_device)).logits for each in (loaded, model)))
    with unchanged(loaded):
        ql.save_fp8(loaded, tmp_path / "second", skip="experts")
    stored = [stored_in(tmp_path / name) for name in ("first", "second")]
    assert_same_tensors(*({key: each[key] for key in each if "correction_bias" not in key} for each in stored))


def test_published_bytes_and_scales_are_kept_as_they_are(tmp_path):
    model, prefix = mixture("mixtral"), "model.layers.0.block_sparse_moe.experts"
    tensors = {key: tensor for key, tensor in model.state_dict().items() if EXPERTS not in key}
    for expert in range(3):
        for name, shape in (("w1", (256, 128)), ("w3", (256, 128)), ("w2", (128, 256))):
            tensors |= fp8_weight(f"{prefix}.{expert}.{name}.weight", *shape)
    damaged = tensors | {f"{prefix}.2.w2.weight_scale_inv": torch.ones(2, 2)}
    with unchanged(model), pytest.raises(ValueError, match=r"2\.w2\.weight_scale_inv.*has shape"):
        ql.load_fp8(model, write_folder(tmp_path, damaged))
    ql.load_fp8(model, write_folder(tmp_path, tensors))
    for suffix in ("", "_scale_inv"):
        halves = [tensors[f"{prefix}.2.{name}.weight{suffix}"].float() for name in ("w1", "w3")]
        assert torch.equal(experts_in(model)[f"gate_up_proj{suffix}"][2].float(), torch.cat(halves))
    ql.save_fp8(model, tmp_path)
    assert_same_tensors(*({k: t for k, t in each.items() if prefix in k} for each in (stored_in(tmp_path), tensors)))

    tensors[f"{prefix}.1.w2.weight"] = wide = torch.randn(128, 256).bfloat16()
    del tensors[f"{prefix}.1.w2.weight_scale_inv"]
    with pytest.warns(UserWarning, match="load dequantized.*only some of their layer's matrices are FP8"):
        ql.load_fp8(model, write_folder(tmp_path, tensors))
    assert torch.equal(experts_in(model)["down_proj"][1], wide)
    assert not hasattr(model.config, "quantization_config")


def test_stacks_have_blocks_for_each_matrix_and_freeze_only_together(tmp_path):
    model = mixture("mixtral", intermediate_size=96)
    up, down = fp8_weight(f"{EXPERTS}.gate_up_proj", 3, 192, 128), fp8_weight(f"{EXPERTS}.down_proj", 3, 128, 96)
    with pytest.warns(UserWarning, match="gate_up_proj load dequantized.*only some"):
        ql.load_fp8(model, write_folder(tmp_path, model.state_dict() | up))
    assert torch.equal(experts_in(model)["gate_up_proj"], expanded(*up.values()).bfloat16())
    ql.load_fp8(model, write_folder(tmp_path, model.state_dict() | up | down))
    assert_same_tensors({key: model.state_dict()[key] for key in up | down}, up | down)


def test_stacks_that_transformers_transposes_keep_their_blocks(tmp_path):
    text = {"hidden_size": 128, "moe_intermediate_size": 192, "num_experts": 2, "num_experts_per_tok": 1}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 9}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    model, key = transformers.Qwen3VLMoeForConditionalGeneration(config), "model.language_model.layers.0.mlp.experts"
    stacks = fp8_weight(f"{key}.gate_up_proj", 2, 128, 384) | fp8_weight(f"{key}.down_proj", 2, 192, 128)
    ql.load_fp8(model, write_folder(tmp_path, model.state_dict() | stacks))
    assert_same_tensors({key: model.state_dict()[key].mT for key in stacks}, stacks)
    with pytest.warns(UserWarning, match="stored stacked"):
        ql.save_fp8(model, tmp_path)
    with pytest.warns(UserWarning, match="stored stacked"):
        model.save_pretrained(tmp_path / "stock")
    for folder in (tmp_path, tmp_path / "stock"):
        ql.load_fp8(other := transformers.Qwen3VLMoeForConditionalGeneration(config), folder)
        assert_same_tensors(other.state_dict(), model.state_dict())


def test_gate_and_up_whose_blocks_do_not_line_up_load_dequantized(tmp_path):
    model = mixture("mixtral", intermediate_size=96)
    tensors = {key: tensor for key, tensor in model.state_dict().items() if EXPERTS not in key}
    for expert in range(3):
        for name, shape in (("w1", (96, 128)), ("w3", (96, 128)), ("w2", (128, 96))):
            tensors |= fp8_weight(f"{EXPERTS}.{expert}.{name}.weight", *shape)
    with pytest.warns(UserWarning, match="load dequantized.*96, is not a multiple of 128"):
        ql.load_fp8(model, write_folder(tmp_path, tensors))
    up = expanded(*(tensors[f"{EXPERTS}.2.w3.weight{suffix}"] for suffix in ("", "_scale_inv")))
    assert torch.equal(experts_in(model)["gate_up_proj"][2, 96:], up.bfloat16())


def test_damaged_experts_are_refused(tmp_path):
    ql.save_fp8(model := mixture("mixtral"), tmp_path)
    stored, key = stored_in(tmp_path), "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    rest = {name: tensor for name, tensor in stored.items() if not name.startswith(key)}
    for tensors, message in (
        ({name.replace("experts.1.", "experts.3."): stored[name] for name in stored}, r"lacks .*experts\.1\.w"),
        ({name.replace(".1.w3", ".3.w3"): stored[name] for name in stored}, f"lacks {key}"),
        (rest, f"lacks {key}"),
        (rest | {key: stored[key].view(torch.int8)}, f"{key} is int8"),
        (rest | {key: stored[key].bfloat16(), f"{key}_scale_inv": stored[f"{key}_scale_inv"]}, "_scale_inv, for"),
    ):
        with unchanged(model), pytest.raises(ValueError, match=message):
            ql.load_fp8(model, write_folder(tmp_path, tensors))


@pytest.mark.parametrize(("kind", "options"), UNREADABLE)
def test_those_that_transformers_cannot_read_are_stored_in_fp8_only_if_frozen(kind, options, tmp_path):
    model, left = mixture(kind, **options), "experts are not stored in FP8, since.*freeze.*save_fp8"
    with pytest.warns(UserWarning, match=left):
        ql.save_fp8(model, tmp_path)
    ql.freeze(dense := copy.deepcopy(model), skip="experts")
    assert_same_tensors(loaded_by_transformers(tmp_path).state_dict(), dequantized_state(dense))
    declared = config_in(tmp_path)["quantization_config"]
    assert any(name.endswith(".experts") for name in declared["modules_to_not_convert"])
    with pytest.raises(ValueError, match=f"no layer to store.*{left}"):
        ql.save_fp8(model, tmp_path, skip="self_attn")

    ql.freeze(model)
    with pytest.warns(UserWarning, match="stored stacked.*load_fp8.*revert"):
        ql.save_fp8(model, folder := tmp_path / "frozen")
    assert_only_load_fp8_reads(folder, model)
    ql.revert(model)
    with pytest.warns(UserWarning, match=left):
        ql.save_fp8(model, folder)
    loaded_by_transformers(folder)


@pytest.mark.parametrize("width", [128, 256])
def test_save_pretrained_writes_a_matrix_each_as_save_fp8_does(width, tmp_path):
    model = mixture("mixtral", hidden_size=width, intermediate_size=384)
    ql.freeze(model.model)
    ql.save_fp8(model, exported := tmp_path / "exported")
    model.save_pretrained(tmp_path)
    assert_same_tensors(stored_in(tmp_path), stored_in(exported))
    assert config_in(tmp_path)["quantization_config"] == config_in(exported)["quantization_config"]
    assert_same_tensors(loaded_by_transformers(tmp_path).state_dict(), dequantized_state(model))
    with pytest.warns(UserWarning, match="stored stacked"):
        model.save_pretrained(tmp_path, save_original_format=False)
    assert_only_load_fp8_reads(tmp_path, model)


@pytest.mark.parametrize(
    ("kind", "options"), [*UNREADABLE, ("mixtral", {"hidden_size": 256, "intermediate_size": 224})]
)
def test_otherwise_save_pretrained_writes_stacks(kind, options, tmp_path):
    model = mixture(kind, **options)
    ql.freeze(model.model, skip="self_attn")
    with pytest.warns(UserWarning, match="stored stacked.*load_fp8"):
        model.save_pretrained(tmp_path)
    assert_only_load_fp8_reads(tmp_path, model)


def test_a_copy_or_an_inner_model_saves_itself(tmp_path):
    ql.freeze(model := mixture("mixtral", intermediate_size=96))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.model):
        each.get_input_embeddings().weight.data.normal_()
        with pytest.warns(UserWarning, match="stored stacked"):
            each.save_pretrained(tmp_path)
        ql.load_fp8(loaded := type(each)(each.config).bfloat16(), tmp_path)
        assert_same_tensors(loaded.state_dict(), each.state_dict())


def test_scales_that_an_earlier_release_let_transformers_cut_are_not_loaded(tmp_path):
    ql.save_fp8(model := mixture("mixtral"), tmp_path)
    marked = DEEPSEEK | {"scale_fmt": "stacked experts, which only quantlib.load_fp8 reads"}
    with unchanged(model), pytest.raises(ValueError, match=r"they were split.*save_fp8"):
        ql.load_fp8(model, write_folder(tmp_path, stored_in(tmp_path), marked))


@pytest.mark.parametrize("recipe", [None, ql.BlockScaling(pow2=False), ql.RowScaling()], ids=["pow2", "fp32", "rows"])
def test_converted_experts_are_stored_with_the_scales_that_they_run_with(recipe, tmp_path):
    ql.convert(model := mixture("mixtral"), recipe, skip="self_attn")
    ql.save_fp8(model, tmp_path)
    assert len(fp8_keys(stored_in(tmp_path))) == 3 * 3
    ql.load_fp8(loaded := empty_model(tmp_path), tmp_path)
    with ql.fp8_recipe():
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_experts_that_convert_left_are_left(tmp_path):
    ql.convert(model := mixture("mixtral"), skip="experts")
    ql.save_fp8(model, tmp_path)
    assert len(fp8_keys(stored_in(tmp_path))) == 4
    assert EXPERTS in config_in(tmp_path)["quantization_config"]["modules_to_not_convert"]


def test_a_plain_grouped_linear_does_not_make_a_model_converted(tmp_path):
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), ql.GroupedLinear(2, 8, 8)])
    ql.save_fp8(model, tmp_path)
    assert fp8_keys(stored_in(tmp_path)) == {"0.weight", "1.weight", "2.weight"}
    ql.convert(model, skip="1", fuse=())
    ql.save_fp8(model, tmp_path)
    assert fp8_keys(stored_in(tmp_path)) == {"0.weight", "2.weight"}


def test_grouped_linear(tmp_path, plain_device):
    def build(device):
        return nn.ModuleList(ql.GroupedLinear(3, 130, 200, True, device) for _ in range(2))

    ql.save_fp8(model := build(plain_device), tmp_path, skip="1")
    assert config_in(tmp_path)["quantization_config"]["ignored_layers"] == ["1"]
    ql.load_fp8(loaded := build("meta"), tmp_path, device=plain_device)
    ql.freeze(model, skip="1")
    assert fp8_keys(stored_in(tmp_path)) == {"0.weight"}
    ql.save_fp8(loaded, tmp_path, skip="1")
    for tensors in (loaded.state_dict(), stored_in(tmp_path)):
        assert_same_tensors(tensors, model.state_dict())
