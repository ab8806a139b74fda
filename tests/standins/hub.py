"""A stand-in for the Hugging Face Hub: model repositories with branches, commits and large-file storage.

It offers Xet as the Hub does, but serves none: a client that takes it up fails.
"""

import base64
import hashlib
import json
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from tests.standins.loopback import LoopbackServer, Refused, Reply, route

REPO = r"([^/]+/[^/]+)"
API = f"/api/models/{REPO}"
DATE = "2026-01-01T00:00:00.000Z"
LARGE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".gz")
PAGE = 50
SIGNATURE = "opens-a-private-file"


@dataclass(frozen=True)
class Pointer:
    oid: str
    size: int


@dataclass
class Repository:
    private: bool
    object_format: str = "sha1"
    branches: dict = field(default_factory=dict)
    trees: dict = field(default_factory=dict)
    parents: dict = field(default_factory=dict)
    storage: dict = field(default_factory=dict)

    def commit(self, branch, tree, parent):
        sha = hashlib.new(self.object_format, uuid.uuid4().bytes).hexdigest()
        self.trees[sha], self.parents[sha], self.branches[branch] = tree, parent, sha
        return sha

    def resolve(self, revision):
        sha = self.branches.get(revision, revision)
        if sha not in self.trees:
            raise Refused(404, "Revision not found", {"X-Error-Code": "RevisionNotFound"})
        return sha

    def history(self, revision):
        shas = [self.resolve(revision)]
        while parent := self.parents[shas[-1]]:
            shas.append(parent)
        return shas

    def files(self, revision):
        """Path to content. Fails if a large file of this revision has been deleted."""
        tree = self.trees[self.resolve(revision)]
        return {path: self.storage[item.oid] if isinstance(item, Pointer) else item for path, item in tree.items()}

    def blob_id(self, item):
        content = item.oid.encode() if isinstance(item, Pointer) else item
        return hashlib.new(self.object_format, b"blob %d\0" % len(content) + content).hexdigest()


def rate_limited(seconds_left):
    """The Hub's answer once a window of five minutes is used up."""
    headers = {"RateLimit": f'"api";r=0;t={seconds_left}', "RateLimit-Policy": '"fixed window";"api";q=1000;w=300'}
    return Reply({"error": "Too many requests"}, 429, headers)


