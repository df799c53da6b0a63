import contextlib
import copy
import functools
import json
import math
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import quantlib as ql
from quantlib.modules.numerics import probe
from quantlib.modules.numerics.api import numerics_report
from tests.support.data import varied

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORWARD = {("input", "forward"), ("weight", "forward")}
DGRAD = {("gradient", "dgrad"), ("weight", "dgrad")}
WGRAD = {("gradient", "wgrad"), ("input", "wgrad")}
SHARED = "shared"


def own_scale(values, dtype):
    amax = values.abs().max().item()
    return amax and 2.0 ** max(math.ceil(math.log2(amax / torch.finfo(dtype).max)), -126)


def blocks_of(matrix, block, dtype):
    """Each block, and its scale by the rule for powers of two, or 0 if it is all zeros."""
    height, width = (128, 128) if block == SHARED else block
    for band in matrix.detach().cpu().double().split(height or len(matrix)):
        for values in band.split(width or band.shape[1], dim=1):
            if block != SHARED:
                yield values, own_scale(values, dtype)
                continue
            own = [own_scale(row, dtype) for row in values]
            close = max(own) <= 2**10 * min(filter(None, own), default=0)
            for index, (row, scale) in enumerate(zip(values, own, strict=True)):
                marked = scale and index < 2 and (math.log2(scale) + index) % 2 == 0
                yield row, scale and (max(own) if close else scale * (2 if marked else 1))


def expected(matrices, block=(1, 128), dtype=E4M3):
    """A row's figures, one block at a time in float64."""
    exact, rounded, scales = [], [], []
    for values, scale in (found for matrix in matrices for found in blocks_of(matrix, block, dtype) if found[1]):
        scales.append(scale)
        exact.append(values.flatten())
        rounded.append((values / scale).to(dtype).double().flatten() * scale)
    exact, rounded = torch.cat(exact), torch.cat(rounded)
    return {
        "snr_db": pytest.approx(20 * math.log10(exact.norm() / (exact - rounded).norm()), abs=1e-9),
        "flushed": int(((rounded == 0) & (exact != 0)).sum()) / int((exact != 0).sum()),
        "scale_min": min(scales),
        "scale_max": max(scales),
        "values": sum(matrix.numel() for matrix in matrices),
        "non_finite": 0,
    }


def figures(report, layer="", recipe=None):
    rows = [dict(row) for row in report.rows if row["layer"] == layer and recipe in (None, row["recipe"])]
    found = {(row.pop("tensor"), row.pop("product")): row for row in rows}
    assert len(found) == len(rows)
    return {key: {name: row[name] for name in row if name not in ("layer", "recipe")} for key, row in found.items()}


def all_expected(inputs, weight, grads, rows=(1, 128), tiles=(128, 128), saved=SHARED, grad_dtype=E4M3):
    return {
        ("input", "forward"): expected(inputs, rows),
        ("weight", "forward"): expected([weight], tiles),
        ("gradient", "dgrad"): expected(grads, rows, grad_dtype),
        ("weight", "dgrad"): expected([weight.t()], tiles),
        ("gradient", "wgrad"): expected([grad.t() for grad in grads], rows, grad_dtype),
        ("input", "wgrad"): expected([x.t() for x in inputs], saved),
    }


def one_layer(tokens=140, device="cpu", dtype=torch.float32):
    layer = nn.Linear(150, 131, device=device, dtype=dtype)
    layer.weight.data = varied(131, 150, dtype, device, spread=6)
    return layer, varied(tokens, 150, dtype, device, 6).requires_grad_(), varied(tokens, 131, dtype, device, 6)


def small_model(device="cpu"):
    model = nn.Sequential(nn.Linear(20, 30), nn.GELU(), nn.Linear(30, 25), nn.GELU(), nn.Linear(25, 10))
    return model.to(device), varied(12, 20, device=device).requires_grad_()


def report_of(model, x, recipes=None):
    return numerics_report(model, lambda: model(x).square().sum(), recipes)


def language_model(kind="llama"):
    from tests.support.hugging_face import TOKENS, build

    return build(kind).eval(), {"input_ids": TOKENS, "labels": TOKENS}


