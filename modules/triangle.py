"""`triangle_multiplicative_update` and `TriangleMultiplicativeUpdate`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantlib._compat.autograd import apply_function, are_transforms_active, may_be_training
from quantlib._compat.dispatch import is_any_autocast_enabled
from quantlib.custom_ops import needs_dispatcher, refuse_double_backward
from quantlib.errors import UnsupportedError, check_switch
from quantlib.launch_plan.cache import add_entry, find_entries
from quantlib.modules.core.functions import release_on_out_of_memory
from quantlib.modules.core.outputs import reshape_output
from quantlib.modules.core.triangle_checks import (
    CALLER,
    check_backend,
    check_input,
    check_mask,
    check_weights,
    checked_eps,
    chosen_backend,
    is_outgoing,
    refuse_transforms,
    rounds_to_bfloat16,
)
from quantlib.modules.patching.hooks import (
    has_accelerate_hook,
    has_hooks,
    hooks_reason,
)
from quantlib.ops.triangle import op, reference
from quantlib.ops.triangle.break_even import contracts_in_fp8
from quantlib.ops.triangle.layout import Weights
from quantlib.ops.triangle.programs import InPlace, Job, mask_of_pairs
from quantlib.ops.triangle.stacking import stack
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe, check_recipe

_PARTS = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
_WEIGHT_AND_BIAS = {"weight", "bias"}
_NO_DOUBLE_BACKWARD = 'through its kernels. Use backend="reference", outside FP8'


@release_on_out_of_memory
class _Update(torch.autograd.Function):
    """The update by its ops. It saves what `_EagerUpdate` does, since a checkpoint may recompute with the other."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, settings: tuple[Any, ...], trainable: bool, *parameters: Tensor | None
    ) -> Tensor:
        out, *saved = op.forward(x, mask, list(stack(parameters)), True, *settings)
        ctx.save_for_backward(*saved, *parameters)
        ctx.count, ctx.arguments = len(parameters), (x.dtype, trainable, *settings)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward(CALLER, _NO_DOUBLE_BACKWARD)
        x_grad, *grads = op.backward_by_op(grad, list(ctx.saved_tensors), ctx.count, *ctx.arguments)
        return x_grad, None, None, None, *grads


@release_on_out_of_memory
class _EagerUpdate(torch.autograd.Function):
    """`_Update` for a remembered job. It takes the layer's tensors as they are, so it is the call's only node."""

    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Tensor | None) -> Tensor:
        out, *saved = op.run_forward(job, *tensors)
        ctx.save_for_backward(*saved, *tensors[2:])
        ctx.job = job
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_double_backward(CALLER, _NO_DOUBLE_BACKWARD)
        x_grad, *grads = op.run_backward(ctx.job, grad, *ctx.saved_tensors)
        return None, x_grad, None, *grads


