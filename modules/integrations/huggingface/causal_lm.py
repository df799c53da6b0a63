"""Fuses the head of a Hugging Face causal language model with its loss.

The model's own forward runs on the model itself, in a scope where the head returns `_LazyLogits` and no tensor. That
object takes a softcap and goes into the loss, and can do nothing else, so no part of an unknown head can be dropped.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantlib._compat.dynamo import assume_constant_result
from quantlib._compat.dynamo_tracing import call_outside_graph
from quantlib._compat.transformers import (
    assigned_loss_function,
)
from quantlib.errors import UnsupportedError
from quantlib.modules.integrations.huggingface.causal_loss import CausalLoss, is_default_loss, named_loss
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.modules.linear import Linear
from quantlib.modules.linear_cross_entropy import checked_settings, head_with_recipe
from quantlib.modules.patching.hooks import (
    ScopedForward,
    has_accelerate_hook,
    has_global_hooks,
    has_hooks,
    has_patched_forward,
)
from quantlib.modules.patching.swap import derived_class, shallow_copy
from quantlib.recipes.context import active_recipe

_WAY_OUT = 'Leave "head" out of `fuse`, or call quantlib.linear_cross_entropy in a loss of your own.'


class _LazyLogits:
    """Logits that have not been computed: the head's input, and the steps since."""

    def __init__(self, hidden: Tensor, steps: tuple[Any, ...] = ()) -> None:
        self.hidden, self.steps = hidden, steps

    def __truediv__(self, divisor: float) -> "_LazyLogits":
        return _LazyLogits(self.hidden, (*self.steps, "/", divisor))

    def __mul__(self, factor: float) -> "_LazyLogits":
        return _LazyLogits(self.hidden, (*self.steps, "*", factor))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_LazyLogits":
        if function is not torch.tanh:
            raise UnsupportedError(f"its logits go through {function.__name__}")
        return _LazyLogits(args[0].hidden, (*args[0].steps, "tanh"))

    def softcap(self) -> float | None:
        if not self.steps:
            return None
        cap = self.steps[-1]
        if not isinstance(cap, (int, float)) or self.steps != ("/", cap, "tanh", "*", cap):
            raise UnsupportedError(f"it computes `logits {' '.join(map(str, self.steps))}`, which is not a softcap")
        return cap


class _HeadScope(threading.local):
    def __init__(self) -> None:
        self.head: nn.Module | None = None


_thread = _HeadScope()


class _DeferringForward(ScopedForward):
    def __call__(self, input: Tensor) -> Any:
        if _thread.head is self.module:
            return _LazyLogits(input)
        return type(self.module).forward(self.module, input) if self.replaced is None else self.replaced(input)


def _make_deferrable(head: nn.Module) -> None:
    """Let the head return `_LazyLogits`. It runs on each call, since the head may change, and outside any graph."""
    stored = vars(head).get("forward")
    if not (has_patched_forward(head) or (isinstance(stored, _DeferringForward) and stored.module is head)):
        head.forward = _DeferringForward(head, stored.replaced if isinstance(stored, _DeferringForward) else stored)


def _call_deferred(head: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer, _thread.head = _thread.head, head
    try:
        return forward(*args, **kwargs)
    finally:
        _thread.head = outer


def _head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, child in model.named_children() if child is head), None)


def _unsupported_reason(model: Any, head: Any) -> str | None:
    """What reading the head's weight and computing the default loss would pass over."""
    if type(head) not in (nn.Linear, Linear):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        return f"its head is a {kind}, not a plain nn.Linear, so it may hold an adapter or be sharded"
    if has_hooks(head) or has_accelerate_hook(head):
        return "its head has hooks or a replaced forward, which would not run"
    tied = model.get_input_embeddings() if getattr(model.config, "tie_word_embeddings", False) else head
    if (hasattr(head, "shards_classes") or hasattr(tied, "shards_classes")) and head.weight is not tied.weight:
        raise UnsupportedError(
            "parallelize_module has untied this model's head from its embedding. Give both quantlib.VocabParallel(), "
            "or, if both are sharded, call model.tie_weights() after it. If they are meant to differ, set "
            "config.tie_word_embeddings = False."
        )
    loss = assigned_loss_function(model, named_loss(model)) if torch.compiler.is_compiling() else model.loss_function
    default = is_default_loss(named_loss(model) if isinstance(loss, CausalLoss) else loss)
    return None if default else "its loss_function is not the default causal one"


