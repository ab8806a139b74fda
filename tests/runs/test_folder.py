import errno
import logging
import os

import pytest

from deepagents_rl.runs.folder import RunFolder, append_lines
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.secrets import Secrets


def test_a_full_disk_leaves_no_part_of_an_append(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    append_lines(tmp_path / "events.jsonl", ["1"], Secrets())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*events\.jsonl"):
        append_lines(tmp_path / "events.jsonl", ["2"], Secrets())
    assert (tmp_path / "events.jsonl").read_text() == "1\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's device that is always full")
def test_a_log_on_a_full_disk_prints_no_traceback(tmp_path, capsys):
    layout = RunLayout(tmp_path)
    layout.log.symlink_to("/dev/full")
    with RunFolder(layout, "run", Secrets()).logging("INFO"):
        logging.getLogger("deepagents_rl").info("a line")
    assert not capsys.readouterr().err
