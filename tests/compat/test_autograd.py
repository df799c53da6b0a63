"""Canaries for `quantlib._compat.autograd`."""

import pytest
import torch
import torch.utils.checkpoint as checkpointing
from torch.autograd import forward_ad

from quantlib._compat import autograd


def leaf():
    return torch.ones(2, requires_grad=True)


def probe(observe, seen):
    """An identity Function that appends `observe()` to `seen` in its forward and in its backward."""

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(observe())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(observe())
            return grad

    return Probe


def test_only_backward_is_in_backward():
    probe(autograd.is_in_backward, seen := []).apply(leaf()).sum().backward()
    assert (seen, autograd.is_in_backward()) == ([False, True], False)


def test_the_running_node_has_the_number_that_was_next_when_it_was_made():
    function, number = probe(autograd.running_node_number, seen := []), autograd.next_node_number()
    y = function.apply(leaf())
    assert autograd.next_node_number() == number + 1
    y.sum().backward()
    assert seen == [None, number]


def test_a_functions_forward_is_told_from_no_grad_and_inference_mode():
    probe(autograd.is_in_function_forward, seen := []).apply(leaf())
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(autograd.is_in_function_forward())
    assert seen == [True, False, False, False]


def test_forward_mode_and_torch_func_count_as_transforms():
    seen = [autograd.are_transforms_active()]
    with forward_ad.dual_level():
        seen.append(autograd.are_transforms_active())
    torch.vmap(lambda x: seen.append(autograd.are_transforms_active()) or x)(torch.ones(2))
    assert seen == [False, True, True]


def test_the_version_counts_writes_through_a_view():
    x = torch.ones(4)
    before = autograd.version_of(x)
    x[:2].add_(1)
    assert autograd.version_of(x) == before + 1
    with torch.inference_mode():
        assert autograd.version_of(torch.ones(1)) is None


def test_a_detached_view_is_no_view():
    x = leaf()
    assert [autograd.is_view(tensor) for tensor in (x, x[:1], x[:1].detach())] == [False, True, False]


def test_post_accumulate_hooks_can_be_taken_out_and_put_back():
    x, calls = leaf(), []
    assert not autograd.post_accumulate_hooks(x)
    x.register_post_accumulate_grad_hook(calls.append)
    kept = dict(hooks := autograd.post_accumulate_hooks(x))
    hooks.clear()
    x.sum().backward()
    assert not calls
    hooks.update(kept)
    x.sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_patched_checkpoint_recomputes_the_wrapped_function(monkeypatch, reentrant):
    for owner, name in (checkpointing._CheckpointFrame, "__init__"), (checkpointing.CheckpointFunction, "forward"):
        monkeypatch.setattr(owner, name, vars(owner)[name])  # So that the patch is undone.
    x, in_backward = leaf(), []
    autograd.patch_checkpoints(
        lambda function: lambda *args: in_backward.append(autograd.is_in_backward()) or function(*args)
    )
    checkpointing.checkpoint(torch.sin, x, use_reentrant=reentrant).sum().backward()
    assert in_backward.count(True) == 1
    assert torch.equal(x.grad, x.cos())


def test_the_checkpoints_can_be_patched_only_where_they_are_as_expected(monkeypatch):
    assert autograd.can_patch_checkpoints()
    monkeypatch.setattr(checkpointing, "_CheckpointFrame", lambda other: None)
    assert not autograd.can_patch_checkpoints()


def test_a_function_that_is_applied_directly_has_its_backward():
    x, function = leaf(), probe(autograd.is_in_backward, seen := [])
    autograd.apply_function(function, x).mul(3).sum().backward()
    assert (seen, x.grad.tolist()) == ([False, True], [3, 3])


def test_a_checkpoint_has_saved_tensor_hooks_of_its_own():
    seen = [autograd.saved_tensor_hooks()]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        seen.append(autograd.saved_tensor_hooks())
        checkpointing.checkpoint(lambda: seen.append(autograd.saved_tensor_hooks()), use_reentrant=False)
    assert seen[:2] == [None, (torch.clone, torch.detach)]
    assert seen[2] not in seen[:2]


def test_a_nested_backward_pass_has_its_own_number_and_callbacks():
    def outer(_):
        seen.append(autograd.backward_pass_number())
        autograd.call_after_backward(lambda: seen.append("ended"))
        inner.backward()

    seen, (x, inner) = [], (torch.ones((), requires_grad=True) for _ in range(2))
    x.register_hook(outer)
    inner.register_hook(lambda _: seen.append(autograd.backward_pass_number()))
    x.backward()
    assert seen == [seen[0], seen[0] + 1, "ended"]
