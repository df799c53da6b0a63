"""`convert` on other libraries' triangle updates."""

import copy
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import quantlib as ql
from tests.support import folding
from tests.support.data import assert_all_equal, relative_error
from tests.support.training import expect_gemms, notes
from tests.support.triangle import LIMITS, assert_within, layer_for, randomized, step

FP8 = ql.BlockScaling(triangle=True)


def esmfold(dim, outgoing):
    module = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    return module.EsmFoldTriangleMultiplicativeUpdate(SimpleNamespace(pairwise_state_dim=dim), outgoing)


def esmfold2(dim, outgoing):
    module = pytest.importorskip("transformers.models.esmfold2.modeling_esmfold2")
    return module.EsmFold2TriangleMultiplicativeUpdate(
        SimpleNamespace(pairwise_hidden_size=dim, chunk_size=4), outgoing
    )


IN_PLACE = {
    "ESMFold": esmfold,
    "OpenFold": lambda dim, outgoing: folding.OpenFold(dim, dim // 2, outgoing),
    "fused OpenFold": lambda dim, outgoing: folding.FusedOpenFold(dim, dim // 2, outgoing),
    "Protenix": lambda dim, outgoing: folding.Protenix(dim, dim, outgoing),
}
KINDS = IN_PLACE | {
    "Boltz": lambda dim, outgoing: (folding.BoltzOutgoing if outgoing else folding.BoltzIncoming)(dim),
    "ESMFold2": esmfold2,
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def inputs(dim=16, device="cpu"):
    z, upstream = torch.randn(2, 2, 9, 9, dim, device=device)
    return z, torch.rand(2, 9, 9, device=device).lt(0.8).float(), upstream


@each_kind
@pytest.mark.parametrize("outgoing", [True, False])
def test_a_converted_layer_computes_what_it_did(plain_device, make, outgoing):
    layer, arguments = randomized(make(128, outgoing)).to(plain_device), inputs(128, plain_device)
    expected = step(copy.deepcopy(layer), *arguments)
    ql.convert(layer)
    autocast = torch.autocast(plain_device.type, torch.bfloat16)
    assert_within(step(layer, *arguments, autocast), expected, LIMITS[torch.bfloat16])
    with autocast, expect_gemms(3 if plain_device.type == "cuda" else 0):
        in_fp8 = step(layer, *arguments, ql.fp8_recipe(FP8))
    assert 0.02 < relative_error(in_fp8["x"], expected["x"]) < LIMITS["fp8"]


@each_kind
def test_only_the_arithmetic_changes(make):
    layer = randomized(make(16, False))
    model, stock, state = nn.ModuleDict({"pair": layer, "mlp": nn.Linear(16, 16)}), type(layer), layer.state_dict()
    parts, arguments, random_state = [type(part) for part in layer.children()], inputs(), torch.get_rng_state()
    expected, calls = step(copy.deepcopy(layer), *arguments), []
    layer.register_forward_hook(lambda module, *_: calls.append(module))

    report = ql.convert(model, fuse=())
    assert [(entry.name, entry.converted) for entry in report.layers] == [("pair", True), ("mlp", True)]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert isinstance(layer, stock)
    assert inspect.signature(type(layer).forward) == inspect.signature(stock.forward)
    assert [type(part) for part in layer.children()] == parts
    assert list(layer.state_dict()) == list(state)
    assert_within(step(layer, *arguments), expected, LIMITS[torch.float32])
    assert calls == [layer]

    fused = type(layer)
    ql.convert(model, FP8)
    assert type(layer) is fused
    assert relative_error(layer(*arguments[:2]), expected["y"]) > 0.005
    ql.revert(model)
    assert type(layer) is stock
    assert torch.equal(layer(*arguments[:2]), expected["y"])


@each_kind
def test_copies_and_the_compiler(make):
    layer, arguments = randomized(make(16, False)), inputs()[:2]
    ql.convert(layer, FP8)
    torch.compiler.reset()
    others = (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.compile(layer, fullgraph=True, backend="eager"),
    )
    assert_all_equal([other(*arguments) for other in others], [layer(*arguments)] * 3)


@pytest.mark.parametrize("make", IN_PLACE.values(), ids=IN_PLACE)
@pytest.mark.parametrize(("safe", "add"), [(True, True), (True, False), (False, True)])
@torch.no_grad()
def test_the_in_place_flags(make, safe, add):
    layer, (z, mask, _) = randomized(make(16, True)), inputs()
    expected = layer(spare := z.clone(), mask, safe, _add_with_inplace=add)
    ql.convert(layer)
    actual = layer(z, mask, safe, _add_with_inplace=add)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert (actual is z) == (expected is spare)
    torch.testing.assert_close(z, spare, rtol=1e-4, atol=1e-4)


def test_arguments_are_bound_as_before():
    layer, (z, mask, _) = randomized(folding.BoltzOutgoing(16)), inputs()
    ql.convert(layer, FP8)
    assert torch.equal(layer(mask=mask, x=z, use_kernels=True), layer(z, mask))
    for arguments, options in [((z,), {}), ((z, mask), {"z": z}), ((z, mask), {"x": z}), ((z, mask, 1, 2), {})]:
        with pytest.raises(TypeError, match="forward"):
            layer(*arguments, **options)


def test_boltzs_checkpoints_load_into_our_layer():
    stock, ours, arguments = (
        randomized(folding.BoltzIncoming(16)),
        ql.TriangleMultiplicativeUpdate(16, None, "incoming"),
        inputs(),
    )
    ours.load_state_dict(stock.state_dict())
    assert relative_error(ours(*arguments[:2]), stock(*arguments[:2])) < LIMITS[torch.float32]


def test_our_own_layer_takes_and_loses_a_recipe():
    layer, recipe = layer_for(16), ql.BlockScaling(triangle=False)
    summary, row = str(ql.convert(layer, recipe)).splitlines()
    assert summary == "Converted 1 of 1 layers."
    assert row.endswith("16x16  fused  fused triangle update; this recipe keeps it out of FP8")
    assert "of which 1 run in FP8." in str(ql.convert(nn.Sequential(layer, nn.Linear(4, 4)), recipe, fuse=()))
    assert (layer.recipe, type(layer.p_in)) == (recipe, nn.Linear)
    ql.revert(layer)
    assert layer.recipe is None


class DividedByLength(folding.BoltzOutgoing):
    def forward(self, x, mask):
        return super().forward(x, mask * x.shape[1] ** -0.5)


class MaskedOutput(folding.BoltzOutgoing):
    def forward(self, x, mask):
        return super().forward(x, mask) * mask[..., None]


class WithDropout(folding.BoltzOutgoing):
    def forward(self, x, mask):
        return nn.functional.dropout(super().forward(x, mask), 0.1, self.training)


class WithAnOption(folding.BoltzOutgoing):
    def forward(self, x, mask, residual=False):
        return super().forward(x, mask) + residual * x


class WithAnyArguments(folding.BoltzOutgoing):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class NeverAdds(folding.Protenix):
    def update(self, z, mask, add):
        return super().update(z, mask, False)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (DividedByLength, "computes something else"),
        (MaskedOutput, "computes something else"),
        (lambda dim: WithDropout(dim).eval(), "computes something else"),
        (WithAnOption, "takes `residual`"),
        (WithAnyArguments, "takes `args`"),
        (lambda dim: NeverAdds(dim, dim), "computes something else"),
        (lambda dim: folding.BoltzOutgoing(dim).double(), "float64"),
        (folding.BoltzOutgoing, "matched `skip`"),
    ],
)
def test_a_layer_that_differs_is_left_with_its_linears(make, reason):
    model = nn.ModuleDict({"pair": make(16), "mlp": nn.Linear(16, 16)})
    before = [type(module) for module in model.pair.modules()]
    left = notes(ql.convert(model, skip=lambda name, _: name == "pair" and "skip" in reason))
    assert reason in left.pop("pair")
    assert not left
    assert [type(module) for module in model.pair.modules()] == before


def with_peft(layer):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["linear_z"]), layer)


