"""Models and data sets on a Hub that changes. Its libraries read its address once, so they get their own process."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import yaml
from jobs.hub import running_hub
from tiny import END, assert_same_metrics, favour, rows_for, save_model, settings_for, write_jsonl

import surefoot
from surefoot import InputError


@pytest.fixture(scope="module")
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def train(hub, tmp_path_factory):
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path_factory.mktemp("cache")),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "no_proxy": "127.0.0.1",
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("HF_TOKEN", raising=False)
            for name, value in variables.items():
                patch.setenv(name, value)
            process.submit(int).result()
        yield lambda **settings: process.submit(surefoot.train, **settings).result()


def revisions_of(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["revisions"]


def test_a_run_keeps_the_commits_that_it_began_with(hub, train, llama, tmp_path):
    pytest.importorskip("datasets")
    for version in (0, 1):
        (tmp_path / f"rows-{version}").mkdir()
        write_jsonl(tmp_path / f"rows-{version}" / "train.jsonl", rows_for("sft", 4, seed=version))
    model = hub.push("owner/tiny-1.5", llama, "v1")
    rows = hub.push("datasets/owner/rows", tmp_path / "rows-0")
    settings = settings_for("owner/tiny-1.5", "sft", data="owner/rows", lora={"rank": 2})
    unbroken = train(**settings, steps=2, output=tmp_path / "unbroken")
    train(**settings, steps=1, output=tmp_path / "resumed")

    newer = hub.push("owner/tiny-1.5", save_model(tmp_path / "newer", edit=favour(END, 3.0)))
    hub.push("datasets/owner/rows", tmp_path / "rows-1")
    resumed = train(**settings, steps=2, output=tmp_path / "resumed")
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert revisions_of(resumed) == [f"owner/tiny-1.5@{model}", f"datasets/owner/rows@{rows}"]
    assert json.loads((resumed.final / "adapter_config.json").read_text())["revision"] == model

    settings |= {"data": tmp_path / "rows-0", "steps": 1}
    new = train(**settings, output=tmp_path / "new")
    assert revisions_of(new) == [f"owner/tiny-1.5@{newer}"] and new.metrics[0]["loss"] != unbroken.metrics[0]["loss"]
    tagged = train(**settings, revisions="owner/tiny-1.5@v1", output=tmp_path / "tagged")
    assert_same_metrics(tagged.metrics, unbroken.metrics[:1])
    next_stage = train(**settings | {"model": resumed.path}, output=tmp_path / "next")
    assert revisions_of(next_stage) == [f"owner/tiny-1.5@{model}"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "owner/gated"}, "is gated. Ask for access"),
        ({"model": "owner/missing"}, "neither a folder here nor a Hub model"),
        ({"model": "owner/gated", "revisions": "owner/gated@v9"}, "has no branch, tag or commit 'v9'"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, train, llama, tmp_path, changes, message):
    hub.push("owner/gated", llama)
    hub.gated.add("owner/gated")
    with pytest.raises(InputError, match=message):
        train(**settings_for(llama, "sft", output=tmp_path) | changes)
