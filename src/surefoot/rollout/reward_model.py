"""Scores completions with reward models. They read text, through their own tokenizer and template."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.config import RewardSpec
from surefoot.data.encode import Encoder, messages_of
from surefoot.data.image_processor import locate
from surefoot.data.messages import UnusableRow
from surefoot.data.prefixes import share_prompt
from surefoot.data.template import Template
from surefoot.errors import InputError, log
from surefoot.groups import Example, Group, Reply, Score, Trajectory
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.models.classifier import Classifier
from surefoot.models.model import Model
from surefoot.models.processors import load_image_processor
from surefoot.models.spec import ModelSpec, resolve_model
from surefoot.parallel import exchange
from surefoot.parallel.exchange import Key


def _label_ids(spec: ModelSpec) -> dict[str, int]:
    """A config that was given only `id2label` has no `label2id`, or one with the default names."""
    return (spec.config.label2id or {}) | {label: index for index, label in spec.config.id2label.items()}


def resolve_reward_model(reward: RewardSpec, remote_code: bool, revisions: Sequence[str] = ()) -> ModelSpec:
    spec = resolve_model(reward.name, "rewards", remote_code, revisions=revisions)
    if not spec.is_classifier:
        raise InputError(
            f"{spec.given} is {spec.kind}, not a reward model: it has no scoring head. Train one from it with "
            f"algorithm=reward model={reward.name}, and give that run's folder."
        )
    labels = _label_ids(spec)
    if set(reward.options) - {"label"} or reward.options.get("label") not in (None, *labels):
        raise InputError(f"{spec.given} takes one option, label, out of {', '.join(labels)}; not {reward.options}.")
    return spec


class RewardModel:
    def __init__(
        self,
        reward: RewardSpec,
        spec: ModelSpec,
        model: Model | Classifier,
        runner: MicrobatchRunner,
        date: datetime.date | None,
    ) -> None:
        self.name = reward.name
        self.sources = reward.sources
        self.reported_cut = False
        self.model = model
        self.runner = runner
        self.tokenizer = spec.load_tokenizer()
        self.limit = min(spec.context or 2**30, self.tokenizer.model_max_length)
        self.label = -1
        if reward.options:
            self.label = _label_ids(spec)[reward.options["label"]]
        image_processor = None
        if isinstance(model, Model) and model.backbone.vision:
            settings = model.backbone.vision.image_processor.settings
            image_processor = load_image_processor(spec, self.tokenizer, settings)
        self.has_chat_template = bool(self.tokenizer.chat_template)
        template = Template(self.tokenizer, closes=False, image_processor=image_processor, date=date)
        self.encoder = Encoder(template, spec.config.get_text_config().vocab_size, self.limit)

    def score(self, groups: Sequence[Group]) -> dict[Key, Score]:
        """Of the trajectories that this worker holds. All workers call this together."""
        if isinstance(self.model, Model) and any(group.example.images for group in groups):
            groups = exchange.replicate(self.runner.world, groups)  # So that no image is sent.
        scores = {}
        sequences = {}
        for index, group in enumerate(groups):
            applies = not self.sources or group.example.source in self.sources
            for sibling, trajectory in enumerate(group.trajectories):
                if trajectory.stop == "nonfinite" or not applies:
                    scores[index, sibling] = Score(None)
                    continue
                try:
                    sequences[index, sibling] = self._encode(group.example, (trajectory.reply or trajectory).text)
                except UnusableRow as reason:
                    scores[index, sibling] = Score(None, "error", str(reason))
        self._report_cut(sequences)
        if isinstance(self.model, Classifier):
            values = self._classify(self.model, sequences)
        else:
            values = self._read_head(self.model, groups, sequences)
        for key, value in values.items():
            if math.isfinite(value):
                scores[key] = Score(value)
            else:
                scores[key] = Score(None, "error", "its score is not finite")
        return scores

    def _report_cut(self, sequences: dict[Key, Trajectory]) -> None:
        is_cut = any(sequence.num_tokens > self.limit for sequence in sequences.values())
        if not self.reported_cut and self.runner.world.any(is_cut):
            self.reported_cut = True
            log.warning(
                f"The reward model {self.name} reads only {self.limit} tokens, and some texts reach that, so the ends "
                "of their replies are not scored. Lower rollout.max_tokens or limits.prompt_tokens."
            )

    def _encode(self, example: Example, text: str) -> Trajectory:
        """Its last token is never fed: it only marks where the score is read."""
        if example.prefilled:  # The text is the whole turn.
            example = replace(example, prompt=messages_of(replace(example, images=()))[:-1], prefilled=False)
        if self.has_chat_template:
            tokens = self.encoder.scored_sequence(example, Reply(text)).tokens[:-1]
        else:
            separator = "" if isinstance(example.prompt, str) else "\n\n"
            contents = [message["content"] for message in messages_of(replace(example, images=()))]
            text = separator.join([*contents, text])
            tokens = self.tokenizer(text, truncation=True, max_length=self.limit)["input_ids"]
        if not tokens:
            raise UnusableRow("there is no text to score")
        ids = self.encoder.checked([*tokens, 0])
        return Trajectory(ids, np.arange(len(ids)) == len(tokens), images=locate(ids, self.encoder.images(example)))

    def _classify(self, classifier: Classifier, sequences: dict[Key, Trajectory]) -> dict[Key, float]:
        tokens = [sequence.tokens[:-1] for sequence in sequences.values()]
        return dict(zip(sequences, classifier.scores(tokens, self.runner.budget, self.label), strict=True))

    def _read_head(self, model: Model, groups: Sequence[Group], sequences: dict[Key, Trajectory]) -> dict[Key, float]:
        """Siblings share what their texts begin with, as in any other pass."""
        keys_by_group: dict[int, list[Key]] = {}
        for key in sequences:
            keys_by_group.setdefault(key[0], []).append(key)
        encoded = {}
        for index, keys in keys_by_group.items():
            group = share_prompt(Example(""), [[sequences[key]] for key in keys])
            encoded[index] = replace(group, owner=groups[index].owner)
        if any(group.owner is not None for group in groups):
            encoded = exchange.share_new_groups(self.runner.world, encoded)
        scored = dict(zip(encoded, self.runner.add_column(list(encoded.values()), "score", model), strict=True))
        values = {}
        for index, keys in keys_by_group.items():
            for key, trajectory in zip(keys, scored[index].trajectories, strict=True):
                values[key] = trajectory.columns["score"].item()
        return values
