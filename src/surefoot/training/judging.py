"""Scores completions with reward models. They read text, through their own tokenizer and template."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.config import RewardSpec
from surefoot.data.encode import Encoder, messages_of, share_prompt
from surefoot.data.messages import Unusable
from surefoot.data.pictures import locate
from surefoot.data.template import Template
from surefoot.errors import InputError
from surefoot.groups import Completion, Example, Group, Reply, Score
from surefoot.models.classifier import Classifier
from surefoot.models.folders import Folder, find
from surefoot.models.model import Model
from surefoot.models.processors import load_pictures
from surefoot.training.passes import Passes


def find_reward_model(spec: RewardSpec, remote_code: bool) -> Folder:
    folder = find(spec.name, "rewards", remote_code)
    if not folder.is_classifier:
        raise InputError(
            f"{folder.given} is {folder.kind}, not a reward model: it has no scoring head. Train one from it with "
            f"algorithm=reward model={spec.name}, and give that run's folder."
        )
    labels = folder.config.label2id or {}
    if set(spec.options) - {"label"} or spec.options.get("label") not in (None, *labels):
        raise InputError(f"{folder.given} takes one option, label, out of {', '.join(labels)}; not {spec.options}.")
    return folder


class RewardModel:
    def __init__(
        self, spec: RewardSpec, folder: Folder, model: Model | Classifier, passes: Passes, date: datetime.date | None
    ) -> None:
        self.spec, self.model, self.passes = spec, model, passes
        self.tokenizer = tokenizer = folder.load_tokenizer()
        self.limit = min(folder.context or 2**30, tokenizer.model_max_length)
        self.label = folder.config.label2id[spec.options["label"]] if spec.options else -1
        vision = model.network.vision if isinstance(model, Model) else None
        pictures = load_pictures(folder, tokenizer, vision.pictures.settings) if vision else None
        self.chats = bool(tokenizer.chat_template)
        template = Template(tokenizer, closes=False, pictures=pictures, date=date)
        self.encoder = Encoder(template, folder.config.get_text_config().vocab_size, self.limit)

    def score(self, groups: Sequence[Group]) -> dict[tuple[int, int], Score]:
        """By (group, sibling). All workers call this with the same groups."""
        scores, texts = {}, {}
        for index, group in enumerate(groups):
            for sibling, completion in enumerate(group.completions):
                if completion.stop == "nonfinite" or (
                    self.spec.sources and group.example.source not in self.spec.sources
                ):
                    scores[index, sibling] = Score(None)
                    continue
                try:
                    text = completion.reply.text if completion.reply else completion.text
                    texts[index, sibling] = self._sequence(group.example, text)
                except Unusable as reason:
                    scores[index, sibling] = Score(None, "error", str(reason))
        values = self._classify(texts) if isinstance(self.model, Classifier) else self._read_head(self.model, texts)
        for key, value in values.items():
            scores[key] = Score(value) if math.isfinite(value) else Score(None, "error", "its score is not finite")
        return scores

    def _sequence(self, example: Example, text: str) -> Completion:
        """Its last token is never fed: it only marks where the score is read."""
        if example.prefilled:  # The text is the whole turn.
            example = replace(example, prompt=messages_of(replace(example, images=()))[:-1], prefilled=False)
        if self.chats:
            tokens = self.encoder.judged(example, Reply(text))[0][:-1]
        else:
            separator = "" if isinstance(example.prompt, str) else "\n\n"
            text = separator.join([*(message["content"] for message in messages_of(replace(example, images=()))), text])
            tokens = self.tokenizer(text, truncation=True, max_length=self.limit)["input_ids"]
        if not tokens:
            raise Unusable("there is no text to score")
        ids = self.encoder.checked([*tokens, 0])
        return Completion(ids, np.arange(len(ids)) == len(tokens), pictures=locate(ids, self.encoder.pictures(example)))

    def _classify(self, texts: dict[tuple[int, int], Completion]) -> dict[tuple[int, int], float]:
        assert isinstance(self.model, Classifier)
        world, keys = self.passes.world, list(texts)
        own = self.model.scores(
            [texts[keys[at]].tokens[:-1] for at in world.share(len(keys))], self.passes.budget, self.label
        )
        return dict(zip(keys, (value for part in world.gather(own) for value in part), strict=True))

    def _read_head(self, model: Model, texts: dict[tuple[int, int], Completion]) -> dict[tuple[int, int], float]:
        """Siblings share what their texts begin with, as in any other pass."""
        families: dict[int, list[tuple[int, int]]] = {}
        for key in texts:
            families.setdefault(key[0], []).append(key)
        groups = [share_prompt(Example(""), [texts[key] for key in keys]) for keys in families.values()]
        column = self.passes.column(groups, model)
        return {
            key: column[at, own].item() for at, keys in enumerate(families.values()) for own, key in enumerate(keys)
        }
