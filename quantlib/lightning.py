"""A precision plugin for Lightning's `Trainer` and `Fabric`."""

import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from quantlib.errors import UnsupportedError
from quantlib.modules.conversion.api import convert
from quantlib.modules.conversion.filters import RecipeChoice
from quantlib.modules.conversion.layers import NothingToConvertError
from quantlib.modules.conversion.report import ConversionReport
from quantlib.modules.conversion.trainer import convert_and_bind
from quantlib.recipes.recipe import check_recipe

__all__ = ["FP8Precision"]

_PRECISIONS = "bf16-mixed", "bf16-true", "32-true"
_DEEPSPEED = (
    "FP8Precision cannot replace DeepSpeed's own precision plugin, which runs its backward and its optimizer. Leave it "
    "out of `plugins`, and call quantlib.convert(model, quantlib.BlockScaling()) yourself."
)


def _installed(*packages: str) -> list[Any]:
    found = (name for name in packages if importlib.util.find_spec(name.partition(".")[0]))
    return [importlib.import_module(name) for name in found]


# Lightning is published under several names. Each has its own copy of every class, and takes only its own as plugins.
_TRAINERS = _installed("lightning.pytorch", "pytorch_lightning")
_FABRICS = _installed("lightning.fabric", "lightning_fabric")
if not _FABRICS:
    raise ModuleNotFoundError("quantlib.lightning needs Lightning. Run: pip install lightning", name="lightning")
_BASES: Any = [package.plugins.Precision for package in (*_TRAINERS, *_FABRICS)]


class FP8Precision(*_BASES):  # type: ignore[misc]
    """A plugin for `Trainer(plugins=...)` and `Fabric(plugins=...)` that converts the model and runs it in FP8.

    It serves both `lightning` and `pytorch_lightning`. The model is converted in place, after `configure_model` and
    before DDP wraps it. Its parameters stay the same objects, and checkpoints are those of the stock model. Rank 0
    prints the report. A model with no layer to convert stays as it is, with a warning.

    Args:
        recipe: As for `convert`, but every converted layer gets one. None keeps what is bound, as on frozen layers,
            and gives the rest the same, or else `BlockScaling()`.
        precision: Lightning's precision for all that is not FP8: "bf16-mixed", "bf16-true" or "32-true".
        device: Autocast's device type under Fabric. By default "cuda" if there is a GPU, and else "cpu". A `Trainer`
            uses its own.
        **options: The other arguments of `convert`, such as `skip` and `fuse`.

    Attributes:
        report: The report of the model that was converted last, or None before then.

    Raises:
        ValueError: If `precision` is none of those three.
        TypeError: If `recipe` has another type, or `convert` has no such option.
        UnsupportedError: On use with Lightning's DeepSpeed strategy, which needs its own plugin.
    """

    def __init__(
        self, recipe: RecipeChoice = None, *, precision: str = "bf16-mixed", device: str | None = None, **options: Any
    ) -> None:
        if precision not in _PRECISIONS:
            raise ValueError(f'FP8Precision: precision is {precision!r}. Use "bf16-mixed", "bf16-true" or "32-true".')
        if not isinstance(recipe, Mapping):
            check_recipe("FP8Precision", recipe)
        known = list(inspect.signature(convert).parameters)[2:]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"FP8Precision: convert has no option {unknown[0]!r}. It takes {', '.join(known)}.")
        super().__init__()
        self.recipe, self.precision, self.device, self.options = recipe, precision, device, options
        self.report: ConversionReport | None = None
        self.teardown()

    def _stock_plugin(self, package: Any, device: str) -> Any:
        if self.precision == "bf16-mixed":
            return package.plugins.MixedPrecision(self.precision, device)
        return (
            package.plugins.Precision() if self.precision == "32-true" else package.plugins.HalfPrecision("bf16-true")
        )

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        """Follow a `Trainer`, whose plugins differ from Fabric's in their arguments. Fabric never calls this."""
        packages = {package.LightningModule: package for package in _TRAINERS}
        module: Any = next(part for part in model.modules() if isinstance(part, tuple(packages)))
        package = next(package for kind, package in packages.items() if isinstance(module, kind))
        if isinstance(strategy := module.trainer.strategy, package.strategies.DeepSpeedStrategy):
            raise UnsupportedError(_DEEPSPEED)
        self._stock = self._stock_plugin(package, strategy.root_device.type)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        """Follow Fabric, until a `Trainer` connects."""
        self._stock = self._stock_plugin(_FABRICS[0], self.device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Convert the model in place. A `Trainer` calls this on each `fit`, `validate`, `test` and `predict`."""
        module = self._stock.convert_module(module)
        try:
            report = convert_and_bind(module, self.recipe, **self.options)
        except NothingToConvertError as error:  # Fabric sets up every model with one plugin, convolutional ones too.
            warnings.warn(f"FP8Precision leaves this model out of FP8. {error}", stacklevel=2)
            return module
        if report != self.report:
            _FABRICS[0].utilities.rank_zero_only(print)(report)
        self.report = report
        return module

    # The rest is the stock plugin's. A base class may belong to the other package, and would then skip clipping.

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.module_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._stock.forward_context()

    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._stock.convert_output(data)

    def pre_backward(self, tensor: Tensor, module: nn.Module | None) -> Any:
        if any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__):
            raise UnsupportedError(_DEEPSPEED)
        return self._stock.pre_backward(tensor, module)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        self._stock.backward(*args, **kwargs)

    def post_backward(self, tensor: Tensor, module: nn.Module | None) -> Any:
        return self._stock.post_backward(tensor, module)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock.optimizer_step(*args, **kwargs)

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        self._stock.clip_gradients(*args, **kwargs)
