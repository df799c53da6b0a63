"""The files of a Hugging Face model folder: its JSON, and its weights in one file or in shards."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor

from quantlib.checkpoint.atomic import awaits, folder_draft
from quantlib.checkpoint.layout import check_config
from quantlib.checkpoint.storage import TensorFile, write_tensors
from quantlib.errors import UnsupportedError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9

_WEIGHT_FILES = re.compile(r"model\.safetensors(\.index\.json)?|model(\.safetensors)?-\d+-of-\d+\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold one JSON object, {{...}}. Correct it, or download it again.")
    return document


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ValueError(f"{key!r} has two values")
        members[key] = value
    return members


def write_json(document: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Name the folder that holds {CONFIG} and the weights.")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder. For a model on the Hugging Face Hub, pass the folder that "
            f"huggingface_hub.snapshot_download({folder.as_posix()!r}) returns."
        )
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}. Name the folder of a whole model, not of an adapter.")
    return read_json(folder / CONFIG)


@contextlib.contextmanager
def open_weights(folder: Path) -> Iterator[dict[str, TensorFile]]:
    """Yields the open file of each stored tensor."""
    index = _read_index(folder)
    with contextlib.ExitStack() as stack:
        files: dict[str, TensorFile] = {}
        for name in sorted(set(index.values())) or [WEIGHTS]:
            file = stack.enter_context(contextlib.closing(TensorFile(folder / name)))
            for key in file.keys:
                if key not in files or index.get(key) == name:
                    files[key] = file
        if lost := [key for key in index if key not in files]:
            raise ValueError(
                f"{folder / INDEX} lists {lost[0]}, which {index[lost[0]]} does not hold. The index and the shards "
                "are of different checkpoints: download or write the folder again."
            )
        yield files


def _read_index(folder: Path) -> dict[str, str]:
    """The shard of each key. It is empty for a single file, which transformers too prefers to an index."""
    if (folder / WEIGHTS).exists():
        return {}
    if not (folder / INDEX).is_file():
        advice = "Download the weights too."
        if pickles := [name for name in sorted(os.listdir(folder)) if name.endswith(_PICKLES)]:
            advice = (
                f"{pickles[0]} is a pickle, which quantlib never opens. If you trust it, load the model with "
                "transformers' from_pretrained, and write it as safetensors with save_pretrained."
            )
        raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}. {advice}")
    index = read_json(folder / INDEX).get("weight_map")
    if not index or not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise ValueError(f'{folder / INDEX} needs a "weight_map" from tensor names to file names. Download it again.')
    for name in set(index.values()):
        # By name and not by where it leads, since Hugging Face's cache links each file to a blob elsewhere.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise ValueError(
                f"{folder / INDEX} points outside its folder, to {name!r}. Move the shard in, and name it so."
            )
    return index


def holds_model(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


def _declares_fp8(config: dict[str, Any], path: Path) -> bool:
    try:
        check_config(config, path)
    except (ValueError, UnsupportedError):
        return False
    return True


def _check_replaceable(folder: Path, config: dict[str, Any], shards: set[str]) -> None:
    """An FP8 model can be made again, but the weights that it is made from cannot."""
    old = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    files = [path for path in folder.glob("*.safetensors") if path.name in shards or _WEIGHT_FILES.fullmatch(path.name)]
    # A first write that was killed leaves weights without a config.
    if files and not _declares_fp8(old, folder / CONFIG) and not awaits(folder, CONFIG):
        raise FileExistsError(
            f"{folder} holds a model that is not quantized to blockwise FP8, which would be lost. Name another folder."
        )
    if not files and "model_type" not in old and not old.keys() <= config.keys():
        raise FileExistsError(
            f"{folder / CONFIG} is not a model's, and would be lost. Move it, or name another folder."
        )


def _indexed_shards(folder: Path) -> set[str]:
    try:
        return {name for name in _read_index(folder).values() if name.endswith(".safetensors")}
    except (OSError, ValueError):  # No model, or a damaged one.
        return set()


@contextlib.contextmanager
def write_model(
    folder: Path, config: dict[str, Any], groups: Iterable[dict[str, Tensor]], shard_bytes: int
) -> Iterator[Path]:
    """Replace the model in `folder`, all at once. Yields the draft, after the weights, for any more files."""
    shards = _indexed_shards(folder)
    _check_replaceable(folder, config, shards)
    with folder_draft(folder, lambda name: name in shards or _WEIGHT_FILES.fullmatch(name), last=CONFIG) as draft:
        write_json(config, draft / CONFIG)
        _write_shards(groups, draft, shard_bytes)
        yield draft


def _write_shards(groups: Iterable[dict[str, Tensor]], draft: Path, shard_bytes: int) -> None:
    """It holds one shard at a time, and keeps the tensors of a group in one shard."""
    numbers: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    count, held, total = 1, 0, 0
    for group in groups:
        size = sum(tensor.nbytes for tensor in group.values())
        if shard and held + size > shard_bytes:
            write_tensors(shard, draft / str(count), {})
            shard, count, held = {}, count + 1, 0
        shard.update((key, tensor.cpu()) for key, tensor in group.items())
        numbers.update(dict.fromkeys(group, count))
        held, total = held + size, total + size
    write_tensors(shard, draft / (WEIGHTS if count == 1 else str(count)), {})
    if count > 1:
        names = {number: f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)}
        for number, name in names.items():
            os.rename(draft / str(number), draft / name)
        weight_map = {key: names[numbers[key]] for key in sorted(numbers)}
        write_json({"metadata": {"total_size": total}, "weight_map": weight_map}, draft / INDEX)
