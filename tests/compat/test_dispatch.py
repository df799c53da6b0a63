"""Canaries for `quantlib._compat.dispatch`."""

from typing import NamedTuple

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from quantlib._compat import dispatch
from tests.support.process import python

aten = torch.ops.aten


class Ops(dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Wrapper(torch.Tensor):
    """Every op on it raises a `LookupError` that holds the op."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    def __new__(cls, dtype=torch.float32):
        return dispatch.make_wrapper_subclass(cls, (2, 3), (1, 2), dtype=dtype, device="cpu", storage_size=7)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.is_pinned.default:
            return False
        raise LookupError(func)


def op_of(call):
    with pytest.raises(LookupError) as caught:
        call(Wrapper())
    return caught.value.args[0]


def test_a_wrapper_has_the_given_geometry_and_storage_size():
    wrapper = Wrapper(torch.bfloat16)
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 3), (1, 2), torch.bfloat16)
    assert wrapper.untyped_storage().nbytes() == 7


def test_a_wrappers_ops_skip_torch_function_and_arrive_under_the_names_that_we_know():
    assert not torch.overrides.has_torch_function((Wrapper(),))
    assert op_of(lambda x: x.to(torch.float64)) is dispatch.TO_COPY
    assert op_of(torch.Tensor.pin_memory) is dispatch.PIN_MEMORY
    assert dispatch.FOREACH[op_of(lambda x: torch._foreach_lerp_([x], [x], 0.5)).overloadpacket] is torch.Tensor.lerp_
    assert dispatch.FOREACH[op_of(lambda x: torch._foreach_copy_([x], [x])).overloadpacket] is torch.Tensor.copy_


def test_setting_the_data_changes_a_wrapper_in_place():
    dispatch.set_data(wrapper := Wrapper(), Wrapper(torch.float16))
    assert (type(wrapper), wrapper.dtype) == (Wrapper, torch.float16)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build with CUDA")
def test_a_forbidden_data_pointer_raises_our_message():
    dispatch.forbid_data_pointer(wrapper := Wrapper(), "no memory here")
    with pytest.raises(RuntimeError, match="no memory here"):
        wrapper.data_ptr()


def test_a_build_without_cuda_forbids_it_too(monkeypatch):
    monkeypatch.delattr(torch._C, "_set_storage_data_ptr_access_error_msg", raising=False)
    dispatch.forbid_data_pointer(wrapper := Wrapper(), "no memory here")
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.untyped_storage().data_ptr()


def test_dispatch_modes_are_counted_and_can_be_disabled():
    x, outside = torch.ones(1), dispatch.dispatch_mode_count()
    with Ops() as mode:
        assert dispatch.dispatch_mode_count() == outside + 1
        with dispatch.disable_dispatch_modes():
            x.cos()
        x.sin()
    assert mode.seen == [aten.sin.default]


def test_our_dispatch_mode_does_not_import_dynamo():
    script = """
import sys, torch
from quantlib._compat.dispatch import DispatchMode
class Mode(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs)
with Mode():
    torch.ones(1)
print("torch._dynamo" in sys.modules)
"""
    assert python("-c", script) == "False\n"


def test_function_modes_are_a_stack():
    outside = dispatch.function_mode_count()
    with BaseTorchFunctionMode(), BaseTorchFunctionMode() as inner:
        assert dispatch.function_mode_count() == outside + 2
        assert dispatch.innermost_function_mode() is inner


def test_autocast_is_disabled_for_a_block():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with dispatch.DisableAutocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_an_asynchronous_assert_raises_its_message_for_zero():
    dispatch.assert_async(torch.ones((1, 1), dtype=torch.int32), "fine")
    with pytest.raises(RuntimeError, match="our message"):
        dispatch.assert_async(torch.zeros((1, 1), dtype=torch.int32), "our message")


def test_jit_tracing_is_seen():
    assert dispatch.is_jit_tracing() is False
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    seen = []
    torch.jit.trace(lambda x: seen.append(dispatch.is_jit_tracing()) or x + 1, torch.ones(1), check_trace=False)
    assert seen == [True]


def test_a_schema_says_which_arguments_are_written():
    arguments = dispatch.schema_arguments(aten.add.out)
    assert [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write] == ["out"]
    ops = aten.add_.Tensor, aten.add.Tensor, aten.t_.default, aten.resize_.default
    assert [dispatch.writes_values(op) for op in ops] == [True, False, False, False]
    assert [dispatch.returns_nothing(op) for op in (aten._assert_async.msg, aten.add.Tensor)] == [True, False]


def test_trees_keep_their_containers():
    class Pair(NamedTuple):
        first: object
        second: object

    tree = Pair([1, "a"], {"key": 2})
    assert dispatch.tree_leaves(tree) == [1, "a", 2]
    assert dispatch.tree_map_only(int, lambda value: -value, tree) == Pair([-1, "a"], {"key": -2})
    assert dispatch.tree_map(str, tree).second == {"key": "2"}


def test_a_reinterpreted_tensor_starts_from_its_bases_offset_and_is_no_view():
    base = torch.arange(12.0)[2:]
    found = dispatch.reinterpret_tensor(base, (2, 2), (4, 1), 1)
    assert (found.tolist(), found._is_view()) == ([[3, 4], [7, 8]], False)
    assert found.untyped_storage() is base.untyped_storage()
