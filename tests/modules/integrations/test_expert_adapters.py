"""LoRA on transformers' experts, against PEFT's own forward on the same weights."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import quantlib as ql
from quantlib.modules.core.checks import warn_once
from tests.support.data import assert_all_equal, relative_error
from tests.support.experts import assert_close, layer_of, routed, step
from tests.support.hugging_face import mixture, train_once
from tests.support.training import expect_gemms, notes

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Experts that have got LoRA", "ignore:Unsupported layer type")
BOTH = "gate_up_proj", "down_proj"
long = pytest.mark.long


def config(targets=BOTH, r=3):
    return peft.LoraConfig(
        r=r, lora_alpha=2 * r, target_modules=[], target_parameters=list(targets), init_lora_weights=False
    )


def adapt(model, *arguments):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(*arguments))


def convert(model):
    return ql.convert(model, ql.BlockScaling())


def parent_of(kind, device="cpu", dtype=torch.float32):
    return nn.ModuleDict({"experts": layer_of(kind, device).to(dtype).requires_grad_(False)})


def pair_of(kind, prepare, later=True, device="cpu", dtype=torch.float32, targets=BOTH, r=3):
    """Our PEFT model, a stock one with the same adapter, and inputs in which the last expert gets no token."""
    ours = copy.deepcopy(stock := parent_of(kind, device, dtype))
    inputs = routed(stock.experts, 40)
    if later:
        prepare(ours)
    ours, stock = adapt(ours, targets, r), adapt(stock, targets, r)
    if not later:
        prepare(ours)
    return ours, stock, inputs


def poisoned_empty_groups():
    """PyTorch's grouped matmul, as if it did not write the weight gradient of a group without rows."""

    def grouped_mm(a, b, offs, own=F.grouped_mm):
        out, empty = own(a, b, offs=offs), offs.diff(prepend=offs.new_zeros(1)) == 0
        return out.masked_fill(empty[:, None, None], torch.nan) if out.ndim == 3 else out

    return mock.patch.object(F, "grouped_mm", grouped_mm)


@pytest.mark.parametrize(
    ("kind", "prepare", "later", "dtype", "targets", "r"),
    [
        ("mixtral", convert, True, torch.float32, BOTH, 1),
        ("mixtral", ql.freeze, True, torch.bfloat16, BOTH, 16),
        ("qwen3_moe", ql.freeze, False, torch.float32, BOTH[:1], 5),
        ("gpt_oss", convert, False, torch.bfloat16, BOTH, 3),
        ("gpt_oss", ql.freeze, True, torch.float32, BOTH[1:], 130),
    ],
)
def test_it_is_close_to_peft_and_an_expert_without_tokens_gets_zeros(
    real_device, kind, prepare, later, dtype, targets, r
):
    ours, stock, inputs = pair_of(kind, prepare, later, real_device, dtype, targets, r)
    sums = mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError("W + BA was built"))
    with sums, poisoned_empty_groups(), expect_gemms(4):
        actual = step(ours.experts, *inputs)
    assert_close(actual, step(stock.experts, *inputs), 0.1)
    count = ours.experts.num_experts
    for name, factor in ours.named_parameters():
        if "lora_" in name:
            grad = factor.grad.view(count, -1) if "lora_A" in name else factor.grad.view(-1, count).T
            assert (factor.dtype, grad.any(1).tolist()) == (torch.float32, [True] * (count - 1) + [False])


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_on_frozen_experts_without_fp8_it_is_peft_on_the_dequantized_weights(kind):
    ours, _, inputs = pair_of(kind, ql.freeze)
    ours.add_adapter("other", config(r=2))
    ours.base_model.set_adapter(["default", "other"])
    with ql.fp8_recipe(enabled=False):
        actual = step(ours.experts, *inputs)
    ql.revert(ours)
    assert not any(hasattr(module, "original_class") for module in ours.modules())
    assert_close(actual, step(ours.experts, *inputs), 1e-5)


def test_an_update_far_below_the_step_of_fp8_is_kept(plain_device):
    ours, stock, inputs = pair_of("mixtral", convert, device=plain_device, targets=BOTH[1:])
    updates = []
    for model in (ours, stock):
        model.experts.scaling["default"] = 1e-3
        with model.disable_adapter():
            base = model.experts(*inputs)
        updates.append(model.experts(*inputs) - base)
    assert relative_error(*updates) < 0.1


def test_with_no_recipe_it_is_peft_and_so_are_merging_and_unloading():
    ours, stock, inputs = pair_of("mixtral", ql.convert)
    assert_all_equal(step(ours.experts, *inputs), step(stock.experts, *inputs))
    convert(ours)
    adapted = ours.experts(*inputs)
    assert torch.equal(pickle.loads(pickle.dumps(ours.get_base_model())).experts(*inputs), adapted)
    ours.merge_adapter()
    convert(merged := stock.merge_and_unload())
    assert torch.equal(ours.experts(*inputs), merged.experts(*inputs))
    ours.unmerge_adapter()
    assert relative_error(ours.experts(*inputs), adapted) < 0.01
    assert relative_error(ours.unload().experts(*inputs), adapted) > 0.2


