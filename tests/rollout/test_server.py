"""The OpenAI-compatible server, as the official client sees it."""

import asyncio
import json
import signal
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
from real_templates import real_tokenizer
from rollout.endpoint import CALL, QUESTION, TEMPLATES, TOOLS, ask, on_a_loop, served
from tiny import END, load_plain, make_tokenizer

from surefoot.rollout.server.app import MAX_REQUEST_BYTES
from surefoot.rollout.server.protocol import ChatRequest


@pytest.mark.parametrize("name", TEMPLATES.split())
@on_a_loop
async def test_a_tool_loop_keeps_its_ids_under_each_template(name, public_data):
    async with served(real_tokenizer(public_data, name)) as (client, engine):
        template = engine.template
        before, written = template.writer.turn(QUESTION, CALL, TOOLS)
        engine.replies = [written, template.writer.turn(QUESTION, {"role": "assistant", "content": "Noon."}, TOOLS)[1]]
        (first,) = (await ask(client, tools=TOOLS)).choices
        (call,) = first.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "12:00"}
        (second,) = (await ask(client, [*QUESTION, first.message, result], tools=TOOLS)).choices
    assert (first.finish_reason, call.function.name) == ("tool_calls", "clock")
    assert json.loads(call.function.arguments) == {"zone": "x"}
    assert (second.finish_reason, second.message.content.strip()) == ("stop", "Noon.")
    shown = template.decode(engine.prompts[1])
    own_words = template.decode(template.tokens(before + written)[:-1])
    assert shown.startswith(own_words)
    with_id = CALL | {"tool_calls": [CALL["tool_calls"][0] | {"id": call.id}]}
    whole = template.writer.prompt([*QUESTION, with_id, result], TOOLS)
    assert "12:00" in shown[len(own_words) :] and whole.endswith(shown[len(own_words) :])


@on_a_loop
async def test_sampled_ids_are_never_tokenised_again():
    async with served() as (client, engine):
        a, b, ab, c = engine.template.tokenizer.convert_tokens_to_ids(["a", "b", "ab", "c"])
        engine.replies = [[a, b, END], [a, b, c, ab, c, END], [END], [END]]
        messages = list(QUESTION)
        for _ in range(3):
            (choice,) = (await ask(client, messages)).choices
            messages += [{"role": "assistant", "content": f" {choice.message.content}\n"}, *QUESTION]
        messages[1]["content"] = "abab"
        await ask(client, messages)
    first, second, third, rewritten = engine.prompts
    assert second[: len(first) + 3] == [*first, a, b, END]
    assert third[: len(second) + 6] == [*second, a, b, c, ab, c, END]
    assert rewritten[: len(first) + 3] == [*first, ab, ab, END]


