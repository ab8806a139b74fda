"""The part of the Hugging Face Hub that reading a dataset uses. Point HF_ENDPOINT at `url`."""

import hashlib
import re
from dataclasses import dataclass

from tests.standins.loopback import LoopbackServer, Refused, Reply, route


@dataclass
class Commit:
    sha: str
    files: dict
    card: dict | None


class HubDatasets(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.history = {}
        self.tokens = {}
        self.bytes_served = 0

    def publish(self, name, files, card=None, token=None):
        """Add a commit with these files ({path: bytes}), and give its hash. With `token`, the dataset is private."""
        commit = Commit(hashlib.sha1(repr((name, files, card)).encode()).hexdigest(), files, card)
        self.history.setdefault(name, []).append(commit)
        self.tokens[name] = token
        return commit.sha

    def _commit(self, request, name, revision):
        token = self.tokens.get(name)
        if name not in self.history or (token and request.headers.get("authorization") != f"Bearer {token}"):
            raise Refused(401, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        for commit in reversed(self.history[name]):
            if revision in (None, "main", commit.sha):
                return commit
        raise Refused(404, "Invalid rev id", {"X-Error-Code": "RevisionNotFound"})

    @route("GET", r"/api/datasets/([^/]+/[^/]+)(?:/revision/(.+))?")
    def info(self, request, name, revision):
        commit = self._commit(request, name, revision)
        sized = "blobs" in request.query
        siblings = [{"rfilename": path} | ({"size": len(data)} if sized else {}) for path, data in commit.files.items()]
        return {"id": name, "sha": commit.sha, "siblings": siblings, "cardData": commit.card}

    @route("GET", r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
    def resolve(self, request, name, revision, path):
        """Like the Hub, it sends the client on to a signed address."""
        sha = self._commit(request, name, revision).sha
        return Reply(status=302, headers={"Location": f"{self.url}/signed/{sha}/{request.path.split('/', 6)[6]}"})

    @route("GET", r"/signed/(\w+)/(.+)")
    def content(self, request, sha, path):
        data = next(commit for commits in self.history.values() for commit in commits if commit.sha == sha).files[path]
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["range"]).groups())
        self.bytes_served += last + 1 - first
        return Reply(data[first : last + 1], 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
