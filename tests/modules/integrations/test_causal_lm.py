"""`convert(model, fuse=("head",))` on Hugging Face language models."""

import copy
import inspect
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import pytest
import torch
from torch import nn

import quantlib as ql
from tests.support.data import assert_all_equal, relative_error
from tests.support.fusion import Ops
from tests.support.hugging_face import TOKENS, build, train_once, transformers
from tests.support.training import expect_gemms, notes

peft = pytest.importorskip("peft")

MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 0.5},
    "gpt2": {},
    "phi": {},  # Its head has a bias.
    "gpt_neox": {},
    "falcon_h1": {"lm_head_multiplier": 0.4, "mamba_d_ssm": 48, "mamba_n_heads": 3, "mamba_d_head": 16}
    | {"mamba_chunk_size": 16, "mamba_d_state": 16},  # Its body holds the scale.
    "granite": {"logits_scaling": 0.3},
    "cohere": {"logit_scale": 3.0, "pad_token_id": None},
}


def stock_and_fused(kind="llama", device="cpu", **options):
    stock = build(kind, device, **options)
    fused = copy.deepcopy(stock)
    ql.convert(fused, fuse=("head",))
    return stock, fused


def assert_same_step(stock, fused, **arguments):
    steps = (train_once(model, torch.enable_grad(), **arguments) for model in (fused, stock))
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_gradients_are_the_stock_models(plain_device, kind):
    stock, fused = stock_and_fused(kind, plain_device, **MODELS[kind])
    assert_same_step(stock, fused)
    tokens = TOKENS.to(plain_device)
    assert fused(tokens, labels=tokens).logits is None
    assert torch.equal(fused.eval()(tokens).logits, stock.eval()(tokens).logits)


def test_the_head_follows_the_recipe(plain_device):
    stock, fused = stock_and_fused(device=plain_device)
    with expect_gemms(3 * 14 + 2):
        fp8 = train_once(fused, ql.fp8_recipe())
    assert relative_error(fp8[-1], train_once(stock, torch.enable_grad())[-1]) < 0.1
    report = ql.convert(fused, ql.BlockScaling(head=False))
    assert (report.bound, report.layers[-1].note) == (True, "fused with the loss; this recipe keeps it out of FP8")
    with expect_gemms(3 * 14):
        train_once(fused, torch.enable_grad())
    assert notes(ql.convert(fused, ql.BlockScaling(), fuse="head")) == {}
    with expect_gemms(3 * 14 + 2):
        train_once(fused, torch.enable_grad())


@pytest.mark.parametrize(
    "arguments",
    [
        {"shift_labels": TOKENS.flip(1)},
        {"shift_labels": TOKENS.flip(1).flatten(), "num_items_in_batch": 7},
        {"ignore_index": 9},
        {"labels": TOKENS[:, -4:], "logits_to_keep": 4},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_the_stock_losss_arguments(arguments):
    assert_same_step(*stock_and_fused(), **arguments)


def test_micro_batches_of_3_and_13_kept_tokens_equal_one_batch(plain_device):
    stock, fused = stock_and_fused(device=plain_device)
    tokens = torch.randint(99, (2, 14), device=plain_device)
    labels = tokens.clone()
    labels[0, 4:] = -100
    count = torch.tensor(16, device=plain_device)
    losses = [
        fused(x[None], labels=y[None], num_items_in_batch=count).loss for x, y in zip(tokens, labels, strict=True)
    ]
    totals = sum(losses), stock(tokens, labels=labels).loss
    results = (
        [loss, *torch.autograd.grad(loss, model.parameters())]
        for loss, model in zip(totals, (fused, stock), strict=True)
    )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert fused(tokens, labels=torch.full_like(labels, -100), num_items_in_batch=0).loss == 0


def test_a_trainer_run_with_gradient_accumulation_matches_the_unfused_one(plain_device, tmp_path):
    tokens = torch.randint(99, (24, 14))
    labels = tokens.masked_fill(torch.arange(14) > torch.randint(2, 14, (24, 1)), -100)
    data = [{"input_ids": x, "labels": y, "unused": "text"} for x, y in zip(tokens, labels, strict=True)]
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 4, "logging_steps": 1}
    arguments |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": plain_device.type == "cpu", "report_to": "none"}
    runs = []
    for model in stock_and_fused("qwen2", tie_word_embeddings=True):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, save_strategy="no", disable_tqdm=True, **arguments),
            train_dataset=data,
            compute_metrics=lambda result: {"mean_logit": float(result.predictions.mean())},
        )
        trainer.train()
        log = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
        runs.append([torch.tensor(log), torch.tensor(trainer.evaluate(data)["eval_mean_logit"]), *model.parameters()])
    assert runs[0][0].shape == (4, 2)
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-5)


def test_other_ways_to_call_the_model():
    stock, fused = stock_and_fused()
    position = list(inspect.signature(fused.forward).parameters).index("labels")
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    loss, *rest = fused(TOKENS, *[None] * (position - 1), TOKENS, return_dict=False, use_cache=False)
    assert not rest
    torch.testing.assert_close(loss, stock(TOKENS, labels=TOKENS).loss)
    assert len(fused(TOKENS, labels=TOKENS, output_hidden_states=True).hidden_states) == 3
    assert_all_equal(*([model.eval().generate(TOKENS, max_new_tokens=2, do_sample=False)] for model in (fused, stock)))


