"""`convert(model, fuse="lora")`."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.modules.core import plan
from tests.support.data import assert_all_equal, relative_error
from tests.support.hugging_face import build
from tests.support.training import step, stock_mlp

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")


def config(**options):
    return peft.LoraConfig(
        **{"r": 4, "lora_alpha": 24, "target_modules": ["0", "2"], "init_lora_weights": False} | options
    )


def pair(device="cpu", dtype=torch.bfloat16, **options):
    """A model with PEFT's own layers, its fused twin, and an input."""
    stock = stock_mlp().to(device, dtype)
    ql.freeze(stock)
    stock = peft.get_peft_model(stock, config(**options), autocast_adapter_dtype=False)
    fused = copy.deepcopy(stock)
    assert "fused with its adapter" in str(ql.convert(fused, fuse="lora"))
    return stock, fused, torch.randn(2, 70, 160, device=device, dtype=dtype)


@contextlib.contextmanager
def expect_fused(count):
    with mock.patch.object(plan, "low_rank", wraps=plan.low_rank) as spy:
        yield
    assert spy.call_count == count


def assert_close(actual, expected, tolerance=0.03):
    """A rounding that differs in the first layer moves some of the second one's FP8 inputs."""
    for got, want in zip(actual, expected, strict=True):
        assert (got is None) == (want is None)
        assert got is None or (got.dtype == want.dtype and relative_error(got, want) < tolerance)


@pytest.mark.parametrize("options", [{}, {"r": 80, "use_rslora": True, "bias": "all"}], ids=str)
def test_it_computes_what_peft_does(real_device, options):
    stock, fused, x = pair(real_device, **options)
    with expect_fused(4):
        actual = step(fused, x)
    assert_close(actual, step(stock, x))
    assert_close(*(step(model.base_model.model[0], x) for model in (fused, stock)), tolerance=0.006)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_adapters_under_autocast(plain_device, dtype):
    stock, fused, x = pair(plain_device, torch.float32)
    with expect_fused(4):
        actual = step(fused, x, torch.autocast(plain_device.type, dtype))
    assert_close(actual, step(stock, x, torch.autocast(plain_device.type, dtype)))


def test_dropout_reaches_only_the_adapter_and_only_in_training():
    stock, fused, x = pair(lora_dropout=0.5)
    for training, count in ((True, 2), (False, 4)):
        with expect_fused(count):
            results = [(torch.manual_seed(1), step(model.train(training), x))[1] for model in (fused, stock)]
        assert_close(*results)


def second_adapter(model):
    torch.manual_seed(1)
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])
    model.bfloat16()


def with_float32_adapters(model):
    model.half().base_model._cast_adapter_dtype("default")


def hooked(model):
    for index in (0, 2):
        model.base_model.model[index].lora_B["default"].register_forward_hook(lambda _, __, y: 2 * y)


@pytest.mark.parametrize(
    "change",
    [
        second_adapter,
        hooked,
        lambda model: model.base_model.disable_adapter_layers(),
        with_float32_adapters,
        lambda model: ql.convert(model, ql.BlockScaling(high_precision="dgrad")),
        ql.revert,
    ],
    ids=["two adapters", "a hook", "disabled", "float32", "high precision", "reverted"],
)
def test_what_it_cannot_fuse_is_left_to_peft(change):
    stock, fused, x = pair()
    change(stock), change(fused)
    x = x.half() if change is with_float32_adapters else x
    with expect_fused(0):
        assert_all_equal(step(fused, x), step(stock, x))


@pytest.mark.parametrize(
    ("change", "undo", "note"),
    [
        (second_adapter, lambda model: model.set_adapter("other"), "but not while it has 2 active adapters"),
        (with_float32_adapters, nn.Module.bfloat16, "under autocast only"),
    ],
    ids=["two adapters", "float32"],
)
def test_an_obstacle_that_passes_is_reported_and_does_not_last(change, undo, note):
    model, _, x = pair()
    change(model)
    assert note in str(ql.convert(model, fuse="lora"))
    undo(model)
    with expect_fused(2):
        model(x)


def test_mixed_batches_are_left_to_peft():
    stock, fused, x = pair()
    names = {"adapter_names": ["default", "__base__"]}
    with expect_fused(0):
        assert torch.equal(fused.eval()(x, **names), stock.eval()(x, **names))


def test_copies_stay_fused_and_revert_undoes_it():
    stock, fused, x = pair()
    assert fused.state_dict().keys() == stock.state_dict().keys()
    with expect_fused(4):
        assert torch.equal(pickle.loads(pickle.dumps(fused))(x), copy.deepcopy(fused)(x))
    ql.revert(fused)
    assert type(fused.base_model.model[0]) is type(stock.base_model.model[0])


def test_compiled(plain_device):
    _, fused, x = pair(plain_device)
    torch.compiler.reset()
    backend = "inductor" if x.is_cuda else "aot_eager"
    compiled = torch.compile(fused.base_model.model, fullgraph=True, backend=backend)
    for rows in (70, 69, 10):
        assert_close(step(fused, x[:, :rows], forward=compiled), step(fused, x[:, :rows]))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model_with_checkpointing(kind):
    model, tokens, results = build(kind).bfloat16(), torch.arange(140).view(2, 70) % 99, []
    ql.freeze(model, fuse=())
    model = peft.get_peft_model(model, config(target_modules="all-linear", lora_alpha=1))
    model.gradient_checkpointing_enable()
    for fuse in ((), "lora"):
        ql.convert(model, fuse=fuse)
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            loss = model(tokens, labels=tokens).loss
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        results.append([loss, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])])
    assert_close(*results, tolerance=0.12)
    assert not torch.equal(results[0][1], results[1][1])


@pytest.mark.parametrize(
    ("frozen", "options", "message"),
    [
        (True, None, "call get_peft_model first"),
        (False, {}, "call quantlib.freeze first"),
        (True, {"use_dora": True}, "a variant such as DoRA"),
        (True, {"lora_bias": True}, "has a bias"),
    ],
)
def test_nothing_to_fuse_is_refused(frozen, options, message):
    model = stock_mlp()
    if frozen:
        ql.freeze(model)
    if options is not None:
        model = peft.get_peft_model(model, config(**options))
    with pytest.raises(ql.UnsupportedError, match=message):
        ql.convert(model, fuse="lora")
    assert frozen or type(model.base_model.model[0].base_layer) is nn.Linear
