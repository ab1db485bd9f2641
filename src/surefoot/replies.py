"""A model's reply, parsed into reasoning, answer and tool calls. Reward processes import this, so it stays light."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None
    error: str | None = None
    """Why the call could not be read. The model is told this in place of a result."""


@dataclass(frozen=True, slots=True)
class ParsedReply:
    answer: str
    """The text outside reasoning and calls. It is empty if the reasoning never ended."""
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    text: str = ""
    """The whole reply, with its reasoning in `<think>` tags whatever the template's own markers are."""


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The markers around reasoning, each with the white space that the template writes beside it."""

    open: str
    close: str
    answer_open: str = ""
    """The marker that starts the answer, in formats that have a channel for it."""

    def is_open(self, prompt: str) -> bool:
        """Returns whether the prompt leaves the reasoning open, so that the reply starts inside it."""
        return prompt.rstrip().endswith(self.open.strip())

    def is_closed(self, prompt: str) -> bool:
        """Returns whether the prompt has already ended the reasoning, as it does when thinking is switched off."""
        return prompt.rstrip().endswith((self.answer_open or self.close).strip())

    def occurs_in(self, text: str) -> bool:
        markers = (self.open.strip(), self.close.strip(), self.answer_open.strip())
        return any(marker and marker in text for marker in markers)

    def parse(self, text: str, prompt: str = "") -> ParsedReply:
        """Splits reasoning from answer at the last closing marker, since a model may think more than once."""
        opening = self.open.strip()
        closing = self.close.strip()
        if self.is_open(prompt):
            text = opening + text
        elif not self.occurs_in(text) and self != THINK:
            return THINK.parse(text, prompt)
        tagged = text.replace(opening, THINK.open).replace(closing, THINK.close)
        if self.answer_open:
            tagged = tagged.replace(self.answer_open.strip(), "")
        reasoning, closed, answer = tagged.rpartition(THINK.close)
        if THINK.open in answer:
            return ParsedReply("", tagged.replace(THINK.open, "", 1).strip(), text=tagged)
        if not closed:
            return ParsedReply(answer, text=tagged)
        return ParsedReply(answer.lstrip("\n"), reasoning.replace(THINK.open, "", 1).strip(), text=tagged)


THINK = ReasoningFormat("<think>", "</think>")
"""The usual tags, which data sets and prompts ask for even where the template has no reasoning."""
HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")


def parse_without_template(text: str) -> ParsedReply:
    """Parses a saved response whose prompt is unknown. A lone closing tag means the prompt opened the reasoning."""
    if HARMONY.occurs_in(text):
        return HARMONY.parse(text.removesuffix("<|return|>"))
    if THINK.close in text and THINK.open not in text:
        return THINK.parse(text, prompt=THINK.open)
    return THINK.parse(text)
