"""Pulling images on demand, within a disk budget that only ever costs images that we pulled."""

import json
import logging
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from docker import auth
from docker.errors import APIError, DockerException, NotFound
from docker.utils import parse_repository_tag

from deepagents_rl.cache import cache_dir, digest, locked
from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.container.engine import ENGINE_ERRORS, Engine, as_fault
from deepagents_rl.textfiles import write_atomically

log = logging.getLogger(__name__)

FIRST_WAIT_S, LONGEST_WAIT_S = 5.0, 900.0
PATIENCE_WHILE_GRADING_S = 300.0
PATIENCE_IN_ADVANCE_S = 7 * 3600.0
"""Docker Hub counts pulls over six hours."""
RETRIES_OF_A_BROKEN_PULL = 3
PROGRESS_EVERY_S = 5
X86 = "linux/amd64"

_RATE_LIMITED = re.compile(r"toomanyrequests|too many requests|rate limit", re.IGNORECASE)
_HUB_AWAY = re.compile(r"docker\.(io|com)\b.*(dial tcp|time ?out|deadline exceeded)", re.I)
"""Docker Hub exists, so not reaching it is an outage. Another registry's name may be mistyped."""
_REGISTRY_DOWN = re.compile(r"status\b.*\s50[0234]\b|service unavailable|bad gateway|gateway time-?out", re.I)
"""Docker's own store, containerd's and Podman each have their own words for a registry's 5xx."""
_HOPELESS = re.compile(r"not found|manifest unknown|access denied|denied:|unauthorized|invalid ref|no space left", re.I)


