from unittest.mock import Mock

import pytest

from deepagents_rl import retrying
from deepagents_rl.retrying import retry


def passing(error):
    return isinstance(error, ConnectionError)


@pytest.fixture
def pauses(monkeypatch):
    """The clock shows the sum of this list."""
    slept = []
    monkeypatch.setattr(retrying, "time", Mock(monotonic=lambda: sum(slept)))
    return slept


def test_pauses_double_up_to_the_longest(pauses):
    call = Mock(side_effect=[ConnectionError] * 4 + ["done"])
    assert retry(call, passing, longest_s=6, sleep=pauses.append) == "done"
    assert all(least <= pause <= min(1.25 * least, 6) for least, pause in zip([1, 2, 4, 6], pauses, strict=True))


@pytest.mark.parametrize(("error", "calls"), [(ConnectionError, 3), (ValueError, 1)])
def test_the_last_error_is_raised_as_it_is(pauses, error, calls):
    call = Mock(side_effect=error)
    with pytest.raises(error):
        retry(call, passing, attempts=3, sleep=pauses.append)
    assert call.call_count == calls


def test_patience_starts_at_the_first_failure_and_ends_with_a_last_try(pauses):
    def call():
        if not pauses:
            pauses.append(1000)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        retry(call, passing, patience_s=10, sleep=pauses.append)
    assert sum(pauses) == pytest.approx(1010)


def test_a_pause_that_the_server_asks_for_may_outlast_the_patience(pauses):
    call = Mock(side_effect=ConnectionError)
    with pytest.raises(ConnectionError):
        retry(call, passing, patience_s=10, asked_s=lambda _: 300, sleep=pauses.append)
    assert (pauses, call.call_count) == ([300], 2)
