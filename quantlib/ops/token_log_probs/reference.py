"""The stages in plain PyTorch: the specification of the kernels. Float64 is safe from autocast and TF32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlib.formats import BLOCK
from quantlib.ops.linear_cross_entropy.stages import Chunk, HighPrecisionGradient
from quantlib.ops.token_log_probs.stages import LOWEST, Head, RestGradient, RowTerms, StoredLogits, Wanted
from quantlib.quantize.quantizer import SubchannelQuantizer
from quantlib.target import Target


def bytes_per_logit(matrices: int) -> float:
    return 48


def _is_class(classes: Tensor, head: Head) -> Tensor:
    return classes[:, None] == torch.arange(head.first, head.first + len(head.weight), device=classes.device)


def _logits(chunk: Chunk, head: Head) -> Tensor:
    logits = chunk.hidden.double() @ head.weight.double().t()
    if head.bias is not None:
        logits += head.bias
    return (head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits).float().double()


def _store(others: Tensor, head: Head, stored: StoredLogits) -> None:
    blocks = F.pad(others, (0, -others.shape[1] % BLOCK), value=-math.inf).unflatten(1, (-1, BLOCK))
    tops = blocks.amax(2, keepdim=True).clamp(min=LOWEST)
    stored.gaps.copy_((blocks - tops).mul_(head.scale).div_(math.log(2)).flatten(1))
    stored.tops.copy_(tops[..., 0].t())


def summarize(
    chunk: Chunk, head: Head, wanted: Wanted, own: Tensor, stored: StoredLogits | None, target: Target
) -> Tensor:
    logits, is_label = _logits(chunk, head), _is_class(chunk.info.target, head)
    own += logits.where(is_label, 0).sum(1)
    logit_sum, others = logits.sum(1), logits.masked_fill_(is_label, -math.inf)
    if stored is not None:
        _store(others, head, stored)
    top = others.amax(1).clamp(min=LOWEST)
    powers = (others - top[:, None]).mul_(head.scale).exp_()
    sums = powers.sum(1), powers.xlogy(powers).sum(1), powers.square().sum(1), logit_sum
    return torch.stack([top, others.argmax(1) + head.first, *sums])


def store(chunk: Chunk, head: Head, stored: StoredLogits, target: Target) -> None:
    _store(_logits(chunk, head).masked_fill_(_is_class(chunk.info.target, head), -math.inf), head, stored)


def gradient(
    chunk: Chunk, head: Head, stored: StoredLogits, terms: RowTerms, bias_grad: bool, fp8: bool, target: Target
) -> tuple[HighPrecisionGradient | RestGradient, Tensor | None]:
    gaps = stored.gaps.unflatten(1, (-1, BLOCK)).double() * math.log(2)
    logits = gaps.div_(head.scale).add_(stored.tops.t()[..., None]).flatten(1)[:, : len(head.weight)]
    log_p = (logits - terms.level[:, None]).mul_(head.scale).clamp_(-1e4, 0)
    grad = log_p.exp().mul_(log_p.mul_(terms.slope[:, None]).add_(terms.mass[:, None]))
    if head.softcap:
        grad *= (1 - (logits / head.softcap) ** 2).clamp_(min=0)
    is_label = _is_class(chunk.info.target, head)
    grad = torch.where(is_label, terms.own[:, None], grad.float())
    bias_sums = grad.sum(0) if bias_grad else None
    if not fp8:
        matrix = grad if terms.unit is None else grad / terms.unit
        return HighPrecisionGradient(matrix.to(head.weight.dtype), terms.unit), bias_sums
    grad.masked_fill_(is_label | _is_class(terms.rival, head), 0)
    rest, rest_t = SubchannelQuantizer().quantize_with_transpose(grad.bfloat16())
    return RestGradient(rest, rest_t, grad.sum(1), grad.sum(0)), bias_sums