class Images:
    """The images of one engine, and the record of which of them we pulled."""

    def __init__(self, engine: Engine, disk_gb: float) -> None:
        self.engine, self._api, self._disk_gb = engine, engine.api, disk_gb
        self._ledger = cache_dir() / "docker" / f"pulled-v1-{digest(_engine_name(engine.info))}.json"
        self._lock = threading.Lock()
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._in_use: Counter[str] = Counter()
        self._prepared: set[str] = set()
        self._full = self._warned = False

    @contextmanager
    def use(self, name: str) -> Iterator[str]:
        """Hold an image, pulling it if need be. Gives its platform."""
        with self._held(name):
            with self._turns[name]:
                if not (image := self._inspect(name)):
                    image = self._pull(name, log.info, PATIENCE_WHILE_GRADING_S)
                    self._evict(spare=set())
            with self._pulled() as pulled:
                if name in pulled:
                    pulled[name]["used"] = time.time()
            yield self._platform(image)

    def prepare(self, name: str, progress: Callable[[str], None]) -> None:
        """Pull an image only if it fits beside those prepared before it."""
        with self._held(name), self._turns[name]:
            if not self._inspect(name):
                if not self._full:
                    self._pull(name, progress, PATIENCE_IN_ADVANCE_S)
                    if self._evict(spare=self._prepared):
                        self._prepared.add(name)
                        return
                    self._full = True
                    with self._pulled() as pulled:
                        self._remove(name, pulled)
                raise Fault(f"{name} does not fit the {self._disk_gb:g} GB for images. Raise grader.disk_gb for more.")
            self._prepared.add(name)

    @contextmanager
    def _held(self, name: str) -> Iterator[None]:
        with self._lock:
            self._in_use[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._in_use[name] -= 1

    def _inspect(self, name: str) -> dict[str, Any] | None:
        with as_fault(f"look for {name}"):
            try:
                return dict(self._api.inspect_image(name))
            except NotFound:
                return None

    def _platform(self, image: dict[str, Any]) -> str:
        # The containerd image store names no architecture for an image that has none for this machine.
        architecture = image.get("Architecture") or "amd64"
        on_arm = self.engine.info.get("Architecture") in ("aarch64", "arm64")
        if on_arm and architecture == "amd64" and not self._warned:
            self._warned = True
            log.warning("The test images are x86-64 and Docker runs on Arm here: tests are emulated, and slower.")
        return f"linux/{architecture}"

    def _pull(self, name: str, progress: Callable[[str], None], patience_s: float) -> dict[str, Any]:
        platform = X86 if "x86_64" in name else None
        wait, waited, breaks = FIRST_WAIT_S, 0.0, 0
        while problem := self._try_pull(name, platform, progress):
            if "no matching manifest" in problem and not platform:
                platform = X86
                continue
            limited = _RATE_LIMITED.search(problem)
            passing = limited or _HUB_AWAY.search(problem) or _REGISTRY_DOWN.search(problem)
            breaks += not passing
            if waited >= patience_s or breaks > RETRIES_OF_A_BROKEN_PULL or (not passing and _HOPELESS.search(problem)):
                advice = "`docker login` raises the limit" if limited else "Check its name, the network and the disk"
                raise Fault(f"{name} could not be pulled: {problem}. {advice}.")
            cause = "the registry's pull limit is reached" if limited else problem
            progress(f"Waiting {wait:g} s to pull {name}: {cause}")
            self.engine.closing.wait(wait)
            self.engine.check_open()
            wait, waited = min(2 * wait, LONGEST_WAIT_S), waited + wait
        if not (image := self._inspect(name)):
            raise Fault(f"The pull of {name} ended early. Check the network.")
        with self._pulled() as pulled:
            pulled[name] = {"id": image["Id"], "used": time.time()}
        return image

    def _try_pull(self, name: str, platform: str | None, progress: Callable[[str], None]) -> str | None:
        """What went wrong, if anything. Once a pull has begun, its errors come inside a reply that said 200."""
        progress(f"Pulling {name}")
        layers: dict[str, tuple[int, int]] = {}
        reported = float("-inf")
        try:
            with closing(self._pull_events(name, platform)) as events:
                for event in events:
                    if "error" in event or "errorDetail" in event:
                        return str(event.get("error") or event["errorDetail"].get("message"))
                    detail = event.get("progressDetail") or {}
                    if event.get("status") == "Downloading" and detail.get("total"):
                        layers[event["id"]] = detail.get("current", 0), detail["total"]
                        if time.monotonic() - reported >= PROGRESS_EVERY_S:
                            reported = time.monotonic()
                            done, total = (sum(column) / 1e6 for column in zip(*layers.values(), strict=True))
                            progress(f"Pulling {name}: {done:.0f} of {total:.0f} MB")
        except APIError as error:
            return "too many requests" if error.status_code == 429 else str(error.explanation or error)
        except (*ENGINE_ERRORS, ValueError) as error:
            return str(error)
        return None

    def _pull_events(self, name: str, platform: str | None) -> Generator[dict[str, Any], None, None]:
        """The SDK's own pull waits for ever on a stalled download. Hanging up makes the engine drop it."""
        repository, tag = parse_repository_tag(name)
        query = {"fromImage": repository, "tag": tag or "latest", "platform": platform}
        headers = {"X-Registry-Auth": self._login(repository)}
        latest: dict[str | None, dict[str, Any]] = {}
        with self.engine.request("POST", "/images/create", params=query, headers=headers, stream=True) as reply:
            moved = time.monotonic()
            for event in map(json.loads, filter(None, reply.iter_lines())):
                self.engine.check_open()
                if event != latest.get(event.get("id")):
                    latest[event.get("id")], moved = event, time.monotonic()
                    yield event
                elif time.monotonic() - moved > self._api.timeout:
                    raise DockerException("the download has stalled")

    def _login(self, repository: str) -> bytes | None:
        """A credential helper is often missing (WSL) or locked (over SSH), and a public image needs none."""
        registry, _ = auth.resolve_repository_name(repository)
        try:
            return auth.get_config_header(self._api, registry)
        except DockerException as error:
            log.warning("Pulling without your `docker login`: %s", error)
            return None

    def _evict(self, spare: set[str]) -> bool:
        """Remove our least recently used images until they fit the budget. Gives whether they do."""
        with self._pulled() as pulled:
            for name in sorted(pulled, key=lambda name: (name in self._prepared, pulled[name]["used"])):
                if self._fit(pulled):
                    return True
                with self._lock:
                    if name not in spare and not self._in_use[name]:
                        self._remove(name, pulled)
            return self._fit(pulled)

    def _fit(self, pulled: dict[str, Any]) -> bool:
        ours = {entry["id"].removeprefix("sha256:") for entry in pulled.values()}
        with as_fault("measure its images"):
            sizes = {image["Id"].removeprefix("sha256:"): image["Size"] for image in self._api.images()}
            images = [(size, self._api.history(image)) for image, size in sizes.items() if image in ours]
        return _disk_use(images) <= self._disk_gb * 1e9

    def _remove(self, name: str, pulled: dict[str, Any]) -> None:
        image = self._inspect(name)
        if image and image["Id"] == pulled[name]["id"]:  # else the name has since become the user's own
            try:
                self._api.remove_image(name)
            except ENGINE_ERRORS as error:  # unforced, it is refused while anyone's container uses the image
                log.debug("%s stays: %s", name, error)
                return
            log.info("Removed %s to keep within %g GB", name, self._disk_gb)
        del pulled[name]

    @contextmanager
    def _pulled(self) -> Iterator[dict[str, Any]]:
        """The record of what we pulled into this engine, shared with other graders on this machine."""
        with locked(self._ledger):
            try:
                pulled = json.loads(self._ledger.read_text())
            except (FileNotFoundError, ValueError):
                pulled = {}
            yield pulled
            write_atomically(self._ledger, json.dumps(pulled))


def _engine_name(info: dict[str, Any]) -> object:
    """Podman, which names its builder, makes up a new `ID` for each reply."""
    return (info["Name"], info["DockerRootDir"]) if "BuildahVersion" in info else info.get("ID")


def _disk_use(images: Iterable[tuple[int, list[dict[str, Any]]]]) -> int:
    """The most bytes that images take together, from the size and history of each.

    Images share most of their layers, so the sum of their sizes can be several times the truth. Engines disagree on
    what `SharedSize` means, but in all of them two histories begin alike as far as the images share layers.
    """
    total = 0
    seen: set[tuple[object, ...]] = set()
    for size, history in images:
        shared = own = 0
        steps: tuple[object, ...] = ()
        for step in reversed(history):
            steps = (*steps, step["Created"], step.get("CreatedBy"), step["Size"])
            shared, own = (shared + step["Size"], own) if steps in seen else (shared, own + step["Size"])
            seen.add(steps)
        # The containerd store also keeps each layer compressed. A layer's second copy is no larger than its first.
        compressed = size - shared - own
        total += size - shared - min(shared, max(compressed - own, 0))
    return total
