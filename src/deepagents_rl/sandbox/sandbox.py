"""Where workspaces come from, and the choice of how their commands are confined."""

import errno
import logging
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from deepagents_rl.cache import cache_dir
from deepagents_rl.config import Config
from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.sandbox.confinement import tiers
from deepagents_rl.sandbox.confinement.commands import HostShell
from deepagents_rl.sandbox.confinement.probe import probe
from deepagents_rl.sandbox.confinement.view import View, make_view
from deepagents_rl.sandbox.container import engine_answers
from deepagents_rl.sandbox.container.layout import image_of, needs_container
from deepagents_rl.sandbox.host.baseline import Baseline, make_baseline
from deepagents_rl.sandbox.host.pool import Slot, lease
from deepagents_rl.sandbox.shell import Shell
from deepagents_rl.sandbox.workspace import Workspace
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks import python_env, runtime_of, source_tree, spec_paths
from deepagents_rl.tasks.patches.parsing import PatchError

if TYPE_CHECKING:
    from deepagents_rl.sandbox.container.images import Images
    from deepagents_rl.sandbox.container.shell import ContainerShell

log = logging.getLogger(__name__)


class Interruptible(Protocol):
    """Whatever runs commands for a sandbox: a shell here, or the nodes of a cluster."""

    def interrupt(self) -> None: ...


class Sandbox:
    """Lends workspaces, and chooses how their commands are confined. Safe to share between threads.

    `protected` are files that no command may read, such as task files. `docker` has the budget for images and the
    processor limit, for tasks whose commands run in a container.
    """

    def __init__(
        self, config: SandboxConfig, protected: Sequence[Path] = (), docker: GraderConfig | None = None
    ) -> None:
        self.config, self._docker = config, docker or GraderConfig()
        self._protected = tuple(sorted({path.resolve() for path in protected}))
        self._choice: tuple[tiers.Tier | None, str] | None = None
        self._images: Images | None = None
        self._running: weakref.WeakSet[Interruptible] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def tier(self) -> str | None:
        """The name of the tier in use, or None if none passes the probe."""
        tier = self._chosen()[0]
        return tier.name if tier else None

    @property
    def can_execute(self) -> bool:
        return self.tier is not None

    def can_run(self, task: Task) -> bool:
        """Whether commands get the task's own Python and packages, in the sandbox or in a container of its image.

        A task with no hidden tests names no packages, so a bare Python is all that it needs.
        """
        if needs_container(task):
            return self.has_engine
        return self.can_execute and (runtime_of(task) is not None or not task.fail_to_pass)

    @property
    def explanation(self) -> str:
        """How commands are confined, or why they cannot be and what to do about it."""
        return self._chosen()[1]

    def baseline(self, task: Task) -> Baseline:
        """The task's repository with its bug planted, for reading only."""
        generated = runtime.generated if (runtime := runtime_of(task)) else ""
        try:
            return make_baseline(source_tree(task), task.setup_patch + generated, self.protected_in(task))
        except PatchError as error:
            raise InputError(f"Task {task.instance_id}: setup_patch does not apply to its source ({error}).") from error

    @contextmanager
    def workspace(self, task: Task) -> Iterator[Workspace]:
        """A private copy of the baseline."""
        tier, baseline = self._chosen()[0], self.baseline(task)
        with ExitStack() as stack:
            try:
                slot = stack.enter_context(_lease(baseline, tier))
            except OSError as error:
                raise Fault(f"No workspace could be made in {cache_dir()}: {error}. Check its free space.") from error
            shell: Shell | None = None
            if needs_container(task) and self.has_engine:
                shell = stack.enter_context(closing(self._container_shell(task, slot)))
            elif tier:
                shell = HostShell(self.config, tier, slot, lambda: self._view(task, baseline))
            if shell:
                self.interrupt_too(shell)
            yield Workspace(task, slot, shell)

    def interrupt(self) -> None:
        """End every running command. Each raises `Fault`."""
        with self._lock:
            running = list(self._running)
        for commands in running:
            commands.interrupt()

    def interrupt_too(self, commands: Interruptible) -> None:
        """Have `interrupt` reach these, for as long as they exist."""
        with self._lock:
            self._running.add(commands)

    @cached_property
    def has_engine(self) -> bool:
        """Asked once, so that a run's tools do not change under it. An engine that then goes away gives faults."""
        return engine_answers()

    def _view(self, task: Task, baseline: Baseline) -> View:
        return make_view(python_env(task), self._protected, baseline.source.root)

    def _container_shell(self, task: Task, slot: Slot) -> "ContainerShell":
        from deepagents_rl.sandbox.container.engine import Engine
        from deepagents_rl.sandbox.container.images import Images
        from deepagents_rl.sandbox.container.shell import ContainerShell

        with self._lock:
            if self._images is None:
                self._images = Images(engine := Engine(), self._docker.disk_gb)
                weakref.finalize(self, engine.close)
            return ContainerShell(self._images, image_of(task) or "", task, slot, self.config, self._docker.cpus)

    def protected_in(self, task: Task) -> frozenset[str]:
        """The protected files in the task's source. A task file may lie in the very folder that it describes."""
        if not task.repo or not Path(task.repo).is_absolute():
            return frozenset()
        folder = Path(task.repo).resolve()
        return frozenset(str(path.relative_to(folder)) for path in self._protected if path.is_relative_to(folder))

    def _chosen(self) -> tuple[tiers.Tier | None, str]:
        with self._lock:
            if self._choice is None:
                self._choice = self._choose()
                log.debug("%s", self._choice[1])
            return self._choice

    def _choose(self) -> tuple[tiers.Tier | None, str]:
        (nothing := cache_dir() / "workspaces" / "empty").parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        nothing.mkdir(exist_ok=True)
        refusals = []
        for tier in tiers.candidates(self.config.tier):
            if tier.name == "unconfined":
                return tier, "Commands run unconfined: the model can read your files and reach the network."
            try:
                with _lease(make_baseline(nothing, "", frozenset()), tier) as slot:
                    problem = probe(self.config, tier, slot, self._protected)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                problem = str(error)
            if problem is None:
                return tier, f"Commands are confined by {tier.name} ({tier.means})."
            log.debug("%s (%s) failed the probe: %s", tier.name, tier.means, problem)
            refusals.append(f"{tier.name}: {problem}")
        reasons = "; ".join(dict.fromkeys(refusals)) or f"{self.config.tier} does not exist on this system"
        return None, (
            f"No sandbox works here ({reasons}), so `execute` and local grading are withheld. Install bubblewrap, "
            "or, on a machine with nothing to lose, set sandbox.tier=unconfined."
        )


def protected_files(config: Config, secrets: Secrets, *specs: str | Path) -> list[Path]:
    """The files that every sandbox must hide: secrets, Ray's token, and the task files of the config and `specs`."""
    tasks = (path for spec in (*config.task_specs(), *specs) if spec for path in spec_paths(spec))
    ray_tokens = (os.environ.get("RAY_AUTH_TOKEN_PATH", ""), os.path.expanduser("~/.ray/auth_token"))
    return [*tasks, *secrets.files, *map(Path, filter(os.path.isfile, ray_tokens))]


def _lease(baseline: Baseline, tier: tiers.Tier | None) -> AbstractContextManager[Slot]:
    own_user = tier is not None and tier.own_user
    layout = type(tier).__name__.lower() if own_user else "plain"
    return lease(cache_dir() / "workspaces", baseline, layout, own_user)
