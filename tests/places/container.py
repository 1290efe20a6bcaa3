import contextlib

from places import Place


@contextlib.contextmanager
def prepare(request):
    host = request.getfixturevalue("host")
    yield Place("container", host, host.client.computer)
