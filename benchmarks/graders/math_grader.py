"""Time the maths grader against math-verify alone on GSM8K.

python benchmarks/graders/math_grader.py gsm8k/test.jsonl
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from math_verify import parse, verify

from surefoot.rewards.maths import grade

ENDINGS = {"boxed": r"The answer is $\boxed{{{}}}$.", "prose": "So there are {} in total."}


def surefoot(reply: str, gold: str) -> bool:
    return grade(reply, gold).value == 1


def math_verify(reply: str, gold: str) -> bool:
    return verify(parse(gold), parse(reply))


def cases(path: Path, ending: str) -> list[tuple[str, str, bool]]:
    """Each reference solution twice: ending in its answer, and in its answer plus one."""
    made = []
    for line in path.read_text("utf-8").splitlines():
        working, gold = json.loads(line)["answer"].split("#### ")
        number = int(gold.replace(",", ""))
        made += [(working + ending.format(number + error), gold, not error) for error in (0, 1)]
    return made


def unmarked(path: Path) -> list[tuple[str, str, bool]]:
    """Each reference solution as its author wrote it, without the `####` line or the calculator notes."""
    rows = [json.loads(line)["answer"].split("#### ") for line in path.read_text("utf-8").splitlines()]
    return [(re.sub("<<.*?>>", "", working), gold, True) for working, gold in rows]


def measure(grader: Callable[[str, str], bool], replies: list[tuple[str, str, bool]]) -> tuple[float, int]:
    """CPU milliseconds a reply, and how many verdicts are right."""
    grader(r"\boxed{\sqrt{4}}", "2")  # Imports are not timed.
    start = time.process_time()
    right = sum(grader(reply, gold) == correct for reply, gold, correct in replies)
    return 1e3 * (time.process_time() - start) / len(replies), right


def main(path: Path) -> None:
    styles = {style: cases(path, ending) for style, ending in ENDINGS.items()} | {"unmarked": unmarked(path)}
    for style, replies in styles.items():
        (ours, right), (theirs, their_right) = measure(surefoot, replies), measure(math_verify, replies)
        print(
            f"{style}, {len(replies)} replies: surefoot {ours:.3f} ms, {right} right; "
            f"math-verify {theirs:.3f} ms, {their_right} right; {theirs / ours:.1f} times as fast"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
