import os
import shutil
import sys

import pytest

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.sandbox.confinement import tiers
from tests.tasks.factory import make_task


def _tier(name):
    """The tier, if this machine has what it needs. One that then fails its probe fails the tests."""
    if sys.platform != "linux" or name == "seatbelt":
        return tiers.Seatbelt() if sys.platform == "darwin" and name == "seatbelt" else None
    root, abi = os.geteuid() == 0, tiers.landlock_abi()
    bwrap = shutil.which("bwrap") and os.system("bwrap --unshare-all --ro-bind / / true 2>/dev/null") == 0
    return {
        "bubblewrap": bwrap and tiers.Bubblewrap(own_user=False),
        "bubblewrap-root": bwrap and root and tiers.Bubblewrap(own_user=True),
        "jail-chroot": root and tiers.Chroot(0),
        "jail-chroot-landlock": root and abi and tiers.Chroot(abi),
        "jail-landlock": abi >= 3 and tiers.Landlock(abi),
        "jail-landlock-6.6": abi > 3 and tiers.Landlock(3),
    }[name]


@pytest.fixture(
    scope="session",
    params=[
        "bubblewrap",
        "bubblewrap-root",
        "jail-chroot",
        "jail-chroot-landlock",
        "jail-landlock",
        "jail-landlock-6.6",
        *["seatbelt"] * (sys.platform == "darwin"),
    ],
)
def tier(request):
    return _tier(request.param) or pytest.skip(f"this machine cannot run {request.param}")


@pytest.fixture(scope="session")
def sandbox_of():
    """A sandbox that may choose only from the given tiers."""

    def make(*choices, protected=(), **settings):
        sandbox = Sandbox(SandboxConfig(**settings), protected)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiers, "candidates", lambda setting: choices)
            assert sandbox.explanation
        return sandbox

    return make


@pytest.fixture(scope="session")
def confined(tier, sandbox_of):
    sandbox = sandbox_of(tier, memory_mb=200, disk_mb=16, max_processes=24)
    assert sandbox.can_execute, sandbox.explanation
    return sandbox


@pytest.fixture(scope="session")
def sandbox():
    sandbox = Sandbox(SandboxConfig())
    assert sandbox.can_execute, sandbox.explanation
    return sandbox


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    return make_task(tmp_path_factory.mktemp("task"), {"pkg/notes.txt": "notes\n"})