CHANGES = {
    "PEFT": with_peft,
    "an adapter's parameter": lambda layer: setattr(layer.linear_z, "lora_B", nn.Parameter(torch.ones(16, 2))),
    "pruning": lambda layer: prune.l1_unstructured(layer.linear_z, "weight", 0.5),
    "a hook": lambda layer: layer.linear_z.register_forward_hook(lambda module, inputs, y: 2 * y),
    "a wrapper": lambda layer: setattr(layer.linear_z, "forward", lambda x: x),
    "offloading": lambda layer: pytest.importorskip("accelerate").cpu_offload(layer.linear_z, torch.device("cpu")),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_part_that_must_be_called_is_left_or_refused(change):
    before, after = esmfold(16, True), esmfold(16, True)
    change(before)
    assert "its linear_z" in notes(ql.convert(nn.Sequential(before, nn.Linear(4, 4))))["0"]
    ql.convert(after)
    change(after)
    with pytest.raises(ql.UnsupportedError, match=r"linear_z .* does not call its parts"):
        after(*inputs()[:2])


def test_a_parametrized_part_is_followed():
    layer, arguments = esmfold(16, True), inputs()
    parametrizations.weight_norm(layer.linear_z)
    stock = copy.deepcopy(randomized(layer))
    assert not notes(ql.convert(layer))
    assert_within(step(layer, *arguments), step(stock, *arguments), LIMITS[torch.float32])


def test_a_norm_that_needs_a_gpu_is_checked_on_one():
    class GPUNorm(nn.LayerNorm):
        def forward(self, x):
            if not x.is_cuda:
                raise RuntimeError("input must be a CUDA tensor")
            return super().forward(x)

    layer = esmfold(16, True)
    layer.layer_norm_out = GPUNorm(16)
    entry = ql.convert(nn.Sequential(layer, nn.Linear(4, 4))).layers[0]
    assert entry.converted == torch.cuda.is_available()
    assert entry.converted or "must be a CUDA tensor" in entry.note


def test_a_model_on_the_meta_device_under_other_defaults():
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert not notes(ql.convert(folding.Protenix(16, 8).bfloat16()))


def test_a_whole_esmfold_block():
    module = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    sizes = {"sequence_state_dim": 32, "pairwise_state_dim": 16, "sequence_head_width": 8, "pairwise_head_width": 8}
    block = randomized(module.EsmFoldTriangularSelfAttentionBlock(SimpleNamespace(**sizes, dropout=0.0)))
    arguments = torch.randn(2, 9, 32), torch.randn(2, 9, 9, 16), torch.arange(9).lt(7).float().expand(2, 9)
    expected, report = block(*arguments), ql.convert(block)
    assert [entry.name for entry in report.layers if "fused triangle" in entry.note] == ["tri_mul_out", "tri_mul_in"]
    torch.testing.assert_close(block(*arguments), expected, rtol=1e-4, atol=1e-4)


def test_loading_a_folder_converts_no_update_that_it_leaves_unquantized(tmp_path):
    def net():
        return nn.ModuleDict({"fc": nn.Linear(128, 128), "triangle": folding.BoltzOutgoing(16)})

    ql.freeze(frozen := net(), skip="triangle")
    ql.save_fp8(frozen, tmp_path / "model")
    ql.load_fp8(loaded := net(), tmp_path / "model")
    assert type(loaded["triangle"]) is folding.BoltzOutgoing


def test_the_check_passes_on_no_warning_of_the_original_forward(recwarn):
    ql.convert(model := nn.Sequential(esmfold(16, True)))
    assert hasattr(model[0], "original_class")
    assert not recwarn.list
