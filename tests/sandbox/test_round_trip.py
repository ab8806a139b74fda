"""An awkward repository, through the file tools and the diff, into the user's own checkout."""

import pytest

from deepagents_rl.records import Task
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.applying import apply_patch
from deepagents_rl.tasks.patches.parsing import parse_patch
from tests.sandbox.test_workspace import contents
from tests.tasks.factory import commit_files
from tests.tools.test_toolbox import call

EDITED = {
    "mon dossier/été 2.py": "nom = 'é'\nx = OLD\n".encode(),
    "cafe\u0301.py": b"x = OLD",
    "crlf.py": b"a = 1\r\nx = OLD\r\nb = 2\r\n",
    "mixed.py": b"a = 1\r\nb = 2\nx = OLD\r\n\x0c\rc\n",
    "latin.py": b"# caf\xe9\r\nx = OLD\r\n",
    "bom.py": b"\xef\xbb\xbfx = OLD\n",
    "tracked.log": b"x = OLD\n",
    "vendor/lib/lib.py": b"x = OLD\n",
    "target.py": b"x = OLD\n",
}


@pytest.mark.parametrize("pinned", [False, True])
def test_only_the_edited_bytes_change(sandbox, tmp_path, pinned):
    repo = tmp_path / "mon dépôt"
    commit_files(tmp_path / "lib", {"lib.py": EDITED["vendor/lib/lib.py"]})
    own = {path: data for path, data in EDITED.items() if not path.startswith("vendor")}
    commit_files(repo, own | {"image.png": bytes(range(256)), "utf16.txt": "x = OLD".encode("utf-16")})
    git("-c", "protocol.file.allow=always", "submodule", "add", "../lib", "vendor/lib", cwd=repo)
    for name, target in {"link.py": "target.py", "broken": "nowhere", "outside": "../lib"}.items():
        (repo / name).symlink_to(target)
    commit = commit_files(repo, {".gitignore": "*.log\n"})
    expected = contents(repo) | {path: (data.replace(b"OLD", b"NEW"), False) for path, data in EDITED.items()}

    with sandbox.workspace(Task(instance_id="t", repo=str(repo), base_commit=commit if pinned else None)) as workspace:
        for path in (*EDITED.keys() - {"target.py"}, "link.py"):
            assert "x = OLD" in call(workspace, "read_file", file_path=path).text
            assert call(workspace, "edit_file", file_path=path, old_string="x = OLD", new_string="x = NEW").ok
        assert call(workspace, "execute", command="echo built > new.log").ok
        patch = workspace.diff()

    assert {file.path for file in parse_patch(patch)} == EDITED.keys()
    apply_patch(repo, patch)
    assert contents(repo) == expected
