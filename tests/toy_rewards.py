"""Reward processes import this, so it imports nothing heavy."""

import os
import random
import time
import zlib


def scrambled(completion):
    return zlib.crc32(completion.encode()) % 1000 / 1000


def share_of_a(completion):
    return completion.count("a") / max(1, len(completion))


def ranks(completions):
    return [sorted(completions).index(text) for text in completions]


def ends(finished):
    return float(finished)


def constant(completion):
    return 0.35


def scrambled_if_marked(completion, marked):
    return scrambled(completion) if marked else 1.0


def broken(completion):
    raise KeyError("no such thing")


def scrambled_slowly(completion):
    if os.environ.get("STARTED_BY"):  # The test of a command steps in while the run is under way.
        time.sleep(0.02)
    return scrambled(completion)


class Nagging:
    """Asks again twice, and pays for each `a`."""

    def reset(self, row):
        self.asked = 0
        return str(random.randrange(10))

    def step(self, reply):
        self.asked += 1
        return f"{self.asked}?", reply.count("a"), self.asked == 3


class Wordy:
    def reset(self, row):
        pass

    def step(self, reply):
        return f"start{'c' * 600}final", 1, False


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b
