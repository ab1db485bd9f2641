"""Writes an assistant's turn as the model must write it after its generation prompt.

That is often not how the template writes a finished turn: it may open the reasoning only when it asks, drop the
reasoning afterwards, or leave the end token to the next turn.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import discover
from surefoot.data.template.discover import (
    ANSWER,
    ASSISTANT,
    CALL,
    USER,
    Ending,
    Headers,
    calling,
    offering,
    template_error,
    try_render,
)
from surefoot.data.template.render import IMAGE, Renderer, Tools, ToolStyle
from surefoot.groups import Message
from surefoot.replies import THINK, ReasoningFormat, ToolCall


@dataclass(frozen=True)
class TurnWriter:
    renderer: Renderer
    answer_ending: Ending
    call_ending: Ending
    history_end: str
    reasoning: ReasoningFormat | None
    answer_wrapping: tuple[str, str]
    """Text that the template puts around every answer, inside the turn."""
    headers: Headers
    bos: str
    """The BOS token that every conversation starts with, or "" if there is none."""
    writes_answers: bool
    hides_calls: bool
    """Whether the template offers tools in its own words, but never shows how the model calls one."""

    @classmethod
    def discover(cls, renderer: Renderer, source: str, specials: Sequence[str]) -> "TurnWriter":
        renderer = replace(renderer, system=discover.find_system_style(renderer))
        renderer = replace(renderer, style=discover.find_tool_style(renderer))
        answer_ending = discover.find_answer_ending(renderer, specials)
        reasoning = discover.find_reasoning(renderer, source, specials)
        prompt = try_render(renderer, [USER], ask=True)
        head, answer, closing = answer_ending.apply(renderer.render([USER, ASSISTANT])).partition(ANSWER)
        opening = head[len(prompt) :] if head.startswith(prompt) else ""
        if reasoning:
            opening = reasoning.parse(opening, prompt).answer
        bos = renderer.tokenizer.bos_token or ""
        if not prompt.lstrip().startswith(bos):
            bos = ""
        offer = try_render(replace(renderer, style=ToolStyle(offers_tools=True)), [USER], offering(CALL))
        hides_calls = not renderer.style.writes_calls and CALL.name in offer and "<tool_call>" not in offer
        if hides_calls:
            results = replace(renderer, style=ToolStyle(writes_results=True))
            writes_results = discover.RESULT in try_render(results, [USER, ASSISTANT, discover.TOOL_RESULT])
            style = ToolStyle(offers_tools=True, needs_descriptions=renderer.style.needs_descriptions)
            renderer = replace(renderer, style=replace(style, writes_results=writes_results))
        return cls(
            renderer=renderer,
            answer_ending=answer_ending,
            call_ending=discover.find_call_ending(renderer, specials, answer_ending),
            history_end=discover.find_history_ending(renderer, specials, reasoning),
            reasoning=reasoning,
            answer_wrapping=(opening.strip(), closing.removesuffix(answer_ending.token).strip()),
            headers=discover.find_headers(renderer, bos),
            bos=bos,
            writes_answers=bool(answer),
            hides_calls=hides_calls,
        )

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """Renders messages with the chat template's generation prompt. Already templated text is used as it is."""
        if self.is_templated(messages, tools):
            text = messages[0]["content"].replace(IMAGE, self.renderer.image_tag)
            return text if text.lstrip().startswith(self.bos) else self.bos + text
        return self.rendered_prompt(messages, tools)

    def rendered_prompt(self, messages: list[Message], tools: Tools) -> str:
        """Renders messages with the chat template's generation prompt, even if their text looks templated already."""
        return self.renderer.render(self._in_own_form(messages), tools, ask=True)

    def is_formatted(self, text: str) -> bool:
        """Returns whether raw text has chat formatting of its own, so that its control tokens are meant as such."""
        start = text.lstrip()
        if start.startswith(self.headers.starts) or discover.TAG.match(start):
            return True
        return text.rstrip().endswith(self.renderer.control.closers)

    def is_templated(self, messages: list[Message], tools: Tools) -> bool:
        last = messages[-1]
        if not (self.headers.starts or self.headers.after_question):  # The template adds nothing to a prompt.
            return len(messages) == 1 and last["role"] == "user" and not tools and self._is_raw(last["content"])
        if last["role"] != "user" or not self.headers.match(last["content"], self.bos):
            return False
        if any(message["role"] == "assistant" for message in messages):
            return False  # A user who quotes the template, in a conversation that has not been through it.
        if len(messages) > 1 or any(tool["function"]["name"] not in last["content"] for tool in tools or ()):
            raise UnusableRow("its prompt has been through the chat template already, so nothing can be added to it")
        return True

    def _is_raw(self, prompt: str) -> bool:
        return self.renderer.control.in_messages.occur_in(prompt) and self.is_formatted(prompt)

    def conversation(self, messages: list[Message], tools: Tools) -> str:
        """Renders a finished conversation, as a reward model reads it."""
        self._check_writes(messages)
        if len(messages) == 2 and self.is_templated(messages[:1], tools):
            closing = self.renderer.render([USER, ASSISTANT]).partition(ANSWER)[2]
            return self.prompt(messages[:1], tools) + self._raw_reply(messages[1]["content"]) + closing
        return self.renderer.render(self._in_own_form(messages), tools)

    def turn(self, history: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """Returns the prompt before `message`, and the text that the model should then write, up to its stop token."""
        self._check_writes([message])
        before = self.prompt(history, tools)
        if self.is_templated(history, tools):
            if message.get("reasoning_content") or message.get("tool_calls"):
                return before, self._composed(before, self.renderer.control.as_text(message), tools)
            content = message["content"].rstrip()
            if self.call_ending != self.answer_ending and content.endswith(self.call_ending.token):
                return before, self._raw_reply(content.removesuffix(self.call_ending.token)) + self.call_ending.token
            return before, self._raw_reply(message["content"]) + self.answer_ending.token
        message = self.renderer.control.as_text(message)
        *history, message = self._in_own_form([*history, message])
        if self.reasoning and self.reasoning.is_closed(before):
            message = self._split_reasoning(message)[1]  # With thinking switched off, the model writes none.
        full = self.renderer.render([*history, message], tools)
        if full.startswith(before):
            written = self._ending(message).apply(full[len(before) :])
            if self._has_right_reasoning(before, written, message):
                return before, written
        return before, self._composed(before, message, tools)

    def prefilled(self, history: list[Message], message: Message, tools: Tools) -> str:
        """Returns the prompt for a model that is to go on from the middle of `message`."""
        before, written = self.turn(history, message | {"content": message["content"] + ANSWER}, tools)
        if ANSWER not in written:
            raise UnusableRow("the chat template leaves out its prefilled reply")
        return before + written.rpartition(ANSWER)[0]

    def own_words(self, message: Message, tools: Tools) -> str:
        """Renders an assistant's chat turn that has no reasoning, without its role header and its stop token."""
        head = self.renderer.render([USER, ASSISTANT], tools).partition(ANSWER)[0]
        if self.reasoning:
            head = head.removesuffix(self.reasoning.answer_open)
        head = head.rstrip().removesuffix(self.answer_wrapping[0]) if self.answer_wrapping[0] else head
        full = self.renderer.render([USER, message], tools)
        if not full.startswith(head):
            head = head.rstrip()
        if not full.startswith(head):
            head = self.renderer.render([USER], tools, ask=True)
        if not full.startswith(head):
            raise template_error("where a turn begins depends on what is in it", full)
        ending = self._ending(message)
        return ending.apply(full[len(head) :]).removesuffix(ending.token).removesuffix(ending.gap)

    def calls_text(self, *calls: ToolCall) -> str:
        message = calling(*calls)
        self._check_writes([message])
        return self.own_words(message, offering(*calls))

    def _ending(self, message: Message) -> Ending:
        return self.call_ending if message.get("tool_calls") else self.answer_ending

    def _check_writes(self, messages: list[Message]) -> None:
        if not self.writes_answers:
            raise template_error(
                f"it leaves out the assistant's reply {ANSWER!r}", self.renderer.render([USER, ASSISTANT])
            )
        if self.hides_calls and any(message.get("tool_calls") for message in messages):
            text = self.renderer.render([USER], offering(CALL), ask=True)
            raise template_error(
                "it offers tools, but does not write calls, so the model's form of a call is unknown", text
            )

    def _raw_reply(self, content: str) -> str:
        """Returns the reply to an already chat-templated prompt, with control tokens escaped and no end token."""
        control = self.renderer.control
        return control.in_raw_replies.marked(control.without_own_end(content))

    def _in_own_form(self, messages: list[Message]) -> list[Message]:
        """Moves reasoning in `<think>` tags to `reasoning_content`, if the template has other markers for it."""
        if self.reasoning is None or self.reasoning.close.strip() == THINK.close:
            return messages
        converted = []
        for message in messages:
            if message["role"] == "assistant" and THINK.close in message["content"]:
                reply = THINK.parse(message["content"])
                message = message | {"content": reply.answer, "reasoning_content": reply.reasoning}
            converted.append(message)
        return converted

    def _has_right_reasoning(self, before: str, written: str, message: Message) -> bool:
        """Whether a rendered assistant turn keeps the message's reasoning, if any, and opens and closes it once."""
        form = self.reasoning or THINK
        if form.is_open(before) and (
            form.close.strip() not in written or written.lstrip().startswith(form.open.strip())
        ):
            return False
        wanted = form.parse(message["content"]).reasoning
        if self.reasoning:
            wanted = wanted or message.get("reasoning_content")
        if THINK.open in message["content"] and THINK.close not in message["content"]:
            return written.lstrip().startswith(message["content"].strip())
        return not wanted or bool(form.parse(written, before).reasoning)

    def _split_reasoning(self, message: Message) -> tuple[str, Message]:
        """Splits a message into its reasoning, up to the closing marker and with the row's spacing, and the rest."""
        form = self.reasoning or THINK
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        inline = re.match(rf"(.*{re.escape(form.close.strip())}\s*)(.*)", message["content"], re.DOTALL)
        if inline:
            return inline[1].lstrip().removeprefix(form.open.strip()).lstrip("\n"), bare | {"content": inline[2]}
        if reasoning := message.get("reasoning_content"):
            return reasoning.strip() + form.close, bare
        return "", bare

    def _composed(self, before: str, message: Message, tools: Tools) -> str:
        """Builds an assistant turn's text from its parts, if the chat template's does not follow its own prompt."""
        form = self.reasoning or THINK
        ending = self._ending(message)
        opened = form.is_open(before)
        content = message["content"].lstrip()
        if content.startswith(THINK.open) and THINK.close not in content:  # Prefilled, or cut off.
            opening = "" if opened else form.open
            return opening + content.removeprefix(THINK.open).lstrip("\n") + ending.token
        reasoning, bare = self._split_reasoning(message)
        words = self.own_words(bare, tools) + ending.gap + ending.token
        if opened:
            block = reasoning or form.close
        elif reasoning and not form.is_closed(before):
            block = form.open + reasoning
        else:
            block = ""
        if block.endswith("\n"):
            words = words.lstrip("\n")
        return block + words
