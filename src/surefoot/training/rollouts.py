"""Samples and grades completions. Each worker does its share, and all end up with the same groups."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from surefoot.data.encode import messages_of
from surefoot.data.template import Template
from surefoot.errors import STOPPED, Diagnosis, RunError, first_line, log
from surefoot.groups import Completion, Group, Score, completions_of
from surefoot.models.model import Model
from surefoot.ops.draw import key_of
from surefoot.parallel.world import World
from surefoot.rewards import FailureLog, Graders, Sample, total
from surefoot.sampling.base import Request, Sampler
from surefoot.training.episodes import Episode, Surroundings
from surefoot.training.judging import RewardModel
from surefoot.training.passes import is_out_of_memory

Place = tuple[int, int]
"""(group, sibling)"""
Share = dict[Place, Completion]
PROMPT_END_TOKENS = 64
"""Enough of a prompt to see whether it opens the reasoning."""


@dataclass(frozen=True)
class Order:
    prompts: Mapping[Any, Group]
    """Keyed by what fixes their randomness."""
    samples: int
    max_tokens: int
    greedy: bool = False


@dataclass
class Rollouts:
    world: World
    sampler: Sampler
    template: Template
    context: int | None
    graders: Graders
    reward_models: Mapping[str, RewardModel]
    weights: Mapping[str, float]
    surroundings: Surroundings | None = None
    failures: FailureLog = field(default_factory=FailureLog)
    overflow_reported: bool = False
    abandoned: threading.Event = field(default_factory=threading.Event)

    def run(self, model: Model, order: Order, instead: Mapping[str, Tensor] | None = None) -> list[Group]:
        order = self.open(order)
        with self.sampler.serving(model, instead) as served:
            share = self.sample(served, order)
        return self.collect(model, order, share)

    def open(self, order: Order) -> Order:
        return (
            replace(order, prompts=self.surroundings.reset(order.prompts, self.world)) if self.surroundings else order
        )

    def sample(self, model: Model, order: Order) -> Share:
        """This worker's share, graded by the reward functions. It needs no other worker, so a thread may do it."""
        while True:
            try:
                return _Sampling(self, model, order).run()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if not self.sampler.shrink():
                    raise RunError(
                        f"Out of memory while sampling; lower rollout.max_tokens. ({first_line(error)})"
                    ) from None
                log.warning("Out of memory while sampling: starting again with fewer rows at once.")

    def collect(self, model: Model, order: Order, own: Share) -> list[Group]:
        sampled = {place: completion for share in self.world.gather(own) for place, completion in share.items()}
        groups = [
            group.with_completions(sampled[index, sibling] for sibling in range(order.samples))
            for index, group in enumerate(order.prompts.values())
        ]
        broken = [place for place, completion in sampled.items() if completion.stop == "nonfinite"]
        if broken and (len(broken) == len(sampled) or not self.overflow_reported):
            overflow, self.overflow_reported = _explain_overflow(model, groups, min(broken)), True
            if len(broken) == len(sampled):
                raise Diagnosis(f"No completion could be sampled: {overflow}")
            log.warning(f"Set aside, as any like it will be (metric `nonfinite`): {overflow}")
        return self._add_rewards(groups)

    def _add_rewards(self, groups: list[Group]) -> list[Group]:
        judged = {name: model.score(groups) for name, model in self.reward_models.items()}

        def rewarded(place: Place, completion: Completion) -> Completion:
            if completion.stop == "nonfinite":
                return completion
            found = {**completion.scores, **{name: scores[place] for name, scores in judged.items()}}
            scores = {name: found[name] for name in self.weights}
            return replace(completion, scores=scores, reward=total(scores, self.weights))

        groups = [
            group.with_completions(rewarded((index, sibling), each) for sibling, each in enumerate(group.completions))
            for index, group in enumerate(groups)
        ]
        self.failures.record(completion.scores for completion in completions_of(groups))
        return groups


