"""Where configs come from: the shipped tables, the user's, and QUANTLIB_DISABLE."""

import json
import os
import warnings
from types import SimpleNamespace

import pytest
import torch

from quantlib.cli.harness.workloads.gemm import typical_problem
from quantlib.cli.harness.workloads.triangle import typical_plan
from quantlib.errors import UnsupportedError
from quantlib.formats import SUBCHANNEL, TILE
from quantlib.matmul import dispatch
from quantlib.matmul.backends.triton.launch import _config
from quantlib.ops.triangle import op as triangle
from quantlib.target import Target, override_target, target_of
from quantlib.tuning import config_for, table_name
from quantlib.tuning.config import shipped_config, shipped_table
from quantlib.tuning.search_space import CHOICES, config_unsupported_reason, tunable_fields
from quantlib.tuning.user_table import VARIABLE, default_path
from tests.support.process import ROOT
from tests.support.targets import EVERY_GPU, GPUS, MI300

pytestmark = [pytest.mark.usefixtures("user_cache"), pytest.mark.filterwarnings("error:quantlib uses")]

H100, FITTED = GPUS["sm_90"], ("gemm", "gemm_mx")
# Users have files like this one, so it must load in every later release. Never edit it.
SAMPLE = (ROOT / "tests/tuning_table_v1.json").read_text()


def store(content, target=H100):
    path = default_path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def changed(**fields):
    return json.dumps(json.loads(SAMPLE) | fields)


def assert_shipped(target=H100):
    for same_model in (target, target._replace(sms=2)):
        assert {table_name(name, same_model) for name in CHOICES} <= {target.arch, "default"}
        assert all(
            config_for(name, same_model) == shipped_config(name, target.arch) for name in CHOICES.keys() - FITTED
        )


def assert_shipped_after_one_warning(path, reason, target=H100):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_shipped(target)
    (message,) = (str(warning.message) for warning in caught)
    assert all(part in message for part in (str(path), reason, "python -m quantlib tune")), message
    assert len(message) < 400 + len(str(path))


@pytest.mark.parametrize("arch", EVERY_GPU)
def test_shipped_configs_are_ones_that_their_kernels_take(arch):
    assert set(CHOICES) == set(shipped_table("default")) >= set(shipped_table(arch))
    for target in (EVERY_GPU[arch], EVERY_GPU[arch]._replace(disabled=frozenset(["tuning"]))):
        for name in CHOICES.keys() - ({"gemm_hopper", "gemm_grouped"} if arch != "sm_90" else set()):
            assert config_unsupported_reason(config_for(name, target), target) is None, name
    assert not any(config.tma for config in shipped_table("default").values())


@pytest.mark.parametrize("arch", GPUS)
def test_default_gemm_configs_are_fitted_to_the_gpu(arch):
    expected = {  # warps, stages and tile_m
        "sm_89": [(8, 3, 128), (8, 3, 128)],
        "sm_90": [(4, 4, 64), (8, 4, 128)],  # Its "gemm" is tuned.
        "sm_100": [(8, 4, 128), (4, 4, 128)],
        "sm_110": [(8, 4, 128), (4, 4, 128)],
        "sm_120": [(8, 3, 128), (8, 3, 128)],
        "gfx950": [(8, 4, 128), (8, 4, 128)],
    }
    configs = [config_for(name, GPUS[arch]) for name in FITTED]
    assert [(config.warps, config.stages, config.tile_m) for config in configs] == expected[arch]
    assert {config.tile_n for config in configs} == {128}


@pytest.mark.parametrize(("tuned", "widths"), [(False, [128, 64]), (True, [128, 128])])
def test_only_the_default_tile_is_halved_for_scales_by_row(tuned, widths):
    target = GPUS["sm_89"]
    if tuned:
        store(changed(gpu=target.name, configs={"gemm": {"tile_m": 128, "tile_n": 128}}), target)
    assert [_config(typical_problem(block=block), target).tile_n for block in (TILE, SUBCHANNEL)] == widths


def test_with_too_little_shared_memory_the_defaults_stay():
    assert all(config_for(name, MI300) == shipped_table("default")[name] for name in FITTED)


