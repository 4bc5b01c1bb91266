import collections
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import etnpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests already run one process a core.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("one_in"):
            if counts[item.function] % marker.args[0]:
                item.add_marker("slow")
            counts[item.function] += 1


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def installed():
    with etnpu.installed():
        yield
