"""`AllGatherGemm` and `GemmReduceScatter`."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from quantlib._compat.autograd import apply_function
from quantlib._compat.dynamo_tracing import allow_side_effects, traced_version_of
from quantlib.errors import UnsupportedError, check_switch
from quantlib.formats import ceil_div
from quantlib.matmul.problem import RANGE_ROWS
from quantlib.modules.core.collectives import Collectives
from quantlib.modules.core.dtensor import from_local, shard_ranges, to_local, to_local_partial_grad
from quantlib.modules.core.outputs import reshape_output
from quantlib.modules.core.shared_input import WriteWatch
from quantlib.modules.linear import Linear
from quantlib.modules.parallel.common import check_styleable, distribute
from quantlib.modules.parallel.overlap.concat_weights import concat_rows, pad_axis, split_outputs
from quantlib.modules.parallel.overlap.functions import OverlapFn, OverlapPlan, plan_shards
from quantlib.modules.parallel.unstyled import SummingForward, call_with_summed_gradients
from quantlib.modules.patching.hooks import ParallelForward, has_hooks
from quantlib.recipes.context import active_recipe
from quantlib.target import target_of
from quantlib.tensor import matrix_shape
from quantlib.tuning.user_table import MOST_CHUNKS, chunk_counts


class _StyleSettings(NamedTuple):
    caller: str
    mesh: DeviceMesh
    group: str
    ranks: int
    rank: int
    sequence_dim: int
    chunks: tuple[int, int]  # for the gather and for the scatter
    least_rows: int  # of a rank's own, in each chunk
    use_local_output: bool

    def axis(self, x: Tensor) -> int:
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.caller}: the input must be a torch.Tensor, not {type(x).__name__}.")
        if isinstance(x, DTensor) and x.device_mesh != self.mesh:
            raise ValueError(
                f"{self.caller}: the input is on {x.device_mesh} and the layer on {self.mesh}. Use one mesh."
            )
        if not -x.ndim <= self.sequence_dim < x.ndim - 1 or self.sequence_dim == -1:
            raise ValueError(
                f"{self.caller}: sequence_dim is {self.sequence_dim}, but the input is {tuple(x.shape)}. Name the axis "
                "of its tokens, which comes before the last."
            )
        return self.sequence_dim % x.ndim

    def plan(
        self,
        gathers_first: bool,
        layers: Sequence[Any],
        x: Tensor,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        own_rows: int,
    ) -> OverlapPlan:
        recipes = [active_recipe(layer.recipe, layer) if isinstance(layer, Linear) else None for layer in layers]
        if any(recipe is not recipes[0] and recipe != recipes[0] for recipe in recipes):
            raise UnsupportedError(
                f"{self.caller}: the layers that share a gather run different recipes, or only some are converted. "
                "Give them one recipe, or each a style of its own."
            )
        gathers, scatters = (max(min(count, own_rows // self.least_rows), 1) for count in self.chunks)
        linear = plan_shards(self.caller, recipes[0], x, weights, bias)
        outer = math.prod(x.shape[: self.axis(x)])
        return OverlapPlan(gathers_first, linear, outer, gathers, scatters, self.ranks, self.group)


def _all_gather_gemms(settings: _StyleSettings, layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    axis = settings.axis(x)
    tokens = x.shape[axis] * (1 if isinstance(x, DTensor) else settings.ranks)
    # Ranks with fewer tokens send zeros, so that every transfer has one size.
    x = pad_axis(to_local(x, [Shard(axis)]) if isinstance(x, DTensor) else x, axis, ceil_div(tokens, settings.ranks))
    rows, weights = x.reshape(matrix_shape(x.shape)), [layer.weight.to_local() for layer in layers]
    bias = None
    if any(layer.bias is not None for layer in layers):
        pairs = zip(layers, weights, strict=True)
        bias = concat_rows([rows.new_zeros(w.shape[0]) if m.bias is None else m.bias.to_local() for m, w in pairs])
    plan = settings.plan(True, layers, x, weights, bias, rows.shape[0])
    before, after, outputs = x.shape[:axis], x.shape[axis + 1 : -1], []
    parts = split_outputs(
        apply_function(OverlapFn, plan, rows, bias, *weights), [weight.shape[0] for weight in weights]
    )
    for layer, part in zip(layers, parts, strict=True):
        y = part.view(*before, settings.ranks * x.shape[axis], *after, part.shape[1])
        y = y if y.shape[axis] == tokens else y.narrow(axis, 0, tokens).contiguous()
        shape = *y.shape[:-1], layer.weight.shape[0]
        local, placements = settings.use_local_output, [Shard(y.ndim - 1)]
        outputs.append(reshape_output(y, y.shape) if local else from_local(y, settings.mesh, placements, shape))
    return outputs


class _SharedGather:
    """Within one forward of their parent, the first of the layers to be called computes every one's output."""

    def __init__(self, settings: _StyleSettings, layers: Sequence[nn.Module]) -> None:
        self._settings, self.layers = settings, layers
        self.watch = None if torch.compiler.is_compiling() else WriteWatch()
        self._x: Tensor | None = None
        self._state: Any = None
        self._outputs: list[Tensor | None] = []

    def output(self, index: int, x: Tensor) -> Tensor:
        watch = None if torch.compiler.is_compiling() else self.watch
        unchanged = watch is None or watch.stop(x)
        layer: Any = self.layers[index]
        if watch is not None and not watch.can_share():
            return _all_gather_gemms(self._settings, [layer], x)[0]
        recipe = active_recipe(layer.recipe, layer) if isinstance(layer, Linear) else None
        state = traced_version_of(x), torch.is_grad_enabled(), recipe
        if self._x is not None and (x is not self._x or state[0] != self._state[0]):
            raise UnsupportedError(
                "AllGatherGemm: the layers that it names were called on different tensors, so they cannot share a "
                "gather. Name only those that read one input, and give each of the others a style of its own."
            )
        if state != self._state or not unchanged or self._outputs[index] is None:
            self._x, self._state, self._outputs = x, state, list(_all_gather_gemms(self._settings, self.layers, x))
        y, self._outputs[index] = self._outputs[index], None  # Its caller may change it in place.
        if watch is not None and any(output is not None for output in self._outputs):
            watch.start(x)
        return y  # type: ignore[return-value]