class HubStandIn(LoopbackServer):
    def __init__(self, token="hf_standInWriteToken0123456789", read_token="hf_standInReadToken0123456789"):
        super().__init__()
        self.datasets = None
        """A running `HubDatasets`, to be served at this address too."""
        self.token, self.read_token = token, read_token
        self.repos = {}
        self.object_format = "sha1"
        self.uploaded = []
        """The content of every file that ever arrived."""

    @property
    def env(self):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }

    def aim(self, monkeypatch):
        """Point this process and its children here. The client read its variables when it was imported."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)

    def add_model(self, repo_id, folder: Path):
        repo = self.repos[repo_id] = Repository(private=False)
        repo.commit("main", {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}, None)

    def _token(self, request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in ("", self.token, self.read_token):
            message = "Invalid credentials in Authorization header"
            raise Refused(401, message, {"X-Error-Message": message})
        return token

    def _repo(self, request, repo_id, write=False):
        token, repo = self._token(request), self.repos.get(repo_id)
        if repo is None or (repo.private and not token):
            raise Refused(404 if token else 401, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        if write and token != self.token:
            raise Refused(403, "This token may not write", {"X-Error-Message": "This token may not write"})
        return repo

    def _signed(self, repo_id, oid):
        return f"{self.url}/storage/{repo_id}/{oid}?X-Amz-Signature={SIGNATURE}"

    def _page(self, request, items):
        start = int(request.query.get("cursor", [0])[0])
        kept = "".join(f"&{name}={values[0]}" for name, values in request.query.items() if name != "cursor")
        link = {"Link": f'<{self.url}{request.path}?cursor={start + PAGE}{kept}>; rel="next"'}
        return Reply(items[start : start + PAGE], headers=link if start + PAGE < len(items) else {})

    @route("GET", "(?:/api)?/datasets/.+")
    def dataset(self, request):
        if self.datasets is None:
            raise Refused(401, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        return self.datasets._dispatch(request)

    @route("POST", "/api/repos/create")
    def create_repo(self, request):
        if self._token(request) != self.token:
            raise Refused(403, "This token may not create a repository")
        fields = request.json()
        repo_id = f"{fields['organization']}/{fields['name']}"
        if repo_id in self.repos:
            return Reply({"error": "You already created this model repo", "url": f"{self.url}/{repo_id}"}, 409)
        repo = self.repos[repo_id] = Repository(fields.get("visibility") == "private", self.object_format)
        repo.commit("main", {".gitattributes": b"*.safetensors filter=lfs\n"}, None)
        return {"url": f"{self.url}/{repo_id}"}

    @route("POST", "/api/validate-yaml")
    def validate_card(self, request):
        base = re.search(r"^base_model: (.*)$", request.json()["content"], re.MULTILINE)
        if base and not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base[1]):
            return Reply({"errors": [{"message": "base_model is not a model id"}]}, 400)
        return {}

    @route("GET", API + "/auth-check(/write)?")
    def auth_check(self, request, repo_id, write):
        self._repo(request, repo_id, write)
        return {}

    @route("GET", API + "(?:/revision/([^/]+))?")
    def info(self, request, repo_id, revision):
        repo = self._repo(request, repo_id)
        sha = repo.resolve(revision or "main")
        siblings = [{"rfilename": path} for path in repo.trees[sha]]
        return {"id": repo_id, "sha": sha, "private": repo.private, "siblings": siblings}

    @route("GET", API + "/refs")
    def refs(self, request, repo_id):
        heads = self._repo(request, repo_id).branches.items()
        branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in heads]
        return {"branches": branches, "tags": [], "converts": []}

    @route("GET", API + "/commits/([^/]+)")
    def commits(self, request, repo_id, revision):
        shas = self._repo(request, repo_id).history(revision)
        return self._page(request, [{"id": s, "authors": [], "date": DATE, "title": "", "message": ""} for s in shas])

    @route("GET", API + "/tree/([^/]+)(?:/(.+))?")
    def tree(self, request, repo_id, revision, folder):
        repo = self._repo(request, repo_id)
        entries = []
        for path, item in repo.trees[repo.resolve(revision)].items():
            entry = {"type": "file", "path": path, "oid": repo.blob_id(item)}
            if isinstance(item, Pointer):
                entry |= {"size": item.size, "lfs": {"oid": item.oid, "size": item.size, "pointerSize": 130}}
            if not folder or path.startswith(f"{folder}/"):
                entries.append(entry if "size" in entry else entry | {"size": len(item)})
        if folder and not entries:
            raise Refused(404, "Entry not found", {"X-Error-Code": "EntryNotFound"})
        return self._page(request, entries)

    @route("POST", API + "/branch/([^/]+)")
    def create_branch(self, request, repo_id, branch):
        repo = self._repo(request, repo_id, write=True)
        if ".." in branch or branch.endswith((".", ".lock")):
            raise Refused(400, "Invalid branch name")
        if branch in repo.branches:
            raise Refused(409, "Reference already exists")
        repo.branches[branch] = repo.resolve(request.json().get("startingPoint", "main"))
        return {}

    @route("POST", API + "/preupload/([^/]+)")
    def preupload(self, request, repo_id, revision):
        repo = self._repo(request, repo_id, write=True)
        tree, files = repo.trees[repo.resolve(revision)], []
        for file in request.json()["files"]:
            large = file["path"].endswith(LARGE_SUFFIXES) or file["size"] > 10_000_000
            old = tree.get(file["path"])
            oid = None if old is None else old.oid if isinstance(old, Pointer) else repo.blob_id(old)
            mode = "lfs" if large else "regular"
            files.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False, "oid": oid})
        return {"files": files}

    @route("POST", f"/{REPO}\\.git/info/lfs/objects/batch")
    def lfs_batch(self, request, repo_id):
        storage = self._repo(request, repo_id, write=True).storage
        objects = request.json()["objects"]
        for item in objects:
            if item["oid"] not in storage:
                item["actions"] = {"upload": {"href": self._signed(repo_id, item["oid"])}}
        return {"transfer": "basic", "objects": objects}

    @route("PUT", f"/storage/{REPO}/(\\w+)")
    def store(self, request, repo_id, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise Refused(400, "Checksum mismatch")
        self.repos[repo_id].storage[oid] = request.body
        self.uploaded.append(request.body)
        return b""

    @route("GET|HEAD", f"/storage/{REPO}/(\\w+)")
    def stored(self, request, repo_id, oid):
        if oid not in self.repos[repo_id].storage:
            raise Refused(403, "This file was deleted")
        return self.repos[repo_id].storage[oid]

    @route("POST", API + "/commit/([^/]+)")
    def commit(self, request, repo_id, branch):
        repo = self._repo(request, repo_id, write=True)
        head = repo.resolve(branch)
        tree = dict(repo.trees[head])
        for line in map(json.loads, request.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise Refused(412, "A commit has happened since")
            if kind == "file":
                tree[value["path"]] = base64.b64decode(value["content"])
                self.uploaded.append(tree[value["path"]])
            elif kind == "lfsFile":
                if value["oid"] not in repo.storage:
                    raise Refused(422, "An LFS pointer points to a file that does not exist")
                tree[value["path"]] = Pointer(value["oid"], value["size"])
            elif kind == "deletedFile" and tree.pop(value["path"], None) is None:
                raise Refused(404, "A file with this name doesn't exist", {"X-Error-Code": "EntryNotFound"})
        sha = repo.commit(branch, tree, head)
        return {"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"}

    @route("POST", API + "/super-squash/([^/]+)")
    def squash(self, request, repo_id, branch):
        repo = self._repo(request, repo_id, write=True)
        return {"commitId": repo.commit(branch, repo.trees[repo.resolve(branch)], None)}

    @route("GET", API + "/lfs-files")
    def lfs_files(self, request, repo_id):
        stored = self._repo(request, repo_id, write=True).storage.items()
        listed = [{"fileOid": oid, "oid": "0", "filename": "", "pushedAt": DATE, "size": len(b)} for oid, b in stored]
        return self._page(request, listed)

    @route("POST", API + "/lfs-files/batch")
    def delete_lfs_files(self, request, repo_id):
        storage = self._repo(request, repo_id, write=True).storage
        for oid in request.json()["deletions"]["sha"]:
            del storage[oid]
        return {}

    @route("GET|HEAD", f"/(api/resolve-cache/models/)?{REPO}/(?:resolve/)?(main|[^/]*grpo[^/]*|[0-9a-f]{{40,64}})/(.+)")
    def resolve(self, request, cached, repo_id, revision, path):
        """Like the Hub, it redirects: to itself for a small file, and to storage for a large one."""
        repo = self._repo(request, repo_id)
        sha = repo.resolve(revision)
        item = repo.trees[sha].get(path)
        headers = {"X-Repo-Commit": sha}
        if item is None:
            raise Refused(404, "Entry not found", headers | {"X-Error-Code": "EntryNotFound"})
        if isinstance(item, Pointer):
            headers |= {"X-Linked-Etag": item.oid, "X-Linked-Size": item.size, "X-Xet-Hash": item.oid}
            headers["Link"] = f'<{self.url}/api/models/{repo_id}/xet-read-token/{sha}>; rel="xet-auth"'
            return Reply(b"", 302, headers | {"Location": self._signed(repo_id, item.oid)})
        if not cached:
            return Reply(b"", 307, headers | {"Location": f"/api/resolve-cache/models/{repo_id}/{sha}/{quote(path)}"})
        return Reply(item, headers=headers | {"ETag": f'"{repo.blob_id(item)}"'})