@pytest.mark.parametrize("arch", ["sm_89", "sm_100", "sm_120"])
def test_a_partial_entry_from_the_last_release_keeps_its_meaning(arch):
    """What it omits is not fitted: five stages of the larger tile would not fit an RTX card."""
    target = GPUS[arch]
    path = store(changed(gpu=target.name, configs={"gemm": {"stages": 5}}), target)
    assert tunable_fields(config_for("gemm", target)) == {"warps": 8, "stages": 5, "tile_m": 64, "tile_n": 128}
    assert [table_name(name, target) for name in FITTED] == [str(path), "default"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_table_of_format_1_loads(encoding):
    path = store(SAMPLE.replace("\n", "\r\n").encode(encoding))
    path.chmod(0o444)
    assert path.name == "h100-triton-3.6.json"
    for name, fields in json.loads(SAMPLE)["configs"].items():
        assert (
            config_for(name, H100) == shipped_config(name, "sm_90")._replace(**fields) != shipped_config(name, "sm_90")
        )
    sources = [table_name(name, H100) for name in ("gemm", "head_center", "objective")]
    assert sources == [str(path), "sm_90", "default"]


def test_unknown_names_are_ignored_and_omitted_fields_are_the_shipped_ones():
    store(changed(configs={"of_the_future": {"warps": "many"}, "gemm": {"stages": 5}}, note="mine"))
    assert config_for("gemm", H100) == shipped_config("gemm", "sm_90")._replace(stages=5)


def test_each_gpu_model_and_triton_release_has_its_own_table():
    store(SAMPLE)
    assert_shipped(H100._replace(name="H200"))
    assert_shipped(H100._replace(triton=(3, 8)))


@pytest.mark.parametrize("cache", [None, "", "relative"])
@pytest.mark.parametrize("home", ["empty", os.devnull])
def test_no_table_is_no_warning_and_nothing_is_written(monkeypatch, tmp_path, cache, home):
    monkeypatch.setenv("HOME", str(tmp_path / home))
    monkeypatch.delenv("XDG_CACHE_HOME") if cache is None else monkeypatch.setenv("XDG_CACHE_HOME", cache)
    assert default_path(H100).parent == tmp_path / home / ".cache/quantlib"
    assert_shipped()
    assert not list(tmp_path.iterdir())


def test_the_variable_names_another_file(monkeypatch, tmp_path):
    store("not read")
    (tmp_path / "mine.json").write_text(SAMPLE)
    monkeypatch.setenv(VARIABLE, str(tmp_path / "mine.json"))
    assert config_for("gemm_hopper", H100).group == 16
    assert config_for("gemm", Target("cpu")) == shipped_table("default")["gemm"]


@pytest.mark.parametrize(
    ("make", "reason"), [(str, "does not exist"), (os.mkdir, "is not a file"), (os.mkfifo, "is not a file")]
)
def test_the_variable_names_no_file(monkeypatch, tmp_path, make, reason):
    make(tmp_path / "table")
    monkeypatch.setenv(VARIABLE, str(tmp_path / "table"))
    assert_shipped_after_one_warning(tmp_path / "table", reason)


def test_an_unreadable_table(monkeypatch):
    def refuse(*_):  # File modes do not stop root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("quantlib.tuning.user_table.open", refuse, raising=False)
    assert_shipped_after_one_warning(store(SAMPLE), "cannot be read (Permission denied)")


def test_a_huge_file_is_not_read_to_its_end():
    os.truncate(path := store(SAMPLE), 2**36)
    assert_shipped_after_one_warning(path, "is larger than")
    path.unlink()


BAD_TABLES = {
    "empty": ("", "is not JSON"),
    "truncated": (SAMPLE[:150], "is not JSON"),
    "binary": (bytes(range(128, 256)), "is not JSON"),
    "deep": ("[" * 100_000, "is not JSON"),
    "a list": ("[]", "is not a JSON object"),
    "a shipped table": ('{"gemm": {"warps": 4}}', 'with "format": 1'),
    "format true": (changed(format=True), '"format": true, which must be an integer'),
    "format with a point": (changed(format=1.0), '"format": 1.0, which must be an integer'),
    "trailing comma": (SAMPLE.replace("16}", "16,}"), "line 8"),
    "no configs": (changed(configs=[]), 'an object "configs"'),
    "newer": (changed(format=2, configs=None), "needs a newer quantlib"),
    "another GPU": (changed(gpu="L40S"), '"L40S", not "H100"'),
    "another Triton": (changed(triton="3.8"), '"3.8", not "3.6"'),
}


@pytest.mark.parametrize(("content", "reason"), BAD_TABLES.values(), ids=BAD_TABLES)
def test_a_bad_table(content, reason):
    assert_shipped_after_one_warning(store(content), reason)


@pytest.mark.parametrize(
    ("target", "name", "entry", "reason"),
    [
        (H100, "gemm", 4, "not an object"),
        (H100, "gemm", {"warp": 4}, "with 'warp', but takes only warps, stages"),
        (H100, "gemm", {"name": "quantize"}, "with 'name'"),
        (H100, "gemm", {"tile_m": 256}, "has tile_m 256, but takes only 64, 128"),
        (H100, "gemm", {"warps": "4"}, 'has warps "4"'),
        (H100, "gemm", {"warps": 4.0}, "has warps 4.0"),
        (H100, "gemm", {"warps": [4] * 999}, "has warps [4, 4"),
        (H100, "rescale", {"resident": True}, "has resident true"),
        (H100, "rescale", {"resident": 0}, "has resident 0"),
        (H100, "gemm_mx", {"tile_m": 64}, "has tile_m 64, but takes only 128"),
        (H100, "gemm_rows_16", {"tile_m": 32}, "has tile_m 32, but takes only 16"),
        (H100, "triangle_norm_gradients", {"tile_n": 32}, "has tile_n 32"),
        (H100, "quantize", {"warps": 4, "interleave": 32}, "takes only 1, 16"),
        (H100, "gated", {"warps": 16, "interleave": 1, "registers": 168}, "more than an SM holds"),
        (H100, "head_logits", {"stages": 8, "tile_k": 128}, "shared memory"),
        (H100, "gemm", {"warps": 8, "stages": 8, "tile_m": 128}, "8 stages of 32,768 bytes, which do not fit"),
        (H100, "head_gemm_32", {"stages": 8, "tile_m": 128, "tile_n": 128, "tile_k": 32}, "shared memory"),
        (GPUS["sm_89"], "head_logits", {"tma": True}, "Hopper GPUs only"),
        (MI300, "objective", {"warps": 32}, "NVIDIA GPUs only"),
    ],
    ids=lambda value: getattr(value, "name", str(value)[:24]),
)
def test_a_bad_entry_discards_the_whole_table(target, name, entry, reason):
    path = store(changed(gpu=target.name, configs={"head_rows": {"warps": 16}, name: entry}), target)
    assert_shipped_after_one_warning(path, reason, target)


@pytest.mark.parametrize(
    ("name", "entry", "inherited", "fix"),
    [
        ("quantize", {"warps": 8}, '"interleave": 16', '"interleave": 32'),
        ("quantize", {"interleave": 32}, '"warps": 4', '"warps": 8'),
        ("gemm", {"warps": 8, "stages": 8, "tile_m": 128}, '"tile_n": 128', '"tile_n": 64'),
    ],
)
def test_an_inherited_value_is_called_so_and_the_advice_works(user_cache, name, entry, inherited, fix):
    path = store(changed(configs={name: entry}))
    assert_shipped_after_one_warning(path, f"It inherits {inherited} from the shipped config, so add {fix}.")
    store(changed(configs={name: entry | json.loads(f"{{{fix}}}")}))
    user_cache()
    assert table_name(name, H100) == str(path)


def test_a_value_that_the_user_wrote_is_not_called_inherited():
    path = store(changed(configs={"quantize": {"warps": 8, "interleave": 16}}))
    assert_shipped_after_one_warning(path, "takes only 1, 32. Correct")


@pytest.mark.parametrize(
    ("arch", "name", "fields"),
    [
        ("sm_90", "gemm", {"warps": 8, "stages": 7, "tile_m": 128}),
        ("sm_90", "gemm_rows_128", {"stages": 4, "tile_n": 128}),
        ("sm_90", "head_logits", {"stages": 4, "tile_m": 128, "tile_n": 256, "tile_k": 64, "tma": True}),
        ("sm_89", "gemm", {"stages": 4, "tile_m": 128}),
    ],
)
def test_deep_pipelines_that_fit_are_taken(arch, name, fields):
    assert config_unsupported_reason(shipped_config(name, arch)._replace(**fields), GPUS[arch]) is None


def test_a_forced_config_comes_first_and_only_inside_its_block():
    store(SAMPLE)
    forced, cpu = shipped_config("gemm", "sm_90")._replace(stages=7), torch.device("cpu")
    with override_target(H100._replace(forced=frozenset([forced]))):
        assert config_for("gemm", target_of(cpu)) == forced
        assert config_for("gemm_hopper", target_of(cpu)).group == 16
    assert target_of(cpu) == Target("cpu")
    assert config_for("gemm", H100).stages == 3


@pytest.fixture
def probe(monkeypatch):
    """Gives an H100's target under a value of QUANTLIB_DISABLE."""
    gpu = SimpleNamespace(
        name="H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232448
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def target(value):
        monkeypatch.setenv("QUANTLIB_DISABLE", value)
        return target_of.__wrapped__(torch.device("cuda"))._replace(triton=H100.triton)

    return target


@pytest.mark.parametrize(
    ("value", "gemm", "update"),
    [("", "hopper", "hopper"), ("hopper", "cublaslt", "triton"), (" cuBLASLt, hopper,", "triton", "triton")],
)
def test_disabling_backends(probe, value, gemm, update):
    target = probe(value)
    assert target._replace(disabled=frozenset()) == H100
    assert dispatch.choose(typical_problem(), target, None) == gemm
    assert triangle.choose(typical_plan(), target, None) == update


@pytest.mark.parametrize("backend", ["hopper", "cublaslt"])
def test_a_disabled_backend_names_the_variable(probe, backend):
    with pytest.raises(UnsupportedError, match=f'"{backend}" is turned off by QUANTLIB_DISABLE={backend}'):
        dispatch.choose(typical_problem(), probe(backend), backend)


def test_disabling_tuning_leaves_the_defaults(probe):
    store("not read")
    assert {name: config_for(name, probe("tuning")) for name in CHOICES} == shipped_table("default")


def test_an_unknown_word_is_an_error(probe):
    with pytest.raises(
        ValueError, match=r"QUANTLIB_DISABLE names 'gluon'\. Use any of hopper, cublaslt, mxfp8, tuning"
    ):
        probe("hopper,gluon")
