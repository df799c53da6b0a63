"""Cross-entropy and its gradient in plain PyTorch: the specification of the kernels."""

import torch
from torch import Tensor

from quantlib.ops.cross_entropy.objective import Objective


def loss_and_gradient(logits: Tensor, objective: Objective, gradient: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, and the gradient of the logits if it is asked for, both in float32."""
    options, target, weight, (divisor, z_divisor, _), upstream = objective
    smoothing, classes = options.label_smoothing, logits.shape[1]
    ignored, label = target < 0, target.clamp(min=0)[:, None]
    z = logits.double()
    if options.softcap:
        z = options.softcap * torch.tanh(z / options.softcap)
    weight = z.new_ones(classes) if weight is None else weight.double()
    lse, own = z.logsumexp(1, keepdim=True), (1 - smoothing) * weight[label]

    loss = own * (lse - z.gather(1, label))
    if smoothing:
        loss += smoothing * (weight * (lse - z)).mean(1, keepdim=True)
    loss = (loss / divisor + options.z_loss * lse**2 / z_divisor)[:, 0].masked_fill(ignored, 0).float()
    if not gradient:
        return loss, None

    mass = (own + smoothing * weight.mean()) / divisor + 2 * options.z_loss * lse / z_divisor
    grad = (z - lse).exp_().mul_(mass).sub_(smoothing / classes * weight / divisor)
    grad.scatter_add_(1, label, -own / divisor)
    if options.softcap:
        grad *= 1 - (z / options.softcap) ** 2
    if upstream is not None:
        grad *= upstream[:, None]
    return loss, grad.masked_fill_(ignored[:, None], 0).float()