def _any_trains(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def batch_update(x: Tensor, mask: Tensor | None, parameters: Sequence[Any], settings: tuple[Any, ...]) -> Tensor:
    """Run the update on checked arguments, and on the backend in `settings` whatever the environment names."""
    outgoing, eps, dtype, fp8, backend = settings
    if backend == "reference" or x.numel() == 0:
        return reference.update(x, mask, stack(parameters), outgoing, eps, fp8 and x.numel() > 0).to(dtype)
    refuse_transforms()
    if _any_trains((x, *parameters)):
        return _Update.apply(x, mask, settings, _any_trains(parameters), *parameters)
    return op.forward(x, mask, list(stack(parameters)), False, *settings)[0]


def _checked_settings(
    recipe: Recipe | None, x: Tensor, mask: Tensor | None, weights: Weights, options: tuple[Any, ...], bfloat16: bool
) -> tuple[Any, ...]:
    """Check the tensors, and complete `options`, which are the direction, eps and the backend, to the op's settings."""
    outgoing, eps, backend = options
    check_input(x, backend)
    check_weights(weights, x, backend)
    dtype, (dim, hidden) = torch.bfloat16 if bfloat16 else x.dtype, weights.p_out_weight.shape
    if not (bfloat16 or x.is_meta) and dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    fp8 = contracts_in_fp8(
        recipe, x.shape[-2], max(dim, hidden), may_be_training(), x.device, dtype=dtype, backend=backend, dim=dim
    )
    if mask is not None:
        check_mask(mask, x, backend == "reference" and not fp8)
    return outgoing, eps, dtype, fp8, backend


def _remembered_job(
    recipe: Recipe | None, tensors: tuple[Any, ...], options: tuple[Any, ...], in_place: InPlace | None
) -> Job | None:
    """The job of an eager call on plain tensors. Its checks run once for each layout of the tensors."""
    autocast = is_any_autocast_enabled() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
    modes = torch.is_grad_enabled(), may_be_training(), autocast
    entries, given = find_entries((Job, id(recipe), options, in_place, modes), tensors)
    for passes, job, _ in entries or ():
        if passes(*given):
            return job
    if entries is None or needs_dispatcher(*[tensor for tensor in given if isinstance(tensor, Tensor)]):
        return None
    x, mask, *parameters = tensors
    settings = _checked_settings(recipe, x, mask, weights := stack(parameters), options, False)
    if x.numel() == 0:
        return None
    saves, trainable = _any_trains((x, *parameters)), _any_trains(parameters)
    job = op.job_for(x, x.dtype, weights, settings, saves=saves, trainable=trainable, parameters=len(parameters))
    job = job if saves else job._replace(in_place=in_place)
    add_entry(entries, given, job, recipe)
    return job


def _update_by_ops(x: Tensor, mask: Tensor | None, parameters: Sequence[Any], settings: tuple[Any, ...]) -> Tensor:
    if x.ndim == 4:
        return batch_update(x, mask, parameters, settings)
    y = batch_update(x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), mask, parameters, settings)
    # The reference must work under `torch.func`, which `reshape_output` does not.
    return y.view(x.shape).clone() if settings[-1] == "reference" else reshape_output(y, x.shape)


def _written(x: Tensor, update: Tensor, in_place: InPlace | None) -> Tensor:
    if in_place is None or in_place.writes == "nothing":
        return update
    return x.add_(update) if in_place.writes == "sum" else x.copy_(update)


