"""What a reward is given, and what it must be able to do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from surefoot.groups import Example, Message, Score, Trajectory
from surefoot.replies import ParsedReply, parse_without_template


@dataclass(frozen=True)
class Sample:
    example: Example
    completion: str
    tokens: tuple[int, ...] = ()
    finished: bool = True
    """Whether the completion ended by itself."""
    max_tokens: int | None = None
    rendered_prompt: str | None = None
    """The prompt as the model saw it, chat template included."""
    turns: tuple[Message, ...] = ()
    """All of the completion's turns, with what tools or the environment answered."""
    parsed: ParsedReply | None = None
    """The completion, parsed according to the model's chat template."""
    messages: tuple[Message, ...] = ()
    """The turns of an episode with tools or an environment, with reasoning and calls parsed out of the text."""
    whole_text: str = ""
    """All text after the prompt in a multi-turn episode, without special tokens."""

    @classmethod
    def of(cls, example: Example, trajectory: Trajectory, max_tokens: int | None) -> "Sample":
        """Builds a reward function's input from a trajectory, with only the tokens that the model wrote."""
        tokens = tuple(trajectory.tokens[trajectory.loss_mask].tolist())
        finished = trajectory.stop == "end"
        return cls(example, trajectory.text, tokens, finished, max_tokens, None, trajectory.turns, trajectory.reply)

    @property
    def reply(self) -> ParsedReply:
        return self.parsed or parse_without_template(self.completion)


class Reward:
    """The base class of rewards. Each is copied to the reward processes, where all but `when_killed` is called."""

    reads_gold: ClassVar[bool] = False

    def load(self) -> None:
        """Does a reward's slow imports up front, so that they count against no sample's time limit."""

    def applies(self, example: Example) -> bool:
        return True

    def grade(self, sample: Sample) -> Score:
        raise NotImplementedError

    def grade_group(self, samples: Sequence[Sample]) -> list[Score]:
        """Scores all of a prompt's completions at once."""
        raise NotImplementedError

    def time_needed(self, sample: Sample) -> float:
        """Returns the seconds to allow for grading a sample, which count only if they exceed `grading.timeout`."""
        return 0.0

    def when_killed(self, sample: Sample) -> float | None:
        """Returns the reward for a sample whose grading timed out, or None if that is the grader's failure."""
        return None

    def check_gold(self, gold: Any) -> str | None:
        """Returns why the gold answer cannot be read, or None if it can."""
        return None

    def columns_read(self, columns: Collection[str]) -> set[str]:
        """Returns the data's columns that this reward asks for by name."""
        return set()

    def check_columns(self, columns: Collection[str], has_gold: bool) -> None:
        """Raises InputError if this reward could grade no row of a data set with these columns."""


def prompt_text(example: Example) -> str:
    """Returns the text of the prompt's turns, without any template."""
    if isinstance(example.prompt, list):
        return "\n\n".join(message["content"] for message in example.prompt)
    return example.prompt or ""
