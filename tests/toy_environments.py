"""Episodes' processes import this, so it imports nothing heavy."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path


def note(folder, name):
    with open(Path(folder) / name, "a") as file:
        file.write(f"{os.getpid()}\n")


def noted(folder, name):
    """The id of the process behind each note."""
    path = Path(folder) / name
    if not path.exists():
        return []
    return [int(line) for line in path.read_text().split()]


class Service:
    """For the session pool itself."""

    def __init__(self, folder, starts_thread=False):
        self.folder = folder
        self.starts_thread = starts_thread
        self.count = 0

    def load(self):
        note(self.folder, "loaded")
        if self.starts_thread:
            from concurrent.futures import ThreadPoolExecutor

            self.threads = ThreadPoolExecutor(1)
            self.threads.submit(int).result()

    def increment(self):
        self.count += 1
        return self.count

    def in_thread(self):
        return self.threads.submit(pow, 2, 5).result()

    def meet(self, how_many):
        """Returns only once that many calls are under way."""
        note(self.folder, "met")
        while len(noted(self.folder, "met")) < how_many:
            time.sleep(0.01)
        return os.getpid()

    async def misbehave(self, how):
        note(self.folder, how)
        if how == "raise":
            raise KeyError("odd")
        if how == "exit":
            os._exit(3)
        if how == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if how == "kill the server":
            os.kill(os.getppid(), signal.SIGKILL)
        if how == "hoard":
            self.hoard = b"x" * 2**28
        if how == "subprocess":
            child = subprocess.Popen(["sleep", "60"], start_new_session=True)
            Path(self.folder, "child").write_text(str(child.pid))
        if how == "block":
            time.sleep(60)
        await asyncio.sleep(60)

    def close(self):
        note(self.folder, "closed")


class Connected:
    """Holds a connection that cannot be pickled, and a task that serves it between turns."""

    async def reset(self, row):
        self.folder = row["folder"]
        self.server = await asyncio.start_server(self.count_lines, "127.0.0.1", 0)
        self.reader, self.writer = await asyncio.open_connection(*self.server.sockets[0].getsockname())
        note(self.folder, "opened")
        return str(random.randrange(1000))

    async def count_lines(self, reader, writer):
        count = 0
        while await reader.readline():
            count += 1
            writer.write(b"%d\n" % count)

    async def step(self, reply):
        if reply == "raise":
            raise KeyError(reply)
        if reply == "hang":
            time.sleep(60)
        if reply == "die":
            os._exit(1)
        self.writer.write(b"\n")
        count = int(await self.reader.readline())
        return str(count), count, reply == "end"

    async def close(self):
        self.writer.close()
        self.server.close()
        note(self.folder, "closed")


class Erratic:
    """Its timing is truly random. Its draws, its crashes among them, come from the seed."""

    def reset(self, row):
        self.folder = row["folder"]
        self.asked = 0
        self.helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        note(self.folder, "opened")
        return str(random.randrange(10))

    def step(self, reply):
        time.sleep(random.SystemRandom().uniform(0, 0.05))
        if random.random() < 0.1:
            sys.exit("bad luck")
        self.asked += 1
        return str(random.randrange(10)), reply.count("a") + random.random(), self.asked == 3

    def close(self):
        self.helper.kill()
        note(self.folder, "closed")


class Counted:
    """Notes each step that it takes, and asks again twice."""

    def reset(self, row):
        self.folder = row["folder"]
        self.asked = 0

    def step(self, reply):
        self.asked += 1
        with Path(self.folder, "steps").open("a") as file:
            file.write("x")
        return f"{self.asked}?", reply.count("a"), self.asked == 3
