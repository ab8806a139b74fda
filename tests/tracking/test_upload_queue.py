import threading
from functools import partial

from deepagents_rl.tracking.upload_queue import Parcel, Undelivered, UploadQueue


def test_a_full_backlog_drops_expendable_parcels_first_and_says_so_once():
    up, tried, arrived, problems = threading.Event(), threading.Event(), [], []

    def send(name):
        tried.set()
        if not up.is_set():
            raise Undelivered("down")
        arrived.append(name)

    courier = UploadQueue("Service", problems.append, max_bytes=30)
    courier.post(Parcel(partial(send, "first"), 10))
    tried.wait()
    courier.post(Parcel(partial(send, "evaluation"), 10))
    for step in range(1000):
        courier.post(Parcel(partial(send, step), 10, expendable=True))
    courier.flush(3600)  # returns, because there is an outage
    up.set()
    assert courier.close(60)
    assert arrived == ["first", "evaluation", 998, 999]
    assert len(problems) == 3
    assert sum("being dropped" in problem for problem in problems) == 1


def test_an_unexpected_error_costs_one_parcel():
    arrived, problems = [], []
    courier = UploadQueue("Service", problems.append)
    courier.post(Parcel(lambda: 1 / 0, 1))
    courier.post(Parcel(lambda: arrived.append("next"), 1))
    assert courier.close(60)
    assert arrived == ["next"]
    assert "ZeroDivisionError" in problems[0]
