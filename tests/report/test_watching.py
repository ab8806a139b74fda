from unittest.mock import Mock

import pytest
import requests

from deepagents_rl.errors import DarlError
from deepagents_rl.report import watching
from deepagents_rl.report.watching import LiveReport, serving
from tests.report.runs import held_out, write_run


@pytest.fixture
def get():
    with requests.Session() as session:
        session.trust_env = False
        yield session.get


def test_only_the_report_is_served_and_only_by_a_local_name(get, tmp_path):
    live = LiveReport([write_run(tmp_path, held_out(0, 2))], lambda: None)
    with serving(live) as address:
        assert address.startswith("http://127.0.0.1:")
        assert "Resolved 10.0% of 20" in get(address).text
        assert get(address + "config.toml").status_code == 404
        assert get(address, headers={"Host": "elsewhere.example"}).status_code == 403
        with pytest.raises(DarlError, match="another --port"), serving(live, int(address.split(":")[2].strip("/"))):
            pass


def test_an_outage_leaves_the_last_page_up_and_is_told_until_it_ends(tmp_path, monkeypatch, caplog):
    outages = [DarlError("the Hub is down")] * 2

    def fetch():
        if outages:
            raise outages.pop()

    live = LiveReport([write_run(tmp_path, held_out(0, 2))], fetch)
    before = live.current
    for every_s in (0, 60, 0):  # a refresh that is not due to fetch must not clear the error
        monkeypatch.setattr(watching, "FETCH_EVERY_S", every_s)
        live.refresh()
        assert live.current is before and live.status()["problem"] == "the Hub is down"
    assert caplog.text.count("the Hub is down") == 1
    live.refresh()
    assert live.status() == {"version": before[0], "behind": False, "problem": None}


def test_a_page_that_could_not_be_built_is_tried_again(tmp_path, monkeypatch):
    live = LiveReport([write_run(tmp_path, held_out(0, 2))], lambda: None)
    write_run(tmp_path, held_out(0, 2) + held_out(5, 12))
    assert live.status()["behind"]
    with monkeypatch.context() as patch:
        patch.setattr(watching, "render", Mock(side_effect=OSError("too many open files")))
        live.refresh()
    assert live.status()["problem"] == "too many open files"
    live.refresh()
    assert b"Better than" in live.current[1] and not live.status()["problem"] and not live.status()["behind"]


def test_a_watcher_that_hangs_says_so(tmp_path, monkeypatch):
    live = LiveReport([write_run(tmp_path, [])], lambda: None)
    monkeypatch.setattr(watching, "STUCK_AFTER_S", -1)
    assert "has not been read" in live.status()["problem"]
