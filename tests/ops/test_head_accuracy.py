"""The head's errors against float64, on trained models and on data like theirs. Gaussian inputs would hide them.

`pytest -s` prints the figures.
"""

from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from quantlib.ops.linear_cross_entropy import chunk_loop
from quantlib.target import Target
from tests.support.data import relative_error
from tests.support.losses import (
    frozen,
    fused_head,
    fused_log_probs,
    lifelike,
    loss_and_gradients,
    stock_head,
    stock_statistics,
    values_and_gradients,
)
from tests.support.targets import pretend

MODES = {"bf16": None, "FP8": ql.BlockScaling(), "FP8 tile_wgrad": ql.BlockScaling(tile_wgrad=True)}
FP8_LIMITS = {"loss": 1e-3, "dX": 0.025, "dW": 0.015, "rare rows": 0.02, "trunk": 0.05}


def summed_over_tokens(hidden_grad):
    """The gradient of a bias before the head: the simplest trunk, and the one that a systematic error hurts most."""
    return hidden_grad.double().sum(0)


class Case:
    """A head's inputs in bfloat16. `trunk` turns the hidden states' gradient into that of the layers before."""

    def __init__(self, hidden, weight, labels, trunk=summed_over_tokens):
        self.inputs, self.labels, self.trunk = (hidden, weight, None), labels, trunk
        self.exact = loss_and_gradients(stock_head, self.inputs, labels, dtype=torch.float64)
        self.exact_trunk = trunk(self.exact[1])

    def errors(self, results):
        (loss, hidden_grad, weight_grad), exact = (result.cpu() for result in results), self.exact
        rare = torch.ones(len(weight_grad), dtype=torch.bool).index_fill_(0, self.labels, False)
        return {
            "loss": abs(float(loss - exact[0])),
            "dX": relative_error(hidden_grad, exact[1]),
            "dW": relative_error(weight_grad, exact[2]),
            "rare rows": float(((weight_grad - exact[2]).norm(dim=1) / exact[2].norm(dim=1))[rare].median()),
            "trunk": relative_error(self.trunk(hidden_grad), self.exact_trunk),
        }

    def ours(self, recipe, device="cpu"):
        inputs = [None if x is None else x.to(device) for x in self.inputs]
        with ql.fp8_recipe(recipe, enabled=recipe is not None):
            return self.errors(loss_and_gradients(fused_head, inputs, self.labels.to(device)))

    def check_frozen(self, device):
        """The kernels of a frozen head are about as accurate as the emulation of a trained one."""
        with ql.fp8_recipe():
            head, hidden = frozen(fused_head, self.inputs[1]), self.inputs[0].to(device)
            found = self.errors([*loss_and_gradients(head, [hidden], self.labels.to(device)), self.exact[2]])
        with pretend(Target("cpu")):
            emulated = self.ours(MODES["FP8"])
        show("FP8, frozen", {key: found[key] for key in ("dX", "trunk")})
        assert found["dX"] <= 1.15 * emulated["dX"]
        assert found["trunk"] <= 1.3 * emulated["trunk"]

    def pytorch(self):
        """As models compute it: logits in bfloat16, and the loss in float32."""
        return self.errors(
            loss_and_gradients(lambda x, w: F.cross_entropy(RoundedLogits.apply(x, w), self.labels), self.inputs[:2])
        )

    def check(self, device, kernels, modes=tuple(MODES)):
        """The errors are within the limits; and those of the `kernels` are the emulation's, no more and no fewer."""
        stock = self.pytorch()
        show("PyTorch", stock)
        for name in modes:
            found, limits = self.ours(MODES[name], device), stock if MODES[name] is None else FP8_LIMITS
            show(name, found)
            assert all(found[key] <= limit for key, limit in limits.items()), name
            if kernels:
                with pretend(Target("cpu")):
                    emulated = self.ours(MODES[name])
                show("  emulated", emulated)
                for key in ("dX", "dW", "rare rows"):
                    assert found[key] == pytest.approx(emulated[key], rel=0.15), (name, key)


def show(name, errors):
    print(f"{name:15}", "  ".join(f"{key} {error:.2e}" for key, error in errors.items()))


