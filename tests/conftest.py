import pytest

from tests.harness import as_gpu


@pytest.fixture(params=["native", "small-gpu"])
def device(request):
    """The default device with its own schedules, and with those of a small GPU."""
    return None if request.param == "native" else as_gpu()
