"""Loads models and their roles. Under LoRA, every role that can shares the policy's frozen base."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from surefoot.config.sections import Images, Lora
from surefoot.data.image_processor import ImageProcessor
from surefoot.device import use_exact_fp32
from surefoot.errors import InputError, log
from surefoot.models.backbone import Backbone
from surefoot.models.classifier import Classifier, is_decoder
from surefoot.models.lora import adapters
from surefoot.models.lora.dropout import add_dropout
from surefoot.models.lora.twin_rows import tokens_with_twins
from surefoot.models.model import Model
from surefoot.models.new_tokens import added_token_ids, new_tokens
from surefoot.models.patches.processors import load_image_processor
from surefoot.models.patches.vision import VisionEncoder, tower_of
from surefoot.models.precision import unrounded_weights
from surefoot.models.probing.probe import probe
from surefoot.models.quantized import scheme_of
from surefoot.models.saving.proof import check_loaded
from surefoot.models.spec import ModelSpec
from surefoot.models.weights import add_head, keeping_own_experts, load_weights, missing_head_error, saved_head
from surefoot.parallel.shard import Placement

_PLACEHOLDERS = re.compile(r"(image|video|audio|vision)(_start|_end)?_token_id|visual_indicator_token_ids")


@dataclass(frozen=True)
class LoadOptions:
    trainable: bool = False
    scalar_head: bool = False
    """Whether the policy is a reward model."""
    lora: Lora = field(default_factory=Lora)
    images: Images = field(default_factory=Images)
    recompute: bool = False
    longest: int = 0
    """The length of the longest sequence, on which the fast path may depend."""
    written_tokens: tuple[int, ...] = ()
    """Tokens that the policy must be able to write. Its adapter trains those whose head row nearly equals another."""
    four_bit_base: ModelSpec | None = None
    """The policy's base as `lora.base_bits` rounds it, if that has been written out."""
    as_trained: bool = False
    """Whether a frozen policy is to round where a trained one does, so that it writes the same replies in bf16."""


def load_model(spec: ModelSpec, placement: Placement, options: LoadOptions | None = None) -> Model:
    """Loads one model, ready to run."""
    options = options or LoadOptions(scalar_head=spec.is_classifier)
    tokenizer = spec.load_tokenizer()
    loader = ModelLoader(spec, placement, options, load_image_processor(spec, tokenizer, options.images))
    model = loader.policy(tokenizer.pad_token_id)
    loader.place()
    return model


