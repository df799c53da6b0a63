"""What both losses refuse."""

import pytest
import torch

import quantlib as ql
from quantlib.target import Target
from tests.support.process import python
from tests.support.targets import A100, pretend

LOSSES = {
    "cross_entropy": ql.cross_entropy,
    "head": lambda x, target, **options: ql.linear_cross_entropy(x, torch.ones(5, 5), target, **options),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
X, TARGET = torch.ones(3, 5, requires_grad=True), torch.tensor([0, 4, -100])


@each_loss
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.double()}, TypeError, "is torch.float64, but must be float32"),
        ({"target": TARGET.float()}, TypeError, "integer class indices. For class probabilities"),
        ({"target": [0, 4, 1]}, TypeError, "target is a list"),
        ({"target": TARGET[:2]}, ValueError, r"target has shape \(2,\).*needs \(3,\)"),
        ({"target": TARGET.to("meta")}, ValueError, "target is on meta"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ({"ignore_index": None}, TypeError, "ignore_index is None"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5, but must be from 0 to 1"),
        ({"label_smoothing": torch.tensor(0.1)}, TypeError, "Pass a float"),
        ({"softcap": 0}, ValueError, "Pass None for no softcap"),
        ({"softcap": float("inf")}, ValueError, "softcap is inf"),
        ({"z_loss": float("nan")}, ValueError, "z_loss is nan"),
        ({"class_weight": torch.ones(4)}, ValueError, r"shape \(4,\), but needs \(5,\)"),
        ({"class_weight": [1.0] * 5}, TypeError, "class_weight is a list"),
        ({"class_weight": torch.ones(5, requires_grad=True)}, ql.UnsupportedError, "class_weight requires grad"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(loss, arguments, error, message):
    arguments = {"x": X, "target": TARGET} | arguments
    with pytest.raises(error, match=message):
        loss(arguments.pop("x"), arguments.pop("target"), **arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ql.cross_entropy(X[:, :0], TARGET), ValueError, "there are 0 classes"),
        (lambda: ql.cross_entropy(X[0, 0], TARGET[0]), ValueError, "logits is a scalar"),
        (lambda: ql.cross_entropy(X, TARGET, inplace=1), TypeError, "inplace is 1"),
        (lambda: ql.linear_cross_entropy(X, torch.ones(5, 4), TARGET), ValueError, r"not \(3, 5\) and \(5, 4\)"),
        (lambda: ql.linear_cross_entropy(X, X.bfloat16(), TARGET), TypeError, "use autocast"),
        (lambda: ql.linear_cross_entropy(X[0], X, TARGET[0], shift=True), ValueError, "needs a sequence axis"),
        (lambda: ql.LinearCrossEntropy(5, 5, workspace_bytes=1e9), TypeError, "workspace_bytes is 1000000000.0"),
        (lambda: ql.LinearCrossEntropy(5, 5, shift=2), TypeError, "shift is 2"),
        (lambda: ql.BlockScaling(head="no"), TypeError, "head is 'no'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_of_one_loss(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each_loss
@pytest.mark.parametrize("bad", [5, -1, 2**32])
@pytest.mark.parametrize("loss_device", ["cpu", "interpreter"], indirect=True)
@pytest.mark.usefixtures("loss_device")
def test_a_label_out_of_range(loss, bad):
    with pytest.raises(ValueError, match=rf"a label is {bad}, but must be from 0 to 4, or ignore_index \(-100\)"):
        loss(X, torch.tensor([0, bad, -100]))


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cross_entropy(x, target + 5)", "linear_cross_entropy(x, x, target - 1)"])
def test_a_label_out_of_range_trips_an_assert_on_the_gpu(call):
    """In a process of its own, since the assert ends the CUDA context."""
    script = f"""if True:
        import os, torch, quantlib as ql
        os.dup2(1, 2)
        x, target = torch.ones(5, 5, device="cuda"), torch.zeros(5, dtype=torch.long, device="cuda")
        try:
            print("loss", float(ql.{call}), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)"""
    output = python("-c", script)
    assert "device-side assert" in output
    assert "each label must be from 0 to 4" in output


@each_loss
def test_double_backward(loss):
    with pytest.raises(ql.UnsupportedError, match="double backward"):
        torch.autograd.grad(loss(X, TARGET), X, create_graph=True)


@each_loss
def test_an_unsupported_gpu(loss):
    with (
        pretend(Target("nvidia", "sm_75", "T4")),
        pytest.raises(ql.UnsupportedError, match=r"not T4\. Use F.cross_ent"),
    ):
        loss(X, TARGET)


def test_a_gpu_without_fp8_is_told_how_to_run_the_head():
    with (
        pretend(A100),
        ql.fp8_recipe(),
        pytest.raises(ql.UnsupportedError, match=r"not A100.*BlockScaling\(head=False"),
    ):
        LOSSES["head"](X, TARGET)
