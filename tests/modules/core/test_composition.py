"""Every weight source goes with dense and grouped GEMMs, with every recipe, and with the fused MLP."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantlib as ql
from tests.support.blocks import Attention, FeedForward, counts
from tests.support.data import assert_all_equal, varied
from tests.support.fusion import assert_all_close, saved_tensors
from tests.support.training import step

DEFAULT = ql.BlockScaling()
RECIPES = {"default": DEFAULT, "fp32 scales": ql.BlockScaling(pow2=False, tile_wgrad=True)}
RECIPES |= {gemm: ql.BlockScaling(high_precision=gemm) for gemm in ("forward", "dgrad", "wgrad")}


def by_definition(pair, a, b):
    left, right = (
        (a.double(), b.double())
        if pair is None
        else (q.quantize(t).dequantize(torch.float64) for q, t in zip(pair, (a, b), strict=True))
    )
    return (left @ right.t()).float()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tokens", [9, 150])
@pytest.mark.parametrize("gemms", ["dense", "grouped"])
@pytest.mark.parametrize("source", ["trainable", "cached", "frozen"])
def test_each_gemm_is_its_definition(source, gemms, tokens, recipe):
    recipe, lengths = RECIPES[recipe], [tokens] if gemms == "dense" else [4, tokens - 4]
    layer = (
        ql.Linear(144, 200, False, recipe=recipe) if gemms == "dense" else ql.GroupedLinear(2, 144, 200, recipe=recipe)
    )
    if source == "frozen":
        ql.freeze(layer)
    x, grad, weights = (
        varied(tokens, 144, spread=1).requires_grad_(),
        varied(tokens, 200, spread=1),
        layer.weight.clone().detach(),
    )
    with ql.quantize_once(layer) if source == "cached" else contextlib.nullcontext():
        y = layer(x) if gemms == "dense" else layer(x, torch.tensor(lengths).cumsum(0))
        y.backward(grad)
    groups = list(zip(x.detach().split(lengths), grad.split(lengths), weights.view(-1, 200, 144), strict=True))
    expected = [
        torch.cat([by_definition(recipe.forward, rows, weight) for rows, _, weight in groups]),
        torch.cat([by_definition(recipe.dgrad, g, weight.t()) for _, g, weight in groups]),
        torch.stack([by_definition(recipe.wgrad, g.t(), rows.t()) for rows, g, _ in groups]).view(weights.shape),
    ]
    assert_all_close([y, x.grad, layer.weight.grad], [*expected[:2], None if source == "frozen" else expected[2]], 1e-6)


def with_adapters(model, targets, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def frozen_pair(device, targets, **options):
    """A frozen MLP that is fused, the same layer by layer, and an input."""
    unfused = nn.Sequential(FeedForward()).to(device, torch.bfloat16)
    ql.freeze(unfused)
    unfused = with_adapters(unfused, targets, **options) if targets else unfused
    fused = copy.deepcopy(unfused)
    report = ql.convert(fused, fuse=("mlp", "lora") if targets else "mlp")
    assert all("fused gated MLP (silu)" in layer.note for layer in report.layers if layer.converted)
    return fused, unfused, torch.randn(2, 70, 144, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("targets", [[], ["w1"], ["w2"], ["w1", "w2", "w3"]], ids=str)
def test_a_frozen_mlp_fuses_with_any_of_its_adapters(real_device, targets):
    fused, unfused, x = frozen_pair(real_device, targets)
    assert type(fused(x.requires_grad_()).grad_fn).__name__ == "EagerFnBackward"
    # The activation is rounded once and not twice, which moves some of the last layer's FP8 inputs.
    assert_all_close(step(fused, x), step(unfused, x), 0.03)
    assert_all_close(*([model(x[:, :3])] for model in (fused, unfused)), 0.03)


def test_adapters_with_dropout_are_called_as_they_are():
    fused, _, x = frozen_pair("cpu", ["w2"], lora_dropout=0.5)
    assert not counts(fused, x).keys() & {"gated", "gated_high_precision"}
    assert counts(fused.eval(), x)["gated_high_precision"] == 2


@pytest.mark.parametrize("targets", [[], ["w1", "w2", "w3"]], ids=str)
def test_compiled_it_gives_the_same(plain_device, targets):
    torch.compiler.reset()
    fused, _, x = frozen_pair(plain_device, targets)
    compiled = torch.compile(lambda x: fused(x), fullgraph=True, backend="aot_eager")
    assert_all_equal(step(fused, x, forward=compiled), step(fused, x))


def saved_bytes(layer, *inputs):
    """Beyond the parameters."""
    with saved_tensors() as saved:
        layer(*inputs)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved.values()}
    return sum(storages.values()) - sum(storages.get(p.data_ptr(), 0) for p in layer.parameters())


class Projections(Attention):
    def forward(self, x):
        return self.wq(x) + self.wk(x) + self.wv(x)


@pytest.mark.parametrize("tokens", [1, 16, 66, 67, 128, 129, 133, 300])
@pytest.mark.parametrize("kind", ["linear", "qkv", "mlp", "grouped"])
def test_no_layer_saves_more_than_in_bf16(kind, tokens):
    layer = {"linear": lambda: nn.Linear(144, 512), "qkv": Projections, "mlp": FeedForward}.get(
        kind, lambda: ql.GroupedLinear(3, 144, 512)
    )().bfloat16()
    inputs = [torch.randn(tokens, 144, dtype=torch.bfloat16, requires_grad=True)]
    inputs += [torch.tensor([0, tokens // 2, tokens])] * (kind == "grouped")
    in_bf16 = saved_bytes(layer, *inputs)
    ql.convert(layer, DEFAULT, fuse=kind if kind in ("qkv", "mlp") else ())
    assert 0 < saved_bytes(layer, *inputs) <= in_bf16


def test_a_compiled_layer_saves_no_copy_of_its_weight():
    torch.compiler.reset()
    layer, x = ql.Linear(256, 512, dtype=torch.bfloat16, recipe=DEFAULT), torch.ones(128, 256, dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert saved_bytes(compiled, x.requires_grad_()) == saved_bytes(layer, x) < x.nbytes


def test_a_few_tokens_may_be_changed_after_the_call():
    layer, x = ql.Linear(144, 144, recipe=DEFAULT), varied(5, 144)
    in_place = step(layer, x, forward=lambda x: (copy := x.clone()).add_(layer(copy)))
    assert_all_equal(in_place, step(layer, x, forward=lambda x: x + layer(x)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.called(F.linear(x.to(self.called.weight.dtype), self.read.weight))


def test_the_report_says_where_a_parent_only_reads_a_weight():
    notes = [layer.note for layer in ql.convert(Reader()).layers]
    assert notes == ["not in FP8 where Reader reads its weight without calling it", ""]
