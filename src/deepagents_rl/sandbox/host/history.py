"""The workspace's own .git: one commit, and no object that the commit does not need.

It is there for the model's `git diff` and `git checkout`. Nothing outside the sandbox reads it.
"""

import shutil
from functools import partial
from pathlib import Path

from deepagents_rl.cache import build_once, cache_dir
from deepagents_rl.sandbox.host.baseline import Baseline, Source
from deepagents_rl.sandbox.host.diffing import bare_repository, commit, import_commits, start_repository
from deepagents_rl.sandbox.host.pool import Slot
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.trees import give, remove, scan

_CONFIG = """[core]
\trepositoryformatversion = 0
\tbare = false
[user]
\tname = agent
\temail = agent@localhost
[gc]
\tauto = 0
"""


def add_history(slot: Slot) -> None:
    """Copy in the slot's history, which is kept from one episode of a task to the next."""
    kept, target = slot.folder / f"history-{slot.baseline.key}", slot.repo / ".git"
    if not kept.exists():
        for other in slot.folder.glob("history-*"):
            remove(other)
        draft = slot.folder / "history-draft"
        _write_history(draft, slot.baseline)
        draft.rename(kept)
    remove(target)
    shutil.copytree(kept, target)
    for path in scan(target).stamps:
        give(target / path, slot.owner)


def _write_history(folder: Path, baseline: Baseline) -> None:
    source = baseline.source
    pristine = build_once(cache_dir() / "objects-1" / source.root.name, partial(_import_source, source))
    start_repository(folder)
    # The pristine objects include the code without the bug, so only what the commit reaches is packed.
    with bare_repository(folder.parent) as draft:
        (draft / "objects/info/alternates").write_bytes(bytes(pristine / "objects"))
        removals_first = sorted(baseline.changes.items(), key=lambda change: change[1] is not None)
        import_commits(draft, b"".join(commit("main", removals_first, (pristine / "tree").read_text())))
        packing = ("pack-objects", "--revs", "--quiet", "--window=0", "--threads=1")
        git("--git-dir=.", *packing, folder / "objects/pack/pack", cwd=draft, stdin=b"main\n")
        shutil.copyfile(draft / "refs/heads/main", folder / "refs/heads/main")
    git("--git-dir=.", "read-tree", "main", cwd=folder, check=False)  # git refuses some names, such as git~1
    (folder / "config").write_text(_CONFIG)
    (folder / "info").mkdir()
    (folder / "info/attributes").write_text("* -text -filter -ident -working-tree-encoding\n")
    (folder / "info/exclude").write_text("__pycache__/\n.pytest_cache/\n")


def _import_source(source: Source, folder: Path) -> None:
    files = ((path, source.blob(path)) for path in sorted(source.files))
    import_commits(start_repository(folder), b"".join(commit("main", files)))
    (folder / "tree").write_bytes(git("--git-dir=.", "rev-parse", "main^{tree}", cwd=folder).stdout.strip())
