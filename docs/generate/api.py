"""The API page, from the docstrings."""

import re
from collections import Counter

import quantlib
from docs.generate.docstrings import Entry, read_object, read_source
from docs.generate.markdown import CODE, blocks, table
from quantlib.checkpoint.load import LoadReport
from quantlib.matmul.dispatch import Explanation
from quantlib.modules.conversion.report import ConversionReport, LayerReport
from quantlib.modules.numerics.table import NumericsReport
from quantlib.modules.token_log_probs import TokenLogProbs
from quantlib.quantize.grouped.op import GroupedTensor

# A name with a dot is in a module that imports its framework.
_TASKS = {
    "Converting a model": "convert convert_trainer freeze revert quantize_once ConversionReport LayerReport",
    "Recipes": "fp8_recipe bind_recipe BlockScaling MXScaling RowScaling TensorScaling Recipe",
    "Layers": "Linear linear GroupedLinear GatedMLP RMSNormLinear RMSNormMLP",
    "Losses": "cross_entropy linear_cross_entropy LinearCrossEntropy token_log_probs TokenLogProbs",
    "Triangle update": "TriangleMultiplicativeUpdate triangle_multiplicative_update",
    "Checkpoints": "load_fp8 LoadReport save_fp8 save_file load_file",
    "Several GPUs": "AllGatherGemm GemmReduceScatter VocabParallel ExpertParallel",
    "Frameworks": "lightning.FP8Precision torchtitan.FP8Transform",
    "Diagnosis": "numerics_report NumericsReport UnsupportedError",
    "Quantizing": (
        "QuantizedTensor Quantizer SubchannelQuantizer BlockQuantizer MXQuantizer RowQuantizer TensorQuantizer "
        "SharedScaleQuantizer"
    ),
    "GEMMs": "gemm explain_gemm Explanation Bias Gelu DGelu BiasGrad Accumulate",
    "Grouped GEMMs": "grouped_gemm quantize_groups GroupedTensor",
}
# What public functions return. These are not attributes of `quantlib`.
_RESULTS = {
    kind.__name__: kind
    for kind in (ConversionReport, Explanation, GroupedTensor, LayerReport, LoadReport, NumericsReport, TokenLogProbs)
}
_NOT_CALLED = {*_RESULTS, "QuantizedTensor", "UnsupportedError"}
_WIDTH = 100

_INTRODUCTION = """\
# API

<!-- Generated from the docstrings by `python -m docs.generate`. -->

These names are attributes of `quantlib`, except for the framework classes and the types that functions only return.
All else in the package is private, apart from `quantlib.__version__`.

"High precision" means a layer's own dtype: float32, bfloat16 or float16. "dgrad" and "wgrad" are the GEMMs for the
gradients of a layer's input and of its weight."""


def _read(name: str) -> Entry:
    if "." in name:
        return read_source(name)
    return read_object(_RESULTS.get(name) or getattr(quantlib, name), called=name not in _NOT_CALLED)


def entries() -> dict[str, list[Entry]]:
    """The entries of each task."""
    return {task: [_read(name) for name in names.split()] for task, names in _TASKS.items()}


def _anchors(names: list[str]) -> dict[str, str]:
    """GitHub lowers a heading's case, and numbers a repeat, such as `linear` after `Linear`."""
    anchors, seen = {}, Counter[str]()
    for name in names:
        anchor = name.lower()
        anchors[name] = f"#{anchor}-{seen[anchor]}" if seen[anchor] else f"#{anchor}"
        seen[anchor] += 1
    return anchors


def _signature(entry: Entry) -> list[str]:
    if entry.parameters is None:
        return []
    call = f"{entry.path}({', '.join(entry.parameters)})"
    if len(call) > _WIDTH:
        call = "\n".join([f"{entry.path}(", *(f"    {parameter}," for parameter in entry.parameters), ")"])
    return [f"```text\n{call}\n```"]


def _linked(text: str, links: dict[str, str]) -> str:
    """Link the first mention of each of `links`, which is then removed from them."""

    def link(code: re.Match[str]) -> str:
        anchor = links.pop(code[0].strip("`").removesuffix("()"), None)
        return code[0] if anchor is None else f"[{code[0]}]({anchor})"

    return text if text.startswith("```") else CODE.sub(link, text)


def _body(entry: Entry, links: dict[str, str]) -> list[str]:
    docstring = entry.docstring
    parts = [*_signature(entry), *(_linked(block, links) for block in blocks(docstring.description))]
    for section, text in docstring.sections.items():
        if section == "Returns":
            parts.append(f"**Returns:** {_linked(' '.join(blocks(text)), links)}")
            continue
        items = [(name, "\n".join(blocks(text)).replace("\n", "\n  ")) for name, text in docstring.items(section)]
        parts.append(f"**{'Arguments' if section == 'Args' else section}:**")
        parts.append("\n".join(f"- `{name}`: {_linked(text, links)}" for name, text in items))
    return parts


def page() -> str:
    tasks = entries()
    anchors = _anchors([entry.name for group in tasks.values() for entry in group])
    index = [(task, ", ".join(f"[`{e.name}`]({anchors[e.name]})" for e in group)) for task, group in tasks.items()]
    parts = [_INTRODUCTION, table(("Task", "Names"), index)]
    for task, group in tasks.items():
        parts.append(f"## {task}")
        for entry in group:
            links = {name: anchor for name, anchor in anchors.items() if name != entry.name}
            parts += [f"### `{entry.name}`", *_body(entry, links)]
            for member in entry.members:
                parts += [f"#### `{member.name}`", *_body(member, links)]
    return "\n\n".join(parts) + "\n"
