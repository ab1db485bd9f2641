"""The data that moves through a run. Every method trains on a prompt with some completions: a `Group`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from surefoot.replies import ParsedReply

if TYPE_CHECKING:  # Reward workers import this module and must start quickly.
    from numpy import ndarray

Message = dict[str, Any]
"""A chat turn as transformers' templates take it: `role`, `content`, and perhaps `tool_calls` and
`reasoning_content`. An assistant's turn with `train: False` carries no loss."""


@dataclass(frozen=True, slots=True)
class Reply:
    """An answer that a data file supplies."""

    content: str | list[Message]
    """One assistant turn as text, or the turns that follow the prompt."""
    score: float = 0.0
    """Higher is better; equal scores are a tie."""


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a data set as it was understood, before any tokenizer."""

    prompt: str | list[Message] | None
    """None for plain text, which is then the only reply."""
    replies: tuple[Reply, ...] = ()
    """Best first."""
    gold: Any = None
    """What a grader checks against: an answer, accepted answers, or tests."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """The row's own columns, for reward functions."""
    source: str = ""
    """The name that metrics are grouped by: the row's `data_source`, or else the data set's name."""
    file: str = ""
    line: int = 0
    """From 1: the line of a text file, or the row number of any other."""
    tools: list[dict[str, Any]] | None = None
    images: tuple[Any, ...] = ()
    train_history: bool = False
    """Whether SFT also trains the assistant turns inside the prompt."""
    prefilled: bool = False
    """Whether the prompt's last turn is the start of the reply, which the model goes on with."""
    template_variables: Mapping[str, Any] | None = None
    """The row's own `chat_template_kwargs`."""

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class Score:
    """What one reward made of one completion.

    No value with status `ok` means that the reward does not apply to the row. No value with another status means
    that the grader failed. A value with status `timeout` means that the answer itself ran too long.
    """

    value: float | None
    status: Literal["ok", "timeout", "error"] = "ok"
    detail: str = ""
    extras: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Picture:
    """An image, which is opened only when a model needs it, and its place in a sequence."""

    source: Any
    tokens: ndarray
    """The placeholders and markers that stand for it."""
    start: int = 0
    """Counted from the start of the prompt."""


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    tokens: ndarray
    trained: ndarray
    """Which tokens carry loss. User turns and tool output do not."""
    stop: Literal["end", "length", "nonfinite"] = "end"
    text: str = ""
    reward: float | None = None
    """The weighted sum of `scores`, or a supplied reply's score. None when it could not be graded."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    columns: Mapping[str, ndarray] = field(default_factory=dict)
    """One number per trained token: `sampler`, `old` and `reference` log-probs, `value`, `advantage`, `target`."""
    pictures: tuple[Picture, ...] = ()
    turns: tuple[Message, ...] = ()
    """If it has several: what the model wrote and what it was told, as text."""
    reply: ParsedReply | None = None
    """Its `text`, parsed."""

    @property
    def actions(self) -> int:
        return int(self.trained.sum())

    def with_columns(self, **columns: ndarray) -> Completion:
        return replace(self, columns={**self.columns, **columns})


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    example: Example
    prompt: ndarray
    completions: tuple[Completion, ...] = ()
    pictures: tuple[Picture, ...] = ()
    """Those in the prompt."""
    state: bytes | None = None
    """The environment as its completions find it."""

    def with_completions(self, completions: Iterable[Completion]) -> Group:
        return replace(self, completions=tuple(completions))


class Prompted(Protocol):
    @property
    def prompt(self) -> ndarray: ...
    @property
    def pictures(self) -> Sequence[Picture]: ...


def common_opening(first: Prompted, second: Prompted) -> int:
    """Tokens that both prompts begin with, such as a system prompt. Each keeps its pictures and its last token."""
    starts = [picture.start for picture in (*first.pictures, *second.pictures)]
    most = max(0, min(len(first.prompt) - 1, len(second.prompt) - 1, *starts))
    differs = first.prompt[:most] != second.prompt[:most]
    return int(differs.argmax()) if differs.any() else most


def completions_of(groups: Sequence[Group]) -> Iterator[Completion]:
    return (completion for group in groups for completion in group.completions)


def keep_completions(groups: Sequence[Group], keep: Callable[[Completion], bool]) -> list[Group]:
    """The groups with only the completions to keep, and without those that have none left."""
    thinned = (group.with_completions(filter(keep, group.completions)) for group in groups)
    return [group for group in thinned if group.completions]