class _GatherScope(threading.local):
    def __init__(self) -> None:
        self.shared: _SharedGather | None = None


_thread = _GatherScope()


def _share(shared: _SharedGather | None) -> None:
    _thread.shared = shared


class _AllGatherForward(ParallelForward):
    def __init__(self, module: nn.Module, settings: _StyleSettings) -> None:
        super().__init__(module)
        self.settings = settings

    def __call__(self, input: Tensor) -> Tensor:
        shared = _thread.shared
        for index, layer in enumerate(() if shared is None else shared.layers):
            if shared is not None and layer is self.module:
                return shared.output(index, input)
        return _all_gather_gemms(self.settings, [self.module], input)[0]


class _SharedGatherForward(_AllGatherForward, SummingForward):
    def __init__(self, module: nn.Module, settings: _StyleSettings, names: tuple[str, ...]) -> None:
        super().__init__(module, settings)
        self.names = names

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        layers = [getattr(self.module, name) for name in self.names]
        for name, layer in zip(self.names, layers, strict=True):
            if not isinstance(layer, nn.Linear) or has_hooks(layer):
                raise UnsupportedError(
                    f"AllGatherGemm: {name} has been wrapped or given hooks, which a shared gather would pass over. "
                    "Hook or shard its parent instead, or give it a style of its own. Adapters and numerics_report "
                    "need a model without this style."
                )

        def forward() -> Any:
            outer, shared = _thread.shared, _SharedGather(self.settings, layers)
            allow_side_effects(_share, shared)  # Dynamo refuses any write inside a checkpoint.
            try:
                return type(self.module).forward(self.module, *args, **kwargs)
            finally:
                allow_side_effects(_share, outer)
                if shared.watch is not None:
                    shared.watch.stop()

        if self.settings.ranks == 1:
            return forward()
        return call_with_summed_gradients(self.module, self.settings.mesh, self.settings.group, forward)


