import tarfile

import pytest

from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import source_tree
from deepagents_rl.tasks.sources import releases, tree_writer
from tests.standins.package_index import tar_gz, zipped
from tests.tasks.factory import write_files
from tests.tasks.sources.test_fetching import contents

FILES = {"setup.py": b"raise SystemExit('never run')\n", "src/é.py": b"x = 1\r\n"}
MEMBERS = {f"My_App-1.0/{name}": data for name, data in FILES.items()}


def fetch(sdist="my-app==1.0"):
    return source_tree(Task(instance_id="t", sdist=sdist, repo="never/fetched"))


def link(kind, target):
    def adjust(info):
        info.type, info.linkname = kind, target

    return adjust


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(releases, "_FIRST_PAUSE_S", 0)


@pytest.mark.parametrize(("suffix", "pack"), [(".tar.gz", tar_gz), (".zip", zipped)])
def test_a_release_is_found_however_it_is_spelled_and_fetched_once(index, suffix, pack):
    index.publish("my-app", "My_App-1.0.1.tar.gz", b"another version")
    index.publish("my-app", "my_app-1.0-py3-none-any.whl", b"a wheel")
    index.publish("my-app", f"My_App-1.0{suffix}", pack(MEMBERS))
    assert contents(fetch("My.App==1.0.0")) == FILES
    assert (fetch("my-app==1.0"), len(index.requests)) == (fetch("My.App==1.0.0"), 2)
    with pytest.raises(InputError, match=r"my-app==2 has no source release at http://127"):
        fetch("my-app==2")


@pytest.mark.parametrize("setting", ["pip.conf", "find-links", "uv.toml", "UV_DEFAULT_INDEX"])
def test_index_settings(index, tmp_path, monkeypatch, setting):
    index.publish("my-app", "my_app-1.0.tar.gz", tar_gz(MEMBERS))
    write_files(tmp_path, {"links/my_app-1.0.tar.gz": tar_gz(MEMBERS)})
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/empty")
    name, value, text = {
        "pip.conf": ("PIP_CONFIG_FILE", tmp_path / setting, f"[global]\nextra_index_url =\n  {index.simple}/\n"),
        "find-links": ("PIP_FIND_LINKS", f"{tmp_path}/gone {tmp_path}/links", ""),
        "uv.toml": ("UV_CONFIG_FILE", tmp_path / setting, f'[[index]]\nurl = "{index.simple}"\ndefault = true\n'),
        "UV_DEFAULT_INDEX": (setting, f"mirror={index.simple}", ""),
    }[setting]
    (tmp_path / setting).write_text(text)
    monkeypatch.setenv(name, str(value))
    assert contents(fetch()) == FILES


def test_a_bad_download_is_a_fault_that_shows_no_password_and_is_not_kept(index, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("PIP_INDEX_URL", index.simple.replace("://", "://user:s3cret@"))
    index.publish("my-app", "my_app-1.0.tar.gz", tar_gz(MEMBERS))
    index.fail("GET /simple", 503, times=4)
    with pytest.raises(Fault, match="Could not fetch my-app") as raised:
        fetch()
    assert "s3cret" not in str(raised.value)
    index.fail("GET /files", "garble", times=1)
    with pytest.raises(Fault, match="checksum"):
        fetch()
    index.fail("GET /files", "lost", times=1)
    assert contents(fetch()) == FILES
    assert "s3cret" not in caplog.text
    assert all("authorization" in request.headers for request in index.requests)


@pytest.mark.parametrize("way", ["link", "base", "redirect"])
def test_an_index_cannot_name_a_file_of_this_machine(index, tmp_path, way):
    folder = write_files(tmp_path, {(name := "my_app-1.0.tar.gz"): tar_gz(MEMBERS)}).as_uri()
    index.publish("my-app", "other.txt", b"")
    if way == "redirect":
        index.publish("my-app", name, tar_gz(MEMBERS))
        index.moved[name] = f"{folder}/{name}"
    else:
        index.markup = f'<a href="{folder}/{name}">' if way == "link" else f'<base href="{folder}/"><a href="{name}">'
    with pytest.raises(InputError, match=r"has no source release|redirects to a file"):
        fetch()


def test_with_no_index_none_is_asked(index, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(InputError, match="at any index"):
        fetch()
    assert not index.requests


@pytest.mark.parametrize("limit", ["_MAX_PAGE_BYTES", "MAX_ARCHIVE_BYTES"])
def test_a_huge_page_or_download_is_refused(index, monkeypatch, limit):
    monkeypatch.setattr(releases, limit, 50)
    index.publish("my-app", "my_app-1.0.tar.gz", tar_gz(MEMBERS))
    with pytest.raises(InputError, match="over the limit"):
        fetch()


@pytest.mark.parametrize("form", ["up", "absolute", "through a link", "long"])
def test_no_member_lands_outside(index, tmp_path, form):
    (outside := tmp_path / "outside").mkdir()
    members = {
        "up": {"a-1/../../../outside/x": b""},
        "absolute": {f"{outside}/x": b""},
        "through a link": {"a-1/door": link(tarfile.SYMTYPE, str(outside)), "a-1/door/x": b""},
        "long": {"a-1/" + "é" * 200: b""},
    }[form]
    index.publish("a", "a-1.tar.gz", tar_gz(members))
    with pytest.raises(InputError, match="Use another source"):
        fetch("a==1")
    assert contents(outside) == {}


def test_links_are_kept_and_devices_are_not(index):
    special = {
        "soft": link(tarfile.SYMTYPE, "x"),
        "hard": link(tarfile.LNKTYPE, "a-1/x"),
        "p": link(tarfile.FIFOTYPE, ""),
    }
    index.publish("a", "a-1.tar.gz", tar_gz({"a-1/x": b"1"} | {f"a-1/{name}": it for name, it in special.items()}))
    assert contents(fetch("a==1")) == {"x": b"1", "soft": "x", "hard": b"1"}
    assert not (fetch("a==1") / "p").exists()


def test_an_archive_that_unpacks_too_large_is_refused(index, monkeypatch):
    monkeypatch.setattr(tree_writer, "MAX_BYTES", 2**20)
    index.publish("a", "a-1.tar.gz", tar_gz({"a-1/zeros": bytes(2**21)}))
    with pytest.raises(InputError, match="1 MB"):
        fetch("a==1")


def test_a_huge_header_is_refused_before_it_is_read(index):
    index.publish("a", "a-1.tar.gz", tar_gz({"a-1/x": b"", "a-1/" + "n" * 2**21: b""}))
    with pytest.raises(Fault, match="a header is over 1 MB"):
        fetch("a==1")