def _explain_overflow(model: Model, groups: Sequence[Group], place: Place) -> str:
    group = groups[place[0]]
    tokens = group.completions[place[1]].tokens
    with model.unsharded() as whole:
        layer = whole.explain_overflow(group, tokens)
    sample = f"sample {place[1] + 1} of {group.example.where}"
    return f"{sample} got logits that are not finite after {len(tokens)} tokens. {layer}"


class _Sampling:
    """Turn by turn, for all episodes at once. Tools and graders start on each as soon as it is written."""

    def __init__(self, rollouts: Rollouts, model: Model, order: Order) -> None:
        self.rollouts, self.model, self.order = rollouts, model, order
        self.episodes: dict[Place, Episode] = {}
        self.acting: dict[Place, list[Any]] = {}
        self.grading: dict[Place, Future[dict[str, Score]]] = {}
        labelled, context = list(order.prompts.items()), rollouts.context
        for number in rollouts.world.share(len(labelled) * order.samples):
            index, sibling = divmod(number, order.samples)
            label, group = labelled[index]
            room = min(order.max_tokens, context - len(group.prompt)) if context else order.max_tokens
            score = Score(0.0) if group.state else None
            self.episodes[index, sibling] = Episode(group, key_of(label, sibling), room, state=group.state, score=score)

    def run(self) -> Share:
        places = [list(own) for _, own in groupby(self.episodes, lambda place: place[0])]
        requests = [self._first_request([self.episodes[place] for place in own]) for own in places]
        while requests:
            self.rollouts.sampler.generate(self.model, requests, self._receiver(places), self.order.greedy)
            acting, self.acting = self.acting, {}
            places = [[place] for place in sorted(acting) if self._goes_on(place, acting[place])]
            requests = [self.episodes[place].next_request() for (place,) in places]
        sampled = {place: episode.completion() for place, episode in self.episodes.items()}
        for place, future in self.grading.items():
            sampled[place] = replace(sampled[place], scores={**sampled[place].scores, **future.result()})
        return sampled

    def _first_request(self, siblings: list[Episode]) -> Request:
        group = siblings[0].group
        return Request(group.prompt, [episode.key for episode in siblings], siblings[0].room, group.pictures)

    def _receiver(self, places: list[list[Place]]) -> Callable[[int, int, Completion], None]:
        def deliver(request: int, sibling: int, turn: Completion) -> None:
            if self.rollouts.abandoned.is_set():
                raise RunError(STOPPED)
            place = places[request][sibling]
            episode = self.episodes[place]
            surroundings = self.rollouts.surroundings
            episode.parts.append(self._parsed(episode, turn))
            episode.turns.append({"role": "assistant", "content": episode.parts[-1].text})
            if surroundings and (jobs := surroundings.act(episode)):
                self.acting[place] = jobs
            elif turn.stop != "nonfinite":
                self._grade(place)

        return deliver

    def _parsed(self, episode: Episode, turn: Completion) -> Completion:
        template = self.rollouts.template
        example = episode.group.example
        tokens = turn.tokens[:-1] if turn.stop == "end" else turn.tokens
        text = template.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        context = np.concatenate([episode.group.prompt, *(part.tokens for part in episode.parts)])
        prompt_end = template.tokenizer.decode(context[-PROMPT_END_TOKENS:].tolist())
        if example.prefilled and not episode.parts:  # The reply is the whole turn.
            text = messages_of(replace(example, images=()))[-1]["content"] + text
            prompt_end = ""
        return replace(turn, text=text, reply=template.parse(text, prompt_end, example.tools))

    def _goes_on(self, place: Place, jobs: list[Any]) -> bool:
        assert self.rollouts.surroundings
        if not (goes_on := self.rollouts.surroundings.observe(self.episodes[place], jobs)):
            self._grade(place)
        return goes_on

    def _grade(self, place: Place) -> None:
        episode = self.episodes[place]
        whole, prompt = episode.completion(), self.rollouts.template.tokenizer.decode(episode.group.prompt.tolist())
        tokens, ended = tuple(whole.tokens.tolist()), whole.stop == "end"
        turns = tuple(episode.turns)
        sample = Sample(episode.group.example, whole.text, tokens, ended, episode.room, prompt, turns, whole.reply)
        self.grading[place] = self.rollouts.graders.submit(sample)
