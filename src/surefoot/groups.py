"""The data that moves through a run. Every method trains on a prompt with some trajectories: a `Group`."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from surefoot.replies import ParsedReply

if TYPE_CHECKING:  # Reward workers import this module and must start quickly.
    from numpy import ndarray

Message = dict[str, Any]
"""A chat turn as transformers' templates take it: `role`, `content`, and perhaps `tool_calls` and
`reasoning_content`. An assistant's turn with `train: False` carries no loss."""


SKETCHED = 2
"""The first trajectories of a group, whose sketches are compared with other groups'."""
SKETCH_SIZE = 16
_ODD = 0x9E3779B97F4A7C15

Key = tuple[int, int]
"""Identifies a trajectory as (group index, sibling index)."""
Failure = Literal["failed", "excused"]
"""The kind of a failed attempt. An excused failure is known to be no fault of the reply."""


@dataclass(frozen=True, slots=True)
class Reply:
    """An answer that a data file supplies."""

    content: str | list[Message]
    """One assistant turn as text, or the turns that follow the prompt."""
    score: float = 0.0
    """The reply's preference score. Higher is better, and equal scores are a tie."""

    @property
    def turns(self) -> list[Message]:
        if isinstance(self.content, str):
            return [{"role": "assistant", "content": self.content}]
        return list(self.content)


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a data set as it was understood, before any tokenizer."""

    prompt: str | list[Message] | None
    """The prompt, as text or turns. It is None for a row of plain text, which is then the only reply."""
    replies: tuple[Reply, ...] = ()
    """The replies that the row supplies, best first."""
    gold: Any = None
    """What a grader checks against: an answer, accepted answers, or tests."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """The row's own columns, for reward functions."""
    source: str = ""
    """The name that metrics are grouped by: the row's `data_source`, or else the data set's name."""
    file: str = ""
    line: int = 0
    """The line in a text file, or the row number in any other, counted from 1."""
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
    that the attempt has failed. A value with status `timeout` means that the answer itself ran too long.
    """

    value: float | None
    status: Literal["ok", "timeout", "error"] = "ok"
    detail: str = ""
    extras: Mapping[str, float] = field(default_factory=dict)
    excused: bool = False
    """Whether the failure is known to be no fault of the reply, as a judge's outage is."""

    @property
    def has_failed(self) -> bool:
        return self.value is None and self.status != "ok"


@dataclass(frozen=True, slots=True, eq=False)
class ImageSpan:
    """An image, which is opened only when a model needs it, and its place in a sequence."""

    source: Any
    tokens: ndarray
    """The placeholder and marker tokens that stand for the image."""
    identity: bytes
    """A digest of the image's content. Caches outlive a source, whose address or path a new image may then take."""
    start: int = 0
    """The image's offset, counted from the start of the prompt through the trajectory's `tokens`."""


class Fork(NamedTuple):
    """A place where a trajectory branches: the token at `start` follows the one at `parent`, not its neighbour."""

    start: int
    parent: int
    """The index of the token that the branch follows, or -1 for the prompt's last token."""


class Leaf(NamedTuple):
    """A root-to-leaf sequence of a trajectory, without the prompt."""

    length: int
    shared: int = 0
    """The length of the prefix that this leaf shares with the leaf before it."""


class TurnReward(NamedTuple):
    """One of the model's turns, and what the environment gave for it."""

    num_tokens: int
    reward: float


class ColumnStats(NamedTuple):
    mean: float
    variance: float
    low: float
    high: float


