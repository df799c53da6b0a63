"""transformers' decoder layers as fused blocks, beside the same models converted layer by layer."""

import contextlib
import copy
import gc
import importlib
import pickle
import sys
import warnings
import weakref
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import quantlib as ql
from quantlib.modules.integrations.huggingface.classes import FusedBlock
from quantlib.modules.integrations.huggingface.decoder import check, halves
from quantlib.modules.integrations.huggingface.decoder.layer import _FAMILIES
from tests.support.data import assert_all_equal, relative_error
from tests.support.fusion import Ops, assert_all_close, assert_as_accurate
from tests.support.hugging_face import MIXTURES, TOKENS, build, train_once, transformers
from tests.support.training import expect_gemms

DEFAULT = ql.BlockScaling()
STACKED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": STACKED | {"head_dim": 64, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": STACKED | {"head_dim": 64},
    # Each token takes every expert. A changed choice can move a gradient by half, which would hide a wrong term.
    "qwen3_moe": MIXTURES["qwen3_moe"] | {"head_dim": 16, "num_experts_per_tok": 5},
    "mixtral": MIXTURES["mixtral"] | {"num_experts_per_tok": 4},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": STACKED | {"head_dim": 64, "sliding_window": 4},
    "phi3": {"intermediate_size": 128, "pad_token_id": 0, "partial_rotary_factor": 0.5},
}


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    halves._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A fused")
        yield


def models(kind="qwen3", device="cpu", recipe=DEFAULT, fuse="auto", **options):
    """The original with weights that all matter, a fused copy, and one that is converted layer by layer."""
    stock = build(kind, device, **FAMILIES[kind] | options)
    for name, parameter in stock.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
        elif "proj" in name:
            parameter.data *= 3
    fused, unfused = copy.deepcopy(stock), copy.deepcopy(stock)
    ql.convert(fused, recipe, fuse=fuse)
    ql.convert(unfused, recipe, fuse=())
    assert isinstance(fused.model.layers[0], FusedBlock)
    return stock, fused, unfused


def train(model, block=None, **arguments):
    return train_once(model, block or contextlib.nullcontext(), **arguments)


def compare(stock, fused, unfused, block=None, **arguments):
    assert_as_accurate(*(train(model, block, **arguments) for model in (fused, unfused, stock)))


def fused_ops(model, **arguments):
    with Ops() as ops:
        train(model, **arguments)
    return ops.counts["rotary"], ops.counts["rms_norm_backward"]


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_fused_and_trains_as_it_did(plain_device, kind):
    stock, fused, unfused = models(kind, plain_device)
    compare(stock, fused, unfused)
    norms = 1 if kind in MIXTURES else 4 if kind in ("gemma2", "gemma3_text") else 2
    assert fused_ops(fused) == (2, 2 * norms)
    assert fused.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_so_it_does_in_mxfp8(plain_device, kind):
    stock, fused, unfused = models(kind, plain_device, recipe=ql.MXScaling())
    compare(stock, fused, unfused)
    assert fused_ops(fused)[0] == 2


@pytest.mark.ragged
@pytest.mark.parametrize(
    "kind", ["llama", *[pytest.param(kind, marks=pytest.mark.sweep) for kind in ("gemma3_text", "phi3")]]
)
def test_the_kernels_and_their_replays(kernel_device, kind):
    trio = [model.bfloat16() for model in models(kind, kernel_device, num_hidden_layers=1)]
    compare(*trio)
    assert_all_equal(train(trio[1]), train(trio[1]))


def test_queries_keys_and_values_are_one_gemm_and_gate_and_up_another():
    fused = models()[1]
    with expect_gemms(2 * 4 * 3):
        train(fused)


def _layer_classes():
    names = transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES
    folders = {transformers.models.auto.configuration_auto.model_type_to_module_name(kind) for kind in names}
    for family in _FAMILIES.split():
        folder = max((name for name in folders if family.lower().startswith(name.replace("_", ""))), key=len)
        yield pytest.param(folder, f"{family}DecoderLayer", id=family)


@pytest.mark.parametrize(("folder", "name"), list(_layer_classes()))
def test_each_listed_class_passes_its_check_on_the_meta_device(folder, name):
    home = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    configs = vars(importlib.import_module(f"transformers.models.{folder}.configuration_{folder}"))
    family = name.removesuffix("DecoderLayer")
    choices = f"{family}TextConfig", f"{family}Config", f"{family.replace('Thinker', '')}Config"
    config = next(configs[choice] for choice in choices if choice in configs)()
    unset = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_shared_experts": 1, "head_dim": 64}
    vars(config).update({key: value for key, value in unset.items() if getattr(config, key, value) is None})
    with torch.device("meta"):
        layer = getattr(home, name)(config, 0)
    ql.convert(layer)
    assert isinstance(layer, FusedBlock), ql.convert(layer)


