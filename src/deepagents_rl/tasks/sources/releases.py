"""A source release from the package index. It is only unpacked: none of its code runs."""

import hashlib
import logging
import os
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urljoin, urlsplit

import requests
from packaging.utils import InvalidSdistFilename, canonicalize_version, parse_sdist_filename
from packaging.version import Version
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from deepagents_rl.cache import build_once, digest
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.tasks.fields import release, without_password
from deepagents_rl.tasks.index import Indexes, chosen_indexes, local_path
from deepagents_rl.tasks.sources.tree_writer import TreeWriter

log = logging.getLogger(__name__)

MAX_ARCHIVE_BYTES = 512 * 2**20
_MAX_PAGE_BYTES = 64 * 2**20
_MAX_HEADER_BYTES = 2**20
_RETRY_WAIT = wait_exponential(max=8)


def release_tree(sdist: str, trees: Path) -> Path:
    """The files of `name==version`, without the archive's top folder."""
    name, version = release(sdist)

    def fetch(draft: Path) -> None:
        log.info("Fetching %s", sdist)
        indexes = chosen_indexes()
        with tempfile.TemporaryFile(dir=draft.parent) as archive:
            try:
                url = _find(name, version, indexes)
                _download(url, archive, indexes, MAX_ARCHIVE_BYTES)
            except requests.RequestException as error:
                cause = without_password(str(error))
                raise Fault(f"Could not fetch {sdist} ({cause}). Check the network and your index settings.") from None
            _check_hash(url, archive, sdist)
            unpack(archive, TreeWriter(draft, sdist))

    return build_once(trees / digest("sdist", name, canonicalize_version(version)), fetch)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.found.append(target)


def _find(name: str, version: Version, indexes: Indexes) -> str:
    pages = [*indexes.find_links, *(f"{index.rstrip('/')}/{name}/" for index in indexes.urls())]
    for page in pages:
        for url in _links(page, indexes):
            filename = unquote(urlsplit(url).path.rpartition("/")[2])
            try:
                if parse_sdist_filename(filename.replace(".tar.bz2", ".tar.gz")) == (name, version):
                    return url
            except InvalidSdistFilename:
                continue
    raise InputError(
        f"{name}=={version} has no source release at {without_password(', '.join(pages)) or 'any index'}. "
        "Check the name and version, or give the project's repo and base_commit."
    )


def _links(page: str, indexes: Indexes) -> list[str]:
    parser, path = _Links(), local_path(page)
    if path is not None:
        listing = path / "index.html" if path.is_dir() else path
        if not listing.is_file():
            return [file.resolve().as_uri() for file in sorted(path.glob("*"))]
        parser.feed(listing.read_text(errors="replace"))
        return [urljoin(listing.resolve().as_uri(), link) for link in parser.found]
    with tempfile.SpooledTemporaryFile(_MAX_PAGE_BYTES) as file:
        try:
            base = _download(page, file, indexes, _MAX_PAGE_BYTES)
        except requests.HTTPError as error:
            if error.response is not None and error.response.status_code == 404:
                return []
            raise
        parser.feed(file.read().decode(errors="replace"))
    links = (urljoin(base, link) for link in parser.found)
    return [link for link in links if link.startswith(("https://", "http://"))]


def _passing(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code == 429 or error.response.status_code >= 500
    return isinstance(error, requests.RequestException)


def _download(url: str, file: IO[bytes], indexes: Indexes, limit: int) -> str:
    """Fill `file` and rewind it. Gives the address that answered, after redirects."""

    def save(chunks: Iterator[bytes]) -> None:
        file.seek(0)
        file.truncate()
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > limit:
                raise InputError(f"{without_password(url)} is over the limit of {limit >> 20} MB. Use another source.")
        file.seek(0)

    def attempt() -> str:
        options = {"Accept": "text/html, */*;q=0.1", "Accept-Encoding": "identity"}
        with requests.get(url, headers=options, stream=True, timeout=(15, 180), verify=indexes.cert or True) as reply:
            reply.raise_for_status()
            save(reply.iter_content(2**20))
            return reply.url

    if path := local_path(url):
        with path.open("rb") as source:
            save(iter(lambda: source.read(2**20), b""))
        return url
    return Retrying(retry=retry_if_exception(_passing), stop=stop_after_attempt(4), wait=_RETRY_WAIT, reraise=True)(
        attempt
    )


def _check_hash(url: str, archive: IO[bytes], sdist: str) -> None:
    algorithm, _, expected = urlsplit(url).fragment.partition("=")
    if algorithm in ("md5", "sha1", "sha256", "sha384", "sha512"):
        actual = hashlib.new(algorithm)
        while chunk := archive.read(2**20):
            actual.update(chunk)
        archive.seek(0)
        if actual.hexdigest() != expected.lower():
            raise Fault(f"The download of {sdist} does not match the index's checksum. Run the command again.")


class _Member(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read a long name or an extended header whole, whatever its size."""
        if self.type in b"LKxXg" and self.size > _MAX_HEADER_BYTES:
            raise tarfile.TarError("a header is over 1 MB")
        member: tarfile.TarInfo = super()._proc_member(tar)  # type: ignore[misc]
        return member


def unpack(archive: IO[bytes], writer: TreeWriter) -> None:
    """Write out a tar or zip archive whose files all lie in one top folder."""
    tops: set[str] = set()

    def inside(member: str, size: int) -> str | None:
        writer.reserve(size)
        top, _, path = member.removeprefix("./").partition("/")
        tops.add(top)
        if len(tops) > 1 or top in ("", "..") or not path:
            raise InputError(f"{writer.name}: {member[:200]!r} is outside the release's folder. Use another source.")
        stale = path.endswith(".pyc") or ".git" in path.split("/")
        return None if stale else path

    is_zip = archive.read(2) == b"PK"
    archive.seek(0)
    try:
        if is_zip:
            with zipfile.ZipFile(archive) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir() and (path := inside(entry.filename, entry.file_size)):
                        with zipped.open(entry) as file:
                            writer.file(path, file, executable=bool(entry.external_attr >> 16 & stat.S_IXUSR))
            return
        with tarfile.open(fileobj=archive, tarinfo=_Member) as tar:
            for member in tar:
                if not (member.isfile() or member.issym() or member.islnk()):
                    writer.reserve(member.size)
                elif not (path := inside(member.name, member.size)):
                    continue
                elif member.issym():
                    writer.link(path, member.linkname)
                elif content := tar.extractfile(member):
                    if member.islnk():
                        writer.reserve(content.seek(0, os.SEEK_END))
                        content.seek(0)
                    writer.file(path, content, executable=bool(member.mode & stat.S_IXUSR))
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, KeyError) as error:
        raise Fault(f"{writer.name}: the archive is damaged or cut short ({error}). Run the command again.") from error
