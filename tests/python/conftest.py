import importlib

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from ranks import Ranks

import regard

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    phases=(Phase.generate, Phase.shrink),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
pytest.register_assert_rewrite("accuracy", "models")

_DEVICES = {"reference": "cpu", "cpu": "cpu", "hopper": "cuda", "tile": "cuda"}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the tests that find no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--require-gpu") and "needs a GPU" in str(report.longrepr):
        report.outcome = "failed"
    return report


def _require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch finds none")
    if not any(backend.state == "able" and backend.device != "cpu" for backend in regard.backends()):
        pytest.skip("needs a GPU, and this build of Regard has no back end for it")


def _require_backend(name):
    described = next(backend for backend in regard.backends() if backend.name == name)
    if described.state != "able":
        pytest.skip(f"needs the {name} back end: {described.detail}")
    return name


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        _require_gpu()
    return request.param


@pytest.fixture(params=["cuda"])
def gpu(request):
    _require_gpu()
    return request.param


@pytest.fixture
def platform(device):
    """Like `device`, and makes it JAX's default."""
    jax = importlib.import_module("jax_support").jax
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and JAX finds none")
    with jax.default_device(jax.devices(device)[0]):
        yield device


@pytest.fixture(params=[f"{name}-{device}" for name, device in _DEVICES.items()])
def backend(request):
    """A back end's name, and the device for its tensors."""
    name, device = request.param.split("-")
    if device == "cuda":
        _require_gpu()
    return _require_backend(name), device


@pytest.fixture(params=[name for name, device in _DEVICES.items() if device == "cuda"])
def gpu_backend(request, gpu):
    return _require_backend(request.param)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()
