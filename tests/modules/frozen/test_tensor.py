"""What code that knows nothing of quantlib does with a frozen model's parameters."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import swa_utils

import quantlib as ql
from tests.support.data import assert_all_equal, varied
from tests.support.hugging_face import TOKENS, build, mixture
from tests.support.training import stock_mlp


def frozen(model):
    ql.freeze(model)
    return model


def bytes_of(model):
    return [tensor.clone().view(torch.uint8) for key, tensor in model.state_dict().items() if "weight" in key]


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_the_parameters_have_the_stock_names_shapes_and_dtypes_and_the_dequantized_values(kind):
    model = (mixture if kind == "gpt_oss" else build)(kind).bfloat16()
    stock = [(name, parameter.shape, parameter.dtype) for name, parameter in model.named_parameters()]
    ql.revert(reverted := copy.deepcopy(frozen(model)))
    assert [(name, parameter.shape, parameter.dtype) for name, parameter in model.named_parameters()] == stock
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    assert {name for name, _ in model.named_parameters()} <= model.state_dict().keys()
    assert not any(name.endswith("_scale_inv") for name, _ in model.named_buffers())
    # As a trainer sends them to an inference server.
    sent = [torch.empty(p.shape, dtype=p.dtype).copy_(p.data.cpu()) for p in model.parameters()]
    assert_all_equal(sent, [parameter.detach() for parameter in reverted.parameters()])


VIEWS = {
    "t": lambda tensor: tensor.transpose(0, -1),
    "from 1": lambda tensor: tensor[1:],
    "from 129": lambda tensor: tensor[129:],
    "last": lambda tensor: tensor[-1] if tensor.ndim > 1 and len(tensor) else tensor,
    "step": lambda tensor: tensor[..., ::3],
    "chunk": lambda tensor: tensor.chunk(3)[-1],
    "flat": lambda tensor: tensor.reshape(-1),
    "expand": lambda tensor: tensor.expand(2, *tensor.shape),
    "cpu": lambda tensor: tensor.to("cpu", copy=True),
}


@given(st.lists(st.sampled_from(list(VIEWS)), max_size=4), st.booleans(), st.booleans())
def test_any_view_reads_the_dequantized_values(names, stacked, inference):
    layer = ql.GroupedLinear(3, 130, 140) if stacked else nn.Linear(130, 260)
    layer.weight.data = varied(layer.weight.numel() // 130, 130).view(layer.weight.shape)
    view, expected = frozen(layer).weight, layer.weight.clone()
    with torch.inference_mode(inference):
        for name in names:
            view, expected = VIEWS[name](view), VIEWS[name](expected)
        assert torch.equal(view.clone(), expected)


AVERAGES = {
    "ema, foreach": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.995)},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
    "swa": {},
    "swa, foreach and buffers": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn(), "use_buffers": True},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("average", AVERAGES)
def test_an_average_keeps_the_base_and_averages_the_adapters(plain_device, average, dtype):
    model = with_lora(frozen(build("llama", plain_device, num_hidden_layers=1).to(dtype)))
    averaged = swa_utils.AveragedModel(model, **AVERAGES[average])
    ours, theirs = (each.base_model.model.model.layers[0] for each in (model, averaged.module))
    averaged.update_parameters(model)
    before = theirs.self_attn.q_proj.lora_B.default.weight.clone()
    ours.self_attn.q_proj.lora_B.default.weight.data += 1
    for _ in range(3):
        averaged.update_parameters(model)
    assert_all_equal(bytes_of(theirs.mlp), bytes_of(ours.mlp))
    moved = theirs.self_attn.q_proj.lora_B.default.weight - before
    assert 0.01 < moved.min() <= moved.max() < 0.8


WRITES = {
    "lerp_": lambda ours, other: ours.lerp_(other, 0.01),
    "foreach lerp": lambda ours, other: torch._foreach_lerp_([ours], [other], 0.01),
    "an average's values": lambda ours, other: ours.copy_(0.99 * ours + 0.01 * other),
    "scaling": lambda ours, other: ours.data.mul_(0.99),
    "nearly its values": lambda ours, other: ours.copy_(ours * 1.008),
    "its neighbours as data": lambda ours, other: setattr(ours, "data", ours.nextafter(other)),
    "the last row": lambda ours, other: ours.copy_(torch.cat([ours[:-1], other[-1:]])),
    "some rows": lambda ours, other: ours[:100].copy_(other[:100]),
    "a transpose": lambda ours, other: ours.copy_(other.t()),
    "raw values": lambda ours, other: ours.copy_(other.fp8_data.view(torch.float8_e4m3fn)),
    "as bytes": lambda ours, other: ours.view(torch.uint8).zero_(),
    "an optimizer": lambda ours, other: ours.requires_grad_(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_other_arithmetic_in_place_raises_and_changes_nothing(write, dtype, monkeypatch):
    monkeypatch.setattr("quantlib.modules.frozen.tensor._COMPARED_AT_ONCE", 5000)
    layer, other = (frozen(nn.Linear(200, 200, dtype=dtype)) for _ in range(2))
    before = bytes_of(layer)
    with pytest.raises(ql.UnsupportedError, match="frozen FP8 weight"):
        WRITES[write](layer.weight, other.weight)
    assert_all_equal(bytes_of(layer), before)


def test_merging_a_small_scaling_adapter_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    model = peft.get_peft_model(frozen(build("llama").bfloat16()), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.003 * torch.rand_like(parameter)
    with pytest.raises(ql.UnsupportedError, match="merging an adapter"):
        model.merge_and_unload()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_new_tensors_like_the_weight_are_plain(mode):
    weight = frozen(nn.Linear(8, 8)).weight
    with mode():
        made = nn.Parameter(weight.new_zeros(4, 8)), nn.Parameter(torch.empty_like(weight))
    assert [(type(parameter), parameter.requires_grad) for parameter in made] == [(nn.Parameter, True)] * 2


def through_torch_save(parameters):
    torch.save(parameters, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "copy_": lambda ours, theirs: ours.weight.data.copy_(theirs.weight.data),
    "foreach": lambda ours, theirs: torch._foreach_copy_([ours.weight], [theirs.weight]),
    "data": lambda ours, theirs: setattr(ours.weight, "data", theirs.weight.data),
    "attribute": lambda ours, theirs: setattr(ours, "weight", theirs.weight),
    "parameters": lambda ours, theirs: ours.load_state_dict(through_torch_save(dict(theirs.named_parameters()))),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_another_frozen_weight_takes_its_bytes_and_scales(how):
    ours, theirs = (frozen(nn.Linear(200, 130, bias=False)) for _ in range(2))
    COPIES[how](ours, theirs)
    x = torch.randn(3, 200)
    assert_all_equal([*bytes_of(ours), ours(x)], [*bytes_of(theirs), theirs(x)])


def test_a_cast_keeps_the_parameter_even_while_it_is_viewed_and_weakly_referenced(plain_device):
    layer = frozen(nn.Linear(200, 130))
    weight, view, reference, before = layer.weight, layer.weight.t(), weakref.ref(layer.weight), bytes_of(layer)
    layer.to(plain_device, torch.bfloat16)
    assert layer.weight is weight is reference()
    assert (weight.dtype, weight.device.type, view.dtype) == (torch.bfloat16, plain_device.type, torch.float32)
    assert_all_equal(bytes_of(layer.cpu()), before)


def test_fsdp2s_way_of_moving_a_parameter_keeps_it_frozen(plain_device):
    layer, x = frozen(nn.Linear(200, 130, bias=False)), torch.randn(3, 200, device=plain_device)
    expected = copy.deepcopy(layer).to(plain_device)(x)
    with torch.no_grad():
        torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.to(plain_device, copy=True)))
    assert torch.equal(y := layer(x), expected)
    assert not y.requires_grad
    with pytest.raises(ql.UnsupportedError, match="takes no gradient"):
        nn.Parameter(layer.weight.data)


def test_peft_casts_the_parameters_by_hand_and_the_bytes_stay():
    model = frozen(build("llama").bfloat16())
    before = bytes_of(model.model.layers[0].mlp)
    pytest.importorskip("peft").prepare_model_for_kbit_training(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert_all_equal(bytes_of(model.model.layers[0].mlp), before)


def test_accelerate_places_a_frozen_model(plain_device):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = frozen(stock_mlp()), torch.randn(3, 160)
    expected = copy.deepcopy(model).to(plain_device)
    hooks.attach_execution_device_hook(model, plain_device, tied_params_map={})
    assert torch.equal(model(x), expected(x.to(plain_device)))
    assert_all_equal(bytes_of(model), bytes_of(expected))
    assert len({parameter.data_ptr() for parameter in model.parameters()}) == 4


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU-only PyTorch cannot forbid a read")
def test_a_tensor_that_was_given_a_frozen_weight_as_its_data_cannot_be_read():
    stock = nn.Linear(8, 8)
    stock.weight.data = frozen(nn.Linear(8, 8)).weight.data
    with pytest.raises(RuntimeError, match="no high-precision memory"):
        stock.weight.sum()


def test_code_that_wants_the_memory_gets_an_error():
    layer = frozen(nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match=r"pointer|no high-precision memory"):
        safetensors.torch.save(dict(layer.named_parameters()))
    with pytest.raises((RuntimeError, BufferError)):
        torch.from_dlpack(layer.weight)
    with pytest.raises(ql.UnsupportedError, match="DistributedDataParallel"):
        layer._replicate_for_data_parallel()


def test_a_functional_call_takes_frozen_weights_alone():
    layer, other = (frozen(nn.Linear(8, 8)) for _ in range(2))
    x = torch.randn(3, 8)
    assert torch.equal(torch.func.functional_call(layer, dict(other.named_parameters()), x), other(x))
    for weight in (other.weight.t(), torch.ones(8, 8)):
        with pytest.raises(ql.UnsupportedError, match="cannot be changed"):
            torch.func.functional_call(layer, {"weight": weight}, x)


def test_compiled_code_reads_the_weight():
    torch.compiler.reset()
    layer, x = frozen(nn.Linear(130, 140)), torch.randn(3, 130, requires_grad=True)

    def read(x):
        return F.linear(x, layer.weight) + (x @ layer.weight[5:9].t()).sum() + layer(x)

    results = [
        (y := run(x), *torch.autograd.grad(y.sum(), x))
        for run in (torch.compile(read, backend="aot_eager", fullgraph=True), read)
    ]
    torch.testing.assert_close(*results)


def test_an_exported_program_computes_the_same():
    model, x = frozen(stock_mlp()), torch.randn(3, 160)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def assert_all_train(model, optimizer):
    before = copy.deepcopy(model)
    model(tokens := TOKENS.to(model.device), labels=tokens).loss.backward()
    optimizer.step()
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("recipe", [None, ql.BlockScaling()], ids=["fp32 scales", "pow2"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_an_optimizer_from_before_freezing_gets_its_weights_back_and_trains_them(plain_device, kind, recipe):
    model = (mixture if kind == "mixtral" else build)(kind, plain_device)
    optimizer, masters = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    ql.freeze(model, recipe)
    with pytest.warns(UserWarning, match="as they were before freeze"):
        ql.revert(model.double().float())
    torch.testing.assert_close(model.state_dict(), masters, rtol=0, atol=0)
    assert_all_train(model, optimizer)


CHANGES = {
    "nothing": (True, lambda teacher, student: None),
    "its own state": (True, lambda teacher, student: teacher.load_state_dict(teacher.state_dict())),
    "another's state": (False, lambda teacher, _: teacher.load_state_dict(frozen(nn.Linear(8, 8)).state_dict())),
    "another's weight": (False, lambda teacher, _: teacher.weight.copy_(frozen(nn.Linear(8, 8)).weight)),
    "a cast": (False, lambda teacher, _: teacher.bfloat16()),
    "training": (False, lambda _, student: student.weight.data.add_(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_reverting_changes_no_weight_that_another_model_shares_and_says_what_came_back(change):
    student, teacher, (fits, apply) = nn.Linear(8, 8), nn.Linear(8, 8), CHANGES[change]
    teacher.weight = student.weight
    apply(frozen(teacher), student)
    master, rounded = student.weight.clone(), teacher.weight.clone()
    with pytest.warns(UserWarning, match="as they were before freeze" if fits else "does not train them"):
        ql.revert(teacher)
    torch.testing.assert_close([student.weight, teacher.weight], [master, master if fits else rounded], rtol=0, atol=0)


def test_freezing_frees_the_weight():
    layer = nn.Linear(8, 8)
    original = weakref.ref(layer.weight)
    ql.freeze(layer)
    assert original() is None


def test_a_reverted_head_is_tied_again():
    model = build("llama", tie_word_embeddings=True)
    table = model.model.embed_tokens.weight.clone()
    ql.freeze(model.lm_head)
    with pytest.warns(UserWarning, match="as they were before freeze"):
        ql.revert(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, table)


def test_scales_alone_load_only_if_they_are_the_weights_own():
    layer, other = (frozen(nn.Linear(8, 8)) for _ in range(2))
    before = bytes_of(layer)
    assert layer.load_state_dict({"weight_scale_inv": layer.weight_scale_inv.clone()}, strict=False).missing_keys == [
        "weight",
        "bias",
    ]
    with pytest.raises(RuntimeError, match="scales of another weight"):
        layer.load_state_dict({"weight_scale_inv": other.weight_scale_inv}, strict=False)
    assert_all_equal(bytes_of(layer), before)


def test_weights_that_zero_3_has_partitioned_are_refused(tmp_path):
    model = stock_mlp()
    for parameter in model.parameters():  # As deepspeed.zero.Init leaves them.
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    with pytest.raises(ql.UnsupportedError, match=r"ZeRO-3.*fully_shard"):
        ql.freeze(model)
    with pytest.raises(ql.UnsupportedError, match=r"ZeRO-3.*GatheredParameters"):
        ql.save_fp8(model, tmp_path / "out")
    assert (type(model[0]), list(tmp_path.iterdir())) == (nn.Linear, [])
