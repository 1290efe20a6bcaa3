import pytest
from needs import lacking
from release import releases


@pytest.fixture(scope="session", params=releases.RELEASES)
def release(request):
    """The Python that runs a release."""
    try:
        return releases.install(request.param)
    except releases.NoHistoryError as error:
        lacking(str(error))
