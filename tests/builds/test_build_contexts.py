"""Which files of a context a COPY gets, and that finding them takes no look at the others."""

import itertools

import pytest

from hutch.client.build_context import Context
from hutch.contract.builds import Reach
from hutch.host.builds.context import Listing

FOLDERS, FILES = 20, 50


@pytest.fixture
def place(tmp_path):
    for folder, file in itertools.product(range(FOLDERS), range(FILES)):
        (tmp_path / f"d{folder}").mkdir(exist_ok=True)
        (tmp_path / f"d{folder}/f{file}").touch()
    return tmp_path


@pytest.fixture
def comparisons(monkeypatch):
    """An item for each time that a path is held against a source."""
    seen, includes = [], Reach.includes

    def counted(reach, path):
        seen.extend(reach._patterns)
        return includes(reach, path)

    monkeypatch.setattr(Reach, "includes", counted)
    return seen


def listed(place, sources):
    return Context(str(place), "FROM scratch\n" + "".join(f"COPY {each} /\n" for each in sources), None).files


@pytest.mark.parametrize("sources", [["."], ["d1"], ["d1*/f?", "d1/f10"], ["/d2/../d3/", "d*/f7"], ["none"]])
def test_a_copy_gets_what_it_reaches_in_the_order_of_the_listing(place, sources):
    (place / "link").symlink_to("d1")
    everything = listed(place, ["."])
    reached = [file for file in everything if Reach(sources).includes(file.path)]
    assert listed(place, sources) == Listing(everything).select(sources) == reached
    assert listed(place, [*sources, "link/f1"]) == Listing(everything).select([*sources, "link/f1"]) == everything


def test_a_file_is_held_only_against_the_copies_that_reach_its_folder(place, comparisons):
    sources = [f"d{folder}" for folder in range(FOLDERS)]
    listing = Listing(listed(place, sources))
    assert len(comparisons) <= FOLDERS * (FOLDERS + FILES)
    comparisons.clear()
    assert [len(listing.select([source])) for source in sources] == [1 + FILES] * FOLDERS
    assert len(comparisons) <= FOLDERS * (FOLDERS + FILES)