def test_disabled_adapters_take_the_kernels_of_new_ones(plain_device):
    ours, _, inputs = pair_of("mixtral", ql.freeze, device=plain_device, dtype=torch.bfloat16)
    with ours.disable_adapter():
        disabled = ours.experts(*inputs)
    for name, factor in ours.named_parameters():
        if "lora_B" in name:
            nn.init.zeros_(factor)
    assert torch.equal(ours.experts(*inputs), disabled)


def test_the_report_and_one_warning_say_that_the_activation_is_unfused():
    warn_once.cache_clear()
    parent = parent_of("mixtral")
    assert "fused with their activation" in str(ql.freeze(parent))
    with pytest.warns(UserWarning, match="no longer fused with their activation") as caught:
        model = adapt(parent)
    assert sum("no longer fused" in str(warning.message) for warning in caught) == 1
    (note,) = [line.note for line in ql.convert(model).layers if line.converted]
    assert note == "MoE experts, frozen, with adapters in high precision"


@pytest.mark.parametrize("prepare", [convert, ql.freeze])
def test_a_wrapper_that_we_have_not_seen_is_refused_until_the_model_is_converted(prepare):
    parent = parent_of("mixtral")
    inputs = routed(parent.experts, 9)
    prepare(parent.experts)
    model = adapt(parent)
    with pytest.raises(ql.UnsupportedError, match=r"round the update away. Call quantlib\.convert on the whole model"):
        model.experts(*inputs)
    ql.convert(model)
    with expect_gemms(2):
        model.experts(*inputs)


def test_what_cannot_work_is_named():
    ours, _, inputs = pair_of("mixtral", ql.freeze)
    before = ours.experts(*inputs)
    for safe_merge in (False, True):
        with pytest.raises(ql.UnsupportedError, match=r"merging an adapter.*quantlib\.revert"):
            ours.merge_adapter(safe_merge=safe_merge)
    assert torch.equal(ours.experts(*inputs), before)
    parent = parent_of("gpt_oss")
    parent["other"] = nn.Linear(2, 2)
    left = notes(convert(adapt(parent, ["down_proj", "down_proj_bias"])))
    assert any("its down_proj_bias, which is not one of its two stacks" in note for note in left.values())


@pytest.mark.filterwarnings("ignore:.*(are FP8, but|not stored in FP8)")
@pytest.mark.parametrize("kind", ["mixtral", pytest.param("deepseek_v3", marks=long)])
def test_all_linear_trains_on_a_loaded_folder_and_the_adapter_is_pefts_own(plain_device, tmp_path, kind):
    def loaded():
        ql.load_fp8(model := mixture(kind, plain_device), tmp_path / "fp8", fuse=())
        return model

    ql.freeze(frozen := mixture(kind, plain_device))
    ql.save_fp8(frozen, tmp_path / "fp8")
    model = peft.get_peft_model(loaded(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert any("experts.base_layer.lora_A" in name for name, _ in model.named_parameters())
    in_fp8 = train_once(model, torch.enable_grad())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(train_once(model, torch.enable_grad()), in_fp8, 1e-5)

    model.save_pretrained(tmp_path / "adapter")
    ql.revert(stock := loaded())
    stock, again = (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True) for base in (stock, loaded())
    )
    assert_close(train_once(again.train(), torch.enable_grad()), in_fp8, 1e-5)
    assert_close(train_once(again, ql.fp8_recipe(enabled=False)), train_once(stock.train(), torch.enable_grad()), 1e-3)


@pytest.mark.parametrize("prepare", [convert, ql.freeze])
def test_the_numerics_report_runs_the_adapters(prepare):
    ours, _, inputs = pair_of("mixtral", prepare)
    with ql.fp8_recipe(enabled=False):
        outputs = [ours.experts(*inputs)]
    ql.numerics_report(ours, lambda: outputs.append(ours.experts(*inputs)))
    assert relative_error(*outputs) < 1e-5


def test_the_stacks_may_train_beside_their_adapters(plain_device):
    *models, inputs = pair_of("gpt_oss", convert, device=plain_device)
    with expect_gemms(6):
        for model in models:
            step(model.requires_grad_().experts, *inputs)
    # PEFT's own forward changes the order of the parameters.
    assert_close(*([weight.grad for _, weight in sorted(model.named_parameters())] for model in models), 0.1)


@long
@pytest.mark.parametrize(("kind", "prepare"), [("mixtral", ql.freeze), ("gpt_oss", convert)])
def test_compiled_whole_under_autocast_with_changing_tokens(plain_device, kind, prepare):
    torch.compiler.reset()
    layer = pair_of(kind, prepare, device=plain_device)[0].experts
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if plain_device.type == "cuda" else "aot_eager")
    autocast = torch.autocast(plain_device.type, torch.bfloat16)
    for tokens, stance in ((150, "default"), (7, "default"), (33, "fail_on_recompile")):
        inputs = routed(layer.get_base_layer(), tokens)
        with torch.compiler.set_stance(stance):
            assert_close(step(layer, *inputs, autocast(compiled)), step(layer, *inputs, autocast(layer)), 0.04)
