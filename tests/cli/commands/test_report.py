import signal
import subprocess
import sys
import urllib.request

import pytest

from deepagents_rl.cli.commands.report import _Location
from deepagents_rl.hub.store import HubStore
from deepagents_rl.report import watching
from deepagents_rl.runs.events import Finished, Started
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.secrets import Secrets
from tests.report.commands import call
from tests.report.runs import held_out, step_event, write_lines, write_run
from tests.standins.hub import HubStandIn


def written(folder):
    done = call("report", folder)
    assert (done.status, done.out) == (0, f"{folder / 'report.html'}\n"), done.err
    return (folder / "report.html").read_text(encoding="utf-8")


def test_a_killed_run_opens(tmp_path):
    write_run(tmp_path, held_out(0, 2) + held_out(5, 12), [step_event(1), step_event(2)])
    for name in ("episodes.jsonl", "events.jsonl", "config.toml"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    page = written(tmp_path)
    assert "still running, or killed" in page and "step 1 of 40" in page and "paired on 19" in page


def test_a_resumed_run_is_no_longer_stopped(tmp_path):
    events = [Finished(step=1, status="stopped", message="Out of time.")]
    assert "Out of time." in written(write_run(tmp_path, [], events))
    events.append(Started(step=1, run_name="demo", model="m", total_steps=9))
    assert "Out of time." not in written(write_run(tmp_path, [], events))


def test_a_damaged_record_is_left_out_and_named(tmp_path):
    path = write_lines(tmp_path / "episodes.jsonl", held_out(None, 5))
    path.write_text(path.read_text().replace('{"instance_id": "eval-10"', "oops", 1))
    page = written(tmp_path)
    assert "of 19 held-out tasks" in page and "episodes.jsonl, line 11" in page


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "not a run"),
        (["."], "not a run"),
        (["hf:name"], "hf:owner/name"),
        (["run", "--out", "run/episodes.jsonl"], "ends in .html"),
        (["run", "--watch", "--out", "a.html"], "writes no file"),
        (["newer"], "format version 2"),
    ],
)
def test_bad_input_is_explained(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", [])
    (write_run(tmp_path / "newer", []) / "run.json").write_text('{"format_version": 2}')
    done = call("report", *arguments)
    assert done.status == 2 and words in done.err
    assert not list(tmp_path.rglob("*.html"))


def test_watch_serves_until_interrupted(tmp_path):
    command = [sys.executable, "-m", "deepagents_rl", "report", write_run(tmp_path, []), "--watch"]
    hear_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as process:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"No held-out result yet" in opener.open(process.stdout.readline().strip()).read()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_run_on_the_hub_is_written_and_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(watching, "FETCH_EVERY_S", 0)
    with HubStandIn() as hub:
        for name, value in (hub.env | {"HF_TOKEN": hub.token}).items():
            monkeypatch.setenv(name, value)
        layout = RunLayout(write_run(tmp_path / "run", []))
        store = HubStore("owner/coder", hub.token, "night", layout, Secrets())
        store.connect()

        def push(step, episodes):
            write_run(layout.root, episodes)
            layout.resume_state(step).mkdir()
            for name in ("adapter_config.json", "adapter_model.safetensors"):
                (layout.resume_state(step) / name).write_text("{}")
            store.push_resume_state(step)

        push(1, held_out(0, 2))
        assert call("report", "hf:owner/coder:night").out == "report.html\n"
        assert "Resolved 10.0% of 20" in (tmp_path / "report.html").read_text(encoding="utf-8")
        assert "It has: night" in call("report", "hf:owner/coder").err

        location = _Location(tmp_path / "copies" / "night", "owner/coder")
        location.fetch(hub.token)
        live = watching.LiveReport([location.folder], lambda: location.fetch(hub.token))
        before = live.current
        live.refresh()
        assert live.current is before
        push(5, held_out(0, 2) + held_out(5, 12))
        live.refresh()
        assert b"Better than the baseline" in live.current[1]
