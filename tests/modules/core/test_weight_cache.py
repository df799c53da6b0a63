import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.sgd import sgd
from torch.utils.checkpoint import checkpoint

import quantlib as ql
from quantlib.quantize import weight_cache
from tests.support import hugging_face
from tests.support.data import TILES, assert_all_equal
from tests.support.training import mlp, step


def accumulate(model, batches, forward=None):
    model.zero_grad()
    for x in batches:
        (model if forward is None else forward)(x).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def kept_buffers():
    return [
        buffer for cache in weight_cache.scopes.caches for entry in cache.entries.values() for buffer in entry.buffers
    ]


@pytest.mark.parametrize("recipe", [ql.BlockScaling(), ql.BlockScaling(pow2=False, high_precision="forward")])
def test_gradients_accumulate_as_without_it(device, recipe):
    model, batches = mlp(device, recipe), torch.randn(3, 20, 160, device=device)
    expected = accumulate(model, batches)
    with ql.quantize_once(model):
        assert_all_equal(accumulate(model, batches), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.ragged
def test_only_the_tiles_that_have_changed_are_quantized_again(kernel_device, dtype):
    layer = ql.Linear(200, 140, device=kernel_device, dtype=dtype)
    weight, scheme = layer.weight.detach(), TILES._scheme
    changes = {
        (0, 0): lambda tile: tile.view(torch.int16)[5, 7:8].bitwise_xor_(1),
        (0, 1): lambda tile: tile[:2, :2].neg_(),
        (1, 0): lambda tile: tile.copy_(tile.flip(0)),
        (1, 1): lambda tile: tile.copy_(tile.roll(1, 1)),
    }
    with ql.quantize_once(layer):
        weight_cache.weight_buffers(weight, scheme)
        data_t = weight_cache.weight_buffers(weight.t(), scheme)[0].view(torch.uint8)
        for (row, column), change in changes.items():
            data = weight_cache.weight_buffers(weight, scheme)[0].view(torch.uint8)
            data.zero_(), data_t.zero_()
            tile = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
            change(weight[tile])
            weight_cache.weight_buffers(weight, scheme)
            expected = torch.zeros_like(data)
            expected[tile] = TILES.quantize(weight)._data.view(torch.uint8)[tile]
            assert torch.equal(data, expected)
            assert torch.equal(data_t[:200, :140], expected[:140, :200].t())


@pytest.mark.parametrize(("kind", "fuse"), [("llama", ("mlp", "qkv")), ("gpt2", ())])
def test_generation_on_a_thread_and_then_training(plain_device, kind, fuse):
    model, tokens = hugging_face.build(kind, plain_device).eval(), hugging_face.TOKENS.to(plain_device)
    ql.convert(model, ql.BlockScaling(), fuse=fuse)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generate = torch.inference_mode()(lambda: model.generate(tokens, **options).logits)
    expected = generate(), hugging_face.train_once(model, ql.fp8_recipe())
    with ql.quantize_once(model), ThreadPoolExecutor() as pool:
        assert_all_equal(pool.submit(generate).result(), expected[0])
        assert_all_equal(hugging_face.train_once(model, ql.fp8_recipe()), expected[1])


def by_hand(model, scope):
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def unversioned(weight):
    """Another tensor in the same memory."""
    return weight.detach().data


def by_a_functional_optimizer(model, scope):
    weight = unversioned(model[0].weight)
    sgd(
        [weight],
        [weight.sin()],
        [None],
        weight_decay=0,
        momentum=0,
        lr=0.3,
        dampening=0,
        nesterov=False,
        maximize=False,
    )


def through_the_storage(model, scope):
    """As a flat buffer's owner or a collective writes."""
    weight = model[0].weight
    weight.new_empty(0).set_(weight.untyped_storage()).mul_(1.3)


def new_data(model, scope):
    for _ in range(2):  # The second may get the first one's memory.
        model[0].weight.data = model[0].weight.data * 1.3


CHANGES = {
    "fused AdamW": lambda model, _: torch.optim.AdamW(model.parameters(), 0.1, fused=True).step(),
    "SGD": lambda model, _: torch.optim.SGD(model.parameters(), 0.1).step(),
    "a step by hand": by_hand,
    "a write to .data": lambda model, _: model[2].weight.data.mul_(1.3),
    "a functional optimizer": by_a_functional_optimizer,
    "its storage": through_the_storage,
    "load_state_dict": lambda model, _: model.load_state_dict(mlp().state_dict()),
    "new data": new_data,
    "a cast": lambda model, _: model.half().float(),
    "refresh": lambda model, scope: (unversioned(model[2].weight).mul_(1.3), scope.refresh()),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("change", "compiled"), [*((change, False) for change in CHANGES), ("its storage", True)])
def test_no_weight_goes_stale(untuned_device, change, compiled):
    model, x = mlp(untuned_device, ql.BlockScaling()), torch.randn(9, 160, device=untuned_device)
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with ql.quantize_once(model) as scope:
        before = step(model, x, forward=forward)[0]
        assert len(kept_buffers()) == 2 * 4
        CHANGES[change](model, scope)
        after = step(model, x, forward=forward)
    assert_all_equal(after, step(model, x))
    assert not torch.equal(after[0], before)


def test_layers_may_take_turns_in_one_buffer(untuned_device):
    """As when blocks are swapped in and out of a device."""
    layer, x = (
        ql.Linear(160, 160, device=untuned_device, recipe=ql.BlockScaling()),
        torch.randn(9, 160, device=untuned_device),
    )
    first = layer.weight.detach().clone()

    def forward(x):
        y = layer(x)
        unversioned(layer.weight).normal_()
        layer(x)
        unversioned(layer.weight).copy_(first)
        return y

    with ql.quantize_once(layer):
        actual = [step(layer, x, forward=forward) for _ in range(2)][1]
    assert_all_equal(actual, step(layer, x))


def test_merging_an_adapter_inside_the_block_takes_effect():
    peft, model = pytest.importorskip("peft"), mlp(recipe=ql.BlockScaling())
    model, x = (
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)),
        torch.ones(2, 160),
    )
    with ql.quantize_once(model):
        model(x)
        model.merge_adapter()
        merged = model(x)
    assert torch.equal(merged, model(x))


