"""Turns a request's `response_format` and forced `tool_choice` into the grammar of its reply."""

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import Template
from surefoot.data.template.render import Tools
from surefoot.errors import InputError
from surefoot.replies import THINK
from surefoot.rollout.server.call_grammar import call_grammar
from surefoot.rollout.server.lark import Lark
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json
from surefoot.sampling.grammar import Grammar, vocabulary_of

_SPACE = r"(/[ \n]{1,2}/)?"


def grammar_for(request: ChatRequest, tools: Tools, template: Template, prompt_end: str) -> Grammar | None:
    """Returns the grammar of a request's reply, or None if it is free. Any reasoning before the answer stays free."""
    schema = request.answer_schema
    functions, is_forced = _callable(request.tool_choice, tools)
    if schema is None and not is_forced:
        return None
    vocabulary = vocabulary_of(template.tokenizer)
    lark = Lark(vocabulary.specials)
    parameter = "tool_choice" if is_forced else "response_format"
    try:
        call_id = f"c{len(request.messages):08d}"  # Some templates have the model write one.
        endings = [f"{_SPACE} {call_grammar(lark, template, function, call_id)}" for function in functions]
        if schema is not None and not is_forced:
            endings.append(_answer(lark, template, prompt_end, schema))
        stops = lark.either(f"<[{index}]>" for index in sorted(template.stop_ids(None)))
        return vocabulary.compiled(
            lark.text(f"{_reasoning(lark, template, prompt_end)} {lark.either(endings)} {stops}")
        )
    except (ValueError, TypeError, AttributeError, InputError, UnusableRow) as error:
        reason = " ".join(str(error).split())[:300]
        raise ApiError(400, f"{parameter} cannot be enforced: {reason}", "invalid_value", parameter) from None


def _callable(choice: str | Json | None, tools: Tools) -> tuple[list[Json], bool]:
    """Returns the functions that a reply may call, and whether it must call one."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools or ()}
    if choice in (None, "auto", "none"):
        return list(functions.values()) * (choice != "none"), False
    names = list(functions)
    if isinstance(choice, dict):
        named = choice.get("function", choice)
        names = [str(named.get("name"))] if choice.get("type") == "function" and isinstance(named, dict) else []
    if not names or not functions.keys() >= set(names):
        message = "tool_choice must be auto, none, required or one function, and `tools` must offer what it asks for."
        raise ApiError(400, message, "invalid_value", "tool_choice")
    return [functions[name] for name in names], True


def _reasoning(lark: Lark, template: Template, prompt_end: str) -> str:
    form = template.writer.reasoning or THINK
    if form.is_closed(prompt_end) or not (template.writer.reasoning or form.is_open(prompt_end)):
        return ""
    thought = f"{lark.until(form.close.strip())} {_SPACE}"
    if form.is_open(prompt_end):
        return thought
    return f"({lark.literal(form.open.rstrip())} {thought})?"


def _answer(lark: Lark, template: Template, prompt_end: str, schema: Json) -> str:
    before, after = template.writer.answer_wrapping
    form = template.writer.reasoning
    if form and not form.is_closed(prompt_end):
        before = form.answer_open + before
    return f"{lark.literal(before)} {lark.json(schema)} {lark.literal(after)}"