def test_each_operand_under_each_recipe_matches_float64(plain_device, monkeypatch):
    for limit in ("_VALUES_AT_ONCE", "_VALUES_AT_ONCE_ON_CPU"):
        monkeypatch.setattr(probe, limit, 50 * 150)  # Slices that end inside a tile.
    layer, x, grad = one_layer(device=plain_device)
    cases = {
        "blocks": (ql.BlockScaling(), {}),
        "tiles": (ql.BlockScaling(tile_wgrad=True, grad_dtype=E5M2), {"saved": (128, 128), "grad_dtype": E5M2}),
        "mx": (ql.MXScaling(), dict.fromkeys(("rows", "tiles", "saved"), (1, 32))),
        "rows": (ql.RowScaling(), dict.fromkeys(("rows", "tiles", "saved"), (1, None))),
        "tensor": (ql.TensorScaling(), dict.fromkeys(("rows", "tiles", "saved"), (None, None)) | {"grad_dtype": E5M2}),
    }
    recipes = {label: recipe for label, (recipe, _) in cases.items()}
    report = numerics_report(layer, lambda: (layer(x.view(2, 70, 150)).view(140, 131) * grad).sum(), recipes)
    for label, (_, blocks) in cases.items():
        assert figures(report, recipe=label) == all_expected([x], layer.weight, [grad], **blocks)
    assert len({row["flushed"] for row in report.rows}) > 12


def test_conv1d_is_measured_in_the_orientation_that_its_products_take():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(131, 150)
    linear, x, grad = one_layer(tokens=5)
    layer.weight.data = linear.weight.data.t().contiguous()
    report = numerics_report(layer, lambda: (layer(x=x) * grad).sum(), ql.RowScaling())
    assert figures(report) == all_expected([x], linear.weight, [grad], (1, None), (1, None), (1, None))


def test_calls_are_pooled_and_the_weight_counts_once():
    layer, x, grad = one_layer(tokens=9)
    inputs, grads = x.split([2, 0, 7]), grad.split([2, 0, 7])
    report = numerics_report(layer, lambda: sum((layer(input=a) * b).sum() for a, b in zip(inputs, grads, strict=True)))
    assert figures(report) == all_expected(inputs[::2], layer.weight, grads[::2])


@pytest.mark.parametrize("shape", [(6, 150), (2, 3, 150)])
def test_what_happens_to_the_output_afterwards_does_not_hide_its_gradient(shape):
    layer, x, grad = one_layer(tokens=6)
    passed = grad * (layer(x) > 0) * 3
    layer.register_forward_hook(lambda _, __, y: y.mul_(3))
    report = numerics_report(layer, lambda: (layer(x.view(shape)).relu_().view(6, 131) * grad).sum())
    assert figures(report) == all_expected([x], layer.weight, [passed])


def test_under_autocast_float32_tensors_are_quantized_directly(plain_device):
    layer, x, grad = one_layer(tokens=6, device=plain_device)
    with torch.autocast(plain_device.type, torch.bfloat16):
        report = numerics_report(layer, lambda: (layer(x) * grad).sum())
    assert figures(report) == all_expected([x], layer.weight, [grad.bfloat16()])