class ModelLoader:
    """Loads the models of a run's roles. Ask for each role, the policy first, and then `place` them all."""

    def __init__(
        self, spec: ModelSpec, placement: Placement, options: LoadOptions, image_processor: ImageProcessor | None
    ) -> None:
        self.spec = spec
        self.placement = placement
        self.options = options
        self.uses_lora = options.lora.rank > 0 or (options.as_trained and spec.is_own_adapter)
        self.vision = self._vision_encoder(image_processor)
        self.specs: dict[Backbone, ModelSpec] = {}
        self.proven: list[tuple[Model, ModelSpec]] = []
        """The roles that must repeat the scores with which they were saved."""
        self.trained_adapters: dict[Backbone, list[str]] = {}
        self.reference_backbone: Backbone | None = None
        """The reference's weights, if they are not the policy's."""
        self.shared = self._load_backbone(spec, options.scalar_head, options.trainable, options.as_trained)

    def policy(self, pad_id: int | None) -> Model:
        options = self.options
        model = self._add_role("policy", self.shared, self.spec, options.scalar_head, options.trainable)
        if options.scalar_head and pad_id is not None and pad_id < self.shared.text_config.vocab_size:
            self.shared.text_config.pad_token_id = pad_id  # transformers finds the last token by it.
        if model.adapter and options.lora.dropout:
            add_dropout(self.shared.lm, model.adapter)
        if self.spec.adapter and model.adapter and options.trainable:
            adapters.check_continues(self.shared.lm, "policy", options.lora, self.spec)
        elif self.spec.adapter and options.trainable:
            log.warning(f"{self.spec.given} is an adapter. With lora.rank=0 it is merged into its base.")
        if not options.lora.base_bits or scheme_of(self.spec.config):  # Or it is rounded to 4 bits on purpose.
            self.proven.append((model, self.spec))
        return model

    def reference(self, name: str = "reference") -> Model:
        """Returns the reference model, the policy as the run began: under LoRA, the base with any starting adapter."""
        if not self.uses_lora and self.reference_backbone is None:
            self.reference_backbone = self._load_backbone(self.spec, scalar_head=False, trained=False)
        backbone = self.reference_backbone or self.shared
        return self._add_role(name, backbone, self.spec, scalar_head=False, trained=False)

    def teacher(self, spec: ModelSpec) -> Model:
        if spec is self.spec:
            return self.reference("teacher")
        if self._can_share(spec):
            model = self._add_role("teacher", self.shared, spec, scalar_head=False, trained=False)
        else:
            model = Model(self._load_backbone(spec, scalar_head=False, trained=False))
        self.proven.append((model, spec))
        return model

    def critic(self, start: ModelSpec) -> Model:
        backbone = self._scalar_backbone(start, trained=True)
        return self._add_role("critic", backbone, start, scalar_head=True, trained=True)

    def reward(self, name: str, spec: ModelSpec) -> Model | Classifier:
        if not is_decoder(spec):
            return Classifier(spec, self.placement)
        backbone = self._scalar_backbone(spec, trained=False)
        model = self._add_role(name, backbone, spec, scalar_head=True, trained=False)
        self.proven.append((model, spec))
        return model

    def place(self) -> None:
        """Moves and shards each loaded model, probes its fast paths, and checks that it repeats its saved scores."""
        use_exact_fp32()  # For the probes, and for precision=fp32.
        if self.uses_lora:
            for backbone in self.specs:
                adapters.train_only(backbone.lm, self.trained_adapters.get(backbone, []))
        # No sequence is longer than the policy's context.
        longest = min(self.options.longest, self.spec.context or self.options.longest)
        for backbone, spec in self.specs.items():
            in_fp32: set[str] = set()
            if backbone is self.reference_backbone and not self.shared.sharded:
                # It must round where the policy does. FSDP rounds all of a sharded policy's weights.
                in_fp32 = unrounded_weights(self.shared)
            elif backbone is self.shared and self.options.as_trained and not self.placement.shards(backbone):
                in_fp32 = unrounded_weights(backbone, self._weights_of_a_run())
            backbone.place(self.options.recompute, in_fp32)
            backbone.capabilities = probe(backbone, longest)
            obstacle = backbone.capabilities.packing_obstacle
            if obstacle and self.placement.world.cp_size > 1:
                raise InputError(f"parallel.sequence needs the fast path, which {spec.given} cannot take: {obstacle}.")
            if backbone.state_bytes and self.placement.world.cp_size > 1:
                raise InputError(
                    f"parallel.sequence cannot divide the layers of {spec.given} that carry a state from token to "
                    "token. Leave it out, and set batch.recompute=true to save memory."
                )
            if obstacle:
                log.warning(f"{spec.given} takes the slower general path, because {obstacle}.")
        for model, spec in self.proven:
            check_loaded(model, spec)

    def _weights_of_a_run(self) -> set[Tensor]:
        """Returns the policy's weights that a run with these settings trains."""
        lm = self.shared.lm
        if self.uses_lora:
            return set(adapters.adapter_weights(lm, "policy").values())
        weights = set(lm.parameters())
        if not self.options.images.train_tower:
            weights -= {weight for _, module in tower_of(lm) for weight in module.parameters()}
        return weights

    def _vision_encoder(self, image_processor: ImageProcessor | None) -> VisionEncoder | None:
        if image_processor is None:
            return None
        return VisionEncoder(image_processor, frozen=not self.options.images.train_tower)

    def _can_share(self, spec: ModelSpec) -> bool:
        """Returns whether the model `spec` can share the policy's LoRA base: same weights, and enough embeddings."""
        if not self.uses_lora or spec is self.spec:
            return self.uses_lora
        base: ModelSpec | None = self.spec
        if self.options.lora.base_bits and not scheme_of(self.spec.config):
            base = self.options.four_bit_base
        return (
            base is not None
            and spec.has_base_of(base)
            and not spec.changes_base
            and new_tokens(spec).keys() <= new_tokens(self.spec).keys()
        )

    def _scalar_backbone(self, spec: ModelSpec, trained: bool) -> Backbone:
        brings_no_weights = spec.adapter is not None or spec is self.spec
        if self._can_share(spec) and brings_no_weights:
            return self.shared
        return self._load_backbone(spec, scalar_head=True, trained=trained)

    def _load_backbone(self, spec: ModelSpec, scalar_head: bool, trained: bool, as_trained: bool = False) -> Backbone:
        has_adapters = (trained or as_trained) and self.uses_lora
        four_bit = None
        if has_adapters and self.options.lora.base_bits:
            four_bit = self.placement
        with ExitStack() as loading:
            if self.placement.shard == "full":
                loading.enter_context(keeping_own_experts(self.placement))
            lm = load_weights(spec, classifier=scalar_head, merge=not has_adapters, four_bit=four_bit)
        if scalar_head and not hasattr(lm, "score") and not spec.needs_own_head:
            raise InputError(f"{spec.given} is a {type(lm).__name__}. Reward training needs a decoder-only model.")
        if getattr(lm, "is_loaded_in_4bit", False) and self.placement.shard != "none":
            raise InputError(f"{spec.given} has 4-bit weights, which cannot be sharded. Set parallel.shard=none.")
        lm.requires_grad_(trained and not has_adapters)
        if not self.options.images.train_tower:
            for _, module in tower_of(lm):
                module.requires_grad_(False)
        lm_head = lm.get_output_embeddings()
        if scalar_head and lm_head is not None and lm_head.weight is not lm.get_input_embeddings().weight:
            lm_head.requires_grad_(False)  # A scalar head is used in its place.
        vision = self.vision
        if spec is not self.spec:
            vision = self._vision_encoder(load_image_processor(spec, spec.load_tokenizer(), self.options.images))
        backbone = Backbone(lm, self.placement, vision)
        self.specs[backbone] = spec
        return backbone

    def _add_role(self, name: str, backbone: Backbone, spec: ModelSpec, scalar_head: bool, trained: bool) -> Model:
        """Returns a role's model, such as the critic, after giving `backbone` any adapter or head that it needs."""
        adapter = None
        if self.uses_lora and (trained or (backbone is self.shared and spec.adapter)):
            self._add_adapter(name, backbone, spec)
            adapter = name
        if adapter and trained:
            self.trained_adapters.setdefault(backbone, []).append(name)
        if not scalar_head:
            return Model(backbone, adapter)
        add_head(backbone, name, _head_weight(name, backbone, spec), trained)
        return Model(backbone, adapter, head=name)

    def _add_adapter(self, name: str, backbone: Backbone, spec: ModelSpec) -> None:
        token_ids = added_token_ids(spec)
        if name == "policy":
            token_ids += self._twins(backbone, token_ids)
        if spec.adapter is None:
            frozen_parts = []
            if not self.options.images.train_tower:
                frozen_parts = [part for part, _ in tower_of(backbone.lm)]
            adapters.add_new(backbone.lm, name, self.options.lora, frozen_parts, token_ids)
        else:
            adapters.add_saved(backbone.lm, name, spec, token_ids)
        if backbone.vision and any(adapters.adapts(module) for _, module in tower_of(backbone.lm)):
            backbone.vision.frozen = False  # Its results now depend on the role.

    def _twins(self, backbone: Backbone, trained_ids: list[int]) -> list[int]:
        """Returns the special tokens that LoRA cannot learn to emit, as their LM head rows nearly equal other rows."""
        candidates = [index for index in self.options.written_tokens if index not in trained_ids]
        if not candidates:
            return []
        lm = backbone.lm
        is_trained = adapters.trained_token_layers(lm, self.options.lora, self.spec)
        head = lm.get_output_embeddings().weight  # [vocabulary, hidden size]
        if is_trained.head or not head.is_floating_point():
            return []
        twins = tokens_with_twins(head, candidates)
        if not twins:
            return []
        names = ", ".join(self.spec.load_tokenizer().convert_ids_to_tokens(twins))
        problem = f"The head of {self.spec.given} cannot tell {names} from other tokens"
        if is_trained.embeddings:
            raise InputError(f"{problem}. Adapt the head too, as the embeddings are: add lm_head to the same setting.")
        log.info(f"{problem}, so the adapter also trains those rows.")
        return twins


