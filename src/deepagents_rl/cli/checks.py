"""What `darl doctor` tries. A check gives its result, or raises a `DarlError` that holds the fix."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import requests

from deepagents_rl.cache import cache_dir
from deepagents_rl.config import Config
from deepagents_rl.errors import DarlError
from deepagents_rl.grading import open_grader
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.hub.repo import HubRepo
from deepagents_rl.publishing.inputs import HUB_ROWS, preview_tasks
from deepagents_rl.records import Record, Task
from deepagents_rl.sandbox import Sandbox, protected_files
from deepagents_rl.secrets import SECRET_NAMES, Secrets, needed_secrets

_PATIENCE_S, _GRADER_PATIENCE_S = 15, 10.0
_LEAST_GB, _COMFORTABLE_GB = 2, 10


class _Result(NamedTuple):
    status: Literal["ok", "warn", "skip"]
    detail: str


class CheckResult(Record):
    """One line of `darl doctor`'s report."""

    check: str
    status: Literal["ok", "warn", "skip", "fail"]
    detail: str


def run_checks(config: Config, secrets: Secrets) -> Iterator[CheckResult]:
    """Every check in turn. One that fails stops no other."""
    on_tasks = _TaskChecks(config, secrets, Sandbox(config.sandbox, protected_files(config, secrets)))
    checks: dict[str, Callable[[], _Result]] = {
        "secrets": lambda: secrets_present(config, secrets),
        "push": lambda: push(config, secrets),
        "hub": lambda: hub(config, secrets),
        "wandb": lambda: wandb(config, secrets),
        "langfuse": lambda: langfuse(config, secrets),
        "disk": disk,
        "tasks": on_tasks.tasks,
        "sandbox": on_tasks.confinement,
        "docker": on_tasks.docker_platform,
        "grader": on_tasks.grader,
        "gpu": lambda: gpu(config, secrets),
    }
    for name, check in checks.items():
        try:
            result = check()
        except (DarlError, OSError) as error:
            yield CheckResult(check=name, status="fail", detail=secrets.redact(str(error)))
        else:
            yield CheckResult(check=name, status=result.status, detail=secrets.redact(result.detail))


def secrets_present(config: Config, secrets: Secrets) -> _Result:
    secrets.require(needed_secrets(config, secrets))
    found = [name for name in SECRET_NAMES if secrets.get(name)]
    files = "".join(f" Read {path}." for path in secrets.files)
    return _Result("ok", (f"Found {', '.join(found)}." if found else "This config needs none.") + files)


def push(config: Config, secrets: Secrets) -> _Result:
    """Only a warning, since the same config may be meant for this machine."""
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return _Result("skip", "This is Kaggle.")
    needed = {"HF_REPO_ID": config.hub.repo_id, "HF_TOKEN": secrets.get("HF_TOKEN")}
    if missing := [name for name, value in needed.items() if not value]:
        return _Result("warn", f"`darl kaggle push` needs {' and '.join(missing)}. Add what it needs to secrets.json.")
    return _Result("ok", "`darl kaggle push` has the secrets that it needs. It signs in to Kaggle itself.")


def require_services(config: Config, secrets: Secrets) -> None:
    """Raise unless each service that a kernel would turn to takes its key now."""
    wandb(config, secrets)
    langfuse(config, secrets)
    home_grader(config, secrets)


def home_grader(config: Config, secrets: Secrets) -> None:
    if config.grader.url:
        checks = _TaskChecks(config, secrets, Sandbox(config.sandbox, protected_files(config, secrets)))
        checks.tasks()
        if checks.for_home():
            checks.grader()


def hub(config: Config, secrets: Secrets) -> _Result:
    if not (config.hub.repo_id and (token := secrets.get("HF_TOKEN"))):
        return _Result("skip", "Without HF_REPO_ID and HF_TOKEN, checkpoints stay on this machine.")
    HubRepo(config.hub.repo_id, token, _PATIENCE_S).open_for_writing()
    return _Result("ok", f"HF_TOKEN may write to {config.hub.repo_id}.")


def wandb(config: Config, secrets: Secrets) -> _Result:
    if "WANDB_API_KEY" not in needed_secrets(config, secrets) or not (key := secrets.get("WANDB_API_KEY")):
        return _Result("skip", "W&B is off or offline, or has no WANDB_API_KEY.")
    url = (secrets.get("WANDB_BASE_URL") or "https://api.wandb.ai").rstrip("/")
    fix = "Copy WANDB_API_KEY again from https://wandb.ai/authorize, or set DARL_WANDB=0."
    reply = _ask("POST", f"{url}/graphql", ("api", key), fix, {"query": "query Viewer { viewer { entity } }"})
    if not (viewer := (reply.get("data") or {}).get("viewer")):  # an unknown key is taken as no key
        raise DarlError(f"{url} does not know this key. {fix}")
    return _Result("ok", f"Signed in as {viewer.get('entity')}; the project is {config.wandb.project}.")


def langfuse(config: Config, secrets: Secrets) -> _Result:
    public, secret = secrets.get("LANGFUSE_PUBLIC_KEY"), secrets.get("LANGFUSE_SECRET_KEY")
    if config.langfuse.enabled is False or not (public and secret):
        return _Result("skip", "Langfuse is off, or lacks a key.")
    host = config.langfuse.host.rstrip("/")
    fix = "Check both keys, and that LANGFUSE_HOST is your project's region; or set DARL_LANGFUSE=0."
    _ask("GET", f"{host}/api/public/projects", (public, secret), fix)
    return _Result("ok", f"{host} takes the keys.")


