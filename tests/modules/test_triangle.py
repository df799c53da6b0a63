"""The triangle update's values. "Interpreted" tests are small, since the interpreter is slow."""

import pytest
import torch

import quantlib as ql
from quantlib.formats import HIGH_PRECISION_DTYPES
from quantlib.modules.triangle import update_with_recipe
from quantlib.ops.triangle.programs import InPlace
from quantlib.ops.triangle.triton import launch as triton_backend
from quantlib.target import gluon_unsupported_reason, target_of
from quantlib.tuning import config_for
from tests.support.data import assert_all_equal, label, relative_error
from tests.support.training import expect_gemms
from tests.support.triangle import (
    ALWAYS_FP8,
    DIRECTIONS,
    LIMITS,
    assert_within,
    check,
    exact_step,
    expect_forwards,
    formula,
    inputs_for,
    keywords,
    layer_for,
    step,
)

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
each_precision = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "FP8"])


def width_for(device):
    """For tests to which the width makes no difference but in time."""
    return 128 if device.type == "cuda" else 16


@torch.no_grad()
def inference(layer, x, mask, fp8):
    with ql.fp8_recipe(ALWAYS_FP8, enabled=fp8):
        return layer(x, mask)


@each_direction
@pytest.mark.parametrize("n", [1, 3, 33, 101, 129, 257])
def test_any_n(triangle_device, n, direction):
    layer = layer_for(width_for(triangle_device), None, direction, triangle_device)
    check(layer, *inputs_for(layer, n))


@each_direction
@pytest.mark.parametrize("n", [1, 3, 33, 101, 129, 257])
def test_any_n_in_fp8(triangle_device, n, direction):
    if triangle_device.type == "cpu" and n in (101, 257):
        pytest.skip("slow on a CPU")
    layer = layer_for(128, None, direction, triangle_device)
    inputs = inputs_for(layer, n, (8 if n < 4 else 1,))  # The error of a lone pair is a matter of chance.
    with expect_gemms(4 if triangle_device.type == "cuda" else 0):
        actual = check(layer, *inputs, fp8=True)
    assert relative_error(actual["x"], step(layer, *inputs)["x"]) > 0.02


@pytest.mark.gpu
@pytest.mark.ragged
@each_precision
@pytest.mark.parametrize("width", [128, 256, 384])
@pytest.mark.usefixtures("each_triangle_backend")
def test_an_odd_n_with_several_tiles_for_each_block(width, fp8):
    layer = layer_for(width, None, "incoming" if fp8 else "outgoing", "cuda")
    check(layer, *inputs_for(layer, 131), fp8=fp8)


@pytest.mark.parametrize(
    ("dim", "hidden", "dtype", "autocast"),
    [
        (64, 64, torch.bfloat16, None),
        (64, 128, torch.float32, torch.bfloat16),
        (120, 50, torch.float16, None),
        (128, 128, torch.float32, torch.float16),
        (128, 128, torch.float32, None),
        (256, 256, torch.bfloat16, None),
        (384, 200, torch.bfloat16, None),
        (384, 384, torch.float32, torch.bfloat16),
        (256, 256, torch.float32, torch.float16),
        (136, 300, torch.float16, None),
        (264, 64, torch.bfloat16, None),
        (77, 130, torch.float32, None),
    ],
    ids=label,
)
def test_widths_and_dtypes(plain_device, dim, hidden, dtype, autocast):
    layer = layer_for(dim, hidden, "incoming", plain_device, dtype, bias=dim != 64)
    results = check(layer, *inputs_for(layer, 19, (2,)), autocast=autocast)
    assert results["x"].dtype == results["p_in_weight"].dtype == dtype


