import pytest

from deepagents_rl.errors import Fault
from deepagents_rl.tasks.runtimes.interpreters import find_python
from tests.tasks.factory import write_files


def test_pyenv_gives_its_latest_plain_release(tmp_path, monkeypatch):
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    for name in ("3.9.2", "3.9.10", "3.9.10t", "3.9.11-debug", "3.1.5"):
        write_files(tmp_path / "versions" / name, {"bin/python": ""})
    assert [find_python(version).parts[-3] for version in ("3.9", "3.1")] == ["3.9.10", "3.1.5"]


def test_a_python_that_cannot_be_had_is_never_replaced_by_another(own_cache, tmp_path, monkeypatch):
    channel = write_files(tmp_path / "channel", {"noarch/repodata.json": '{"packages": {}}'})
    monkeypatch.setenv("DARL_CONDA_CHANNEL", channel.as_uri())
    with pytest.raises(Fault, match=r"could not get Python 3\.99 from conda-forge"):
        find_python("3.99")
    assert not list(own_cache.glob("pythons-v1/3.99*"))
