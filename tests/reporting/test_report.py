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


@pytest.fixture(scope="module")
def branched(llama, tmp_path_factory):
    """A run of SFT, and a branch of it."""
    folder = tmp_path_factory.mktemp("branched")
    held_out = [*rows_for("sft", 8, seed=1), {"prompt": MARKUP, "completion": "<b>c"}]
    changes = {"steps": 4, "checkpoint.every": 2, "optim.lr": 0.02, "eval": {"data": held_out, "metric": "loss"}}
    old = surefoot.train(**settings_for(llama, "sft", output=folder / "<b>other", **changes))
    return old, surefoot.train(resume_from=old.checkpoints[2], optim={"lr": 0.1}, output=folder / "branch")


def test_held_out_rows_that_got_worse_come_first_and_changes_are_marked(branched):
    old, branch = branched
    (shown,) = data_of(branch.path / "report.html")
    assert shown["marks"] == [{"step": 2, "text": f"branched from {old.path}; optim.lr was 0.02, and is now 0.1"}]
    assert shown["curves"]["loss on data"] == [[0, 4], [line["loss"] for line in branch.evaluations]]
    (answers,) = shown["answers"]
    rises = [after["value"] - before["value"] for before, after in (row["sides"] for row in answers["rows"])]
    worse = answers["counts"]["worse"]
    assert 0 < worse < len(rises) == 9 and worse == sum(rise > 0 for rise in rises)
    assert rises == sorted(rises)[::-1][:worse] + sorted(rises)[:-worse]


def in_a_browser(page, profile):
    """Returns the page as it is drawn, and what its console has said. The browser's own pages write there too."""
    quiet = "headless no-sandbox disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    own = "disable-component-update virtual-time-budget=5000 dump-dom enable-logging=stderr window-size=1300,9000"
    flags = [f"--{name}" for name in f"{quiet} {own}".split()] + [f"--user-data-dir={profile}"]
    done = subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, text=True, timeout=120, check=True)
    console = [line for line in re.findall(r":CONSOLE.*", done.stderr) if "source: chrome://" not in line]
    return done.stdout[: done.stdout.index('<script id="data"')], console


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_three_runs_are_drawn_without_an_error_and_text_stays_text(run, branched, tmp_path):
    page = write_report([run.path, *(each.path for each in branched)], tmp_path / "all.html")
    sign_of_life = "<script>throw new Error('the last script')</script></body>"
    page.write_text(sign_of_life.join(page.read_text().rsplit("</body>", 1)))
    body, console = in_a_browser(page, tmp_path / "profile")
    assert len(console) == 1 and "Uncaught Error: the last script" in console[0]
    assert "<title>surefoot report</title>" in body and escape(MARKUP, quote=False) in body and "&lt;b&gt;other" in body
    assert "<b>" not in body and body.count('src="data:image/jpeg') == 2 * 3
    charts = body[: body.index('<details id="more">')].split('class="chart')[1:]
    assert len(charts) >= 9 and all(re.search(r'class="js-line" d="M[\d.]+,[\d.]+L', chart) for chart in charts)
    assert "vs &lt;b&gt;other (9 rows" in body and "</mark>" in body and 'class="annotation-text' in body
