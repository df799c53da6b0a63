"""Which calls of the triangle update take FP8, and the tables that say so."""

import json

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import quantlib as ql
from quantlib.cli.tune.saving import save
from quantlib.ops.triangle.break_even import PADDING_COST, contracts_in_fp8, describe
from quantlib.tuning import break_even_for, config_for
from quantlib.tuning.config import BreakEven, shipped_break_even
from quantlib.tuning.user_table import default_path, table_text
from tests.support.data import ROWS, TILES
from tests.support.targets import A100, GPUS, pretend

pytestmark = [pytest.mark.usefixtures("user_cache"), pytest.mark.filterwarnings("error:quantlib uses")]

H100, AUTO, CPU = GPUS["sm_90"], ql.BlockScaling(), torch.device("cpu")
SIZES = {"inference": 256, "training": 512, "wide_inference": 768, "wide_training": 1024}
HUGE = 2**14


def store(sizes, target=H100):
    path = default_path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(table_text({}, target, {"triangle_break_even": sizes}))
    return path


def takes_fp8(target, n, width=128, training=False, recipe=AUTO, **call):
    with pretend(target):
        return contracts_in_fp8(recipe, n, width, training, CPU, **call)


def own_recipe(**options):
    return ql.Recipe(forward=(ROWS, TILES), dgrad=(ROWS, TILES), wgrad=None, **options)


@pytest.mark.parametrize("make", [ql.BlockScaling, ql.MXScaling, ql.RowScaling, ql.TensorScaling, own_recipe])
def test_every_recipe_has_three_choices(make):
    assert make().triangle == "auto"
    choices = {"auto": [False, True], True: [True, True], False: [False, False]}
    for choice, expected in choices.items():
        assert [takes_fp8(H100, n, recipe=make(triangle=choice)) for n in (16, HUGE)] == expected
    for value in ("Auto", "true", 1, None):
        with pytest.raises(TypeError, match=f'triangle is {value!r}. Pass "auto", True or False'):
            make(triangle=value)


@pytest.mark.parametrize("choice", ["auto", True])
def test_it_needs_forward_and_dgrad_in_fp8(choice):
    recipes = [ql.BlockScaling(triangle=choice, high_precision=gemm) for gemm in ("forward", "dgrad", "wgrad")]
    assert [takes_fp8(H100, HUGE, recipe=recipe) for recipe in (None, *recipes)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("width", "training", "least"), [(128, False, 256), (128, True, 512), (136, False, 768), (384, True, 1024)]
)
def test_each_kind_of_call_has_its_own_size(width, training, least):
    store(SIZES, target := GPUS["sm_100"])
    assert [takes_fp8(target, n, width, training) for n in (least - 1, least)] == [False, True]


def test_padding_counts_against_fp8(user_cache):
    n, padding = 1030, 1152 - 1040
    for least, expected in ((n - PADDING_COST * padding, True), (n - PADDING_COST * padding + 1, False), (1024, False)):
        store({"inference": least})
        user_cache()
        assert takes_fp8(H100, n) is expected
    assert takes_fp8(H100, 1024)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (GPUS["sm_100"], "no table has a break-even size for B200"),
        (A100, "needs a GPU with FP8"),
        (H100._replace(disabled=frozenset(["hopper"])), "QUANTLIB_DISABLE=hopper"),
        (H100._replace(disabled=frozenset(["tuning"])), "QUANTLIB_DISABLE=tuning"),
        (H100._replace(triton=(3, 7)), "not been verified on Triton 3.7"),
    ],
)
def test_a_gpu_that_was_not_measured_stays_in_high_precision(target, reason):
    assert not takes_fp8(target, HUGE)
    assert describe(target, 128, 128, None).startswith("at no N: ")
    assert reason in describe(target, 128, 128, None)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_so_does_a_device_that_is_no_gpu(device):
    assert not contracts_in_fp8(AUTO, HUGE, 128, False, torch.device(device))


@pytest.mark.parametrize(
    "call", [{"dtype": torch.float32}, {"backend": "triton"}, {"backend": "reference"}, {"dim": 100}, {"width": 1024}]
)
def test_and_a_call_that_other_kernels_run(call):
    assert takes_fp8(H100, HUGE, dtype=torch.float16, backend="hopper", dim=64)
    assert not takes_fp8(H100, HUGE, **call)


def test_a_users_sizes_replace_the_shipped_ones_that_they_name():
    store({"inference": None, "training": 384})
    assert break_even_for(H100) == shipped_break_even("sm_90")._replace(inference=None, training=384)
    assert [takes_fp8(H100, HUGE), takes_fp8(H100, 384, training=True)] == [False, True]
    assert describe(H100, 128, 128, None) == "at no N in inference and from N = 384 in training"
    assert break_even_for(H100._replace(disabled=frozenset(["tuning"]))) == BreakEven()


def test_no_table_gives_fp8_to_a_gpu_without_it():
    store(SIZES, A100)
    assert not takes_fp8(A100, HUGE)


@pytest.mark.parametrize("sizes", [1024, {"forward": 1}, *({"training": n} for n in (0, True, 1e3, "512", 2**31))])
def test_bad_sizes_warn_and_leave_the_shipped_ones(sizes):
    store(sizes)
    with pytest.warns(UserWarning, match='"triangle_break_even" that is not like.*wide_training'):
        assert break_even_for(H100) == shipped_break_even("sm_90")


@pytest.mark.parametrize(("sizes", "kept"), [(SIZES, SIZES), ({"training": 0}, None)])
def test_tune_keeps_good_sizes_and_drops_bad_ones(sizes, kept, capsys):
    config, path = config_for("gemm", H100), store(sizes)
    save([config], path, H100)
    table = json.loads(path.read_text())
    assert (table.get("triangle_break_even"), list(table["configs"])) == (kept, ["gemm"])
    assert ("triangle_break_even" in capsys.readouterr().out) == (kept is None)


def test_a_compiler_makes_one_graph_for_each_answer():
    def signed(x):
        fp8 = contracts_in_fp8(AUTO, x.shape[0], x.shape[1], False, x.device, dim=x.shape[1])
        return x + 1 if fp8 is True else x - 1

    store(SIZES)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, sizes = torch.compile(signed, fullgraph=True, dynamic=True, backend=counter), range(40, 1400, 7)
    with pretend(H100):
        answers = [compiled(torch.zeros(n, 128))[0, 0].item() > 0 for n in sizes]
        assert counter.frame_count == 2
        assert answers == [takes_fp8(H100, n) for n in sizes]
        assert compiled(torch.zeros(512, 256))[0, 0] < 0  # A width is not taken for the one that was traced.
