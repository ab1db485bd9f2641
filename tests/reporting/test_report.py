import json
import re
import shutil
import subprocess
from html import escape

import pytest
from tiny import rows_for, settings_for, write_jsonl
from tiny_vlm import rows_with_images

import surefoot
from surefoot.reporting.report import write_report

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- @SCRIPT@"


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text(), re.DOTALL)[1])


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    rows = [*rows_with_images(), {"prompt": MARKUP, "data_source": MARKUP}]
    changes = {"data": rows, "steps": 3, "eval.data": rows_for("grpo", 2), "parallel.sequence": 2}
    return surefoot.train(**settings_for(models("qwen2_5_vl"), output=tmp_path_factory.mktemp("run"), **changes))


def test_a_run_ends_with_a_report_of_what_it_recorded(run):
    (shown,) = data_of(run.path / "report.html")
    assert shown["curves"]["reward"] == [[1, 2, 3], [line["reward"] for line in run.metrics]]
    assert shown["curves"]["score on data"][0] == [0, 3] and shown["state"] == "finished"
    assert "parallel.sequence=2 is more than" in shown["warnings"][0]["message"]
    groups = shown["rollouts"][2]["groups"]
    assert sorted(len(group["images"]) for group in groups) == [0, 0, 1, 2] and MARKUP in [g["prompt"] for g in groups]


def test_a_long_run_keeps_its_spikes_in_a_bounded_page(tmp_path):
    write_jsonl(
        tmp_path / "metrics.jsonl",
        [{"step": step, "loss": 9.0 if step == 4321 else 1 / step} for step in range(1, 10_001)],
    )
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10001, "lo')  # The run is writing this line.
    steps, values = data_of(write_report([tmp_path]))[0]["curves"]["loss"]
    assert len(steps) < 1000 and steps[-1] == 10_000 and values[steps.index(4321)] == 9


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_two_runs_are_drawn_and_text_stays_text(run, tmp_path):
    page = write_report([run.path, shutil.copytree(run.path, tmp_path / "<b>other")], tmp_path / "both.html")
    quiet = "headless no-sandbox disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags = [
        f"--{name}" for name in (*quiet.split(), "disable-component-update", "virtual-time-budget=5000", "dump-dom")
    ]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1300,1600", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    body = document[: document.index('<script id="data"')]
    assert "<title>surefoot report</title>" in body and escape(MARKUP, quote=False) in body and "&lt;b&gt;other" in body
    assert body.count('class="js-line"') >= 12 and body.count('src="data:image/jpeg') == 6
