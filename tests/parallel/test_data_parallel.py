"""DDP and FSDP2, with and without FP8 on the wire."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.modules import products
from quantlib.modules.parallel.gathered import GatheredWeight
from tests.support.data import TILES, assert_same_bytes, varied
from tests.support.parallel import assert_matches, errors, full, own_copy, refusal, traffic, train
from tests.support.ranks import World, on_ranks

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Attention(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.q_proj, self.k_proj, self.o_proj = nn.Linear(128, hidden), nn.Linear(128, hidden), nn.Linear(hidden, 128)

    def forward(self, x):
        return self.o_proj(self.q_proj(x) * self.k_proj(x).sigmoid())


class Grouped(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.up, self.down = ql.GroupedLinear(groups, 128, 72, bias=True), ql.GroupedLinear(groups, 72, 128)

    def forward(self, x):
        offsets = torch.arange(1, self.up.groups + 1, device=x.device) * len(x) // self.up.groups
        return self.down(self.up(x, offsets).relu(), offsets)


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.update = ql.TriangleMultiplicativeUpdate(128, hidden=4)

    def forward(self, x):
        return self.update(x.view(-1, 4, 4, 128)).view(x.shape)


class Zoo(nn.Module):
    """One of every layer. Some weights have whole tiles on each of `ranks`, and some do not."""

    def __init__(self, ranks, kinds=("attention", "mlp", "grouped", "pairs", "frozen")):
        super().__init__()
        makers = {
            "attention": lambda: Attention(128 * ranks),
            "mlp": lambda: ql.GatedMLP(128, 128 * ranks),
            "grouped": lambda: Grouped(ranks),
            "pairs": Pairs,
            "frozen": lambda: nn.Sequential(nn.Linear(128, 200), nn.Linear(200, 128)),
        }
        self.stem, self.blocks = nn.Linear(40, 128), nn.ModuleDict({kind: makers[kind]() for kind in kinds})
        self.head, self.replay = ql.LinearCrossEntropy(128, 257), None

    def forward(self, x, labels):
        x = self.stem(x)
        for block in self.blocks.values():
            x = x + (block(x) if self.replay is None else checkpoint(block, x, use_reentrant=self.replay))
        return self.head(x, labels)


def converted(model, fp8_all_gather=False):
    if "frozen" in model.blocks:
        ql.freeze(model.blocks["frozen"])
    ql.convert(model, fuse="qkv" if "attention" in model.blocks else (), fp8_all_gather=fp8_all_gather)
    return model


def sharded(model, mesh, **options):
    if torch.__version__ < (2, 13):  # It cannot shard integers, which frozen weights are.
        options["ignored_params"] = {p for p in model.parameters() if not p.is_floating_point()}
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(step, rank, device):
    generator = torch.Generator().manual_seed(100 * step + rank)
    x, labels = torch.randn(48, 40, generator=generator), torch.randint(257, (48,), generator=generator)
    return x.to(device), labels.to(device)


def backward_on(model, ranks, device, first=0):
    """The mean over these ranks' batches."""

    def backward(step):
        losses = []
        for rank in ranks:
            with ql.fp8_recipe():
                losses.append(model(*batch(first + step, rank, device)))
            losses[-1].backward()
        for parameter in model.parameters() if len(ranks) > 1 else ():
            if parameter.grad is not None:
                parameter.grad /= len(ranks)
        return {"losses": torch.stack(losses)}

    return backward


def train_rank(model, mesh, **options):
    record = train(model, backward_on(model, [mesh.get_rank()], mesh.device_type, options.pop("first", 0)), **options)
    return record | {"output losses": losses_of(record, mesh)}


def losses_of(record, mesh):
    own = record["output losses"].to(mesh.device_type)
    return full(DTensor.from_local(own, mesh, [Shard(0)]))


def alone(model, world):
    model = converted(copy.deepcopy(model).to(world.device))
    return train(model, backward_on(model, range(world.size), world.device))


def each_engine(mesh, model):
    replicated = converted(own_copy(model, mesh))
    records = [train_rank(sharded(converted(own_copy(model, mesh), fp8), mesh), mesh) for fp8 in (False, True)]
    return [*records, train_rank(nn.parallel.DistributedDataParallel(replicated), mesh)]


