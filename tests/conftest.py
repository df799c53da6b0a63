"""Where each test runs.

A process either interprets Triton kernels or compiles them, so the interpreter tier runs only without a GPU, where
it stands in for the device tier.
"""

import contextlib
import gc
import importlib.util
import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
INTERPRETING = not HAS_GPU and importlib.util.find_spec("triton") is not None
ON_GPU = ("cuda", "cublaslt", "hopper", "portable", "blackwell")
_CACHE = tempfile.TemporaryDirectory(prefix="quantlib-tests-")

# The developer's own table and switches must not reach the tests.
for variable in ("QUANTLIB_TUNING_TABLE", "QUANTLIB_DISABLE"):
    os.environ.pop(variable, None)
# Hugging Face's downloads would follow the cache folder.
os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
os.environ["XDG_CACHE_HOME"] = _CACHE.name
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test makes.

if INTERPRETING:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import interpreter

    interpreter.repair()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch, transformers and the test items.


def pytest_unconfigure():
    gc.unfreeze()  # Triton 3.9's bindings report what is still alive at exit as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU with FP8")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@contextlib.contextmanager
def _tier(name):
    """Yields the device for tensors.

    "portable" and "untuned interpreter" take the path of a GPU that has no tuning table, and "interpreter" that of an
    H100 with no other backend. The two "blackwell" tiers take that of an RTX 5090, whose block-scaled instruction
    Triton emulates. "cuda" is the GPU as it is. "cublaslt" and "hopper" are the same GPU preferring that backend at
    every size; with its two SMs, each block of the persistent kernel gets several tiles.
    """
    from quantlib.matmul import dispatch
    from quantlib.target import target_of
    from tests.support.cells import cells
    from tests.support.targets import GPUS, pretend, triton_only

    if "interpreter" in name and not INTERPRETING:
        pytest.skip("the interpreter runs only where Triton is installed and there is no GPU")
    with contextlib.ExitStack() as stack:
        if name in ("untuned interpreter", "portable"):
            stack.enter_context(pretend(triton_only("sm_89")))
        if name in ("blackwell interpreter", "blackwell"):
            stack.enter_context(pretend(triton_only("sm_120")))
        if name in ("cublaslt", "hopper"):
            target = target_of(torch.device("cuda"))._replace(name=name, sms=2)
            if reason := dispatch.BACKENDS[name].unsupported_reason(next(cells(128, 128, 128)), target):
                pytest.skip(f"{name} {reason}")
            stack.enter_context(pretend(target))
            order = name, "triton", "reference"
            stack.enter_context(mock.patch.object(dispatch, "_fastest_first", return_value=order))
        if name == "interpreter":
            stack.enter_context(pretend(GPUS["sm_90"]._replace(cuda=(), triton=(3, 0))))
        if "interpreter" in name:  # NumPy reports the overflows and NaNs that tests make on purpose.
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", RuntimeWarning)
        yield torch.device("cuda" if name in ON_GPU else "cpu")


def _tiers(*names):
    marks = dict.fromkeys(ON_GPU, pytest.mark.gpu)
    marks |= dict.fromkeys(("interpreter", "untuned interpreter", "blackwell interpreter"), pytest.mark.interpreted)
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@pytest.fixture(params=_tiers("cpu", "interpreter", "cuda", "cublaslt", "hopper", "portable"))
def device(request):
    """Every implementation: the reference, the interpreted kernels, and a GPU with tuned and default configs."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("interpreter", "untuned interpreter", "cuda", "portable"))
def kernel_device(request):
    """The Triton kernels, interpreted or compiled."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("cpu", "interpreter", "cuda"))
def loss_device(request):
    """The reference and the kernels, for tests to which the GEMM backend makes no difference."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("cpu", "cuda"))
def plain_device(request):
    """The same without the interpreter, for tests that do not aim at a kernel."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("untuned interpreter", "portable"))
def untuned_device(request):
    """The Triton kernels with the default configs."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("blackwell interpreter", "blackwell"))
def blackwell_device(request):
    """The Triton kernels as Blackwell takes them."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("cpu", "cuda", "cublaslt", "hopper"))
def real_device(request):
    """What a user gets."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("cpu", "cuda", "hopper", "portable"))
def triangle_device(request):
    """The triangle update's reference, and each of its backends with each GEMM that takes a batch."""
    with _tier(request.param) as device:
        yield device


@pytest.fixture(params=_tiers("cuda", "portable"))
def each_triangle_backend(request):
    with _tier(request.param):
        yield


@pytest.fixture(params=_tiers("cuda", "cublaslt", "hopper"))
def each_gpu_backend(request):
    """Runs a GPU test on each automatic choice."""
    with _tier(request.param):
        yield


@pytest.fixture
def _nothing_compiled(monkeypatch):
    """Once a process has compiled a layer, `fp8_recipe` no longer warns of a block that had no effect."""
    monkeypatch.setattr("quantlib.recipes.context._compiled_a_layer", False)


@pytest.fixture
def no_launches():
    """Fails the test if it reaches a GEMM backend."""
    from quantlib.launch import launches

    before = launches.copy()
    yield
    assert launches == before


@pytest.fixture
def user_cache(tmp_path, monkeypatch):
    """An empty cache folder, of which the library has read nothing yet. Call it to have the library read again."""
    from quantlib.tuning import config_for, user_table

    def forget():
        config_for.cache_clear()
        user_table._load.cache_clear()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    forget()
    yield forget
    forget()
