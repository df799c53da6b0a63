"""`fuse="qkv"` on a user's own modules, against the same modules converted without it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import quantlib as ql
from quantlib.formats import E4M3
from tests.support.blocks import Attention, converted, counts, with_forward
from tests.support.data import assert_all_equal, varied
from tests.support.fusion import Ops, assert_all_close, saved_tensors
from tests.support.training import gradients, step

TABLE = {}


@pytest.fixture
def x():
    return varied(20, 144, spread=1)


def test_projections_quantize_and_save_their_input_once(real_device):
    fused, unfused = converted(Attention().to(real_device, torch.bfloat16), "qkv")
    x = varied(300, 144, torch.bfloat16, real_device, spread=1).view(2, 150, 144)
    with saved_tensors() as saved:
        actual = step(fused, x)
    assert [t.shape for t in saved.values() if t.dtype == E4M3] == [(144, 384)]
    assert counts(fused, x) == {"quantize": 1 + 3 + 3 + 3, "gemm": 7, "gemm_fused": 2}
    expected = step(unfused, x)
    assert_all_close([actual.pop(1)], [expected.pop(1)])  # The input's gradient is rounded less often.
    assert_all_equal(actual, expected)


@pytest.mark.parametrize(
    ("mode", "quantized"),
    [("cross", 2), ("cached", 1), ("key unused", 1), ("key without gradient", 3), ("changed in place", 2)],
)
def test_only_what_is_called_is_computed_and_no_gradient_is_lost(x, mode, quantized):
    def run(model):
        with Ops() as ops:
            y = model(leaf.clone(), mode)
        return gradients(y, leaf, model), ops.counts

    leaf, (fused, unfused) = x.requires_grad_(), converted(Attention(), "qkv")
    (actual, ours), (expected, theirs) = run(fused), run(unfused)
    assert_all_close(actual, expected, 1e-6)
    assert ours == {"gemm": theirs["gemm"], "quantize": theirs["gemm"] + quantized}
    assert fused.last_mode == mode
    assert vars(fused).keys() == vars(unfused).keys()


@pytest.mark.parametrize("frozen", [["x"], ["wq"], ["wq", "wk", "wv"], ["x", "wq", "wv"]], ids=str)
def test_frozen_projections(x, frozen):
    results = []
    for model in converted(Attention(), "qkv"):
        for name, child in model.named_children():
            child.requires_grad_(name not in frozen)
        results.append(gradients(model(x.requires_grad_("x" not in frozen)), x, model))
    assert_all_close(*results, 1e-6)


@pytest.mark.parametrize("mode", ["self", "cross", "graph break"])
def test_compiled_attention(x, mode):
    torch.compiler.reset()
    fused, _ = converted(Attention(), "qkv")
    compiled = torch.compile(lambda x: fused(x, mode), fullgraph=mode != "graph break", backend="aot_eager")
    assert_all_close(step(fused, x, forward=compiled), step(fused, x, forward=lambda x: fused(x, mode)), 1e-6)


def test_a_compiled_graph_quantizes_the_input_once(x):
    torch.compiler.reset()
    compiled = torch.compile(converted(Attention(), "qkv")[0], fullgraph=True, backend="aot_eager")
    with saved_tensors() as saved:
        compiled(x.requires_grad_())
    assert [t.shape for t in saved.values() if t.dtype == E4M3] == [(144, 128)]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_unused_projection_gets_no_gradient(x, compiled):
    torch.compiler.reset()
    fused, unfused = converted(Attention(), "qkv")
    forward = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused
    forward(x.requires_grad_(), "key unused").sum().backward()
    unfused(x, "key unused").sum().backward()
    assert fused.wk.weight.grad is None
    assert_all_equal([fused.wq.weight.grad, fused.wv.weight.grad], [unfused.wq.weight.grad, unfused.wv.weight.grad])


def shifted(m, x):
    x = x * 1
    query = m.wq(x)
    x += 1
    return query * m.wk(x) + m.wv(x)


def scaled_through_a_view(m, x):
    x = x * 1
    query = m.wq(x)
    x[:10].mul_(2)
    torch._dynamo.graph_break()
    return query * m.wk(x) + m.wv(x)


def keyed(m, x):
    return m.wq(x) * m.wk(x) + m.wv(x) * TABLE.get(m, 1.0)


def keyed_by_a_projection(m, x):
    return m.wq(x) * m.wk(x) + m.wv(x) * TABLE.get(m.wv, 1.0)


def checkpointed(m, x):
    return m.wq(x) * checkpoint(m.wk, x, use_reentrant=False) + m.wv(x)


@pytest.mark.parametrize("forward", [shifted, scaled_through_a_view, keyed, keyed_by_a_projection, checkpointed])
def test_an_unusual_attention_is_right_in_every_mode(x, monkeypatch, forward):
    torch.compiler.reset()
    fused, unfused = converted(with_forward(Attention, forward), "qkv")
    for key in (fused, fused.wv, unfused, unfused.wv):
        monkeypatch.setitem(TABLE, key, 3.0)
    expected = step(unfused, x)
    backend = "aot_eager" if forward in (shifted, checkpointed) else "eager"
    for call in (fused.forward, torch.compile(fused.forward, backend=backend, fullgraph=forward is shifted)):
        assert_all_close(step(fused, x, forward=call), expected, 1e-6)
        if forward is shifted:
            with torch.inference_mode():
                assert_all_close([call(x)], expected[:1], 1e-6)


def is_linear(layer):
    return isinstance(layer, nn.Linear)


def between_projections(write):
    def forward(m, x):
        x = x.clone()
        alias = x.data
        query = m.wq(x)
        write(x, alias)
        return query * m.wk(x) + m.wv(x)

    return forward


def in_another_mode(m, x):
    x = x.clone()
    with BaseTorchFunctionMode():
        query = m.wq(x)
    x.data.mul_(2)
    key = m.wk(x)
    with BaseTorchFunctionMode():
        x.data.mul_(2)
        return query * key + m.wv(x)


def selectively_checkpointed(m, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.quantlib.gemm.default])
    return checkpoint(lambda x: m.wq(x) * m.wk(x) + m.wv(x), x[None], use_reentrant=False, context_fn=contexts)


FORWARDS = {
    "id": lambda m, x: m.wq(x) * m.wk(x) + m.wv(x) * TABLE.get(id(m), 1),
    "is": lambda m, x: m.wq(x) * m.wk(x) + m.wv(x) * (m in TABLE and next(k for k in TABLE if k is m) is m),
    "isinstance in a helper": lambda m, x: m.wq(x) * m.wk(x) + m.wv(x) * is_linear(m.wv),
    "super": lambda m, x: super(type(m) if "original_class" not in vars(type(m)) else m.original_class, m).forward(x),
    "a weight that is read": lambda m, x: m.wq(x) + m.wk(x) + F.linear(x, m.wv.weight),
    "a write to .data": between_projections(lambda x, _: x.data.mul_(2)),
    "a write to an earlier .data": between_projections(lambda _, alias: alias[0].zero_()),
    "a write through out": between_projections(lambda _, alias: torch.neg(alias + 0, out=alias)),
    "a write through NumPy": between_projections(lambda x, _: x.detach().numpy().fill(1)),
    "new data": between_projections(lambda x, alias: setattr(x, "data", alias * 2)),
    "another mode": in_another_mode,
    "a selective checkpoint": selectively_checkpointed,
}


@pytest.mark.parametrize("forward", FORWARDS)
def test_whatever_a_forward_asks_or_writes_it_equals_the_unfused_one(x, monkeypatch, forward):
    fused, unfused = converted(with_forward(Attention, FORWARDS[forward]), "qkv")
    for model in (fused, unfused):
        monkeypatch.setitem(TABLE, model, 3.0)
        monkeypatch.setitem(TABLE, id(model), 3.0)
    assert_all_close(step(fused, x), step(unfused, x), 1e-6)
    assert_all_equal(*(step(model, x, ql.fp8_recipe(enabled=False)) for model in (fused, unfused)))
    assert not torch.overrides.has_torch_function([x])


@pytest.mark.parametrize("fuse", ["auto", "all"])
def test_by_default_a_write_that_bypasses_pytorch_reaches_the_next_projection(x, fuse):
    def forward(m, x):
        array = (x := x.clone()).detach().numpy()
        query = m.wq(x)
        array *= 2
        return query * m.wk(x) + m.wv(x)

    stock = with_forward(Attention, forward)
    assert_all_equal(*(step(model, x) for model in converted(stock, fuse)))
    assert all('name "qkv" in `fuse`' in layer.note for layer in ql.convert(stock, fuse=fuse).layers)


def test_projections_in_a_base_class_share_their_input(x):
    assert counts(converted(with_forward(Attention, FORWARDS["super"]), "qkv")[0], x)["gemm_fused"] == 2


def test_frozen_projections_share_their_input_too(x):
    fused, unfused = converted(Attention(), "qkv")
    for model in (fused, unfused):
        ql.freeze(model)
    assert counts(fused, x) == {"quantize": 1 + 3, "repack": 6, "gemm": 4, "gemm_fused": 2}
    assert_all_close(step(fused, x), step(unfused, x), 1e-6)


def test_an_error_closes_the_scope(x):
    fused, _ = converted(with_forward(Attention, lambda m, x: m.wq(x) + m.absent), "qkv")
    with pytest.raises(AttributeError, match="absent"):
        fused(x)
    assert not torch.overrides.has_torch_function([x])
    with Ops() as ops:
        fused.wk(x)
    assert ops.counts["quantize"] == 2


@pytest.mark.gpu
def test_a_projection_on_another_stream_waits_for_nothing_but_its_input():
    side = torch.cuda.Stream()

    def forward(m, x):
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(10**8)
        query = m.wq(x)
        with torch.cuda.stream(side):
            key = m.wk(x)
        torch.cuda.current_stream().wait_stream(side)
        return query * key

    fused, unfused = converted(with_forward(Attention, forward).cuda(), "qkv")
    with torch.no_grad():
        for x in torch.randn(2, 20, 144, device="cuda"):
            assert torch.equal(fused(x), unfused(x))
