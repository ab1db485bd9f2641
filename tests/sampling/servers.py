"""Settings that choose an engine. SUREFOOT_TEST_VLLM names a Python that has vLLM."""

import os
import threading
from contextlib import contextmanager

import pytest
from stand_in import StandIn

from surefoot.internals import as_stored
from surefoot.sampling.vllm import weights


@contextmanager
def stand_in(folder):
    with StandIn(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server, {"rollout.engine": "vllm", "vllm.urls": server.url}
        finally:
            server.shutdown()


@contextmanager
def engine_settings(engine, folder):
    if engine == "stand-in":
        with stand_in(folder) as (_, settings):
            yield settings
    elif engine == "vllm":
        python = os.environ.get("SUREFOOT_TEST_VLLM") or pytest.skip("`make test-vllm` runs this against real vLLM")
        yield {"rollout.engine": engine, "vllm": {"python": python, "options": ["--enforce-eager"]}}
    else:
        yield {"rollout.engine": engine}


def leave_out(part_of_name, monkeypatch):
    """Makes later updates lack the tensors with this in their names."""

    def all_but_it(lm, part):
        return {name: tensor for name, tensor in as_stored(lm, part).items() if part_of_name not in name}

    monkeypatch.setattr(weights, "as_stored", all_but_it)
