"""One safetensors file, with errors that name it; `save_file` and `load_file`.

docs/reference/formats.md gives the format.
"""

import contextlib
import json
import os
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from quantlib._atomic import staged_file
from quantlib.checkpoint import limits
from quantlib.errors import UnsupportedError
from quantlib.formats import BLOCKS, MX
from quantlib.mx import E8M0
from quantlib.tensor import QuantizedTensor, mx_exponents

Device = torch.device | str | int

_DTYPES = {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class TensorFile:
    """An open file. It is not mapped, so what has been read takes no memory and survives a change to the file."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            kind = IsADirectoryError if path.is_dir() else FileNotFoundError
            raise kind(f"{path} is not a file. Check the path, or download the file again.")
        with open(path, "rb") as file:  # safetensors reports an unreadable file as a missing one.
            start = file.read(32)
        try:
            if len(start) >= 8 and (length := int.from_bytes(start[:8], "little")) > limits.HEADER_BYTES:
                raise SafetensorError(f"its header claims {length:,} bytes, and the limit is {limits.HEADER_BYTES:,}")
            self._file = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            limit = f"; the limit is {limits.TENSOR_VALUES:,} values" if "overflow" in str(error) else ""
            raise ValueError(f"{path} is not a whole safetensors file ({error}{limit}). {_advice(start)}") from None
        self.path, self.metadata = path, self._file.metadata() or {}
        self.keys: list[str] = self._file.offset_keys()
        for key in self.keys:
            limits.check_shape(f"{key} in {path}", self._file.get_slice(key).get_shape())

    def close(self) -> None:
        self._file.__exit__(None, None, None)

    def describe(self, key: str) -> Tensor:
        """A meta tensor with the stored shape and dtype."""
        entry = self._file.get_slice(key)
        if entry.get_dtype() not in _DTYPES:
            raise ValueError(f"{key} in {self.path} is {entry.get_dtype()}. Use a checkpoint of 8 bits or more.")
        return torch.empty(entry.get_shape(), dtype=_DTYPES[entry.get_dtype()], device="meta")

    def read(self, key: str, device: Device = "cpu") -> Tensor:
        try:
            tensor = self._file.get_tensor(key)
        except SafetensorError as error:
            raise OSError(f"cannot read {key} from {self.path} ({error}). Did the file change meanwhile?") from None
        # safetensors' own buffers are not aligned as PyTorch's are, and cannot be resized, which FSDP does.
        return tensor.to(torch.device(device), copy=True)


def _advice(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
        return "It looks like a pickle from torch.save, which quantlib never opens. Save it again as safetensors."
    return "It may be truncated: download or write it again."


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """Write tensors to a file. They may have any strides, and may share memory."""
    dense, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        dense[key] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    try:
        safetensors.torch.save_file(dense, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None
        raise


FORMAT = 2  # It adds MXFP8. A file without that is written in format 1, which earlier releases open.
_VERSION, _BLOCKS, _TIES, _SCALE = "quantlib.format", "quantlib.blocks", "quantlib.ties", "_scale_inv"

Stored = Tensor | QuantizedTensor


def save_file(
    tensors: Mapping[str, Tensor | QuantizedTensor],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write quantized and plain tensors to a safetensors file, bit for bit. A failure leaves the old file whole.

    Args:
        tensors: A dict from names to dense tensors and `QuantizedTensor` objects, whose scales are stored as
            `NAME_scale_inv`. Names that hold one tensor come back tied, though each is stored in full. Other views come
            back as copies.
        path: The file to write.
        metadata: A dict of strings for the file's header, which `safetensors.safe_open(path, "pt").metadata()` gives
            back. No key may start with "quantlib.".

    Raises:
        TypeError: If a name or a value has another type, or a tensor is sparse, nested or of a subclass.
        ValueError: If a tensor is on the meta device, or a name or a metadata key is reserved.
        BlockingIOError: If another process is writing the file.
    """
    _check_metadata(metadata := {} if metadata is None else metadata)
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save_file: tensors is a {type(tensors).__name__}. Pass a dict of names and tensors, and then the path. "
            "For a model, use save_fp8."
        )
    # A mapping may make its values on demand, and a new tensor could then take a freed one's address.
    tensors, flat, blocks = dict(tensors), {}, {}
    for name, value in tensors.items():
        _check_entry(name, value)
        if not isinstance(value, QuantizedTensor):
            flat[name] = value
        elif name + _SCALE in tensors:
            raise ValueError(f"save_file: {name + _SCALE!r} is where the scales of {name!r} go. Rename one of them.")
        else:
            scale = mx_exponents(value).contiguous().view(E8M0) if value._block == MX else value.scale
            flat[name], flat[name + _SCALE], blocks[name] = value.data, scale, value._block
    header = {**metadata, _VERSION: str(FORMAT if MX in blocks.values() else 1), _BLOCKS: json.dumps(blocks)}
    if ties := _find_ties(tensors):
        header[_TIES] = json.dumps(ties)
    with staged_file(Path(path)) as staging:
        write_tensors(flat, staging, header)


def _identity(value: Stored) -> Hashable:
    """A key that is equal for tied tensors, which a state dict holds as separate objects."""
    if isinstance(value, QuantizedTensor):
        return _identity(value._data), _identity(value._scale), tuple(value.shape), value._block
    if value.numel() == 0:  # It has no address.
        return id(value)
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()


