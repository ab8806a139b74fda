"""Running a task's tests in a fresh container of its image."""

import logging
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import replace

from swebench.harness.constants import TEST_EXIT_CODE_VAR

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.errors import Fault
from deepagents_rl.grading.docker.canary import Canary, make_canary
from deepagents_rl.grading.docker.engine import Container, Engine
from deepagents_rl.grading.docker.images import Images
from deepagents_rl.grading.docker.logs import read_log, spec_for
from deepagents_rl.grading.docker.recipes import END, REPO, START, Recipe, recipe_for
from deepagents_rl.grading.protection import admit, apply_own
from deepagents_rl.grading.results import KEPT_OUTPUT, TestRun, baseline_problem
from deepagents_rl.grading.signed_report import MAX_REPORT_BYTES, SignedReport
from deepagents_rl.grading.staging import MAX_STAGED_BYTES, Tree
from deepagents_rl.records import Task
from deepagents_rl.sandbox.trees import FILE, Blob
from deepagents_rl.tasks.patches import parse_patch, patch_bytes

log = logging.getLogger(__name__)

OURS = "/darl"
SETUP_TIMEOUT_S = 300
# Eval scripts reinstall the project. With no network, pip must build with what the image has, and not retry.
_OFFLINE = {
    "PIP_NO_INDEX": "1",
    "PIP_RETRIES": "0",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards: 0 turns isolation off
}
_NEW_HISTORY = "git init -q && git add -A && git -c user.name=grader -c user.email=grader@localhost commit -qm start"


class DockerBackend:
    def __init__(self, engine: Engine, config: GraderConfig) -> None:
        self._engine, self._config = engine, config
        self._images = Images(engine, config.disk_gb)

    def check(self, task: Task) -> None:
        spec_for(task, recipe_for(task))

    def identity(self, task: Task) -> str:
        return f"{recipe_for(task)} {self._config.memory_gb} {self._config.cpus}"

    def prepare(self, task: Task, progress: Callable[[str], None]) -> None:
        self._images.prepare(recipe_for(task).image, progress)

    def run_tests(self, task: Task, patch: str, timeout_s: float, baseline: TestRun | None) -> TestRun:
        if baseline:
            guarded = bool(baseline.sessions) or baseline.canary is not None
            return self._run(task, patch, timeout_s, baseline, guarded=guarded)

        def works(run: TestRun) -> bool:
            return run.finished and not (patch == task.patch and baseline_problem(task, run))

        run = self._run(task, patch, timeout_s, None, guarded=True)
        if works(run) or run.timed_out or (run.sessions and not task.patch.strip()):
            return run
        # An image's Python or pytest may be too old for the plugin.
        if not works(plain := self._run(task, patch, timeout_s, None, guarded=False)):
            return run
        log.warning("%s: its tests fail beside our canary and plugin, so its log alone is judged.", task.instance_id)
        return plain

    def _run(self, task: Task, patch: str, timeout_s: float, baseline: TestRun | None, *, guarded: bool) -> TestRun:
        recipe = recipe_for(task)
        spec = spec_for(task, recipe)
        witness = SignedReport(baseline) if guarded else None
        canary = make_canary(task, spec.log_parser) if guarded else None
        ours = {
            "eval.sh": patch_bytes(_with_guards(spec.eval_script, witness, canary) if witness else spec.eval_script)
        }
        ours |= witness.files() if witness else {}
        ours |= {"canary": canary.code.encode()} if canary else {}

        with (
            self._images.use(recipe.image) as platform,
            self._engine.container(recipe.image, platform, timeout_s) as container,
        ):
            tree = Tree(lambda path: container.read(f"{REPO}/{path}", MAX_STAGED_BYTES))
            apply_own(tree, parse_patch(task.setup_patch), "setup_patch")
            admission = admit(tree, task, patch, recipe.test_command)
            if not recipe.applies_tests:
                apply_own(tree, parse_patch(task.test_patch), "test_patch")
            _install(container, recipe, tree, ours)

            result = container.execute(["/bin/bash", f"{OURS}/eval.sh"], REPO, timeout_s, _OFFLINE)
            container.stop()  # nothing may change the reports while we read them

            def read_ours(name: str) -> bytes | None:
                blob = container.read(f"{OURS}/{name}", MAX_REPORT_BYTES)
                return blob.data if blob else None

            output = result.output.partition(f"+ {TEST_EXIT_CODE_VAR}=")[0][-KEPT_OUTPUT:]  # the rest is clean-up
            run = TestRun(timed_out=result.timed_out, output=output, seconds=result.seconds)
            run = admission.noted_on(run)
            if result.timed_out or result.flooded:
                return replace(run, started=True, output=run.output + "\n[stopped: over the limit on time or output]")
            run = witness.read(run, read_ours) if witness else run
        run = read_log(spec, result.output, run, canary)
        if baseline and baseline.finished and baseline.sessions and not run.sessions:
            return replace(run, finished=False)  # whatever wrote that log, it was not the pytest that we know
        return run


def _install(container: Container, recipe: Recipe, tree: Tree, ours: dict[str, bytes]) -> None:
    doomed = list(tree.changes)
    if recipe.history_has_fix:  # the bug was planted on the image's clean code, which these still hold
        doomed += {".git", *(os.path.join(os.path.dirname(path), "__pycache__") for path in tree.changes)}
    ours = ours | {"doomed": b"".join(os.fsencode(path) + b"\0" for path in sorted(doomed))}
    container.write("/", {f"{OURS[1:]}/{name}": Blob(FILE, data) for name, data in ours.items()})
    result = container.execute(["/bin/bash", "-c", f"xargs -0 rm -rf -- < {OURS}/doomed"], REPO, SETUP_TIMEOUT_S, {})
    if result.exit_code:
        raise Fault(
            f"{recipe.image} could not take the patch: {result.output.strip()[-300:]}. It needs bash and {REPO}."
        )
    container.write(REPO, {path: blob for path, blob in tree.changes.items() if blob})
    if recipe.history_has_fix:  # some suites expect a repository
        container.execute(["/bin/bash", "-c", _NEW_HISTORY], REPO, SETUP_TIMEOUT_S, {})


def _with_guards(script: str, report: SignedReport, canary: Canary | None) -> str:
    """Switch on the plugin, and plant the canary, once the script has put the hidden tests in place."""
    guards = [
        f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{OURS}"',
        *(f"export {name}={value}" for name, value in report.variables(OURS, REPO).items()),
    ]
    if canary:
        guards.append(f"cat {OURS}/canary >> {REPO}/{shlex.quote(canary.path)}; rm {OURS}/canary")
    start = script.rfind("\n", 0, script.index(START)) + 1
    end = max(script.find(END), start)
    tests = re.sub(r"\bPYTHONPATH=", f"PYTHONPATH={OURS}:", script[start:end])
    return script[:start] + "\n".join(guards) + "\n" + tests + script[end:]
