"""What a task's fields may hold. They reach git and uv, so none may pass for an option or a program.

Each check gives the value in its usual form, or raises `ValueError` with the cause and the next step.
"""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

_URL = re.compile(r"(?:https?|ssh|git)://[\w\[][^\s]*|file:///[^\x00-\x1f]+|\w[\w.-]*@\w[\w.-]*:[\w/~.][^\s]*")
_GITHUB = re.compile(r"\w[\w.-]*/(?!\.+$)[\w.-]+", re.ASCII)


def git_url(repo: str) -> str | None:
    """The address behind a git URL or `owner/name`, and None for anything else."""
    if _GITHUB.fullmatch(repo):
        return f"https://github.com/{repo.removesuffix('.git')}.git"
    return repo.rstrip("/") if _URL.fullmatch(repo) else None


def without_password(text: str) -> str:
    """Text with the credentials taken out of any URL in it."""
    return re.sub(r"://[^/\s]*@", "://", text)


def revision(value: str) -> str:
    if not re.fullmatch(r"\w[\w.+/@-]{0,254}", value) or ".." in value:
        raise ValueError(f"{value[:80]!r} is not a commit, tag or branch. Give the commit's hash.")
    return value


def python_version(value: str) -> str:
    found = re.fullmatch(r"(?:python ?)?(3(?:\.[0-9]{1,2}){0,2})", value, re.IGNORECASE)
    if not found:
        raise ValueError(f'{value[:80]!r} is not a Python version. Write it like "3.11".')
    return found[1]


def requirement(value: str) -> str:
    try:
        if len(value) <= 500 and value.count("(") <= 20 and value.isprintable():
            parsed = Requirement(value)
            if parsed.url is None and not parsed.name.endswith((".whl", ".zip", ".tar.gz", ".tgz", ".tar")):
                return value
    except InvalidRequirement:
        pass
    raise ValueError(
        f"{without_password(value[:80])!r} is not a package on the index. "
        "Write it like pytest==8.3.4; options, paths and URLs are refused."
    )


def release(value: str) -> tuple[str, Version]:
    """The canonical name and the version in `name==version`."""
    found = re.fullmatch(r"([A-Za-z0-9][\w.-]{0,99}) *== *([\w.!+-]{1,100})", value, re.ASCII)
    try:
        if found:
            return canonicalize_name(found[1]), Version(found[2])
    except InvalidVersion:
        pass
    raise ValueError(f"{value[:80]!r} does not name one release. Write it like marshmallow==3.0.0.")
