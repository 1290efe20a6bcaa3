"""One behaviour suite for every backend: each test here runs once for each module of `places`.

A place module has a context manager `prepare(request)`, entered once, that yields a Place.
`@pytest.mark.places("container", "vm")` keeps a test to some of them.
"""

import importlib
import pkgutil

import places
import pytest
from places import old_bubblewrap

_PLACES = [module.name for module in pkgutil.iter_modules(places.__path__)]


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("places")
        wanted = set(mark.args if mark else _PLACES)
        wanted |= {"unprivileged", "old_bubblewrap"} if "container" in wanted else set()
        wanted -= set() if metafunc.definition.path.stem in old_bubblewrap.FILES else {"old_bubblewrap"}
        metafunc.parametrize("place", [name for name in _PLACES if name in wanted], indirect=True)


@pytest.fixture(scope="session")
def _prepared():
    return {}


@pytest.fixture
def place(request, _prepared):
    if request.param not in _prepared:
        preparing = importlib.import_module(f"places.{request.param}").prepare(request)
        _prepared[request.param] = preparing.__enter__()
        request.session.addfinalizer(lambda: preparing.__exit__(None, None, None))
    return _prepared[request.param]


@pytest.fixture
def computer(place):
    with place.computer() as made:
        yield made
