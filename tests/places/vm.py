import contextlib
import functools

from vm import cached

from places import Place


@contextlib.contextmanager
def prepare(request):
    host = request.getfixturevalue("host")
    cached.install(host)
    yield Place("vm", host, functools.partial(host.client.computer, backends=[cached.BACKEND]))