@pytest.mark.parametrize("exponent", [-130, 100])
def test_magnitudes_whose_squares_do_not_fit_float32(plain_device, exponent):
    layer, x = nn.Linear(150, 3, device=plain_device), varied(4, 150, device=plain_device, spread=2) * 2.0**exponent
    assert figures(numerics_report(layer, lambda: layer(x)))["input", "forward"] == expected([x])


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_blocks_of_zeros_do_not_enter_the_range_of_scales(factor):
    layer, x = nn.Linear(150, 3), torch.randn(4, 150) * factor
    x[1], x[2, 128:] = 0, 0
    found = figures(numerics_report(layer, lambda: layer(x)))["input", "forward"]
    assert found == expected([x])
    assert not found["scale_min"] <= 1 <= found["scale_max"]


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_non_finite_tensors_come_first_and_exact_ones_last(plain_device, poison):
    layers = nn.ModuleDict({name: nn.Linear(128, 3, device=plain_device) for name in ("zero", "fine", "bad")})
    x = torch.randn(4, 128, device=plain_device)
    inputs = {"zero": x * 0, "fine": x, "bad": x.clone()}
    inputs["bad"][0, 5] = poison
    report = numerics_report(layers, lambda: [layer(inputs[name]) for name, layer in layers.items()])
    ends = [(row["layer"], row["tensor"]) for row in (report.rows[0], report.rows[-1])]
    assert ends == [("bad", "input"), ("zero", "input")]
    assert figures(report, "bad")["input", "forward"] == expected([x[1:]]) | dict(snr_db=None, values=512, non_finite=1)
    nothing = {"snr_db": None, "flushed": 0, "scale_min": None, "scale_max": None, "values": 512, "non_finite": 0}
    assert figures(report, "zero")["input", "forward"] == nothing
    assert json.loads(json.dumps(report.rows, allow_nan=False)) == report.rows
    assert "inf or NaN" in str(report).splitlines()[4]


def test_only_products_that_would_run_in_fp8_are_measured():
    model, x = small_model()
    model[2].weight.requires_grad_(False)
    report = report_of(model, x.detach())
    assert [set(figures(report, name)) for name in "024"] == [FORWARD | WGRAD, FORWARD | DGRAD, FORWARD | DGRAD | WGRAD]
    assert set(figures(report_of(model, x, ql.BlockScaling(high_precision="forward")), "4")) == DGRAD | WGRAD
    assert "quantizes none" in str(report_of(model, x, ql.Recipe(forward=None, dgrad=None, wgrad=None)))


def test_run_may_give_its_loss_in_several_ways_or_not_at_all():
    model, x = small_model()

    def loss():
        return model(x).square().sum()

    def own_backward():
        (value := loss()).backward()
        return value

    whole = numerics_report(model, loss)
    for run in (lambda: {"loss": loss()}, lambda: (loss(), None), own_backward):
        assert numerics_report(model, run).rows == whole.rows
    assert "forward only" not in str(whole)
    for run in (lambda: model(x), lambda: loss().item(), torch.no_grad()(loss), torch.inference_mode()(loss)):
        report = numerics_report(model, run)
        assert report.rows == [row for row in whole.rows if row["product"] == "forward"]
        assert "forward only" in str(report)


def test_a_converted_model_runs_in_high_precision_and_defaults_to_its_bound_recipes(no_launches):
    model, x = small_model()
    rows, blocks = report_of(model, x, ql.RowScaling(pow2=False)), report_of(model, x, ql.BlockScaling())
    ql.convert(model, skip="4")
    ql.convert(model[0], ql.RowScaling(pow2=False))
    report = report_of(model, x)
    assert figures(report, "0", "RowScaling(pow2=False)") == figures(rows, "0") != figures(blocks, "0")
    assert figures(report, "2", "BlockScaling()") == figures(blocks, "2")
    assert (len(report.rows), report.omitted) == (12, {"4": "not converted"})


def test_different_recipes_get_different_labels():
    own = [
        ql.Recipe(forward=(quantizer,) * 2, dgrad=None, wgrad=None)
        for quantizer in (ql.RowQuantizer(), ql.TensorQuantizer())
    ]
    recipes = [*own, ql.BlockScaling(), ql.BlockScaling(), ql.BlockScaling(grad_dtype=E5M2)]
    labels = {row["recipe"] for row in report_of(*small_model(), recipes).rows}
    assert labels == {"Recipe 1", "Recipe 2", "BlockScaling()", "BlockScaling(grad_dtype=E5M2)"}


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, x: checkpoint(f, x, use_reentrant=True),
        lambda f, x: checkpoint(f, x, use_reentrant=False),
        lambda f, x: checkpoint(f, x, use_reentrant=False, context_fn=SELECTIVE),
        lambda f, x: checkpoint(lambda x: checkpoint(f, x, use_reentrant=False), x, use_reentrant=True),
    ],
    ids=["reentrant", "non-reentrant", "selective", "nested"],
)
def test_a_checkpoint_changes_no_figure(plain_device, wrap):
    model, x = small_model(plain_device)
    ql.convert(model, ql.BlockScaling())
    x = x.view(3, 4, 20)
    assert numerics_report(model, lambda: wrap(model, x).square().sum()).rows == report_of(model, x).rows


