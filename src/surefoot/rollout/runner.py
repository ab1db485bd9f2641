"""Samples and grades trajectories. Each worker does its share, and each group ends up with one owner."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from surefoot.data.encode import messages_of
from surefoot.data.template import Template
from surefoot.device import is_out_of_memory
from surefoot.errors import STOPPED, Diagnosis, RunError, first_line, log
from surefoot.groups import Group, Score, Trajectory, trajectories_of
from surefoot.models.model import Model
from surefoot.models.overflow import explain_overflow
from surefoot.ops.draw import derive_seed
from surefoot.parallel import exchange
from surefoot.parallel.exchange import Key
from surefoot.parallel.world import World
from surefoot.rewards import FailureLog, Graders, Sample, total
from surefoot.rollout.environment_pool import EnvironmentPool, PendingAnswer
from surefoot.rollout.episode import Episode
from surefoot.rollout.reward_model import RewardModel
from surefoot.sampling.base import Engine, GenerationRequest

PROMPT_END_TOKENS = 64
"""Enough of a prompt to see whether it opens the reasoning."""


@dataclass(frozen=True)
class RolloutRequest:
    prompts: Mapping[Any, Group]
    """Keyed by what fixes their randomness."""
    samples: int
    max_tokens: int
    greedy: bool = False


@dataclass
class RolloutRunner:
    world: World
    engine: Engine
    template: Template
    context: int | None
    graders: Graders
    reward_models: Mapping[str, RewardModel]
    reward_weights: Mapping[str, float]
    environments: EnvironmentPool | None = None
    failures: FailureLog = field(default_factory=FailureLog)
    overflow_reported: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, model: Model, request: RolloutRequest, weights: Mapping[str, Tensor] | None = None) -> list[Group]:
        """`weights` are used in place of the model's own of the same names."""
        request = self.reset_environments(request)
        with self.engine.serving(model, weights) as served:
            sampled = self.generate_and_grade(served, request)
        return self.gather_and_score(model, request, sampled)

    def reset_environments(self, request: RolloutRequest) -> RolloutRequest:
        if self.environments is None:
            return request
        return replace(request, prompts=self.environments.reset(request.prompts, self.world))

    def generate_and_grade(self, model: Model, request: RolloutRequest) -> dict[Key, Trajectory]:
        """This worker's share, graded by the reward functions. It needs no other worker, so a thread may do it."""
        while True:
            try:
                return _EpisodeLoop(self, model, request).run()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if not self.engine.shrink():
                    raise RunError(
                        f"Out of memory while sampling; lower rollout.max_tokens. ({first_line(error)})"
                    ) from None
                log.warning("Out of memory while sampling: starting again with fewer rows at once.")

    def gather_and_score(self, model: Model, request: RolloutRequest, sampled: Mapping[Key, Trajectory]) -> list[Group]:
        """Brings siblings together and adds the rewards. Workers hold stubs of the groups that they do not own."""
        groups = exchange.assemble_groups(self.world, list(request.prompts.values()), request.samples, sampled)
        groups = exchange.share_stubs(self.world, self._add_rewards(groups))
        self._report_overflow(model, groups)
        self.failures.record(trajectory.scores for trajectory in trajectories_of(groups))
        return groups

    def _add_rewards(self, groups: Sequence[Group]) -> list[Group]:
        model_scores = {name: model.score(groups) for name, model in self.reward_models.items()}
        rewarded = []
        for index, group in enumerate(groups):
            trajectories = []
            for sibling, trajectory in enumerate(group.trajectories):
                if trajectory.stop != "nonfinite":
                    found = {name: scores[index, sibling] for name, scores in model_scores.items()}
                    found |= trajectory.scores
                    scores = {name: found[name] for name in self.reward_weights}
                    trajectory = replace(trajectory, scores=scores, reward=total(scores, self.reward_weights))
                trajectories.append(trajectory)
            rewarded.append(group.with_trajectories(trajectories))
        return rewarded

    def _report_overflow(self, model: Model, groups: Sequence[Group]) -> None:
        broken = []
        for group in groups:
            for sibling, trajectory in enumerate(group.trajectories):
                if trajectory.stop == "nonfinite":
                    broken.append((sibling, group.with_trajectories([trajectory])))
        all_broken = len(broken) == sum(len(group.trajectories) for group in groups)
        if not broken or (self.overflow_reported and not all_broken):
            return
        self.overflow_reported = True
        sibling, group = broken[0]
        (group,) = exchange.replicate(self.world, [group])
        overflow = (
            f"sample {sibling + 1} of {group.example.where} got logits that are not finite after "
            f"{group.trajectories[0].num_tokens} tokens. {explain_overflow(model, group, feeds_last_token=True)}"
        )
        if all_broken:
            raise Diagnosis(f"No completion could be sampled: {overflow}")
        log.warning(f"Set aside, as any like it will be (metric `nonfinite`): {overflow}")