class TrajectorySummary(NamedTuple):
    """What every worker knows of a trajectory's tokens, although only one holds them."""

    leaves: tuple[Leaf, ...]
    num_loss_tokens: int
    num_turns: int
    """The number of the model's turns, or 0 for a single reply."""
    is_empty: bool
    advantage: ColumnStats | None
    forked_calls: int | None = None
    sketch: tuple[int, ...] = ()
    """The trajectory's `sketch`, which only a stub keeps here."""


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """One episode or supplied reply: a tree of tokens under its group's prompt. A single reply has no forks.

    A token is stored once, and so is trained once, however many branches pass through it.
    """

    tokens: ndarray  # [tokens]
    """The token ids in the order of writing. An agent's branches are sorted, since their order may be chance."""
    loss_mask: ndarray  # [tokens]
    """Which tokens carry loss. User turns and tool output do not."""
    stop: Literal["end", "length", "nonfinite"] = "end"
    """Whether it ended by itself, reached the length limit, or overflowed."""
    text: str = ""
    """The sampled text of the last turn."""
    reward: float | None = None
    """The weighted sum of `scores`, what a failed attempt is worth, or a supplied reply's score. None leaves it out."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    """Each reward's score, by the reward's name."""
    columns: Mapping[str, ndarray] = field(default_factory=dict)
    """One number per loss token: `sampler`, `old` and `reference` log-probs, `num_kept` under top-k or top-p,
    `value`, `advantage` and `target`. Under a grammar, `allowed` has each token's mask, or None."""
    images: tuple[ImageSpan, ...] = ()
    turns: tuple[Message, ...] = ()
    """The text of a multi-turn episode: what the model wrote and what it was told."""
    messages: tuple[Message, ...] = ()
    """The turns of an episode with tools or an environment, with reasoning and calls parsed out of the text."""
    reply: ParsedReply | None = None
    """The last turn's `text`, parsed into reasoning, answer and tool calls."""
    forks: tuple[Fork, ...] = ()
    tokens_prefilled: int = 0
    """The number of tokens that the engine prefilled for this trajectory, not counting prefix cache hits."""
    tool_failures: int = 0
    """The number of tool calls whose process crashed, or ran out of time or memory."""
    observations_cut: int = 0
    """The number of observations that lost their middle to `turns.observation_tokens`."""
    turn_rewards: tuple[TurnReward, ...] = ()
    call_lengths: tuple[int, ...] = ()
    """The number of loss tokens in each reply that an agent was given, in the order of `tokens`."""
    forked_calls: int | None = None
    """The number of an agent's calls, besides the first, whose history did not continue an earlier call."""
    failure: Failure | None = None
    """The kind of failure, if the attempt crashed, timed out or met a limit before it was graded."""
    stand_ins: Mapping[str, float] = field(default_factory=dict)
    """By the reward's name, the values that count in place of those in `scores` after a failure."""
    stub_summary: TrajectorySummary | None = None
    """The summary that replaces tokens, columns and text on the workers that do not hold them."""

    @property
    def reward_values(self) -> dict[str, float]:
        """The trajectory's value for each reward that applies, by name, with any stand-in for a failed one."""
        values = {name: self.stand_ins.get(name, score.value) for name, score in self.scores.items()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def is_remote(self) -> bool:
        return self.stub_summary is not None

    @property
    def num_tokens(self) -> int:
        if self.stub_summary:
            return sum(leaf.length - leaf.shared for leaf in self.stub_summary.leaves)
        return len(self.tokens)

    @property
    def num_loss_tokens(self) -> int:
        if self.stub_summary:
            return self.stub_summary.num_loss_tokens
        return int(self.loss_mask.sum())

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        """The length of each root-to-leaf sequence of the token tree, and of its prefix shared with the one before."""
        if self.stub_summary:
            return self.stub_summary.leaves
        if not self.forks:
            return (Leaf(len(self.tokens)),)
        paths = self.paths()
        leaves = [Leaf(len(paths[0]))]
        for previous, path in pairwise(paths):
            leaves.append(Leaf(len(path), common_prefix_len(previous, path)))
        return tuple(leaves)

    def paths(self) -> list[ndarray]:
        """Returns each root-to-leaf sequence as indices into `tokens`, in depth-first order."""
        import numpy as np

        if not self.forks:
            return [np.arange(len(self.tokens))]
        runs = [Fork(0, -1), *self.forks]
        starts = [run.start for run in runs]
        ends = [*starts[1:], len(self.tokens)]
        paths: list[ndarray] = []
        for run, end in zip(runs, ends, strict=True):
            path = np.arange(run.start, end)
            if run.parent >= 0:
                parents_path = paths[bisect_right(starts, run.parent) - 1]
                path = np.concatenate([parents_path[parents_path <= run.parent], path])
            paths.append(path)
        parents = {fork.parent for fork in self.forks}
        leaves = [path for path, end in zip(paths, ends, strict=True) if end - 1 not in parents]
        return sorted(leaves, key=lambda path: path.astype(">i8").tobytes())

    def images_along(self, path: ndarray, prompt_len: int) -> list[ImageSpan]:
        """Returns the images on one root-to-leaf path of a trajectory, each with its start in that sequence."""
        found = []
        for image in self.images:
            depth = int(path.searchsorted(image.start - prompt_len))
            if depth < len(path) and path[depth] == image.start - prompt_len:
                found.append(replace(image, start=prompt_len + depth))
        return found

    @property
    def summary(self) -> TrajectorySummary:
        if self.stub_summary:
            return self.stub_summary
        stats = None
        if "advantage" in self.columns:
            column = self.columns["advantage"]
            stats = ColumnStats(float(column.mean()), float(column.var()), float(column.min()), float(column.max()))
        num_turns = len(self.call_lengths) or sum(turn["role"] == "assistant" for turn in self.turns)
        # An agent's last reply may be only a call.
        has_spoken = any(turn["content"].strip() or turn.get("tool_calls") for turn in self.turns[-1:])
        is_empty = not (self.text.strip() or has_spoken)
        return TrajectorySummary(self.leaves, self.num_loss_tokens, num_turns, is_empty, stats, self.forked_calls)

    @property
    def sketch(self) -> tuple[int, ...]:
        """A MinHash of the pairs of neighbouring tokens that the model wrote. Two agree as far as they overlap."""
        import numpy as np

        if self.stub_summary:
            return self.stub_summary.sketch
        tokens = self.tokens[self.loss_mask].astype(np.uint64) + 1  # [tokens]
        pairs = tokens << 32  # [tokens]
        pairs[1:] |= tokens[:-1]
        salts = np.arange(SKETCH_SIZE, dtype=np.uint64)[:, None] * _ODD
        hashes = (pairs + salts) * _ODD  # [SKETCH_SIZE, tokens]
        hashes = (hashes ^ hashes >> 32) * _ODD
        return tuple(hashes.min(1, initial=2**64 - 1).tolist())

    def with_columns(self, **columns: ndarray) -> Trajectory:
        return replace(self, columns={**self.columns, **columns})


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """A row and its trajectories. It is immutable, stays on the host, and is never tokenised again."""

    example: Example
    """The row as it was understood. `example.row` has its columns, and `example.gold` its answer."""
    prompt: ndarray  # [tokens]
    """The token ids that all of its trajectories begin with."""
    trajectories: tuple[Trajectory, ...] = ()
    """The prompt's sampled trajectories, or its supplied replies."""
    images: tuple[ImageSpan, ...] = ()
    """The images in the prompt."""
    environment_state: bytes | None = None
    """The environment's reset that each of its episodes starts from, pickled."""
    owner: int | None = None
    """The rank that holds its trajectories' tokens, or None if every worker does."""
    hinted: Group | None = None
    """The prompt as the teacher is shown it, if that differs from the student's."""
    given: Group | None = None
    """The row with its own reply, where distillation may train on that in place of samples."""
    max_tokens: int | None = None
    """The length limit of the step that began it, where it may be trained in a later one."""

    def with_trajectories(self, trajectories: Iterable[Trajectory]) -> Group:
        """Returns a copy of the group with other trajectories."""
        return replace(self, trajectories=tuple(trajectories))

    def as_teacher_sees(self) -> Group:
        if self.hinted is None:
            return self
        shift = len(self.hinted.prompt) - len(self.prompt)
        trajectories = []
        for trajectory in self.trajectories:
            images = tuple(replace(image, start=image.start + shift) for image in trajectory.images)
            trajectories.append(replace(trajectory, images=images))
        return replace(self.hinted, trajectories=tuple(trajectories), owner=self.owner)


def common_prefix_len(first: ndarray, second: ndarray) -> int:
    most = min(len(first), len(second))
    differs = first[:most] != second[:most]
    if differs.any():
        return int(differs.argmax())
    return most


def trajectories_of(groups: Sequence[Group]) -> Iterator[Trajectory]:
    for group in groups:
        yield from group.trajectories


def loss_tokens_of(groups: Sequence[Group]) -> int:
    return sum(trajectory.num_loss_tokens for trajectory in trajectories_of(groups))


def filter_trajectories(groups: Sequence[Group], keep: Callable[[Trajectory], bool]) -> list[Group]:
    """Returns the groups with only the trajectories that `keep` accepts, and drops groups that have none left."""
    filtered = [group.with_trajectories(filter(keep, group.trajectories)) for group in groups]
    return [group for group in filtered if group.trajectories]


def map_trajectories(groups: Sequence[Group], change: Callable[[Trajectory], Trajectory]) -> list[Group]:
    return [group.with_trajectories(map(change, group.trajectories)) for group in groups]
