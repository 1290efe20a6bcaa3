import msgspec

from hutch.contract.shape import Input, without_added


class Released(Input, frozen=True):
    some_path: str
    limit: int = 5


class Grown(Released, frozen=True):
    _added = ("as_user", "tags")
    as_user: str | None = None
    tags: dict[str, str] = {}


def spelled(value, **options):
    return msgspec.json.encode(without_added(value, **options), order="sorted")


def test_an_input_that_uses_nothing_new_is_spelled_as_it_was():
    assert spelled(Grown("/a")) == spelled(Released("/a")) == b'{"limit":5,"somePath":"/a"}'


def test_a_new_field_that_is_set_is_kept_unless_the_reader_is_old():
    assert spelled(Grown("/a", as_user="x")) == b'{"asUser":"x","limit":5,"somePath":"/a"}'
    assert spelled(Grown("/a", as_user="x"), even_if_set=True) == spelled(Released("/a"))