def update_with_recipe(
    recipe: Recipe | None,
    x: Tensor,
    mask: Tensor | None,
    parameters: Sequence[Any],
    direction: str,
    eps: float,
    backend: str | None,
    bfloat16: bool = False,
    in_place: InPlace | None = None,
) -> Tensor:
    """The update, or `x` if `in_place` writes to it. `stacking.py` describes the `parameters`."""
    options = _, _, backend = is_outgoing(CALLER, direction), checked_eps(CALLER, eps), chosen_backend(backend, x)
    if not (backend == "reference" or bfloat16 or torch.compiler.is_compiling() or are_transforms_active()):
        tensors = x, mask, *parameters
        if (job := _remembered_job(recipe, tensors, options, in_place)) is not None:
            if job.saves:
                return _written(x, apply_function(_EagerUpdate, job, *tensors), in_place)
            results = op.run_forward(job, *tensors)
            return results[0] if results else x

    weights = stack(parameters)
    settings = _checked_settings(recipe, x, mask, weights, options, bfloat16)
    mask = None if mask is None else mask_of_pairs(mask, x)
    if bfloat16:
        x, mask = x.bfloat16(), None if mask is None else mask.bfloat16()
        parameters = weights = Weights(*[None if w is None else w.bfloat16() for w in weights])  # type: ignore[arg-type]
    if in_place is None or backend == "reference" or x.numel() == 0 or _any_trains((x, *weights)):
        return _written(x, _update_by_ops(x, mask, parameters, settings), in_place)
    refuse_transforms()
    if in_place.writes == "nothing":
        return op.in_groups(x, mask, list(weights), *in_place, *settings)
    op.in_place(x, mask, list(weights), *in_place, *settings)
    return x


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Compute AlphaFold's triangle multiplicative update, with cuEquivariance's arguments, order and defaults.

        h = norm_in(x)
        a, b = p_in(h) * sigmoid(g_in(h)) * mask
        o[i, j] = sum over k of a[i, k] * b[j, k]    (outgoing)
                                a[k, i] * b[k, j]    (incoming)
        y = p_out(norm_out(o)) * sigmoid(g_out(h))

    Inside `fp8_recipe`, the sum and its two gradients run in FP8 where the recipe's `triangle` says so, which by
    default is only at large N. The projections never do.

    The four matrices are required. A norm's weight that is None counts as ones, and a bias that is None as zeros. Each
    tensor may be float32, bfloat16 or float16, and its gradient has the same dtype. Float32 products follow
    `torch.set_float32_matmul_precision`.

    Args:
        x: The pair representation, (..., N, N, dim).
        direction: "outgoing" or "incoming".
        mask: A boolean or real tensor, (..., N, N), whose batch axes broadcast, or None. The result is not masked.
        norm_in_weight: (dim,).
        norm_in_bias: (dim,).
        p_in_weight: (2 * hidden, dim).
        p_in_bias: (2 * hidden,).
        g_in_weight: (2 * hidden, dim).
        g_in_bias: (2 * hidden,).
        norm_out_weight: (hidden,).
        norm_out_bias: (hidden,).
        p_out_weight: (dim, hidden).
        p_out_bias: (dim,).
        g_out_weight: (dim, dim).
        g_out_bias: (dim,).
        eps: The epsilon of both layer norms, from 1e-30 to 1e30.
        precision: None, or "bfloat16" to round every argument to that dtype first.
        backend: The backend, which then runs or raises. By default a GPU takes the first of the two kernels that
            accepts the call, and a CPU takes the reference. The environment variable `QUANTLIB_TRIANGLE_BACKEND`
            overrides every value but "reference".
            - "hopper" takes bfloat16 and float16 on Hopper, at widths up to 384 and a `dim` that is a multiple of 8.
            - "triton" takes every supported GPU and dtype, at widths up to 4,096.
            - "reference" is slow. It takes any device, and float64. Outside FP8 it also gives a mask's gradient, double
              backward, forward-mode AD and `torch.func`.

    Returns:
        The update, (..., N, N, dim), to which `x` has not been added. It has autocast's dtype or else that of `x`,
        unless `precision` is given.

    Raises:
        TypeError: If a tensor has another dtype, or `eps` is not a number.
        ValueError: If a matrix is missing, shapes or devices disagree, or `direction`, `eps` or `backend` is invalid.
        UnsupportedError: If `precision` has another value, or the backend cannot take the call or the kind of
            derivative. The kernels take fewer than 2^31 pairs, after N is padded to a multiple of 16, or of 128 in FP8.
    """
    weights = [
        *(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias),
        *(norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias),
    ]
    recipe = active_recipe(None, triangle_multiplicative_update)
    return update_with_recipe(recipe, x, mask, weights, direction, eps, backend, rounds_to_bfloat16(precision))


def part_unsupported_reason(part: Any) -> str | None:
    """Why a part cannot be fused. The kernels read its tensors, so whatever a call would add would be lost."""
    if not hasattr(part, "weight") or not hasattr(part, "bias"):
        return "has no weight and bias"
    if any(name not in ("weight", "bias", "parametrizations") for name in (*part._parameters, *part._modules)):
        return "has an adapter, or is pruned or reparametrized"
    if has_hooks(part):
        return hooks_reason(part)
    return "is offloaded" if has_accelerate_hook(part) and getattr(part.weight, "is_meta", False) else None


def _plain_tensors(layer: nn.Module, names: Sequence[str]) -> list[Any] | None:
    """`tensors_of`, in a fraction of its time, if each part has a weight and a bias as parameters and nothing else."""
    tensors: list[Any] = []
    for part in map(layer._modules.get, names):
        if part is None:
            return None
        own = part.__dict__
        parameters = own["_parameters"]
        if parameters.keys() != _WEIGHT_AND_BIAS or own["_modules"] or "forward" in own or "_hf_hook" in own:
            return None
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return None
        tensors += parameters["weight"], parameters["bias"]
    return tensors


def tensors_of(layer: nn.Module, names: Sequence[str]) -> list[Any]:
    """The weight and then the bias of each of these parts."""
    if not torch.compiler.is_compiling() and (tensors := _plain_tensors(layer, names)) is not None:
        return tensors
    parts = [getattr(layer, name) for name in names]
    for name, part in zip(names, parts, strict=True):
        if reason := part_unsupported_reason(part):
            raise UnsupportedError(
                f"{type(layer).__name__}.{name} {reason}, but a fused triangle update does not call its parts. Undo "
                "that or merge it into the weight; or call quantlib.revert on a converted layer."
            )
    return [tensor for part in parts for tensor in (part.weight, part.bias)]


def eps_of(norm_in: Any, norm_out: Any) -> float:
    if norm_in.eps != norm_out.eps:
        raise UnsupportedError(
            f"A fused triangle update has one eps, but its norms have {norm_in.eps} and {norm_out.eps}. Set both alike."
        )
    return norm_in.eps


class TriangleMultiplicativeUpdate(nn.Module):
    """A layer that computes `triangle_multiplicative_update` with parameters of its own.

    Its children are the layer norms `norm_in` and `norm_out` and the projections `p_in`, `g_in`, `p_out` and `g_out`,
    so the state dicts of Boltz's layers load. They are initialized as `nn.LayerNorm` and `nn.Linear` are, and not with
    AlphaFold's zero output.

    Args:
        dim: The width of the pair representation.
        hidden: The width of the two factors that are multiplied. The default is `dim`.
        direction: "outgoing" or "incoming".
        bias: Whether the four projections have biases. The norms always do.
        device: The parameters' device.
        dtype: The parameters' dtype.
        eps: The epsilon of both norms, from 1e-30 to 1e30.
        backend: As for `triangle_multiplicative_update`. It is kept as the attribute `backend`, which a triangle update
            that `convert` has fused has too.
        recipe: A `Recipe` to bind to the layer, which then needs no `fp8_recipe` block.

    Raises:
        TypeError: If `bias`, `eps` or `recipe` has the wrong type.
        ValueError: If a width is not a positive int, or `direction`, `eps` or `backend` is invalid.
    """

    def __init__(
        self,
        dim: int,
        hidden: int | None = None,
        direction: str = "outgoing",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        eps: float = 1e-5,
        backend: str | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        caller, hidden = "TriangleMultiplicativeUpdate", dim if hidden is None else hidden
        for name, width in (("dim", dim), ("hidden", hidden)):
            if isinstance(width, bool) or not isinstance(width, int) or width < 1:
                raise ValueError(f"{caller}: {name} is {width!r}. Pass a positive int.")
        is_outgoing(caller, direction)
        check_switch(caller, "bias", bias)
        checked_eps(caller, eps)
        check_backend(caller, backend)
        check_recipe(caller, recipe)
        self.dim, self.hidden, self.direction = dim, hidden, direction
        self.backend, self.recipe = backend, recipe
        self.norm_in = nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.p_in = nn.Linear(dim, 2 * hidden, bias, device, dtype)
        self.g_in = nn.Linear(dim, 2 * hidden, bias, device, dtype)
        self.norm_out = nn.LayerNorm(hidden, eps, device=device, dtype=dtype)
        self.p_out = nn.Linear(hidden, dim, bias, device, dtype)
        self.g_out = nn.Linear(dim, dim, bias, device, dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the update.

        Args:
            x: The pair representation, (..., N, N, dim).
            mask: A boolean or real tensor, (..., N, N), whose batch axes broadcast, or None.

        Returns:
            The update, (..., N, N, dim), in autocast's dtype or else that of `x`.

        Raises:
            TypeError: Where `triangle_multiplicative_update` does.
            ValueError: Where `triangle_multiplicative_update` does.
            UnsupportedError: Where that function does, and if the norms' epsilons differ. Also if a child has hooks or
                an adapter, or is pruned or offloaded, since the children's tensors are read without calling them.
        """
        weights, eps = tensors_of(self, _PARTS), eps_of(self.norm_in, self.norm_out)
        return update_with_recipe(active_recipe(self.recipe, self), x, mask, weights, self.direction, eps, self.backend)

    def extra_repr(self) -> str:
        return f"direction={self.direction!r}, fp8={self.recipe or 'inside fp8_recipe'}"
