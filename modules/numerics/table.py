"""What `numerics_report` measured, as data and as a table."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantlib._table import format_table
from quantlib.modules.numerics.probe import TENSORS, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = ("layer", "tensor", "product", "SNR, dB", "flushed", "scales")
_RIGHT_ALIGNED = (_HEADINGS.index("SNR, dB"), _HEADINGS.index("flushed"))


def worst_first(row: Row) -> tuple[float, float]:
    if row["non_finite"]:
        return -math.inf, 0.0  # These keep the model's order, which shows where an overflow starts.
    return math.inf if row["snr_db"] is None else row["snr_db"], -row["flushed"]


@dataclass(frozen=True, repr=False)
class NumericsReport:
    """The result of `numerics_report`. It prints as `table()`.

    Attributes:
        rows: A list with a dict for each quantized operand of each layer under each recipe, the worst first. JSON can
            hold it. The keys are:
            - "layer" and "recipe": the layer's name and the recipe's label.
            - "tensor": "input", "weight" or "gradient".
            - "product": the GEMM that reads the operand, which is "forward", "dgrad" or "wgrad".
            - "snr_db": the signal-to-noise ratio, `10 * log10(sum(x^2) / sum((dequantized - x)^2))`. It is None if
              there is no error, or if a value is inf or NaN.
            - "flushed": the fraction of the nonzero values that become zero.
            - "scale_min" and "scale_max": the extreme scales of blocks with a nonzero value, or None if there is no
              such block.
            - "values" and "non_finite": how many values were seen, and how many were inf or NaN. Blocks with those
              count in neither "flushed" nor the scales.
        omitted: A dict from the name of each layer that is not measured in full to the reason.
    """

    rows: list[Row]
    omitted: dict[str, str]
    _layers: tuple[str, ...]  # in the model's order
    _labels: tuple[str, ...]
    _backward: bool

    def table(self, layers: int | None = 5) -> str:
        """Format each recipe's worst layers as text. A layer is listed by its operand with the lowest SNR.

        Args:
            layers: How many layers to list for each recipe, or None for all.

        Returns:
            The text.

        Raises:
            ValueError: If `layers` is neither a positive int nor None.
        """
        if layers is not None and (type(layers) is not int or layers < 1):
            raise ValueError(f"table: layers is {layers!r}. Pass a positive number of layers, or None for all.")
        passes = "forward and backward" if self._backward else "forward only: `run` gave no loss with a gradient"
        lines = [f"Measured {len(self._layers)} layer{'s' * (len(self._layers) != 1)}, {passes}."]
        for label in self._labels:
            lines += ["", *_section(label, [row for row in self.rows if row["recipe"] == label], layers)]
        if self.omitted:
            lines += ["", "Not measured:", *_omissions(self.omitted)]
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Plot each tensor's SNR, flushed fraction and range of scales, with the layers in the model's order.

        Returns:
            A pyplot figure.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        try:
            import matplotlib.pyplot  # noqa: F401
        except ImportError as error:
            raise ImportError(
                "plot: matplotlib is not installed. Run `pip install matplotlib`, or use table() or rows."
            ) from error
        from quantlib.modules.numerics.plot import plot

        return plot(self.rows, self._layers, self._labels)

    def __repr__(self) -> str:
        return self.table()


def _name(layer: str) -> str:
    return layer or "(the model itself)"


def _section(label: str, rows: list[Row], limit: int | None) -> list[str]:
    if not rows:
        return [f"{label}: it quantizes none of the tensors that were seen."]
    worst: dict[str, Row] = {}
    for row in rows:
        worst.setdefault(row["layer"], row)
    cells = [_HEADINGS, *map(_cells, list(worst.values())[:limit])]
    lines = format_table(cells, right=_RIGHT_ALIGNED)
    if hidden := len(worst) - len(cells) + 1:
        lines.append(f"  and {hidden} more, which table(None) lists")
    if (most := max(rows, key=lambda row: row["flushed"]))["flushed"]:
        place = f"the {most['tensor']} of {_name(most['layer'])} in {most['product']}"
        lines.append(f"  Most flushed: {_share(most['flushed'])}, {place}")
    return [f"{label}: {_medians(rows)}", *lines]


def _medians(rows: list[Row]) -> str:
    medians = [
        f"{tensor} {statistics.median(ratios):.1f}"
        for tensor in TENSORS
        if (ratios := [row["snr_db"] for row in rows if row["tensor"] == tensor and row["snr_db"] is not None])
    ]
    return f"median SNR in dB: {', '.join(medians) or 'none'}"


def _cells(row: Row) -> tuple[str, ...]:
    snr = "inf or NaN" if row["non_finite"] else "exact" if row["snr_db"] is None else f"{row['snr_db']:.1f}"
    extremes = [f"2^{round(math.log2(row[end]), 1) + 0:g}" for end in ("scale_min", "scale_max") if row[end]]
    scales = " to ".join(dict.fromkeys(extremes)) or "none"
    return _name(row["layer"]), row["tensor"], row["product"], snr, _share(row["flushed"]), scales


def _share(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def _omissions(omitted: dict[str, str]) -> list[str]:
    by_reason = defaultdict(list)
    for layer, reason in omitted.items():
        by_reason[reason].append(_name(layer))
    return [
        f"  {first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in by_reason.items()
    ]