def test_a_block_that_run_opens_passes_fp8_errors_on_to_later_layers():
    model, x = small_model()
    ql.convert(model)
    wide, narrow = report_of(model, x), numerics_report(model, ql.fp8_recipe()(lambda: model(x).square().sum()))
    same = [figures(wide, name)["input", "forward"] == figures(narrow, name)["input", "forward"] for name in "024"]
    assert same == [True, False, False]


def test_a_compiled_model_runs_eagerly_and_stays_compiled():
    model, x = small_model()
    eager, runs = report_of(model, x), []
    compiled = torch.compile(model, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    compiled(x)
    assert numerics_report(model, lambda: compiled(x).square().sum()).rows == eager.rows
    compiled(x)
    assert len(runs) == 2


class Growing(nn.Module):
    """Keeps a table and its length, as a rotary embedding does."""

    def __init__(self):
        super().__init__()
        self.length, self.table = 1, nn.Buffer(torch.ones(1))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table, self.extra = len(x), x.new_ones(len(x)), nn.Buffer(torch.ones(1))
        return x * self.table[: len(x), None]


@pytest.mark.parametrize("fails", [None, "forward", "backward"])
def test_the_model_is_left_as_it_was(plain_device, fails):
    model = nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout(), Growing(), nn.Linear(9, 4)).to(plain_device)
    ql.convert(model, ql.BlockScaling())
    x, steps = torch.randn(6, 8, device=plain_device, requires_grad=True), []
    model[4].weight.grad = grad = torch.ones_like(model[4].weight)
    model[4].weight.register_post_accumulate_grad_hook(steps.append)
    before, buffers = copy.deepcopy(model.state_dict()), list(model.buffers())

    def run():
        y = x * 2
        y.register_hook(lambda _: 1 / 0 if fails == "backward" else None)
        return model(y).sum() * (1 / 0 if fails == "forward" else 1)

    torch.manual_seed(1)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        numerics_report(model, run)
    draw = torch.rand(4, device=plain_device)
    torch.manual_seed(1)
    assert torch.equal(draw, torch.rand(4, device=plain_device))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, model.buffers())) == list(map(id, buffers))
    assert [name for name, tensor in [*model.named_parameters(), ("x", x)] if tensor.grad is not None] == ["4.weight"]
    assert model[4].weight.grad is grad
    assert bool((grad == 1).all())
    assert not any(module._forward_hooks for module in model.modules())
    assert (model[3].length, model[0].recipe, steps) == (1, ql.BlockScaling(), [])
    model(x).sum().backward()
    assert len(steps) == 1
    assert model[4].weight.grad is grad


def test_the_report_holds_no_activation_that_a_checkpoint_frees():
    model, x = small_model()
    storages = []
    model[2].register_forward_pre_hook(lambda _, args: storages.append(weakref.ref(args[0].untyped_storage())))

    def run():
        loss = checkpoint(model, x, use_reentrant=False).sum()
        assert [storage() for storage in storages] == [None]
        return loss

    assert len(numerics_report(model, run).rows) == 18


@pytest.mark.parametrize(("kind", "fuse", "layers"), [("llama", ("head", "mlp", "qkv"), 14), ("gpt2", (), 8)])
def test_a_language_model_gives_the_same_figures_converted_and_fused(kind, fuse, layers):
    model, batch = language_model(kind)
    # The first token's query has no gradient. SDPA leaves rounding noise there, which counts as flushed unless it is 0.
    model.set_attn_implementation("eager")
    stock = numerics_report(model, lambda: model(**batch))
    assert (len(stock.rows), stock.omitted) == (6 * layers, {"lm_head": "output head"})
    ql.convert(model, ql.BlockScaling(), fuse=fuse)
    converted = numerics_report(model, lambda: model(**batch))
    for name in {row["layer"] for row in stock.rows}:
        # A fused head rounds the gradient differently.
        assert figures(converted, name) == {
            key: pytest.approx(row, abs=1e-3) for key, row in figures(stock, name).items()
        }
    assert list(converted.omitted) == ["lm_head"]
    assert ("lm_head: a fused head" in str(converted)) == bool(fuse)


