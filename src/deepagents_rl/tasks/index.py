"""Which package indexes the user has chosen, in uv's settings or else in pip's."""

import configparser
import os
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from deepagents_rl.errors import InputError
from deepagents_rl.textfiles import read_text

PYPI = "https://pypi.org/simple"


@dataclass(frozen=True)
class Indexes:
    """Where packages are looked for, as one tool's settings have it."""

    default: str | None = None
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    cert: str | None = None

    def urls(self) -> tuple[str, ...]:
        """The indexes to search, in order."""
        return () if self.no_index else (*self.extra, self.default or PYPI)


def _local_path(location: str) -> Path | None:
    """The file or folder behind a path or a `file:` URL."""
    parts = urlsplit(location)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme else Path(location)


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def usable(locations: list[str]) -> tuple[str, ...]:
    """pip passes over a folder that is missing, where uv would stop. uv also runs in another working directory."""
    paths = [(location, _local_path(os.path.expanduser(location))) for location in locations]
    return tuple(path.resolve().as_uri() if path else url for url, path in paths if not path or os.path.exists(path))


def pip_indexes() -> Indexes:
    home = Path(os.path.expanduser("~"))
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    files: list[str | Path] = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        home / ".pip/pip.conf",
        home / "Library/Application Support/pip/pip.conf",
        _config_home() / "pip/pip.conf",
        Path(sys.prefix, "pip.conf"),
        chosen,
    ]
    parser = configparser.RawConfigParser(strict=False)
    for file in files:
        if chosen != os.devnull and os.path.isfile(file) and os.access(file, os.R_OK):
            try:
                parser.read_string(read_text(Path(file)))
            except configparser.Error as error:
                raise InputError(f"{file}: not a valid pip config file. `pip config list` shows why.") from error
    values = {
        key.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for key, value in parser.items(section)
    }
    values |= {k[4:].lower().replace("_", "-"): v for k, v in os.environ.items() if k.startswith("PIP_") and v}
    return Indexes(
        default=next(iter(usable(values.get("index-url", "").split())), None),
        extra=usable(values.get("extra-index-url", "").split()),
        find_links=usable(values.get("find-links", "").split()),
        no_index=values.get("no-index", "").lower() in ("1", "true", "yes", "on"),
        cert=values.get("cert"),
    )


def uv_indexes() -> Indexes:
    chosen = os.environ.get("UV_CONFIG_FILE")
    files = [Path(chosen)] if chosen else [Path("/etc/uv/uv.toml"), _config_home() / "uv/uv.toml"]
    values: dict[str, Any] = {}
    for file in files:
        if os.path.isfile(file) and (chosen or not os.environ.get("UV_NO_CONFIG")):
            try:
                table = tomllib.loads(read_text(file))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{file}: not valid TOML ({error}). Correct it.") from error
            values |= table | table.get("pip", {})
    listed = [index for index in values.get("index", []) if "url" in index and not index.get("explicit")]
    defaults = [
        *_variable("UV_DEFAULT_INDEX"),
        *_variable("UV_INDEX_URL"),
        *(index["url"] for index in listed if index.get("default")),
        *values.get("index-url", "").split(),
    ]
    extra = [
        *_variable("UV_INDEX"),
        *_variable("UV_EXTRA_INDEX_URL"),
        *(index["url"] for index in listed if not index.get("default")),
        *values.get("extra-index-url", []),
    ]
    links = [*filter(None, os.environ.get("UV_FIND_LINKS", "").split(",")), *values.get("find-links", [])]
    return Indexes(next(iter(defaults), None), tuple(extra), tuple(links), bool(values.get("no-index")))


def _variable(name: str) -> list[str]:
    """The addresses in one of uv's variables, where each may be written `name=address`."""
    items = os.environ.get(name, "").split()
    return [item.partition("=")[2] if "=" in item.partition(":")[0] else item for item in items]


def chosen_indexes() -> Indexes:
    own = uv_indexes()
    return pip_indexes() if own == Indexes() else own
