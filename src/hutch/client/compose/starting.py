"""The second half of `up`: starting each service once those that it depends on are ready.

Health checks keep Docker's schedule, since files are written for it. An earlier check could pass on the server that a
database runs only while it sets itself up.
"""

import posixpath
import shlex
import time
from collections.abc import Callable

from hutch.client.compose.creating import UpOptions, about
from hutch.client.compose.model import Condition, Definition, ServiceDefinition
from hutch.client.compose.project import SCOPE, AsyncProject, main_process, run_check
from hutch.contract.errors import BackendUnavailableError, ComputerPortConflictError, InvalidRequestError
from hutch.contract.processes import Process, Restart

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 0.5
"""Between looks at services. It is a twentieth of the time since the last of them started."""
_LOG_BYTES = 2000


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
        for path, content in definition.files.items():
            folder, file = shlex.quote(posixpath.dirname(path)), shlex.quote(path)
            written = await computer.exec(f"mkdir -p {folder} && cat > {file}", stdin=content, user="root")
            if written.status != "succeeded":
                raise BackendUnavailableError(f"Its config {path} could not be written.")
        if self.plan.command and not (process and process.state != "exited"):
            process = await self._start_command(self.plan.command, process)
        self._process, self._started_at = process, time.monotonic()
        self._check_at = self._started_at + (0 if was_running else self._pause())
        self.reached.add("service_started")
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

    async def look(self) -> None:
        if self._process and (process := await self._computer.processes.get(self._process.id)).state == "exited":
            self.failure = "was lost" if process.exit_code is None else f"exited with {process.exit_code}"
            self._say(self.failure)
            if process.exit_code == 0:
                await self._project.stop(self.definition.name)  # So that no wake does its work again.
                self.reached.add("service_completed_successfully")
        elif (
            (check := self.plan.health_check)
            and "service_healthy" not in self.reached
            and time.monotonic() >= self._check_at
        ):
            counts = not self._is_in_start_period()
            result = await run_check(self._computer, check)
            self._check_at, self._failed_checks = time.monotonic() + self._pause(), self._failed_checks + counts
            if result.status == "succeeded":
                self.reached.add("service_healthy")
                self._say("healthy")
            elif self._failed_checks >= check.retries:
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
    say, timeout_ms = options.get("on_progress") or (lambda _: None), options.get("timeout_ms")
    deadline = None if timeout_ms is None else time.monotonic() + timeout_ms / 1000
    runs = {name: _Run(project, service, say) for name, service in definition.services.items()}
    goals, unstarted = _goals(runs, options.get("wait", True)), dict(runs)

    def is_settled(name: str, condition: Condition) -> bool:
        return condition in runs[name].reached or runs[name].failure is not None

    last_start = time.monotonic()
    while True:
        while ready := [
            name for name, run in unstarted.items()
            if all(is_settled(other, needed.condition) for other, needed in run.definition.depends_on.items())
        ]:  # fmt: skip
            for name in ready:
                with about(name):
                    await unstarted.pop(name).start()
            if any(runs[name].plan.ports for name in ready):
                await _check_ports(project)
            last_start = time.monotonic()
        if not (
            awaited := [name for name, condition in goals if name not in unstarted and not is_settled(name, condition)]
        ):
            return
        if deadline is not None and time.monotonic() > deadline:
            raise await runs[awaited[0]].error(f"was not ready within {timeout_ms} ms")
        pause = min(max((time.monotonic() - last_start) / 20, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)
        await project._transport.waiting.sleep(pause)
        for name in dict.fromkeys(awaited):
            await runs[name].look()
        for (name, condition), is_required in goals.items():
            if is_required and (failure := runs[name].failure) and condition not in runs[name].reached:
                raise await runs[name].error(failure)


async def _check_ports(project: AsyncProject) -> None:
    for member in await project._members():
        for port in member.ports:
            if port.error:
                raise ComputerPortConflictError(
                    f"Port {port.target} of {member.computer.name} cannot be published on {port.error}. "
                    "Free that port, or give --ignore ports."
                )
