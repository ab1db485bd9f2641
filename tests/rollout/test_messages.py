"""Anthropic's API as its own client sees it, and images in messages."""

import base64

import anthropic
import openai
import pytest
import toy_agents
from real_templates import real_tokenizer
from rollout.endpoint import CALL, QUESTION, TOOLS, ask, on_a_loop, served
from tiny import take_step, trainer_for
from tiny_vlm import as_bytes, noise

CLOCK = {"name": "clock", "description": "tells", "input_schema": {"type": "object"}}


def anthropic_of(client, key="key"):
    return anthropic.AsyncAnthropic(base_url=str(client.base_url), api_key=key, _strict_response_validation=True)


@pytest.mark.parametrize("stream", [False, True])
@on_a_loop
async def test_a_tool_loop_shows_the_model_what_chat_completions_do(stream, public_data):
    async def send(messages):
        options = {"model": "tiny", "max_tokens": 400, "system": "be brief", "messages": messages, "tools": [CLOCK]}
        if not stream:
            return await other.messages.create(**options)
        async with other.messages.stream(**options) as events:
            return await events.get_final_message()

    async with served(real_tokenizer(public_data, "qwen3")) as (client, engine), anthropic_of(client) as other:
        written = engine.template.writer.turn(QUESTION, CALL | {"reasoning_content": "Look."}, TOOLS)[1]
        engine.replies = [written, "Noon.<|im_end|>"] * 2
        first = await send(QUESTION)
        thought, use = first.content
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "12:00"}
        earlier = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = await send([*QUESTION, *earlier])
        counted = await other.messages.count_tokens(model="tiny", system="be brief", messages=QUESTION, tools=[CLOCK])

        messages = [{"role": "system", "content": "be brief"}, *QUESTION]
        reply = (await ask(client, messages, tools=TOOLS)).choices[0].message
        await ask(client, [*messages, reply, {"role": "tool", "tool_call_id": use.id, "content": "12:00"}], tools=TOOLS)
    assert (first.stop_reason, thought.thinking, use.name, use.input) == ("tool_use", "Look.", "clock", {"zone": "x"})
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Noon.")
    assert engine.prompts[:2] == engine.prompts[2:]
    assert counted.input_tokens == first.usage.input_tokens == len(engine.prompts[0])


@on_a_loop
async def test_stops_and_errors_have_the_apis_own_shapes():
    async with served() as (client, engine), anthropic_of(client) as other, anthropic_of(client, "wrong") as stranger:
        engine.replies = ["cd.ef<|end|>"] * 2
        stopped = await other.messages.create(model="m", max_tokens=9, messages=QUESTION, stop_sequences=["."])
        cut = await other.messages.create(model="m", max_tokens=1, messages=QUESTION)
        with pytest.raises(anthropic.AuthenticationError) as refused:
            await stranger.messages.create(model="m", max_tokens=9, messages=QUESTION)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await other.messages.create(model="m", max_tokens=9, messages=[toy_agents.user("c" * 5000)])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("cd", "stop_sequence", ".")
    assert (cut.content[0].text, cut.stop_reason) == ("c", "max_tokens")
    assert refused.value.body["error"]["type"] == "authentication_error"


def screenshot(seed):
    url = f"data:image/png;base64,{base64.b64encode(as_bytes(noise(seed))).decode()}"
    return toy_agents.user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_an_agent_that_sends_screenshots_trains_on_what_the_sampler_saw(family, models):
    shots = [screenshot(seed) for seed in range(4)]

    def agent(base_url, api_key):
        (first,) = toy_agents.chat(base_url, api_key, [shots[0]])
        toy_agents.chat(base_url, api_key, [shots[0], first, shots[1 + len(first["content"]) % 2]])
        return toy_agents.chat(base_url, api_key, [shots[3]])[0]["content"]  # The same tokens, and another image.

    with trainer_for(models(family), agent=agent, rows=1, **{"rollout.max_tokens": 5}) as trainer:
        metrics, _, _ = take_step(trainer)
    assert (metrics["grader_errors"], metrics["turns"], metrics["forks"]) == (0, 3, 1)
    assert metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-5


def test_a_client_cannot_make_the_server_open_a_file(models, tmp_path):
    (tmp_path / "private.png").write_bytes(as_bytes(noise(0)))

    def agent(base_url, api_key):
        part = {"type": "image_url", "image_url": {"url": str(tmp_path / "private.png")}}
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        create(model="m", messages=QUESTION)
        try:
            create(model="m", messages=[toy_agents.user([part])])
        except openai.BadRequestError as error:
            return float("data: URL" in error.message)

    with trainer_for(models("idefics3"), agent=agent, rewards=[], rows=1) as trainer:
        assert trainer.step(1)[0]["reward"] == 1
