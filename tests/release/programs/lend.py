"""Embed a host with hooks, start each argument as a process, and leave. Prints the leases that were closed."""

import json
import sys

import hutch

closed = []
hooks = hutch.Hooks(
    open=lambda invocation, context: hutch.Carriage(env={"LENT": "value"}),
    close=lambda invocation, context, reason: closed.append([invocation.kind, context, reason]),
)
host = hutch.Host(hooks=hooks)
for command in sys.argv[1:]:
    host.trusted(host.computer("lent"), context={"user": "é"}).processes.start(command)
host.close(sleep=False)
print(json.dumps(closed))
