"""Checks an exported folder against its proof, through plain transformers and PEFT and none of our own forms."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from surefoot.errors import InputError, first_line
from surefoot.models.patches.vision import blocks_of
from surefoot.models.precision import in_float32
from surefoot.models.quantized import keep_four_bit_layout
from surefoot.models.saving.proof import Proof, plain_scores
from surefoot.models.spec import ModelSpec
from surefoot.models.weights import auto_class, saved_head, with_config


@torch.no_grad()
def check_plainly(spec: ModelSpec, is_rounded: bool) -> None:
    """Checks in plain transformers that an exported model repeats its saved test scores, and then stores its own."""
    proof = Proof.of(spec)
    if proof is None:
        return
    try:
        lm = _load(spec, proof)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"{spec.given} does not load in plain transformers. {first_line(error)}") from None
    head = None
    if proof.is_scalar:
        head = saved_head(spec) if spec.needs_own_head else lm.score.weight
    with in_float32(lm, blocks_of(lm)):
        values = plain_scores(lm, head, proof, torch.device("cpu"))
    proof.check(values, not is_rounded, spec)
    base = proof.base if spec.adapter else None
    replace(proof, values=values.tolist(), is_exact=True, base=base).save(Path(spec.adapter or spec.base))


def _load(spec: ModelSpec, proof: Proof) -> Any:
    """Loads a model through plain transformers and PEFT, with its weights memory-mapped in their stored type."""
    from peft import PeftModel

    is_classifier = spec.is_classifier and not spec.needs_own_head
    options: dict[str, Any] = {"num_labels": 1} if is_classifier else {}
    options = with_config(options, spec)
    lm = auto_class(spec, is_classifier).from_pretrained(
        spec.base, revision=spec.revision, dtype="auto", trust_remote_code=spec.remote_code, **options
    )
    keep_four_bit_layout(lm)
    if not spec.adapter:
        return lm.eval()
    if proof.vocabulary > lm.get_input_embeddings().weight.shape[0]:
        lm.resize_token_embeddings(proof.vocabulary, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What PEFT warns of either changes the scores or is harmless.
        return PeftModel.from_pretrained(lm, spec.adapter, torch_device="cpu").eval().get_base_model()