PADDED = torch.ones_like(TOKENS).triu(4).flip(0)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"attention_mask": PADDED, "labels": TOKENS.masked_fill(PADDED.roll(1) * PADDED == 0, -100)},
        {"position_ids": torch.stack([torch.arange(13) % 5, torch.arange(13) % 7]), "use_cache": False},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": TOKENS.flip(1), "num_items_in_batch": 7},
    ],
    ids=["padded", "packed", "accumulated", "shifted"],
)
def test_masks_positions_and_the_losss_arguments(implementation, arguments):
    trio = models(attn_implementation=implementation)
    compare(*trio, **arguments)
    assert fused_ops(trio[1], **arguments) == (2, 4)


@pytest.mark.parametrize("tokens", [1, pytest.param(8191, marks=pytest.mark.gpu)])
def test_one_token_and_many(tokens):
    device = "cpu" if tokens == 1 else "cuda"
    ids, results = torch.randint(99, (1, tokens), device=device), []
    for model in models(device=device):
        logits = model(ids).logits
        results.append([logits, *torch.autograd.grad(logits.square().sum(), [*model.parameters()])])
    assert_as_accurate(*results[1:], results[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_generation_with_a_cache_follows_the_whole_forward(kind, cache):
    fused = models(kind)[1].eval()
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with Ops() as ops:
        found = fused.generate(TOKENS[:, 1:], cache_implementation=cache, disable_compile=True, **options)
    assert ops.counts["rotary"] == 2 * 3
    assert relative_error(torch.stack(found.logits, 1), fused(found.sequences).logits[:, -4:-1]) < 0.02


def test_recorded_outputs_are_whole_and_the_block_stays_fused():
    stock, fused, unfused = models(attn_implementation="eager")
    for name in ("hidden_states", "attentions"):
        found = [model(TOKENS, **{f"output_{name}": True})[name] for model in (fused, unfused, stock)]
        assert len(found[0]) == (3 if name == "hidden_states" else 2)
        assert_as_accurate(*found)
    assert fused_ops(fused) == fused_ops(fused, output_hidden_states=True) == (2, 4)


@pytest.mark.parametrize(
    "part",
    [
        "self_attn.k_proj",
        "self_attn.o_proj",
        "self_attn.q_norm",
        "input_layernorm",
        "mlp",
        "mlp.down_proj",
        "self_attn",
    ],
)
def test_a_hook_inside_a_block_runs_and_the_user_is_told_once(part):
    trio = models()
    for model in trio:
        for layer in model.model.layers:
            layer.get_submodule(part).register_forward_hook(lambda _, x, y: (-y[0], None) if type(y) is tuple else -y)
    with pytest.warns(UserWarning, match="A fused Qwen3DecoderLayer.*has hooks") as caught:
        compare(*trio)
    assert len([warning for warning in caught if "A fused" in str(warning.message)]) == 1


def test_a_replaced_rotation_or_forward_is_followed(monkeypatch):
    trio = models()
    home = sys.modules[type(trio[0]).__module__]
    with monkeypatch.context() as patch:
        patch.setattr(home, "rotate_half", importlib.import_module("transformers.models.glm.modeling_glm").rotate_half)
        with pytest.warns(UserWarning, match="other results"):
            compare(*trio)
        assert "other results" in str(ql.convert(copy.deepcopy(trio[0])))
    original = home.Qwen3RMSNorm.forward
    monkeypatch.setattr(home.Qwen3RMSNorm, "forward", lambda self, x: original(self, x.clamp(max=1e4)))
    with pytest.warns(UserWarning, match="does not have transformers' own code"):
        compare(*trio)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_rotation_that_differs_only_on_long_sequences_is_followed(monkeypatch, name):
    def scaled(x, *rest):
        return original(x * (1 if x.shape[2] < 8 else 3), *rest)

    trio = models()
    original = getattr(home := sys.modules[type(trio[0]).__module__], name)
    monkeypatch.setattr(home, name, scaled)
    with pytest.warns(UserWarning, match=f"its {name} does not have transformers' own code"):
        compare(*trio)


def test_an_attention_whose_forward_is_replaced_shares_no_input_by_default(monkeypatch):
    kind = type((model := build("llama")).model.layers[0].self_attn)
    monkeypatch.setattr(kind, "forward", lambda *args, forward=kind.forward, **kwargs: forward(*args, **kwargs))
    assert '"qkv" not fused: its forward is unknown' in ql.convert(model).layers[0].note


def test_dropout_on_the_residual_is_applied():
    trio = models("phi3")
    for model in trio:
        model.model.layers[0].resid_attn_dropout.p = 0.5
    with pytest.warns(UserWarning, match="resid_attn_dropout is in use"):
        compare(*trio)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "phi3"])
