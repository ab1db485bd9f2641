"""The sandbox and the hidden tests of examples/coding."""

import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding"


def test_only_a_real_repair_passes_and_the_shell_sees_only_its_folder(tmp_path, monkeypatch):
    if not shutil.which("bwrap") or subprocess.run(["bwrap", "--unshare-all", "--bind", "/", "/", "true"]).returncode:
        pytest.skip("bubblewrap is not installed, or cannot make namespaces")
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setenv("A_SECRET", "private")
    agent = import_module("shell_agent")
    (task,) = import_module("repairs").repairs(("price",), 1, seed=0)
    agent.set_up(tmp_path, task["source"], task["shown_test"])

    def passes_after(command):
        return agent.in_sandbox(tmp_path, command), agent.passes(tmp_path, "price", task["hidden_tests"])

    assert passes_after("pytest") == ("F\n1 failed", False)
    assert passes_after(f"sed -i 's/return .*/return {task['solution']}/' calc.py && pytest") == (".\n1 passed", True)
    assert passes_after("echo 'raise SystemExit(0)' > calc.py") == ("", False)
    assert agent.in_sandbox(tmp_path, f"echo $A_SECRET; ls {EXAMPLE} 2>/dev/null") == ""
    assert len(agent.in_sandbox(tmp_path, "yes abc")) < 1001
