"""The Kaggle kernel: find the secrets, fetch deepagents-rl, install what it needs, and train.

It starts on the standard library alone, as a script or pasted into a notebook. docs/kaggle.md has the whole path.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from http.client import HTTPException
from importlib import metadata
from pathlib import Path
from urllib.parse import quote, urlsplit

# <settings> push_to_hf.py rewrites this block.
SETTINGS = {
    "command": "train",
    "repo_id": "",
    "commit": "main",
    "config": "",
    "overrides": [],
    "required": ["HF_TOKEN", "HF_REPO_ID", "SWE_GRADER_URL", "SWE_GRADER_TOKEN"],
}
# </settings>

NAMES = (
    *("HF_TOKEN", "HF_REPO_ID", "SWE_GRADER_URL", "SWE_GRADER_TOKEN"),
    *("WANDB_API_KEY", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE", "DARL_WANDB"),
    *("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY", "LANGFUSE_HOST", "LANGFUSE_BASE_URL", "DARL_LANGFUSE"),
    *("TRAIN_MODEL_ID", "DARL_MODE", "DARL_GEN_TEMPERATURE", "DARL_LOG_LEVEL", "DARL_FORCE_FIRST_TOOL"),
)
"""The secrets and settings that are looked for on Kaggle, and passed on to the run."""
PASTED = " \t\r\n\xa0\u200b'\""
"""What copying and pasting leaves around a value."""
SESSION_S = 12 * 3600 - 300
"""Kaggle's limit, less a margin: the session starts before this file does, and saves its output after."""
FROM_THE_IMAGE = re.compile(r"(torch|triton|pytorch.triton|nvidia[-_][\w-]+|cuda[-_][\w-]+)(?![\w.-])", re.IGNORECASE)
"""The packages that we take from Kaggle's image, because they are large and must match its driver."""
IMAGE_VARIABLES = ("PYTHONPATH", "PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_BUILD_CONSTRAINT", "UV_SYSTEM_PYTHON")
"""Variables that would bring the image's other packages into our environment."""