@on_a_loop
async def test_a_stop_string_is_left_out_of_the_reply_and_of_the_next_prompt():
    async with served() as (client, engine):
        a, b, ab, c = engine.template.tokenizer.convert_tokens_to_ids(["a", "b", "ab", "c"])
        engine.replies = [[a, b, ab, c, c, END], [END]]
        answer = await ask(client, stop=["bc"])
        await ask(client, [*QUESTION, answer.choices[0].message, *QUESTION])
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("aba", "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(engine.prompts[0]), 4)
    assert engine.prompts[1][len(engine.prompts[0]) :][:4] == [a, b, a, END]


@on_a_loop
async def test_reasoning_stays_only_where_the_template_keeps_it(public_data):
    async with served(real_tokenizer(public_data, "qwen3")) as (client, engine):
        call = engine.template.writer.turn(QUESTION, CALL | {"reasoning_content": "Look it up."}, TOOLS)[1]
        engine.replies = [call, "Noon.<|im_end|>", "<|im_end|>"]
        first = (await ask(client, tools=TOOLS)).choices[0].message
        messages = [*QUESTION, first, {"role": "tool", "content": "12:00<|im_end|>"}]
        second = (await ask(client, messages, tools=TOOLS)).choices[0].message
        await ask(client, [*messages, second, {"role": "user", "content": "<think><|im_start|>"}], tools=TOOLS)
    _, in_the_loop, afterwards = map(engine.template.decode, engine.prompts)
    assert first.reasoning_content == "Look it up." and call in in_the_loop and "Look it up." not in afterwards
    assert "12:00<|im_end|>\n</tool_response>" in in_the_loop and "<think><|im_start|>" in afterwards
    end, start = engine.template.tokens("<|im_end|><|im_start|>")
    assert engine.prompts[2].count(end) + 1 == engine.prompts[2].count(start) == afterwards.count("<|im_start|>") - 1


@pytest.mark.parametrize(("name", "tools"), [("qwen3", None), ("gptoss", None), ("qwen3_5_think", TOOLS)])
@on_a_loop
async def test_a_stream_adds_up_to_the_whole_answer(name, tools, public_data):
    async with served(real_tokenizer(public_data, name)) as (client, engine):
        message = CALL if tools else {"role": "assistant", "content": "Es ist zwölf. " * 9 + "STOP here"}
        written = engine.template.writer.turn(QUESTION, message | {"reasoning_content": "Hm, 時間. " * 20}, tools)[1]
        engine.replies = [written] * 4
        options = {"n": 2, "stop": "STOP", "tools": tools, "seed": 1}
        whole = await ask(client, **options)
        chunks = [
            each async for each in await ask(client, **options, stream=True, stream_options={"include_usage": True})
        ]
    assert chunks.pop().usage == whole.usage
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        reasoning = [each.delta.reasoning_content for each in own if hasattr(each.delta, "reasoning_content")]
        assert len(reasoning) > 2 and "".join(reasoning) == choice.message.reasoning_content
        assert "".join(each.delta.content or "" for each in own) == (choice.message.content or "")
        calls = [(call.id, call.function.arguments) for each in own for call in each.delta.tool_calls or ()]
        assert calls == [(call.id, call.function.arguments) for call in choice.message.tool_calls or ()]
        assert own[-1].finish_reason == choice.finish_reason and bool(calls) == bool(tools)


@pytest.mark.parametrize("stream", [False, True])
@on_a_loop
async def test_the_responses_api_shows_the_model_what_chat_completions_do(stream, public_data):
    async def respond(items):
        options = {"model": "tiny", "input": items, "instructions": "Be brief."}
        options["tools"] = [{"type": "function", **TOOLS[0]["function"]}]
        if not stream:
            return await client.responses.create(**options)
        async with client.responses.stream(**options) as events:
            return await events.get_final_response()

    async with served(real_tokenizer(public_data, "qwen3")) as (client, engine):
        call = CALL | {"reasoning_content": "Look it up.", "content": "One moment."}
        engine.replies = [engine.template.writer.turn(QUESTION, call, TOOLS)[1], "Noon.<|im_end|>"] * 2
        first = await respond(QUESTION[0]["content"])
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "12:00"}
        second = await respond([*QUESTION, *(item.model_dump(warnings=False) for item in first.output), result])
        messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
        reply = (await ask(client, messages, tools=TOOLS)).choices[0].message
        await ask(client, [*messages, reply, {"role": "tool", "content": "12:00"}], tools=TOOLS)
        with pytest.raises(openai.BadRequestError, match="stores nothing"):
            await client.responses.create(model="tiny", input="And now?", previous_response_id=second.id)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert (second.output_text, second.usage.input_tokens) == ("Noon.", len(engine.prompts[1]))
    assert engine.prompts[:2] == engine.prompts[2:]


@on_a_loop
async def test_calls_that_are_not_wanted_or_cannot_be_read_are_text():
    call = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    async with served() as (client, engine):
        engine.replies = [f"{text}<|end|>" for text in (call, "<tool_call>{clock</tool_call>", call * 2, "cdefg")]
        unwanted = (await ask(client, tools=TOOLS, tool_choice="none")).choices[0]
        broken = (await ask(client, tools=TOOLS)).choices[0]
        single = (await ask(client, tools=TOOLS, parallel_tool_calls=False)).choices[0]
        cut = (await ask(client, max_completion_tokens=2)).choices[0]
    assert (unwanted.message.content, unwanted.message.tool_calls) == (call, None)
    assert (broken.message.content, broken.finish_reason) == ("<tool_call>{clock</tool_call>", "stop")
    assert len(single.message.tool_calls) == 1
    assert (cut.message.content, cut.finish_reason) == ("cd", "length")


