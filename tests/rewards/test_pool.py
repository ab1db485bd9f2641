"""A grader can only lose its own sample, and leaves nothing behind."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from rewards.grading import grade, graders, sample

from surefoot.groups import Score


def unruly(completion):
    if completion == "sleep":
        time.sleep(60)
    if completion == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if completion == "exit":
        os._exit(3)
    if completion == "sys.exit":
        sys.exit(4)
    if completion == "hog":
        hoard = b"x" * 200_000_000
        time.sleep(60)
        return len(hoard)
    if completion == "fork":
        os.fork()
    return {"score": 1, "pid": os.getpid()}


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 5
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(alive, processes))


def test_a_hang_or_a_crash_loses_one_sample_and_the_worker_is_replaced():
    texts = ["ok", "sleep", "ok", "segfault", "ok", "exit", "sys.exit", "fork", "ok"]
    with graders(unruly, timeout=0.5) as pool:
        scores = [one["unruly"] for one in grade(pool, map(sample, texts))]
    assert [score.value for score in scores] == [1, None, 1, None, 1, None, None, 1, 1]
    assert [scores[index].status for index in (1, 3, 5, 6)] == ["timeout", "error", "error", "error"]
    assert "Segmentation fault" in scores[3].detail and "exit status 3" in scores[5].detail
    assert len({scores[index].extras["pid"] for index in (0, 2, 4, 8)}) == 4


def test_a_memory_hog_loses_only_its_own_score():
    with graders([unruly, "repetition"], memory_gb=0.1) as pool:
        hog, after = grade(pool, [sample("hog"), sample("ok")])
    assert hog["unruly"].status == "error" and "grading.memory_gb" in hog["unruly"].detail
    assert hog["repetition"] == Score(0.0) and after["unruly"].value == 1


def test_others_are_graded_during_a_hang_and_closing_does_not_wait_for_it():
    before = set(psutil.Process().children()), psutil.Process().num_fds()
    with graders(unruly, processes=2) as pool:
        hung = pool.submit(sample("sleep"))
        with ThreadPoolExecutor(4) as threads:
            scores = list(threads.map(lambda text: pool.submit(sample(text)).result(20), ["ok"] * 15))
        assert [one["unruly"].value for one in scores] == [1] * 15 and not hung.done()
        waiting = [pool.submit(sample("sleep")) for _ in range(3)]
    assert [future.result(0)["unruly"].status for future in [hung, *waiting]] == ["error"] * 4
    assert set(psutil.Process().children()) <= before[0] and psutil.Process().num_fds() <= before[1]


def test_a_killed_reward_takes_its_children_along(tmp_path):
    def spawner(completion):
        children = [subprocess.Popen(["sleep", "60"], start_new_session=apart) for apart in (False, True)]
        (tmp_path / "pids").write_text(" ".join(str(child.pid) for child in children))
        time.sleep(60)

    with graders(spawner, timeout=0.5) as pool:
        assert grade(pool, [sample("")])[0]["spawner"].status == "timeout"
        pids = map(int, (tmp_path / "pids").read_text().split())
        assert all_gone([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])


UNGUARDED_SCRIPT = """
import os, signal, subprocess, sys, time
from rewards.grading import graders, sample

def reward(completion):
    print("noise")
    if completion == "tower":
        subprocess.Popen(["sleep", "60"])
        print("stuck", file=sys.stderr)
        return 9**9**9
    time.sleep(0.3)
    return bonus

bonus = 7
signal.signal(signal.SIGINT, lambda *_: None)
pool = graders(reward)
future = pool.submit(sample("slow"))
time.sleep(0.1)
os.killpg(0, signal.SIGINT)
print(future.result()["reward"].value, flush=True)
pool.submit(sample("tower")).result()
"""


def test_a_script_without_a_guard_survives_ctrl_c_and_leaves_nothing_when_killed(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            assert script.stdout.readline() == "7.0\n"
            assert [script.stderr.readline() for _ in range(3)] == ["noise\n", "noise\n", "stuck\n"]
            family = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    assert len(family) == 4 and all_gone(family)


def test_loading_counts_against_neither_limit_and_threads_work(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ntime.sleep(0.6)\ntable = b'x' * 100_000_000\n"
        "def slow(completion):\n    time.sleep(0.1)\n    return len(table)\n"
    )

    def threaded(completion):
        barrier = threading.Barrier(33)
        for _ in range(32):
            threading.Thread(target=barrier.wait).start()
        barrier.wait()
        return sum(name in sys.modules for name in ("torch", "numpy", "transformers"))

    with graders([str(tmp_path / "slow.py"), threaded], timeout=0.5, memory_gb=0.05) as pool:
        assert grade(pool, [sample("")]) == [{"slow": Score(1e8), "threaded": Score(0.0)}]


def test_random_rewards_do_not_depend_on_the_worker_or_the_order():
    with graders(lambda completion: random.random(), processes=2) as pool:
        drawn = [scores["lambda"].value for scores in grade(pool, map(sample, "abcdcba"))]
    with graders(lambda completion: random.random()) as pool:
        assert grade(pool, [sample("d")])[0]["lambda"].value == drawn[3]
    assert drawn == drawn[::-1] and len(set(drawn)) == 4


def test_no_rewards():
    with graders([]) as pool:
        assert pool.check([sample("").example]) == [] and grade(pool, [sample("")]) == [{}]
