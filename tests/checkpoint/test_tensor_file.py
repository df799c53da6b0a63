"""`save_file` and `load_file`."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import safe_open

import quantlib as ql
from quantlib.checkpoint.tensor_file import load_file, save_file
from quantlib.formats import BLOCKS, E4M3, E5M2
from tests.support.data import TILES, varied

KINDS = ql.SubchannelQuantizer, ql.BlockQuantizer, ql.RowQuantizer, ql.TensorQuantizer, ql.MXQuantizer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.safetensors"


def bits(tensor):
    return (
        tensor.dtype,
        tuple(tensor.shape),
        tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist(),
    )


def test_every_release_opens_format_1():
    """Never write this file again: a new format gets a new file."""
    loaded = load_file(Path(__file__).with_name("format_1.safetensors"))
    assert loaded.pop("plain").tolist() == [1.5, -2]
    assert {name: (q.block, q.dtype, q.scale.tolist()) for name, q in loaded.items()} == {
        "subchannel": ((1, 128), E4M3, [[2, 3], [0.25, 5]]),
        "tile": ((128, 128), E4M3, [[0.5], [7]]),
        "row": ((1, 2), E5M2, [[2], [10]]),
        "tensor": ((2, 2), E4M3, [[1.5]]),
    }
    assert {name: q.dequantize().tolist() for name, q in loaded.items()} == {
        "subchannel": [[2, *[0] * 128, -6], [*[0] * 127, 112, 2.5, 0]],
        "tile": [[0.5, 0], *[[0, 0]] * 126, [0, 224], [0, 3.5], [-14, 0]],
        "row": [[[2, -114688]], [[30, 2.5]]],
        "tensor": [[1.5, 3], [-4.5, 6]],
    }


def test_every_release_from_mxfp8_on_opens_format_2():
    (q,) = load_file(Path(__file__).with_name("format_2.safetensors")).values()
    assert (q.block, q.dtype, q.scale.tolist()) == ((1, 32), E4M3, [[2, 0.5], [2.0**-127, 8]])
    assert q.data.float().tolist() == [[1, *[0] * 31, -6], [*[0] * 31, 448, 2.5]]


def test_mxfp8_has_a_byte_for_each_scale_and_a_format_that_earlier_releases_refuse(path):
    q = ql.MXQuantizer().quantize(varied(130, 200))
    save_file({"w": q, "tied": q}, path)
    scale = safetensors.torch.load_file(path)["w_scale_inv"]
    assert (scale.dtype, scale.float().tolist()) == (torch.float8_e8m0fnu, q.scale.tolist())
    assert safe_open(path, "pt").metadata()["quantlib.format"] == "2"
    assert tied_names(load_file(path)) == [["tied", "w"]]


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_tensors_return_bit_for_bit(kind, path, plain_device):
    x = varied(130, 200, device=plain_device)
    poisoned = x.index_fill(0, torch.tensor([129], device=plain_device), torch.inf)
    inputs = x, poisoned, x.view(2, 65, 200), x[0], x[0, 0], x[:0], x[:, :0], x[:128, :128], x[:1, :128]
    inputs += x[:3, :32], x * 0, x * 2.0**-130
    tensors = {
        f"{index} {dtype}": kind(dtype=dtype, pow2=kind is ql.MXQuantizer).quantize(value)
        for index, value in enumerate(inputs)
        for dtype in (E4M3, E5M2)
    }
    save_file(tensors, path)
    loaded = load_file(path, plain_device)
    assert loaded.keys() == tensors.keys()
    for name, q in tensors.items():
        back = loaded[name]
        assert (back._block, back.device) == (q._block, q.device)
        assert (bits(back.data), bits(back.scale)) == (bits(q.data), bits(q.scale))


def test_the_kinds_above_are_all_that_there_are():
    assert {kind.block for kind in KINDS} == set(BLOCKS)


def test_plain_tensors_may_share_memory_and_outlive_the_file(path):
    x = torch.nn.Parameter(varied(5, 7))
    tensors = {"x": x, "tied": x, "t": x.t(), "row": x[2], "x_scale_inv": torch.tensor(3), "e": x.to(E4M3), "": x[:0]}
    save_file(tensors, path, {"step": "7"})
    assert safe_open(path, "pt").metadata()["step"] == "7"
    loaded = load_file(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert {name: bits(t) for name, t in loaded.items()} == {name: bits(t.detach()) for name, t in tensors.items()}


def tied_names(tensors):
    groups = {}
    for name, value in tensors.items():
        groups.setdefault(id(value), []).append(name)
    return sorted(names for names in groups.values() if len(names) > 1)


def test_tied_tensors_come_back_tied_and_other_readers_find_every_name(path, plain_device):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4, bias=False)).to(plain_device)
    w = model[1].weight = model[0].weight
    q, nan, empty = TILES.quantize(w), w.new_tensor(torch.nan), w[:0]
    tied = {**model.state_dict(), "z": q, "q": q, "r": copy.copy(q), "nan": nan, "nan2": nan, "e": empty, "e2": empty}
    others = {"copy": w.clone(), "t": w.t(), "top": w[:2], "int": w.view(torch.int32), "q2": TILES.quantize(w)}
    tensors = tied | others | {"e3": w.new_empty(0, 4)}
    save_file(tensors, path)
    loaded, stored = load_file(path, plain_device), safetensors.torch.load_file(path)
    assert tied_names(loaded) == [["0.weight", "1.weight"], ["e", "e2"], ["nan", "nan2"], ["q", "r", "z"]]
    for name, value in tensors.items():
        assert bits(loaded[name].data) == bits(stored[name]) == bits(value.data)
    assert bits(loaded["r"].scale) == bits(stored["r_scale_inv"]) == bits(q.scale)
    assert safe_open(path, "pt").metadata()["quantlib.format"] == "1"  # Earlier releases open it, untied.
    save_file(loaded, path)
    assert tied_names(load_file(path)) == tied_names(loaded)


@pytest.mark.parametrize(
    ("ties", "message"),
    [
        ("[", "no valid quantlib.ties"),
        ('{"a": 1}', "no valid quantlib.ties"),
        ('{"a": "b", "b": "a"}', "no valid quantlib.ties"),
        ('{"a": "gone"}', "lacks 'gone'"),
        ('{"a": "q_scale_inv"}', "lacks 'q_scale_inv'"),
        ('{"b": "a"}', "ties 'b' to 'a', but they differ"),
        ('{"q": "a"}', "they differ"),
        ('{"r": "q"}', "they differ"),
    ],
)
def test_a_tie_that_the_tensors_do_not_bear_out_is_refused(ties, message, path):
    q = TILES.quantize(torch.ones(2, 2))
    save_file({"a": q.data, "b": torch.zeros(2, 2).to(E4M3), "q": q, "r": TILES.quantize(2 * torch.ones(2, 2))}, path)
    metadata = safe_open(path, "pt").metadata() | {"quantlib.ties": ties}
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, metadata)
    with pytest.raises(ValueError, match=message):
        load_file(path)


def test_other_tools_files_open_and_ours_open_there(path):
    safetensors.torch.save_file({"w": torch.ones(2, 2).to(E4M3), "w_scale_inv": torch.ones(1, 1)}, path)
    assert {name: type(value) for name, value in load_file(path).items()} == dict.fromkeys(
        ("w", "w_scale_inv"), torch.Tensor
    )
    save_file({"w": (q := TILES.quantize(varied(130, 5)))}, path)
    stored = safetensors.torch.load_file(path)
    assert (bits(stored["w"]), bits(stored["w_scale_inv"])) == (bits(q.data), bits(q.scale))


@pytest.mark.parametrize(
    ("version", "blocks", "error", "message"),
    [
        ("3", "anything", ql.UnsupportedError, "format 3.*Upgrade quantlib-fp8"),
        ("one", "{}", ValueError, "damaged"),
        ("1", "[", ValueError, "damaged"),
        ("1", '{"v": [1, 128]}', ValueError, "lacks 'v'"),
        ("1", '{"w": [1, 128]}', ValueError, "For 'w'.*scale has shape"),
        ("1", '{"w": [64, 64]}', ValueError, "For 'w'.*not supported"),
    ],
)
def test_newer_and_damaged_files_are_refused(version, blocks, error, message, path):
    metadata = {"quantlib.format": version, "quantlib.blocks": blocks}
    safetensors.torch.save_file({"w": torch.ones(2, 2).to(E4M3), "w_scale_inv": torch.ones(1, 1)}, path, metadata)
    with pytest.raises(error, match=message):
        load_file(path)


def test_what_is_not_a_whole_safetensors_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        load_file(path)
    with pytest.raises(IsADirectoryError, match="load_fp8"):
        load_file(path.parent)
    save_file({"x": torch.ones(100)}, path)
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content, message in ((path.read_bytes()[:-1], "truncated"), (b"", "truncated"), (pointer, "git lfs pull")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_file(path)
    torch.save({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="pickle"):
        load_file(path)


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        (torch.nn.Linear(1, 1), None, TypeError, "use save_fp8"),
        ({1: torch.ones(1)}, None, TypeError, "not a string"),
        ({"a": {"b": torch.ones(1)}}, None, TypeError, "Flatten"),
        ({"a": torch.ones(1).to_sparse()}, None, TypeError, "sparse"),
        ({"a": torch.ones(1, device="meta")}, None, ValueError, "meta device"),
        ({"__metadata__": torch.ones(1)}, None, ValueError, "reserves"),
        ({"a": TILES.quantize(torch.ones(1)), "a_scale_inv": torch.ones(1)}, None, ValueError, "Rename"),
        ({}, {"step": 7}, TypeError, "dict of strings"),
        ({}, {"quantlib.format": "9"}, ValueError, "reserved"),
    ],
)
def test_bad_arguments_write_nothing(tensors, metadata, error, message, path):
    with pytest.raises(error, match=message):
        save_file(tensors, path, metadata)
    assert not list(path.parent.iterdir())
