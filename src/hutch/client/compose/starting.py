"""The second half of `up`: starting each service once those that it depends on are ready.

Health checks keep Docker's schedule, since files are written for it. An earlier check could pass on the server that a
database runs only while it sets itself up.
"""

import math
import posixpath
import shlex
import threading
import time
from collections.abc import Callable

from hutch.client.compose.model import Condition, Definition, ServiceDefinition
from hutch.client.compose.options import UpOptions, about
from hutch.client.compose.project import SCOPE, AsyncProject, main_process, run_check
from hutch.contract.errors import BackendUnavailableError, ComputerPortConflictError, InvalidRequestError
from hutch.contract.processes import Process, Restart

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 0.5
"""Between looks at a service. It is a twentieth of the time since that started."""
_LOG_BYTES = 2000


class _Gate:
    """Opened once, for works that are side by side: in threads if they block, and otherwise in tasks."""

    def __init__(self, blocks: bool) -> None:
        if not blocks:
            import asyncio  # It is slow to import.

        self._event = threading.Event() if blocks else asyncio.Event()

    def open(self) -> None:
        self._event.set()

    async def wait(self) -> None:
        if isinstance(self._event, threading.Event):
            self._event.wait()
        else:
            await self._event.wait()


class _Run:
    """One service on its way up."""

    def __init__(self, project: AsyncProject, definition: ServiceDefinition, say: Callable[[str], object]) -> None:
        self.definition, self.plan = definition, project._plans[definition.name]
        self.reached: set[Condition] = set()
        self.failure: str | None = None
        """Why it will reach no more."""
        self._project, self._computer = project, project.services[definition.name]
        self._say: Callable[[str], object] = lambda text: say(f"{definition.name}: {text}")
        self._process: Process | None = None
        self._started_at = self._check_at = 0.0
        self._failed_checks = 0

    async def start(self) -> None:
        definition, computer = self.definition, self._computer
        process = await main_process(computer)
        was_running = process is not None and process.state == "running"
        if not (self.plan.command and process is None):
            await computer.wake()  # That starts a command again which a sleep had ended.
            process = await main_process(computer)
        for path, config in definition.files.items():
            file = shlex.quote(path)
            script = f"mkdir -p {shlex.quote(posixpath.dirname(path))} && cat > {file}"
            script += f" && chmod {config.mode:o} {file}" if config.mode is not None else ""
            script += f" && chown {config.owner} {file}" if config.owner else ""
            if (await computer.exec(script, stdin=config.content, user="root")).status != "succeeded":
                raise BackendUnavailableError(f"Its config {path} could not be written.")
        if self.plan.command and not (process and process.state != "exited"):
            process = await self._start_command(self.plan.command, process)
        self._process, self._started_at = process, time.monotonic()
        self._check_at = self._started_at + (0 if was_running else self._pause())
        self._say("running" if was_running else "started")

    async def _start_command(self, command: str, earlier: Process | None) -> Process:
        """Its request id follows from the run before, so that two `up`s at once start it once."""
        definition, processes = self.definition, self._computer.processes
        if earlier:
            await processes.kill(earlier.id)  # Or the next wake would start both.
        restart: Restart = "wake" if definition.restart == "no" or definition.most_restarts else "always"
        return await processes.start(
            command, request_scope=SCOPE, request_id=f"after-{earlier.id}" if earlier else "first", restart=restart,
            terminal=definition.has_terminal, open_stdin=definition.has_open_stdin and not definition.has_terminal,
        )  # fmt: skip

    def _is_in_start_period(self) -> bool:
        check = self.plan.health_check
        return check is not None and time.monotonic() - self._started_at < check.start_period_ms / 1000

    def _pause(self) -> float:
        if not (check := self.plan.health_check):
            return 0
        return (
            min(check.start_interval_ms, check.interval_ms) if self._is_in_start_period() else check.interval_ms
        ) / 1000

    def until_next_look(self) -> float:
        return min(max((time.monotonic() - self._started_at) / 20, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)

    async def look(self, deadline: float) -> None:
        if self._process and (process := await self._computer.processes.get(self._process.id)).state == "exited":
            self._say(ending := "was lost" if process.exit_code is None else f"exited with {process.exit_code}")
            if process.exit_code == 0:
                await self._project.stop(self.definition.name)  # So that no wake does its work again.
                self.reached.add("service_completed_successfully")
            self.failure = ending
        elif (
            (check := self.plan.health_check)
            and "service_healthy" not in self.reached
            and time.monotonic() >= self._check_at
        ):
            counts = not self._is_in_start_period()
            result = await run_check(self._computer, check, (deadline - time.monotonic()) * 1000 + 1)
            self._check_at, self._failed_checks = time.monotonic() + self._pause(), self._failed_checks + counts
            if result.status == "succeeded":
                self._say("healthy")
                self.reached.add("service_healthy")
            elif self._failed_checks >= check.retries and time.monotonic() < deadline:
                printed = (result.output.stdout + result.output.stderr).strip()[-500:] if result.output else ""
                self.failure = f"is unhealthy: its check {result.status.replace('_', ' ')}{printed and f' ({printed})'}"

    async def error(self, what: str) -> BackendUnavailableError:
        log = self._process and (await self._computer.processes.logs(self._process.id, limit=_LOG_BYTES)).text.strip()
        ending = f" Its log ends:\n{log}" if log else ""
        return BackendUnavailableError(f"The service {self.definition.name} {what}.{ending}")


def _goals(runs: dict[str, _Run], waits: bool) -> dict[tuple[str, Condition], bool]:
    """What must be reached, and whether a failure to reach it fails `up`."""
    goals: dict[tuple[str, Condition], bool] = {}
    for name, run in runs.items():
        for other, (condition, is_required) in run.definition.depends_on.items():
            goals[other, condition] = is_required or goals.get((other, condition), False)
            if condition == "service_healthy" and not runs[other].plan.health_check:
                raise InvalidRequestError(f"{name} waits for {other} to be healthy, and that has no health check.")
            if condition == "service_completed_successfully" and not runs[other].plan.command:
                raise InvalidRequestError(f"{name} waits for {other} to complete, and that has no command.")
    for name, run in runs.items():
        if waits and run.plan.health_check and (name, "service_completed_successfully") not in goals:
            goals.setdefault((name, "service_healthy"), True)
    return goals


async def start(project: AsyncProject, definition: Definition, options: UpOptions) -> None:
    timeout_ms, waiting = options.get("timeout_ms"), project._transport.waiting
    deadline = math.inf if timeout_ms is None else time.monotonic() + timeout_ms / 1000
    saying, is_over = threading.Lock(), False

    def say(line: str) -> None:
        with saying:
            if not is_over and (on_progress := options.get("on_progress")):
                on_progress(line)

    runs = {name: _Run(project, service, say) for name, service in definition.services.items()}
    goals = _goals(runs, options.get("wait", True))
    gates = {goal: _Gate(waiting.blocks) for goal in goals}

    def settle(name: str, run: _Run) -> bool:
        """Open the gate of each of its goals that is settled. Returns whether all are."""
        own = [goal for goal in goals if goal[0] == name]
        settled = [goal for goal in own if goal[1] in run.reached or (run.failure is not None and not goals[goal])]
        for goal in settled:
            gates[goal].open()
        return settled == own

    async def bring_up(name: str, run: _Run) -> None:
        for other, dependency in run.definition.depends_on.items():
            await gates[other, dependency.condition].wait()
        if is_over:
            return
        with about(name):
            await run.start()
        if run.plan.ports:
            await _check_ports(project)
        run.reached.add("service_started")
        while not (is_over or settle(name, run)):
            if run.failure:
                raise await run.error(run.failure)
            if time.monotonic() >= deadline:
                raise await run.error(f"was not ready within {timeout_ms} ms")
            await waiting.sleep(run.until_next_look())
            await run.look(deadline)

    try:
        await waiting.side_by_side([bring_up(name, run) for name, run in runs.items()])
    finally:
        is_over = True  # A thread cannot be cancelled.
        for gate in gates.values():
            gate.open()


async def _check_ports(project: AsyncProject) -> None:
    for member in await project._members():
        for port in member.ports:
            if port.error:
                raise ComputerPortConflictError(
                    f"Port {port.target} of {member.computer.name} cannot be published on {port.error}. "
                    "Free that port, or give --ignore ports."
                )
