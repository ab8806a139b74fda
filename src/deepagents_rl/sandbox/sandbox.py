"""Where workspaces come from, and the choice of how their commands are confined."""

import errno
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from deepagents_rl.cache import cache_dir
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.sandbox import tiers
from deepagents_rl.sandbox.baseline import Baseline, make_baseline
from deepagents_rl.sandbox.commands import Commands
from deepagents_rl.sandbox.pool import Slot, lease
from deepagents_rl.sandbox.probe import probe
from deepagents_rl.sandbox.workspace import Workspace
from deepagents_rl.tasks import runtime_of, source_tree
from deepagents_rl.tasks.patches import PatchError

log = logging.getLogger(__name__)


class Sandbox:
    """Safe to share between threads. `protected` are files that no command may read, such as task files."""

    def __init__(self, config: SandboxConfig, protected: Sequence[Path] = ()) -> None:
        self.config = config
        self._protected = tuple(sorted({path.resolve() for path in protected}))
        self._choice: tuple[Commands, str] | None = None
        self._lock = threading.Lock()

    @property
    def tier(self) -> str | None:
        """The name of the tier in use, or None if none passes the probe."""
        tier = self._chosen()[0].tier
        return tier.name if tier else None

    @property
    def can_execute(self) -> bool:
        return self.tier is not None

    @property
    def explanation(self) -> str:
        """How commands are confined, or why they cannot be and what to do about it."""
        return self._chosen()[1]

    @contextmanager
    def workspace(self, task: Task) -> Iterator[Workspace]:
        """A private copy of the task's repository, with its bug planted."""
        commands = self._chosen()[0]
        generated = runtime.generated if (runtime := runtime_of(task)) else ""
        try:
            baseline = make_baseline(source_tree(task), task.setup_patch + generated, self._protected_in(task))
        except PatchError as error:
            raise InputError(f"Task {task.instance_id}: setup_patch does not apply to its source ({error}).") from error
        with ExitStack() as stack:
            try:
                slot = stack.enter_context(_lease(baseline, commands.tier))
            except OSError as error:
                raise Fault(f"No workspace could be made in {cache_dir()}: {error}. Check its free space.") from error
            yield Workspace(task, slot, commands)

    def interrupt(self) -> None:
        """End every running command. Each raises `Fault`."""
        if self._choice:
            self._choice[0].interrupt()

    def _protected_in(self, task: Task) -> frozenset[str]:
        """A task file may lie in the very folder that it describes."""
        if not task.repo or not Path(task.repo).is_absolute():
            return frozenset()
        folder = Path(task.repo).resolve()
        return frozenset(str(path.relative_to(folder)) for path in self._protected if path.is_relative_to(folder))

    def _chosen(self) -> tuple[Commands, str]:
        with self._lock:
            if self._choice is None:
                self._choice = self._choose()
                log.debug("%s", self._choice[1])
            return self._choice

    def _choose(self) -> tuple[Commands, str]:
        (nothing := cache_dir() / "workspaces" / "empty").parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        nothing.mkdir(exist_ok=True)
        refusals = []
        for tier in tiers.candidates(self.config.tier):
            commands = Commands(self.config, tier, self._protected)
            if tier.name == "unconfined":
                return commands, "Commands run unconfined: the model can read your files and reach the network."
            try:
                with _lease(make_baseline(nothing, "", frozenset()), tier) as slot:
                    problem = probe(commands, slot)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                problem = str(error)
            if problem is None:
                return commands, f"Commands are confined by {tier.name} ({tier.means})."
            log.debug("%s (%s) failed the probe: %s", tier.name, tier.means, problem)
            refusals.append(f"{tier.name}: {problem}")
        reasons = "; ".join(dict.fromkeys(refusals)) or f"{self.config.tier} does not exist on this system"
        return Commands(self.config, None, self._protected), (
            f"No sandbox works here ({reasons}), so `execute` and local grading are withheld. Install bubblewrap, "
            "or, on a machine with nothing to lose, set sandbox.tier=unconfined."
        )


def _lease(baseline: Baseline, tier: tiers.Tier | None) -> AbstractContextManager[Slot]:
    own_user = tier is not None and tier.own_user
    layout = type(tier).__name__.lower() if own_user else "plain"
    return lease(cache_dir() / "workspaces", baseline, layout, own_user)
