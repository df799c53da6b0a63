"""Other libraries' gated MLPs: finds out what their forward computes, and gives them the fused one.

The forward is traced with its three Linears as leaves. It may do only smooth arithmetic between them, so that values
which match an activation over a range of probes match it everywhere: a clamp at 10,000 cannot hide.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn

from quantlib._compat.dispatch import disable_dispatch_modes
from quantlib._compat.dynamo import class_of
from quantlib.errors import UnsupportedError
from quantlib.modules.conversion import fuse_qkv
from quantlib.modules.conversion.converters import Change, Context, Converter, Skipped, projections_unsupported_reason
from quantlib.modules.core.naming import name_layer
from quantlib.modules.core.programs import can_pack_gates
from quantlib.modules.core.weights import Weight
from quantlib.modules.gated_mlp import GatedMLP, fused_mlp, fuses_activation
from quantlib.modules.integrations import peft_lora
from quantlib.modules.patching.swap import derived_class
from quantlib.modules.patching.tracing import ForwardTracer, Guards, guards_pass
from quantlib.ops.glu.reference import ACTIVATIONS

_SMOOTH = {"add", "sub", "rsub", "mul", "multiply", "div", "truediv", "neg", "pow", "exp", "erf", "tanh", "sigmoid"}
_ALLOWED = _SMOOTH | {f"i{name}" for name in _SMOOTH} | {"silu", "gelu", "float", "type_as"}
_NAMINGS = ({"gate_proj", "up_proj", "down_proj"}, {"w1", "w2", "w3"})
_OTHER_PATTERN = "its forward is not down(activation(gate(x)) * up(x))"


@dataclass(frozen=True)
class MLPPattern:
    """What a trace found. It holds while the class keeps this `forward`, and the `guards` pass."""

    layers: tuple[str, ...]  # gate, up and down, of which the first two may be one
    activation: str
    forward: Callable[..., Any]
    guards: Guards

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle no pattern: the code may differ where it is loaded, so the module is traced again there."""
        return str, ("it was copied without being checked again",)


def _linears(module: Any) -> dict[str, tuple[int, int]]:
    """(out, in) of each child that is a Linear or wraps one."""
    return {
        name: (child.out_features, child.in_features)
        for name, child in module.named_children()
        if isinstance(getattr(child, "in_features", None), int) and hasattr(child, "out_features")
    }


def projections_of(module: nn.Module) -> tuple[str, ...]:
    """The names of three layers that have a gated MLP's shapes or usual names; or none."""
    shapes = _linears(module)
    if len(shapes) == 3 and not isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
        for down, (_, hidden) in shapes.items():
            gate, up = (shape for name, shape in shapes.items() if name != down)
            if gate == up and gate[0] == hidden:
                return tuple(shapes)
    children = [name for name, _ in module.named_children()]
    return next((tuple(name for name in children if name in names) for names in _NAMINGS if names <= {*children}), ())


def _packed_of(module: nn.Module) -> tuple[str, ...]:
    """The names of a layer that gives the gates and the ups side by side, and of the down layer; or none."""
    shapes = _linears(module)
    if len(shapes) != 2:
        return ()
    pairs = tuple(shapes), tuple(shapes)[::-1]
    return next(((a, b) for a, b in pairs if shapes[a] == (2 * shapes[b][1], shapes[b][0])), ())


def _original_forward(module: Any) -> Any:
    kind = class_of(module)
    return (kind.original_class if isinstance(module, FusedMLP) else kind).forward


def _halves(packed: fx.Node) -> list[fx.Node]:
    """The two nodes that take the halves of this layer's output, if nothing else reads it."""
    chunk = next(iter(packed.users), packed)
    arguments = (*chunk.args[1:], *[chunk.kwargs[name] for name in ("chunks", "dim") if name in chunk.kwargs])
    halves = list(chunk.users) if len(packed.users) == 1 and chunk.target in ("chunk", torch.chunk) else []
    if arguments != (2, -1) or [(half.target, *half.args[1:]) for half in halves] != [(getitem, 0), (getitem, 1)]:
        raise UnsupportedError(_OTHER_PATTERN)
    return halves


def _match(graph: fx.Graph, count: int) -> tuple[tuple[Any, ...], str]:
    """The names of the `count` layers, as in `MLPPattern`, and of the activation."""
    (x, *_, output), layers = graph.nodes, [node for node in graph.nodes if node.op == "call_module"]
    if len({layer.target for layer in layers}) != count or len(layers) != count or list(x.users) != layers[:-1]:
        raise UnsupportedError(_OTHER_PATTERN)
    (one, other), down = layers[:2] if count == 3 else _halves(layers[0]), layers[-1]
    if any(len(layer.all_input_nodes) != 1 or len(layer.args) + len(layer.kwargs) != 1 for layer in layers):
        raise UnsupportedError(_OTHER_PATTERN)
    splits = [node for node in graph.nodes if node.target in ("chunk", torch.chunk, getitem)]
    if output.args != (down,) or down.next is not output or len(splits) != (3 if count == 2 else 0):
        raise UnsupportedError(_OTHER_PATTERN)
    ramp = torch.linspace(-12, 12, 193, dtype=torch.float64, device="cpu")
    probes = {one: ramp, other: ramp.roll(67)}
    interpreter = fx.Interpreter(nn.Module(), False, graph)
    unread = dict.fromkeys([x, *layers, *splits])
    interpreter.run(initial_env=unread | {layer: probe.clone() for layer, probe in probes.items()})
    hidden: Any = interpreter.env[down.all_input_nodes[0]]
    for gate, up in ((one, other), (other, one))[: count - 1]:
        for activation, function in ACTIVATIONS.items():
            # The two GELUs differ by 5e-4.
            if torch.allclose(hidden.double(), function(probes[gate]) * probes[up], rtol=1e-5, atol=2e-5):
                return tuple(node.target for node in ((gate, up, down) if count == 3 else layers)), activation
    raise UnsupportedError(f"{_OTHER_PATTERN} with SiLU or GELU")