def _loss(
    model: Any,
    head: nn.Linear,
    logits: _LazyLogits | Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """`ForCausalLMLoss`."""
    if isinstance(logits, Tensor):  # They come from another layer than the head.
        return named_loss(model)(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    hidden, factor = logits.hidden, None
    if num_items_in_batch is not None:
        count = num_items_in_batch
        count = count.to(hidden.device) if isinstance(count, Tensor) else torch.full((), count, device=hidden.device)
        factor = 1 / torch.where(count == 0, 1, count).float().reshape(())
    target = (labels if shift_labels is None else shift_labels).to(hidden.device)
    if shift_labels is not None and target.numel() == hidden.shape[:-1].numel():
        target = target.reshape(hidden.shape[:-1])
    reduction = "mean" if factor is None else "sum"
    settings = checked_settings("head", ignore_index, reduction, softcap=logits.softcap(), shift=shift_labels is None)
    recipe = active_recipe(model.head_recipe, model)
    return head_with_recipe(recipe, hidden, head.weight, head.bias, target, None, settings, factor, head)


@assume_constant_result
def _warn_of_global_hooks() -> None:
    warnings.warn("The fused head is off while a global module hook is set, which must see the logits.", stacklevel=2)


def _fused_forward(original: Any, head_name: str) -> Callable[..., Any]:
    position = list(inspect.signature(original.forward).parameters).index("labels") - 1

    @functools.wraps(original.forward)  # `Trainer` and `generate` read the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        # Evaluation keeps its logits, for metrics.
        fused = labels is not None and (self.training or torch.is_grad_enabled())
        if not fused or not isinstance(self, FusedHead):  # Accelerate may keep this function after `revert`.
            return original.forward(self, *args, **kwargs)
        if has_global_hooks():
            _warn_of_global_hooks()
            return original.forward(self, *args, **kwargs)
        call_outside_graph(_make_deferrable, head := getattr(self, head_name))
        if reason := _unsupported_reason(self, head):
            raise UnsupportedError(
                f"The head of this {original.__name__} cannot run fused: {reason}. Call quantlib.revert(model), and "
                'convert it again without "head" in `fuse`.'
            )
        output = _call_deferred(head, original.forward, self, *args, **kwargs)
        if isinstance(output, tuple):
            return tuple(value for value in output if not isinstance(value, _LazyLogits))
        return type(output)(**{name: value for name, value in output.items() if not isinstance(value, _LazyLogits)})

    return forward


@functools.cache
def _fused_class(original: Any, head_name: str) -> Any:
    def loss_function(self: Any) -> Any:
        head: Any = _thread.head
        fused = head is self._modules[head_name]
        return functools.partial(_loss, self, head) if fused else original.loss_function.fget(self)

    fused = derived_class(original, FusedHead, _fused_forward(original, head_name), _fused_class, head_name)
    fused.loss_function = property(loss_function, original.loss_function.fset)
    return fused


class _Trunk:
    """Stands for the model's body and for its output: hidden states, and None for all else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __call__(self, *_: Any, **__: Any) -> "_Trunk":
        return self

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else None


def _logits_unsupported_reason(model: Any, head_name: str) -> str | None:
    """Run the forward of a shallow copy without a body, to see what it does with the logits."""
    head, loss = shallow_copy(getattr(model, head_name)), torch.zeros((), device="cpu")

    def loss_function(logits: _LazyLogits, labels: Tensor, vocab_size: int, **_: Any) -> Tensor:
        if vocab_size != head.out_features:
            raise UnsupportedError(f"its loss takes {vocab_size} classes and its head gives {head.out_features}")
        logits.softcap()
        return loss

    tokens, trunk = torch.zeros(1, 2, dtype=torch.long, device="cpu"), _Trunk(loss.new_zeros(1, 2, head.in_features))
    _make_deferrable(head)
    copy = shallow_copy(model, _modules=model._modules | {model.base_model_prefix: trunk, head_name: head})
    copy.loss_function = loss_function
    inputs: dict[str, Any] = {"input_ids": tokens, "labels": tokens}
    if "output_router_logits" in inspect.signature(type(model).forward).parameters:
        inputs["output_router_logits"] = False  # The routers' loss needs the body, and not the head.
    try:
        output = _call_deferred(head, type(model).forward, copy, **inputs)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # Whatever went wrong, this forward needs more than a softcap and the loss.
        return f"its forward does something unknown around the head ({type(error).__name__}: {error})"
    return None if output[0] is loss else "its forward does not return its loss_function's result"


def fused_classes(model: Any) -> dict[nn.Module, type[nn.Module]]:
    """Each outermost language model in `model`, and the class that fuses its head. Changes nothing."""
    if not isinstance(model, PreTrainedModel) or (head := model.get_output_embeddings()) is None:
        return {owner: kind for child in model.children() for owner, kind in fused_classes(child).items()}
    if isinstance(model, FusedHead):
        return {model: type(model)}
    if (name := _head_name(model)) is None:
        reason: str | None = "its head is not a layer of its own"
    elif has_patched_forward(model):
        reason = "its forward has been replaced, so convert it before preparing or patching it"
    elif "labels" not in inspect.signature(type(model).forward).parameters:
        reason = "its forward takes no labels"
    elif (reason := _unsupported_reason(model, head) or _logits_unsupported_reason(model, name)) is None:
        return {model: _fused_class(model.__class__, name)}
    error: Any = UnsupportedError(f"convert: cannot fuse the head of {type(model).__name__}: {reason}. {_WAY_OUT}")
    error.reason = reason
    raise error
