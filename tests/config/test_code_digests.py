"""Code counts as changed when what it does may have changed, and not when it has only moved."""

import os
import pickle
import subprocess
import sys

import cloudpickle
import pytest

from surefoot.config.object_code import object_digest
from surefoot.config.source_code import source_digest

FILES = {
    "reward.py": '''
import re
import helpers
from package.inner import deep

LIMIT = 10
WORDS = {"a": 1}
WORDS["b"] = 2
completion = "unused"


def score(completion):
    """Scores."""
    from late import bonus

    return helpers.clean(completion) + deep() + bonus + LIMIT + WORDS["b"] + bool(re.match("x", completion))


def other():
    return 11


if __name__ == "__main__":
    print(score("12"))
''',
    "helpers.py": "def clean(text):\n    return 3\n\ndef spare():\n    return 13\n",
    "late.py": "bonus = 4\n",
    "package/__init__.py": "",
    "package/inner.py": "from .constants import DEPTH\n\ndef deep():\n    return DEPTH\n",
    "package/constants.py": "DEPTH = 5\n",
}


def digest_after(folder, old="", new=""):
    assert not old or any(old in text for text in FILES.values())
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))
    return source_digest(f"{folder}/reward.py:score")


@pytest.mark.parametrize("old", ["LIMIT = 10", '"] = 2', "return 3", "bonus = 4", "DEPTH = 5"])
def test_what_a_function_in_a_file_uses_counts(tmp_path, old):
    assert digest_after(tmp_path / "a") != digest_after(tmp_path / "b", old, f"{old}0")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 11", "return 1"),
        ("return 13", "return 1"),
        ('"12"', '"1"'),
        ('"unused"', '"still unused"'),
        ("Scores.", "Grades."),
        ("LIMIT = 10", "# Why.\n\nLIMIT = (\n    10\n)"),
        ("import re", "import json\nimport re"),
    ],
)
def test_the_rest_of_the_file_does_not(tmp_path, old, new):
    assert digest_after(tmp_path / "a") == digest_after(tmp_path / "b", old, new) is not None


CELLS = [
    "import argparse, dataclasses, functools, math, re, threading\nimport numpy",
    "args = argparse.Namespace(bonus=1, steps=20)\noptions = {'scale': 2, 'output': 'runs/a'}",
    "WORDS = {'ant', 'bee', 'cat', 'dog'}\nPATTERN = re.compile('x3')\nTABLE = numpy.array([4])",
    "@functools.cache\ndef helper(text):\n    return math.sqrt(5) if text in {'e', 'f', 'g'} else helper('e')",
    "@dataclasses.dataclass\nclass Grader:\n    level: int\n    def __call__(self, _):\n        return self.level + 6",
    "def make(factor, grader):\n"
    "    return lambda completion, extra=9, more=0: (\n"
    "        factor * helper(completion) + args.bonus + options['scale'] + grader(completion) + math.floor(TABLE[0])\n"
    "        + sum(word in completion for word in WORDS) + bool(PATTERN.match(completion)))",
    "reward = functools.partial(make(7, Grader(8)), more=10)",
]


def defined(cells, file="<cell>"):
    names = {"__name__": "__main__"}
    for cell in cells:
        exec(compile(cell, file, "exec"), names)
    return names["reward"]


@pytest.mark.parametrize(
    "old", ["bonus=1", "': 2", "'dog", "x3", "[4", "sqrt(5", "+ 6", "make(7", "Grader(8", "extra=9", "more=10"]
)
def test_what_an_object_uses_counts(old):
    edited = [cell.replace(old, f"{old}0") for cell in CELLS]
    assert object_digest(defined(edited)) != object_digest(defined(CELLS))


def test_an_object_is_the_same_in_a_script_a_notebook_a_copy_and_another_process():
    expected = object_digest(defined(CELLS))
    script = "\n\n\n".join(CELLS).replace("steps=20", "steps=30").replace("runs/a", "runs/b")
    used = defined([script], "script.py")
    used("e")
    assert object_digest(used) == expected
    plain = [cell.replace("@functools.cache\n", "") for cell in CELLS]
    assert object_digest(pickle.loads(cloudpickle.dumps(defined(plain)))) == object_digest(defined(plain))
    script += "\nfrom surefoot.config.object_code import object_digest\nprint(object_digest(reward))"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert done.stdout.strip() == expected, done.stderr


@pytest.mark.parametrize("line", ["from .native import *", "from .native import native"])
def test_a_package_may_import_from_a_compiled_module(tmp_path, line):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "mine.py").write_text("import helpers\ndef f(): return helpers.native(helpers.SCALE)")
    digests = set()
    for scale in (1, 2):
        (tmp_path / "helpers" / "__init__.py").write_text(f"{line}\nSCALE = {scale}")
        digests.add(source_digest(f"{tmp_path}/mine.py:f"))
    assert len(digests) == 2


def test_a_change_at_the_end_of_a_long_chain_of_calls_is_seen(tmp_path):
    chain = "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(600))
    digests = set()
    for last in ("int", "float"):
        (tmp_path / "mine.py").write_text(f"{chain}f600 = {last}")
        digests.add(source_digest(f"{tmp_path}/mine.py:f0"))
    assert len(digests) == 2
