"""Which recipe a forward gets."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import quantlib as ql
from quantlib.recipes import context
from tests.support.data import assert_all_equal
from tests.support.training import expect_gemms, gradients, mlp, step

DEFAULT, BOUND, GIVEN = ql.BlockScaling(), ql.BlockScaling(pow2=False), ql.BlockScaling(tile_wgrad=True)


def active(bound=None):
    return context.active_recipe(bound, active)


@pytest.mark.parametrize(
    ("block", "unbound", "bound"),
    [
        (contextlib.nullcontext(), None, BOUND),
        (ql.fp8_recipe(), DEFAULT, BOUND),
        (ql.fp8_recipe(GIVEN), GIVEN, GIVEN),
        (ql.fp8_recipe(enabled=False), None, None),
        (ql.fp8_recipe(GIVEN, enabled=False), None, None),
    ],
)
def test_precedence(block, unbound, bound):
    with block:
        assert (active(), active(BOUND)) == (unbound, bound)


def test_blocks_nest_and_one_object_can_be_reentered_or_decorate():
    block = ql.fp8_recipe(GIVEN)
    with block:
        with ql.fp8_recipe(enabled=False):
            with block:
                assert active() == GIVEN
            assert active() is None
        assert active() == GIVEN
    assert (block(active)(), active()) == (GIVEN, None)


def test_an_exception_ends_the_block():
    with pytest.raises(KeyError), ql.fp8_recipe():
        raise KeyError
    assert active() is None


def test_two_threads_keep_their_own_recipes():
    both_inside = threading.Barrier(2, timeout=60)

    def work(recipe):
        with ql.fp8_recipe(recipe):
            both_inside.wait()
            seen = active()
            both_inside.wait()
        return seen, active()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [GIVEN, BOUND])) == [(GIVEN, None), (BOUND, None)]


def test_two_forwards_under_two_recipes_then_one_backward(real_device):
    model, recipes = mlp(real_device), [BOUND, ql.BlockScaling(grad_dtype=torch.float8_e5m2)]
    inputs = [torch.randn(5, 160, device=real_device, requires_grad=True) for _ in recipes]

    def losses():
        return [ql.fp8_recipe(recipe)(model)(x).square().sum() for recipe, x in zip(recipes, inputs, strict=True)]

    expected = [torch.autograd.grad(loss, x)[0] for loss, x in zip(losses(), inputs, strict=True)]
    assert_all_equal(torch.autograd.grad(sum(losses()), inputs), expected)


def test_backward_ignores_the_block_that_it_runs_in():
    model, x = mlp(recipe=BOUND), torch.randn(5, 160, requires_grad=True)
    y = model(x)
    with ql.fp8_recipe(enabled=False):
        actual = gradients(y, x, model)
    assert_all_equal(actual, step(model, x))


def test_bind_recipe_carries_on_off_and_unset():
    unset = ql.bind_recipe(active)
    with ql.fp8_recipe(GIVEN):
        on = ql.bind_recipe(active)
        with ql.fp8_recipe(enabled=False):
            off = ql.bind_recipe(active)
        assert (unset(BOUND), off(BOUND), active()) == (BOUND, None, GIVEN)
    assert (on(bound=BOUND), active()) == (GIVEN, None)


@pytest.mark.usefixtures("_nothing_compiled")
def test_a_block_around_an_unconverted_model_warns():
    with pytest.warns(UserWarning, match=r"no quantlib layer ran.*quantlib\.convert") as caught, ql.fp8_recipe():
        nn.Linear(2, 2)(torch.ones(2))
    assert caught[0].filename == __file__


@pytest.mark.usefixtures("_nothing_compiled")
def test_a_worker_thread_does_not_inherit_the_block_which_warns():
    model = mlp()
    with (
        pytest.warns(UserWarning, match="bind_recipe"),
        ql.fp8_recipe(),
        ThreadPoolExecutor(1) as pool,
        expect_gemms(0),
    ):
        pool.submit(model, torch.ones(160)).result()


@pytest.mark.usefixtures("_nothing_compiled")
def test_a_block_around_a_compiled_model_does_not_warn(recwarn):
    compiled = torch.compile(mlp(), fullgraph=True, backend="eager")
    for _ in range(2):
        with ql.fp8_recipe(), expect_gemms(2):
            compiled(torch.ones(160))
    assert not [warning for warning in recwarn if "fp8_recipe" in str(warning.message)]
