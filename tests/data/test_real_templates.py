"""The chat templates of released models."""

import datetime
import json
import random

import pytest
from real_templates import NAMES, WITH_OWN_TOOLS, WITH_TOOLS, real_tokenizer
from tiny import sequences_of

from surefoot import InputError
from surefoot.data.encode import Encoder
from surefoot.data.rows.shapes import parse_row
from surefoot.data.template import Template, TurnOutline
from surefoot.data.template.discover import calling, offering
from surefoot.replies import ToolCall

DEEPSEEK_END = "<｜end▁of▁sentence｜>"
OPENED = ("\n</think>\n\nA<|im_end|>", "R\n</think>\n\nA<|im_end|>")
WRITTEN = {
    "deepseek_r1_distill": (f"\n</think>\n\nA{DEEPSEEK_END}", f"R\n</think>\n\nA{DEEPSEEK_END}"),
    "deepseekv3": (f"\n</think>\n\nA{DEEPSEEK_END}", f"R\n</think>\n\nA{DEEPSEEK_END}"),
    "gemma3": ("A<end_of_turn>", None),
    "gemma4": ("A<turn|>", "<|channel>thought\nR\n<channel|>A<turn|>"),
    "glm4_7": ("</think>A<|user|>", "R</think>A<|user|>"),
    "glm4moe": ("\n<think></think>\nA<|user|>", "\n<think>R</think>\nA<|user|>"),
    "gptoss": (
        "<|channel|>final<|message|>A<|return|>",
        "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
    ),
    "lfm2": ("A<|im_end|>", None),
    "lfm2_2_5": ("A<|im_end|>", "<think>R</think>A<|im_end|>"),
    "llama3_1": ("A<|eot_id|>", None),
    "llama3_2": ("A<|eot_id|>", None),
    "mistral": (" A</s>", None),
    "mistral_medium_3_5": ("A</s>", "[THINK]R[/THINK]A</s>"),
    "mistral_v3": ("A</s>", None),
    "nemotron_3_nano": ("\n</think>\nA<|im_end|>", "R\n</think>\nA<|im_end|>"),
    "olmo3_instruct": ("A</s>", None),
    "olmo3_think": ("</think>A</s>", "R</think>A</s>"),
    "phi4_mini": ("A<|end|>", None),
    "qwen2_5": ("A<|im_end|>", None),
    "qwen2_5_base": ("A<|im_end|>", None),
    "qwen3": ("<think>\n\n</think>\n\nA<|im_end|>", "<think>\nR\n</think>\n\nA<|im_end|>"),
    "qwen3_5_nothink": ("A<|im_end|>", None),
    "qwen3_5_think": OPENED,
    "qwen3_6": OPENED,
    "qwen3_coder": ("A<|im_end|>", None),
    "qwen3_thinking_2507": OPENED,
}
"""Read from each template: what follows the generation prompt for the answer A, without and with the reasoning R."""
QUESTION = {"role": "user", "content": "Q"}


def encoder_for(public_data, name, **options):
    tokenizer = real_tokenizer(public_data, name)
    return Encoder(Template(tokenizer, **options), len(tokenizer))


def turns_of(encoder, row):
    """For each run of trained tokens: the text before it, and its own."""
    group = encoder.demonstration(parse_row(row, "rows", 1, {}, "demonstrations", "rows"))
    decode = encoder.template.tokenizer.decode
    turns = []
    for own_tokens, loss_mask in sequences_of(group):
        tokens = [*group.prompt, *own_tokens]
        marks = [False] * len(group.prompt) + loss_mask + [False]
        starts = [at for at in range(len(tokens)) if marks[at] and not marks[at - 1]]
        turns += [(decode(tokens[:start]), decode(tokens[start : marks.index(False, start)])) for start in starts]
    return turns


def test_every_template_is_listed(public_data):
    assert sorted(WRITTEN) == NAMES == sorted(path.stem for path in (public_data / "chat_templates").glob("*.jinja"))


@pytest.mark.parametrize("name", WRITTEN)
def test_sft_trains_what_follows_the_generation_prompt(public_data, name):
    encoder = encoder_for(public_data, name)
    tokenizer = encoder.template.tokenizer
    plain, reasoned = WRITTEN[name]
    forms = [({}, plain)] + [({key: "R"}, reasoned or plain) for key in ("reasoning_content", "reasoning", "thinking")]
    for fields, expected in forms:
        answer = {"role": "assistant", "content": "A"}
        given = [QUESTION, answer | fields, QUESTION, answer | fields]
        known = [QUESTION, answer | ({"reasoning_content": "R", "thinking": "R"} if fields else {}), QUESTION]
        prompts = [
            tokenizer.apply_chat_template(known[:at], add_generation_prompt=True, tokenize=False) for at in (1, 3)
        ]
        assert turns_of(encoder, {"messages": given}) == [(prompt, expected) for prompt in prompts]
        assert encoder.template.tokens(expected)[-1] in encoder.template.stop_ids(None)


