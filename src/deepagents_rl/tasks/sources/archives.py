"""Unpacking a release's archive, which may be hostile."""

import os
import stat
import tarfile
import zipfile
import zlib
from typing import IO

from deepagents_rl.errors import Fault, InputError
from deepagents_rl.tasks.sources.tree_writer import TreeWriter

_MAX_HEADER_BYTES = 2**20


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
