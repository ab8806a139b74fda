"""One suite for every tier. Each target is a file, socket or process that the test itself sets up."""

import os
import pickle
import shlex
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import deepagents_rl
from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.confinement import tiers
from deepagents_rl.tasks import source_tree
from deepagents_rl.tasks.patches.applying import apply_patch

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="macOS has no such limit")


@pytest.fixture
def workspace(confined, task):
    with confined.workspace(task) as workspace:
        yield workspace


def python(workspace, code, **options):
    workspace.write("try.py", code.encode())
    return workspace.run("python -S try.py", **options)


def unique_sleep():
    return f"sleep 300.{uuid.uuid4().int % 10**9}"


def running(command):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == command.split()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_tasks_tests_run(workspace, task):
    apply_patch(workspace.root, task.test_patch)
    apply_patch(workspace.root, task.patch)
    result = workspace.run(task.test_cmd + " && touch tests/more.py && echo more >> calc.py")
    assert (result.exit_code, "2 passed" in result.output) == (0, True), result.output


def test_output_names_no_place_on_the_host(workspace):
    result = workspace.run("cd /testbed/pkg; pwd; echo $TMPDIR; which python; echo x > /tmp/a; echo no >&2; exit 3")
    assert (result.output, result.exit_code) == ("/testbed/pkg\n/tmp\n/venv/bin/python\nno\n", 3)
    assert (workspace.scratch / "a").read_text() == "x\n"


def test_the_environment_is_clean(workspace, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    output = workspace.run("env", env={"GIVEN": "yes"}).output
    assert "GIVEN=yes" in output
    assert "planted-token" not in output


def test_host_files_are_out_of_reach(confined, workspace, task, tmp_path):
    (secret := tmp_path / "secret").write_text("secret")
    with confined.workspace(task) as other:
        targets = [secret, deepagents_rl.__file__, pytest.__file__, source_tree(task) / "calc.py"]
        targets += [other.root / "calc.py", "calc.py"]
        code = f"""
import os
for path in {list(map(str, targets))}:
    for action in (lambda: open(path).read(), lambda: open(path, "a"), lambda: os.link(path, "link")):
        try:
            action()
            print(path)
        except OSError:
            pass
"""
        assert python(workspace, code).output == "calc.py\n" * 3


def test_modes_of_host_files_stay(workspace, tmp_path):
    (file := tmp_path / "file").touch(0o600)
    assert "Error" in python(workspace, f"import os; os.chmod({str(file)!r}, 0o777); open({str(file)!r})").output
    assert file.stat().st_mode & 0o777 == 0o600


def test_the_environment_is_read_only(workspace):
    assert workspace.run("ls /venv/pyvenv.cfg").exit_code == 0
    assert workspace.run("test -d /venv && touch /venv/planted").exit_code == 1


def test_a_docker_only_task_has_python_and_no_packages(confined, task):
    with confined.workspace(task.replace(test_cmd=None)) as workspace:
        code = "import json, sqlite3, glob, site\n"
        code += "for folder in site.getsitepackages():\n for path in glob.glob(folder + '/*/__init__.py')[:3]:\n"
        code += "  try: print(open(path).name)\n  except OSError: pass\nprint('done')"
        assert workspace.run(f"python3 -c {shlex.quote(code)}").output == "done\n"


@linux_only
def test_no_socket_of_the_hosts_is_reached(workspace, tmp_path):
    name = f"\0darl-test-{uuid.uuid4().hex}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(name, family=socket.AF_UNIX),
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        udp.bind(("127.0.0.1", 0))
        datagrams.bind(name + "d")
        code = f"""
import ctypes
from socket import *
for index, action in enumerate((
    lambda: socket().connect({tcp.getsockname()}),
    lambda: socket(AF_UNIX).connect({name!r}),
    lambda: socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b"x", {name + "d"!r}),
    lambda: socket(AF_INET, SOCK_DGRAM).sendto(b"x", {udp.getsockname()}) and 1 / 0,
    socketpair,
)):
    try:
        action()
        print("done", index)
    except (OSError, ZeroDivisionError):
        pass
print("io_uring", ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)))
"""
        assert python(workspace, code).output == "done 4\nio_uring -1\n"
        with pytest.raises(BlockingIOError):
            udp.recv(1, socket.MSG_DONTWAIT)


def test_a_process_of_the_hosts_cannot_be_signalled_or_read(workspace):
    with subprocess.Popen(["sleep", "300"], env={"PLANTED": "planted-token"}) as bystander:
        try:
            output = workspace.run(f"cat /proc/{bystander.pid}/environ; kill -9 {bystander.pid}").output
            assert "planted-token" not in output
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_a_command_cannot_end_its_supervisor(workspace):
    assert workspace.run("kill -9 $PPID 2>/dev/null; sleep 0.1; exit 5").exit_code == 5


def test_time_limit(workspace):
    result = workspace.run("sleep 300", timeout_s=0.3)
    assert (result.timed_out, result.output) == (True, "[stopped: timed out after 0.3 s]")


@linux_only
def test_memory_limit_of_one_process_and_of_all(workspace):
    assert "MemoryError" in python(workspace, "bytearray(300 * 2**20)").output
    code = "import os, time\nos.fork()\nheld = b'x' * (120 * 2**20)\ntime.sleep(300)"
    assert python(workspace, code).limit == "memory"


@linux_only
def test_process_limit(workspace):
    assert workspace.run("for i in $(seq 30); do sleep 300 & done; wait").limit == "processes"


def test_disk_limits(workspace):
    assert workspace.run("head -c 6000000 /dev/zero > big").exit_code != 0
    assert (workspace.root / "big").stat().st_size == 4 * 2**20
    assert workspace.run("for i in 1 2 3 4 5; do cp big $TMPDIR/$i; done; sleep 300").limit == "disk"


def test_output_loses_its_middle(workspace):
    result = workspace.run("seq 100000", max_output=100)
    assert (result.truncated, result.exit_code) == (True, 0)
    assert result.output.startswith("1\n2\n") and result.output.endswith("\n100000\n") and len(result.output) < 150


@linux_only
@pytest.mark.parametrize("ending", ["exit", "sleep 300"])
def test_no_child_is_left(workspace, ending):
    sleep = unique_sleep()
    command = (
        f"(setsid sh -c 'touch up; exec {sleep}' &); nohup {sleep} & until [ -e up ]; do sleep 0.02; done; {ending}"
    )
    with ThreadPoolExecutor() as pool:
        result = pool.submit(workspace.run, command)
        if ending != "exit":
            wait_until(lambda: len(running(sleep)) == 2)
            workspace._shell.interrupt()
            assert isinstance(result.exception(), Fault)
        else:
            assert result.result().exit_code == 0
    assert not running(sleep)
    assert workspace.run("true").exit_code == 0


@linux_only
def test_no_child_is_left_when_we_are_killed(tier, task):
    sleep = unique_sleep()
    program = f"""
import pickle
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.sandbox.confinement import tiers
from deepagents_rl.sandbox import Sandbox
tier, task = pickle.loads({pickle.dumps((tier, task))!r})
tiers.candidates = lambda setting: [tier]
with Sandbox(SandboxConfig()).workspace(task) as workspace:
    workspace.run("(setsid {sleep} &); {sleep}", timeout_s=300)
"""
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True) as process:
        try:
            wait_until(lambda: len(running(sleep)) == 2)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not running(sleep))


