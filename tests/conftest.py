import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from gapless.kernels import operator

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / "shared" / "data"
    parser.addoption("--data", type=Path, default=default, help="the folder of real data (see docs/benchmarks.md)")


def pytest_configure(config):
    os.environ.setdefault("GAPLESS_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for subprocesses: spinning starves parallel tests


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    operator._warned.clear()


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
