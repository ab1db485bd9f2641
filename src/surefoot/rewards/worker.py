"""The inside of a reward process: loads the rewards, then answers one request at a time."""

import os
import random
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from surefoot.errors import InputError, first_line
from surefoot.groups import Example, Score
from surefoot.rewards.base import Reward, Sample

LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class MoreTime:
    """Sent ahead of an answer that may take longer than the usual limit."""

    seconds: float


class Failure(Exception):
    """A request got no answer."""

    def __init__(self, detail: str, timed_out: bool = False) -> None:
        super().__init__(detail, timed_out)
        self.detail, self.timed_out = detail, timed_out


class Server:
    """A request is the name of one of these methods, and its arguments."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.rewards: dict[str, Reward] = {}

    def load(self, rewards: Mapping[str, Reward]) -> None:
        for name, reward in rewards.items():
            try:
                reward.load()
            except (Exception, SystemExit) as error:
                raise InputError(f"{name}: {describe(error).removeprefix('rewards: ')}") from None
        self.rewards.update(rewards)

    def ready(self) -> None:
        """Answers once the rewards are loaded."""

    def grade(self, name: str, sample: Sample) -> Score:
        reward = self.rewards[name]
        if not reward.applies(sample.example):
            return Score(None)
        if seconds := reward.time_needed(sample):
            self.connection.send(MoreTime(seconds))
        _seed(zlib.crc32(ascii((name, sample.example.prompt, sample.completion, sample.tokens)).encode()))
        return reward.grade(sample)

    def call(self, name: str, method: str, *arguments: Any) -> Any:
        return getattr(self.rewards[name], method)(*arguments)

    def check_columns(self, name: str, columns: Collection[str], has_gold: bool) -> None:
        self.rewards[name].check_columns(columns, has_gold)

    def check_golds(self, name: str, golds: Sequence[tuple[Any, Any]]) -> list[str | None]:
        """For each (gold, ability): None if the reward does not apply, "" if the gold is fine, or what is wrong."""
        reward = self.rewards[name]
        examples = [Example(None, gold=gold, row={"ability": ability}) for gold, ability in golds]
        return [(reward.check_gold(example.gold) or "") if reward.applies(example) else None for example in examples]


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def describe(error: BaseException) -> str:
    """The error, and the last line of the user's own code on the way to it."""
    if isinstance(error, InputError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*LIBRARIES, "<frozen"))]
    if not own:
        return first_line(error)
    return f"{first_line(error)} [at {own[-1].filename}:{own[-1].lineno}: {own[-1].line or own[-1].name}]"


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with suppress(OSError):  # If the machine runs out of memory first, the kernel should pick us, not the trainer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection = Connection(descriptor)
    server, pid = Server(connection), os.getpid()
    with suppress(EOFError, OSError):  # The pool has closed.
        while True:
            connection.poll(None)
            answer: Any
            try:
                method, *arguments = connection.recv()
                answer = getattr(server, method)(*arguments)
            except BaseException as error:  # Rewards call sys.exit, too. After the pool closes, `send` ends the loop.
                answer = Failure(describe(error))
            if os.getpid() != pid:  # A reward forked, and the copy must not answer as well.
                os._exit(0)
            connection.send(answer)
