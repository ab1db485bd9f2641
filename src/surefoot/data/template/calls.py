"""Chooses how a template's tool calls are read: by the first parser that reads back what the template writes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template.discover import offering, template_error
from surefoot.data.template.json_calls import WriteCalls, learn_json_calls, malformed
from surefoot.data.template.keyed_calls import learn_keyed_calls
from surefoot.data.template.render import Tools
from surefoot.errors import first_line
from surefoot.replies import ToolCall

_AWKWARD_CALL = ToolCall(
    "run_job",
    {
        "code": 'if a < 2:\n    print("x", [1, 2])',
        "count": 3,
        "digits": "42",
        "options": {"depth": [1, 2.5, {"deep": "b, c"}], "on": True},
    },
)
_PLAIN_CALL = ToolCall("get_time", {})


class CallParser(Protocol):
    def parse(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """Splits a reply, which has no reasoning, into the text outside the tool calls and the calls."""


@dataclass(frozen=True)
class ResponseTemplateCalls:
    """transformers' parser, for a tokenizer that comes with a `response_template`."""

    tokenizer: Any

    def parse(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        try:
            message = self.tokenizer.parse_response(text, prefix="", tools=tools)
            functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
            calls = [ToolCall(function["name"], dict(function.get("arguments") or {})) for function in functions]
        except (ValueError, KeyError, TypeError) as error:
            return "", [malformed(f"the tool call cannot be read ({first_line(error)})")]
        return message.get("content") or "", calls


def choose_call_parser(write: WriteCalls, parallel: bool, tokenizer: Any) -> CallParser:
    candidates: list[CallParser | None] = []
    with suppress(UnusableRow):
        candidates.append(learn_json_calls(write, parallel))
        candidates.append(learn_keyed_calls(write, parallel))
    if getattr(tokenizer, "response_template", None):
        candidates.append(ResponseTemplateCalls(tokenizer))
    turns = [[_AWKWARD_CALL], [_PLAIN_CALL]]
    if parallel:
        turns.append([_PLAIN_CALL, _AWKWARD_CALL, _PLAIN_CALL])
    try:
        texts = [write(*calls) for calls in turns]
    except UnusableRow as reason:
        raise template_error("it cannot write a tool call with nested arguments", str(reason)) from None
    tools = offering(_AWKWARD_CALL, _PLAIN_CALL)
    for parser in filter(None, candidates):
        read = [[call._replace(id=None) for call in parser.parse(text, tools)[1]] for text in texts]
        if read == turns:
            return parser
    raise template_error("its tool calls cannot be read back", texts[0])
