"""The model's commands in a container of the task's image, on a real engine."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import Fault
from deepagents_rl.records import ToolCall
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks.patches.parsing import parse_patch
from deepagents_rl.tasks.patches.writing import make_patch
from deepagents_rl.tools.toolbox import Toolbox
from tests.grading.images import new_name
from tests.tasks.factory import BROKEN, FIXED, make_task, write_files

FILES = {"calc/__init__.py": "", "calc/sums.py": FIXED, "notes/old.txt": "old\n", ".gitignore": "*.so\nbuild/\n"}
CONDA = "opt/conda"
COPIES = (f"{CONDA}/lib/python3.11/site-packages", f"{CONDA}/pkgs/calc-2/site", "usr/pip/_vendor", "testbed/build/lib")


@pytest.fixture(scope="module")
def task(real_engine, tmp_path_factory):
    """A bug that is planted on an image with the right code, and with every kind of copy of it."""
    outside = {f"{folder}/calc/sums.py": FIXED for folder in COPIES} | {
        f"{CONDA}/envs/testbed/bin/only-in-the-image": "#!/bin/sh\necho here\n",
        "usr/share/bundled/calc-2-py3-none-any.whl": f"calc/sums.py {FIXED}",
        "testbed/calc/__pycache__/sums.cpython-39.pyc": FIXED,
        "testbed/calc/compiled.so": "built\n",
    }
    real_engine.build(image := new_name(), FILES, later={"later.txt": "a + b"}, outside=outside, conda=f"/{CONDA}")
    folder = tmp_path_factory.mktemp("shell")
    return make_task(
        folder,
        repo=str(write_files(folder / "source", FILES)),
        test_cmd=None,
        image=image,
        setup_patch=make_patch("calc/sums.py", FIXED, BROKEN),
        patch=make_patch("calc/sums.py", BROKEN, FIXED),
    )


@pytest.fixture
def sandbox(engine):
    yield Sandbox(SandboxConfig(memory_mb=100, disk_mb=40, max_processes=40))
    assert not engine.containers


@pytest.fixture
def workspace(sandbox, task):
    with sandbox.workspace(task) as workspace:
        yield workspace


def test_a_task_that_needs_docker_can_run_only_where_an_engine_answers(task, request):
    assert not Sandbox(SandboxConfig()).can_run(task)
    request.getfixturevalue("engine")
    assert Sandbox(SandboxConfig()).can_run(task)
    assert not Sandbox(SandboxConfig()).can_run(task.replace(image=None))


def test_commands_and_file_tools_see_each_others_changes_and_the_diff_has_both(workspace):
    def call(name, **arguments):
        return Toolbox(workspace).call(ToolCall(name=name, arguments=arguments)).text

    add = "python -c 'from calc.sums import add; print(add(2, 3))'"
    assert call("execute", command=f"only-in-the-image; cat calc/compiled.so; {add}") == "here\nbuilt\n-1"
    call("edit_file", file_path="calc/sums.py", old_string="a - b", new_string="a + b")
    call("write_file", file_path="new/by tool.txt", content="tool\n")
    changes = "echo more >> new/by*; mv notes moved; ln -s /etc notes; mkdir empty; printf x > 'calc/-é.so'"
    assert (
        call("execute", command=f"{add}; git diff --name-only; {changes}; exit 3") == "5\ncalc/sums.py\n[exit code 3]"
    )
    assert "more" in call("read_file", file_path="new/by tool.txt") and "empty/" in call("ls")
    assert "outside the repository" in call("read_file", file_path="notes/passwd")
    assert (workspace.root / "calc/-é.so").read_text() == "x"
    paths = {(file.old_path, file.new_path) for file in parse_patch(workspace.diff())}
    assert paths == {
        ("calc/sums.py", "calc/sums.py"),
        ("notes/old.txt", "moved/old.txt"),
        (None, "new/by tool.txt"),
        (None, "notes"),
    }
    workspace.write("notes/passwd", b"mine\n")
    assert workspace.run("cat notes/passwd; head -c 4 /etc/passwd").output == "mine\nroot"
    workspace.run("git checkout -q . && git clean -qfd")
    assert workspace.diff() == ""


def test_the_container_holds_no_history_no_copy_of_the_fix_and_no_network(workspace):
    assert workspace.run("git log --all --reflog --oneline | wc -l; git fsck --unreachable").output == "1\n"
    places = "/testbed /opt /usr/pip /usr/share/bundled /darl /tmp"
    assert (
        workspace.run(f"grep -Rsl 'a + b' {places}; git cat-file --batch-all-objects --batch | grep -a 'a + b'").output
        == ""
    )
    assert workspace.run("grep -l up /sys/class/net/*/operstate; tail -n+2 /proc/net/route").output == ""


def test_limits_stop_a_command_and_the_next_one_works(workspace):
    assert (
        workspace.run("echo before; touch kept; sleep 600", timeout_s=1).output
        == "before\n[stopped: timed out after 1 s]"
    )
    assert workspace.run("python -c \"b'x' * 200 * 2**20\"").limit == "memory"
    assert workspace.run("kill -9 $$").limit is None
    flood = workspace.run("yes $PATH", max_output=100)
    assert flood.limit == "output" and flood.truncated and len(flood.output) < 200
    forks = "import os, time\nfor _ in range(60): os.fork() or time.sleep(600)"
    assert "Resource temporarily unavailable" in workspace.run(f"python -c '{forks}'").output
    too_much = workspace.run("touch undone; head -c 50M /dev/zero | split -b 1M - /tmp/")
    assert too_much.limit == "disk" and "undone" in too_much.output
    assert workspace.run("ls kept undone /tmp/aa 2>/dev/null; cat /proc/*/comm | grep -c python").output == "kept\n0\n"


def test_wrecking_the_container_is_no_fault(workspace):
    workspace.run("rm -rf /usr/bin /darl /testbed/{*,.git} 2>/dev/null; mkfifo pipe; chmod 0 /testbed; kill -9 -1 1")
    assert workspace.run("echo alive").output == "alive\n" and workspace.files() == [".gitignore"]


def test_an_interrupted_command_is_a_fault(sandbox, workspace):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(workspace.run, "sleep 600")
        while not running.done():
            time.sleep(0.5)
            sandbox.interrupt()
    with pytest.raises(Fault, match="interrupted"):
        running.result()