def test_a_compiled_model_keeps_its_weights_too(plain_device):
    torch.compiler.reset()
    model = ql.GatedMLP(256, 256, device=plain_device, recipe=ql.BlockScaling())
    compiled, batches = torch.compile(model, fullgraph=True), torch.randn(3, 256, 256, device=plain_device)
    expected = accumulate(model, batches.requires_grad_())
    with ql.quantize_once(model):
        assert_all_equal(accumulate(model, batches, compiled), expected)
        assert len(kept_buffers()) == (3 * 4 if plain_device.type == "cuda" else 0)


def test_a_weight_that_is_computed_is_never_kept():
    model, x = mlp(recipe=ql.BlockScaling()), torch.randn(3, 160)

    def outputs():
        with ql.fp8_recipe():
            return [
                model(x),
                ql.linear(x, model[0].weight[:5]),
                *(ql.linear(x, model[0].weight * n) for n in (3, 5, 7)),
            ]

    with ql.quantize_once(model):
        inside = outputs()
    assert_all_equal(inside, outputs())


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (False, True)])
def test_a_checkpoint_may_replay_after_the_block(reentrant, compiled):
    model, x = mlp(recipe=ql.BlockScaling()), torch.randn(9, 160)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    actual = step(model, x, ql.quantize_once(model), lambda x: checkpoint(forward, x, use_reentrant=reentrant))
    assert_all_equal(actual, step(model, x))


def test_nothing_is_left_after_nested_blocks_and_an_error(untuned_device):
    model, x = mlp(untuned_device, ql.BlockScaling()), torch.randn(9, 160, device=untuned_device)
    with contextlib.suppress(KeyError), ql.quantize_once(model) as scope, torch.no_grad():
        with ql.quantize_once(model):
            model(x)
        model(x)
        kept = weakref.ref(kept_buffers()[0])
        assert "data" not in vars(torch.nn.Parameter)
        with pytest.raises(RuntimeError, match="open already"), scope:
            pass
        raise KeyError
    model(x)
    assert kept() is None


def test_a_block_without_effect_warns():
    model = mlp()
    with pytest.warns(UserWarning, match="had no effect"), ql.quantize_once(model):
        model(torch.ones(1, 160))
    with (
        pytest.warns(UserWarning, match="row or tensor scales"),
        ql.quantize_once(model),
        ql.fp8_recipe(ql.RowScaling()),
    ):
        model(torch.ones(1, 160))
    with pytest.raises(TypeError, match="quantize_once: model is a generator"):
        ql.quantize_once(model.parameters())


@pytest.mark.gpu
def test_a_cuda_graph_quantizes_for_itself():
    model, x, graph = mlp("cuda", ql.BlockScaling()), torch.randn(9, 160, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with ql.quantize_once(model):
            model(x)
            with torch.cuda.graph(graph):
                y = model(x)
        model[0].weight.mul_(1.3)
        graph.replay()
        assert torch.equal(y, model(x))


@pytest.mark.gpu
def test_a_write_by_a_graphs_replay_is_seen():
    model, x, graph = mlp("cuda", ql.BlockScaling()), torch.randn(9, 160, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            model[0].weight.mul_(1.3)
        with ql.quantize_once(model):
            model(x)
            graph.replay()
            y = model(x)
        assert torch.equal(y, model(x))
