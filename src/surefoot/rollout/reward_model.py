"""Scores completions with reward models. They read text, through their own tokenizer and template."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.config import RewardSpec
from surefoot.data.conversations import messages_of
from surefoot.data.encode import Encoder
from surefoot.data.image_processor import locate
from surefoot.data.prefixes import share_prompt
from surefoot.data.rows.messages import UnusableRow
from surefoot.data.template import Template
from surefoot.errors import InputError
from surefoot.groups import Example, Group, ImageSpan, Key, Reply, Score, Trajectory, common_prefix_len
from surefoot.learner.flop import PassCost
from surefoot.learner.microbatches import MicrobatchRunner
from surefoot.models.classifier import Classifier
from surefoot.models.model import Model
from surefoot.models.patches.processors import load_image_processor
from surefoot.models.spec import ModelSpec, resolve_model
from surefoot.parallel import exchange


def _label_ids(spec: ModelSpec) -> dict[str, int]:
    """Returns each label's index in a classifier's config, from `label2id` and `id2label`."""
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


def _cut(tokens: np.ndarray, prompt_len: int, images: Sequence[ImageSpan], limit: int) -> np.ndarray:
    """Cuts a reward model's input to `limit`: the prompt's middle down to a quarter of that, then the reply's."""
    is_text = np.ones(len(tokens), bool)
    for image in images:
        is_text[image.start : image.start + len(image.tokens)] = False
    prompt = np.flatnonzero(is_text[:prompt_len])
    reply = np.arange(prompt_len, len(tokens))
    room = limit - int((~is_text).sum())
    if room < 8:
        raise UnusableRow(f"its images leave no room for text in the {limit} tokens that the reward model reads")
    prompt_room = min(len(prompt), max(room - len(reply), room // 4))
    dropped = []
    for places, kept in ((prompt, prompt_room), (reply, min(len(reply), room - prompt_room))):
        dropped.append(places[kept // 2 : len(places) - (kept - kept // 2)])
    return np.delete(tokens, np.concatenate(dropped))


class RewardModel:
    def __init__(
        self,
        reward: RewardSpec,
        spec: ModelSpec,
        model: Model | Classifier,
        runner: MicrobatchRunner,
        date: datetime.date | None,
        policy_template: Template,
    ) -> None:
        self.policy_template = policy_template
        self.sources = reward.sources
        self.model = model
        self.runner = runner
        self.cost = PassCost.of(model)
        self.flop = 0
        """The least FLOP of all its passes so far, over all workers."""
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
        self.encoder = Encoder(template, spec.config.get_text_config().vocab_size)

    def score(self, groups: Sequence[Group]) -> dict[Key, Score]:
        """Scores this worker's trajectories with the reward model. All workers call this together."""
        if isinstance(self.model, Model) and any(group.example.images for group in groups):
            groups = exchange.replicate(self.runner.world, groups)  # So that no image is sent.
        scores = {}
        sequences = {}
        is_cut = {}
        for index, group in enumerate(groups):
            applies = not self.sources or group.example.source in self.sources
            for sibling, trajectory in enumerate(group.trajectories):
                if trajectory.stop == "nonfinite" or not applies:
                    scores[index, sibling] = Score(None)
                    continue
                sampled = self.policy_template.sampled_specials(trajectory.tokens[trajectory.loss_mask])
                try:
                    text = (trajectory.reply or trajectory).text
                    sequences[index, sibling], is_cut[index, sibling] = self._encode(group.example, text, sampled)
                except UnusableRow as reason:
                    scores[index, sibling] = Score(None, "error", str(reason))
        if isinstance(self.model, Classifier):
            tokens = [sequence.tokens[:-1] for sequence in sequences.values()]
            values = dict(zip(sequences, self.model.scores(tokens, self.runner.budget, self.label), strict=True))
            self.flop += self.cost.per_token * sum(self.runner.world.all_gather_object(sum(map(len, tokens))))
        else:
            values = self._read_head(self.model, groups, sequences)
        for key, value in values.items():
            if math.isfinite(value):
                scores[key] = Score(value, extras={"cut": float(is_cut[key])})
            else:
                scores[key] = Score(None, "error", "its score is not finite")
        return scores

    def _encode(self, example: Example, text: str, sampled: Sequence[str]) -> tuple[Trajectory, bool]:
        """Tokenises a reply for a reward model, and says whether it was cut. The last token only marks the score."""
        if example.prefilled:  # The text is the whole turn.
            example = replace(example, prompt=messages_of(replace(example, images=()))[:-1], prefilled=False)
        tokens = self._tokens(example, text, sampled)
        if not len(tokens):
            raise UnusableRow("there is no text to score")
        images = self.encoder.images(example)
        is_cut = len(tokens) > self.limit
        if is_cut:
            prompt_len = common_prefix_len(tokens, self._tokens(example, "", ()))
            tokens = _cut(tokens, prompt_len, locate(tokens, images), self.limit)
        ids = self.encoder.checked([*tokens.tolist(), 0])
        return Trajectory(ids, np.arange(len(ids)) == len(tokens), images=locate(ids, images)), is_cut

    def _tokens(self, example: Example, text: str, sampled: Sequence[str]) -> np.ndarray:
        if self.has_chat_template:
            return np.array(self.encoder.scored_sequence(example, Reply(text), sampled).tokens[:-1], np.int32)
        separator = "" if isinstance(example.prompt, str) else "\n\n"
        contents = [message["content"] for message in messages_of(replace(example, images=()))]
        return np.array(self.tokenizer(separator.join([*contents, text]))["input_ids"], np.int32)

    def _read_head(self, model: Model, groups: Sequence[Group], sequences: dict[Key, Trajectory]) -> dict[Key, float]:
        """Returns a reward model's scalar score for each sequence, computing each group's shared prefix once."""
        keys_by_group: dict[int, list[Key]] = {}
        for key in sequences:
            keys_by_group.setdefault(key[0], []).append(key)
        encoded = {}
        for index, keys in keys_by_group.items():
            group = share_prompt(Example(""), [[sequences[key]] for key in keys])
            encoded[index] = replace(group, owner=groups[index].owner)
        if any(group.owner is not None for group in groups):
            encoded = exchange.share_new_groups(self.runner.world, encoded)
        self.flop += self.cost.forward(list(encoded.values()))
        scored = dict(zip(encoded, self.runner.add_column(list(encoded.values()), "score", model), strict=True))
        values = {}
        for index, keys in keys_by_group.items():
            for key, trajectory in zip(keys, scored[index].trajectories, strict=True):
                values[key] = trajectory.columns["score"].item()
        return values
