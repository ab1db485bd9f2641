"""The processes in which each episode's code runs."""

import asyncio
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from processes import wait_until
from toy_environments import Service, noted

from surefoot.processes.sessions import SessionPool


def pool_of(service, concurrency=64, memory_gb=4):
    pool = SessionPool(service, concurrency, cores=1, timeout=20, memory_gb=memory_gb)
    assert pool.start() is None
    return closing(pool)


def play(pool, *episodes):
    """Each episode is a list of calls. Returns their results."""

    async def one(calls):
        async with pool.session() as session:
            return [await session.call(*call, timeout=0.5 if "block" in call else None) for call in calls]

    async def every():
        return await asyncio.gather(*map(one, episodes))

    return asyncio.run(every())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sessions_run_at_once_with_their_own_state_and_one_import(tmp_path):
    with pool_of(Service(tmp_path)) as pool:
        results = play(pool, *[[("increment",), ("meet", 24), ("increment",)]] * 24)
        pids = {pid for _, pid, _ in results}
        assert {(first, second) for first, _, second in results} == {(1, 2)}
        assert len(pids) == 24 and set(noted(tmp_path, "closed")) == pids and not any(map(is_running, pids))
    assert len(noted(tmp_path, "loaded")) == 1


def test_sessions_beyond_the_concurrency_wait_for_a_place(tmp_path):
    async def count_closed(pool):
        async with pool.session() as session:
            await session.call("increment")
            return len(noted(tmp_path, "closed"))

    async def every(pool):
        return await asyncio.gather(*[count_closed(pool) for _ in range(4)])

    with pool_of(Service(tmp_path), concurrency=1) as pool:
        assert asyncio.run(every(pool)) == [0, 1, 2, 3]


def test_a_failure_costs_only_its_own_session(tmp_path):
    cases = {
        "raise": "KeyError: 'odd'",
        "exit": "exit status 3",
        "segfault": "Segmentation fault",
        "block": "No result in 0.5 s",
        "hoard": "grading.memory_gb",
    }
    episodes = [[("increment",), ("misbehave", how), ("increment",)] for how in cases]
    with pool_of(Service(tmp_path), memory_gb=0.1) as pool:
        healthy, *results = play(pool, [("increment",)] * 3, *episodes)
    assert healthy == [1, 2, 3]
    for (how, expected), (_, failure, count) in zip(cases.items(), results, strict=True):
        assert expected in failure.detail and failure.timed_out == (how == "block")
        # Only an exception leaves the process, and so its state, alive.
        assert (failure.fatal, count) == ((False, 2) if how == "raise" else (True, 1))
    assert set(noted(tmp_path, "block")) <= set(noted(tmp_path, "closed"))


def test_a_fork_server_that_is_killed_is_replaced(tmp_path):
    with pool_of(Service(tmp_path)) as pool:
        [(failure, count)] = play(pool, [("misbehave", "kill the server"), ("increment",)])
    assert "fork server was killed" in failure.detail and count == 1


def test_a_cancelled_call_closes_its_session_and_ends_what_it_started(tmp_path):
    async def episode(pool):
        async with pool.session() as session:
            await session.call("misbehave", "subprocess")

    async def cancel(pool):
        task = asyncio.create_task(episode(pool))
        child = tmp_path / "child"
        await asyncio.to_thread(wait_until, lambda: child.exists() and child.read_text(), 20)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return int(child.read_text())

    with pool_of(Service(tmp_path)) as pool:
        child = asyncio.run(cancel(pool))
        assert noted(tmp_path, "closed") == noted(tmp_path, "subprocess")
        wait_until(lambda: not is_running(child), 5)


def test_code_whose_import_starts_a_thread_is_loaded_for_each_session(tmp_path, caplog):
    with pool_of(Service(tmp_path, starts_thread=True)) as pool:
        assert play(pool, [("in_thread",)], [("in_thread",)]) == [[32], [32]]
    assert "starts a thread" in caplog.text


TRAINER = """
import asyncio, sys
from surefoot.processes.sessions import SessionPool
from toy_environments import Service
pool = SessionPool(Service(sys.argv[1]), 8, 1, 60, 4)
async def main():
    await asyncio.gather(*[pool.session().call("misbehave", how) for how in ("block", "subprocess")])
asyncio.run(main())
"""


def test_a_killed_trainer_leaves_every_session_closed_and_no_process(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    with subprocess.Popen([sys.executable, "-c", TRAINER, tmp_path], env=environment) as trainer:
        try:
            wait_until(lambda: noted(tmp_path, "block") and noted(tmp_path, "child"), 60)
            family = [process.pid for process in psutil.Process(trainer.pid).children(recursive=True)]
        finally:
            trainer.kill()
    wait_until(lambda: not any(map(is_running, family)), 20)
    assert noted(tmp_path, "child")[0] in family and len(noted(tmp_path, "closed")) == 2
