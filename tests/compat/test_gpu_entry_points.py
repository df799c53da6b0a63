"""What a Triton release that we have never run turns off, and the private names that only a GPU would reach."""

import ctypes
import inspect
import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import quantlib as ql
from quantlib import launch, target
from quantlib._compat import cublaslt, cuda, triton
from quantlib._compat.triton import DIRECT_RELEASES, binary_key
from quantlib.cli import doctor, main
from quantlib.launch_plan import memory
from quantlib.launch_plan.recorder import record
from quantlib.target import TRITON_RELEASES, target_of
from quantlib.tuning import Config
from tests.support.process import python
from tests.support.targets import GPUS, pretend

UNKNOWN = 3, 99
NOTICE = "quantlib has not been run on Triton 3.99"


@pytest.fixture
def machine(monkeypatch):
    """Call it to have the probe find this GPU, on every device."""

    def forget():
        target_of.cache_clear()
        target._warn_once.cache_clear()

    def install(arch="sm_90", **fields):
        monkeypatch.setattr(target, "_probe", lambda _: GPUS[arch]._replace(**fields))
        forget()

    yield install
    forget()


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if "quantlib" in str(warning.message)]


def use_two_gpus():
    for index in (0, 1, 0):
        target_of(torch.device("cuda", index))
        target_of.cache_clear()


def test_hopper_is_told_once_what_is_off_and_what_it_costs(machine):
    machine(triton=UNKNOWN)
    (message,) = warnings_of(use_two_gpus)
    for part in NOTICE, "Hopper GEMM", "grouped GEMM", "half the speed", "launches", "Upgrade quantlib":
        assert part in message


@pytest.mark.parametrize(
    "fields",
    [
        *({"triton": release} for release in TRITON_RELEASES),
        {"triton": ()},
        {"triton": UNKNOWN, "disabled": frozenset(["hopper"])},
        {"triton": UNKNOWN, "arch": "sm_89"},
    ],
    ids=str,
)
def test_there_is_no_warning_where_the_release_costs_no_kernel(machine, fields):
    machine(**fields)
    assert warnings_of(use_two_gpus) == []


def test_there_is_no_warning_at_import_or_on_the_cpu():
    pytest.importorskip("triton")
    script = """
import warnings, torch, triton
triton.__version__ = "3.99.0"
warnings.filterwarnings("error", "quantlib")
import quantlib as ql
ql.Linear(8, 8, recipe=ql.BlockScaling())(torch.ones(2, 8)).sum().backward()
print(ql.target.installed_triton())
"""
    assert python("-c", script) == "(3, 99)\n"


def test_a_compiled_layer_warns_without_a_graph_break(machine):
    layer, x = ql.Linear(8, 8, recipe=ql.BlockScaling()), torch.ones(2, 8)
    expected, results = layer(x), []
    machine(triton=UNKNOWN, vendor="cpu")  # The reference stands in for the kernels.
    with mock.patch.object(target, "triton_unsupported_reason", return_value=None):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        (message,) = warnings_of(lambda: results.extend([compiled(x), compiled(x)]))
    assert NOTICE in message
    assert torch.equal(results[0], expected)


@pytest.mark.usefixtures("user_cache")
@pytest.mark.parametrize(("arch", "gluon"), [("sm_90", True), ("sm_89", False)])
def test_doctor_says_it_in_place_of_the_warning(machine, monkeypatch, capsys, arch, gluon):
    monkeypatch.setattr(doctor, "WORKLOADS", [])
    monkeypatch.setattr(doctor, "_check", lambda *_: [])
    machine(arch, triton=UNKNOWN)
    assert warnings_of(lambda: main(["doctor"])) == []
    output = capsys.readouterr().out
    assert NOTICE in output
    assert "direct kernel launches" in output
    assert ("Hopper GEMM" in output) == gluon
    with pretend(GPUS[arch]):
        main(["doctor"])
    assert "has not been run on Triton" not in capsys.readouterr().out


