import sys

import pytest
from tiny import rows_for, write_jsonl

from surefoot.cli.main import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process. Returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["surefoot", *line.split()])
        capsys.readouterr()
        try:
            status = main() or 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": "c"} for row in rows_for("grpo", 3)])
    return run
