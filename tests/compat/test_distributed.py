"""Canaries for `quantlib._compat.distributed`."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from quantlib._compat import distributed
from tests.support.ranks import World

WORLD = World("gloo", 2)


def local_parts(mesh):
    whole = torch.arange(4.0)
    sharded = nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)]))
    assert [distributed.is_dtensor(value) for value in (sharded, whole, nn.Parameter(whole))] == [True, False, False]
    assert distributed.local_tensor(whole) is whole
    local = distributed.local_tensor(sharded)
    assert local.grad_fn is None
    assert torch.equal(local, whole.chunk(2)[mesh.get_local_rank()])
    wrapped = distributed.wrap_local(doubled := 2 * local.detach(), sharded.detach())
    assert distributed.local_tensor(wrapped) is doubled
    return wrapped.full_tensor().tolist()


def test_a_dtensors_local_part_is_read_and_replaced():
    assert WORLD.run(local_parts) == [[0, 2, 4, 6]] * 2


def sum_by_name(mesh):
    name = mesh.get_group().group_name
    assert distributed.process_group_named(name) is mesh.get_group()
    return distributed.traceable_all_reduce(torch.tensor([1.0 + mesh.get_local_rank()]), name).item()


def test_a_group_is_found_by_its_name_and_sums():
    assert WORLD.run(sum_by_name) == [3, 3]


def fsdp2_states(mesh):
    model = nn.Sequential(nn.Linear(4, 4))

    def state():
        units = distributed.is_fsdp2_unit(model), distributed.is_fsdp2_unit(model[0])
        return distributed.is_fsdp2_managed(model[0]), *units, distributed.has_fsdp2_run(model)

    before = state()
    fully_shard(model, mesh=mesh)
    sharded = state()
    model(torch.ones(4))
    return before, sharded, state()


def test_fsdp2_marks_its_modules_and_its_first_forward():
    expected = (False, False, False, False), (True, True, False, False), (True, True, False, True)
    assert WORLD.run(fsdp2_states) == [expected] * 2


def fsdp1_marks(mesh):
    marks = []
    for use_orig_params in (False, True):
        marks.append(distributed.is_fsdp1_flattened((layer := nn.Linear(4, 4)).weight))
        wrapper = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        assert wrapper.get_submodule(distributed.FSDP1_CHILD) is layer
        marks.append(distributed.is_fsdp1_flattened(layer.weight))
    return marks


def test_fsdp1_marks_the_weights_that_it_flattens():
    assert WORLD.run(fsdp1_marks) == [[False, True, False, True]] * 2


def test_the_checkpoint_wrapper_names_its_child():
    assert dict(checkpoint_wrapper(layer := nn.ReLU()).named_children()) == {distributed.CHECKPOINTED_CHILD: layer}


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def swapped_under_fsdp2(mesh):
    layer, x = nn.Linear(4, 4), torch.ones(4)
    layer.register_forward_hook(lambda *_: None)
    fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    assert [distributed.is_sharding_hook(hook) for hook in layer._forward_hooks.values()] == [False, True]
    assert distributed.unsharded_class(layer) is nn.Linear
    expected = 2 * layer(x)
    with distributed.as_if_unsharded(layer):
        assert (type(layer), type(layer.weight), layer.weight.shape) == (nn.Linear, nn.Parameter, (4, 4))
        layer.__class__ = Doubled
    assert (distributed.is_fsdp2_unit(layer), distributed.is_dtensor(layer.weight)) == (True, True)
    return torch.equal(layer(x), expected)


def test_an_fsdp2_units_hooks_and_class_are_found_and_the_class_is_swapped_beneath_it():
    assert WORLD.run(swapped_under_fsdp2) == [True, True]