def main() -> None:
    started = time.monotonic()
    root = Path(os.environ.get("DARL_KAGGLE_ROOT", "/kaggle"))
    scratch = Path(tempfile.gettempdir(), "deepagents-rl")  # /kaggle/working is capped at 500 files
    bundle = scratch / "bundle"

    secrets = find_secrets(root)
    require_secrets(secrets)
    fetch_bundle(secrets, bundle)

    environment = {"DARL_CACHE": str(scratch / "cache"), "HF_HOME": str(scratch / "huggingface")}
    environment |= {name: value for name, value in os.environ.items() if name not in IMAGE_VARIABLES}
    python = os.environ.get("DARL_KERNEL_PYTHON") or install(bundle, scratch / "venv", environment)

    config = bundle / "kernel.toml"  # the last push's, which a script with no settings runs
    if SETTINGS["config"]:
        config.write_bytes(SETTINGS["config"].encode())
    command = [python, "-u", "-m", "deepagents_rl", SETTINGS["command"], config]
    command += [f"--set={override}" for override in SETTINGS["overrides"]]
    if SETTINGS["command"] == "train":
        if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # a rehearsal elsewhere may use the CPU
            require_gpu(python, bundle, environment)
        limit = time_limit(config, spent_s=time.monotonic() - started)
        command += ["--out", root / "working" / "run", "--resume", "--set", f"run.time_limit_s={limit}"]

    environment |= secrets | {"PYTHONPATH": str(bundle), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if status := run(command, bundle / "inputs", environment):
        raise SystemExit(f"darl {SETTINGS['command']} failed with status {status}: see its message above.")


# Finding the secrets


def find_secrets(root: Path) -> dict[str, str]:
    """The environment wins over Kaggle's store, which wins over an attached dataset, then a local file."""
    sources = {"the environment": dict(os.environ), "Kaggle's secret store": read_store()}
    attached = sorted([*root.glob("input/*/secrets.json"), *root.glob("input/datasets/*/*/secrets.json")])
    for path in [*attached, *Path.cwd().glob("secrets.json")]:
        sources[str(path)] = read_secrets_file(path)

    found: dict[str, str] = {}
    for source, values in sources.items():
        new = {name: text for name in NAMES if name not in found and (text := clean(values.get(name)))}
        if new:
            print(f"From {source}: {', '.join(new)}")
        found |= new
    return found


def read_store() -> dict[str, str]:
    """The secrets that were attached in Kaggle's editor."""
    try:
        from kaggle_secrets import UserSecretsClient
    except ImportError:  # this is not Kaggle
        return {}
    values = {}
    for name in NAMES:
        with suppress(Exception):  # the client has no stable error for a secret that is absent
            values[name] = UserSecretsClient().get_secret(name)
    return values


def read_secrets_file(path: Path) -> dict[str, object]:
    """A `secrets.json`, in which `hf-token` also means `HF_TOKEN`."""
    try:
        entries = json.loads(path.read_bytes()).items()
    except (ValueError, AttributeError):
        raise SystemExit(f"{path} is not a JSON object. `darl doctor` on your own copy names the line.") from None
    return {re.sub(r"[-. ]", "_", name.strip().upper()): value for name, value in entries}


def clean(value: object) -> str:
    """A value as text. It is empty if the value is missing, or is a placeholder such as `<your token>`."""
    text = "" if value is None else str(value).strip(PASTED)
    return "" if text.startswith("<") else text


def require_secrets(secrets: dict[str, str]) -> None:
    """Name all that are missing at once. A tracker that is switched off needs none."""
    switched_off = tuple(
        tracker
        for tracker in ("WANDB", "LANGFUSE")
        if secrets.get(f"DARL_{tracker}", "").lower() in ("0", "false", "no", "off")
    )
    missing = [name for name in SETTINGS["required"] if name not in secrets and not name.startswith(switched_off)]
    if missing:
        raise SystemExit(
            f"Missing: {', '.join(missing)}. Run `darl kaggle push`, which attaches them as a private dataset; "
            "or attach them under Add-ons > Secrets in Kaggle's editor, and run the kernel from there."
        )


# Fetching the code and the run's inputs


def fetch_bundle(secrets: dict[str, str], folder: Path) -> None:
    """Make `folder` a copy of the bundle on the Hub, with the run's inputs unpacked in `inputs`."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    base = f"{endpoint}/{SETTINGS['repo_id'] or secrets['HF_REPO_ID']}/resolve/{SETTINGS['commit']}"
    print(f"Fetching {base}")
    manifest = json.loads(download(f"{base}/bundle.json", secrets["HF_TOKEN"]))
    if manifest["format_version"] != 1:
        raise SystemExit("The bundle is newer than this kernel. Use the kernel file that push_to_hf.py wrote with it.")

    def fetch(path: str) -> None:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(download(f"{base}/{quote(path)}", secrets["HF_TOKEN"], manifest["files"][path]))

    shutil.rmtree(folder, ignore_errors=True)
    (folder / "inputs").mkdir(parents=True, mode=0o700)  # it holds hidden tests
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, manifest["files"]))
    with tarfile.open(folder / "inputs.tar.gz") as archive:
        archive.extractall(folder / "inputs", filter="tar")
    (folder / "inputs.tar.gz").unlink()


def download(url: str, token: str, sha256: str | None = None) -> bytes:
    """Try five times, unless the Hub refuses the token or lacks the file."""
    for pause in (1, 4, 15, 40, 0):
        try:
            with opener(urlsplit(url)[:2], token).open(url, timeout=60) as reply:
                content = reply.read()
            if sha256 in (None, hashlib.sha256(content).hexdigest()):
                return content
            problem = "it does not match its checksum"
        except (OSError, HTTPException) as error:
            if getattr(error, "code", None) in (401, 403, 404):
                raise SystemExit(f"{url}: {error}. Check HF_TOKEN, and run push_to_hf.py again.") from None
            problem = str(error)
        time.sleep(pause)
    raise SystemExit(f"{url}: {problem}. Is the kernel's Internet on? Kaggle wants a verified phone number for it.")


@cache  # each one loads the system's certificates
def opener(origin: tuple[str, ...], token: str) -> urllib.request.OpenerDirector:
    """Sends the token on each hop to `origin`, but never to the storage that the Hub redirects to."""

    class Authorize(urllib.request.BaseHandler):
        def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
            if urlsplit(request.full_url)[:2] == origin:
                request.add_unredirected_header("Authorization", f"Bearer {token}")
            return request

        https_request = http_request

    return urllib.request.build_opener(Authorize)


# Installing the dependencies


def install(bundle: Path, venv: Path, environment: dict[str, str]) -> str:
    """Build an environment of the pinned packages and the image's torch, and give its interpreter.

    It sees nothing else of the image, where a torchvision, torchao or TensorFlow that was built for other versions
    would break our imports. pip meets torch only as a description, so it can neither replace nor download it.
    """
    torch = next(iter(metadata.distributions(name="torch")), None)
    if torch is None:
        raise SystemExit(f"{sys.executable} has no torch. Use Kaggle's standard image, or install torch 2.11 or later.")
    print(f"Installing beside the image's torch {torch.version}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--clear", venv], check=True)
    python = str(venv / "bin" / "python")
    site = next(venv.glob("lib/python*/site-packages"))

    needs = [need for need in torch.requires or () if not FROM_THE_IMAGE.match(need) and "extra" not in need]
    describe_torch(site, torch.version, needs)
    pins = venv / "pins.txt"
    pins.write_text("\n".join([*pins_that_suit(bundle / "requirements.lock", needs), f"torch=={torch.version}"]))
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", "--no-cache-dir"]
    if run([*pip, "-r", bundle / "requirements.txt", "-c", pins], venv, environment):
        raise SystemExit("The dependencies could not be installed: see pip's message above.")
    link_image_packages(site)
    return python


def describe_torch(site: Path, version: str, needs: list[str]) -> None:
    """Make pip believe that torch is installed, and install what it needs."""
    lines = ["Metadata-Version: 2.1", "Name: torch", f"Version: {version}"]
    lines += [f"Requires-Dist: {need}" for need in needs]
    folder = site / f"torch-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("\n".join(lines) + "\n")


def pins_that_suit(lock: Path, needs: list[str]) -> list[str]:
    """Our pins, except for the packages whose version the image's torch limits from above."""
    capped = {re.split(r"[^\w.-]", need)[0].lower() for need in needs if re.match("[^;]*(<|==)", need)}
    return [pin for pin in lock.read_text().splitlines() if pin.partition("==")[0] not in capped]


def link_image_packages(site: Path) -> None:
    """Link the image's torch and its CUDA libraries into our environment."""
    for package in metadata.distributions():
        if FROM_THE_IMAGE.fullmatch(package.name or ""):
            top_level = {file.parts[0] for file in package.files or ()}
            for name in top_level - {"..", "__pycache__", *os.listdir(site)}:
                (site / name).symlink_to(str(package.locate_file(name)))


# Running


def require_gpu(python: str, folder: Path, environment: dict[str, str]) -> None:
    """Without one, training would take the CPU and spend the whole session on a few steps."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if run([python, "-c", probe], folder, environment):
        raise SystemExit(
            "This kernel is meant to train on a GPU, but torch sees none. Check that your phone number is verified and "
            "that the week's GPU hours are not used up. In the editor, choose the accelerator 'GPU T4 x2'."
        )


def time_limit(config: Path, spent_s: float) -> float:
    """What is left of the session, or the config's own limit if that is shorter."""
    settings = tomllib.loads(config.read_text(encoding="utf-8"))
    chosen = settings.get("run", {}).get("time_limit_s", SESSION_S)
    return min(chosen, int(SESSION_S - spent_s))


def run(command: list[str | Path], folder: Path, environment: dict[str, str]) -> int:
    """Relay a command's output, which a notebook would not show, and pass on any request to stop."""
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )

    def relay() -> None:
        for line in process.stdout or ():
            print(line.decode(errors="replace"), end="", flush=True)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    handlers = {kind: signal.signal(kind, lambda *_: process.terminate()) for kind in (signal.SIGTERM, signal.SIGINT)}
    status = process.wait()
    for kind, handler in handlers.items():
        signal.signal(kind, handler)
    relaying.join(10)  # a stray grandchild may hold the pipe, and must not hold the GPU
    return status


if __name__ == "__main__":
    main()
