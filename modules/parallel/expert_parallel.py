"""`ExpertParallel`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from quantlib._compat.peft import GROUPED_FIX, SHARDED_EXPERTS_FIX, refuse_adapters
from quantlib.errors import UnsupportedError, check_switch
from quantlib.formats import check_high_precision
from quantlib.matmul.grouped.high_precision import checked_ends
from quantlib.modules.core.collectives import Collectives
from quantlib.modules.core.dtensor import shard_ranges
from quantlib.modules.core.grouped import GemmRecipe, grouped_recipe
from quantlib.modules.core.operands import operand_specs
from quantlib.modules.core.weights import Weight
from quantlib.modules.frozen.base import FrozenWeights
from quantlib.modules.frozen.sharded import distribute_experts
from quantlib.modules.frozen.tensor import FrozenTensor
from quantlib.modules.grouped_linear import GroupedLinear, grouped_linear
from quantlib.modules.integrations.huggingface import llama4
from quantlib.modules.integrations.huggingface.classes import ConvertedExperts
from quantlib.modules.integrations.registry import experts_integration, is_experts
from quantlib.modules.linear import has_fp8
from quantlib.modules.moe import CombineFn, check_experts_call, fuses, run_experts
from quantlib.modules.parallel.all_to_all import AllToAllCombine, AllToAllDispatch, plan_all_to_all, transfer_quantizer
from quantlib.modules.parallel.common import check_styleable, distribute
from quantlib.modules.patching.hooks import ParallelForward, has_hooks
from quantlib.modules.patching.tracing import ForwardTracer, Guards, guards_pass
from quantlib.quantize.grouped.metadata import check_offsets
from quantlib.quantize.grouped.routing import Routing, sort_topk_ids
from quantlib.quantize.quantizer import Quantizer
from quantlib.recipes.context import active_recipe
from quantlib.recipes.recipe import Recipe


class BoundaryLayers(NamedTuple):
    """The children that alone read the input, and the one whose output is the result. Either may be unknown.

    Rows may travel as FP8 only if nothing but FP8 GEMMs reads them. A residual or a norm would see their rounding.
    """

    first: tuple[str, ...]
    last: tuple[str, ...]
    forward: Any
    guards: Guards

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle no trace: the code may differ where it is loaded, so the module is traced again there."""
        return tuple, ()

    def holds(self, module: nn.Module) -> bool:
        return type(module).forward is self.forward and guards_pass(module, self.guards)

    def layers(self, module: nn.Module) -> list[list[Any]]:
        if isinstance(module, GroupedLinear):
            return [[module], [module]]
        ends = [[getattr(module, name) for name in names] for names in (self.first, self.last)]
        return [end if all(isinstance(m, GroupedLinear) and not has_hooks(m) for m in end) else [] for end in ends]


