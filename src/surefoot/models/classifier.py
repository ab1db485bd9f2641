"""Reward models that cannot be packed, such as encoders and classifiers with several labels. They are not sharded."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from surefoot.models.folders import Folder
from surefoot.models.load import load_weights
from surefoot.parallel.shard import Placement


def is_decoder(folder: Folder) -> bool:
    """Whether the score is one linear function of the last token's hidden state."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    family = folder.config.model_type
    causal = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and family not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if folder.has_tower or (folder.needs_own_head and (causal or folder.remote_code)):
        return True
    return causal and (folder.adapter is not None or folder.config.num_labels == 1)


class Classifier:
    def __init__(self, folder: Folder, placement: Placement) -> None:
        self.device = placement.world.device
        self.lm = load_weights(folder, classifier=True, merge=True).to(self.device, placement.dtype).eval()

    @torch.no_grad()
    def scores(self, sequences: Sequence[np.ndarray], budget: int, label: int) -> list[float]:
        """The one logit, or the log-odds of `label`. Only equal lengths share a batch, so nothing is padded."""
        by_length = defaultdict(list)
        for index, sequence in enumerate(sequences):
            by_length[len(sequence)].append(index)
        scores = np.zeros(len(sequences))
        for length, indices in by_length.items():
            # Without a pad id, transformers' decoders take one row at a time.
            rows = 1 if getattr(self.lm.config, "pad_token_id", None) is None else max(1, budget // length)
            for start in range(0, len(indices), rows):
                chosen = indices[start : start + rows]
                ids = torch.as_tensor(np.stack([sequences[index] for index in chosen]), device=self.device).long()
                logits = self.lm(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float()
                others = logits[:, [other for other in range(logits.shape[1]) if other != label % logits.shape[1]]]
                scores[chosen] = (logits[:, label] - (others.logsumexp(1) if others.numel() else 0)).cpu().numpy()
        return scores.tolist()
