"""A host: every part, what each is given, and what runs at each moment of its life, in order."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hutch.contract.limits import RESERVED_PORTS
from hutch.contract.seam import Invocation, Liveness
from hutch.host.builds.build import Parts
from hutch.host.builds.cache import StepCache
from hutch.host.builds.layers import Layers
from hutch.host.builds.operations import Builds
from hutch.host.builds.recent import RecentBuilds
from hutch.host.builds.running import StepRunner
from hutch.host.checks import Checks
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Services
from hutch.host.computers.deadlines import Deadlines
from hutch.host.computers.losses import LostGuests
from hutch.host.computers.operations import ComputerOperations
from hutch.host.computers.registry import Computers
from hutch.host.computers.timeline import Timeline
from hutch.host.computers.usage import UsageMeter
from hutch.host.core.admission import AdmissionWindow
from hutch.host.core.clock import Clock
from hutch.host.core.copies import disown_foreign_guests
from hutch.host.core.dispatch import Dispatcher
from hutch.host.core.errors import no_such_computer
from hutch.host.core.faces import Faces
from hutch.host.core.handlers import handlers_in
from hutch.host.core.home import Home
from hutch.host.core.leases import Leases
from hutch.host.core.receipts import Receipts
from hutch.host.core.status import Status
from hutch.host.core.tasks import Tasks, survive
from hutch.host.core.tokens import Tokens
from hutch.host.files import details, reading
from hutch.host.files.changing import FileChanges
from hutch.host.files.commits import Commits
from hutch.host.files.patching import Patches
from hutch.host.files.transfers import Transfers
from hutch.host.files.watching import Watches
from hutch.host.jobs import running
from hutch.host.jobs.commands import shells
from hutch.host.jobs.commands.cells import Cells
from hutch.host.jobs.commands.history import History
from hutch.host.jobs.commands.keys import RequestKeys
from hutch.host.jobs.commands.operations import Commands
from hutch.host.jobs.hooks import HookCaller, Hooks
from hutch.host.jobs.processes.input import ProcessInput
from hutch.host.jobs.processes.operations import Processes
from hutch.host.jobs.processes.records import ProcessRecords
from hutch.host.jobs.runner import Runner
from hutch.host.jobs.terminals.operations import Terminals
from hutch.host.network.authority import Authorities
from hutch.host.network.egress import Egress
from hutch.host.network.forwarding import Forwarding
from hutch.host.network.ports import Ports
from hutch.host.network.secrets.store import Secrets
from hutch.host.network.secrets.vault import Vault
from hutch.host.projects.networks import ServiceNetworks
from hutch.host.projects.operations import Projects
from hutch.host.projects.publishing import PublishedPorts
from hutch.host.steps.recorder import Recorder
from hutch.host.steps.requests import RequestSteps
from hutch.host.steps.showing import StepViews
from hutch.host.steps.undoing import Undoing
from hutch.host.storage.backups import Backups
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.images import Images
from hutch.host.storage.snapshot_changes import SnapshotChanges
from hutch.host.storage.snapshot_exports import SnapshotExports
from hutch.host.storage.snapshots import Snapshots
from hutch.host.storage.sources import Sources
from hutch.host.storage.step_exports import StepExports
from hutch.host.storage.step_snapshots import StepSnapshots
from hutch.host.storage.temporary_guests import TemporaryGuests
from hutch.host.storage.vm_images import VmImages
from hutch.host.storage.volumes import Volumes
from hutch.host.workspace.attachments import Attachments
from hutch.host.workspace.sync import Workspaces

_Steps = Sequence[Callable[[], Awaitable[None]]]
TIDY_SECONDS = 300


@dataclass(frozen=True)
class Settings:
    reserved_ports: frozenset[int] = RESERVED_PORTS
    preview_domain: str = "localhost"
    hooks: Hooks | None = None


class Host:
    """Make one on a running loop, `start` it, and `close` it. Everything in it then runs on that loop."""

    def __init__(self, home: Path, settings: Settings, clock: Clock) -> None:
        self.home, self.clock = Home(home), clock
        ledger, store = self.home.ledger, self.home.store
        tasks = self.tasks = Tasks()
        status = self.status = Status(clock)
        window = AdmissionWindow(ledger, clock)
        receipts = Receipts(ledger, tasks, window)
        tokens = self.tokens = Tokens(ledger, clock, receipts)

        free_space = self.free_space = FreeSpace(home, tasks, store.inodes)
        backends = self.backends = Backends(store, ledger, free_space.stop_at_floor)
        services = Services(ledger, store, tasks, clock, status, backends)
        computers = self.computers = Computers(services)
        deadlines = self.deadlines = Deadlines(ledger, tasks, clock, computers)
        faces = self.faces = Faces()
        losses = LostGuests(ledger, tasks, status)
        timeline = Timeline(ledger, tasks, clock)

        commits = Commits(ledger, tasks, receipts)
        self.authorities = Authorities(home)
        vault = Vault(home, ledger)
        secrets = Secrets(ledger, clock, vault)
        egress = Egress(ledger, tasks, clock, computers, secrets, self.authorities.proxy)
        ports = self.ports = Ports(
            ledger, clock, status, tokens, computers, settings.reserved_ports, settings.preview_domain
        )
        workspaces = Workspaces(ledger)
        attachments = Attachments(ledger, tasks, backends, computers, workspaces)

        sources = Sources(ledger, store, backends)
        volumes = Volumes(store, computers)
        images = Images(ledger, store, tasks, clock, sources, free_space)
        snapshots = Snapshots(ledger, store, tasks, clock, receipts, backends, computers, commits, sources, free_space)
        temporary_guests = TemporaryGuests(store, backends, sources)

        recorder = self._recorder = Recorder(ledger, store, tasks, clock, computers, free_space.require)
        undoing = Undoing(ledger, tasks, clock, receipts, commits, recorder)

        service_networks, published = ServiceNetworks(computers, egress), PublishedPorts(ledger, tasks)
        projects = Projects(ledger, tasks, computers, volumes, published)

        hooks = HookCaller(settings.hooks, ledger, tasks)
        runner = Runner(ledger, tasks, clock, hooks, egress, workspaces, recorder)
        history, process_records = History(ledger, window), ProcessRecords(ledger, clock)
        commands = self._commands = Commands(runner, history, computers)
        terminals = Terminals(runner)
        processes = self._processes = Processes(runner, process_records, ports, computers)

        step_cache = StepCache(ledger, store, tasks, clock, sources)
        layers = Layers(store, clock, commits, sources, images, snapshots, free_space)
        step_runner = StepRunner(home, store, tasks, computers, commands, volumes, layers)

        leases = self._leases = Leases(
            home, ledger, tasks, clock,
            {
                "token": tokens.delete, "computer": computers.delete_by_id, "snapshot": snapshots.delete_by_id,
                "project": projects.delete_by_name,
            },
        )  # fmt: skip

        handlers = handlers_in(
            tokens,
            leases,
            ComputerOperations(
                computers, backends, store, status, egress.check_plan, sources.pin, volumes.pinning, projects.admitting
            ),
            UsageMeter(backends, free_space.above_floor),
            Checks(store, backends),
            losses,
            timeline,
            deadlines,
            faces,
            running,
            details,
            ProcessInput(processes, receipts),
            reading,
            Watches(),
            FileChanges(commits),
            Patches(commits),
            Transfers(commits),
            egress,
            secrets,
            ports,
            Forwarding(),
            attachments,
            images,
            Builds(ledger, tasks, computers, Parts(store, sources, images, step_cache, layers, step_runner)),
            recent_builds := RecentBuilds(clock),
            volumes,
            projects,
            snapshots,
            SnapshotChanges(temporary_guests, sources, snapshots),
            StepViews(recorder),
            undoing,
            StepExports(ledger, store, free_space, recorder),
            StepSnapshots(
                ledger, store, clock, receipts, backends, commits, free_space, snapshots, temporary_guests, recorder
            ),
            SnapshotExports(ledger, store, sources, free_space, images, snapshots),
            Backups(self.home, computers, commits, sources, snapshots, free_space, recorder),
            VmImages(store, free_space),
            commands,
            Cells(commands, history),
            shells,
            RequestKeys(ledger, window),
            processes,
            terminals,
        )
        leases.guard_creations(handlers)
        RequestSteps(recorder).wrap(handlers)
        timeline.note_requests(handlers)
        recent_builds.note_requests(handlers)
        self.dispatcher = Dispatcher(handlers, home, status, tasks, receipts, computers.by_name.get, free_space.require)

        self._on_start: _Steps = (
            lambda: disown_foreign_guests(ledger, store),
            backends.make_default,
            computers.load,
            free_space.reserve_for_ledger,
            hooks.close_inherited,
            commands.adopt_all,
            processes.adopt_all,
            computers.discard_marked_disks,
            computers.sweep_store,
            computers.adopt_guests,
            deadlines.start,
            leases.start,
        )
        services.network_requests = egress.kernel_settings
        services.on_link = (
            free_space.watch,
            egress.reopen,
            service_networks.join,
            published.open,
            commits.recover,
            undoing.recover,
            recorder.on_link,
            processes.restart_all,
        )
        services.on_sleep = (
            workspaces.pull_last,
            commands.cancel_all,
            losses.record_orderly_sleep,
            processes.kill_all,
            terminals.let_starts_finish,
            published.close,
            recorder.on_sleep,
        )
        services.on_delete = (
            deadlines.forget,
            attachments.dismiss_all,
            sources.reclaim_after,
            ports.cut_visits,
            published.close,
            projects.free_volumes_of,
            vault.sweep,
            recorder.on_delete,
        )
        self._on_tidy: _Steps = (
            free_space.reserve_for_ledger,
            free_space.reserve_inodes,
            receipts.forget_old,
            history.forget_expired,
            process_records.forget_expired,
            tokens.forget_expired,
            ports.drop_expired,
            projects.finish_deletions,
            step_cache.forget_unused,
            vault.sweep,
            sources.reclaim,
            computers.discard_marked_disks,
            recorder.discard_strays,
            store.discard_leftovers,
        )
        self._on_close: _Steps = (deadlines.forget_all, hooks.let_closes_finish, timeline.flush, ports.cut_all_visits)

    async def start(self) -> None:
        for step in self._on_start:
            await step()
        self.tasks.spawn_until_done(self.home.store.empty_trash)
        self.tasks.spawn(self._tidy())

    async def _tidy(self) -> None:
        """Drop what need not be kept, now and every few minutes."""
        while True:
            for step in self._on_tidy:
                await survive(step)
            await self.clock.sleep(TIDY_SECONDS)

    async def close(self) -> None:
        """Give up the home. Guests that are awake are left for the next host to adopt."""
        self.status.stopping = True
        for step in self._on_close:
            await survive(step)
        await self.tasks.cancel_all(before_each_round=self.computers.detach_guests)
        await self.backends.close()
        self._leases.close()
        self._recorder.close()
        self.home.close()

    async def liveness(self, name: str, invocation: Invocation) -> Liveness:
        """For embedding code. It is no operation, so that it runs no hook and keeps nothing awake."""
        if (computer := self.computers.by_name.get(name)) is None:
            raise no_such_computer(name)
        if invocation.kind == "process":
            return (await self._processes.describe(computer, invocation.id, renew=False)).state
        return await self._commands.liveness(computer, invocation.id)
