"""How `make gpu-report` runs its parts and lays out their results. Small programs stand in for the measurements."""

import sys

import gpu_report
import pytest

SAVE = "import json, sys, time; json.dump({}, open(sys.argv[1], 'w')); "


@pytest.fixture
def report(tmp_path, monkeypatch):
    def run(programs, *options):
        """(exit status, the saved report)."""
        monkeypatch.setattr(
            gpu_report, "command_for", lambda part, saved: [sys.executable, "-c", programs[part], saved]
        )
        return gpu_report.main([*programs, *options, "--output", str(tmp_path)]), (tmp_path / "report.md").read_text()

    return run


def test_it_goes_on_past_a_failure_and_keeps_what_was_measured_before_it(report):
    status, text = report(
        {
            "8b-surefoot": SAVE.format({"update_rate": 12345.6, "flop_share": 0.404}) + "sys.exit('no | memory')",
            "8b-generate": SAVE.format({"decode_rate": 900, "summary": "Done."}),
        }
    )
    assert status == 1
    assert "| `8b` | surefoot |  |  | 12,346 | 40% |  |\n| `8b` | transformers' `generate` | 900 |  |" in text
    assert r"**Failed:** no \| memory (exit status 1)" in text and "| Done. |" in text


def test_a_part_that_hangs_is_stopped_and_can_be_taken_again_alone(report, monkeypatch):
    assert report({"step-tests": "print('3 passed')"})[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(gpu_report, "TIME_LIMIT", 0.1)
        status, text = report({"learn": "import time; time.sleep(600)"})
    assert status == 1 and "It was stopped after" in text
    status, text = report({"learn": SAVE.format({"summary": "It learnt."})})
    assert status == 0 and "3 passed" in text and "It learnt." in text and "Failed" not in text


def test_a_deadline_loses_no_figure_and_leaves_one_report_and_one_log(report, tmp_path, capsys):
    figures = {"decode_rate": 900, "simulated": {"decode_rate": 1000}, "summary": "Done --> here."}
    programs = {"8b-surefoot": SAVE.format(figures), "learn": "import time; time.sleep(600)", "step-tests": "print(1)"}
    status, text = report(programs, "--deadline", "3")
    assert status == 1 and "| 900 (simulated H100: 1,000) |" in text
    assert "It was stopped after" in text and "The deadline came first" in text
    assert "8b-surefoot: Done --> here. Decoding, tokens/s: 900" in capsys.readouterr().out.splitlines()[0]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["report.log", "report.md"]
    assert "Done --> here" in report({"step-tests": "print(1)"})[1]


def test_our_own_times_come_first():
    assert gpu_report.parts_for(("0.6b", "8b"))[:3] == ["machine", "0.6b-surefoot", "8b-surefoot"]


def test_the_test_files_that_it_names_exist():
    paths = [word for arguments in gpu_report.TESTS.values() for word in arguments if word.endswith(".py")]
    assert paths and all((gpu_report.ROOT / path).exists() for path in paths)
