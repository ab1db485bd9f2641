"""Tools and environments."""

import json
import os
import time
from statistics import fmean

import numpy as np
import pytest
import torch
from tiny import END, favour, load_plain, plain_logprobs, save_model, settings_for, tokens_of, trainer_for

import surefoot
from surefoot.acting.actor import schemas
from surefoot.acting.calls import Call, find_calls
from surefoot.groups import Completion
from surefoot.training.rollouts import Order


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def make_tools():
    """Local functions travel by value, so that the tool processes need not import this file."""

    def add(a: int, b: int = 1) -> int:
        """Adds."""
        return a + b

    def misbehave(how: str):
        return {"sleep": lambda: time.sleep(60), "die": lambda: os._exit(3), "talk": lambda: "c<|end|>" * 999}[how]()

    return [add, misbehave, "python"]


def play(trainer, scripts, limit=2000):
    """Episodes whose turns are given. Returns their group, and the prompt that each turn was asked with."""
    session, turns, asked = trainer.session, iter(range(99)), []
    tokenizer, going = session.inputs.tokenizer, list(scripts)

    def generate(model, requests, deliver, greedy):
        turn = next(turns)
        places = [(at, own) for at, request in enumerate(requests) for own in range(len(request.keys))]
        for place, script in zip(places, [each for each in going if len(each) > turn], strict=False):
            asked.append(requests[place[0]].prompt.tolist())
            tokens = np.array([*(tokenizer.convert_tokens_to_ids(list(script[turn]))), END])
            deliver(*place, Completion(tokens, np.ones(len(tokens), bool), columns={"sampler": np.zeros(len(tokens))}))

    session.rollouts.sampler.generate = generate
    (group,) = session.rollouts.run(session.policy, Order({0: session.inputs.train[0].groups[0]}, len(scripts), limit))
    return group, asked


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    from tiny import CHARACTERS, make_tokenizer

    tokenizer = make_tokenizer(characters=CHARACTERS + "()*E'|")
    return save_model(
        tmp_path_factory.mktemp("roomy"), tokenizer=tokenizer, vocab_size=70, max_position_embeddings=4000
    )


def test_whatever_goes_wrong_with_a_call_is_an_observation(roomy):
    cases = {
        call("add", a=2, b="3"): "5",
        call("add", a="x"): "Error: a: Input should be a valid integer",
        call("subtract"): "Error: there is no tool 'subtract'",
        "<tool_call>{add</tool_call>": "Error: the tool call is not valid",
        call("misbehave", how="else"): "Error: KeyError: 'else'",
        call("misbehave", how="sleep"): "Error: no result in 3 s",
        call("misbehave", how="die"): "process died",
        call("misbehave", how="talk"): "c< |end|>c",
        call("python", code="print(6*7)"): "42\n",
        call("python", code="1/0"): "Error: ZeroDivisionError",
    }
    with trainer_for(roomy, tools=make_tools(), turns={"timeout": 3, "observation_tokens": 100}) as trainer:
        group, _ = play(trainer, [[text, "done"] for text in cases])
    for completion, expected in zip(group.completions, cases.values(), strict=True):
        assert expected in completion.turns[1]["content"] and len(completion.turns[1]["content"]) < 120
        assert (completion.text, completion.stop, (completion.tokens == END).sum()) == ("done", "end", 3)


def test_earlier_turns_keep_their_ids_and_only_the_models_are_trained(roomy):
    first = "ab" + call("add", a=2) + call("add", a=7)  # The tokenizer would make one token of "ab".
    with trainer_for(
        roomy, tools=make_tools()[:1], data=[{"prompt": "q"}], rewards=lambda turns: len(turns)
    ) as trainer:
        group, (_, second) = play(trainer, [[first, "3"]])
    (completion,), decode = group.completions, trainer.session.inputs.tokenizer.decode
    assert second == [*group.prompt, *completion.tokens[:-2]] and completion.tokens[:2].tolist() == [8, 9]
    assert decode(completion.tokens[completion.trained]) == f"{first}<|end|>3<|end|>"
    responses = "".join(f"<|user|><tool_response>\n{result}\n</tool_response><|end|>\n" for result in (3, 8))
    assert decode(completion.tokens[~completion.trained]) == f"\n{responses}<|assistant|>"
    assert '"name": "add"' in decode(group.prompt) and completion.reward == 4


@pytest.mark.parametrize(("changes", "limit", "turns"), [({"turns.most": 2}, 2000, 3), ({}, 80, 1)])
def test_limits_on_turns_and_tokens(roomy, changes, limit, turns):
    with trainer_for(roomy, tools=make_tools()[:1], **changes) as trainer:
        (completion,) = play(trainer, [[call("add", a=1)] * 9], limit)[0].completions
    assert completion.stop == "length" and len(completion.turns or [0]) == turns and completion.trained[-1]


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("brief"), edit=favour(END, 0.7))


def test_sampled_episodes_have_the_log_probs_of_the_whole_sequence(brief):
    results = []
    for engine in ("native", "transformers"):
        with trainer_for(
            brief, rows=2, environment="toy_rewards:Nagging", rewards=[], rollout={"engine": engine, "max_tokens": 40}
        ) as trainer:
            metrics, groups = trainer.step(1)
        results.append(tokens_of(groups))
    completions = [each for group in groups for each in group.completions]
    sampled = np.concatenate([each.columns["sampler"] for each in completions])
    decode = trainer.session.inputs.tokenizer.decode
    np.testing.assert_allclose(sampled, torch.cat(plain_logprobs(load_plain(brief), groups)).detach(), atol=1e-4)
    assert results[0] == results[1] and metrics["logprob_gap"] < 1e-5 and metrics["turns"] > 2
    assert all(each.reward == decode(each.tokens[each.trained]).count("a") for each in completions)
    assert all(group.example.prompt[-1]["content"][-1].isdigit() for group in groups)


def test_an_environments_reward_is_learned(brief, tmp_path):
    changes = {
        "environment": "toy_rewards:Nagging",
        "rewards": [],
        "rollout": {"samples": 8, "max_tokens": 24},
        "optim.lr": 1e-2,
    }
    rewards = [
        line["reward"]
        for line in surefoot.train(**settings_for(brief, rows=4, steps=14, output=tmp_path, **changes)).metrics
    ]
    assert rewards[0] < 1 and fmean(rewards[-3:]) > 3


def test_an_environment_that_fails_loses_only_its_episode(roomy):
    class Fragile:
        def reset(self, row):
            pass

        def step(self, reply):
            return "", 1 / int(reply), True

    with trainer_for(roomy, environment=Fragile, rewards=[]) as trainer:
        fine, broken = play(trainer, [["2"], ["0"]])[0].completions
    assert (fine.reward, broken.reward) == (0.5, None) and "ZeroDivisionError" in broken.scores["environment"].detail


def test_schemas_come_from_the_signature():
    properties = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": "add", "description": "Adds.", "parameters": parameters}
    assert schemas(make_tools()[:1]) == [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('{"name": "f", "parameters": {"x": 1}}', 1),
        ('[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": {"x": 1}}]', 2),
        (f"<think>{call('g')}</think>{call('f', x=1)}", 1),
        ('The answer is {"x": 1}.', 0),
    ],
)
def test_the_forms_of_a_call(text, count):
    assert find_calls(text) == [Call("f", {"x": 1})] * count