def launched_twice(monkeypatch, release):
    """A kernel, and the binary that its ordinary launch returns."""
    kernel = mock.MagicMock()
    monkeypatch.setattr(launch, "installed_triton", lambda: release)
    monkeypatch.setattr(cuda, "_C", SimpleNamespace(_cuda_getCurrentRawStream=lambda _: "stream"))
    start, x = launch.Launch(kernel, 7, ("scalar",), Config(warps=4)), torch.ones(4)
    start(x)
    start(x)
    return kernel[7], kernel[7].return_value


@pytest.mark.parametrize(("release", "direct"), [*((release, 1) for release in TRITON_RELEASES), (UNKNOWN, 0)], ids=str)
def test_only_a_known_release_is_launched_directly(monkeypatch, release, direct):
    ordinary, binary = launched_twice(monkeypatch, release)
    assert (ordinary.call_count, binary.run.call_count) == (2 - direct, direct)


def test_calls_that_share_a_binary_are_specialized_alike_by_triton():
    jit = pytest.importorskip("triton.runtime.jit")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    def add(x, loose, size):
        pass

    kernel, x = jit.JITFunction(add, do_not_specialize=["loose"]), torch.ones(4)
    binder = jit.create_function_from_signature(
        kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32))
    )
    values, found = [0, 1, 16, 17, 2**31 - 1, 2**31, -(2**31) - 1, None, True, 1.0], {}
    for tensor, *scalars in itertools.product([x, x.half(), None], values, values):
        specialization = binder(tensor, *scalars)[1]
        assert found.setdefault(binary_key(kernel, [tensor], [], scalars), specialization) == specialization
    assert len(found) == 3 * 6 * len(values)


def test_the_installed_launcher_takes_our_arguments_in_our_order(monkeypatch):
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    if target.installed_triton() not in TRITON_RELEASES:
        pytest.skip("this release is never launched directly")
    _, binary = launched_twice(monkeypatch, target.installed_triton())
    given = inspect.signature(driver.CudaLauncher.__call__).bind(None, *binary.run.call_args.args).arguments
    # Triton 3.6 leaves these four unnamed, at the start of `args`.
    named = [
        given[name]
        for name in ("kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook")
        if name in given
    ]
    assert [given[name] for name in ("gridX", "gridY", "gridZ", "stream")] == [7, 1, 1, "stream"]
    assert given["function"] is binary.function
    assert [*named, *given["args"]] == [binary.packed_metadata, None, None, None, mock.ANY, "scalar"]


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a PyTorch built for CUDA")
def test_torch_has_the_private_functions_that_only_a_gpu_calls():
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

    assert "_C._cuda_getDevice()" in inspect.getsource(torch.cuda.current_device)
    assert "_cuda_getCurrentRawStream" in CUDADeviceOpOverrides().import_get_raw_stream_as("name")
    for name in "_cuda_getDevice", "_cuda_getCurrentRawStream":
        assert callable(getattr(torch._C, name))
    assert callable(torch._C._dynamo.guards._empty_strided_cuda)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a PyTorch built for CUDA")
def test_cublaslt_initializes_structs_of_our_sizes():
    def attribute(kind, struct, number, value):
        size = ctypes.c_size_t(ctypes.sizeof(value))
        cublaslt.function(f"{kind}GetAttribute")(struct, number, ctypes.byref(value), size, None)
        return value.value

    layout = cublaslt.initialized("MatrixLayout", 28, *map(ctypes.c_int64, (48, 32, 64)))
    assert [attribute("MatrixLayout", layout, number, ctypes.c_int64()) for number in (2, 3, 4)] == [48, 32, 64]
    assert attribute("MatmulDesc", cublaslt.initialized("MatmulDesc", 68, 0), 0, ctypes.c_int()) == 68
    assert attribute("MatmulPreference", cublaslt.initialized("MatmulPreference"), 1, ctypes.c_uint64(7)) == 0


