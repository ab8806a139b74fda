"""Keeping the fix out of a container: an image may hold other copies of the project, without the bug."""

import re
import shlex

from deepagents_rl.records import Task
from deepagents_rl.sandbox.container.layout import CONDA_ROOTS, REPO
from deepagents_rl.tasks.patches.parsing import parse_patch

CACHES = ("/root/.cache/pip", *(f"{root}/pkgs" for root in CONDA_ROOTS))
"""Folders of downloaded packages, which nothing needs without a network."""
_SOURCE_FOLDERS = ("src", "lib", "python")
_PACKAGE_FOLDERS = ("*-packages", "_vendor", "vendor", "vendored", "extern", "packages", "*.egg", "build/lib*")
_REMOVE = f"""
remove_copies() {{  # of the package at path $1, which has the name $2 and holds the file $3
  find / -xdev '(' -name '*.whl' -o -name "$2" ')' ! -type l -print0 2>/dev/null | while IFS= read -rd '' copy; do
    case $copy in
      {REPO}/build/* | {REPO}/.*) ;;
      {REPO}/*) continue ;;
    esac
    case ${{copy%/*}}:$copy in
      *.whl) grep -qaF "$2$3" "$copy" && rm -f "$copy" ;;
      {" | ".join(f"*/{folder}:*" for folder in _PACKAGE_FOLDERS)})
        [ -e "$copy$3" ] && ! cmp -s "$copy$3" "{REPO}/$1$3" || continue
        rm -rf "$copy" "${{copy%/*}}/__pycache__/${{2%.py}}".*
        ln -s "{REPO}/$1" "$copy" ;;
    esac
  done
}}
"""


def remove_other_copies(task: Task) -> str:
    """A bash script that turns each other version of a package that the fix changes into a link to the repository's.

    The whole package goes, or the files that are left would show where the bug is. So do wheels that hold it.
    """
    calls = [shlex.join(["remove_copies", path, *rest]) for path, rest in _fixed_packages(task).items()]
    return "\n".join([_REMOVE, *calls])


def _fixed_packages(task: Task) -> dict[str, tuple[str, str]]:
    """For each top-level package or module that the fix changes: its path, its name, and a changed file inside it."""
    packages = {}
    for file in parse_patch(task.patch or task.setup_patch):
        if found := re.fullmatch(rf"((?:(?:{'|'.join(_SOURCE_FOLDERS)})/)?(\w+(?:\.py$)?))(/.*|)", file.old_path or ""):
            packages[found[1]] = (found[2], found[3])
    return packages