def _head_weight(role: str, backbone: Backbone, spec: ModelSpec) -> Tensor | None:
    """Returns the saved weight of a critic's or reward model's scalar head, or None if it starts with a new one."""
    weight = None
    if hasattr(backbone.lm, "score"):
        weight = backbone.lm.score.weight
        del backbone.lm.score
    if not spec.is_classifier:
        log.info(f"The {'critic' if role == 'critic' else 'reward model'} starts with a new head of zeros.")
        return None
    if spec.adapter or spec.needs_own_head:
        weight = saved_head(spec)
    if weight is None:
        raise missing_head_error(spec)
    if len(weight) != 1:
        raise InputError(f"{spec.given} has {len(weight)} labels, but this role needs a head with one.")
    return weight


def banned_token_ids(backbone: Backbone, tokenizer_size: int) -> Tensor | None:
    """Returns the token ids never to sample: those beyond the tokenizer, and placeholders for inputs such as images."""
    rows = backbone.lm.get_output_embeddings().weight.shape[0]
    config = backbone.lm.config
    banned = set(range(tokenizer_size, rows))
    for name in ("image_token_id", *filter(_PLACEHOLDERS.fullmatch, vars(config))):
        ids = getattr(config, name, None)
        if ids is not None:
            banned.update(int(token) for token in np.ravel(ids) if token < rows)
    if not banned:
        return None
    return torch.tensor(sorted(banned), device=backbone.device)
