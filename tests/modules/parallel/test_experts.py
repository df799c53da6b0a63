"""Expert parallelism, and Hugging Face models under FSDP2."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

import quantlib as ql
from tests.support.hugging_face import TOKENS, build, mixture
from tests.support.parallel import assert_matches, error_of, own_copy, traffic, train, upstream
from tests.support.ranks import World, on_ranks

RANKS_TOKENS = 70, 0, 129, 33


def experts_of(kind, **options):
    return mixture(kind, **options).model.layers[0].mlp.experts


def routed(layer, rank, step, device):
    """The first expert gets no token, one rank has none, and some choices are past the last expert."""
    generator, tokens = torch.Generator().manual_seed(10 * step + rank), RANKS_TOKENS[rank]
    choices = 1 + torch.rand(tokens, layer.num_experts, generator=generator).argsort()[:, :2]
    choices = choices if hasattr(layer, "recipe") else choices % layer.num_experts
    x, weights = torch.randn(tokens, 144, generator=generator), torch.rand(tokens, 2, generator=generator)
    return x.to(device).requires_grad_(), choices.to(device), weights.to(device).requires_grad_()


def train_experts(mesh, layer, size, device, steps=3, **options):
    """With no mesh, every rank's tokens at once. The record has rank 0's outputs."""
    layer, ranks = copy.deepcopy(layer).to(device), range(size) if mesh is None else [mesh.get_rank()]
    if mesh is not None:
        parallelize_module(layer, mesh, ql.ExpertParallel(average_gradients=False))

    def backward(step):
        inputs = [routed(layer, rank, step, device) for rank in ranks]
        y = layer(*map(torch.cat, zip(*inputs, strict=True)))
        y.backward(torch.cat([upstream(x) for x, _, _ in inputs]))
        return {"y": y[: len(inputs[0][0])], "x": inputs[0][0].grad, "weights": inputs[0][2].grad}

    if not any(parameter.requires_grad for parameter in layer.parameters()):
        return {f"output {name}": value.detach().cpu() for name, value in backward(0).items()}
    return train(layer, backward, steps)


def check(world, layer, bound=None, steps=3):
    expected = train_experts(None, layer, world.size, world.device, steps)
    assert_matches(world.run(train_experts, layer, world.size, world.device, steps)[:1], expected, bound or world.bound)


@on_ranks(2, 3, 4)
def test_experts_train_as_on_one_process(world):
    layer = experts_of("deepseek_v3")
    ql.convert(layer, ql.BlockScaling())
    check(world, layer)


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("gpt_oss", ql.BlockScaling(tile_wgrad=True)),
        ("qwen3_moe", ql.TensorScaling()),
        ("qwen3_moe", ql.BlockScaling(pow2=False)),
        ("qwen3_moe", ql.MXScaling()),
        ("mixtral", None),
        ("mixtral", "frozen"),
    ],
)
def test_other_experts_and_recipes(world, kind, recipe):
    layer = experts_of(kind)
    if recipe == "frozen":
        ql.freeze(layer, ql.BlockScaling())
    elif recipe is not None:
        ql.convert(layer, recipe)
    check(world, layer, steps=1)


def train_with_a_hook_on_one_rank(mesh, layer, size, device):
    if mesh.get_rank() == size - 1:
        (layer := copy.deepcopy(layer)).act_fn.register_forward_hook(lambda *_: None)
    return train_experts(mesh, layer, size, device, 1)


@on_ranks(2)
def test_the_only_rank_whose_experts_do_not_fuse_takes_part_in_the_same_transfers(world):
    layer = experts_of("mixtral")
    ql.convert(layer, ql.BlockScaling())
    (hooked := copy.deepcopy(layer)).act_fn.register_forward_hook(lambda *_: None)
    expected = train_experts(None, hooked, world.size, world.device, 1)
    actual = world.run(train_with_a_hook_on_one_rank, layer, world.size, world.device)[0]
    assert_matches([actual], expected, world.bound)


class Grouped(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.up, self.down = ql.GroupedLinear(groups, 136, 72, bias=True), ql.GroupedLinear(groups, 72, 136)

    def forward(self, x, offsets):
        return self.down(self.up(x, offsets).tanh(), offsets)


def train_grouped(mesh, layer, size, device):
    """Each rank's loss counts for its share, as under DDP."""
    layer, ranks = copy.deepcopy(layer).to(device), range(size) if mesh is None else [mesh.get_rank()]
    if mesh is not None:
        parallelize_module(layer, mesh, ql.ExpertParallel())

    def backward(step):
        outputs = []
        for rank in ranks:
            x = torch.randn(140, 136, generator=torch.Generator().manual_seed(rank)).to(device).requires_grad_()
            with ql.fp8_recipe():
                y = layer(x, torch.tensor([0, 1, 130, 130, 132 + rank], device=device))
            y.backward(upstream(y))
            outputs.append({"y": y, "x": x.grad})
        for parameter in layer.parameters() if mesh is None else ():
            parameter.grad /= size
        return outputs[0]

    return train(layer, backward)


@on_ranks(3)
@pytest.mark.parametrize("whole", [True, False], ids=["a module of them", "one layer"])
def test_grouped_linears(world, whole):
    layer = Grouped(5) if whole else Grouped(5).up
    expected = train_grouped(None, layer, world.size, world.device)
    assert_matches(world.run(train_grouped, layer, world.size, world.device)[:1], expected, world.bound)


