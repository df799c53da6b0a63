"""`convert` on the triangle updates of Boltz, OpenFold3 and Protenix themselves, which `make accuracy` installs."""

import copy
import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import quantlib as ql
from tests.support.data import assert_all_equal, relative_error
from tests.support.training import notes
from tests.support.triangle import LIMITS, assert_within, randomized, step

pytestmark = pytest.mark.slow

DIM, N = 128, 11
FOLDER = str(Path(sys.prefix) / "folding")
OPENFOLD = "openfold3.core.model.layers.triangular_multiplicative_update"
# The module, the name of its classes less their direction, and their arguments.
IN_PLACE = {
    "OpenFold": (OPENFOLD, "TriangleMultiplication", (DIM, 64)),
    "fused OpenFold": (OPENFOLD, "FusedTriangleMultiplication", (DIM, 64)),
    "Protenix": ("protenix.model.triangular.triangular", "TriangleMultiplication", (DIM, DIM)),
}
KINDS = IN_PLACE | {"Boltz": ("boltz.model.layers.triangular_mult", "TriangleMultiplication", (DIM,))}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=["Outgoing", "Incoming"])
def stock(request, kind, plain_device):
    module, name, arguments = KINDS[kind]
    if FOLDER not in sys.path:
        sys.path.append(FOLDER)  # Last, since Protenix installs a package named `tests`.
    if not importlib.util.find_spec(package := module.partition(".")[0]):
        pytest.skip(f"{package} is not installed. `make accuracy` installs it where .ci/folding.txt and pip allow.")
    with mock.patch.dict("os.environ", LAYERNORM_TYPE="torch"):  # Protenix's own norm needs a CUDA compiler.
        layer = getattr(importlib.import_module(module), name + request.param)(*arguments)
    return randomized(layer).to(plain_device)


@pytest.fixture
def converted(stock):
    layer = copy.deepcopy(stock)
    ql.convert(layer)  # It raises, with the reason, if it leaves the layer.
    return layer


@pytest.fixture
def inputs(plain_device):
    z, upstream = torch.randn(2, 2, N, N, DIM, device=plain_device)
    return z, torch.rand(2, N, N, device=plain_device).lt(0.8).float(), upstream


@each_kind
def test_the_report_has_one_fused_layer_and_revert_undoes_it(stock, kind, inputs):
    model, expected = torch.nn.ModuleDict({"pair": copy.deepcopy(stock)}), step(stock, *inputs)
    report = ql.convert(model, ql.BlockScaling(triangle=True))
    assert not notes(report)
    ((line,), layer) = report.layers, model["pair"]
    assert (line.name, line.shape, line.fp8) == ("pair", (DIM, KINDS[kind][2][-1]), True)
    assert line.note.startswith("fused triangle update")
    assert isinstance(layer, type(stock))
    assert list(layer.state_dict()) == list(stock.state_dict())
    assert 0.02 < relative_error(layer(*inputs[:2]), expected["y"]) < LIMITS["fp8"]
    ql.revert(model)
    assert type(layer) is type(stock)
    assert_all_equal(step(layer, *inputs).values(), expected.values())


@each_kind
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, "fp8"], ids=str)
def test_values_and_gradients(stock, converted, inputs, precision):
    expected, device = step(stock, *inputs), inputs[0].device.type
    with torch.autocast(device, torch.bfloat16, enabled=precision != torch.float32):
        actual = step(converted, *inputs, ql.fp8_recipe(ql.BlockScaling(triangle=True), enabled=precision == "fp8"))
    # In FP8, the gradients of the norms have so few elements that their errors scatter around 4%.
    assert_within(actual, expected, 0.065 if precision == "fp8" else LIMITS[precision])


@pytest.mark.parametrize("kind", IN_PLACE)
@pytest.mark.parametrize(("safe", "add"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("masked", "chunk"), [(True, 4), (False, 256)])
@torch.no_grad()
def test_the_in_place_flags(stock, converted, inputs, safe, add, masked, chunk):
    z, mask = inputs[0], inputs[1] if masked else None
    options = {"inplace_safe": safe, "_add_with_inplace": add, "_inplace_chunk_size": chunk}
    theirs, ours = z.clone(), z.clone()
    expected, actual = stock(theirs, mask, **options), converted(ours, mask, **options)
    assert relative_error(actual, expected) < LIMITS[torch.float32]
    assert (actual is ours) == (expected is theirs)
    assert relative_error(ours, theirs) < LIMITS[torch.float32]
