"""The rows of a JSON Lines, JSON or Parquet file, without holding a large one in memory."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from deepagents_rl.errors import InputError
from deepagents_rl.textfiles import read_json_rows

Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_ROW_BYTES = 32 * 2**20
MAX_WHOLE_BYTES = 512 * 2**20
"""A JSON array, or UTF-16 text, is read in one piece."""

_PARQUET, _GZIP = b"PAR1", b"\x1f\x8b"


def read_rows(path: Path, name: str | None = None) -> Rows:
    """Each row with its place for messages, which call the file `name`. The format is told from the content."""
    name = name or str(path)
    try:
        size, file = path.stat().st_size, path.open("rb")
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror}). Check the path.") from error
    with file:
        if path.is_file() and streams(file, lines=size > MAX_ROW_BYTES):
            yield from stream_rows(file, name)
            return
        if size > MAX_WHOLE_BYTES:
            raise InputError(
                f"{name}: over {MAX_WHOLE_BYTES >> 20} MB, a task file must be Parquet or UTF-8 JSON Lines. Convert it."
            )
        for where, row in read_json_rows(path):
            yield name + where.removeprefix(str(path)), row


def streams(file: IO[bytes], *, lines: bool = True) -> bool:
    """Whether `stream_rows` can read the file. Without `lines`, plain JSON Lines does not count."""
    head = file.read(1024)
    file.seek(0)
    is_lines = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and b"\0" not in head
    return head.startswith((_PARQUET, _GZIP)) or (lines and is_lines)


def stream_rows(file: IO[bytes], name: str) -> Rows:
    """The rows of Parquet or of JSON Lines, which may be gzipped."""
    head = file.read(4)
    file.seek(0)
    if head == _PARQUET:
        yield from _parquet_rows(file, name)
    elif head.startswith(_GZIP):
        try:
            with gzip.open(file) as unpacked:
                yield from _line_rows(unpacked, name)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name}: the gzip data is damaged or cut short ({error}). Copy it again.") from error
    else:
        yield from _line_rows(file, name)


def _line_rows(file: IO[bytes] | gzip.GzipFile, name: str) -> Rows:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
        where = f"{name}, line {number}"
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{where}: a row may take at most {MAX_ROW_BYTES >> 20} MB. Leave this one out.")
        if not line.strip():
            continue
        try:
            row = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: not valid JSON in UTF-8 ({error}). Put one object on each line.") from error
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected a JSON object, found {type(row).__name__}.")
        yield where, row


def _parquet_rows(file: IO[bytes], name: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=32, use_threads=False):
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                yield f"{name}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name}: not a whole Parquet file ({error}). Download or write it again.") from error