def test_frozen_layers_under_lora_have_no_weight_figures():
    peft = pytest.importorskip("peft")
    model, batch = language_model()
    ql.freeze(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    report = numerics_report(model, lambda: model(**batch))
    name = "base_model.model.model.layers.{}.self_attn.q_proj.{}".format
    assert set(figures(report, name(0, "base_layer"))) == {("input", "forward")}
    assert set(figures(report, name(1, "base_layer"))) == {("input", "forward"), ("gradient", "dgrad")}
    assert "frozen in FP8" in report.omitted[name(1, "base_layer")]
    assert report.omitted[name(1, "lora_A.default")] == "LoRA adapter"


def ranked_report():
    """Layer 3 gets an outlier that flushes the rest of its block; the last layer is never called."""
    layers, x = nn.ModuleList(nn.Linear(128, 2) for _ in range(9)), torch.randn(8, 128)
    spiked = F.pad(torch.full((8, 1), 17.0 * 2**20), (0, 127)) + x
    recipes = {"first": ql.BlockScaling(), "second": ql.TensorScaling()}
    return numerics_report(layers, lambda: sum(layers[i](spiked if i == 3 else x).sum() for i in range(8)), recipes)


def test_the_table_is_short_and_starts_with_the_worst_layer():
    report = ranked_report()
    lines = str(report).splitlines()
    assert lines[0] == "Measured 8 layers, forward and backward."
    assert lines[4].split() == ["3", "input", "forward", "24.6", "99.22%", "2^16"]
    assert lines[9:11] == ["  and 3 more, which table(None) lists", "  Most flushed: 99.22%, the input of 3 in forward"]
    assert lines[-2:] == ["Not measured:", "  8: never called"]
    assert [len(report.table(layers).splitlines()) - len(lines) for layers in (1, None)] == [-8, 4]
    with pytest.raises(ValueError, match="positive number"):
        report.table(0)


def test_the_plot_shows_each_layers_worst_product():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    report = ranked_report()
    figure = report.plot()
    pyplot.close(figure)
    shown = {line.get_label(): dict(zip(*line.get_data(), strict=True)) for line in figure.axes[0].lines}
    for recipe in ("first", "second"):
        inputs = [row for row in report.rows if (row["recipe"], row["tensor"]) == (recipe, "input")]
        assert shown[recipe] == {i: min(row["snr_db"] for row in inputs if row["layer"] == str(i)) for i in range(8)}


def test_plotting_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report_of(*small_model()).plot()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model, x: numerics_report(model.state_dict(), lambda: model(x)), TypeError, "torch.nn.Module"),
        (lambda model, x: numerics_report(model, model(x).sum()), TypeError, "run is a Tensor"),
        (lambda model, x: numerics_report(model, lambda: x.sum()), ValueError, "called none"),
        (lambda model, x: report_of(model, x, ql.BlockScaling), TypeError, "Recipe instance"),
        (lambda model, x: report_of(model, x, []), TypeError, "Recipe instance"),
        (lambda model, x: report_of(model, x, {"*": ql.BlockScaling()}), ValueError, "not globs"),
        (lambda model, x: report_of(model.double(), x.double()), ValueError, "its weight is torch.float64"),
        (lambda model, x: report_of(model.to("meta"), x.to("meta")), ql.UnsupportedError, "input of 0 is a meta"),
        (lambda model, x: report_of(model.append(nn.LazyBatchNorm1d()), x), ValueError, "Call it once first"),
    ],
)
def test_misuse_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(*small_model())


def test_gradients_in_the_buckets_of_ddp_stay(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8), gradient_as_bucket_view=True)
        model(torch.randn(4, 8)).sum().backward()
        before = [parameter.grad.clone() for parameter in model.parameters()]
        numerics_report(model, lambda: model(torch.randn(4, 8)).square().sum())
        torch.testing.assert_close([parameter.grad for parameter in model.parameters()], before, rtol=0, atol=0)
    finally:
        torch.distributed.destroy_process_group()