def test_a_cublaslt_that_cannot_be_loaded_names_the_way_around_it(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(RuntimeError, match=r"libcublasLt\.so\.99.*QUANTLIB_DISABLE=cublaslt"):
        cublaslt.function.__wrapped__("Create")


def test_inductors_allocator_takes_our_arguments(monkeypatch):
    """Its twin for the CPU parses them with the same code."""
    guards = SimpleNamespace(_empty_strided_cuda=mock.Mock(wraps=torch._C._dynamo.guards._empty_strided_cpu))
    gpu = SimpleNamespace(
        _cuda_getDevice=lambda: 0, _cuda_getCurrentRawStream=None, _dynamo=SimpleNamespace(guards=guards)
    )
    monkeypatch.setattr(cuda, "_C", gpu)
    (matrix,) = launch.allocate([((3, 5), torch.bfloat16)], torch.device("cuda", 0))
    assert (matrix.shape, matrix.stride(), matrix.dtype) == ((3, 5), (5, 1), torch.bfloat16)
    assert cuda.device_functions()[0]((3, 5), (1, 3), torch.int8).stride() == (1, 3)


def test_the_benchmarks_grouped_baseline_takes_our_arguments():
    with torch.device("meta"):
        a, b = torch.empty(32, 64, dtype=torch.float8_e4m3fn), torch.empty(2, 48, 64, dtype=torch.float8_e4m3fn)
        scales, offsets = (torch.empty(32), torch.empty(2, 48)), torch.empty(2, dtype=torch.int32)
    out = cuda.scaled_grouped_mm(a, b.mT, *scales, offsets, out_dtype=torch.bfloat16)
    assert (out.shape, out.dtype) == ((32, 48), torch.bfloat16)


def test_a_launch_plan_gives_the_c_launcher_what_triton_gives_it(monkeypatch):
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    if target.installed_triton() not in DIRECT_RELEASES:
        pytest.skip("this release has no launch plans")
    described = {"swizzle": 3, "elem_size": 2, "elem_type": 9, "block_size": [64, 64], "fp4_padded": False}
    metas = [described, described | {"swizzle": 2}]
    signature = dict(
        enumerate(["tensordesc<bf16[64, 64]>", "constexpr", "tensordesc<bf16[64, 32]>", "*bf16", "*i8", "i32"])
    )
    scratch = {f"{kind}_scratch_{field}": 0 for kind in ("global", "profile") for field in ("size", "align")}
    metadata = SimpleNamespace(tensordesc_meta=metas, launch_cooperative_grid="grid", launch_pdl="pdl", **scratch)
    metadata.instrumentation_mode = ""
    utils = mock.Mock()
    utils.fill_tma_descriptor = utils.fill_tma_descriptor_tiled = lambda *arguments: arguments
    monkeypatch.setattr(driver.triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
    monkeypatch.setattr(driver, "compile_module_from_src", lambda **_: utils, raising=False)
    for name in ("library_dirs", "make_launcher", "annotate_arguments", "make_kernel_signature"):
        monkeypatch.setattr(driver, name, lambda *_, name=name: name, raising=False)
    monkeypatch.setattr(cuda, "_C", SimpleNamespace(_cuda_getCurrentRawStream=lambda _: 0))
    monkeypatch.setattr(memory, "_ALIGNMENT", 16)
    monkeypatch.setattr(triton, "_tma_encoding", triton._tma_encoding.__wrapped__)
    run = driver.CudaLauncher(SimpleNamespace(signature=signature), metadata)
    kernel = mock.MagicMock()
    kernel[7].return_value = SimpleNamespace(run=run, metadata=metadata, function="function", packed_metadata="packed")
    start = launch.Launch(kernel, 7, (5,), Config(warps=4))

    def program(x, y):
        start(y, None, descriptors=(launch.descriptor(x, 64, 64), None, launch.descriptor(y[64:], 64, 32)))
        return []

    first, second = ([torch.ones(128, 64, dtype=torch.bfloat16) for _ in range(2)] for _ in range(2))
    record(program, first, torch.device("cpu"))[1](second)
    program(*second)
    replayed, ordinary = (
        [tuple(a) if type(a) is list else a for a in call.args] for call in utils.launch.call_args_list
    )
    assert replayed == ordinary
