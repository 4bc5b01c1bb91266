import pytest

from etnpu.backends.arm._passes.ops import RULES


@pytest.fixture(autouse=True)
def cumprod_stays_on_the_cpu(request):
    """The tests of partitions need an op that TOSA lacks. Those of the rules keep them all."""
    with RULES.without(*() if request.path.name == "test_rules.py" else ["running_product"]):
        yield
