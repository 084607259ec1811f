import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, is_hypothesis_test, settings

from gapless.autobatch import weights
from gapless.kernels import devices
from tests import backends

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def pytest_collectstart():
    settings.load_profile("quick")  # before each file, since torch's own test helpers load theirs as they are imported


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / "shared" / "data"
    parser.addoption("--data", type=Path, default=default, help="the folder of real data (see docs/benchmarks.md)")


def pytest_configure(config):
    os.environ.setdefault("GAPLESS_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for subprocesses: spinning starves parallel tests
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, as it is imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter is slow, so `make test` gives it one case of each test, and no property test.

    The tests in tests/gpu, which run every kernel with every tile, stay whole.
    """
    seen = set()
    for item in items:
        if item.get_closest_marker("interpreted") and item.path.parent.name != "gpu":
            if item.function in seen or is_hypothesis_test(item.function):
                item.add_marker(pytest.mark.long)
            seen.add(item.function)


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(weights, "_LEAST_WEIGHTS", 0)  # small models must take the route of large ones
    torch.manual_seed(0)
    devices._warned.clear()


@pytest.fixture(params=["cpu", *backends.TRITON])
def backend(request, monkeypatch):
    """Runs a test's kernels on each back end in turn. Its tensors, and so its oracle, stay on the CPU."""
    if request.param != "cpu":
        backends.send_to_triton(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=backends.TRITON)
def device(request, monkeypatch):
    """A device whose tensors go to the Triton kernels: a GPU, or under the interpreter the CPU."""
    backends.send_to_triton(request.param, monkeypatch, carried=False)
    return torch.device("cpu" if request.param == "interpreted" else "cuda:0")


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def data(request):
    folder = request.config.getoption("--data")
    if not (folder / "text").is_dir():
        pytest.skip(f"no real data in {folder}; pass --data")
    return folder