@pytest.mark.parametrize(
    ("dim", "hidden", "direction", "dtype", "bias"),
    [
        (18, 5, "outgoing", torch.float32, True),
        (5, 18, "incoming", torch.float32, False),
        (32, 32, "outgoing", torch.bfloat16, False),
    ],
    ids=label,
)
def test_interpreted_widths_and_dtypes(untuned_device, monkeypatch, dim, hidden, direction, dtype, bias):
    def narrow(kernel, target):  # So that a small width takes several tiles.
        config = config_for(kernel, target)
        return config._replace(tile_n=16, tile_k=16) if "gated" in kernel else config

    monkeypatch.setattr(triton_backend, "config_for", narrow)
    layer = layer_for(dim, hidden, direction, untuned_device, dtype, bias, backend="triton", eps=0.01)
    with expect_forwards(triton=2):
        check(layer, *inputs_for(layer, 11, (2,) if dim == 18 else (1,)))


def test_interpreted_without_norms_and_mask(untuned_device):
    layer = layer_for(8, 6, device=untuned_device, dtype=torch.float32, bias=False, backend="triton")
    for norm in (layer.norm_in, layer.norm_out):
        norm.weight = norm.bias = None
    x, _, upstream = inputs_for(layer, 5)
    check(layer, x, None, upstream)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@pytest.mark.parametrize("width", [128, 384])
def test_autocast_takes_the_fast_path(width, dtype):
    if reason := gluon_unsupported_reason(target_of(torch.device("cuda"))):
        pytest.skip(reason)
    layer = layer_for(width, device="cuda", dtype=torch.float32)
    with expect_forwards(hopper=2):
        check(layer, *inputs_for(layer, 70), autocast=dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=label)
def test_fp8_from_other_dtypes(plain_device, dtype):
    layer = layer_for(128, device=plain_device, dtype=torch.float32)
    check(layer, *inputs_for(layer, 40), fp8=True, autocast=None if dtype == torch.float32 else dtype)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def odd(tensor):
    return tensor[..., None].permute(3, 0, 1, 2)


FORMS = {
    "no batch axis": lambda x, mask, grad: (x[0, 0], mask[0, 0], grad[0, 0]),
    "two batch axes": lambda x, mask, grad: (x, mask, grad),
    "transposed": lambda x, mask, grad: (x.transpose(2, 3), mask.mT, grad.transpose(2, 3)),
    "misaligned": lambda x, mask, grad: (misaligned(x), misaligned(mask), misaligned(grad)),
    "an odd stride on an axis of one": lambda x, mask, grad: (odd(x[0, 0]), mask[0, :1], odd(grad[0, 0])),
    "no mask": lambda x, mask, grad: (x, None, grad),
    "one mask for the batch": lambda x, mask, grad: (x, mask[0, 0], grad),
    "a mask that broadcasts": lambda x, mask, grad: (x, mask[:, :1], grad),
    "an integer mask": lambda x, mask, grad: (x, mask.long(), grad),
    "a real mask": lambda x, mask, grad: (x, mask * (torch.rand_like(mask, dtype=torch.float32) + 0.5), grad),
    "a gradient of stride 0": lambda x, mask, grad: (x, mask, grad[0, 0, 0, 0].expand(x.shape)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forms_of_input(triangle_device, form):
    layer = layer_for(width_for(triangle_device), device=triangle_device)
    inputs = form(*inputs_for(layer, 9, (2, 3)))
    before = [tensor if tensor is None else tensor.clone() for tensor in inputs]
    check(layer, *inputs)
    assert_all_equal(inputs, before)


@each_precision
@pytest.mark.parametrize("shape", [(0, 4, 4, 8), (2, 0, 0, 8)])
def test_empty_input(plain_device, shape, fp8):
    layer = layer_for(8, device=plain_device)
    x = torch.zeros(shape, device=plain_device, dtype=torch.bfloat16)
    results = step(layer, x, None, x, ql.fp8_recipe(ALWAYS_FP8, enabled=fp8))
    assert results.pop("y").shape == results.pop("x").shape == shape
    assert not any(grad.any() for grad in results.values())


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 384])
@pytest.mark.parametrize("change", ["closed gates", "large biases", "a large mean", "constant pairs"])
@pytest.mark.usefixtures("each_triangle_backend")
@torch.no_grad()
def test_values_far_from_a_fresh_layers(width, change):
    layer = layer_for(width, device="cuda")
    x, mask, _ = inputs_for(layer, 40)
    if change == "closed gates":
        layer.g_in.bias.sub_(7), layer.p_in.weight.mul_(1024), layer.g_out.bias.sub_(7)
    elif change == "large biases":
        layer.p_in.bias.normal_(0, 30), layer.norm_in.bias.normal_(0, 2)
    elif change == "a large mean":
        x += 100
    else:
        x[:, ::2] = 30 * x[:, ::2, :, :1]
    weights = {name: weight.double() for name, weight in keywords(layer).items()}
    assert relative_error(layer(x, mask), formula(x.double(), "outgoing", mask, weights)) < LIMITS[torch.bfloat16]


