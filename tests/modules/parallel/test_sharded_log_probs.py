"""`token_log_probs` over a sharded vocabulary."""

import contextlib

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import quantlib as ql
from quantlib.modules.token_log_probs import token_statistics
from tests.conftest import INTERPRETING
from tests.support.losses import errors, head_inputs, labels_for, stock_statistics, values_and_gradients
from tests.support.parallel import error_of, full
from tests.support.ranks import World, on_ranks
from tests.support.targets import GPUS, pretend

OPTIONS = {"logit_scale": 0.8, "softcap": 9.0, "temperature": 0.6}
FP8 = ql.BlockScaling()


def sharded(mesh, inputs, target, recipe, how):
    def head(hidden, weight, bias, target):
        wanted = "entropy", "predictions", "mean_logits", "log_sum_sq_probs"
        return token_statistics(recipe, hidden, weight, target, bias=bias, wanted=wanted, **OPTIONS)

    placements = zip(inputs, (Replicate(), Shard(0), Shard(0)), strict=True)
    shards = [distribute_tensor(x.to(mesh.device_type), mesh, [where], src_data_rank=None) for x, where in placements]
    head = torch.compile(head, fullgraph=True, backend="aot_eager") if how == "compiled" else head
    with pretend(GPUS["sm_90"]._replace(cuda=(), triton=(3, 0))) if how == "interpreted" else contextlib.nullcontext():
        values, grads = values_and_gradients(head, shards, target.to(mesh.device_type))
    return [value.cpu() for value in values], [full(grad).cpu() for grad in grads]


def check(world, recipe, how="eager"):
    inputs, target = head_inputs(40, 24, 131, "cpu", torch.float32), labels_for((40,), 131, "cpu")
    target[:2] = torch.tensor([0, 130])
    inputs[0][1, 0], inputs[1][[7, 120]], inputs[2][[7, 120]] = 4, 4 * torch.eye(24)[0], 0  # a tie between ranks
    exact, exact_grads = values_and_gradients(stock_statistics, inputs, target, torch.float64, **OPTIONS)
    assert exact[2][1] == 7
    for values, grads in world.run(sharded, inputs, target, recipe, how):
        torch.testing.assert_close(values, exact, atol=5e-5, rtol=0, check_dtype=False)
        assert max(errors(grads, exact_grads)) < (1e-4 if recipe is None else 0.03)


@on_ranks(2, 3)
@pytest.mark.parametrize("recipe", [None, FP8], ids=["wide", "fp8"])
def test_every_rank_gets_every_result(world, recipe):
    check(world, recipe)


@pytest.mark.long
def test_compiled():
    check(World("gloo", 2), FP8, "compiled")


@pytest.mark.long
@pytest.mark.skipif(not INTERPRETING, reason="the interpreter runs only where there is no GPU")
def test_the_interpreted_kernels():
    check(World("gloo", 2), FP8, "interpreted")


def misuse(mesh):
    weight = distribute_tensor(torch.ones(130, 8), mesh, [Shard(1)])
    return error_of(lambda: ql.token_log_probs(torch.ones(4, 8), weight, torch.arange(4)))


def test_a_weight_that_is_sharded_by_columns_is_refused():
    for message in World("gloo", 2).run(misuse):
        assert "token_log_probs: with DTensors the weight must be sharded by class" in message
