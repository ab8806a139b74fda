import base64
import json
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl import secrets as module
from deepagents_rl.config import load_config
from deepagents_rl.errors import InputError
from deepagents_rl.secrets import Secrets, load_secrets, needed_secrets

CLEAN = {"HF_TOKEN": "hf_abcdef123456", "SWE_GRADER_URL": "https://home.example"}
TEXT = json.dumps(CLEAN, indent=2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DARL_KAGGLE_ROOT", str(tmp_path))
    return tmp_path


@pytest.fixture
def store(folder, monkeypatch):
    """Kaggle's own module, as far as we use it."""
    (folder / "kaggle_secrets.py").write_text(
        "VALUES = {}\nclass UserSecretsClient:\n    def get_secret(self, label):\n        return VALUES[label]\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield __import__("kaggle_secrets").VALUES
    del sys.modules["kaggle_secrets"]
    module._read_kaggle_store.cache_clear()


def write(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(values))


@pytest.mark.parametrize("mount", ["input/my-secrets", "input/datasets/ada/my-secrets"])
def test_sources_in_order_and_the_losers_stay_secret(folder, store, monkeypatch, mount):
    names = ["HF_TOKEN", "WANDB_API_KEY", "SWE_GRADER_TOKEN", "LANGFUSE_SECRET_KEY"]
    monkeypatch.setenv(names[0], " from-environment\n")
    monkeypatch.setenv(names[3], "")
    store |= dict.fromkeys(names[:2], "from-store")
    write(f"{mount}/secrets.json", dict.fromkeys(names[:3], "from-dataset"))
    write("secrets.json", dict.fromkeys(names, "from-file") | {"HF_TOKEN": "never-used"})
    secrets = load_secrets()
    assert [secrets.get(name) for name in names] == ["from-environment", "from-store", "from-dataset", "from-file"]
    assert secrets.files == (folder / mount / "secrets.json", folder / "secrets.json")
    assert secrets.redact("never-used") == "<HF_TOKEN>"
    assert "from-" not in repr(secrets) and "never" not in repr(secrets)


def test_either_name_of_the_langfuse_host_obeys_the_order_of_sources(monkeypatch):
    monkeypatch.setenv("LANGFUSE_HOST", "https://us.example")
    write("secrets.json", {"LANGFUSE_BASE_URL": "https://eu.example"})
    assert load_config(None, (), load_secrets().values).langfuse.host == "https://us.example"


def test_attached_datasets_that_disagree_are_not_guessed_between():
    write("input/old/secrets.json", {"HF_TOKEN": "hf_old123"})
    write("input/new/secrets.json", {"HF_TOKEN": "hf_new123"})
    with pytest.raises(InputError, match="HF_TOKEN differs"):
        load_secrets()


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        f"\n\n{TEXT}\n\n".replace("\n", "\r\n").encode(),
        b'{" hf_token ": " hf_abcdef123456\\n", "swe-grader-url": "https://home.example/ "}',
        '{"HF_TOKEN": "\'hf_abcdef123456\'\u00a0", "SWE_GRADER_URL": "\u200bhttps://home.example"}'.encode(),
        json.dumps(CLEAN | {"_HF_TOKEN": "old", "database": {"port": 1}, "WANDB_API_KEY": None}).encode(),
    ],
)
def test_files_as_people_save_them(data):
    Path("secrets.json").write_bytes(data)
    secrets = load_secrets()
    assert {name: secrets.get(name) for name in CLEAN} == CLEAN


def test_settings_may_be_json_numbers_and_booleans():
    write("secrets.json", {"DARL_GEN_TEMPERATURE": 0.5, "DARL_LANGFUSE": False, "DARL_FORCE_FIRST_TOOL": 1})
    config = load_config(None, (), load_secrets().values)
    assert (config.train.temperature, config.langfuse.enabled, config.env.force_first_tool) == (0.5, False, True)


@pytest.mark.parametrize("value", ["Infinity", "NaN", "1e999"])
def test_a_number_that_is_none_is_refused_by_name(value):
    Path("secrets.json").write_text(f'{{"DARL_GEN_TEMPERATURE": {value}}}')
    with pytest.raises(InputError, match="DARL_GEN_TEMPERATURE"):
        load_config(None, (), load_secrets().values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"HF_TOKEN": "hf_private"\n"DARL_MODE": "smoke"}', "line 2: not valid JSON"),
        ("HF_TOKEN=hf_private", "line 1: not valid JSON"),
        ('["hf_private"]', "one JSON object"),
        ("[" * 100_000, "one JSON object"),
        (" " * 2_000_000, "larger than 1 MB"),
        ('{"HF_TOKN": "hf_private"}', "Did you mean HF_TOKEN"),
        ('{"WANDB_KEY": "hf_private"}', "Did you mean WANDB_API_KEY"),
        ('{"HUGGINGFACE_TOKEN": "hf_private"}', "Did you mean HF_TOKEN"),
        ('{"HF_TOKEN": "hf_private", "hf_token": "hf_other"}', "HF_TOKEN appears twice"),
        ('{"HF_TOKEN": ["hf_private"]}', "HF_TOKEN must be one value"),
        ('{"HF_TOKEN": "hf_private\\nmore"}', "HF_TOKEN holds a line break"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_and_never_quoted(text, message):
    Path("secrets.json").write_text(text)
    with pytest.raises(InputError, match=f"secrets.json.*{message}") as caught:
        load_secrets()
    assert "hf_private" not in str(caught.value)


def test_the_unfilled_example_gives_every_missing_name_together(monkeypatch):
    monkeypatch.setenv("DARL_SECRETS", str(Path(__file__).parents[1] / "secrets.example.json"))
    monkeypatch.delenv("WANDB_MODE", raising=False)
    secrets = load_secrets()
    assert needed_secrets(load_config(None, (), secrets.values), secrets) == []
    wanted = ["hub.repo_id=a/b", "grader.url=https://home.example", "wandb.enabled=true", "langfuse.enabled=true"]
    with pytest.raises(InputError) as caught:
        secrets.require(needed_secrets(load_config(None, wanted, secrets.values), secrets))
    assert all(f"  {name}: " in str(caught.value) for name in module.SECRET_NAMES)


def test_half_of_the_langfuse_keys_is_a_mistake_unless_it_is_off():
    secrets = Secrets({"LANGFUSE_PUBLIC_KEY": "pk-lf-123456"})
    assert "LANGFUSE_SECRET_KEY" in needed_secrets(load_config(), secrets)
    assert needed_secrets(load_config(None, ["langfuse.enabled=false"]), secrets) == []


def test_encoded_and_nested_secrets_are_redacted():
    token = 'a"b/c d+123'
    secrets = Secrets(
        {"SWE_GRADER_TOKEN": token, "LANGFUSE_PUBLIC_KEY": "pk-123", "LANGFUSE_SECRET_KEY": "pk-123-more"}
    )
    assert secrets.redact(f"{json.dumps(token)} {quote(token, safe='')}") == '"<SWE_GRADER_TOKEN>" <SWE_GRADER_TOKEN>'
    basic = base64.b64encode(b"pk-123:pk-123-more").decode()
    assert secrets.redact(f"pk-123-more {basic}") == "<LANGFUSE_SECRET_KEY> <LANGFUSE_SECRET_KEY>"
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert secrets.found_in(f"key = {token}".encode(encoding)) == "SWE_GRADER_TOKEN"


@given(st.binary(), st.binary())
def test_masking_keeps_every_offset(before, after):
    masked = Secrets({"HF_TOKEN": "hf_abcdef"}).mask(before + b"hf_abcdef" + after)
    assert masked == before + b"*********" + after