def sent_bytes(mesh):
    counts = []
    for fp8 in (False, True):
        layer = parallelize_module(ql.GroupedLinear(2, 256, 256, dtype=torch.bfloat16), mesh, ql.ExpertParallel())
        x = torch.ones(64, 256, dtype=torch.bfloat16, requires_grad=True)
        with traffic() as sent, ql.fp8_recipe(enabled=fp8):
            layer(x, torch.tensor([32, 64])).sum().backward()
        counts.append(sent["all_to_all"])
    return counts


def test_tokens_and_their_results_gradients_travel_as_fp8():
    wide, fp8 = World("gloo", 2).run(sent_bytes)[0]
    assert wide == 4 * 64 * 256 * 2
    assert fp8 - wide / 2 <= 0.52 * wide / 2  # Results and the tokens' gradients come back wide.


def train_model(mesh, model, size, device, layout="sharded"):
    model, ranks = copy.deepcopy(model).to(device), range(size) if mesh is None else [mesh.get_rank()]
    if mesh is not None:
        ignored = set()
        for layer in model.model.layers if layout == "one copy of each expert" else ():
            ignored |= set(parallelize_module(layer.mlp.experts, mesh, ql.ExpertParallel()).parameters())
        if layout == "copies of the experts":
            grid = init_device_mesh(device, (max(size // 2, 1), min(size, 2)), mesh_dim_names=("replicas", "experts"))
            for layer in model.model.layers:
                parallelize_module(layer.mlp.experts, grid["experts"], ql.ExpertParallel())
                fully_shard(layer.mlp.experts, mesh=grid["replicas"])
        for layer in model.model.layers if layout == "compiled" else ():
            layer.mlp.compile(fullgraph=True, backend="aot_eager")
        for module in (*model.base_model.get_submodule("h" if hasattr(model, "transformer") else "layers"), model):
            fully_shard(module, mesh=mesh, ignored_params=ignored)

    def backward(step):
        for rank in ranks:
            tokens = (TOKENS.to(device) + rank + step) % 99
            model(tokens, labels=tokens).loss.backward()
        for parameter in model.parameters() if mesh is None else ():
            parameter.grad /= size
        return {}

    return train(model, backward, 1)


@on_ranks(4)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gpt2", "sharded"),
        ("gpt_oss", "sharded"),
        ("mixtral", "sharded"),
        pytest.param("mixtral", "compiled", marks=pytest.mark.long),
        ("mixtral", "one copy of each expert"),
        ("mixtral", "copies of the experts"),
    ],
)
def test_hugging_face_models_with_weights_gathered_in_fp8(world, kind, layout):
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_inner": 512}
    model = build(kind, **dropouts) if kind == "gpt2" else mixture(kind)
    report = ql.convert(model, ql.BlockScaling(), fuse="head", fp8_all_gather=True)
    assert "gathered in FP8 under FSDP2 with a number of shards that divides 4" in str(report)
    records = world.run(train_model, model, world.size, world.device, layout)
    assert_matches(records[:1], train_model(None, model, world.size, world.device), world.bound)


def revert_sharded_mixture(mesh, stock):
    """The logits of a model that is reverted once its mixture is an FSDP2 unit."""
    model = own_copy(stock, mesh)
    ql.convert(model, ql.BlockScaling())
    for module in (model.model.layers[0].mlp, model):
        fully_shard(module, mesh=mesh)
    ql.revert(model)
    return model(TOKENS).logits.detach()


def test_a_mixture_that_is_an_fsdp2_unit_reverts():
    stock = mixture("mixtral", num_hidden_layers=1)
    (logits,) = World("gloo", 1).run(revert_sharded_mixture, stock)
    torch.testing.assert_close(logits, stock(TOKENS).logits)


class Rectified(ql.GroupedLinear):
    def forward(self, x, offsets):
        return super().forward(x, offsets).relu()


def misuse(mesh, block):
    block = own_copy(block, mesh)

    def styled(module):
        return parallelize_module(module, mesh, ql.ExpertParallel())

    layer, x = styled(Grouped(5)), torch.ones(4, 136)
    routed_too = Grouped(5)
    routed_too.router = nn.Linear(136, 5)
    experts = styled(copy.deepcopy(experts_of("deepseek_v3")))
    calls = {
        "without any": lambda: styled(block.experts),
        "is a MixtralSparseMoeBlock": lambda: styled(block),
        "router.weight is not": lambda: styled(routed_too),
        "Rectified overrides": lambda: styled(nn.Sequential(Rectified(3, 8, 8))),
        "has been replaced": lambda: styled(layer),
        r"must be \(5,\)": lambda: layer(x, torch.tensor([1, 4])),
        "must not be negative": lambda: layer(x, torch.tensor([1, 2, 3, 4, 5])),
        "is a DTensor": lambda: layer(DTensor.from_local(x, mesh, [Shard(0)]), torch.arange(5)),
        "take no adapters": lambda: experts(x, x, x, adapters={"down_proj": []}),
        "Llama 4's experts": lambda: styled(
            build("llama4_text", pad_token_id=None, intermediate_size_mlp=8).model.layers[0].feed_forward.experts
        ),
        r"must be \(tokens, 144\)": lambda: experts(x, torch.zeros(4, 1).long(), torch.ones(4, 1)),
    }
    return {text: error_of(call) for text, call in calls.items()}


def test_what_cannot_work_is_refused_alike_on_every_rank_before_any_collective():
    first, *others = World("gloo", 3).run(misuse, mixture("mixtral").model.layers[0].mlp)
    assert others == [first, first]
    assert {text: message for text, message in first.items() if not re.search(text, message)} == {}
