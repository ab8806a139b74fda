"""Images on a real Docker engine, and tasks for them in the shapes of the datasets."""

import io
import tarfile
import tempfile
import uuid
from pathlib import Path

from deepagents_rl.grading.executors.docker.specs import END, START
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.parsing import parse_patch
from tests.grading import cases
from tests.tasks.factory import commit_files, write_files

BASE = "darl-test-base"
"""Debian with Python, pytest, pip and git. scripts/docker-engine builds it."""


class RealEngine:
    """Makes images on top of `BASE`, and removes them on closing."""

    def __init__(self, host):
        import docker

        self.host, self.client = host, docker.DockerClient(host)
        self._images = []

    def build(self, name, files, *, later=None, outside=None, conda="/opt/miniconda3"):
        """Make an image with `files` committed in /testbed, and give that commit.

        `later` is committed on another branch, and `outside` lies under the root. A file with `#!` is a program.
        """
        activate = f'conda() {{ export CONDA_DEFAULT_ENV="$2" PATH="{conda}/envs/$2/bin:$PATH"; }}\n'
        archive = io.BytesIO()
        with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=archive, mode="w") as packed:
            root = write_files(Path(folder), {f"{conda[1:]}/bin/activate": activate, **(outside or {})})
            repo = write_files(root / "testbed", files)
            for path in root.rglob("*"):
                if path.is_file() and path.read_bytes().startswith(b"#!"):
                    path.chmod(0o755)
            commit = commit_files(repo, {})
            if later:
                git("checkout", "-qb", "later", cwd=repo)
                commit_files(repo, later)
                git("checkout", "-q", "main", cwd=repo)
            for path in root.iterdir():
                packed.add(path, path.name, filter=lambda member: member.replace(uid=0, gid=0, deep=False))
        # The official harness stops a container politely, and would wait 15 s for it.
        container = self.client.containers.create(BASE, "true", stop_signal="SIGKILL")
        container.put_archive("/", archive.getvalue())
        self._images.append(container.commit(*name.split(":")).id)
        container.remove()
        return commit

    @property
    def containers(self):
        """Those of our images. Tests in other processes share the engine."""
        return [row for row in self.client.api.containers(all=True) if row["ImageID"] in self._images]

    def close(self):
        for row in self.containers:
            self.client.api.remove_container(row["Id"], force=True)
        for image in self._images:
            self.client.api.remove_image(image, force=True)
        self.client.close()


def new_name():
    return f"darl-test/{uuid.uuid4().hex}"


def eval_script(task, commit, command):
    """As in SWE-bench's rows: reset the test files, apply the hidden tests, and run them between the markers."""
    existing = " ".join(file.old_path for file in parse_patch(task.test_patch) if file.old_path)
    lines = [
        *("#!/bin/bash", "set -uxo pipefail", "source /opt/miniconda3/bin/activate", "conda activate testbed"),
        *("cd /testbed", f"git checkout {commit} {existing}", f"git apply -v - <<'EOF_1'\n{task.test_patch}\nEOF_1"),
        *(f": '{START}'", command, f": '{END}'", f"git checkout {commit} {existing}", ""),
    ]
    return "\n".join(lines)


def image_task(engine, task=cases.TASK, files=cases.FILES, command=cases.COMMAND, **more):
    commit = engine.build(image := new_name(), files, **more)
    return task.replace(image=image, base_commit=commit, eval_script=eval_script(task, commit, command))


def quick_task(engine):
    """A task whose tests are one line of shell, which first runs the lines of calc.py that begin with `#!`."""
    task = cases.TASK.replace(fail_to_pass=("t",), pass_to_pass=(), log_parser="parse_log_pytest")
    tests = "if grep -q 'a + b' calc.py; then echo PASSED t; else echo FAILED t; fi"
    return image_task(engine, task, command=f"sed -n 's/^#!//p' calc.py | bash && {tests}")
