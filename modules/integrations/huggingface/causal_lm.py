"""Fuses the head of a Hugging Face causal language model with its loss.

The model's own forward runs on the model itself, in a scope where its call of the head only gives `LazyLogits`. When
those reach `loss_function`, all that the loss needs is known, and the head is really called, with its hooks.
"""

import contextlib
import copy
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantlib._compat.dynamo import assume_constant_result
from quantlib._compat.dynamo_tracing import call_outside_graph
from quantlib._compat.transformers import assigned_loss_function
from quantlib._compat.trl import is_trls_forward
from quantlib.errors import UnsupportedError
from quantlib.modules.integrations.huggingface import head_call
from quantlib.modules.integrations.huggingface.causal_loss import CausalLoss, is_default_loss, named_loss
from quantlib.modules.integrations.huggingface.classes import FusedHead
from quantlib.modules.integrations.huggingface.lazy_logits import LazyLogits
from quantlib.modules.linear_cross_entropy import checked_settings, head_with_recipe
from quantlib.modules.patching.hooks import ScopedForward, has_global_hooks, has_patched_forward
from quantlib.modules.patching.swap import derived_class, shallow_copy
from quantlib.recipes.context import active_recipe

_WAY_OUT = 'Leave "head" out of `fuse`, or call quantlib.linear_cross_entropy in a loss of your own.'
_WATCHED = "its head has hooks that must see the logits"
_NO_LABELS = (
    "it is trained without `labels`, so it builds all its logits. Trainer withholds the labels if it has a "
    "label_smoothing_factor or a compute_loss_func"
)
_UNDER_TRL = "TRL computes the loss with a head of its own. Call quantlib.convert_trainer(trainer) before training"


class _Scope(threading.local):
    def __init__(self) -> None:
        # The model whose forward is running fused, what it gets as its head, and its `loss_function`.
        self.model: Any = None
        self.head: nn.Module | None = None
        self.loss: Any = None
        self.loss_only = False
        self.reached = False  # whether a fused class's forward has run since this was cleared


_thread = _Scope()
_said: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


@assume_constant_result
def _warn(reason: str) -> None:
    warnings.warn(f"This model's fused head does not run: {reason}.", stacklevel=3)


def note_bypass(model: nn.Module, reason: str) -> None:
    """Warn once for each model and reason; or, under a compiler, once for each trace."""
    if torch.compiler.is_compiling():
        _warn(reason)
    elif reason not in (said := _said.setdefault(model, set())):
        said.add(reason)
        _warn(reason)


@contextlib.contextmanager
def loss_only(enabled: bool) -> Iterator[None]:
    """Say whether evaluation on this thread can do without the logits."""
    outer, _thread.loss_only = _thread.loss_only, enabled
    try:
        yield
    finally:
        _thread.loss_only = outer


def _head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, child in model.named_children() if child is head), None)


def _unsupported_reason(model: Any, head: Any) -> str | None:
    """What computing the default loss in the place of the head's product would pass over."""
    if reason := head_call.unknown_head_reason(head):
        return reason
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


def watcher_reason(model: Any) -> str | None:
    """What must see the logits of a model with a fused head, at this moment."""
    call_outside_graph(head_call.prepare_head, head := model._modules[model.fused_head_name])
    if has_global_hooks():
        return "a global module hook is set, which must see the logits"
    return _WATCHED if head_call.is_watched(head) else None


