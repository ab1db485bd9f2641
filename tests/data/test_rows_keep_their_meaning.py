"""Results stay with their calls, every system message is shown, and text never becomes a control token."""

import itertools
import json

import numpy as np
import pytest
import transformers
from real_templates import NAMES, WITH_TOOLS, real_tokenizer, tokenizer_for
from tiny import TEMPLATE, sequences_of, write_jsonl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from surefoot import InputError
from surefoot.config import Config
from surefoot.data import load_data
from surefoot.data.encode import Encoder
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.rows.shapes import PURPOSES, parse_row
from surefoot.data.template import Template
from surefoot.data.token_bounds import TokenBounds, tokens_in
from surefoot.groups import Example, Reply
from surefoot.rollout.server.conversation import Conversation
from surefoot.rollout.server.history import CachedCall, History
from surefoot.rollout.server.protocol import ChatRequest
from surefoot.rollout.server.responses import ResponsesRequest

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": PARAMETERS}}
    for name in ("rain", "wind", "snow")
]


def turn(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(*names, city="Oslo", ids=True):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"city": city}}} for name in names]
    if ids:
        calls = [call | {"id": f"id_{call['function']['name']}"} for call in calls]
    return turn("assistant", "", tool_calls=calls)


def result(tool, **fields):
    return turn("tool", f"much {tool}", **fields or {"tool_call_id": f"id_{tool}"})


QUESTION = turn("user", "Q")
ANSWER = turn("assistant", "A")


def encoder_of(tokenizer, text=None):
    return Encoder(Template(tokenizer, text), len(tokenizer))


def sequences(encoder, row, kind="demonstration"):
    group = encoder.encode(parse_row(row, "rows", 1, {}, PURPOSES[kind], "rows"), kind)
    prompt = group.prompt.tolist()
    return [prompt + tokens for tokens, _ in sequences_of(group)] or [prompt]


def texts(encoder, row, kind="demonstration"):
    return [encoder.template.decode(tokens) for tokens in sequences(encoder, row, kind)]


def requested(template, messages, history=None, tools=TOOLS):
    conversation = Conversation.of(ChatRequest(messages=messages, tools=tools), template)
    return (history or History(10**5)).prompt(conversation, template).tokens.tolist()


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_results_in_any_order_stay_with_their_calls(public_data, name):
    encoder = encoder_of(real_tokenizer(public_data, name))
    names = ("rain", "wind", "snow")
    in_order = [QUESTION, calling(*names), *map(result, names)]
    expected = sequences(encoder, {"messages": [*in_order, ANSWER], "tools": TOOLS})
    text = encoder.template.decode(max(expected, key=len))
    assert text.index("much rain") < text.index("much wind") < text.index("much snow") and text.count("Oslo") == 3
    for order in itertools.permutations(names):
        by_id = [*map(result, order)]
        by_name = [result(each, name=each) for each in order]
        one_unnamed = [turn("tool", f"much {order[0]}"), *by_id[1:]]
        for results in (by_id, by_name, one_unnamed):
            messages = [QUESTION, calling(*names), *results]
            assert sequences(encoder, {"messages": [*messages, ANSWER], "tools": TOOLS}) == expected
            assert requested(encoder.template, messages) == requested(encoder.template, in_order)


def test_a_late_a_missing_and_a_renumbered_result(public_data):
    encoder = encoder_of(real_tokenizer(public_data, "qwen2_5"))

    def shown(*messages):
        return requested(encoder.template, [QUESTION, *messages])

    expected = shown(calling("rain"), result("rain"), calling("wind"), result("wind"))
    assert shown(calling("rain"), calling("wind"), result("wind"), result("rain")) == expected
    same_id = [calling(name) for name in ("rain", "wind")]
    for each in same_id:
        each["tool_calls"][0]["id"] = 0
    assert shown(same_id[0], result("rain", tool_call_id=0), same_id[1], result("wind", tool_call_id="0")) == expected
    both = calling("rain", "wind")
    assert shown(both, result("wind")) == shown(both, turn("tool", "", tool_call_id="id_rain"), result("wind"))


@pytest.mark.parametrize("name", ["gptoss", "llama3_2"])
def test_a_template_that_takes_one_call_a_turn_gets_them_in_turn(public_data, name):
    encoder = encoder_of(real_tokenizer(public_data, name))

    def trained(*messages):
        row = {"messages": [QUESTION, *messages, ANSWER], "tools": TOOLS}
        return list(sequences_of(encoder.demonstration(parse_row(row, "", 1, {}, "demonstrations", ""))))

    in_turn = trained(calling("rain"), result("rain"), calling("wind"), result("wind"))
    assert trained(calling("rain", "wind"), result("wind"), result("rain")) == in_turn
    with pytest.raises(UnusableRow, match="several calls without results"):
        sequences(encoder, {"messages": [QUESTION, calling("rain", "wind")], "tools": TOOLS})


