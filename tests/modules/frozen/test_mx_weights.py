"""Layers that are frozen in MXFP8."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import quantlib as ql
from quantlib.formats import MX
from tests.modules.core.test_mxfp8 import assert_as_the_reference, grouped_step, scales_of_gemms
from tests.modules.test_block import Both
from tests.support import experts
from tests.support.data import MXFP8, assert_all_equal, assert_within, exact_product, relative_error, varied
from tests.support.fusion import Ops
from tests.support.groups import offsets_of
from tests.support.hugging_face import TOKENS, build, train_once, transformers
from tests.support.ranks import on_ranks
from tests.support.targets import CPU, pretend
from tests.support.training import step, stock_mlp

RECIPE = ql.MXScaling()


def frozen(model, recipe=RECIPE, **options):
    ql.freeze(model, recipe, **options)
    return model


def conv1d(inputs, outputs):
    return transformers.pytorch_utils.Conv1D(outputs, inputs)


def dequantized_twin(model):
    """It trains in MXFP8 from the frozen values, so its GEMMs have the same operands."""
    ql.revert(twin := copy.deepcopy(model))
    ql.convert(twin, RECIPE)
    return twin


@pytest.mark.ragged
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 128), (32, 136), (70, 9)])
def test_forward_reads_the_bytes_and_dgrad_quantizes_their_transpose(loss_device, inputs, outputs):
    layer, weight = nn.Linear(inputs, outputs, False, loss_device), varied(outputs, inputs, device=loss_device)
    layer.weight.data, stored = weight, MXFP8.quantize(weight)
    frozen(layer)
    for _ in range(2):  # The second replays.
        x, grad = varied(7, inputs, device=loss_device).requires_grad_(), varied(7, outputs, device=loss_device)
        (y := layer(x)).backward(grad)
        assert_within(y, *exact_product(MXFP8.quantize(x), stored))
        assert_within(x.grad, *exact_product(MXFP8.quantize(grad), MXFP8.quantize(stored.dequantize().T)))


def frozen_on_cpu(model):
    with pretend(CPU):
        return frozen(model)


@pytest.mark.ragged
def test_on_blackwell_an_mlp_takes_only_mxfp8(blackwell_device):
    assert_as_the_reference(step, frozen_on_cpu(ql.GatedMLP(72, 128)), blackwell_device, varied(9, 72, spread=1))


@pytest.mark.ragged
def test_so_does_a_grouped_linear(blackwell_device):
    layer, inputs = frozen_on_cpu(ql.GroupedLinear(2, 40, 72)), (varied(9, 40), offsets_of((2, 7), "cpu"))
    assert_as_the_reference(grouped_step, layer, blackwell_device, *inputs, tolerance=1e-5)


def test_the_halves_stay_fused_and_decode(plain_device):
    model, x = frozen(Both(device=plain_device)), varied(9, 144, device=plain_device, spread=1)
    twin = dequantized_twin(model)
    with Ops() as ops:
        results = step(model, x)
    assert [ops.counts[name] for name in ("rms_norm_operand", "gated_backward")] == [2, 1]
    assert max(map(relative_error, results[:2], step(twin, x))) < 0.02
    with torch.no_grad():
        assert relative_error(model(x[:2, None]), twin(x[:2, None])) < 0.02


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_experts_compute_what_their_dequantized_twins_do(kind, plain_device):
    layer = frozen(experts.layer_of(kind, plain_device))
    inputs = experts.routed(layer, 20)
    ours, theirs = (experts.step(model, *inputs) for model in (layer, dequantized_twin(layer)))
    assert max(relative_error(ours[index], theirs[index]) for index in (0, 1, -1)) < 1e-5


def test_lora_runs_inside_the_fused_blocks(plain_device):
    peft, model = pytest.importorskip("peft"), frozen(build("llama", plain_device, num_hidden_layers=1).bfloat16())
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    with Ops() as ops:
        ours = train_once(model, ql.fp8_recipe())
    assert ops.counts["rms_norm_operand"] == 2
    assert max(map(relative_error, ours, train_once(model, ql.fp8_recipe(enabled=False)))) < 0.3
    assert model.generate(TOKENS.to(plain_device), max_new_tokens=2).shape == (2, 15)


def test_compiled_equals_eager(plain_device):
    torch.compiler.reset()
    model = frozen(nn.Sequential(nn.Linear(72, 144, False), ql.GatedMLP(144, 128)).to(plain_device))
    x = varied(40, 72, device=plain_device, spread=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_all_equal(step(model, x, forward=compiled)[:2], step(model, x)[:2])


def test_it_follows_mxscaling_and_refuses_other_recipes():
    model, tiled, x = frozen(stock_mlp()), frozen(stock_mlp(), None), torch.randn(3, 160)
    with scales_of_gemms() as found:
        for block in ql.fp8_recipe(), ql.fp8_recipe(RECIPE):
            assert_all_equal(step(model, x, block)[:2], step(model, x)[:2])
    assert found == {(MX, MX)}
    for own, recipe, fix in (model, ql.BlockScaling(), "MXScaling"), (tiled, RECIPE, "BlockScaling"):
        with pytest.raises(ql.UnsupportedError, match=f"MXFP8.*Use {fix}"), ql.fp8_recipe(recipe):
            own(x)
        for bind in ql.convert, ql.freeze:
            with pytest.raises(ql.UnsupportedError, match=f"0: .*MXFP8.*Use {fix}"):
                bind(own, recipe)


@pytest.mark.parametrize("make", [nn.Linear, conv1d])
def test_copies_casts_state_dicts_and_revert_keep_the_values(make):
    layer, x = make(70, 40), torch.randn(3, 70)
    original, to_inputs = layer.weight, torch.t if make is conv1d else torch.clone
    values, y = MXFP8.quantize(to_inputs(original)).dequantize(), frozen(layer)(x)
    (loaded := frozen(make(70, 40))).load_state_dict(layer.state_dict())
    for twin in loaded, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).half().type(torch.float32):
        assert_all_equal(
            [to_inputs(twin.weight.clone()), twin.weight[33:].clone()], [values, layer.weight.clone()[33:]]
        )
        twin.bias = layer.bias
        assert torch.equal(twin(x), y)
    with pytest.warns(UserWarning, match="as they were before freeze"):
        ql.revert(layer)
    assert layer.weight is original


def test_scales_of_the_same_shape_are_not_taken_for_row_scales():
    mx, by_row = frozen(nn.Linear(32, 40)), frozen(nn.Linear(32, 40), None)
    by_row.load_state_dict(mx.state_dict() | {"weight_scale_inv": torch.ones(40, 1)})
    for own, other in (mx, by_row), (by_row, mx):
        for state in other.state_dict(), dict(other.named_parameters()):
            with pytest.raises(RuntimeError, match="MXFP8, whose scales are uint8"):
                own.load_state_dict(state)
        with pytest.raises(ql.UnsupportedError, match="cannot be changed"):
            own.weight.copy_(other.weight)


def test_a_weight_serves_only_one_orientation():
    model = nn.Sequential(nn.Linear(64, 64), conv1d(64, 64))
    model[1].weight = model[0].weight
    with pytest.raises(ql.UnsupportedError, match=r"MXFP8 blocks .* run along its outputs"):
        frozen(model)(torch.ones(1, 64))


def test_the_report_says_why_mxfp8_is_not_gathered_in_fp8():
    report = ql.convert(stock_mlp(), RECIPE, fp8_all_gather=True)
    assert "16 bits or more: MXFP8" in report.layers[0].note


def run_sharded(mesh):
    def network(seed):
        torch.manual_seed(seed)
        return frozen(nn.Sequential(nn.Linear(70, 101), conv1d(101, 9))).to(mesh.device_type)

    whole, x = network(0), torch.ones(3, 70, device=mesh.device_type)
    source, model = (fully_shard(each, mesh=mesh) for each in (copy.deepcopy(whole), copy.deepcopy(whole)))
    for layer in model:
        layer.weight_scale_inv.zero_()
    set_model_state_dict(model, get_model_state_dict(source))
    assert_all_equal([p.full_tensor().clone() for p in model.parameters()], [p.clone() for p in whole.parameters()])
    assert_all_equal(step(model, x)[:2], step(whole, x)[:2])


@on_ranks(2, threaded=False)
def test_fsdp2_shards_the_bytes(world):
    world.run(run_sharded)