def test_float16_does_not_overflow_in_the_sum(triangle_device):
    layer = layer_for(width_for(triangle_device), device=triangle_device, dtype=torch.float32)
    with torch.no_grad():  # a and b are near 20, so that o is near 102,400.
        layer.g_in.weight.zero_(), layer.g_in.bias.zero_(), layer.p_in.bias.normal_(40, 4)
    x, _, upstream = inputs_for(layer, 256)
    actual = step(layer, x, None, 16 * upstream, torch.autocast(triangle_device.type, torch.float16))
    assert_within(actual, exact_step(layer, x, None, 16 * upstream), LIMITS[torch.float16])


def test_interpreted_float16_does_not_overflow_in_the_sum(untuned_device):
    layer = layer_for(16, device=untuned_device, dtype=torch.float32, backend="triton")
    with torch.no_grad():  # a and b are near 100, so that o is near 120,000.
        layer.g_in.weight.zero_(), layer.g_in.bias.zero_(), layer.p_in.bias.normal_(200, 40)
    x, _, upstream = inputs_for(layer, 12)
    expected = exact_step(layer, x, None, upstream)["y"]
    with torch.no_grad(), torch.autocast(untuned_device.type, torch.float16):
        assert relative_error(layer(x), expected) < LIMITS[torch.float16]


def masks(n, device):
    token = torch.arange(n, device=device)
    kept, chain = token < 0.9 * n, token * 3 // n
    return {"padding": kept[:, None] & kept, "separate chains": chain[:, None] == chain}


@each_direction
@pytest.mark.parametrize("kind", ["padding", "separate chains"])
def test_pairs_that_no_term_reaches_do_not_spoil_fp8_gradients(triangle_device, kind, direction):
    layer = layer_for(128, None, direction, triangle_device, bias=False)
    with torch.no_grad():
        layer.p_in.weight *= 4
    x, _, upstream = inputs_for(layer, 100)
    check(layer, x, masks(100, triangle_device)[kind][None], upstream, fp8=True)


@each_direction
def test_interpreted_pairs_that_no_term_reaches_do_not_overflow_float16(untuned_device, direction):
    layer = layer_for(16, None, direction, untuned_device, torch.float32, backend="triton")
    x, mask, upstream = inputs_for(layer, 12)
    mask[:, 3] = mask[:, :, 7] = False
    inputs = x, mask, upstream * 256
    actual = step(layer, *inputs, torch.autocast(untuned_device.type, torch.float16))
    assert_within(actual, exact_step(layer, *inputs), LIMITS[torch.float16])


@each_precision
def test_a_nan_reaches_its_row_and_column_and_no_other_sample(triangle_device, fp8):
    layer = layer_for(width_for(triangle_device), device=triangle_device)
    x, mask, upstream = inputs_for(layer, 20, (2,))
    x[1, 0, 5, 3], mask[1, 0, 5] = torch.nan, True
    results = step(layer, x, mask, upstream, ql.fp8_recipe(ALWAYS_FP8, enabled=fp8))
    for y in (results["y"], inference(layer, x, mask, fp8)):
        assert y[1, 0].isnan().all()
        assert y[1, :, 0].isnan().all()
        assert fp8 or y[1, 1:, 1:].isfinite().all()
        assert y[0].isfinite().all()
    assert results["x"][0].isfinite().all()
    assert results["p_in_weight"].isnan().all()


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize("width", [128, 256, 384])
@pytest.mark.usefixtures("each_triangle_backend")
def test_the_same_call_gives_the_same_bytes(width, fp8):
    layer = layer_for(width, device="cuda")
    inputs = inputs_for(layer, 257)
    first = step(layer, *inputs, ql.fp8_recipe(ALWAYS_FP8, enabled=fp8))
    for _ in range(100):
        again = step(layer, *inputs, ql.fp8_recipe(ALWAYS_FP8, enabled=fp8))
        assert all(map(torch.equal, again.values(), first.values()))
    y = inference(layer, *inputs[:2], fp8)
    assert all(torch.equal(inference(layer, *inputs[:2], fp8), y) for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "fp8"), [(None, False), (None, True), ("triton", False)])
