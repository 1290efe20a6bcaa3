import contextlib

from places import Place


@contextlib.contextmanager
def prepare(request):
    host = request.getfixturevalue("ordinary_host")
    yield Place("unprivileged", host, host.client.computer)