class RoundedLogits(torch.autograd.Function):
    """`(x @ w.T).float()` for bfloat16, which many CPUs are very slow to multiply."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x.float(), w.float())
        return (x.float() @ w.float().T).bfloat16().float()

    @staticmethod
    def backward(ctx, grad):
        (x, w), grad = ctx.saved_tensors, grad.bfloat16().float()
        return (grad @ w).bfloat16(), (grad.T @ x).bfloat16()


def trained(name, tokens=512):
    """A published model reading the Python manual."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    ids = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids[0, : tokens + 1]
    hidden = model.base_model(ids[:-1].view(-1, 256)).last_hidden_state.flatten(0, 1)
    body = [parameter for parameter in model.parameters() if parameter is not model.lm_head.weight]

    def trunk(hidden_grad):
        grads = torch.autograd.grad(hidden, body, hidden_grad.float(), retain_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    return Case(hidden.detach().bfloat16(), model.lm_head.weight.detach().bfloat16(), ids[1:], trunk)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_trained_models(name):
    gpu = torch.cuda.is_available()
    trained(name).check("cuda" if gpu else "cpu", kernels=gpu, modes=("bf16", "FP8 tile_wgrad"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.parametrize("kernel_device", ["cuda" if torch.cuda.is_available() else "interpreter"], indirect=True)
def test_frozen_trained_models(name, kernel_device):
    trained(name).check_frozen(kernel_device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_log_probs_of_trained_models(name):
    case, device = trained(name), "cuda" if torch.cuda.is_available() else "cpu"
    inputs, labels = [None if x is None else x.to(device) for x in case.inputs], case.labels.to(device)
    for source, shares in {"log_probs": (1, 0), "entropy": (0, 1)}.items():
        options = {"shares": shares, "temperature": 0.7}
        exact, exact_grads = values_and_gradients(stock_statistics, inputs, labels, torch.float64, **options)
        for mode, limit in {"bf16": 0.005, "FP8": 0.03}.items():
            with ql.fp8_recipe(MODES[mode], enabled=MODES[mode] is not None):
                values, grads = values_and_gradients(fused_log_probs, inputs, labels, **options)
            gaps = [float((got - want).abs().max()) for got, want in zip(values[:2], exact[:2], strict=True)]
            found = [relative_error(got, want) for got, want in zip(grads, exact_grads, strict=True)]
            show(f"{source} {mode}", dict(zip(("log_probs", "entropy", "dX", "dW"), gaps + found, strict=True)))
            assert max(gaps) <= 1e-3
            assert max(found) <= limit
            assert (values[2] != exact[2]).sum() <= 1  # Rounding may decide a close race either way.


@pytest.mark.sweep
def test_a_nearly_constant_column_confident_tokens_and_a_long_tail(device, request):
    Case(*lifelike(256, 128, 640)).check(device, kernels=request.node.callspec.params["device"] != "cpu")


@pytest.mark.sweep
def test_a_frozen_head_is_as_accurate_as_a_trained_one(kernel_device):
    """Most of these blocks of classes are too unlikely for its kernels to read again."""
    hidden, weight, labels = lifelike(256, 128, 2560)
    weight[640:, 1] -= 0.5
    Case(hidden, weight, labels).check_frozen(kernel_device)


@pytest.mark.sweep
def test_a_frozen_head_is_as_accurate_when_every_token_is_confident(kernel_device):
    hidden, weight, labels = lifelike(256, 128, 1280)
    hidden, rows = hidden.float(), weight.float()
    towards_label = F.normalize(F.pad(rows[labels, 2:] - rows[:, 2:].mean(0), (2, 0)), dim=1)
    for _ in range(200):
        hidden += towards_label / 4 * ((hidden @ rows.T).softmax(1).gather(1, labels[:, None]) < 0.999)
    Case(hidden.bfloat16(), weight, labels).check_frozen(kernel_device)


def test_every_chunk_is_corrected_even_after_one_with_no_gradient(plain_device, monkeypatch):
    monkeypatch.setattr(chunk_loop, "chunk_rows", lambda *_: 256)
    hidden, weight, labels = (x.to(plain_device) for x in lifelike(1024, 128, 1000))

    def after_the_prompt(head):
        return lambda x, w: head(x, w, None, labels, reduction="none")[256:].sum()

    with ql.fp8_recipe():
        actual = loss_and_gradients(after_the_prompt(fused_head), (hidden, weight))
    exact = loss_and_gradients(after_the_prompt(stock_head), (hidden, weight), dtype=torch.float64)
    assert relative_error(summed_over_tokens(actual[1]), summed_over_tokens(exact[1])) < 0.025