def _boundary(graph: fx.Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    (x, *_, output), first = graph.nodes, ()
    if all(user.op == "call_module" and user.args[:1] == (x,) and x not in user.args[1:] for user in x.users):
        first = tuple(user.target for user in x.users)
    result = output.args[0]
    is_layers = isinstance(result, fx.Node) and result.op == "call_module" and len(result.users) == 1
    return first, (result.target,) if is_layers else ()


def find_boundary_layers(module: nn.Module) -> BoundaryLayers:
    forward = type(module).forward
    if isinstance(module, GroupedLinear):
        return BoundaryLayers((), (), forward, Guards())
    tracer = ForwardTracer(module, [name for name, m in module.named_children() if isinstance(m, GroupedLinear)])
    try:
        evaluating, training = (_boundary(tracer.trace(forward, 2, mode)) for mode in (False, True))
        if training != evaluating:
            raise UnsupportedError("its forward differs between training and evaluation")
    except UnsupportedError as error:
        warnings.warn(
            f"ExpertParallel: the rows of this {type(module).__name__} are sent in high precision, since {error}.",
            stacklevel=2,
        )
        training = (), ()
    return BoundaryLayers(*training, forward, tracer.guards)


_CALLER = "ExpertParallel"


class _AverageGradFn(torch.autograd.Function):
    """Divides a gradient by the ranks. It comes straight from a GEMM of ours, so it may be overwritten."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.div_(ctx.ranks), None


def _refuse_dtensors(*arguments: object) -> None:
    if any(isinstance(argument, DTensor) for argument in arguments):
        raise TypeError(f"{_CALLER}: an argument is a DTensor. Each rank passes its own tokens, so use .to_local().")


def _rows_quantizer(recipe: GemmRecipe, weight: Weight) -> Quantizer | None:
    x_t = operand_specs(recipe.wgrad, torch.float32, torch.is_grad_enabled() and weight.values.requires_grad)[1]
    return transfer_quantizer(recipe.forward, x_t)


def _gradient_quantizer(recipe: GemmRecipe, weight: Weight) -> Quantizer | None:
    """The gradient's quantizer for the transfer. None if a bias sums it, or a weight's row scales multiply it."""
    if weight.has_row_scales or (weight.bias is not None and weight.bias.requires_grad):
        return None
    return transfer_quantizer(recipe.dgrad, operand_specs(recipe.wgrad, torch.float32, weight.values.requires_grad)[0])


class _ExpertShardForward(ParallelForward):
    def __init__(self, module: nn.Module, group: str, divisor: int) -> None:
        super().__init__(module)
        self.group, self.divisor = group, divisor

    def own(self, weight: Weight) -> Weight:
        def part(tensor: Any) -> Any:
            values = None if tensor is None else tensor.to_local()
            averaged = values is not None and values.requires_grad and self.divisor > 1
            return _AverageGradFn.apply(values, self.divisor) if averaged else values

        return Weight(*map(part, weight))


class _StackedExperts(_ExpertShardForward):
    @torch.compiler.disable
    def __call__(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Any = None
    ) -> Tensor:
        _refuse_dtensors(hidden_states, top_k_index, top_k_weights)
        if adapters:
            raise UnsupportedError(f"{_CALLER}: experts that it shards take no adapters. {SHARDED_EXPERTS_FIX}")
        module, integration = self.module, experts_integration()
        refuse_adapters(module, SHARDED_EXPERTS_FIX)
        recipe = grouped_recipe(module.current_recipe() if isinstance(module, ConvertedExperts) else None)
        experts = integration.experts_of(module)
        dtype = check_experts_call(hidden_states, top_k_index, top_k_weights, experts.up.values)
        fwd_quantizer, bwd_quantizer = _rows_quantizer(recipe, experts.up), _gradient_quantizer(recipe, experts.down)
        _, permutation, offsets = sort_topk_ids(top_k_index, len(experts.up.values))
        routing = Routing.of(permutation, top_k_index.shape)
        plan = plan_all_to_all(offsets, Collectives(self.group), fwd_quantizer, bwd_quantizer, fuses(experts, recipe))
        rows = AllToAllDispatch.apply(hidden_states, routing, plan, dtype)
        experts = experts._replace(up=self.own(experts.up), down=self.own(experts.down))
        weights = rows.new_ones(len(rows), 1)
        if plan.sends_weights:  # Fused experts weight their own rows, so that no rank saves a result.
            pairs, exact = Routing(permutation, routing.inverse.view(-1, 1)), plan._replace(fwd_quantizer=None)
            weights = AllToAllDispatch.apply(top_k_weights.reshape(-1, 1), pairs, exact, top_k_weights.dtype)
            top_k_weights = torch.ones_like(top_k_weights)
        results = run_experts(experts, rows, plan.experts[:, None], weights, recipe, shape_recurs=False)
        results = AllToAllCombine.apply(results, plan, len(permutation))
        return CombineFn.apply(results, top_k_weights, routing.inverse, hidden_states.dtype)


def _weight(layer: Any) -> Weight:
    values, scale = layer.fp8_buffers("weight") if isinstance(layer, FrozenWeights) else (layer.weight, None)
    return Weight(values, scale, layer.bias)


def _recipe(layer: Any) -> Recipe | None:
    return layer.current_recipe() if isinstance(layer, FrozenWeights) else active_recipe(layer.recipe, layer)


class _OwnGroups(_ExpertShardForward):
    """A `GroupedLinear` of this rank's groups alone."""

    def __call__(self, input: Tensor, offsets: Tensor) -> Tensor:
        if has_fp8(recipe := _recipe(self.module)):
            refuse_adapters(self.module, GROUPED_FIX)
        return grouped_linear(recipe, input, self.own(_weight(self.module)), offsets)


def _common_quantizer(
    choose: Callable[[GemmRecipe, Weight], Quantizer | None], layers: Sequence[Any]
) -> Quantizer | None:
    chosen = {choose(grouped_recipe(_recipe(layer)), _weight(layer)) for layer in layers}
    return chosen.pop() if len(chosen) == 1 else None


class _GroupedExperts(_ExpertShardForward):
    boundary: BoundaryLayers | None = None

    @torch.compiler.disable
    def __call__(self, input: Tensor, offsets: Tensor) -> Tensor:
        _refuse_dtensors(input, offsets)
        module, groups = self.module, _grouped_layers(self.module)[0].groups
        check_high_precision(_CALLER, "the input", input)
        check_offsets(_CALLER, offsets, input.device, groups)
        if input.ndim != 2:
            raise ValueError(f"{_CALLER}: the input must be (rows, in), sorted by group, not {tuple(input.shape)}.")
        if not (self.boundary and self.boundary.holds(module)):
            self.boundary = find_boundary_layers(module)
        ends, (first, last) = checked_ends(offsets, len(input)), self.boundary.layers(module)
        fwd_quantizer = _common_quantizer(_rows_quantizer, first)
        bwd_quantizer = _common_quantizer(_gradient_quantizer, last)
        plan = plan_all_to_all(ends, Collectives(self.group), fwd_quantizer, bwd_quantizer)
        expert_ids, permutation = plan.experts.sort(stable=True)
        own = torch.arange(len(shard_ranges(groups, plan.collectives.size)[plan.collectives.rank]), device=input.device)
        rows = AllToAllDispatch.apply(input, None, plan, input.dtype).index_select(0, permutation)
        arguments = rows, torch.searchsorted(expert_ids, own, right=True)
        if isinstance(module, GroupedLinear):
            results = _OwnGroups(module, self.group, self.divisor)(*arguments)
        else:
            results = type(module).forward(module, *arguments)
        return AllToAllCombine.apply(results.index_select(0, permutation.argsort()), plan, len(input))


def _grouped_layers(module: nn.Module) -> list[GroupedLinear]:
    return [layer for layer in module.modules() if isinstance(layer, GroupedLinear)]


def _check_parameters(module: nn.Module, owners: Sequence[nn.Module], mesh: DeviceMesh) -> None:
    """Check that each parameter has a first axis of experts, or its gradient would lack other ranks' tokens."""
    sharded = [parameter for owner in owners for parameter in owner.parameters(recurse=False)]
    count, known = len(sharded[0]), {id(parameter) for parameter in sharded}
    for name, parameter in module.named_parameters():
        if id(parameter) not in known or parameter.ndim < 2 or len(parameter) != count:
            raise UnsupportedError(
                f"{_CALLER}: {name} is not a weight or bias of the {count} experts. Give the style to a module that "
                "holds the experts alone, without their router or a shared expert."
            )
    if not shard_ranges(count, mesh.size())[-1]:
        raise ValueError(f"{_CALLER}: {count} experts leave some of {mesh.size()} ranks without any. Use fewer ranks.")


class ExpertParallel(ParallelStyle):
    """A style for `parallelize_module` that shards experts over the ranks, and sends tokens to them in FP8.

    Give it to a layer of transformers' experts, to a `GroupedLinear`, or to a module of those that is called as
    `(x, offsets)`. Each rank passes its own tokens as plain tensors. Tokens and the results' gradients travel by
    all-to-all as FP8, and results and the tokens' gradients come back in high precision. Each call waits for the host
    once, and is a graph break under `torch.compile`.

    Tokens and gradients are sent in high precision where FP8 would change the results: with `pow2=False` or MXFP8, with
    a GEMM that reads them in high precision, or if a module of your own reads them outside its `GroupedLinear` layers.
    Gradients also are if the last layer has a trainable bias.

    Shard the rest of the model with FSDP2, and pass the experts' parameters as its `ignored_params`. DDP does not take
    them.

    Args:
        average_gradients: Whether to divide the experts' gradients by the number of ranks, as FSDP2 does with the
            others. Pass False if the ranks' losses are parts of one sum, as with sequence parallelism.

    Raises:
        TypeError: If `average_gradients` is not a bool, the module is of another kind, or a call passes a DTensor.
        ValueError: If the mesh has several axes, or a rank would have no expert.
        UnsupportedError: If the experts are Llama 4's, have adapters, or are already sharded or patched; or if the
            module holds other parameters, such as a router's.
    """

    def __init__(self, *, average_gradients: bool = True) -> None:
        check_switch(_CALLER, "average_gradients", average_gradients)
        self.average_gradients = average_gradients

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if llama4.is_experts(module):
            raise UnsupportedError(
                f"{_CALLER}: Llama 4's experts are not supported. Shard its layers with fully_shard."
            )
        stacked = is_experts(module)
        owners: Sequence[nn.Module] = [module] if stacked else _grouped_layers(module)
        if not owners:
            raise TypeError(
                f"{_CALLER}: the module is a {type(module).__name__}. Give it to transformers' experts, as in "
                '"layers.*.mlp.experts", or to a module of quantlib.GroupedLinear layers.'
            )
        for owner in (module, *owners):
            check_styleable(_CALLER, owner, device_mesh)
        for owner in () if stacked else owners:
            if type(owner).forward is not GroupedLinear.forward and not isinstance(owner, FrozenWeights):
                raise UnsupportedError(
                    f"{_CALLER}: {type(owner).__name__} overrides GroupedLinear's forward, which would not run. Move "
                    "that code to a module that holds a plain GroupedLinear."
                )
        if stacked and not isinstance(module, FrozenWeights):
            normed = getattr(module, "has_post_expert_norm", False) and "it normalizes each expert's result"
            if reason := experts_integration().unsupported_reason(module) or normed:
                raise UnsupportedError(f"{_CALLER}: cannot shard this {type(module).__name__}: {reason}.")
        _check_parameters(module, owners, device_mesh)
        settings = device_mesh.get_group().group_name, device_mesh.size() if self.average_gradients else 1
        forward = (_StackedExperts if stacked else _GroupedExperts)(module, *settings)
        for owner in owners:
            for name in list(owner._parameters):
                if isinstance(weight := owner._parameters[name], FrozenTensor):
                    owner.register_parameter(name, distribute_experts(weight, device_mesh, self.src_data_rank))
                else:
                    distribute(owner, name, device_mesh, Shard(0), self.src_data_rank)
            owner.forward = _OwnGroups(owner, *settings)
        module.forward = forward
        return module
