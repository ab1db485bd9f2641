"""A server that shares the trainer's GPU must really have slept and woken."""

import sys
import time

import pytest
from processes import wait_until
from servers import stand_in

from surefoot import RunError
from surefoot.sampling.vllm import server
from surefoot.sampling.vllm.client import Client
from surefoot.sampling.vllm.server import ServerProcess, ServerSupervisor


@pytest.mark.parametrize(("route", "action"), [("/sleep?level=1", "go to sleep"), ("/wake_up", "wake up")])
def test_a_server_that_cannot_sleep_or_wake_stops_the_run(llama, route, action):
    with stand_in(llama) as (given, _):
        supervisor = ServerSupervisor(Client(given.url, 10), None, 0)
        given.faults["fails"] = [route]
        with pytest.raises(RunError, match=f"cannot {action}: .* with status 500"):
            supervisor.sleep(keeps_weights=True)
            supervisor.wake_up()


def test_a_server_that_fails_at_sleep_is_ended_and_not_replaced_during_the_update(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(server, "POLL_SECONDS", 0.01)
    process = ServerProcess([sys.executable, "-c", "import time; time.sleep(60)"], [], tmp_path / "log", tmp_path / "w")
    first = process.process
    with stand_in(llama) as (given, _):
        supervisor = ServerSupervisor(Client(given.url, 10), process, restarts=1)
        try:
            supervisor.wait_for_start()
            given.faults["engine dead"] = True
            supervisor.sleep(keeps_weights=True)
            time.sleep(0.2)
            assert first.poll() is not None and process.process is first
            assert "failed to go to sleep" in caplog.text and "status 503" in caplog.text
            supervisor.wake_up()
            wait_until(lambda: process.process is not first, 10)
            assert process.process.poll() is None
        finally:
            supervisor.close()
