"""The report of a run that is under way, in a real browser."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Semaphore

import pytest
from processes import wait_until
from tiny import rows_for, settings_for, write_jsonl

import surefoot
from surefoot.reporting import report

MARKUP = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1300, "height": 700})
        browser.close()


def test_an_open_page_sees_a_new_step_keeps_its_place_and_finds_a_sample(page, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(report, "TIME_SHARE", 1e9)
    may_go_on, has_paused = Semaphore(0), Event()

    def pause(_):
        has_paused.set()
        may_go_on.acquire(timeout=100)

    def fails_on_markup(prompt, completion):
        return 1 / ("onerror" not in prompt) * len(completion)

    rows = [*rows_for("grpo", 11), {"prompt": MARKUP}]
    changes = {"data": rows, "batch": {"prompts": 6, "shuffle": False}, "rewards": fails_on_markup, "steps": 2}
    errors = []
    page.on("pageerror", errors.append)
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(surefoot.train, **settings_for(llama, output=tmp_path, **changes), callbacks=[pause])
        try:
            wait_until(lambda: has_paused.is_set() or training.done(), 100)
            page.goto((tmp_path / "report.html").as_uri())
            assert "1 steps, not finished" in page.inner_text("#runs")
            read = page.locator("#rollouts .group").nth(2).element_handle()
            read.scroll_into_view_if_needed()
            place = read.bounding_box()["y"]
        finally:
            may_go_on.release(2)
        training.result()
    page.wait_for_selector("#runs :text('2 steps, finished')")
    assert read.bounding_box()["y"] == pytest.approx(place, abs=2)

    titles = page.locator("h3:has(+ .chart)").all_text_contents()
    assert titles[:4] == ["reward", "signal", "length", "failed"] and len(set(titles)) == len(titles)
    assert "reward/fails_on_markup" not in titles
    page.fill("#search", "ONERROR")
    (found,) = page.locator("#rollouts .group").all_inner_texts()
    assert MARKUP in found and "step 2" in found
    page.fill("#search", "")
    page.select_option("#ending", "failed")
    assert page.locator("#rollouts .group").all_inner_texts() == [found]
    page.fill("#least", "1")
    assert page.inner_text("#found").startswith("0 found")
    assert page.title() == "surefoot report" and not errors


def test_a_report_that_has_followed_a_run_equals_one_that_is_made_afresh(tmp_path):
    lines = [{"step": step, "loss": (step * 7919 % 1000) / 1000} for step in range(1, 2001)]
    write_jsonl(tmp_path / "metrics.jsonl", [])
    live = report.LiveReport(tmp_path)
    text = "".join(f"{json.dumps(line)}\n" for line in lines)
    for end in (0, 1234, 20_001, len(text)):  # Some cut a line short.
        (tmp_path / "metrics.jsonl").write_text(text[:end])
        live.write()
    followed = (tmp_path / "report.html").read_text()
    assert followed == report.write_report([tmp_path]).read_text() and '"steps": 2000' in followed
