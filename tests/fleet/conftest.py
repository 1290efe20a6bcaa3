import pytest
from fleet.clusters import Cluster
from needs import needs

from hutch.fleet import Fleet


@pytest.fixture(scope="module")
def cluster():
    needs("bwrap")
    with Cluster() as running:
        running.add_worker("one")
        running.add_worker("two", ordinary_user=True)
        running.wait_for(2)
        yield running


@pytest.fixture(params=["alone", "dask"])
def make_fleet(request, client):
    dask_client = request.getfixturevalue("cluster").client if request.param == "dask" else None
    return lambda **options: Fleet(dask_client, source=client, **options)
