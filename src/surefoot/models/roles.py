"""Builds the models that a run needs. Under LoRA, every role that can shares the policy's frozen base."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.config import Config
from surefoot.data.pictures import Pictures
from surefoot.data.template import Template
from surefoot.errors import InputError, log
from surefoot.models import lora
from surefoot.models.classifier import Classifier, is_decoder
from surefoot.models.folders import Folder
from surefoot.models.load import add_head, headless, load_weights, saved_head
from surefoot.models.model import Model
from surefoot.models.network import Network
from surefoot.models.precision import unrounded_weights
from surefoot.models.probe import probe
from surefoot.models.processors import load_pictures
from surefoot.models.router import router_weight
from surefoot.models.vision import Vision, tower_of
from surefoot.parallel.shard import Placement

_PLACEHOLDERS = re.compile(r"(image|video|audio|vision)(_start|_end)?_token_id|visual_indicator_token_ids")


@dataclass
class Roles:
    models: dict[str, Model]
    """`policy` (the model that is trained and saved), and `reference` and `critic` where needed."""
    rewards: dict[str, Model | Classifier] = field(default_factory=dict)


def load_roles(
    config: Config,
    folder: Folder,
    template: Template,
    placement: Placement,
    needs: Collection[str] | None,
    reward_folders: Mapping[str, Folder],
    longest: int,
) -> Roles:
    """`needs` names the roles besides the policy. With None, nothing is trained."""
    torch.manual_seed(config.seed)
    builder = _Builder(config, folder, placement, trains=needs is not None, pictures=template.pictures)
    tokenizer = template.tokenizer
    roles = Roles({"policy": builder.policy(tokenizer.pad_token_id)})
    if needs and "reference" in needs:
        roles.models["reference"] = builder.reference()
    if needs and "critic" in needs:
        roles.models["critic"] = builder.critic(_critic_start(reward_folders, tokenizer) or folder)
    for number, (name, reward) in enumerate(reward_folders.items()):
        roles.rewards[name] = builder.reward(f"reward{number}", reward)
    builder.finish(_longest_sequence(config, longest))
    if builder.trains:
        router = router_weight(builder.shared, config.loss.router or 0.0, folder.given)
        roles.models["policy"] = replace(roles.models["policy"], router=router)
    if config.online:
        banned = _banned_ids(builder.shared, len(tokenizer))
        for role, model in roles.models.items():
            roles.models[role] = replace(model, temperature=config.rollout.temperature, banned=banned, as_sampled=True)
    return roles


def _longest_sequence(config: Config, longest_trained: int) -> int:
    """Evaluation may sample further than training does, and an environment may add to a prompt."""
    if not config.online:
        return longest_trained
    longest = longest_trained + max(0, (config.eval.max_tokens or 0) - config.longest_completion)
    if config.environment:
        longest += config.limits.prompt_tokens or 4096
    return min(longest, config.limits.tokens or longest)


class _Builder:
    def __init__(
        self, config: Config, folder: Folder, placement: Placement, trains: bool, pictures: Pictures | None
    ) -> None:
        self.config, self.folder, self.placement, self.trains = config, folder, placement, trains
        self.vision = self._vision(pictures)
        self.networks: dict[Network, Folder] = {}
        self.trained_adapters: dict[Network, list[str]] = {}
        self.reference_network: Network | None = None
        """The reference's weights, if they are not the policy's."""
        self.shared = self._network(folder, config.algorithm == "reward", trains)

    def _vision(self, pictures: Pictures | None) -> Vision | None:
        return Vision(pictures, frozen=not self.config.images.train_tower) if pictures else None

    def _network(self, folder: Folder, classifier: bool, trained: bool) -> Network:
        adapts = trained and self.config.lora.rank > 0
        four_bit = self.placement if adapts and self.config.lora.base_bits else None
        lm = load_weights(folder, classifier=classifier, merge=not adapts, four_bit=four_bit)
        if classifier and not hasattr(lm, "score") and not folder.needs_own_head:
            raise InputError(f"{folder.given} is a {type(lm).__name__}. Reward training needs a decoder-only model.")
        if getattr(lm, "is_loaded_in_4bit", False) and self.placement.shard != "none":
            raise InputError(f"{folder.given} has 4-bit weights, which cannot be sharded. Set parallel.shard=none.")
        lm.requires_grad_(trained and not adapts)
        for _, module in () if self.config.images.train_tower else tower_of(lm):
            module.requires_grad_(False)
        output = lm.get_output_embeddings()
        if classifier and output is not None and output.weight is not lm.get_input_embeddings().weight:
            output.requires_grad_(False)  # A scalar head is used in its place.
        vision = self.vision
        if folder is not self.folder:
            vision = self._vision(load_pictures(folder, folder.load_tokenizer(), self.config.images))
        network = Network(lm, self.placement, vision)
        self.networks[network] = folder
        return network

    def _role(self, name: str, network: Network, folder: Folder, scalar: bool, trained: bool) -> Model:
        """Gives `network` what the role needs from `folder`: an adapter, a head, both or neither."""
        adapts = self.config.lora.rank > 0 and (trained or network is self.shared)
        if adapts and folder.adapter:
            lora.add_saved(network.lm, name, folder)
        elif adapts and trained:
            spared = [] if self.config.images.train_tower else [part for part, _ in tower_of(network.lm)]
            lora.add_new(network.lm, name, self.config.lora, spared)
        if adapts and folder.adapter and network.vision and any(lora.adapts(each) for _, each in tower_of(network.lm)):
            network.vision.frozen = False  # Its results now depend on the role.
        if adapts and trained:
            self.trained_adapters.setdefault(network, []).append(name)
        if scalar:
            add_head(network, name, self._head(name, network, folder), trained)
        return Model(network, name if adapts and (folder.adapter or trained) else None, name if scalar else None)

    def _head(self, name: str, network: Network, folder: Folder) -> Tensor | None:
        loaded = network.lm.score.weight if hasattr(network.lm, "score") else None
        if loaded is not None:
            del network.lm.score
        if not folder.is_classifier:
            log.warning(f"The {'critic' if name == 'critic' else 'reward model'} starts with a new head of zeros.")
            return None
        weight = saved_head(folder) if folder.adapter or folder.needs_own_head else loaded
        if weight is None:
            raise headless(folder)
        if len(weight) != 1:
            raise InputError(f"{folder.given} has {len(weight)} labels, but this role needs a head with one.")
        return weight

    def policy(self, pad_id: int | None) -> Model:
        scalar = self.config.algorithm == "reward"
        model = self._role("policy", self.shared, self.folder, scalar, self.trains)
        if scalar and pad_id is not None and pad_id < self.shared.text_config.vocab_size:
            self.shared.text_config.pad_token_id = pad_id  # transformers finds the last token by it.
        if self.folder.adapter and model.adapter:
            lora.check_continues(self.shared.lm, "policy", self.config.lora, self.folder)
        elif self.folder.adapter and self.trains:
            log.warning(f"{self.folder.given} is an adapter. With lora.rank=0 it is merged into its base.")
        return model

    def reference(self) -> Model:
        """The policy as the run began: under LoRA a frozen copy of its adapter, or none if that was new."""
        network = self.shared
        if not self.config.lora.rank:
            network = self._network(self.folder, False, trained=False)
            self.reference_network = network
        return self._role("reference", network, self.folder, scalar=False, trained=False)

    def _shares_base(self, folder: Folder) -> bool:
        brings_no_weights = folder.adapter is not None or folder is self.folder
        return self.config.lora.rank > 0 and folder.base == self.folder.base and brings_no_weights

    def critic(self, start: Folder) -> Model:
        network = self.shared if self._shares_base(start) else self._network(start, True, trained=True)
        return self._role("critic", network, start, scalar=True, trained=True)

    def reward(self, name: str, folder: Folder) -> Model | Classifier:
        if not is_decoder(folder):
            return Classifier(folder, self.placement)
        network = self.shared if self._shares_base(folder) else self._network(folder, True, trained=False)
        return self._role(name, network, folder, scalar=True, trained=False)

    def finish(self, longest: int) -> None:
        for network, adapters in self.trained_adapters.items():
            lora.train_only(network.lm, adapters)
        for network, folder in self.networks.items():
            in_fp32: set[str] = set()
            if network is self.reference_network and not self.shared.sharded:
                # It must round where the policy does. FSDP rounds all of a sharded policy's weights.
                in_fp32 = unrounded_weights(self.shared)
            network.place(self.config.batch.recompute, in_fp32)
            limit = self.folder.context or longest  # No sequence is longer than the policy's context.
            reason = probe(network, network.lm.get_input_embeddings().weight.shape[0] * 7 // 8, min(longest, limit))
            if reason and self.placement.world.team.size > 1:
                raise InputError(f"parallel.sequence needs the fast path, which {folder.given} cannot take: {reason}.")
            if reason:
                log.warning(f"{folder.given} takes the slower general path, because {reason}.")


def _critic_start(reward_folders: Mapping[str, Folder], tokenizer: Any) -> Folder | None:
    """The first reward model that reads the policy's tokens."""
    for folder in reward_folders.values():
        if is_decoder(folder) and folder.load_tokenizer().get_vocab() == tokenizer.get_vocab():
            log.info(f"The critic starts from {folder.given}.")
            return folder
    return None


def _banned_ids(network: Network, vocabulary: int) -> Tensor | None:
    """Output rows that no text decodes from, and placeholders that stand for an input."""
    rows = network.lm.get_output_embeddings().weight.shape[0]
    config = network.lm.config
    named = [getattr(config, name, None) for name in ("image_token_id", *filter(_PLACEHOLDERS.fullmatch, vars(config)))]
    placeholders = [int(each) for ids in named if ids is not None for each in np.ravel(ids)]
    banned = sorted({*range(vocabulary, rows), *(each for each in placeholders if each < rows)})
    return torch.tensor(banned, device=network.device) if banned else None
