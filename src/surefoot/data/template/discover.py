"""Finds out how a chat template writes a turn, by rendering conversations whose texts are markers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from os.path import commonprefix
from typing import Any

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template.render import Renderer, SystemStyle, Tools, ToolStyle
from surefoot.data.template.schemas import JSON_TYPES
from surefoot.errors import InputError
from surefoot.groups import Message
from surefoot.replies import ReasoningFormat, ToolCall

QUESTION, ANSWER, REASONING, RESULT, VALUE = "ZQQUESTION", "ZQANSWER", "ZQREASONING", "ZQRESULT", "ZQVALUE"
INSTRUCTION = "ZQINSTRUCTION"
SYSTEM: Message = {"role": "system", "content": INSTRUCTION}
USER: Message = {"role": "user", "content": QUESTION}
ASSISTANT: Message = {"role": "assistant", "content": ANSWER}
TOOL_RESULT: Message = {"role": "tool", "content": RESULT}
CALL = ToolCall("zqfirst", {"zqkey": VALUE})
OTHER_CALL = ToolCall("zqsecond", {"zqkey": VALUE})
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]|◁[^◁▷\s]{1,40}▷")


@dataclass(frozen=True)
class Ending:
    """How a turn ends."""

    token: str
    """The special token at which the model stops."""
    trailer: str = ""
    """What the template writes after a last turn, and the model does not."""
    gap: str = ""
    """White space before a token that opens the next turn."""
    opens_next_turn: bool = False

    def apply(self, text: str) -> str:
        """Turns a chat template's rendering of a last turn into what the model writes, up to its stop token."""
        text = text.removesuffix(self.trailer)
        return text if text.endswith(self.token) else text + self.gap + self.token


def calling(*calls: ToolCall) -> Message:
    """Returns an assistant's chat message that makes these tool calls."""
    written = []
    for call in calls:
        written.append(
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        )
    return {"role": "assistant", "content": "", "tool_calls": written}