@pytest.mark.parametrize("name", WRITTEN)
def test_what_is_trained_parses_back(public_data, name):
    encoder = encoder_for(public_data, name)
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]
    for content in ("<think>R</think>A", "<think>\nR\n</think>\n\nA", parts):
        ((prompt, text),) = turns_of(encoder, {"messages": [QUESTION, {"role": "assistant", "content": content}]})
        reply = encoder.template.parse(text.removesuffix(encoder.template.end), prompt)
        has_place = WRITTEN[name][1] or (isinstance(content, str) and name != "qwen3_5_nothink")
        assert (reply.reasoning, reply.answer.strip()) == ("R" if has_place else None, "A")
        assert (prompt + text).count("<think>") <= 1


def random_value(rng, depth=0):
    kinds = ["text", "integer", "number", "boolean"] + ["list", "object"] * (depth < 3)
    match rng.choice(kinds):
        case "text":
            return "".join(rng.choices(["a", "7", " ", "\n", '"', "{", "}", "[", ",", "é", "\\", "=", "<b>"], k=8))
        case "integer":
            return rng.randint(-99, 10**12)
        case "number":
            return rng.uniform(-9, 9)
        case "boolean":
            return rng.random() < 0.5
        case "list":
            return [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return {f"k{index}": random_value(rng, depth + 1) for index in range(rng.randint(0, 3))}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_calls_parse_back(public_data, name):
    template = encoder_for(public_data, name).template
    rng = random.Random(0)
    fixed = {"code": "def f(x):\n    return x['a'], \"b\"\n", "number": 7, "text": "7", "deep": {"a": [{"b": None}]}}
    for arguments in [fixed, *({f"p{at}": random_value(rng) for at in range(rng.randint(0, 4))} for _ in range(30))]:
        calls = [ToolCall("look.up", arguments)]
        if template.writer.renderer.style.parallel_calls:
            calls.append(ToolCall("add", {"a": 1}))
        tools = offering(*calls)
        prompt, text = template.writer.turn([QUESTION], calling(*calls) | {"reasoning_content": "R"}, tools)
        stop = template.writer.call_ending.token
        assert text.endswith(stop) and template.tokens(stop)[0] in template.stop_ids(None)
        assert template.parse(text.removesuffix(stop), prompt, tools).calls == tuple(calls), text


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_cut_off_call_is_an_error_and_prose_is_no_call(public_data, name):
    template = encoder_for(public_data, name).template
    call = ToolCall("add", {"first": "abcdef"})
    text = template.writer.calls_text(call)
    (cut,) = template.parse(text[: text.index("cdef")], "", offering(call)).calls
    assert cut.error.startswith("Error:")
    assert not template.parse('Use add(first=1), which gives {"x": 1}.', "", offering(call)).calls


@pytest.mark.parametrize("name", WITH_OWN_TOOLS)
def test_the_text_between_turns_is_the_templates_own(public_data, name):
    template = encoder_for(public_data, name).template
    calls = [ToolCall("add", {"a": "first"}, "call00001"), ToolCall("negate", {"a": "second"}, "call00002")]
    source = template.source
    if name == "deepseek_r1_distill":  # It writes calls only where content is None, which transformers drops.
        source = source.replace("['content'] is none", "['content'] == ''")
        source = source.replace("['content'] is not none", "['content'] != ''")
    messages = [QUESTION]
    outline = []
    for call in calls:
        arguments = json.dumps(call.arguments) if name.startswith("deepseek") else call.arguments
        result = {"role": "tool", "content": f"result of {call.name}", "tool_call_id": call.id}
        messages += [calling(call._replace(arguments=arguments)), result]
        outline.append(TurnOutline([call], [result["content"]]))
        options = {"tools": offering(*calls), "add_generation_prompt": True, "tokenize": False}
        expected = template.tokenizer.apply_chat_template(messages, chat_template=source, **options)
        value = call.arguments["a"]
        after_value = template.writer.calls_text(call).rpartition(value)[2]
        assert after_value + template.between_turns(outline, offering(*calls)) == expected.rpartition(value)[2]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_sft_on_a_call_offers_the_tool_and_trains_whole_turns(public_data, name):
    encoder = encoder_for(public_data, name)
    call = ToolCall("add", {"a": 2})
    given = {"id": "call_8f3a", "function": {"name": "add", "arguments": '{"a": 2}'}}
    messages = [QUESTION, {"role": "assistant", "content": None, "tool_calls": [given]}]
    messages += [{"role": "tool", "content": "three"}, {"role": "assistant", "content": "A"}]
    tools = [{"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}]
    (prompt, first), (context, second) = turns_of(encoder, {"messages": messages, "tools": tools})
    template = encoder.template
    assert "add" in prompt and "three" in context and "three" not in first + second
    parsed = template.parse(first.removesuffix(template.writer.call_ending.token), prompt, offering(call))
    assert parsed.calls == (call,)
    assert template.parse(second.removesuffix(template.end), context).answer.strip() == "A"


def test_a_template_that_offers_tools_and_writes_no_calls_is_refused_for_tools_alone(public_data):
    template = encoder_for(public_data, "lfm2").template
    template.check_episodes(None, environment=True)
    with pytest.raises(InputError, match=r"does not write calls.*List of tools"):
        template.check_episodes(offering(ToolCall("add", {})), environment=False)


def test_a_tokenizers_own_response_template_reads_what_its_template_does_not_show(public_data):
    tokenizer = real_tokenizer(public_data, "lfm2")
    calls = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"}
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"content": {"close": "<|im_end|>"}, "tool_calls": calls},
    }
    template = Template(tokenizer)
    call = ToolCall("add", {"a": [1, 2]})
    template.check_episodes(offering(call), environment=False)
    assert template.parse("<|tool_call_start|>[add(a=[1, 2])]<|tool_call_end|>", "", offering(call)).calls == (call,)
    assert template.between_turns([TurnOutline([call], ["3"])], offering(call)) == (
        "<|im_end|>\n<|im_start|>tool\n<|tool_response_start|>3<|tool_response_end|><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_a_prompt_that_has_been_through_the_template_is_used_as_it_is(public_data, name):
    encoder = encoder_for(public_data, name)
    prompt = encoder.template.tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False)
    for completion in ("A", "A" + encoder.template.end):
        assert turns_of(encoder, {"prompt": prompt, "completion": completion}) == [(prompt, "A" + encoder.template.end)]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_prefilled_reply_is_continued(public_data, name):
    encoder = encoder_for(public_data, name)
    prompt = [QUESTION, {"role": "assistant", "content": '{"fruit": '}]
    ((asked, whole),) = turns_of(encoder, {"prompt": "Q", "completion": '{"fruit": "plum"}'})
    ((before, trained),) = turns_of(encoder, {"prompt": prompt, "completion": '"plum"}'})
    assert before + trained == asked + whole and trained.startswith('"plum"}')
    example = parse_row({"prompt": prompt}, "rows", 1, {}, "prompts", "rows")
    assert encoder.template.tokenizer.decode(encoder.prompt(example).prompt) == before and example.gold is None


@pytest.mark.parametrize(
    ("name", "prefill", "ending"),
    [
        ("qwen3_5_think", "<think>\nFirst", "assistant\n<think>\nFirst"),
        ("qwen3", "<think>\nFirst", "assistant\n<think>\nFirst"),
        ("qwen2_5", "<think>\nFirst", "assistant\n<think>\nFirst"),
        ("deepseek_r1_distill", "<think>\nFirst", "<｜Assistant｜><think>\nFirst"),
    ],
)
def test_prefilled_reasoning_is_opened_once(public_data, name, prefill, ending):
    encoder = encoder_for(public_data, name)
    example = parse_row({"prompt": [QUESTION, {"role": "assistant", "content": prefill}]}, "", 1, {}, "prompts", "")
    assert encoder.template.tokenizer.decode(encoder.prompt(example).prompt).endswith(ending)


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("qwen3_5_nothink", {"enable_thinking": True}),
        ("glm4moe", {"enable_thinking": False}),
        ("glm4_7", {"enable_thinking": False}),
        ("gemma4", {"enable_thinking": True}),
        ("nemotron_3_nano", {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "high"}),
    ],
)
def test_switches_as_a_setting_and_as_columns(public_data, name, variables):
    plain = encoder_for(public_data, name)
    tokenizer = plain.template.tokenizer
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False, **variables)
    row = {"prompt": "Q", "completion": "A"}
    ((prompt, text),) = turns_of(encoder_for(public_data, name, variables=variables), row)
    assert prompt == expected != turns_of(plain, row)[0][0]
    assert plain.template.parse(text.removesuffix(plain.template.end), prompt).answer.strip() == "A"
    opposite = {key: not value if isinstance(value, bool) else "low" for key, value in variables.items()}
    overruled = encoder_for(public_data, name, variables=opposite)
    as_cells = {key: str(value) for key, value in variables.items()}
    for columns in ({"chat_template_kwargs": variables}, {"chat_template_kwargs": json.dumps(variables)}, as_cells):
        assert turns_of(overruled, row | columns) == [(prompt, text)]


@pytest.mark.parametrize(("name", "printed"), [("llama3_2", "Today Date: 03 Feb 2021\n"), ("gptoss", "2021-02-03\n")])
def test_the_date_is_the_runs(public_data, name, printed):
    encoder = encoder_for(public_data, name, date=datetime.date(2021, 2, 3))
    assert printed in turns_of(encoder, {"prompt": "Q", "completion": "A"})[0][0]
    assert "macro strftime_now" not in encoder.template.tokenizer.chat_template
