"""`export --push`, against a stand-in for the Hub."""

import os
import time

import pytest
from huggingface_hub import constants
from jobs.hub import running_hub

from surefoot import InputError, RunError
from surefoot.config import load_config
from surefoot.jobs.export import export
from surefoot.jobs.loading import task_for
from surefoot.models.base_files import local_folder


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with running_hub() as hub:
        cache = str(tmp_path_factory.mktemp("cache"))
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        settings["HF_HUB_DISABLE_TELEMETRY"] = True
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It keeps its first address.
        monkeypatch.setenv("HF_TOKEN", hub.token)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_repository_is_private_unless_the_user_says_otherwise(hub, full, tmp_path):
    export(full.final, tmp_path / "closed", merge=False, push="me/closed")
    export(full.final, tmp_path / "open", merge=False, push="me/open", public=True)
    assert hub.private == {"me/closed": True, "me/open": False}
    assert hub.uploaded["me/closed"] == files_in(tmp_path / "closed")
    with pytest.raises(InputError, match="me/open exists and is public"):
        export(full.final, tmp_path / "again", merge=False, push="me/open")


def test_an_upload_replaces_the_earlier_model_and_nothing_else(hub, full, tmp_path):
    hub.private["me/model"] = True
    hub.uploaded["me/model"] = dict.fromkeys(["adapter_config.json", "model.safetensors", "paper.pdf"], b"old")
    export(full.final, tmp_path, merge=False, push="me/model")
    assert hub.uploaded["me/model"] == files_in(tmp_path) | {"paper.pdf": b"old"}


def test_what_cannot_be_uploaded_is_refused_before_anything_is_written(hub, full, lora, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"which nobody on the Hub has\. Add --merge"):
        export(lora.final, tmp_path, merge=False, push="me/model")
    with pytest.raises(InputError, match="Give it as OWNER/NAME"):
        export(full.final, tmp_path, merge=False, push="model")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(InputError, match="does not let this token write to me/model") as refusal:
        export(full.final, tmp_path, merge=False, push="me/model")
    assert "hf_wrong" not in str(refusal.value) and not hub.uploaded and not os.listdir(tmp_path)


def test_the_same_command_ends_an_upload_that_broke_off(hub, full, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.breaks_off = True
    with pytest.raises(RunError, match=r"did not get the upload .* is complete, and the same command uploads it"):
        export(full.path, tmp_path, merge=False, push="me/model")
    assert hub.uploaded == {"me/model": {}}
    hub.breaks_off = False
    with pytest.raises(InputError, match="exists and is not empty"):
        export(full.path, tmp_path, merge=False, push="me/model", dtype="fp32")
    export(full.path, tmp_path, merge=False, push="me/model")
    assert hub.uploaded["me/model"] == files_in(tmp_path)


def test_a_model_on_the_hub_has_its_task_and_all_of_its_files(hub, full):
    commit = hub.push("me/trained", full.final)
    assert task_for(load_config({}), "me/trained").system == "hi"
    assert {"tokenizer.model", "LICENSE"} <= set(os.listdir(local_folder("me/trained", commit)))