@on_ranks(2, 3, 4)
def test_ddp_and_fsdp2_train_every_layer_as_one_process_does(world):
    model = Zoo(world.size)
    expected = alone(model, world)
    for wide, fp8, replicated in world.run(each_engine, model):
        assert_matches([wide, replicated], expected, world.bound)
        assert errors(wide, expected)["gradient"][0] < 1e-6
        assert_matches([fp8], wide, 0)


def mixed_and_replayed(mesh, model):
    records = []
    for fp8, replay in ((False, None), (True, None), (True, False), (True, True)):
        own = converted(own_copy(model, mesh), fp8)
        own.replay = replay
        records.append(train_rank(sharded(own, mesh, mp_policy=BF16), mesh, steps=2))
    return records


@on_ranks(3)
def test_mixed_precision_and_both_kinds_of_checkpointing(world):
    model = Zoo(world.size)
    narrow = converted(copy.deepcopy(model).to(world.device).bfloat16())
    with ql.fp8_recipe():
        x, labels = batch(0, 0, world.device)
        expected = narrow(x.bfloat16(), labels)
    for first, *others in world.run(mixed_and_replayed, model):
        assert float(first["output losses"][0]) == pytest.approx(expected.item(), rel=2e-3)
        assert first["gradient stem.weight"].dtype == torch.float32
        assert_matches(others[:1], first, 0)
        assert_matches(others[1:], first, 0.1)  # A replay adds the residual's gradient in another order, in bfloat16.
        assert_matches(others[2:], others[1], 0.1)


def compiled(mesh, model):
    records = []
    for engine in ("eager", "fsdp", "ddp"):
        own = converted(own_copy(model, mesh), engine != "ddp")
        for block in own.blocks.values() if engine != "eager" else ():
            backend = "inductor" if mesh.device_type == "cuda" else "aot_eager"
            block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
        own = nn.parallel.DistributedDataParallel(own) if engine == "ddp" else sharded(own, mesh)
        records.append(train_rank(own, mesh, steps=2))
    return records


@on_ranks(2, threaded=False)
@pytest.mark.long
def test_compiled_blocks(world):
    for eager, *others in world.run(compiled, Zoo(world.size)):
        assert_matches(others, eager, world.bound if world.device == "cpu" else 0.1)


def resumed(mesh, model, folder, save):
    model = sharded(converted(copy.deepcopy(model).to("cpu" if save else "meta"), True), mesh)
    if not save:
        model.to_empty(device=mesh.device_type)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    if save:
        train(model, backward_on(model, [0], mesh.device_type), 1, optimizer)
    weights, moments = get_state_dict(model, optimizer)
    state = {"weights": weights, "moments": moments}
    (dcp.save if save else dcp.load)(state, checkpoint_id=folder)
    if not save:
        set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    seen = []
    model.blocks["mlp"].register_forward_pre_hook(lambda mlp, _: seen.append(type(mlp.up_proj.weight).__name__))
    return train(model, backward_on(model, [0], mesh.device_type, first=1), 1, optimizer), seen[0]


def test_a_distributed_checkpoint_resumes_on_other_numbers_of_ranks(tmp_path):
    model = Zoo(4)
    (expected, _), _ = World("gloo", 2).run(resumed, model, tmp_path, True)
    for ranks, seen in ((3, "Parameter"), (4, "GatheredWeight")):
        record, kind = World("gloo", ranks).run(resumed, model, tmp_path, False)[-1]
        assert kind == seen
        assert_matches([record], expected, 1e-4)


def gathered_operands(mesh, weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device=mesh.device_type)
    layer.weight.data.copy_(weight)
    ql.convert(layer, ql.BlockScaling(), fp8_all_gather=True)
    fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    x = torch.ones(16, weight.shape[1], device=mesh.device_type, requires_grad=True)
    seen, multiply = [], products.multiply

    def record(a, b, *rest):
        seen.append(copy.deepcopy(b))
        return multiply(a, b, *rest)

    with mock.patch.object(products, "multiply", record):
        layer(x).sum().backward()
    return seen[:2]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_gathered_operands_are_those_of_one_process_byte_for_byte(ranks):
    weight = varied(256 * ranks, 712)
    for plain, transposed in World("gloo", ranks).run(gathered_operands, weight):
        assert_same_bytes(plain, TILES.quantize(weight))
        assert_same_bytes(transposed, TILES.quantize(weight.t()))


