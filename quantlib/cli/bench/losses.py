"""Suites for the loss head, log-probabilities and cross-entropy alone: forward and backward, on bf16 tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import quantlib as ql
from quantlib.cli.bench import inputs
from quantlib.cli.bench.baselines import baselines_for
from quantlib.cli.bench.driver import MEMORY_AND_SPEED, Candidate, Case, PeakMemory, Suite, mean_speeds
from quantlib.cli.bench.inputs import random, training_step
from quantlib.cli.harness.models import head_loss
from quantlib.cli.harness.timing import Thunk

TOKENS, MANY_TOKENS = 8192, 65536
HEAD_SHAPES = ((4096, 128256), (2048, 151936))
SMALL_WORKSPACE = 350 * 2**20
LOG_PROBS_SHAPE, TEMPERATURE = (4096, 151936), 0.7
VOCABULARIES = (32000, 50257, 128256, 151936, 262144)

_TILED = ql.fp8_recipe(ql.BlockScaling(tile_wgrad=True))


def _loss_step(loss_of: Callable[..., Tensor], leaves: tuple[Tensor, ...], labels: Tensor) -> Thunk:
    return training_step(loss_of, (*leaves, labels), leaves)


def _head_inputs(tokens: int, width: int, classes: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Inputs whose logits have a spread of 2, as a trained model's spread more than a fresh layer's."""
    hidden, weight = random(tokens, width), random(classes, width).mul_(2 / width**0.5)
    return (hidden.requires_grad_(), weight.requires_grad_()), torch.randint(classes, (tokens,), device=inputs.DEVICE)


def _head_candidates(width: int, classes: int) -> dict[str, Candidate]:
    leaves, labels = _head_inputs(TOKENS, width, classes)
    half_ignored = labels.masked_fill(torch.rand(TOKENS).to(labels.device) < 0.5, -100)
    compiled = torch.compile(head_loss, dynamic=False)

    def candidate(head: Callable[..., Tensor], labels: Tensor = labels, optional: bool = False) -> Candidate:
        return Candidate(_loss_step(head, leaves, labels), 0.03, _loss_step(compiled, leaves, labels), None, optional)

    return {
        "torch.compile": candidate(compiled),
        "quantlib bf16": candidate(ql.linear_cross_entropy),
        "quantlib FP8": candidate(ql.fp8_recipe()(ql.linear_cross_entropy)),
        "quantlib tile_wgrad": candidate(_TILED(ql.linear_cross_entropy)),
        "the same, small workspace": candidate(
            _TILED(partial(ql.linear_cross_entropy, workspace_bytes=SMALL_WORKSPACE))
        ),
        "the same, half ignored": candidate(_TILED(ql.linear_cross_entropy), half_ignored),
        **{name: candidate(head, optional=True) for name, head in baselines_for("head").items()},
    }


def _frozen_head_candidates(width: int, classes: int) -> dict[str, Thunk]:
    (hidden, weight), labels = _head_inputs(TOKENS, width, classes)
    heads: dict[str, Callable[..., Tensor]] = {
        "torch.compile": torch.compile(head_loss, dynamic=False),
        "quantlib bf16": ql.linear_cross_entropy,
        "quantlib FP8": ql.fp8_recipe()(ql.linear_cross_entropy),
    }
    return {name: training_step(head, (hidden, weight.detach(), labels), (hidden,)) for name, head in heads.items()}


def head_suite() -> Suite:
    for width, classes in HEAD_SHAPES:
        case = f"{TOKENS} tokens, hidden {width}, vocabulary {classes}"
        yield Case(case, _head_candidates(width, classes), metrics=MEMORY_AND_SPEED)
    yield mean_speeds
    for width, classes in HEAD_SHAPES:
        yield Case(f"frozen, hidden {width}", _frozen_head_candidates(width, classes), 0.03, MEMORY_AND_SPEED)

    leaves, labels = _head_inputs(MANY_TOKENS, *HEAD_SHAPES[0])
    heads = {"quantlib bf16": ql.linear_cross_entropy, "quantlib tile_wgrad": _TILED(ql.linear_cross_entropy)}
    steps = {name: _loss_step(head, leaves, labels) for name, head in heads.items()}
    yield Case(f"{MANY_TOKENS} tokens, first shape", steps, 0.03, [PeakMemory()])


def _plain_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, ...]:
    log_p = ((hidden @ weight.T).float() / temperature).log_softmax(-1)
    return log_p.gather(-1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def _fused_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, **options: Any) -> Any:
    return ql.token_log_probs(hidden, weight, labels, temperature=temperature, entropy=True, **options)[:2]


def _log_probs_step(head: Callable[..., Any], arguments: Sequence[Any], upstream: Sequence[Tensor]) -> tuple[Any, ...]:
    """Both values, and the gradients that come from as many of them as have an `upstream`."""
    values = head(*arguments, TEMPERATURE)
    leaves = [x for x in arguments if x.requires_grad]
    return *(value.detach() for value in values), *torch.autograd.grad(values[: len(upstream)], leaves, upstream)


def log_probs_suite() -> Suite:
    """Each token's log-probability and entropy, with gradients as from a policy's advantages and an entropy bonus."""
    (hidden, weight), labels = _head_inputs(TOKENS, *LOG_PROBS_SHAPE)
    upstream = random(TOKENS).float(), torch.full((TOKENS,), 0.1, device=labels.device)
    ours: dict[str, Callable[..., Any]] = {
        "torch.compile": torch.compile(_plain_log_probs, dynamic=False),
        "quantlib bf16": _fused_log_probs,
        "quantlib FP8": ql.fp8_recipe()(_fused_log_probs),
        "the same, 1 GiB workspace": ql.fp8_recipe()(partial(_fused_log_probs, workspace_bytes=2**30)),
    }
    cases = {
        "gradients of both values": ((hidden, weight, labels), upstream),
        "of log-probabilities alone": ((hidden, weight, labels), upstream[:1]),
        "the same, frozen weight": ((hidden, weight.detach(), labels), upstream[:1]),
    }
    for case, step in cases.items():
        candidates = {
            name: Candidate(partial(_log_probs_step, head, *step), optional=name not in ours)
            for name, head in (ours | baselines_for("log_probs")).items()
        }
        yield Case(case, candidates, 0.05, MEMORY_AND_SPEED)


def _step_on_a_sample(loss_of: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return _loss_step(loss_of, (logits[:256].clone().requires_grad_(),), labels[:256])()


def cross_entropy_suite() -> Suite:
    """The loss on given logits. All share one tensor, which some overwrite; its values do not change the work."""
    losses: dict[str, Callable[..., Tensor]] = {
        "PyTorch": F.cross_entropy,
        "quantlib": ql.cross_entropy,
        "quantlib in place": partial(ql.cross_entropy, inplace=True),
    }
    for classes in VOCABULARIES:
        logits, labels = random(TOKENS, classes), torch.randint(classes, (TOKENS,), device=inputs.DEVICE)
        candidates = {
            name: Candidate(
                _loss_step(loss, (logits.detach().requires_grad_(),), labels),
                probe=partial(_step_on_a_sample, loss, logits, labels),
                optional=name not in losses,
            )
            for name, loss in (losses | baselines_for("cross_entropy")).items()
        }
        in_float32 = partial(_step_on_a_sample, lambda x, labels: F.cross_entropy(x.float(), labels), logits, labels)
        yield Case(f"{TOKENS} tokens, vocabulary {classes}", candidates, 0.02, reference=in_float32)
