"""The losses by PyTorch's own formulas in float64, and inputs that are hard for a loss head."""

import pytest
import torch
import torch.nn.functional as F

import quantlib as ql
from tests.support.data import relative_error

EVERYTHING = {"class_weight": True, "label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "ignore_index": 3}
OPTIONS = {"plain": {}, **{name: {name: value} for name, value in EVERYTHING.items()}, "everything": EVERYTHING}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def realized(options, classes, device):
    """`options`, with a tensor for the class weights."""
    return {k: torch.rand(classes, device=device) + 0.2 if k == "class_weight" else v for k, v in options.items()}


def labels_for(shape, classes, device, ignore_index=-100, ignored=0.25):
    labels = torch.randint(classes, shape)
    return labels.masked_fill(torch.rand(shape) < ignored, ignore_index).to(device)


def stock_loss(
    logits,
    target,
    class_weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
):
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits, flat = logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long()
    weight = None if class_weight is None else class_weight.to(logits.dtype)
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    loss, kept = F.cross_entropy(logits, flat, weight, **options), flat != ignore_index
    if z_loss:
        z = z_loss * logits.logsumexp(1).square() * kept
        loss = loss + {"mean": z.sum() / kept.sum(), "sum": z.sum(), "none": z}[reduction]
    return loss.view(target.shape) if reduction == "none" else loss


def stock_head(hidden, weight, bias, target, **options):
    return stock_loss(F.linear(hidden, weight, bias), target, **options)


def fused_head(hidden, weight, bias, target, **options):
    return ql.linear_cross_entropy(hidden, weight, target, bias=bias, **options)


def frozen(head, weight, bias=None):
    """That head as a function of the hidden states and the target alone."""
    parameters = weight, bias
    return lambda x, target, **options: head(x, *(p if p is None else p.to(x) for p in parameters), target, **options)


def loss_and_gradients(function, inputs, *arguments, dtype=None, scale=1.0, **options):
    """The loss, then each input's gradient. Losses that are not reduced get upstream weights 0, 1, 2, -3, ..."""
    leaves = [None if x is None else x.detach().to(dtype or x.dtype).clone().requires_grad_() for x in inputs]
    loss = function(*leaves, *arguments, **options)
    weights = torch.tensor([0.0, 1, 2, -3]).repeat(loss.numel())[: loss.numel()].view(loss.shape) if loss.ndim else 1
    (loss * (torch.as_tensor(weights) * scale).to(loss)).sum().backward()
    return [loss.detach(), *(leaf.grad for leaf in leaves if leaf is not None)]


def errors(actual, expected):
    return [relative_error(got, want) for got, want in zip(actual, expected, strict=True)]


def assert_errors_below(actual, expected, loss_limit, limit):
    found = errors(actual, expected)
    assert found[0] <= loss_limit, found
    assert all(error <= limit for error in found[1:]), found


def lifelike(tokens, width, classes):
    """bfloat16 hidden states, weight and labels with what makes a trained head hard for FP8.

    One weight column is nearly constant and its input channel is huge, the labels have a long tail, and many tokens
    are predicted with confidence.
    """
    frequency = 1 / torch.arange(1, classes + 1)
    weight = torch.randn(classes, width) * 0.1 + torch.randn(width) * 0.05
    weight[:, 0], weight[:, 1] = -0.2 + 0.001 * torch.randn(classes), frequency.log() / 8
    likely = torch.multinomial(frequency, tokens, replacement=True)
    direction = F.normalize(F.pad(weight[likely, 2:] - weight[:, 2:].mean(0), (2, 0)), dim=1)
    hidden = (torch.randn(tokens, width) * 12 + direction * torch.rand(tokens, 1) * 180) / width**0.5
    hidden[:, 0], hidden[:, 1] = 200 + 10 * torch.randn(tokens), 8
    hidden, weight = hidden.bfloat16(), weight.bfloat16()
    return hidden, weight, torch.multinomial((hidden.double() @ weight.double().T).softmax(1), 1)[:, 0]


def head_inputs(tokens, width, classes, device, dtype=torch.bfloat16):
    """Hidden states, weight and bias that give logits with a spread of about 2."""
    inputs = torch.randn(tokens, width), torch.randn(classes, width) * 2 / width**0.5, torch.randn(classes)
    return [x.to(device, dtype) for x in inputs]


def stock_statistics(hidden, weight, bias, target, logit_scale=1.0, softcap=None, temperature=1.0, ignore_index=-100):
    """Every field of `token_statistics`."""
    scores, kept = logit_scale * F.linear(hidden, weight, bias), target != ignore_index
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) / temperature
    log_p = scores.log_softmax(-1)
    own = log_p.gather(-1, target.where(kept, 0)[..., None])[..., 0]
    floats = own, -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1), scores.mean(-1), (2 * log_p).logsumexp(-1)
    floats = [value.where(kept, 0) for value in floats]
    return *floats[:2], scores.argmax(-1).where(kept, ignore_index), *floats[2:]


def fused_log_probs(hidden, weight, bias, target, **options):
    return ql.token_log_probs(hidden, weight, target, bias=bias, entropy=True, **options)


def values_and_gradients(function, inputs, target, dtype=None, shares=(1.0, 0.5), **options):
    """A head's results, and each input's gradient with these shares of the log-probabilities and the entropy."""
    leaves = [None if x is None else x.detach().to(dtype or x.dtype).clone().requires_grad_() for x in inputs]
    values = function(*leaves, target, **options)
    place = torch.arange(target.numel(), device=target.device).view(target.shape)
    upstream = place % 4 - 1, 2 - place % 5
    sum(
        (value * g).sum() * share for value, g, share in zip(values, upstream, shares, strict=False) if share
    ).backward()
    return [x if x is None else x.detach() for x in values], [leaf.grad for leaf in leaves if leaf is not None]
