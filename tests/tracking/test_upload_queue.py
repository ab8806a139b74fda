import threading
from functools import partial

from deepagents_rl.tracking.upload_queue import Undelivered, Upload, UploadQueue


def test_a_full_backlog_drops_expendable_uploads_first_and_says_so_once():
    up, tried, arrived, problems = threading.Event(), threading.Event(), [], []

    def send(name):
        tried.set()
        if not up.is_set():
            raise Undelivered("down")
        arrived.append(name)

    queue = UploadQueue("Service", problems.append, max_bytes=30)
    queue.post(Upload(partial(send, "first"), 10))
    tried.wait()
    queue.post(Upload(partial(send, "evaluation"), 10))
    for step in range(1000):
        queue.post(Upload(partial(send, step), 10, expendable=True))
    queue.flush(3600)  # returns, because there is an outage
    up.set()
    assert queue.close(60)
    assert arrived == ["first", "evaluation", 998, 999]
    assert len(problems) == 3
    assert sum("being dropped" in problem for problem in problems) == 1


def test_an_unexpected_error_costs_one_upload():
    arrived, problems = [], []
    queue = UploadQueue("Service", problems.append)
    queue.post(Upload(lambda: 1 / 0, 1))
    queue.post(Upload(lambda: arrived.append("next"), 1))
    assert queue.close(60)
    assert arrived == ["next"]
    assert "ZeroDivisionError" in problems[0]