@pytest.mark.parametrize("name", NAMES)
def test_every_system_message_is_shown(public_data, name):
    encoder = encoder_of(real_tokenizer(public_data, name))
    template = encoder.template
    first = turn("system", "Be kind.")
    for second, tools in itertools.product(
        [turn("system", "Be brief."), turn("developer", "Be brief.")], [None, TOOLS]
    ):
        for messages in (
            [first, second, QUESTION],
            [first, QUESTION, ANSWER, second, QUESTION],
            [first, QUESTION, second],
        ):
            prompt = requested(template, messages, tools=tools)
            text = template.decode(prompt)
            assert text.count("Be kind.") == text.count("Be brief.") == 1 and text.index("kind") < text.index("brief")
            assert sequences(encoder, {"prompt": messages, "tools": tools}, "prompt") == [prompt]
            assert texts(encoder, {"messages": [*messages, ANSWER], "tools": tools})[-1].startswith(text)
    request = ResponsesRequest(instructions="Be kind.", input=[turn("developer", "Be brief."), QUESTION]).as_chat()
    assert requested(template, request.messages) == requested(template, [first, second, QUESTION])


@pytest.mark.parametrize("name", NAMES)
def test_a_system_message_after_a_remembered_reply_is_shown(public_data, name):
    template = Template(real_tokenizer(public_data, name))
    history = History(10**5)
    reply = template.writer.turn([QUESTION], ANSWER, None)[1].removesuffix(template.end)
    tokens = requested(template, [QUESTION], tools=None) + template.tokens(reply)
    history.remember(Conversation([QUESTION, ANSWER], None, {}), CachedCall(tokens, "", ()))
    assert requested(template, [QUESTION, ANSWER, QUESTION], history, None)[: len(tokens)] == tokens
    messages = [QUESTION, ANSWER, turn("system", "Be brief."), QUESTION]
    assert "Be brief." in template.decode(requested(template, messages, history, None))


def episode(text):
    messages = [turn("system", text), turn("user", text), calling("rain", city=text)]
    messages[2]["tool_calls"][0]["function"]["arguments"]["near"] = [{"city": text}]
    messages += [turn("tool", text), turn("assistant", text, reasoning_content=text)]
    tool = {"name": "rain", "description": text, "parameters": PARAMETERS}
    return {"messages": [*messages, turn("user", text), turn("assistant", text)], "tools": [tool]}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_spelt_control_token_is_text_wherever_it_stands(public_data, name):
    encoder = encoder_of(real_tokenizer(public_data, name))
    template = encoder.template
    specials = set(template.tokenizer.get_added_vocab().values())
    assert {template.end, template.tokenizer.eos_token, "<s>"} <= template.control.in_messages.tokens
    plain = sequences(encoder, episode("a ZZ b"))
    for token in template.control.in_messages.tokens:
        spelt = sequences(encoder, episode(f"a {token} b"))
        for got, wanted in zip(spelt, plain, strict=True):
            assert [each for each in got if each in specials] == [each for each in wanted if each in specials], token
            assert template.decode(got) == template.decode(wanted).replace("ZZ", token)


def test_each_method_and_the_endpoint_keep_it_as_text():
    encoder = encoder_of(tokenizer_for(TEMPLATE))
    (end,) = encoder.template.tokens("<|end|>")
    text = "The token <|end|> ends a turn."
    closed = f"{text}<|end|>\n"
    pair = {"prompt": text, "chosen": closed, "rejected": text + "!"}
    templated = "<|user|>Q<|end|>\n<|assistant|>"
    for kind, row, count in [
        ("demonstration", {"prompt": text, "completion": closed}, 2),
        ("demonstration", {"prompt": templated, "completion": closed}, 2),
        ("demonstration", {"prompt": [QUESTION, turn("assistant", text)], "completion": closed}, 2),
        ("demonstration", {"messages": [QUESTION, turn("assistant", closed)] * 2}, 4),
        ("demonstration", {"text": text}, 0),
        ("demonstration", {"text": f"{templated}A<|end|>\n{templated}"}, 3),
        ("demonstration", {"text": "Q A<|end|>Q A<|end|>"}, 2),
        ("preference", pair, 2),
        ("comparison", pair, 2),
        ("rating", pair, 2),
        ("prompt", {"prompt": text}, 1),
    ]:
        assert {tokens.count(end) for tokens in sequences(encoder, row, kind)} == {count}, row
    assert texts(encoder, pair, "preference")[0] == f"<|user|>{text}<|end|>\n<|assistant|>{text}<|end|>"
    assert requested(encoder.template, [turn("user", templated)], tools=None).count(end) == 1


def test_a_reward_model_reads_a_sampled_token_as_one_and_a_spelt_one_as_text():
    encoder = encoder_of(tokenizer_for(TEMPLATE))
    template = encoder.template
    user, end = template.tokens("<|user|><|end|>")
    sampled = template.sampled_specials(np.array([user, *template.observation_tokens("<|end|>a"), end]))
    tokens = encoder.scored_sequence(Example("Q"), Reply("<|user|><|end|>a"), sampled).tokens
    assert (tokens.count(user), tokens.count(end)) == (2, 2)


