"""LoRA adapters on frozen weights inside fused blocks, beside PEFT's own layers on the same frozen weights."""

import copy
import functools
import warnings

import pytest
import torch

import quantlib as ql
from quantlib.modules.integrations.huggingface.decoder import halves
from tests.support.data import assert_all_equal, relative_error
from tests.support.fusion import Ops
from tests.support.hugging_face import build

peft = pytest.importorskip("peft")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {"attention_bias": True},
    "qwen3": {"head_dim": 64},
    "gemma3_text": {"head_dim": 64},
    "phi3": {"pad_token_id": 0},
}


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    halves._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A fused")
        yield


def models(kind="llama", device="cpu", dtype=torch.bfloat16, order="freeze first", **options):
    """The model in fused blocks; the same layer by layer; and that with its frozen layers in high precision."""
    options = {"r": 4, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False} | options
    torch.manual_seed(0)
    stock, pair = build(kind, device, **SIZES | FAMILIES[kind]).to(dtype), []
    for fuse in ("auto", ()):
        model = copy.deepcopy(stock)
        if order != "adapters first":
            ql.freeze(model, fuse=fuse if order == "freeze first" else ())
        torch.manual_seed(0)
        pair.append(model := peft.get_peft_model(model, peft.LoraConfig(**options)).train())
        if order != "freeze first":
            (ql.freeze if order == "adapters first" else ql.convert)(model, fuse=fuse)
    return *pair, ql.fp8_recipe(enabled=False)(pair[1])


def train(call, model=None):
    """The logits, and then every adapter's gradient."""
    model = model or call
    tokens = torch.randint(99, (2, 70), generator=torch.Generator().manual_seed(0)).to(model.device)
    torch.manual_seed(1)
    with torch.autocast(model.device.type, torch.bfloat16):
        output = call(tokens, labels=tokens)
    output.loss.backward()
    results = [output.logits.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]
    model.zero_grad()
    return results


def compare(fused, unfused, exact):
    """Fusing may add little to the error that FP8 has anyway."""
    for ours, theirs, wanted in zip(train(fused), train(unfused), train(exact, unfused), strict=True):
        assert ours.dtype == wanted.dtype
        assert relative_error(ours, wanted) < 1.5 * relative_error(theirs, wanted) + 0.02 < 0.5


def assert_runs_fused(model):
    with Ops() as ops:
        train(model)
    assert (ops.counts["rotary"], ops.counts["gated"] + ops.counts["gated_high_precision"] > 0) == (2, True)


@pytest.mark.parametrize("kind", list(FAMILIES)[:3])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"], ["up_proj"], ["o_proj", "down_proj"]], ids=str)
def test_any_projections_may_have_adapters(plain_device, kind, targets):
    trio = models(kind, plain_device, target_modules=targets)
    compare(*trio)
    assert_runs_fused(trio[0])


def test_packed_projections_may_have_adapters(plain_device):
    trio = models("phi3", plain_device)
    compare(*trio)
    assert_runs_fused(trio[0])


def test_adapters_on_one_input_share_their_products_and_keep_their_own_settings(plain_device):
    trio = models(
        device=plain_device, rank_pattern={"k_proj": 7, "up_proj": 20}, alpha_pattern={"q_proj": 3, "up_proj": 0.2}
    )
    for model in trio[:2]:
        attention = model.get_base_model().model.layers[0].self_attn
        if plain_device.type == "cpu":  # A GPU draws another mask for PEFT's float32 copy of the input.
            attention.q_proj.lora_dropout["default"] = torch.nn.Dropout(0.5)
        attention.k_proj.lora_A.requires_grad_(False)
    compare(*trio)
    with Ops() as ops, torch.no_grad(), torch.autocast(plain_device.type, torch.bfloat16):
        trio[0].eval()(torch.randint(99, (2, 70), device=plain_device))
    assert ops.counts["stack_factors"] == 2 * (4 + 7)


def test_adapters_decode_inside_the_block(plain_device):
    fused, unfused, exact = models(device=plain_device)
    tokens = torch.randint(99, (3, 1), device=plain_device)
    with torch.no_grad(), torch.autocast(plain_device.type, torch.bfloat16):
        with Ops() as ops:
            ours = fused(tokens).logits
        theirs, wanted = unfused(tokens).logits, exact(tokens).logits
        with fused.disable_adapter():
            without = fused(tokens).logits
    assert ops.counts["rotary"] == 2
    assert relative_error(ours, wanted) < 1.5 * relative_error(theirs, wanted) < 0.5 * relative_error(without, wanted)


@pytest.mark.parametrize("order", ["adapters first", "convert last"])
def test_the_order_of_the_calls_makes_no_difference(order):
    fused = models(order=order)[0]
    assert_runs_fused(fused)
    assert_all_equal(train(fused), train(models()[0]))