def find_pattern(module: nn.Module, names: tuple[str, ...]) -> MLPPattern | str:
    """What the module computes, or the reason why it is not known to be a gated MLP. Changes nothing."""
    allowed = _ALLOWED if len(names) == 3 else _ALLOWED | {"chunk", "getitem"}
    forward, tracer = _original_forward(module), ForwardTracer(module, names, allowed)
    if len(inspect.signature(forward).parameters) != 2:
        return "its forward takes more than the input"
    if hasattr(module, "gated_form") and not isinstance(module, FusedMLP):
        return "it has a `gated_form` of its own"
    try:
        with disable_dispatch_modes():  # The probes need their values, even under `FakeTensorMode`.
            training, evaluating = (_match(tracer.trace(forward, 1, mode), len(names)) for mode in (True, False))
    except UnsupportedError as error:
        return str(error)
    if training != evaluating:
        return "its forward differs between training and evaluation"
    return MLPPattern(*training, forward, tracer.guards)


def _holds(pattern: MLPPattern | str, module: nn.Module) -> bool:
    if isinstance(pattern, str):
        return False
    return _original_forward(module) is pattern.forward and guards_pass(module, pattern.guards)


def _fusable_layers(module: Any) -> tuple[list[Any], str] | None:
    """As `GatedMLP.fusable_layers`, for as long as the module's pattern holds."""
    pattern = module.gated_form
    return ([module._modules[name] for name in pattern.layers], pattern.activation) if _holds(pattern, module) else None


def _fused_forward(original: Any) -> Callable[..., Any]:
    keyword = list(inspect.signature(original.forward).parameters)[1]

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x, y = args[0] if args else kwargs.get(keyword), None
        # Accelerate may keep this function after `revert`.
        plain = isinstance(self, FusedMLP) and isinstance(x, Tensor) and len(args) + len(kwargs) == 1
        if plain and (found := _fusable_layers(self)):
            try:
                y = fused_mlp(x, *found)  # type: ignore[arg-type]
            except Exception as error:
                name_layer(error, self)
                raise
        return original.forward(self, *args, **kwargs) if y is None else y

    return forward


@functools.cache
def fused_class(original: Any) -> Any:
    def restore(self: Any, state: Any) -> None:
        original.__setstate__(self, state)
        self.gated_form = find_pattern(self, projections_of(self) or _packed_of(self))

    fused = derived_class(original, FusedMLP, _fused_forward(original), fused_class)
    fused.__setstate__, fused.fusable_layers = restore, _fusable_layers
    return fused


class FusedMLP(nn.Module):
    """Marks a gated MLP whose class has been swapped for one that runs `GatedMLP`'s kernels."""

    original_class: type[nn.Module]
    gated_form: Any = "it was built from a fused MLP's class, so revert it and convert it again"


class MLPConverter(Converter):
    kind, none_found = "mlp", "no module has a gated MLP's three Linears, or two of which one gives both halves"
    markers: ClassVar = {FusedMLP: ("gated_form",)}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._patterns: list[MLPPattern] = []

    def plan(self, module: Any) -> Change | Skipped | None:
        result = self._plan(module)
        if isinstance(result, Skipped) and len(result.names) == 2:  # It is no error to ask for what is packed already.
            return Change(note=f'"mlp" not fused: {result.reason}', names=result.names, skipped=True)
        return result

    def _plan(self, module: Any) -> Change | Skipped | None:
        if peft_lora.is_lora_layer(module) or fuse_qkv.projections_of(module):
            return None
        if not (names := projections_of(module) or _packed_of(module)):
            return None
        own = isinstance(module, GatedMLP) and type(module).forward is GatedMLP.forward
        new = not own and not isinstance(module, FusedMLP)
        if new and not (self.wanted or module in self.context.in_blocks):
            return None
        layers = {name: self.context.base_layer(getattr(module, name)) for name in names}
        if reason := projections_unsupported_reason(self.context, module, layers, new):
            return Skipped(reason, names)
        first: Any = layers[names[0]]
        if len(names) == 2 and not can_pack_gates(Weight(first.weight, None, first.bias)):
            return Skipped(f"{names[0]} has a bias, or halves that are not multiples of 128 wide", names)
        adapted = any(layer is not getattr(module, name) for name, layer in layers.items())
        recipe = self.context.bound_recipe(first)
        limit = "" if recipe is None or fuses_activation(recipe) else "; this recipe keeps its activation unfused"
        if adapted:
            limit += ", wherever its adapters are fused" + (
                "" if module in self.context.in_blocks else " and have no dropout"
            )
        if own:
            return Change(note=f"fused gated MLP ({module.activation}){limit}", names=names)
        pattern = find_pattern(module, names) if new else module.gated_form
        if isinstance(pattern, str):
            return Skipped(pattern, names)
        if not _holds(pattern, module):
            return Skipped("it has changed since it was fused, so revert it and convert it again", names)
        if pattern not in self._patterns:
            self._patterns.append(pattern)
        pattern = self._patterns[self._patterns.index(pattern)]  # A compiled graph then guards it only once.
        new_class, note = fused_class(module.__class__) if new else None, f"fused gated MLP ({pattern.activation})"
        return Change(new_class, {"gated_form": pattern}, note=note + limit, names=names)
