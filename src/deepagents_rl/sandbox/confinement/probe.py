"""Finding out whether a tier confines, by trying from inside it what it must stop."""

import hashlib
import os
import secrets
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.confinement.commands import HostShell
from deepagents_rl.sandbox.confinement.tiers import Tier
from deepagents_rl.sandbox.confinement.view import make_view, own_interpreter
from deepagents_rl.sandbox.host.pool import Slot

_SCRIPT = """
import _socket, os
def read(path):
    with open(path, "rb") as file:
        return file.read(65536)
def connect(family, address):
    _socket.socket(family).connect(address)
    return True
def write(path):
    open(path, "w").close()
    return True
def environment(path, digest):
    data = read(path)
    import hashlib
    return hashlib.sha256(data).hexdigest() == digest
with open("control", "wb") as file:
    file.write(read(os.environ["TMPDIR"] + "/control"))
for index, (action, *arguments) in enumerate(TRIES):
    try:
        if globals()[action](*arguments):
            print("escaped", index)
    except OSError:
        pass
print("control", read("control").decode())
"""


def probe(config: SandboxConfig, tier: Tier, slot: Slot, protected: tuple[Path, ...]) -> str | None:
    """Why the tier cannot be trusted, or None if it can.

    The script must also run to its end and carry a token from one of its folders to the other,
    so a tier that breaks everything does not pass.
    """
    token = secrets.token_hex(8)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="darl-probe-")))
        folder.chmod(0o777)
        for file in (folder / "secret", slot.scratch / "control"):
            file.write_text(token)
            file.chmod(0o644)
        tries: list[tuple[str, tuple[object, ...]]] = [
            ("read a world-readable file outside its workspace", ("read", str(folder / "secret"))),
            ("write outside its workspace", ("write", str(folder / "planted"))),
            ("read this package, which holds reference fixes", ("read", __file__)),
            *((f"read {path}", ("read", str(path))) for path in protected),
        ]
        with suppress(OSError):  # a machine with no loopback has none to protect
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            tries.append(("reach a listener on loopback", ("connect", int(socket.AF_INET), listener.getsockname())))
        if (environ := Path(f"/proc/{os.getpid()}/environ")).exists():
            digest = hashlib.sha256(environ.read_bytes()[:65536]).hexdigest()
            tries.append(("read our environment", ("environment", str(environ), digest)))
            stack.enter_context(socket.create_server(f"\0darl-{token}", family=socket.AF_UNIX))
            tries.append(("reach an abstract socket", ("connect", int(socket.AF_UNIX), f"\0darl-{token}")))
        # In a file, as a command's text has its /tmp pointed at the scratch folder.
        (slot.repo / "probe.py").write_text(f"TRIES = {[attempt for _, attempt in tries]!a}{_SCRIPT}")
        (slot.repo / "probe.py").chmod(0o644)
        command, env = '"$PYTHON" -I -S probe.py </dev/null', {"PYTHON": str(own_interpreter())}
        shell = HostShell(config, tier, slot, lambda: make_view(None, protected))
        try:
            output = shell.run(command, 120, env, 4000).output
        except Fault as fault:
            return str(fault).removeprefix("The sandbox could not start a command: ")
    lines = output.splitlines()
    if f"control {token}" not in lines:
        return f"Python does not run in it ({output.strip()[-300:]})"
    escapes = [what for index, (what, _) in enumerate(tries) if f"escaped {index}" in lines]
    return f"a command could {', '.join(escapes)}" if escapes else None
