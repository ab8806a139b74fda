"""A run's checkpoints and resume state on the Hub.

| branch | holds |
|---|---|
| `[<name>-]grpo-step-N[-baseline, -final]` | one evaluated adapter, at the root |
| `resume-<name>` | the newest state to go on from, with the run's logs; it keeps no history |
| `darl-runs` | which run has the revisions without a prefix |
| `main` | the code bundle, and that run's final adapter and model card |
"""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.hub.files import masked_copies, run_files, state_files
from deepagents_rl.hub.model_card import model_card
from deepagents_rl.hub.repo import PATIENCE_S, HubRefusal, HubRepo
from deepagents_rl.records import Record
from deepagents_rl.runs.layout import ADAPTER_FILES, RunLayout
from deepagents_rl.secrets import Secrets
from deepagents_rl.textfiles import read_text

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_REGISTRY_BRANCH, _REGISTRY_FILE = "darl-runs", "runs.json"
_POINT_FILE = "resume.json"


class _Stored(Record):
    format_version: int = _FORMAT_VERSION


class _Registry(_Stored):
    prefixes: dict[str, str] = {}
    """What each run's revisions start with, by run name."""


class _ResumePoint(_Stored):
    run_id: str
    step: int


S = TypeVar("S", bound=_Stored)


class HubStore:
    """Call `restore` (to resume), write the run's manifest, `connect`, and then push.

    A smoke run always gets prefixed revisions. A call gives up on an outage after `patience_s`.
    """

    def __init__(
        self,
        repo_id: str,
        token: str | None,
        run_name: str,
        layout: RunLayout,
        secrets: Secrets,
        *,
        smoke: bool = False,
        patience_s: float = PATIENCE_S,
    ) -> None:
        self._repo = HubRepo(repo_id, token, patience_s)
        self._name = run_name
        self._layout = layout
        self._secrets = secrets
        self._smoke = smoke
        self._state_branch = _state_branch(run_name)
        self._prefix: str | None = None

    def connect(self) -> None:
        """Create the repository, check write access and settle the prefix. Refuses a name that another run has."""
        self._repo.open_for_writing()
        self._prefix = f"{self._name}-" if self._smoke else self._claim_prefix()
        point = self._own_point()
        if point is None and self._pushed_steps():
            raise self._name_taken()
        if point and point.step > self._local_step():
            raise InputError(
                f"Hub repository {self._repo.repo_id} has this run at step {point.step}, further than "
                f"{self._layout.root}. Add --resume to go on from there."
            )
        self._repo.branch(self._state_branch)  # a name that git refuses should fail now, not at the first push

    def revision(self, step: int, final: bool = False) -> str:
        if self._prefix is None:
            raise RuntimeError("connect() settles the revision prefix, so it comes first")
        return f"{self._prefix}grpo-step-{step}" + ("-final" if final else "-baseline" if step == 0 else "")

    def push_checkpoint(self, step: int, *, final: bool) -> str:
        """Make `checkpoint-N` the resume point, and give it its revision.

        The revision comes last, so that a step which has one has everything.
        """
        folder = self._layout.checkpoint(step)
        revision = self.revision(step, final)
        weights = state_files(folder, self._secrets)
        self._push_state(step, folder, weights)
        card = model_card(self._layout, self._repo.repo_id, self._name, revision, step)
        adapter: dict[str, Path | bytes] = {name: weights[name] for name in ADAPTER_FILES}
        adapter["README.md"] = self._secrets.redact(card).encode()
        message = f"{self._name}: the adapter after step {step}"
        if final and not self._prefix:
            self._repo.commit("main", adapter, message, replaces=lambda path: False)
        with masked_copies([self._layout.evaluation(step), self._layout.resolved_model], self._secrets) as records:
            self._repo.commit(revision, {**adapter, **records}, message)
        return revision

    def push_resume_state(self, step: int) -> None:
        """Make `resume-N` the resume point. At a checkpoint's step, this brings the Hub's logs up to date."""
        folder = self._layout.checkpoint(step)
        if not folder.is_dir():
            folder = self._layout.resume_state(step)
        self._push_state(step, folder, state_files(folder, self._secrets))

    def unpushed(self) -> list[int]:
        """The steps of local checkpoints that have no revision yet."""
        return sorted(set(self._layout.steps("checkpoint")) - self._pushed_steps())

    def restore(self) -> bool:
        """Bring the run's newest state and its run files into the run folder.

        False means that the Hub has nothing for this folder: no state under this name, another run's, or none
        newer than the folder's own. An outage is an error.
        """
        commit = self._repo.heads().get(self._state_branch)
        point = _read_record(self._repo, commit, _POINT_FILE, _ResumePoint)
        if commit is None or point is None:
            return False
        if self._layout.manifest.exists() and (self._run_id() != point.run_id or self._local_step() >= point.step):
            return False
        root = self._layout.root
        root.mkdir(parents=True, exist_ok=True)
        staging = root / ".restoring"
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        try:
            self._repo.download(commit, _run_paths(self._repo, commit), staging)
            # Manifest first and state last: a kill in between leaves an older copy, which the next call replaces.
            order = {self._layout.manifest: -1, self._layout.checkpoint(point.step): 1}
            order[self._layout.resume_state(point.step)] = 1
            for path in sorted(staging.iterdir(), key=lambda path: order.get(root / path.name, 0)):
                if (root / path.name).is_dir():
                    (root / path.name).rename(staging / f".old-{path.name}")
                path.replace(root / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return True

    def load_revision(self, revision: str, folder: Path) -> None:
        """Download a revision's adapter into `folder`, from the Hub itself and never from a cache."""
        commit = self._repo.heads().get(revision)
        if commit is None or not self._repo.files(commit).keys() >= set(ADAPTER_FILES):
            raise DarlError(f"Hub repository {self._repo.repo_id} has no adapter at {revision}. Check the revision.")
        self._repo.download(commit, ADAPTER_FILES, folder)

    def _push_state(self, step: int, folder: Path, weights: Mapping[str, Path]) -> None:
        point = self._own_point()
        if point and point.step > step:  # an older checkpoint is being caught up on
            return
        files: dict[str, Path | bytes] = {f"{folder.name}/{name}": path for name, path in weights.items()}
        if (adapter := self._layout.adapter).is_dir():
            files |= {f"{adapter.name}/{name}": path for name, path in state_files(adapter, self._secrets).items()}
        files[_POINT_FILE] = _ResumePoint(run_id=self._run_id(), step=step).to_json().encode()
        with masked_copies(run_files(self._layout), self._secrets) as copies:
            self._repo.commit(self._state_branch, {**files, **copies}, f"{self._name}: the state after step {step}")
        try:
            self._repo.purge_history(self._state_branch)
        except DarlError as error:
            log.warning("Old resume state stays on the Hub until the next push. %s", error)

    def _own_point(self) -> _ResumePoint | None:
        point = _read_record(self._repo, self._repo.heads().get(self._state_branch), _POINT_FILE, _ResumePoint)
        if point and point.run_id != self._run_id():
            raise self._name_taken()
        return point

    def _claim_prefix(self) -> str:
        """The first run to ask gets no prefix. Two that ask at once are put in order by the Hub."""
        for _ in range(5):
            head = self._repo.branch(_REGISTRY_BRANCH)
            prefixes = (_read_record(self._repo, head, _REGISTRY_FILE, _Registry) or _Registry()).prefixes
            if self._name in prefixes:
                return prefixes[self._name]
            heads = self._repo.heads()
            taken = (
                "" in prefixes.values()
                or any(branch.startswith("grpo-step-") for branch in heads)
                or ADAPTER_FILES[0] in self._repo.files(heads["main"])
            )
            prefix = f"{self._name}-" if taken else ""
            content = _Registry(prefixes=prefixes | {self._name: prefix}).to_json().encode()
            try:
                self._repo.commit(_REGISTRY_BRANCH, {_REGISTRY_FILE: content}, f"Add the run {self._name}", parent=head)
            except HubRefusal as refusal:
                if refusal.status != 412:
                    raise
            else:
                return prefix
        raise DarlError(f"Hub repository {self._repo.repo_id}: other runs keep changing {_REGISTRY_BRANCH}. Try again.")

    def _pushed_steps(self) -> set[int]:
        pattern = re.compile(re.escape(self.revision(1).removesuffix("1")) + r"(\d+)(-baseline|-final)?")
        return {
            int(match[1])
            for branch, commit in self._repo.heads().items()
            if (match := pattern.fullmatch(branch)) and commit != self._repo.first_commit
        }

    def _local_step(self) -> int:
        return max([-1, *self._layout.steps("checkpoint"), *self._layout.steps("resume")])

    def _run_id(self) -> str:
        return str(json.loads(read_text(self._layout.manifest))["run_id"])

    def _name_taken(self) -> InputError:
        return InputError(
            f"Hub repository {self._repo.repo_id} already holds another run named '{self._name}'. To go on with "
            "that one, use --resume with an empty --out folder. For a new run, choose another run.name."
        )


def fetch_run(repo_id: str, run_name: str, token: str | None, folder: Path) -> None:
    """Download a run's small files and logs, without weights, into `folder`."""
    repo = HubRepo(repo_id, token)
    heads = repo.heads()
    commit = heads.get(_state_branch(run_name))
    if commit is None or _read_record(repo, commit, _POINT_FILE, _ResumePoint) is None:
        start = _state_branch("")
        others = sorted({name.removeprefix(start) for name in heads if name.startswith(start)} - {run_name})
        hint = f"It has: {', '.join(others)}." if others else "Check the repository's name and HF_TOKEN."
        raise InputError(f"Hub repository {repo_id} has no run named '{run_name}'. {hint}")
    repo.download(commit, [path for path in _run_paths(repo, commit) if "/" not in path], folder)


def _state_branch(run_name: str) -> str:
    return f"resume-{run_name}"


def _run_paths(repo: HubRepo, commit: str) -> list[str]:
    """The files of a state commit that belong in a run folder. No such name can lead out of it."""
    return [path for path in repo.files(commit) if path != _POINT_FILE and re.fullmatch(r"([\w-]+/)?\w[\w.-]*", path)]


def _read_record(repo: HubRepo, commit: str | None, path: str, kind: type[S]) -> S | None:
    if commit is None or (content := repo.read(commit, path)) is None:
        return None
    try:
        if _Stored.model_validate_json(content).format_version > _FORMAT_VERSION:
            raise DarlError(f"Hub repository {repo.repo_id}: a newer deepagents-rl wrote {path}. Upgrade to go on.")
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise DarlError(f"Hub repository {repo.repo_id}: {path} is damaged. Use another repository.") from error