def test_a_mixture_of_experts_keeps_its_router_loss():
    assert_same_step(*stock_and_fused("mixtral", num_local_experts=2, output_router_logits=True))


def test_revert_after_accelerate_has_wrapped_the_forward():
    stock, fused = stock_and_fused()
    fused.forward = MethodType(torch.autocast("cpu", enabled=False)(fused.forward.__func__), fused)
    ql.revert(fused)
    assert torch.equal(fused(TOKENS, labels=TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite"])
@pytest.mark.long
def test_the_model_compiles_as_one_graph(plain_device, kind):
    torch.compiler.reset()
    model = stock_and_fused(kind, plain_device, use_cache=False, **MODELS[kind])[1]
    count = torch.tensor(7, device=plain_device)
    expected = train_once(model, torch.enable_grad(), num_items_in_batch=count)
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(train_once(model, torch.enable_grad(), num_items_in_batch=count), expected)


def test_a_head_that_is_replaced_is_fused_on_its_first_compiled_call():
    torch.compiler.reset()
    stock, fused = stock_and_fused(use_cache=False, num_hidden_layers=1)
    fused.lm_head = copy.deepcopy(stock.lm_head)
    fused.compile(fullgraph=True, backend="eager")
    for model in (fused, fused, copy.deepcopy(fused)):
        output = model(TOKENS, labels=TOKENS)
        assert output.logits is None
        torch.testing.assert_close(output.loss, stock(TOKENS, labels=TOKENS).loss)


def test_copies_files_and_revert(tmp_path):
    stock, fused = stock_and_fused("gpt2")
    for copied in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert type(copied) is type(fused)
        assert copied.lm_head.weight is copied.transformer.wte.weight
        assert_same_step(stock, copied)
    fused.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict())
    ql.revert(fused)
    assert (type(fused), vars(fused).keys() - vars(stock).keys()) == (type(stock), set())


@pytest.mark.parametrize("convert_first", [False, True])
def test_lora_works_in_the_body_and_is_refused_on_the_head(convert_first):
    def adapted(model, targets):
        torch.manual_seed(0)
        if convert_first:
            ql.convert(model, fuse="head")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **targets))
        ql.convert(model, fuse=() if convert_first else "head")
        assert model(TOKENS, labels=TOKENS).logits is None
        return model

    model = adapted(build("llama"), {"target_modules": ["v_proj"]})
    stock = copy.deepcopy(model)
    ql.revert(stock)
    assert_same_step(stock, model)
    with pytest.raises(ql.UnsupportedError, match=r"its head is a peft\..*may hold an adapter"):
        adapted(build("llama"), {"target_modules": ["lm_head"]})


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"modules_to_save": ["lm_head"]}),
        (False, {"trainable_token_indices": {"lm_head": [3, 9]}}),
        (True, {"trainable_token_indices": [3, 9]}),
    ],
    ids=["modules_to_save", "tokens", "tied tokens"],
)
def test_peft_trains_a_copy_of_the_head_or_some_of_its_rows(tied, options, convert_first):
    def adapted(fused):
        torch.manual_seed(0)
        model = build("llama", tie_word_embeddings=tied, num_hidden_layers=1)
        if fused and convert_first:
            ql.convert(model, fuse="head")
            model(TOKENS, labels=TOKENS)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], **options))
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            nn.init.normal_(parameter, std=0.1)
        if fused and not convert_first:
            ql.convert(model, fuse="head")
        return model

    stock, fused = adapted(False), adapted(True)
    with Ops() as ops:
        assert_same_step(stock, fused)
        with stock.disable_adapter(), fused.disable_adapter():
            torch.testing.assert_close(*(model(TOKENS, labels=TOKENS).loss for model in (fused, stock)))
    assert ops.counts["linear_cross_entropy"] == 2
    assert torch.equal(fused.eval()(TOKENS).logits, stock.eval()(TOKENS).logits)


class SharpenedLlama(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids)[0])
        return (self.loss_function(logits.exp(), labels, 99),)


class ScaledLlama(transformers.LlamaForCausalLM):
    gain = 0.7

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids)[0]).float() * self.gain
        return (self.loss_function(3 * torch.tanh(logits / 0.2).contiguous() / 2, labels, 99),)


class NegatedLlama(ScaledLlama):
    gain = -1


def test_scales_around_a_softcap_apply_to_the_bias_too_and_may_change():
    stock = ScaledLlama(build("llama").config)
    stock.lm_head = nn.Linear(144, 99)
    ql.convert(fused := copy.deepcopy(stock), fuse="head")
    for stock.gain in (0.7, 0.1):
        fused.gain = stock.gain
        losses = [(model(TOKENS, TOKENS)[0], model) for model in (fused, stock)]
        results = ([loss, *torch.autograd.grad(loss, model.parameters())] for loss, model in losses)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


