"""A tokenizer with its chat template: what the model sees, what it should write, and how to read what it wrote."""

import copy
import datetime
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from surefoot.data.image_processor import ImageProcessor
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import discover, from_text
from surefoot.data.template.calls import CallParser, ResponseTemplateCalls, choose_call_parser
from surefoot.data.template.control import find_control_tokens
from surefoot.data.template.defaults import Source, with_defaults, without_defaults
from surefoot.data.template.discover import (
    ANSWER,
    ASSISTANT,
    CALL,
    QUESTION,
    USER,
    VALUE,
    calling,
    offering,
    template_error,
)
from surefoot.data.template.render import IMAGE, Renderer, Tools
from surefoot.data.template.spelling import MARK, MarkedTextTokenizer, Spellings
from surefoot.data.template.turns import TurnWriter
from surefoot.errors import InputError, log
from surefoot.groups import ImageSpan, Message
from surefoot.replies import THINK, ParsedReply, ToolCall

_PROMPT_END_TOKENS = 64
_RESERVED = re.compile(
    r"messages|conversations?|strftime_now|raise_exception|namespace|dict|range|self|kwargs|.*_token"
)


class TurnOutline(NamedTuple):
    """One of an episode's turns, as far as the tokens between turns can depend on it."""

    calls: Sequence[ToolCall]
    observations: Sequence[str]