def gathered_bytes(mesh):
    counts = []
    for fp8 in (False, True):
        model = nn.Sequential(ql.GatedMLP(256, 512), nn.Linear(256, 256, bias=False))
        ql.convert(model, ql.BlockScaling(), fp8_all_gather=fp8)
        fully_shard(model, mesh=mesh, mp_policy=BF16, reshard_after_forward=True)
        with traffic() as sent:
            model(torch.ones(16, 256, requires_grad=True)).sum().backward()
        counts.append(sent["all_gather"])
    return counts


def test_fp8_gathers_move_half_the_bytes():
    for wide, fp8 in World("gloo", 2).run(gathered_bytes):
        assert wide == 2 * (3 * 256 * 512 + 256 * 256)  # Half of each weight, in two bytes, for forward and backward.
        assert fp8 <= 0.501 * wide


def awkward(rows):
    model = nn.ModuleDict({f"rows_{count}": nn.Linear(32, count) for count in rows})
    model["embedding"], model["tied"] = nn.Embedding(768, 32), nn.Linear(32, 768)
    model["tied"].weight = model["embedding"].weight
    return model


def awkward_outputs(mesh, model, late):
    model, kinds, outputs = copy.deepcopy(model), {}, {}
    layers = {name: layer for name, layer in model.items() if name != "embedding"}
    report = None if late else ql.convert(model, ql.BlockScaling(), fp8_all_gather=True)
    root = fully_shard(nn.Sequential(model), mesh=mesh)
    report = report or ql.convert(model, ql.BlockScaling(), fp8_all_gather=True)
    root.forward = lambda x: {name: (layer(x), type(layer.weight)) for name, layer in layers.items()}
    for name, (y, kind) in root(torch.arange(64.0).view(2, 32).sin()).items():
        outputs[name], kinds[name] = y.detach(), kind is GatheredWeight
    return outputs, kinds, {layer.name: layer.note for layer in report.layers if layer.converted}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("ranks", "in_fp8"), [(2, {4096, 768}), (3, {384, 768})])
def test_a_weight_whose_tiles_would_straddle_ranks_is_gathered_wide_and_the_report_says_so(ranks, in_fp8, late):
    model = awkward([4096, 768, 384, 1])
    single = copy.deepcopy(model)
    ql.convert(single, ql.BlockScaling())
    for outputs, gathered, notes in World("gloo", ranks).run(awkward_outputs, model, late):
        assert {name for name in gathered if gathered[name]} == {f"rows_{count}" for count in in_fp8}
        for name, y in outputs.items():
            assert torch.equal(y, single[name](torch.arange(64.0).view(2, 32).sin()))
        for name, note in notes.items():
            assert note == "gathered in FP8" if gathered[name] else "16 bits" in note and "straddle" in note


def test_without_a_process_group_the_report_gives_the_rule():
    model = nn.Sequential(nn.Linear(32, 512), nn.Linear(32, 130), nn.Linear(32, 128), nn.Linear(32, 128))
    model[3].weight = model[2].weight
    notes = [layer.note for layer in ql.convert(model, fp8_all_gather=True).layers]
    assert "shards that divides 4" in notes[0]
    assert "do not divide by 128" in notes[1]
    assert all("tied" in note for note in notes[2:])
    assert "its recipe" in ql.convert(model, ql.RowScaling()).layers[0].note
    assert type(model[0].weight) is nn.Parameter
    with pytest.raises(TypeError, match="fp8_all_gather"):
        ql.convert(model, fp8_all_gather="yes")


