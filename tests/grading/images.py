"""Tasks for the stand-in Docker engine, in the shapes of the datasets."""

from deepagents_rl.grading.docker.recipes import END, START
from deepagents_rl.tasks.patches import parse_patch
from tests.grading import cases


def eval_script(task, commit, command):
    """As in SWE-bench's rows: reset the test files, apply the hidden tests, and run them between the markers."""
    existing = " ".join(file.old_path for file in parse_patch(task.test_patch) if file.old_path)
    lines = [
        *("#!/bin/bash", "set -uxo pipefail", "source /opt/miniconda3/bin/activate", "conda activate testbed"),
        *("cd /testbed", f"git checkout {commit} {existing}", f"git apply -v - <<'EOF_1'\n{task.test_patch}\nEOF_1"),
        *(f": '{START}'", command, f": '{END}'", f"git checkout {commit} {existing}", ""),
    ]
    return "\n".join(lines)


def image_task(engine, task=cases.TASK, files=cases.FILES, command=cases.COMMAND, image="acme/calc.x86_64", **sizes):
    commit = engine.publish(image, files, **sizes)
    return task.replace(image=image, base_commit=commit, eval_script=eval_script(task, commit, command))


def quick_task(engine, name, **sizes):
    """A task whose tests are one line of shell, for what does not concern pytest."""
    task = cases.TASK.replace(instance_id=name, fail_to_pass=("t",), pass_to_pass=(), log_parser="parse_log_pytest")
    command = "if grep -q 'a + b' calc.py; then echo PASSED t; else echo FAILED t; fi"
    return image_task(engine, task, command=command, image=f"acme/{name}", **sizes)
