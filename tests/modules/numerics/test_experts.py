"""The numerics report of `GroupedLinear` and of transformers' experts."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import quantlib as ql
from tests.modules.integrations.test_huggingface_experts import decorated, each_kind, layer_of, routed
from tests.modules.numerics.test_report import DGRAD, E5M2, FORWARD, SHARED, WGRAD, expected, figures
from tests.support.data import varied
from tests.support.hugging_face import TOKENS, mixture
from tests.support.training import expect_gemms

PROJECTIONS = "gate_up_proj", "down_proj"


def by_hand(inputs, weights, grads, rows=(1, 128), tiles=(128, 128), saved=SHARED, grad_dtype=torch.float8_e4m3fn):
    """Each argument has a matrix for each expert."""
    return {
        ("input", "forward"): expected(inputs, rows),
        ("weight", "forward"): expected(weights, tiles),
        ("gradient", "dgrad"): expected(grads, rows, dtype=grad_dtype),
        ("weight", "dgrad"): expected([weight.t() for weight in weights], tiles),
        ("gradient", "wgrad"): expected([grad.t() for grad in grads], rows, dtype=grad_dtype),
        ("input", "wgrad"): expected([x.t() for x in inputs], saved),
    }


def assert_near(found, wanted):
    """For tensors from another order of summation."""
    assert found.keys() == wanted.keys()
    for key, row in wanted.items():
        snr = getattr(row["snr_db"], "expected", row["snr_db"])
        assert found[key] == row | {
            "snr_db": pytest.approx(snr, abs=1e-3),
            "flushed": pytest.approx(row["flushed"], abs=2e-4),
        }


def grouped(rows, device="cpu"):
    layer = ql.GroupedLinear(4, 150, 131, bias=True, device=device)
    layer.weight.data = varied(4 * 131, 150, device=device, spread=6).view(4, 131, 150)
    return (
        layer,
        varied(rows, 150, device=device, spread=6).requires_grad_(),
        varied(rows, 131, device=device, spread=6),
    )


def experts_report(layer, inputs=None, recipes=None, wrap=lambda f, *inputs: f(*inputs)):
    x, choices, weights = inputs or routed(layer, 20)
    x = x.detach().requires_grad_()
    return ql.numerics_report(layer, lambda: wrap(layer, x, choices, weights).square().sum(), recipes)


def test_a_grouped_linear_has_blocks_for_each_group_and_counts_only_its_rows(plain_device):
    layer, x, grad = grouped(200, plain_device)
    offsets, parts = torch.tensor([37, 37, 180, 190], device=plain_device), [(0, 37), (37, 180), (180, 190)]
    x.data[190:] = grad[190:] = layer.weight.data[1] = 2.0**40
    cases = {
        "blocks": (ql.BlockScaling(), {}),
        "tiles": (ql.BlockScaling(tile_wgrad=True), {"saved": (128, 128)}),
        "mx": (ql.MXScaling(), dict.fromkeys(("rows", "tiles", "saved"), (1, 32))),
        "rows": (ql.RowScaling(), {}),
        "tensor": (ql.TensorScaling(), {"grad_dtype": E5M2}),
    }
    recipes = {label: recipe for label, (recipe, _) in cases.items()}
    report = ql.numerics_report(layer, lambda: (layer(offsets=offsets, input=x) * grad).sum(), recipes)
    inputs, grads = ([matrix[start:end] for start, end in parts] for matrix in (x, grad))
    for label, (_, blocks) in cases.items():
        assert figures(report, recipe=label) == by_hand(inputs, layer.weight[[0, 2, 3]], grads, **blocks)


def test_over_several_calls_the_weight_of_each_used_group_counts_once():
    layer, x, grad = grouped(6)
    calls = torch.tensor([[2, 6, 6, 6], [0, 3, 3, 6], [0, 0, 0, 0]])
    report = ql.numerics_report(layer, lambda: sum((layer(x, offsets) * grad).sum() for offsets in calls))
    inputs, grads = ([matrix[:2], matrix[2:], matrix[:3], matrix[3:]] for matrix in (x, grad))
    assert figures(report) == by_hand(inputs, layer.weight[[0, 1, 3]], grads)


def operands_of(layer, x, choices, weights, grad):
    """For each projection, the inputs, weights and gradients of the experts that have tokens, in plain PyTorch."""
    found = {name: ([], [], []) for name in PROJECTIONS}

    def project(name, expert, rows):
        weight = getattr(layer, name)[expert].T if layer.is_transposed else getattr(layer, name)[expert]
        y = F.linear(rows, weight, getattr(layer, f"{name}_bias")[expert] if layer.has_bias else None)
        found[name][0].append(rows)
        found[name][1].append(weight)
        y.register_hook(found[name][2].append)
        return y

    for expert in range(layer.num_experts):
        token, pick = torch.where(choices == expert)
        if len(token):
            y = project("down_proj", expert, layer._apply_gate(project("gate_up_proj", expert, x[token])))
            (y * weights[token, pick, None]).backward(grad[token])
    return found


@each_kind
def test_both_projections_match_each_expert_run_by_hand_converted_or_not(plain_device, kind, no_launches):
    layer = layer_of(kind, plain_device)
    _, choices, weights = routed(layer, 260)
    choices[::7, 1] = layer.num_experts
    x, grad = (varied(260, 144, device=plain_device, spread=6) for _ in range(2))
    x.requires_grad_()

    def run():
        return (layer(x, choices, weights) * grad).sum()

    stock = ql.numerics_report(layer, run, ql.BlockScaling(tile_wgrad=True))
    ql.convert(layer, ql.BlockScaling(tile_wgrad=True))
    assert ql.numerics_report(layer, run).rows == stock.rows
    assert all(tensor.grad is None for tensor in (x, *layer.parameters()))
    for name, operands in operands_of(layer, x, choices, weights, grad).items():
        found, wanted = figures(stock, name), by_hand(*operands, saved=(128, 128))
        assert_near(found, wanted)
        summed = "gradient" if name == "gate_up_proj" else "input"  # The other tensors come from no GEMM.
        assert all(found[key] == wanted[key] for key in wanted if key[0] != summed)


@each_kind
def test_a_model_keeps_its_loss_and_names_each_projection(kind):
    model, losses = mixture(kind).eval(), []
    attributes = [set(vars(module)) for module in model.modules()]
    report = ql.numerics_report(model, lambda: losses.append(model(TOKENS, labels=TOKENS).loss) or losses[0])
    assert [set(vars(module)) for module in model.modules()] == attributes
    torch.testing.assert_close(losses[0], model(TOKENS, labels=TOKENS).loss)
    for name in (f"model.layers.{i}.mlp.experts.{projection}" for i in (0, 1) for projection in PROJECTIONS):
        assert set(figures(report, name)) == FORWARD | DGRAD | WGRAD
    assert set(report.omitted.values()) == {"output head", "MoE router"}


def test_each_layer_takes_its_bound_recipe_and_those_left_out_are_named():
    class Counts(ql.GroupedLinear):
        def forward(self, x, counts):
            return super().forward(x, counts.cumsum(0))

    layers = nn.ModuleDict({name: decorated() for name in ("rows", "plain", "named", "idle", "skipped", "replaced")})
    layers["counts"], layers["replaced"].forward = Counts(2, 3, 4), lambda *_: None
    layers["named"].config._experts_implementation = "quantlib"
    ql.convert(layers, {"rows": ql.RowScaling()}, skip=["skipped", "named"])
    inputs = routed(layers["rows"], 9)
    report = ql.numerics_report(layers, lambda: [layers[name](*inputs) for name in ("rows", "plain", "named")])
    assert {(row["layer"], row["recipe"]) for row in report.rows} == {
        (f"{name}.{projection}", "RowScaling()" if name == "rows" else "BlockScaling()")
        for name in ("rows", "plain", "named")
        for projection in ("up_proj", "down_proj")
    }
    assert "does not go through transformers' registry" in report.omitted.pop("replaced")
    assert report.omitted == {
        "skipped": "not converted",
        "counts": "a GroupedLinear with another forward",
        "idle.up_proj": "never called",
        "idle.down_proj": "never called",
    }


@pytest.mark.parametrize(
    ("trained", "up", "down"), [("up_proj", WGRAD, DGRAD), ("down_proj", set(), WGRAD), (None, set(), set())]
)
def test_only_the_needed_products_are_measured(trained, up, down):
    layer = decorated()
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name == trained)
    x, choices, weights = routed(layer, 9)
    report = ql.numerics_report(layer, lambda: layer(x, choices, weights.requires_grad_()).sum())
    assert [set(figures(report, name)) for name in ("up_proj", "down_proj")] == [FORWARD | up, FORWARD | down]


def test_a_norm_after_the_experts_is_applied_and_shapes_their_gradient():
    layer, plain = decorated(), decorated()
    plain.load_state_dict(layer.state_dict())
    layer.has_post_expert_norm = True
    x, choices, weights = routed(layer, 9)
    report, scaled = experts_report(layer, (x, choices, weights)), (x, choices, weights * (1 + choices))
    assert_near(figures(report, "down_proj"), figures(experts_report(plain, scaled), "down_proj"))


def save_products(_, op, *__, **___):
    return CheckpointPolicy.MUST_SAVE if "multiply" in str(op) or "sort" in str(op) else CheckpointPolicy.MUST_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(save_products)},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_a_checkpoint_changes_no_figure_and_frees_its_activations(options):
    layer, storages = decorated(), []
    layer.act_fn.register_forward_hook(lambda _, __, y: storages.append(weakref.ref(y.untyped_storage())))
    inputs = routed(layer, 20)

    def wrap(*arguments):
        y = checkpoint(*arguments, **options)
        assert [storage() for storage in storages] == [None]
        return y

    assert experts_report(layer, inputs, wrap=wrap).rows == experts_report(layer, inputs).rows


@pytest.mark.usefixtures("_nothing_compiled")
def test_a_block_that_run_opens_takes_effect_only_in_converted_experts():
    layer = decorated()
    inputs = routed(layer, 20)
    wide = experts_report(layer, inputs)
    in_fp8 = ql.fp8_recipe()(lambda f, *inputs: f(*inputs))
    with pytest.warns(UserWarning, match="no quantlib layer ran"):
        assert experts_report(layer, inputs, wrap=in_fp8).rows == wide.rows
    ql.convert(layer)
    with expect_gemms(6):
        narrow = experts_report(layer, inputs, wrap=in_fp8)
    same = [
        figures(wide, name)["input", "forward"] == figures(narrow, name)["input", "forward"]
        for name in ("up_proj", "down_proj")
    ]
    assert same == [True, False]


@pytest.mark.parametrize("fails", [False, True])
def test_offloaded_experts_are_measured_and_keep_their_wrapper(fails):
    layer = decorated()
    inputs = routed(layer, 9)
    wanted = ql.numerics_report(layer, lambda: layer(*inputs))
    pytest.importorskip("accelerate").cpu_offload(layer, torch.device("cpu"))
    attributes = dict(vars(layer))
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        assert ql.numerics_report(layer, lambda: 1 / 0 if fails else layer(*inputs)).rows == wanted.rows
    assert vars(layer) == attributes


def test_frozen_stacks_have_no_weight_figures():
    layer = decorated()
    inputs = routed(layer, 20)
    ql.freeze(layer, ql.BlockScaling())
    report = experts_report(layer, inputs)
    ql.revert(layer)
    kept = {("input", "forward"), ("gradient", "dgrad")}
    assert report.rows == [row for row in experts_report(layer, inputs).rows if (row["tensor"], row["product"]) in kept]
    assert report.omitted == dict.fromkeys(("up_proj", "down_proj"), "the weight alone, which is frozen in FP8")

    layer, x, _ = grouped(6)
    ql.freeze(layer)
    report = ql.numerics_report(layer, lambda: layer(x, torch.tensor([2, 2, 5, 6])).sum())
    assert (set(figures(report)), report.omitted) == (kept, {"": "the weight alone, which is frozen in FP8"})


def test_misuse_names_the_cause():
    layer = decorated()
    x, choices, weights = routed(layer, 9)
    with pytest.raises(ValueError, match="top_k"):
        experts_report(layer, (x, choices, weights[:, :1]))
    with pytest.raises(ql.UnsupportedError, match="weight of up_proj is a meta"):
        experts_report(layer.to("meta"), (x, choices, weights))
    assert "forward" not in vars(layer)
