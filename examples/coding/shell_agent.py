"""A coding agent. Each episode has a folder of its own and a shell inside bubblewrap, and hidden tests score it."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import openai

INSTRUCTION = "Reply with one shell command, or with done."
TASK = "Fix the bug in calc.py."
MOST_COMMANDS = 5
SECONDS = 20
SHOWN_BYTES = 1000


def in_sandbox(folder: Path, command: str) -> str:
    """Returns the start of a command's output. It has no network, and can read only `folder` and installed programs."""
    words = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--clearenv"]
    words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", str(folder), "/task", "--chdir", "/task"]
    for path in ("/usr", "/bin", "/lib", "/lib64", sys.prefix, sys.base_prefix):
        words += ["--ro-bind-try", path, path]
    variables = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for name, value in (variables | {"PYTHONDONTWRITEBYTECODE": "1", "PYTEST_ADDOPTS": "-q --tb=no -rN"}).items():
        words += ["--setenv", name, value]
    bounded = f'ulimit -f 2048; timeout -s KILL {SECONDS} sh -c "$0" 2>&1 | head -c {SHOWN_BYTES}'
    done = subprocess.run([*words, "sh", "-c", bounded, command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    done.check_returncode()  # Only bubblewrap's own failure gives a status.
    # pytest's timing would make each episode's prompts differ.
    return re.sub(r" +\[100%\]| in [\d.]+s", "", done.stdout.decode(errors="replace")).strip()


def set_up(folder: Path, source: str, shown_test: str) -> None:
    (folder / "calc.py").write_text(source)
    (folder / "test_calc.py").write_text(shown_test)


def passes(folder: Path, name: str, hidden_tests: list) -> bool:
    """The right results never enter the sandbox, so nothing in it can read them or fake a pass."""
    arguments, results = zip(*hidden_tests, strict=True)
    script = f"import calc; print([calc.{name}(*each) for each in {arguments}])"
    return in_sandbox(folder, f"python -c '{script}'") == str(list(results))


def solve(
    name: str, source: str, shown_test: str, hidden_tests: list, base_url: str, api_key: str, model: str
) -> float:
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": TASK}]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        set_up(folder, source, shown_test)
        for _ in range(MOST_COMMANDS):
            command = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
            if command.strip() == "done":
                break
            output = in_sandbox(folder, command.replace("\0", "")) or "ok"
            messages += [{"role": "assistant", "content": command}, {"role": "user", "content": output}]
        return float(passes(folder, name, hidden_tests))