class Template:
    def __init__(
        self,
        tokenizer: Any,
        text: str | None = None,
        dialogue: bool = False,
        closes: bool = True,
        image_processor: ImageProcessor | None = None,
        variables: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
        model_stops: Collection[int] = (),
    ) -> None:
        """Wraps a tokenizer's chat template, or `text` in its place. With neither, it uses `DIALOGUE` or `PLAIN`.

        The result becomes the tokenizer's own template, so that it is saved with the model. Unless it `closes`, it
        puts no end token after a reply. `model_stops` are the stop tokens of the model's generation config.
        """
        self.tokenizer = tokenizer
        self._marked_text_tokenizer = MarkedTextTokenizer(tokenizer)
        self.teacher_stops: frozenset[int] = frozenset()
        """The tokens with which a teacher ends a turn, if they are not the model's own. The sampler stops there too."""
        self.image_processor = image_processor
        self.bos = self._leading_tokens()
        """What the tokenizer puts before any text."""
        self.specials = sorted(filter(str.strip, {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}))
        takes_parts = bool(image_processor and tokenizer.chat_template and not text)
        if text or not tokenizer.chat_template:
            text = text or (from_text.DIALOGUE if dialogue else from_text.PLAIN)
            tokenizer.chat_template = from_text.as_jinja(
                text, "".join(tokenizer.convert_ids_to_tokens(self.bos)), closes
            )
        tokenizer.chat_template = without_defaults(tokenizer.chat_template)
        self.source = str(tokenizer.chat_template)
        self.fields = from_text.fields_of(self.source)
        """The columns that a text template names."""
        self._words = set(re.findall(r"\w+", self.source))
        self._arguments = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
        self._check_variables(variables or {})
        renderer = Renderer(
            tokenizer, dict(variables or {}), date, image_processor.tag if image_processor else "", takes_parts
        )
        try:
            renderer.render([USER, ASSISTANT])
        except UnusableRow as error:
            fix = "Check chat_template_kwargs, or give" if variables else "Give"
            raise InputError(f"The model has a broken template: {error}. {fix} your own with template=.") from None
        self.writer = TurnWriter.discover(renderer, self.source, self.specials)
        stop_ids = [index for index in self.stop_ids(list(model_stops)) if index < len(tokenizer)]
        stops = set(tokenizer.convert_ids_to_tokens(stop_ids)).intersection(self.specials)
        self.control = find_control_tokens(self.writer, self.source, self.specials, stops)
        self.writer = replace(self.writer, renderer=replace(self.writer.renderer, control=self.control))

    def _leading_tokens(self) -> list[int]:
        marked = self.tokenizer("a")["input_ids"]
        plain = self.tokens("a")
        return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for name in variables:
            if self.is_reserved(name):
                raise InputError(f"chat_template_kwargs.{name} is filled in by surefoot or transformers. Remove it.")
            if not self.reads(name):
                log.warning(f"chat_template_kwargs.{name} has no effect: the chat template never reads it.")

    def is_reserved(self, name: str) -> bool:
        return name in self._arguments or bool(_RESERVED.fullmatch(name))

    def reads(self, name: str) -> bool:
        """Whether the chat template mentions a variable of this name, and a caller may pass it."""
        return name in self._words and not self.is_reserved(name)

    def for_other_programs(self, system: str | None) -> Source:
        """Returns the chat template to save, in which `system` and the run's variables are the defaults."""
        return with_defaults(self.tokenizer.chat_template, self.writer.renderer, system)

    def with_variables(self, variables: Mapping[str, Any]) -> "Template":
        """Returns a copy of the chat template that renders with these Jinja variables, such as one row's."""
        if not variables:
            return self
        switched = copy.copy(self)
        renderer = replace(self.writer.renderer, variables={**self.writer.renderer.variables, **variables})
        switched.writer = replace(self.writer, renderer=renderer)
        return switched

    def keeping(self, tokens: Collection[str]) -> "Template":
        """Returns a copy of the chat template in which these special `tokens`, spelt in a message, are not escaped."""
        if self.control.in_messages.tokens.isdisjoint(tokens):
            return self
        kept = copy.copy(self)
        kept.control = replace(self.control, in_messages=Spellings(self.control.in_messages.tokens.difference(tokens)))
        kept.writer = replace(self.writer, renderer=replace(self.writer.renderer, control=kept.control))
        return kept

    def sampled_specials(self, tokens: np.ndarray) -> list[str]:
        """Returns the special tokens, other than stop tokens, that occur among a reply's sampled token ids."""
        inside = set(tokens.tolist()) - self.stop_ids(None)
        return [token for index, token in self._specials_by_id.items() if index in inside]

    @cached_property
    def _specials_by_id(self) -> dict[int, str]:
        return dict(zip(self.tokenizer.convert_tokens_to_ids(self.specials), self.specials, strict=True))

    @property
    def end(self) -> str:
        """The chat template's token that ends an assistant's answer."""
        return self.writer.answer_ending.token

    def stop_ids(self, configured: int | Sequence[int] | None) -> frozenset[int]:
        ids = [configured] if isinstance(configured, int) else list(configured or ())
        ends = list(filter(None, (self.end, self.writer.call_ending.token, self.writer.history_end)))
        ids += [*self.tokenizer.convert_tokens_to_ids(ends), self.tokenizer.eos_token_id, *self.teacher_stops]
        return frozenset(each for each in ids if each is not None)

    def answer_stop_ids(self) -> frozenset[int]:
        """Returns the ids of the tokens that end an answer, without a stop token that awaits a tool's result."""
        return frozenset(self.tokenizer.convert_tokens_to_ids(list(self.control.closers))) | self.teacher_stops

    def decode(self, tokens: list[int]) -> str:
        """Decodes tokens to the exact text that the model wrote."""
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def tokens(self, text: str, images: Sequence[ImageSpan] = ()) -> list[int]:
        """Tokenises rendered text, with each image's tokens in place. The tokenizer adds no special token."""
        if not (images and self.image_processor):
            if MARK in text:
                return self._marked_text_tokenizer.tokens(text)
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens, *others = map(self.tokens, text.split(self.image_processor.tag))
        if len(others) > len(images):
            raise UnusableRow(f"its text holds the model's own image marker {self.image_processor.tag}")
        for image, after in zip(images, others, strict=False):
            tokens += image.tokens.tolist() + after
        return tokens

    def observation_tokens(self, text: str) -> list[int]:
        """Returns the tokens of a tool's or an environment's answer, in which nothing becomes a control token."""
        return self.tokens(self.control.in_tool_text.marked(text))

    def sanitized(self, text: str) -> str:
        """Returns a program's output without the characters that a tokenizer or a template would misread."""
        return text.replace(IMAGE, "").encode(errors="replace").decode()

    def prompt_end(self, prompt: np.ndarray) -> str:
        """Decodes the last tokens of a prompt, which show whether it opens the reasoning."""
        return self.tokenizer.decode(prompt[-_PROMPT_END_TOKENS:].tolist())

    def parse(self, text: str, prompt: str, tools: Tools = None) -> ParsedReply:
        """Parses a model's reply to `prompt` into reasoning and answer, and into tool calls if there are `tools`."""
        reply = (self.writer.reasoning or THINK).parse(text, prompt)
        if tools and (parser := self._call_parser_if_any):
            answer, calls = parser.parse(reply.answer, tools)
            if calls:
                return replace(reply, answer=answer.strip(), calls=tuple(calls))
        before, after = self.writer.answer_wrapping
        if before or after:
            return replace(reply, answer=reply.answer.strip().removeprefix(before).removesuffix(after).strip())
        return reply

    @cached_property
    def call_parser(self) -> CallParser:
        """The parser for the chat template's format of tool calls. Raises InputError if they cannot be parsed."""
        if self.writer.hides_calls and getattr(self.tokenizer, "response_template", None):
            return ResponseTemplateCalls(self.tokenizer)
        return choose_call_parser(self.writer.calls_text, self.writer.renderer.style.parallel_calls, self.tokenizer)

    @cached_property
    def _call_parser_if_any(self) -> CallParser | None:
        """Returns the parser of tool calls, or None if the template's calls cannot be parsed."""
        try:
            return self.call_parser
        except InputError:
            return None

    def between_turns(self, outline: Sequence[TurnOutline], tools: Tools) -> str:
        """Returns the chat template's text between the model's last turn and the end of the next generation prompt.

        It begins with the template's end token for that turn. Markers stand in for all that the model wrote.
        """
        messages = [USER]
        for turn in outline[:-1]:
            messages.append(self._stand_in(turn.calls, "a"))
            messages += _observed(turn._replace(observations=["a"] * len(turn.observations)))
        messages.append(self._stand_in(outline[-1].calls, "a"))
        observed = self.control.in_tool_text.marked(_observed(outline[-1]))  # An environment's, too.
        try:
            return self.after_turn([*messages, *observed], len(messages) - 1, tools)
        except UnusableRow as reason:
            raise InputError(f"An observation cannot be shown to the model: {reason}.") from None

    def after_turn(self, messages: list[Message], index: int, tools: Tools) -> str:
        """Returns the rendered chat that follows the assistant's words at `index`, to append to their sampled tokens.

        It renders the marker `VALUE` in place of those words. Raises UnusableRow or InputError if that fails.
        """
        earlier = self.writer.renderer.arranged(messages[: index + 1])
        messages = self.writer.renderer.arranged(messages)
        if messages[: len(earlier)] != earlier:
            raise UnusableRow("the chat template moves a later message before the end of a turn")
        calls = [ToolCall(call["function"]["name"], {}, call["id"]) for call in earlier[-1].get("tool_calls", ())]
        stand_in = self._stand_in(calls, VALUE)
        text = self.writer.rendered_prompt([*earlier[:-1], stand_in, *messages[len(earlier) :]], tools)
        closing = self.writer.own_words(stand_in, tools).partition(VALUE)[2]
        _, marker, following = text.partition(VALUE)
        for written in (closing, closing.rstrip()):
            if marker and following.startswith(written):
                return following.removeprefix(written)
        raise template_error("it writes a turn differently once another follows it", text)

    def _stand_in(self, calls: Sequence[ToolCall], mark: str) -> Message:
        if not calls:
            return {"role": "assistant", "content": mark}
        if not self.writer.renderer.style.parallel_calls:
            calls = calls[-1:]
        outlined = []
        for call in calls:
            # Results may repeat a call's name and id, which the model wrote.
            name = self.sanitized(call.name[:64]).replace(VALUE, "")
            call_id = call.id and self.sanitized(str(call.id)[:64]).replace(VALUE, "")
            outlined.append(ToolCall(name, {"a": "a"}, call_id))
        outlined[-1] = outlined[-1]._replace(arguments={"a": mark})
        return calling(*outlined)

    def check_episodes(self, tools: Tools, environment: bool) -> None:
        """Refuses, before any sampling, a chat template that would lose tool calls or environment observations."""
        kinds: list[list[ToolCall]] = [[]] if environment else []
        if tools:
            self.call_parser  # noqa: B018
            kinds.append([CALL])
        for calls in kinds:
            text = self.between_turns([TurnOutline(calls, [ANSWER])] * 2, tools)
            if ANSWER not in text:
                raise template_error("it leaves out what the model is told between its turns", text)

    def describe(self) -> str:
        """Describes how the template writes turns, reasoning and tools, for `inspect` and `check`."""
        writer = self.writer
        prompt = discover.try_render(writer.renderer, [USER], ask=True)
        found = [f"a question is followed by {prompt.partition(QUESTION)[2]!r}", f"a turn ends with {self.end!r}"]
        if writer.reasoning is None:
            found.append("it has no place for reasoning")
        else:
            state = ", and the generation prompt opens it" if writer.reasoning.is_open(prompt) else ""
            if writer.reasoning.is_closed(prompt):
                state = ", and the generation prompt closes it, so thinking is off"
            found.append(f"reasoning stands between {writer.reasoning.open!r} and {writer.reasoning.close!r}{state}")
        return "; ".join([*found, self._describe_calls()])

    def _describe_calls(self) -> str:
        if self._call_parser_if_any is None:
            return "its tool calls cannot be read, so it cannot be used with `tools`"
        if self.writer.hides_calls:
            return "tool calls are read by the tokenizer's response_template"
        call = ToolCall("name", {"key": "value"})
        example = self.writer.calls_text(call).strip() + self.writer.call_ending.token
        between = self.between_turns([TurnOutline([call], ["result"])], offering(call))
        own = "a call is" if self.writer.renderer.style.writes_calls else "it has no tools, so a call is written as"
        return f"{own} {example!r}, and is followed by {between.removeprefix(self.writer.call_ending.token)!r}"


def _observed(turn: TurnOutline) -> list[Message]:
    role = "tool" if turn.calls else "user"
    return [{"role": role, "content": text} for text in turn.observations]