class CountingLlama(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        self.calls = 1
        return (self.loss_function(self.lm_head(self.model(input_ids)[0]), labels, 99),)


class WrappedLlama(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids, labels=labels)


class CuriousLlama(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        gain = getattr(self.lm_head, "in_features", 1) / 16 if isinstance(self.lm_head, nn.Linear) else 1
        logits = self.lm_head(self.model(input_ids)[0] * gain * isinstance(self, CuriousLlama))
        return (self.loss_function(logits, labels, 99),)


@pytest.mark.parametrize("kind", [CountingLlama, WrappedLlama, CuriousLlama])
def test_the_forward_runs_on_the_model_itself(kind):
    stock = kind(build("llama").config)
    fused = copy.deepcopy(stock)
    ql.convert(fused, fuse="head")
    assert not hasattr(fused, "calls")
    with Ops() as ops:
        torch.testing.assert_close(*(model(TOKENS, TOKENS)[0] for model in (fused, stock)))
    assert ops.counts == {"linear_cross_entropy": 1}
    assert hasattr(fused, "calls") == hasattr(stock, "calls")
    ql.revert(fused)
    assert vars(fused.lm_head).keys() == vars(stock.lm_head).keys()


def test_another_thread_gets_logits_during_a_fused_call():
    (stock, fused), logits = stock_and_fused(), []

    def generate(*_):
        handle.remove()
        with ThreadPoolExecutor() as pool:
            logits.append(pool.submit(torch.no_grad()(fused), TOKENS).result().logits)

    handle = fused.model.register_forward_hook(generate)
    assert fused(TOKENS, labels=TOKENS).logits is None
    assert_all_equal(logits, [stock(TOKENS).logits])


def test_a_global_hook_sees_the_logits():
    def double(module, _, output):
        return 2 * output if isinstance(module, nn.Linear) else None

    models = stock_and_fused()
    with nn.modules.module.register_module_forward_hook(double), pytest.warns(UserWarning, match="global module hook"):
        assert_same_step(*models)


def test_a_hook_before_the_head_runs_once_and_the_head_stays_fused():
    models, calls = stock_and_fused(), []
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda head, inputs: calls.append(head) or 2 * inputs[0])
    with Ops() as ops:
        assert_same_step(*models)
    assert (calls, ops.counts["linear_cross_entropy"]) == ([model.lm_head for model in reversed(models)], 1)


@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (nn.Module.register_forward_hook, lambda head, inputs, logits: logits.flip(-1)),
        (nn.Module.register_full_backward_pre_hook, lambda head, gradients: (gradients[0].flip(-1),)),
    ],
    ids=["forward", "backward"],
)
def test_a_hook_after_the_head_gets_the_logits_and_a_warning_comes_once(register, hook):
    models = stock_and_fused()
    handles = [register(model.lm_head, hook) for model in models]
    with pytest.warns(UserWarning, match="hooks that must see the logits") as caught:
        [assert_same_step(*models) for _ in range(2)]
    assert len(caught) == 1
    handles[1].remove()
    assert models[1](TOKENS, labels=TOKENS).logits is None


@pytest.mark.parametrize("convert_first", [False, True])
def test_a_head_that_accelerate_offloads(convert_first):
    from accelerate import cpu_offload

    stock, fused = stock_and_fused()
    if convert_first:
        fused(TOKENS, labels=TOKENS)
    else:
        ql.revert(fused)
    cpu_offload(fused.lm_head, torch.device("cpu"))
    ql.convert(fused, fuse="head")
    outputs = [model(TOKENS, labels=TOKENS) for model in (fused, stock)]
    assert (outputs[0].logits, fused.lm_head.weight.is_meta) == (None, True)
    gradients = (
        torch.autograd.grad(out.loss, model.model.parameters())
        for out, model in zip(outputs, (fused, stock), strict=True)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    ql.revert(fused)
    assert torch.equal(fused(TOKENS).logits, outputs[1].logits)


def changed(model, change):
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NegatedLlama(build("llama").config), r"it computes `logits \* -1`"),
        (lambda: changed(build("llama"), lambda m: setattr(m.lm_head, "forward", print)), "head's forward has been"),
        (lambda: SharpenedLlama(build("llama").config), "something unknown around the head.*'exp'"),
        (lambda: changed(build("llama"), lambda m: m.lm_head.register_forward_hook(print)), "its head has hooks"),
        (lambda: changed(build("llama"), lambda m: setattr(m, "loss_function", print)), "not the default causal one"),
        (lambda: changed(build("llama"), lambda m: setattr(m, "forward", print)), "its forward has been replaced"),
        (lambda: build("llama").model, "holds no Hugging Face causal language model"),
        (lambda: nn.Sequential(nn.Linear(4, 4)), "use quantlib.LinearCrossEntropy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_head_is_refused_and_the_model_left_as_it_was(make, message):
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ql.UnsupportedError, match=message):
        ql.convert(model, fuse=("head",))
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fuse": ("heads",)}, "name any of"),
        ({"fuse": True}, "fuse is True"),
        ({"fuse": "head", "skip": "lm_head"}, "head=False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ql.convert(build("llama"), **arguments)
