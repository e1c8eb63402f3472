import pytest

from gpufsa.layer_support.extensions import DEFINITIONS
from tests.harness import as_gpu


@pytest.fixture(params=["native", "small-gpu"])
def device(request):
    """The default device with its own schedules, and with those of a small GPU."""
    return None if request.param == "native" else as_gpu()


@pytest.fixture
def own_operators():
    """Forget the operators that a test registers."""
    before = set(DEFINITIONS)
    yield
    for key in set(DEFINITIONS) - before:
        del DEFINITIONS[key]
