"""`fuse=("mlp", "qkv")` on transformers' models, against the same models converted without it."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import quantlib as ql
from tests.support.data import assert_all_equal
from tests.support.fusion import Ops, assert_all_close
from tests.support.hugging_face import TOKENS, build, train_once, transformers

BOTH = "mlp", "qkv"


def pair(model, fuse=BOTH):
    """The model fused, the report's notes, and a copy that is only converted."""
    unfused = copy.deepcopy(model)
    ql.convert(unfused, fuse=())
    return model, {layer.note for layer in ql.convert(model, fuse=fuse).layers}, unfused


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2"])
def test_language_models_fuse_and_train_alike(kind):
    fused, notes, unfused = pair(build(kind, head_dim=48))
    assert f"fused gated MLP ({'gelu_tanh' if 'gemma' in kind else 'silu'})" in notes
    with Ops() as ops:
        actual = train_once(fused, ql.fp8_recipe())
    assert (ops.counts["gated"], ops.counts["gemm_fused"]) == (2, 2 * 3)
    assert_all_close(actual, train_once(unfused, ql.fp8_recipe()))


def test_packed_projections_get_a_note_and_a_missing_gate_an_error():
    report = ql.convert(build("phi3", pad_token_id=None), fuse=BOTH)
    notes = {layer.name.split(".")[-1]: layer.note for layer in report.layers}
    assert "already packed" in notes["qkv_proj"]
    assert "halves that are not multiples of 128 wide" in notes["gate_up_proj"]
    assert "already packed" in ql.convert(build("gpt2"), fuse="qkv").layers[0].note
    with pytest.raises(ql.UnsupportedError, match="no module has a gated MLP"):
        ql.convert(build("gpt2"), fuse=BOTH)


def test_a_packed_mlp_fuses_and_compiles():
    fused, notes, unfused = pair(build("phi3", pad_token_id=None, intermediate_size=128), "mlp")
    assert "fused gated MLP (silu)" in notes
    with Ops() as ops:
        actual = train_once(fused, ql.fp8_recipe())
    assert ops.counts["gated"] == 2
    assert_all_close(actual, train_once(unfused, ql.fp8_recipe()))
    for layer in fused.model.layers:
        layer.mlp.compile(fullgraph=True, backend="aot_eager")
    assert_all_equal(train_once(fused, ql.fp8_recipe()), actual)


def test_lora_is_not_bypassed():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        )

    with pytest.raises(ql.UnsupportedError, match=r"LlamaMLP: up_proj is a peft.*adapter"):
        ql.convert(adapted(build("llama")), fuse=BOTH)
    fused, _, unfused = pair(build("llama"))
    assert_all_equal(*(train_once(adapted(model), ql.fp8_recipe()) for model in (fused, unfused)))


def test_a_pickle_stays_fused_and_reverts_to_the_stock_model():
    stock = build("gemma", head_dim=48)
    fused, notes, _ = pair(copy.deepcopy(stock))
    loaded = pickle.loads(pickle.dumps(fused))
    assert {layer.note for layer in ql.convert(loaded, fuse=()).layers} == notes
    assert_all_equal(*(train_once(model, ql.fp8_recipe()) for model in (loaded, fused)))
    ql.revert(loaded)
    assert [type(module) for module in loaded.modules()] == [type(module) for module in stock.modules()]
    assert_all_equal(*(train_once(model, torch.enable_grad()) for model in (loaded, stock)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(plain_device, reentrant):
    model, *_ = pair(build("llama", plain_device, attn_implementation="eager"))
    expected = train_once(model, ql.fp8_recipe())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_close(train_once(model, ql.fp8_recipe()), expected, 1e-6)


# Newer transformers put the checkpoint inside the compiled layer, where their own attention sets a global.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_compiled_layers_share_one_graph(plain_device):
    torch.compiler.reset()
    model, counter = pair(build("llama", plain_device), ("head", *BOTH))[0], CompileCounterWithBackend("aot_eager")
    expected = train_once(model, ql.fp8_recipe(), use_cache=False)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=counter)
    model.gradient_checkpointing_enable()
    assert_all_close(train_once(model, ql.fp8_recipe(), use_cache=False), expected)
    assert counter.frame_count == 1


def test_mlps_whose_activations_each_hold_a_partial_share_one_graph():
    torch.compiler.reset()
    model, counter = pair(build("gemma", head_dim=48))[0], CompileCounterWithBackend("eager")
    with ql.fp8_recipe(), torch.no_grad():
        for layer in model.model.layers:
            torch.compile(layer.mlp, fullgraph=True, backend=counter)(torch.ones(2, 144))
    assert counter.frame_count == 1
    assert "quantlib.gated" in counter.graphs[0].print_readable(print_output=False)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_generation_with_a_cache(kind):
    """T5 also has cross-attention, whose cache skips the key and the value."""
    if kind == "t5":
        sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    fused, notes, unfused = pair(model, "qkv") if kind == "t5" else pair(build(kind))
    assert not any("not fused" in note for note in notes)
    assert_all_close(*(train_once(model, ql.fp8_recipe()) for model in (fused, unfused)))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with ql.fp8_recipe():
        assert_all_close(*(model.eval().generate(TOKENS, **options).logits for model in (fused, unfused)))
