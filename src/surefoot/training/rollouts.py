"""Samples and grades completions. Each worker does its share, and all end up with the same groups."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from surefoot.errors import RunError, first_line, log
from surefoot.groups import Completion, Group, Score, completions_of
from surefoot.models.model import Model
from surefoot.ops.draw import key_of
from surefoot.parallel.world import World
from surefoot.rewards import FailureLog, Graders, Sample, total
from surefoot.sampling.base import Request, Sampler
from surefoot.training.judging import RewardModel
from surefoot.training.passes import is_out_of_memory

Place = tuple[int, int]
"""(group, sibling)"""


@dataclass
class Rollouts:
    world: World
    sampler: Sampler
    tokenizer: Any
    context: int | None
    graders: Graders
    reward_models: Mapping[str, RewardModel]
    weights: Mapping[str, float]
    failures: FailureLog = field(default_factory=FailureLog)
    overflow_reported: bool = False

    def run(
        self, model: Model, prompts: Mapping[Any, Group], samples: int, max_tokens: int, greedy: bool = False
    ) -> list[Group]:
        """`prompts` are keyed by what fixes their randomness."""
        labels, groups = list(prompts), list(prompts.values())
        requests, places = [], []
        for index, own in groupby(self.world.share(len(groups) * samples), lambda number: number // samples):
            places.append([(index, number % samples) for number in own])
            room = self.context - len(groups[index].prompt) if self.context else max_tokens
            keys = [key_of(labels[index], sibling) for _, sibling in places[-1]]
            requests.append(Request(groups[index].prompt, keys, min(max_tokens, room), groups[index].pictures))
        with model.unsharded() as whole:
            sampled = self._sample(whole, groups, requests, places, greedy)
            overflow = self._explain_overflow(whole, groups, sampled)
        shares = self.world.gather((sampled, overflow))
        sampled = {place: completion for share, _ in shares for place, completion in share.items()}
        groups = [group.with_completions(sampled[at, own] for own in range(samples)) for at, group in enumerate(groups)]
        self._report_overflow(groups, next((overflow for _, overflow in shares if overflow), None))
        return self._add_rewards(groups)

    def _sample(
        self, model: Model, groups: Sequence[Group], requests: list[Request], places: list[list[Place]], greedy: bool
    ) -> dict[Place, Completion]:
        sampled: dict[Place, Completion] = {}
        grading: dict[Place, Future[dict[str, Score]]] = {}

        rendered = [self.tokenizer.decode(request.prompt.tolist()) for request in requests]

        def deliver(request: int, sibling: int, completion: Completion) -> None:
            place, tokens, ended = places[request][sibling], completion.tokens.tolist(), completion.stop == "end"
            text = self.tokenizer.decode(tokens[:-1] if ended else tokens, clean_up_tokenization_spaces=False)
            sampled[place] = replace(completion, text=text)
            if completion.stop != "nonfinite":
                example, limit = groups[place[0]].example, requests[request].max_tokens
                sample = Sample(example, text, tuple(tokens), ended, limit, rendered[request])
                grading[place] = self.graders.submit(sample)

        while True:
            try:
                self.sampler.generate(model, requests, deliver, greedy)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if not self.sampler.shrink():
                    raise RunError(
                        f"Out of memory while sampling; lower rollout.max_tokens. ({first_line(error)})"
                    ) from None
                log.warning("Out of memory while sampling: starting again with fewer rows at once.")
        return sampled | {place: replace(sampled[place], scores=future.result()) for place, future in grading.items()}

    def _explain_overflow(
        self, model: Model, groups: Sequence[Group], sampled: Mapping[Place, Completion]
    ) -> str | None:
        broken = [place for place, completion in sampled.items() if completion.stop == "nonfinite"]
        if not broken:
            return None
        index, sibling = min(broken)
        tokens = sampled[index, sibling].tokens
        return (
            f"sample {sibling + 1} of {groups[index].example.where} got logits that are not finite after {len(tokens)} "
            f"tokens. {model.explain_overflow(groups[index], tokens)}"
        )

    def _report_overflow(self, groups: Sequence[Group], overflow: str | None) -> None:
        if overflow and all(completion.stop == "nonfinite" for completion in completions_of(groups)):
            raise RunError(f"No completion could be sampled: {overflow}")
        if overflow and not self.overflow_reported:
            self.overflow_reported = True
            log.warning(f"Set aside, as any like it will be (metric `nonfinite`): {overflow}")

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
