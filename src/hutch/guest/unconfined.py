"""The guest's start on an attached machine whose user has let it out of the sandbox."""

from __future__ import annotations

import sys

from hutch.guest.agent import Agent
from hutch.guest.main import harden
from hutch.guest.stdlib import signal


def main() -> None:
    harden()
    agent = Agent(workspace=sys.argv[2])
    # It is not pid 1, so killing it would leave its commands running.
    signal.signal(signal.SIGTERM, lambda *_: agent.exit())
    agent.listen(int(sys.argv[1]))
    agent.loop.run()
