import pytest

from etnpu.exir import options


@pytest.fixture(autouse=True)
def cumprod_stays_on_the_cpu(request):
    """The tests of partitions need an op that TOSA lacks. Those of the rules keep them all."""
    with options.changed(disabled_rules=frozenset(() if request.path.name == "test_rules.py" else ["running_product"])):
        yield
