"""Convert a Hugging Face model folder to FP8, one tensor at a time.

It stores the layers that `quantlib.save_fp8` would choose, and holds one shard in memory. It needs transformers.

The tokenizer's files and the others at the top of SOURCE are copied. Other weights, adapters and subfolders are listed
and not copied. A README or a licence that DESTINATION already has is kept.

It refuses a quantized source, a weight that holds inf or NaN, and a DESTINATION that holds a model in high precision or
tokenizer files that SOURCE lacks.
"""

import argparse
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from quantlib.checkpoint import fp8_formats, huggingface
from quantlib.checkpoint.export_plan import ExportPlan, fp8_entries, high_precision_entries, make_plan
from quantlib.checkpoint.key_mapping import find_param_refs, match, mismatch
from quantlib.checkpoint.label import Contents, write_label
from quantlib.checkpoint.model_folder import (
    CONFIG,
    INDEX,
    SHARD_BYTES,
    holds_model,
    open_weights,
    read_config,
    staged_model,
    write_shards,
)
from quantlib.checkpoint.tensor_file import TensorFile
from quantlib.cli.common import UsageError, fp8_gpu_unsupported_reason, positive
from quantlib.modules.conversion.filters import ModuleFilter
from quantlib.quantize.quantizer import BlockQuantizer

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite")
_NOT_COPIED = (*_WEIGHTS, ".gguf", ".index.json", "adapter_config.json")
# These belong to the model and replace the destination's. Any other file there, such as a README, is the user's.
_MODEL_FILES = (".json", ".jinja", ".model", ".spm", ".tiktoken", ".codes", "merges.txt", "vocab.txt")
_TOKENIZER_FILES = ("*token*.json", "chat_template.*", "*.model", "merges.txt", "vocab.*")
_WHICH_SCALES = (
    "fp32 scales lose least in quantlib.load_fp8 and transformers. For vLLM, and for SGLang on Blackwell, use "
    "--scales pow2: they round other scales to powers of two, which loses more."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        type=Path,
        help="a folder with config.json and safetensors weights in bfloat16, float16 or float32",
    )
    parser.add_argument(
        "destination", metavar="DESTINATION", type=Path, help="the folder to write; an FP8 model in it is replaced"
    )
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        help="where to quantize, with the same bytes either way (default: cuda, if the GPU has FP8)",
    )
    parser.add_argument(
        "--skip",
        metavar="GLOB",
        action="append",
        default=[],
        help="leave these layers unquantized; it must match whole parts of a name, as `down_proj` and `layers.0` do, "
        "and can be repeated",
    )
    parser.add_argument(
        "--scales",
        choices=("fp32", "pow2"),
        default="fp32",
        help=f"the kind of the weights' scales (default: fp32). {_WHICH_SCALES} Use pow2 also for a model that was "
        "trained under `BlockScaling()`.",
    )
    parser.add_argument(
        "--shard-size",
        metavar="MB",
        type=positive,
        default=SHARD_BYTES // 10**6,
        help="the size of each file; a larger tensor gets a file to itself (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    try:
        _convert(arguments)
    except (OSError, ValueError) as error:
        raise UsageError(error) from error


def _convert(arguments: argparse.Namespace) -> None:
    source, destination, device = arguments.source, arguments.destination, _choose_device(arguments.device)
    config = read_config(source)
    if destination.exists() and destination.samefile(source):
        raise UsageError(f"{destination} is the source, whose weights would be lost. Name another DESTINATION.")
    _check_old_tokenizer(source, destination)
    with open_weights(source) as files:
        stored = {key: file.describe(key) for key, file in files.items()}
        if fp8_formats.declared_quantization(config) or any(map(fp8_formats.is_fp8, stored.values())):
            raise UsageError(f"{source} is already quantized. Name the 16-bit model, or use quantlib.load_fp8.")
        contents, plan = _plan(config, source, stored, arguments.skip)
        before = sum(tensor.nbytes for tensor in stored.values())
        with tqdm(total=before, desc=f"Quantizing on {device}", unit="B", unit_scale=True) as progress:
            groups = _groups(files, plan, BlockQuantizer(pow2=arguments.scales == "pow2"), device, progress)
            with staged_model(destination, config) as staging:
                write_shards(groups, staging, arguments.shard_size * 10**6)
                faults = write_label(contents, config, staging)
                after = sum(file.stat().st_size for file in staging.glob("*.safetensors"))
                passed_over = _copy_other_files(source, staging, destination, {file.path for file in files.values()})
    print(
        f"Wrote {destination}: {len(plan.fp8):,} of {len(stored):,} tensors in FP8, "
        f"{after / 1e6:,.1f} MB from {before / 1e6:,.1f} MB."
    )
    print(f"Layers left unquantized: {fp8_formats.listing(contents.left(plan.fp8)) or 'none'}.")
    if passed_over:
        print(f"Not copied: {', '.join(passed_over)}.")
    if arguments.scales == "fp32" and not faults:
        print(_WHICH_SCALES)
    for caution in plan.cautions + faults:
        print(f"Note: {caution}", file=sys.stderr)


def _check_old_tokenizer(source: Path, destination: Path) -> None:
    old = (
        {path.name for glob in _TOKENIZER_FILES for path in destination.glob(glob)} if holds_model(destination) else ()
    )
    if stale := sorted(name for name in old if not (source / name).exists()):
        raise UsageError(
            f"{destination} has {', '.join(stale)} from its old model, which would change the new one's tokenizer. "
            "Move them away, or name another DESTINATION."
        )


def _choose_device(requested: str | None) -> str:
    if requested == "cpu":
        return "cpu"
    reason = fp8_gpu_unsupported_reason()
    if reason and requested:
        raise UsageError(f"quantizing on cuda {reason}. Use --device cpu, which writes the same bytes.")
    return "cpu" if reason else "cuda"


def _plan(
    config: dict[str, Any], source: Path, stored: Mapping[str, Tensor], globs: list[str]
) -> tuple[Contents, ExportPlan]:
    model = huggingface.empty_model(config, source / CONFIG, len(stored))
    param_refs = find_param_refs("quantize", model)
    found = match(model, param_refs, stored)
    if found.missing:
        raise UsageError(f"{mismatch(found)} Check that {source / CONFIG} belongs to these weights.")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            skipped = ModuleFilter("--skip", model, None, globs).skipped
        except UserWarning as warning:
            raise UsageError(f"{warning} Name whole parts, as in down_proj or layers.0.") from None
    plan = make_plan(contents := Contents(model, param_refs, stored, found.mappings), skipped)
    if found.unexpected:
        plan.cautions.append(f"{mismatch(found)} They are copied as they are, so load_fp8 needs strict=False.")
    return contents, plan


def _groups(
    files: Mapping[str, TensorFile], plan: ExportPlan, quantizer: BlockQuantizer, device: str, progress: tqdm
) -> Iterator[dict[str, Tensor]]:
    for key, file in files.items():
        tensor = file.read(key, device if key in plan.fp8 else "cpu")
        yield fp8_entries(key, tensor, quantizer) if key in plan.fp8 else high_precision_entries(key, tensor)
        progress.update(tensor.nbytes)


def _copy_other_files(source: Path, staging: Path, destination: Path, converted: set[Path]) -> list[str]:
    """Returns what a user might miss."""
    passed_over = []
    for path in sorted(source.iterdir()):
        name = path.name
        if name.startswith(".") or name in (CONFIG, INDEX) or path in converted:
            continue
        if name.endswith(_NOT_COPIED):
            passed_over.append(name)
        elif path.is_file() and (name.endswith(_MODEL_FILES) or not (destination / name).exists()):
            shutil.copyfile(path, staging / name)
        elif path.resolve() != destination.resolve():
            passed_over.append(f"{name} (already there)" if path.is_file() else f"{name}/")
    return passed_over