def offering(*calls: ToolCall) -> list[dict[str, Any]]:
    """Returns JSON schemas for the tools that these tool calls use, inferred from their arguments."""
    tools = []
    for call in calls:
        properties = {key: {"type": JSON_TYPES[type(item)], "description": key} for key, item in call.arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": call.name, "description": "A tool.", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


def template_error(what: str, text: str) -> InputError:
    return InputError(
        f"The chat template cannot be understood: {what}. It wrote {text[-400:]!r}. Repair the template, or replace "
        "it, as in template='Q: {prompt}\\nA: {response}'."
    )


def try_render(renderer: Renderer, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
    """Renders a conversation with the chat template, or returns "" if the template refuses it."""
    try:
        return renderer.render(messages, tools, ask)
    except UnusableRow:
        return ""


def find_system_style(renderer: Renderer) -> SystemStyle:
    def text_of(*messages: Message) -> str:
        return try_render(renderer, list(messages), ask=True)

    other = SYSTEM | {"content": RESULT}
    both = text_of(SYSTEM, other, USER)
    before, _, after = text_of(SYSTEM, USER, ASSISTANT, other, USER).partition(ANSWER)
    return SystemStyle(
        first=INSTRUCTION in text_of(SYSTEM, USER),
        second=INSTRUCTION in both and RESULT in both,
        later=INSTRUCTION in before and RESULT in after,
    )


def find_tool_style(renderer: Renderer) -> ToolStyle:
    def render(style: ToolStyle, *messages: Message) -> str:
        return try_render(replace(renderer, style=style), [USER, *messages], offering(OTHER_CALL))

    offers_tools = OTHER_CALL.name in render(ToolStyle(offers_tools=True))
    undescribed = offering(CALL)
    del undescribed[0]["function"]["description"]
    offering_renderer = replace(renderer, style=ToolStyle(offers_tools=True))
    as_text = ToolStyle(
        needs_descriptions=not try_render(offering_renderer, [USER], undescribed),
        alternates=not try_render(renderer, [USER, USER], ask=True),
    )
    for null_content, string_arguments in product((False, True), repeat=2):
        style = replace(as_text, offers_tools=offers_tools, writes_calls=True, writes_results=True)
        style = replace(style, string_arguments=string_arguments, null_content=null_content)
        text = render(style, calling(CALL))
        # A template that prints Python's form of a dict expects JSON text.
        if VALUE not in text or str(CALL.arguments) in text:
            continue
        return replace(
            style,
            writes_results=RESULT in render(style, calling(CALL), TOOL_RESULT),
            parallel_calls=render(style, calling(CALL, OTHER_CALL)).count(VALUE) == 2,
            any_call_id=bool(render(style, calling(CALL._replace(id="call_of_any_length")))),
        )
    return as_text


def find_answer_ending(renderer: Renderer, specials: Sequence[str]) -> Ending:
    eos = renderer.tokenizer.eos_token or ""
    closing = try_render(renderer, [USER, ASSISTANT]).partition(ANSWER)[2]
    following = try_render(renderer, [USER, ASSISTANT, USER]).partition(ANSWER)[2]
    token = _first_special(closing, specials)
    if eos and eos in commonprefix([closing, following]):  # noqa: RUF071
        token = eos  # What comes before it closes the answer, and not the turn.
    if token:
        return Ending(token, trailer=closing.partition(token)[2])
    if not closing.strip() and (ending := _next_header(following, closing, specials)):
        return ending
    return Ending(eos, trailer=closing)


def find_call_ending(renderer: Renderer, specials: Sequence[str], answer_ending: Ending) -> Ending:
    if not renderer.style.writes_calls:
        return answer_ending
    tools = offering(CALL, OTHER_CALL)
    closings = []
    for calls in ([CALL], [CALL, OTHER_CALL]):
        closings.append(try_render(renderer, [USER, calling(*calls)], tools).rpartition(VALUE)[2])
    if any(answer_ending.token in closing for closing in closings):
        return answer_ending
    closing = closings[0]
    if not try_render(renderer, [USER, ASSISTANT]).partition(ANSWER)[2].strip():
        following = try_render(renderer, [USER, calling(CALL), TOOL_RESULT], tools).partition(VALUE)[2]
        body = closing.rstrip()
        return _next_header(following.removeprefix(body), closing[len(body) :], specials) or answer_ending
    for token in specials:
        if closing.rstrip().endswith(token):
            return Ending(token, trailer=closing.rpartition(token)[2])
    return answer_ending


def find_history_ending(renderer: Renderer, specials: Sequence[str], reasoning: ReasoningFormat | None) -> str:
    """Returns the token that a chat template puts after an earlier assistant turn, or "" if it also occurs in turns."""
    following = try_render(renderer, [USER, ASSISTANT, USER]).partition(ANSWER)[2]
    closing = try_render(renderer, [USER, ASSISTANT]).partition(ANSWER)[2]
    token = _first_special(following, specials)
    if token is None or not following.startswith(token) or token in closing or (reasoning and token in reasoning.close):
        return ""
    return token


def _first_special(text: str, specials: Sequence[str]) -> str | None:
    found = [token for token in specials if token in text]
    return min(found, key=lambda token: (text.find(token), -len(token)), default=None)


def _next_header(following: str, trailer: str, specials: Sequence[str]) -> Ending | None:
    """Returns a turn's ending for a chat template with no end token, where the model stops by opening the next turn."""
    token = _first_special(following, specials)
    if token is None or not following.lstrip().startswith(token):
        return None
    return Ending(token, trailer, gap=following.partition(token)[0], opens_next_turn=True)


def find_reasoning(renderer: Renderer, source: str, specials: Sequence[str]) -> ReasoningFormat | None:
    prompt = try_render(renderer, [USER], ask=True)
    head = try_render(renderer, [USER, ASSISTANT]).partition(ANSWER)[0]
    found = _reasoning_from_field(renderer, prompt, head) or _reasoning_from_tags(renderer, source, prompt, head)
    added = prompt.removeprefix(head.rstrip())
    if found or added == prompt or not (tags := TAG.findall(added)):
        return found
    if not added.rstrip().endswith(tags[-1]):
        return None
    # The generation prompt ends in a tag that finished turns lack.
    for closing in _closing_tags(tags[-1]):
        if closing in source or closing in specials or re.fullmatch(r"</[\w:]+>|\[/\w+\]", closing):
            return _with_usual_spacing(tags[-1] + added.rpartition(tags[-1])[2], closing)
    if "/" in tags[-1]:
        return None
    raise template_error(f"its generation prompt opens {tags[-1]}, and nothing shows what closes that", prompt)


def _reasoning_from_field(renderer: Renderer, prompt: str, head: str) -> ReasoningFormat | None:
    thought = {"reasoning_content": REASONING}
    before, found, after = try_render(renderer, [USER, ASSISTANT | thought]).partition(REASONING)
    closing = after.partition(ANSWER)[0] if ANSWER in after else ""
    if not found:  # Some templates keep reasoning only before a call.
        tools = offering(CALL)
        prompt = try_render(renderer, [USER], tools, ask=True)
        call = try_render(renderer, [USER, calling(CALL)], tools).removeprefix(prompt)
        before, found, after = try_render(renderer, [USER, calling(CALL) | thought], tools).partition(REASONING)
        closing = after.removesuffix(call) if after.endswith(call) else ""
    if not closing.strip():
        return None
    if before.startswith(prompt) and before[len(prompt) :].strip():
        opening = before[len(prompt) :]
    else:
        opening = _last_marker(before.partition(QUESTION)[2])
    if not opening.strip():
        return None
    answer_open = head[len(prompt) :] if head.startswith(prompt) else ""
    if answer_open.strip() and closing.endswith(answer_open) and closing.removesuffix(answer_open).strip():
        return ReasoningFormat(opening, closing.removesuffix(answer_open), answer_open)
    return ReasoningFormat(opening, closing)


def _last_marker(text: str) -> str:
    """Returns rendered chat text from its last markup tag on, or only its last line if that is shorter."""
    tags = list(TAG.finditer(text))
    line_start = text.rstrip().rfind("\n") + 1
    return text[max(line_start, tags[-1].start() if tags else 0) :]


def _reasoning_from_tags(renderer: Renderer, source: str, prompt: str, head: str) -> ReasoningFormat | None:
    """Infers reasoning tags such as `<think>` from a chat template that writes an empty block or strips old ones."""
    for closing in dict.fromkeys(TAG.findall(source)):
        opening = closing.replace("/", "", 1)
        if opening == closing:
            continue
        earlier = ASSISTANT | {"content": f"{opening}{REASONING}{closing}{ANSWER}"}
        history = try_render(renderer, [USER, earlier, USER])
        is_cut = ANSWER in history and REASONING not in history
        empty_block = re.compile(rf"{re.escape(opening)}\s*{re.escape(closing)}\s*\Z")
        if is_cut or empty_block.search(prompt) or empty_block.search(head):
            _, opened, spacing = prompt.partition(QUESTION)[2].rpartition(opening)
            return _with_usual_spacing(opening + "\n" * bool(opened and spacing.startswith("\n")), closing)
    return None


def _closing_tags(opening: str) -> list[str]:
    guesses = [re.sub(r"^(<[|｜]?|\[|◁)", r"\1/", opening)]
    for start, end in (("begin", "end"), ("start", "end"), ("BEGIN", "END"), ("START", "END")):
        guesses.append(opening.replace(start, end))
    return [guess for guess in guesses if guess != opening and "/" not in opening]


def _with_usual_spacing(opening: str, closing: str) -> ReasoningFormat:
    if opening.endswith("\n"):
        return ReasoningFormat(opening, f"\n{closing}\n\n")
    return ReasoningFormat(opening, closing)


@dataclass(frozen=True)
class Headers:
    """The markers that identify text that has already been through the chat template."""

    starts: tuple[str, ...]
    """The strings that a rendered conversation may begin with."""
    after_question: str
    has_tags: bool

    def match(self, text: str, bos: str) -> bool:
        text = text.lstrip().removeprefix(bos).lstrip()
        if not (self.after_question and text.startswith(self.starts)):
            return False
        if self.has_tags:
            return self.after_question in text
        return text.rstrip().endswith(self.after_question)  # Plain words may also be worked examples.


def find_headers(renderer: Renderer, bos: str) -> Headers:
    before, _, after = try_render(renderer, [USER], ask=True).partition(QUESTION)
    before = before.lstrip().removeprefix(bos).strip()
    if first := TAG.search(after):
        system = try_render(renderer, [SYSTEM, USER]).partition(INSTRUCTION)[0]
        starts = {before, *TAG.findall(before), *TAG.findall(system)} - {bos, ""}
        starts |= {before.partition(tag)[0] + tag for tag in TAG.findall(before)[:1]}
        return Headers(tuple(sorted(starts)), first[0], has_tags=True)
    return Headers((before,) if before else (), after.strip(), has_tags=False)