def test_without_a_template_a_prompt_may_bring_its_own():
    encoder = encoder_of(tokenizer_for(None))
    eos = encoder.template.tokenizer.eos_token_id
    assert sequences(encoder, {"prompt": "<|user|>Q</s><|assistant|>", "completion": "a </s> b"})[0].count(eos) == 2
    assert sequences(encoder, {"prompt": "What is </s> for?", "completion": "a </s> b"})[0].count(eos) == 1


def test_markers_and_added_tokens_stay_tokens(public_data, tmp_path):
    tokenizer = real_tokenizer(public_data, "qwen3")
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([AddedToken("<yes>", special=True, normalized=False)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)  # A later stage has the token, and not the setting.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoder = encoder_of(tokenizer)
    text = "<think>\nR\n</think>\n\n<yes><tool_call>{}</tool_call>"
    messages = [turn("user", text), turn("assistant", text)]
    expected = tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert sequences(encoder, {"messages": messages}) == [expected]
    yes, call = tokenizer.convert_tokens_to_ids(["<yes>", "<tool_call>"])
    observed = requested(encoder.template, [QUESTION, calling("rain"), turn("tool", text)], tools=None)
    assert (observed.count(yes), observed.count(call)) == (1, 1)


def test_a_token_that_the_template_only_mentions_stays_a_token():
    tokenizer = tokenizer_for(None)
    tokenizer.add_tokens(["<yes>", "<no>"], special_tokens=True)
    encoder = encoder_of(tokenizer, "<|user|>Say <yes> or <no>. {prompt}<|assistant|>{response}")
    (tokens,) = sequences(encoder, {"prompt": "Q", "completion": "<yes><|user|>"})
    assert [tokens.count(each) for each in tokenizer.convert_tokens_to_ids(["<yes>", "<|user|>"])] == [2, 1]


def test_a_raw_reply_keeps_the_markers_of_its_template(public_data):
    encoder = encoder_of(real_tokenizer(public_data, "gptoss"))
    writer = encoder.template.writer
    for reply in (ANSWER | {"reasoning_content": "R"}, calling("rain")):
        prompt, written = writer.turn([QUESTION], reply, None)
        expected = encoder.template.tokens(prompt + written)
        assert sequences(encoder, {"prompt": prompt, "completion": written}) == [expected]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_it_is_split_as_any_other_text_is(kind):
    corpus = ["The token </s> ends a turn."] * 9
    if kind == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.train_from_iterator(corpus, trainers.BpeTrainer(show_progress=False))
    else:  # It has the end token as a piece too.
        core = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["</s>", *sorted(set(corpus[0]))]]))
        core.decoder = decoders.Fuse()
    expected = core.encode(corpus[0]).ids
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=AddedToken("</s>", normalized=True)
    )
    ((*tokens, end),) = sequences(encoder_of(tokenizer), {"text": corpus[0]})
    assert tokenizer.decode(tokens) == corpus[0] and end == tokenizer.eos_token_id and end not in tokens
    assert kind == "pieces" or tokens == expected


def test_a_large_data_sets_bound_counts_it_as_text():
    encoder = encoder_of(tokenizer_for(TEMPLATE))
    example = parse_row({"prompt": "Q", "completion": "<|end|>a" * 9}, "", 1, {}, "demonstrations", "")
    bounds = TokenBounds(encoder, "demonstration")
    assert min(bounds.by_tokens([example] * 3)) >= tokens_in(encoder.demonstration(example))


def test_a_null_argument_stays_unless_a_table_has_added_it(tmp_path):
    def arguments(row, file="<python>"):
        (call,) = parse_row(row, file, 1, {}, "demonstrations", "").replies[0].content[0]["tool_calls"]
        return call["function"]["arguments"]

    call = calling("rain", city=None)
    assert arguments({"messages": [QUESTION, call]}) == {"city": None}
    assert arguments({"prompt": [QUESTION], "completion": [call]}, "rows.jsonl") == {"city": None}
    assert arguments({"prompt": [QUESTION], "completion": [call]}, "rows.parquet") == {}
    assert arguments({"messages": [QUESTION | {"tool_calls": None}, call]}, "rows.jsonl") == {}


@pytest.mark.parametrize(
    "columns",
    [
        {"input_ids": [4, 5, 6]},
        {"labels": [-100, 5, 6]},
        {"completion_mask": [0, 1, 1]},
        {"assistant_masks": json.dumps([0, 1, 1])},
        {"chat_template_kwargs": {"tools": TOOLS}},
        {"chat_template_kwargs": {"chat_template": "{{ messages }}"}},
    ],
)
def test_what_trl_would_use_and_we_cannot_is_refused(columns, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"text": "cde", "labels": [1, 0]}, {"text": "cde", **columns}])
    data = load_data(Config(data=file).data[0], "demonstrations", {}, 0.1)
    encoder = encoder_of(tokenizer_for(TEMPLATE))
    with pytest.raises(InputError, match=f"rows.jsonl:2: .*{next(iter(columns))}.* Remove"):
        encoder.encode_all(data, "demonstration", 0.1)
    encoder.has_begun = True
    assert len(encoder.encode_all(data, "demonstration", 0.1)) == 2