def test_with_no_recipe_active_and_after_revert_it_is_the_original(kind):
    stock, fused, _ = models(kind, recipe=None)
    assert_all_equal(train(fused), expected := train(stock))
    assert not torch.equal(train(fused, ql.fp8_recipe())[0], expected[0])
    ql.revert(fused)
    assert [type(part) for part in fused.modules()] == [type(part) for part in stock.modules()]
    assert vars(fused).keys() == vars(stock).keys()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(plain_device, reentrant):
    fused = models(device=plain_device, recipe=None, attn_implementation="eager")[1]
    expected = train(fused, ql.fp8_recipe(), use_cache=False)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_equal(train(fused, ql.fp8_recipe(), use_cache=False), expected)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_float32_weights_under_autocast(plain_device, kind):
    compare(*models(kind, plain_device), torch.autocast(plain_device.type, torch.bfloat16))


def test_a_compiled_model_has_no_graph_break():
    stock, fused, unfused = models()
    fused.compile(fullgraph=True, backend="aot_eager")
    compare(stock, fused, unfused, use_cache=False)


def test_copies_pickles_and_frozen_models_stay_fused():
    fused = models("phi3")[1]
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_all_equal(train(other), train(fused))
    expected = train(fused)
    ql.freeze(fused)
    assert fused_ops(fused) == (2, 4)
    assert_all_close(train(fused)[:2], expected[:2], 0.01)


def test_adapters_that_come_later_are_not_passed_over():
    peft = pytest.importorskip("peft")
    config, trio = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False), []
    for model in models():
        torch.manual_seed(0)
        trio.append(peft.get_peft_model(model, copy.deepcopy(config)))
    with pytest.warns(UserWarning, match="q_proj has been wrapped"):
        compare(*trio)


def test_auto_keeps_the_logits_and_all_fuses_the_head():
    stock, fused, unfused = models()
    with Ops() as ops:
        output = fused(TOKENS, labels=TOKENS)
    assert ops.counts["cross_entropy"] == 1
    assert_all_close([output.loss], [stock.loss_function(output.logits, TOKENS, 99)], 1e-6)
    report = ql.convert(fused, DEFAULT, fuse="all")
    assert fused(TOKENS, labels=TOKENS).logits is None
    assert "fused with the loss" in str(report)
    assert_all_close(train(fused), train(unfused), 0.2)


def test_the_report_says_what_is_fused_and_why_not():
    text = str(ql.convert(build("qwen3", head_dim=16)))
    for part in (
        "fused block",
        "fused gated MLP (silu)",
        "loss_function uses the cross-entropy kernel",
        "Weights in FP8: 88%",
    ):
        assert part in text
    (watched := build("llama")).lm_head.register_forward_hook(lambda *_: None)
    assert '"head" not fused: its head has hooks' in str(ql.convert(watched, ql.RowScaling(), fuse="all"))
    assert "its recipe does not have blockwise" in str(ql.convert(build("llama"), ql.RowScaling()))
    with pytest.raises(ql.UnsupportedError, match='nothing in GPT2LMHeadModel can be fused as "block"'):
        ql.convert(build("gpt2"), fuse="block")


def test_a_loss_of_the_models_own_is_kept_whenever_it_comes(monkeypatch):
    own, later = build("llama"), models("llama")[1]
    own.__class__ = type("Own", (type(own),), {"loss_function": lambda self, logits, **_: logits.sum() * 0 + 7})
    assert "cross-entropy" not in str(ql.convert(own, DEFAULT))
    monkeypatch.setitem(transformers.loss.loss_utils.LOSS_MAPPING, "Other", lambda logits, **_: logits.sum() * 0 + 7)
    later.loss_type = "Other"
    assert [float(train(model)[0]) for model in (own, later, copy.deepcopy(later))] == [7] * 3
    with pytest.raises(ql.UnsupportedError, match="not the default"):
        ql.convert(later, fuse="head")


@pytest.mark.parametrize("fuse", ["auto", "all"])
@pytest.mark.parametrize("name", ["ForCausalLMLoss", "fixed_cross_entropy", "cross_entropy"])
def test_a_loss_that_is_patched_into_transformers_is_kept(monkeypatch, name, fuse):
    def patched(logits, *_, **__):
        return logits.sum() * 0 + 7

    earlier, home, patched.__name__ = models("llama", fuse=fuse)[1], transformers.loss.loss_utils, name
    monkeypatch.setattr(nn.functional if name == "cross_entropy" else home, name, patched)
    monkeypatch.setitem(home.LOSS_MAPPING, "ForCausalLM", home.ForCausalLMLoss)
    assert "cross-entropy" not in str(ql.convert(later := build("llama"), DEFAULT, fuse=fuse))
    assert float(train(later)[0]) == 7
    if fuse == "auto":
        assert float(train(earlier)[0]) == 7
    else:
        with pytest.raises(ql.UnsupportedError, match="not the default"):
            train(earlier)


