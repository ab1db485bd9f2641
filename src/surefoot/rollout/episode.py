"""One trajectory while it is sampled: the model writes, tools or an environment answer, and the model goes on."""

from dataclasses import dataclass, field

import numpy as np

from surefoot.data.template import Template, TurnOutline
from surefoot.groups import Fork, Group, Message, Score, Trajectory, TurnReward
from surefoot.ops.draw import derive_seed


@dataclass
class Episode:
    """The state of a trajectory while it is sampled. With no tools and no environment, it has one turn."""

    group: Group
    seed: int
    max_tokens: int
    """The token budget for all turns and observations together."""
    parts: list[Trajectory] = field(default_factory=list)
    """The model's turns, and the observations between them."""
    replaced_stops: set[int] = field(default_factory=set)
    """The parts whose stop token the template writes differently once another turn follows."""
    turns: list[Message] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    outline: list[TurnOutline] = field(default_factory=list)
    tool_failures: int = 0
    observations_cut: int = 0
    score: Score | None = None
    """The environment's total reward so far, or its failure."""
    step_rewards: dict[int, float] = field(default_factory=dict)
    """The environment's reward for each of the model's turns that it has answered, by the turn's index."""
    truncated: bool = False
    last_turn_seed: int = 0
    ends_in_stop_token: bool = False
    """Whether the model's last turn ends in a stop token."""

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - sum(len(part.tokens) for part in self.parts)

    def context(self) -> np.ndarray:
        """Returns the tokens that the model sees before its next turn."""
        pieces = [self.group.prompt]
        for index, part in enumerate(self.parts):
            if index in self.replaced_stops:
                pieces.append(part.tokens[:-1])
            else:
                pieces.append(part.tokens)
        return np.concatenate(pieces)

    def continuation(self, template: Template) -> tuple[np.ndarray, bool]:
        """Returns the tokens between the model's last turn and its next, and whether they replace its stop token."""
        tokens = template.tokens(template.between_turns(self.outline, self.group.example.tools))
        if not self.ends_in_stop_token:
            return np.array(tokens, np.int32), False
        # Any stop token stands for one that only ends a turn. Stored runs' samples depend on that.
        endings = (template.writer.answer_ending, template.writer.call_ending)
        only_ends = any(template.tokens(each.token) == tokens[:1] and not each.opens_next_turn for each in endings)
        if only_ends or tokens[0] == self.parts[-1].tokens[-1]:
            return np.array(tokens[1:], np.int32), False
        return np.array(tokens, np.int32), template.tokenizer.convert_ids_to_tokens(tokens[0]) in template.specials

    @property
    def turn_seed(self) -> int:
        """The sampling seed of the model's next turn."""
        if not self.parts:
            return self.seed
        return derive_seed(self.seed, len(self.parts))

    def trajectory(self) -> Trajectory:
        """Joins an episode's turns and observations into a trajectory, whose text is only the model's last turn."""
        last = self.parts[-1]
        scores = {}
        if self.score is not None:
            scores["environment"] = self.score
        # A replaced stop token is trained, as a leaf of its own.
        ends = np.cumsum([len(part.tokens) for part in self.parts]).tolist()
        forks = tuple(Fork(ends[index], ends[index] - 2) for index in sorted(self.replaced_stops))
        columns = {}
        for name in self.parts[0].columns:
            columns[name] = np.concatenate([part.columns[name] for part in self.parts if part.columns])
        credits = []
        if self.step_rewards:
            for index, turn in enumerate(self.parts[::2]):
                credits.append(TurnReward(len(turn.tokens), self.step_rewards.get(index, 0.0)))
        return Trajectory(
            np.concatenate([part.tokens for part in self.parts]),
            np.concatenate([part.loss_mask for part in self.parts]),
            "length" if self.truncated else last.stop,
            last.text,
            scores=scores,
            columns=columns,
            turns=tuple(self.turns) if len(self.turns) > 1 else (),
            messages=tuple(self.messages),
            reply=last.reply,
            forks=forks,
            tokens_prefilled=sum(part.tokens_prefilled for part in self.parts),
            tool_failures=self.tool_failures,
            observations_cut=self.observations_cut,
            turn_rewards=tuple(credits),
        )