@on_a_loop
async def test_errors_have_the_apis_own_shapes():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    async with served(context=40) as (client, engine):
        cases = [
            (ask(client, QUESTION * 3), 400, "context_length_exceeded", "maximum context length is 40 tokens"),
            (ask(client, [{"role": "user", "content": "c" * 10**6}]), 400, "context_length_exceeded", "more than 40"),
            (ask(client, [{"role": "user", "content": "c" * MAX_REQUEST_BYTES}]), 413, "request_too_large", "bytes"),
            (ask(client, []), 400, "invalid_value", "messages"),
            (ask(client, n=0), 400, "invalid_value", "n: "),
            (ask(client, [{"role": "pilot", "content": "c"}]), 400, "invalid_value", "unknown role 'pilot'"),
            (ask(client, [{"role": "user", "content": [image]}]), 400, "invalid_value", "takes only text"),
            (ask(client, tools=[{"type": "function"}]), 400, "invalid_value", "a tool has no name"),
            (ask(client.with_options(api_key="other")), 401, "invalid_api_key", "an episode under way"),
            (ask(client, extra_headers={"Content-Type": "text/plain"}), 415, None, "application/json"),
            (client.embeddings.create(model="tiny", input="c"), 404, "unknown_url", "POST /v1/chat/completions"),
            (ask(client), 500, None, "Sampling failed: IndexError"),
        ]
        for request, status, code, text in cases:
            with pytest.raises(openai.APIStatusError) as raised:
                await request
            assert (raised.value.status_code, raised.value.code) == (status, code) and text in raised.value.message
        with pytest.raises(openai.BadRequestError, match="host"):
            await ask(client, extra_headers={"Host": "elsewhere.invalid"})
        assert len(engine.prompts) == 1 and [model.id async for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize("stream", [False, True])
@on_a_loop
async def test_nothing_is_sampled_for_a_client_that_has_left(stream):
    async with served() as (client, engine):
        engine.replies = [None]
        request = asyncio.create_task(ask(client, stream=stream))
        while not engine.prompts:
            await asyncio.sleep(0.01)
        if stream:
            await (await request).close()
        request.cancel()
        await asyncio.wait_for(engine.cancelled.wait(), 30)
    assert engine.cancelled.is_set()


@on_a_loop
async def test_in_an_episode_a_retry_is_the_same_call_and_asking_again_is_not():
    async with served(as_episode=True) as (_, engine):
        engine.replies = ["c<|end|>", "d<|end|>"]
        request = ChatRequest(messages=QUESTION)
        engine.chat.start(request, False, None).cancel()
        answers = [await engine.chat.start(request, is_retry, None) for is_retry in (True, False)]
        assert [call.replies[0]["content"] for call in answers] == ["c", "d"]
        assert len(engine.chat.calls()) == 2


def test_the_command_serves_what_transformers_would_write(llama):
    command = [sys.executable, "-m", "surefoot", "serve", llama, "--port", "0", "precision=fp32", "device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            base_url = server.stdout.readline().strip()
            key = server.stdout.readline().strip()
            for wrong in ("any", key[:-1]):
                with pytest.raises(openai.AuthenticationError):
                    openai.OpenAI(base_url=base_url, api_key=wrong).models.list()
            create = openai.OpenAI(base_url=base_url, api_key=key).chat.completions.create
            texts = []
            for options in ({"temperature": 0}, {"seed": 1}, {"seed": 1}, {"seed": 2}):
                texts.append(create(model="m", messages=QUESTION, max_tokens=8, **options).choices[0].message.content)
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0 and base_url.startswith("http://127.0.0.1:")
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    written = load_plain(llama).generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=[2, END])[0]
    new_tokens = np.array(written[len(prompt) :])
    assert texts[0] == tokenizer.decode(new_tokens[~np.isin(new_tokens, [2, END])].tolist())
    assert texts[1] == texts[2] != texts[3]
