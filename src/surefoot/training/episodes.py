"""A completion over several turns: the model writes, tools or an environment answer, and the model goes on."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from surefoot.acting.actor import Actor, schemas
from surefoot.config import Config
from surefoot.data.encode import Encoder, messages_of
from surefoot.data.messages import Unusable
from surefoot.data.template import TurnOutline
from surefoot.errors import InputError
from surefoot.groups import Completion, Group, Message, Score
from surefoot.ops.draw import key_of
from surefoot.parallel.world import World
from surefoot.replies import ToolCall
from surefoot.rewards.pool import Pool
from surefoot.rewards.worker import Failure
from surefoot.sampling.base import Request

MOST_CALLS = 16
"""In one turn. Later ones are not run."""


@dataclass
class Episode:
    """One completion while it is sampled. With no tools and no environment, it has one turn."""

    group: Group
    key: int
    room: int
    """Tokens for all turns and observations."""
    parts: list[Completion] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    outline: list[TurnOutline] = field(default_factory=list)
    state: bytes | None = None
    score: Score | None = None
    """What the environment has given so far."""
    cut_short: bool = False

    @property
    def left(self) -> int:
        return self.room - sum(len(part.tokens) for part in self.parts)

    def next_request(self) -> Request:
        prompt = np.concatenate([self.group.prompt, *(part.tokens for part in self.parts)])
        return Request(prompt, [key_of(self.key, len(self.parts))], self.left, self.group.pictures)

    def completion(self) -> Completion:
        """Its text is the last turn, so that no reward can mistake a tool's output for the answer."""
        return Completion(
            np.concatenate([part.tokens for part in self.parts]),
            np.concatenate([part.trained for part in self.parts]),
            "length" if self.cut_short else self.parts[-1].stop,
            self.parts[-1].text,
            scores={} if self.score is None else {"environment": self.score},
            columns={"sampler": np.concatenate([part.columns["sampler"] for part in self.parts if part.columns])},
            turns=tuple(self.turns) if len(self.turns) > 1 else (),
            reply=self.parts[-1].reply,
        )


class Surroundings:
    """The run's tools and environment."""

    def __init__(self, config: Config, encoder: Encoder, processes: int) -> None:
        self.config, self.encoder = config, encoder
        encoder.template.check_episodes(schemas(config.tools), environment=bool(config.environment))
        limits = config.grading.model_copy(update={"timeout": config.turns.timeout})
        self.pool = Pool({"tools": Actor(config.tools, config.environment)}, limits, processes)
        if failure := self.pool.submit("ready").result():
            self.pool.close()
            raise InputError(failure.detail.removeprefix("tools: "))

    def _ask(self, method: str, *arguments: Any) -> Future[Any]:
        return self.pool.submit("call", "tools", method, *arguments)

    def reset(self, prompts: Mapping[Any, Group], world: World) -> dict[Any, Group]:
        """Once per prompt, so that its siblings start alike. What `reset` returns is added to the prompt."""
        if not self.config.environment:
            return dict(prompts)
        labels = list(prompts)
        own = [
            self._ask("reset", prompts[labels[at]].example.row, key_of(labels[at])) for at in world.share(len(labels))
        ]
        outcomes = [outcome for share in world.gather([job.result() for job in own]) for outcome in share]
        return {label: self._opened(prompts[label], outcome) for label, outcome in zip(labels, outcomes, strict=True)}

    def _opened(self, group: Group, outcome: Any) -> Group:
        example = group.example
        if isinstance(outcome, Failure):
            raise InputError(f"environment: reset failed on {example.where}. {outcome.detail}")
        if outcome.observation:
            messages = messages_of(replace(example, images=()))
            last = -2 if example.prefilled else -1
            observation = self.encoder.template.defused(outcome.observation)
            try:
                if self.encoder.template.writer.is_templated(messages, example.tools):
                    raise Unusable("nothing can be added to a prompt that has been through the chat template")
                messages[last] = messages[last] | {"content": f"{messages[last]['content']}\n\n{observation}"}
                group = self.encoder.prompt(replace(example, prompt=messages))
            except Unusable as reason:
                raise InputError(f"environment: with what reset returned for {example.where}, {reason}.") from None
        return replace(group, state=outcome.state)

    def act(self, episode: Episode) -> list[Future[Any] | str]:
        """Starts whatever answers the turn that has just ended. Nothing does if the episode is over."""
        turn = episode.parts[-1]
        seed = key_of(episode.key, len(episode.parts))
        calls = self._calls(turn)
        if turn.stop == "nonfinite" or (calls and turn.stop == "length"):
            return []
        jobs: list[Future[Any] | str] = []
        for index, call in enumerate(calls):
            call_seed = key_of(seed, index) if index else seed
            jobs.append(call.error or self._ask("use_tool", call.name, call.arguments, call_seed))
        if episode.state and not calls:
            jobs.append(self._ask("step", episode.state, turn.text, seed))
        return jobs

    def _calls(self, turn: Completion) -> tuple[ToolCall, ...]:
        return turn.reply.calls[:MOST_CALLS] if self.config.tools and turn.reply else ()

    def observe(self, episode: Episode, jobs: list[Future[Any] | str]) -> bool:
        """Adds the answers to the episode, and returns whether it goes on."""
        answers: list[Any] = [job if isinstance(job, str) else job.result() for job in jobs]
        if calls := self._calls(episode.parts[-1]):
            said = [{"role": "tool", "content": self._tool_output(answer)} for answer in answers]
        elif isinstance(outcome := answers[0], Failure):
            episode.score = Score(None, "timeout" if outcome.timed_out else "error", self._tool_output(outcome))
            return False
        else:
            earned = episode.score.value if episode.score else None
            episode.state, episode.score = outcome.state, Score((earned or 0.0) + outcome.reward)
            if outcome.done:
                return False
            said = [{"role": "user", "content": outcome.observation}]
        said = [message | {"content": self._shortened(message["content"])} for message in said]
        episode.outline.append(TurnOutline(calls, [message["content"] for message in said]))
        tokens = self._between_turns(episode)
        turns = sum(message["role"] == "assistant" for message in episode.turns)
        episode.cut_short = turns >= self.config.turns.most or len(tokens) >= episode.left
        if not episode.cut_short:
            episode.parts.append(Completion(tokens, np.zeros(len(tokens), bool)))
            episode.turns += said
        return not episode.cut_short

    def _between_turns(self, episode: Episode) -> np.ndarray:
        example = episode.group.example
        template = self.encoder.template_for(example)
        tokens = template.tokens(template.between_turns(episode.outline, example.tools))
        # The model has already written the token that ends its turn.
        if tokens[0] == episode.parts[-1].tokens[-1] or template.is_end_token(tokens[0]):
            tokens = tokens[1:]
        return np.array(tokens, np.int32)

    def _tool_output(self, answer: str | Failure) -> str:
        if isinstance(answer, str):
            return answer
        return (
            f"Error: no result in {self.config.turns.timeout:g} s." if answer.timed_out else f"Error: {answer.detail}"
        )

    def _shortened(self, text: str) -> str:
        template, limit = self.encoder.template, self.config.turns.observation_tokens
        tokens = template.tokens(kept := template.defused(text[: 50 * limit]))
        return kept if len(tokens) <= limit else f"{template.tokenizer.decode(tokens[:limit])}..."
