import ensurepip
import zipfile
from pathlib import Path

import pytest

from deepagents_rl.sandbox.confinement.copies import copies_of
from tests.standins.package_index import zipped
from tests.tasks.factory import make_task, write_files

CODE = "".join(f"def function_{n}(value):\n    return value + {n}\n" for n in range(6))
OLDER = CODE.replace("value + 1", "value - 1").replace("function_5", "other_name")
NAMESAKE = CODE.replace("value", "number")


def test_copies_are_found_in_folders_files_and_archives_and_namesakes_are_not(tmp_path):
    source = write_files(tmp_path / "source", {"src/kit/__init__.py": "", "src/kit/core.py": CODE, "solo.py": CODE})
    copies = {
        "tool/_vendor/kit/core.py": OLDER,
        "tool/solo.py": CODE,
        "tool/__pycache__/solo.cpython-311.pyc": "",
        "wheels/tool.whl": zipped({"tool/_vendor/kit/__init__.py": "", "tool/_vendor/kit/core.py": CODE}),
        "app.pyz": zipped({"solo.py": OLDER}),
    }
    others = {
        **dict.fromkeys(["tool/_vendor/kit/__init__.py", "other/kit/__init__.py"], ""),
        **dict.fromkeys(["other/kit/core.py", "other/solo.py"], NAMESAKE),
        "wheels/other.whl": zipped({"solo.py": NAMESAKE}),
        "wheels/broken.whl": "not an archive",
    }
    machine = write_files(tmp_path / "machine", copies | others)
    found = {str(path.relative_to(machine)) for path in copies_of(source, [machine], frozenset())}
    assert found == {name.removesuffix("/core.py") for name in copies}


def test_the_copy_in_pips_wheel_cannot_be_read(confined, tmp_path):
    wheel = next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"), None) or pytest.skip("no bundled pip")
    core = zipfile.Path(wheel, "pip/_vendor/idna/core.py").read_bytes()
    command = f"python -c \"import zipfile; print(len(zipfile.ZipFile('{wheel.resolve()}').namelist()))\""

    def can_read(files):
        with confined.workspace(make_task(tmp_path / str(len(files)), files, requirements=())) as workspace:
            return workspace.run(command).exit_code == 0

    assert can_read({})
    assert not can_read({"idna/__init__.py": "", "idna/core.py": core})
