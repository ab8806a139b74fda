import signal
import time
from contextlib import nullcontext

import pytest

from deepagents_rl.interrupts import Interrupts, Stopped


def test_the_deadline_cuts_a_wait_short():
    with pytest.raises(Stopped, match="out of time") as stop, Interrupts().installed(0.01):
        time.sleep(60)
    assert stop.value.planned


@pytest.mark.parametrize(("before", "stops"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_closed_terminal_stops_the_run_unless_under_nohup(before, stops):
    usual = signal.signal(signal.SIGHUP, before)
    try:
        with pytest.raises(Stopped, match="terminal") if stops else nullcontext(), Interrupts().installed(None):
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_a_stop_waits_for_the_end_of_a_commit():
    interrupts, done = Interrupts(), []
    with pytest.raises(Stopped), interrupts.installed(None), interrupts.held():
        signal.raise_signal(signal.SIGINT)
        done.append(True)
    assert done
