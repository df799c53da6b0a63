"""From summaries of the classes to each token's results, and from their gradients to those of its logits.

With `g` and `h` for the gradients of the log-probability and of the entropy `H`, a score's gradient is

    g * (1 at the label) - p * (g + h * (log p + H))

These are a few values for each token, so they are plain PyTorch in float64 on every device. Every sum is of gaps to the
top score, so nothing cancels where all the logits are far from 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from quantlib.ops.token_log_probs.stages import LOWEST, Head, RowTerms, Summary, Wanted


class RowState(NamedTuple):
    """What backward needs of forward, for each token."""

    level: Tensor  # the logit whose probability would be 1
    entropy: Tensor
    own_log_p: Tensor
    rival_log_p: Tensor
    rival: Tensor


def merge(summaries: Tensor, scale: Tensor) -> Tensor:
    """The stacked `Summary` of several sets of classes, from theirs along the first axis."""
    if len(summaries) == 1:
        return summaries[0]
    parts = Summary(*summaries.unbind(1))
    top = parts.top.amax(0)
    gap = (parts.top - top) * scale
    share = gap.exp()
    terms = parts.total * share, (parts.moment + parts.total * gap) * share, parts.squares * share**2, parts.logit_sum
    index = parts.argmax.where(parts.top == top, parts.argmax.amax(0)).amin(0)
    return torch.cat([top[None], index[None], torch.stack(terms).sum(1)])


def results(
    summary: Tensor, own: Tensor, labels: Tensor, scale: Tensor, classes: int, wanted: Wanted
) -> tuple[Tensor, list[Tensor]]:
    """The stacked `RowState`, and the log-probabilities with the wanted results. `summary` leaves out the label."""
    others, own, scale = Summary(*summary), own.double(), scale.double()
    top, zero = own.clamp(min=LOWEST), torch.zeros_like(own)
    mass = (own - top).exp()
    every = Summary(*merge(torch.stack([summary, torch.stack([top, labels, mass, zero, mass, zero])]), scale))
    log_total = every.total.log()
    log_p = (torch.stack([own, others.top]) - every.top) * scale - log_total
    entropy = log_total - every.moment / every.total if wanted.entropy else zero
    values = [log_p[0], entropy] if wanted.entropy else [log_p[0]]
    if wanted.predictions:
        values.append(every.argmax.long().clamp(max=classes - 1))  # A row of NaN has no top.
    if wanted.mean_logits:
        values.append(every.logit_sum * scale / classes)
    if wanted.log_sum_sq_probs:
        values.append(every.squares.log() - 2 * log_total)
    rival = others.argmax.where(others.total > 0, -1)
    return torch.stack([every.top + log_total / scale, entropy, *log_p, rival]), values


def row_terms(state: Tensor, upstream: Tensor, kept: Tensor, head: Head, fp16: bool) -> RowTerms:
    """`upstream` stacks `g` and `h`. The terms are 0 for a token that is not `kept`."""
    rows, scale = RowState(*state), head.scale.double()
    g, h = upstream * scale
    mass = -g - h * rows.entropy
    log_p = torch.stack([rows.own_log_p, rows.rival_log_p])
    bounded = log_p.clamp(min=-1e4)
    exact = bounded.exp() * (mass - h * bounded)
    exact[0] += g
    if head.softcap:
        exact *= (1 - ((rows.level + log_p / scale) / head.softcap) ** 2).clamp(min=0)
    terms = torch.stack([rows.level, mass, -h, *exact]).where(kept, 0).float()
    unit = terms[1:].abs().sum(0).max().clamp(min=1e-30) / 2**15 if fp16 else None
    return RowTerms(terms[0], terms[1], terms[2], terms[3], rows.rival.where(kept, -1).long(), terms[4], unit)
