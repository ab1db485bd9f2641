"""Templates that no model has, since what a template does must be found by rendering it."""

import pytest
from real_templates import tokenizer_for

from surefoot import InputError
from surefoot.data.template import Template, TurnOutline
from surefoot.data.template.discover import calling, offering
from surefoot.replies import ToolCall

QUESTION = {"role": "user", "content": "Q"}
CALL = ToolCall("find", {"where": "a\nb", "count": 2, "filter": {"tags": ["x", 1.5]}})


def template_with(call="", result="{{ m.content }}", reasoning="", opening="", content="{{ m.content }}", joint=""):
    source = (
        "{% if tools %}<|system|>{{ tools|tojson }}<|stop|>{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}<|result|>" + result + "<|stop|>{% elif m.role != 'assistant' %}"
        "<|user|>{{ m.content }}<|stop|>{% else %}<|bot|>" + reasoning + content
        + "{% for c in m.tool_calls or [] %}{% if not loop.first %}" + joint + "{% endif %}" + call + "{% endfor %}"
        "<|stop|>{% endif %}{% endfor %}{% if add_generation_prompt %}<|bot|>" + opening + "{% endif %}"
    )  # fmt: skip
    return Template(tokenizer_for(source))


CALL_FORMS = {
    "json with other keys": '<|act|>{"tool_name": "{{ c.function.name }}", "input": {{ c.function.arguments|tojson }}}',
    "name as the key": '<|act|>[{"{{ c.function.name }}": {{ c.function.arguments|tojson }}}]<|done|>',
    "arguments as text": "<|act|>{{ c.function.name }}<|with|>{{ c.function.arguments }}<|done|>",
    "attributes": (
        '<invoke name="{{ c.function.name }}">\n{% for k, v in c.function.arguments.items() %}'
        '<arg name="{{ k }}">{{ v if v is string else v|tojson }}</arg>\n{% endfor %}</invoke>'
    ),
    "typed attributes": (
        '<invoke name="{{ c.function.name }}">{% for k, v in c.function.arguments.items() %}'
        '<arg name="{{ k }}" text="{{ v is string }}">{{ v if v is string else v|tojson }}</arg>{% endfor %}</invoke>'
    ),
    "python": (
        "<|act|>{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
        "{{ k }}={{ v|tojson }}{{ ', ' if not loop.last }}{% endfor %})<|done|>"
    ),
}


@pytest.mark.parametrize("form", CALL_FORMS)
def test_calls_are_read_in_the_form_that_is_written(form):
    template = template_with(CALL_FORMS[form], joint=" ")
    calls = (CALL, ToolCall("wait", {}), CALL)
    prompt, text = template.writer.turn([QUESTION], calling(*calls) | {"content": "Looking."}, offering(*calls))
    reply = template.parse(text.removesuffix("<|stop|>"), prompt, offering(*calls))
    assert (reply.answer, reply.calls) == ("Looking.", calls)
    assert template.between_turns([TurnOutline([CALL], ["7"])], offering(CALL)) == "<|stop|><|result|>7<|stop|><|bot|>"


def test_a_result_carries_the_id_of_its_call():
    demands_id = "{% if (ID or '')|length != 9 %}{{ raise_exception('nine characters') }}{% endif %}"
    template = template_with(
        demands_id.replace("ID", "c.id") + '[CALLS][{{ (c.function|tojson)[:-1] }}, "id": "{{ c.id }}"}]',
        demands_id.replace("ID", "m.tool_call_id") + "{{ m.tool_call_id }}:{{ m.content }}",
    )
    template.check_episodes(offering(CALL), environment=False)
    for written, shown in [("Abc123xyz", "Abc123xyz"), ("short", "call00001")]:
        text = f'[CALLS][{{"name": "find", "arguments": {{}}, "id": "{written}"}}]'
        calls = template.parse(text, "", offering(CALL)).calls
        assert f"<|result|>{shown}:7<|stop|>" in template.between_turns([TurnOutline(calls, ["7"])], offering(CALL))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('{"name": "f", "parameters": {"x": 1}}', 1),
        ('[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": {"x": 1}}]', 2),
        ('<think><tool_call>{"name": "g"}</tool_call></think><tool_call>{"name": "f", "arguments": {"x": 1}}', 1),
        ('<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', 1),
        ('The answer is {"x": 1}.', 0),
    ],
)
def test_the_usual_json_forms_are_read_where_a_template_has_no_tools(text, count):
    template = Template(tokenizer_for(None), dialogue=True)
    assert template.parse(text, "", offering(CALL)).calls == (ToolCall("f", {"x": 1}),) * count


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"opening": "<reason>\n"}, "R\n</reason>\n\nA<|stop|>"),
        ({"opening": "Step by step.\n<think>"}, "R</think>A<|stop|>"),
        ({"opening": "<|begin_of_thought|>{# <|end_of_thought|> #}"}, "R<|end_of_thought|>A<|stop|>"),
        ({"content": "{{ m.content.split('◁/think▷')[-1] }}"}, "◁think▷R◁/think▷A<|stop|>"),
        ({"reasoning": "{% if m.reasoning %}Plan: {{ m.reasoning }}\nReply: {% endif %}"}, "Plan: R\nReply: A<|stop|>"),
    ],
)
def test_reasoning_is_written_and_read_between_the_templates_markers(parts, expected):
    template = template_with(**parts)
    prompt, text = template.writer.turn(
        [QUESTION], {"role": "assistant", "content": "A", "reasoning_content": "R"}, None
    )
    reply = template.parse(text.removesuffix("<|stop|>"), prompt)
    assert (text, reply.reasoning, reply.answer.strip()) == (expected, "R", "A")
    assert template.parse(text.partition("R")[0] + "R 4", prompt).answer == ""


def test_markers_around_every_answer_are_trained_and_are_no_part_of_the_answer():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "<|reply|>{{ m.content }}<|replied|>{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    template = Template(tokenizer_for(source))
    prompt, text = template.writer.turn([QUESTION], {"role": "assistant", "content": "A"}, None)
    assert text == "<|reply|>A<|replied|></s>" and template.parse(text.removesuffix("</s>"), prompt).answer == "A"


def test_what_cannot_be_understood_is_refused_with_its_text():
    with pytest.raises(InputError, match=r"opens <\|ponder\|>.*<\|bot\|><\|ponder\|>"):
        template_with(opening="<|ponder|>")
    with pytest.raises(InputError, match=r"leaves out the assistant's reply.*<\|bot\|><\|stop\|>"):
        template_with(content="").writer.turn([QUESTION], {"role": "assistant", "content": "A"}, None)
    positional = "{{ c.function.name }}: {{ c.function.arguments.values()|join(' ') }}"
    with pytest.raises(InputError, match=r"cannot be read back.*run_job: if a < 2"):
        template_with(positional).check_episodes(offering(CALL), environment=False)
    first_question_only = (
        "{{ messages[0].content }}{% for m in messages[1:] if m.role != 'user' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(InputError, match="leaves out what the model is told"):
        Template(tokenizer_for(first_question_only)).check_episodes(None, environment=True)


def test_switches_that_cannot_work_are_named(caplog):
    source = template_with().source
    Template(tokenizer_for(source), variables={"enable_thinking": False})
    assert "chat_template_kwargs.enable_thinking has no effect" in caplog.text
    with pytest.raises(InputError, match=r"chat_template_kwargs\.tokenize"):
        Template(tokenizer_for(source), variables={"tokenize": True})
