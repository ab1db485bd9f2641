"""A saved model carries a fixed sequence with the live model's scores for it, which whatever loads it must repeat."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.device import is_gpu
from surefoot.errors import InputError, first_line
from surefoot.models.model import Model
from surefoot.models.patches.vision import decoder_of
from surefoot.models.precision import in_float32
from surefoot.models.spec import PROOF_FILE, ModelSpec
from surefoot.parallel.shard import swap_values

LENGTH = 32
NEW_TOKENS = 8
"""A proof's sequence holds at most this many of the tokens that training has added."""
EXACT_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.02
ROUNDING_MARGIN = 5
"""Once any weight has been rounded, the scores may differ by this many times what bf16 did to them in the run."""


@dataclass(frozen=True)
class Proof:
    tokens: list[int]
    """The token ids to score. They are drawn from a fixed seed, and hold nothing of the user's data."""
    vocabulary: int
    """The log-probs are normalised over this many ids, so that tokens which are added later change none of them."""
    is_scalar: bool
    """Whether `values` are a reward head's scores at each token, and not the log-probs of the next tokens."""
    base: str | None
    """The fingerprint of an adapter's base."""
    values: list[float]
    rounding: float
    """How far the values move when the model computes in bf16."""
    is_exact: bool
    """Whether the values were computed from the weights as they are stored."""

    @classmethod
    def of(cls, spec: ModelSpec) -> Self | None:
        """Reads the test sequence and scores saved with a model. One from elsewhere, or before 0.2.0, has none."""
        place = spec.adapter or spec.base
        file = Path(place, PROOF_FILE)
        if not Path(place).is_dir():
            from huggingface_hub import hf_hub_download

            revision = spec.adapter_revision if spec.adapter else spec.revision
            with suppress(Exception):  # The Hub's errors, and those of its HTTP client, have no common base.
                file = Path(hf_hub_download(place, PROOF_FILE, revision=revision))
        if not file.is_file():
            return None
        try:
            return cls(**json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{spec.given}: {file} is damaged ({first_line(error)}). Copy the model again.") from None

    def save(self, folder: Path) -> None:
        (folder / PROOF_FILE).write_text(json.dumps(asdict(self)) + "\n")

    def check(self, values: Tensor, is_exact: bool, spec: ModelSpec) -> None:
        """Refuses a loaded model whose test scores differ from the saved ones. `is_exact` means unrounded weights."""
        tolerance = EXACT_TOLERANCE
        gaps = (values.cpu() - torch.tensor(self.values)).abs()
        gap = gaps.mean().item()
        if not (is_exact and self.is_exact):
            tolerance = max(ROUNDED_TOLERANCE, ROUNDING_MARGIN * self.rounding)
            gap = gaps.median().item()  # Rounding may send a few tokens to other experts.
        if not gap <= tolerance and np.isfinite(self.values).all():
            raise InputError(
                f"{spec.given} is not the model that was trained: its scores on the sequence in its {PROOF_FILE} are "
                f"off by {gap:.3g}, where rounding explains {tolerance:.3g}. Its weights, its config or its base have "
                "changed since it was saved. Copy or export it again. If you changed it on purpose, delete that file."
            )


def prove(model: Model, weights: Mapping[str, Tensor], spec: ModelSpec, tokenizer: Any) -> Proof:
    """Scores a fixed test sequence under `weights`, to save with a model and check on load. All workers call this."""
    backbone = model.backbone
    vocabulary = min(len(tokenizer), backbone.lm.get_input_embeddings().weight.shape[0])
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary * 7 // 8, LENGTH)
    new_ids = [index for index in spec.added_ids(tokenizer) if index < vocabulary][-NEW_TOKENS:]
    ids[1 : 1 + 2 * len(new_ids) : 2] = new_ids
    base = replace(spec, adapter=None, quantized=None).fingerprint() if model.adapter else None
    proof = Proof(ids[: spec.context].tolist(), vocabulary, bool(model.head), base, [], 0.0, _is_exact(model))
    with _standing_in(model, weights):
        values = scores_of(model, proof)
        rounded = _scores(model, proof, lambda work: torch.autocast(backbone.device.type, torch.bfloat16)(work)())
    return replace(proof, values=values.tolist(), rounding=(values - rounded).abs().median().item())


def check_loaded(model: Model, spec: ModelSpec) -> None:
    """Refuses a loaded model that does not repeat the test scores that were saved with it. All workers call this."""
    world = model.backbone.placement.world
    proof = world.on_main(lambda: Proof.of(spec))
    # A new head, or a config that was changed on purpose, has no scores to repeat.
    if proof is None or proof.is_scalar != bool(model.head) or spec.is_changed:
        return
    if proof.vocabulary > model.backbone.lm.get_input_embeddings().weight.shape[0]:
        raise InputError(f"{spec.given} has fewer embeddings than it was trained with. Copy or export it again.")
    values = scores_of(model, proof)
    world.on_main(lambda: proof.check(values, _is_exact(model), spec))


def scores_of(model: Model, proof: Proof) -> Tensor:
    """Scores a saved model's test sequence in fp32, upcasting one transformer block's weights at a time."""

    def widened(work: Callable[[], Tensor]) -> Tensor:
        with in_float32(model.backbone.lm, model.backbone.blocks):
            return work()

    return _scores(model, proof, widened)


@torch.no_grad()
def _scores(model: Model, proof: Proof, run: Callable[[Callable[[], Tensor]], Tensor]) -> Tensor:
    backbone = model.backbone

    def work() -> Tensor:
        head = None
        if model.head:
            head = backbone.heads[model.head].get_parameter("weight")
        return plain_scores(backbone.with_default_attention(), head, proof, backbone.device)

    values = backbone(lambda: run(work), model.adapter, autocast=False)
    backbone.drop_gathered()
    return values


def plain_scores(lm: Any, head: Tensor | None, proof: Proof, device: torch.device) -> Tensor:
    """Scores a saved model's test sequence in plain transformers. `head` is a reward model's, as [1, hidden size]."""
    ids = torch.tensor([proof.tokens], device=device)  # [1, tokens]
    if head is not None:
        hidden = decoder_of(lm)(input_ids=ids, use_cache=False).last_hidden_state[0]  # [tokens, hidden size]
        return (hidden.float() * head.float()).sum(1)
    logits = lm(input_ids=ids, use_cache=False).logits[0, :-1, : proof.vocabulary]  # [tokens - 1, vocabulary]
    return logits.float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]


def _is_exact(model: Model) -> bool:
    """Whether a model's scores come from unrounded fp32 weights. A GPU's never count so, as that is untried."""
    backbone = model.backbone
    if is_gpu(backbone.device):
        return False
    is_whole_in_fp32 = all(weight.dtype == torch.float32 for weight in backbone.weights.values())
    return backbone.placement.dtype == torch.float32 or (is_whole_in_fp32 and not backbone.sharded)


@contextmanager
def _standing_in(model: Model, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Temporarily swaps `weights` into the model, one tensor at a time, so that no second copy of it is needed."""

    def swap() -> None:
        for name, weight in weights.items():
            if weight is not model.backbone.weights[name]:
                swap_values(model.backbone.weights[name], weight)

    swap()
    try:
        yield
    finally:
        swap()
