"""The example agents, as they are written. `make test-agents` installs their frameworks."""

import importlib.metadata
import os
from pathlib import Path

import numpy as np
import pytest
from scripted_turns import call
from tiny import settings_for, trainer_for

import surefoot
from surefoot.sampling.base import Generation

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"
PACKAGES = {
    "openai": "openai",
    "agents_sdk": "openai-agents",
    "langgraph": "langchain-openai",
    "smolagents": "smolagents",
}
CLIENTS = {
    "on_parse": "openai",
    "on_anthropic": "anthropic",
    "on_langchain": "langchain-openai",
    "on_agents_sdk_typed": "openai-agents",
    "on_pydantic_ai": "pydantic-ai-slim",
    "on_dspy": "dspy",
    "on_litellm": "litellm",
}
ROWS = [{"question": "Find parcel 1234.", "answer": "Oslo"}]


def agent_on(framework):
    if not any(importlib.metadata.distributions(name=PACKAGES[framework])):
        pytest.skip(f"{PACKAGES[framework]} is not installed; see `make test-agents`")
    return f"{EXAMPLES}/on_{framework}.py:solve"


@pytest.mark.parametrize("framework", PACKAGES)
def test_it_uses_its_tools_and_its_result_is_graded(framework, byte_model, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from parcels import city_of, truck_of

    truck = truck_of(1234)
    city = city_of(truck)
    script = [call("truck_of", parcel=1234), call("city_of", truck=truck), city]
    if framework == "smolagents":
        script[-1] = call("final_answer", answer=city)
    prompts = []

    async def generate(prompt, params, images=()):
        prompts.append(tokenizer.decode(prompt.tolist()))
        tokens = np.array(tokenizer.encode(script[len(prompts) - 1] + "<|end|>"), np.int32)
        return Generation(tokens, np.zeros(len(tokens), np.float32), "stop_token")

    changes = {"data": [ROWS[0] | {"answer": city}], "rewards": "exact", "rollout": {"samples": 1}}
    with trainer_for(byte_model, "reinforce_pp", agent=agent_on(framework), **changes) as trainer:
        tokenizer = trainer.inputs.tokenizer
        trainer.rollouts.engine.generate = generate
        data = trainer.source.next_step(1)
    assert (data.metrics["reward"], data.metrics["turns"]) == (1.0, 3)
    assert str(truck) in prompts[1][-60:] and city in prompts[2][-60:]
    # smolagents writes its earlier calls anew, as text.
    assert data.metrics["forks"] == (2 if framework == "smolagents" else 0)


def assert_trains(byte_model, framework, output, gap, **changes):
    changes |= {"data": ROWS, "rollout.samples": 3, "rollout.max_tokens": 6, "steps": 2, "output": output}
    # Of the tokens, since a framework may give no result for a reply that was cut off.
    run = surefoot.train(
        **settings_for(byte_model, agent=agent_on(framework), rewards=lambda tokens: sum(tokens), **changes)
    )
    for line in run.metrics:
        assert line["grader_errors"] == line["grader_timeouts"] == 0
        assert line["grad_norm"] > 0 and line["logprob_gap"] < gap


@pytest.mark.parametrize("framework", PACKAGES)
def test_it_trains(framework, byte_model, tmp_path):
    assert_trains(byte_model, framework, tmp_path, 1e-5)


def assert_gets_its_structure(byte_model, client, output, gap, **changes):
    if not any(importlib.metadata.distributions(name=CLIENTS[client])):
        pytest.skip(f"{CLIENTS[client]} is not installed; see `make test-agents`")
    agent = f"{Path(__file__).with_name('structured_agents')}/{client}.py:solve"
    changes |= {"data": ROWS, "rollout.samples": 12, "rollout.max_tokens": 200, "steps": 2, "output": output}
    run = surefoot.train(**settings_for(byte_model, agent=agent, rewards=[], **changes))
    for line in run.metrics:
        assert line["grader_errors"] == line["grader_timeouts"] == 0 and line["turns"] == 1
        assert line["grad_norm"] > 0 and line["logprob_gap"] < gap


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_asks_for_a_structure_gets_it_and_trains(client, byte_model, tmp_path):
    assert_gets_its_structure(byte_model, client, tmp_path, 1e-5)


@pytest.mark.parametrize(("check", "client"), [(assert_trains, "openai"), (assert_gets_its_structure, "on_parse")])
def test_it_trains_on_vllm(check, client, byte_model, tmp_path):
    python = os.environ.get("SUREFOOT_TEST_VLLM")
    if not python:
        pytest.skip("SUREFOOT_TEST_VLLM does not name the Python of an environment with vLLM")
    vllm = {"python": python, "options": ["--enforce-eager"]}
    check(byte_model, client, tmp_path, 1e-4, vllm=vllm, **{"rollout.engine": "vllm"})
