import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepagents_rl.cache import build_once, cache_dir

BUILDER = """
import sys, time
from pathlib import Path
from deepagents_rl.cache import build_once

def build(draft):
    (draft / "half").touch()
    print("building", flush=True)
    sys.stdin.readline()
    (draft / "theirs").touch()

build_once(Path(sys.argv[1]), build)
"""


def start_builder(path):
    process = subprocess.Popen([sys.executable, "-c", BUILDER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"building\n"
    return process


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def test_the_cache_folder_is_absolute(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DARL_CACHE", " here ")
    assert cache_dir() == tmp_path.resolve() / "here"


def test_many_threads_build_once(tmp_path):
    drafts = []
    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(lambda _: build_once(tmp_path / "a" / "b", drafts.append), range(32)))
    assert (results, len(drafts)) == ({tmp_path / "a" / "b"}, 1)


def test_a_second_process_waits_for_the_first(tmp_path):
    with start_builder(tmp_path / "x") as other, ThreadPoolExecutor(1) as pool:
        ours = pool.submit(build_once, tmp_path / "x", lambda draft: (draft / "ours").touch())
        assert not (tmp_path / "x").exists()
        other.communicate(b"\n")
        assert names(ours.result()) == ["half", "theirs"]


def test_a_killed_build_leaves_no_lock_and_no_half(tmp_path):
    with start_builder(tmp_path / "x") as other:
        other.kill()
    assert names(build_once(tmp_path / "x", lambda draft: (draft / "ours").touch())) == ["ours"]
    assert names(tmp_path) == ["x"]


def test_a_failed_build_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        build_once(tmp_path / "x", lambda draft: (draft / "no" / "file").touch())
    assert names(tmp_path) == []