def _loss(
    model: Any,
    head: nn.Module,
    logits: LazyLogits | Tensor,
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
    (scale, softcap), reduction = logits.scale_and_softcap(), "mean" if num_items_in_batch is None else "sum"
    settings = checked_settings("head", ignore_index, reduction, softcap=softcap, shift=shift_labels is None)
    recipe = active_recipe(model.head_recipe, model)

    def product(hidden: Tensor, weight: Tensor, bias: Tensor | None, layer: nn.Module) -> tuple[Tensor]:
        device, factor = hidden.device, None
        if (count := num_items_in_batch) is not None:
            count = count.to(device) if isinstance(count, Tensor) else torch.full((), count, device=device)
            factor = 1 / torch.where(count == 0, 1, count).float().reshape(())
        target = (labels if shift_labels is None else shift_labels).to(device)
        if shift_labels is not None and target.numel() == hidden.shape[:-1].numel():
            target = target.reshape(hidden.shape[:-1])
        if scale != 1:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        return (head_with_recipe(recipe, hidden, weight, bias, target, None, settings, factor, layer),)

    return head_call.call_head(head, logits.hidden, product)[0]


def _defer(input: Tensor, *_: Any) -> LazyLogits:
    return LazyLogits(input)


def run_without_logits(model: Any, loss: Callable[..., Tensor], forward: Callable[[], Any]) -> Any:
    """Run the model's `forward` with `loss(model, head, ...)` as its `loss_function`. `watcher_reason` comes first."""
    head = model._modules[model.fused_head_name]
    if reason := _unsupported_reason(model, head):
        raise UnsupportedError(
            f"The head of this {type(model).__name__} cannot run fused: {reason}. Call quantlib.revert(model), and "
            'convert it again without "head" in `fuse`.'
        )
    outer, bare = (_thread.model, _thread.head, _thread.loss), head_call.is_bare(head)
    # A head that does more than its product must do it only once, so the forward gets a copy that does nothing.
    _thread.model, _thread.head, _thread.loss = model, head if bare else head_call.idle_copy(head, _defer), loss
    try:
        output = head_call.with_product(head, _defer, forward) if bare else forward()
    finally:
        _thread.model, _thread.head, _thread.loss = outer
    if isinstance(output, tuple):
        return tuple(value for value in output if not isinstance(value, LazyLogits))
    return type(output)(**{name: value for name, value in output.items() if not isinstance(value, LazyLogits)})


def run_fused(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the model's `forward`, with the head fused if this call needs a loss and no logits."""
    if not isinstance(model, FusedHead) or _thread.model is model:  # Accelerate may keep a forward after `revert`.
        return forward(*args, **kwargs)
    labels = args[model.labels_position] if model.labels_position < len(args) else kwargs.get("labels")
    if labels is None:
        if model.training and torch.is_grad_enabled():
            note_bypass(model, _NO_LABELS)
    elif model.training or torch.is_grad_enabled() or _thread.loss_only:  # Evaluation keeps its logits, for metrics.
        if (reason := watcher_reason(model)) is None:
            return run_without_logits(model, _loss, lambda: forward(*args, **kwargs))
        note_bypass(model, reason)
    return forward(*args, **kwargs)


class ModelForward(ScopedForward):
    """Goes around a `forward` that a trainer has set on a model."""

    def __init__(self, module: nn.Module, replaced: Any) -> None:
        super().__init__(module, replaced)
        self.__wrapped__ = replaced  # `Trainer` and `generate` read the signature.

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a method's. Accelerate wraps this and binds it again, so that a copy of the model calls the copy."""

        @functools.wraps(type(self.module).forward)
        def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            own = self
            if model is not self.module:
                own = copy.copy(self)
                ModelForward.__init__(own, model, MethodType(self.replaced.__func__, model))
            return own(*args, **kwargs)  # type: ignore[operator]

        return forward


class _WatchedForward(ModelForward):
    """Warns of a training call that TRL's `forward` does not hand on to the model's own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _thread.reached = False
        output = self.replaced(*args, **kwargs)
        if not _thread.reached and torch.is_grad_enabled() and isinstance(self.module, FusedHead):
            note_bypass(self.module, _UNDER_TRL)
        return output


@functools.cache
def _fused_class(original: Any, head_name: str) -> Any:
    @functools.wraps(original.forward)  # `Trainer` and `generate` read the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() or "forward" in vars(self):
            _thread.reached = True
        return run_fused(self, functools.partial(original.forward, self), args, kwargs)

    def head(self: Any) -> Any:
        if head_name not in self._modules:
            raise AttributeError(head_name)
        return _thread.head if _thread.model is self else self._modules[head_name]

    def loss_function(self: Any) -> Any:
        if _thread.model is not self:
            return original.loss_function.fget(self)
        return functools.partial(_thread.loss, self, self._modules[head_name])

    def set_attribute(self: Any, name: str, value: Any) -> None:
        watched = name == "forward" and is_trls_forward(value)
        original.__setattr__(self, name, _WatchedForward(self, value) if watched else value)

    fused = derived_class(original, FusedHead, forward, _fused_class, head_name)
    fused.fused_head_name, fused.__setattr__ = head_name, set_attribute
    fused.labels_position = list(inspect.signature(original.forward).parameters).index("labels") - 1
    fused.loss_function = property(loss_function, original.loss_function.fset)
    setattr(fused, head_name, property(head))
    return fused


class _Trunk:
    """Stands for the model's body and for its output: hidden states, the body's numbers, and None for all else."""

    def __init__(self, hidden: Tensor, body: nn.Module) -> None:
        vars(self).update({name: value for name, value in vars(body).items() if isinstance(value, (int, float))})
        self.last_hidden_state = hidden

    def __call__(self, *_: Any, **__: Any) -> "_Trunk":
        return self

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else None


def _logits_unsupported_reason(model: Any, head_name: str) -> str | None:
    """Run the forward of a shallow copy without a body, to see what it does with the logits."""
    head, loss = getattr(model, head_name), torch.zeros((), device="cpu")
    layer = head_call.parts_of(head)[-1]

    def loss_function(logits: LazyLogits, labels: Tensor, vocab_size: int, **_: Any) -> Tensor:
        if vocab_size != layer.out_features:
            raise UnsupportedError(f"its loss takes {vocab_size} classes and its head gives {layer.out_features}")
        logits.scale_and_softcap()
        return loss

    tokens = torch.zeros(1, 2, dtype=torch.long, device="cpu")
    trunk = _Trunk(loss.new_zeros(1, 2, layer.in_features), model.base_model)
    parts = {model.base_model_prefix: trunk, head_name: head_call.idle_copy(head, _defer)}
    stand_in = shallow_copy(model, _modules=model._modules | parts)
    stand_in.loss_function = loss_function
    inputs: dict[str, Any] = {"input_ids": tokens, "labels": tokens}
    if "output_router_logits" in inspect.signature(type(model).forward).parameters:
        inputs["output_router_logits"] = False  # The routers' loss needs the body, and not the head.
    try:
        output = type(model).forward(stand_in, **inputs)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # Whatever went wrong, this forward needs more than a scale, a softcap and the loss.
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
        reason = "its forward has been replaced, so convert it before preparing or patching it, or use convert_trainer"
    elif "labels" not in inspect.signature(type(model).forward).parameters:
        reason = "its forward takes no labels"
    elif head_call.is_watched(head):
        reason = _WATCHED
    elif (reason := _unsupported_reason(model, head) or _logits_unsupported_reason(model, name)) is None:
        return {model: _fused_class(model.__class__, name)}
    error: Any = UnsupportedError(f"convert: cannot fuse the head of {type(model).__name__}: {reason}. {_WAY_OUT}")
    error.reason = reason
    raise error
