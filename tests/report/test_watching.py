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


def test_an_outage_leaves_the_last_page_up(tmp_path, monkeypatch, caplog):
    def fetch():
        raise DarlError("the Hub is down")

    monkeypatch.setattr(watching, "FETCH_EVERY_S", 0)
    live = LiveReport([write_run(tmp_path, held_out(0, 2))], fetch)
    before = live.current
    live.refresh()
    assert live.current is before
    assert "the Hub is down" in caplog.text