@pytest.mark.parametrize(("batch", "n", "width"), [(1, 2944, 128), (9, 1024, 128), (1, 1700, 384)])
def test_the_last_rows_past_2_to_the_31_elements(batch, n, width, backend, fp8):
    """The mask keeps the last sample's last 200 tokens, so a small problem gives their values and all gradients."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    layer, corner = (
        layer_for(width, device="cuda", backend=backend),
        (slice(-1, None), slice(-200, None), slice(-200, None)),
    )
    x, upstream = (torch.zeros(batch, n, n, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    mask, small = torch.zeros(batch, n, n, device="cuda", dtype=torch.bool), inputs_for(layer, 200)
    x.normal_()
    x[corner], mask[corner], upstream[corner] = small
    results = step(layer, x, mask, upstream, ql.fp8_recipe(ALWAYS_FP8, enabled=fp8))
    results |= {name: results[name][corner].clone() for name in ("y", "x")}
    del x, upstream
    torch.cuda.empty_cache()
    assert_within(results, exact_step(layer, *small), LIMITS["fp8" if fp8 else torch.bfloat16])


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize(("n", "width"), [(4224, 128), (4000, 128), (2400, 384)])
@torch.no_grad()
def test_inference_past_2_to_the_31_elements(n, width, fp8):
    """As above, and then in place. At N = 4,000 it is `a` and `b` together that pass that size."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of free GPU memory")
    layer, corner = layer_for(width, device="cuda"), (slice(None), slice(-200, None), slice(-200, None))
    x, mask = torch.randn(1, n, n, width, device="cuda", dtype=torch.bfloat16), torch.zeros(1, n, n, device="cuda")
    x[corner], mask[corner], _ = small = inputs_for(layer, 200)
    expected = formula(small[0].double(), "outgoing", small[1], {k: w.double() for k, w in keywords(layer).items()})
    limit, recipe = LIMITS["fp8" if fp8 else torch.bfloat16], ALWAYS_FP8 if fp8 else None
    assert relative_error(inference(layer, x, mask, fp8)[corner], expected) < limit
    update_with_recipe(recipe, x, mask, [*layer.parameters()], "outgoing", 1e-5, None, in_place=InPlace("sum", 256))
    assert relative_error(x[corner].double() - small[0], expected) < limit


@pytest.mark.parametrize("frozen", ["input", "weights", "one norm"])
def test_frozen_tensors(triangle_device, frozen):
    layer = layer_for(width_for(triangle_device), device=triangle_device)
    x, mask, upstream = inputs_for(layer, 9)
    leaves, expected = {"x": x.requires_grad_()} | keywords(layer), exact_step(layer, x, mask, upstream)
    {"input": x, "weights": layer, "one norm": layer.norm_in}[frozen].requires_grad_(False)
    y = layer(x, mask)
    for _ in range(2):  # The second backward finds what the first saved unchanged.
        y.backward(upstream / 2, retain_graph=True)
    wanted = {name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}
    assert_within(wanted, {name: expected[name] for name in wanted}, LIMITS[torch.bfloat16])


def test_the_result_may_be_changed_in_place(plain_device):
    layer = layer_for(128, device=plain_device)
    inputs = inputs_for(layer, 9)
    doubled = step(layer, *inputs, forward=lambda x, mask: layer(x, mask).mul_(2))
    assert_all_equal(doubled.values(), [2 * value for value in step(layer, *inputs).values()])


