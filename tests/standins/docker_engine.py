"""The Docker Engine API's images on loopback, for what the tests' real engine cannot show.

That is pulls and their errors, and the ways of other engines: Docker with the containerd store, Podman, rootless
Docker, an Arm machine, and a frozen engine. It records a request for a container, and refuses it.
"""

import base64
import json
import re
import uuid
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tests.standins.loopback import LoopbackServer, Refused, route

V = r"(?:/v[\d.]+)?"
COMPRESSED = 0.4
"""The containerd store also keeps each layer as it was downloaded, at this share of its size."""


@dataclass
class Image:
    own: int = 10**9
    shared: int = 0
    """The size of the base layer, which all images have in common."""
    id: str = field(default_factory=lambda: f"sha256:{uuid.uuid4().hex}")


class DockerEngine(LoopbackServer):
    """`registry` holds what can be pulled, `images` what is here. `pull_errors` spoil the next pulls, in order.

    One is a message, `(status, message)`, or a stall: `silent`, or `stuck` with the same progress again and again.
    """

    def __init__(self):
        super().__init__()
        self.host = self.url.replace("http", "tcp")
        self.kind, self.architecture, self.has_cgroups = "docker", "x86_64", True
        self.registry, self.images = {}, {}
        self.login = {}
        """What the last pull was given of `docker login`."""
        self.asked_for, self.pulls, self.pull_errors = [], [], []

    def publish(self, name, **sizes):
        self.registry[_tagged(name)] = Image(**sizes)
        return name

    @property
    def bytes_used(self):
        images = self.images.values()
        return self._stored(sum(image.own for image in images) + max((image.shared for image in images), default=0))

    def _stored(self, size):
        return int(size * (1 + COMPRESSED * (self.kind == "containerd")))

    @route("GET", f"{V}/version")
    def version(self, request):
        return {"ApiVersion": "1.53"}

    @route("GET", f"{V}/info")
    def info(self, request):
        about = {"ID": self.url, "NCPU": 1, "Architecture": self.architecture, "Name": "home", "DockerRootDir": "/var"}
        about |= dict.fromkeys(("CpuCfsQuota", "MemoryLimit", "PidsLimit"), self.has_cgroups)
        return about | ({"ID": str(uuid.uuid4()), "BuildahVersion": "1.40"} if self.kind == "podman" else {})

    @route("GET", f"{V}/images/json")
    def list_images(self, request):
        prefix = "sha256:" if self.kind == "podman" else ""
        return [
            {"Id": image.id.removeprefix(prefix), "Size": self._stored(image.own + image.shared)}
            for image in self.images.values()
        ]

    @route("GET", f"{V}/images/(.+)/history")
    def history(self, request, identifier):
        [image] = [image for image in self.images.values() if image.id.endswith(identifier)]
        steps = [(image.id, image.own), ("ENV", 0), ("base", image.shared)]
        return [{"Created": 1, "CreatedBy": command, "Size": size} for command, size in steps]

    @route("GET", f"{V}/images/(.+)/json")
    def inspect_image(self, request, name):
        native = self.architecture == "x86_64"  # the containerd image store describes no other
        return {"Id": self._image(name).id, "Architecture": "amd64" if native else ""}

    @route("DELETE", f"{V}/images/(.+)")
    def remove_image(self, request, name):
        self._image(name)
        del self.images[_tagged(name)]
        return [{"Untagged": name}]

    @route("GET", f"{V}/containers/json")
    def list_containers(self, request):
        return []

    @route("POST", f"{V}/containers/create")
    def create(self, request):
        if request.json()["HostConfig"].get("NanoCpus") and not self.has_cgroups:
            raise Refused(400, "NanoCPUs can not be set, as your kernel does not support CPU CFS scheduler")
        self.asked_for.append(request.json())
        raise Refused(501, "the stand-in runs no container")

    @route("POST", rf"{V}/containers/\w+/exec")
    def create_exec(self, request):
        return {"Id": "command"}

    def _serve(self, wire):
        url = urlsplit(wire.path)
        if re.fullmatch(f"{V}/images/create", url.path):
            self._pull(wire, {key: values[0] for key, values in parse_qs(url.query).items()})
        else:
            super()._serve(wire)

    def _pull(self, wire, query):
        name = f"{query['fromImage']}:{query['tag']}"
        self.pulls.append((name, query.get("platform")))
        self.login = json.loads(base64.urlsafe_b64decode(wire.headers.get("X-Registry-Auth", "")) or "{}")
        error = self.pull_errors.pop(0) if self.pull_errors else None
        if name not in self.registry:
            error = 404, f"pull access denied for {name}, repository does not exist"
        elif self.architecture != "x86_64" and query.get("platform") != "linux/amd64":
            error = "no matching manifest for linux/arm64/v8 in the manifest list entries"
        status, events = 200, [{"status": "Downloading", "id": "a1", "progressDetail": {"current": 4e8, "total": 1e9}}]
        if isinstance(error, tuple):
            status, events = error[0], [{"message": error[1]}]
        elif not error:
            self.images[name] = self.registry[name]
        elif error not in ("silent", "stuck"):
            events.append({"errorDetail": {"message": error}, "error": error})
        head = (
            f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\nConnection: close"
        )
        chunks = "".join(_chunk(json.dumps(event) + "\r\n") for event in events).encode()
        wire.wfile.write(f"{head}\r\n\r\n".encode() + chunks)
        while error in ("silent", "stuck") and not self._closing.wait(0.05):
            wire.wfile.write(chunks if error == "stuck" else b"")
        wire.wfile.write(_chunk("").encode())

    def _image(self, name):
        if _tagged(name) not in self.images:
            raise Refused(404, f"No such image: {name}")
        return self.images[_tagged(name)]


def _tagged(name):
    return name if ":" in name else f"{name}:latest"


def _chunk(text):
    return f"{len(text):x}\r\n{text}\r\n"