def test_a_copy_that_outlives_its_model_can_be_pickled():
    model = copy.copy(models("llama")[1])
    assert_all_equal(train(pickle.loads(pickle.dumps(model))), train(model))


def test_the_check_works_where_parameters_go_to_the_meta_device(monkeypatch):
    monkeypatch.setattr(check, "_patterns", {})
    with pytest.importorskip("accelerate").init_empty_weights():
        assert "fused block" in str(ql.convert(build("llama", "meta")))


def test_a_layer_that_breaks_the_check_does_not_keep_others_unfused(monkeypatch):
    monkeypatch.setattr(check, "_patterns", {})
    del (broken := build("llama")).model.layers[0].self_attn.scaling
    notes = [layer.note for layer in ql.convert(broken).layers if layer.name.endswith("o_proj")]
    assert "could not be checked" in notes[0]
    assert notes[1] == "fused block"


def test_an_mlp_that_is_built_from_a_fused_ones_class_runs_its_own_forward():
    stock, fused, _ = models("llama")
    (mlp := type(fused.model.layers[0].mlp)(fused.config)).load_state_dict(stock.model.layers[0].mlp.state_dict())
    x = torch.randn(3, 144)
    assert torch.equal(mlp(x), stock.model.layers[0].mlp(x))


def test_a_deleted_model_is_freed_at_once():
    ql.convert(model := build("llama"), DEFAULT)
    alive = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_subclass_of_a_norm_is_not_taken_for_it():
    trio = models("gemma2")
    for model in trio:
        norm = model.model.layers[0].input_layernorm
        norm.__class__ = type("Own", (type(norm),), {"_norm": lambda self, x: x.tanh()})
    with pytest.warns(UserWarning, match="its Own does not have transformers' own code"):
        compare(*trio)


@pytest.mark.parametrize("replace", [nn.Sequential, lambda _: nn.Identity(), lambda _: None])
def test_a_layer_whose_attention_is_wrapped_or_gone_is_converted_unfused(replace):
    model = build("llama")
    model.model.layers[0].self_attn = replace(model.model.layers[0].self_attn)
    ql.convert(model)
    assert [isinstance(layer, FusedBlock) for layer in model.model.layers] == [False, True]


def test_a_dispatch_mode_sees_nothing_of_the_check():
    check._patterns.clear()
    model = build("llama")
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert "fused block" in str(ql.convert(model))


def test_other_kinds_may_be_named_beside_or_after_it():
    ql.convert(model := build("llama"), fuse=("block", "qkv"))
    assert "fused block" in str(ql.convert(model, fuse=("mlp", "qkv")))


def test_the_check_changes_neither_the_random_state_nor_the_registry():
    model, functions = build("llama"), transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    check._patterns.clear()
    before = torch.get_rng_state(), list(functions)
    ql.convert(model)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert list(functions) == before[1]


def test_a_layer_with_a_forward_of_its_own_gets_the_pieces_that_fit():
    model = build("llama")
    stock = type(model.model.layers[0])
    model.model.layers[0].__class__ = type("Own", (stock,), {"forward": lambda self, x, **_: nn.functional.relu(x)})
    ql.convert(model)
    assert [isinstance(layer, FusedBlock) for layer in model.model.layers] == [False, True]
    assert hasattr(model.model.layers[0].mlp, "gated_form")


@pytest.mark.slow
def test_the_gradients_of_a_trained_model_with_and_without_fp8_activations():
    """`pytest -s` prints the figures."""
    name, errors = "HuggingFaceTB/SmolLM2-135M", {}
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["compound"], return_tensors="pt").input_ids[
        :, :512
    ]

    def gradient(model):
        return torch.cat(
            [
                grad.flatten()
                for grad in torch.autograd.grad(model(tokens, labels=tokens).loss, [*model.model.layers.parameters()])
            ]
        )

    exact = gradient(stock)
    for key, recipe, fuse in (
        ("unfused", DEFAULT, ()),
        ("fused", DEFAULT, "auto"),
        ("fp8_activations", ql.BlockScaling(fp8_activations=True), "auto"),
    ):
        ql.convert(model := copy.deepcopy(stock), recipe, fuse=fuse)
        errors[key] = relative_error(found := gradient(model), exact)
        if key == "fused":
            fused = found
    print(errors, relative_error(found, fused))
    assert errors["fused"] < 1.25 * errors["unfused"]
    assert errors["fp8_activations"] < 1.05 * errors["fused"]
    assert relative_error(found, fused) < 0.15