class _EpisodeLoop:
    """Turn by turn, for all of a worker's episodes. Tools and graders start on each as soon as it is written."""

    def __init__(self, runner: RolloutRunner, model: Model, request: RolloutRequest) -> None:
        self.runner = runner
        self.model = model
        self.greedy = request.greedy
        self.episodes: dict[Key, Episode] = {}
        self.answers: dict[Key, list[PendingAnswer]] = {}
        self.grades: dict[Key, Future[dict[str, Score]]] = {}
        prompts = list(request.prompts.items())
        for number in runner.world.local_range(len(prompts) * request.samples):
            index, sibling = divmod(number, request.samples)
            label, group = prompts[index]
            episode = Episode(group, derive_seed(label, sibling), request.max_tokens)
            if runner.context:
                episode.max_tokens = min(request.max_tokens, runner.context - len(group.prompt))
            if group.environment_state:
                episode.environment_state = group.environment_state
                episode.score = Score(0.0)
            self.episodes[index, sibling] = episode

    def run(self) -> dict[Key, Trajectory]:
        keys = [list(siblings) for _, siblings in groupby(self.episodes, lambda key: key[0])]  # By request.
        requests = list(map(self._first_request, keys))
        while requests:
            self.runner.engine.generate(self.model, requests, partial(self._on_finished, keys), self.greedy)
            continuing = self._observe()
            keys = [[key] for key in continuing]
            requests = [self.episodes[key].next_request() for key in continuing]
        sampled = {key: episode.trajectory() for key, episode in self.episodes.items()}
        for key, future in self.grades.items():
            sampled[key] = replace(sampled[key], scores={**sampled[key].scores, **future.result()})
        return sampled

    def _first_request(self, siblings: list[Key]) -> GenerationRequest:
        first = self.episodes[siblings[0]]
        seeds = [self.episodes[key].seed for key in siblings]
        return GenerationRequest(first.group.prompt, seeds, first.max_tokens, first.group.images)

    def _on_finished(self, keys: list[list[Key]], request: int, sibling: int, turn: Trajectory) -> None:
        if self.runner.cancelled.is_set():
            raise RunError(STOPPED)
        key = keys[request][sibling]
        episode = self.episodes[key]
        turn = self._parsed(episode, turn)
        episode.parts.append(turn)
        episode.turns.append({"role": "assistant", "content": turn.text})
        pending = []
        if self.runner.environments:
            pending = self.runner.environments.submit(episode)
        if pending:
            self.answers[key] = pending
        elif turn.stop != "nonfinite":
            self._grade(key)

    def _parsed(self, episode: Episode, turn: Trajectory) -> Trajectory:
        template = self.runner.template
        example = episode.group.example
        tokens = turn.tokens.tolist()
        if turn.stop == "end":
            tokens.pop()
        text = template.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        prompt_end = template.tokenizer.decode(episode.context()[-PROMPT_END_TOKENS:].tolist())
        if example.prefilled and not episode.parts:  # The reply is the whole turn.
            text = messages_of(replace(example, images=()))[-1]["content"] + text
            prompt_end = ""
        return replace(turn, text=text, reply=template.parse(text, prompt_end, example.tools))

    def _observe(self) -> list[Key]:
        """Waits for the answers to the last turns, and returns the episodes that go on."""
        continuing = []
        for key in sorted(self.answers):
            assert self.runner.environments
            if self.runner.environments.observe(self.episodes[key], self.answers.pop(key)):
                continuing.append(key)
            else:
                self._grade(key)
        return continuing

    def _grade(self, key: Key) -> None:
        episode = self.episodes[key]
        group = episode.group
        trajectory = episode.trajectory()
        sample = Sample(
            group.example,
            trajectory.text,
            tuple(episode.context()[len(group.prompt) :].tolist()),
            trajectory.stop == "end",
            episode.max_tokens,
            self.runner.template.tokenizer.decode(group.prompt.tolist()),
            tuple(episode.turns),
            trajectory.reply,
        )
        self.grades[key] = self.runner.graders.submit(sample)
