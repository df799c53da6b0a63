"""Calls a language model's head as a module, with another function in the place of its product.

So the head's hooks run around that function. FSDP2 and ZeRO-3 hold the whole weight only between theirs, and learn from
the tensors that go in and out when backward needs it again.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from quantlib._compat.distributed import is_sharding_hook, unsharded_class
from quantlib._compat.peft import is_trainable_tokens_layer, weight_with_trained_tokens, wrapped_layers
from quantlib._compat.trl import is_float32_head_forward, is_offloading_hook
from quantlib.errors import UnsupportedError
from quantlib.modules.linear import Linear
from quantlib.modules.patching.hooks import (
    ParallelForward,
    ScopedForward,
    has_accelerate_hook,
    has_hooks,
    is_own_forward,
    is_placed_by_accelerate,
    sees_output,
    without_hooks,
)

# Takes the hidden states, the weight, the bias and the layer that holds them.
Product = Callable[[Tensor, Tensor, Tensor | None, nn.Module], Any]


class _Scope(threading.local):
    def __init__(self) -> None:
        self.head: nn.Module | None = None
        self.product: Any = None


_thread = _Scope()


def parts_of(head: nn.Module) -> list[Any]:
    """The head and, if it is a wrapper of PEFT's, what it may call. The last is the innermost."""
    return [head, *(part for layer in wrapped_layers(head, unsharded_class(head)) for part in parts_of(layer))]


class _ProductForward(ScopedForward):
    def _operands(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and the bias; or None if the layer calls another."""
        layer: Any = self.module
        if is_float32_head_forward(self.replaced):
            return layer.weight.float(), None if layer.bias is None else layer.bias.float()
        if isinstance(layer, nn.Linear):
            return layer.weight, layer.bias
        weight = weight_with_trained_tokens(layer)
        return None if weight is None else (weight, layer.base_layer.bias)

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, head = self.module, _thread.head
        if head is not None and any(part is layer for part in parts_of(head)) and (operands := self._operands()):
            return _thread.product(input.float() if is_float32_head_forward(self.replaced) else input, *operands, layer)
        if self.replaced is None:
            return type(layer).forward(layer, input, *args, **kwargs)
        return self.replaced(input, *args, **kwargs)


def _forward_name(layer: nn.Module) -> str:
    """Where the layer's own `forward` is kept: inside Accelerate's wrapper, which moves the weights and inputs."""
    wrapped = is_placed_by_accelerate(layer) and isinstance(vars(layer).get("forward"), functools.partial)
    return "_old_forward" if wrapped else "forward"


def _has_known_forward(layer: nn.Module) -> bool:
    stored = vars(layer).get(_forward_name(layer))
    if stored is None or isinstance(stored, (ScopedForward, ParallelForward)):
        return True
    return is_own_forward(layer, stored) or is_float32_head_forward(stored)


def prepare_head(head: nn.Module) -> None:
    """Let the head's product be replaced. It runs on each call, since the head may change, and outside any graph."""
    for layer in parts_of(head):
        stored = vars(layer).get(name := _forward_name(layer))
        multiplies = isinstance(layer, nn.Linear) or is_trainable_tokens_layer(unsharded_class(layer))
        if isinstance(stored, _ProductForward):
            if stored.module is not layer:  # It is a replica.
                vars(layer)[name] = _ProductForward(layer, stored.replaced)
        elif (multiplies or is_float32_head_forward(stored)) and _has_known_forward(layer):
            vars(layer)[name] = _ProductForward(layer, stored)


def unknown_head_reason(head: nn.Module) -> str | None:
    """Why the head may compute more than a product."""
    for layer in parts_of(head):
        kind = unsharded_class(layer)
        if kind not in (nn.Linear, Linear) and not wrapped_layers(layer, kind):
            name = f"{kind.__module__}.{kind.__name__}"
            return f"its head is a {name}, not a plain nn.Linear, so it may hold an adapter or be sharded"
        if not _has_known_forward(layer):
            return "its head's forward has been replaced"
    return None


def is_watched(head: nn.Module) -> bool:
    """Whether a hook on the head may read or change the logits or their gradient."""
    return any(sees_output(layer, _reads_no_output) for layer in parts_of(head))


def _reads_no_output(hook: Any) -> bool:
    return is_sharding_hook(hook) or is_offloading_hook(hook)


def is_bare(head: nn.Module) -> bool:
    """Whether a call of the head is its product and nothing else."""
    return type(head) in (nn.Linear, Linear) and not (has_hooks(head) or has_accelerate_hook(head))


def idle_copy(head: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """A module with the head's class and attributes, whose call is only `forward`."""
    copy = without_hooks(head)
    vars(copy)["forward"] = forward
    return copy


def with_product(head: nn.Module, product: Product, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, during which a prepared head returns the result of `product` on this thread."""
    outer = _thread.head, _thread.product
    _thread.head, _thread.product = head, product
    try:
        return function(*args, **kwargs)
    finally:
        _thread.head, _thread.product = outer


def call_head(head: nn.Module, hidden: Tensor, product: Product) -> tuple[Tensor, ...]:
    """Call a prepared head once, for the tuple of tensors that `product` returns."""
    computed = []

    def recorded(*operands: Any) -> Any:
        computed.append(product(*operands))
        return computed[-1]

    returned = with_product(head, recorded, head, hidden)
    if len(computed) != 1 or not isinstance(returned, tuple):
        raise UnsupportedError(
            f"The fused head expected one product of this {type(head).__name__}, which made {len(computed)} or changed "
            'the result. Call quantlib.revert(model), and convert it again without "head" in `fuse`.'
        )
    # FSDP2's `output_dtype` is meant for logits, and would round a loss. The gradient must still pass its hooks.
    return tuple(
        value if value.dtype == exact.dtype else exact.detach() + (value - value.detach())
        for value, exact in zip(returned, computed[0], strict=True)
    )
