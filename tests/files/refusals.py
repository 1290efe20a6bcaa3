import pytest

from hutch import HutchError


def refused(code, call, *arguments, **options):
    """The error of a call that must fail with `code`."""
    with pytest.raises(HutchError) as caught:
        call(*arguments, **options)
    assert caught.value.code == code, caught.value.message
    return caught.value