class _ReduceScatterForward(_AllGatherForward):
    def __call__(self, input: Tensor) -> Tensor:
        settings, layer, axis = self.settings, self.module, self.settings.axis(input)
        tokens, step = input.shape[axis], ceil_div(input.shape[axis], settings.ranks)
        if tokens % settings.ranks and settings.use_local_output:
            raise ValueError(
                f"GemmReduceScatter: {tokens} tokens do not divide among {settings.ranks} ranks, and a local output "
                "would not tell the next layer so. Pass use_local_output=False, or pad the sequence."
            )
        if isinstance(input, DTensor) and input.shape[-1] != layer.weight.shape[1]:
            raise ValueError(
                f"GemmReduceScatter: the input is {tuple(input.shape)}, but needs a width of {layer.weight.shape[1]}."
            )
        x = to_local(input, [Shard(input.ndim - 1)]) if isinstance(input, DTensor) else input
        x, weight = pad_axis(x, axis, settings.ranks * step), layer.weight.to_local()
        rows = x.reshape(matrix_shape(x.shape))
        plan = settings.plan(False, [layer], x, [weight], None, rows.shape[0] // settings.ranks)
        y = apply_function(OverlapFn, plan, rows, None, weight)
        y = reshape_output(y, (*x.shape[:axis], step, *x.shape[axis + 1 : -1], y.shape[1]))
        if tokens % settings.ranks:
            y = y.narrow(axis, 0, len(shard_ranges(tokens, settings.ranks)[settings.rank]))
        if layer.bias is not None:
            y = y + to_local_partial_grad(layer.bias, [Partial()]).to(y.dtype)
        shape = *input.shape[:-1], y.shape[-1]
        return y if settings.use_local_output else from_local(y, settings.mesh, [Shard(axis)], shape)


class _OverlapStyle(ParallelStyle):
    def __init__(self, *, sequence_dim: int = -2, chunks: int | None = None, use_local_output: bool = True) -> None:
        caller = type(self).__name__
        if type(sequence_dim) is not int:
            raise TypeError(f"{caller}: sequence_dim is {sequence_dim!r}. Pass the number of the tokens' axis.")
        if chunks is not None and (type(chunks) is not int or not 1 <= chunks <= MOST_CHUNKS):
            raise ValueError(f"{caller}: chunks is {chunks!r}. Pass an int from 1 to {MOST_CHUNKS}, or None.")
        check_switch(caller, "use_local_output", use_local_output)
        self.sequence_dim, self.chunks, self.use_local_output = sequence_dim, chunks, use_local_output

    def _check(self, layer: object, name: str, mesh: DeviceMesh) -> None:
        caller = type(self).__name__
        if not isinstance(layer, nn.Linear) or type(layer) not in (nn.Linear, Linear):
            raise TypeError(
                f"{caller}: {name} is a {type(layer).__name__}, but must be a plain nn.Linear or quantlib.Linear, "
                "which is not frozen, wrapped or sharded."
            )
        check_styleable(caller, layer, mesh)

    def _settings(self, mesh: DeviceMesh) -> _StyleSettings:
        group = mesh.get_group().group_name
        if self.chunks is None:  # The ranks' tables may differ, and their transfers must not.
            device = torch.device(mesh.device_type)
            own = torch.tensor(chunk_counts(target_of(device), mesh.size()), device=device)
            gathers, scatters = Collectives(group).all_gather(own)[0].tolist()
        else:
            gathers = scatters = self.chunks
        where = mesh, group, mesh.size(), mesh.get_local_rank(), self.sequence_dim
        least = RANGE_ROWS if self.chunks is None else 1
        return _StyleSettings(type(self).__name__, *where, (gathers, scatters), least, self.use_local_output)


class AllGatherGemm(_OverlapStyle):
    """A style for `parallelize_module` that replaces `ColwiseParallel` in a sequence-parallel plan, and gathers in FP8.

    It shards a Linear's weight by rows. The input is this rank's tokens, as a DTensor or as a plain tensor of the same
    shape on every rank; transformers' attention needs a DTensor. The output has all tokens and this rank's columns. The
    all-gather and the GEMM are cut into chunks that overlap. Backward reduces the input's gradient in its own dtype.

    The input is gathered in high precision under MXFP8, row or tensor scales. So it is if the weight trains, and the
    recipe has `pow2=False` or wgrad in high precision.

    Args:
        *names: With no names, the style goes on a Linear. With names, it goes on a module whose Linears of those names
            read one input, as in `AllGatherGemm("q_proj", "k_proj", "v_proj")`. They then share one gather, one GEMM
            and one reduction. The module's parameters that have no style, such as the weight of a norm over each head,
            stay plain tensors, and their gradients are summed over the ranks.
        sequence_dim: The axis of the tokens, along which the input is sharded. It may not be the last.
        chunks: The number of chunks, from 1 to 64. None takes the count that `tune chunks` saved, or else 4, and fewer
            if a rank would have under 256 tokens in each.
        use_local_output: If False, the output is a DTensor that is sharded along its last axis.

    Raises:
        TypeError: If an argument has the wrong type, a name is repeated, or a layer is not a plain `nn.Linear` or
            `Linear`, as when it is frozen or wrapped.
        ValueError: If `chunks` is invalid, the mesh has several axes, or an input has no such `sequence_dim`.
        UnsupportedError: If a layer is already sharded or patched; if the named layers have hooks, or differ in input
            or recipe; or if the gradient of a parameter with no style cannot be summed safely, in which case the
            message names it. Also in a backward with `create_graph=True`.
    """

    def __init__(
        self, *names: str, sequence_dim: int = -2, chunks: int | None = None, use_local_output: bool = True
    ) -> None:
        super().__init__(sequence_dim=sequence_dim, chunks=chunks, use_local_output=use_local_output)
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise TypeError(f'AllGatherGemm: the names are {names}. Give each once, as in AllGatherGemm("w1", "w3").')
        self.names = names

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if missing := [name for name in self.names if not hasattr(module, name)]:
            children = ", ".join(name for name, _ in module.named_children())
            raise TypeError(f"AllGatherGemm: {type(module).__name__} has no {missing[0]!r}. Name any of {children}.")
        layers: Any = {name: getattr(module, name) for name in self.names} or {"the module": module}
        for name, layer in layers.items():
            self._check(layer, name, device_mesh)
        if self.names:
            check_styleable("AllGatherGemm", module, device_mesh)
            if len({layer.in_features for layer in layers.values()}) > 1:
                raise UnsupportedError(
                    f"AllGatherGemm: the layers of this {type(module).__name__} cannot share a gather: their widths "
                    "differ. Give each of them AllGatherGemm() instead."
                )
        settings = self._settings(device_mesh)
        for layer in layers.values():
            for name in ("weight", "bias"):
                distribute(layer, name, device_mesh, Shard(0), self.src_data_rank)
            layer.forward = _AllGatherForward(layer, settings)
        if self.names:
            module.forward = _SharedGatherForward(module, settings, self.names)
        return module


class GemmReduceScatter(_OverlapStyle):
    """A style for `parallelize_module` that replaces `RowwiseParallel` in a sequence-parallel plan.

    It shards a Linear's weight by columns. The input has all tokens and this rank's columns, and the output has this
    rank's tokens. The GEMM and the reduce-scatter, which is in the output's dtype, are cut into chunks that overlap.
    Backward gathers the output's gradient in FP8, under the same conditions as `AllGatherGemm`.

    Args:
        sequence_dim: The axis of the tokens, along which the output is sharded. It may not be the last.
        chunks: As for `AllGatherGemm`.
        use_local_output: If False, the output is a DTensor, and the number of ranks need not divide the tokens.

    Raises:
        TypeError: If an argument has the wrong type, or the layer is not a plain `nn.Linear` or `Linear`.
        ValueError: If `chunks` is invalid, the mesh has several axes, an input has no such `sequence_dim`, or the
            output is local and the number of ranks does not divide the tokens.
        UnsupportedError: If the layer is already sharded or patched, and in a backward with `create_graph=True`.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, "the module", device_mesh)
        settings = self._settings(device_mesh)
        distribute(module, "weight", device_mesh, Shard(1), self.src_data_rank)
        distribute(module, "bias", device_mesh, Replicate(), self.src_data_rank)
        module.forward = _ReduceScatterForward(module, settings)
        return module
