import pytest
import torch
from hypothesis import HealthCheck, settings

import etnpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests already run one process a core.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def installed():
    with etnpu.installed():
        yield