def test_disabled_adapters_leave_the_fused_base():
    fused, tokens = models()[0], torch.randint(99, (1, 5))
    with fused.disable_adapter():
        logits = fused(tokens).logits
    assert torch.equal(logits, fused.unload()(tokens).logits)


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 20), (torch.float32, 150)], ids=str)
def test_a_new_adapter_leaves_the_bits_of_the_disabled_one(plain_device, dtype, tokens):
    fused = models(device=plain_device, dtype=dtype, init_lora_weights=True)[0]
    tokens = torch.randint(99, (2, tokens), device=plain_device)
    with torch.autocast(plain_device.type, torch.bfloat16):
        policy = fused(tokens).logits
        with torch.no_grad(), fused.disable_adapter():
            assert torch.equal(fused(tokens).logits, policy)


def test_a_loaded_folder_is_fused_and_keeps_its_unquantized_layers(tmp_path):
    stock, tokens = build("llama", **SIZES), torch.randint(99, (2, 70))
    ql.freeze(frozen := copy.deepcopy(stock), skip="layers.1")
    ql.save_fp8(frozen, tmp_path / "model")
    for fuse, blocks in (((), 0), ("auto", 1)):
        ql.load_fp8(loaded := copy.deepcopy(stock), tmp_path / "model", fuse=fuse)
        with Ops() as ops:
            logits = loaded(tokens).logits
        assert (ops.counts["rotary"], type(loaded.model.layers[1].mlp.up_proj)) == (blocks, torch.nn.Linear)
    assert torch.equal(logits, frozen(tokens).logits)


@pytest.mark.parametrize("fuse", ["block", None, True, ("mlp",)], ids=str)
def test_freezing_takes_no_named_kinds(fuse):
    model = build("llama")
    with pytest.raises(ValueError, match='Pass "auto", "all" or'):
        ql.freeze(model, fuse=fuse)
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_float32_weights_under_autocast(plain_device):
    compare(*models("qwen3", plain_device, torch.float32))


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_each_adapter_has_the_dropout_that_peft_draws(rate):
    fused, unfused, exact = models(lora_dropout=rate)
    if rate < 1:
        compare(fused, unfused, exact)
    else:
        assert not any(grad.any() for grad in train(fused)[1:])
    assert_runs_fused(fused)
    fused.eval(), unfused.eval()
    compare(fused, unfused, exact)


@pytest.mark.parametrize("trained", ["lora_A", "lora_B"])
def test_one_factor_may_be_frozen(trained):
    trio = models(lora_dropout=0.25)
    for model in trio[:2]:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    compare(*trio)


@pytest.mark.ragged
@pytest.mark.sweep
def test_a_replay_draws_new_dropout_and_a_checkpoint_the_same(kernel_device):
    fused = models("qwen3", kernel_device, lora_dropout=0.25)[0]
    first, second = train(fused), train(fused)
    assert_all_equal(first, second)
    tokens = torch.randint(99, (2, 70), device=kernel_device)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        assert not torch.equal(fused(tokens).logits, fused(tokens).logits)
    fused.gradient_checkpointing_enable()
    assert_all_equal(train(fused), first)


def test_a_block_saves_no_input_that_only_an_adapter_reads():
    def saved(model):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            train(model)
        return sum(sizes.values())

    fused, unfused, _ = models()
    assert saved(fused) < 0.7 * saved(unfused)


def test_a_bfloat16_model_needs_no_autocast_for_its_float32_adapters():
    fused, tokens = models()[0], torch.randint(99, (2, 7))
    with torch.autocast("cpu", torch.bfloat16):
        expected = fused(tokens).logits
    assert torch.equal(fused(tokens).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_in_any_other_they_run_as_pefts_own_and_the_block_says_so(dtype):
    fused, unfused, _ = models(dtype=dtype)
    tokens = torch.randint(99, (2, 70))
    with pytest.warns(UserWarning, match="does not compute in 16 bits, as it would under autocast"):
        assert torch.equal(fused(tokens).logits, unfused(tokens).logits)
    with fused.disable_adapter(), unfused.disable_adapter():
        assert torch.equal(fused(tokens).logits, unfused(tokens).logits)


@pytest.mark.parametrize("order", ["freeze first", "adapters first"])
def test_a_patch_of_pefts_forward_is_not_passed_over(monkeypatch, order):
    fused, unfused, _ = models(order=order)
    original = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", functools.wraps(original)(lambda *a: 2 * original(*a)))
    with pytest.warns(UserWarning, match="PEFT's forward has been patched"):
        assert torch.equal(train(fused)[0], train(unfused)[0])


def test_a_packed_mlp_takes_adapters_outside_a_block_too():
    _, unfused, exact = models("phi3")
    ql.convert(fused := copy.deepcopy(unfused), fuse=("lora", "mlp"))
    compare(fused, unfused, exact)
    with Ops() as ops:
        train(fused)
    assert (ops.counts["rotary"], ops.counts["gated_high_precision"]) == (0, 4)