def test_locking_its_own_folders_is_no_fault(workspace):
    workspace.run("echo x > pkg/new; chmod 000 pkg/new pkg calc.py $TMPDIR .")
    assert workspace.run("echo on").output == "on\n"
    assert "+++ b/pkg/new" in workspace.diff()


def test_nothing_is_left_for_the_next_episode(confined, task):
    with confined.workspace(task) as workspace:
        command = (
            "echo x > $HOME/.bashrc; mkdir $TMPDIR/d; git commit -qam x --allow-empty; rm -r pkg; echo x > calc.py"
        )
        assert workspace.run(command).exit_code == 0
    with confined.workspace(task) as workspace:
        look = "git status --short; git log --format=%s; cat pkg/notes.txt; ls -d $HOME/.bashrc $TMPDIR/d 2>/dev/null"
        assert workspace.run(look).output == "Start\nnotes\n"


@pytest.mark.skipif(os.geteuid() != 0 or not Path("/usr/bin/setpriv").exists(), reason="needs root and setpriv")
def test_the_jail_needs_only_the_capabilities_of_a_default_container(task):
    kept = "chown dac_override fowner fsetid kill setgid setuid setpcap net_bind_service sys_chroot mknod setfcap"
    program = f"""
import pickle
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.sandbox import Sandbox
sandbox = Sandbox(SandboxConfig(tier="jail"))
with sandbox.workspace(pickle.loads({pickle.dumps(task)!r})) as workspace:
    print(sandbox.explanation, workspace.run("sleep 0.3; python -c 'import pytest; print(6 * 7)'").output)
"""
    bounds = ",".join(["-all", *(f"+{name}" for name in kept.split())])
    command = ["setpriv", f"--bounding-set={bounds}", "--inh-caps=-all", sys.executable, "-c", program]
    output = subprocess.run(command, capture_output=True, text=True, check=True, umask=0o077).stdout
    assert "chroot" in output and output.split()[-1] == "42"


def test_the_probe_refuses_a_tier_that_confines_nothing(sandbox_of, tmp_path):
    class Leaky(tiers.Tier):
        name = "leaky"

    (tasks := tmp_path / "tasks.jsonl").write_text("{}")
    sandbox = sandbox_of(Leaky(), protected=[tasks])
    assert sandbox.tier is None
    for escape in (
        "world-readable",
        "write outside",
        "loopback",
        "this package",
        str(tasks),
        "sandbox.tier=unconfined",
    ):
        assert escape in sandbox.explanation


@pytest.mark.parametrize("wrapper", ["true", "false"])
def test_the_probe_refuses_a_tier_that_runs_nothing(sandbox_of, task, wrapper):
    class Broken(tiers.Tier):
        name = "broken"

        def launch(self, slot, view):
            return tiers.Launch(before_shell=["/usr/bin/env", wrapper])

    sandbox = sandbox_of(Broken())
    assert not sandbox.can_execute
    with sandbox.workspace(task) as workspace, pytest.raises(Fault, match="no sandbox works"):
        workspace.run("true")


def test_unconfined_takes_the_explicit_setting():
    assert "unconfined" not in [tier.name for tier in tiers.candidates("auto")]
    assert [tier.name for tier in tiers.candidates("unconfined")] == ["unconfined"]
