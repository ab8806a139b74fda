import json
from types import SimpleNamespace

import pytest

from deepagents_rl.errors import Fault, InputError
from deepagents_rl.tasks import hub as hub_module
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.hub_layout import split_files
from tests.standins.hub_datasets import HubDatasets
from tests.tasks.test_loading import ids, parquet


def lines(*names, **columns):
    return "".join(json.dumps({"instance_id": name} | columns) + "\n" for name in names).encode()


@pytest.fixture
def hub(monkeypatch, own_cache):
    monkeypatch.setattr(hub_module, "_FIRST_PAUSE_S", 0)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    hub_module._dataset_info.cache_clear()
    with HubDatasets() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def test_a_dataset_laid_out_like_swebench_is_downloaded_once(hub):
    files = {f"data/{split}-00000-of-00001.parquet": parquet([{"instance_id": split}]) for split in ("dev", "test")}
    splits = [{"split": split, "path": f"data/{split}-*"} for split in ("dev", "test")]
    hub.publish("org/lite", files, {"configs": [{"config_name": "default", "data_files": splits}]})
    assert ids("hf:org/lite:dev") == ["dev"]
    asked = len(hub.requests)
    assert (ids("hf:org/lite:dev"), len(hub.requests)) == (["dev"], asked)
    with pytest.raises(InputError, match="It has: dev, test"):
        load_tasks("hf:org/lite:train")


def test_all_splits_come_from_one_commit_and_a_commit_can_be_named(hub):
    first = hub.publish("org/set", {"train.jsonl": lines("a"), "test.jsonl": lines("b")})
    assert ids("hf:org/set:train") == ["a"]
    second = hub.publish("org/set", {"train.jsonl": lines("b"), "test.jsonl": lines("a")})
    assert ids("hf:org/set:test") == ids(f"hf:org/set@{first}:test") == ["b"]
    assert ids(f"hf:org/set@{second}:test") == ["a"]
    with pytest.raises(InputError, match="no such revision"):
        load_tasks("hf:org/set@nope:test")


def test_a_private_dataset_takes_the_token(hub, monkeypatch):
    hub.publish("org/own", {"my rows.json": b'[{"instance_id": "a"}]'}, token="hf_standin_token")
    with pytest.raises(InputError, match="HF_TOKEN"):
        load_tasks("hf:org/own")
    monkeypatch.setenv("HF_TOKEN", "hf_standin_token")
    assert ids("hf:org/own") == ["a"]


@pytest.mark.parametrize("name", ["train.jsonl", "train.parquet"])
def test_a_large_file_is_streamed(hub, monkeypatch, name):
    monkeypatch.setattr(hub_module, "STREAM_OVER_BYTES", 1000)
    monkeypatch.setattr(hub_module, "_BLOCK_BYTES", 4096)
    names = [f"task-{number}" for number in range(3000)]
    data = lines(*names) if name.endswith("jsonl") else parquet([{"instance_id": name} for name in names])
    hub.publish("org/big", {name: data})
    assert ids("hf:org/big:train", limit=2) == names[:2]
    assert name.endswith("parquet") or hub.bytes_served < len(data) / 5
    hub.fail("GET /signed", "lost", times=2, skip=1)
    assert ids("hf:org/big:train") == names


def test_an_outage_is_waited_out_or_reported_and_never_cached(hub):
    hub.publish("org/set", {"train.jsonl": lines("a")})
    hub.fail("GET /api/datasets", 503, times=2)
    hub.fail("GET /signed", 502, times=6)
    with pytest.raises(Fault, match="Could not read the dataset org/set"):
        load_tasks("hf:org/set:train")
    assert ids("hf:org/set:train") == ["a"]


@pytest.mark.parametrize("repo", ["{}", "file://{}"])
def test_a_strangers_row_cannot_name_a_local_folder(hub, tmp_path, repo):
    hub.publish("org/set", {"train.jsonl": lines("a", repo=repo.format(tmp_path))})
    with pytest.raises(InputError, match=r"train.jsonl, line 1, field 'repo'"):
        load_tasks("hf:org/set:train")


@pytest.mark.parametrize(
    ("files", "configs", "expected"),
    [
        (["data/dev-00001-of-00002.parquet", "data/dev-00000-of-00002.parquet"], None, {"dev": [1, 0]}),
        (["train/a.jsonl", "val/train.jsonl"], None, {"train": [0], "validation": [1]}),
        (["my_train.json", "test1.json", "latest.json"], None, {"train": [0], "test": [1]}),
        (["a.jsonl", "README.md", "dataset_infos.json", ".hidden/b.jsonl"], None, {"train": [0]}),
        (["train.jsonl", "train.parquet"], None, {"train": [1]}),
        (["a.jsonl", "sub/b.jsonl"], [{"config_name": "x", "data_files": "*.jsonl"}], {"train": [0]}),
        (["d/a.jsonl", "d/e/b.jsonl"], [{"data_files": [{"split": "s", "path": ["d/**"]}]}], {"s": [0, 1]}),
        (["x/test.jsonl", "y/test.jsonl"], [{"config_name": "x"}, {"data_dir": "y", "default": True}], {"test": [1]}),
    ],
)
def test_layouts(files, configs, expected):
    found = split_files(files, {"configs": configs}, None)
    assert found == {split: [files[number] for number in numbers] for split, numbers in expected.items()}


def test_a_card_cannot_lead_out_of_its_dataset(tmp_path):
    (own := tmp_path / "own.jsonl").write_bytes(lines("a"))
    for pattern in (str(own), own.as_uri(), f"../..{own}"):
        assert split_files(["a.jsonl"], {"configs": [{"data_files": pattern}]}, None) == {}
    with pytest.raises(ValueError, match="no path in the dataset"):
        split_files(["a.jsonl"], {"configs": [{"data_files": f"a.jsonl::{own.as_uri()}"}]}, None)


def test_an_outage_in_a_streamed_file_is_not_taken_for_damage(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "STREAM_OVER_BYTES", 1000)
    monkeypatch.setattr(hub_module, "_BLOCK_BYTES", 4096)
    hub.publish("org/big", {"train.parquet": parquet([{"instance_id": f"task-{number}"} for number in range(9000)])})
    hub.fail("GET /signed", 502, times=6, skip=1)
    with pytest.raises(Fault, match="Could not read the dataset org/big"):
        load_tasks("hf:org/big:train")


def test_one_of_several_configs_must_be_named(hub):
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("py", "go")]
    hub.publish("org/set", {"py.jsonl": lines("p"), "go.jsonl": lines("g")}, {"configs": configs})
    assert ids("hf:org/set/go:train") == ["g"]
    with pytest.raises(InputError, match="It has: py, go"):
        load_tasks("hf:org/set:train")