def misuse(mesh):
    model, x = nn.Sequential(nn.Linear(32, 256)), torch.ones(2, 32)
    ql.convert(model, fp8_all_gather=True)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    with ql.fp8_recipe():
        model(x)
    calls = (
        lambda: model(x),
        lambda: ql.fp8_recipe(ql.RowScaling())(model)(x),
        lambda: ql.convert(model, ql.BlockScaling(pow2=False)),
        lambda: ql.revert(model),
    )
    return [refusal(call) for call in calls]


def test_a_weight_that_was_gathered_in_fp8_refuses_any_other_use():
    first, second = World("gloo", 2).run(misuse)
    assert first == second
    expected = "Run the model inside fp8_recipe", "wants it in row E4M3", "before the first forward", "stock layers"
    assert [text in message for text, message in zip(expected, first, strict=True)] == [True] * 4, first


def saved_bytes(mesh, model):
    model, storages = sharded(converted(own_copy(model, mesh)), mesh, reshard_after_forward=True), []

    def pack(tensor):
        storages.append(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), ql.fp8_recipe():
        model.blocks["plain"](torch.ones(1, 128, requires_grad=True))
    return max(storage.nbytes() for storage in storages)


def test_forward_keeps_no_copy_of_a_sharded_weight():
    model = Zoo(2, [])
    model.blocks["plain"] = nn.Sequential(nn.Linear(128, 1024), nn.Linear(1024, 128).requires_grad_(False))
    assert max(World("gloo", 2).run(saved_bytes, model)) < 128 * 1024


def other_layouts(mesh, model):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    hybrid = train_rank(sharded(converted(own_copy(model, mesh), True), grid), mesh, steps=1)
    by_columns = functools.partial(sharded, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (128,) else None)
    with pytest.warns(UserWarning, match="another axis"):
        return hybrid, train_rank(by_columns(converted(own_copy(model, mesh), True), mesh), mesh, steps=1)


def test_hybrid_sharding_and_sharding_by_columns():
    model, world = Zoo(4, ["mlp"]), World("gloo", 4)
    single = converted(copy.deepcopy(model))
    assert_matches(world.run(other_layouts, model)[-1], train(single, backward_on(single, range(4), "cpu"), 1), 1e-4)


def loaded(mesh, model, assign):
    own = sharded(converted(copy.deepcopy(model).to("meta"), True), mesh)
    if not assign:
        own.to_empty(device="cpu")
    state = {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in model.state_dict().items()}
    own.load_state_dict(state, assign=assign)
    assert {type(value.to_local()) for value in own.state_dict().values()} == {torch.Tensor}
    own.blocks["mlp"].register_forward_pre_hook(lambda mlp, _: kinds.append(type(mlp.up_proj.weight)))
    kinds = []
    return train_rank(own, mesh, steps=2), set(kinds)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_that_starts_on_the_meta_device_is_still_gathered_in_fp8(assign):
    model = Zoo(2, ["mlp"])
    single = converted(copy.deepcopy(model))
    record, kinds = World("gloo", 2).run(loaded, model, assign)[0]
    assert kinds == {GatheredWeight}
    assert_matches([record], train(single, backward_on(single, range(2), "cpu"), 2), 1e-3)


def offloaded(mesh, model):
    copying = functools.partial(
        torch.autograd.graph.saved_tensors_hooks, lambda t: t.to("cpu", copy=True), lambda t: t.to(mesh.device_type)
    )
    pinning = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
    records = []
    for hooks in (contextlib.nullcontext, copying, *[pinning] * (mesh.device_type == "cuda")):
        own = sharded(converted(own_copy(model, mesh), True), mesh)
        with hooks():
            records.append(train_rank(own, mesh, steps=1))
    return records


@on_ranks(2)
def test_hooks_that_offload_saved_tensors(world):
    plain, *others = world.run(offloaded, Zoo(world.size, ["attention", "mlp", "grouped"]))[0]
    assert_matches(others, plain, world.bound)


def test_revert_forgets_the_gathers():
    model = nn.Sequential(nn.Linear(32, 512))
    before = set(vars(model[0]))
    ql.convert(model, fp8_all_gather=True)
    ql.revert(model)
    assert (type(model[0]), set(vars(model[0]))) == (nn.Linear, before)