def _ask(method: str, url: str, auth: tuple[str, str], fix: str, body: dict[str, str] | None = None) -> dict[str, Any]:
    try:
        reply = requests.request(method, url, auth=auth, json=body, timeout=_PATIENCE_S)
        if reply.status_code in (401, 403):
            raise DarlError(f"{url} refused the credentials. {fix}")
        reply.raise_for_status()
        content = reply.json()
    except requests.RequestException as error:
        raise DarlError(f"{url} gave no usable answer ({error}). Check the address and the connection.") from error
    return content if isinstance(content, dict) else {}


def disk() -> _Result:
    fix = "Free some space, or move the cache with DARL_CACHE and the run with --out."
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        raise DarlError(
            f"{cache_dir()} cannot be written ({error.strerror}). Set DARL_CACHE to one that can."
        ) from error
    free = {path: shutil.disk_usage(path).free / 1e9 for path in (cache_dir(), Path.cwd())}
    detail = "Free: " + ", ".join(f"{gb:.1f} GB at {path}" for path, gb in free.items()) + "."
    if min(free.values()) < _LEAST_GB:
        raise DarlError(f"{detail} A model and its checkpoints will not fit. {fix}")
    return _Result("warn", f"{detail} {fix}") if min(free.values()) < _COMFORTABLE_GB else _Result("ok", detail)


def gpu(config: Config, secrets: Secrets) -> _Result:
    if not all(map(find_spec, ("torch", "trl", "peft"))):
        return _Result("skip", 'This install cannot train. To train here too, run: pip install ".[train]"')
    with _training_libraries():
        from deepagents_rl.agent.policies.local import describe_plan
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ and not shutil.which("nvidia-smi"):
        return _Result("skip", "The training libraries import. This kernel has no GPU: a smoke run tests that.")
    return _Result("ok", "\n".join(describe_plan(config, secrets.get("HF_TOKEN"))))


def run_gpu_checks(config: Config) -> Iterator[CheckResult]:
    """Training itself, on random weights. These exist to try the fast paths, so one that is not taken fails."""
    with _training_libraries():
        from deepagents_rl.train.checks.offline import check_offline
    for name, (status, detail) in check_offline(config):
        yield CheckResult(check=name, status="fail" if status == "warn" else status, detail=detail)


@contextmanager
def _training_libraries() -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError) as error:
        fix = 'In a new virtual environment, run: pip install ".[train]" -c requirements.lock'
        raise DarlError(f"The training libraries do not import ({error}). {fix}") from error


class _TaskChecks:
    """The checks that use the config's own tasks. `tasks` comes first: the others use what it found."""

    def __init__(self, config: Config, secrets: Secrets, sandbox: Sandbox) -> None:
        self._config, self._secrets, self._sandbox = config, secrets, sandbox
        self._tested: dict[str, Task] = {}
        self._trained: set[str] = set()

    def tasks(self) -> _Result:
        sets = preview_tasks(self._config, self._sandbox)
        self._tested = {task.instance_id: task for found in sets if found.needs_grader for task in found.tasks}
        self._trained = {task.instance_id for found in sets if not found.is_held_out for task in found.tasks}
        counts = (
            f"{key}: {len(tasks)}{' or more' * (len(tasks) == HUB_ROWS)} in {spec}" for key, spec, _, tasks in sets
        )
        return _Result("ok", "; ".join(counts) + ".")

    def confinement(self) -> _Result:
        if not self._sandbox.can_execute:
            raise DarlError(self._sandbox.explanation)
        return _Result("warn" if self._sandbox.tier == "unconfined" else "ok", self._sandbox.explanation)

    def docker_platform(self) -> _Result:
        if all(task.test_cmd for task in self._tested.values()):
            return _Result("skip", "No task that was loaded needs Docker.")
        if platform.machine().lower() in ("arm64", "aarch64"):
            return _Result(
                "warn",
                "The tasks' images are linux/amd64, and this machine is Arm. A grader here runs them under emulation, "
                "which is slow and fails some tests. Turn on Rosetta or QEMU in Docker and run `darl tasks check`, "
                "or grade on an x86-64 machine.",
            )
        return _Result("ok", "The tasks' images are linux/amd64, like this machine.")

    def for_home(self) -> list[Task]:
        """The tasks that a run may ask the home grader about."""
        settings, tasks = self._config.grader, list(self._tested.values())
        if settings.send == "needed":
            tasks = [task for task in tasks if task.instance_id in self._trained and not task.test_cmd]
        return tasks if settings.url else []

    def grader(self) -> _Result:
        """Grades one reference fix, since a grader that answers may still be unable to run tests."""
        if not self._tested:
            return _Result("skip", "No task that was loaded needs tests.")
        settings, tasks = self._config.grader, self.for_home() or list(self._tested.values())
        changes = {"url": settings.url if self.for_home() else None, "send": "all"}
        settings = settings.model_copy(update=changes | {"patience_s": min(settings.patience_s, _GRADER_PATIENCE_S)})
        where = settings.url or "this machine"
        with open_grader(settings, self._sandbox, self._secrets.get("SWE_GRADER_TOKEN")) as grader:
            ready = grader.ready(tasks)
            if not ready:
                raise DarlError(f"No task is ready on {where}. Start the grader with --prefetch, and let it finish.")
            detail = f"{len(ready)} of {len(tasks)} tasks are ready on {where}."
            if (task := next((task for task in ready if task.patch), None)) is None:
                return _Result("warn", f"{detail} None has a reference fix to try it with.")
            (verdict,) = grader.grade([Submission(task, task.patch)])
        if not verdict.resolved:
            raise DarlError(
                f"The reference fix of {task.instance_id} came back as {verdict.status}: "
                f"{verdict.error or verdict.detail} Run `darl tasks check` where the grader runs."
            )
        return _Result("ok", f"{detail} The reference fix of {task.instance_id} resolves it.")
