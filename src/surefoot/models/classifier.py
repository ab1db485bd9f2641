"""Reward models that cannot be packed, such as encoders and classifiers with several labels. They are not sharded."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from surefoot.models.spec import ModelSpec
from surefoot.models.weights import load_weights
from surefoot.parallel.shard import Placement


def is_decoder(spec: ModelSpec) -> bool:
    """Returns whether a reward model's score is one linear function of the last token's hidden state."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    family = spec.config.model_type
    causal = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and family not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if spec.has_tower or (spec.needs_own_head and (causal or spec.remote_code)):
        return True
    return causal and (spec.adapter is not None or spec.config.num_labels == 1)


class Classifier:
    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        self.device = placement.world.device
        self.lm = load_weights(spec, classifier=True, merge=True).to(self.device, placement.dtype).eval()

    @torch.no_grad()
    def scores(self, sequences: Sequence[np.ndarray], budget: int, label: int) -> list[float]:
        """Returns a classifier's logit, or log-odds of `label`, for each sequence. It batches only equal lengths."""
        by_length = defaultdict(list)
        for index, sequence in enumerate(sequences):
            by_length[len(sequence)].append(index)
        scores = np.zeros(len(sequences))
        for length, indices in by_length.items():
            # Without a pad id, transformers' decoders take one row at a time.
            batch_size = 1
            if getattr(self.lm.config, "pad_token_id", None) is not None:
                batch_size = max(1, budget // length)
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                stacked = np.stack([sequences[index] for index in batch])  # [batch, length]
                ids = torch.as_tensor(stacked, device=self.device).long()
                logits = self.lm(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float()
                scores[batch] = _log_odds(logits, label).cpu().numpy()
        return scores.tolist()


def _log_odds(logits: torch.Tensor, label: int) -> torch.Tensor:
    """Returns the log-odds of `label`, from [batch, labels] to [batch]. A single logit is returned as it is."""
    num_labels = logits.shape[1]
    other_labels = [other for other in range(num_labels) if other != label % num_labels]
    if not other_labels:
        return logits[:, label]
    return logits[:, label] - logits[:, other_labels].logsumexp(1)
