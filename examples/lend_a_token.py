"""Lend a short-lived token to a command, for just as long as the command lives."""

import secrets
import tempfile

import hutch

valid: dict[str, str] = {}  # Stands for the service that issues tokens.


def issue(invocation, context):
    valid[invocation.id] = f"{context['user']}-{secrets.token_hex(8)}"
    return hutch.Carriage(env={"API_TOKEN": valid[invocation.id]})


def revoke(invocation, context, reason):
    valid.pop(invocation.id, None)
    print(f"revoked the token of {context['user']}: {reason}")


with tempfile.TemporaryDirectory() as home, hutch.Host(home, hooks=hutch.Hooks(open=issue, close=revoke)) as host:
    computer = host.trusted(host.computer("dev"), context={"user": "reviewer"})
    print(computer.bash('echo "the command holds a token of ${#API_TOKEN} characters"').output.stdout, end="")

assert not valid
