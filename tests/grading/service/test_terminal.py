import io
import logging

from rich.console import Console

from deepagents_rl.grading.service.terminal import ConsoleHandler, StatusView
from tests.grading.server_process import wait_until
from tests.grading.service.in_process import Service

HOSTILE = "[/red]\x1b[2J\n\udcffok"


def test_the_table_shows_the_queue_running_jobs_and_recent_verdicts(tmp_path):
    console = Console(file=io.StringIO(), width=100)
    with Service(tmp_path, workers=1) as service:
        service.grade(HOSTILE)
        service.grade(HOSTILE)
        service.patch_grader.gate.clear()
        service.submit("a", "b", "c")
        wait_until(lambda: service.patch_grader.runs["a"])
        console.print(StatusView(console, service.catalog, service.queue).render())
    status, _, running, recent = console.file.getvalue().splitlines()
    assert status == "2 queued, 1 running, 1 graded, 1 from the cache; 2 of 2 tasks ready"
    assert running.split()[:2] == ["bug-1", "running"]
    assert "unresolved" in recent and "[/red] [2J  ok" in recent


def test_text_from_a_patch_stays_one_plain_line_of_the_log():
    console = Console(file=io.StringIO())
    ConsoleHandler(console).emit(logging.makeLogRecord({"msg": HOSTILE}))
    assert console.file.getvalue() == "[/red] [2J  ok\n"