def _find_ties(tensors: Mapping[str, Stored]) -> dict[str, str]:
    """A map from each later name of a tensor to its first."""
    first: dict[Hashable, str] = {}
    owners = {name: first.setdefault(_identity(value), name) for name, value in tensors.items()}
    return {name: owner for name, owner in owners.items() if name != owner}


def _check_metadata(metadata: object) -> None:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for item in metadata.items() for text in item
    ):
        raise TypeError("save_file: metadata must be a dict of strings. Turn other values into text with json.dumps.")
    if reserved := [key for key in metadata if key.startswith("quantlib.")]:
        raise ValueError(f'save_file: the metadata key {reserved[0]!r} is reserved. Drop its "quantlib." prefix.')


def _check_entry(name: object, value: object) -> None:
    if isinstance(value, QuantizedTensor) and value._block not in BLOCKS:
        raise ValueError(f"save_file: {name!r} has block {value._block}. Requantize it with one of {BLOCKS}.")
    if not isinstance(name, str):
        raise TypeError(f"save_file: the name {name!r} is not a string. Convert it with str().")
    if name == "__metadata__":
        raise ValueError("save_file: safetensors reserves the name '__metadata__'. Choose another.")
    if not isinstance(value, (Tensor, QuantizedTensor)):
        raise TypeError(
            f"save_file: {name!r} is a {type(value).__name__}, not a Tensor or a QuantizedTensor. Flatten nested "
            "dicts, and put text in `metadata`."
        )
    if isinstance(value, Tensor) and (
        type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_nested
    ):
        raise TypeError(f"save_file: {name!r} is sparse, nested or a Tensor subclass. Make it a plain dense tensor.")
    if value.device.type == "meta":
        raise ValueError(f"save_file: {name!r} is on the meta device, and has no values. Load or initialize it first.")


def load_file(path: str | os.PathLike[str], device: Device = "cpu") -> dict[str, Tensor | QuantizedTensor]:
    """Read the tensors that `save_file` wrote. Any other safetensors file gives plain tensors.

    Args:
        path: The file to read.
        device: The device on which to put the tensors.

    Returns:
        A dict from names to tensors and `QuantizedTensor` objects.

    Raises:
        ValueError: If the file is not a whole safetensors file, is damaged, or exceeds a size limit.
        UnsupportedError: If a later release wrote it in a newer format.
        OSError: If the path is missing, is a folder or cannot be read.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(f"load_file: {path} is a folder. Name a file in it, or use load_fp8 for a model.")
    with contextlib.closing(TensorFile(Path(path))) as file:
        blocks = _blocks(file)
        scales = {name + _SCALE for name in blocks}
        names = set(file.keys) - scales
        ties = _read_ties(file, names)

        def read(name: str, device: Device) -> Stored:
            return _read_quantized(file, name, blocks[name], device) if name in blocks else file.read(name, device)

        for name, owner in ties.items():
            if blocks.get(name) != blocks.get(owner) or not _same_bits(read(name, "cpu"), read(owner, "cpu")):
                raise _damaged(file, f"It ties {name!r} to {owner!r}, but they differ.")
        loaded = {name: read(name, device) for name in sorted(names - ties.keys())}
        return {name: loaded[ties.get(name, name)] for name in sorted(names)}


def _damaged(file: TensorFile, fault: str) -> ValueError:
    return ValueError(f"load_file: {file.path} is damaged, so write it again with save_file. {fault}")


def _blocks(file: TensorFile) -> dict[str, Any]:
    """The block of each QuantizedTensor in the file."""
    version = file.metadata.get(_VERSION)
    if version is None:
        return {}
    if version.isdecimal() and int(version) > FORMAT:
        raise UnsupportedError(
            f"load_file: {file.path} has format {version}, and this release reads up to {FORMAT}. Upgrade quantlib-fp8."
        )
    try:
        blocks = json.loads(file.metadata.get(_BLOCKS, ""))
    except (ValueError, RecursionError):
        blocks = None
    if version not in ("1", str(FORMAT)) or not isinstance(blocks, dict):
        raise _damaged(file, f"Its metadata has no valid {_VERSION} and {_BLOCKS}.")
    if missing := {key for name in blocks for key in (name, name + _SCALE)}.difference(file.keys):
        raise _damaged(file, f"It lacks {min(missing)!r}.")
    return blocks


def _read_ties(file: TensorFile, names: set[str]) -> dict[str, str]:
    if _VERSION not in file.metadata:
        return {}
    try:
        ties = json.loads(file.metadata.get(_TIES, "{}"))
    except (ValueError, RecursionError):
        ties = None
    if not isinstance(ties, dict) or any(not isinstance(owner, str) or owner in ties for owner in ties.values()):
        raise _damaged(file, f"Its metadata has no valid {_TIES}.")
    if missing := {*ties, *ties.values()} - names:
        raise _damaged(file, f"It lacks {min(missing)!r}.")
    return ties


def _same_bits(a: Any, b: Any) -> bool:
    if isinstance(a, QuantizedTensor):
        return a.shape == b.shape and _same_bits(a._data, b._data) and _same_bits(a._scale, b._scale)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return a.numel() == 0 or torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def _read_quantized(file: TensorFile, name: str, block: Any, device: Device) -> QuantizedTensor:
    data, scale = file.read(name, device), file.read(name + _SCALE, device)
    try:
        return QuantizedTensor.from_parts(data, scale, block)
    except (TypeError, ValueError, UnsupportedError) as error:
        raise _damaged(file, f"For {name!r}, {error}") from None