def test_the_function_has_cuequivariances_arguments(plain_device):
    layer = layer_for(128, None, "incoming", plain_device, eps=0.1)
    x, mask, _ = inputs_for(layer, 9)
    parts = "norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out"
    weights = [keywords(layer)[f"{part}_{kind}"] for part in parts for kind in ("weight", "bias")]
    assert torch.equal(ql.triangle_multiplicative_update(x, "incoming", mask, *weights, 0.1, None), layer(x, mask))

    matrices = {name: weight for name, weight in keywords(layer).items() if weight.ndim == 2}
    exact = formula(x.double(), "outgoing", None, {name: weight.double() for name, weight in matrices.items()})
    assert relative_error(ql.triangle_multiplicative_update(x, **matrices), exact) < LIMITS[torch.bfloat16]


def test_precision_bfloat16_rounds_every_argument(plain_device):
    layer = layer_for(128, device=plain_device, dtype=torch.float32)
    x, mask, upstream = inputs_for(layer, 9)

    def forward(x, mask):
        return ql.triangle_multiplicative_update(x, mask=mask, **keywords(layer), precision="bfloat16")

    actual = [value.clone() for value in step(layer, x, mask, upstream, forward=forward).values()]
    expected = step(layer.bfloat16(), x.bfloat16(), mask.bfloat16(), upstream).values()
    assert [value.dtype for value in actual[:3]] == [torch.bfloat16, torch.float32, torch.float32]
    assert_all_equal([value.bfloat16() for value in actual], expected)


@pytest.mark.parametrize(
    ("recipe", "in_fp8"),
    [
        (ql.BlockScaling(triangle=True, tile_wgrad=True, pow2=False, grad_dtype=torch.float8_e5m2), True),
        (ql.BlockScaling(triangle=True, high_precision="wgrad"), True),
        (ql.BlockScaling(), False),
        (ql.BlockScaling(triangle=False), False),
        (ql.BlockScaling(triangle=True, high_precision="forward"), False),
        (ql.BlockScaling(triangle=True, high_precision="dgrad"), False),
    ],
)
def test_a_recipe_only_switches_fp8_on_or_off(plain_device, recipe, in_fp8):
    layer = layer_for(128, device=plain_device, recipe=recipe)
    inputs = inputs_for(layer, 9)
    expected = step(layer, *inputs, ql.fp8_recipe(ALWAYS_FP8, enabled=in_fp8))
    assert_all_equal(step(layer, *inputs).values(), expected.values())


@pytest.mark.parametrize("dtype", [*HIGH_PRECISION_DTYPES, torch.float64], ids=label)
@pytest.mark.parametrize("how", ["argument", "environment"])
def test_the_reference_can_be_forced(plain_device, monkeypatch, how, dtype):
    layer = layer_for(8, device=plain_device, dtype=dtype, backend="reference" if how == "argument" else "hopper")
    if how == "environment":
        monkeypatch.setenv("QUANTLIB_TRIANGLE_BACKEND", "reference")
    inputs = inputs_for(layer, 5)
    with expect_forwards():
        assert_within(step(layer, *inputs), exact_step(layer, *inputs), LIMITS.get(dtype, 1e-12))


def test_the_reference_has_second_derivatives_and_one_for_the_mask():
    layer = layer_for(3, dtype=torch.float64)
    x, mask, _ = inputs_for(layer, 2)
    assert torch.autograd.gradgradcheck(layer, (x.requires_grad_(), (mask + 0.5).double().requires_grad_()))


def test_the_meta_device():
    layer = ql.TriangleMultiplicativeUpdate(8, 4, device="meta")
    x = torch.empty(2, 5, 5, 8, device="meta")
    results = step(layer, x, None, x, ql.fp8_recipe(ALWAYS_FP8))
    assert (results["y"].shape, results["x"].shape, results["p_out_weight"].shape) == (x.shape, x.shape, (8, 4))
