"""Replies under a JSON schema or a forced tool call."""

import json
import random
from statistics import fmean

import jsonschema
import numpy as np
import openai
import pytest
import torch
import toy_agents
from real_templates import WITH_TOOLS, real_tokenizer
from rollout.endpoint import QUESTION, ask, on_a_loop, served
from tiny import (
    assert_same_metrics,
    assert_same_tensors,
    load_plain,
    plain_gradients,
    settings_for,
    take_step,
    trainer_for,
)

import surefoot
from surefoot.sampling.completion import Completion, StopRules

SCHEMA = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "pattern": "^[a-c]{1,3}$"},
        "size": {"$ref": "#/$defs/size"},
        "hours": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 23}, "maxItems": 2},
        "exact": {"type": "boolean"},
    },
    "required": ["zone", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["1", "2", "big"]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "time", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "clock", "description": "tells", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest", "description": "waits"}},
]


def write_at_random(engine):
    """Makes the engine draw evenly from what is allowed, but soon take a marker that may end free text."""
    rng = random.Random(0)
    template = engine.template
    form = template.writer.reasoning
    closing = template.tokens(form.close.strip()) if form else []

    async def generate(prompt, params, images=()):
        completion = Completion(params, StopRules(template.stop_ids(None), template.decode))
        planned = []
        while not completion.finish_reason:
            bits = np.unpackbits(np.frombuffer(completion.next_masks()[0], np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            if len(allowed) > 150 and not planned and closing:
                planned = [*template.tokens("so"), *closing]
            completion.extend([planned.pop(0) if planned else rng.choice(allowed)], [0.0])
        return completion.generation(0)

    engine.generate = generate


@pytest.mark.parametrize("adds_markers", [False, True])
@pytest.mark.parametrize("name", WITH_TOOLS)
@on_a_loop
async def test_any_reply_that_is_allowed_is_read_as_what_was_asked_for(name, adds_markers, public_data):
    tokenizer = real_tokenizer(public_data, name)
    if adds_markers:  # As Qwen's tokenizers have them: whole tokens that are not special.
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>"])
    async with served(tokenizer, context=20000) as (client, engine):
        write_at_random(engine)
        answers = (await ask(client, response_format=FORMAT, n=6)).choices
        named = (await ask(client, tools=TOOLS, tool_choice=TOOLS[0], n=8)).choices
        any_call = (await ask(client, tools=TOOLS, tool_choice="required", n=12)).choices
    for choice in answers:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    for choice in named:
        (call,) = choice.message.tool_calls
        assert call.function.name == "clock" and choice.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert {choice.message.tool_calls[0].function.name for choice in any_call} == {"clock", "rest"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"presence_penalty": 1}, "cannot honour 'presence_penalty'"),
        ({"logit_bias": {"5": 2}}, "cannot honour 'logit_bias'"),
        ({"tool_choice": "required"}, "`tools` must offer"),
        ({"response_format": {"type": "yaml"}}, "must have the type"),
        ({"response_format": FORMAT | {"json_schema": {"schema": {"type": "array", "uniqueItems": True}}}}, "enforced"),
    ],
)
@on_a_loop
async def test_what_cannot_be_honoured_is_refused(options, said):
    async with served() as (client, engine):
        with pytest.raises(openai.BadRequestError, match=said):
            await ask(client, **options)
        engine.replies = ["c<|end|>"]
        await ask(client, presence_penalty=0, top_p=0, user="someone")


@pytest.fixture
def mixed_agent():
    def agent(base_url, api_key):
        """Its first reply is under a schema and its second is free."""
        (first,) = toy_agents.chat(base_url, api_key, QUESTION, response_format=FORMAT)
        (second,) = toy_agents.chat(base_url, api_key, [*QUESTION, first, *QUESTION], max_tokens=5)
        jsonschema.validate(json.loads(first["content"]), SCHEMA)
        return first["content"] + second["content"]

    return agent


def allowed_by_llguidance(tokenizer, call, tokens):
    """Returns each token's mask, from a matcher of the test's own."""
    from llguidance import LLMatcher, hf

    width = len(tokenizer)
    if not call.grammar:
        return torch.ones(len(tokens), width, dtype=torch.bool)
    matcher = LLMatcher(hf.from_tokenizer(tokenizer), call.grammar.lark)
    masks = []
    for token in tokens:
        masks.append(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:width] > 0)
        assert matcher.consume_token(token)
    return torch.tensor(np.stack(masks))


@pytest.mark.parametrize("changes", [{}, {"rollout.engine": "transformers", "batch.tokens": 150}])
def test_the_gradient_is_that_of_plain_pytorch_with_the_same_masks(changes, mixed_agent, byte_model):
    settings = {
        "agent": mixed_agent,
        "rewards": lambda completion: len(completion),
        "rollout.max_tokens": 90,
        "rows": 1,
    }
    with trainer_for(byte_model, **settings, **changes, advantage={"scale": "none"}) as trainer:
        tokenizer = trainer.inputs.tokenizer
        drawn = []
        generate = trainer.rollouts.engine.generate

        async def recorded(prompt, params, images=()):
            generation = await generate(prompt, params, images)
            drawn.append((prompt.tolist(), params, generation.tokens.tolist()))
            return generation

        trainer.rollouts.engine.generate = recorded
        metrics, (group,), gradients = take_step(trainer)
    assert metrics["logprob_gap"] < 1e-5 and metrics["grader_errors"] == 0 and len(drawn) == 8

    baseline = fmean(episode.reward for episode in group.trajectories)
    plain = load_plain(byte_model)
    sequences = [(own, [*group.prompt, *own.tokens[path]]) for own in group.trajectories for path in own.paths()]
    total = 0
    for prompt, params, tokens in drawn:
        whole = [*prompt, *tokens]
        (episode,) = {own for own, sequence in sequences if sequence[: len(whole)] == whole}
        logits = plain(torch.tensor([whole])).logits[0, len(prompt) - 1 : -1]
        logits = logits.masked_fill(~allowed_by_llguidance(tokenizer, params, tokens), -torch.inf)
        total = total + (episode.reward - baseline) * logits.log_softmax(1)[range(len(tokens)), tokens].sum()
    (-total / sum(len(tokens) for *_, tokens in drawn)).backward()
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    "changes", [{"rollout.top_p": 0.8, "loss.kl": 0.1, "batch.epochs": 2}, {"rollout.carry": 16}, {"rollout.lag": 1}]
)
def test_a_constrained_run_resumes_exactly(changes, mixed_agent, byte_model, tmp_path):
    changes = changes | {"agent": mixed_agent, "rollout.max_tokens": 90, "rollout.samples": 3, "batch.prompts": 1}
    unbroken = surefoot.train(**settings_for(byte_model, output=tmp_path / "unbroken", steps=5, **changes))
    for steps in (2, 5):
        resumed = surefoot.train(**settings_for(byte_model, output=tmp_path / "resumed", steps=steps, **changes))
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    assert any(line["grad_norm"] > 0 for line in unbroken.metrics)
    assert "rollout.carry" in changes or unbroken.metrics[0]["logprob_gap"] < 1e-5
