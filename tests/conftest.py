import pytest

from gpufsa.layer_support.extensions import DEFINITIONS
from tests.harness import as_gpu


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    """No test meets the user's tuning or cached programs, or another test's."""
    monkeypatch.setenv("GPUFSA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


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
