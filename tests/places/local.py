"""The files are in a container, and whatever can name a backend runs on an attached folder."""

import contextlib

import msgspec
from local.attached import Attached

import hutch
from places import Place


class _Routing:
    """A transport that names the backend in each request that leaves it open."""

    def __init__(self, transport, backend):
        self._transport, self._backend, self.waiting = transport, backend, transport.waiting

    def _routed(self, asked):
        return msgspec.structs.replace(asked, backend=self._backend) if getattr(asked, "backend", 0) is None else asked

    def call(self, operation, name, asked, **options):
        return self._transport.call(operation, name, self._routed(asked), **options)

    def stream(self, operation, name, asked, *, resume=None, **options):
        resume_routed = resume and (lambda: self._routed(resume()))
        return self._transport.stream(operation, name, self._routed(asked), resume=resume_routed, **options)

    def socket(self, operation, name, asked):
        return self._transport.socket(operation, name, self._routed(asked))


@contextlib.contextmanager
def prepare(request):
    host = request.getfixturevalue("host")

    @contextlib.contextmanager
    def computer(**plan):
        with host.client.computer(**plan) as made, Attached(host, made) as attached:
            yield hutch.Computer(hutch.AsyncComputer(_Routing(made._inner._transport, attached.id), made.name))

    yield Place("local", host, computer)
