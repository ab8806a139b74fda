"""A source release from the package index. It is only unpacked: none of its code runs."""

import hashlib
import logging
import os
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import httpx2
from packaging.utils import canonicalize_version
from packaging.version import Version
from unearth import HashMismatchError, Link, PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient
from unearth.preparer import HashValidator

from deepagents_rl.cache import build_once, digest
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.retrying import retry
from deepagents_rl.tasks.fields import release, without_password
from deepagents_rl.tasks.index import Indexes, chosen_indexes, usable
from deepagents_rl.tasks.sources.archives import unpack
from deepagents_rl.tasks.sources.tree_writer import TreeWriter

log = logging.getLogger(__name__)

MAX_ARCHIVE_BYTES = 512 * 2**20
_MAX_PAGE_BYTES = 64 * 2**20
_FIRST_PAUSE_S = 1.0


def release_tree(sdist: str, trees: Path) -> Path:
    """The files of `name==version`, without the archive's top folder."""
    name, version = release(sdist)

    def fetch(draft: Path) -> None:
        log.info("Fetching %s", sdist)
        with _IndexClient(chosen_indexes()) as client, tempfile.TemporaryFile(dir=draft.parent) as archive:
            try:
                retry(lambda: client.download(name, version, archive), _passing, attempts=4, first_s=_FIRST_PAUSE_S)
            except httpx2.HTTPError as error:
                cause = without_password(str(error).partition("\n")[0])
                raise Fault(f"Could not fetch {sdist} ({cause}). Check the network and your index settings.") from None
            except HashMismatchError:
                raise Fault(f"{sdist} does not match the index's checksum. Run the command again.") from None
            unpack(archive, TreeWriter(draft, sdist))

    return build_once(trees / digest("sdist", name, canonicalize_version(version)), fetch)


class _IndexClient(PyPIClient):
    """unearth's client, with limits on size. No remote index can make it read a file of this machine."""

    def __init__(self, indexes: Indexes) -> None:
        cert = indexes.cert or os.environ.get("REQUESTS_CA_BUNDLE")
        super().__init__(
            verify=_trusting(cert) if cert else True,
            timeout=httpx2.Timeout(180, connect=15),
            follow_redirects=True,
            event_hooks={"response": [_refuse_redirect_to_a_file]},
        )
        logging.getLogger("unearth.auth").setLevel(logging.INFO)  # its debug lines show an index's password
        self.auth = MultiDomainBasicAuth(prompting=False, index_urls=indexes.urls())
        self._indexes = indexes

    def download(self, name: str, version: Version, archive: IO[bytes]) -> None:
        link = self._find(name, version)
        hashes = (link.hash_option or {}).items()
        checksum = HashValidator(link, {kind: [sums[0].lower()] for kind, sums in hashes if hasattr(hashlib, kind)})
        archive.truncate(archive.seek(0))
        with self.stream("GET", link.url_without_fragment, headers={"Accept-Encoding": "identity"}) as reply:
            for chunk in _limited(reply.raise_for_status(), MAX_ARCHIVE_BYTES):
                checksum.update(chunk)
                archive.write(chunk)
        checksum.validate()
        archive.seek(0)

    def _find(self, name: str, version: Version) -> Link:
        pages = [*self._indexes.find_links, *(f"{index.rstrip('/')}/{name}/" for index in self._indexes.urls())]
        session = cast(Fetcher, self)
        for page in usable(pages):
            finder = PackageFinder(session, find_links=[page], no_binary=[name], ignore_compatibility=True)
            schemes = ("http", "https", "file") if page.startswith("file:") else ("http", "https")
            for package in finder.find_all_packages(name, allow_yanked=True):
                if Version(package.version or "0") == version and package.link.parsed.scheme in schemes:
                    return package.link
        raise InputError(
            f"{name}=={version} has no source release at {without_password(', '.join(pages)) or 'any index'}. "
            "Check the name and version, or give the project's repo and base_commit."
        )

    def get(self, url: Any, **options: Any) -> httpx2.Response:
        """An index's page. unearth would take an outage, or a wrong password, for a page with no releases."""
        with self.stream("GET", url, **options) as reply:
            page = b"" if reply.status_code == 404 else b"".join(_limited(reply.raise_for_status(), _MAX_PAGE_BYTES))
        kind = reply.headers.get("Content-Type", "text/html") if page else "text/html"
        return httpx2.Response(200, headers={"Content-Type": kind}, content=page, request=reply.request)

    def iter_secure_origins(self) -> Iterator[tuple[str, str, str]]:
        """Like uv, read any index that the user has named, also over plain HTTP."""
        yield "*", "*", "*"


def _trusting(cert: str) -> ssl.SSLContext:
    return ssl.create_default_context(capath=cert) if os.path.isdir(cert) else ssl.create_default_context(cafile=cert)


def _refuse_redirect_to_a_file(reply: httpx2.Response) -> None:
    if reply.has_redirect_location and httpx2.URL(reply.headers["Location"]).scheme == "file":
        raise InputError(f"{reply.url.host} redirects to a file of this machine. Use another index.")


def _limited(reply: httpx2.Response, limit: int) -> Iterator[bytes]:
    size = 0
    for chunk in reply.iter_bytes():
        if (size := size + len(chunk)) > limit:
            address = without_password(str(reply.url))
            raise InputError(f"{address} is over the limit of {limit >> 20} MB. Use another source.")
        yield chunk


def _passing(error: BaseException) -> bool:
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code == 429 or error.response.is_server_error
    return isinstance(error, httpx2.TransportError)
